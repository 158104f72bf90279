"""`Route`, the interface between the loops in `driver.py` and the code that computes one tile of logits.

A route gets a `Block`, the operands of a tile. It multiplies them, reduces each row to three `Sums`, and may `Keep` the
tile for the gradients. Chunks, gradients and ranks are the same code for every route, so a new kernel is a small class.

Below, z is `row_scale * logits`, and slope is the derivative of the softcap, or 1 without one.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import multiply_into
from grpo_ops.kernels.head import DenseRows, Head, Rows
from grpo_ops.kernels.workspace import ALIGNMENT, Workspace, even_slices

# fp16 probabilities are stored times exp(8): the small ones then survive, and exp(8) * 8 still fits.
FP16_HEADROOM = 8.0


class Keep(enum.Enum):
    """What `Route.score_tile` writes to `out`."""

    NOTHING = enum.auto()
    PROBABILITIES = enum.auto()  # exp(z - shift) * slope, 0 at the target; in the operand dtype
    LOGITS = enum.auto()  # the logits before row_scale, any value at the target; in the accumulator dtype


@dataclass(frozen=True)
class Sums:
    """Sums over a tile's columns, the target's left out. All are `[n]`, and the same bits for every `Keep`."""

    shift: Tensor  # finite, at least `floor`, and so near the largest z that exp(z - shift) keeps its range
    total: Tensor  # sum of exp(z - shift)
    moment: Tensor  # sum of exp(z - shift) * (z - shift); may be zeros unless the entropy was asked for


@dataclass(frozen=True)
class Block:
    """A tile's inputs: some rows, and some columns of the head with weights in the operand dtype."""

    rows: Rows
    head: Head
    workspace: Workspace

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.head.width

    @property
    def stride(self) -> int:
        """The distance between a tile's rows. Kernels may read and write the padding after the last column."""
        return self.workspace.padded(self.head.width)

    def scratch(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a buffer from the workspace with the tile's shape and stride, by default in the accumulator dtype."""
        padded = self.workspace.take(name, (len(self.rows), self.stride), dtype or self.head.accumulator)
        return padded[:, : self.head.width]

    def aligned_runs(self) -> list[slice]:
        """Splits off any columns past the last aligned one, which would put the whole GEMM on a slower BLAS kernel."""
        width = self.head.width
        aligned = width - width % self.workspace.alignment
        return [slice(aligned), slice(aligned, width)] if 0 < aligned < width else [slice(width)]

    def multiply_into(self, products: Tensor) -> Tensor:
        """`products = hidden @ weights.T`, without the bias."""
        operands = self.head.split(self.rows.hidden)
        for number, (hidden, weight) in enumerate(zip(operands, self.head.weights, strict=True)):
            for columns in self.aligned_runs():
                multiply_into(products[:, columns], hidden, weight[columns].T, add=number > 0)
        return products

    def multiply_by_weights(self, out: Tensor, tile: Tensor, *, add: bool) -> Tensor:
        """`out = tile @ weights`, or `out += tile @ weights`."""
        for part, weight in zip(self.head.split(out), self.head.weights, strict=True):
            for number, columns in enumerate(self.aligned_runs()):
                multiply_into(part, tile[:, columns], weight[columns], add=add or number > 0)
        return out


@dataclass(frozen=True)
class Route(ABC):
    """One way to compute and reduce tiles. NaN in a row's logits must reach that row's `total`."""

    name: ClassVar[str]
    overwrites_logits: ClassVar[bool] = True  # whether `differentiate` destroys the tile that it is given

    def __str__(self) -> str:
        return repr(self.name)

    def alignment(self, head: Head) -> int:
        """The stride of this route's tiles is a multiple of this many elements."""
        return ALIGNMENT

    @abstractmethod
    def operand_dtype(self, head: Head) -> torch.dtype:
        """The dtype in which hidden states, weights and probabilities enter GEMMs."""

    @abstractmethod
    def tile_shape(self, head: Head) -> tuple[int, int]:
        """Rows and columns per tile when the user sets none."""

    @abstractmethod
    def scratch_bytes(self, head: Head) -> int:
        """Bytes per tile element that a sweep takes from the workspace, `out` aside."""

    def score_tile(self, block: Block, floor: Tensor | None, keep: Keep, out: Tensor | None, entropy: bool) -> Sums:
        """Computes a tile's logits and reduces them.

        Args:
            block: The tile's operands.
            floor: `[n]`, the shift of the earlier tiles, if there were any. The new shift is never lower.
            keep: What to write to `out`.
            out: A buffer with the block's shape and stride, or None with `Keep.NOTHING`.
            entropy: Whether `Sums.moment` is needed.
        """
        return self.reduce(block, block.multiply_into(block.scratch("products")), floor, keep, out, entropy)

    @abstractmethod
    def reduce(
        self, block: Block, products: Tensor, floor: Tensor | None, keep: Keep, out: Tensor | None, entropy: bool
    ) -> Sums:
        """The part of `score_tile` after the GEMM: bias, scale, softcap and sums. May overwrite `products`."""

    @abstractmethod
    def differentiate(
        self, block: Block, logits: Tensor, shift: Tensor, constant: Tensor, linear: Tensor, out: Tensor
    ) -> None:
        """Writes slope * exp(x) * (constant + linear * x) with x = z - shift, and 0 at the target or where x = -inf.

        `logits` is a `Keep.LOGITS` tile, whose rows may lie further apart. The rest are `[n]`.
        """

    def reduce_dense(self, dense: DenseRows, rows: Rows, entropy: bool) -> Sums:
        """Reduces ordinary logits to the same sums. This version copies a few rows at a time."""
        parts = [
            self.reduce(block, tile, None, Keep.NOTHING, None, entropy) for _, block, tile in self._copies(dense, rows)
        ]
        return Sums(*(torch.cat([getattr(part, name) for part in parts]) for name in ("shift", "total", "moment")))

    def differentiate_dense(
        self, dense: DenseRows, rows: Rows, shift: Tensor, constant: Tensor, linear: Tensor, out: Tensor
    ) -> None:
        """`differentiate` for ordinary logits, into the rows `dense.index` of a contiguous `[N, V]`."""
        for chunk, block, tile in self._copies(dense, rows):
            result = block.scratch("gradient")
            self.differentiate(block, tile, shift[chunk], constant[chunk], linear[chunk], result)
            out.index_copy_(0, dense.index[chunk], result.to(out.dtype))

    def _copies(self, dense: DenseRows, rows: Rows) -> Iterator[tuple[slice, Block, Tensor]]:
        head = dense.head()
        workspace = Workspace(head.device, alignment=1)
        elements = 2**21 if dense.logits.is_cpu else 2**25
        for chunk in even_slices(len(rows), max(1, elements // head.width)):
            tile = dense.table[dense.places[chunk]].to(head.accumulator).contiguous()
            yield chunk, Block(rows[chunk], head, workspace), tile
