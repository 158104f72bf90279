"""`LossOutput`. It stays in this module, because `torch.load`'s allow-lists know a class by its path."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LossOutput:
    """The result of `grpo_loss`. Only `loss` carries gradient.

    Attributes:
        loss: The scalar to call `backward` on, already divided for accumulation.
        logprobs: Each token's log-prob, 0 where masked.
        entropy: Each token's entropy, 0 where masked; None if it was not asked for.
        metrics: Scalars under TRL's keys, for this call alone.
        counts: For each metric, how many values it covers: weight means by it across ranks, and skip it where 0.
    """

    loss: Tensor
    logprobs: Tensor
    entropy: Tensor | None
    metrics: dict[str, Tensor]
    counts: dict[str, Tensor]
