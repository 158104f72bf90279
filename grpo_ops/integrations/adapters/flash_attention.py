"""flash-attn's Triton cross-entropy, which verl, OpenRLHF and SkyRL call on a GPU."""

from typing import Any

import torch
from torch import Tensor

from grpo_ops.api.logprobs import selective_log_softmax
from grpo_ops.kernels.head import accumulator_dtype


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,  # deferred logits have no memory to reuse
    process_group: Any = None,
) -> Any:
    """Each row's loss with its z-loss, and the z-loss alone, which has no gradient."""
    is_split = process_group is not None and torch.distributed.get_world_size(process_group) > 1
    if is_split or precomputed_lse is not None or logits.ndim != 2 or not logit_scale > 0:
        return NotImplemented
    logits, ignored = logits.to(accumulator_dtype(logits.dtype)), labels == ignore_index
    tokens = labels.long().masked_fill(ignored, 0)
    if (tokens // logits.shape[-1]).any():  # the kernel gives such a row no loss, but a gradient
        return NotImplemented
    logits = logits if logit_scale == 1 else logits * logit_scale
    # Without a mask, a later entropy of the same rows needs no sweep of its own.
    losses = -selective_log_softmax(logits, tokens)
    z_losses = torch.zeros_like(losses)
    if smoothing > 0:
        losses = losses.lerp(logits.logsumexp(-1) - logits.mean(-1), smoothing)
    if lse_square_scale != 0:
        z_losses = lse_square_scale * logits.logsumexp(-1).square()
        losses = losses + z_losses
    return losses.masked_fill(ignored, 0).float(), z_losses.detach().masked_fill(ignored, 0).float()
