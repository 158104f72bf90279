"""Lets all consumers of the same rows share one sweep, in any order."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._modes import ordinary_tensors
from grpo_ops._torch_internals import base_of, graph_is_kept, in_backward_pass, is_fake
from grpo_ops.deferred.saving import current_region
from grpo_ops.deferred.swept_rows import Lifetime, Request, SweepResults, SweptRows
from grpo_ops.ops import pending
from grpo_ops.ops.checks import check_mask
from grpo_ops.ops.groups import HeadArgs
from grpo_ops.ops.open_sweep import UNCLAIMED, logits_at, open_sweep
from grpo_ops.ops.public import Statistics, linear_statistics

_THIN_ROWS = 16  # a sweep of fewer takes as long as reading the head does
_THIN_SWEEPS = 3  # any more are taken for a loop


class SweepMemo:
    def __init__(self, hidden: Tensor, parameters: Sequence[Tensor]) -> None:
        self._hidden, self._parameters, self._region = hidden, parameters, current_region()
        self._tables: dict[tuple[Any, ...], SweptRows] = {}
        self._unlisted: list[tuple[Any, ...]] = []  # most sweeps have one consumer, and need no table
        self._lock = threading.RLock()
        self._lifetimes: list[Lifetime] = []  # of the sweeps that were made for a gradient
        self._thin_sweeps = self.served = 0

    @functools.cached_property
    def _numbers(self) -> Tensor:
        with ordinary_tensors():
            leading = self._hidden.shape[:-1]
            return torch.arange(leading.numel(), device=self._hidden.device).view(*leading, 1)

    def clear(self) -> None:
        with self._lock:
            self._tables, self._unlisted = {}, []

    def call(
        self, sweep_ahead: Callable[[], None], node: fx.Node, args: tuple[Any, ...], resolve: Callable[[Any], Any]
    ) -> Any:
        """Runs one node of a rewritten graph. `sweep_ahead` sweeps all that its rows were selected from."""
        # A checkpoint that was handed the logits runs twice, and must do the same work both times.
        if "selections" not in node.meta or current_region() != self._region:
            return node.target(*args)  # type: ignore[operator]
        given = linear_statistics.signature.bind(linear_statistics.signature.name(args))
        head, tokens, mask, row_scale = given["head"], given["tokens"], given["rows"].mask, given["row_scale"]
        if head.hidden.shape[:-1].numel() == 0 or head.hidden.is_meta or is_fake(head.hidden):
            return node.target(*args)  # type: ignore[operator]
        selections = [(step.function, resolve(step_args)) for step, step_args in node.meta["selections"]]
        key = (
            head.scale,
            head.softcap,
            None if row_scale is None else row_scale.dtype,
            torch.is_inference_mode_enabled(),
        )
        if tokens is None or (head.shard is None and (self._tables or self._unlisted)):
            found = self._share(key, head, selections, tokens, mask, row_scale, given["with_jacobian"], sweep_ahead)
            if found is not None:
                return found
        results = Statistics(*node.target(*args))  # type: ignore[operator]
        assert tokens is not None
        swept = self._results(results, tokens.flatten().to(torch.int64, copy=True), is_open=False)
        live = None if mask is None else (mask != 0).flatten()
        self._unlisted.append((key, selections, _flat(row_scale), swept, live))
        return results

    def _share(
        self,
        key: tuple[Any, ...],
        head: HeadArgs,
        selections: list[tuple[Any, Any]],
        tokens: Tensor | None,
        mask: Tensor | None,
        row_scale: Tensor | None,
        with_jacobian: bool,
        sweep_ahead: Callable[[], None],
    ) -> tuple[Tensor | None, ...] | None:
        """The statistics, unless there are tokens and they need a sweep of their own."""
        with self._lock:
            while self._unlisted:
                earlier, selected, *sweep = self._unlisted.pop(0)
                self._table(earlier).add(self._rows(selected), *sweep)
            table = self._table(key)
        shape, ids = head.hidden.shape[:-1], None if tokens is None else tokens.flatten().long()
        request = Request(self._rows(selections), _flat(row_scale), ids, bool(head.trained))
        live = None if mask is None else check_mask(mask).flatten().nonzero()[:, 0]
        request = request if live is None else request[live]
        if len(request.rows) == 0 or (request.tokens is not None and (request.tokens // head.vocabulary_size).any()):
            return None  # the op names a bad token
        located = table.locate(request)
        if (missing := located.missing()) is not None and self._is_in_loop(request):
            sweep_ahead()
            missing = (located := table.locate(request)).missing()
        if missing is None:
            self.served += 1
        elif tokens is not None:
            return None
        else:
            results = self._sweep(head, missing, with_jacobian, is_whole=missing is request)
            table.add(missing.rows, missing.row_scale, results)
            if missing is request:
                return None, *(_shaped(each, request, shape, None) for each in results.statistics[1:])
            if (located := table.locate(request)).missing() is not None:  # a row came twice, with two scales
                results = self._sweep(head, request, with_jacobian, is_whole=True)
                return None, *(_shaped(each, request, shape, None) for each in results.statistics[1:])
        logits = None
        if request.tokens is not None:
            with torch.no_grad():
                hidden = head.hidden.reshape(-1, head.hidden.shape[-1])
                logits = logits_at(head.for_kernels(), hidden if live is None else hidden[live], request.tokens)
        found = located.statistics(logits)
        return found and tuple(None if each is None else _shaped(each, request, shape, live) for each in found)

    def _is_in_loop(self, request: Request) -> bool:
        """Not if each turn has its own backward pass, which would free a sweep that the others share."""
        self._thin_sweeps += len(request.rows) < _THIN_ROWS
        is_loop = len(request.rows) < _THIN_ROWS and self._thin_sweeps > _THIN_SWEEPS
        return is_loop and not any(lifetime.is_over for lifetime in self._lifetimes[:_THIN_SWEEPS])

    def _sweep(self, head: HeadArgs, request: Request, with_jacobian: bool, *, is_whole: bool) -> SweepResults:
        """Without tokens. If it needs no gradient but the first that does is still to come, it is made for that one."""
        is_early = not (request.tracked or self._lifetimes or torch.is_inference_mode_enabled() or in_backward_pass())
        with torch.set_grad_enabled(request.tracked or is_early):
            if is_early:
                weight, bias, *_ = *self._parameters, None
                trained = replace(head, hidden=self._hidden, weight=weight, bias=bias)
                is_early = pending.room_for_rows(trained) > 0
                head = trained if is_early else head
            hidden = head.hidden if is_whole and not is_early else self._hidden
            hidden = hidden.reshape(-1, hidden.shape[-1])
            hidden = hidden if is_whole and not is_early else hidden.index_select(0, request.rows)
            tokens = torch.full_like(request.rows, UNCLAIMED)
            with torch.set_grad_enabled(request.tracked or is_early):
                results = open_sweep(
                    replace(head, hidden=hidden), request.row_scale, tokens, with_jacobian and not is_early
                )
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


def _shaped(values: Tensor, request: Request, shape: torch.Size, live: Tensor | None) -> Tensor:
    values = values if request.tracked else values.detach()
    return (values if live is None else values.new_zeros(shape.numel()).index_copy(0, live, values)).view(shape)


def _end(lifetime: Lifetime, _: Any) -> None:
    lifetime.is_over |= not graph_is_kept()
