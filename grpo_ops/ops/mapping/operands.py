"""The data of one run of a row map: its inputs, its heads' products, and the gradients of both.

The engine sees only unmasked rows, numbered from 0. `Operands` translates between those and the caller's tensors, and
sums the inputs' gradients. A `Multiplier` runs one head on a chunk of rows, forward and backward.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import phase
from grpo_ops.kernels.gradients import Gradients
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.torch_route import TorchRoute
from grpo_ops.kernels.whole_rows import differentiate_whole_rows, multiply_whole_rows
from grpo_ops.kernels.workspace import prefer_huge_pages
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.checks import check_mask
from grpo_ops.ops.mapping.definition import HeadFunction, RowMap, inputs_of, with_tensors


class Operands:
    def __init__(self, row_map: RowMap, inputs: Sequence[Any], live: Tensor, wanted: Collection[int]) -> None:
        self.row_map = row_map
        self.inputs = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
        self.live = live  # the flat positions of the unmasked rows
        self.wanted = wanted  # the inputs that need a gradient
        self.leading: torch.Size = inputs[0].shape[:-1]
        self.gradients: dict[int, Tensor] = {}  # those of row inputs are flat

    def is_rows(self, number: int) -> bool:
        return number < self.row_map.row_inputs

    def row_shape(self, number: int) -> torch.Size:
        return self.inputs[number].shape[len(self.leading) :]

    def flat(self, number: int) -> Tensor:
        return self.inputs[number].reshape(self.leading.numel(), *self.row_shape(number))

    def part(self, number: int, rows: slice, *, tracked: bool) -> Any:
        """A copy of some unmasked rows, or all of an input that has none. It is a leaf if its gradient is wanted."""
        value = self.inputs[number]
        if self.is_rows(number) and (value.is_contiguous() or len(self.leading) < 2):
            value = self.flat(number).index_select(0, self.live[rows])
        elif self.is_rows(number):  # flattening would copy the whole of a slice such as logits[:, :-1]
            value = value[tuple(self._coordinates[:, rows])]
        return value.detach().requires_grad_() if tracked and number in self.wanted else value

    @functools.cached_property
    def _coordinates(self) -> Tensor:
        sizes = enumerate(self.leading)
        return torch.stack([self.live // self.leading[dim + 1 :].numel() % size for dim, size in sizes])

    def new_gradient(self, number: int) -> Tensor:
        tensor = self.inputs[number]
        shape = (self.leading.numel(), *self.row_shape(number)) if self.is_rows(number) else tensor.shape
        return tensor.new_empty(shape, dtype=accumulator_dtype(tensor.dtype))

    def gradient(self, number: int, *, zeroed: bool = True) -> Tensor:
        """The sum so far. A caller that overwrites all of a new one does not need it `zeroed`."""
        if number not in self.gradients:
            new = prefer_huge_pages(self.new_gradient(number))
            self.gradients[number] = new.zero_() if zeroed else new
        return self.gradients[number]

    def add_gradient(self, number: int, rows: slice, gradient: Tensor) -> None:
        total = self.gradient(number)
        if self.is_rows(number):  # no row comes twice, so the order of atomic additions cannot matter
            total.index_add_(0, self.live[rows], gradient.to(total.dtype))
        else:
            total.add_(gradient)

    def output_of(self, results: Tensor, is_summed: bool) -> Tensor:
        """The unmasked rows' results as the caller gets them: summed, or in the rows' shape and 0 where masked."""
        if is_summed:
            return results.sum()
        whole = results.new_zeros((*self.leading, *results.shape[1:]))
        whole.view(self.leading.numel(), *results.shape[1:]).index_copy_(0, self.live, results)
        return whole

    def upstream_of(self, gradient: Tensor, is_summed: bool) -> Tensor:
        """The gradient of the unmasked rows' results, given that of `output_of`."""
        if is_summed:
            return gradient.expand(len(self.live))
        return gradient.reshape(self.leading.numel(), *gradient.shape[len(self.leading) :]).index_select(0, self.live)


def live_rows(first_input: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.arange(first_input.shape[:-1].numel(), device=first_input.device)
    return check_mask(mask).reshape(-1).nonzero()[:, 0]


class Products(NamedTuple):
    values: Tensor  # [rows, V]
    gradient: Tensor  # a buffer for their gradient, which may be the same memory


class Multiplier(ABC):
    row_bytes: int  # what each row of a chunk takes

    def __init__(self, head: HeadArgs[int] | HeadFunction, operands: Operands) -> None:
        self.operands = operands
        self.is_trained = any(number in operands.wanted for number in inputs_of(head))

    @abstractmethod
    def multiply(self, rows: slice, *, tracked: bool, keeps: bool) -> Products:
        """Unless it `keeps` the products, the next call may overwrite them."""

    @abstractmethod
    def differentiate(self, rows: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        """Takes the products' gradient, times each row's `factor`, back to the operands' gradients."""


class LinearMultiplier(Multiplier):
    """Runs our own GEMMs, which give products in the accumulator dtype."""

    def __init__(self, head: HeadArgs[int], operands: Operands) -> None:
        super().__init__(head, operands)
        self._hidden = head.hidden
        self._parameters = head.weight, *([] if head.adapter is None else [head.adapter]), head.bias  # as `Gradients`
        flat = replace(with_tensors(head, operands.inputs), hidden=operands.flat(head.hidden))
        self._plan = flat.plan(None, None, TorchRoute())
        self._stride = self._plan.workspace.padded(self._plan.head.width)
        self.row_bytes = self._stride * self._plan.head.accumulator.itemsize
        if self.is_trained:
            self._plan.cast_whole_head()

    def multiply(self, rows: slice, *, tracked: bool, keeps: bool) -> Products:
        plan, index = self._plan, self.operands.live[rows]
        shape, dtype = (len(index), self._stride), plan.head.accumulator
        buffer = plan.hidden.new_empty(shape, dtype=dtype) if keeps else plan.workspace.take("whole rows", shape, dtype)
        products = multiply_whole_rows(plan, index, prefer_huge_pages(buffer)[:, : plan.head.width])
        return Products(products, products)

    def differentiate(self, rows: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        operands = self.operands
        wanted = [number for number in self._parameters if number in operands.wanted]
        add = any(number in operands.gradients for number in wanted)  # the first chunk overwrites them instead
        *weights, bias = (
            operands.gradient(number, zeroed=add) if number is not None and number in wanted else None
            for number in self._parameters
        )
        hidden = operands.gradient(self._hidden) if self._hidden in operands.wanted else None
        out = Gradients(hidden, [*weights, None if bias is None else bias[:, None]])
        differentiate_whole_rows(self._plan, operands.live[rows], gradient, factor, out, add=add)


class FunctionMultiplier(Multiplier):
    """Calls the head's own code under autograd. Its gradient is never kept, and so never has a `factor`."""

    def __init__(self, head: HeadFunction, operands: Operands) -> None:
        super().__init__(head, operands)
        self._head = head
        self._graph: list[Any] = []  # the last chunk's products and inputs, until they are differentiated
        self.row_bytes = head.width * head.dtype.itemsize * (3 if self.is_trained else 1)

    def multiply(self, rows: slice, *, tracked: bool, keeps: bool) -> Products:
        head, inputs = self._head, list(self.operands.inputs)
        tracked = tracked and self.is_trained
        for number in inputs_of(head):
            inputs[number] = self.operands.part(number, rows, tracked=tracked)
        count, depth = inputs[head.hidden].shape
        with torch.set_grad_enabled(tracked), phase("score", count, head.width, depth):
            products = head.function(inputs)
        self._graph = [products, inputs] if tracked else []
        return Products(products.detach(), torch.empty_like(products) if tracked else products)

    def differentiate(self, rows: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        head = self._head
        products, inputs = self._graph
        self._graph = []
        wanted = [number for number in inputs_of(head) if number in self.operands.wanted]
        with phase("hidden_gradient", len(gradient), head.width, inputs[head.hidden].shape[1]):
            found = torch.autograd.grad(products, [inputs[number] for number in wanted], gradient, allow_unused=True)
        for number, part in zip(wanted, found, strict=True):
            if part is not None:
                self.operands.add_gradient(number, rows, part)
