"""Keeps a body's autograd graph apart from the caller's."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from grpo_ops._torch_internals import above_autograd, saved_tensor_hooks


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """For graphs that are made and used up within the block, even in an op's kernel or in a checkpoint."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with above_autograd(), contextlib.nullcontext() if saved_tensor_hooks() is None else hooks:
        yield
