"""How time and memory grow when one size of the job grows tenfold, beside plain PyTorch.

python -m profiling.scaling
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.nn.functional import linear

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_allocated, time_interleaved
from grpo_ops.cli.support import default_device
from profiling.tables import table

RESULT = Path(__file__).parent / "results" / "scaling.md"


@dataclass(frozen=True)
class Sizes:
    B: int = 4
    T: int = 128
    H: int = 128
    V: int = 8000
    K: int = 0
    count: int = 1  # of whatever the job repeats


def picked(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def entropy(logits):
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


def loss(logits, tokens, sizes, **settings):
    sequences = len(settings["cu_seqlens"]) - 1 if settings else len(tokens)
    advantages = torch.linspace(1, 2, sequences, device=tokens.device)
    config = grpo_ops.LossConfig(loss_type="grpo")
    if isinstance(logits, grpo_ops.DeferredLogits):
        return grpo_ops.grpo_loss(logits, tokens, advantages, config=config, **settings).loss
    return grpo_ops.loss_from_logprobs(picked(logits, tokens), advantages, config=config, **settings).loss


def packed(logits, tokens, sizes):
    return loss(logits, tokens, sizes, cu_seqlens=torch.linspace(0, sizes.T, sizes.count + 1).long())


def over_support(logits, tokens, sizes):
    support = (tokens[..., None] + 3 * torch.arange(sizes.K, device=tokens.device)) % sizes.V
    if isinstance(logits, grpo_ops.DeferredLogits):
        return grpo_ops.selective_log_softmax(logits, tokens, support=support).sum()
    return logits.gather(-1, support).log_softmax(-1)[..., 0].sum()


def whole_vocabulary(logits, tokens, sizes):
    return picked(logits, tokens).sum()


def loss_for_each_sequence(logits, tokens, sizes):
    return sum(loss(row, ids, sizes) for row, ids in zip(logits.split(1), tokens.split(1), strict=True))


def token_by_token(logits, tokens, sizes):
    return sum(picked(row, token) + entropy(row) for row, token in zip(logits[0], tokens[0], strict=True))


def entropies(logits, tokens, sizes):
    return picked(logits, tokens).sum() + sum(entropy(logits).mean() for _ in range(sizes.count))


def added_to_themselves(logits, tokens, sizes):
    for _ in range(sizes.count):
        logits = logits + 0.1 * logits
    return picked(logits, tokens).sum()


JOBS = [  # what grows, the function, its usual sizes, and the field that is multiplied
    ("Sequences, B", loss, Sizes(), "B"),
    ("Tokens, T", loss, Sizes(), "T"),
    ("Tokens, at a small vocabulary", loss, Sizes(T=10000, H=16, V=256), "T"),
    ("Vocabulary, V", loss, Sizes(), "V"),
    ("Support, K", over_support, Sizes(H=256, K=200), "K"),
    ("For comparison: no support", whole_vocabulary, Sizes(H=256), None),
    ("Sequences packed into the same tokens", packed, Sizes(B=1, T=2048, count=16), "count"),
    ("Consumers: a loss for each sequence", loss_for_each_sequence, Sizes(T=16, H=256, V=32000), "B"),
    ("Consumers: log-prob and entropy for each token", token_by_token, Sizes(B=1, T=32, H=32, V=1000), "T"),
    ("Consumers: entropies of the same rows", entropies, Sizes(count=2), "count"),
    ("Steps of `z = z + 0.1 * z`", added_to_themselves, Sizes(count=2), "count"),
]


def prepare(function, sizes, make, device):
    torch.manual_seed(0)
    hidden = torch.randn(sizes.B, sizes.T, sizes.H, device=device).requires_grad_()
    weight = torch.randn(sizes.V, sizes.H, device=device).div_(sizes.H**0.5).requires_grad_()
    tokens = torch.randint(sizes.V, (sizes.B, sizes.T), device=device)
    return lambda: torch.autograd.grad(function(make(hidden, weight), tokens, sizes), (hidden, weight))


def measure(name, function, usual, field, device, rounds):
    sizes = [usual, *([replace(usual, **{field: 10 * getattr(usual, field)})] if field else [])]
    makers = grpo_ops.defer_logits, linear
    runs = {(make, each): prepare(function, each, make, device) for make in makers for each in sizes}
    for each in sizes:
        error = max(
            float((a - b).norm() / b.norm()) for a, b in zip(*(runs[make, each]() for make in makers), strict=True)
        )
        if not error < 1e-4:
            raise SystemExit(f"{name}: the gradients differ from plain PyTorch's by {error}")
    timings, cells = time_interleaved(runs, device, rounds=rounds, warmup=0), []
    for make in makers:
        milliseconds = [1000 * timings[make, each].median for each in sizes]
        mebibytes = [peak_allocated(runs[make, each], device) / MIB for each in sizes]
        for values in (milliseconds, mebibytes):
            growth = f" ({values[1] / values[0]:.1f}x)" if field else ""
            cells.append(" to ".join(f"{value:,.{0 if value >= 10 else 1}f}" for value in values) + growth)
    described = ", ".join(f"{key}={value}" for key, value in vars(usual).items() if key in "BTHV" or key == field)
    return [name, described, *cells]


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m profiling.scaling", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the names of the jobs to run")
    parser.add_argument("--output", type=Path, default=RESULT)
    arguments, device = parser.parse_args(argv), default_device()
    rows = [measure(*job, device, arguments.rounds) for job in JOBS if arguments.only in job[0]]
    header = ["Ten times the", "From", "ms", "MiB", "Plain ms", "Plain MiB"]
    arguments.output.write_text(
        "# Growth\n\n"
        f"From `python -m profiling.scaling`, on {describe_hardware(device)}: forward and backward in fp32, with a\n"
        f"trainable head and default options. Times are medians of {arguments.rounds} interleaved rounds. "
        "Memory is the peak of all\ntensors beyond the inputs, gradients included. "
        "Gradients are checked against plain PyTorch's.\n\n"
        f"{table(header, rows)}\n"
    )
    print(arguments.output.read_text())


if __name__ == "__main__":
    main()
