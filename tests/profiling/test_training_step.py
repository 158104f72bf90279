import json
import sys
import time

import pytest
import trl

from profiling import training_step
from tests.offline import save_checkpoint

pytestmark = pytest.mark.slow
AN_HOUR = 3600


def test_both_trainers_do_the_same_work_and_generation_is_timed_apart(tmp_path, monkeypatch):
    hours, clock, generate = [0], time.perf_counter, trl.GRPOTrainer._generate_and_score_completions

    def generate_for_an_hour(*arguments):
        hours[0] += 1
        return generate(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + hours[0] * AN_HOUR)
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_and_score_completions", generate_for_an_hour)
    arguments = [
        "--model",
        save_checkpoint(tmp_path / "model"),
        "--output",
        str(tmp_path),
        "--tokens=4",
        "--prompt=9",
        "--rounds=2",
    ]
    monkeypatch.setattr(sys, "argv", ["training_step", "lora", *arguments])
    training_step.main()
    (path,) = tmp_path.glob("training_step_*.json")
    results = json.loads(path.read_text())["lora"]
    stock, ours = results["trainers"].values()
    assert ours["prompt_and_completion_tokens"] == stock["prompt_and_completion_tokens"]
    assert results["first_update_difference"] < 1e-3
    for trainer in (stock, ours):
        assert (trainer["step_seconds"] // AN_HOUR, trainer["seconds_without_generation"] // AN_HOUR) == (1, 0)
