"""One call's inputs, by unmasked row, and the sums of their gradients.

Each head's products for a chunk of rows, and the way back from their gradient.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import phase
from grpo_ops.kernels.gradients import Gradients
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.torch_route import TorchRoute
from grpo_ops.kernels.whole_rows import differentiate_whole_rows, multiply_whole_rows
from grpo_ops.kernels.workspace import prefer_huge_pages
from grpo_ops.ops.arguments import HeadArgs, scale_gradient, zero_where_masked
from grpo_ops.ops.checks import check_mask
from grpo_ops.ops.mapping.definition import LinearHead, OwnHead, RowMap


class Operands:
    def __init__(self, row_map: RowMap, inputs: Sequence[Any], live: Tensor, wanted: Collection[int]) -> None:
        self.row_map, self.live, self.wanted = row_map, live, wanted
        self.inputs = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
        self.leading = inputs[0].shape[:-1]
        self.gradients: dict[int, Tensor] = {}  # those of row inputs are flat

    def is_rows(self, number: int) -> bool:
        return number < self.row_map.row_inputs

    def flat(self, number: int) -> Tensor:
        tensor = self.inputs[number]
        return tensor.reshape(self.leading.numel(), *tensor.shape[len(self.leading) :])

    def part(self, number: int, rows: slice, *, tracked: bool) -> Any:
        """A copy of some unmasked rows, or else the whole input; a leaf if its gradient is wanted."""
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

    def gradient(self, number: int, *, zeroed: bool = True) -> Tensor:
        if number not in self.gradients:
            tensor = self.inputs[number]
            shape = (self.leading.numel(), *tensor.shape[len(self.leading) :]) if self.is_rows(number) else tensor.shape
            new = prefer_huge_pages(tensor.new_empty(shape, dtype=accumulator_dtype(tensor.dtype)))
            self.gradients[number] = new.zero_() if zeroed else new
        return self.gradients[number]

    def add_gradient(self, number: int, rows: slice, gradient: Tensor) -> None:
        total = self.gradient(number)
        if self.is_rows(number):  # no row comes twice, so the order of atomic additions cannot matter
            total.index_add_(0, self.live[rows], gradient.to(total.dtype))
        else:
            total.add_(gradient)


def live_rows(first_input: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.arange(first_input.shape[:-1].numel(), device=first_input.device)
    return check_mask(mask).reshape(-1).nonzero()[:, 0]


def spread(results: Tensor, operands: Operands, is_summed: bool) -> Tensor:
    """From those of the unmasked rows to what the caller gets."""
    if is_summed:
        return results.sum()
    whole = results.new_zeros((*operands.leading, *results.shape[1:]))
    whole.view(operands.leading.numel(), *results.shape[1:]).index_copy_(0, operands.live, results)
    return whole


def unmasked(gradient: Tensor, operands: Operands, is_summed: bool) -> Tensor:
    """The way back."""
    if is_summed:
        return gradient.expand(len(operands.live))
    flat = gradient.reshape(operands.leading.numel(), *gradient.shape[len(operands.leading) :])
    return flat.index_select(0, operands.live)


def scale_ahead(gradient: Tensor, upstream: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """One that was taken for an upstream gradient of ones. A row that nothing uses gets 0, even if it holds NaN."""
    if upstream.ndim == 0:
        return scale_gradient(gradient, upstream, dtype)
    shape = gradient.shape[0], *[1] * (gradient.ndim - 1)
    factor = zero_where_masked(upstream.reshape(shape), None if mask is None else mask.reshape(shape))
    return scale_gradient(gradient, factor, dtype).masked_fill_(factor == 0, 0)


def head_args(row_map: RowMap, head: LinearHead, inputs: Any) -> HeadArgs:
    tensors = (None if each is None else inputs[each] for each in (head.hidden, head.weight, head.bias, head.adapter))
    return HeadArgs(*tensors, 1.0, None, head.dtype, None, row_map.settings)  # type: ignore[call-arg, arg-type]


def shape_of_products(head: LinearHead | OwnHead, inputs: Any) -> tuple[int, torch.dtype]:
    if isinstance(head, OwnHead):
        return head.width, head.dtype
    return inputs[head.weight].shape[0], accumulator_dtype(head.dtype)


class Multiplier(ABC):
    row_bytes: int

    def __init__(self, head: LinearHead | OwnHead, operands: Operands) -> None:
        self.operands = operands
        self.is_trained = any(number in operands.wanted for number in (head.hidden, *head.parameters))

    @abstractmethod
    def multiply(self, rows: slice, *, tracked: bool, keeps: bool) -> tuple[Tensor, Tensor]:
        """The products, and a buffer for their gradient, which may be the same. Both last only if it `keeps` them."""

    @abstractmethod
    def differentiate(self, rows: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        """Adds to the operands' gradients."""


class LinearMultiplier(Multiplier):
    def __init__(self, head: LinearHead, operands: Operands) -> None:
        super().__init__(head, operands)
        inputs = dict(enumerate(operands.inputs)) | {head.hidden: operands.flat(head.hidden)}
        self._head, self._plan = head, head_args(operands.row_map, head, inputs).plan(None, None, TorchRoute())
        self._stride = self._plan.workspace.padded(self._plan.head.width)
        self.row_bytes = self._stride * self._plan.head.accumulator.itemsize
        if self.is_trained:
            self._plan.cast_whole_head()

    def multiply(self, rows: slice, *, tracked: bool, keeps: bool) -> tuple[Tensor, Tensor]:
        plan, index = self._plan, self.operands.live[rows]
        shape, dtype = (len(index), self._stride), plan.head.accumulator
        buffer = plan.hidden.new_empty(shape, dtype=dtype) if keeps else plan.workspace.take("whole rows", shape, dtype)
        products = multiply_whole_rows(plan, index, prefer_huge_pages(buffer)[:, : plan.head.width])
        return products, products

    def differentiate(self, rows: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        operands, head = self.operands, self._head
        wanted = [number for number in head.parameters if number in operands.wanted]
        add = any(number in operands.gradients for number in wanted)
        *weights, bias = (
            operands.gradient(number, zeroed=add) if number is not None and number in wanted else None
            for number in head.parameters
        )
        hidden = operands.gradient(head.hidden) if head.hidden in operands.wanted else None
        out = Gradients(hidden, [*weights, None if bias is None else bias[:, None]])
        differentiate_whole_rows(self._plan, operands.live[rows], gradient, factor, out, add=add)


class OwnMultiplier(Multiplier):
    def __init__(self, head: OwnHead, operands: Operands) -> None:
        super().__init__(head, operands)
        self._head, self.row_bytes = head, head.width * head.dtype.itemsize * (3 if self.is_trained else 1)
        self._graph: list[Any] = []

    def multiply(self, rows: slice, *, tracked: bool, keeps: bool) -> tuple[Tensor, Tensor]:
        inputs, head, tracked = list(self.operands.inputs), self._head, tracked and self.is_trained
        for number in (head.hidden, *head.parameters):
            inputs[number] = self.operands.part(number, rows, tracked=tracked)
        count, depth = inputs[head.hidden].shape
        with torch.set_grad_enabled(tracked), phase("score", count, head.width, depth):
            products = head.function(inputs)
        self._graph = [products, inputs] if tracked else []
        return products.detach(), torch.empty_like(products) if tracked else products

    def differentiate(self, rows: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        (products, inputs), self._graph, head = self._graph, [], self._head
        wanted = [number for number in (head.hidden, *head.parameters) if number in self.operands.wanted]
        with phase("hidden_gradient", len(gradient), head.width, inputs[head.hidden].shape[1]):
            found = torch.autograd.grad(products, [inputs[number] for number in wanted], gradient, allow_unused=True)
        for number, part in zip(wanted, found, strict=True):
            if part is not None:
                self.operands.add_gradient(number, rows, part)
