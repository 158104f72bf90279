"""Follows each token's intermediate values. A weight that starts at zero hides from the output how tokens are mixed."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from grpo_ops._nested import nested_leaves
from grpo_ops.model.sharing.operations import Operation


def float_results(operation: Operation) -> Iterator[Tensor]:
    return (each for each in nested_leaves(operation.result) if type(each) is Tensor and each.is_floating_point())


class Intermediates:
    """Listens to a run. `by_token` gives a tensor as `[tokens, ...]`, or None if it has no such axis."""

    def __init__(self, by_token: Callable[[Tensor], Tensor | None]) -> None:
        self._by_token, self._digests = by_token, list[tuple[Tensor, Tensor]]()

    def __call__(self, operation: Operation) -> None:
        for result in float_results(operation):
            if (values := self._by_token(result)) is not None and values.numel():
                values = values.reshape(len(values), -1).float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9)
                weights = torch.arange(1, values.shape[1] + 1, device=values.device).square().cos()
                self._digests.append(((values * weights).sum(1), values.norm(dim=1).mean()))

    def differ_from(
        self, other: "Intermediates", order: Tensor, tolerance: float, repeats: Sequence["Intermediates"] = ()
    ) -> bool:
        """Whether any token's are not those that it had in `other`, where it was at `order`.

        `repeats` are of the same run as `other`, and show how far each value varies by itself.
        """
        runs = [each._digests for each in (self, other, *repeats)]
        if len(set(map(len, runs))) > 1:
            return True
        errors = []
        for (ours, size), (theirs, _), *again in zip(*runs, strict=True):
            noise = sum((each - theirs).abs().max() for each, _ in again)
            error = (ours - theirs[order.to(theirs.device)]).abs().max()
            errors.append((error - tolerance * size - 2 * noise).to(order.device))
        return bool(errors) and bool(torch.stack(errors).max() > 0)


class Survivors:
    """Listens to a run, to find the activations that something holds after it."""

    def __init__(self, shape: torch.Size) -> None:
        self._shape, self._made = shape, list[weakref.ref[Tensor]]()

    def __call__(self, operation: Operation) -> None:
        for result in float_results(operation):
            if result.shape[:2] == self._shape or result.shape[:1] == (self._shape.numel(),):
                self._made.append(weakref.ref(result))

    def are_any(self) -> bool:
        if any(each() is not None for each in self._made):
            gc.collect()
        return any(each() is not None for each in self._made)
