"""Keeps logits deferred through `torch.nested.narrow`, with which some trainers drop padding.

    nested = torch.nested.narrow(logits, 1, starts, lengths, layout=torch.jagged)
    torch.cat(nested.unbind()).logsumexp(-1)

Torch's own nested tensor would ask for the logits' memory, although these trainers only `unbind` it. The one made here
answers `unbind` with slices of the deferred logits, and materialises them for anything else.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops.logits import calls
from grpo_ops.logits.state import own_node

# Under a dispatch mode, C++ asks for these through Python. None of them needs values.
_QUESTIONS = """requires_grad grad_fn is_leaf layout device dim size stride numel storage_offset is_contiguous
    is_non_overlapping_and_dense sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous""".split()
_REFUSAL = "Nested deferred logits have no gradient of their own: call retain_grad() on them before unbind()"


def is_jagged_view(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether this is the call that `torch.nested.narrow` ends in, on `[N, V]` logits whose rows stay whole."""
    return internals.makes_jagged_view(function) and args[0].ndim == 2 and args[4:5] == (1,)


def jagged_view(args: tuple[Any, ...], build: Callable[[], Tensor]) -> Tensor:
    """`build` materialises the logits, and returns torch's own nested tensor of them."""
    rows, offsets, _, lengths, *_ = args
    jagged = _AsJagged.apply(rows, offsets, lengths)
    jagged._rows = rows if jagged.requires_grad else rows.detach()
    jagged._build = build
    jagged._node = own_node(jagged)
    return jagged


class JaggedLogits:
    """A mixin for torch's nested tensor class."""

    _rows: Tensor  # the deferred logits
    _build: Callable[[], Tensor]
    _node: Node | None  # its grad_fn when it was made
    _real: Tensor | None = None
    _is_bypassed = False  # `unbind` has handed out slices whose gradient does not pass through this tensor

    @classmethod
    @internals.without_dynamo
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if calls.reads_metadata(function, args, kwargs) or calls.name_of(function).split(".")[0] in _QUESTIONS:
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[misc]
        given: list[Any] = [leaf for leaf in nested_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if any(own_node(each) is not each._node for each in given):
            raise RuntimeError("An autograd function wrote to nested deferred logits: give it their clone()")
        is_unbind = function in (Tensor.unbind, torch.unbind) and [*args[1:], *kwargs.values()] in ([], [0])
        if is_unbind and args and args[0]._real is None:
            return args[0]._sequences()
        is_bypassed = any(each._is_bypassed for each in given)
        if is_bypassed and (function is Tensor.retain_grad or calls.concerns_autograd(function)):
            raise RuntimeError(_REFUSAL)
        args, kwargs = map_nested((args, kwargs), lambda value: value._built() if isinstance(value, cls) else value)
        return function(*args, **kwargs)

    def _sequences(self: Any) -> tuple[Tensor, ...]:
        offsets, lengths = self.offsets(), self.lengths()
        starts, counts = torch.stack([offsets[:-1], offsets.diff() if lengths is None else lengths]).tolist()
        self._is_bypassed |= self.requires_grad and torch.is_grad_enabled()
        return tuple(self._rows.narrow(0, start, count) for start, count in zip(starts, counts, strict=True))

    def _built(self: Any) -> Tensor:
        if self._real is None:
            with torch.inference_mode(self.is_inference()), torch.set_grad_enabled(self.requires_grad):
                self._real = self._build()
        return self._real


class _AsJagged(torch.autograd.Function):
    """Makes the nested tensor. If the user hands that to an autograd function, its gradient arrives here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
        return internals.jagged_tensor(JaggedLogits, rows.detach(), offsets, lengths)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.values(), None, None
