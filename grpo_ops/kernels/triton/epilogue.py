"""The pieces that the Triton kernels share, for the steps from a block of products to its probabilities.

The `@triton.jit` functions are inlined into the kernels. Their `softcap`, `bias_ptr` and `row_scale_ptr` may be None,
and Triton then compiles that step away. The plain functions at the end build the groups of arguments that several
kernels take. Each one's docstring names those parameters, in order.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_ops.kernels import route
from grpo_ops.kernels.route import Block, Keep
from grpo_ops.kernels.triton import runtime

INTERPRETED = tl.constexpr(runtime.INTERPRETED)
KEEP_PROBABILITIES = tl.constexpr(route.Keep.PROBABILITIES.value)
KEEP_LOGITS = tl.constexpr(route.Keep.LOGITS.value)
FP16_HEADROOM = tl.constexpr(route.FP16_HEADROOM)
LOWEST = tl.constexpr(-(2 - 2**-23) * 2.0**127)  # the lowest finite fp32 number
VANISHING = tl.constexpr(-1e4)  # its exp is 0, and unlike -inf it can be multiplied by 0
_LOG2_E = tl.constexpr(math.log2(math.e))


# The kernels do not specialise on these arguments. Triton would otherwise compile again whenever a number is 1 or a
# multiple of 16, or a pointer's alignment changes.
VARYING = ["count", "start", "keep", "has_floor"]
ROW_VECTORS = ["targets_ptr", "row_scale_ptr"]


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * _LOG2_E)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Has no branches, and is right to a few ulp. The hardware's has 11 bits, and libdevice's cannot be interpreted."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    size = (1 - decay) / (1 + decay)
    return tl.where(square < 1 / 16, series, tl.where(x < 0, -size, size))


@triton.jit
def to_logits(
    products: tl.tensor, columns: tl.tensor, width: tl.tensor, bias_ptr: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """Applies the bias, the scale and the softcap. With a softcap, `scale` has already been divided by it."""
    if bias_ptr is not None:
        products += tl.load(bias_ptr + columns, mask=columns < width, other=0.0)[None, :]
    logits = products * scale
    if softcap is not None:
        logits = tanh(logits) * softcap
    return logits


@triton.jit
def times_slope(values: tl.tensor, scaled: tl.tensor, row_scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Multiplies by the softcap's derivative, found from `scaled`: keeping the logits too would spill registers."""
    if softcap is not None:
        ratio = scaled * (1 / (softcap * row_scale))[:, None]
        values *= tl.maximum(1 - ratio * ratio, 0.0)
    return values


@triton.jit
def load_rows(
    targets_ptr: tl.tensor, row_scale_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor
) -> tl.tuple:
    """Loads each row's target, as a column of this tile, and its scale."""
    targets = (tl.load(targets_ptr + rows, mask=live, other=-1) - start).to(tl.int32)
    if row_scale_ptr is None:
        row_scale = tl.full(rows.shape, 1.0, tl.float32)
    else:
        row_scale = tl.load(row_scale_ptr + rows, mask=live, other=1.0)
    return targets, row_scale


@triton.jit
def without_targets(
    logits: tl.tensor, row_scale: tl.tensor, first: tl.tensor, width: tl.tensor, targets: tl.tensor
) -> tl.tensor:
    """Applies the row scale, and puts -inf at the targets and past `width`. The block starts at column `first`."""
    index = tl.arange(0, logits.shape[1])[None, :]
    scaled = tl.where(index != (targets - first)[:, None], logits * row_scale[:, None], -float("inf"))
    if first + logits.shape[1] > width:
        scaled = tl.where(index < width - first, scaled, -float("inf"))
    return scaled


@triton.jit
def load_floor(floor_ptr: tl.tensor, has_floor: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    # Not in the mask: the interpreter of Triton 3.9 turns a scalar comparison into integers when it broadcasts it.
    return tl.where(has_floor != 0, tl.load(floor_ptr + rows, mask=live, other=LOWEST), LOWEST)


@triton.jit
def row_starts(
    tile_ptr: tl.tensor, places_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """Returns a pointer to each row: row i starts `i * step` entries in, or `places[i] * step` with `places_ptr`."""
    if places_ptr is not None:
        rows = tl.load(places_ptr + rows, mask=live, other=0)
    return tile_ptr + rows * step


# Loads and stores include a row's padding. A mask that ended at an odd width would split them into single elements.


@triton.jit
def load_tile(row_ptrs: tl.tensor, live: tl.tensor, columns: tl.tensor, stride: tl.tensor) -> tl.tensor:
    pointers = row_ptrs[:, None] + columns[None, :]
    return tl.load(pointers, mask=live[:, None] & (columns < stride)[None, :], other=0.0).to(tl.float32)


@triton.jit
def store_tile(row_ptrs: tl.tensor, live: tl.tensor, columns: tl.tensor, stride: tl.tensor, values: tl.tensor) -> None:
    pointers = row_ptrs[:, None] + columns[None, :]
    mask = live[:, None] & (columns < stride)[None, :]
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        # The interpreter truncates to bf16, where a device rounds to nearest even.
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


def row_arguments(block: Block) -> tuple[Tensor, Tensor | None, int, int, int, int]:
    """`targets_ptr, row_scale_ptr, count, start, width, stride`"""
    rows, head = block.rows, block.head
    row_scale = None if rows.row_scale is None else rows.row_scale.contiguous()
    return rows.targets.contiguous(), row_scale, len(rows), head.start, head.width, block.stride


def floor_arguments(block: Block, floor: Tensor | None) -> tuple[Tensor, int]:
    """`floor_ptr, has_floor`. One binary serves the first tile and the later ones."""
    return (block.rows.target_logits, 0) if floor is None else (floor.contiguous(), 1)


def tail_arguments(block: Block) -> tuple[Tensor | None, float, float | None]:
    """`bias_ptr, scale, softcap`"""
    head = block.head
    if head.softcap is None:
        return head.bias, float(head.scale), None
    return head.bias, head.scale / head.softcap, float(head.softcap)


def keep_arguments(block: Block, keep: Keep, out: Tensor | None) -> tuple[Any, ...]:
    """`probabilities_ptr, logits_ptr, keep`. One binary serves every `Keep`, so its sums always have the same bits."""
    dtypes = {Keep.PROBABILITIES: block.rows.hidden.dtype, Keep.LOGITS: torch.float32}
    tiles = [out if kind is keep else block.workspace.take("unused", (1,), dtype) for kind, dtype in dtypes.items()]
    return *tiles, keep.value
