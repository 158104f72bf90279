"""Time and peak memory of the loss, forward and backward, beside its peers.

Each case has two stages. The first checks every setting of every contender against dense fp32 PyTorch, and keeps each
contender's fastest. The second times those, interleaved. Both are saved as they end, so a run can be resumed.
"""

import argparse
import fnmatch
import importlib.metadata
import json
import sys
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo_ops import KernelOptions
from grpo_ops._measure import Work, describe_hardware, peak_memory, time_interleaved, time_once
from grpo_ops.cli.support import default_device, positive_int
from grpo_ops.cli.workload import PRODUCTS, Inputs, Workload, device_argument
from grpo_ops.kernels.options import ROUTES
from profiling import peers, speed_report
from profiling.cases import SUITES
from profiling.peers import Contender, UnavailableError

RESULTS = Path(__file__).parent / "results"
# Rounding a logit of 20 to bf16, as the peers do, moves its probability by up to 6%.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_QUICK_ROUNDS = 15
_SLOW_SECONDS = 1.0  # a CPU run this long needs no warm-up


def dense_reference(inputs: Inputs) -> list[Tensor]:
    """What a step should return, from fp32 logits, a few rows at a time."""
    batch = inputs.batch
    hidden = inputs.hidden.detach().flatten(0, 1).float().requires_grad_(inputs.hidden.requires_grad)
    weight = inputs.weight.detach().float().requires_grad_(inputs.weight.requires_grad)
    coefficients = (-batch.advantages[:, None] * batch.mask / batch.mask.sum()).flatten()
    logprobs = torch.zeros_like(coefficients)
    for rows in batch.mask.flatten().nonzero()[:, 0].split(512):
        scored = peers.plain_logprobs(hidden[rows], weight, batch.tokens.flatten()[rows])
        logprobs[rows] = scored.detach()
        if inputs.leaves:
            scored.backward(coefficients[rows])
    return [tensor.grad for tensor in (hidden, weight) if tensor.requires_grad] or [logprobs]


def try_setting(work: Work, expected: list[Tensor] | None, device: torch.device, compiles: bool) -> dict[str, Any]:
    """One measured run: its time, peak memory and largest relative error."""
    outputs, seconds = [], []

    def run() -> None:
        outputs.clear()
        seconds.append(time_once(lambda: outputs.append(work()), device))

    peak = peak_memory(run, device)
    if compiles or device.type != "cpu" or seconds[0] < _SLOW_SECONDS:
        outputs.clear()
        peak = peak_memory(run, device)
    error = None
    if expected is not None:
        pairs = zip(outputs[0], expected, strict=True)
        errors = [torch.dist(found.float().view_as(right), right) / right.norm() for found, right in pairs]
        error = torch.stack(errors).max().item()
    return {"seconds": seconds[-1], "peak_bytes": peak, "error": error}


def choose_settings(inputs: Inputs, contenders: dict[str, Contender]) -> dict[str, Any]:
    device, expected, chosen, missing = inputs.weight.device, dense_reference(inputs), {}, {}
    for name, contender in contenders.items():
        tried = {}
        try:
            _require_memory(name, inputs)
            _load_code(contender, inputs)
            for setting, work in contender.settings(inputs).items():
                tried[setting] = try_setting(
                    work, None if name == peers.FLOOR else expected, device, contender.compiles
                )
                if not (tried[setting]["error"] or 0) <= TOLERANCE[inputs.weight.dtype]:
                    raise UnavailableError(f"its result is off by {tried[setting]['error']:.2g}")
        except Exception as error:
            if name in (peers.OURS, peers.TUNED):
                raise
            reason = str(error) if isinstance(error, UnavailableError) else f"{type(error).__name__}: {error}"
            missing[name] = reason.splitlines()[0][:200]
            print(f"  {name}: left out: {missing[name]}", flush=True)
        else:
            best = min(tried, key=lambda setting: tried[setting]["seconds"])
            chosen[name] = {"setting": best, "tried": tried}
            print(f"  {name}: " + ", ".join(f"{key} {run['seconds']:.4g} s" for key, run in tried.items()), flush=True)
    return {"contenders": chosen, "missing": missing}


def _load_code(contender: Contender, inputs: Inputs) -> None:
    """A small run, so that imports on first use count neither as time nor as memory."""
    if not contender.compiles:
        small = Workload(8, 16, 64, head=list(PRODUCTS)[len(inputs.leaves)]).make_inputs(inputs.weight.device)
        for work in contender.settings(small).values():
            work()


def _require_memory(name: str, inputs: Inputs) -> None:
    # A GPU raises when it runs out of memory, but Linux kills the process.
    needed = 3 * 4 * int(inputs.batch.mask.sum()) * len(inputs.weight)
    if name in (peers.PLAIN, peers.COMPILED) and inputs.weight.is_cpu and needed > 8 * 2**30:
        raise UnavailableError(f"three copies of the logits would take {needed / 2**30:.0f} GiB")


def time_case(case: dict[str, Any], inputs: Inputs, contenders: dict[str, Contender], rounds: int) -> None:
    device, chosen = inputs.weight.device, case["contenders"]
    steps = {name: contenders[name].settings(inputs)[entry["setting"]] for name, entry in chosen.items()}
    one_round = 0.0
    for name, entry in chosen.items():
        seconds = entry["tried"][entry["setting"]]["seconds"]
        one_round += seconds
        _load_code(contenders[name], inputs)
        if name == peers.COMPILED or device.type != "cpu" or seconds < _SLOW_SECONDS:
            steps[name]()
    rounds = max(rounds, min(_QUICK_ROUNDS, int(4 / one_round)))
    for name, timing in time_interleaved(steps, device, rounds=rounds, warmup=0).items():
        chosen[name]["seconds"] = timing.samples


def machine(device: torch.device) -> dict[str, Any]:
    versions = {}
    for package in ("torch", "triton", *peers.PACKAGES.values()):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return {"hardware": describe_hardware(device), "versions": versions}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m profiling.speed", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=["*"], help="names or patterns, such as 'fp32-*' (all)")
    add("--device", type=device_argument, help="a GPU if there is one")
    add("--suite", choices=SUITES, help="the shapes (by device)")
    add("--route", choices=ROUTES, default="auto")
    add("--without", nargs="+", default=[], choices=peers.PEERS, metavar="PEER")
    add("--tuned", type=Path, help="a file from `grpo-ops tune --json`, whose options join the case of its shape")
    add("--settings-from", metavar="CASE", help="try only the settings that were fastest in this finished case")
    add("--rounds", type=positive_int, default=3, help="the least number of timed runs; quick cases get more")
    add("--resume", action="store_true", help="keep the stages that the results file already holds")
    add("--seconds", type=float, default=float("inf"), help="start no stage after this time")
    add("--output", type=Path, help="a .json file; the table and the plot go beside it (results/speed_<suite>.json)")
    arguments = parser.parse_args(argv)
    arguments.device = arguments.device or default_device()
    arguments.suite = arguments.suite or ("cpu" if arguments.device.type == "cpu" else "gpu")
    arguments.output = arguments.output or RESULTS / f"speed_{arguments.suite}.json"
    for pattern in arguments.cases:
        if not fnmatch.filter(SUITES[arguments.suite], pattern):
            parser.error(f"no case matches {pattern!r}; there are {', '.join(SUITES[arguments.suite])}")
    return arguments


def _contenders(arguments: argparse.Namespace, workload: Workload) -> dict[str, Contender]:
    contenders = {peers.OURS: peers.ours(KernelOptions(route=arguments.route))}
    tuned = json.loads(arguments.tuned.read_text()) if arguments.tuned else None
    if tuned is not None and tuned["workload"] == asdict(workload):
        contenders[peers.TUNED] = peers.ours(KernelOptions(**tuned["options"]))
    return contenders | {name: peer for name, peer in peers.PEERS.items() if name not in arguments.without}


def _keeping_fastest(contenders: dict[str, Contender], case: dict[str, Any]) -> dict[str, Contender]:
    def only(setting: str, contender: Contender, inputs: Inputs) -> dict[str, Work]:
        settings = contender.settings(inputs)
        return {setting: settings[setting]} if setting in settings else settings

    fastest = {name: entry["setting"] for name, entry in case["contenders"].items()}
    return {
        name: replace(contender, settings=partial(only, fastest.get(name), contender))
        for name, contender in contenders.items()
    }


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    deadline, path, suite = time.monotonic() + arguments.seconds, arguments.output, SUITES[arguments.suite]
    results = {**machine(arguments.device), "route": arguments.route, "cases": {}}
    if path.exists():
        earlier = json.loads(path.read_text())
        if {**earlier, "cases": {}} != results:
            sys.exit(f"{path} is from other hardware, versions or route: remove it, or pass --output")
        results = earlier
    if arguments.settings_from not in (None, *results["cases"]):
        sys.exit(f"--settings-from is {arguments.settings_from!r}, which {path} does not hold")
    path.parent.mkdir(parents=True, exist_ok=True)

    for name in dict.fromkeys(name for pattern in arguments.cases for name in fnmatch.filter(suite, pattern)):
        workload, case = suite[name], results["cases"].get(name)
        if not arguments.resume or case is None or case["workload"] != asdict(workload):
            case = None
        elif speed_report.is_timed(case):
            continue
        if time.monotonic() > deadline:
            print(f"{name}: out of time; continue with --resume")
            continue
        print(f"{name}: {workload}", flush=True)
        torch.compiler.reset()  # or the later shapes would pass the limit on recompiling, and run eagerly
        inputs, contenders = workload.make_inputs(arguments.device), _contenders(arguments, workload)
        if case is None:
            if arguments.settings_from:
                contenders = _keeping_fastest(contenders, results["cases"][arguments.settings_from])
            case = results["cases"][name] = {"workload": asdict(workload), **choose_settings(inputs, contenders)}
            case["missing"] |= dict.fromkeys(arguments.without, "left out on request")
            _save(results, path)
        if time.monotonic() <= deadline:
            time_case(case, inputs, contenders, arguments.rounds)
            _save(results, path)
    results["cases"] = {name: results["cases"][name] for name in suite if name in results["cases"]}
    _save(results, path)
    print(speed_report.write(results, path))


def _save(results: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
