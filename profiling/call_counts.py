"""Counts what one call would ask of a GPU, by running the library on CPU tensors that say they are not.

The Triton kernels and the matrix products are counted and skipped, so the call's results mean nothing.
`python -m profiling.call_counts` writes results/call_counts.md.
"""

import argparse
import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import grpo_ops
from grpo_ops.kernels import dense, gemms, head
from grpo_ops.kernels.triton import runtime, triton_routes
from grpo_ops.ops import arguments
from profiling.tables import table

PAGE = Path(__file__).parent / "results" / "call_counts.md"
CALLS = (
    "grpo_loss, frozen head",
    "grpo_loss, trainable head",
    "selective_log_softmax, no gradient",
    "selective_log_softmax, frozen head",
    "selective_log_softmax, trainable head",
)
WITH_BONUS, ORDINARY = "grpo_loss with an entropy bonus, frozen head", "selective_log_softmax of ordinary logits"
WEIGHTS = BF16, BF16_AUTOCAST, FP32_AUTOCAST = "bf16", "bf16, autocast", "fp32, autocast"
_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_LARGE = 2**24  # elements


@dataclass(frozen=True)
class Job:
    """Forward and backward of one call, with a mask, a temperature and old log-probs. Products are in bf16."""

    call: str
    rows: int = 8192
    size: int = 896
    width: int = 151936
    weights: str = BF16
    workspace_bytes: int | None = None
    row_tile: int | None = None

    def prepare(self, route: str, device: Any, make: Any = torch.randn) -> Callable[[], None]:
        dtype, tracked = (
            torch.float32 if self.weights == FP32_AUTOCAST else torch.bfloat16,
            "no gradient" not in self.call,
        )
        with torch.device(device):
            shape = (self.rows // 8 + 1, self.width) if self.call == ORDINARY else (self.rows // 8, self.size)
            hidden = make(8, *shape, dtype=dtype, requires_grad=tracked)
            weight = make(self.width, self.size, dtype=dtype, requires_grad="trainable" in self.call)
            tokens, advantages = torch.randint(self.width, (8, self.rows // 8)), torch.ones(8)
            old_logprobs = torch.full(tokens.shape, -math.log(self.width))
            settings = {"mask": torch.ones_like(tokens), "temperature": 0.7}
        options = grpo_ops.KernelOptions(route=route, row_tile=self.row_tile, workspace_bytes=self.workspace_bytes)
        config = grpo_ops.LossConfig(entropy_coef=0.1 * (self.call == WITH_BONUS))

        def run() -> None:
            with torch.autocast(hidden.device.type, torch.bfloat16, enabled=self.weights != BF16):
                ordinary = self.call == ORDINARY
                logits = hidden[:, :-1] if ordinary else grpo_ops.defer_logits(hidden, weight, options=options)
                if self.call.startswith("grpo_loss"):
                    known = {"old_logprobs": old_logprobs, "config": config}
                    value = grpo_ops.grpo_loss(logits, tokens, advantages, **known, **settings).loss
                else:
                    value = grpo_ops.selective_log_softmax(logits, tokens, **settings).sum()
            if tracked:
                torch.autograd.grad(value, [leaf for leaf in (hidden, weight) if leaf.requires_grad])

        return run


@dataclass
class Counts:
    flops: int = 0
    triton: int = 0
    blas: int = 0
    others: list[str] = field(default_factory=list)  # PyTorch operations that are neither views nor allocations
    before_product: int | None = None  # how many of those come before the first kernel that reads the vocabulary
    cast: int = 0  # fp32 elements that are copied into a bf16 buffer
    largest: int = 0  # elements in the largest result of an operation within a forward op
    unaligned: int = 0  # FLOPs in BLAS calls on an operand whose rows, or their length, are no multiple of 16 bytes
    waits: collections.Counter[str] = field(default_factory=collections.Counter)  # by the op that they are in
    op: str = ""  # the one that is running

    @property
    def synchronisations(self) -> int:
        return self.waits.total()

    def note_product(self, flops: int) -> None:
        self.flops += flops
        self.before_product = len(self.others) if self.before_product is None else self.before_product


class _Counter(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, counts = kwargs or {}, self.counts
        if any(type(value).__name__ == "DeferredLogits" for value in args):
            return NotImplemented
        if function.namespace == "grpo_ops":
            with self, mock.patch.object(counts, "op", function.overloadpacket.__name__):  # look inside
                return function.redispatch(torch._C.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        name = function.overloadpacket.__name__
        if name == "copy_" and (args[0].dtype, args[1].dtype) == (torch.bfloat16, torch.float32):
            counts.cast += args[0].numel()
        skipped = name.endswith("_") and isinstance(args[0], Tensor) and args[0].numel() >= _LARGE
        result = args[0] if skipped else function(*args, **kwargs)  # so large buffers stay address space
        if function.namespace == "aten":
            counts.waits.update([counts.op] * _waits(function, args))
            if _launches(function, args, result):
                counts.others.append(name)
                if counts.op and "backward" not in counts.op and isinstance(result, Tensor):
                    counts.largest = max(counts.largest, result.numel())
        return result


def _launches(function: Any, args: Any, result: Any) -> bool:
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    if not isinstance(first, Tensor) or first.is_meta or "empty" in function.__name__:
        return False
    # `to`, `reshape` and `contiguous` are declared as views, and may copy.
    return not (function.is_view and torch._C._is_alias_of(first, args[0]))


def _waits(function: Any, args: Any) -> bool:
    name = function.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    # `lift_fresh` is `torch.tensor`, whose copy to a device blocks.
    # Within an op, composite operations arrive whole, without the tags of their parts.
    return name in ("lift_fresh", "is_nonzero", "item", "nonzero_numpy") or any(tag in function.tags for tag in _WAITS)


def _is_aligned(matrix: Tensor) -> bool:
    length = matrix.shape[1] if matrix.stride(1) == 1 else matrix.shape[0]
    return all(count * matrix.itemsize % 16 == 0 for count in (length, max(matrix.stride()), matrix.storage_offset()))


@contextlib.contextmanager
def counting(name: str) -> Iterator[Counts]:
    counts, tolist = Counts(), Tensor.tolist
    head._zero(torch.device("cpu"), torch.float32)  # made once in a process
    with mock.patch.object(runtime, "target_of", return_value=runtime.Target("cuda", 90, 227 * 1024)):
        route = triton_routes.variants(name, torch.device("cpu"), torch.bfloat16, False)[0]

    def launch(kernel: Any, programs: int, device: torch.device, *values: Any, **constants: Any) -> None:
        counts.triton += 1
        counts.note_product(2 * values[0].numel() * len(values[1]) if "SIZE" in constants else 0)

    def multiply(out: Tensor, left: Tensor, right: Tensor, add: bool) -> Tensor:
        flops = 2 * left.numel() * right.shape[1]
        counts.blas += 1
        counts.note_product(flops)
        counts.unaligned += 0 if all(map(_is_aligned, (out, left, right))) else flops
        return out

    def read(tensor: Tensor) -> Any:
        counts.waits[counts.op] += 1
        return tolist(tensor)

    replacements = [
        (Tensor, "is_cpu", False),
        (Tensor, "tolist", read),
        (arguments, "choose_route", lambda *_: route),
        (dense, "choose_dense_route", lambda *_: route),
        (runtime, "launch", launch),
        (gemms, "multiplies_into_fp32", lambda *_: True),
        (gemms, "_mixed_gemm", multiply),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(_Counter(counts))
        yield counts


def count(job: Job, route: str = "triton_gemm") -> Counts:
    run = job.prepare(route, "cpu", torch.empty)
    with counting(route) as counts:
        run()
    return counts


def _table(jobs: list[Job], route: str = "triton_gemm") -> str:
    header = ["Call", "N", "H", "V", "Weights", "GEMMs", "Triton", "BLAS", "Other", "Before", "Casts", "Waits"]
    rows = []
    for job in jobs:
        counts = count(job, route)
        casts = f"{counts.cast / (job.width * job.size):g}" if job.weights == FP32_AUTOCAST else ""
        rows.append(
            [
                *(job.call, job.rows, job.size, job.width, job.weights),
                f"{counts.flops / (2 * job.rows * job.size * job.width):g}",
                *(
                    counts.triton,
                    counts.blas,
                    len(counts.others),
                    counts.before_product,
                    casts,
                    counts.synchronisations,
                ),
            ]
        )
    return table(header, rows)


def report() -> str:
    usual = [Job(call) for call in CALLS]
    autocast = [Job(call, size=size, weights=FP32_AUTOCAST) for size in (896, 4096) for call in (*CALLS, WITH_BONUS)]
    one_chunk = [Job(CALLS[0], 1024, size, weights=weights) for size in (896, 4096) for weights in WEIGHTS]
    sections = {
        "`triton_gemm`": _table(usual),
        "`triton_rows`": _table(usual, "triton_rows"),
        "fp32 weights under bf16 autocast, on `triton_gemm`": _table(autocast),
        "The same with `workspace_bytes=2**30`, which a cast head of 1.16 GiB may not exceed": _table(
            [Job(call, size=4096, weights=FP32_AUTOCAST, workspace_bytes=2**30) for call in (*CALLS[:2], WITH_BONUS)]
        ),
        "One chunk of rows, on `triton_gemm`": _table(one_chunk),
        "Odd vocabularies, on `triton_gemm`": _table([replace(usual[1], width=width) for width in (50257, 32001)]),
        "Ordinary logits, read through a slice": _table([Job(ORDINARY, rows) for rows in (1024, 4096)]),
    }
    tables = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    return f"{_INTRODUCTION}{tables}\nCounted with torch {'.'.join(torch.__version__.split('.')[:2])}.\n"


_INTRODUCTION = """# What a call asks of a GPU

Counts, not times: `python -m profiling.call_counts` runs the library's device branches on CPU tensors. Each row is
forward and backward with a mask, a temperature, old log-probs, no zero advantage and default options.

| Column | Counts |
| --- | --- |
| GEMMs | FLOPs in units of 2·N·V·H |
| Triton, BLAS | Launches of each |
| Other | PyTorch operations besides views and allocations; each launches a kernel or a few |
| Before | Those of them that come before the first product, while the device is idle |
| Casts | How often each of the head's weights is cast to bf16; a cast moves 6 bytes per weight |
| Waits | How often the host waits for the device |

A temperature tensor or `cu_seqlens` on the device adds one wait for its check, and `support` adds up to four,
or eight if it is large.
"""

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m profiling.call_counts", description=__doc__).parse_args()
    PAGE.write_text(report())
    print(PAGE.read_text())
