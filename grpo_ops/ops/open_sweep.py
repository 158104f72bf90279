"""A sweep whose rows get their targets later, one each. One backward sweep then serves all of their consumers."""

from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import restore, save, without_autocast
from grpo_ops.kernels import statistics
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.statistics import Scores, Upstream
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.public import Statistics
from grpo_ops.ops.schema import teach_flop_counters
from grpo_ops.ops.strategy import SweepStrategy, choose_strategy
from grpo_ops.ops.sweep import derivatives, kept_rows_of, sweep

UNCLAIMED = -1
_TENSORS = "hidden", "weight", "bias"


def open_sweep(head: HeadArgs, row_scale: Tensor | None, tokens: Tensor, with_jacobian: bool) -> Statistics:
    """For `[n, H]` rows of a whole head with no adapter or fill.

    The log-probs are zeros, which stand for those at whatever `tokens`, `[n]`, holds by the backward pass.
    """
    teach_flop_counters()
    strategy = choose_strategy(head, trains_logprobs_alone=with_jacobian)
    return Statistics(*_OpenSweep.apply(head.hidden, head.weight, head.bias, head, row_scale, tokens, strategy))


def logits_at(head: Head, hidden: Tensor, tokens: Tensor) -> Tensor:
    return head.finish_(head.products_at(hidden.to(head.dtype), tokens))


class _OpenSweep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: HeadArgs,
        row_scale: Tensor | None,
        tokens: Tensor,
        strategy: SweepStrategy,
    ) -> tuple[Tensor, ...]:
        swept = sweep(head, None, None, row_scale, None, True, strategy.with_jacobian, strategy.kept_rows)
        ctx.tokens, ctx.settings = tokens, {name: value for name, value in vars(head).items() if name not in _TENSORS}
        save(ctx, [hidden, weight, bias, row_scale, swept.scores, swept.stored, strategy.with_jacobian])
        return torch.zeros_like(swept.logprobs), swept.entropy, -swept.logprobs

    @staticmethod
    def backward(ctx: Any, by_targets: Tensor | None, by_entropy: Tensor | None, by_logsumexp: Tensor | None) -> Any:
        hidden, weight, bias, row_scale, scores, stored, with_jacobian = restore(ctx)
        if by_targets is by_entropy is by_logsumexp is None:
            return (None,) * 7
        teach_flop_counters()
        head = HeadArgs(hidden, weight, bias, **ctx.settings)
        names = zip(_TENSORS, ctx.needs_input_grad, strict=False)
        trained = {name: head.tensors[name].dtype for name, needed in names if needed}
        stored = stored if with_jacobian else kept_rows_of(stored, None, None)
        # Without a target, a row's log-prob is -logsumexp.
        by_logprobs = torch.zeros_like(scores[0]) if by_targets is None else by_targets
        untargeted = Upstream(by_logprobs if by_logsumexp is None else by_logprobs - by_logsumexp, by_entropy)
        with without_autocast(hidden.device):
            if by_targets is None:
                found = derivatives(head, None, row_scale, scores, stored, trained, untargeted)
            else:
                # Where none was asked for there is no gradient, and any token will do.
                plain, tokens = head.for_kernels(), ctx.tokens.clamp(min=0)
                late = statistics.with_targets(Scores(*scores), logits_at(plain, hidden, tokens), row_scale)
                if with_jacobian:
                    found = derivatives(head, None, row_scale, scores, stored, trained, untargeted)
                    slope = by_targets * head.scale * (1 if row_scale is None else row_scale)
                    slope = slope if head.softcap is None else slope * plain.cap_slope(late.target_logits)
                    found["hidden"].addcmul_(plain.weight_rows(tokens), slope.masked_fill(by_targets == 0, 0)[:, None])
                else:
                    upstream = Upstream(by_targets, by_entropy, by_logsumexp)
                    found = derivatives(head, tokens, row_scale, late.stack(), stored, trained, upstream)
        return *(found[name].to(trained[name]) if name in trained else None for name in _TENSORS), *[None] * 4
