"""A made-up GRPO batch of a given shape, for `profile`, `tune` and the benchmarks."""

import argparse
import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

import grpo_ops
from grpo_ops._measure import MIB, Work
from grpo_ops.cli.support import CommandError, default_device, positive_int, require_route
from grpo_ops.kernels.options import ROUTES, KernelOptions

SEQUENCES = 8
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRODUCTS = {"no-grad": 1, "frozen": 2, "trainable": 3}  # the GEMMs with the head that plain PyTorch runs
_LOGIT_STD = 3.0
_CONFIG = grpo_ops.LossConfig(loss_type="bnpo")


@dataclass(frozen=True)
class SampleBatch:
    tokens: Tensor  # [B, T]
    mask: Tensor  # [B, T] bool
    advantages: Tensor  # [B]

    def run(self, logits: Tensor, leaves: list[Tensor]) -> tuple[Tensor, ...]:
        """Returns the loss's gradients with respect to `leaves`, or the log-probs if there are none."""
        if not leaves:
            return (grpo_ops.selective_log_softmax(logits, self.tokens, mask=self.mask),)
        output = grpo_ops.grpo_loss(logits, self.tokens, self.advantages, mask=self.mask, config=_CONFIG)
        return torch.autograd.grad(output.loss, leaves, allow_unused=True)


@dataclass(frozen=True)
class Inputs:
    hidden: Tensor  # [B, T, H]
    weight: Tensor  # [V, H]
    batch: SampleBatch

    @property
    def leaves(self) -> list[Tensor]:
        return [tensor for tensor in (self.hidden, self.weight) if tensor.requires_grad]

    def step(self, options: KernelOptions | None = None) -> Work:
        return lambda: self.batch.run(grpo_ops.defer_logits(self.hidden, self.weight, options=options), self.leaves)


@dataclass(frozen=True)
class Workload:
    tokens: int  # padding included
    hidden: int
    vocabulary: int
    dtype: str = "fp32"
    head: str = "frozen"  # a key of PRODUCTS
    batch: str = "dense"  # or "rollout": half padding, and a quarter of the sequences with zero advantage

    def __str__(self) -> str:
        return f"{self.batch}, {self.head}, {self.dtype}, N={self.tokens}, H={self.hidden}, V={self.vocabulary}"

    @property
    def product_flops(self) -> int:
        return 2 * self.tokens * self.hidden * self.vocabulary

    def make_batch(self, device: torch.device) -> SampleBatch:
        generator = torch.Generator().manual_seed(0)
        length = self.tokens // SEQUENCES
        tokens = torch.randint(self.vocabulary, (SEQUENCES, length), generator=generator)
        advantages = torch.linspace(-1.5, 1.5, SEQUENCES)
        mask = torch.ones_like(tokens, dtype=torch.bool)
        if self.batch == "rollout":
            mask = torch.arange(length) < (torch.arange(SEQUENCES)[:, None] + 0.5) * length / SEQUENCES
            advantages[[1, -2]] = 0  # a short and a long one, so also a quarter of the live tokens
        return SampleBatch(tokens.to(device), mask.to(device), advantages.to(device))

    def make_inputs(self, device: torch.device) -> Inputs:
        """Makes inputs whose logits are peaked, as a trained model's are: most targets are likely, and some are not."""
        batch = self.make_batch(device)
        generator = torch.Generator(device).manual_seed(0)
        weight = torch.randn(self.vocabulary, self.hidden, generator=generator, device=device).div_(self.hidden**0.5)
        hidden = torch.randn(*batch.tokens.shape, self.hidden, generator=generator, device=device) * _LOGIT_STD
        others = math.log(self.vocabulary) + _LOGIT_STD**2 / 2  # about the logsumexp of the other logits
        lead = torch.rand(*batch.tokens.shape, 1, generator=generator, device=device) * 12 - 3
        hidden += weight[batch.tokens] * (others + lead)
        hidden, weight = hidden.to(DTYPES[self.dtype]), weight.to(DTYPES[self.dtype])
        return Inputs(
            hidden.requires_grad_(self.head != "no-grad"), weight.requires_grad_(self.head == "trainable"), batch
        )


def bare_products(hidden: Tensor, weight: Tensor, count: int, rows: int, columns: int) -> Work:
    """Returns a yardstick that runs only the first `count` of the GEMMs for logits, d hidden and d weight.

    It works in tiles of `rows` by `columns`, and writes into buffers that already exist.
    """
    chunks, tiles = hidden.detach().flatten(0, -2).split(rows), weight.detach().split(columns)
    buffer, d_hidden = chunks[0].new_zeros(len(chunks[0]) * len(tiles[0])), torch.zeros_like(chunks[0])
    d_weights = [torch.zeros_like(tile) for tile in tiles] if count > 2 else []

    def run() -> None:
        for row, chunk in enumerate(chunks):
            for column, tile in enumerate(tiles):
                logits = torch.mm(chunk, tile.T, out=buffer[: len(chunk) * len(tile)].view(len(chunk), len(tile)))
                if count > 1:
                    d_hidden[: len(chunk)].addmm_(logits, tile, beta=int(column > 0))
                if count > 2:
                    d_weights[column].addmm_(logits.T, chunk, beta=int(row > 0))

    return run


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=positive_int, default=1024, help=f"N, padding included: {SEQUENCES} sequences (%(default)s)")
    add("--hidden", type=positive_int, default=576, help="H (%(default)s)")
    add("--vocabulary", type=positive_int, default=49152, help="V (%(default)s)")
    add("--dtype", choices=DTYPES, default="fp32")
    add("--head", choices=PRODUCTS, default="frozen", help="which gradients are taken (%(default)s)")
    add("--batch", choices=("dense", "rollout"), default="dense", help="a rollout has padding and zero advantages")
    add("--device", type=device_argument, help="a GPU if there is one")
    add("--route", choices=ROUTES, default="auto")
    add("--workspace-mib", type=positive_int, help="bound on the memory for tiles")
    add("--rounds", type=positive_int, default=3, help="timed runs of each variant (%(default)s)")


def device_argument(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).cpu().new_empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device of this machine") from error


def read_workload(arguments: argparse.Namespace) -> tuple[Workload, torch.device, KernelOptions]:
    if arguments.tokens % SEQUENCES:
        raise CommandError(f"--tokens is {arguments.tokens}; expected a multiple of {SEQUENCES}")
    workload = Workload(**{field.name: getattr(arguments, field.name) for field in fields(Workload)})
    device = arguments.device or default_device()
    require_route(arguments.route, device, DTYPES[workload.dtype])
    workspace_bytes = arguments.workspace_mib and arguments.workspace_mib * MIB
    return workload, device, KernelOptions(route=arguments.route, workspace_bytes=workspace_bytes)
