"""Differentiable collectives, for when the logits of a head that is split over ranks must be built after all.

They move between tensors that every rank holds whole and tensors that are split along the vocabulary. Every rank
computes the same loss, so the gradient of a gather is each rank's own slice, and not a sum over the ranks.
"""

from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import refuse_second_derivative
from grpo_ops._settings import decode
from grpo_ops.distributed.shard import Shard


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, shard: str) -> Tensor:
    """Computes the logits of the whole vocabulary, given this rank's rows of the head."""
    layout = decode(Shard, shard)
    return _Joined.apply(torch.nn.functional.linear(_Replicated.apply(hidden, layout), weight, bias), layout)


def own_rows(parameter: Tensor, shard: str) -> Tensor:
    """Returns this rank's rows of a `[V, ...]` tensor that every rank holds whole, such as an adapter's."""
    return _Split.apply(parameter, decode(Shard, shard))


class _Replicated(torch.autograd.Function):
    """Passes the hidden states on, and sums their gradient over the ranks."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return ctx.shard.sum_(gradient.clone(memory_format=torch.contiguous_format)), None


class _Joined(torch.autograd.Function):
    """Gathers all ranks' columns of the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        return shard.join(logits, -1).detach()  # autograd forbids in-place writes to a view that is made here

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return ctx.shard.own_part(gradient, -1), None


class _Split(torch.autograd.Function):
    """Takes this rank's rows, and gathers their gradient from all ranks."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        return shard.own_part(parameter, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return ctx.shard.join(gradient, 0), None
