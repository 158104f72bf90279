"""Lets other libraries' kernels on logits take deferred logits.

Those kernels are autograd functions, and `Function.apply` skips `__torch_function__`, so they would build the logits in
full. We intercept their `apply`, and for deferred logits compute the same result with our ops. There are two:

- flash-attn's Triton cross-entropy, which verl, OpenRLHF and SkyRL call on a GPU
- the Triton log-prob function of TRL 1.14
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops._patches import intercept_apply
from grpo_ops.api.logprobs import selective_log_softmax
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.logits.state import is_plainly_deferred


@functools.cache
def install(on_fused_head: Callable[[list[object]], None]) -> None:
    """Intercepts the kernels. It imports none of their libraries, and changes nothing for ordinary tensors.

    `on_fused_head` sees the arguments of a kernel that takes a head's weight, and so goes around the head.
    """

    def watch(_: type, /, *args: Any, **kwargs: Any) -> Any:
        on_fused_head([*args, *kwargs.values()])
        return NotImplemented

    intercept_apply("flash_attn.ops.triton.cross_entropy", "CrossEntropyLoss", _for_deferred_logits(cross_entropy))
    intercept_apply(
        "trl.kernels.logprob_entropy", "_LogProbEntropyFunction", _for_deferred_logits(logprobs_and_entropy)
    )
    intercept_apply("trl.kernels.chunked_logprob", "ChunkedLogProbFunction", watch)


def _for_deferred_logits(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """`adapter` takes the arguments of the function's `forward` by name, and declines with `NotImplemented`."""

    def handle(function: type[torch.autograd.Function], /, *args: Any, **kwargs: Any) -> Any:
        if not (args and is_plainly_deferred(args[0])):
            return NotImplemented
        bound = inspect.signature(function.forward).bind(None, *args, **kwargs)
        bound.apply_defaults()
        named = dict(list(bound.arguments.items())[1:])
        # A release with an argument that the adapter does not know gets real logits, and the user a warning.
        return adapter(**named) if named.keys() <= inspect.signature(adapter).parameters.keys() else NotImplemented

    return handle


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,  # deferred logits have no memory to reuse
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> Any:
    """flash-attn's results: each row's loss with its z-loss, and the z-loss alone, which has no gradient."""
    is_split = process_group is not None and torch.distributed.get_world_size(process_group) > 1
    if is_split or precomputed_lse is not None or logits.ndim != 2 or not logit_scale > 0:
        return NotImplemented
    logits = logits.to(accumulator_dtype(logits.dtype))
    ignored = labels == ignore_index
    tokens = labels.long().masked_fill(ignored, 0)
    if (tokens // logits.shape[-1]).any():  # out of range: the kernel gives such a row no loss, but a gradient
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


def logprobs_and_entropy(
    logits: Tensor, index: Tensor, temperature: float, row_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    mask = None if row_mask is None else row_mask != 0
    logprobs, entropy = selective_log_softmax(logits, index, mask=mask, temperature=temperature, return_entropy=True)
    return logprobs.float(), entropy.float()
