"""Watches a packed run for what would go wrong only in longer rows, or with other weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from grpo_ops.model.sharing.forms import handled
from grpo_ops.model.sharing.operations import Operation, Watch


class PackedWatch:
    """`blocks` are known to treat each token by itself, and `count` is the packed row's length."""

    def __init__(self, watch: Watch, blocks: Sequence[nn.Module], count: int) -> None:
        self._watch, self._blocks, self._count = watch, blocks, count
        self.signs: list[str] = []

    @contextlib.contextmanager
    def around_trunk(self) -> Iterator[None]:
        with self._watch.telling(self._in_trunk), handled(dict.fromkeys(self._blocks, self._unwatched)):
            yield

    def around_our_code(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.telling(None)

    def around_attention(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.telling(self._in_attention)

    def _unwatched(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._watch.telling(None):
            return forward(*args, **kwargs)

    def _in_trunk(self, operation: Operation) -> None:
        if operation.combines(self._count) or operation.counts_columns(self._count):
            self.signs.append(f"it calls {operation.name} along the row, outside attention")

    def _in_attention(self, operation: Operation) -> None:
        if operation.name in ("arange", "tril", "triu"):
            self.signs.append(f"its attention function calls {operation.name}, as for a mask of its own")
