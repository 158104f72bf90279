"""The Triton log-prob function of TRL 1.14."""

from torch import Tensor

from grpo_ops.api.logprobs import selective_log_softmax


def logprobs_and_entropy(
    logits: Tensor, index: Tensor, temperature: float, row_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    mask = None if row_mask is None else row_mask != 0
    logprobs, entropy = selective_log_softmax(logits, index, mask=mask, temperature=temperature, return_entropy=True)
    return logprobs.float(), entropy.float()
