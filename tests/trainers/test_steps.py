"""Each trainer gets its own numbers under `strict`, from the GEMMs that the manual gives."""

import copy

import pytest
import torch

import grpo_ops
from tests.observe import cpu_work
from tests.oracles import relative_error
from tests.routes import DEVICE
from tests.support import gradients_of
from tests.trainers.steps import STEPS, policy

V, H = 307, 4  # as in a real batch, there are far more tokens than H, and so few rows' logits are kept
IDS = (torch.arange(72).view(3, 24) * 13 % V).to(DEVICE)


def outcome(step, model, *, trains_entropy):
    with cpu_work() as work:
        logprobs, entropy = (each.float().cpu() for each in step(model, IDS))
        gradients = gradients_of(model, logprobs + 0.3 * entropy if trains_entropy else logprobs)
    return [logprobs, entropy, gradients], work.multiplications


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_trainer(releases, name, dtype):
    step, tolerance = STEPS[name](releases), 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    for frozen, trains_entropy in [(False, False), (False, True), (True, False), (True, True)]:
        model = policy(V, H).to(DEVICE, dtype)
        model.lm_head.requires_grad_(not frozen)
        # The interpreter lacks a bf16 constant that the kernels need, and ordinary bf16 logits are rounded.
        with torch.compiler.set_stance("force_eager"):
            expected, plain = outcome(step, copy.deepcopy(model).float(), trains_entropy=trains_entropy)
        grpo_ops.compile(model, strict=True)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode(), cpu_work() as work:
                scores = [each.float().cpu() for each in step(model, IDS)]
            assert all(error < tolerance for error in map(relative_error, scores, expected))
            assert work.multiplications <= plain / (3 - frozen)
        (found, first), (_, second) = (outcome(step, model, trains_entropy=trains_entropy) for _ in range(2))
        assert all(error < tolerance for error in map(relative_error, found, expected))
        assert first == second <= (2 if frozen and not trains_entropy else 4) * plain / (3 - frozen)
