"""The GEMMs of a chunk whose products lie in one `[n, V]` buffer."""

import torch
from torch import Tensor

from grpo_ops.kernels.gradients import Gradients, add_tile
from grpo_ops.kernels.phases import head_phase
from grpo_ops.kernels.plan import Plan
from grpo_ops.kernels.route import Block
from grpo_ops.kernels.statistics import ProductGradient

_FP16_PEAK = 2.0**10


def multiply_whole_rows(plan: Plan, index: Tensor, whole: Tensor) -> Tensor:
    """Writes the products of the rows `index`, bias included."""
    rows = plan.rows(index)
    for head in plan.tiles():
        block, tile = Block(rows, head, plan.workspace), whole[:, head.start : head.start + head.width]
        with head_phase("score", len(index), head):
            block.multiply_into(tile)
        if head.bias is not None:
            tile.add_(head.bias)
    return whole


def differentiate_whole_rows(
    plan: Plan, index: Tensor, whole: Tensor, factor: Tensor | None, out: Gradients, *, add: bool
) -> None:
    """`factor[:, None] * whole` is the products' gradient. Without `add`, it overwrites the parameters' gradients."""
    rows, size = plan.rows(index), None
    factor = whole.new_ones(len(index)) if factor is None else factor
    if plan.operand_dtype == torch.float16:  # each row's size stays in fp32, or a small one would underflow
        size = torch.linalg.vector_norm(whole, torch.inf, 1).div_(_FP16_PEAK).clamp_(min=torch.finfo(whole.dtype).tiny)
        factor = factor * size
    gradient = ProductGradient(target=factor, factor=factor, shift=factor)
    d_hidden = None if out.hidden is None else torch.zeros_like(rows.hidden, dtype=out.hidden.dtype)
    for head in plan.tiles():
        block, tile = Block(rows, head, plan.workspace), whole[:, head.start : head.start + head.width]
        if size is not None:
            tile = torch.div(tile, size[:, None], out=block.scratch("tile", plan.operand_dtype))
        elif tile.dtype != plan.operand_dtype:
            tile = block.scratch("tile", plan.operand_dtype).copy_(tile)
        add_tile(plan, block, tile, gradient.shift, gradient, Gradients(d_hidden, out.columns_of(head)), add=add)
    if out.hidden is not None and d_hidden is not None:
        out.hidden.index_copy_(0, index, d_hidden.add_(out.hidden.index_select(0, index)))
