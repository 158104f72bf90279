import contextlib
import importlib
import io
import json
import os

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import grpo_ops
from grpo_ops import cli
from grpo_ops.cli import check
from grpo_ops.cli.workload import Workload, bare_products
from profiling import gpu, one_row, peers, speed, speed_report, whole_step
from profiling.cases import SUITES
from tests.observe import cpu_work
from tests.routes import DEVICE, needs_triton

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    monkeypatch.setitem(
        SUITES, "tiny", {"fp32-rollout-trainable": Workload(32, 16, 100, "fp32", "trainable", "rollout")}
    )

    monkeypatch.setattr(speed, "_QUICK_ROUNDS", 1)

    def run(*flags):
        output = tmp_path / "speed.json"
        speed.main(["--suite=tiny", "--device=cpu", f"--output={output}", *flags, "--without", peers.COMPILED])
        return json.loads(output.read_text())["cases"]["fp32-rollout-trainable"]

    return run


def test_peers_agree_and_missing_ones_are_named(benchmark, tmp_path, monkeypatch):
    monkeypatch.setitem(peers.PACKAGES, "Liger", "a_package_that_is_absent")
    case = benchmark()
    for name in (peers.OURS, peers.PLAIN, "TRL"):
        assert len(case["contenders"][name]["seconds"]) >= 3
        assert all(run["error"] < 1e-4 for run in case["contenders"][name]["tried"].values())
    assert "Liger is missing: not installed" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert benchmark("--resume") == case


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_is_never_timed(factor):
    def off(inputs):
        hidden, weight = inputs.step()()
        return {"": lambda: (hidden, weight * factor)}

    inputs, wrong = Workload(16, 8, 50, head="trainable").make_inputs(CPU), peers.Contender(off, compiles=True)
    case = speed.choose_settings(inputs, {"peer": wrong})
    assert not case["contenders"]
    assert "off by" in case["missing"]["peer"]
    with pytest.raises(peers.UnavailableError, match="off by"):
        speed.choose_settings(inputs, {peers.OURS: wrong})


def test_results_of_two_machines_are_not_mixed(benchmark, tmp_path):
    (tmp_path / "speed.json").write_text('{"hardware": "another", "cases": {}}')
    with pytest.raises(SystemExit, match="other hardware"):
        benchmark()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_floor_does_all_of_its_products(count):
    run = bare_products(torch.randn(2, 11, 8), torch.randn(50, 8), count, 16, 32)
    with cpu_work() as work:
        run()
    assert work.multiplications == count * 22 * 8 * 50


def test_the_workloads_logits_are_peaked():
    inputs = Workload(256, 64, 4096).make_inputs(CPU)
    logits = grpo_ops.defer_logits(inputs.hidden, inputs.weight)
    probabilities = grpo_ops.selective_log_softmax(logits, inputs.batch.tokens).exp()
    assert probabilities.median() > 0.5 > 0.05 > probabilities.min()


@pytest.mark.parametrize("path", sorted(speed.RESULTS.glob("speed_*.json")), ids=lambda path: path.name)
def test_the_committed_tables_show_the_committed_results(path, tmp_path, monkeypatch):
    monkeypatch.setattr(speed_report, "plot", lambda *_: None)
    speed_report.write(json.loads(path.read_text()), tmp_path / path.name)
    assert (tmp_path / path.name).with_suffix(".md").read_text() == path.with_suffix(".md").read_text()


@needs_triton
@pytest.mark.skipif(DEVICE.type != "cpu", reason="this process has not loaded Triton's interpreter")
def test_the_gpu_command_in_the_interpreter(tmp_path, monkeypatch):
    def in_this_process(arguments, seconds, environment):
        """A new process would repeat the kernels' first-use check, which is slow in the interpreter."""
        module, *flags = arguments
        if module == "pytest":
            return run_step(arguments, seconds, environment)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert not (cli if module == "grpo_ops" else importlib.import_module(module)).main(flags)
        return gpu.Outcome(module, "passed", 0, printed.getvalue())

    run_step, tests = gpu.run_step, tmp_path / "test_some.py"
    tests.write_text("import pytest\ndef test_runs(): pass\n@pytest.mark.host_only\ndef test_is_left_out(): 1 / 0\n")
    monkeypatch.setattr(check, "_ROUTES", [])
    monkeypatch.setattr(one_row, "CASES", [one_row.Case(512, 64)])
    monkeypatch.setattr(one_row, "TUNINGS", ["Full"])
    monkeypatch.setattr(gpu, "run_step", in_this_process)
    monkeypatch.setattr(speed, "_QUICK_ROUNDS", 1)
    monkeypatch.setitem(SUITES, "tiny", {"bf16-dense-trainable": Workload(8, 16, 48, "bf16", "trainable")})
    without = ["--without", peers.COMPILED, *peers.MEMORY_SAVERS]
    status = gpu.main(["--interpret", f"--output={tmp_path}", f"--tests={tests}", *without])
    report = (tmp_path / "gpu.md").read_text()
    assert status == 0, report
    assert "1 passed, 1 deselected" in report
    assert "the times mean nothing" in report
    assert "| bf16-dense-trainable |" in report
    assert report.index("packed: the trunk runs") < report.index("times its FLOPs") < report.index("All checks passed")
    assert report.count("| Shared |") == 2
    assert "| `Rollouts` |" in report
    assert "| `divergence` |" in report
    results = json.loads((tmp_path / "speed_gpu.json").read_text())
    assert results["route"] == "triton"
    assert "seconds" in results["cases"]["bf16-dense-trainable"]["contenders"][peers.TUNED]


def test_the_gpu_command_runs_the_kernels_tests_but_compiles_for_no_other_card(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(gpu, "run_step", lambda step, *_: steps.append(step) or gpu.Outcome("", "failed", 0, ""))
    assert gpu.main(["--interpret", f"--output={tmp_path}"]) == 1
    monkeypatch.undo()
    (command,) = (step for step in steps if step[0] == "pytest")
    collected = gpu.run_step([*command, "--collect-only"], 300, dict(os.environ)).output
    assert len(steps) == len(gpu._DEADLINES)  # though each has failed
    assert all(name in collected for name in ("test_routes.py", "test_attention.py", "test_on_device.py"))
    assert "test_compilation.py" not in collected


def test_the_whole_step_s_flops_are_those_that_torch_counts():
    config = transformers.Qwen3Config(num_attention_heads=16, num_key_value_heads=8, **whole_step.MODELS["tiny"])
    model, ids = transformers.Qwen3ForCausalLM(config).train(), torch.randint(96, (whole_step.GROUP, 30))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with FlopCounterMode(display=False) as counter:
        model(ids, use_cache=False, logits_to_keep=10).logits.sum().backward()
    attention = 18 * whole_step.GROUP * 30**2 / 2 * 16 * 8 * 2
    assert (
        whole_step.flops(model, 20, 10, whole_step.GROUP) - attention
        == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    )


def test_a_step_that_fails_or_overruns_is_reported():
    assert gpu.run_step(["a_module_that_is_absent"], 60, dict(os.environ)).status == "failed with exit status 1"
    assert gpu.run_step(["timeit", "while True: pass"], 0.2, dict(os.environ)).status == "ran out of time"
