"""The gradient of the logits themselves. It exists only if every use of them went through the materialised tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops.deferred import state
from grpo_ops.deferred.materialise import account_for_node, materialise
from grpo_ops.deferred.state import DeferredBase, group_of, is_materialised, real_tensor
from grpo_ops.distributed.deepspeed import guard_hook

_REFUSAL = "Deferred logits have no gradient of their own: call retain_grad() on them before using them"


def retain_gradient(tensor: DeferredBase) -> None:
    account_for_node(tensor, "retain_grad")
    if tensor._usage.is_bypassed and tensor.requires_grad:
        raise RuntimeError(_REFUSAL)
    materialise(tensor, "retain_grad", "their gradient is as large as they are")
    real_tensor(tensor).retain_grad()
    if real_tensor(tensor).grad_fn is not None and not tensor._usage.is_retained:
        tensor._usage.is_retained, group_of(tensor).is_exposed = True, True
        for alias in state.aliases_of(group_of(tensor)):
            if tensor._usage in alias._usage.lineage() and alias._node is not None:
                alias._node.register_prehook(_refuse_gradient)
        with torch.enable_grad():  # an autograd function that is given them must now lead to the real tensor
            state.relink(group_of(tensor), [])


def _refuse_gradient(gradients: Sequence[Tensor | None]) -> None:
    """An autograd function took the logits before they were materialised."""
    if gradients[0] is not None:
        raise RuntimeError(_REFUSAL)


def call_autograd(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def is_settled(value: Any) -> bool:
        return isinstance(value, DeferredBase) and is_materialised(value) and state.own_node(value) is value._node

    wanted = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    for tensor in state.deferred_in(wanted):
        if not is_settled(tensor) or _goes_around(args[0], tensor):
            raise RuntimeError(_REFUSAL)
    if function is Tensor.register_hook:
        args = args[0], guard_hook(args[1])
    if function is not Tensor.register_hook or not args[0]._usage.is_bypassed:  # or it would get a part for the whole
        args, kwargs = map_nested((args, kwargs), lambda value: real_tensor(value) if is_settled(value) else value)
    with internals.without_subclass_overrides():
        return function(*args, **kwargs)


def _goes_around(outputs: Any, tensor: DeferredBase) -> bool:
    """Whether a gradient of `outputs` reaches the deferred tensor's node other than through the real one's."""
    starts = [
        real_tensor(output) if isinstance(output, DeferredBase) and is_materialised(output) else output
        for output in nested_leaves(outputs)
    ]
    with internals.without_subclass_overrides():
        pending: list[Any] = [start.grad_fn if isinstance(start, Tensor) else start.node for start in starts]
    seen = {None, real_tensor(tensor).grad_fn, group_of(tensor).dense_node}
    while pending and not tensor._usage.is_retained:
        if (node := pending.pop()) not in seen:
            if node is tensor._node:
                return True
            seen.add(node)
            pending += [later for later, _ in node.next_functions]
    return False
