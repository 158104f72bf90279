"""Triton kernels that walk along the rows of a tile that is already in memory.

`reduce` runs the online softmax over each row's products, and reads them a second time if it must store probabilities.
`differentiate` turns a tile of logits into a gradient's tile. Both also read ordinary logits, where they lie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_ops.kernels.route import Block, Keep, Sums
from grpo_ops.kernels.triton import runtime
from grpo_ops.kernels.triton.epilogue import (
    FP16_HEADROOM,
    KEEP_LOGITS,
    KEEP_PROBABILITIES,
    ROW_VECTORS,
    VANISHING,
    VARYING,
    exp,
    floor_arguments,
    keep_arguments,
    load_floor,
    load_rows,
    load_tile,
    row_arguments,
    row_starts,
    store_tile,
    tail_arguments,
    times_slope,
    to_logits,
    without_targets,
)

# The interpreter runs one program at a time, at a cost that hardly depends on its size.
_ROWS, _COLUMNS = (32, 512) if runtime.INTERPRETED else (1, 2048)
_VECTORS = [*ROW_VECTORS, "floor_ptr", "places_ptr", "index_ptr", "shift_ptr", "constant_ptr", "linear_ptr"]


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=_VECTORS)
def reduce_kernel(
    products_ptr: tl.tensor,  # rows of `stride` entries
    places_ptr: tl.tensor,  # [count]: which of those rows to read, or None for all in order
    step: tl.tensor,
    floor_ptr: tl.tensor,
    has_floor: tl.tensor,
    sums_ptr: tl.tensor,  # [3, count]
    targets_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    bias_ptr: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    probabilities_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    keep: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    targets, row_scale = load_rows(targets_ptr, row_scale_ptr, rows, live, start)
    products_ptrs = row_starts(products_ptr, places_ptr, rows, live, step)
    shift = load_floor(floor_ptr, has_floor, rows, live)
    total = tl.full((ROWS,), 0.0, tl.float32)
    moment = tl.full((ROWS,), 0.0, tl.float32)

    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        products = load_tile(products_ptrs, live, columns, stride)
        logits = to_logits(products, columns, width, bias_ptr, scale, softcap)
        if keep == KEEP_LOGITS:
            store_tile(logits_ptr + rows * stride, live, columns, stride, logits)
        scaled = without_targets(logits, row_scale, first, width, targets)
        peak = tl.max(scaled, 1)
        if probabilities_ptr.dtype.element_ty == tl.float16:
            peak -= FP16_HEADROOM
        raised = tl.maximum(shift, peak)
        gap = tl.maximum(shift - raised, VANISHING)
        decay = exp(gap)
        shift = raised
        exponents = scaled - shift[:, None]
        powers = exp(exponents)
        moment = (moment + total * gap) * decay + tl.sum(powers * tl.maximum(exponents, VANISHING), 1)
        total = total * decay + tl.sum(powers, 1)

    tl.store(sums_ptr + rows, shift, mask=live)
    tl.store(sums_ptr + rows + count, total, mask=live)
    tl.store(sums_ptr + rows + count + count, moment, mask=live)

    if keep == KEEP_PROBABILITIES:
        for first in range(0, width, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            products = load_tile(products_ptrs, live, columns, stride)
            logits = to_logits(products, columns, width, bias_ptr, scale, softcap)
            scaled = without_targets(logits, row_scale, first, width, targets)
            powers = times_slope(exp(scaled - shift[:, None]), scaled, row_scale, softcap)
            store_tile(probabilities_ptr + rows * stride, live, columns, stride, powers)


def reduce(
    block: Block, products: Tensor, floor: Tensor | None, keep: Keep, out: Tensor | None, places: Tensor | None = None
) -> Sums:
    """Launches `Route.reduce`. With `places`, the block's rows are those rows of `products`."""
    count = len(block.rows)
    sums = torch.empty((3, count), dtype=torch.float32, device=products.device)
    runtime.launch(
        reduce_kernel,
        triton.cdiv(count, _ROWS),
        products.device,
        products,
        places,
        products.stride(0),
        *floor_arguments(block, floor),
        sums,
        *row_arguments(block),
        *tail_arguments(block),
        *keep_arguments(block, keep, out),
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=4,
    )
    return Sums(*sums)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=_VECTORS)
def differentiate_kernel(
    logits_ptr: tl.tensor,  # rows of `stride` entries
    places_ptr: tl.tensor,  # [count]: which of those rows to read, or None for all in order
    step: tl.tensor,
    out_ptr: tl.tensor,  # [any, stride]
    index_ptr: tl.tensor,  # [count]: which of those rows to write, or None for all in order
    shift_ptr: tl.tensor,
    constant_ptr: tl.tensor,
    linear_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    softcap: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = (width + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(0) % blocks * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    live = rows < count

    targets, row_scale = load_rows(targets_ptr, row_scale_ptr, rows, live, start)
    shift = tl.load(shift_ptr + rows, mask=live, other=0.0)
    constant = tl.load(constant_ptr + rows, mask=live, other=0.0)
    linear = tl.load(linear_ptr + rows, mask=live, other=0.0)
    logits = load_tile(row_starts(logits_ptr, places_ptr, rows, live, step), live, columns, stride)
    scaled = without_targets(logits, row_scale, first, width, targets)
    exponents = scaled - shift[:, None]
    gradient = exp(exponents) * (constant[:, None] + linear[:, None] * tl.maximum(exponents, VANISHING))
    out_ptrs = row_starts(out_ptr, index_ptr, rows, live, stride)
    store_tile(out_ptrs, live, columns, stride, times_slope(gradient, scaled, row_scale, softcap))


def differentiate(
    block: Block,
    logits: Tensor,
    shift: Tensor,
    constant: Tensor,
    linear: Tensor,
    out: Tensor,
    places: Tensor | None = None,
    index: Tensor | None = None,
) -> None:
    """Launches `Route.differentiate`. `places` picks the rows of `logits`, and `index` those of `out`."""
    count, width = block.shape
    runtime.launch(
        differentiate_kernel,
        triton.cdiv(count, _ROWS) * triton.cdiv(width, _COLUMNS),
        logits.device,
        logits,
        places,
        logits.stride(0),
        out,
        index,
        *(vector.contiguous() for vector in (shift, constant, linear)),
        *row_arguments(block),
        tail_arguments(block)[-1],
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=4,
    )
