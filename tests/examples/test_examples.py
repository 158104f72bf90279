import runpy
import sys
from pathlib import Path

import pytest
import torch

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
