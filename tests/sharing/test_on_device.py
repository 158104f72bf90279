"""Whole models through the attention op, in the precisions of a GPU. Without one, a stand-in takes flash's place."""

import copy

import pytest
import torch

import grpo_ops
from grpo_ops.kernels.attention import cuda, kernel_choice
from grpo_ops.kernels.attention.blockwise import SdpaBlocks
from grpo_ops.kernels.attention.cuda import VarlenFlash
from grpo_ops.sharing import attention, probe, trial
from tests.flash import flash_on_cpu
from tests.routes import DEVICE
from tests.sharing.groups import build, force_boxes, grouped_rows, step


@pytest.fixture(autouse=True)
def _a_gpu_s_kernels(monkeypatch):
    def candidates(device, dtype, head_size):
        return [VarlenFlash(), SdpaBlocks()] if dtype.itemsize == 2 else [SdpaBlocks()]

    if DEVICE.type == "cpu":
        monkeypatch.setattr(kernel_choice, "candidates", candidates)
        monkeypatch.setattr(probe, "_REPEATS_ON_CPU", probe._REPEATS_ON_DEVICE)
        for module in (attention, trial):
            monkeypatch.setattr(module, "with_tiled_sdpa", lambda _: cuda.with_tiled_sdpa(torch.device("cuda")))
    kernel_choice.choose_kernel.cache_clear()
    yield
    kernel_choice.choose_kernel.cache_clear()


def batch_on_device():
    return {name: each.to(DEVICE) for name, each in grouped_rows(scale=6).batch().items()}


@pytest.mark.filterwarnings("error:grpo_ops", "error:The attention kernel")
@pytest.mark.parametrize(
    ("model_type", "precision", "in_boxes"),
    [
        ("qwen3", "fp32", False),
        ("qwen3", "bf16", False),
        ("qwen3", "autocast", False),
        ("qwen3", "bf16", True),
        ("mistral", "bf16", False),
        ("qwen3_moe", "bf16", False),
    ],
)
def test_sharing_is_as_near_to_fp32_as_the_plain_batch(model_type, precision, in_boxes, monkeypatch):
    model, batch = build(model_type, num_key_value_heads=2)[0].to(DEVICE).train(), batch_on_device()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    exact = step(grpo_ops.compile(copy.deepcopy(model.bfloat16().float()), share_prefixes=False), batch)
    model.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    if in_boxes:
        force_boxes(monkeypatch)
    with flash_on_cpu(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "autocast"):
        plain, ours = (step(grpo_ops.compile(model, share_prefixes=share), batch) for share in (False, None))
    assert (ours[2].form, bool(ours[2].why_boxes)) == ("packed", in_boxes)
    for found, unshared, expected in zip(ours[:2], plain[:2], exact[:2], strict=True):
        assert (found - expected).norm() <= 2 * (unshared - expected).norm() + 1e-5 * expected.norm()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the stand-in can be made to fail")
def test_a_check_that_fails_within_the_probe_is_heard():
    model = build("qwen3")[0].bfloat16()
    with flash_on_cpu(upper_left=True), pytest.warns(RuntimeWarning, match="failed its first-use check") as caught:
        assert [step(model, batch_on_device())[2].form for _ in range(2)] == ["packed"] * 2
    assert len(caught) == 1
