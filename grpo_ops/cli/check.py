"""Compare every route that this machine can run with dense fp64 PyTorch, and print a table for a bug report."""

import argparse
import functools
import importlib.metadata
import platform
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import grpo_ops
from grpo_ops.cli.support import CommandError, default_device
from grpo_ops.kernels.attention import kernel_choice
from grpo_ops.kernels.choice import decide, obstacle
from grpo_ops.kernels.head import Head

_ROUTES = "torch", "triton_rows", "triton_gemm"
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_COLUMNS = "log-probs", "entropy", "d hidden", "d weight"
_SCORE_TOLERANCE = 5e-5  # scores are fp32 for every dtype
_TEMPERATURE = 0.7
_SMALL_HEADS = (192, 512, None), (83, 301, 20.0)  # H, V, softcap. Aligned and odd sizes compile to different code.
_LARGE_HEAD = 256, 32001, None  # enough weights for `auto` to time the routes
_ATTENTION_HEAD = 128


class _Problem(NamedTuple):
    hidden: Tensor  # [B, T, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None  # [V]
    tokens: Tensor  # [B, T]
    mask: Tensor  # [B, T]
    advantages: Tensor  # [B]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (the GPU if there is one)")


def run(arguments: argparse.Namespace) -> int:
    device = _device(arguments.device)
    print(_environment(device), end="\n\n")
    routes_pass = _check_routes(device)
    attention_passes = _check_attention(device)
    failed = not (routes_pass and attention_passes)
    print("Some checks FAILED." if failed else "All checks passed.")
    return int(failed)


def _check_routes(device: torch.device) -> bool:
    print(f"| route | dtype | {' | '.join(_COLUMNS)} | result |\n|{' --- |' * (len(_COLUMNS) + 3)}")
    notes, failed = [], False
    for route in (*_ROUTES, "auto"):
        if route != "auto" and (reason := obstacle(route, device, torch.float32)):
            notes.append(f"{route} was skipped: it {reason}.")
            continue
        for dtype in [torch.bfloat16] if route == "auto" else _DTYPES:
            name = str(dtype).removeprefix("torch.")
            try:
                errors = _errors(route, dtype, device)
                cells = [f"{error:.1e}" for error in errors]
                passed = _within_tolerance(errors, dtype)
                if route == "auto":
                    notes += _choice(device, dtype)
            except Exception as error:  # the other rows still belong in the report
                notes.append(f"{route} in {name} raised {type(error).__name__}: {error}")
                cells, passed = ["-"] * len(_COLUMNS), False
            failed |= not passed
            print(f"| {route} | {name} | {' | '.join(cells)} | {'ok' if passed else 'FAILED'} |", flush=True)
    print(
        "\nWorst errors over several heads and losses: absolute for scores, relative for gradients.", *notes, sep="\n"
    )
    return not failed


def _check_attention(device: torch.device) -> bool:
    print(f"\n| attention | dtype | {' | '.join(kernel_choice.CHECKED)} | result |\n|{' --- |' * 7}")
    faults = []
    for dtype in _DTYPES:
        name = str(dtype).removeprefix("torch.")
        for kernel in kernel_choice.candidates(device, dtype, _ATTENTION_HEAD):
            try:
                errors = kernel_choice.check_kernel(kernel, device, dtype, _ATTENTION_HEAD)
                cells = [*(f"{error:.1e}" for error in errors.values()), "ok"]
            except Exception as error:
                faults.append(f"{kernel.name} in {name} raised {type(error).__name__}: {error}")
                cells = [*"----", "FAILED"]
            print(f"| {kernel.name} | {name} | {' | '.join(cells)} |", flush=True)
    print("\nWorst errors of attention over shared prefixes, beside the largest entry.", *faults, sep="\n")
    return not faults


def _device(name: str | None) -> torch.device:
    try:
        probe = torch.zeros(1, device=name or default_device())
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CommandError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return probe.device


def _environment(device: torch.device) -> str:
    versions = [f"{name} {_version(name)}" for name in ("grpo-ops", "torch", "triton")]
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    detail = torch.backends.cpu.get_cpu_capability() if device.type == "cpu" else device.type
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        detail = f"{card.name}, {card.gcnArchName if torch.version.hip else f'sm_{card.major}{card.minor}'}, {toolkit}"
    return f"{', '.join(versions)}, {system}\nDevice: {device} ({detail})"


def _version(name: str) -> str:
    # ROCm and Windows publish Triton under other names.
    for distribution in (name, f"{name}-rocm", f"pytorch-{name}-rocm", f"pytorch-{name}", f"{name}-windows"):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "not installed"


def _choice(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Describes what `auto` has just decided for the large head."""
    size, width, softcap = _LARGE_HEAD
    head = Head((torch.empty(width, size, dtype=dtype, device=device),), None, 1.0, softcap, dtype)
    decision = decide(head, grpo_ops.KernelOptions())
    timed = sorted(decision.seconds.items(), key=lambda item: item[1])
    winner = decision.route or "'torch'"
    ending = ":" if timed else ", without timing."
    return [
        f"For a head of {width:,} x {size}, auto takes {winner}{ending}",
        *(f"  {seconds * 1e3:8.2f} ms  {route}" for route, seconds in timed),
        *decision.faults,
    ]


def _within_tolerance(errors: list[float], dtype: torch.dtype) -> bool:
    # A gradient is rounded three times to the dtype: as probabilities, as scaled hidden states, and as the result.
    gradient = _SCORE_TOLERANCE + 1.5 * torch.finfo(dtype).eps
    return all(error <= limit for error, limit in zip(errors, [_SCORE_TOLERANCE] * 2 + [gradient] * 2, strict=True))


def _errors(route: str, dtype: torch.dtype, device: torch.device) -> list[float]:
    """Returns the worst error in each of `_COLUMNS`, over every way in which gradients are taken."""
    worst = torch.zeros(len(_COLUMNS), dtype=torch.float64)
    for size, width, softcap in [_LARGE_HEAD] if route == "auto" else _SMALL_HEADS:
        problem = _problem(size, width, dtype, with_bias=softcap is not None)
        for trainable, bonus, recompute in ((False, 0, False), (True, 0, False), (True, 0.1, False), (True, 0, True)):
            options = grpo_ops.KernelOptions(route=route, recompute=recompute)
            fused = functools.partial(_fused, softcap=softcap, bonus=bonus, options=options)
            dense = functools.partial(_dense, softcap=softcap, bonus=bonus)
            found = _results(fused, problem, trainable, device, dtype)
            expected = _results(dense, problem, trainable, torch.device("cpu"), torch.float64)
            for column, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                error = (ours - theirs).abs().max() if column < 2 else (ours - theirs).norm() / theirs.norm()
                worst[column] = worst[column].maximum(error)  # keeps a NaN
    return worst.tolist()


def _problem(size: int, width: int, dtype: torch.dtype, *, with_bias: bool) -> _Problem:
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(3, size // 3 + 1, size, generator=generator)  # H rows or more take the loss in one pass
    weight = torch.randn(width, size, generator=generator) * 3 / size**0.5
    bias = torch.randn(width, generator=generator).to(dtype) if with_bias else None
    tokens = torch.randint(width, hidden.shape[:2], generator=generator)
    tokens[:, ::2] = (hidden @ weight.T).argmax(-1)[:, ::2]
    mask = torch.rand(tokens.shape, generator=generator) < 0.8
    return _Problem(hidden.to(dtype), weight.to(dtype), bias, tokens, mask, torch.tensor([1.0, 0.0, -0.5]))


def _results(
    loss_of: Callable[[_Problem], tuple[Tensor, ...]],
    problem: _Problem,
    trainable: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Returns the log-probs, the entropies and the gradients, in fp64 on the CPU."""
    hidden = problem.hidden.to(device, dtype, copy=True).requires_grad_()
    weight = problem.weight.to(device, dtype, copy=True).requires_grad_(trainable)
    bias = None if problem.bias is None else problem.bias.to(device, dtype)
    tokens, mask, advantages = (tensor.to(device) for tensor in (problem.tokens, problem.mask, problem.advantages))
    loss, *scores = loss_of(_Problem(hidden, weight, bias, tokens, mask, advantages))
    gradients = torch.autograd.grad(loss, [hidden, weight] if trainable else [hidden])
    return [tensor.detach().cpu().double() for tensor in (*scores, *gradients)]


def _fused(
    problem: _Problem, softcap: float | None, bonus: float, options: grpo_ops.KernelOptions
) -> tuple[Tensor, ...]:
    hidden, weight, bias, tokens, mask, advantages = problem
    logits = grpo_ops.defer_logits(hidden, weight, bias, softcap=softcap, options=options)
    config = grpo_ops.LossConfig(loss_type="bnpo", entropy_coef=bonus)
    out = grpo_ops.grpo_loss(logits, tokens, advantages, mask=mask, temperature=_TEMPERATURE, config=config)
    assert out.entropy is not None
    return out.loss, out.logprobs, out.entropy


def _dense(problem: _Problem, softcap: float | None, bonus: float) -> tuple[Tensor, ...]:
    hidden, weight, bias, tokens, mask, advantages = problem
    logits = torch.nn.functional.linear(hidden, weight, bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    everything = (logits / _TEMPERATURE).log_softmax(-1)
    logprobs = everything.gather(-1, tokens[..., None])[..., 0]
    entropy = -(everything.exp() * everything).sum(-1)
    return -(logprobs * advantages[:, None] + bonus * entropy)[mask].mean(), logprobs * mask, entropy * mask
