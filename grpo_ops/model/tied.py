"""For a model that has no head module, and multiplies by its embeddings' weight instead."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_ops._torch_internals import is_plain, native_linear, share_memory, without_dynamo
from grpo_ops.model.capture import MATMULS, find_head


def embeddings_of(model: nn.Module) -> list[nn.Embedding]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def head_or_tied(model: nn.Module) -> nn.Module | None:
    """The head; or the model itself, if its embeddings may serve as one. A transformers backbone says they do not."""
    if (head := find_head(model)) is not None:
        return head
    if any(hasattr(each, "get_output_embeddings") or find_head(each) is not None for each in model.modules()):
        return None
    return model if embeddings_of(model) else None


class TiedCapture(TorchFunctionMode):
    """Active for a whole forward pass. `as_head(hidden, call)` runs each GEMM with a table that was looked up."""

    def __init__(self, as_head: Callable[[Tensor, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._as_head = as_head
        self._tables: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and function is nn.functional.embedding:
            self._tables += args[1:2]
        if torch.compiler.is_dynamo_compiling() or not (function in MATMULS or function is native_linear()):
            return function(*args, **kwargs)
        return self._multiply(function, args, kwargs)

    @without_dynamo
    def _multiply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, weight = (*args, *(kwargs[name] for name in ("input", "weight", "other") if name in kwargs))[:2]
        rows = weight.T if function in MATMULS and weight.ndim == 2 else weight
        tables = (each for each in self._tables if (each.shape, each.stride()) == (rows.shape, rows.stride()))
        if is_plain(weight) and any(share_memory(weight, table) for table in tables):
            return self._as_head(hidden, lambda: function(*args, **kwargs))
        return function(*args, **kwargs)
