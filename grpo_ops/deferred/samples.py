"""A few of a tensor's values, which show the writes that no version counter does, such as one through `.data`."""

import ctypes
import functools
import math

import torch
from torch import Tensor

from grpo_ops._torch_internals import is_plain, is_traced


def grid_of(tensor: Tensor, rows: int) -> Tensor | None:
    """A view of an entry of every row, and for a dense matrix of every column. Packed weights stand for `rows` rows."""
    if not is_plain(tensor) or is_traced(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return None
    tensor = torch.atleast_1d(tensor.detach())
    if tensor.ndim == 1 or (tensor.ndim == 2 and 1 in tensor.shape):
        return tensor.flatten()[:: max(1, tensor.numel() // max(1, rows))]
    tensor = tensor.T if tensor.ndim == 2 and tensor.T.is_contiguous() else tensor
    if tensor.ndim > 2 or not tensor.is_contiguous():
        return tensor[..., 0]
    # A step that shares no factor with the width comes to each column in turn.
    step = next(each for each in range(min(tensor.shape), 0, -1) if math.gcd(each, tensor.shape[1]) == 1)
    return tensor.view(-1)[::step]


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
