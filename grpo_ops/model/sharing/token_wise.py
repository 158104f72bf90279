"""The token-wise form: the ordinary batch, with linear layers and MLPs run on its distinct tokens alone."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from grpo_ops.model.detours import Detour, detoured
from grpo_ops.model.sharing.running import SharedPass, thread
from grpo_ops.model.sharing.tree import Tree, take


class TokenWise(SharedPass):
    def __init__(self, blocks: Sequence[nn.Module], tree: Tree) -> None:
        self.blocks, self.source, self.index = blocks, tree.source, tree.index

    def installed(self) -> contextlib.AbstractContextManager[Any]:
        return detoured(self.blocks, _OnDistinctTokens)


def is_one_input(args: Sequence[Any], kwargs: dict[str, Any], shape: Sequence[int]) -> bool:
    """Whether a call gives a module vectors for a batch of this shape, and nothing else that could differ by token."""
    if not args or type(args[0]) is not Tensor or args[0].ndim < 3:
        return False
    is_alone = all(each is None or isinstance(each, (bool, int, float, str)) for each in (*args[1:], *kwargs.values()))
    return is_alone and args[0].shape[0] == shape[0] and args[0].shape[1] == shape[1]


class _OnDistinctTokens(Detour):
    """Dynamo traces this without a break, and reads the tree as two more inputs."""

    @property
    def as_forward(self) -> Any:
        return self.run  # Dynamo tells objects apart by identity, and methods by their code

    def run(self, *args: Any, **kwargs: Any) -> Any:
        current = thread.current
        if not isinstance(current, TokenWise) or not is_one_input(args, kwargs, current.index.shape):
            return self.forward(*args, **kwargs)
        distinct = args[0].flatten(0, 1).index_select(0, current.source.to(args[0].device))
        output = self.forward(distinct[None], *args[1:], **kwargs)
        if isinstance(output, tuple):
            return tuple(each if each is None else spread(each, current.index) for each in output)
        return spread(output, current.index)


def spread(values: Tensor, index: Tensor) -> Tensor:
    """`[1, count, ...]` to `[B, W, ...]`, and `[count, ...]` to `[B * W, ...]`."""
    return take(values.squeeze(0), index) if values.shape[0] == 1 else take(values, index.flatten())
