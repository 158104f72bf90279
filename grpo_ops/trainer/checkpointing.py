"""A reentrant checkpoint gives its block's adapters no gradient unless the block's input needs one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._torch_internals import module_parents

_EMBEDDINGS = (nn.Embedding, nn.Conv2d, nn.Conv3d)  # of tokens, and of image patches


@contextlib.contextmanager
def gradients_through_checkpoints(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for embedding in _frozen_embeddings_before_adapters(model) if torch.is_grad_enabled() else ():
            stack.enter_context(embedding.register_forward_hook(_require_grad))
        yield


def _frozen_embeddings_before_adapters(model: nn.Module) -> Iterator[nn.Module]:
    """Leaves out those of a tower in which nothing trains, or backward would run through it for nothing."""
    parents = module_parents(model)
    checkpointed = [module for module in parents if vars(module).get("gradient_checkpointing") and module.training]
    towers = {parent for module in checkpointed for parent in _lineage(module, parents)}
    for module in parents if towers else ():
        if isinstance(module, _EMBEDDINGS) and not _trains(module):
            tower = next(parent for parent in _lineage(module, parents) if parent in towers)
            if _trains(tower):
                yield module


def _lineage(module: nn.Module | None, parents: dict[nn.Module, nn.Module | None]) -> Iterator[nn.Module]:
    """From the module itself up to the model."""
    while module is not None:
        yield module
        module = parents[module]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _require_grad(module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, Tensor) and torch.is_grad_enabled() and not output.requires_grad:
        return output.detach().requires_grad_().clone()  # models write images into it, which a leaf forbids
    return output
