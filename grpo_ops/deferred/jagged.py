"""`torch.nested.narrow` of deferred logits, which trainers use to drop padding: they unbind it at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested


class JaggedLogits(Tensor):
    """Gives its sequences as slices of the deferred logits. For anything else it becomes the real nested tensor."""

    _sequences: Callable[[], tuple[Tensor, ...]]
    _real: Callable[[], Tensor]

    @classmethod
    @internals.without_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.unbind, torch.unbind) and [*args[1:], *kwargs.values()] in ([], [0]):
            return args[0]._sequences()
        args, kwargs = map_nested((args, kwargs), lambda value: value._real() if isinstance(value, cls) else value)
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(_REFUSAL)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


_REFUSAL = "Nested deferred logits cannot be given to an autograd function or to C++: clone() them first"


class _Refusing(torch.autograd.Function):
    """Without a node, an autograd function that is given the stand-in would lose its gradient in silence."""

    @staticmethod
    def forward(ctx: Any, jagged: Tensor, values: Tensor) -> Tensor:
        ctx.mark_dirty(jagged)
        return jagged

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise RuntimeError(_REFUSAL)


def jagged_view(values: Tensor, offsets: Tensor, lengths: Tensor | None, real: Callable[[], Tensor]) -> Tensor:
    """Of `[N, V]` logits, whose sequences start at `offsets`."""
    is_tracked = torch.is_grad_enabled()
    made: list[Tensor] = []

    def sequences() -> tuple[Tensor, ...]:
        starts, counts = torch.stack([offsets[:-1], offsets.diff() if lengths is None else lengths]).tolist()
        with torch.set_grad_enabled(is_tracked and torch.is_grad_enabled()):
            return tuple(values.narrow(0, start, count) for start, count in zip(starts, counts, strict=True))

    def real_once() -> Tensor:
        with torch.set_grad_enabled(is_tracked):
            made[:] = made or [real()]
        return made[0]

    like = torch.empty((len(offsets) - 1, *values.shape), dtype=values.dtype, device="meta")
    jagged = internals.storageless_tensor(JaggedLogits, like, values.device)
    jagged._sequences, jagged._real = sequences, real_once
    with internals.without_subclass_overrides():
        return _Refusing.apply(jagged, values)
