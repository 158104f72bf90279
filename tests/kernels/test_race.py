"""The race between the routes. Times are made up, so that the tests know which must win."""

import warnings
from dataclasses import replace

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions
from grpo_ops.kernels import choice, first_use, race
from grpo_ops.kernels.head import Head
from tests.oracles import assert_near, dense_scores
from tests.routes import DEVICE

pytest.importorskip("triton")
from grpo_ops.kernels.triton import fused_gemm, runtime, triton_routes
from profiling.call_counts import counting
from profiling.kernel_binaries import TARGETS

CONFIGS = [runtime.GemmConfig(64, columns, 16, 4, 2) for columns in (32, 64, 128)]
GEMMS, ROWS = [triton_routes.GemmRoute(config) for config in CONFIGS], triton_routes.RowsRoute()


def head_of(size=32, width=96, device=DEVICE):
    weight = torch.empty(width, size, device=device, dtype=torch.bfloat16).normal_()
    return Head((weight,), torch.zeros(width, device=device), 1.0, 10.0, torch.bfloat16)


def winner(route="auto", size=32):
    return choice.choose_route(head_of(size), KernelOptions(route=route))


@pytest.fixture
def small_race(monkeypatch):
    for name, value in {
        "_decisions": {},
        "_verdicts": {},
        "_warned": set(),
        "_prefers_triton": lambda *_: True,
    }.items():
        monkeypatch.setattr(choice, name, value)
    monkeypatch.setattr(first_use, "check_route", lambda *_: None)
    monkeypatch.setattr(triton_routes, "candidates", lambda *_, softcap: CONFIGS)
    monkeypatch.setattr(race, "is_worthwhile", lambda *_: True)
    monkeypatch.setattr(race, "_CHECKED_SHAPE", (40, 96))


@pytest.fixture
def times(small_race, monkeypatch):
    """Each route's time, to be changed at will, and under "races" the entrants of each race so far."""
    table = {**dict(zip(GEMMS, (3.0, 1.0, 2.0), strict=True)), ROWS: 2.5, "races": []}

    def time_routes(entrants, head, options):
        table["races"].append(entrants)
        return {route: table[route] for route in entrants}

    monkeypatch.setattr(race, "time_routes", time_routes)
    return table


def test_the_fastest_is_chosen_once_for_each_shape_of_head(times):
    heads = head_of(), head_of()
    state = torch.get_rng_state()
    assert [choice.choose_route(head, KernelOptions()) for head in heads] == [GEMMS[1]] * 2
    assert times["races"] == [[*GEMMS, ROWS]]
    assert torch.equal(torch.get_rng_state(), state)
    times[ROWS] = 0.5
    assert (winner(), winner(size=48), winner("triton", 48)) == (GEMMS[1], ROWS, ROWS)
    assert winner("triton_gemm", 48) == GEMMS[1]


def test_a_wrong_configuration_cannot_win_and_the_next_best_route_runs(times, monkeypatch):
    score_tile, wrong = fused_gemm.score_tile, CONFIGS[1:2]

    def faulty(block, *rest):
        return score_tile(replace(block, head=replace(block.head, scale=1.01)) if rest[-1] in wrong else block, *rest)

    monkeypatch.setattr(fused_gemm, "score_tile", faulty)
    with pytest.warns(RuntimeWarning, match="64x64x16.*are wrong"):
        assert winner() == GEMMS[2]

    wrong[:] = CONFIGS
    hidden, weight = (torch.randn(rows, 48, device=DEVICE, dtype=torch.bfloat16) / 2 for rows in (5, 96))
    tokens = torch.arange(5, device=DEVICE)
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", RuntimeWarning)
        found = [grpo_ops.selective_log_softmax(grpo_ops.defer_logits(hidden, weight), tokens) for _ in range(2)]
    assert ["The route 'triton_rows' runs" in str(warning.message) for warning in caught] == [True]
    assert_near(found, [dense_scores(hidden.double() @ weight.double().T, tokens)[0]] * 2, 1e-6)
    with pytest.raises(RuntimeError, match=r"route is 'triton_gemm'.*failed at this head's size"):
        winner("triton_gemm", 48)


def test_a_winner_that_fails_its_first_use_gives_way_to_the_second(times, monkeypatch):
    monkeypatch.setattr(first_use, "check_route", lambda route, *_: 1 / (route != GEMMS[1]))
    with pytest.warns(RuntimeWarning, match="failed its first-use check.*ZeroDivisionError"):
        assert winner() == GEMMS[2]


def test_a_route_that_fails_only_on_the_head_s_own_strides_is_left_out(times, monkeypatch):
    score_tile = fused_gemm.score_tile
    monkeypatch.setattr(
        fused_gemm,
        "score_tile",
        lambda block, *rest: 1 / block.head.weights[0].is_contiguous() and score_tile(block, *rest),
    )
    head = head_of()
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError.*'triton_rows' runs"):
        assert choice.choose_route(replace(head, weights=(head.weights[0].T.contiguous().T,)), KernelOptions()) == ROWS


def test_a_workspace_too_small_to_time_does_not_decide_for_the_others(times, monkeypatch):
    monkeypatch.setattr(race, "is_worthwhile", lambda _, options: options.workspace_bytes != 2**20)
    found = [choice.choose_route(head_of(), KernelOptions(workspace_bytes=size)) for size in (2**20, None, 2**31)]
    assert (found, len(times["races"])) == ([GEMMS[0], GEMMS[1], GEMMS[1]], 1)


def test_deterministic_runs_time_nothing(times, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert (winner(), times["races"]) == (GEMMS[0], [])


def test_a_race_that_finds_no_memory_does_not_stop_the_call(small_race, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(race, "time_routes", exhausted)
    with pytest.warns(RuntimeWarning, match="no memory to time the routes"):
        assert winner() == GEMMS[0]


@pytest.mark.slow
def test_a_real_race_times_every_route(small_race, monkeypatch):
    monkeypatch.setattr(race, "_TRIAL_FLOPS", 1e5)
    monkeypatch.setattr(race, "_TRIAL_ROWS", 8)
    decision = choice.decide(head_of(), KernelOptions())
    assert (list(decision.seconds), decision.faults) == ([*GEMMS, ROWS], [])
    assert decision.seconds[decision.route] == min(decision.seconds.values()) > 0


@pytest.mark.slow
@pytest.mark.host_only
@pytest.mark.parametrize(("size", "width"), [(896, 151936), (576, 49152), (4096, 32001)])
def test_the_trial_holds_a_millisecond_of_the_fastest_card_s_work(size, width, monkeypatch):
    monkeypatch.setattr(race, "time_interleaved", lambda runs, _: {name: race_once(run) for name, run in runs.items()})

    def race_once(run):
        with counting("triton_rows") as counts:
            run()
        return type("Timing", (), {"median": counts.flops / 2.25e15})

    head = Head((torch.empty(width, size, dtype=torch.bfloat16),), None, 1.0, None, torch.bfloat16)
    assert 2e-3 <= race.time_routes([ROWS], head, KernelOptions())[ROWS] <= 5e-3  # two GEMMs


@pytest.mark.host_only
def test_configurations_are_pruned_by_shared_memory():
    small = replace(TARGETS["sm_80"], shared_memory=48 * 1024)
    assert runtime.candidates(small, torch.bfloat16, softcap=False) == [runtime.GemmConfig(128, 128, 32, 8, 3)]


def block_shapes():
    targets = [runtime.target_of(DEVICE)] if DEVICE.type == "cuda" else TARGETS.values()
    found = [config for target in targets for config in runtime.candidates(target, torch.bfloat16, softcap=False)]
    # Warps and stages mean nothing to the interpreter.
    return dict.fromkeys(replace(config, warps=8, stages=2) if runtime.INTERPRETED else config for config in found)


@pytest.mark.slow
@pytest.mark.parametrize("config", block_shapes(), ids=str)
def test_every_configuration_is_right(config):
    first_use.check_route(
        triton_routes.GemmRoute(config), DEVICE, torch.float16 if config.rows == 64 else torch.bfloat16
    )
