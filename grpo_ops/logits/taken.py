"""Makes a value that was taken from the logits compare equal to the logit that it came from.

Deferred logits are computed afresh for each use, by a kernel and in a shape that round in their own way. So a token's
rank could count the token itself:

    chosen = z.gather(-1, ids)  # one computation of z
    (z > chosen).sum(-1)        # another, in which z[ids] may be one bit larger

`Taken` therefore notes what `gather`, `max`, `topk` and the like have returned. Wherever those values could meet the
logits again, it inserts `steps.restore`, which writes them back over the recomputed ones. A second `gather` of the same
logit returns the noted value too.

The notes must be found from any view. `_Place` describes an expression as some rows and columns of a *base* expression
under a *tail*, and notes are kept on the base, one set for each tail. In `z.log_softmax(-1)[0, :, 5:]`, the base is `z`
and the tail is `log_softmax`. A logit's *address* is `row * 2**32 + column` in the base, and the notes are merged into
a table that is sorted by address.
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
from grpo_ops.logits.passes.graph import Expression, Kind, Role, Step, identity, is_fused_op, is_narrow
from grpo_ops.logits.passes.rewrite import program_for
from grpo_ops.logits.recorder import View

_ROW = 2**32  # the distance between the addresses of two rows
_PER_ROW = {Role.LOGITS, Role.ROW, Role.ROW_FACTOR, Role.TABLE}
_WITH_INDICES = "max", "min", "median", "topk", "kthvalue", "mode", "nanmedian", "extreme", "gather_sorted"
_lock = threading.RLock()

Value = Tensor | fx.Node  # what an expression holds: a tensor in eager code, and a node in a compiled graph
Table = tuple[Tensor, Tensor, int]  # sorted addresses, their values, and the sum of the widths that were taken


@dataclass
class _Notes:
    """The values that have been taken from one base under one tail."""

    tail: list[View]  # kept alive, since the key of these notes holds its arguments' ids
    pending: list[tuple[list[View], int, Any]] = field(default_factory=list)  # merged only if somebody asks
    table: Table | fx.Node | None = None
    only_picks: bool = True  # all came from `steps.pick`


class _Place:
    """An expression as some rows and columns of a tail on a base. The tail is the same for all rows."""

    def __init__(self, expression: Expression) -> None:
        self.selections: list[View] = []  # of rows, first to last
        self.tail: list[View] = []
        self.start, self.width = 0, _ROW  # of its run of columns, if it is a slice of them
        self.full_width = expression.step.width
        while expression.step.roles[0] is Role.LOGITS:
            step, source, args = expression.step, expression.args[0], expression.args[1:]
            if step.kind is Kind.SELECTION:
                self.selections.insert(0, (step, args))
            elif not self.tail and (columns := _run_of_columns(expression)) is not None:
                self.start, self.width = self.start + columns.start, min(self.width, len(columns))
                self.full_width = source.step.width
            elif step.kind is not Kind.ROWWISE or _PER_ROW.intersection(step.roles[1:]):
                break
            elif step.function not in (steps.copy, steps.detach):
                self.tail.append((step, args))
            expression = source
        self.base = expression


class Taken:
    """Notes the values that expressions hand out, and restores them in later ones.

    `apply(function, *args)` calls a function on tensors, or adds it to a graph. A note is seen only in its own `scope`.
    """

    def __init__(self, apply: Callable[..., Any], scope: Hashable = None) -> None:
        self._apply, self._scope = apply, scope

    def evaluate(self, expression: Expression, run: Callable[[Expression], Any]) -> Any:
        """Returns `run(expression)`, with earlier values restored and new ones noted."""
        step, source = expression.step, expression.args[0]
        if step.kind is not Kind.CONSUMER:
            return self._build(expression, run)
        if is_fused_op(step.function):
            return run(expression)
        ids = self._ids(expression)
        if ids is not None and _is_sorted(source):
            return self._take_sorted(source, ids, run)
        parts = _parts(expression)
        may_meet = any(part.taken for part in parts) and (ids is not None or any(map(_may_meet, parts)))
        # A consumer that folds into an op stays as it is: `restore` would make it run chunk by chunk.
        is_restored = may_meet and program_for(expression.flat[0]).refusal is not None
        result = run(self._restored(expression, {}) if is_restored else expression)
        if not _is_floating(source):
            return result
        place, is_pick = _Place(source), step.function is steps.pick
        if ids is None and step.name in _WITH_INDICES:
            self._note(place, self._apply(operator.getitem, result, 1), self._apply(operator.getitem, result, 0))
        elif ids is not None:
            # Picks are all computed alike, so they need not look each other up. A loop may make thousands.
            if (notes := self._notes(place)) is not None and not (is_pick and notes.only_picks):
                result = self._apply(_known_or, result, self._table(place.base, notes), self._starts(place), ids)
            self._note(place, ids, result, is_pick=is_pick)
        return result

    def _build(self, expression: Expression, run: Callable[[Expression], Any]) -> Value:
        """Materialises logits. If they are only a few columns, such as `z[..., 5]`, those count as taken."""
        logits = expression.args[0] if expression.step.function is steps.only_column else expression
        place = _Place(logits) if _is_floating(logits) else None
        if place is None or not is_narrow(place.width, place.full_width):
            return run(self._restored(expression, {}))
        ids = self._apply(column_ids, self._starts(place), place.width, slice(None))
        ids = ids if logits is expression else self._apply(steps.only_column, ids)
        if _is_sorted(logits):
            return self._take_sorted(logits, ids, run)
        result = run(self._restored(expression, {}))
        self._note(place, ids, result)
        return result

    def _take_sorted(self, source: Expression, ids: Value, run: Callable[[Expression], Any]) -> Value:
        """Takes values of sorted logits from the unsorted ones, with which a top-p threshold is then compared."""
        step = Step(steps.gather_sorted, Kind.CONSUMER, (Role.LOGITS, Role.LOGITS, Role.ROW), None)
        consumer = Expression(step, (*_unsorted(source), ids), source.tracked, source.depth)
        return self._apply(operator.getitem, self.evaluate(consumer, run), 0)

    def _ids(self, consumer: Expression) -> Value | None:
        """The columns that a consumer is told to take, if any. A masked pick is a loss, and does not count."""
        function, (source, *args) = consumer.step.function, consumer.args
        if function is steps.take_columns and source.step.width:
            return self._apply(column_ids, self._starts(_Place(source)), source.step.width, args[0])
        return args[0] if function is steps.gather or (function is steps.pick and args[1] is None) else None

    def _key(self, place: _Place) -> Hashable:
        return self._scope, *((step, identity(args)) for step, args in place.tail)

    def _notes(self, place: _Place) -> _Notes | None:
        return place.base.taken.get(self._key(place)) if place.base.taken else None

    def _note(self, place: _Place, ids: Value, values: Value, *, is_pick: bool = False) -> None:
        copies = self._apply(_copies, ids, values)
        with _lock:
            notes = place.base.taken.setdefault(self._key(place), _Notes(place.tail))
            notes.pending.append((place.selections, place.start, copies))
            notes.only_picks &= is_pick

    def _table(self, base: Expression, notes: _Notes) -> Table | fx.Node | None:
        with _lock:
            if notes.pending:
                rows = self._rows(base)
                takes = [(self._select(rows, selections, start), copies) for selections, start, copies in notes.pending]
                notes.table, notes.pending = self._apply(_merged, notes.table, takes), []
            return notes.table

    def _rows(self, base: Expression) -> Value:
        """The address of each row of `base`, as `[..., 1]`."""
        if sources := _sources(base):
            return self._apply(_addresses, self._starts(_Place(sources[0])))
        return self._apply(_addresses, base.args[base.step.roles.index(Role.ROW)])

    def _select(self, rows: Value, selections: list[View], start: int) -> Value:
        for step, args in selections:
            rows = self._apply(step.function, rows, *args)
        return self._apply(operator.add, rows, start) if start else rows

    def _starts(self, place: _Place) -> Value:
        """The address of the first column in each row of `place`, as `[..., 1]`."""
        return self._select(self._rows(place.base), place.selections, place.start)

    def _restored(
        self, expression: Expression, seen: dict[Hashable, Expression], *, is_read: bool = True
    ) -> Expression:
        """The expression with `steps.restore` wherever a step reads logits from which values were taken.

        A selection, slice or copy only passes its source on, so one `restore` after it is enough.
        """
        if (key := (expression, is_read)) in seen:
            return seen[key]
        step, result = expression.step, expression
        passes_on = step.kind is Kind.SELECTION or step.function in (steps.copy, steps.detach)
        reads = not passes_on and _run_of_columns(expression) is None
        args = [self._restored(arg, seen, is_read=reads) if type(arg) is Expression else arg for arg in result.args]
        if any(map(operator.is_not, args, expression.args)):
            result = replace(expression, args=tuple(args))
        place = _Place(expression) if is_read and _is_floating(expression) else None
        if place is not None and (notes := self._notes(place)) is not None:
            known = self._apply(_within, self._table(place.base, notes), self._starts(place), place.width)
            restore = Step(steps.restore, Kind.ROWWISE, (Role.LOGITS, Role.ROW, Role.ROW), step.dtype, step.width)
            args = [result, *(self._apply(operator.getitem, known, number) for number in (0, 1))]
            result = Expression(restore, tuple(args), result.tracked, result.depth + 1)
        seen[key] = result
        return result


def _run_of_columns(expression: Expression) -> range | None:
    """The columns that the last step keeps, if it is a slice of adjacent ones with known ends."""
    if expression.step.function is not steps.slice_columns:
        return None
    source, columns = expression.args
    is_known = source.step.width and all(type(end) in (int, type(None)) for end in (columns.start, columns.stop))
    return range(source.step.width)[columns] if is_known and columns.step is None else None


def _is_floating(logits: object) -> bool:
    return type(logits) is Expression and logits.step.dtype is not None and logits.step.dtype.is_floating_point


def _sources(expression: Expression) -> list[Expression]:
    return [arg for arg in expression.args if type(arg) is Expression]


def _parts(expression: Expression) -> set[Expression]:
    """The expression, and all that it is made from."""
    found, pending = {expression}, [expression]
    while pending:
        new = set(_sources(pending.pop())) - found
        found, pending = found | new, [*pending, *new]
    return found


def _may_meet(expression: Expression) -> bool:
    """Whether a taken value could meet the logits in this step.

    It could if the step compares or orders them, or reads a number for each row. Other steps are left as they are.
    """
    if not (sources := _sources(expression)):
        return False
    if not _is_floating(expression) and expression.step.function is not steps.map_rows:
        return True
    operands = (arg.meta["example_value"] if isinstance(arg, fx.Node) else arg for arg in expression.args)
    tensors = [each for each in operands if isinstance(each, Tensor) and each.is_floating_point()]
    return any(tensor.shape[-1:] != (sources[0].step.width,) for tensor in tensors)


def _is_sorted(logits: Expression) -> bool:
    """Whether these are logits in a deferred order, as `sort` records them."""
    place = _Place(logits)
    return _is_floating(logits) and not place.tail and place.base.step.function is torch.gather


def _unsorted(expression: Expression) -> tuple[Expression, Expression]:
    """Splits a view of sorted logits into the same rows before the sort, and the same part of their order."""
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
    """The user may write to both afterwards."""
    return ids.clone(), values.detach().clone()


def _addresses_of(values: Tensor, starts: Tensor, ids: Tensor) -> Tensor:
    """`values` may lack their last dimension if there is one for each row."""
    return (starts if values.ndim == starts.ndim else starts.squeeze(-1)) + ids


def _merged(table: Table | None, takes: list[tuple[Tensor, tuple[Tensor, Tensor]]]) -> Table:
    """Adds to a table. It starts with one address beyond all others, so that no search runs off the end."""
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
    """`values`, with those that the table has replaced by the table's. The gradient is unchanged."""
    addresses, noted, _ = table
    wanted = _addresses_of(values, starts, ids)
    slots = _search(addresses, wanted)[None]
    known = torch.where(addresses[slots] == wanted, noted[slots], values.detach()).flatten()
    return steps.restore(values.flatten(), torch.arange(known.numel(), device=known.device), known).view(values.shape)


def _within(table: Table, starts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The noted columns and values of each row, for `steps.restore`. A row with fewer than another repeats its last."""
    addresses, values, most = table
    first, stop = _search(addresses, starts), _search(addresses, starts + width)
    if not is_traced(starts):  # the sum of the widths is far too many after a loop, and too few if a take repeats rows
        most = int((stop - first).max()) if starts.numel() else 0
    slots = torch.minimum(first + torch.arange(most, device=starts.device), stop - 1).clamp(min=0)
    return (addresses[slots] - starts).masked_fill(first == stop, -1), values[slots]
