"""Lets all consumers of the same rows share one sweep, in any order.

Which rows of one head, under one tail, have been swept, and what those sweeps gave.
"""

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._modes import ordinary_tensors
from grpo_ops._torch_internals import base_of, graph_is_kept, in_backward_pass, is_fake
from grpo_ops.kernels.statistics import late_logprobs
from grpo_ops.logits.passes.consumers import LOGPROBS
from grpo_ops.logits.saving import current_region
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.checks import check_mask
from grpo_ops.ops.open_sweep import UNCLAIMED, logits_at, open_sweep
from grpo_ops.ops.public import Statistics, linear_statistics
from grpo_ops.ops.strategy import choose_strategy

_THIN_ROWS = 16  # a sweep of fewer takes as long as reading the head does
_THIN_SWEEPS = 2  # any more may be a loop
_LOOP_PIECES = 64
_ROWS_PER_THIN_SWEEP = 128  # about as many take as long in one sweep


@dataclass
class Lifetime:
    is_over: bool = False  # a backward pass has freed what the sweep saved


@dataclass(eq=False)
class SweepResults:
    """All are flat."""

    statistics: Statistics
    tokens: Tensor
    is_open: bool  # its log-probs are `open_sweep`'s, and each row takes the first target that it is asked for
    lifetime: Lifetime = field(default_factory=Lifetime)

    def can_serve(self, *, tracked: bool, with_tokens: bool) -> bool:
        """Log-probs that were handed out with a gradient are not again, so each can have a backward pass of its own."""
        if not tracked:
            return True
        return self.statistics.entropy.requires_grad and not self.lifetime.is_over and (self.is_open or not with_tokens)


@dataclass(frozen=True)
class Request:
    """All are `[n]`."""

    rows: Tensor
    row_scale: Tensor | None
    tokens: Tensor | None
    tracked: bool

    def __getitem__(self, index: Tensor) -> "Request":
        row_scale, tokens = (None if each is None else each[index] for each in (self.row_scale, self.tokens))
        return Request(self.rows[index], row_scale, tokens, self.tracked)


class SweptRows:
    def __init__(self, count: int, device: torch.device) -> None:
        self._sweeps: list[SweepResults] = []
        self._places = torch.full((count, 2), -1, device=device)  # each row's last sweep, and its place in that
        self._row_scales: Tensor | None = None  # those that it was swept with
        self._lock = threading.Lock()  # threads may score different rows of the same logits

    def add(self, rows: Tensor, row_scale: Tensor | None, results: SweepResults, mask: Tensor | None = None) -> None:
        places = torch.arange(len(rows), device=rows.device) if mask is None else mask.nonzero()[:, 0]
        rows = rows if mask is None else rows[places]
        with self._lock:
            self._places[:, 0].index_fill_(0, rows, len(self._sweeps))
            self._places[:, 1].index_copy_(0, rows, places)
            if row_scale is not None:
                if self._row_scales is None:
                    with ordinary_tensors():
                        self._row_scales = row_scale.new_empty(len(self._places))
                self._row_scales[rows] = row_scale[self._places[rows, 1]]  # a row may come twice, with two scales
            self._sweeps.append(results)

    def locate(self, request: Request) -> "Located":
        if not self._sweeps:  # no need to wait for the device
            return Located(request, request.rows, [None], [None], self._lock)
        with self._lock:
            numbers, places = self._places.index_select(0, request.rows).unbind(1)
            if self._row_scales is not None and request.row_scale is not None:
                numbers = numbers.masked_fill(self._row_scales[request.rows] != request.row_scale, -1)
        if len(request.rows) == 1:
            found = [(int(numbers), None)]
        else:
            ordered, order = numbers.sort(stable=True)
            used, counts = torch.stack(ordered.unique_consecutive(return_counts=True)).tolist()
            found = list(zip(used, order.split(counts) if len(used) > 1 else [None], strict=True))
        tracked, with_tokens = request.tracked, request.tokens is not None
        sweeps = [
            sweep
            if number >= 0 and (sweep := self._sweeps[number]).can_serve(tracked=tracked, with_tokens=with_tokens)
            else None
            for number, _ in found
        ]
        return Located(request, places, sweeps, [positions for _, positions in found], self._lock)


@dataclass(frozen=True)
class Located:
    """A request's rows, grouped by the sweep that holds them. Each result then depends on those sweeps alone."""

    request: Request
    places: Tensor
    sweeps: list[SweepResults | None]
    positions: list[Tensor | None]  # in the request; None for all
    lock: threading.Lock

    def missing(self) -> Request | None:
        positions = [each for sweep, each in zip(self.sweeps, self.positions, strict=True) if sweep is None]
        if not positions:
            return None
        return self.request if positions[0] is None else self.request[torch.cat(positions)]  # type: ignore[arg-type]

    def statistics(self, wanted: Collection[int], target_logits: Tensor | None) -> dict[int, Tensor] | None:
        """The `wanted` fields of `Statistics`, or None if a row has another target."""
        pieces = []
        for sweep, positions in zip(self.sweeps, self.positions, strict=True):
            assert sweep is not None
            request = self.request if positions is None else self.request[positions]
            places = self.places if positions is None else self.places[positions]
            if request.tokens is not None and not self._claim(sweep, places, request.tokens):
                return None
            pieces.append({field: sweep.statistics[field].index_select(0, places) for field in wanted})
            if target_logits is not None and sweep.is_open:
                logits = target_logits if positions is None else target_logits[positions]
                logsumexp = sweep.statistics.logsumexp.detach().index_select(0, places)
                pieces[-1][LOGPROBS] = pieces[-1][LOGPROBS] + late_logprobs(logits, request.row_scale, logsumexp)
        if len(pieces) == 1:
            return pieces[0]
        order = torch.cat([each for each in self.positions if each is not None]).argsort()
        return {field: torch.cat([piece[field] for piece in pieces])[order] for field in wanted}

    def _claim(self, sweep: SweepResults, places: Tensor, tokens: Tensor) -> bool:
        if sweep.is_open and not self.request.tracked:
            return True  # with no gradient to route, a row can have any number of targets
        with self.lock:
            if sweep.is_open:
                earlier = sweep.tokens.index_select(0, places)
                sweep.tokens.index_copy_(0, places, torch.where(earlier == UNCLAIMED, tokens, earlier))
            return torch.equal(sweep.tokens.index_select(0, places), tokens)


@dataclass(frozen=True)
class _SharedCall:
    """Of `linear_statistics`."""

    head: HeadArgs
    request: Request  # of its unmasked rows
    live: Tensor | None  # their positions, if it has a mask
    wanted: list[Any]  # the results that are used
    with_jacobian: bool

    def target_logits(self, tokens: Tensor) -> Tensor | None:
        if LOGPROBS not in self.wanted:
            return None
        with torch.no_grad():
            hidden = _as_rows(self.head.hidden)
            return logits_at(self.head.for_kernels(), hidden if self.live is None else hidden[self.live], tokens)

    def shaped(self, values: Tensor) -> Tensor:
        shape, values = self.head.hidden.shape[:-1], values if self.request.tracked else values.detach()
        if self.live is not None:
            values = values.new_zeros(shape.numel()).index_copy(0, self.live, values)
        return values.view(shape)


class SweepMemo:
    def __init__(self, hidden: Tensor, parameters: Sequence[Tensor]) -> None:
        self._hidden, self._parameters, self._region = hidden, parameters, current_region()
        self._tables: dict[tuple[Any, ...], SweptRows] = {}
        self._unlisted: list[tuple[Any, ...]] = []  # most sweeps have one consumer, and need no table
        self._lock = threading.RLock()
        self._lifetimes: list[Lifetime] = []  # of the sweeps that were made for a gradient
        self._thin_sweeps = self.served = 0
        self._has_early_sweep = self._expects_loop = False

    @functools.cached_property
    def _numbers(self) -> Tensor:
        with ordinary_tensors():
            leading = self._hidden.shape[:-1]
            return torch.arange(leading.numel(), device=self._hidden.device).view(*leading, 1)

    def clear(self) -> None:
        with self._lock:
            self._tables, self._unlisted = {}, []

    def note_pieces(self, count: int) -> None:
        """Logits are only split into many pieces for a loop."""
        self._expects_loop |= count >= _LOOP_PIECES

    def forget_early_sweeps(self) -> None:
        """The consumer that needs a gradient has come, and cannot use the rows that were kept for it."""
        if self._has_early_sweep:
            self._has_early_sweep = False
            self.clear()

    def call(
        self, sweep_ahead: Callable[[], None], node: fx.Node, args: tuple[Any, ...], resolve: Callable[[Any], Any]
    ) -> Any:
        """Runs one node of a rewritten graph. `sweep_ahead` sweeps all that its rows were selected from."""
        run: Any = node.target
        # A checkpoint that was handed the logits runs twice, and must do the same work both times.
        if "selections" not in node.meta or current_region() != self._region:
            return run(*args)
        given = linear_statistics.signature.bind(linear_statistics.signature.name(args))
        head, tokens, mask, row_scale = given["head"], given["tokens"], given["mask"], given["row_scale"]
        if head.hidden.shape[:-1].numel() == 0 or head.hidden.is_meta or is_fake(head.hidden):
            return run(*args)
        selections = [(step.function, resolve(step_args)) for step, step_args in node.meta["selections"]]
        key = head.scale, head.softcap, getattr(row_scale, "dtype", None), torch.is_inference_mode_enabled()
        if tokens is None or (head.shard is None and (self._tables or self._unlisted or self._expects_loop)):
            ids = None if tokens is None else tokens.flatten().long()
            request = Request(self._rows(selections), _flat(row_scale), ids, bool(head.trained))
            live = None if mask is None else check_mask(mask).flatten().nonzero()[:, 0]
            wanted = [user.args[1] for user in node.users]
            call = _SharedCall(head, request if live is None else request[live], live, wanted, given["with_jacobian"])
            if (found := self._share(self._listed(key), call, sweep_ahead)) is not None:
                return {field: call.shaped(values) for field, values in found.items()}
        results = Statistics(*run(*args))
        swept = self._results(results, tokens.flatten().to(torch.int64, copy=True), is_open=False)
        self._unlisted.append((key, selections, _flat(row_scale), swept, None if mask is None else _flat(mask != 0)))
        return results

    def _listed(self, key: tuple[Any, ...]) -> SweptRows:
        with self._lock:
            while self._unlisted:
                earlier, selections, *sweep = self._unlisted.pop(0)
                self._table(earlier).add(self._rows(selections), *sweep)
            return self._table(key)

    def _share(self, table: SweptRows, call: _SharedCall, sweep_ahead: Callable[[], None]) -> dict[int, Tensor] | None:
        """None if it has tokens that need a sweep of their own."""
        request, tokens = call.request, call.request.tokens
        if len(request.rows) == 0 or (tokens is not None and (tokens // call.head.vocabulary_size).any()):
            return None  # the op names a bad token
        located = table.locate(request)
        if (missing := located.missing()) is not None and self._is_in_loop(request):
            sweep_ahead()
            missing = (located := table.locate(request)).missing()
        if missing is None:
            found = located.statistics(call.wanted, None if tokens is None else call.target_logits(tokens))
            self.served += found is not None
            return found
        if tokens is not None:
            return None
        if missing is not request:
            table.add(missing.rows, missing.row_scale, self._sweep(call, missing))
            if (located := table.locate(request)).missing() is None:  # unless a row came twice, with two scales
                return located.statistics(call.wanted, None)
        table.add(request.rows, request.row_scale, results := self._sweep(call, request))
        return {field: results.statistics[field] for field in call.wanted}

    def _is_in_loop(self, request: Request) -> bool:
        """Once it has cost about what one sweep of all rows does.

        Not if each turn has its own backward pass, which would free a sweep that the others share.
        """
        if len(request.rows) >= _THIN_ROWS:
            return False
        self._thin_sweeps += 1
        enough = max(_THIN_SWEEPS, self._numbers.numel() // _ROWS_PER_THIN_SWEEP)
        is_loop = self._expects_loop or self._thin_sweeps > enough
        return is_loop and not any(lifetime.is_over for lifetime in self._lifetimes[:_THIN_SWEEPS])

    def _sweep(self, call: _SharedCall, request: Request) -> SweepResults:
        """Without tokens. If it needs no gradient, but the first consumer that does may follow, it is made for that."""
        head, is_early = call.head, False
        if not (request.tracked or self._lifetimes or torch.is_inference_mode_enabled() or in_backward_pass()):
            weight, bias, *_ = *self._parameters, None
            with torch.enable_grad():
                trained = replace(head, hidden=self._hidden, weight=weight, bias=bias)
                if is_early := choose_strategy(trained, trains_logprobs_alone=False).kept_rows > 0:
                    head, self._has_early_sweep = trained, True
        with torch.set_grad_enabled(request.tracked or is_early):
            if request is call.request and not is_early:
                hidden = _as_rows(head.hidden)
            else:
                hidden = _as_rows(self._hidden).index_select(0, request.rows)
            tokens, with_jacobian = torch.full_like(request.rows, UNCLAIMED), call.with_jacobian and not is_early
            results = open_sweep(replace(head, hidden=hidden), request.row_scale, tokens, with_jacobian)
            return self._results(results, tokens, is_open=True, is_early=is_early)

    def _results(self, results: Statistics, tokens: Tensor, *, is_open: bool, is_early: bool = False) -> SweepResults:
        swept = SweepResults(Statistics(*(each.flatten() for each in results)), tokens, is_open)
        if (node := base_of(results.entropy).grad_fn) is not None:
            node.register_prehook(functools.partial(_end, swept.lifetime))
            self._lifetimes += [] if is_early else [swept.lifetime]
        return swept

    def _table(self, key: tuple[Any, ...]) -> SweptRows:
        if key not in self._tables:
            with ordinary_tensors():
                self._tables[key] = SweptRows(self._numbers.numel(), self._numbers.device)
        return self._tables[key]

    def _rows(self, selections: list[tuple[Any, Any]]) -> Tensor:
        rows = self._numbers
        for function, args in selections:
            rows = function(rows, *args)
        return rows.reshape(-1)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.reshape(-1)


def _as_rows(hidden: Tensor) -> Tensor:
    return hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])


def _end(lifetime: Lifetime, _: Any) -> None:
    lifetime.is_over |= not graph_is_kept()
