"""Measures the time and peak memory of a function, on a CPU or an accelerator."""

import ctypes
import gc
import json
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

MIB = 2**20
Event = dict[str, Any]  # one entry of a Chrome trace
Work = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # seconds

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The slowest sample minus the fastest, as a share of the median."""
        return (max(self.samples) - min(self.samples)) / self.median


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_once(work: Work, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def time_interleaved(
    variants: Mapping[str, Work], device: torch.device, *, rounds: int = 5, warmup: int = 1
) -> dict[str, Timing]:
    """Runs the variants in turn, so that a drift in the machine's speed reaches all of them alike."""
    names = list(variants)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(warmup + rounds):
        # Each variant inherits the caches and the heap of the one before it, so the order alternates.
        for name in reversed(names) if number % 2 else names:
            samples[name].append(time_once(variants[name], device))
    return {name: Timing(tuple(seconds[warmup:])) for name, seconds in samples.items()}


def peak_memory(work: Work, device: torch.device) -> int:
    """The most bytes that `work` holds at once, beyond those held before. Run it once first, to load its code.

    On a CPU under Linux this is the process's resident memory, so the buffers of BLAS and of the heap count too.
    Elsewhere it is `peak_allocated`.
    """
    gc.collect()
    if device.type != "cpu" or not _reset_resident_peak():
        return peak_allocated(work, device)
    before = _resident("VmRSS")
    work()
    return max(0, _resident("VmHWM") - before)


def peak_allocated(work: Work, device: torch.device) -> int:
    """Like `peak_memory`, but counts only tensors, and so does not vary from run to run."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return torch.accelerator.max_memory_allocated(device) - before
    held = peak = 0
    for event in cpu_events(work):
        held += event["args"]["Bytes"] if event.get("name") == "[memory]" else 0
        peak = max(peak, held)
    return peak


def cpu_events(work: Work) -> list[Event]:
    """Returns the host's trace of `work`, with shapes and allocations, in order of time."""
    # torch.profiler.profile would either warn, or take seconds to make an object of each event.
    with torch.autograd.profiler.profile(record_shapes=True, profile_memory=True, use_kineto=True) as profiler:
        work()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
    return sorted((event for event in events if "ts" in event), key=lambda event: event["ts"])


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.machine()
    threads = torch.get_num_threads()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {threads} thread{'s' * (threads > 1)}"


def _reset_resident_peak() -> bool:
    if platform.libc_ver()[0] != "glibc" or not os.access("/proc/self/clear_refs", os.W_OK):
        return False
    # Freed memory that the heap still holds would be reused unseen.
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
