"""The whole step, checks, tests, tuning and benchmarks on a GPU: in 10 minutes, offline, with peers optional."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from profiling import speed, speed_report
from profiling.cases import SUITES

_ROOT = Path(__file__).parent.parent
_TESTS = ["tests/sharing/test_on_device.py", "tests/logits/test_autocast.py", "tests/kernels"]
_GOAL = "bf16-dense-trainable"
_STEPS = {"step with a long prompt": (4096, 512), "step with long completions": (512, 2048)}  # P, T
# Seconds from the start. Each stage is a process, and is ended then; time that it leaves passes on.
_DEADLINES = dict(zip(_STEPS, (130, 190), strict=True))  # the first also compiles the kernels
_DEADLINES |= {"budget of one row": 260, "check": 330, "tests": 440, "tuning": 480, "benchmark": 555, "divergence": 590}
_DIVERGENCE = ["--tokens=4096", "--hidden=2048", "--dtype=bfloat16"]
_LONGEST_STAGE = 30  # allowed for the benchmark's last stage to end


@dataclass(frozen=True)
class Outcome:
    command: str
    status: str
    seconds: float
    output: str


def run_step(arguments: list[str], seconds: float, environment: dict[str, str]) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            command = [sys.executable, "-u", "-m", *arguments]
            code = subprocess.call(command, cwd=_ROOT, env=environment, stdout=log, stderr=log, timeout=seconds)
            status = "passed" if code == 0 else f"failed with exit status {code}"
        except subprocess.TimeoutExpired:
            status = "ran out of time"
        log.seek(0)
        return Outcome(f"python -m {' '.join(arguments)}", status, time.monotonic() - start, log.read())


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m profiling.gpu", description=__doc__)
    add = parser.add_argument
    add("--interpret", action="store_true", help="rehearse on a CPU, in Triton's interpreter; the times mean nothing")
    add("--tests", nargs="+", default=_TESTS, help="pytest's targets (%(default)s)")
    add("--without", nargs="+", default=[], metavar="PEER", help="peers to leave out of the benchmark")
    add("--output", type=Path, default=speed.RESULTS, help="folder for gpu.md and the benchmark's files")
    arguments = parser.parse_args(argv)
    if not arguments.interpret and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; pass --interpret to rehearse on the CPU")
    if arguments.interpret and arguments.output == speed.RESULTS:
        parser.error("--interpret measures nothing worth keeping; pass --output with another folder")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments, start = parse_arguments(argv), time.monotonic()
    folder, environment = arguments.output.resolve(), {**os.environ, "HF_HUB_OFFLINE": "1"}
    folder.mkdir(parents=True, exist_ok=True)
    tuned, results, report = folder / "tuned_gpu.json", folder / "speed_gpu.json", folder / "gpu.md"
    divergence = folder / "distillation_gpu.md"
    for earlier in (tuned, divergence, results, results.with_suffix(".md"), results.with_suffix(".png")):
        earlier.unlink(missing_ok=True)
    suite, target = "gpu", ["--device=cuda"]
    if arguments.interpret:
        suite, target = "tiny", ["--device=cpu", "--route=triton"]
        environment["TRITON_INTERPRET"] = "1"

    def step(name: str, seconds_left: float) -> list[str]:
        if name in _STEPS:
            sizes = [str(size // 128 if arguments.interpret else size) for size in _STEPS[name]]
            return ["profiling.whole_step", *sizes, *["--model=tiny"] * arguments.interpret]
        if name == "budget of one row":
            return ["profiling.one_row", f"--model={'tiny' if arguments.interpret else 'Qwen3-1.7B'}", "--rounds=1"]
        if name == "divergence":
            sizes = ["--tokens=8", "--hidden=16", "--vocabulary=48"] if arguments.interpret else _DIVERGENCE
            return ["profiling.distillation", *sizes, "--without", "TRL", "Liger", f"--output={divergence}"]
        if name == "check":
            return ["grpo_ops", "check", target[0]]
        if name == "tests":
            return ["pytest", "-q", "--tb=short", "-m", "not host_only", *arguments.tests]
        if name == "tuning":
            shape = [f"--{field}={value}" for field, value in asdict(SUITES[suite][_GOAL]).items()]
            return ["grpo_ops", "tune", *target, *shape, f"--json={tuned}"]
        command = ["profiling.speed", _GOAL, "*", *target, f"--suite={suite}", f"--output={results}"]
        command += [f"--seconds={seconds_left - _LONGEST_STAGE:.0f}", *([f"--tuned={tuned}"] if tuned.exists() else [])]
        return command + (["--without", *arguments.without] if arguments.without else [])

    outcomes = {}
    for name, deadline in _DEADLINES.items():
        seconds_left = deadline - (time.monotonic() - start)
        print(f"{name}, at most {seconds_left:.0f} s: ", end="", flush=True)
        outcomes[name] = run_step(step(name, seconds_left), seconds_left, environment)
        print(f"{outcomes[name].status} in {outcomes[name].seconds:.0f} s")
        report.write_text(_report(outcomes, results, arguments.interpret))
    print(f"Results: {report}")
    return int(any(outcome.status != "passed" for outcome in outcomes.values()))


def _report(outcomes: dict[str, Outcome], results: Path, interpreted: bool) -> str:
    title = "a CPU, in Triton's interpreter: the times mean nothing" if interpreted else torch.cuda.get_device_name()
    lines = [f"# The whole step, checks, tuning and benchmarks on {title}"]
    for name, outcome in outcomes.items():
        tail = "\n".join([f"$ {outcome.command}", *outcome.output.splitlines()[-150:]])
        for folder in (results.parent, _ROOT):
            tail = tail.replace(f"{folder}{os.sep}", "")
        lines += ["", f"## {name.capitalize()}: {outcome.status} in {outcome.seconds:.0f} s", "", "```", tail, "```"]
        if name == "benchmark" and results.exists():  # also what it had finished, if it was cut short
            lines += ["", speed_report.write(json.loads(results.read_text()), results)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.exit(main())
