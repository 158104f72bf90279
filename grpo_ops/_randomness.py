"""The random state, for code that runs twice, or that must leave no trace."""

import contextlib
from collections.abc import Iterator

import torch


class RandomState:
    """Of the default generators: the CPU's and these devices'."""

    def __init__(self, *devices: torch.device) -> None:
        self._devices = [device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta")]
        self._states = [torch.get_rng_state(), *(torch.get_device_module(at).get_rng_state(at) for at in self._devices)]

    def is_current(self) -> bool:
        return all(map(torch.equal, self._states, RandomState(*self._devices)._states))

    def have_devices_drawn(self) -> bool:
        """Leaves out the CPU if there is an accelerator: other threads, such as a loader's, draw there."""
        first = bool(self._devices)
        return not all(map(torch.equal, self._states[first:], RandomState(*self._devices)._states[first:]))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._devices, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """The block draws from this state, and leaves no trace."""
        now = RandomState(*self._devices)
        self.restore()
        try:
            yield
        finally:
            now.restore()
