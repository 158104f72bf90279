"""Runs a test's body in several real processes: NCCL where each can have a GPU, else gloo on loopback.

Every test gets fresh processes. They are forked from a server that has done the slow imports once.
"""

import datetime
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_SECONDS = 240


def device():
    on_gpus = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", dist.get_rank()) if on_gpus else torch.device("cpu")


def on_ranks(count):
    """Makes a test of a function that every rank runs. Its arguments must pickle."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            failures = launch(count, _call_body, body.__module__, body.__name__, arguments)
            if failures:
                pytest.fail("\n".join(f"rank {rank}: {text}" for rank, text in failures.items()), pytrace=False)

        return test

    return decorate


def launch(count, function, *args, grace=2):
    """Returns each failed rank's traceback. Once one has failed, the others get `grace` seconds to end."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.distributed.preload"])
    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=_run, args=(rank, count, folder, function, args)) for rank in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _SECONDS
        while (running := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + grace)
            wait(running, deadline - time.monotonic())
        failures = {}
        for rank, process in enumerate(processes):
            code, report = process.exitcode, Path(folder, f"{rank}.txt")
            process.kill()
            if code != 0:
                failures[rank] = report.read_text() if report.exists() else f"exit code {code}" if code else "hung"
        return failures


def _call_body(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def _run(rank, count, folder, function, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    try:
        backend = "nccl" if torch.cuda.device_count() >= count else "gloo"
        if backend == "nccl":
            torch.cuda.set_device(rank)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(1)
        torch.manual_seed(0)
        timeout = datetime.timedelta(seconds=_SECONDS / 2)
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count, timeout=timeout)
        function(*args)
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.txt").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
