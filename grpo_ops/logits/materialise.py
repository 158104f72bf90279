"""Handles the calls that no rule can: those that need the logits' values, or their gradient.

`call_materialised` builds as little as it safely can. `logits[0].sort(0)` computes one sequence and drops it again,
while `logits[0].numpy()` builds the whole batch for good, since a write to that array must show in `logits`.

`Function.apply` does not go through `__torch_function__`. So an autograd function is noticed only at the next call,
by the node that it has left on the tensor. `follow_autograd_functions` then makes sure that its backward runs:

    logits = ReverseGradient.apply(logits)
    logits.logsumexp(-1)  # an op would send its gradient straight to the head, and not reverse it

The gradient of the logits themselves exists only if every use of them went through the materialised tensor. Where a
part of it has gone around them, `retain_grad` and `autograd.grad` raise, and a hook gets None: never a part.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops.distributed.deepspeed import guard_hook
from grpo_ops.distributed.wrappers import PASS_THROUGH_NODES
from grpo_ops.logits import autograd, calls, state
from grpo_ops.logits.eager import EagerRecorder
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import is_narrow
from grpo_ops.logits.recorder import Logits, Storage
from grpo_ops.logits.rules import writes_in_place
from grpo_ops.logits.saving import current_region, outside_any_region
from grpo_ops.logits.state import DeferredBase, Usage, ViewGroup, group_of, is_materialised, real_tensor, recorder_for

_REFUSAL = "Deferred logits have no gradient of their own: call retain_grad() on them before using them"


def call_materialised(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    """Calls `function` on real logits.

    A view of some rows that is only read gets a temporary copy of those rows. In every other case the tensor that it
    is a view of is materialised for good, so that a write through any of its views reaches all of them.
    """
    operation = calls.name_of(function)
    tensors = state.deferred_in((args, kwargs))
    writes = writes_in_place(function, kwargs) or calls.changes_tensor(function)
    exposes = calls.exposes_storage(function)
    built: dict[Storage, DeferredBase] = {}
    for tensor in tensors:
        is_whole = tensor._logits.computed.numel() >= tensor._logits.storage.like.numel()
        if writes or exposes or is_whole or state.needs_dense(tensor):
            built[tensor._logits.storage] = tensor
    copies: dict[int, Tensor] = {}
    # Smallest first: a few columns count as taken values (see taken.py), which the larger copies then agree with.
    for tensor in sorted(tensors, key=lambda each: each._logits.like.numel()):
        if tensor._logits.storage not in built and id(tensor) not in copies:
            _report(tensor, tensor._logits, operation, reason)
            copies[id(tensor)] = recorder_for([tensor], operation).materialise(tensor._logits)
    for tensor in built.values():
        materialise(tensor, operation, reason)

    def values(value: object) -> object:
        if not isinstance(value, DeferredBase):
            return value
        return copies[id(value)] if id(value) in copies else real_tensor(value)

    result = function(*map_nested(args, values), **map_nested(kwargs, values))
    viewed = [tensor for tensor in tensors if id(tensor) in copies and _has_view_of(result, copies[id(tensor)])]
    if viewed and _gives_view(function, args, kwargs):  # a write through a view of a temporary copy would be lost
        for tensor in viewed:
            materialise(tensor, operation, reason)
        copies = {key: copy for key, copy in copies.items() if key not in map(id, viewed)}
        result = function(*map_nested(args, values), **map_nested(kwargs, values))
    for tensor in tensors:
        group = group_of(tensor)
        group.is_exposed |= exposes
        if id(tensor) in copies and any(getattr(leaf, "requires_grad", False) for leaf in nested_leaves(result)):
            state.note_bypass(tensor)
        if writes:
            state.relink(group, [], written=tensor)
        if (writes or exposes) and not torch.is_grad_enabled() and tensor._node is not None:
            _tell_aliases_of_write(tensor)
    # An in-place method returns the object that it was called on.
    return next((tensor for tensor in tensors if writes and result is tensor._dense), result)


def _has_view_of(result: object, tensor: Tensor) -> bool:
    return any(isinstance(leaf, Tensor) and internals.share_memory(leaf, tensor) for leaf in nested_leaves(result))


def _gives_view(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it gives a view with the logits' own strides, for which `reshape` may copy. If in doubt, yes."""
    leaves = nested_leaves((args, kwargs))
    if any(isinstance(leaf, Tensor) and not isinstance(leaf, DeferredBase) for leaf in leaves):
        return True
    args, kwargs = map_nested((args, kwargs), lambda arg: arg._logits.like if isinstance(arg, DeferredBase) else arg)
    try:
        result = function(*args, **kwargs)
    except (RuntimeError, TypeError):
        return True
    return any(_has_view_of(result, tensor._logits.like) for tensor in state.deferred_in(leaves))


def _tell_aliases_of_write(tensor: DeferredBase) -> None:
    """The write may be in an autograd function's forward, whose node on `tensor` will concern all its aliases too."""
    tensor._written_alias = None
    for alias in state.aliases_of(group_of(tensor)):
        if alias is not tensor:
            alias._written_alias = tensor


def materialise(tensor: DeferredBase, operation: str, reason: str) -> None:
    """Materialises the whole tensor that `tensor` is a view of, for good."""
    group, whole = group_of(tensor), tensor._logits.whole()
    with group.lock:
        if group.dense is not None:
            return
        _report(tensor, whole, operation, reason)
        handles = [*group.handles, *(handle for alias in state.aliases_of(group) for handle in alias._handles)]
        # A checkpoint that was handed the logits will not build them in its second run, so hide this from it.
        with contextlib.nullcontext() if current_region() in (None, group.region) else outside_any_region():
            dense = EagerRecorder(group.roots, handles, whole.device, operation).materialise(whole)
        if dense.stride() != whole.like.stride():  # the views were recorded for those strides
            with torch.inference_mode(False), torch.enable_grad():
                dense = dense.new_empty_strided(dense.shape, whole.like.stride()).copy_(dense)
        group.dense, group.dense_version = dense, internals.version(dense)
        group.dense_node = group.linked_node = dense.grad_fn
        state.take_views(group)  # now, before an operation such as squeeze_ can reshape `dense`


def is_narrow_part(tensor: DeferredBase) -> bool:
    return is_narrow(tensor._logits.computed.shape[-1], max(root.width for root in group_of(tensor).roots))


def _report(tensor: DeferredBase, part: Logits, operation: str, reason: str) -> None:
    recorder_for([tensor]).report(part.computed.shape[:-1], part.computed.shape[-1], operation, reason)


def follow_autograd_functions(tensor: DeferredBase, operation: str) -> None:
    """Notices when `tensor` has come out of somebody's autograd function, whose backward an op would skip.

    A wrapper's function that only listens for the backward pass is kept running through a handle. Any other needs the
    logits' gradient, so they are materialised, and send their gradient to that function.
    """
    if (written := tensor._written_alias) is not None:
        if state.own_node(written) is not written._node:
            follow_autograd_functions(written, operation)
        tensor._written_alias = None if torch.is_grad_enabled() else written
    node = state.own_node(tensor)
    if node is tensor._node:
        _follow_writes_to_real_views(tensor)
        return
    assert node is not None
    if tensor._node is not None and state.own_version(tensor) != tensor._node_version:
        _follow_write(tensor, operation, node)
    elif (node.name() in PASS_THROUGH_NODES or autograd.is_link(node)) and not state.needs_dense(tensor):
        _follow_pass_through(tensor, node)
    else:
        _follow_result(tensor, operation, node)


def _follow_write(tensor: DeferredBase, operation: str, node: Node) -> None:
    """The function has marked `tensor` dirty, so the gradient of that part of the logits must go through `node`."""
    materialise(tensor, operation, f"{node.name()} needs their gradient")
    with torch.inference_mode(False), torch.enable_grad():
        dense = real_tensor(tensor)
        dense.copy_(autograd.Surrogate.apply(tensor, dense.detach()))
        tensor._node = node
        state.relink(group_of(tensor), [])


def _follow_pass_through(tensor: DeferredBase, node: Node) -> None:
    logits = tensor._logits
    if tensor._parent_requires_grad or autograd.is_link(node):
        # The function's no_grad, or its `input.detach()`, has detached the logits from their head. Undo that.
        logits.is_detached, logits.storage.requires_grad = False, True
        while logits.views and logits.views[-1][0].function is steps.detach:
            logits.views = logits.views[:-1]
    with torch.inference_mode(False), torch.enable_grad():
        state.set_handle(tensor, autograd.pass_through(tensor, node))


def _follow_result(tensor: DeferredBase, operation: str, node: Node) -> None:
    """Turns `tensor` into materialised logits, in a group of their own, whose gradient goes to `node`."""
    logits = tensor._logits
    with torch.inference_mode(False), torch.enable_grad():
        if is_materialised(tensor):
            values = real_tensor(tensor).detach()
        else:
            _report(tensor, logits, operation, f"{node.name()} needs their gradient")
            values = recorder_for([tensor], operation).materialise(replace(logits, is_detached=True))
        dense = autograd.Surrogate.apply(tensor, values)
    former = group_of(tensor)
    with former.lock:
        former.aliases = [alias for alias in former.aliases if alias() is not tensor]
    group = ViewGroup(roots=(), aliases=[weakref.ref(tensor)], dense=dense, dense_node=dense.grad_fn)
    storage = Storage(logits.storage.expression, logits.like, requires_grad=True, view_group=group)
    tensor._logits = replace(logits, storage=storage, views=(), is_detached=False, last_rows=None)
    tensor._node, tensor._node_version = node, state.own_version(tensor)
    tensor._dense = None
    tensor._usage = Usage(None)


def _follow_writes_to_real_views(tensor: DeferredBase) -> None:
    """A view of materialised logits is an ordinary tensor, so a write through it leaves the group's links outdated."""
    group = group_of(tensor)
    if group.dense is None or group.dense.grad_fn is group.linked_node:
        return
    if torch.is_grad_enabled():
        state.relink(group, [])
    elif tensor._node is not None:  # this may be an autograd function's forward, which has taken that node already
        tensor._node.register_prehook(_refuse_outdated_gradient)


def _refuse_outdated_gradient(gradients: Sequence[Tensor | None]) -> None:
    if gradients[0] is not None:
        raise RuntimeError("An autograd function took logits after a write to a view of them: give it their clone()")


def retain_gradient(tensor: DeferredBase) -> None:
    follow_autograd_functions(tensor, "retain_grad")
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


def call_autograd(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs `backward`, `autograd.grad`, `register_hook` or a getter such as `.grad`, on the real logits if any."""

    def is_settled(value: object) -> bool:
        return isinstance(value, DeferredBase) and is_materialised(value) and state.own_node(value) is value._node

    wanted = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    for tensor in state.deferred_in(wanted):
        if not is_settled(tensor) or _is_bypassed_by(args[0], tensor):
            raise RuntimeError(_REFUSAL)
    if function is Tensor.register_hook:
        args = args[0], guard_hook(args[1])
    # A hook on bypassed logits stays on the deferred tensor. On the real one it would take a part for the whole.
    if function is not Tensor.register_hook or not args[0]._usage.is_bypassed:
        args, kwargs = map_nested((args, kwargs), lambda value: real_tensor(value) if is_settled(value) else value)
    with internals.without_subclass_overrides():
        return function(*args, **kwargs)


def _is_bypassed_by(outputs: object, tensor: DeferredBase) -> bool:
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
