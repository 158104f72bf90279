"""All segments in one call of torch's FlashAttention kernel, on keys and values gathered at the key heads."""

from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops.kernels.attention.segments import Attended, Attention, AttentionGradients


class VarlenFlash:
    name = "flash"

    def forward(self, given: Attention) -> Attended:
        return Attended(*internals.varlen_flash(**_arguments(given)))

    def backward(self, given: Attention, result: Attended, upstream: Tensor) -> AttentionGradients:
        by_query, *by_copies = internals.varlen_flash_backward(upstream.contiguous(), *result, **_arguments(given))
        paths = given.segments.paths.to(upstream.device)
        sums = (
            torch.zeros(given.key.shape, dtype=torch.float32, device=each.device).index_add_(0, paths, each.float())
            for each in by_copies
        )
        return AttentionGradients(by_query, *sums)


def _arguments(given: Attention) -> dict[str, Any]:
    segments, device = given.segments, given.query.device
    paths, offsets = segments.paths.to(device), segments.offsets.to(device)
    return {
        "query": given.query.contiguous(),
        "key": given.key.index_select(0, paths),
        "value": given.value.index_select(0, paths),
        "cum_seq_q": offsets[0],
        "cum_seq_k": offsets[1],
        # At 1 it takes its path for decoding, which returns the log-sum-exps in another layout.
        "max_q": max(2, *(each.query_count for each in segments)),
        "max_k": max(each.key_count for each in segments),
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": given.scale,
        "window_size_left": -1 if given.window is None else given.window - 1,
        "window_size_right": 0,
    }
