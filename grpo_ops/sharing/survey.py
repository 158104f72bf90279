"""Watches the torch functions that a model calls during the probe, for those that combine tokens.

Comparing numbers is not enough. A `topk` over the tokens that keeps 64 of them changes nothing in a row of 11, and a
convolution whose weights start at zero changes nothing yet. But the calls themselves show. The probe's sizes are
unusual, so an axis of 11 or 23 is taken for the tokens:

    x.softmax(-1)    # x is [3, 11, 64]: along the features, so each token is by itself
    x.cumsum(1)      # along an axis of 11, so it combines tokens

`Watch` reports each call as an `Operation`. `Survey` listens during a plain run, and finds the blocks that the
token-wise form may run on the distinct tokens. `PackedWatch` listens during a packed run, where nothing outside
attention may work along the row.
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
from grpo_ops.sharing.forms import Handler, handled, is_one_input, pass_on
from grpo_ops.sharing.running import CannotShare
from grpo_ops.sharing.trial import token_errors
from grpo_ops.sharing.trunk import Trunk

_BY_ORDER = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "topk", "kthvalue", "roll", "flip"}
# These count only on floats. On integers, they just count or group the tokens that each expert gets.
_OF_FLOATS = {"sum", "mean", "softmax", "log_softmax", "logsumexp", "amax", "amin", "max", "min", "std", "var", "sort"}
_CUTS = re.compile(r"getitem|narrow|.*split.*|chunk|unbind|select|diff|unfold")
_DIM_IS_THIRD = {"topk", "kthvalue", "roll"}
_DIM_IS_LAST = {"topk", "kthvalue", "sort", "argsort"}
_GEMM = re.compile(r"linear|.*matmul.*|.*mm|einsum")
_BETWEEN_RANKS = re.compile(r"all_to_all.*|isend|irecv")
_MOST_EXPERTS_PER_TOKEN = 16
_ROUNDING = 1e-4  # of one block, in fp32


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
        """Whether it picks among entries, as a router does among experts."""
        return self.name in ("topk", "argmax", "sort", "argsort")

    @property
    def exchanges_tokens(self) -> bool:
        return bool(_BETWEEN_RANKS.fullmatch(self.name))

    @property
    def axes(self) -> list[int]:
        """The sizes of the axes along which it combines entries."""
        values = self.args[0] if self.args else None
        if not isinstance(values, Tensor) or not values.ndim:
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
        values = self.args[0] if self.args else None
        if not isinstance(values, Tensor) or not values.is_floating_point():
            return False
        if self.name == "pad":
            widths = self.args[1] if len(self.args) > 1 else self.kwargs["pad"]
            return any(width and values.shape[-1 - at // 2] == columns for at, width in enumerate(widths))
        if not _CUTS.fullmatch(self.name):
            return False
        if any(isinstance(each, Tensor) and each.ndim for each in nested_leaves(self.args[1:])):  # not by fixed places
            return False
        parts = _float_shapes((self.result, self.kwargs.get("out")))
        return any(shape.count(columns) != values.shape.count(columns) for shape in parts)

    def combines(self, tokens: int) -> bool:
        """Whether it works along an axis of so many tokens, or of a few entries for each, as for a token's experts."""
        return any(size % tokens == 0 and 0 < size // tokens <= _MOST_EXPERTS_PER_TOKEN for size in self.axes)


def _float_shapes(nested: object) -> list[torch.Size]:
    return [each.shape for each in nested_leaves(nested) if isinstance(each, Tensor) and each.is_floating_point()]


def _is_out_of_range(ids: Tensor, table: Tensor) -> bool:
    return type(ids) is Tensor and table.ndim == 2 and bool(((ids < 0) | (ids >= len(table))).any())


class Watch(TorchFunctionMode):
    """Reports each call of a torch function to the current listener."""

    def __init__(self) -> None:
        super().__init__()
        self._listener: Callable[[Operation], None] | None = None

    @contextlib.contextmanager
    def reporting_to(self, listener: Callable[[Operation], None] | None) -> Iterator[None]:
        earlier, self._listener = self._listener, listener
        try:
            yield
        finally:
            self._listener = earlier

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        kwargs = kwargs or {}
        if function is torch.rand and args in (([],), ((),)):
            return torch.ones(())  # whether to skip a layer is drawn once for the whole batch, in any form
        if function is torch.nn.functional.embedding and _is_out_of_range(*args[:2]):
            raise CannotShare("it looks up an embedding that it does not have")  # that would end a GPU's process
        result = function(*args, **kwargs)
        if self._listener is not None and name != "get":  # reading an attribute, such as `shape`
            self._listener(Operation(name, args, kwargs, result))
        return result


@dataclass
class _Findings:
    """What a module has been seen to do, its children included."""

    multiplies: bool = False
    has_router: bool = False
    is_token_wise: bool = True


class Survey:
    """Follows one plain run on `ids`, module by module."""

    def __init__(self, trunk: Trunk, ids: Tensor, watch: Watch) -> None:
        self._trunk, self._ids, self._watch = trunk, ids, watch
        self._seen = {trunk.module: _Findings(is_token_wise=False)}
        self._running = [trunk.module]  # the stack of modules that are being called
        self.is_low_precision = False  # whether anything is rounded to less than fp32
        self.why_rows_mix: str | None = None

    @property
    def has_router(self) -> bool:
        return any(seen.has_router for seen in self._seen.values())

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        handlers: dict[nn.Module, Handler] = {
            module: functools.partial(self._run, module) for module in self._trunk.modules
        }
        with handled(handlers), self._watch.reporting_to(self._note):
            yield

    def blocks(self, besides: set[nn.Module]) -> list[nn.Module]:
        """The outermost token-wise modules that hold a GEMM, and none of the modules in `besides`."""
        found: dict[nn.Module, None] = {}
        pending = [self._trunk.module]
        while pending:
            module = pending.pop()
            seen = self._seen.get(module, _Findings())
            if seen.multiplies and seen.is_token_wise and besides.isdisjoint(module.modules()):
                found[module] = None
            else:
                pending += module.children()
        return list(found)

    def _note(self, operation: Operation) -> None:
        is_float = isinstance(operation.result, Tensor) and operation.result.is_floating_point()
        self.is_low_precision |= is_float and operation.result.dtype.itemsize < 4
        has_rows = getattr(next(iter(operation.args), None), "shape", ())[:1] == self._ids.shape[:1]
        if operation.exchanges_tokens or (not has_rows and operation.combines(self._ids.numel())):
            place = type(self._running[-1]).__name__
            self.why_rows_mix = self.why_rows_mix or f"its {place} calls {operation.name} on all rows' tokens together"
        columns = self._ids.shape[1]
        mixes = columns in operation.axes or operation.counts_columns(columns)
        is_gemm, chooses = operation.is_gemm, operation.chooses
        if is_gemm or chooses or mixes:
            for module in self._running:
                seen = self._seen[module]
                seen.multiplies |= is_gemm
                seen.has_router |= chooses
                seen.is_token_wise &= not mixes

    def _run(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        seen = self._seen.setdefault(module, _Findings())
        is_quantised = _is_quantised(module)
        is_linear = is_quantised or isinstance(module, nn.Linear)
        self.is_low_precision |= is_quantised
        given = args[0].clone() if is_one_input(args, kwargs, self._ids.shape) else None  # it may be written to
        self._running.append(module)
        try:
            # A quantised layer may take its scales from all tokens, which are the same with or without their copies.
            with self._watch.reporting_to(None) if is_quantised else contextlib.nullcontext():
                output = forward(*args, **kwargs)
            if is_linear:
                for each in self._running:
                    self._seen[each].multiplies = True
        finally:
            self._running.pop()
        if given is None or not self._has_a_row_per_token(output) or not torch.equal(given, args[0]):
            seen.is_token_wise = False
        elif seen.is_token_wise and seen.multiplies and type(module) is not nn.Linear:
            self._try_shuffled(module, lambda tokens: _first(forward(tokens, *args[1:], **kwargs)), given)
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

    def _try_shuffled(self, module: nn.Module, block: Callable[[Tensor], Tensor], given: Tensor) -> None:
        """Runs a block again with its tokens shuffled. It is token-wise only if their results move with them."""
        seen = self._seen[module]
        tokens, count = given.flatten(0, 1), self._ids.numel()
        tolerance = 2 * torch.finfo(torch.bfloat16).eps if self.is_low_precision else _ROUNDING
        places = torch.arange(count, device=tokens.device)
        order = (places * 7 + 5) % count
        # The same calls are made whatever their results, so that the ranks of a sharded model stay in step.
        with handled(dict.fromkeys(module.modules(), pass_on)), self._watch.reporting_to(None):
            kept, moved = (block(tokens[index].view(given.shape)).reshape(count, -1) for index in (places, order))
            errors = token_errors(moved, kept[order])
            # Most tokens get the very same bits, unless experts' results are summed in no fixed order.
            seen.is_token_wise = bool(errors.max() <= tolerance and (seen.has_router or errors.median() <= _ROUNDING))


def _first(output: Any) -> Any:
    return output[0] if type(output) is tuple and output else output


def _is_quantised(module: nn.Module) -> bool:
    if isinstance(module, nn.Linear) and type(module.weight) not in (Tensor, nn.Parameter):
        return True
    return next(module.children(), None) is None and hasattr(module, "in_features") and has_packed_weights(module)


class PackedWatch:
    """Collects reasons against the packed form, in a row of `count` tokens. It skips `blocks`, which are token-wise."""

    def __init__(self, watch: Watch, blocks: Sequence[nn.Module], count: int) -> None:
        self._watch, self._blocks, self._count = watch, blocks, count
        self.reasons: list[str] = []

    @contextlib.contextmanager
    def around_trunk(self) -> Iterator[None]:
        with self._watch.reporting_to(self._in_trunk), handled(dict.fromkeys(self._blocks, self._unwatched)):
            yield

    def around_our_code(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.reporting_to(None)

    def around_attention(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.reporting_to(self._in_attention)

    def _unwatched(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._watch.reporting_to(None):
            return forward(*args, **kwargs)

    def _in_trunk(self, operation: Operation) -> None:
        if operation.combines(self._count) or operation.counts_columns(self._count):
            self.reasons.append(f"it calls {operation.name} along the row, outside attention")

    def _in_attention(self, operation: Operation) -> None:
        if operation.name in ("arange", "tril", "triu"):
            self.reasons.append(f"its attention function calls {operation.name}, as for a mask of its own")
