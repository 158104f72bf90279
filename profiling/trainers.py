"""GEMMs and peak memory of other trainers' own code, with and without `compile(model)`. Run `make test-trainers` first.

python -m profiling.trainers  # without a GPU, with TRITON_INTERPRET=1
"""

import argparse
import copy
from pathlib import Path
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_allocated
from grpo_ops.cli.support import default_device
from profiling.tables import table
from tests.trainers.releases import Releases
from tests.trainers.steps import STEPS, policy

RESULT = Path(__file__).parent / "results" / "trainers.md"
ROWS_PER_FEATURE = 16  # N / H, for both figures: a call keeps the logits of at most H rows


def train(step, model, ids, entropy_coef=0):
    logprobs, entropy = step(model, ids)
    (logprobs + entropy_coef * entropy if entropy_coef else logprobs).sum().backward()
    model.zero_grad()


def flops(work):
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        work()
    return counter.get_total_flops()


def pair(vocabulary, size, frozen, device):
    model = policy(vocabulary, size).to(device)
    model.lm_head.requires_grad_(not frozen)
    return model, grpo_ops.compile(copy.deepcopy(model), strict=True)


def distinct_ids(vocabulary, rows, width, device):
    """Without layers, equal ids would give equal rows, which are swept once."""
    return torch.randperm(vocabulary, device=device)[: rows * width].view(rows, width)


def gemms(step, frozen, entropy_coef, device):
    """In units in which plain PyTorch takes 2 or 3."""
    ids, models = distinct_ids(1000, 4, 32, device), pair(1000, 128 // ROWS_PER_FEATURE, frozen, device)
    plain, ours = (flops(lambda model=model: train(step, model, ids, entropy_coef)) for model in models)
    return f"{ours / plain * (3 - frozen):.2f}"


def memory(step, frozen, arguments, device):
    ids = distinct_ids(arguments.vocabulary, 8, arguments.tokens // 8, device)
    # Kernels allocate nothing, and would take the interpreter minutes.
    with torch.compiler.set_stance("force_eager"), mock.patch("triton.runtime.interpreter.InterpretedFunction.run"):
        models = pair(arguments.vocabulary, arguments.tokens // ROWS_PER_FEATURE, frozen, device)
        return [f"{peak_allocated(lambda m=model: train(step, m, ids), device) / MIB:.0f}" for model in models]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", default=".venv-trainers")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--output", type=Path, default=RESULT)
    arguments, device, rows = parser.parse_args(argv), default_device(), []
    for name, load in STEPS.items():
        torch.manual_seed(0)
        with Releases(arguments.trainers) as releases:
            step = load(releases)
            counts = [gemms(step, frozen, coef, device) for frozen in (True, False) for coef in (0, 0.1)]
            plain, frozen = memory(step, True, arguments, device)
            rows.append([name, *counts, plain, frozen, *memory(step, False, arguments, device)])
        print(rows[-1], flush=True)
    header = ["Trainer", "GEMMs, frozen", "with an entropy bonus", "GEMMs, trainable", "with an entropy bonus"]
    header += ["MiB, frozen: plain", "compiled", "MiB, trainable: plain", "compiled"]
    method = f"""Each trainer's own code from the model's call to log-probs and entropies, and a backward pass.
In fp32 with {ROWS_PER_FEATURE} times as many tokens as H, on a model without layers.
Hardware: {describe_hardware(device)}.

GEMMs are counted at 128 tokens and V=1,000, where plain PyTorch takes 2 (frozen) or 3 (trainable).
Memory is the peak of all tensors for {arguments.tokens:,} tokens at V={arguments.vocabulary:,}, with no entropy bonus.
`torch.compile` is off, which costs plain PyTorch memory in verl, OpenRLHF, SkyRL and torchtitan.
"""
    arguments.output.write_text(f"{method}\n{table(header, rows)}\n")


if __name__ == "__main__":
    main()
