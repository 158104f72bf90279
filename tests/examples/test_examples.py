import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import grpo_ops
from tests.offline import save_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "model_type"),
    [
        ("loop", "llama"),
        ("custom_loss", "llama"),
        ("distillation", "llama"),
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


@pytest.mark.filterwarnings("error:grpo_ops. completion_attention_mask")
def test_getting_started_keeps_tool_output_in_the_context():
    page, names = (EXAMPLES.parent / "docs/getting-started.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    model, loss_mask = grpo_ops.uncompile(names["model"]), names["loss_mask"]
    assert loss_mask[:, 4:].any()
    for row, (prompt, tokens) in enumerate(zip(names["prompts"], names["tokens"], strict=True)):
        logits = model(torch.cat([prompt[prompt != 0], tokens])[None]).logits[0, -len(tokens) - 1 : -1]
        expected = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
        torch.testing.assert_close(names["out"].logprobs[row, loss_mask[row]], expected[loss_mask[row]])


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
