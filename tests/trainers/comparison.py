"""Runs a trainer's function on a model's ordinary logits, and again under `compile(strict=True)`."""

import torch

import grpo_ops
from tests.observe import cpu_work
from tests.oracles import relative_error
from tests.routes import DEVICE
from tests.support import PlainLM, gradients_of

V, H = 307, 16
IDS = (torch.arange(24).view(3, 8) * 13 % V).to(DEVICE)


def compare(function, *, frozen=True):
    """Returns the GEMMs of the compiled model's forward pass of `function` and of all that its backward adds."""
    model = PlainLM(V, H).to(DEVICE)
    model.lm_head.requires_grad_(not frozen).bias.requires_grad_(False)
    model.lm_head.weight.data.mul_(4)

    def outcome():
        logits = model(IDS)
        values = function(logits, IDS.roll(-1, 1)).float().cpu()
        return values.detach(), gradients_of(model, values)

    expected = outcome()
    grpo_ops.compile(model, strict=True)
    with cpu_work() as work:
        found = outcome()
    assert all(error < 1e-5 for error in map(relative_error, found, expected))
    trunk = 2 * 3 * IDS.numel() * H * H
    return round((work.multiplications - trunk) / (IDS.numel() * V * H), 2)
