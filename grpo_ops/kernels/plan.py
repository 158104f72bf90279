"""Decides how one call is cut up, and which of its rows are computed at all.

A `Plan` sizes the chunks and tiles so that they fit the workspace, and hands out their operands in the dtype that the
route multiplies in. It casts the weights a tile at a time where it can, since a cast head is a second `[V, H]` tensor.

`order_rows` sorts the rows so that those with work to do come first. A chunk is then a slice of that order, masked rows
are never read, and rows without a gradient stay out of the gradients' GEMMs:

    mask     1 0 1 1 0
    needed   0 0 1 1 0     ->   RowOrder(index=[2, 3, 0, 1, 4], live=3, needed=2)
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_ops._validation import refuse_ids, refuse_mask
from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.kernels.route import Keep, Route
from grpo_ops.kernels.workspace import Workspace, even_slices, prefer_huge_pages

# Holds 512 rows of fp32 probabilities for a vocabulary of 155,000. Twice the rows save a CPU only about 5% of its time.
_CPU_WORKSPACE_BYTES = 320 * 2**20
_DEVICE_WORKSPACE_BYTES = 2**30
_WIDEST_GRADIENT_TILE = 16384
_KEPT_SHARE = 3 / 4  # of the workspace, for logits that wait for the backward pass. The rest is for tiles.
_FEWEST_ROWS = 64  # a GEMM with fewer is slow, so a small workspace narrows the tiles before it goes below this
_GEMM_BLOCK = 128  # GPU GEMMs work in blocks of this many rows and columns


def workspace_bytes(options: KernelOptions, hidden: Tensor) -> int:
    return options.workspace_bytes or (_CPU_WORKSPACE_BYTES if hidden.is_cpu else _DEVICE_WORKSPACE_BYTES)


def room_for_kept(budget: int) -> int:
    """Returns the bytes of a workspace that logits may take while they wait for the backward pass."""
    return int(_KEPT_SHARE * budget)


def room_for_tiles(budget: int, kept_bytes: int) -> int:
    """Returns the bytes left beside kept logits. Those kept in place of a larger gradient may exceed their share."""
    return budget - min(kept_bytes, room_for_kept(budget))


class Plan:
    """One call's inputs, with the route and the sizes of chunks and tiles in which they are processed."""

    def __init__(
        self,
        *,
        hidden: Tensor,  # [N, H], masked rows included
        head: Head,
        tokens: Tensor | None,  # [N]
        row_scale: Tensor | None,  # [N]
        route: Route,
        options: KernelOptions,
    ) -> None:
        self.hidden = hidden
        self.head = head
        self.tokens = tokens
        self.row_scale = row_scale
        self.route = route
        self.workspace = Workspace(head.device, route.alignment(head))
        self.operand_dtype = route.operand_dtype(head)
        self._budget_is_default = options.workspace_bytes is None
        self._budget = workspace_bytes(options, hidden)
        self._operands = head  # tiles are cut from this, which may become a cast of the whole head
        self._kept_bytes = 0

        rows, columns = route.tile_shape(head)
        self._row_tile = options.row_tile or rows
        widest = self._budget // self._bytes_per_element(Keep.LOGITS) // min(self._row_tile, _FEWEST_ROWS)
        self._column_tile = max(1, min(options.column_tile or columns, head.widest_share, widest))
        # A CPU casts a tile while it is in the cache anyway. On a device each cast is a pass over memory.
        self._cast_bytes_per_column = 0 if hidden.is_cpu else self._cast_bytes(head)
        # A card without half-precision GEMMs widens the head instead, and has little memory to spare for that.
        self._cast_narrows = self.operand_dtype.itemsize < head.accumulator.itemsize
        if self._cast_bytes_per_column:
            self._narrow(self._cast_bytes_per_column * (1 if self._cast_narrows else 4))

    def reserve(self, kept: Tensor) -> None:
        """Leaves the chunks the rest of the workspace."""
        self._kept_bytes = kept.nbytes

    def new_kept_rows(self, count: int) -> Tensor:
        kept = self.hidden.new_empty((count, self.workspace.padded(self.head.width)), dtype=self.head.accumulator)
        self.reserve(prefer_huge_pages(kept))
        if kept.shape[1] > self.head.width:
            kept[:, self.head.width :] = 0  # or the same inputs would give other bits there
        return kept

    def narrow_for_gradients(self) -> None:
        """Narrows the tiles, which may span the whole vocabulary, until one tile's fp32 weight gradient is small."""
        self._column_tile = min(self._column_tile, _WIDEST_GRADIENT_TILE)
        self._narrow(self.hidden.shape[1] * self.head.accumulator.itemsize)

    def _narrow(self, bytes_per_column: int) -> None:
        fitting = self._budget // max(1, bytes_per_column)
        self._column_tile = min(self._column_tile, max(_GEMM_BLOCK, fitting - fitting % _GEMM_BLOCK))

    def dtype_of(self, keep: Keep) -> torch.dtype:
        return self.head.accumulator if keep is Keep.LOGITS else self.operand_dtype

    def _bytes_per_element(self, keep: Keep) -> int:
        logits = self.head.accumulator.itemsize if keep is Keep.LOGITS else 0
        return self.route.scratch_bytes(self.head) + self.operand_dtype.itemsize + logits

    def chunks(self, count: int, keep: Keep, *, whole_rows: bool = False) -> list[slice]:
        """Cuts `count` rows into chunks of which one tile fits the workspace, or with `whole_rows` all tiles."""
        tile = self.workspace.padded(self._column_tile)
        row_bytes = tile * self._bytes_per_element(keep)
        if whole_rows:
            # Ranks exchange sums once per chunk, so every rank plans for the widest share of the vocabulary.
            row_bytes += max(0, sum(self._strides(self.head.widest_share)) - tile) * self.dtype_of(keep).itemsize
        if row_bytes > self._budget:
            advice = ", or recompute=True" if whole_rows else ""
            raise ValueError(f"KernelOptions.workspace_bytes is {self._budget}; expected at least {row_bytes}{advice}")
        most = min(self._row_tile, max(1, room_for_tiles(self._budget, self._kept_bytes) // row_bytes))
        if _GEMM_BLOCK < most < self._row_tile:
            most -= most % _GEMM_BLOCK
        return even_slices(count, most, multiple=16)

    def most_whole_rows(self) -> int:
        """Returns how many whole rows of products fit the workspace, beside one tile in the operand dtype."""
        row_bytes = self.workspace.padded(self.head.width) * self.head.accumulator.itemsize
        return min(self._row_tile, self._budget // (row_bytes + self._column_tile * self.operand_dtype.itemsize))

    def groups(self, start: int, stop: int, keep: Keep) -> list[list[slice]]:
        """Cuts the rows from `start` to `stop` into groups of chunks, which go through each tile together.

        One cast of a tile's weights then serves the whole group. The group's rows come on top of the workspace.
        """
        chunks = self.chunks(stop - start, keep)
        most = 1
        if self._cast_bytes_per_column and self._column_tile < self.head.widest_share and chunks:
            row_bytes = self.head.depth * (self.operand_dtype.itemsize + self.head.accumulator.itemsize)
            most = max(1, self._budget // 2 // (row_bytes * chunks[0].stop))
        chunks = [slice(start + chunk.start, start + chunk.stop) for chunk in chunks]
        return [chunks[group] for group in even_slices(len(chunks), most)]

    def _column_slices(self, width: int) -> list[slice]:
        return even_slices(width, self._column_tile, multiple=_GEMM_BLOCK)

    def _strides(self, width: int) -> list[int]:
        return [self.workspace.padded(columns.stop - columns.start) for columns in self._column_slices(width)]

    def tiles(self) -> Iterator[Head]:
        """Yields each tile's part of the head, in the operand dtype. Each may be overwritten by the next."""
        slices = self._column_slices(self.head.width)
        if len(slices) == 1 and self._operands is self.head:  # nothing will overwrite its cast
            self._operands = self._cast(self.head)
        for columns in slices:
            tile = self._operands.columns(columns.start, columns.stop)
            yield self._cast(tile) if self._operands is self.head else tile

    def whole_row_tiles(self, count: int, keep: Keep) -> list[Tensor]:
        """Returns a `[count, v]` buffer for each of `tiles`, all in one allocation."""
        widths = [columns.stop - columns.start for columns in self._column_slices(self.head.width)]
        sizes = [count * self.workspace.padded(width) for width in widths]
        kept = prefer_huge_pages(self.workspace.take("kept", (sum(sizes),), self.dtype_of(keep)))
        return [part.view(count, -1)[:, :width] for part, width in zip(kept.split(sizes), widths, strict=True)]

    def cast_whole_head(self) -> None:
        """Casts the head once, for a pass that would cast each tile twice per chunk. Autocast keeps such a copy too."""
        size = self._cast_bytes_per_column * self.head.width
        if size > 0 and self._cast_narrows and (size <= self._budget or self._budget_is_default):
            self._operands = self._cast(self.head)

    def _casts(self, weight: Tensor) -> list[torch.dtype]:
        """Lists the dtypes that `weight` is copied through. It is rounded as `linear` would, even if then widened."""
        chain = weight.dtype, self.head.dtype, self.operand_dtype
        casts = [dtype for before, dtype in itertools.pairwise(chain) if dtype != before]
        return casts or ([] if self.head.filled is None else [weight.dtype])  # filled columns are zeroed in a copy

    def _cast_bytes(self, head: Head) -> int:
        return sum(weight.shape[1] * dtype.itemsize for weight in head.weights for dtype in self._casts(weight))

    def _cast(self, head: Head) -> Head:
        weights = []
        for number, weight in enumerate(head.weights):
            for dtype in self._casts(weight):
                weight = self.workspace.take(f"weight {number}", weight.shape, dtype).copy_(weight)
            weights.append(weight if head.filled is None else weight.masked_fill_(head.filled[:, None], 0))
        return replace(head, weights=tuple(weights))

    def rows(self, index: Tensor, target_logits: Tensor | None = None) -> Rows:
        """Gathers the rows `index`, and computes their targets' logits unless those are given."""
        head = self.head
        hidden = self.hidden.index_select(0, index).to(head.dtype).to(self.operand_dtype)
        row_scale = None if self.row_scale is None else self.row_scale[index].to(head.accumulator)
        if self.tokens is None:
            zeros = torch.zeros_like(index, dtype=head.accumulator)
            return Rows(hidden, torch.full_like(index, -1), zeros, row_scale)
        targets = head.local_columns(self.tokens[index].long())
        if target_logits is None:
            target_logits = head.finish_(head.sum_over_ranks(head.products_at(hidden, targets)))
        return Rows(hidden, targets, target_logits, row_scale)


@dataclass(frozen=True)
class RowOrder:
    index: Tensor  # [N]: first the rows that may get a gradient, then the other unmasked ones, then the masked ones
    live: int  # how many are unmasked
    needed: int  # how many may get a gradient


def order_rows(
    count: int,
    device: torch.device,
    vocabulary_size: int,
    tokens: Tensor | None,  # [N]
    mask: Tensor | None,  # [N] of 0 and 1
    needed: Tensor | None = None,  # [N] bool: the rows that may get a gradient
) -> RowOrder:
    """Sorts and counts the rows, and checks the mask and the token ids, all with one wait for the device."""
    # The device idles until the first GEMM is launched, so each flag is written in place, in few operations.
    flags = torch.empty((count, 4), dtype=torch.bool, device=device)
    live, front, bad_mask, bad_ids = flags.T
    if mask is None:
        live.fill_(True)
        bad_mask.zero_()
    else:
        torch.ne(mask, 0, out=live)
        torch.ne(mask, live, out=bad_mask)
    torch.logical_and(live, live if needed is None else needed, out=front)
    if tokens is None:
        bad_ids.zero_()
    else:
        torch.logical_and(live, tokens // vocabulary_size, out=bad_ids)  # the quotient is 0 for valid ids alone
    index = flags.view(torch.int32)[:, 0].argsort(descending=True, stable=True)  # a row's flags as one number
    live_count, front_count, bad_mask_count, bad_id_count = flags.sum(0).tolist()
    if mask is not None and bad_mask_count:
        refuse_mask(mask)
    if tokens is not None and bad_id_count:
        refuse_ids("tokens", tokens, bad_ids, vocabulary_size)
    return RowOrder(index, live_count, front_count)


@dataclass(frozen=True)
class Kept:
    """Logits that the forward pass has stored, so that the backward pass need not compute them again."""

    logits: Tensor  # [k, padded V], as `Keep.LOGITS` has them
    rows: Tensor  # [m]: the kept rows that get a gradient, as indices among all N
    places: Tensor  # [m]: the same rows, as indices into `logits`


def split_kept_rows(active: Tensor, logits: Tensor, among: Tensor | None) -> tuple[Tensor, Kept]:
    """Splits the rows where `active` is True into those that must be recomputed, and those that were kept.

    `logits` holds the first rows at which `among` is True, or the first of all rows if that is None.
    """
    among = torch.ones_like(active) if among is None else among
    places = among.cumsum(0) - 1
    flags = torch.stack([active, active & among & (places < len(logits))])
    index = flags.sum(0).argsort(descending=True, stable=True)
    active_count, kept_count = flags.sum(1).tolist()
    return index[kept_count:active_count], Kept(logits, index[:kept_count], places[index[:kept_count]])
