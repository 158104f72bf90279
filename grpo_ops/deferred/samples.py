"""A few of a tensor's values, which show the writes that no version counter does, such as one through `.data`."""

import ctypes
import functools

import torch
from torch import Tensor

from grpo_ops._torch_internals import is_plain, is_traced


def grids_of(tensor: Tensor, rows: int) -> list[Tensor]:
    """Views of one entry of every row, and for a matrix of every column. Packed weights stand for `rows` rows."""
    if not is_plain(tensor) or is_traced(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return []
    tensor = torch.atleast_1d(tensor.detach())
    if tensor.ndim > 2:
        return [tensor[..., 0]]
    matrix = tensor[:, None] if tensor.ndim == 1 else tensor.T if tensor.shape[0] < tensor.shape[1] else tensor
    matrix = matrix[:: max(1, len(matrix) // max(1, rows)) if matrix.shape[1] == 1 else 1]
    side = matrix.shape[1]
    squares, rest = matrix.tensor_split([len(matrix) - len(matrix) % side])
    return [grid for grid in (squares.unflatten(0, (-1, side)).diagonal(0, 1, 2), rest.diagonal()) if grid.numel()]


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
