"""The operations that recorded graphs are made of, beside torch's own elementwise functions.

Each gives the true result when it is run on ordinary tensors, so any graph can simply be run if no rewrite applies.
The vocabulary is always the last dimension, and no step depends on how many dimensions come before it. That is what
lets the pass run a step on other rows than it was recorded on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_ops.distributed import collectives

Columns = slice | Tensor | list[int] | int  # an index into the vocabulary

# Heads. `shard` and `options` are settings as text, and the pass reads `options` from the graph.


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, shard: str, options: str) -> Tensor:
    operands = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return collectives.linear(*operands, shard) if shard else torch.nn.functional.linear(*operands)


def opaque_head(head: Callable[..., Tensor], hidden: Tensor, options: str, *parameters: Tensor) -> Tensor:
    """A head that only its own code can apply, such as one with packed weights."""
    return head(hidden, *parameters)


# Row-wise steps, and the helpers that compute their operands.


def cast(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.to(dtype)


def copy(logits: Tensor, memory_format: torch.memory_format) -> Tensor:
    return logits.clone(memory_format=memory_format)


def detach(logits: Tensor) -> Tensor:
    return logits.detach()


def slice_columns(logits: Tensor, columns: slice) -> Tensor:
    return logits[..., columns]


def only_column(logits: Tensor) -> Tensor:
    return logits[..., 0]


def take_columns(logits: Tensor, columns: Columns) -> Tensor:
    return logits[..., columns]


def fill_columns(logits: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return logits.masked_fill(mask, value)


def put_columns(logits: Tensor, columns: Columns, values: Tensor) -> Tensor:
    written = logits.clone()
    written[..., columns] = values
    return written


class _Restore(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        values = torch.where(columns < 0, logits[..., :1], values.to(logits.dtype))
        return logits.scatter(-1, columns.clamp(min=0), values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def restore(logits: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Gives some columns the exact values that an earlier consumer saw, and passes the gradient through.

    A logit that is computed twice may be rounded differently. A row with nothing to restore has -1 for all `columns`.
    """
    return _Restore.apply(logits, columns, values)


def column_mask(width: int, columns: Columns, device: torch.device) -> Tensor:
    mask = torch.zeros(width, dtype=torch.bool, device=device)
    mask[columns] = True
    return mask


def nan_to_zero(logits: Tensor) -> Tensor:
    return logits.nan_to_num(0.0, torch.inf, -torch.inf)


def join_columns(*parts: Tensor) -> Tensor:
    return torch.cat(parts, -1)


def stack(dim: int, *members: Tensor) -> Tensor:
    return torch.stack(members, dim)


def reduce_stack(name: str, *members: Tensor) -> Tensor:
    if name == "logsumexp" and len(members) == 2:
        return torch.logaddexp(*members)
    return getattr(torch, name)(torch.stack(members), 0)


def argsort(logits: Tensor, descending: bool, stable: bool) -> Tensor:
    return logits.argsort(dim=-1, descending=descending, stable=stable)


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


# Row selections leave the last dimension alone, whatever its size, so they apply to hidden states as well.


def index_rows(logits: Tensor, index: tuple[Any, ...]) -> Tensor:
    return logits[index]


def reshape_rows(logits: Tensor, leading: tuple[int, ...]) -> Tensor:
    return logits.reshape(*leading, logits.shape[-1])


def chunk_rows(logits: Tensor, chunks: int, dim: int, number: int) -> Tensor:
    return logits.chunk(chunks, dim)[number]


# Consumers, which reduce each row to a few numbers, and their helpers.


def gather(logits: Tensor, index: Tensor) -> Tensor:
    return logits.gather(-1, index)


def gather_sorted(logits: Tensor, order: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Gathers from the logits as sorted by `order`, and gives the true columns too. `index` may be as in `pick`."""
    columns = order.gather(-1, (index if index.ndim == order.ndim else index[..., None]).long())
    return logits.gather(-1, columns).view(index.shape), columns.view(index.shape)


def pick(logits: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
    """One column of each row, and 0 where `mask` is False."""
    if mask is None:
        return logits.gather(-1, tokens[..., None])[..., 0]
    return pick(logits, tokens.masked_fill(~mask, 0), None).masked_fill(~mask, 0)


def from_the_front(index: Tensor, size: int) -> Tensor:
    """Makes negative indices positive."""
    return torch.where(index < 0, index + size, index)


def logsumexp(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1)


def extreme(logits: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Each row's `amax` or `amin`, and a column that holds it. Ties share the gradient."""
    return getattr(torch, name)(logits, -1), (logits.argmax(-1) if name == "amax" else logits.argmin(-1))


def total(logits: Tensor) -> Tensor:
    return logits.sum(-1)


def grand_total(logits: Tensor, reduction: str) -> Tensor:
    """The sum of all logits. A row map calls it with `reduction="none"`, and sums over the rows itself."""
    return logits.sum(-1) if reduction == "none" else logits.sum()


def map_rows(logits: Tensor, function: Callable[..., Tensor], mask: None, reduction: str, *others: Tensor) -> Tensor:
    """A user's function. It only runs on a block of unmasked rows: the row map applies `mask` and `reduction`."""
    return function(logits, *others)


@dataclass(frozen=True)
class WithKeywords:
    """`function` with its last arguments passed by name, since graphs hold positional arguments only."""

    function: Callable[..., Any]
    names: tuple[str, ...]

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *arguments: Any) -> Any:
        count = len(arguments) - len(self.names)
        return self.function(*arguments[:count], **dict(zip(self.names, arguments[count:], strict=True)))


def positional(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call as its function followed by positional arguments."""
    return (WithKeywords(function, tuple(kwargs)) if kwargs else function, *args, *kwargs.values())
