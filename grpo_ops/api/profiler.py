"""`profile`, which traces any training code for TensorBoard and Perfetto, and the table of where the ops' time went.

The kernels label each GEMM with the head as a phase, such as `grpo_ops/score`. `costs_by_phase` adds up the time within
those labels. On a GPU a label covers only the host's launches, so each kernel is charged to the phase that launched it.
"""

import bisect
import contextlib
import json
import os
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from grpo_ops._measure import Event
from grpo_ops._torch_internals import profiler_is_running
from grpo_ops.kernels.gemms import PHASE_PREFIX

BETWEEN_PHASES = "between phases"
_PRODUCT_OPS = ("aten::mm", "aten::addmm")
_PRODUCT_KERNEL = "gemm_kernel"  # the Triton GEMM, whose time includes its epilogue
# torch-tb-profiler links a kernel to the operator that launched it through events of the category "runtime".
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")


@contextlib.contextmanager
def profile(directory: str | os.PathLike[str], *, table: bool = False) -> Iterator[Path]:
    """Traces the block, with shapes and memory, and writes one new file in `directory`, also after an exception.

    Yields the file's path. The ops appear as `grpo_ops::<op>`, and their phases as `grpo_ops/<phase>`. With
    `table`, it then prints each phase's time, as `grpo-ops profile` does.
    """
    if profiler_is_running():
        raise RuntimeError("A profiler is already running; grpo_ops.profile cannot be nested in it")
    folder = Path(directory)
    folder.mkdir(parents=True, exist_ok=True)
    # TensorBoard reads the worker and the span from this form of name.
    path = folder / f"{socket.gethostname()}_{os.getpid()}.{time.time_ns()}.pt.trace.json"
    activities = torch.profiler.supported_activities()
    profiler = torch.profiler.profile(activities=activities, record_shapes=True, profile_memory=True, acc_events=True)
    profiler.start()
    start = time.perf_counter()
    try:
        yield path
        if table and torch.accelerator.is_available():
            torch.accelerator.synchronize()
    finally:
        seconds = time.perf_counter() - start
        profiler.stop()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "trace")
            profiler.export_chrome_trace(str(draft))
            trace = json.loads(draft.read_text(errors="replace"), strict=False)
            adapt_for_tensorboard(trace["traceEvents"])
            draft.write_text(json.dumps(trace))
            draft.replace(path)  # a running TensorBoard never sees half a file
    if table:
        print(format_costs(costs_by_phase(trace["traceEvents"]), seconds))


def adapt_for_tensorboard(events: list[Event]) -> None:
    for event in events:
        if event.get("cat") in _LAUNCH_CATEGORIES:
            event["cat"] = "runtime"
        elif event.get("cat") == "user_annotation" and event["name"].startswith((PHASE_PREFIX, "grpo_ops::")):
            event["cat"] = "cpu_op"  # its operator view leaves annotations out


@dataclass
class Cost:
    """The seconds that a phase took: the host's in a CPU's trace, and the kernels' in a GPU's."""

    total: float = 0.0
    products: float = 0.0  # the part of `total` that is in GEMMs
    calls: int = 0


class _Spans:
    """The outermost of some events. `around` finds the one within which another event starts, on the same thread."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._by_thread: dict[int | str, list[Event]] = defaultdict(list)
        self.events: list[Event] = []
        for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
            if self.around(event) is None:
                self._by_thread[event["tid"]].append(event)
                self.events.append(event)

    def around(self, event: Event) -> Event | None:
        spans = self._by_thread[event["tid"]]
        place = bisect.bisect_right(spans, event["ts"], key=lambda span: span["ts"])
        return spans[place - 1] if place and event["ts"] < spans[place - 1]["ts"] + spans[place - 1]["dur"] else None


def costs_by_phase(events: list[Event]) -> dict[str, Cost]:
    """Adds up each phase's time, from the events of a trace that `grpo_ops.profile` wrote."""

    def spans(matches: Callable[[str], bool]) -> _Spans:
        return _Spans(event for event in events if event.get("cat") == "cpu_op" and matches(event["name"]))

    ops = spans(lambda name: name.startswith("grpo_ops::"))
    phases = spans(lambda name: name.startswith(PHASE_PREFIX))
    products = spans(lambda name: name in _PRODUCT_OPS)
    costs: dict[str, Cost] = defaultdict(Cost)

    def cost_at(event: Event) -> Cost:
        phase = phases.around(event)
        return costs[BETWEEN_PHASES if phase is None else phase["name"].removeprefix(PHASE_PREFIX)]

    for phase in phases.events:
        cost_at(phase).calls += 1
    launched = _launches(events)
    for launch, kernel in launched:
        if ops.around(launch):
            cost_at(launch).total += kernel["dur"] / 1e6
            if kernel["name"] == _PRODUCT_KERNEL or products.around(launch):
                cost_at(launch).products += kernel["dur"] / 1e6
    if not launched:
        for phase in phases.events:
            cost_at(phase).total += phase["dur"] / 1e6
        for product in filter(ops.around, products.events):
            cost_at(product).products += product["dur"] / 1e6
        in_ops, in_phases = (sum(event["dur"] for event in part.events) for part in (ops, phases))
        costs[BETWEEN_PHASES].total = (in_ops - in_phases) / 1e6
    return dict(costs)


def format_costs(costs: dict[str, Cost], seconds: float) -> str:
    """Lays the costs out as a table. `seconds` is the duration of the whole trace."""
    outside = Cost(max(0.0, seconds - sum(cost.total for cost in costs.values())))
    whole = Cost(seconds, sum(cost.products for cost in costs.values()))
    lines = [f"{'Phase':<18}{'Calls':>7}{'GEMM ms':>10}{'Rest ms':>10}{'Share':>8}"]
    for name, cost in {**costs, "outside the ops": outside, "traced step": whole}.items():
        times = f"{cost.products * 1e3:>10.1f}{(cost.total - cost.products) * 1e3:>10.1f}"
        lines.append(f"{name:<18}{cost.calls or '':>7}{times}{cost.total / seconds:>8.0%}")
    return "\n".join(lines)


def _launches(events: list[Event]) -> list[tuple[Event, Event]]:
    """Pairs each host call that launched work on a device with that work."""
    calls = {event["args"].get("correlation"): event for event in events if event.get("cat") == "runtime"}
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    return [(calls[event["args"]["correlation"]], event) for event in work if event["args"]["correlation"] in calls]
