"""The phases of a sweep: each is one GEMM with the head, labelled in traces and counted."""

import threading

from torch.profiler import record_function

from grpo_ops.kernels.head import Head

PHASE_PREFIX = "grpo_ops/"


class _Tally(threading.local):
    flops = 0  # of this thread's latest op
    total = 0


tally = _Tally()


def phase(name: str, rows: int, columns: int, depth: int) -> record_function:
    tally.flops += 2 * rows * columns * depth
    tally.total += 2 * rows * columns * depth
    return record_function(PHASE_PREFIX + name)


def head_phase(name: str, rows: int, head: Head) -> record_function:
    """A GEMM with all of the head's weight blocks."""
    return phase(name, rows, head.width, head.depth)
