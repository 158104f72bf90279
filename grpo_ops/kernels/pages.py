"""Huge pages for large CPU buffers, which NumPy asks for too and PyTorch does not."""

import ctypes
import mmap

from torch import Tensor

_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_LARGE = 32 * 2**20  # from here on glibc maps each buffer by itself, so the advice ends with the buffer


def prefer_huge_pages(buffer: Tensor) -> Tensor:
    """Call before the first write, which otherwise faults once per 4 KiB. Linux is free to ignore it."""
    if _ADVICE is not None and buffer.is_cpu and buffer.nbytes >= _LARGE and buffer.is_contiguous():
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(buffer.data_ptr() + skipped), ctypes.c_size_t(buffer.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, _ADVICE)
    return buffer
