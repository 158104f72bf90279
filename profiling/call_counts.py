"""Counts what one call would ask of a GPU, by running the library on CPU tensors that say they are not.

The Triton kernels and the matrix products are counted and skipped, so the call's results mean nothing.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import grpo_ops
from grpo_ops.kernels import products
from grpo_ops.kernels.triton import routes, runtime, tuning
from grpo_ops.ops import arguments

ROUTES = {"triton_gemm": routes.GemmRoute, "triton_rows": routes.RowsRoute}
CALLS = (
    "grpo_loss, frozen head",
    "grpo_loss, trainable head",
    "selective_log_softmax, no gradient",
    "selective_log_softmax, frozen head",
    "selective_log_softmax, trainable head",
)
_HIDDEN_SIZE = 16  # no count depends on it, once FLOPs are in units of one product
_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


@dataclass
class Counts:
    flops: int = 0
    triton: int = 0
    blas: int = 0
    others: int = 0  # PyTorch operations that are neither views nor allocations
    synchronisations: int = 0


class _Counter(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(type(value).__name__ == "DeferredLogits" for value in args):
            return NotImplemented
        if function.namespace == "grpo_ops":
            with self:  # look inside
                return function.redispatch(torch._C.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = function(*args, **kwargs)
        if function.namespace == "aten":
            self.counts.synchronisations += _waits(function, args)
            on_meta = isinstance(result, Tensor) and result.is_meta
            self.counts.others += not (function.is_view or "empty" in function.__name__ or on_meta)
        return result


def _waits(function: Any, args: Any) -> bool:
    name = function.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    # `lift_fresh` is `torch.tensor`, whose copy to a device blocks.
    return name == "lift_fresh" or any(tag in function.tags for tag in _WAITS)


@contextlib.contextmanager
def counting(route: str) -> Iterator[Counts]:
    counts, tolist = Counts(), Tensor.tolist

    def launch(kernel: Any, programs: int, device: torch.device, *values: Any, **constants: Any) -> None:
        counts.triton += 1
        if "SIZE" in constants:
            counts.flops += 2 * values[0].numel() * len(values[1])

    def multiply(out: Tensor, left: Tensor, right: Tensor, add: bool) -> Tensor:
        counts.blas += 1
        counts.flops += 2 * left.numel() * right.shape[1]
        return out

    def read(tensor: Tensor) -> Any:
        counts.synchronisations += 1
        return tolist(tensor)

    replacements = [
        (Tensor, "is_cpu", False),
        (Tensor, "tolist", read),
        (arguments, "choose_route", lambda *_: ROUTES[route]()),
        (runtime, "launch", launch),
        (runtime, "target_of", lambda _: runtime.Target("cuda", 90, 227 * 1024)),
        (tuning, "_should_time", lambda _: False),
        (products, "multiplies_into_fp32", lambda *_: True),
        (products, "_mixed_product", multiply),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(_Counter(counts))
        yield counts


def prepare_call(call: str, options: grpo_ops.KernelOptions, rows: int, width: int, device: Any) -> Callable[[], None]:
    """Forward and backward of one of `CALLS`, in bf16, with a mask, a temperature and old log-probs."""
    with torch.device(device):
        hidden = torch.randn(8, rows // 8, _HIDDEN_SIZE, dtype=torch.bfloat16, requires_grad="no gradient" not in call)
        weight = torch.randn(width, _HIDDEN_SIZE, dtype=torch.bfloat16, requires_grad="trainable" in call)
        tokens, advantages = torch.randint(width, hidden.shape[:2]), torch.ones(8)
        old_logprobs = torch.full(tokens.shape, -math.log(width))
        settings = {"mask": torch.ones_like(tokens), "temperature": 0.7}

    def run() -> None:
        logits = grpo_ops.defer_logits(hidden, weight, options=options)
        if call.startswith("grpo_loss"):
            value = grpo_ops.grpo_loss(logits, tokens, advantages, old_logprobs=old_logprobs, **settings).loss
        else:
            value = grpo_ops.selective_log_softmax(logits, tokens, **settings).sum()
        if value.requires_grad:
            value.backward()

    return run


def count_call(call: str, route: str, rows: int, width: int, row_tile: int | None = None) -> tuple[float, Counts]:
    """The call's FLOPs in units of one product with the head, and its counts."""
    options = grpo_ops.KernelOptions(row_tile=row_tile, workspace_bytes=2**30)  # a device's default
    run = prepare_call(call, options, rows, width, "cpu")
    with counting(route) as counts:
        run()
    return counts.flops / (2 * rows * width * _HIDDEN_SIZE), counts
