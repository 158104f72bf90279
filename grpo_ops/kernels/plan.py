"""One call's inputs, cut into chunks of rows and tiles of columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.kernels.phases import tally
from grpo_ops.kernels.products import Workspace
from grpo_ops.kernels.route import Keep, Route

# Holds 512 rows of fp32 probabilities for a vocabulary of 155,000. Twice the rows save a CPU only about 5% of its time.
_CPU_WORKSPACE_BYTES = 320 * 2**20
_DEVICE_WORKSPACE_BYTES = 2**30
_WIDEST_GRADIENT_TILE = 16384


@dataclass(frozen=True)
class Problem:
    hidden: Tensor  # [N, H], masked rows included
    head: Head
    tokens: Tensor | None  # [N]
    row_scale: Tensor | None  # [N]


def even_slices(count: int, most: int, multiple: int = 1) -> list[slice]:
    """The fewest slices of at most `most`, of about equal size: a small last product would run slowly."""
    if count == 0:
        return []
    size = -(-count // -(-count // most))
    size = min(most, -(-size // multiple) * multiple)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


class Plan:
    def __init__(self, problem: Problem, route: Route, options: KernelOptions) -> None:
        self.problem, self.head, self.route = problem, problem.head, route
        tally.flops = 0
        self.workspace = Workspace(self.head.device)
        self.operand_dtype = route.operand_dtype(self.head)
        default_budget = _CPU_WORKSPACE_BYTES if self.head.device.type == "cpu" else _DEVICE_WORKSPACE_BYTES
        self._budget = options.workspace_bytes or default_budget

        # Ranks exchange sums once per chunk, so the chunks must not depend on this rank's share of the columns.
        shard = self.head.shard
        self._planned_width = max(1, self.head.width if shard is None else -(-shard.vocabulary_size // shard.ranks))
        rows, columns = route.tile_shape(self.head)
        self._row_tile = options.row_tile or rows
        widest = max(1, self._budget // self._bytes_per_element(Keep.LOGITS) // min(self._row_tile, 64))
        self._column_tile = min(options.column_tile or columns, self._planned_width, widest)

    def narrow_for_gradients(self) -> None:
        """Keeps a tile's fp32 weight gradient small too, where a route's tile would be the whole vocabulary."""
        fitting = self._budget // max(1, self.problem.hidden.shape[1] * self.head.accumulator.itemsize)
        self._column_tile = min(self._column_tile, _WIDEST_GRADIENT_TILE, max(128, fitting - fitting % 128))

    def dtype_of(self, keep: Keep) -> torch.dtype:
        return self.head.accumulator if keep is Keep.LOGITS else self.operand_dtype

    def _bytes_per_element(self, keep: Keep) -> int:
        logits = self.head.accumulator.itemsize if keep is Keep.LOGITS else 0
        return self.route.scratch_bytes(self.head) + self.operand_dtype.itemsize + logits

    def chunks(self, count: int, keep: Keep, *, whole_rows: bool = False) -> list[slice]:
        """Slices of `count` rows that fit the workspace; with `whole_rows`, while all of their tiles are kept."""
        row_bytes = self._column_tile * self._bytes_per_element(keep)
        if whole_rows:
            row_bytes += (self._planned_width - self._column_tile) * self.dtype_of(keep).itemsize
        if row_bytes > self._budget:
            advice = ", or recompute=True" if whole_rows else ""
            raise ValueError(f"KernelOptions.workspace_bytes is {self._budget}; expected at least {row_bytes}{advice}")
        most = min(self._row_tile, self._budget // row_bytes)
        return even_slices(count, most - most % 128 if most < self._row_tile and most > 128 else most, multiple=16)

    def column_slices(self) -> list[slice]:
        return even_slices(self.head.width, self._column_tile, multiple=128)

    def tiles(self) -> Iterator[Head]:
        """The head's columns with their weights in the operand dtype, each valid until the next."""
        for columns in self.column_slices():
            tile = self.head.columns(columns.start, columns.stop)
            yield replace(tile, weights=tuple(self._operand(*block) for block in enumerate(tile.weights)))

    def _operand(self, number: int, weight: Tensor) -> Tensor:
        for dtype in (self.head.dtype, self.operand_dtype):
            if weight.dtype != dtype:
                weight = self.workspace.take(f"weight {number} from {weight.dtype}", weight.shape, dtype).copy_(weight)
        return weight

    def rows(self, index: Tensor, target_logits: Tensor | None = None) -> Rows:
        problem, head = self.problem, self.head
        hidden = problem.hidden.index_select(0, index).to(head.dtype).to(self.operand_dtype)
        row_scale = None if problem.row_scale is None else problem.row_scale[index].to(head.accumulator)
        if problem.tokens is None:
            zeros = torch.zeros_like(index, dtype=head.accumulator)
            return Rows(hidden, torch.full_like(index, -1), zeros, row_scale)
        targets = head.local_columns(problem.tokens[index].long())
        if target_logits is None:
            target_logits = head.finish_(head.products_at(hidden, targets[:, None])[:, 0])
        return Rows(hidden, targets, target_logits, row_scale)
