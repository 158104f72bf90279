"""Time and memory of a divergence from a teacher, beside PyTorch, TRL and Liger. Run `make peers` first.

python -m profiling.distillation
"""

import argparse
import importlib.util
import math
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import linear

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_memory, time_interleaved, time_once
from grpo_ops.cli.support import default_device
from grpo_ops.cli.workload import bare_products
from profiling.tables import table

RESULT = Path(__file__).parent / "results" / "distillation.md"
CASES = [("reverse_kl", False), ("jsd", False), ("reverse_kl", True)]
BETAS = {"reverse_kl": 1.0, "jsd": 0.5}
BARE, PLAIN = "Bare GEMM", "PyTorch"


def by_hand(kind, student, teacher):
    dtype = torch.promote_types(student.dtype, torch.float32)
    student, teacher = student.to(dtype).log_softmax(-1), teacher.to(dtype).log_softmax(-1)
    if kind == "reverse_kl":
        return (student.exp() * (student - teacher)).sum(-1)
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (student.exp() * (student - mixture) + teacher.exp() * (teacher - mixture)).sum(-1) / 2


def contenders(kind, student, teacher, without):
    """Each one's settings, as functions that give the mean over tokens."""

    def on(make, loss):
        return {"": lambda: loss(make(*student), make(*teacher))}

    def trl(columns):
        from trl.kernels import chunked_divergence

        function, arguments = (
            chunked_divergence.ChunkedDivergenceFunction,
            (*student, None, *teacher, None, BETAS[kind]),
        )
        with mock.patch.object(chunked_divergence, "VOCAB_CHUNK_SIZE", columns):
            return gradients(lambda: function.apply(*arguments)[0].mean(), student)

    def liger(rows, compiled):
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        loss = LigerFusedLinearJSDLoss(0.0, 1.0, BETAS[kind], compiled=compiled, chunk_size=rows)
        return gradients(lambda: loss(*student, *teacher, student[0].new_zeros(len(student[0])).long()), student)

    defer, formula = grpo_ops.defer_logits, partial(by_hand, kind)
    losses = {
        PLAIN: on(linear, lambda *logits: formula(*logits).mean()),
        "The same code, deferred": on(defer, lambda *logits: formula(*logits).mean()),
        "`map_rows`": on(defer, partial(grpo_ops.map_rows, formula, reduction="mean")),
        "`divergence`": on(defer, partial(grpo_ops.divergence, kind=kind, reduction="mean")),
    }
    found = {name: {"": partial(gradients, settings[""], student)} for name, settings in losses.items()}
    if importlib.util.find_spec("trl") is not None:
        found["TRL"] = {f"{columns} columns": partial(trl, columns) for columns in (8192, 2048, 1024)}
    if importlib.util.find_spec("liger_kernel") is not None:
        settings = [(256, True), (64, True), (32, False)]
        found["Liger"] = {f"{rows} rows{', compiled' * on}": partial(liger, rows, on) for rows, on in settings}
    return {name: settings for name, settings in found.items() if name not in without}


def gradients(loss, student):
    return torch.autograd.grad(loss(), [each for each in student if each.requires_grad])


def fastest(settings, device):
    """Also warms it up."""
    for name, work in settings.items():
        if "compiled" in name:
            work()
    return min(settings.items(), key=lambda setting: time_once(setting[1], device))


def measure(kind, trainable, arguments, device):
    torch.manual_seed(0)
    shapes = (arguments.tokens, arguments.hidden), (arguments.vocabulary, arguments.hidden)
    teacher = [torch.randn(shape, device=device) * scale for shape, scale in zip(shapes, (1, 0.1), strict=True)]
    student = [each + 0.3 * each.std() * torch.randn_like(each) for each in teacher]
    student, teacher = ([each.to(getattr(torch, arguments.dtype)) for each in head] for head in (student, teacher))
    rows = slice(8)
    exact = student[0][rows].double().requires_grad_()
    logits = linear(exact, student[1].double()), linear(teacher[0][rows].double(), teacher[1].double())
    (expected,) = torch.autograd.grad(by_hand(kind, *logits).sum() / arguments.tokens, exact)
    student[0].requires_grad_(), student[1].requires_grad_(trainable)

    chosen = {
        name: fastest(settings, device)
        for name, settings in contenders(kind, student, teacher, arguments.without).items()
    }
    works = {name: work for name, (_, work) in chosen.items()} | {BARE: bare_products(*student, 1, 1024, 2048)}
    seconds = {
        name: each.median for name, each in time_interleaved(works, device, rounds=arguments.rounds, warmup=0).items()
    }
    lines = []
    for name, (setting, work) in chosen.items():
        found = []
        peak = peak_memory(lambda work=work, found=found: found.append(work()[0][rows]), device)
        error = (found[0] - expected).norm() / expected.norm()
        ratios = seconds[name] / seconds[BARE], seconds[PLAIN] / seconds[name]
        lines.append(
            [
                name,
                setting,
                f"{seconds[name]:.3g}",
                *(f"{each:.2f}" for each in ratios),
                f"{peak / MIB:,.0f}",
                f"{error:.0e}",
            ]
        )
    header = ["", "Best setting", "Seconds", "Bare GEMMs", "Speed over PyTorch", "MiB", "Error"]
    return f"## {kind}, {'trainable' if trainable else 'frozen'} head\n\n{table(header, lines)}\n"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 256, "hidden": 896, "vocabulary": 151936, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--output", type=Path, default=RESULT)
    arguments, device = parser.parse_args(argv), default_device()
    parts = [
        f"""Forward and backward of the mean over tokens, in {arguments.dtype},
with N={arguments.tokens}, H={arguments.hidden}, V={arguments.vocabulary:,}.
Hardware: {describe_hardware(device)}.

Times are medians of {arguments.rounds} interleaved runs, with each peer at the fastest of three settings.
The floor is 3 GEMMs with a frozen head and 4 with a trainable one. Memory is the peak beyond the inputs, gradients
included. The error is that of eight rows' gradients, against fp64.
"""
    ]
    for case in CASES:
        parts.append(measure(*case, arguments, device))
        print(parts[-1], flush=True)
    arguments.output.write_text("\n".join(parts))


if __name__ == "__main__":
    main()
