"""The interface between the drivers and the kernels: what happens to one tile of logits."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.products import Workspace, multiply_into

# fp16 probabilities are stored times exp(8): the small ones then survive, and exp(8) * 8 still fits.
FP16_HEADROOM = 8.0


class Keep(enum.Enum):
    """What a sweep writes to `out`. With z = row_scale * logits, and slope that of the softcap (else 1):"""

    NOTHING = enum.auto()
    PROBABILITIES = enum.auto()  # exp(z - shift) * slope, 0 at the target; in the operand dtype
    LOGITS = enum.auto()  # the logits before row_scale, any value at the target; in the accumulator dtype


@dataclass(frozen=True)
class Sums:
    """Sums over a tile's columns, the target's left out. All are `[n]`, and the same bits for every `Keep`."""

    shift: Tensor  # finite and at least the floor; near enough to the largest z that exp(z - shift) keeps its range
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

    def scratch(self, name: str) -> Tensor:
        return self.workspace.take(name, self.shape, self.head.accumulator)


class Route(ABC):
    """One way to process tiles. NaN in a row's logits must reach that row's `total`."""

    name: str

    @abstractmethod
    def operand_dtype(self, head: Head) -> torch.dtype:
        """The dtype in which hidden states, weights and probabilities enter products."""

    @abstractmethod
    def tile_shape(self, head: Head) -> tuple[int, int]:
        """Rows and columns per tile when the user sets none."""

    @abstractmethod
    def scratch_bytes(self, head: Head) -> int:
        """Bytes per tile element that a sweep takes from the workspace, `out` aside."""

    def sweep(self, block: Block, floor: Tensor, keep: Keep, out: Tensor | None, entropy: bool) -> Sums:
        """Computes a tile's logits and reduces them. `floor` is `[n]`; `out` is contiguous, of the tile's shape."""
        products = block.scratch("products")
        for number, (hidden, weight) in enumerate(
            zip(block.head.split(block.rows.hidden), block.head.weights, strict=True)
        ):
            multiply_into(products, hidden, weight.T, add=number > 0)
        return self.reduce(block, products, floor, keep, out, entropy)

    @abstractmethod
    def reduce(
        self, block: Block, products: Tensor, floor: Tensor, keep: Keep, out: Tensor | None, entropy: bool
    ) -> Sums:
        """The part of `sweep` after the product: bias, scale, softcap and sums. May overwrite `products`."""

    @abstractmethod
    def differentiate(
        self, block: Block, logits: Tensor, shift: Tensor, constant: Tensor, linear: Tensor, out: Tensor
    ) -> None:
        """Writes slope * exp(x) * (constant + linear * x) with x = z - shift, and 0 at the target or where x = -inf.

        `logits` is a `Keep.LOGITS` tile, and may be overwritten. The rest are `[n]`.
        """
