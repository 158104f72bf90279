"""Weights and sums the terms of `formulas.py` into the loss, and into its derivatives by log-probs and entropies.

    loss = sum over tokens of reduction * (correction * masks * policy term + beta * KL term) - entropy bonus

Two things can be told before any token is scored, and each saves GEMMs. `may_have_gradient` finds tokens whose
derivative will be zero, such as those with a zero advantage. `is_row_local` says whether a token's derivative needs
only its own scores, so that its gradient can be taken in the same sweep. A ratio at the sequence level, for example,
needs the whole sequence's log-probs first.

Rows meet only in the denominators and in the entropy quantile. `token_weights` settles both for a whole batch, and with
those weights any selection of its rows gives its own part of the batch's loss.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_ops._torch_internals import process_group
from grpo_ops.losses import formulas
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import corrects_sequences

_NORMALISED_BY_TOKENS = ("dapo", "cispo", "vespo")


@dataclass(frozen=True)
class SharedTerms:
    """The parts of a token's derivative that come from other tokens. In a row-local objective, they are constants."""

    reduction: Tensor  # [] or [B, T]: each token's weight in the loss
    steps: int  # further divides the loss
    correction: Tensor | None = None  # [B, T]: the sampler correction, if each sequence has one
    by_sequence: Tensor | None = None  # [B, T]: the derivative through a sequence's ratio
    by_entropy: Tensor | None = None  # [B, T]
    kept: Tensor | None = None  # [B, T]: the tokens above the entropy quantile, if that is settled


@dataclass(frozen=True)
class Objective:
    """The loss, and its derivatives with respect to each token's scores."""

    loss: Tensor  # []
    by_logprobs: Tensor  # [B, T]
    by_entropy: Tensor | None  # [B, T]
    policy: formulas.Policy  # this and the rest are for the metrics
    policy_loss: Tensor
    kl: Tensor | None
    shared: SharedTerms


def evaluate(batch: Batch, logprobs: Tensor, entropy: Tensor | None, shared: SharedTerms | None = None) -> Objective:
    """Evaluates the objective at `[B, T]` scores. Only `evaluate_part` passes `shared`."""
    config = batch.config
    policy = _policy(batch, batch.select(logprobs))
    shared = shared or _known_terms(batch)
    reduction, steps = shared.reduction, shared.steps
    correction, by_sequence, by_entropy = shared.correction, shared.by_sequence, shared.by_entropy

    # The weight of each token's policy term. Its masks multiply, since `where` would hide a NaN in an unmasked token.
    weight = reduction
    if policy.correction is not None and config.loss_type != "vespo":
        if correction is None and corrects_sequences(config):
            correction = policy.correction.per_token
        weight = weight * (policy.correction.per_token if correction is None else correction)
    if config.off_policy_mask_threshold is not None:
        weight = weight * _near_the_sampler(policy, config.off_policy_mask_threshold)
    kept = batch.live
    if config.top_entropy_quantile < 1:
        kept = high_entropy_tokens(batch, entropy) if shared.kept is None else shared.kept
        weight = weight * kept

    # The policy term.
    term = formulas.POLICY_LOSSES[config.loss_type](policy)
    value = weight * term.value
    # Zeros, except that a NaN log-prob stays NaN. A gradient scaler then sees it, even if its token has no weight.
    derivative = policy.logprobs.clamp(0, 0)
    if term.by_logprob is not None:
        derivative.addcmul_(weight, term.by_logprob)
    if term.by_log_ratio is not None:
        if config.importance_sampling_level == "token":
            derivative.addcmul_(weight, term.by_log_ratio)
        else:
            if by_sequence is None:
                by_sequence = _at_sampling_level(batch, weight * term.by_log_ratio)
            derivative = derivative + by_sequence

    # The KL penalty.
    kl = formulas.kl_divergence(policy) if config.beta != 0 else None
    if kl is not None and kl.by_logprob is not None:
        value = value + config.beta * reduction * kl.value
        derivative = derivative + config.beta * reduction * kl.by_logprob

    loss = policy_loss = batch.select(value).sum()
    by_logprobs = batch.select(derivative)
    if steps != 1:
        loss, by_logprobs = loss / steps, by_logprobs / steps

    # The entropy bonus.
    if config.entropy_coef != 0:
        assert entropy is not None
        if by_entropy is None:
            bonus = -config.entropy_coef / batch.accumulation_steps
            by_entropy = kept.to(batch.dtype) * bonus / kept.sum().clamp(min=1)
        loss = loss + batch.select(by_entropy * entropy).sum()

    shared = SharedTerms(reduction, steps, correction, by_sequence, by_entropy, shared.kept)
    return Objective(loss, by_logprobs, by_entropy, policy, policy_loss, None if kl is None else kl.value, shared)


def token_weights(batch: Batch, kept: Tensor, kept_count: Tensor | int) -> Tensor:
    """`[B, T, 3]`: each token's weight in the loss, its entropy's weight, and whether it has a policy term.

    Args:
        kept: The result of `high_entropy_tokens`.
        kept_count: The number of kept tokens by which the entropy bonus divides, at least 1.
    """
    reduction, steps = _reduction(batch)
    kept = kept.to(batch.dtype)
    by_entropy = kept * (-batch.config.entropy_coef / batch.accumulation_steps) / kept_count
    return torch.stack([(reduction / steps).expand_as(kept), by_entropy, kept], dim=-1)


def _known_terms(batch: Batch) -> SharedTerms:
    if batch.weights is None:
        return SharedTerms(*_reduction(batch))
    reduction, by_entropy, kept = batch.weights.to(batch.dtype).unbind(-1)
    return SharedTerms(reduction, 1, by_entropy=by_entropy if batch.config.entropy_coef != 0 else None, kept=kept != 0)


def evaluate_part(outline: Objective, index: Tensor, logprobs: Tensor, entropy: Tensor) -> Objective:
    """Evaluates a row-local objective at the unmasked tokens `index` alone, for the sake of its derivatives.

    `outline` is the objective of the whole batch at any scores, such as zeros, and supplies the shared terms.
    """
    batch = outline.policy.batch
    position = index // batch.mask.shape[1], index % batch.mask.shape[1]

    def part(values: Any) -> Any:
        is_per_token = isinstance(values, Tensor) and values.ndim == 2
        return values[position][None] if is_per_token else values

    known = {name: part(getattr(batch, name)) for name in ("old_logprobs", "ref_logprobs", "sampler_logprobs")}
    one_row = replace(batch, advantages=part(batch.token_advantages), cu_seqlens=None, **known)
    shared = SharedTerms(**{name: part(value) for name, value in vars(outline.shared).items()})
    return evaluate(one_row.over(logprobs[None], None, batch.dtype), logprobs[None], entropy[None], shared)


def may_have_gradient(batch: Batch) -> Tensor:
    """Returns `[B, T]` flags, False where the derivative is exactly zero whatever the log-probs turn out to be."""
    config = batch.config
    if config.beta != 0 or config.entropy_coef != 0:
        return batch.mask != 0
    active = torch.logical_and(batch.mask, batch.spread_advantages)
    if batch.corrected and batch.old_logprobs is not None:
        active = active & (formulas.sampler_correction(batch, batch.select(batch.old_logprobs)).per_token != 0)
    if config.importance_sampling_level == "token":
        return active
    return batch.live & (_at_sampling_level(batch, active) != 0)


def is_row_local(batch: Batch) -> bool:
    """Whether each token's derivative depends on no other token's log-prob or entropy."""
    config = batch.config
    has_old = batch.old_logprobs is not None
    if config.top_entropy_quantile < 1 and batch.weights is None:
        return False
    if config.off_policy_mask_threshold is not None and (has_old or batch.sampler_logprobs is not None):
        return False
    by_sequence = config.importance_sampling_level == "sequence"
    if has_old:
        return not (by_sequence or config.loss_type == "vespo")
    # The ratio is 1, but the correction is then taken from the current log-probs. A sequence's ratio spreads it over
    # the sequence's tokens, unless that ratio carries no gradient.
    spread = config.loss_type == "vespo" or (by_sequence and config.loss_type != "cispo")
    return not (batch.corrected and (spread or corrects_sequences(config)))


def _policy(batch: Batch, logprobs: Tensor) -> formulas.Policy:
    old = logprobs if batch.old_logprobs is None else batch.select(batch.old_logprobs)
    log_ratio = logprobs - old
    ratio = formulas.capped_exp(_at_sampling_level(batch, log_ratio))
    correction = formulas.sampler_correction(batch, old) if batch.corrected else None
    return formulas.Policy(batch, logprobs, log_ratio, ratio, correction)


def _at_sampling_level(batch: Batch, values: Tensor) -> Tensor:
    """At the sequence level, gives each token its sequence's mean. The same map carries derivatives back."""
    return values if batch.config.importance_sampling_level == "token" else batch.spread(batch.mean(values))


def _reduction(batch: Batch) -> tuple[Tensor, int]:
    """Returns each token's weight in the loss, masked or not, and the accumulation steps that further divide it."""
    config, steps = batch.config, batch.accumulation_steps
    if config.loss_type in _NORMALISED_BY_TOKENS:
        if batch.num_tokens is None:
            count = batch.tokens.clamp(min=1)
            return (count if steps == 1 else count * steps).reciprocal_(), 1
        return _divisor(batch.num_tokens, batch).reciprocal_(), 1
    if config.loss_type == "bnpo":
        return batch.tokens.clamp(min=1).reciprocal_(), steps

    sequences: Tensor | int = max(batch.sequences, 1)
    if batch.num_sequences is not None:
        sequences, steps = _divisor(batch.num_sequences, batch), 1
    if config.loss_type in ("grpo", "sapo"):
        return batch.spread((batch.lengths.clamp(min=1) * sequences).reciprocal_()), steps
    if config.loss_type == "dr_grpo":
        assert config.max_completion_length is not None
        return batch.zero + 1 / (sequences * config.max_completion_length), steps
    return batch.zero + 1 / sequences, steps  # luspo


def _divisor(count: Tensor, batch: Batch) -> Tensor:
    """A count for the whole step, or 1 if it is 0. It may be a fraction, being divided by the number of ranks."""
    return count.to(batch.dtype).masked_fill(count == 0, 1)


def _near_the_sampler(policy: formulas.Policy, threshold: float) -> Tensor:
    """The off-policy mask. It drops negative advantages in sequences that have drifted too far from the sampler."""
    batch = policy.batch
    gap = policy.token_log_ratio if batch.sampler_logprobs is None else formulas.gap_to_sampler(batch, policy.logprobs)
    return (batch.token_advantages >= 0) | batch.spread(-batch.mean(gap) <= threshold)


def high_entropy_tokens(batch: Batch, entropy: Tensor | None) -> Tensor:
    """The unmasked tokens that `top_entropy_quantile` keeps."""
    if batch.config.top_entropy_quantile >= 1:
        return batch.live
    assert entropy is not None
    return batch.live & (entropy >= _entropy_threshold(batch, entropy))


def _entropy_threshold(batch: Batch, entropy: Tensor) -> Tensor:
    # NaN marks the entries to leave out. One is always there, since an empty tensor has no quantile.
    values = torch.where(batch.live, entropy, torch.nan).flatten()
    values = torch.nn.functional.pad(values, (0, 1), value=torch.nan)
    if batch.group is not None:
        group = process_group(batch.group)
        longest = torch.full((), len(values), device=values.device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=group)
        values = torch.nn.functional.pad(values, (0, int(longest) - len(values)), value=torch.nan)
        parts = [torch.empty_like(values) for _ in range(group.size())]
        dist.all_gather(parts, values, group=group)
        values = torch.cat(parts)
    return _quantile(values, 1 - batch.config.top_entropy_quantile)


def _quantile(values: Tensor, level: float) -> Tensor:
    """Replaces `nanquantile`, which refuses over 2**24 values: 64 ranks with eight 32k-token completions have more."""
    last = (values.isnan().logical_not_().sum() - 1).clamp(min=0)
    # In fp32, as in TRL, a position that should be a whole number rounds to one, so that the token at it is kept.
    position = last.float() * level
    below, above = values.sort().values[torch.stack([position.floor(), position.ceil()]).long().minimum(last)]
    return below.lerp(above, position.frac().to(values.dtype))
