"""What `Rollouts` and the trainers do with a pass's logits: score its tokens, or take its part of the GRPO loss.

Both read each row's `values` by the names of `grpo_loss`'s arguments. The loss also needs `weights`, the result of
`token_weights` for the batch that the row came from, and then does not depend on which rows share a pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_ops.api.logprobs import prepare_targets
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import LossConfig
from grpo_ops.ops import public
from grpo_ops.ops.arguments import Targets
from grpo_ops.step.rows import Row, padded
from grpo_ops.step.runner import Part, PassResult, Results

KNOWN_LOGPROBS = "old_logprobs", "ref_logprobs", "sampler_logprobs"


@dataclass(frozen=True)
class Scoring:
    temperature: float  # of rows that have none for each token
    with_entropy: bool = True

    def temperature_of(self, part: Part) -> float | Tensor:
        given = part.values("temperature", 1)
        return self.temperature if given is None else given

    def _targets(self, part: Part, with_entropy: bool) -> tuple[Tensor, Targets]:
        settings = part.values("mask"), self.temperature_of(part), part.values("support", -1)
        return prepare_targets(part.logits, part.tokens, *settings, with_entropy)

    def scores(self, part: Part) -> PassResult:
        logprobs, entropy = public.selective_log_softmax(*self._targets(part, self.with_entropy))
        return PassResult(None, {"logprobs": logprobs, **({"entropy": entropy} if self.with_entropy else {})})

    def loss(self, config: LossConfig, part: Part) -> PassResult:
        advantages = part.values("advantages")
        assert advantages is not None
        batch = Batch(
            advantages,
            **{name: part.values(name) for name in KNOWN_LOGPROBS},
            cu_seqlens=None,
            num_tokens=None,
            accumulation_steps=1,
            group=None,
            config=config,
            weights=part.values("weights"),
        )
        out = public.grpo_loss(*self._targets(part, with_entropy=True), batch)
        return PassResult(out.loss, {"logprobs": out.logprobs, "entropy": out.entropy})


def assign(rows: Sequence[Row], **values: Tensor | None) -> None:
    """Gives each row its part of each `[B, T, ...]` tensor."""
    for name, whole in values.items():
        for row, part in zip(rows, whole.detach(), strict=True) if whole is not None else ():
            row.values[name] = part[: row.completion_length]


def assign_mask(rows: Sequence[Row], mask: Tensor) -> None:
    assign(rows, mask=mask)
    for row, first in zip(rows, ((mask != 0).cumsum(1) == 0).sum(1).tolist(), strict=True):
        row.first_scored = min(first, max(row.completion_length - 1, 0))


def assign_objective(rows: Sequence[Row], batch: Batch) -> None:
    known = {name: getattr(batch, name) for name in KNOWN_LOGPROBS}
    assign(rows, advantages=batch.spread_advantages.to(batch.dtype), weights=batch.weights, **known)


def rows_with(flags: Tensor) -> list[int]:
    """The indices of the rows of `[B, T]` flags in which any is set."""
    return flags.any(1).nonzero().flatten().tolist()


def collected(results: Results, name: str, rows: Iterable[int], like: Tensor, dtype: torch.dtype) -> Tensor:
    """One of the results of `Runner.run` in the `[B, T]` shape of `like`, with 0 for the rows that did not run."""
    nothing = like.new_zeros(0, dtype=dtype)
    parts = [results[row][name].to(nothing) if row in results else nothing for row in rows]
    return padded(parts, like.shape[1]) if parts else nothing.view(like.shape)
