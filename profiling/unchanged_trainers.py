"""Peak memory of loss code that never mentions grpo_ops, with and without `compile(model)`.

python -m profiling.unchanged_trainers
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_memory
from grpo_ops.cli.support import default_device
from profiling.spellings import SPELLINGS

RESULT = Path(__file__).parent / "results" / "unchanged_trainers.md"


class HeadOnly(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.lm_head = head

    def forward(self, hidden):
        return self.lm_head(hidden)


def measure(spelling, model, hidden, tokens, mask):
    """Peak bytes, and the result with its gradient, all from one forward and backward pass."""
    outcome = []

    def step():
        values = spelling(model(hidden), tokens, mask)
        outcome.extend([values.detach(), torch.autograd.grad(values.sum(), hidden)[0]])

    return peak_memory(step, hidden.device), outcome


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--output", type=Path, default=RESULT)
    arguments, device = parser.parse_args(argv), default_device()
    torch.manual_seed(0)
    head = nn.Linear(arguments.hidden, arguments.vocabulary, bias=False, device=device).requires_grad_(False)
    nn.init.normal_(head.weight, std=2 / arguments.hidden**0.5)
    models = HeadOnly(head), grpo_ops.compile(HeadOnly(head), strict=True)
    hidden = torch.randn(8, 129, arguments.hidden, device=device, requires_grad=True)
    tokens = torch.randint(arguments.vocabulary, (8, 128), device=device)
    mask = torch.rand(8, 128, device=device) > 0.05

    lines = [
        f"fp32, 1,024 tokens, H={arguments.hidden}, V={arguments.vocabulary}, frozen head.",
        f"Hardware: {describe_hardware(device)}.",
        "One forward and backward pass each. Memory is the peak beyond the inputs. The error is the larger of the",
        "result's and the gradient's, relative to the uncompiled model's norm.",
        "",
        "| Spelling | Plain MiB | Compiled MiB | Error |",
        "|---|--:|--:|--:|",
    ]
    for name, spelling in SPELLINGS.items():
        measure(spelling, models[1], hidden[:, :3], tokens[:, :2], mask[:, :2])  # loads code, and runs the pass
        plain, ours = (measure(spelling, model, hidden, tokens, mask) for model in models)
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(ours[1], plain[1], strict=True))
        if not error < 1e-4:
            raise SystemExit(f"{name} differs from the uncompiled model by {error}")
        lines.append(f"| {name} | {plain[0] / MIB:.0f} | {ours[0] / MIB:.0f} | {error:.0e} |")
        print(lines[-1], flush=True)
    arguments.output.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
