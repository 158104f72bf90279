"""The same scores from logits that already exist. Arguments count the rows of `[..., V]` logits as if flattened."""

import torch
from torch import Tensor

from grpo_ops.kernels import statistics
from grpo_ops.kernels.choice import choose_dense_route
from grpo_ops.kernels.head import DenseRows, Rows, accumulator_dtype
from grpo_ops.kernels.statistics import Scores, Upstream


def score(logits: Tensor, tokens: Tensor, row_scale: Tensor | None, index: Tensor, entropy: bool, route: str) -> Tensor:
    """Stacked `Scores`, zero outside `index`."""
    stacked = logits.new_zeros((statistics.SCORE_FIELDS, len(tokens)), dtype=accumulator_dtype(logits.dtype))
    if len(index) == 0:
        return stacked
    dense = DenseRows.of(logits, index)
    rows = _rows(dense, tokens, row_scale)
    sums = choose_dense_route(logits, route).reduce_dense(dense, rows, entropy)
    return stacked.index_copy_(1, index, statistics.finish(sums, rows, True).stack())


def differentiate(
    logits: Tensor,
    tokens: Tensor,
    row_scale: Tensor | None,
    scores: Scores,
    upstream: Upstream,
    route: str,
) -> Tensor:
    index, shape = upstream.nonzero().nonzero()[:, 0], (len(tokens), logits.shape[-1])
    out = logits.new_empty(shape) if len(index) == len(tokens) else logits.new_zeros(shape)
    if len(index) == 0:
        return out.view(logits.shape)
    dense = DenseRows.of(logits, index)
    rows = _rows(dense, tokens, row_scale)
    gradient = statistics.product_gradient(scores[index], upstream[index], rows, dense.head())
    if gradient.constant is None or gradient.linear is None:
        constant, linear = gradient.factor, torch.zeros_like(gradient.factor)
    else:
        constant, linear = gradient.constant * gradient.factor, gradient.linear * gradient.factor
    choose_dense_route(logits, route).differentiate_dense(dense, rows, gradient.shift, constant, linear, out)
    out.view(-1).scatter_(0, rows.targets.add(index, alpha=shape[1]), gradient.target.to(out.dtype))
    return out.view(logits.shape)


def _rows(dense: DenseRows, tokens: Tensor, row_scale: Tensor | None) -> Rows:
    dtype, targets = accumulator_dtype(dense.logits.dtype), tokens[dense.index].long()
    target_logits = dense.table[dense.places, targets].to(dtype)
    scale = None if row_scale is None else row_scale[dense.index].to(dtype)
    return Rows(target_logits.new_empty((len(targets), 0)), targets, target_logits, scale)
