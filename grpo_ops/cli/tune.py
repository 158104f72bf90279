"""Find the fastest KernelOptions for a shape on this machine."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch

from grpo_ops._heads import find_head
from grpo_ops._measure import MIB, Timing, describe_hardware, peak_memory, time_interleaved
from grpo_ops._settings import encode
from grpo_ops.cli.support import CommandError, model_without_weights
from grpo_ops.cli.workload import DTYPES, Inputs, Workload, add_workload_arguments, read_workload
from grpo_ops.kernels.choice import obstacle
from grpo_ops.kernels.options import KernelOptions

_CPU_TILES = {"column_tile": (512, 1024, 2048, 4096, 8192), "row_tile": (128, 256, 512, 1024, 2048)}
_DEVICE_TILES = {"column_tile": (4096, 16384, 32768, 65536, 2**20), "row_tile": (1024, 2048, 4096, 8192, 16384)}
_LEAST_GAIN = 0.02  # the share of the time that other options must save to be preferred
_FINAL_ROUNDS = 7  # by chance, all 7 runs of a variant beat all 7 of an equal one once in 3,432 times


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("--model", help="take H and V from this model's config")
    parser.add_argument("--json", type=Path, help="also write the workload, the options and their times to this file")


def run(arguments: argparse.Namespace) -> int:
    workload, device, start = read_workload(arguments)
    if arguments.json is not None and not arguments.json.parent.is_dir():
        raise CommandError(f"--json is {arguments.json}, whose folder does not exist")
    if arguments.model is not None:
        workload = _shaped_like(arguments.model, workload)
    inputs = workload.make_inputs(device)
    best = start
    print(f"{workload} on {describe_hardware(device)}")
    # One field at a time: a full grid would take ten times as long.
    for field in ("route", "recompute", "column_tile", "row_tile"):
        if candidates := list(_candidates(field, best, start, workload, device)):
            timings = _race(field, inputs, [best, *candidates], arguments.rounds)
            best = _winner(timings, best)

    # The fastest of many is partly the luckiest, so it has to win once more.
    timings = _race("final", inputs, [start, best], max(arguments.rounds, _FINAL_ROUNDS))
    if start in timings and best != start and not _is_clear_gain(timings.get(best), timings[start]):
        print("\nThat difference is within the noise of this machine.")
        best = start
    best = best if best in timings else start
    peak = peak_memory(inputs.step(best), device)
    print(f"\nBest: {timings[best].median * 1e3:.1f} ms and {peak / MIB:,.0f} MiB")
    if best != start and start in timings:
        print(f"That is {timings[start].median / timings[best].median:.2f}x as fast as {_source(start)}")
    print(f"options = grpo_ops.{_source(best)}")
    if arguments.json is not None:
        result = {"workload": asdict(workload), "options": asdict(best), "seconds": timings[best].samples}
        arguments.json.write_text(json.dumps(result, indent=1))
    return 0


def _shaped_like(name: str, workload: Workload) -> Workload:
    head = find_head(model_without_weights(name))
    if head is None or getattr(head, "weight", torch.empty(0)).ndim != 2:
        raise CommandError(f"the head of {name!r} is no linear layer; give --hidden and --vocabulary")
    vocabulary, hidden = head.get_parameter("weight").shape
    return replace(workload, vocabulary=vocabulary, hidden=hidden)


def _candidates(
    field: str, best: KernelOptions, start: KernelOptions, workload: Workload, device: torch.device
) -> Iterator[KernelOptions]:
    """Yields `best` with other values of one field. `start` has what the user asked for."""
    if field == "route":
        if start.route == "auto" and device.type != "cpu":
            for name in ("torch", "triton_rows", "triton_gemm"):
                if not obstacle(name, device, DTYPES[workload.dtype]):
                    yield replace(best, route=name)
    elif field == "recompute":
        if workload.head == "trainable" and start.workspace_bytes is not None:
            yield replace(best, recompute=True)
    else:
        limit = workload.tokens if field == "row_tile" else workload.vocabulary
        sizes = sorted({min(size, limit) for size in (_CPU_TILES if device.type == "cpu" else _DEVICE_TILES)[field]})
        for size in sizes:
            if field == "column_tile":
                yield replace(best, column_tile=size)
            elif start.workspace_bytes is None and (workload.head == "trainable" or device.type != "cpu"):
                # The default bound would cut larger chunks down again.
                needed = size * (workload.vocabulary + 4 * (best.column_tile or 16384)) * 4
                yield replace(best, row_tile=size, workspace_bytes=1 << needed.bit_length())
            else:
                yield replace(best, row_tile=size)


def _race(title: str, inputs: Inputs, entrants: list[KernelOptions], rounds: int) -> dict[KernelOptions, Timing]:
    """Times and prints each of the options that can run."""
    print(f"\n{title}")
    working = {}
    for options in dict.fromkeys(entrants):
        try:
            inputs.step(options)()  # also warms it up
        except (RuntimeError, ValueError) as error:  # no memory, too small a workspace, or a failed first-use check
            print(f"{'skipped':>20}  {_source(options)}: {str(error).splitlines()[0]}")
        else:
            working[_source(options)] = options
    if not working:
        raise CommandError("none of these options can run this shape")
    steps = {name: inputs.step(options) for name, options in working.items()}
    timings = time_interleaved(steps, inputs.hidden.device, rounds=rounds, warmup=0)
    for name, timing in timings.items():
        print(f"{timing.median * 1e3:>10.1f} ms ±{timing.spread / 2:>4.0%}  {name}", flush=True)
    return {working[name]: timing for name, timing in timings.items()}


def _winner(timings: dict[KernelOptions, Timing], incumbent: KernelOptions) -> KernelOptions:
    fastest = min(timings, key=lambda options: timings[options].median)
    if incumbent in timings and timings[fastest].median > timings[incumbent].median * (1 - _LEAST_GAIN):
        return incumbent
    return fastest


def _is_clear_gain(challenger: Timing | None, incumbent: Timing) -> bool:
    """Whether the challenger is faster by a margin, and even its slowest run beats the incumbent's fastest."""
    if challenger is None or challenger.median > incumbent.median * (1 - _LEAST_GAIN):
        return False
    return max(challenger.samples) < min(incumbent.samples)


def _source(options: KernelOptions) -> str:
    """Returns the options as Python code."""
    return f"KernelOptions({encode(options).replace(',', ', ')})"
