"""Cuts a step into passes, so that it costs its distinct tokens however few fit in memory.

`plan` is a pure function of all ranks' rows, so every rank finds the same plan by itself. It sorts the rows, which
makes each subtree of shared prefixes a range, and then takes three steps:

1. It deals the ranks ranges of equal cost, attention included.
2. It fills each pass with whole subtrees. If a subtree does not fit, its prefix is carried (`sharing/carry.py`).
3. It adds idle passes until all ranks make the same calls, as sharded models need.

Four completions of 30 tokens follow one prompt of 100, and a pass may hold 100 tokens:

    KEEP    rows 0 to 3, tokens 0 to 99      the prompt but its last token, whose logits are needed
    SCORE   rows 0 to 2, tokens 99 on
    SCORE   row 3, tokens 99 on
    REPAY   rows 0 to 3, tokens 0 to 99
"""

import bisect
import enum
import itertools
import operator
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

# A packed pass still has a few tensors of the padded batch's shape, such as its last hidden states.
_MOST_PLACES_PER_TOKEN = 16
# A prefix is carried only if that saves this share of `max_tokens`. In lockstep, its extra passes hold up all ranks.
_LEAST_SAVING, _LEAST_SAVING_IN_LOCKSTEP = 1 / 8, 1 / 2


class Outline(NamedTuple):
    """What the planner knows of a row."""

    ids: "array[int]"  # of type "i"
    first_read: int  # the first position whose logits are needed. Kept keys and values give none.
    inputs: int = 0  # a digest of its images and other inputs


@dataclass(frozen=True)
class Budget:
    """What a pass may hold, and what the model can share."""

    max_tokens: int
    shares: bool = True  # within a pass
    packs: bool = True  # if not, a pass takes the memory of its padded batch
    carries: bool = True
    in_lockstep: bool = False  # whether the ranks wait for each other in every pass, as under FSDP
    least_width: int = 0  # to which each pass's results are padded
    attention_parity: int = 24576  # the position from which a token's attention costs more than its GEMMs


class PassKind(enum.Enum):
    SCORE = enum.auto()  # runs its rows from `start` on
    KEEP = enum.auto()  # runs its rows' common tokens from `start` to `end`, and keeps their keys and values
    REPAY = enum.auto()  # runs those tokens again, with the gradients that they have collected
    IDLE = enum.auto()  # only keeps step with the other ranks


class Pass(NamedTuple):
    kind: PassKind
    has_backward: bool
    rows: Sequence[int] = ()
    start: int = 0
    end: int = 0  # of a prefix
    tokens: int = 0  # that it runs
    riders: Sequence[int] = ()  # places in `rows` of those that are a prefix of the next, as an episode's turns are


def plan(rows: Sequence[Outline], ranks: int, budget: Budget, *, trains: bool) -> list[list[Pass]]:
    """Each rank's passes. If it `trains`, the last has a backward pass, even without any rows."""
    order, shared = _sorted(rows)
    rows = [rows[row] for row in order]
    schedules = []
    for first, stop in itertools.pairwise(_dealt(rows, shared, ranks, budget)):
        cutter = _Cutter(order[first:stop], rows[first:stop], shared[first:stop], budget, trains)
        schedules.append(cutter.passes())
    return _in_step(schedules) if rows or not trains else [[Pass(PassKind.IDLE, True)] for _ in range(ranks)]


def tokens_of(schedules: list[list[Pass]]) -> int:
    return sum(each.tokens for passes in schedules for each in passes)


def distinct_tokens(rows: Sequence[Outline]) -> int:
    return sum(len(row.ids) for row in rows) - sum(_sorted(rows)[1])


def _sorted(rows: Sequence[Outline]) -> tuple[list[int], list[int]]:
    """The rows' order, and how many tokens each shares with the one before it there."""
    order = sorted(range(len(rows)), key=lambda row: (rows[row].inputs, rows[row].ids))
    return order, [_overlap(rows[order[at - 1]], rows[row]) if at else 0 for at, row in enumerate(order)]


def _overlap(first: Outline, second: Outline) -> int:
    if first.inputs != second.inputs:
        return 0
    length = min(len(first.ids), len(second.ids))
    ours, theirs = (torch.frombuffer(row.ids, dtype=torch.int32, count=length) for row in (first, second))
    differs, position = (ours != theirs).max(0)
    return int(position) if differs else length


def _dealt(rows: Sequence[Outline], shared: list[int], ranks: int, budget: Budget) -> list[int]:
    """The bounds of the ranks' ranges, of which the dearest is as cheap as it can be."""

    def cost(start: int, end: int) -> int:
        return (end - start) * (2 * budget.attention_parity + start + end)

    whole = [cost(0, len(row.ids)) for row in rows]
    added = [cost(start, len(row.ids)) for start, row in zip(shared, rows, strict=True)] if budget.packs else whole
    totals = [0, *itertools.accumulate(added)]

    def bounds_within(limit: int) -> list[int]:
        bounds = [0]
        for _ in range(ranks):
            first = bounds[-1]
            if first < len(rows) and whole[first] <= limit:  # a range's first row pays for its prefix too
                first = bisect.bisect_right(totals, limit - whole[first] + totals[first + 1]) - 1
            bounds.append(first)
        return bounds

    least = bisect.bisect_left(range(totals[-1] + 1), len(rows), key=lambda limit: bounds_within(limit)[-1])
    return bounds_within(least)


@dataclass
class _Subtree:
    """The sorted rows from `first` to `stop`, which share `depth` tokens."""

    first: int
    stop: int
    depth: int
    longest: int
    first_read: int
    most_read: int  # the most logits of one row
    children: list["_Subtree"] = field(default_factory=list)

    def joined(self, later: "_Subtree") -> "_Subtree":
        longest, first_read = max(self.longest, later.longest), min(self.first_read, later.first_read)
        most_read = max(self.most_read, later.most_read)
        return _Subtree(self.first, later.stop, self.depth, longest, first_read, most_read, self.children)


def _tree_of(rows: Sequence[Outline], shared: Sequence[int]) -> _Subtree:
    """Builds the tree in one sweep. `unfinished` holds the subtrees that later rows may still join."""
    unfinished: list[_Subtree] = []
    for at, (row, shared_with_next) in enumerate(zip(rows, [*shared[1:], -1], strict=True)):
        subtree = _Subtree(at, at + 1, len(row.ids), len(row.ids), row.first_read, len(row.ids) - row.first_read)
        while unfinished and unfinished[-1].depth >= shared_with_next:
            unfinished[-1].children.append(subtree)
            subtree = unfinished.pop().joined(subtree)
        if not subtree.children or subtree.depth != shared_with_next:
            subtree = replace(subtree, depth=shared_with_next, children=[subtree])
        unfinished.append(subtree)
    return unfinished[0].children[0]


class _Cutter:
    """Cuts one rank's sorted rows into passes. `numbers` are those of the rows in the step."""

    def __init__(
        self, numbers: list[int], rows: Sequence[Outline], shared: list[int], budget: Budget, trains: bool
    ) -> None:
        self._numbers, self._rows, self._shared, self._budget, self._trains = numbers, rows, shared, budget, trains
        self._totals = [0, *itertools.accumulate(len(row.ids) - start for row, start in zip(rows, shared, strict=True))]
        # Such a row needs no place of its own in the padded batch: its logits are among the next one's.
        self._rides = [
            budget.packs and len(rows[at - 1].ids) == shared[at] < len(rows[at].ids) for at in range(1, len(rows))
        ]
        self._riders_before = [0, *itertools.accumulate(self._rides)]

    def passes(self) -> list[Pass]:
        """Walks the tree depth first, and without recursion, since each turn of an episode is a level."""
        pending: list[_Subtree | Pass] = [_tree_of(self._rows, self._shared)] if self._rows else []
        levels: list[list[list[Pass]]] = [[]]  # the finished runs of passes, beneath each prefix that is carried
        filling: _Subtree | None = None  # the rows of the next pass
        carried = 0
        while pending:
            item = pending.pop()
            if isinstance(item, Pass):  # the end of the subtree whose prefix it keeps
                beneath = _largest_first(levels.pop() + self._scoring(filling, carried))
                repay = [item._replace(kind=PassKind.REPAY, has_backward=True)] if self._trains else []
                levels[-1].append([item, *beneath, *repay])
                filling, carried = None, item.start
            elif filling is not None and self._fits(filling.joined(item), carried):
                filling = filling.joined(item)
            elif self._fits(item, carried):
                levels[-1] += self._scoring(filling, carried)
                filling = item
            elif end := self._end_of_prefix_to_carry(item, carried):
                levels[-1] += self._scoring(filling, carried)
                levels.append([])
                keep = Pass(PassKind.KEEP, False, self._numbers[item.first : item.stop], carried, end, end - carried)
                pending += [keep, *reversed(item.children)]
                filling, carried = None, end
            else:
                pending += reversed(item.children)
        return _largest_first(levels.pop() + self._scoring(filling, carried))

    def _scoring(self, rows: _Subtree | None, carried: int) -> list[list[Pass]]:
        if rows is None:
            return []
        tokens = self._distinct(rows, carried) if self._budget.shares else (rows.stop - rows.first) * rows.longest
        numbers = self._numbers[rows.first : rows.stop]
        riders = [at for at, rides in enumerate(self._rides[rows.first : rows.stop - 1]) if rides]
        return [[Pass(PassKind.SCORE, self._trains, numbers, carried, tokens=tokens, riders=riders)]]

    def _distinct(self, rows: _Subtree, carried: int) -> int:
        return len(self._rows[rows.first].ids) - carried + self._totals[rows.stop] - self._totals[rows.first + 1]

    def _fullness(self, rows: _Subtree) -> float:
        """The size of their padded batch, or of their padded logits, as a share of the most that a pass may have."""
        budget, count = self._budget, rows.stop - rows.first
        riders = self._riders_before[rows.stop - 1] - self._riders_before[rows.first]
        places = max((count - riders) * rows.longest, count * max(rows.most_read, budget.least_width))
        most = max(budget.max_tokens, rows.longest, budget.least_width)
        return places / (most * (_MOST_PLACES_PER_TOKEN if budget.packs else 1))

    def _fits(self, rows: _Subtree, carried: int) -> bool:
        """A row beyond the budget fits too, alone or with rows that are prefixes of it."""
        most_tokens = max(self._budget.max_tokens, rows.longest - carried)
        return self._fullness(rows) <= 1 and self._distinct(rows, carried) <= most_tokens

    def _end_of_prefix_to_carry(self, subtree: _Subtree, carried: int) -> int | None:
        """For a subtree that does not fit. It is None if the prefix had better run again in each pass."""
        end, rows = min(subtree.depth, subtree.first_read), subtree.stop - subtree.first
        if not self._budget.carries or end - carried < 2:  # a single token would be taken for a decoding step
            return None
        room = max(self._budget.max_tokens - (subtree.depth - carried), 1)  # for branches, beside the prefix
        passes = max(self._distinct(subtree, subtree.depth) / room, self._fullness(subtree), 2)
        saved = (end - carried) * (min(passes, rows) - 1)
        least = _LEAST_SAVING_IN_LOCKSTEP if self._budget.in_lockstep else _LEAST_SAVING
        return end if saved >= least * self._budget.max_tokens else None


def _largest_first(runs: list[list[Pass]]) -> list[Pass]:
    """In this order, the passes that ranks make side by side have similar sizes."""
    runs.sort(key=lambda passes: sum(map(operator.attrgetter("tokens"), passes)), reverse=True)
    return list(itertools.chain(*runs))


def _in_step(schedules: list[list[Pass]]) -> list[list[Pass]]:
    """Adds idle passes, so that at each turn all ranks run a backward pass, or none does."""
    queues = [deque(each) for each in schedules]
    padded: list[list[Pass]] = [[] for _ in schedules]
    while any(queues):
        has_backward = all(queue[0].has_backward for queue in queues if queue)
        for queue, passes in zip(queues, padded, strict=True):
            is_due = queue and queue[0].has_backward == has_backward
            passes.append(queue.popleft() if is_due else Pass(PassKind.IDLE, has_backward))
    return padded
