"""`profile`: a trace of any training code, for TensorBoard and Perfetto."""

import contextlib
import json
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from grpo_ops._torch_internals import profiler_is_running
from grpo_ops.api.breakdown import costs_by_phase, format_costs
from grpo_ops.kernels.phases import PHASE_PREFIX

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


def adapt_for_tensorboard(events: list[dict[str, Any]]) -> None:
    for event in events:
        if event.get("cat") in _LAUNCH_CATEGORIES:
            event["cat"] = "runtime"
        elif event.get("cat") == "user_annotation" and event["name"].startswith((PHASE_PREFIX, "grpo_ops::")):
            event["cat"] = "cpu_op"  # its operator view leaves annotations out
