"""DeepSpeed's habits, and its private names."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops._patches import native_linear_instead

# The autograd functions that ZeRO stage 3 puts on each module's outputs and inputs.
HOOK_NODES = "PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward"


def is_partitioned(parameter: Tensor) -> bool:
    """Whether ZeRO stage 3 holds it."""
    return hasattr(parameter, "ds_id")


def refuse_partitioned(weight: Tensor) -> None:
    if weight.ndim != 2 and is_partitioned(weight):
        raise ValueError(
            "weight is partitioned by ZeRO stage 3; expected [vocabulary, hidden size]. Use grpo_ops.compile(model), "
            "which runs the head inside the hooks that gather it."
        )


def trains_a_copy(parameter: Tensor) -> bool:
    """Whether any stage of ZeRO does, so that the optimizer never sees the parameter itself."""
    return parameter.requires_grad and (is_partitioned(parameter) or hasattr(parameter, "_hp_mapping"))


def _is_deepspeed_s(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("deepspeed.")


def without_zero_linear() -> contextlib.AbstractContextManager[None]:
    """For a head's forward: ZeRO stage 3's own `linear` would build the logits."""
    return native_linear_instead(_is_deepspeed_s)


def guard_hook(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """DeepSpeed may average over micro-batches in a hook on the model's outputs, which fused gradients go around."""

    def guarded(gradient: Tensor | None) -> Any:
        if gradient is not None:
            return hook(gradient)
        if (scaled := hook(torch.ones((), device="cpu"))) is not None and scaled != 1:
            raise RuntimeError(
                "Under DeepSpeed with gradient accumulation, loss.backward() scales the gradient of the logits, and "
                "deferred logits have none. Call engine.backward(loss) instead."
            )
        return None

    return guarded if _is_deepspeed_s(hook) else hook
