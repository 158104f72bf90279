import json
import sys

from profiling import training_step


def test_both_trainers_do_the_same_work(checkpoint, tmp_path, monkeypatch):
    arguments = ["lora", "--model", checkpoint(), "--output", str(tmp_path), "--tokens=4", "--rounds=2"]
    monkeypatch.setattr(sys, "argv", ["training_step", *arguments])
    training_step.main()
    (path,) = tmp_path.glob("training_step_*.json")
    stock, ours = json.loads(path.read_text())["lora"]["trainers"].values()
    assert ours["prompt_and_completion_tokens"] == stock["prompt_and_completion_tokens"]
    assert ours["seconds_without_generation"] <= ours["step_seconds"]
