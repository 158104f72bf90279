"""Rules for writes in place, to logits or through a view of them.

A write to a whole tensor records the out-of-place function, and makes its result the storage's new contents. A write
through a view must become an edit of the whole tensor. That is done for a ban, a bias and a scale:

    z /= 0.7           ->  z = z / 0.7
    z[..., 5] = -inf   ->  z = fill_columns(z, mask_of_column_5, -inf)
    z[0, :, :3] += 2   ->  z = where(mask_of_sequence_0, z + [2, 2, 2, 0, ...], z)
    z[:, :-1] /= 0.7   ->  z = z / factor_of_each_row
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import Kind, Role
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported
from grpo_ops.logits.rules.elementwise import (
    CANONICAL,
    UNFOLDABLE,
    as_fill,
    is_constant,
    record_fill,
    role_of,
    without_repeats,
)
from grpo_ops.logits.rules.registry import Call, apply_rule, require_plain, require_rows, rule
from grpo_ops.logits.rules.views import is_everything, positions, rows_shown, split_index

_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div", "itruediv": "div", "ipow": "pow"}
_WITH_IN_PLACE_FORM = (*CANONICAL, *UNFOLDABLE, "index_fill", "scatter")

# Takes whole rows, and the numbers of the columns that the view shows, or None for all. Returns the edited rows.
Edit = Callable[[Logits, Tensor | None], Logits]


@rule(
    *(f"{name}_" for name in _WITH_IN_PLACE_FORM if not name.endswith("_") and hasattr(Tensor, name)),
    *_AUGMENTED,
    *(f"__{name}__" for name in _AUGMENTED),
)
def _in_place(call: Call, target: Logits | Tensor, *args: Any, **kwargs: Any) -> Logits:
    recorder, name = call.recorder, _AUGMENTED.get(call.name.strip("_"), call.name.strip("_"))
    function = CANONICAL.get(name) if len(args) == 1 and not kwargs else None
    rows = _with_last_dimension(target)
    assert isinstance(target, Logits)
    recorder.require_writable(rows)
    if rows is not target and not (function and is_constant(args[0])):
        raise Unsupported("it writes to a view of the logits")
    result = apply_rule(recorder, getattr(Tensor, name), (rows, *args), kwargs, in_float32=False)
    role = role_of(without_repeats(recorder, args[0])) if function else None
    if not target.views:
        recorder.assign(target, result)
    elif fill := as_fill(recorder, name, None, (target, *args), kwargs):
        _fill(recorder, *fill)
    elif function in (operator.add, operator.sub) and (role is Role.COLUMN or is_constant(args[0])):
        _add(recorder, rows, function, without_repeats(recorder, args[0]))
    elif function in (operator.mul, operator.truediv) and role in (Role.FACTOR, Role.SCALAR, Role.ROW_FACTOR):
        if not all(step.kind is Kind.SELECTION for step, _ in target.views) or not target.dtype.is_floating_point:
            raise Unsupported("it writes to a view of the logits")
        recorder.scale_view(target, function, args[0], recorder.cast(result, target.dtype))
    else:
        raise Unsupported("it writes to a view of the logits")
    return target


@rule("fill_", "zero_")
def _fill_all(call: Call, target: Logits | Tensor, value: Any = 0) -> Logits | Tensor:
    if not is_constant(value):
        raise Unsupported("it writes something other than one number")
    _fill(call.recorder, _with_last_dimension(target), slice(None), value)
    return target


@rule("__setitem__", "setitem")
def _setitem(call: Call, target: Logits | Tensor, index: object, value: Any) -> None:
    recorder = call.recorder
    is_mask = isinstance(index, (Logits, Tensor)) and index.dtype == torch.bool and index.shape == target.shape
    if is_mask and is_constant(value):
        apply_rule(recorder, Tensor.masked_fill_, (target, index, value), {}, in_float32=False)
        return
    require_plain(index)
    target = require_rows(target)
    parts = split_index(target, index)
    if parts is None:
        raise Unsupported("no rule covers its index")
    rows, columns = parts
    if isinstance(value, Logits):
        is_view = all(isinstance(part, (int, slice)) for part in (*rows, columns))
        if is_view and _is_same_view(recorder, target, index, value):
            return  # `logits[rows] /= t` ends by writing the view back onto itself
        if not (all(map(is_everything, rows)) and isinstance(columns, slice)) or value.storage is target.storage:
            raise Unsupported("it copies logits into logits")
        recorder.assign(target, recorder.rowwise(steps.put_columns, target, columns, value, any_width=True))
        return
    if not all(isinstance(part, (int, slice)) for part in rows):
        raise Unsupported("it writes to listed rows")
    if not all(is_everything(part) for part in rows):
        target = recorder.rearrange(Kind.SELECTION, steps.index_rows, target, rows)
    if is_constant(value):
        _fill(recorder, target, columns, value)
        return
    is_list = isinstance(columns, list) or (isinstance(columns, Tensor) and columns.ndim == 1)
    if not (is_list and isinstance(value, Tensor) and 0 < value.ndim <= target.ndim):
        raise Unsupported("it writes something other than one number, or values for listed columns")
    roles = Role.LOGITS, Role.SHARED, Role.ROW
    recorder.assign(target, recorder.rowwise(steps.put_columns, target, columns, value, roles=roles))


def _is_same_view(recorder: Recorder, target: Logits, index: object, value: Logits) -> bool:
    """Whether `value` is `target[index]` itself."""
    if value.storage is not target.storage or value.requires_grad != target.requires_grad:
        return False
    one, other = recorder.infer(operator.getitem, target, index), value.like
    return (one.shape, one.stride(), one.storage_offset()) == (other.shape, other.stride(), other.storage_offset())


def _with_last_dimension(view: Logits | Tensor) -> Logits:
    """Turns `logits[..., 5]` into `logits[..., 5:6]`, which has rows."""
    if isinstance(view, Logits) and view.views and view.views[-1][0].function is steps.only_column:
        assert view.last_rows is not None
        return require_rows(replace(view, views=view.views[:-1], like=view.last_rows, last_rows=None))
    return require_rows(view)


def _fill(recorder: Recorder, target: Logits, columns: object, value: Tensor | float) -> None:
    def edit(rows: Logits, shown: Tensor | None) -> Logits:
        own_columns = columns if shown is None else recorder.run(operator.getitem, shown, columns)
        return record_fill(recorder, rows, own_columns, value)

    _edit(recorder, target, edit)


def _add(recorder: Recorder, target: Logits, function: Callable[..., Any], addend: Tensor | float) -> None:
    def edit(rows: Logits, shown: Tensor | None) -> Logits:
        shown = recorder.run(positions, rows.shape[-1:], rows.device) if shown is None else shown
        bias = recorder.run(_spread, addend, shown, rows.shape[-1], rows.dtype)
        return recorder.rowwise(function, rows, bias, roles=(Role.LOGITS, Role.COLUMN))

    if not target.dtype.is_floating_point or (isinstance(addend, Tensor) and addend.requires_grad):
        raise Unsupported("it writes to a view of the logits")
    _edit(recorder, target, edit)


def _edit(recorder: Recorder, view: Logits, edit: Edit) -> None:
    """Applies `edit` to the whole tensor behind `view`, and keeps the result for the rows that `view` shows."""
    recorder.require_writable(view)
    whole, shown = view.whole(), None
    slices = [args[0] for step, args in view.views if step.function is steps.slice_columns]
    for columns in slices:
        shown = recorder.run(positions, whole.shape[-1:], view.device) if shown is None else shown
        shown = recorder.run(operator.getitem, shown, columns)
    edited = edit(whole, shown)
    if math.prod(view.shape[:-1]) == math.prod(whole.shape[:-1]):
        recorder.assign(whole, edited)
        return
    (picked,) = rows_shown(recorder, [view])
    mask = recorder.run(_row_mask, (*whole.shape[:-1], 1), picked)
    merged = recorder.rowwise(torch.where, mask, edited, whole, roles=(Role.ROW, Role.LOGITS, Role.LOGITS))
    # If the view selects rows first and columns only then, those rows are edited throughout, and may still fold.
    selections = sum(step.kind is Kind.SELECTION for step, _ in view.views)
    rows = replace(view, views=view.views[:selections])
    if any(step.kind is not Kind.SELECTION for step, _ in rows.views):
        recorder.assign(whole, merged)
        return
    rows.like = recorder.infer(Tensor.new_empty, whole, (*view.shape[:-1], whole.shape[-1]))
    recorder.assign(whole, merged, written=(rows, edit(rows, shown)))


def _row_mask(shape: tuple[int, ...], picked: Tensor) -> Tensor:
    return steps.column_mask(math.prod(shape), picked, picked.device).view(shape)


def _spread(values: Tensor | float, columns: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """A `[width]` bias that has `values` at `columns`, and 0 elsewhere."""
    spread = columns.new_zeros(width, dtype=dtype)
    return spread.index_copy(0, columns, (spread[: len(columns)] + values).to(dtype))
