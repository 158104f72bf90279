"""The groups of arguments that several ops share, and a few helpers for their gradients.

`schema` spreads a group over an op's flat arguments, so `head: HeadArgs` appears there as `hidden, weight, bias, ...`.
The loss has a group of its own, `losses.batch.Batch`.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor
from typing_extensions import TypeVar  # torch requires it, and Python's own has no default before 3.13

from grpo_ops._modes import gemm_dtype
from grpo_ops._torch_internals import graph_is_kept
from grpo_ops._validation import require_storage
from grpo_ops.distributed.shard import Shard
from grpo_ops.kernels.choice import choose_route
from grpo_ops.kernels.gradients import Gradients
from grpo_ops.kernels.head import Head, accumulator_dtype
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.kernels.plan import Plan
from grpo_ops.kernels.route import Route
from grpo_ops.ops.schema import Trained

T = TypeVar("T", default=Tensor)


@dataclass(frozen=True)
class Targets:
    """The tokens to score under softmax(row_scale * logits). The first three have the logits' leading shape."""

    tokens: Tensor
    mask: Tensor | None
    row_scale: Tensor | None
    support: Tensor | None  # [..., K]: the ids to normalise over, in place of the whole vocabulary
    with_entropy: bool  # an entropy that was not asked for is an empty tensor


class HeadGradients(NamedTuple):
    """An op cannot return None, so a gradient that is not wanted is an empty tensor."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor
    adapter: Tensor


def wanted_of(trained: Trained) -> list[bool]:
    """The ops' `wanted` argument: a flag for each of `HeadGradients`."""
    return [name in trained for name in HeadGradients._fields]


@dataclass(frozen=True)
class HeadArgs(Generic[T]):
    """Logits, given by what they would be computed from:

        scale_and_cap(linear(hidden, cat([weight, adapter], 1), bias), scale, softcap)

    `T` is what stands for a tensor. The ops get real ones. A row map holds the numbers of its inputs, and the FX pass
    holds nodes, for `scale` and `softcap` too. The kernels have a prepared form of their own, `kernels.head.Head`.
    """

    hidden: T  # [..., H + R]
    weight: T  # [V, H]
    bias: T | None  # [V]
    adapter: T | None  # [V, R]: more columns of the weight, which need not be copied next to it
    scale: float
    softcap: float | None
    dtype: torch.dtype | None  # of the GEMM; None follows autocast, then type promotion
    shard: Shard | None
    options: KernelOptions
    _: KW_ONLY
    filled: T | None = None  # [V] bool: columns whose product, bias included, is a constant, as for a banned token
    fill_values: T | None = None  # [V]: those constants

    @property
    def tensors(self) -> dict[str, T]:
        """Those that can have a gradient."""
        return {name: tensor for name in HeadGradients._fields if (tensor := getattr(self, name)) is not None}

    @property
    def trained(self: "HeadArgs[Tensor]") -> Trained:
        tracked = self.tensors.items() if torch.is_grad_enabled() else ()
        return {name: tensor.dtype for name, tensor in tracked if tensor.requires_grad}

    @property
    def gemm_dtype(self: "HeadArgs[Tensor]") -> torch.dtype:
        return self.dtype or gemm_dtype(self.hidden, self.weight)

    @property
    def accumulator(self: "HeadArgs[Tensor]") -> torch.dtype:
        return accumulator_dtype(self.gemm_dtype)

    @property
    def vocabulary_size(self: "HeadArgs[Tensor]") -> int:
        return self.weight.shape[0] if self.shard is None else self.shard.vocabulary_size

    def for_kernels(self: "HeadArgs[Tensor]") -> Head:
        for name, tensor in self.tensors.items():
            require_storage(name, tensor)
        weights = (self.weight,) if self.adapter is None else (self.weight, self.adapter)
        bias = None if self.bias is None else self.bias.to(self.gemm_dtype).to(self.accumulator).contiguous()
        if self.filled is None:
            return Head(weights, bias, self.scale, self.softcap, self.gemm_dtype, self.shard)
        if self.fill_values is None:
            raise ValueError("fill_values is None; expected a value for each column, since filled is given")
        filled, values = self.filled, self.fill_values
        if self.shard is not None:
            filled, values = self.shard.own_part(filled, 0), self.shard.own_part(values, 0)
        bias = torch.where(filled, values.to(self.accumulator), 0 if bias is None else bias)
        return Head(weights, bias, self.scale, self.softcap, self.gemm_dtype, self.shard, filled=filled)

    def plan(
        self: "HeadArgs[Tensor]", tokens: Tensor | None, row_scale: Tensor | None, route: Route | None = None
    ) -> Plan:
        """Call this after the rows have been checked: a route's first use compiles and tests its kernels."""
        head, options = self.for_kernels(), self.options
        route = route or choose_route(head, options)
        return Plan(hidden=self.hidden, head=head, tokens=tokens, row_scale=row_scale, route=route, options=options)

    def require_same_rows(self: "HeadArgs[Tensor]", **rows: Tensor | None) -> None:
        if self.shard is not None:
            self.shard.require_same_rows(self.hidden.device, **rows)

    def new_gradients(
        self: "HeadArgs[Tensor]", wanted: Sequence[bool], *, exact: bool = True
    ) -> tuple[HeadGradients, Gradients]:
        """The same buffers twice: as an op returns them, and as the kernels fill them. Only `hidden`'s is zeroed.

        They have the accumulator dtype. Unless `exact`, a parameter's has the parameter's own.
        """
        names = [name for name, want in zip(HeadGradients._fields, wanted, strict=True) if want]
        new = {
            name: tensor.new_empty(tensor.shape, dtype=self.accumulator if exact or name == "hidden" else tensor.dtype)
            for name, tensor in self.tensors.items()
            if name in names
        }
        weights = [new.get(name) for name in ("weight", "adapter") if name in self.tensors]
        hidden = new["hidden"].zero_() if "hidden" in new else None
        bias = new["bias"][:, None] if "bias" in new else None
        buffers = HeadGradients(
            *(new[name] if name in new else self.hidden.new_empty(0) for name in HeadGradients._fields)
        )
        return buffers, Gradients(hidden, [*weights, bias])

    def dense_flops(self: "HeadArgs[Tensor]", wanted: Sequence[bool]) -> int:
        """The FLOPs of the logits and of the wanted gradients, if no row is skipped."""
        hidden, weight = self.hidden.shape[1], self.weight.shape[1]
        depths = hidden, weight, 1, hidden - weight  # in the order of `HeadGradients`
        depth = hidden + sum(size for size, want in zip(depths, wanted, strict=True) if want)
        return 2 * self.hidden.shape[0] * self.weight.shape[0] * depth


def refuse_trained_row_scale(trained: Trained) -> None:
    if "row_scale" in trained:
        raise ValueError("row_scale requires grad, and this op has no derivative for it; expected a detached tensor")


def flatten_rows(hidden: Tensor) -> Tensor:
    """`[..., H]` as `[N, H]`. N is spelled out, since -1 is ambiguous for an empty tensor."""
    return hidden.reshape(math.prod(hidden.shape[:-1]), hidden.shape[-1])


def zero_where_masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.masked_fill(mask == 0, 0)


def scale_gradient(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`(gradient * factor).to(dtype)`, in little memory. A cast before a loss scale would lose small gradients."""
    eager = type(gradient) is Tensor  # a tracer's tensors are subclasses
    if eager and gradient.is_cuda and dtype.itemsize < gradient.dtype.itemsize:
        # One pass over [V, H]. On a CPU this form makes an fp32 temporary.
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))
    # In place, unless another backward pass may read the gradient again.
    return (gradient.mul_(factor) if eager and not graph_is_kept() else gradient * factor).to(dtype)
