"""The GRPO loss as ops: after the log-probs, or in the same pass as them.

`objective` is the loss of log-probs that are already known. Its gradient goes back through the op that gave those,
which may have to compute the logits a second time.

`loss_sweep` avoids that where a token's gradient depends on that token alone. It evaluates the loss of each chunk of
rows while their probabilities are still in memory, and takes the gradients of the hidden states and the head at once.
Its backward pass only multiplies them by the gradient of the loss.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops.kernels.driver import score_and_differentiate
from grpo_ops.kernels.gradients import Gradients
from grpo_ops.kernels.plan import order_rows
from grpo_ops.kernels.route import Keep
from grpo_ops.kernels.statistics import Scores, Upstream
from grpo_ops.losses import metrics
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import LossConfig, needs_entropy
from grpo_ops.losses.evaluation import Objective, evaluate, evaluate_part, is_row_local, may_have_gradient
from grpo_ops.ops.arguments import HeadArgs, HeadGradients, refuse_trained_row_scale, scale_gradient, wanted_of
from grpo_ops.ops.schema import Derivatives, Trained, opaque_op

_CHUNKS_EVALUATED_WHOLE = 8  # up to here, picking out a chunk's tokens costs more than evaluating the others too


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
    """`[N]` bool, False for rows that can have no gradient whatever their log-probs, so a sweep may skip work."""
    return may_have_gradient(batch.over(tokens, mask, dtype)).flatten()


@rows_with_gradient.fake
def _shape(tokens: Tensor) -> Tensor:
    return tokens.new_empty(tokens.numel(), dtype=torch.bool)


class LossAndGradients(NamedTuple):
    loss: Tensor
    metrics: Tensor
    logprobs: Tensor
    entropy: Tensor
    d_hidden: Tensor
    d_weight: Tensor
    d_bias: Tensor
    d_adapter: Tensor


@opaque_op
def loss_sweep(
    head: HeadArgs,  # with [N, H] hidden states
    tokens: Tensor,  # [B, T], as is the mask
    mask: Tensor | None,
    row_scale: Tensor | None,  # [N]
    batch: Batch,
    with_entropy: bool,
    wanted: list[bool],
) -> LossAndGradients:
    if not is_row_local(batch):
        raise ValueError("config makes a token's gradient depend on other tokens; expected a row-local objective")
    if needs_entropy(batch.config) and not with_entropy:
        raise ValueError("with_entropy is False; expected True, since config sets entropy_coef or top_entropy_quantile")
    batch = batch.over(tokens, mask, head.accumulator)
    flat_tokens = tokens.flatten()
    flat_mask = None if mask is None else mask.flatten()
    needed = may_have_gradient(batch).flatten()
    head.require_same_rows(tokens=flat_tokens, mask=flat_mask, rows_with_a_gradient=needed)
    order = order_rows(len(needed), tokens.device, head.vocabulary_size, flat_tokens, flat_mask, needed)
    plan = head.plan(flat_tokens, row_scale)

    def objective_of(scores: Scores) -> Objective:
        return evaluate(batch, scores.logprobs.view(tokens.shape), scores.entropy.view(tokens.shape))

    @functools.cache
    def outline() -> Objective:
        """The objective at log-probs of 0, for all that does not depend on them, such as each token's weight."""
        return evaluate(batch, batch.zero.expand(tokens.shape), batch.zero.expand(tokens.shape))

    def upstream_of(scores: Scores, index: Tensor) -> Upstream:
        """The loss's derivatives for the chunk of rows at `index`, which has just been scored."""
        if tokens.numel() <= _CHUNKS_EVALUATED_WHOLE * len(index):
            return _slopes(objective_of(scores))[index]
        return _slopes(evaluate_part(outline(), index, scores.logprobs[index], scores.entropy[index]))

    buffers, out = head.new_gradients(wanted)
    keep = Keep.PROBABILITIES if batch.config.entropy_coef == 0 else Keep.LOGITS
    scores = Scores(*score_and_differentiate(plan, order, upstream_of, out, entropy=with_entropy, keep=keep))
    result = objective_of(scores)
    _mark_nan_rows(result.by_logprobs.flatten().isnan(), out)
    logprobs, entropy = (values.view(tokens.shape).clone() for values in (scores.logprobs, scores.entropy))
    measured = metrics.measure(result, entropy if with_entropy else None)
    return LossAndGradients(
        result.loss, measured, logprobs, entropy if with_entropy else entropy.new_empty(0), *buffers
    )


def _slopes(result: Objective) -> Upstream:
    return Upstream(result.by_logprobs.flatten(), None if result.by_entropy is None else result.by_entropy.flatten())


def _mark_nan_rows(is_nan: Tensor, out: Gradients) -> None:
    """A skipped row that turned out NaN must still reach a gradient scaler, whichever tensors train."""
    if out.hidden is not None:
        out.hidden[:, :1].masked_fill_(is_nan[:, None], torch.nan)
    for parameter in out.parameters:
        if parameter is not None:
            parameter[:1].masked_fill_(is_nan.any(), torch.nan)


@loss_sweep.fake
def _sweep_shapes(
    head: HeadArgs, tokens: Tensor, batch: Batch, with_entropy: bool, wanted: list[bool]
) -> LossAndGradients:
    logprobs = head.hidden.new_empty(tokens.shape, dtype=head.accumulator)
    entropy = logprobs.new_empty(tokens.shape if with_entropy else 0)
    measured = logprobs.new_empty((2, len(metrics.metric_names(batch, with_entropy))))
    return LossAndGradients(logprobs.new_empty(()), measured, logprobs, entropy, *head.new_gradients(wanted)[0])


@loss_sweep.flops
def _flops(head: HeadArgs, wanted: list[bool]) -> int:
    return head.dense_flops(wanted)


def _check(trained: Trained, wanted: list[bool]) -> None:
    refuse_trained_row_scale(trained)
    if any(needed and not want for needed, want in zip(wanted_of(trained), wanted, strict=True)):
        raise ValueError(f"wanted is {wanted}; expected True for each of the head's tensors that requires grad")


@loss_sweep.backward("loss", check=_check)
def _sweep_derivatives(
    d_hidden: Tensor, d_weight: Tensor, d_bias: Tensor, d_adapter: Tensor, trained: Trained, by_loss: Tensor | None
) -> Derivatives:
    if by_loss is None:
        return {}
    gradients = HeadGradients(d_hidden, d_weight, d_bias, d_adapter)._asdict()
    return {
        name: scale_gradient(gradient, by_loss, trained[name])
        for name, gradient in gradients.items()
        if name in trained
    }
