"""Matrix products and scatters that accumulate in fp32, and the buffers that they reuse."""

import math

import torch
from torch import Tensor


class Workspace:
    """Named buffers that last for one call. Fresh memory for each tile would cost a page fault per 4 KiB."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size, key = math.prod(shape), (name, dtype)
        if key not in self._buffers or self._buffers[key].numel() < size:
            self._buffers.pop(key, None)
            self._buffers[key] = torch.empty(size, dtype=dtype, device=self._device)
        return self._buffers[key][:size].view(shape)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> Tensor:
    """`out = left @ right`, or `out += left @ right`, never rounded to the operands' dtype."""
    if left.dtype != out.dtype and out.is_cuda:
        if add:
            return torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
        return torch.mm(left, right, out_dtype=out.dtype, out=out)
    left, right = left.to(out.dtype), right.to(out.dtype)
    return torch.addmm(out, left, right, out=out) if add else torch.mm(left, right, out=out)


def multiply_scaled_into(out: Tensor, left: Tensor, right: Tensor, factor: Tensor, *, add: bool) -> None:
    """`left @ (factor[:, None] * right)` for an fp32 `factor` of any size."""
    if left.dtype != torch.float16:
        multiply_into(out, left, (right * factor[:, None]).to(left.dtype), add=add)
        return
    # Small factors would underflow fp16, so their common size stays outside the product.
    size = factor.abs().amax().clamp(min=torch.finfo(factor.dtype).tiny)
    scaled = (right * (factor / size)[:, None]).to(left.dtype)
    if add:
        out.addcmul_(multiply_into(torch.empty_like(out), left, scaled, add=False), size)
    else:
        multiply_into(out, left, scaled, add=False).mul_(size)


def add_rows_(out: Tensor, index: Tensor, rows: Tensor) -> None:
    """`out[index] += rows`, skipping indices out of range, with the same bits on every run."""
    if out.shape[0] == 0:
        return
    inside = (index >= 0) & (index < out.shape[0])
    if out.is_cpu:
        out.index_add_(0, index[inside], rows[inside])
    else:
        # index_add_ uses atomics here, and boolean indexing would wait for the device.
        out.index_put_((index % out.shape[0],), rows.masked_fill(~inside[:, None], 0), accumulate=True)
