"""Computes scores and their gradient from ordinary logits, with the same arithmetic as the sweep over a head.

The logits are `[..., V]`. The other arguments have one entry for each of their N rows, as if they were flattened.
"""

import torch
from torch import Tensor

from grpo_ops.kernels import statistics
from grpo_ops.kernels.choice import choose_dense_route
from grpo_ops.kernels.head import DenseRows, Rows, accumulator_dtype
from grpo_ops.kernels.statistics import Scores, Upstream


def score(logits: Tensor, tokens: Tensor, row_scale: Tensor | None, index: Tensor, entropy: bool, route: str) -> Tensor:
    """Scores the rows `index`. Returns stacked `Scores`, which are 0 for the other rows."""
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
    """Returns the gradient with respect to the logits."""
    index = upstream.nonzero().nonzero()[:, 0]  # the rows that get a gradient
    shape = len(tokens), logits.shape[-1]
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
    # The route has left 0 at each target.
    out.view(-1).scatter_(0, rows.targets.add(index, alpha=shape[1]), gradient.target.to(out.dtype))
    return out.view(logits.shape)


def _rows(dense: DenseRows, tokens: Tensor, row_scale: Tensor | None) -> Rows:
    dtype = accumulator_dtype(dense.logits.dtype)
    targets = tokens[dense.index].long()
    target_logits = dense.table[dense.places, targets].to(dtype)
    scale = None if row_scale is None else row_scale[dense.index].to(dtype)
    return Rows(target_logits.new_empty((len(targets), 0)), targets, target_logits, scale)
