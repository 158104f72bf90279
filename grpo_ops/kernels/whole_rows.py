"""The head's GEMMs for consumers that are not a softmax: functions of whole rows, and `gather`.

A function such as a divergence must see a row's V logits at once. `multiply_whole_rows` fills an `[n, V]` buffer for
one chunk, and `differentiate_whole_rows` takes the gradient of that buffer back to the hidden states and the head.

`gather_products` and `gather_gradients` serve K ids for each row. For a few ids, each product is one dot product. For
many, it is faster to multiply whole rows and pick from those.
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

_FP16_PEAK = 2.0**10  # each row of an fp16 gradient is scaled so that this is its largest magnitude
_FEW_IDS = 32  # with so few for each row, counting the real ones is not worth a wait for the device


def multiply_whole_rows(plan: Plan, index: Tensor, whole: Tensor) -> Tensor:
    """Writes the products of the rows `index`, bias included, to `whole`, `[n, V]`."""
    rows = plan.rows(index)
    for head in plan.tiles():
        block = Block(rows, head, plan.workspace)
        tile = whole[:, head.start : head.start + head.width]
        with head_phase("score", len(index), head):
            block.multiply_into(tile)
        if head.bias is not None:
            tile.add_(head.bias)
    return whole


def differentiate_whole_rows(
    plan: Plan, index: Tensor, whole: Tensor, factor: Tensor | None, out: Gradients, *, add: bool
) -> None:
    """Adds to `out` the gradients that follow if `factor[:, None] * whole` is the gradient of the products.

    Without `add`, it overwrites the parameters' gradients instead.
    """
    rows = plan.rows(index)
    factor = whole.new_ones(len(index)) if factor is None else factor
    size = None
    if plan.operand_dtype == torch.float16:  # each row's magnitude stays in fp32, or a small row would underflow
        size = torch.linalg.vector_norm(whole, torch.inf, 1).div_(_FP16_PEAK).clamp_(min=torch.finfo(whole.dtype).tiny)
        factor = factor * size
    gradient = ProductGradient(target=factor, factor=factor, shift=factor)  # `add_tile` uses only the factor
    d_hidden = None if out.hidden is None else torch.zeros_like(rows.hidden, dtype=out.hidden.dtype)
    for head in plan.tiles():
        block = Block(rows, head, plan.workspace)
        tile = whole[:, head.start : head.start + head.width]
        if size is not None:
            tile = torch.div(tile, size[:, None], out=block.scratch("tile", plan.operand_dtype))
        elif tile.dtype != plan.operand_dtype:
            tile = block.scratch("tile", plan.operand_dtype).copy_(tile)
        add_tile(plan, block, tile, gradient.shift, gradient, Gradients(d_hidden, out.columns_of(head)), add=add)
    if out.hidden is not None and d_hidden is not None:
        out.hidden.index_copy_(0, index, d_hidden.add_(out.hidden.index_select(0, index)))


def gather_products(plan: Plan, ids: Tensor) -> Tensor:
    """Returns the `[N, K]` products at `[N, K]` ids, and 0 where the id is -1."""
    head, hidden = plan.head, plan.hidden
    wanted = ids >= 0
    products = hidden.new_zeros(ids.shape, dtype=head.accumulator)
    if chunks := _gemm_chunks(plan, wanted):
        for index in chunks:
            whole = multiply_whole_rows(plan, index, _whole_rows(plan, len(index)))
            columns, absent = _own_columns(plan, ids.index_select(0, index))
            products.index_copy_(0, index, whole.gather(1, columns).masked_fill_(absent, 0))
    else:
        for rows, slots in _positions(wanted, hidden):
            columns = head.local_columns(ids[rows, slots])
            products[rows, slots] = head.products_at(hidden.index_select(0, rows).to(head.dtype), columns)
    return head.sum_over_ranks(products)


def gather_gradients(plan: Plan, ids: Tensor, upstream: Tensor, out: Gradients) -> None:
    """The backward pass of `gather_products`. `out` must hold zeros in the accumulator dtype."""
    wanted = (ids >= 0) & (upstream != 0)
    if chunks := _gemm_chunks(plan, wanted):
        for index in chunks:
            _add_by_gemm(plan, index, ids.index_select(0, index), upstream.index_select(0, index), out)
    else:
        for rows, slots in _positions(wanted, plan.hidden):
            _add_one_by_one(plan, rows, ids[rows, slots], upstream[rows, slots], out)
    out.zero_filled(plan.head)
    if out.hidden is not None:
        plan.head.sum_over_ranks(out.hidden)


def _add_one_by_one(plan: Plan, rows: Tensor, ids: Tensor, upstream: Tensor, out: Gradients) -> None:
    head = plan.head
    columns = head.local_columns(ids)
    if out.hidden is not None:
        add_rows_(out.hidden, rows, head.weight_rows(columns).to(head.accumulator).mul_(upstream[:, None]))
    if any(part is not None for part in out.parameters):
        add_selected_columns(head, out.parameters, plan.hidden.index_select(0, rows).to(head.dtype), columns, upstream)


def _add_by_gemm(plan: Plan, index: Tensor, ids: Tensor, upstream: Tensor, out: Gradients) -> None:
    columns, absent = _own_columns(plan, ids)
    upstream.masked_fill_(absent, 0)
    whole = _whole_rows(plan, len(index)).zero_()
    if whole.is_cpu:
        whole.scatter_add_(1, columns, upstream)
    else:  # on a device scatter_add_ uses atomics, whose order varies from run to run
        whole.index_put_((torch.arange(len(index), device=index.device)[:, None], columns), upstream, accumulate=True)
    differentiate_whole_rows(plan, index, whole, None, out, add=True)


def _positions(wanted: Tensor, hidden: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the rows and slots where `[N, K]` flags are True, a chunk at a time. Top-p sets are mostly padding."""
    rows, slots = wanted.nonzero(as_tuple=True)
    elements = 2**18 if hidden.is_cpu else 2**25
    for chunk in even_slices(len(rows), max(1, elements // max(1, hidden.shape[1]))):
        yield rows[chunk], slots[chunk]


def _gemm_chunks(plan: Plan, wanted: Tensor) -> list[Tensor]:
    """Returns the chunks of rows to multiply with the whole head, or none if single dot products are faster."""
    cost = 64 if wanted.is_cpu else 512  # one dot product on its own takes as long as so many within a GEMM
    width, most = plan.head.width, plan.most_whole_rows()
    if wanted.shape[1] <= _FEW_IDS or not 0 < width <= wanted.shape[1] * cost or most == 0:
        return []
    counts = wanted.sum(1)
    rows = counts.nonzero()[:, 0]
    is_faster = int(counts.sum()) * cost >= len(rows) * width
    return [rows[chunk] for chunk in even_slices(len(rows), most)] if is_faster else []


def _own_columns(plan: Plan, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ids as valid columns of this rank, with flags for those that were padding or another rank's."""
    columns = plan.head.local_columns(ids)
    nearest = columns.clamp(0, plan.head.width - 1)
    return nearest, nearest != columns


def _whole_rows(plan: Plan, count: int) -> Tensor:
    width = plan.head.width
    return plan.workspace.take("whole rows", (count, plan.workspace.padded(width)), plan.head.accumulator)[:, :width]
