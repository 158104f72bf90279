"""Lets later consumers of the same logits reuse a sweep: each one yields its rows' entropy and logsumexp anyway."""

import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._torch_internals import saved_tensor_hooks
from grpo_ops.ops.public import linear_statistics
from grpo_ops.passes.consumers import ENTROPY

_MANY_SWEEPS = 64
_lock = threading.Lock()  # threads may score different rows of the same logits


@dataclass
class _Swept:
    places: Tensor  # [2, N]: the number of the part that holds each of the head's rows, or -1, and its place in it
    row_scales: Tensor | None  # [N]: those that the rows were last swept with
    parts: list[Tensor] = field(default_factory=list)  # each [2, n]: entropy and logsumexp


class SweepMemo:
    def __init__(self, leading_shape: torch.Size, device: torch.device) -> None:
        self._shape, self._device = leading_shape, device
        self._swept: dict[tuple[Any, ...], _Swept] = {}

    @functools.cached_property
    def _rows(self) -> Tensor:
        return torch.arange(math.prod(self._shape), device=self._device).view(*self._shape, 1)

    def call(self, node: fx.Node, args: tuple[Any, ...], resolve: Callable[[Any], Any]) -> Any:
        """Runs one node of a rewritten graph."""
        target: Any = node.target
        # A checkpointed region runs twice, and must do the same work both times.
        if "selections" not in node.meta or torch.is_inference_mode_enabled() or saved_tensor_hooks() is not None:
            return target(*args)
        rows = self._rows
        for step, step_args in node.meta["selections"]:
            rows = step.function(rows, *resolve(step_args))
        rows = rows[..., 0]

        named = linear_statistics.signature.name(args)
        row_scale = None if named["row_scale"] is None else named["row_scale"].flatten()
        tail = named["scale"], named["softcap"], None if row_scale is None else row_scale.dtype
        tracked = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if named["tokens"] is None:
            for differentiable in {True, tracked}:
                with _lock:
                    found = self._find((*tail, differentiable), rows, row_scale)
                if found is not None:
                    return None, *(found if tracked else found.detach())
        results = target(*args)
        with _lock:
            self._add((*tail, tracked), rows.flatten(), row_scale, results)
        return results

    def _find(self, key: tuple[Any, ...], rows: Tensor, row_scale: Tensor | None) -> Tensor | None:
        """Joins only the parts that hold these rows, or each lookup would depend on every earlier sweep."""
        if (swept := self._swept.get(key)) is None or rows.numel() == 0:
            return None
        numbers, places = swept.places[:, rows.flatten()]
        if swept.row_scales is not None:
            numbers = numbers.masked_fill(swept.row_scales[rows.flatten()] != row_scale, -1)
        used = numbers.unique()
        if (wanted := used.tolist())[0] < 0:
            return None
        parts = [swept.parts[number] for number in wanted]
        if len(parts) > 1:
            starts = torch.tensor([0, *itertools.accumulate(part.shape[1] for part in parts)], device=self._device)
            parts, places = [torch.cat(parts, dim=1)], places + starts[torch.searchsorted(used, numbers.contiguous())]
        return parts[0][:, places].view(2, *rows.shape)

    def _add(self, key: tuple[Any, ...], rows: Tensor, row_scale: Tensor | None, results: tuple[Tensor, ...]) -> None:
        if key not in self._swept:
            count = math.prod(self._shape)
            self._swept[key] = _Swept(
                rows.new_full((2, count), -1), None if row_scale is None else row_scale.new_empty(count)
            )
        swept = self._swept[key]
        own_places = torch.arange(len(rows), device=self._device)
        swept.places[0].index_fill_(0, rows, len(swept.parts))
        swept.places[1].index_copy_(0, rows, own_places)
        if swept.row_scales is not None and row_scale is not None:
            swept.row_scales[rows] = row_scale[swept.places[1][rows]]  # a row may come twice, with two scales
        swept.parts.append(torch.stack(results[ENTROPY:]).reshape(2, len(rows)))
        if len(swept.parts) == _MANY_SWEEPS and all(part.shape[1] == 1 for part in swept.parts):
            warnings.warn(
                "grpo_ops: a loop scores the logits one token at a time. Each then reads the whole head, which is "
                "many times slower than without grpo_ops. Score them in one call, or loop over logits[None].",
                stacklevel=1,
            )
