"""Where the cost of recording shows: a loop over single tokens, and a tiny step, beside plain PyTorch.

python -m profiling.overhead
"""

import copy
from pathlib import Path

import torch

import grpo_ops
from grpo_ops._measure import describe_hardware, time_interleaved
from grpo_ops.cli.support import default_device
from profiling.tables import table
from tests.support import PlainLM

RESULT = Path(__file__).parent / "results" / "overhead.md"


def log_softmax_loop(logits, ids):
    return torch.stack([row.log_softmax(-1).gather(-1, token) for row, token in zip(logits[0], ids.T, strict=True)])


def logsumexp_loop(logits, ids):
    return logits[0].gather(-1, ids.T)[:, 0] - torch.stack([row.logsumexp(-1) for row in logits[0]])


def one_call(logits, ids):
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])


CASES = {
    "`log_softmax` and `gather` on each of 512 tokens": (log_softmax_loop, (1, 512), 32003, 64, 9),
    "`logsumexp` on each of 512 tokens": (logsumexp_loop, (1, 512), 32003, 64, 9),
    "One call on 21 tokens": (one_call, (3, 8), 97, 32, 300),
}


def measure(use, shape, vocabulary, hidden, rounds, frozen, device):
    model, ids = PlainLM(vocabulary, hidden).to(device), torch.randint(vocabulary, shape, device=device)
    model.lm_head.requires_grad_(not frozen)
    models = {"plain": model, "ours": grpo_ops.compile(copy.deepcopy(model), strict=True)}
    steps = {name: lambda model=model: use(model(ids), ids).mean().backward() for name, model in models.items()}
    plain, ours = (timing.median * 1000 for timing in time_interleaved(steps, device, rounds=rounds).values())
    return [
        f"{vocabulary:,}",
        hidden,
        "frozen" if frozen else "trainable",
        f"{plain:.1f}",
        f"{ours:.1f}",
        f"{ours / plain:.1f}",
    ]


def main():
    device = default_device()
    rows = [[name, *measure(*case, frozen, device)] for name, case in CASES.items() for frozen in (True, False)]
    method = "Forward and backward of a model with two small layers, in fp32. Medians of interleaved runs."
    header = ["Loss", "V", "H", "Head", "Plain ms", "Compiled ms", "Ratio"]
    RESULT.write_text(f"{method}\nHardware: {describe_hardware(device)}.\n\n{table(header, rows)}\n")
    print(RESULT.read_text())


if __name__ == "__main__":
    main()
