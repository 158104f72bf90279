"""`grpo_ops::objective`: the loss of log-probs that are already known."""

from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops.losses import metrics
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import LossConfig
from grpo_ops.losses.evaluation import evaluate, may_have_gradient
from grpo_ops.ops.schema import Derivatives, opaque_op


class Evaluated(NamedTuple):
    loss: Tensor
    metrics: Tensor  # [2, metrics]: values, then counts
    slopes: Tensor  # [2, B, T]: the loss's derivatives by log-probs, then by entropies


@opaque_op
def objective(logprobs: Tensor, entropy: Tensor | None, mask: Tensor | None, batch: Batch) -> Evaluated:
    batch = batch.over(logprobs, mask, logprobs.dtype)
    result = evaluate(batch, logprobs, entropy)
    by_entropy = batch.zero.expand_as(logprobs) if result.by_entropy is None else result.by_entropy
    slopes = torch.stack([result.by_logprobs, by_entropy]).contiguous()
    return Evaluated(result.loss, metrics.measure(result, entropy), slopes)


@objective.fake
def _shapes(logprobs: Tensor, entropy: Tensor | None, batch: Batch) -> Evaluated:
    measured = logprobs.new_empty((2, len(metrics.metric_names(batch, entropy is not None))))
    return Evaluated(logprobs.new_empty(()), measured, logprobs.new_empty((2, *logprobs.shape)))


@objective.backward("loss")
def _derivatives(slopes: Tensor, config: LossConfig, by_loss: Tensor | None) -> Derivatives:
    if by_loss is None:
        return {}
    return {"logprobs": slopes[0] * by_loss, "entropy": slopes[1] * by_loss if config.entropy_coef != 0 else None}


@opaque_op
def rows_with_gradient(tokens: Tensor, mask: Tensor | None, dtype: torch.dtype, batch: Batch) -> Tensor:
    return may_have_gradient(batch.over(tokens, mask, dtype)).flatten()


@rows_with_gradient.fake
def _shape(tokens: Tensor) -> Tensor:
    return tokens.new_empty(tokens.numel(), dtype=torch.bool)
