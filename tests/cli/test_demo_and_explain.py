"""`demo` and `explain`, on a tiny model in a folder."""

import dataclasses
import random
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from grpo_ops.cli import demo, main
from tests import tiny_models
from tests.routes import DEVICE, every_triton_route
from tests.support import dense_logprobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    words = ["<unk>", "<s>", "</s>", *demo.CITIES]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(path)
    tiny_models.build("llama", vocab_size=len(words))[0].save_pretrained(path)
    return str(path)


def test_demo(folder, capsys):
    assert main(["demo", "--model", folder, "--steps", "2"]) == 0
    printed = capsys.readouterr().out
    for part in (
        "step   2/2",
        "Reward by step",
        "before:",
        "after:",
        "grpo_ops::sweep",
        "whole step",
        "plain PyTorch",
        "MiB",
    ):
        assert part in printed


def test_a_step_of_the_demo_makes_the_rewarded_answers_likelier(folder):
    model, tokenizer = demo.load(folder, DEVICE, torch.float32)
    tasks = [demo.Task.draw(random.Random(0))]
    rollout = demo.roll_out(model, tokenizer, tasks, demo.GROUP_SIZE)
    rollout = dataclasses.replace(rollout, rewards=torch.arange(demo.GROUP_SIZE, device=DEVICE) % 2.0)

    def lead():
        ids, start = torch.cat([rollout.prompt_ids, rollout.completion_ids], 1), rollout.prompt_ids.shape[1]
        logprobs = dense_logprobs(model(ids).logits[:, start - 1 : -1], rollout.completion_ids)
        return ((logprobs * rollout.loss_mask).sum(1) * (rollout.rewards - 0.5)).sum().item()

    before = lead()
    demo.train_step(model, torch.optim.SGD(model.parameters(), lr=0.01), rollout)
    assert lead() > before + 1e-3


@every_triton_route
def test_demo_on_a_triton_route(folder, route, capsys, monkeypatch):
    from grpo_ops.kernels.triton import runtime

    main(["demo", "--model", folder, "--steps", "1", "--route", route])  # the first use checks every kernel
    launched, launch = set(), runtime.launch
    monkeypatch.setattr(
        runtime, "launch", lambda kernel, *a, **k: (launched.add(kernel.__name__), launch(kernel, *a, **k))
    )
    assert main(["demo", "--model", folder, "--steps", "1", "--route", route]) == 0
    assert launched == ({"reduce_kernel"} if route == "triton_rows" else {"gemm_kernel", "merge_kernel"})
    if DEVICE.type == "cpu":
        monkeypatch.setattr(runtime, "INTERPRETED", False)
        assert main(["demo", "--model", "never loaded", "--route", route]) == 1
        assert f"--route {route} needs a CUDA or ROCm device" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "finished", "expected"),
    [
        ("The poet lives in Rome.", True, 1),
        ("The poet lives in Rome.", False, 0.5),
        ("the is Rome", True, 0.5),
        ("The poet lives in Rome or Oslo.", True, 0),
        ("The poet lives in Oslo.", True, 0),
        ("The poet lives in Romeo.", True, 0),
    ],
)
def test_reward(answer, finished, expected):
    assert demo.Task("", "poet", "Rome").reward(answer, finished) == expected


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_moe", "vlm:qwen2_vl", "bert"])
def test_explain_needs_only_a_config(model_type, tmp_path, capsys):
    tiny_models.build(model_type)[0].config.save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--batch", "16", "--tokens", "2048"]) == 0
    printed = capsys.readouterr().out
    assert "logits [16, 2048, 211], float32" in printed
    assert "never built: 26.4 MiB" in printed
    assert ("Folded: linear, truediv, tanh, mul" in printed) == (model_type == "gemma2")


@pytest.mark.parametrize("command", [["demo", "--model"], ["explain"]])
@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no/such/folder", "empty"])
def test_a_missing_model_is_one_line(command, name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert main([*command, name]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"grpo-ops {command[0]}: cannot load the model {name!r}: ")


def test_module_entry_point_refuses_a_bad_flag():
    result = subprocess.run([sys.executable, "-m", "grpo_ops", "demo", "--steps", "0"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "'0' is not a positive integer" in result.stderr
