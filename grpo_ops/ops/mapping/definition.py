"""What is mapped over the rows. Inputs go by number, and the first has the rows' shape before its last dimension."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_ops._settings import decode
from grpo_ops.kernels.options import KernelOptions


@dataclass(frozen=True)
class LinearHead:
    """Gives its products in the accumulator dtype."""

    hidden: int
    weight: int
    bias: int | None
    adapter: int | None
    dtype: torch.dtype

    @property
    def parameters(self) -> tuple[int | None, ...]:
        """In the order of `Gradients.parameters`."""
        return self.weight, *([] if self.adapter is None else [self.adapter]), self.bias


@dataclass(frozen=True)
class OwnHead:
    """A head that only its own code can apply: a quantised one, or one that is split over ranks."""

    function: Callable[[Sequence[Any]], Tensor]  # takes the inputs
    hidden: int
    parameters: tuple[int, ...]
    width: int
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class RowMap:
    name: str  # equal only for equal maps, in any process
    heads: tuple[LinearHead | OwnHead, ...]
    body: Callable[
        [Sequence[Any]], Any
    ]  # takes the inputs and then each head's products, and gives one or more results
    row_inputs: int  # the first ones, which have an entry for each row
    reads: frozenset[int]  # the inputs that the body reads
    constant: frozenset[int]  # those that no gradient reaches
    copies: int  # how many tensors like the products the body may hold, forward and backward
    options: str
    underflows: bool = (
        False  # in fp16, a gradient survives only with the loss's scale, which comes too late for one pass
    )

    @property
    def settings(self) -> KernelOptions:
        return decode(KernelOptions, self.options)


class Strategy(enum.Enum):
    """When the gradients are taken. The first two need one number for each row, and run the body only once."""

    AHEAD = enum.auto()  # in the forward pass: each row's, or those of their sum
    KEEP = enum.auto()  # likewise for the products of the rows that fit, whose GEMMs wait for the rows' coefficients
    RECOMPUTE = enum.auto()


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def only_number(results: Sequence[Tensor]) -> int | None:
    """The position of the one result that can have a gradient, if that is one number for each row."""
    floating = [number for number, result in enumerate(results) if result.is_floating_point()]
    return floating[0] if len(floating) == 1 and results[floating[0]].shape[1:].numel() == 1 else None
