"""From sums over the vocabulary to log-probs, entropies and their derivatives.

The target is never part of a sum. Most sampled tokens have p near 1, where z - logsumexp(z) and 1 - p cancel.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.route import Sums


def empty_sums(rows: Rows) -> Sums:
    zeros = torch.zeros_like(rows.target_logits)
    return Sums(torch.full_like(zeros, torch.finfo(zeros.dtype).min), zeros, zeros)


def merge(earlier: Sums, later: Sums) -> Sums:
    """Both sums at the shift of `later`, which is not the smaller."""
    gap = (earlier.shift - later.shift).clamp_(min=-1e4)
    decay = gap.exp()
    moment = torch.addcmul(later.moment, torch.addcmul(earlier.moment, earlier.total, gap), decay)
    return Sums(later.shift, torch.addcmul(later.total, earlier.total, decay), moment)


def merge_ranks(sums: Sums, head: Head) -> Sums:
    if head.shard is None:
        return sums
    parts = head.shard.gather(torch.stack([sums.shift, sums.total, sums.moment]))
    zeros = torch.zeros_like(sums.total)
    merged = Sums(torch.stack([part[0] for part in parts]).amax(0), zeros, zeros)
    for part in parts:
        merged = merge(Sums(*part), merged)
    return merged


@dataclass(frozen=True)
class Scores:
    """Each row's results, and what its gradient needs. All are `[n]`."""

    logprobs: Tensor  # -logsumexp for rows without a target
    entropy: Tensor
    logsumexp: Tensor
    target_logits: Tensor
    shift: Tensor
    offset: Tensor  # log p = z - shift + offset, for every token but the target
    log_target: Tensor  # log p of the target, -inf without one

    def stack(self) -> Tensor:
        return torch.stack([getattr(self, field.name) for field in fields(self)])

    def __getitem__(self, index: slice | Tensor) -> "Scores":
        return Scores(*(getattr(self, field.name)[index] for field in fields(self)))


SCORE_FIELDS = len(fields(Scores))


def finish(sums: Sums, rows: Rows, has_targets: bool) -> Scores:
    nothing_else = sums.total == 0
    total = sums.total.masked_fill(nothing_else, 1)
    log_total = total.log()
    target = rows.scaled(rows.target_logits) if has_targets else torch.full_like(total, -torch.inf)
    # An overflow at the target would otherwise read as certainty, and a gradient scaler would never see it.
    target = target.nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=-torch.inf)
    # Subtracting the two large numbers first keeps the digits of the small one.
    margin = (target - sums.shift).sub_(log_total)
    margin = torch.where(nothing_else, target + torch.inf, margin)
    log_target, log_others = logsigmoid(margin), logsigmoid(-margin)
    logsumexp = torch.where(margin > 0, target - log_target, sums.shift + (log_total - log_others))

    lowest = -1e4  # its exp is 0, and unlike -inf it can be multiplied by 0
    finite_target, log_others = log_target.clamp(min=lowest), log_others.clamp(min=lowest)
    entropy_of_others = (log_total - sums.moment / total).clamp_(min=0)
    entropy = log_others.exp() * (entropy_of_others - log_others) - finite_target.exp() * finite_target
    logprobs = log_target if has_targets else -logsumexp
    return Scores(logprobs, entropy, logsumexp, rows.target_logits, sums.shift, log_others - log_total, finite_target)


@dataclass(frozen=True)
class Upstream:
    """The gradients that arrive for each row's results. All are `[n]`."""

    logprobs: Tensor
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None

    def __getitem__(self, index: slice | Tensor) -> "Upstream":
        entropy, logsumexp = (None if part is None else part[index] for part in (self.entropy, self.logsumexp))
        return Upstream(self.logprobs[index], entropy, logsumexp)

    def nonzero(self) -> Tensor:
        parts = [part != 0 for part in (self.logprobs, self.entropy, self.logsumexp) if part is not None]
        return torch.stack(parts).any(0)


@dataclass(frozen=True)
class ProductGradient:
    """The gradient of each row's products: `target` at its target, and factor * tile elsewhere. All are `[n]`.

    The tile is `Keep.PROBABILITIES` at the row's shift. With an entropy gradient, `Route.differentiate` makes it.
    """

    target: Tensor
    factor: Tensor
    shift: Tensor
    constant: Tensor | None = None
    linear: Tensor | None = None

    def factor_at(self, shift: Tensor) -> Tensor:
        return self.factor * (shift - self.shift).exp_()


def product_gradient(scores: Scores, upstream: Upstream, rows: Rows, head: Head) -> ProductGradient:
    probability = scores.log_target.exp()
    target, others = upstream.logprobs * -scores.log_target.expm1(), -upstream.logprobs
    if upstream.logsumexp is not None:
        target, others = target + upstream.logsumexp * probability, others + upstream.logsumexp
    constant = linear = None
    if upstream.entropy is not None:
        target = target - upstream.entropy * probability * (scores.log_target + scores.entropy)
        constant, linear = others - upstream.entropy * (scores.offset + scores.entropy), -upstream.entropy
        # The size goes into the fp32 factor, so that a half-precision tile neither overflows nor underflows.
        others = (constant.abs() + linear.abs()).clamp_(min=torch.finfo(constant.dtype).tiny)
        constant, linear = constant / others, linear / others
    if head.softcap is not None:
        target = target * head.cap_slope(scores.target_logits)
    factor = rows.scaled(others * scores.offset.exp() * head.scale)
    return ProductGradient(rows.scaled(target * head.scale), factor, scores.shift, constant, linear)
