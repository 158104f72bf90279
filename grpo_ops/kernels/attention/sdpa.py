"""Keeps SDPA on CUDA away from cuDNN, and from the math kernel, which builds all scores.

cuDNN makes a plan for each shape, and each tree has its own. With a mask it can also give NaN gradients on an H100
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

_switch = threading.RLock()  # the choice of kernels is one for the whole process


def has_flash(device: torch.device, dtype: torch.dtype | None) -> bool:
    return (
        device.type == "cuda"
        and dtype in (torch.bfloat16, torch.float16)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def tiled_sdpa(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Takes the arguments of `scaled_dot_product_attention`."""
    attend = torch.nn.functional.scaled_dot_product_attention
    if not query.is_cuda:
        return attend(query, key, value, attn_mask, *args, **kwargs)
    if kwargs.pop("enable_gqa", False):  # up to torch 2.13, only flash and the math kernel take grouped heads
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    with _switch, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return attend(query, key, value, attn_mask, *args, **kwargs)


class _TiledSdpa(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_sdpa = function is torch.nn.functional.scaled_dot_product_attention
        return (tiled_sdpa if is_sdpa else function)(*args, **kwargs or {})


def with_tiled_sdpa(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The model's own calls of SDPA, in this thread, go to `tiled_sdpa`."""
    return _TiledSdpa() if device.type == "cuda" else contextlib.nullcontext()
