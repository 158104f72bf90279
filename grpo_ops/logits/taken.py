"""A logit that has been handed out keeps its bits.

Each use computes the logits afresh, with a kernel and a shape that round in their own way. So what `gather`, `max` or
`topk` has taken is noted, and put back in its place wherever it could meet them again, as in `z > z.gather(...)`.
"""

import operator
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._torch_internals import is_traced
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.consumers import column_ids
from grpo_ops.logits.passes.graph import Expression, Kind, Role, Step, flatten, identity, is_fused_op, is_narrow
from grpo_ops.logits.passes.rewrite import program_for

_ROW = 2**32  # a logit's address is its row times this, plus its column
_PER_ROW = {Role.LOGITS, Role.ROW, Role.ROW_FACTOR, Role.TABLE}
_WITH_INDICES = "max", "min", "median", "topk", "kthvalue", "mode", "nanmedian", "extreme", "gather_sorted"
_lock = threading.RLock()

Table = tuple[Tensor, Tensor, int]  # sorted addresses, their values, and the sum of the takes' widths


@dataclass
class _Notes:
    tail: list[Any]  # keeps the ids in their key from being reused
    pending: list[Any] = field(default_factory=list)  # most are never asked for
    table: Any = None
    only_picks: bool = True


class _Place:
    """An expression as some rows and columns of a tail on a base. The tail is the same for all rows."""

    def __init__(self, expression: Expression) -> None:
        self.selections: list[tuple[Any, ...]] = []
        self.tail: list[Any] = []
        self.start, self.width, self.full_width = 0, _ROW, expression.step.width
        while expression.step.roles[0] is Role.LOGITS:
            step, (source, *args) = expression.step, expression.args
            if step.kind is Kind.SELECTION:
                self.selections.insert(0, (step.function, *args))
            elif not self.tail and (columns := _run_of_columns(expression)) is not None:
                self.start, self.width = self.start + columns.start, min(self.width, len(columns))
                self.full_width = source.step.width
            elif step.kind is not Kind.ROWWISE or _PER_ROW.intersection(step.roles[1:]):
                break
            elif step.function not in (steps.copy, steps.detach):
                self.tail.append((step, args))
            expression = source
        self.base = expression


def _run_of_columns(expression: Expression) -> range | None:
    if expression.step.function is not steps.slice_columns:
        return None
    source, columns = expression.args
    is_known = source.step.width and all(type(end) in (int, type(None)) for end in (columns.start, columns.stop))
    return range(source.step.width)[columns] if is_known and columns.step is None else None


class Taken:
    """`apply` calls a function on what expressions hold: tensors, or nodes. Only the same `scope` sees a note."""

    def __init__(self, apply: Callable[..., Any], scope: Hashable = None) -> None:
        self._apply, self._scope = apply, scope

    def evaluate(self, expression: Expression, run: Callable[[Expression], Any]) -> Any:
        """`run(expression)`, for a consumer or for logits that are built."""
        step, source = expression.step, expression.args[0]
        if step.kind is not Kind.CONSUMER:
            return self._build(expression, run)
        if is_fused_op(step.function):
            return run(expression)
        ids, parts = self._ids(expression), _parts(expression)
        if ids is not None and _is_sorted(source):
            return self._take_sorted(source, ids, run)
        may_meet = any(part.taken for part in parts) and (ids is not None or any(map(_may_meet, parts)))
        is_restored = may_meet and program_for(flatten(expression)[0]).refusal is not None
        result = run(self._restored(expression, {}) if is_restored else expression)
        if not _is_floating(source):
            return result
        place, is_pick = _Place(source), step.function is steps.pick
        if ids is None and step.name in _WITH_INDICES:
            self._note(place, *(self._apply(operator.getitem, result, number) for number in (1, 0)))
        elif ids is not None:
            # A loop may hold thousands of picks, which are all computed alike.
            if (notes := self._notes(place)) is not None and not (is_pick and notes.only_picks):
                result = self._apply(_known_or, result, self._table(place.base, notes), self._starts(place), ids)
            self._note(place, ids, result, is_pick=is_pick)
        return result

    def _build(self, expression: Expression, run: Callable[[Expression], Any]) -> Any:
        """A few columns are taken too."""
        logits = expression.args[0] if expression.step.function is steps.only_column else expression
        if not (_is_floating(logits) and is_narrow((place := _Place(logits)).width, place.full_width)):
            return run(self._restored(expression, {}))
        ids = self._apply(column_ids, self._starts(place), place.width, slice(None))
        ids = ids if logits is expression else self._apply(steps.only_column, ids)
        if _is_sorted(logits):
            return self._take_sorted(logits, ids, run)
        self._note(place, ids, result := run(self._restored(expression, {})))
        return result

    def _take_sorted(self, source: Expression, ids: Any, run: Callable[[Expression], Any]) -> Any:
        """Takes them from the unsorted logits, which a threshold is then compared with."""
        step = Step(steps.gather_sorted, Kind.CONSUMER, (Role.LOGITS, Role.LOGITS, Role.ROW), None)
        consumer = Expression(step, (*_unsorted(source), ids), source.tracked, source.depth)
        return self._apply(operator.getitem, self.evaluate(consumer, run), 0)

    def _ids(self, consumer: Expression) -> Any:
        """The columns that it is told to take, if any. A masked pick is a loss."""
        function, (source, *args) = consumer.step.function, consumer.args
        if function is steps.take_columns and source.step.width:
            return self._apply(column_ids, self._starts(_Place(source)), source.step.width, args[0])
        return args[0] if function is steps.gather or (function is steps.pick and args[1] is None) else None

    def _key(self, place: _Place) -> Hashable:
        return self._scope, *((step, identity(args)) for step, args in place.tail)

    def _notes(self, place: _Place) -> _Notes | None:
        return place.base.taken.get(self._key(place)) if place.base.taken else None

    def _note(self, place: _Place, ids: Any, values: Any, *, is_pick: bool = False) -> None:
        copies = self._apply(_copies, ids, values)
        with _lock:
            notes = place.base.taken.setdefault(self._key(place), _Notes(place.tail))
            notes.pending.append((place.selections, place.start, copies))
            notes.only_picks &= is_pick

    def _table(self, base: Expression, notes: _Notes) -> Any:
        with _lock:
            if notes.pending:
                rows = self._rows(base)
                takes = [(self._select(rows, selections, start), *rest) for selections, start, *rest in notes.pending]
                notes.table, notes.pending = self._apply(_merged, notes.table, takes), []
            return notes.table

    def _rows(self, base: Expression) -> Any:
        """`[..., 1]`: the address of each row."""
        if sources := _sources(base):
            return self._apply(_addresses, self._starts(_Place(sources[0])))
        return self._apply(_addresses, base.args[base.step.roles.index(Role.ROW)])

    def _select(self, rows: Any, selections: list[tuple[Any, ...]], start: int) -> Any:
        for function, *args in selections:
            rows = self._apply(function, rows, *args)
        return self._apply(operator.add, rows, start) if start else rows

    def _starts(self, place: _Place) -> Any:
        return self._select(self._rows(place.base), place.selections, place.start)

    def _restored(self, expression: Expression, seen: dict[Any, Expression], *, is_read: bool = True) -> Expression:
        """With `steps.restore` wherever a step reads logits from which values were taken."""
        if (key := (expression, is_read)) in seen:
            return seen[key]
        step, result = expression.step, expression
        passes_on = step.kind is Kind.SELECTION or step.function in (steps.copy, steps.detach)
        reads = not passes_on and _run_of_columns(expression) is None
        args = [self._restored(arg, seen, is_read=reads) if type(arg) is Expression else arg for arg in result.args]
        if any(map(operator.is_not, args, expression.args)):
            result = replace(expression, args=tuple(args))
        if is_read and _is_floating(expression) and (notes := self._notes(place := _Place(expression))):
            known = self._apply(_within, self._table(place.base, notes), self._starts(place), place.width)
            restore = Step(steps.restore, Kind.ROWWISE, (Role.LOGITS, Role.ROW, Role.ROW), step.dtype, step.width)
            args = [result, *(self._apply(operator.getitem, known, number) for number in (0, 1))]
            result = Expression(restore, tuple(args), result.tracked, result.depth + 1)
        seen[key] = result
        return result


def _is_floating(logits: Any) -> bool:
    return type(logits) is Expression and logits.step.dtype is not None and logits.step.dtype.is_floating_point


def _sources(expression: Expression) -> list[Expression]:
    return [arg for arg in expression.args if type(arg) is Expression]


def _parts(expression: Expression) -> set[Expression]:
    found, pending = {expression}, [expression]
    while pending:
        new = set(_sources(pending.pop())) - found
        found, pending = found | new, [*pending, *new]
    return found


def _may_meet(expression: Expression) -> bool:
    """Whether its step compares or orders logits, or reads a number for each row. Other uses are left as they are."""
    if not (sources := _sources(expression)):
        return False
    if not _is_floating(expression) and expression.step.function is not steps.map_rows:
        return True
    operands = (arg.meta["example_value"] if isinstance(arg, fx.Node) else arg for arg in expression.args)
    tensors = [each for each in operands if isinstance(each, Tensor) and each.is_floating_point()]
    return any(tensor.shape[-1:] != (sources[0].step.width,) for tensor in tensors)


def _is_sorted(logits: Expression) -> bool:
    place = _Place(logits)
    return _is_floating(logits) and not place.tail and place.base.step.function is torch.gather


def _unsorted(expression: Expression) -> tuple[Expression, Expression]:
    """The same rows of the logits before their sort, and the same part of their order."""
    step, (source, *args) = expression.step, expression.args
    if step.function is torch.gather:
        return source, args[1]

    def again(operand: Expression, width: int) -> Expression:
        own = replace(step, dtype=operand.step.dtype, width=width)
        return Expression(own, (operand, *args), operand.tracked and expression.tracked, operand.depth + 1)

    logits, order = _unsorted(source)
    if step.function is not steps.slice_columns:
        logits = again(logits, logits.step.width)
    return logits, again(order, step.width)


def _addresses(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[:-1].numel(), device=rows.device).view(*rows.shape[:-1], 1) * _ROW


def _copies(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The caller may write to both."""
    return ids.clone(), values.detach().clone()


def _addresses_of(values: Tensor, starts: Tensor, ids: Tensor) -> Tensor:
    """One value for each row may come without a last dimension."""
    return (starts if values.ndim == starts.ndim else starts.squeeze(-1)) + ids


def _merged(table: Table | None, takes: list[tuple[Tensor, tuple[Tensor, Tensor]]]) -> Table:
    """The last address is beyond all others, so that no search runs off the end."""
    starts, (_, values) = takes[0]
    parts = [table or (starts.new_full((1,), torch.iinfo(torch.int64).max), values.new_zeros(1), 0)]
    for starts, (ids, values) in takes:
        width = values.shape[-1] if values.ndim == starts.ndim else 1
        parts.append((_addresses_of(values, starts, ids).flatten(), values.flatten(), width))
    addresses, order = torch.cat([part[0] for part in parts]).sort(stable=True)
    return addresses, torch.cat([part[1] for part in parts])[order], sum(part[2] for part in parts)


def _search(addresses: Tensor, wanted: Tensor) -> Tensor:
    return torch.searchsorted(addresses, wanted.flatten().contiguous()).view(wanted.shape)


def _known_or(values: Tensor, table: Table, starts: Tensor, ids: Tensor) -> Tensor:
    wanted = _addresses_of(values, starts, ids)
    slots = _search(table[0], wanted)[None]
    known = torch.where(table[0][slots] == wanted, table[1][slots], values.detach()).flatten()
    return steps.restore(values.flatten(), torch.arange(known.numel(), device=known.device), known).view(values.shape)


def _within(table: Table, starts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The arguments of `steps.restore`. A row with fewer notes than another repeats its last."""
    addresses, values, most = table
    first, stop = _search(addresses, starts), _search(addresses, starts + width)
    if not is_traced(starts):  # the sum of the widths is far too many after a loop, and too few if a take repeats rows
        most = int((stop - first).max()) if starts.numel() else 0
    slots = torch.minimum(first + torch.arange(most, device=starts.device), stop - 1).clamp(min=0)
    return (addresses[slots] - starts).masked_fill(first == stop, -1), values[slots]
