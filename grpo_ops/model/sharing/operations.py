"""Watches a model's calls of torch functions for those that combine tokens, whose effect a small batch may hide."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from grpo_ops._nested import nested_leaves
from grpo_ops.model.sharing.running import CannotShare

_BY_ORDER = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "topk", "kthvalue", "roll", "flip"}
# On integers, these only count or group the tokens that each expert gets.
_OF_FLOATS = {"sum", "mean", "softmax", "log_softmax", "logsumexp", "amax", "amin", "max", "min", "std", "var", "sort"}
_CUTS = re.compile(r"getitem|narrow|.*split.*|chunk|unbind|select|diff|unfold")
_DIM_IS_THIRD = {"topk", "kthvalue", "roll"}
_DIM_IS_LAST = {"topk", "kthvalue", "sort", "argsort"}
_GEMM = re.compile(r"linear|.*matmul.*|.*mm|einsum")
_BETWEEN_RANKS = re.compile(r"all_to_all.*|isend|irecv")
_MOST_EXPERTS_PER_TOKEN = 16


class Operation(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def is_gemm(self) -> bool:
        return bool(_GEMM.fullmatch(self.name))

    @property
    def chooses(self) -> bool:
        return self.name in ("topk", "argmax", "sort", "argsort")

    @property
    def exchanges_tokens(self) -> bool:
        return bool(_BETWEEN_RANKS.fullmatch(self.name))

    @property
    def axes(self) -> list[int]:
        """The sizes of the axes along which it combines entries."""
        if not self.args or not isinstance(values := self.args[0], Tensor) or not values.ndim:
            return []
        if self.name == "scaled_dot_product_attention":
            return [values.shape[-2]]
        if self.name.startswith(("conv1d", "conv2d", "avg_pool", "max_pool", "fft")):
            return list(values.shape[2:])
        if self.name not in _BY_ORDER and not (self.name in {*_OF_FLOATS, "argsort"} and values.is_floating_point()):
            return []
        named = [self.kwargs[name] for name in ("dim", "dims", "axis", "other") if name in self.kwargs]
        dims = [*named, *self.args[2 if self.name in _DIM_IS_THIRD else 1 :], None][0]
        if dims is None or isinstance(dims, bool):
            return [values.shape[-1]] if self.name in _DIM_IS_LAST else list(values.shape)
        dims = dims if isinstance(dims, (tuple, list)) else [dims]
        return [values.shape[dim] for dim in dims if isinstance(dim, int)]

    def counts_columns(self, columns: int) -> bool:
        """Whether it numbers, cuts or shifts an axis of this size, and so treats entries by their place on it."""
        if self.name == "arange":
            return len(self.result) == columns
        if not self.args or not isinstance(values := self.args[0], Tensor) or not values.is_floating_point():
            return False
        if self.name == "pad":
            widths = self.args[1] if len(self.args) > 1 else self.kwargs["pad"]
            return any(width and values.shape[-1 - at // 2] == columns for at, width in enumerate(widths))
        if not _CUTS.fullmatch(self.name) or any(
            isinstance(each, Tensor) and each.ndim for each in nested_leaves(self.args[1:])
        ):
            return False
        parts = _float_shapes((self.result, self.kwargs.get("out")))
        return any(shape.count(columns) != values.shape.count(columns) for shape in parts)

    def combines(self, tokens: int) -> bool:
        """Whether it works along an axis of so many tokens, or of their places with experts."""
        return any(size % tokens == 0 and 0 < size // tokens <= _MOST_EXPERTS_PER_TOKEN for size in self.axes)


def _float_shapes(nested: Any) -> list[torch.Size]:
    return [each.shape for each in nested_leaves(nested) if isinstance(each, Tensor) and each.is_floating_point()]


def _is_out_of_range(ids: Tensor, table: Tensor) -> bool:
    return type(ids) is Tensor and table.ndim == 2 and bool(((ids < 0) | (ids >= len(table))).any())


class Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._listener: Callable[[Operation], None] | None = None

    @contextlib.contextmanager
    def telling(self, listener: Callable[[Operation], None] | None) -> Iterator[None]:
        earlier, self._listener = self._listener, listener
        try:
            yield
        finally:
            self._listener = earlier

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        if function is torch.rand and args in (([],), ((),)):
            return torch.ones(())  # whether to skip a layer is drawn once for the whole batch, in any form
        if function is torch.nn.functional.embedding and _is_out_of_range(*args[:2]):
            raise CannotShare("it looks up an embedding that it does not have")  # that would end a GPU's process
        result = function(*args, **kwargs)
        if self._listener is not None and name != "get":
            self._listener(Operation(name, args, kwargs, result))
        return result
