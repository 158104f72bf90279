"""`selective_log_softmax`, and the preparation of its arguments, which `grpo_loss` shares."""

from typing import Literal, overload

import torch
from torch import Tensor

from grpo_ops import _validation as validation
from grpo_ops._modes import refuse_forward_mode
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.ops import checks, public
from grpo_ops.ops.arguments import Targets


@overload
def selective_log_softmax(
    logits: Tensor,
    tokens: Tensor,
    *,
    mask: Tensor | None = ...,
    temperature: float | Tensor = ...,
    support: Tensor | None = ...,
    return_entropy: Literal[False] = ...,
) -> Tensor: ...


@overload
def selective_log_softmax(
    logits: Tensor,
    tokens: Tensor,
    *,
    mask: Tensor | None = ...,
    temperature: float | Tensor = ...,
    support: Tensor | None = ...,
    return_entropy: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def selective_log_softmax(
    logits: Tensor,
    tokens: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    support: Tensor | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_softmax(logits / temperature)` at `tokens`, in fp32 (fp64 for fp64 logits), and 0 where masked.

    Args:
        logits: `[..., V]`, deferred or ordinary.
        tokens: `[...]` ids. No shift is applied.
        mask: `[...]` of 0 and 1. Masked rows are never computed, and may hold anything.
        temperature: A positive number, or a tensor that broadcasts to `tokens`.
        support: `[..., K]` ids padded with -1: normalise over these and the token, as a top-k or top-p sampler did.
        return_entropy: Also return the entropy over the whole vocabulary. Both results are differentiable.
    """
    logits, targets = prepare_targets(logits, tokens, mask, temperature, support, bool(return_entropy))
    logprobs, entropy = public.selective_log_softmax(logits, targets)
    return (logprobs, entropy) if return_entropy else logprobs


def prepare_targets(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None,
    temperature: float | Tensor,
    support: Tensor | None,
    with_entropy: bool,
) -> tuple[Tensor, Targets]:
    """Checks the arguments, moves them to the logits' device, and turns the temperature into a scale for each row.

    The logits come back unchanged, unless the temperature requires grad: then they are divided by it.
    """
    validation.require_tensor("logits", logits, validation.FLOAT_DTYPES)
    validation.require_ids("tokens", tokens)
    validation.require_aligned(logits.shape, tokens)
    device, dtype = logits.device, accumulator_dtype(logits.dtype)
    mask = prepare_mask(mask, tokens.shape, device)
    if support is not None:
        validation.require_ids("support", support)
        if support.ndim != tokens.ndim + 1 or support.shape[:-1] != tokens.shape:
            raise ValueError(f"support has shape {tuple(support.shape)}; expected {tuple(tokens.shape)} and then K")
        support = support.to(device)

    row_scale = None
    if not isinstance(temperature, Tensor):
        validation.require_number("temperature", temperature, positive=True)
        if temperature != 1:
            row_scale = torch.full((), 1 / temperature, dtype=dtype, device=device).expand(tokens.shape)
        return logits, Targets(tokens.to(device), mask, row_scale, support, with_entropy)

    validation.require_tensor("temperature", temperature)
    if not validation.broadcasts_to(temperature.shape, tokens.shape):
        raise ValueError(
            f"temperature has shape {tuple(temperature.shape)}; expected one that broadcasts to {tuple(tokens.shape)}"
        )
    refuse_forward_mode(temperature)
    temperature = checks.check_temperature(temperature.to(device, dtype).expand(tokens.shape), mask)
    if mask is not None:
        temperature = temperature.masked_fill(mask == 0, 1)
    if temperature.requires_grad:  # the ops have no derivative for their row scale
        logits = logits.to(dtype) / temperature[..., None]
    else:
        row_scale = temperature.reciprocal()
    return logits, Targets(tokens.to(device), mask, row_scale, support, with_entropy)


def prepare_mask(mask: Tensor | None, shape: torch.Size, device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    validation.require_tensor("mask", mask)
    validation.require_shape("mask", mask, shape, "one entry per token")
    return mask.detach().to(device)
