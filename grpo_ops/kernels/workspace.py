"""The scratch buffers that all tiles of a call reuse, and the slicing of work into pieces that fit them."""

import ctypes
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_LARGE_BUFFER_BYTES = 32 * 2**20  # from here on glibc maps each buffer by itself, so the advice ends with the buffer
ALIGNMENT = 16  # elements. Triton's wide loads and stores, and cuBLAS's fastest kernels, need rows that start on it.


def even_slices(count: int, most: int, multiple: int = 1) -> list[slice]:
    """Cuts `count` into the fewest slices of at most `most`, about equal in size: a small last GEMM runs slowly."""
    if count == 0:
        return []
    size = math.ceil(count / math.ceil(count / most))
    size = min(most, math.ceil(size / multiple) * multiple)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


class Workspace:
    """Named buffers that last for one call. Fresh memory for each tile would cost a page fault per 4 KiB."""

    def __init__(self, device: torch.device, alignment: int = ALIGNMENT) -> None:
        self._device, self.alignment = device, alignment
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def padded(self, width: int) -> int:
        return width + -width % self.alignment

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns the buffer of this name and dtype, grown if need be. It holds whatever its last user left there."""
        size, key = math.prod(shape), (name, dtype)
        if key not in self._buffers or self._buffers[key].numel() < size:
            self._buffers.pop(key, None)  # frees the old buffer before the new one is allocated
            self._buffers[key] = torch.empty(size, dtype=dtype, device=self._device)
        return self._buffers[key][:size].view(shape)


def prefer_huge_pages(buffer: Tensor) -> Tensor:
    """Asks Linux for huge pages under a large CPU buffer, whose first write otherwise faults once per 4 KiB."""
    if (
        _HUGE_PAGE_ADVICE is not None
        and buffer.is_cpu
        and buffer.nbytes >= _LARGE_BUFFER_BYTES
        and buffer.is_contiguous()
    ):
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(buffer.data_ptr() + skipped), ctypes.c_size_t(buffer.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, _HUGE_PAGE_ADVICE)
    return buffer
