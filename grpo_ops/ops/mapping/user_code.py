"""A function of the user's as the last step of a body, and the ways in which one could go wrong in silence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from grpo_ops._modes import RandomState
from grpo_ops.kernels.head import accumulator_dtype


@dataclass(frozen=True, eq=False)
class UserFunction:
    function: Callable[..., Tensor]
    is_logits: tuple[bool, ...]  # of each argument
    is_reduced: bool
    is_tracked: bool = field(default_factory=torch.is_grad_enabled)  # where the user called `map_rows`

    def __call__(self, *rows: Tensor) -> Tensor:
        # Copies, to which it may write.
        arguments = [
            each.to(accumulator_dtype(each.dtype), copy=True) if is_logits else each.clone()
            for each, is_logits in zip(rows, self.is_logits, strict=True)
        ]
        result, count = self.function(*arguments), len(rows[0])
        if not isinstance(result, Tensor):
            raise TypeError(f"fn returned a {type(result).__name__}; expected a tensor")
        if result.shape[:1] != (count,) or result.ndim > (1 if self.is_reduced else 2):
            expected = f"({count},), since it is reduced" if self.is_reduced else f"({count},) or ({count}, k)"
            raise ValueError(f"fn returned shape {tuple(result.shape)} for {count} rows; expected {expected}")
        return result


def function_among(inputs: Sequence[Any]) -> UserFunction | None:
    return next((value for value in inputs if isinstance(value, UserFunction)), None)


def _nodes(result: Tensor) -> Iterator[Any]:
    seen = {None}
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(result).node] if result.requires_grad else []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def refuse_trained_closure(result: Tensor, arguments: Sequence[Any]) -> None:
    ours = {id(argument) for argument in arguments}
    for node in _nodes(result):
        if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in ours:
            raise ValueError(
                f"fn closes over a trained tensor, or one made from it, of shape {tuple(leaf.shape)}, which would get "
                "no gradient. Expand it to the logits' leading shape and pass it as an argument, or detach it."
            )


def refuse_mixed_rows(body: Callable[[Sequence[Any]], Tensor], arguments: list[Any], is_rows: list[bool]) -> None:
    """Each row alone must give what it gives among the others, unless the function is random.

    Each, because a clamp or a mask at a quantile changes only the rows at one end. Those may tie, so the first
    and the last are also tried as a pair.
    """
    pairs = list(zip(arguments, is_rows, strict=True))
    state = RandomState(next(each.device for each, rows in pairs if rows and each is not None))

    def result_of(part: slice) -> Tensor:
        return body([each[part].clone() if rows and each is not None else each for each, rows in pairs])

    with torch.no_grad(), state.replayed():
        together = result_of(slice(None))
        if not state.is_current():
            return
        parts = [*(slice(row, row + 1) for row in range(len(together))), slice(None, None, max(1, len(together) - 1))]
        apart, expected = [result_of(part) for part in parts], torch.cat([together[part] for part in parts])
        if any(each.shape[1:] != together.shape[1:] for each in apart) or not _agree(torch.cat(apart), expected):
            raise ValueError(
                "fn gives a row another result alone than among others: it mixes rows, or draws from its own "
                "generator. It sees a few rows at a time, so expected each result to depend on its own row only. "
                "Return a value for each row, and take means or quantiles of what map_rows returns."
            )


def has_linear_backward(body: Callable[[Sequence[Any]], Tensor], arguments: list[Any]) -> bool:
    """Whether a gradient may be taken ahead, and scaled later. A hook or an autograd function may clip it."""
    leaves, found = [each for each in arguments if getattr(each, "requires_grad", False)], []
    for factor in (2.0**-16, -(2.0**16)):
        with torch.enable_grad(), RandomState(leaves[0].device).replayed():
            if not (result := body(arguments)).requires_grad:
                return True
            gradients = torch.autograd.grad(result, leaves, torch.full_like(result, factor), materialize_grads=True)
        found.append(torch.cat([each.flatten() for each in gradients]).float() / factor)
    size = found[0].nan_to_num(0, 0, 0).abs().max()
    if any(isinstance(node, BackwardCFunction) for node in _nodes(result)) and size == 0:
        return False  # a row without a gradient, as at a weight of 0, shows nothing
    return _agree(*(each / size.clamp(min=1e-20) for each in found))


def require_same_results(again: Tensor, earlier: Tensor) -> None:
    if not _agree(again, earlier):
        raise RuntimeError(
            "fn gave other results when the backward pass ran it again: something that it closes over has changed. "
            "Pass that as an argument, or bind it with functools.partial."
        )


def _agree(first: Tensor, second: Tensor) -> bool:
    """Sums over the vocabulary round differently with the number of rows."""
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    return first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance, equal_nan=True)
