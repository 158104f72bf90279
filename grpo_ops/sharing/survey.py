"""Watches a model's calls of torch functions for those that combine tokens, whose effect a small batch may hide.

Follows one plain forward pass, to find the blocks that are shown to treat each token by itself.

Watches a packed run for what would go wrong only in longer rows, or with other weights.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_ops._heads import has_packed_weights
from grpo_ops._nested import nested_leaves
from grpo_ops.sharing.forms import handled, is_one_input, pass_on
from grpo_ops.sharing.running import CannotShare
from grpo_ops.sharing.trial import token_errors
from grpo_ops.sharing.trunk import Trunk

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


_ROUNDING = 1e-4  # of one block, in fp32


@dataclass
class _Seen:
    multiplies: bool = False
    routes: bool = False
    is_token_wise: bool = True


class Survey:
    def __init__(self, trunk: Trunk, ids: Tensor, watch: Watch) -> None:
        self._trunk, self._ids, self._watch = trunk, ids, watch
        self._seen, self._running = {trunk.module: _Seen(is_token_wise=False)}, [trunk.module]
        self.is_coarse = False  # whether anything is rounded to less than fp32
        self.why_rows_mix: str | None = None

    @property
    def routes(self) -> bool:
        return any(seen.routes for seen in self._seen.values())

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        handlers: Any = {module: functools.partial(self._run, module) for module in self._trunk.modules}
        with handled(handlers), self._watch.telling(self._note):
            yield

    def blocks(self, besides: set[nn.Module]) -> list[nn.Module]:
        """The outermost ones that hold a GEMM, and nothing that must see the whole batch."""
        found: dict[nn.Module, None] = {}
        pending = [self._trunk.module]
        while pending:
            seen = self._seen.get(module := pending.pop(), _Seen())
            if seen.multiplies and seen.is_token_wise and besides.isdisjoint(module.modules()):
                found[module] = None
            else:
                pending += module.children()
        return list(found)

    def _note(self, operation: Operation) -> None:
        is_float = isinstance(operation.result, Tensor) and operation.result.is_floating_point()
        self.is_coarse |= is_float and operation.result.dtype.itemsize < 4
        has_rows = getattr(next(iter(operation.args), None), "shape", ())[:1] == self._ids.shape[:1]
        if operation.exchanges_tokens or (not has_rows and operation.combines(self._ids.numel())):
            place = type(self._running[-1]).__name__
            self.why_rows_mix = self.why_rows_mix or f"its {place} calls {operation.name} on all rows' tokens together"
        is_gemm, chooses, columns = operation.is_gemm, operation.chooses, self._ids.shape[1]
        mixes = columns in operation.axes or operation.counts_columns(columns)
        for seen in (self._seen[module] for module in self._running) if is_gemm or chooses or mixes else ():
            seen.multiplies |= is_gemm
            seen.routes |= chooses
            seen.is_token_wise &= not mixes

    def _run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        seen, is_quantised = self._seen.setdefault(module, _Seen()), _is_quantised(module)
        is_linear = is_quantised or isinstance(module, nn.Linear)
        self.is_coarse |= is_quantised
        given = args[0].clone() if is_one_input(args, kwargs, self._ids.shape) else None  # it may be written to
        self._running.append(module)
        try:
            # A quantised layer may take its scales from all tokens, which are the same with or without their copies.
            with self._watch.telling(None) if is_quantised else contextlib.nullcontext():
                output = forward(*args, **kwargs)
            for each in self._running if is_linear else ():
                self._seen[each].multiplies = True
        finally:
            self._running.pop()
        if given is None or not self._has_a_row_per_token(output) or not torch.equal(given, args[0]):
            seen.is_token_wise = False
        elif seen.is_token_wise and seen.multiplies and type(module) is not nn.Linear:
            self._try_out(module, lambda tokens: _first(forward(tokens, *args[1:], **kwargs)), given)
        return output

    def _has_a_row_per_token(self, output: Any) -> bool:
        parts = [each for each in output if each is not None] if type(output) is tuple else [output]
        return isinstance(_first(output), Tensor) and all(
            type(each) is Tensor
            and each.is_floating_point()
            and (
                (each.ndim > 2 and each.shape[:2] == self._ids.shape)
                or (each.ndim, len(each)) == (2, self._ids.numel())
            )
            for each in parts
        )

    def _try_out(self, module: nn.Module, block: Callable[[Tensor], Tensor], given: Tensor) -> None:
        """With its tokens in other places."""
        seen, tokens, count = self._seen[module], given.flatten(0, 1), self._ids.numel()
        tolerance = max(_ROUNDING, 2 * torch.finfo(torch.bfloat16).eps * self.is_coarse)
        places = torch.arange(count, device=tokens.device)
        order = (places * 7 + 5) % count
        # The same calls are made whatever their results, so that the ranks of a sharded model stay in step.
        with handled(dict.fromkeys(module.modules(), pass_on)), self._watch.telling(None):
            kept, moved = (block(tokens[index].view(given.shape)).reshape(count, -1) for index in (places, order))
            errors = token_errors(moved, kept[order])
            # Most tokens get the very same bits, unless experts' results are summed in no fixed order.
            seen.is_token_wise = bool(errors.max() <= tolerance and (seen.routes or errors.median() <= _ROUNDING))


def _first(output: Any) -> Any:
    return output[0] if type(output) is tuple and output else output


def _is_quantised(module: nn.Module) -> bool:
    if isinstance(module, nn.Linear) and type(module.weight) not in (Tensor, nn.Parameter):
        return True
    return next(module.children(), None) is None and hasattr(module, "in_features") and has_packed_weights(module)


class PackedWatch:
    """`blocks` are known to treat each token by itself, and `count` is the packed row's length."""

    def __init__(self, watch: Watch, blocks: Sequence[nn.Module], count: int) -> None:
        self._watch, self._blocks, self._count = watch, blocks, count
        self.signs: list[str] = []

    @contextlib.contextmanager
    def around_trunk(self) -> Iterator[None]:
        with self._watch.telling(self._in_trunk), handled(dict.fromkeys(self._blocks, self._unwatched)):
            yield

    def around_our_code(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.telling(None)

    def around_attention(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.telling(self._in_attention)

    def _unwatched(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._watch.telling(None):
            return forward(*args, **kwargs)

    def _in_trunk(self, operation: Operation) -> None:
        if operation.combines(self._count) or operation.counts_columns(self._count):
            self.signs.append(f"it calls {operation.name} along the row, outside attention")

    def _in_attention(self, operation: Operation) -> None:
        if operation.name in ("arange", "tril", "triu"):
            self.signs.append(f"its attention function calls {operation.name}, as for a mask of its own")
