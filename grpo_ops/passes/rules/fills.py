"""The spellings of a ban: one number written to the same columns of every row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_ops.passes import steps
from grpo_ops.passes.recorder import Logits, Recorder

FILLS = "masked_fill", "where", "index_fill", "scatter"


class Fill(NamedTuple):
    logits: Logits
    columns: Any  # anything that indexes the last dimension
    value: Any


def is_constant(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad and not value.is_complex()
    return isinstance(value, (int, float))


def without_repeats(recorder: Recorder, operand: Any) -> Any:
    """`operand` as it was before `expand`, and `[1, ..., 1, V]` as `[V]`."""
    if not isinstance(operand, Tensor) or operand.ndim < 2 or operand.layout != torch.strided or operand.is_nested:
        return operand
    repeats = [stride == 0 and size > 1 for size, stride in zip(operand.shape[:-1], operand.stride(), strict=False)]
    if any(repeats) and not operand.requires_grad:
        operand = recorder.run(steps.index_rows, operand, tuple(slice(1 if each else None) for each in repeats))
    return recorder.run(torch.flatten, operand) if all(size == 1 for size in operand.shape[:-1]) else operand


def as_fill(recorder: Recorder, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fill | None:
    """The call, if it is one. It is known to be valid."""
    names = {"masked_fill": ("mask", "value"), "where": ("input", "other")}.get(name, ("dim", "index", "value"))
    if name not in FILLS or not args or set(kwargs) != set(names[len(args) - 1 :]):
        return None
    logits, *rest = *args, *(kwargs[each] for each in names[len(args) - 1 :])
    if name == "where":
        condition, first = (rest[0], logits) if function is Tensor.where else (logits, rest[0])
        if isinstance(first, Logits) and isinstance(condition, Tensor):
            logits, rest = first, [recorder.run(torch.logical_not, without_repeats(recorder, condition)), rest[1]]
        else:
            logits, rest = rest[1], [condition, first]
    *dim, columns, value = rest
    if not (isinstance(logits, Logits) and logits.has_rows and isinstance(columns, Tensor) and is_constant(value)):
        return None
    if (dim and not logits.is_last(dim[0])) or (name == "scatter" and columns.shape[:-1] != logits.shape[:-1]):
        return None
    columns = without_repeats(recorder, columns)
    is_one_row = columns.ndim <= 1 if dim else columns.shape == logits.shape[-1:]
    return Fill(logits, columns, value) if is_one_row else None


def record_fill(recorder: Recorder, logits: Logits, columns: Any, value: Any) -> Logits:
    if not (isinstance(columns, Tensor) and columns.dtype == torch.bool and columns.ndim == 1):
        columns = recorder.run(steps.column_mask, logits.shape[-1], columns, logits.device)
    return recorder.rowwise(steps.fill_columns, logits, columns, value)
