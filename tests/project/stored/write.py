"""Writes PREFIX.pt and PREFIX_settings.pt with the installed release: `python -m tests.project.stored.write PREFIX`.

Release 82edf98 wrote format_1, and 6a72102 wrote format_2. Never write those again with a later one.
"""

import sys
import warnings

import torch

import grpo_ops
from tests.project.stored.model import IDS, TinyLM

if __name__ == "__main__":
    torch.manual_seed(0)
    options = grpo_ops.KernelOptions(route="torch", row_tile=2)
    config = grpo_ops.LossConfig(loss_type="grpo", epsilon_high=0.28)
    model = grpo_ops.compile(TinyLM(), options=options)
    with warnings.catch_warnings(action="ignore"):
        eval(compile("model(IDS).sort()", "user.py", "eval"))  # the model remembers where it has warned
    grpo_ops.compile(model, strict=True, options=options)
    with torch.no_grad():
        output = grpo_ops.grpo_loss(model(IDS), IDS, torch.tensor([1.0, -0.5]), config=config)
    torch.save(model, f"{sys.argv[1]}.pt")
    torch.save({"config": config, "options": options, "output": output}, f"{sys.argv[1]}_settings.pt")
