"""Rules for indexing, reshaping, splitting, joining, casting and copying.

What matters is what a call does to the last dimension, the vocabulary:

    logits[:, :-1], logits.flatten(0, 1)  # a SELECTION of rows, which the pass applies to the hidden states instead
    logits[..., :100], logits.float()     # ROWWISE
    logits[..., [3, 5]]                   # a consumer: its result is an ordinary tensor
    logits.mT                             # any other VIEW: still deferred, but only to be materialised when it is read

A `stack` of different logits, as in a mixture of models, remembers its members. `torch.stack([a, b]).mean(0)` is then
recorded as an elementwise function of `a` and `b`, and the stack is never built.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import SymInt, Tensor

from grpo_ops._nested import nested_leaves
from grpo_ops._torch_internals import parse_to
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import Kind, Role
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported
from grpo_ops.logits.rules.registry import Call, require_plain, require_rows, row_roles, rule

_EVERYTHING = slice(None)
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}


def _other_view(call: Call, logits: Logits | Tensor, *args: Any, **kwargs: Any) -> Logits:
    """Keeps a view that moves the vocabulary deferred, so that a write to it still reaches its parent."""
    if not isinstance(logits, Logits):
        raise Unsupported("its first argument is not the logits")
    require_plain(args, kwargs)
    return call.recorder.rearrange(Kind.VIEW, *steps.positional(call.function, (logits, *args), kwargs))


rule("t", "movedim", "moveaxis", "diagonal", "unfold", "ravel", Tensor.T.__get__, Tensor.mT.__get__)(_other_view)  # type: ignore[attr-defined]


def _select(call: Call, function: Callable[..., Tensor], logits: Logits, *args: Any) -> Logits:
    """Records a selection of rows."""
    return call.recorder.rearrange(Kind.SELECTION, function, logits, *args)


def _leading_dim(logits: Logits, dim: object) -> int | None:
    """`dim` counted from the front, if it is a dimension before the vocabulary."""
    if logits.has_rows and type(dim) is int and dim != -1 and -logits.ndim <= dim < logits.ndim - 1:
        return dim % logits.ndim
    return None


def _dimensions_taken(part: object) -> int:
    """How many dimensions one part of an index uses up."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, Tensor):
        return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(part, list) and all(type(item) is int for item in part):
        return 1
    if isinstance(part, (int, slice, SymInt)) and not isinstance(part, bool):
        return 1
    raise Unsupported(f"it indexes with a {type(part).__name__}")


def split_index(logits: Logits, index: object) -> tuple[tuple[Any, ...], Any] | None:
    """Splits an index into its parts for the rows and for the vocabulary: `[0, ..., 5]` into `(0, :)` and `5`.

    Returns None if it has no such form.
    """
    parts = list(index) if isinstance(index, tuple) else [index]
    missing = logits.ndim - sum(_dimensions_taken(part) for part in parts)
    dots = [position for position, part in enumerate(parts) if part is Ellipsis]
    if missing < 0 or len(dots) > 1:
        raise Unsupported("its index is not valid")
    if dots and missing == 0 and any(isinstance(part, (Tensor, list)) for part in parts):
        return None  # an empty ellipsis still separates advanced indices
    position = dots[0] if dots else len(parts)
    parts[position : position + 1] = [_EVERYTHING] * missing
    return (tuple(parts[:-1]), parts[-1]) if _dimensions_taken(parts[-1]) == 1 else None


def is_everything(part: object) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


@rule("__getitem__", "getitem")
def _getitem(call: Call, logits: Logits, index: object) -> Logits | Tensor:
    require_plain(index)
    parts = split_index(logits, index) if logits.has_rows else None
    if parts is None:
        return _other_view(call, logits, index)
    rows, columns = parts
    if type(columns) is Tensor and columns.ndim == 0 and columns.dtype in (torch.int64, torch.int32):
        columns = int(columns)  # as torch reads it: the result is a view
    is_list = isinstance(columns, (Tensor, list))
    if rows and all(isinstance(part, Tensor) and part.dtype == torch.int64 for part in (*rows, columns)):
        # logits[arange(n), tokens] is a gather.
        *rows_alike, tokens = call.recorder.run(torch.broadcast_tensors, *rows, columns)
        selected = _select(call, steps.index_rows, logits, tuple(rows_alike))
        tokens = call.recorder.run(steps.from_the_front, tokens, logits.shape[-1])
        return call.recorder.consume(steps.pick, selected, tokens, None, dtype=logits.dtype)
    if is_list and any(isinstance(part, (Tensor, list)) for part in rows):
        raise Unsupported("it indexes rows and vocabulary together")
    if is_everything(columns) or not all(is_everything(part) for part in rows):
        logits = _select(call, steps.index_rows, logits, rows)
    if is_list:
        return _take(call, logits, columns)
    if not isinstance(columns, slice):
        return _column(call, logits, columns)
    return logits if is_everything(columns) else _slice(call, logits, columns)


def _slice(call: Call, logits: Logits, columns: slice) -> Logits:
    return call.recorder.rearrange(Kind.ROWWISE, steps.slice_columns, logits, columns)


def _column(call: Call, logits: Logits, column: int) -> Logits:
    call.recorder.infer(torch.select, logits, -1, column)  # a slice would not notice that it is out of range
    sliced = _slice(call, logits, slice(column, None if column == -1 else column + 1))
    return call.recorder.rearrange(Kind.VIEW, steps.only_column, sliced)


def _take(call: Call, logits: Logits, columns: Tensor | list[int]) -> Tensor:
    """Computes the listed columns of every row."""
    recorder = call.recorder
    if isinstance(columns, Tensor) and columns.ndim != 1:
        taken = _take(call, logits, recorder.run(torch.flatten, columns))
        return recorder.run(torch.reshape, taken, (*logits.shape[:-1], *columns.shape))
    count = recorder.infer(steps.take_columns, logits, columns).shape[-1]
    return recorder.consume(steps.take_columns, logits, columns, dtype=logits.dtype, width=count)


@rule("view", "reshape")
def _reshape(call: Call, logits: Logits | Tensor, *sizes: Any, **kwargs: Any) -> Logits:
    shape = (*sizes, *kwargs.values())
    shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    if not isinstance(logits, Logits) or not all(isinstance(size, (int, SymInt)) for size in shape):
        raise Unsupported("it reinterprets the logits' bytes")
    like = call.recorder.infer(*steps.positional(call.function, (logits, *sizes), kwargs))
    if logits.has_rows and like.ndim and like.shape[-1] == logits.shape[-1]:
        return _select(call, steps.reshape_rows, logits, shape[:-1])
    return call.recorder.rearrange(Kind.VIEW, torch.reshape, logits, shape)


@rule("view_as", "reshape_as")
def _reshape_as(call: Call, logits: Logits | Tensor, other: Logits | Tensor) -> Logits:
    name = call.name.removesuffix("_as")
    return _reshape(Call(call.recorder, getattr(Tensor, name), name), logits, tuple(other.shape))


@rule("flatten")
def _flatten(call: Call, logits: Logits, start_dim: object = 0, end_dim: object = -1) -> Logits:
    return _along_rows(call, logits, [start_dim, end_dim])


@rule("transpose", "swapaxes", "swapdims")
def _transpose(call: Call, logits: Logits, dim0: object, dim1: object) -> Logits:
    return _along_rows(call, logits, [dim0, dim1])


@rule("select", "narrow", "unflatten", "index_select")
def _one_dimension(call: Call, logits: Logits | Tensor, dim: object, *args: Any) -> Logits | Tensor:
    if isinstance(logits, Logits) and logits.has_rows and logits.is_last(dim) and call.name != "unflatten":
        require_plain(args)
        call.recorder.infer(call.function, logits, dim, *args)
        if call.name == "index_select":
            return _take(call, logits, call.recorder.run(torch.flatten, args[0]))
        if all(type(arg) is int for arg in args):
            if call.name == "select":
                return _column(call, logits, args[0])
            start = args[0] + logits.shape[-1] if args[0] < 0 else args[0]
            return _slice(call, logits, slice(start, start + args[1]))
    return _along_rows(call, logits, [dim], *args)


@rule("squeeze")
def _squeeze(call: Call, logits: Logits, dim: object = None) -> Logits:
    if dim is not None:
        return _along_rows(call, logits, [dim])
    if require_rows(logits).shape[-1] == 1:
        return _other_view(call, logits)
    return _select(call, torch.squeeze, logits, tuple(range(logits.ndim - 1)))


@rule("unsqueeze")
def _unsqueeze(call: Call, logits: Logits | Tensor, dim: object) -> Logits:
    if isinstance(logits, Logits) and logits.has_rows and dim not in (-1, logits.ndim):
        return _select(call, torch.unsqueeze, logits, dim)
    return _other_view(call, logits, dim)


@rule("permute")
def _permute(call: Call, logits: Logits | Tensor, *order: Any, dims: Sequence[int] | None = None) -> Logits:
    order = tuple(dims) if dims is not None else tuple(nested_leaves(order))
    if isinstance(logits, Logits) and logits.has_rows and order and logits.is_last(order[-1]):
        return _select(call, torch.permute, logits, order)
    return _other_view(call, logits, order)


def _along_rows(call: Call, logits: Logits | Tensor, dims: Sequence[object], *args: Any) -> Logits:
    """Records a call on `dims`, which is a selection of rows if they all come before the vocabulary."""
    require_plain(args)
    if not isinstance(logits, Logits) or any(_leading_dim(logits, dim) is None for dim in dims):
        return _other_view(call, logits, *dims, *args)
    return _select(call, call.function, logits, *dims, *args)


def _require_leading(logits: Logits | Tensor, dim: object) -> int:
    leading = _leading_dim(logits, dim) if isinstance(logits, Logits) else None
    if leading is None:
        raise Unsupported("it splits the vocabulary")
    return leading


@rule("unbind")
def _unbind(call: Call, logits: Logits, dim: object = 0) -> tuple[Logits, ...]:
    dim = _require_leading(logits, dim)
    return tuple(_select(call, torch.select, logits, dim, number) for number in range(logits.shape[dim]))


@rule("split", "split_with_sizes")
def _split(call: Call, logits: Logits, split_size: int | Sequence[int], dim: object = 0) -> tuple[Logits, ...]:
    dim = _require_leading(logits, dim)
    count = len(call.recorder.infer(torch.split, logits, split_size, dim))
    sizes = list(split_size) if isinstance(split_size, Sequence) else [split_size] * count
    stops = list(itertools.accumulate(sizes))
    pieces = [(*[_EVERYTHING] * dim, slice(start, stop)) for start, stop in zip([0, *stops], stops, strict=False)]
    return tuple(_select(call, steps.index_rows, logits, piece) for piece in pieces)


@rule("chunk")
def _chunk(call: Call, logits: Logits, chunks: int, dim: object = 0) -> tuple[Logits, ...]:
    dim = _require_leading(logits, dim)
    count = len(call.recorder.infer(torch.chunk, logits, chunks, dim))
    return tuple(_select(call, steps.chunk_rows, logits, chunks, dim, number) for number in range(count))


def positions(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.arange(math.prod(shape), device=device).view(shape)


def rows_shown(recorder: Recorder, views: Sequence[Logits]) -> list[Tensor]:
    """For each of some views of one tensor, which of that tensor's rows it shows, as flat numbers in `[..., 1]`."""
    all_rows = recorder.run(positions, (*views[0].storage.like.shape[:-1], 1), views[0].device)
    shown = []
    for view in views:
        rows = all_rows
        for step, args in view.views:
            if step.kind is Kind.SELECTION:
                rows = recorder.run(step.function, rows, *args)
        shown.append(rows)
    return shown


@rule("cat", "concat", "concatenate", "stack")
def _join(call: Call, tensors: Sequence[Logits | Tensor], dim: int = 0) -> Logits:
    """Rows of the same logits that are put together again, as in `cat([z[0, 2:], z[1]])`, are one selection."""
    first = next(each for each in tensors if isinstance(each, Logits))
    views = [each for each in tensors if isinstance(each, Logits) and _shows_rows_of(each, first)]
    if len(views) < len(tensors):
        return _stack(call.recorder, tensors, dim) if call.name == "stack" else _join_columns(call, tensors, dim)
    like = call.recorder.infer(call.function, views, dim)
    whole = replace(first.whole(), is_detached=first.is_detached)
    if dim % like.ndim == like.ndim - 1 or whole.ndim == 1:
        raise Unsupported("it joins along the vocabulary")
    numbers = call.recorder.run(call.function, rows_shown(call.recorder, views), dim)
    return _select(call, steps.index_rows, whole, tuple(call.recorder.run(_as_index, numbers, whole.shape[:-1])))


def _shows_rows_of(view: Logits, first: Logits) -> bool:
    if not (view.has_rows and view.storage is first.storage and view.is_detached == first.is_detached):
        return False
    return all(step.kind is Kind.SELECTION or step.function is steps.detach for step, _ in view.views)


def _join_columns(call: Call, tensors: Sequence[Logits | Tensor], dim: object) -> Logits:
    if not all(each.ndim == tensors[0].ndim for each in tensors) or dim not in (-1, tensors[0].ndim - 1):
        raise Unsupported("it joins more than rows of the same logits")
    return call.recorder.rowwise(steps.join_columns, *tensors, roles=row_roles(tensors), any_width=True)


def _as_index(numbers: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Turns flat row numbers into one index for each leading dimension."""
    return tuple(numbers[..., 0] // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def _stack(recorder: Recorder, tensors: Sequence[Logits | Tensor], dim: int) -> Logits:
    like, roles = recorder.infer(torch.stack, list(tensors), dim), row_roles(tensors)
    if not all(each.has_rows and each.dtype == like.dtype for each in tensors if isinstance(each, Logits)):
        raise Unsupported("it stacks logits of different dtypes, or that are no longer rows over the vocabulary")
    members = [_snapshot(recorder, each) for each in tensors]
    stack = recorder.rowwise(steps.stack, dim, *members, roles=(Role.SHARED, *roles), kind=Kind.VIEW)
    stack.storage.stacked = dim % like.ndim, members
    return stack


def reduce_stack(recorder: Recorder, name: str, stack: Logits | Tensor, dim: object) -> Logits | None:
    """Records the reduction `name` over the members of a stack. Returns None unless `dim` is a stack's dimension."""
    if not isinstance(stack, Logits) or stack.views or stack.storage.stacked is None:
        return None
    own, members = stack.storage.stacked
    if dim not in (own, own - stack.ndim, [own], [own - stack.ndim], (own,), (own - stack.ndim,)):
        return None
    if not stack.requires_grad and recorder.grad_enabled and any(each.requires_grad for each in members):
        return None  # it was made under no_grad
    return recorder.rowwise(steps.reduce_stack, name, *members, roles=(Role.SHARED, *row_roles(members)))


def _snapshot(recorder: Recorder, member: Logits | Tensor) -> Logits | Tensor:
    """A copy, since `stack` copies, and a later write to the member must not show in it."""
    if isinstance(member, Tensor):
        return recorder.run(torch.clone, member)
    return recorder.rearrange(Kind.ROWWISE, steps.copy, member, torch.preserve_format)


@rule("detach", Tensor.data.__get__)  # type: ignore[attr-defined]
def _detach(call: Call, logits: Logits) -> Logits:
    return call.recorder.rearrange(Kind.ROWWISE, steps.detach, logits)


@rule("clone")
def _clone(call: Call, logits: Logits, *, memory_format: torch.memory_format | None = None) -> Logits:
    return call.recorder.rearrange(Kind.ROWWISE, steps.copy, logits, _row_format(memory_format))


@rule("contiguous")
def _contiguous(
    call: Call, logits: Logits, *, memory_format: torch.memory_format | None = torch.contiguous_format
) -> Logits:
    if memory_format == torch.contiguous_format and logits.like.is_contiguous():
        return logits
    return _clone(call, logits, memory_format=memory_format)


def _row_format(memory_format: torch.memory_format | None) -> torch.memory_format:
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        raise Unsupported(f"it asks for {memory_format}")
    return memory_format or torch.preserve_format


@rule(*_CASTS)
def _cast(call: Call, logits: Logits) -> Logits:
    return call.recorder.cast(logits, _CASTS[call.name])


@rule("to", "type", "type_as", "cpu")
def _to(call: Call, logits: Logits | Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Logits:
    if call.name == "cpu":
        args = ("cpu", *args)
    if args and isinstance(args[0], (Tensor, Logits)):
        args = (args[0].device, args[0].dtype, *args[1:])
    if not isinstance(logits, Logits) or (call.name == "type" and not (args and isinstance(args[0], torch.dtype))):
        raise Unsupported("no rule covers these arguments")
    if len(args) > 2 and isinstance(args[-2], bool):  # non_blocking, then copy
        args, copy = args[:-1], args[-1]
    device, dtype, _, memory_format = parse_to(*args, **kwargs)
    own = logits.device
    moves = device is not None and (device.type != own.type or device.index not in (None, own.index))
    result = call.recorder.cast(logits, dtype or logits.dtype)
    if memory_format is not None or ((copy or moves) and result is logits):
        result = _clone(call, result, memory_format=memory_format)
    if moves:
        result.device = call.recorder.move_to(device)
    return result
