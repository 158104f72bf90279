"""The function that a user gives to `map_rows`, and checks for the ways in which it could be silently wrong.

The function sees only a few rows at a time, is differentiated apart from the caller's graph, and may run a second time
in the backward pass. Each of these would give other numbers than on all rows at once, with no error:

    lambda rows: (rows - rows.mean()).amax(-1)  # mixes rows
    lambda rows: rows.amax(-1) * parameter      # the parameter would get no gradient
    lambda rows: rows.amax(-1) * schedule.beta  # if beta changes before the backward pass
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from grpo_ops._modes import RandomState
from grpo_ops.kernels.head import accumulator_dtype


@dataclass(frozen=True, eq=False)
class UserFunction:
    """The last step of a body. It travels among the map's inputs."""

    function: Callable[..., Tensor]
    is_logits: tuple[bool, ...]  # for each argument
    is_reduced: bool
    is_tracked: bool = field(default_factory=torch.is_grad_enabled)  # the grad mode where `map_rows` was called

    def __call__(self, *rows: Tensor) -> Tensor:
        # The function gets copies, so that it may write to them.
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


def function_among(inputs: Sequence[object]) -> UserFunction | None:
    return next((value for value in inputs if isinstance(value, UserFunction)), None)


def refuse_trained_closure(result: Tensor, arguments: Sequence[object]) -> None:
    ours = {id(argument) for argument in arguments}
    for node in _nodes(result):
        if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in ours:
            raise ValueError(
                f"fn closes over a trained tensor, or one made from it, of shape {tuple(leaf.shape)}, which would get "
                "no gradient. Expand it to the logits' leading shape and pass it as an argument, or detach it."
            )


def refuse_mixed_rows(body: Callable[[Sequence[Any]], Tensor], arguments: list[Any], is_rows: list[bool]) -> None:
    """Each row alone must give what it gives among the others, unless the function is random.

    Every row is tried, because a clamp or a mask at a quantile changes only the rows at one end. Those may tie, so
    the first and the last are also tried as a pair.
    """
    pairs = list(zip(arguments, is_rows, strict=True))
    state = RandomState(next(each.device for each, rows in pairs if rows and each is not None))

    def result_of(part: slice) -> Tensor:
        return body([each[part].clone() if rows and each is not None else each for each, rows in pairs])

    with torch.no_grad(), state.replayed():
        together = result_of(slice(None))
        if not state.is_current():
            return
        first_and_last = slice(None, None, max(1, len(together) - 1))
        parts = [*(slice(row, row + 1) for row in range(len(together))), first_and_last]
        apart = [result_of(part) for part in parts]
        expected = torch.cat([together[part] for part in parts])
        if any(each.shape[1:] != together.shape[1:] for each in apart) or not _agree(torch.cat(apart), expected):
            raise ValueError(
                "fn gives a row another result alone than among others: it mixes rows, or draws from its own "
                "generator. It sees a few rows at a time, so expected each result to depend on its own row only. "
                "Return a value for each row, and take means or quantiles of what map_rows returns."
            )


def has_linear_backward(body: Callable[[Sequence[Any]], Tensor], arguments: list[Any]) -> bool:
    """Whether the gradient may be taken now and scaled later: a hook or an autograd function may clip it."""
    leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
    found = []
    for factor in (2.0**-16, -(2.0**16)):
        with torch.enable_grad(), RandomState(leaves[0].device).replayed():
            result = body(arguments)
            if not result.requires_grad:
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


def _nodes(result: Tensor) -> Iterator[Node]:
    """Each node of the autograd graph behind `result`."""
    seen: set[Node] = set()
    pending: list[Node | None] = [torch.autograd.graph.get_gradient_edge(result).node] if result.requires_grad else []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def _agree(first: Tensor, second: Tensor) -> bool:
    """Allows for sums over the vocabulary, which round differently with the number of rows."""
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    return first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance, equal_nan=True)
