"""KL and Jensen-Shannon divergences between rows of logits, with closed-form gradients.

p is the student's distribution, q the teacher's, and d = log p - log q is the gap. Late in training d is tiny. The
rounding of either logsumexp shifts every d of a row by about 1e-7, which can be as large as the textbook sum(p * d).
So each form here is a sum of terms that are second order in d, in which such a shift cancels. For the reverse KL:

    sum(p * d) - sum(p - q)     # the second sum is 0, except for that same shift
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _validation as validation

KINDS = "reverse_kl", "forward_kl", "jsd"
_LOG2_E = math.log2(math.e)
_FAR = 1e30  # stands for an infinite gap, and unlike one can be multiplied by 0
_JSD_GAP = 30.0  # beyond it, one side's share of the mixture is below rounding


def check_divergence(
    student: Sequence[int], teacher: Sequence[int], kind: str, mix: float, temperature: float, reduction: str
) -> None:
    """Checks the arguments of `divergence`. `student` and `teacher` are the shapes of the logits."""
    validation.require_vocabulary("teacher", teacher, student)
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}; expected one of {', '.join(KINDS)}")
    validation.require_number("mix", mix, positive=False)
    if not 0 < mix < 1:
        raise ValueError(f"mix is {mix}; expected a number strictly between 0 and 1. For the ends, use the KL kinds.")
    validation.require_number("temperature", temperature, positive=True)
    validation.require_reduction(reduction)


def divergence_of_rows(logits: Tensor, teacher: Tensor, kind: str, mix: float, temperature: float) -> Tensor:
    dtype = torch.float64 if torch.float64 in (logits.dtype, teacher.dtype) else torch.float32
    logits, teacher = logits.to(dtype), teacher.detach().to(dtype)
    if temperature != 1:
        logits, teacher = logits / temperature, teacher / temperature
    if logits.requires_grad and torch.is_grad_enabled():
        return _Divergence.apply(logits, teacher, kind, mix)
    return _value_and_gradient(logits, teacher, kind, mix)[0]


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher: Tensor, kind: str, mix: float) -> Tensor:
        value, gradient = _value_and_gradient(logits, teacher, kind, mix)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * upstream[:, None], None, None, None


def _value_and_gradient(logits: Tensor, teacher: Tensor, kind: str, mix: float) -> tuple[Tensor, Tensor]:
    """Returns the `[n]` divergences and their `[n, V]` gradient. It works in place, to make few `[n, V]` tensors."""
    log_p, log_q = logits.log_softmax(-1), teacher.log_softmax(-1)
    gap = (log_p - log_q).nan_to_num_(0, _FAR, -_FAR)  # an id that both ban has no gap; NaN still reaches p or q
    p, q = log_p.mul_(_LOG2_E).exp2_(), log_q.mul_(_LOG2_E).exp2_()  # half the time of exp on a CPU

    if kind == "jsd":
        over_mixture = gap.clamp_(-_JSD_GAP, _JSD_GAP).neg().expm1_().mul_(mix).log1p_().neg_()  # log(p / mixture)
        value = gap.sub_(over_mixture).mul_(q).mul_(-mix).addcmul_(over_mixture, p, value=1 - mix).sum(-1)
        # Where the teacher has no mass the ratio is at its largest, and the gradient must be 0 and not its rounding.
        terms = over_mixture.sub_(over_mixture.amax(-1, keepdim=True)).mul_(p)
        return value, _centred_(_centred_(terms, p), p).mul_(1 - mix)

    is_reverse = kind == "reverse_kl"
    is_infinite = gap.amax(-1) == _FAR if is_reverse else gap.amin(-1) == -_FAR
    difference = gap.abs().neg_().expm1_().copysign_(gap)
    terms = gap.mul_(p if is_reverse else q)
    difference.mul_(q.clamp_(min=p))  # p - q, without the cancellation. It sums to 0, but for the shift.
    shift, total = difference.sum(-1, keepdim=True), terms.sum(-1, keepdim=True)
    value = (total - shift if is_reverse else shift - total)[:, 0].clamp(min=0).masked_fill(is_infinite, torch.inf)
    if is_reverse:
        return value, _centred_(terms.addcmul_(p, total, value=-1), p)
    return value, difference.addcmul_(p, shift, value=-1)


def _centred_(gradient: Tensor, p: Tensor) -> Tensor:
    """Makes each row sum to 0. A second call removes the rounding that swamps a nearly certain token's entry."""
    return gradient.addcmul_(p, gradient.sum(-1, keepdim=True), value=-1)
