"""Computes the log-probs, entropy and logsumexp of the same logits in one pass over the vocabulary.

Trainers ask for these in separate statements, and each would multiply the hidden states by the head again:

    logprobs = logits.log_softmax(-1).gather(-1, tokens)            # sweeps the vocabulary
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)  # needs no GEMM

A sweep gives each row's entropy and logsumexp anyway, so the logits keep a cache of them. It goes by row, because
trainers cut their rows differently for each statement: by sequence for one, and in chunks for the other. If the entropy
comes first, the tokens are not known yet, and `ops/open_sweep.py` takes them later.

A loop over tokens would read the whole head in each turn. So when a call asks for a few rows next to cached ones, their
neighbours are swept too, as a file system reads ahead, and the next turns find their rows in the cache.

The cache belongs to one forward pass of one head. Nothing is carried from one `DeferredLogits` to the next.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from grpo_ops._modes import ordinary_tensors
from grpo_ops._torch_internals import base_of, graph_is_kept, is_fake
from grpo_ops.kernels.statistics import late_logprobs
from grpo_ops.logits.passes.consumers import LOGPROBS, LOGSUMEXP
from grpo_ops.logits.saving import current_region
from grpo_ops.ops.arguments import HeadArgs, flatten_rows
from grpo_ops.ops.copies import find_originals
from grpo_ops.ops.open_sweep import NO_TARGET, logits_at, open_sweep
from grpo_ops.ops.public import Statistics, linear_statistics
from grpo_ops.ops.strategy import SweepStrategy, choose_strategy

_FEW_ROWS = 16  # a sweep of fewer takes as long as reading the head does
_NEAR = 64  # cached rows within this distance are a sign of a loop
_AHEAD_PER_CACHED_ROW, _MOST_AHEAD = 32, 512  # rows on either side, so that a loop of two turns wastes little

Selection = tuple[Callable[..., Tensor], Sequence[object]]  # a function that picks rows, and its other arguments


class _Tail(NamedTuple):
    """What two requests must have in common to share a row, apart from that row's scale."""

    scale: float
    softcap: float | None
    row_scale_dtype: torch.dtype | None
    is_inference: bool


@dataclass(frozen=True)
class _Request:
    """The arguments of one call of `linear_statistics`."""

    head: HeadArgs
    tokens: Tensor | None
    row_scale: Tensor | None
    with_jacobian: bool
    mask: Tensor | None  # bool, and only with tokens

    @property
    def count(self) -> int:
        return self.head.hidden.shape[:-1].numel()

    @property
    def tail(self) -> _Tail:
        dtype = None if self.row_scale is None else self.row_scale.dtype
        return _Tail(self.head.scale, self.head.softcap, dtype, torch.is_inference_mode_enabled())

    @property
    def flat_row_scale(self) -> Tensor | None:
        return None if self.row_scale is None else self.row_scale.reshape(-1)

    @functools.cached_property
    def needs_gradient(self) -> bool:
        return bool(self.head.trained)

    def shaped(self, values: Tensor) -> Tensor:
        values = (values if self.needs_gradient else values.detach()).view(self.head.hidden.shape[:-1])
        return values if self.mask is None else values.masked_fill(~self.mask, 0)


@dataclass(eq=False)
class _Lifetime:
    is_over: bool = False  # a backward pass has freed what the sweep saved

    def note_backward(self, _: object) -> None:
        self.is_over |= not graph_is_kept()


class _Sweep(NamedTuple):
    results: Statistics  # flat
    is_open: bool  # it had no tokens, and takes them later
    graph: _Lifetime | None  # None without gradients

    def can_serve(self, request: _Request) -> bool:
        has_graph = self.graph is not None and not self.graph.is_over
        return (self.is_open or request.tokens is None) and (has_graph or not request.needs_gradient)


class _Unfiled(NamedTuple):
    """A sweep whose rows have not been entered in a cache yet."""

    tail: _Tail
    selections: list[Selection]
    row_scale: Tensor | None
    mask: Tensor | None
    sweep: _Sweep


class _Found(NamedTuple):
    """Where a request's rows are."""

    sweeps: list[_Sweep | None]  # each once; None stands for rows that must be swept
    which: Tensor  # [n]: each row's place in `sweeps`
    places: Tensor  # [n]: its place in that sweep's results

    def missing(self) -> Tensor:
        """The positions in the request of the rows that must be swept."""
        return self.which.new_tensor([sweep is None for sweep in self.sweeps])[self.which].nonzero()[:, 0]

    def read(self, field: int) -> Tensor:
        """One field of `Statistics`. It depends on these sweeps alone, so others can have their own backward pass."""
        parts = [sweep.results[field] for sweep in self.sweeps if sweep is not None]
        if len(parts) == 1:
            return parts[0].index_select(0, self.places)
        starts = self.which.new_tensor([0, *itertools.accumulate(map(len, parts))])
        return torch.cat(parts).index_select(0, starts[self.which] + self.places)


class _Cache:
    """The sweeps of one head under one scale and softcap. `rows` are indices into all N rows of the head's input."""

    def __init__(self, hidden: Tensor, scale_dtype: torch.dtype | None) -> None:
        self._hidden, self._count = hidden, hidden.shape[:-1].numel()
        self._sweeps: list[_Sweep] = []
        with ordinary_tensors():
            self._owners = torch.full((self._count,), -1, device=hidden.device)  # each row's latest sweep
            self._places = torch.zeros_like(self._owners)  # and its place in that
            self._targets = torch.full_like(self._owners, NO_TARGET)  # the tokens that open sweeps got later
            self._scales = None if scale_dtype is None else torch.zeros_like(self._owners, dtype=scale_dtype)

    def add(self, rows: Tensor, row_scale: Tensor | None, mask: Tensor | None, sweep: _Sweep) -> None:
        places = torch.arange(len(rows), device=rows.device) if mask is None else mask.nonzero()[:, 0]
        rows = rows if mask is None else rows[places]
        self._owners.index_fill_(0, rows, len(self._sweeps))
        self._places.index_copy_(0, rows, places)
        if self._scales is not None and row_scale is not None:
            self._scales[rows] = row_scale[self._places[rows]]  # a row may come twice, with two scales
        self._sweeps.append(sweep)

    def answer(self, rows: Tensor, request: _Request, wanted: Collection[int]) -> dict[int, Tensor] | None:
        """The `wanted` fields of `Statistics`, or None if the cache cannot give them for every row."""
        if not self._sweeps or None in (found := self._find(rows, request, request.flat_row_scale)).sweeps:
            return None
        results = {field: found.read(field) for field in wanted}
        if request.tokens is not None and LOGPROBS in wanted:
            if (logprobs := self._logprobs(rows, request, request.tokens, found)) is None:
                return None
            results[LOGPROBS] = results[LOGPROBS] + logprobs  # zeros that carry the gradient, plus the values
        return results

    def sweep_missing(self, rows: Tensor, request: _Request) -> None:
        """For a request without tokens."""
        head, row_scale = replace(request.head, hidden=flatten_rows(request.head.hidden)), request.flat_row_scale
        if self._sweeps:
            at = self._find(rows, request, row_scale).missing()
            rows, head = rows[at], replace(head, hidden=head.hidden[at])
            row_scale = None if row_scale is None else row_scale[at]
        self._add_open_sweep(rows, head, row_scale, choose_strategy(head, trains_logprobs_alone=request.with_jacobian))

    def read_ahead(self, rows: Tensor, request: _Request) -> bool:
        """Sweeps `rows` with their neighbours if some of those are cached, as in a loop. Returns whether it did."""
        request = replace(request, tokens=None)  # any sweep of a row will do
        # If each turn has its own backward pass, the last turn's sweep is used up, and a shared one would be too.
        near, scales = self._around(rows, request.flat_row_scale, _NEAR)
        cached = len(near) - len(self._find(near, request, scales).missing())
        if cached == 0:
            return False
        runs = 1 + int((rows.diff() != 1).sum())  # `logits[:, t]` has one in each sequence
        reach = min(_AHEAD_PER_CACHED_ROW * cached, _MOST_AHEAD) // runs
        near, scales = self._around(rows, request.flat_row_scale, reach)
        if scales is None:  # their copies cost nothing in this sweep, and would in a later one
            near = torch.isin(self._originals, self._originals[near]).nonzero()[:, 0]
        at = self._find(near, request, scales).missing()
        if len(at) == 0:
            return False
        hidden = flatten_rows(self._hidden if request.needs_gradient else self._hidden.detach())
        head = replace(request.head, hidden=hidden[near[at]])
        strategy = choose_strategy(head, trains_logprobs_alone=request.with_jacobian)
        # Over a long loop, each stretch's kept rows would add up to all of the logits.
        self._add_open_sweep(near[at], head, None if scales is None else scales[at], strategy._replace(kept_rows=0))
        return True

    @functools.cached_property
    def _originals(self) -> Tensor:
        return find_originals(flatten_rows(self._hidden.detach()), None, None, None)

    def _around(self, rows: Tensor, row_scale: Tensor | None, reach: int) -> tuple[Tensor, Tensor | None]:
        """The rows within `reach` of these, and a guess at their scales: each sequence is taken to have one."""
        near = rows[:, None] + torch.arange(-reach, reach + 1, device=rows.device)  # [n, 2 * reach + 1]
        if row_scale is None:
            return near.clamp_(0, self._count - 1).unique(), None
        length = self._hidden.shape[-2]
        first = (rows - rows % length)[:, None]
        near, places = near.clamp_(first, first + length - 1).unique(return_inverse=True)
        return near, row_scale.new_empty(len(near)).index_put_((places,), row_scale[:, None])

    def _find(self, rows: Tensor, request: _Request, row_scale: Tensor | None) -> _Found:
        owners = self._owners.index_select(0, rows)
        if self._scales is not None and row_scale is not None:
            owners.masked_fill_(self._scales[rows] != row_scale, -1)
        numbers, which = owners.unique(return_inverse=True)
        sweeps = [self._sweeps[n] if n >= 0 and self._sweeps[n].can_serve(request) else None for n in numbers.tolist()]
        return _Found(sweeps, which, self._places.index_select(0, rows))

    def _add_open_sweep(self, rows: Tensor, head: HeadArgs, row_scale: Tensor | None, strategy: SweepStrategy) -> None:
        results = open_sweep(head, row_scale, strategy, self._targets, rows)
        self.add(rows, row_scale, None, _new_sweep(results, is_open=True))

    def _logprobs(self, rows: Tensor, request: _Request, tokens: Tensor, found: _Found) -> Tensor | None:
        """Their values alone. None if a row's gradient is already bound for another token, or a token is invalid."""
        tokens = (tokens if request.mask is None else tokens.masked_fill(~request.mask, 0)).flatten().long()
        if (tokens // request.head.vocabulary_size).any():
            return None
        if request.needs_gradient:
            earlier = self._targets.index_select(0, rows)
            self._targets.index_copy_(0, rows, torch.where(earlier == NO_TARGET, tokens, earlier))
            if not torch.equal(self._targets.index_select(0, rows), tokens):
                return None
        with torch.no_grad():
            logits = logits_at(request.head.for_kernels(), flatten_rows(request.head.hidden), tokens)
            return late_logprobs(logits, request.flat_row_scale, found.read(LOGSUMEXP))


class SharedSweeps:
    """Runs the `linear_statistics` nodes of one head's graphs, from the cache where it can."""

    def __init__(self, hidden: Tensor) -> None:
        self._hidden, self._count, self._region = hidden, hidden.shape[:-1].numel(), current_region()
        self._lock = threading.RLock()  # threads may score different rows of the same logits
        self._caches: dict[_Tail, _Cache] = {}
        self._unfiled: list[_Unfiled] = []  # most logits are used once, and need no cache
        self.served = 0  # how many calls needed no sweep for themselves alone

    def clear(self) -> None:
        with self._lock:
            self._caches, self._unfiled = {}, []

    def run(self, node: fx.Node, args: tuple[Any, ...], resolve: Callable[[Any], Any]) -> Any:
        """Stands in for any node's target. `resolve` turns other nodes into their values."""
        target: Any = node.target
        # A checkpoint that was handed the logits runs twice, and must do the same work both times.
        if "selections" not in node.meta or current_region() != self._region:
            return target(*args)
        request = _Request(**linear_statistics.signature.bind(linear_statistics.signature.name(args)))
        if request.count == 0 or request.head.hidden.is_meta or is_fake(request.head.hidden):
            return target(*args)
        selections = [(step.function, resolve(step_args)) for step, step_args in node.meta["selections"]]
        wanted: list[Any] = [user.args[1] for user in node.users]  # each picks one field of `Statistics`
        with self._lock:
            if (found := self._from_cache(request, selections, wanted)) is not None:
                return {field: request.shaped(values) for field, values in found.items()}
            results = Statistics(*target(*args))
            mask = None if request.mask is None else request.mask.flatten().clone()  # the caller may write to it
            sweep = _new_sweep(results, is_open=False)
            self._unfiled.append(_Unfiled(request.tail, selections, request.flat_row_scale, mask, sweep))
            return results

    def _from_cache(
        self, request: _Request, selections: list[Selection], wanted: list[int]
    ) -> dict[int, Tensor] | None:
        """None if the request needs a sweep with its own tokens, as the first to ask for log-probs does."""
        is_whole_head = request.head.shard is None  # ranks that split a head must compare their tokens, as the op does
        may_be_a_loop = is_whole_head and request.count < _FEW_ROWS and 8 * request.count <= self._count
        if request.tokens is not None and not (may_be_a_loop or (is_whole_head and self._caches)):
            return None
        for earlier in self._unfiled:
            rows = self._rows(earlier.selections)
            self._cache(earlier.tail).add(rows, earlier.row_scale, earlier.mask, earlier.sweep)
        self._unfiled = []

        cache, rows = self._cache(request.tail), self._rows(selections)
        found = cache.answer(rows, request, wanted)
        if found is None and may_be_a_loop and cache.read_ahead(rows, request):
            found = cache.answer(rows, request, wanted)
        self.served += found is not None
        if found is None and request.tokens is None:
            cache.sweep_missing(rows, request)
            found = cache.answer(rows, request, wanted)
        return found

    def _cache(self, tail: _Tail) -> _Cache:
        if tail not in self._caches:
            self._caches[tail] = _Cache(self._hidden, tail.row_scale_dtype)
        return self._caches[tail]

    @functools.cached_property
    def _row_numbers(self) -> Tensor:
        with ordinary_tensors():
            return torch.arange(self._count, device=self._hidden.device).view(*self._hidden.shape[:-1], 1)

    def _rows(self, selections: list[Selection]) -> Tensor:
        """Which rows these pick: what they do to the hidden states, they do here to the rows' numbers."""
        rows = self._row_numbers
        for function, args in selections:
            rows = function(rows, *args)
        return rows.reshape(-1)


def _new_sweep(results: Statistics, *, is_open: bool) -> _Sweep:
    graph = None
    if (node := base_of(results.entropy).grad_fn) is not None:
        graph = _Lifetime()
        node.register_prehook(graph.note_backward)
    return _Sweep(Statistics(*(each.flatten() for each in results)), is_open, graph)
