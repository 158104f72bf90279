"""Each token's terms of the objective: the policy losses, the KL penalty and the sampler correction.

A loss is a value and its derivative, before any weight or mask. docs/losses.md defines each.

Exponents are capped at 20, so that one wild token gives finite numbers. Each derivative is the closed form at the
capped value, since differentiating through the cap would give zero, or the wrong sign.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import LossConfig, corrects_sequences, upper_epsilon

_CAP = 20.0
_VESPO_FLOOR = math.log(1e-8)


@dataclass(frozen=True)
class TokenLoss:
    value: Tensor  # [B, T], as are the derivatives
    by_logprob: Tensor | None = None  # with respect to the token's own log-prob
    by_log_ratio: Tensor | None = None  # with respect to the log of the ratio, which may be its sequence's


@dataclass(frozen=True)
class Correction:
    """The weight for the gap between the sampler and the old policy: `[sequences]` or `[B, T]`, by mode."""

    raw: Tensor
    bounded: Tensor  # clamped to the bounds, or 0 outside them
    out_of_bounds: Tensor
    per_token: Tensor  # [B, T]


@dataclass(frozen=True)
class Policy:
    """The inputs of a policy loss. All tensors are `[B, T]`."""

    batch: Batch
    logprobs: Tensor
    token_log_ratio: Tensor  # logprobs - old_logprobs
    ratio: Tensor  # the token's own, or its sequence's, by `importance_sampling_level`
    correction: Correction | None


def limit_ratio(ratio: Tensor, config: LossConfig) -> Tensor:
    return ratio if config.delta is None else ratio.clamp(max=config.delta)


def clipped(policy: Policy) -> TokenLoss:
    """PPO's clipped surrogate: -min(ratio * advantage, clamp(ratio) * advantage)."""
    config, ratio, advantages = policy.batch.config, policy.ratio, policy.batch.token_advantages
    limited = limit_ratio(ratio, config)
    clamped = ratio.clamp(1 - config.epsilon, 1 + upper_epsilon(config))
    first, second = limited * advantages, clamped * advantages
    value = torch.minimum(first, second).neg_()
    follows_ratio = first <= second  # where it does not, the token is clipped and has no gradient
    if config.delta is not None:
        follows_ratio = torch.where(follows_ratio, limited, clamped) == ratio
    return TokenLoss(value, by_log_ratio=value * follows_ratio)


def cispo(policy: Policy) -> TokenLoss:
    weight = -policy.ratio.clamp(max=upper_epsilon(policy.batch.config)) * policy.batch.token_advantages
    return TokenLoss(weight * policy.logprobs, by_logprob=weight)


def sapo(policy: Policy) -> TokenLoss:
    batch, config = policy.batch, policy.batch.config
    tau = _either(batch.token_advantages > 0, config.sapo_temperature_pos, config.sapo_temperature_neg, batch.dtype)
    argument = tau * (policy.ratio - 1)
    gate = -4 * argument.sigmoid() * batch.token_advantages
    return TokenLoss(gate / tau, by_log_ratio=gate * (-argument).sigmoid() * policy.ratio)


def vespo_log_weight(policy: Policy) -> Tensor:
    """Returns the log of each sequence's product of ratios, `[sequences]`."""
    log_ratio = policy.token_log_ratio.clamp(-_CAP, _CAP)
    if policy.correction is not None:
        weight = policy.correction.per_token
        log_ratio = torch.where(weight == 0, 0, log_ratio + weight.log().clamp(_VESPO_FLOOR, _CAP))
    return policy.batch.sum(log_ratio).clamp(_VESPO_FLOOR, _CAP)


def vespo_phi(log_weight: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
    power = _either(advantages >= 0, config.vespo_k_pos, config.vespo_k_neg, log_weight.dtype)
    rate = _either(advantages >= 0, config.vespo_lambda_pos, config.vespo_lambda_neg, log_weight.dtype).clamp(min=1e-4)
    return capped_exp(power * log_weight - rate * log_weight.expm1())


def vespo(policy: Policy) -> TokenLoss:
    batch = policy.batch
    phi = vespo_phi(batch.spread(vespo_log_weight(policy)), batch.token_advantages, batch.config)
    weight = -phi * batch.token_advantages
    if policy.correction is not None:
        weight = weight * (policy.correction.per_token != 0)
    return TokenLoss(weight * policy.logprobs, by_logprob=weight)


POLICY_LOSSES: dict[str, Callable[[Policy], TokenLoss]] = {
    **dict.fromkeys(("grpo", "bnpo", "dr_grpo", "dapo", "luspo"), clipped),
    "cispo": cispo,
    "sapo": sapo,
    "vespo": vespo,
}


def kl_divergence(policy: Policy) -> TokenLoss:
    """The k3 estimate of the KL from the reference, exp(gap) - 1 - gap, times the ratio if that bias is corrected."""
    batch = policy.batch
    assert batch.ref_logprobs is not None
    gap = batch.select(batch.ref_logprobs) - policy.logprobs
    growth = gap.clamp(max=_CAP).expm1()
    if not batch.config.use_bias_correction_kl:
        return TokenLoss(growth - gap, by_logprob=-growth)
    ratio = capped_exp(policy.token_log_ratio)
    return TokenLoss((growth - gap) * ratio, by_logprob=-ratio * gap)


def gap_to_sampler(batch: Batch, logprobs: Tensor) -> Tensor:
    """Returns logprobs - sampler_logprobs, and 0 for tokens that the sampler could not score."""
    assert batch.sampler_logprobs is not None
    return batch.select(logprobs - batch.sampler_logprobs).masked_fill_(batch.sampler_logprobs.isnan(), 0)


def sampler_correction(batch: Batch, old_logprobs: Tensor) -> Correction:
    config = batch.config
    gap = gap_to_sampler(batch, old_logprobs)
    raw = capped_exp(batch.sum(gap) if corrects_sequences(config) else gap)
    low = config.vllm_importance_sampling_clip_min or 0.0
    high = math.inf if config.vllm_importance_sampling_clip_max is None else config.vllm_importance_sampling_clip_max
    out_of_bounds = (raw < low) | (raw > high)
    truncates = config.vllm_importance_sampling_mode.endswith("truncate")
    bounded = raw.clamp(low, high) if truncates else raw.masked_fill(out_of_bounds, 0)
    return Correction(raw, bounded, out_of_bounds, batch.spread(bounded) if corrects_sequences(config) else bounded)


def capped_exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(max=_CAP).exp()


def _either(condition: Tensor, if_true: float, if_false: float, dtype: torch.dtype) -> Tensor:
    """`torch.where` between two numbers, in `dtype`."""
    return torch.full_like(condition, if_false, dtype=dtype).masked_fill_(condition, if_true)
