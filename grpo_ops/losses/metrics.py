"""The metrics that a trainer logs, under TRL's keys.

An op cannot return a dict, so `measure` stacks them into one tensor, and `metric_names` gives its keys. Each comes with
the number of values behind it, by which a trainer can weight the means of different ranks.
"""

import torch
from torch import Tensor

from grpo_ops.losses import formulas
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import corrects_sequences, upper_epsilon
from grpo_ops.losses.evaluation import Objective

_Measured = tuple[Tensor, Tensor]  # values, and which of them count
_CLIP_KEYS = [f"clip_ratio/{name}" for name in ("low_mean", "high_mean", "region_mean", "low_min", "high_max")]
_SAMPLING_KEYS = [
    *(f"sampling/sampling_logp_difference/{name}" for name in ("mean", "max")),
    *(f"sampling/{raw}importance_sampling_ratio/{name}" for raw in ("", "raw_") for name in ("min", "mean", "max")),
    "sampling/frac_modified_importance_sampling_ratio",
]
_POLICY_KEYS = {"cispo": ["cispo_clip_ratio"], "sapo": [], "vespo": ["vespo/phi_seq_mean"]}


def metric_names(batch: Batch, has_entropy: bool) -> list[str]:
    """Returns the keys in the order in which `measure` stacks their values."""
    config = batch.config
    return [
        *(["policy_loss"] if config.entropy_coef != 0 else []),
        *(["kl"] if config.beta != 0 else []),
        *(["entropy"] if has_entropy else []),
        *_POLICY_KEYS.get(config.loss_type, _CLIP_KEYS),
        *(_SAMPLING_KEYS if batch.corrected else []),
    ]


def measure(objective: Objective, entropy: Tensor | None) -> Tensor:
    """Returns `[2, metrics]`: the values, and then the counts. A metric with a count of 0 reads 0."""
    policy, batch = objective.policy, objective.policy.batch
    measured = {"policy_loss": _all(objective.policy_loss)} if batch.config.entropy_coef != 0 else {}
    for name, values in (("kl", objective.kl), ("entropy", entropy)):
        if values is not None:
            measured[name] = (values, batch.live)
    measured.update(zip(_POLICY_KEYS.get(batch.config.loss_type, _CLIP_KEYS), _policy_metrics(policy), strict=True))
    if policy.correction is not None:
        measured.update(zip(_SAMPLING_KEYS, _sampler_metrics(policy, policy.correction), strict=True))
    names = metric_names(batch, entropy is not None)
    if not names:
        return policy.logprobs.new_zeros((2, 0))
    results = _reduce({name: measured[name] for name in names}, batch)
    table = torch.stack([results[name][part] for part in (0, 1) for name in names]).view(2, -1)
    values, counts = table
    values.masked_fill_(counts == 0, 0)
    return table


def combine(name: str, parts: list[tuple[float, float]]) -> tuple[float, float]:
    """One metric's value and count for a batch, from those of its parts, which have the whole batch's weights."""
    if name == "policy_loss":
        return sum(value for value, _ in parts), 1
    parts = [(value, count) for value, count in parts if count] or [(0, 0)]
    values, counts = torch.tensor(parts, dtype=torch.float64, device="cpu").T
    if name.endswith(("min", "max")):
        return float(values.min() if name.endswith("min") else values.max()), float(counts.sum())
    return float(values @ counts / counts.sum().clamp(min=1)), float(counts.sum())


def _all(values: Tensor) -> _Measured:
    return values, torch.ones_like(values, dtype=torch.bool)


def _reduce(measured: dict[str, _Measured], batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns each metric's value and count. A key that ends in "min" or "max" is that, and any other is a mean.

    Means over the same entries are taken in one operation, since their cost is that of the kernel launches.
    """
    results = {}
    for counted in {id(counted): counted for _, counted in measured.values()}.values():
        count = batch.tokens if counted is batch.live else counted.sum(dtype=batch.dtype)
        group = {name: values for name, (values, own) in measured.items() if own is counted}
        extremes = [name for name in group if name.endswith(("min", "max")) and counted.numel()]
        for name in extremes:
            neutral, extreme = (torch.inf, torch.amin) if name.endswith("min") else (-torch.inf, torch.amax)
            results[name] = extreme(torch.where(counted, group.pop(name).to(batch.dtype), neutral)), count
        if group:
            stacked = torch.where(counted, torch.stack(list(group.values())), batch.zero)
            means = stacked.reshape(len(group), counted.numel()).sum(1, dtype=batch.dtype).div_(count)
            results.update({name: (mean, count) for name, mean in zip(group, means, strict=True)})
    return results


def _policy_metrics(policy: formulas.Policy) -> list[_Measured]:
    """The results are in the order of `_POLICY_KEYS` or `_CLIP_KEYS`."""
    batch, config, advantages = policy.batch, policy.batch.config, policy.batch.token_advantages
    if config.loss_type == "sapo":
        return []
    if config.loss_type == "vespo":
        log_weight = formulas.vespo_log_weight(policy)
        if batch.advantages.ndim == 1:
            return [_all(formulas.vespo_phi(log_weight, batch.advantages, config))]
        return [(formulas.vespo_phi(batch.spread(log_weight), advantages, config), batch.live)]
    if config.loss_type == "cispo":
        return [_share(batch, (policy.ratio > upper_epsilon(config)) & (advantages > 0))]
    ratio = formulas.limit_ratio(policy.ratio, config)
    low = (ratio < 1 - config.epsilon) & (advantages < 0)
    high = (ratio > 1 + upper_epsilon(config)) & (advantages > 0)
    counted = batch.lengths >= (0 if _clips_sequences(batch) else 1)
    means = [_share(batch, flags) for flags in (low, high, low | high)]
    return [*means, *((shares, counted) for shares in batch.mean(torch.stack([low, high])))]


def _clips_sequences(batch: Batch) -> bool:
    return batch.config.importance_sampling_level == "sequence" and batch.advantages.ndim == 1


def _share(batch: Batch, flags: Tensor) -> _Measured:
    return _all(batch.mean(flags)) if _clips_sequences(batch) else (flags, batch.live)


def _sampler_metrics(policy: formulas.Policy, correction: formulas.Correction) -> list[_Measured]:
    """The results are in the order of `_SAMPLING_KEYS`."""
    batch = policy.batch
    assert batch.sampler_logprobs is not None
    old = policy.logprobs if batch.old_logprobs is None else batch.old_logprobs
    difference = formulas.gap_to_sampler(batch, old).abs(), batch.live & ~batch.sampler_logprobs.isnan()
    counted = torch.ones_like(correction.out_of_bounds) if corrects_sequences(batch.config) else batch.live
    bounded, raw = (correction.bounded, counted), (correction.raw, counted)
    return [difference, difference, bounded, bounded, bounded, raw, raw, raw, (correction.out_of_bounds, counted)]
