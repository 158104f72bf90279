"""The ops that the library's functions and the FX pass call. Each picks the opaque ops that do the least work.

An op on logits has a twin whose name starts with `linear_`, which takes the head in their place and never materialises
them. The pass rewrites the one into the other.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from grpo_ops._modes import refuse_forward_mode
from grpo_ops.kernels.head import accumulator_dtype, scale_and_cap
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.evaluation import is_row_local
from grpo_ops.ops.arguments import HeadArgs, Targets, flatten_rows, wanted_of
from grpo_ops.ops.checks import check_ids
from grpo_ops.ops.copies import originals_in
from grpo_ops.ops.gather import gather_products, normalise_over, support_ids
from grpo_ops.ops.objective import loss_sweep, objective, rows_with_gradient
from grpo_ops.ops.schema import composite_op
from grpo_ops.ops.strategy import RECOMPUTE, SweepStrategy, choose_strategy
from grpo_ops.ops.sweep import dense_sweep, sweep


class Scored(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


class Statistics(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    logsumexp: Tensor


class Loss(NamedTuple):
    loss: Tensor
    metrics: Tensor
    logprobs: Tensor
    entropy: Tensor


@composite_op
def selective_log_softmax(logits: Tensor, targets: Targets) -> Scored:
    return score_dense(logits, targets, "auto")


@composite_op
def linear_selective_log_softmax(head: HeadArgs, targets: Targets) -> Scored:
    head = _flatten(head)
    return _score(head, targets, choose_strategy(head, trains_logprobs_alone=True), needed=None)


@composite_op
def grpo_loss(logits: Tensor, targets: Targets, batch: Batch) -> Loss:
    return loss_of_scores(selective_log_softmax(logits, targets), targets, batch)


@composite_op
def linear_grpo_loss(head: HeadArgs, targets: Targets, batch: Batch) -> Loss:
    head = _flatten(head)
    tokens, mask = targets.tokens, targets.mask
    knows_loss = targets.support is None and is_row_local(batch)
    strategy = choose_strategy(head, trains_logprobs_alone=batch.config.entropy_coef == 0, knows_loss=knows_loss)
    if strategy.is_one_pass:
        wanted = wanted_of(head.trained)
        out = loss_sweep(head, tokens, mask, _flat(targets.row_scale), batch, targets.with_entropy, wanted)
        return Loss(out.loss, out.metrics, out.logprobs, out.entropy)
    needed = rows_with_gradient(tokens, mask, head.accumulator, batch) if targets.support is None else None
    return loss_of_scores(_score(head, targets, strategy, needed=needed), targets, batch)


@composite_op
def linear_statistics(
    head: HeadArgs, tokens: Tensor | None, row_scale: Tensor | None, with_jacobian: bool, mask: Tensor | None = None
) -> Statistics:
    """Each row's log-prob, entropy and logsumexp, from one pass over the vocabulary.

    `with_jacobian` is a hint that only the log-probs will get a gradient, or without tokens only the logsumexp.
    """
    flat = _flatten(head)
    how = choose_strategy(flat, trains_logprobs_alone=with_jacobian)
    rows = _flat(tokens), _flat(mask), _flat(row_scale)
    swept = sweep(flat, *rows, None, True, how.with_jacobian, how.kept_rows, originals_in(flat, *rows))
    # Without tokens, `logprobs` is -logsumexp. Taking it from there lets the Jacobian serve its gradient.
    logsumexp = -swept.logprobs if tokens is None else swept.logsumexp
    results = swept.logprobs, swept.entropy, logsumexp
    return Statistics(*(result.view(head.hidden.shape[:-1]) for result in results))


@composite_op
def linear_gather(head: HeadArgs, ids: Tensor, row_scale: Tensor | None) -> Tensor:
    """The logits at `[..., K]` ids."""
    logits = _logits_at(_flatten(head), check_ids(ids, None, head.vocabulary_size, "index").long())
    return logits if row_scale is None else logits * row_scale[..., None]


def loss_of_scores(scores: tuple[Tensor, Tensor], targets: Targets, batch: Batch) -> Loss:
    logprobs, entropy = scores
    if batch.config.entropy_coef == 0:
        entropy = entropy.detach()
    result = objective(logprobs, entropy if targets.with_entropy else None, targets.mask, batch)
    return Loss(result.loss, result.metrics, logprobs.detach(), entropy.detach())


def score_dense(logits: Tensor, targets: Targets, route: str) -> Scored:
    """`selective_log_softmax` on the kernels of this route."""
    refuse_forward_mode(logits)
    ids = _candidates(targets, logits.shape[-1])
    if ids is None or targets.with_entropy:
        tokens, mask, row_scale = targets.tokens.reshape(-1), _flat(targets.mask), _flat(targets.row_scale)
        logprobs, entropy, _, _ = dense_sweep(logits, tokens, mask, row_scale, targets.with_entropy, route)
    if ids is not None:
        picked = logits.gather(-1, ids.clamp(min=0)).to(accumulator_dtype(logits.dtype))
        logprobs = normalise_over(ids, picked, targets.row_scale)
    return _scored(targets, logprobs, entropy if targets.with_entropy else None)


def _score(head: HeadArgs, targets: Targets, strategy: SweepStrategy, *, needed: Tensor | None) -> Scored:
    ids = _candidates(targets, head.vocabulary_size)
    if ids is None or targets.with_entropy:
        how = strategy if ids is None else RECOMPUTE  # with a support, this sweep is for the entropy alone
        tokens, mask, row_scale = _flat(targets.tokens), _flat(targets.mask), _flat(targets.row_scale)
        # A caller with a mask has left the prompts out already.
        originals = originals_in(head, tokens, mask, row_scale) if mask is None and needed is None else None
        logprobs, entropy, *_ = sweep(
            head, tokens, mask, row_scale, needed, targets.with_entropy, how.with_jacobian, how.kept_rows, originals
        )
    if ids is not None:
        logprobs = normalise_over(ids, _logits_at(head, ids), targets.row_scale)
    return _scored(targets, logprobs, entropy if targets.with_entropy else None)


def _scored(targets: Targets, logprobs: Tensor, entropy: Tensor | None) -> Scored:
    shape = targets.tokens.shape
    return Scored(logprobs.view(shape), logprobs.new_empty(0) if entropy is None else entropy.view(shape))


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.reshape(-1)


def _flatten(head: HeadArgs) -> HeadArgs:
    """The head with `[N, H]` hidden states, and the dtype that autocast now calls for."""
    refuse_forward_mode(*head.tensors.values())
    return replace(head, hidden=flatten_rows(head.hidden), dtype=head.gemm_dtype)


def _logits_at(head: HeadArgs, ids: Tensor) -> Tensor:
    products = gather_products(head, ids.reshape(head.hidden.shape[0], ids.shape[-1])).view(ids.shape)
    return scale_and_cap(products, head.scale, head.softcap)


def _candidates(targets: Targets, vocabulary_size: int) -> Tensor | None:
    """The ids to normalise over, or None for the whole vocabulary."""
    support = targets.support
    return None if support is None else support_ids(targets.tokens, targets.mask, support, vocabulary_size)
