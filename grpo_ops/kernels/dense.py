"""The same scores from logits that already exist, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from grpo_ops.kernels import statistics
from grpo_ops.kernels.choice import choose_route
from grpo_ops.kernels.head import Head, Rows, accumulator_dtype
from grpo_ops.kernels.plan import even_slices
from grpo_ops.kernels.products import Workspace
from grpo_ops.kernels.route import Block, Keep
from grpo_ops.kernels.statistics import Scores, Upstream


def score(logits: Tensor, tokens: Tensor, row_scale: Tensor | None, index: Tensor, entropy: bool) -> Tensor:
    """Stacked `Scores` of `[..., V]` logits; the other arguments count its rows as if flattened."""
    stacked = logits.new_zeros((statistics.SCORE_FIELDS, len(tokens)), dtype=accumulator_dtype(logits.dtype))
    for picked, block, tile in _blocks(logits, tokens, row_scale, index):
        floor = statistics.empty_sums(block.rows).shift
        sums = choose_route(block.head, "auto").reduce(block, tile, floor, Keep.NOTHING, None, entropy)
        stacked.index_copy_(1, picked, statistics.finish(sums, block.rows, True).stack())
    return stacked


def differentiate(
    logits: Tensor, tokens: Tensor, row_scale: Tensor | None, index: Tensor, scores: Scores, upstream: Upstream
) -> Tensor:
    out = logits.new_zeros((len(tokens), logits.shape[-1]))
    for picked, block, tile in _blocks(logits, tokens, row_scale, index):
        gradient = statistics.product_gradient(scores[picked], upstream[picked], block.rows, block.head)
        constant = torch.ones_like(gradient.factor) if gradient.constant is None else gradient.constant
        linear = torch.zeros_like(gradient.factor) if gradient.linear is None else gradient.linear
        result = block.scratch("gradient")
        choose_route(block.head, "auto").differentiate(block, tile, gradient.shift, constant, linear, result)
        result.mul_(gradient.factor[:, None]).scatter_(1, block.rows.targets[:, None], gradient.target[:, None])
        out.index_copy_(0, picked, result.to(out.dtype))
    return out.view(logits.shape)


def _blocks(
    logits: Tensor, tokens: Tensor, row_scale: Tensor | None, index: Tensor
) -> Iterator[tuple[Tensor, Block, Tensor]]:
    dtype, width = accumulator_dtype(logits.dtype), logits.shape[-1]
    head = Head((logits.new_empty((width, 0), dtype=dtype),), None, 1.0, None, dtype)
    workspace = Workspace(logits.device)
    logits = torch.atleast_2d(logits)
    for chunk in even_slices(len(index), max(1, (2**21 if logits.is_cpu else 2**25) // width)):
        picked = index[chunk]
        # Flattening would copy the whole of a slice such as logits[:, :-1].
        tile = logits[_unravel(picked, logits.shape[:-1])].to(dtype).contiguous()
        targets = tokens[picked].long()
        scale = None if row_scale is None else row_scale[picked].to(dtype)
        rows = Rows(tile[:, :0], targets, tile.gather(1, targets[:, None])[:, 0], scale)
        yield picked, Block(rows, head, workspace), tile


def _unravel(index: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
    """`torch.unravel_index` without its copy of the shape to the device, which synchronises."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(index % size)
        index = index // size
    return tuple(reversed(coordinates))
