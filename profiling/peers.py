"""What the speed benchmark compares: each contender, with the settings from which it gets its fastest."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from grpo_ops import KernelOptions
from grpo_ops._measure import Work
from grpo_ops.cli.workload import SEQUENCES, Inputs, bare_products

OURS, TUNED, FLOOR, PLAIN, COMPILED = "grpo_ops", "grpo_ops, tuned", "Bare products", "PyTorch", "PyTorch, compiled"
MEMORY_SAVERS = ("TRL", "Liger", "Unsloth")
PACKAGES = {"TRL": "trl", "Liger": "liger_kernel", "Unsloth": "unsloth_zoo"}


class UnavailableError(Exception):
    """A contender cannot take part in a case."""


@dataclass(frozen=True)
class Contender:
    settings: Callable[[Inputs], dict[str, Work]]  # each returns what `Inputs.step` does
    compiles: bool = False  # its first call says nothing about its speed


def ours(options: KernelOptions) -> Contender:
    return Contender(lambda inputs: {"": inputs.step(options)}, compiles=True)


def plain_logprobs(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    logits = torch.nn.functional.linear(hidden, weight).float()
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def _on_policy_step(inputs: Inputs, logprobs_of: Callable[[], Tensor]) -> Work:
    """The `bnpo` loss at a ratio of 1, from `[B, T]` log-probs that are 0 where masked."""
    batch = inputs.batch

    def step() -> tuple[Tensor, ...]:
        logprobs = logprobs_of()
        if not inputs.leaves:
            return (logprobs,)
        gains = (logprobs - logprobs.detach()).exp() * batch.advantages[:, None] * batch.mask
        return torch.autograd.grad(-gains.sum() / batch.mask.sum(), inputs.leaves)

    return step


def _on_live_rows(inputs: Inputs, score: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Work:
    """Drops the padding first, for contenders that take no mask."""
    tokens, mask = inputs.batch.tokens, inputs.batch.mask
    if mask.all():
        return _on_policy_step(
            inputs, lambda: score(inputs.hidden.flatten(0, 1), inputs.weight, tokens.flatten()).view(mask.shape)
        )

    def logprobs() -> Tensor:
        live = score(inputs.hidden[mask], inputs.weight, tokens[mask])
        return live.new_zeros(mask.shape).masked_scatter(mask, live)

    return _on_policy_step(inputs, logprobs)


def _floor(inputs: Inputs) -> dict[str, Work]:
    hidden, weight, count = inputs.hidden.detach(), inputs.weight.detach(), 1 + len(inputs.leaves)
    if weight.is_cpu:
        tilings = [(1024, 1024), (1024, 2048)]
    else:
        tilings = [(inputs.batch.tokens.numel(), len(weight)), (4096, len(weight)), (8192, 32768)]
    settings = {f"{rows} x {columns}": bare_products(hidden, weight, count, rows, columns) for rows, columns in tilings}
    if weight.is_cpu and weight.dtype != torch.float32:
        settings["1024 x 1024, in fp32"] = bare_products(hidden.float(), weight.float(), count, 1024, 1024)
    return settings


def _plain(inputs: Inputs) -> dict[str, Work]:
    return {"": _on_live_rows(inputs, plain_logprobs)}


def _compiled(inputs: Inputs) -> dict[str, Work]:
    return {"": _on_live_rows(inputs, torch.compile(plain_logprobs, dynamic=False))}


def _trl(inputs: Inputs) -> dict[str, Work]:
    _require("TRL")
    from trl.kernels import ChunkedLogProbFunction

    def score(columns: int, hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        outputs = ("log_probs", "entropy") if inputs.leaves else ("log_probs",)
        return ChunkedLogProbFunction.apply(hidden, weight, None, tokens, 1.0, columns, None, 1.0, outputs, None, None)[
            0
        ]

    widths = {min(width, len(inputs.weight)) for width in (32768, 8192, 2048)}
    return {f"{width} columns": _on_live_rows(inputs, partial(score, width)) for width in sorted(widths)}


def _liger(inputs: Inputs) -> dict[str, Work]:
    _require("Liger")
    if not inputs.leaves:
        raise UnavailableError("its GRPO loss returns no log-probs")
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    def step(loss: torch.nn.Module) -> tuple[Tensor, ...]:
        batch = inputs.batch
        value = loss(inputs.hidden, inputs.weight, batch.tokens, batch.mask.float(), batch.advantages)[0]
        return torch.autograd.grad(value, inputs.leaves)

    build = partial(LigerFusedLinearGRPOLoss, beta=0.0, use_ref_model=False, loss_type="bnpo")
    # It compiles only the [B, T] maths, whose time does not show on a CPU.
    compiled = not inputs.weight.is_cpu
    return {f"chunk_size={size}": partial(step, build(chunk_size=size, compiled=compiled)) for size in (1, SEQUENCES)}


def _unsloth(inputs: Inputs) -> dict[str, Work]:
    _require("Unsloth")

    def logprobs(rows: int | None) -> Tensor:
        batch, entropy = inputs.batch, bool(inputs.leaves)
        settings = {"return_entropy": entropy, "entropy_requires_grad": False, "rows_per_chunk": rows}
        result = _unsloth_module().fused_linear_logprobs(
            inputs.hidden, inputs.weight, batch.tokens, mask=batch.mask, **settings
        )
        return result if isinstance(result, Tensor) else result[0]

    choices = (None, 256, 1024) if inputs.weight.is_cpu else (None, 1024, 4096)
    return {f"rows_per_chunk={rows}": _on_policy_step(inputs, partial(logprobs, rows)) for rows in choices}


@cache
def _unsloth_module() -> ModuleType:
    """Its one file, loaded by path: importing the package needs a GPU and patches other libraries."""
    package = importlib.util.find_spec(PACKAGES["Unsloth"])
    path = Path(package.origin).parent / "fused_losses" / "fused_linear.py"
    spec = importlib.util.spec_from_file_location("unsloth_fused_linear", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _require(name: str) -> None:
    if importlib.util.find_spec(PACKAGES[name]) is None:
        raise UnavailableError("not installed (`make peers`)")


PEERS = {
    FLOOR: Contender(_floor),
    PLAIN: Contender(_plain),
    COMPILED: Contender(_compiled, compiles=True),
    "TRL": Contender(_trl),
    "Liger": Contender(_liger),
    "Unsloth": Contender(_unsloth),
}
