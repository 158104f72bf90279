"""`defer_logits`, for trainers that hold hidden states."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _validation as validation
from grpo_ops._settings import decode, encode
from grpo_ops.deferred.roots import Policy, Root
from grpo_ops.deferred.tensor import DeferredLogits, from_root
from grpo_ops.deferred.traced import TracedLogits, apply_tail
from grpo_ops.kernels.options import KernelOptions, check_options
from grpo_ops.kernels.shard import Shard
from grpo_ops.ops.arguments import product_dtype
from grpo_ops.passes import steps
from grpo_ops.passes.graph import Role


def defer_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    options: KernelOptions | None = None,
) -> Tensor:
    """Deferred `z = scale * linear(hidden, weight, bias)`, then `softcap * tanh(z / softcap)`.

    `hidden` is `[..., H]`, `weight` `[V, H]` and `bias` `[V]`. The product runs in the autocast dtype if autocast is
    on now, else in the dtype that `hidden` and `weight` promote to.
    """
    _check(hidden, weight, bias)
    validation.require_number("scale", scale, positive=False)
    if softcap is not None:
        validation.require_number("softcap", softcap, positive=True)
    check_options(options)
    dtype = product_dtype(hidden, weight)
    if torch.compiler.is_dynamo_compiling():
        traced: Any = TracedLogits(
            hidden.to(weight.device), weight, bias, scale, softcap, dtype, dtype, encode(options)
        )
        return traced
    logits = defer_linear(hidden.to(weight.device), weight, bias, encode(options), Policy())
    return apply_tail(logits, float(scale), None if softcap is None else float(softcap)).to(hidden.device)


def defer_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: str, policy: Policy, shard: str = ""
) -> DeferredLogits:
    dtype, hidden = product_dtype(hidden, weight), _pin(hidden)
    parameters = [_pin(tensor) for tensor in (weight, bias) if tensor is not None]
    width = decode(Shard, shard).vocabulary_size if shard else weight.shape[0]
    args = hidden, parameters[0], None if bias is None else parameters[1], dtype, shard, options
    roles = [Role.ROW, *[Role.SHARED] * 5]
    return from_root(Root(hidden, parameters, width, policy), steps.linear, roles, args, _like(hidden, width, dtype))


def defer_opaque(
    head: Callable[..., Tensor], hidden: Tensor, parameters: list[Tensor], sample: Tensor, options: str, policy: Policy
) -> DeferredLogits:
    """Defers `head(hidden, *parameters)`, of which `sample` is any one row."""
    hidden, parameters, width = _pin(hidden), [_pin(tensor) for tensor in parameters], sample.shape[-1]
    roles = [Role.SHARED, Role.ROW, *[Role.SHARED] * (1 + len(parameters))]
    args, like = (head, hidden, options, *parameters), _like(hidden, width, sample.dtype)
    return from_root(Root(hidden, parameters, width, policy), steps.opaque_head, roles, args, like)


def _pin(tensor: Tensor) -> Tensor:
    """The tensor as it is now, whatever later happens to its `.data` or `requires_grad`."""
    return torch.ops.aten.alias(tensor) if tensor.requires_grad and torch.is_grad_enabled() else tensor.detach()


def _like(hidden: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return torch.empty((*hidden.shape[:-1], width), dtype=dtype, device="meta")


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    validation.require_tensor("hidden", hidden, validation.FLOAT_DTYPES)
    validation.require_tensor("weight", weight, validation.FLOAT_DTYPES)
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected [vocabulary, hidden size]")
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}; expected [..., {weight.shape[1]}] for weight {tuple(weight.shape)}"
        )
    if bias is not None:
        validation.require_tensor("bias", bias, validation.FLOAT_DTYPES)
        validation.require_shape("bias", bias, weight.shape[:1], "one entry per row of weight")
        if bias.device != weight.device:
            raise ValueError(f"bias is on {bias.device}; expected the device of weight, {weight.device}")
