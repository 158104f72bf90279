"""`defer_logits`, for trainers that hold hidden states."""

from typing import Any

from torch import Tensor

from grpo_ops import _validation as validation
from grpo_ops._settings import encode
from grpo_ops.deferred.traced import TracedLogits
from grpo_ops.kernels.options import KernelOptions, check_options
from grpo_ops.ops.arguments import product_dtype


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
    traced: Any = TracedLogits(hidden, weight, bias, scale, softcap, dtype, dtype, encode(options))
    return traced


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
