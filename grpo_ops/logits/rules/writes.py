"""Writes in place, to logits or through a view of them."""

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
    OTHERS,
    as_fill,
    is_constant,
    record_fill,
    role_of,
    without_repeats,
)
from grpo_ops.logits.rules.registry import Call, apply_rule, require_plain, require_rows, rule
from grpo_ops.logits.rules.views import is_everything, positions, rows_shown, split_index

_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div", "itruediv": "div", "ipow": "pow"}
_WITH_IN_PLACE_FORM = (*CANONICAL, *OTHERS, "index_fill", "scatter")

Edit = Callable[[Logits, Tensor | None], Logits]  # takes whole rows, and which of their columns a view shows


@rule(
    *(f"{name}_" for name in _WITH_IN_PLACE_FORM if not name.endswith("_") and hasattr(Tensor, name)),
    *_AUGMENTED,
    *(f"__{name}__" for name in _AUGMENTED),
)
def _in_place(call: Call, target: Any, *args: Any, **kwargs: Any) -> Logits:
    recorder, name = call.recorder, _AUGMENTED.get(call.name.strip("_"), call.name.strip("_"))
    rows, function = _with_last_dimension(target), CANONICAL.get(name) if len(args) == 1 and not kwargs else None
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
def _fill_all(call: Call, target: Any, value: Any = 0) -> Logits:
    if not is_constant(value):
        raise Unsupported("it writes something other than one number")
    _fill(call.recorder, _with_last_dimension(target), slice(None), value)
    return target


@rule("__setitem__", "setitem")
def _setitem(call: Call, target: Any, index: Any, value: Any) -> None:
    is_mask = isinstance(index, (Logits, Tensor)) and index.dtype == torch.bool and index.shape == target.shape
    if is_mask and is_constant(value):
        apply_rule(call.recorder, Tensor.masked_fill_, (target, index, value), {}, in_float32=False)
        return
    require_plain(index)
    recorder, parts = call.recorder, split_index(require_rows(target), index)
    if parts is None:
        raise Unsupported("no rule covers its index")
    rows, columns = parts
    if isinstance(value, Logits):
        # `logits[rows] /= t` ends by writing the view back onto itself.
        is_view = all(isinstance(part, (int, slice)) for part in (*rows, columns)) and value.storage is target.storage
        if is_view and value.requires_grad == target.requires_grad:  # noqa: SIM102
            if _geometry(recorder.infer(operator.getitem, target, index)) == _geometry(value.like):
                return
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


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _with_last_dimension(view: Any) -> Logits:
    """`logits[..., 5]` as `logits[..., 5:6]`."""
    if isinstance(view, Logits) and view.views and view.views[-1][0].function is steps.only_column:
        return require_rows(replace(view, views=view.views[:-1], like=view.last_rows, last_rows=None))
    return require_rows(view)


def _fill(recorder: Recorder, target: Logits, columns: Any, value: Any) -> None:
    def edit(rows: Logits, shown: Tensor | None) -> Logits:
        return record_fill(
            recorder, rows, columns if shown is None else recorder.run(operator.getitem, shown, columns), value
        )

    _edit(recorder, target, edit)


def _add(recorder: Recorder, target: Logits, function: Any, addend: Any) -> None:
    def edit(rows: Logits, shown: Tensor | None) -> Logits:
        shown = recorder.run(positions, rows.shape[-1:], rows.device) if shown is None else shown
        bias = recorder.run(_spread, addend, shown, rows.shape[-1], rows.dtype)
        return recorder.rowwise(function, rows, bias, roles=(Role.LOGITS, Role.COLUMN))

    if not target.dtype.is_floating_point or (isinstance(addend, Tensor) and addend.requires_grad):
        raise Unsupported("it writes to a view of the logits")
    _edit(recorder, target, edit)


def _edit(recorder: Recorder, view: Logits, edit: Edit) -> None:
    """Edits all rows of what `view` is a view of, and keeps the result for those that it shows."""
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
    (picked,), selections = (
        rows_shown(recorder, [view]),
        [step for step, _ in view.views if step.kind is Kind.SELECTION],
    )
    mask = recorder.run(_row_mask, (*whole.shape[:-1], 1), picked)
    merged = recorder.rowwise(torch.where, mask, edited, whole, roles=(Role.ROW, Role.LOGITS, Role.LOGITS))
    rows = replace(view, views=view.views[: len(selections)])
    if any(step.kind is not Kind.SELECTION for step, _ in rows.views):
        recorder.assign(whole, merged)
        return
    rows.like = recorder.infer(Tensor.new_empty, whole, (*view.shape[:-1], whole.shape[-1]))
    recorder.assign(whole, merged, shortcut=(rows, edit(rows, shown)))


def _row_mask(shape: tuple[int, ...], picked: Tensor) -> Tensor:
    return steps.column_mask(math.prod(shape), picked, picked.device).view(shape)


def _spread(values: Any, columns: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    spread = columns.new_zeros(width, dtype=dtype)
    return spread.index_copy(0, columns, (spread[: len(columns)] + values).to(dtype))
