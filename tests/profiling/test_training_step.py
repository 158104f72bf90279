import json
import time

import pytest
import trl

from grpo_ops.sharing.running import plans
from profiling import training_step
from tests.offline import save_checkpoint

pytestmark = pytest.mark.slow
AN_HOUR = 3600


@pytest.mark.parametrize("has_lora", [False, True])
def test_both_trainers_take_their_own_step_and_generation_is_timed_apart(tmp_path, monkeypatch, has_lora):
    hours, clock, generate = [0], time.perf_counter, trl.GRPOTrainer._generate_and_score_completions

    def generate_for_an_hour(*arguments):
        hours[0] += 1
        return generate(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + hours[0] * AN_HOUR)
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_and_score_completions", generate_for_an_hour)
    monkeypatch.setattr(training_step, "CASES", {"tiny": training_step.Case(has_lora, 30, 6)})
    with plans.listening() as reports:
        training_step.main(["--model", save_checkpoint(tmp_path / "model"), f"--output={tmp_path}", "--rounds=2"])
    (path,) = tmp_path.glob("training_step_*.json")
    results = json.loads(path.read_text())["tiny"]
    assert has_lora or results["update_difference"] < 1e-3
    assert len(reports) == 3
    assert "with a backward pass: 8 rows of 288 tokens" in str(reports[-1])
    for trainer in results["trainers"].values():
        assert trainer["prompt_and_completion_tokens"] == [[8 * 30, 8 * 6]] * 2
        assert [trainer[name]["seconds"] // AN_HOUR for name in ("with_generation", "without_generation")] == [1, 0]
