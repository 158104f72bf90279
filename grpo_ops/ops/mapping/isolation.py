"""Keeps a body's autograd graph and random draws apart from the caller's."""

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


class RandomState:
    """Of the default generators: the CPU's and a device's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._states = device, [torch.get_rng_state()]
        if device.type != "cpu":
            self._states.append(torch.get_device_module(device).get_rng_state(device))

    def is_current(self) -> bool:
        return all(map(torch.equal, self._states, RandomState(self._device)._states))

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """The block draws from this state, and leaves no trace."""
        now = RandomState(self._device)
        self._restore()
        try:
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._states[1], self._device)
