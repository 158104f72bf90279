"""Attention on CUDA: tree attention through FlashAttention, and SDPA kept to the kernels that suit a tree.

`VarlenFlash` runs all segments in one call of torch's variable-length FlashAttention kernel. Each segment is a sequence
whose keys and values are copied from its path, without repeating them for grouped query heads.

`tiled_sdpa` keeps SDPA away from cuDNN, and where it can from the math kernel, which builds all scores. cuDNN makes a
plan for each shape, and every tree has another shape. With a mask it can also give NaN gradients on an H100
(pytorch/pytorch#196678).
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from grpo_ops import _torch_internals as internals
from grpo_ops.kernels.attention.segments import Attended, Attention, AttentionGradients

_switch = threading.RLock()  # `sdpa_kernel` switches kernels for the whole process, not for one thread


def has_flash(device: torch.device, dtype: torch.dtype | None) -> bool:
    return (
        device.type == "cuda"
        and dtype in (torch.bfloat16, torch.float16)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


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
        # At 1 the kernel takes its path for decoding, which returns the log-sum-exps in another layout.
        "max_q": max(2, *(each.query_count for each in segments)),
        "max_k": max(each.key_count for each in segments),
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": given.scale,
        "window_size_left": -1 if given.window is None else given.window - 1,
        "window_size_right": 0,
    }


def tiled_sdpa(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """`scaled_dot_product_attention`, on CUDA with a kernel that works in tiles."""
    attend = torch.nn.functional.scaled_dot_product_attention
    if not query.is_cuda:
        return attend(query, key, value, attn_mask, *args, **kwargs)
    if kwargs.pop("enable_gqa", False):  # up to torch 2.13, only flash and the math kernel take grouped heads
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    with _switch, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return attend(query, key, value, attn_mask, *args, **kwargs)


class _TiledSdpa(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_sdpa = function is torch.nn.functional.scaled_dot_product_attention
        return (tiled_sdpa if is_sdpa else function)(*args, **kwargs or {})


def with_tiled_sdpa(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Sends this thread's calls of SDPA, such as the model's own, to `tiled_sdpa`."""
    return _TiledSdpa() if device.type == "cuda" else contextlib.nullcontext()
