"""The GEMMs of a chunk whose products lie in one `[n, V]` buffer.

Products at some columns of each row. A few need no GEMM; for many, one GEMM is less work than finding each.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import add_rows_, head_phase
from grpo_ops.kernels.gradients import Gradients, add_selected_columns, add_tile
from grpo_ops.kernels.plan import Plan
from grpo_ops.kernels.route import Block
from grpo_ops.kernels.statistics import ProductGradient
from grpo_ops.kernels.workspace import even_slices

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


_FEW = 32  # so few columns are never worth the wait for counting them


def _positions(wanted: Tensor, hidden: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows and slots where `[N, K]` is True, a chunk at a time. Top-p sets are mostly padding."""
    rows, slots = wanted.nonzero(as_tuple=True)
    elements = 2**18 if hidden.is_cpu else 2**25
    for chunk in even_slices(len(rows), max(1, elements // max(1, hidden.shape[1]))):
        yield rows[chunk], slots[chunk]


def _gemm_chunks(plan: Plan, wanted: Tensor) -> list[Tensor]:
    """The rows to multiply with the whole head, a chunk at a time, if that is the faster way."""
    cost = 64 if wanted.is_cpu else 512  # of one product that reads its own weights, in those of a GEMM
    width, most = plan.head.width, plan.most_whole_rows()
    if wanted.shape[1] <= _FEW or not 0 < width <= wanted.shape[1] * cost or most == 0:
        return []
    counts = wanted.sum(1)
    rows = counts.nonzero()[:, 0]
    is_faster = int(counts.sum()) * cost >= len(rows) * width
    return [rows[chunk] for chunk in even_slices(len(rows), most)] if is_faster else []


def _own_columns(plan: Plan, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Columns of this rank's, and where they stand in for padding or for another rank's."""
    columns = plan.head.local_columns(ids)
    nearest = columns.clamp(0, plan.head.width - 1)
    return nearest, nearest != columns


def _whole_rows(plan: Plan, count: int) -> Tensor:
    width = plan.head.width
    return plan.workspace.take("whole rows", (count, plan.workspace.padded(width)), plan.head.accumulator)[:, :width]


def gather_products(plan: Plan, ids: Tensor) -> Tensor:
    """`[N, K]` products at `[N, K]` ids, 0 where the id is -1."""
    head, hidden, wanted = plan.head, plan.hidden, ids >= 0
    products = hidden.new_zeros(ids.shape, dtype=head.accumulator)
    for index in (chunks := _gemm_chunks(plan, wanted)):
        whole = multiply_whole_rows(plan, index, _whole_rows(plan, len(index)))
        columns, absent = _own_columns(plan, ids.index_select(0, index))
        products.index_copy_(0, index, whole.gather(1, columns).masked_fill_(absent, 0))
    for rows, slots in () if chunks else _positions(wanted, hidden):
        columns = head.local_columns(ids[rows, slots])
        products[rows, slots] = head.products_at(hidden.index_select(0, rows).to(head.dtype), columns)
    return head.sum_over_ranks(products)


def gather_gradients(plan: Plan, ids: Tensor, upstream: Tensor, out: Gradients) -> None:
    """Adds to `out`, which holds zeros in the accumulator dtype."""
    head, hidden, wanted = plan.head, plan.hidden, (ids >= 0) & (upstream != 0)
    for index in (chunks := _gemm_chunks(plan, wanted)):
        _add_by_gemm(plan, index, ids.index_select(0, index), upstream.index_select(0, index), out)
    for rows, slots in () if chunks else _positions(wanted, hidden):
        columns, gradient = head.local_columns(ids[rows, slots]), upstream[rows, slots]
        if out.hidden is not None:
            add_rows_(out.hidden, rows, head.weight_rows(columns).to(head.accumulator).mul_(gradient[:, None]))
        if any(part is not None for part in out.parameters):
            add_selected_columns(head, out.parameters, hidden.index_select(0, rows).to(head.dtype), columns, gradient)
    out.zero_filled(head)
    if out.hidden is not None:
        head.sum_over_ranks(out.hidden)


def _add_by_gemm(plan: Plan, index: Tensor, ids: Tensor, upstream: Tensor, out: Gradients) -> None:
    columns, absent = _own_columns(plan, ids)
    upstream, whole = upstream.masked_fill_(absent, 0), _whole_rows(plan, len(index)).zero_()
    if whole.is_cpu:
        whole.scatter_add_(1, columns, upstream)
    else:  # scatter_add_ uses atomics here
        whole.index_put_((torch.arange(len(index), device=index.device)[:, None], columns), upstream, accumulate=True)
    differentiate_whole_rows(plan, index, whole, None, out, add=True)
