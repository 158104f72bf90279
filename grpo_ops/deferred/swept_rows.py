"""Which rows of one head, under one tail, have been swept, and what those sweeps gave."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo_ops._modes import ordinary_tensors
from grpo_ops.kernels.statistics import late_logprobs
from grpo_ops.ops.open_sweep import UNCLAIMED
from grpo_ops.ops.public import Statistics
from grpo_ops.passes.consumers import LOGPROBS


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
