"""Lets all consumers of the same rows share one sweep, in any order."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._modes import ordinary_tensors
from grpo_ops._torch_internals import base_of, graph_is_kept, in_backward_pass, is_fake
from grpo_ops.deferred.saving import current_region
from grpo_ops.deferred.swept_rows import Lifetime, Request, SweepResults, SweptRows
from grpo_ops.ops.checks import check_mask
from grpo_ops.ops.groups import HeadArgs
from grpo_ops.ops.open_sweep import UNCLAIMED, logits_at, open_sweep
from grpo_ops.ops.public import Statistics, linear_statistics
from grpo_ops.ops.strategy import choose_strategy
from grpo_ops.passes.consumers import LOGPROBS

_THIN_ROWS = 16  # a sweep of fewer takes as long as reading the head does
_THIN_SWEEPS = 2  # any more may be a loop
_LOOP_PIECES = 64
_ROWS_PER_THIN_SWEEP = 128  # about as many take as long in one sweep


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
