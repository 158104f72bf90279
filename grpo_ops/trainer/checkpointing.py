"""A reentrant checkpoint gives its block's adapters no gradient unless the block's input needs one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_EMBEDDINGS = (nn.Embedding, nn.Conv2d, nn.Conv3d)  # of tokens, and of image patches


@contextlib.contextmanager
def gradients_through_checkpoints(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for embedding in _frozen_embeddings_before_adapters(model) if torch.is_grad_enabled() else ():
            stack.enter_context(embedding.register_forward_hook(_require_grad))
        yield


def _frozen_embeddings_before_adapters(model: nn.Module) -> Iterator[nn.Module]:
    """Leaves out those of a tower in which nothing trains, or backward would run through it for nothing."""
    modules = dict(model.named_modules())
    towers = {
        parent
        for name, module in modules.items()
        if module.training and vars(module).get("gradient_checkpointing")
        for parent in _lineage(name)
    }
    for name, module in modules.items() if towers else ():
        if isinstance(module, _EMBEDDINGS) and not _trains(module):
            tower = next(parent for parent in _lineage(name) if parent in towers)
            if _trains(modules[tower]):
                yield module


def _lineage(name: str) -> list[str]:
    """`a.b`, then `a`, then the model itself."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _require_grad(module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, Tensor) and torch.is_grad_enabled() and not output.requires_grad:
        return output.detach().requires_grad_().clone()  # models write images into it, which a leaf forbids
    return output
