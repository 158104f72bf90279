import itertools
import re
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import grpo_ops
from tests.offline import save_checkpoint
from tests.oracles import assert_near
from tests.step.alone import take_gradients
from tests.support import dense_logprobs

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "model_type"),
    [
        ("loop", "llama"),
        ("custom_loss", "llama"),
        ("distillation", "llama"),
        ("tool_calls", "llama"),
        ("trl_trainer", "llama"),
        ("vision_language", "vlm:qwen2_vl"),
    ],
)
def test_example_trains_its_adapters(script, model_type, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, "--model", save_checkpoint(tmp_path / "model", model_type), "--steps=2"])
    model = runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")["model"]

    # LoRA's second matrix starts at zero, where weight decay alone would leave it.
    sizes = torch.stack([tensor.norm() for name, tensor in model.named_parameters() if "lora_B" in name])
    assert ((sizes > 0) & sizes.isfinite()).all()


@pytest.fixture
def getting_started(tmp_path, monkeypatch):
    """The variables that the page's code leaves behind. Lost sharing, or a gap in the attention mask, raises."""
    monkeypatch.chdir(tmp_path)
    page, names = (EXAMPLES.parent / "docs/getting-started.md").read_text(), {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="grpo_ops")
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def logprobs_alone(model, prompts, tokens):
    """From the uncompiled model, one sequence at a time, with every completion token in the context."""
    model, rows = grpo_ops.uncompile(model), []
    for prompt, completion in zip(prompts, tokens, strict=True):
        logits = model(torch.cat([prompt[prompt != 0], completion])[None], use_cache=False).logits
        rows.append(dense_logprobs(logits[0, -len(completion) - 1 : -1], completion).float())
    return torch.stack(rows)


def test_getting_started_keeps_tool_output_in_the_context(getting_started):
    names, loss_mask = getting_started, getting_started["loss_mask"]
    assert loss_mask[:, 4:].any()
    assert not loss_mask[:, 2:4].any()
    expected = logprobs_alone(names["model"], names["prompts"], names["tokens"])
    torch.testing.assert_close(names["out"].logprobs[loss_mask], expected[loss_mask])


def test_getting_started_shows_the_tokens_that_sharing_saves(capsys, getting_started):
    found = re.search(r"Plan for \d+ rows of (\d+) tokens.*rank 0: (\d+) tokens run", capsys.readouterr().out, re.S)
    assert int(found[2]) < int(found[1])


def test_getting_started_s_qlora_step_has_the_uncompiled_model_s_gradient(getting_started):
    names, loss_mask, model = getting_started, getting_started["loss_mask"], getting_started["qlora"]
    assert model.is_loaded_in_4bit
    found = take_gradients(model)
    logprobs = logprobs_alone(model, names["prompts"], names["tokens"])
    (-logprobs * names["advantages"][:, None])[loss_mask].mean().backward()
    expected = take_gradients(model)
    assert expected.norm() > 0
    assert_near(found, expected, 1e-5)


@pytest.mark.filterwarnings("error:grpo_ops. completion_attention_mask")
@pytest.mark.parametrize(
    ("script", "model_type"), [("loop", "llama"), ("distillation", "llama"), ("vision_language", "vlm:qwen2_vl")]
)
def test_an_example_s_loss_mask_may_have_gaps(script, model_type, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example, gaps = runpy.run_path(str(EXAMPLES / f"{script}.py")), []

    def with_tool_output(*arguments):
        tokens, attention_mask, loss_mask = example["sample"](*arguments)
        loss_mask[:, 1] = False
        gaps.append(loss_mask[:, 2:].any())
        return tokens, attention_mask, loss_mask

    run = example.get("train") or example["distil"]
    monkeypatch.setitem(run.__globals__, "sample", with_tool_output)
    run(save_checkpoint(tmp_path, model_type), 1)
    assert gaps == [True]


@pytest.fixture
def tool_calls(monkeypatch):
    """The example's globals."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(str(EXAMPLES / "tool_calls.py"))["train"].__globals__


def test_an_episode_holds_the_tool_s_results_and_masks_them(tool_calls, monkeypatch):
    class Characters:
        eos_token_id = 0

        def encode(self, text, **_):
            return list(text.encode())

        def decode(self, ids, **_):
            return bytes(ids).decode()

    turns = iter([["Call: 2 * 3\n", "Answer: 9\n"], ["Call: 6 + 4\n"], ["Answer: 10\n"]])
    monkeypatch.setitem(tool_calls, "next_lines", lambda *_: [list(line.encode()) for line in next(turns)])
    right, wrong = tool_calls["play"](None, Characters(), ["?", "?"])

    assert bytes(right.completion) == b"Call: 2 * 3\nResult: 6\nCall: 6 + 4\nResult: 10\nAnswer: 10\n"
    assert bytes(itertools.compress(right.completion, right.is_action)) == b"Call: 2 * 3\nCall: 6 + 4\nAnswer: 10\n"
    assert bytes(wrong.completion) == b"Answer: 9\n"
    assert tool_calls["reward"](wrong, 2, 3, 4) < 0 < tool_calls["reward"](right, 2, 3, 4)


def test_the_tool_example_s_gradient_is_that_of_the_model_s_own_tokens(tool_calls, tmp_path, monkeypatch):
    played, reward = [], tool_calls["reward"]

    def noting(episode, *numbers):
        played.append((episode, reward(episode, *numbers)))
        return played[-1][1]

    monkeypatch.setitem(tool_calls, "reward", noting)
    monkeypatch.setattr(torch.optim, "AdamW", lambda *_, **__: mock.Mock())  # which leaves weights and gradients
    model = grpo_ops.uncompile(tool_calls["train"](save_checkpoint(tmp_path), 1))
    found = take_gradients(model)

    episodes, rewards = zip(*played, strict=True)
    assert any(each.is_action != sorted(each.is_action, reverse=True) for each in episodes)  # a turn after a result
    loss = 0
    for episode, advantage in zip(episodes, tool_calls["group_advantages"](torch.tensor(rewards)), strict=True):
        ids, is_action = (torch.tensor(each, device=model.device) for each in (episode.completion, episode.is_action))
        logits = model(torch.tensor([episode.prompt + episode.completion], device=model.device)).logits
        loss -= advantage * (dense_logprobs(logits[0, -len(ids) - 1 : -1], ids) * is_action).sum()
    (loss / sum(sum(each.is_action) for each in episodes)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    expected = take_gradients(model)
    assert expected.norm() > 0
    assert_near(found, expected, 1e-4)
