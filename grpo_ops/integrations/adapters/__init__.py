"""Other libraries' autograd functions on logits. `Function.apply` skips `__torch_function__`, and would build them."""

import functools
from collections.abc import Callable
from typing import Any

from grpo_ops.integrations.adapters import flash_attention, trl_kernels
from grpo_ops.integrations.adapters.hooking import for_deferred_logits, put_in_front

__all__ = ["install"]


@functools.cache
def install(on_fused_head: Callable[[list[Any]], None]) -> None:
    """Imports none of those libraries, and changes nothing for ordinary tensors.

    `on_fused_head` sees the arguments of a kernel that takes a head's weight, and so goes around the head.
    """

    def watch(_: type, /, *args: Any, **kwargs: Any) -> Any:
        on_fused_head([*args, *kwargs.values()])
        return NotImplemented

    put_in_front(
        "flash_attn.ops.triton.cross_entropy", "CrossEntropyLoss", for_deferred_logits(flash_attention.cross_entropy)
    )
    put_in_front(
        "trl.kernels.logprob_entropy", "_LogProbEntropyFunction", for_deferred_logits(trl_kernels.logprobs_and_entropy)
    )
    put_in_front("trl.kernels.chunked_logprob", "ChunkedLogProbFunction", watch)
