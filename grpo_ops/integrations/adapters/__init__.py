"""Other libraries' autograd functions on logits. `Function.apply` skips `__torch_function__`, and would build them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from grpo_ops._patches import intercept_apply
from grpo_ops.deferred.state import is_plainly_deferred
from grpo_ops.integrations.adapters import flash_attention, trl_kernels

__all__ = ["install"]


@functools.cache
def install(on_fused_head: Callable[[list[Any]], None]) -> None:
    """Imports none of those libraries, and changes nothing for ordinary tensors.

    `on_fused_head` sees the arguments of a kernel that takes a head's weight, and so goes around the head.
    """

    def watch(_: type, /, *args: Any, **kwargs: Any) -> Any:
        on_fused_head([*args, *kwargs.values()])
        return NotImplemented

    intercept_apply(
        "flash_attn.ops.triton.cross_entropy", "CrossEntropyLoss", _for_deferred_logits(flash_attention.cross_entropy)
    )
    intercept_apply(
        "trl.kernels.logprob_entropy", "_LogProbEntropyFunction", _for_deferred_logits(trl_kernels.logprobs_and_entropy)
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
