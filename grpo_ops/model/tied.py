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
    """Active for a whole forward pass. `as_head(hidden, call)` runs each GEMM with an embedding's weight."""

    def __init__(self, model: nn.Module, as_head: Callable[[Tensor, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._embeddings, self._as_head = embeddings_of(model), as_head

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not (function in MATMULS or function is native_linear()):
            return function(*args, **kwargs)
        return self._multiply(function, args, kwargs)

    @without_dynamo
    def _multiply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, weight = (*args, *(kwargs[name] for name in ("input", "weight", "other") if name in kwargs))[:2]
        shape = weight.shape[::-1] if function in MATMULS else weight.shape
        tables = (each.weight for each in self._embeddings)
        if is_plain(weight) and any(shape == table.shape and share_memory(weight, table) for table in tables):
            return self._as_head(hidden, lambda: function(*args, **kwargs))
        return function(*args, **kwargs)
