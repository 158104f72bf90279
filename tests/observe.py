"""What the ops do inside: which of them run, the products that they make, and the memory that they take."""

import contextlib
import math
from types import SimpleNamespace

from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode


@contextlib.contextmanager
def ops_called():
    """The names of the opaque `grpo_ops::` ops that run in the block."""
    names = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "grpo_ops":
                names.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    with Watch():
        yield names


def products(work):
    """The FLOPs of its matrix products outside attention."""
    with FlopCounterMode(display=False) as counter:
        work()
    return products_so_far(counter)


def products_so_far(counter):
    return sum(count for op, count in counter.get_flop_counts().get("Global", {}).items() if "attention" not in str(op))


@contextlib.contextmanager
def cpu_work():
    """After the block: `products` and their `multiplications`, sizes of `allocations`, their `peak`, and `held`."""
    work = SimpleNamespace(multiplications=0, products=0, allocations=[], peak=0)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as trace:
        yield work
    held = 0
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() in ("aten::mm", "aten::addmm", "aten::addmm_"):
            left, right = event.shapes()[event.name() != "aten::mm" :][:2]
            work.products += 1
            work.multiplications += math.prod(left) * right[1]
        elif event.name() == "[memory]":
            held += event.nbytes()
            work.peak, work.held = max(work.peak, held), held
            work.allocations += [event.nbytes()] if event.nbytes() > 0 else []
