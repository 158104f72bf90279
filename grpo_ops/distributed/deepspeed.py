"""Recognises DeepSpeed's parameters and hooks. It goes by attributes and names, so that DeepSpeed is never imported."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from grpo_ops._patches import native_linear_instead

# The autograd functions that ZeRO stage 3 puts on each module's outputs and inputs.
HOOK_NODES = "PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward"


def is_partitioned(parameter: Tensor) -> bool:
    """Whether ZeRO stage 3 manages this parameter."""
    return hasattr(parameter, "ds_id")


def is_engine(module: object) -> bool:
    return any(_is_from_deepspeed(kind) and kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


@contextlib.contextmanager
def before_the_boundary(engine: Any) -> Iterator[None]:
    """Tells the engine that more backward passes follow before its step, whatever its own count of them says."""
    if not getattr(engine, "managed_gradient_accumulation", lambda: True)():  # then only `step` is a boundary
        yield
        return
    earlier = engine._is_gradient_accumulation_boundary
    engine.set_gradient_accumulation_boundary(False)
    try:
        yield
    finally:
        engine.set_gradient_accumulation_boundary(earlier)


def refuse_partitioned(weight: Tensor) -> None:
    if weight.ndim != 2 and is_partitioned(weight):
        raise ValueError(
            "weight is partitioned by ZeRO stage 3; expected [vocabulary, hidden size]. Use grpo_ops.compile(model), "
            "which runs the head inside the hooks that gather it."
        )


def trains_a_copy(parameter: Tensor) -> bool:
    """Whether ZeRO, at any stage, trains a copy of this parameter, so that the optimizer never sees it."""
    return parameter.requires_grad and (is_partitioned(parameter) or hasattr(parameter, "_hp_mapping"))


def without_zero_linear() -> contextlib.AbstractContextManager[None]:
    """Restores torch's `linear` while a head runs. ZeRO stage 3 replaces it with one that would build the logits."""
    return native_linear_instead(_is_from_deepspeed)


def guard_hook(hook: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """Makes a DeepSpeed hook on deferred logits raise if it would have scaled their gradient.

    DeepSpeed may average over micro-batches in a hook on the model's outputs. The ops send their gradients straight to
    the hidden states, past that hook, so they would silently be too large.
    """

    def guarded(gradient: Tensor | None) -> Tensor | None:
        if gradient is not None:
            return hook(gradient)
        if (scaled := hook(torch.ones((), device="cpu"))) is not None and scaled != 1:
            raise RuntimeError(
                "Under DeepSpeed with gradient accumulation, loss.backward() scales the gradient of the logits, and "
                "deferred logits have none. Call engine.backward(loss) instead."
            )
        return None

    return guarded if _is_from_deepspeed(hook) else hook


def _is_from_deepspeed(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("deepspeed.")
