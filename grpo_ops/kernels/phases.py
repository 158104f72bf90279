"""The phases of a sweep: each is one GEMM with the head, labelled in traces and counted."""

import contextlib
import threading
from typing import Any

from torch.profiler import record_function

from grpo_ops._torch_internals import profiler_is_running
from grpo_ops.kernels.head import Head

PHASE_PREFIX = "grpo_ops/"


class _Tally(threading.local):
    flops = 0  # of this thread's latest op
    total = 0


tally = _Tally()


def labelled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A label is itself an operator, which takes time and which dispatch modes would see."""
    return record_function(name) if profiler_is_running() else contextlib.nullcontext()


def phase(name: str, rows: int, columns: int, depth: int) -> contextlib.AbstractContextManager[Any]:
    tally.flops += 2 * rows * columns * depth
    tally.total += 2 * rows * columns * depth
    return labelled(PHASE_PREFIX + name)


def head_phase(name: str, rows: int, head: Head) -> contextlib.AbstractContextManager[Any]:
    """A GEMM with all of the head's weight blocks."""
    return phase(name, rows, head.width, head.depth)
