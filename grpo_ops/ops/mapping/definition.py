"""`RowMap`: a function of whole rows of logits, and the heads that give those rows.

A map holds no tensors, so that one serves every batch. It refers to each input by its number in the list that it is
run on. The first input is `[..., width]`, and its leading dimensions are the shape of the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_ops._settings import decode
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.ops.arguments import HeadArgs

Results = Tensor | Sequence[Tensor]
Body = Callable[[Sequence[Any]], Results]


@dataclass(frozen=True)
class HeadFunction:
    """Stands in for a head whose GEMM we cannot run ourselves: a quantised one, or one that is split over ranks."""

    function: Callable[[Sequence[Any]], Tensor]  # takes the map's inputs
    hidden: int
    parameters: tuple[int, ...]
    width: int
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class RowMap:
    name: str  # equal only for equal maps, in any process
    heads: tuple[HeadArgs[int] | HeadFunction, ...]  # each gives products, and any scale or softcap is in the body
    body: Body  # takes the inputs, and then each head's products
    row_inputs: int  # how many of the first inputs have an entry for each row
    reads: frozenset[int]  # the inputs that the body reads
    constant: frozenset[int]  # the inputs that no gradient reaches
    copies: int  # how many tensors as large as the products the body may hold, forward and backward
    options: str
    underflows: bool = False  # some gradient is fp16, and survives only once it has the loss's scale

    @property
    def settings(self) -> KernelOptions:
        return decode(KernelOptions, self.options)


def inputs_of(head: HeadArgs[int] | HeadFunction) -> tuple[int, ...]:
    """The numbers of the head's hidden states and parameters."""
    return (head.hidden, *head.parameters) if isinstance(head, HeadFunction) else tuple(head.tensors.values())


def with_tensors(head: HeadArgs[int], inputs: Sequence[Any]) -> HeadArgs:
    """The head, with the inputs themselves in place of their numbers."""
    tensors = {name: inputs[number] for name, number in head.tensors.items()}
    return HeadArgs(**(vars(head) | tensors))


def shape_of_products(head: HeadArgs[int] | HeadFunction, inputs: Sequence[Any]) -> tuple[int, torch.dtype]:
    """The width and the dtype of what the head gives."""
    if isinstance(head, HeadFunction):
        return head.width, head.dtype
    return inputs[head.weight].shape[0], with_tensors(head, inputs).accumulator


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def only_number(results: Sequence[Tensor]) -> int | None:
    """The position of the one result that can have a gradient, if that is one number for each row.

    Only such a result can be differentiated in the forward pass, since its true gradient is then a multiple of that.
    """
    floating = [number for number, result in enumerate(results) if result.is_floating_point()]
    return floating[0] if len(floating) == 1 and results[floating[0]].shape[1:].numel() == 1 else None
