"""One call's inputs, by unmasked row, and the sums of their gradients."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.workspace import prefer_huge_pages
from grpo_ops.ops.checks import check_mask
from grpo_ops.ops.groups import scale_gradient, zero_where_masked
from grpo_ops.ops.mapping.definition import RowMap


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
