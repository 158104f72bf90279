"""What a deferred tensor knows: its recorded value, its views, and its node in the autograd graph."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops.deferred import links
from grpo_ops.deferred.recorder import Recorder
from grpo_ops.deferred.roots import Root
from grpo_ops.passes import steps
from grpo_ops.passes.builder import Logits
from grpo_ops.passes.graph import Expression, Kind, Role, Step, nested_leaves


@dataclass
class Shared:
    """What a deferred tensor shares with its views."""

    roots: tuple[Root, ...]
    tokens: list[Tensor] = field(default_factory=list)
    aliases: list["weakref.ref[Wrapper]"] = field(default_factory=list)
    dense: Tensor | None = None  # once it is built, it takes over for good


class Wrapper(Tensor):
    """The state of a `DeferredLogits`."""

    _logits: Logits
    _tokens: list[Tensor]
    _node: Any  # the grad_fn that is accounted for
    _may_attach: bool  # made under no_grad from logits that require grad, as in an autograd function's forward
    _dense: Tensor | None


def is_built(tensor: Wrapper) -> bool:
    return shared_by(tensor).dense is not None


def is_plainly_deferred(tensor: Tensor) -> bool:
    """Whether a consumer of `tensor` would get by without its values."""
    return isinstance(tensor, Wrapper) and not is_built(tensor) and own_node(tensor) is tensor._node


def dense_view(tensor: Wrapper) -> Tensor:
    """The real tensor that built logits stand for; the same object each time, as hooks and `.grad` need."""
    if tensor._dense is None:
        dense: Any = shared_by(tensor).dense
        with torch.inference_mode(False), torch.enable_grad():
            dense = dense.detach() if tensor._logits.cut else dense
            for step, args in tensor._logits.views:
                dense = step.function(dense, *args)
        tensor._dense = dense
    return tensor._dense


def recorded(tensor: Any) -> tuple[Logits, tuple[Root, ...]]:
    return tensor._logits, shared_by(tensor).roots


def shared_by(tensor: Wrapper) -> Shared:
    return tensor._logits.storage.state


def deferred_in(value: Any) -> list[Wrapper]:
    return [leaf for leaf in nested_leaves(value) if isinstance(leaf, Wrapper)]


def own_node(tensor: Wrapper) -> Any:
    with internals.without_subclass_overrides():
        return tensor.grad_fn


def recorder_for(tensors: Sequence[Wrapper]) -> Recorder:
    roots = tuple(dict.fromkeys(root for tensor in tensors for root in shared_by(tensor).roots))
    tokens = [token for tensor in tensors if tensor._logits.requires_grad for token in tensor._tokens]
    return Recorder(roots, tokens, tensors[0].device)


def wrap(cls: type, logits: Logits, parents: Sequence[Wrapper]) -> Wrapper:
    tensor = internals.storageless_tensor(cls, logits.like, logits.device)
    tensor._logits, tensor._tokens, tensor._node, tensor._dense = logits, [], None, None
    tensor._may_attach = any(parent._logits.requires_grad for parent in parents)
    if logits.storage.state is None:
        logits.storage.state = Shared(recorder_for(parents).roots)
    shared = shared_by(tensor)
    if len(shared.aliases) % 64 == 0:
        shared.aliases = [alias for alias in shared.aliases if alias() is not None]
    shared.aliases.append(weakref.ref(tensor))
    if logits.requires_grad:
        _link(tensor, logits.expression(), [token for parent in parents for token in parent._tokens])
    return tensor


def _link(tensor: Wrapper, expression: Expression, tokens: list[Tensor]) -> None:
    with internals.without_subclass_overrides():
        set_token(tensor, links.link(tensor, expression, tokens))


def set_token(tensor: Wrapper, token: Tensor) -> None:
    tensor._tokens, tensor._node = [token], own_node(tensor)
    if not tensor._logits.views:
        shared_by(tensor).tokens = tensor._tokens


def relink(shared: Shared, tokens: list[Tensor]) -> None:
    """After an in-place write, each view's node must lead to the new contents."""
    for alias in shared.aliases if torch.is_grad_enabled() else []:
        if (tensor := alias()) is None or own_node(tensor) is not tensor._node:
            continue
        if shared.dense is not None and dense_view(tensor).requires_grad:
            _link(tensor, built_expression(dense_view(tensor)), tokens)
        elif shared.dense is None and tensor._logits.requires_grad:
            _link(tensor, tensor._logits.expression(), tokens)


def built_expression(dense: Tensor) -> Expression:
    return Expression(Step(steps.built, Kind.ROWWISE, (Role.ROW,), dense.dtype), (dense,), dense.requires_grad, 1)
