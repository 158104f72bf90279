"""Multiplies a tile of probabilities or logits into the gradients of the hidden states and the head.

The gradient with respect to a tile's products is `factor[:, None] * tile` (see `ProductGradient`), so

    d_hidden += factor[:, None] * (tile @ weight)       # [n, H]
    d_weight += tile.T @ (factor[:, None] * hidden)     # [v, H]

The factor multiplies the `[n, H]` side, which saves a pass over the larger tile. A tile holds 0 at each row's target:
`target_term` and `add_selected_columns` add that column's part, without rounding its coefficient to half precision.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import add_rows_, head_phase, multiply_scaled_into, phase
from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.plan import Plan
from grpo_ops.kernels.route import Block
from grpo_ops.kernels.statistics import ProductGradient
from grpo_ops.kernels.workspace import prefer_huge_pages


@dataclass(frozen=True)
class Gradients:
    """The buffers that gradients are written to, with None for those that nobody needs."""

    hidden: Tensor | None  # [N, H], added to
    parameters: Sequence[Tensor | None]  # [V, H_i] for each weight block, then [V, 1] for the bias; any contents

    def columns_of(self, tile: Head) -> list[Tensor | None]:
        return [None if part is None else part[tile.start : tile.start + tile.width] for part in self.parameters]

    def prefer_huge_pages(self) -> None:
        for part in self.parameters:
            if part is not None:
                prefer_huge_pages(part)

    def zero_parameters(self) -> None:
        for part in self.parameters:
            if part is not None:
                part.zero_()

    def zero_filled(self, head: Head) -> None:
        """Zeroes the gradients of filled columns, whose logits are constants."""
        for part in self.parameters:
            if part is not None and head.filled is not None:
                part.masked_fill_(head.filled[:, None], 0)


def target_term(plan: Plan, rows: Rows, gradient: ProductGradient) -> Tensor:
    """Returns the targets' part of the gradient of the hidden states, `[n, H]`."""
    if plan.tokens is None:
        return torch.zeros_like(rows.hidden, dtype=plan.head.accumulator)
    return plan.head.weight_rows(rows.targets).to(plan.head.accumulator).mul_(gradient.target[:, None])


def add_tile(
    plan: Plan, block: Block, tile: Tensor, shift: Tensor, gradient: ProductGradient, out: Gradients, *, add: bool
) -> None:
    """Adds one tile's part to `out`. Without `add`, it overwrites the parameters' gradients instead.

    The tile holds probabilities relative to `shift`, or logits if `gradient` has a `constant` and a `linear`.
    """
    if gradient.constant is not None and gradient.linear is not None:
        logits = tile
        tile = block.scratch("tile", plan.operand_dtype)
        shift = gradient.shift
        plan.route.differentiate(block, logits, shift, gradient.constant, gradient.linear, tile)
    factor, head = gradient.factor_at(shift), block.head
    if out.hidden is not None:
        with head_phase("hidden_gradient", len(tile), head):
            product = plan.workspace.take("hidden product", out.hidden.shape, out.hidden.dtype)
            out.hidden.addcmul_(block.multiply_by_weights(product, tile, add=False), factor[:, None])
    for destination, operand in _with_operands(out.parameters, head, block.rows.hidden):
        with phase("weight_gradient", *block.shape, operand.shape[1]):
            for columns in block.aligned_runs():
                multiply_scaled_into(destination[columns], tile[:, columns].T, operand, factor, add=add)


def add_selected_columns(
    head: Head, parameters: Sequence[Tensor | None], hidden: Tensor, columns: Tensor, gradient: Tensor
) -> None:
    """Adds the parameters' gradients for one product per row: `hidden` is [n, H], the last two are [n]."""
    for destination, operand in _with_operands(parameters, head, hidden):
        add_rows_(destination, columns - head.start, operand * gradient[:, None])


def _with_operands(parameters: Sequence[Tensor | None], head: Head, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs each wanted gradient with its parameter's input. A bias is a weight whose input is always 1."""
    *weights, bias = parameters
    pairs = [(part, operand) for part, operand in zip(weights, head.split(hidden), strict=True) if part is not None]
    return pairs if bias is None else [*pairs, (bias, hidden.new_ones((len(hidden), 1)))]


@contextlib.contextmanager
def accumulating(plan: Plan, parameters: Sequence[Tensor | None]) -> Iterator[list[Tensor | None]]:
    """Yields buffers in the accumulator dtype for one tile's gradients, then rounds them into `parameters`."""
    dtype = plan.head.accumulator
    sums = [
        part if part is None or part.dtype == dtype else plan.workspace.take(f"gradient {number}", part.shape, dtype)
        for number, part in enumerate(parameters)
    ]
    yield sums
    for part, total in zip(parameters, sums, strict=True):
        if part is not None and total is not None and total is not part:
            part.copy_(total)
