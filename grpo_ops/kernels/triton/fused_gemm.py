"""The head's GEMM in Triton, which reduces each block of logits while that is still in registers.

`gemm_kernel` runs one program for each block of rows and columns, and writes each block's partial sums. `merge_kernel`
then adds up the blocks of each row.

A program sees only its own columns, so it cannot know a row's maximum, yet the probabilities that it stores must share
one shift with the other blocks'. So every program shifts a row by the same guess, unless its own maximum is too far
from that. Only the rare rows whose blocks disagree have their probabilities rescaled by `merge_kernel`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from grpo_ops.kernels.route import Block, Keep, Sums
from grpo_ops.kernels.triton import runtime
from grpo_ops.kernels.triton.epilogue import (
    FP16_HEADROOM,
    INTERPRETED,
    KEEP_LOGITS,
    KEEP_PROBABILITIES,
    LOWEST,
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
    store_tile,
    tail_arguments,
    times_slope,
    to_logits,
    without_targets,
)
from grpo_ops.kernels.triton.runtime import GemmConfig

# How far a block's maximum may lie from the guessed shift.
# Sampled tokens are seldom less likely than exp(-20), and a row factor that small leaves room for tiny coefficients.
_REACH = tl.constexpr(20.0)
_MERGED_ROWS, _MERGED_BLOCKS = (64, 4) if runtime.INTERPRETED else (1, 512)
_RESCALED_BLOCKS = tl.constexpr(2 if runtime.INTERPRETED else 8)
_STRIP = tl.constexpr(128 if runtime.INTERPRETED else 64)  # columns in one store


@triton.jit
def _block_of_program(count: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """Neighbouring programs take `GROUP` blocks of rows across the columns, so that they share both operands in L2."""
    first = tl.program_id(0) // (GROUP * blocks) * GROUP
    within = tl.program_id(0) % (GROUP * blocks)
    size = tl.minimum((count + ROWS - 1) // ROWS - first, GROUP)
    return first + within % size, within // size


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, products: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # its bf16 GEMM is wrong
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, products, input_precision="ieee")  # Triton's default for fp32 is TF32


@triton.jit
def _add_product(
    products: tl.tensor,
    hidden_ptrs: tl.tensor,  # [ROWS], to the start of each row
    live: tl.tensor,
    weight_ptr: tl.tensor,
    strides: tl.tuple,
    columns: tl.tensor,
    width: tl.tensor,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    steps = tl.arange(0, DEPTH)
    left_ptrs = hidden_ptrs[:, None] + steps[None, :]
    right_ptrs = weight_ptr + columns.to(tl.int64)[None, :] * strides[0] + steps.to(tl.int64)[:, None] * strides[1]
    for first in range(0, SIZE, DEPTH):
        left_mask = live[:, None]
        right_mask = (columns < width)[None, :]
        if SIZE % DEPTH != 0:
            left_mask &= (steps < SIZE - first)[None, :]
            right_mask &= (steps < SIZE - first)[:, None]
        left = tl.load(left_ptrs, mask=left_mask, other=0.0)
        right = tl.load(right_ptrs, mask=right_mask, other=0.0)
        products = _dot(left, right, products)
        left_ptrs += DEPTH
        right_ptrs += tl.cast(strides[1], tl.int64) * DEPTH
    return products


@triton.jit
def _store_in_strips(
    tile_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, first: tl.tensor, stride: tl.tensor, values: tl.tensor
) -> None:
    """Stores a block a few columns at a time: a store makes a rearranged copy, and a whole one would spill."""
    if values.shape[1] <= _STRIP:
        store_tile(tile_ptr + rows * stride, live, first + tl.arange(0, values.shape[1]), stride, values)
    else:
        left, right = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
        _store_in_strips(tile_ptr, rows, live, first, stride, left)
        _store_in_strips(tile_ptr, rows, live, first + values.shape[1] // 2, stride, right)


@triton.jit
def _shared_shift(peak: tl.tensor, floor: tl.tensor, target: tl.tensor, has_target: tl.tensor) -> tl.tensor:
    """Picks a block's shift: the guess if `peak` is within reach of it, and otherwise the block's own maximum.

    The guess is the earlier tiles' shift, or else the target's logit. Whatever underflows beside either is negligible.
    """
    has_floor = floor > LOWEST
    guess = tl.where(has_floor, floor, tl.where(tl.abs(target) < float("inf"), target, floor))
    in_range = (peak <= guess + _REACH) & (has_floor | has_target | (peak >= guess - _REACH))
    return tl.where(in_range, guess, tl.maximum(peak, floor))


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=[*ROW_VECTORS, "floor_ptr", "target_logits_ptr"])
def gemm_kernel(
    hidden_ptr: tl.tensor,  # [count, SIZE + RANK]
    weight_ptr: tl.tensor,  # [width, SIZE]
    weight_strides: tl.tuple,
    adapter_ptr: tl.tensor,  # [width, RANK]
    adapter_strides: tl.tuple,
    hidden_blocks: tl.tensor,  # TMA descriptors of the hidden states and the weight, or None
    weight_blocks: tl.tensor,
    floor_ptr: tl.tensor,
    has_floor: tl.tensor,
    target_logits_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # [count, 3, blocks of columns]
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
    SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    blocks = (width + COLUMNS - 1) // COLUMNS
    row_block, column_block = _block_of_program(count, blocks, ROWS, GROUP)
    rows = row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_column = column_block * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    live = rows < count

    hidden_ptrs = hidden_ptr + rows * (SIZE + RANK)
    products = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    if hidden_blocks is None:
        products = _add_product(products, hidden_ptrs, live, weight_ptr, weight_strides, columns, width, SIZE, DEPTH)
    else:
        for first in range(0, SIZE, DEPTH):
            left = hidden_blocks.load([row_block * ROWS, first])
            right = weight_blocks.load([first_column, first])
            products = _dot(left, tl.trans(right), products)
    if RANK > 0:
        hidden_ptrs += SIZE
        products = _add_product(products, hidden_ptrs, live, adapter_ptr, adapter_strides, columns, width, RANK, 16)

    logits = to_logits(products, columns, width, bias_ptr, scale, softcap)
    if keep == KEEP_LOGITS:
        _store_in_strips(logits_ptr, rows, live, first_column, stride, logits)

    targets, row_scale = load_rows(targets_ptr, row_scale_ptr, rows, live, start)
    scaled = without_targets(logits, row_scale, first_column, width, targets)
    peak = tl.max(scaled, 1)
    floor = load_floor(floor_ptr, has_floor, rows, live)
    if probabilities_ptr.dtype.element_ty == tl.float16:  # fp16 has too little range for a guess
        shift = tl.maximum(peak - FP16_HEADROOM, floor)
    else:
        target = tl.load(target_logits_ptr + rows, mask=live, other=0.0)
        # A row without a target has a target logit of 0. A true 0 is merely treated with the same caution.
        shift = _shared_shift(peak, floor, target * row_scale, target != 0)

    exponents = scaled - shift[:, None]
    powers = exp(exponents)
    total = tl.sum(powers, 1)
    moment = tl.sum(powers * tl.maximum(exponents, VANISHING), 1)
    partials_ptrs = partials_ptr + rows * 3 * blocks + column_block
    tl.store(partials_ptrs, shift, mask=live)
    tl.store(partials_ptrs + blocks, total, mask=live)
    tl.store(partials_ptrs + 2 * blocks, moment, mask=live)
    # This is a mask and not a branch, under which the softcap's slope would keep a second block of registers alive.
    wanted = rows < tl.where(keep == KEEP_PROBABILITIES, count, 0)
    probabilities = times_slope(powers, scaled, row_scale, softcap)
    _store_in_strips(probabilities_ptr, rows, wanted, first_column, stride, probabilities)


def score_tile(block: Block, floor: Tensor | None, keep: Keep, out: Tensor | None, config: GemmConfig) -> Sums:
    """Launches `Route.score_tile`: the GEMM, and then the merge of its blocks."""
    (count, width), hidden = block.shape, block.rows.hidden.contiguous()
    weight, adapter = (*block.head.weights, None)[:2]
    assert weight is not None
    blocks = triton.cdiv(width, config.columns)
    partials = block.workspace.take("partial sums", (count, 3, blocks), torch.float32)
    kept = keep_arguments(block, keep, out)
    runtime.launch(
        gemm_kernel,
        triton.cdiv(count, config.rows) * blocks,
        hidden.device,
        hidden,
        weight,
        weight.stride(),
        adapter,
        None if adapter is None else adapter.stride(),
        *_descriptors(hidden[:, : weight.shape[1]], weight, config),
        *floor_arguments(block, floor),
        block.rows.target_logits.contiguous(),
        partials,
        *row_arguments(block),
        *tail_arguments(block),
        *kept,
        SIZE=weight.shape[1],
        RANK=hidden.shape[1] - weight.shape[1],
        ROWS=config.rows,
        COLUMNS=config.columns,
        DEPTH=config.depth,
        GROUP=16,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return merge(partials, kept[0], block.stride, config.columns, stored=keep is Keep.PROBABILITIES)


def _descriptors(hidden: Tensor, weight: Tensor, config: GemmConfig) -> tuple[TensorDescriptor | None, ...]:
    if not (config.copy_engine and all(map(_suits_copy_engine, (hidden, weight)))):
        return None, None
    operands = (hidden, config.rows), (weight, config.columns)
    return tuple(TensorDescriptor.from_tensor(operand, [size, config.depth]) for operand, size in operands)


def _suits_copy_engine(operand: Tensor) -> bool:
    aligned = operand.data_ptr() % 16 == 0 and operand.stride(0) * operand.itemsize % 16 == 0
    return aligned and operand.stride(1) == 1 and operand.stride(0) >= operand.shape[1] and operand.numel() > 0


@triton.jit(do_not_specialize=["count", "stored_width"])
def merge_kernel(
    partials_ptr: tl.tensor,  # [count, 3, blocks]
    sums_ptr: tl.tensor,  # [3, count]
    probabilities_ptr: tl.tensor,  # [count, stride], each block of `BLOCK_WIDTH` columns at its own shift
    count: tl.tensor,
    blocks: tl.tensor,
    stride: tl.tensor,
    stored_width: tl.tensor,  # 0 if no probabilities were stored
    BLOCK_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    shifts_ptrs = partials_ptr + rows[:, None] * 3 * blocks

    highest = tl.full((ROWS, BLOCKS), LOWEST, tl.float32)
    for first in range(0, blocks, BLOCKS):
        index = first + tl.arange(0, BLOCKS)[None, :]
        highest = tl.maximum(highest, tl.load(shifts_ptrs + index, mask=live[:, None] & (index < blocks), other=LOWEST))
    shift = tl.max(highest, 1)

    totals = tl.full((ROWS, BLOCKS), 0.0, tl.float32)
    moments = tl.full((ROWS, BLOCKS), 0.0, tl.float32)
    disagreement = tl.full((ROWS, BLOCKS), 0.0, tl.float32)
    for first in range(0, blocks, BLOCKS):
        index = first + tl.arange(0, BLOCKS)[None, :]
        present = live[:, None] & (index < blocks)
        gap = tl.maximum(tl.load(shifts_ptrs + index, mask=present, other=LOWEST) - shift[:, None], VANISHING)
        total = tl.load(shifts_ptrs + blocks + index, mask=present, other=0.0)
        moment = tl.load(shifts_ptrs + 2 * blocks + index, mask=present, other=0.0)
        decay = exp(gap)
        totals += total * decay
        moments += (moment + total * gap) * decay
        disagreement -= tl.where(present, gap, 0.0)
    tl.store(sums_ptr + rows, shift, mask=live)
    tl.store(sums_ptr + rows + count, tl.sum(totals, 1), mask=live)
    tl.store(sums_ptr + rows + count + count, tl.sum(moments, 1), mask=live)

    if tl.max(disagreement) > 0:
        for first in range(0, stored_width, _RESCALED_BLOCKS * BLOCK_WIDTH):
            columns = first + tl.arange(0, _RESCALED_BLOCKS * BLOCK_WIDTH)
            index = tl.minimum(columns // BLOCK_WIDTH, blocks - 1)[None, :]
            decay = exp(tl.load(shifts_ptrs + index, mask=live[:, None], other=LOWEST) - shift[:, None])
            stored = load_tile(probabilities_ptr + rows * stride, live, columns, stride)
            store_tile(probabilities_ptr + rows * stride, live, columns, stride, stored * decay)


def merge(partials: Tensor, probabilities: Tensor, stride: int, block_width: int, *, stored: bool) -> Sums:
    count, _, blocks = partials.shape
    sums = torch.empty((3, count), dtype=torch.float32, device=partials.device)
    runtime.launch(
        merge_kernel,
        triton.cdiv(count, _MERGED_ROWS),
        partials.device,
        partials,
        sums,
        probabilities,
        count,
        blocks,
        stride,
        stride if stored else 0,
        BLOCK_WIDTH=block_width,
        ROWS=_MERGED_ROWS,
        BLOCKS=_MERGED_BLOCKS,
        num_warps=4,
    )
    return Sums(*sums)
