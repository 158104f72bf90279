"""`DeferredLogits`, the tensor subclass. It records the calls that a rule covers, and runs others on real logits."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._patches import leave_uncompiled
from grpo_ops.logits import calls, jagged, state
from grpo_ops.logits.eager import EagerRecorder
from grpo_ops.logits.materialise import (
    call_autograd,
    call_materialised,
    follow_autograd_functions,
    is_narrow_part,
    materialise,
    retain_gradient,
)
from grpo_ops.logits.passes.graph import Role
from grpo_ops.logits.recorder import Logits, Unsupported
from grpo_ops.logits.root import Root
from grpo_ops.logits.rules import follows_autocast, record_call, writes_in_place
from grpo_ops.logits.saving import packing_once
from grpo_ops.logits.state import DeferredBase, deferred_in, is_materialised, needs_dense, real_tensor, recorder_for

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.view.default)
_MOST_PRINTED = 64  # values that `repr` computes


class DeferredLogits(DeferredBase):
    """A tensor with the logits' shape, dtype and device that holds hidden states and the head instead of values.

    Every tensor operation gives the true result. `compile` and `defer_logits` make these.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "DeferredLogits":
        raise TypeError("DeferredLogits are made by grpo_ops.compile and grpo_ops.defer_logits")

    @classmethod
    @internals.without_dynamo
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # First, the calls that need no values.
        if calls.reads_metadata(function, args, kwargs):
            args = tuple(arg._dense if getattr(arg, "_dense", None) is not None else arg for arg in args)
            with internals.without_subclass_overrides():
                return function(*args, **kwargs)
        if calls.concerns_autograd(function):
            return call_autograd(function, args, kwargs)
        position = calls.template_position(function)
        if position is not None and position < len(args) and isinstance(args[position], cls):
            template = torch.empty((), dtype=args[position].dtype, device=args[position].device)
            return function(*args[:position], template.expand(args[position].shape), *args[position + 1 :], **kwargs)

        tensors = deferred_in((args, kwargs))
        with packing_once([root.packed for root in state.roots_of(tensors)]):
            if function is Tensor.retain_grad:
                return retain_gradient(args[0])
            for tensor in tensors:
                follow_autograd_functions(tensor, calls.name_of(function))
            reason = "another of its operands has been built"
            if not any([needs_dense(tensor) for tensor in tensors]):  # noqa: C419  # each call has a side effect
                if jagged.is_jagged_view(function, args):
                    return jagged.jagged_view(args, lambda: _build_nested(function, args))
                try:
                    return _record(function, args, kwargs, tensors)
                except Unsupported as refusal:
                    reason = str(refusal)
            return call_materialised(function, args, kwargs, reason)

    @classmethod
    @internals.without_dynamo
    def __torch_dispatch__(cls, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by calls from C++. Autograd has seen them already, and will send its gradient to the link."""
        if function in _ALIASES and (len(args) == 1 or tuple(args[1]) == args[0].shape):
            return state.wrap(cls, replace(args[0]._logits, is_detached=True), args[:1])

        def values(value: object) -> object:
            if not isinstance(value, cls):
                return value
            materialise(value, function.__name__, "it was called from C++")
            state.group_of(value).is_exposed = True
            return real_tensor(value).detach()

        result = function(*map_nested(args, values), **map_nested(kwargs or {}, values))
        return args[0] if internals.mutates_arguments(function) and isinstance(args[0], cls) else result

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        if is_materialised(self):
            return repr(real_tensor(self))
        if self._logits.computed.numel() <= _MOST_PRINTED or (self.numel() <= _MOST_PRINTED and is_narrow_part(self)):
            return repr(recorder_for([self], "repr").materialise(self._logits))
        return f"DeferredLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else format(repr(self), specification)


def from_root(
    root: Root, function: Callable[..., Any], roles: Sequence[Role], args: Sequence[Any], like: Tensor
) -> DeferredLogits:
    """Defers a head, `function(*args)`, whose result would have the shape and dtype of `like`."""
    leave_uncompiled(_is_untraceable)
    logits = EagerRecorder((root,), [], root.hidden.device).root(function, roles, args, like)
    logits.storage.view_group = state.ViewGroup((root,))
    with packing_once([root.packed]):
        return state.wrap(DeferredLogits, logits, [])


def _record(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[DeferredBase]
) -> Any:
    """Applies the call's rule to the `Logits` of `tensors`, and wraps any `Logits` that it returns."""
    recorder = recorder_for(tensors, calls.name_of(function))
    known = {tensor._logits: tensor for tensor in tensors}
    if any(is_materialised(tensor) for tensor in tensors) and writes_in_place(function, kwargs):
        raise Unsupported("they have been built")
    before = {logits.storage: logits.storage.expression for logits in known}
    args, kwargs = map_nested((args, kwargs), lambda arg: arg._logits if isinstance(arg, DeferredLogits) else arg)
    in_float32 = follows_autocast(function) and calls.autocast_widens(function, args, kwargs, recorder.device)
    result = record_call(recorder, function, args, kwargs, in_float32=in_float32)
    # The gradient of any result but a view goes around the logits.
    derived = [leaf for leaf in nested_leaves(result) if isinstance(leaf, (Logits, Tensor)) and leaf.requires_grad]
    for tensor in tensors:
        if any(isinstance(leaf, Tensor) or leaf.storage is not tensor._logits.storage for leaf in derived):
            state.note_bypass(tensor)
    for storage, expression in before.items():
        if storage.expression is not expression:  # the call wrote to it
            storage.view_group.roots = recorder.roots
            state.relink(storage.view_group, recorder.handles, written=tensors[0])

    def as_tensor(value: object) -> object:
        if isinstance(value, Logits):
            return known[value] if value in known else state.wrap(DeferredLogits, value, tensors)
        # Torch's own result would not be a view, and autograd forbids some writes to one.
        return value.clone() if isinstance(value, Tensor) and internals.base_of(value) is not value else value

    return map_nested(result, as_tensor)


def _build_nested(function: Callable[..., Any], args: tuple[Any, ...]) -> Tensor:
    materialise(args[0], "torch.nested", "the nested tensor is used for more than `unbind`")
    return function(*args)


def _is_untraceable(arguments: list[Any], is_fullgraph: bool) -> bool:
    """Whether a compiled function must run eagerly on these arguments.

    Dynamo breaks its graph at deferred logits, which `fullgraph` forbids, and it takes nested ones for torch's own.
    """
    kinds = (jagged.JaggedLogits, DeferredBase) if is_fullgraph else (jagged.JaggedLogits,)
    seen = set()
    while arguments:
        value = arguments.pop()
        if isinstance(value, kinds):
            return True
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_dataclass(type(value)):
            value = getattr(value, "__dict__", ())
        if isinstance(value, dict):
            arguments += value.values()
        elif isinstance(value, (tuple, list)):
            arguments += value
    return False
