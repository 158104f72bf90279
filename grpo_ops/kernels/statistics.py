"""Turns each row's sums over the vocabulary into its log-prob and entropy, and their derivatives into coefficients.

Below, z is a logit times the row's scale. The sums are of exp(z - shift), where the shift keeps exp in range.

The sums leave the target out, because most sampled tokens have a probability p near 1. There z - logsumexp(z) and
1 - p both cancel: in fp32, p = 1 - 1e-9 would get a log-prob of 0 and no gradient. With the other tokens summed apart,

    log p = logsigmoid(z[target] - logsumexp(z[others]))

keeps its digits, and so does 1 - p = -expm1(log p).
"""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.route import Sums

_VANISHING = -1e4  # its exp is 0, and unlike -inf it can be multiplied by 0


def empty_sums(rows: Rows) -> Sums:
    zeros = torch.zeros_like(rows.target_logits)
    return Sums(torch.full_like(zeros, torch.finfo(zeros.dtype).min), zeros, zeros)


def merge(earlier: Sums, later: Sums) -> tuple[Sums, Tensor]:
    """Adds two sums at the shift of `later`, which is never lower. Also returns the factor applied to `earlier`."""
    gap = (earlier.shift - later.shift).clamp_(min=_VANISHING)
    decay = gap.exp()
    moment = torch.addcmul(later.moment, torch.addcmul(earlier.moment, earlier.total, gap), decay)
    return Sums(later.shift, torch.addcmul(later.total, earlier.total, decay), moment), decay


def merge_ranks(sums: Sums, head: Head) -> Sums:
    """Adds up the sums of all ranks that split the vocabulary, in the same order on each."""
    if head.shard is None:
        return sums
    parts = head.shard.gather(torch.stack([sums.shift, sums.total, sums.moment]))
    zeros = torch.zeros_like(sums.total)
    merged = Sums(torch.stack([part[0] for part in parts]).amax(0), zeros, zeros)
    for part in parts:
        merged, _ = merge(Sums(*part), merged)
    return merged


@dataclass(frozen=True)
class Scores:
    """Each row's results, and what its gradient needs. All are `[n]`."""

    logprobs: Tensor  # -logsumexp for rows without a target
    entropy: Tensor
    logsumexp: Tensor
    target_logits: Tensor
    shift: Tensor
    offset: Tensor  # turns a shifted logit into a log-prob: log p = (z - shift) + offset
    log_target: Tensor  # log p of the target, -inf without one

    def stack(self) -> Tensor:
        return torch.stack([getattr(self, field.name) for field in fields(self)])

    def __getitem__(self, index: slice | Tensor) -> "Scores":
        return Scores(*(getattr(self, field.name)[index] for field in fields(self)))


SCORE_FIELDS = len(fields(Scores))


def finish(sums: Sums, rows: Rows, has_targets: bool) -> Scores:
    """Computes the scores, taking each row as a choice between its target and the rest, and then among the rest."""
    log_total = sums.total.log()  # -inf where the target is the only token left
    target = rows.scaled(rows.target_logits) if has_targets else torch.full_like(log_total, -torch.inf)
    # An overflow at the target would otherwise read as certainty, and a gradient scaler would never see it.
    target = target.nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=-torch.inf)
    logsumexp = torch.logaddexp(target, sums.shift + log_total)

    log_odds = log_total.new_empty((2, len(rows)))  # of the target, and of the others
    # Subtracting the two large numbers first keeps the digits of the small one.
    torch.neg(torch.sub(target, sums.shift, out=log_odds[0]).sub_(log_total), out=log_odds[1])
    logs = logsigmoid(log_odds)
    finite = logs.clamp(min=_VANISHING)
    log_target, log_others = finite
    p_target, p_others = finite.exp()
    log_total = log_total.nan_to_num_(nan=torch.nan, neginf=0)
    # entropy = p_others * (entropy among the others - log p_others) - p_target * log p_target
    among_others = torch.addcdiv(log_total, sums.moment, sums.total, value=-1).nan_to_num_().clamp_(min=0)
    entropy = among_others.sub_(log_others).mul_(p_others).addcmul_(p_target, log_target, value=-1)
    logprobs = logs[0] if has_targets else -logsumexp
    return Scores(logprobs, entropy, logsumexp, rows.target_logits, sums.shift, log_others - log_total, log_target)


def with_targets(scores: Scores, target_logits: Tensor, row_scale: Tensor | None) -> Scores:
    """Fills in the targets' log-probs for rows that were swept before their targets were known."""
    logprobs = late_logprobs(target_logits, row_scale, scores.logsumexp)
    return replace(scores, logprobs=logprobs, target_logits=target_logits, log_target=logprobs.clamp(min=_VANISHING))


def late_logprobs(target_logits: Tensor, row_scale: Tensor | None, logsumexp: Tensor) -> Tensor:
    """Returns z - logsumexp, for sums that include the target. Unlike `finish`, it cancels where p is near 1."""
    return ((target_logits if row_scale is None else target_logits * row_scale) - logsumexp).clamp_(max=0)


@dataclass(frozen=True)
class Upstream:
    """The derivatives of the loss with respect to each row's results. All are `[n]`."""

    by_logprobs: Tensor
    by_entropy: Tensor | None = None
    by_logsumexp: Tensor | None = None

    def __getitem__(self, index: slice | Tensor) -> "Upstream":
        others = (None if part is None else part[index] for part in (self.by_entropy, self.by_logsumexp))
        return Upstream(self.by_logprobs[index], *others)

    def nonzero(self) -> Tensor:
        """Returns `[n]` flags: whether any of a row's derivatives is not zero."""
        return torch.stack([part != 0 for part in vars(self).values() if part is not None]).any(0)


@dataclass(frozen=True)
class ProductGradient:
    """The gradient with respect to each row's products, as `[n]` coefficients of a tile that can enter a GEMM as it is.

    At the row's target it is `target`. At every other column it is `factor` times the tile, which holds exp(x) with
    x = z - `shift`. With an entropy gradient the tile holds exp(x) * (`constant` + `linear` * x) instead.
    """

    target: Tensor
    factor: Tensor
    shift: Tensor
    constant: Tensor | None = None
    linear: Tensor | None = None

    def factor_at(self, shift: Tensor) -> Tensor:
        """Returns `factor` for a tile whose probabilities are relative to another shift."""
        return self.factor if shift is self.shift else self.factor * (shift - self.shift).exp_()


def logprob_gradient(scores: Scores, rows: Rows, head: Head) -> ProductGradient:
    """`product_gradient` for an upstream derivative of 1 at the log-probs: 1 - p at the target, and -p elsewhere."""
    return _through_tail(scores.log_target.expm1(), scores.offset.exp(), -head.scale, scores, rows, head)


def product_gradient(scores: Scores, upstream: Upstream, rows: Rows, head: Head) -> ProductGradient:
    """Applies the chain rule from the scores to the products.

    With p a token's probability, the derivatives with respect to its z are:

        log-prob     1 - p if it is the target, else -p
        logsumexp    p
        entropy      -p * (log p + entropy)
    """
    others = -upstream.by_logprobs  # what multiplies p at every token but the target
    target = others * scores.log_target.expm1()
    if upstream.by_logsumexp is not None:
        target = target + upstream.by_logsumexp * scores.log_target.exp()
        others = others + upstream.by_logsumexp
    constant = linear = None
    if upstream.by_entropy is not None:
        target = target - upstream.by_entropy * scores.log_target.exp() * (scores.log_target + scores.entropy)
        constant = others - upstream.by_entropy * (scores.offset + scores.entropy)
        linear = -upstream.by_entropy
        # Their magnitude goes into the fp32 factor, so that a half-precision tile neither overflows nor underflows.
        others = (constant.abs() + linear.abs()).clamp_(min=torch.finfo(constant.dtype).tiny)
        constant, linear = constant / others, linear / others
    gradient = _through_tail(target, others * scores.offset.exp(), head.scale, scores, rows, head)
    return replace(gradient, constant=constant, linear=linear)


def _through_tail(
    target: Tensor, factor: Tensor, scale: float, scores: Scores, rows: Rows, head: Head
) -> ProductGradient:
    """Takes derivatives with respect to z back through the scales, and the target's through the softcap too.

    A tile already holds the softcap's slope at the other columns.
    """
    if head.softcap is not None:
        target = target * head.cap_slope(scores.target_logits)
    if rows.row_scale is None and scale == 1:
        return ProductGradient(target, factor, scores.shift)
    slope: Tensor | float = scale
    if rows.row_scale is not None:
        slope = rows.row_scale if scale == 1 else rows.row_scale * scale
    return ProductGradient(target * slope, factor * slope, scores.shift)
