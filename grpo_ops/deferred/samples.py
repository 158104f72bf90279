"""A few of a weight's values, which show the writes that no version counter does, such as one through `.data`."""

import ctypes
import functools

import torch
from torch import Tensor

from grpo_ops._torch_internals import is_fake

_ROWS, _COLUMNS = 512, 8


def can_sample(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta and not is_fake(tensor)


def grid_of(tensor: Tensor) -> Tensor:
    """A view of the values to sample."""
    counts = (_ROWS, _COLUMNS) if tensor.ndim == 2 else (_ROWS,) * tensor.ndim
    steps = [max(1, size // count) for size, count in zip(tensor.shape, counts, strict=True)]
    return tensor.detach()[tuple(slice(None, None, step) for step in steps)]


class Sample:
    """On its way to the host. After an op's own wait for the device, reading it takes no other."""

    def __init__(self, grid: Tensor) -> None:
        self._values = grid.to("cpu", non_blocking=grid.is_cuda, copy=True, memory_format=torch.contiguous_format)
        self._arrived = torch.cuda.current_stream(grid.device).record_event() if grid.is_cuda else None

    def equals(self, other: "Sample") -> bool:
        """Bit for bit, so that NaN equals itself."""
        return self._bytes == other._bytes

    @functools.cached_property
    def _bytes(self) -> bytes:
        if self._arrived is not None:
            self._arrived.synchronize()
        return ctypes.string_at(self._values.data_ptr(), self._values.nbytes)
