"""A sweep that learns its tokens after it has run.

A trainer may take the entropy before the log-probs. The entropy's sweep has no tokens, but a log-prob is then only one
more dot product, `z[token] - logsumexp`. Its gradient needs the whole softmax, though, and a second sweep would double
the backward pass. So the first one also returns zeros that stand for the log-probs:

    swept = open_sweep(head, row_scale, strategy, targets, rows)  # swept.entropy is ready
    targets[rows] = tokens                                        # later
    logprobs = swept.logprobs + values                            # the values themselves have no gradient

Its backward pass reads `targets`, and takes the gradients of both results from the same GEMMs.
"""

from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import restore, save, without_autocast
from grpo_ops.kernels import statistics
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.statistics import Scores, Upstream
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.copies import originals_in, without_copies
from grpo_ops.ops.public import Statistics
from grpo_ops.ops.schema import teach_flop_counters
from grpo_ops.ops.strategy import SweepStrategy
from grpo_ops.ops.sweep import derivatives, kept_rows_of, sweep

NO_TARGET = -1
_TENSORS = "hidden", "weight", "bias"


def open_sweep(
    head: HeadArgs, row_scale: Tensor | None, strategy: SweepStrategy, targets: Tensor, rows: Tensor
) -> Statistics:
    """For `[n, H]` hidden states and a head with no adapter or fill. Their tokens will be `targets[rows]`."""
    teach_flop_counters()
    results = _OpenSweep.apply(head.hidden, head.weight, head.bias, head, row_scale, (targets, rows), strategy)
    return Statistics(*results)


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
        later: tuple[Tensor, Tensor],  # the targets and the rows. Autograd would forbid a write to a saved tensor.
        strategy: SweepStrategy,
    ) -> tuple[Tensor, ...]:
        originals = originals_in(head, None, None, row_scale)
        swept = sweep(head, None, None, row_scale, None, True, strategy.with_jacobian, strategy.kept_rows, originals)
        ctx.targets, ctx.rows = later
        ctx.settings = {name: value for name, value in vars(head).items() if name not in _TENSORS}
        save(ctx, [hidden, weight, bias, row_scale, originals, swept.scores, swept.stored, strategy.with_jacobian])
        return torch.zeros_like(swept.logprobs), swept.entropy, -swept.logprobs

    @staticmethod
    def backward(ctx: Any, by_targets: Tensor | None, by_entropy: Tensor | None, by_logsumexp: Tensor | None) -> Any:
        hidden, weight, bias, row_scale, originals, scores, stored, with_jacobian = restore(ctx)
        if by_targets is by_entropy is by_logsumexp is None:
            return (None,) * 7
        teach_flop_counters()
        head = HeadArgs(hidden, weight, bias, **ctx.settings)
        names = zip(_TENSORS, ctx.needs_input_grad, strict=False)
        trained = {name: head.tensors[name].dtype for name, needed in names if needed}
        stored = stored if with_jacobian else kept_rows_of(stored, without_copies(None, originals), None)
        with without_autocast(hidden.device):
            if by_targets is None or with_jacobian:
                # Without a target, a row's log-prob is -logsumexp, which is also what the Jacobian is of.
                by_logprobs = torch.zeros_like(scores[0]) if by_targets is None else by_targets
                upstream = Upstream(by_logprobs if by_logsumexp is None else by_logprobs - by_logsumexp, by_entropy)
                found = derivatives(head, None, row_scale, originals, scores, stored, trained, upstream)
            if by_targets is not None:
                # A row that got no token has no gradient either, and any token will do.
                kernel_head, tokens = head.for_kernels(), ctx.targets[ctx.rows].clamp(min=0)
                logits = logits_at(kernel_head, hidden, tokens)
                if with_jacobian:  # the rest is the gradient of the token's own logit
                    slope = by_targets * head.scale * (1 if row_scale is None else row_scale)
                    slope = slope if head.softcap is None else slope * kernel_head.cap_slope(logits)
                    slope = slope.masked_fill(by_targets == 0, 0)
                    found["hidden"].addcmul_(kernel_head.weight_rows(tokens), slope[:, None])
                else:
                    scores = statistics.with_targets(Scores(*scores), logits, row_scale).stack()
                    upstream = Upstream(by_targets, by_entropy, by_logsumexp)
                    found = derivatives(head, tokens, row_scale, originals, scores, stored, trained, upstream)
        return *(found[name].to(trained[name]) if name in trained else None for name in _TENSORS), *[None] * 4
