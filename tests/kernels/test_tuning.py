"""The choice among the product's configurations. Times are made up, so that the tests know which must win."""

from dataclasses import replace

import pytest
import torch

from grpo_ops.kernels.first_use import check_route
from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.products import Workspace
from grpo_ops.kernels.route import Block
from tests.routes import DEVICE

pytest.importorskip("triton")
from grpo_ops.kernels.triton import configs, gemm, routes, runtime, tuning
from profiling.kernel_binaries import TARGETS

CONFIGS = [configs.GemmConfig(64, columns, 16, 4, 2) for columns in (32, 64, 128)]


def block_of(count, size=32):
    hidden, weight = (torch.randn(rows, size, device=DEVICE, dtype=torch.bfloat16) for rows in (count, 96))
    vector = torch.ones(count, device=DEVICE)
    head = Head((weight,), torch.zeros(96, device=DEVICE), 1.0, 10.0, torch.bfloat16)
    return Block(Rows(hidden, vector.long(), vector, vector), head, Workspace(DEVICE))


@pytest.fixture
def timed(monkeypatch):
    """The times handed out so far: the second of each three is the best."""
    times = []

    def milliseconds(run, device):
        times.append((3.0, 1.0, 2.0)[len(times) % 3])
        return times[-1]

    replacements = {"_chosen": {}, "_TRIAL_ROWS": 40, "_milliseconds": milliseconds, "_should_time": lambda _: True}
    for name, value in {**replacements, "candidates": lambda *_, softcap: CONFIGS}.items():
        monkeypatch.setattr(tuning, name, value)
    return times


def test_the_fastest_is_chosen_once_for_any_number_of_rows(timed):
    blocks = [block_of(count) for count in (3, 1, 500)]
    state = torch.get_rng_state()
    assert [tuning.config_for(block) for block in blocks] == [CONFIGS[1]] * 3
    assert len(timed) == 3
    assert torch.equal(torch.get_rng_state(), state)
    tuning.config_for(block_of(3, size=48))
    assert len(timed) == 6


def test_a_wrong_configuration_cannot_win(timed, monkeypatch):
    sweep, wrong = gemm.sweep, CONFIGS[1:2]

    def faulty(block, *rest):
        return sweep(replace(block, head=replace(block.head, scale=1.01)) if rest[-1] in wrong else block, *rest)

    monkeypatch.setattr(gemm, "sweep", faulty)
    with pytest.warns(RuntimeWarning, match="left out.*columns=64.*are wrong"):
        assert tuning.config_for(block_of(3)) == CONFIGS[2]
    wrong[:] = CONFIGS
    with pytest.raises(RuntimeError, match="every configuration of 'triton_gemm' failed"):
        tuning.config_for(block_of(3, size=48))


def test_deterministic_runs_time_nothing(monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(tuning, "_WORTH_TIMING", 1)
    assert tuning._should_time(block_of(3))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not tuning._should_time(block_of(3))


def test_configurations_are_pruned_by_shared_memory():
    small = replace(TARGETS["sm_80"], shared_memory=48 * 1024)
    assert configs.candidates(small, torch.bfloat16, softcap=False) == [configs.GemmConfig(128, 128, 32, 8, 3)]


def block_shapes():
    targets = [runtime.target_of(DEVICE)] if DEVICE.type == "cuda" else TARGETS.values()
    found = [config for target in targets for config in configs.candidates(target, torch.bfloat16, softcap=False)]
    # Warps and stages mean nothing to the interpreter.
    return dict.fromkeys(replace(config, warps=8, stages=2) if runtime.INTERPRETED else config for config in found)


@pytest.mark.parametrize("config", block_shapes(), ids=str)
def test_every_configuration_is_right(config, monkeypatch):
    monkeypatch.setattr(routes, "config_for", lambda _: config)
    check_route(routes.GemmRoute(), DEVICE, torch.float16 if config.rows == 64 else torch.bfloat16)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU's clock")
def test_real_timing_picks_a_candidate(monkeypatch):
    monkeypatch.setattr(tuning, "_WORTH_TIMING", 1)
    monkeypatch.setattr(tuning, "_chosen", {})
    assert tuning.config_for(block_of(3)) in configs.candidates(runtime.target_of(DEVICE), torch.bfloat16, softcap=True)
