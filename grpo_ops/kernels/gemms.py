"""Matrix multiplications and scatters that accumulate in fp32, and the counting of their work.

A plain `mm` of bf16 operands rounds its result to bf16, which can move a logit of 20 by 0.06. `multiply_into` asks BLAS
for an fp32 result where the device has that, and otherwise widens the operands.

Each GEMM with the head runs inside a `phase`. That labels it in a profiler's trace, as `grpo_ops/score` for example,
and adds its FLOPs to `tally`. An op's FLOPs depend on its mask, so `FlopCounterMode` cannot tell them from shapes.
"""

import contextlib
import functools
import threading
import warnings

import torch
from torch import Tensor
from torch.profiler import record_function

from grpo_ops._torch_internals import profiler_is_running
from grpo_ops.kernels.head import Head

PHASE_PREFIX = "grpo_ops/"


def multiplies_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether BLAS takes half-precision operands of this dtype for an fp32 result."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return False
    if dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False  # PyTorch then refuses an fp32 result
    return _has_mixed_gemm(device, dtype)


@functools.cache
def _has_mixed_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    # On ROCm it depends on the PyTorch build and its BLAS backend, and only a trial tells.
    try:
        _try_mixed_gemm(device, dtype)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        message = f"Products of {dtype} on {device} run in fp32, which is slower, since PyTorch refused: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def _try_mixed_gemm(device: torch.device, dtype: torch.dtype) -> None:
    operand = torch.ones((16, 16), dtype=dtype, device=device)
    out = torch.empty_like(operand, dtype=torch.float32)
    for add in (False, True):
        _mixed_gemm(out, operand, operand, add)


def _mixed_gemm(out: Tensor, left: Tensor, right: Tensor, add: bool) -> Tensor:
    if add:
        return torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    return torch.mm(left, right, out_dtype=out.dtype, out=out)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> Tensor:
    """`out = left @ right`, or `out += left @ right`, never rounded to the operands' dtype."""
    if left.dtype == right.dtype and out.dtype == torch.float32 and multiplies_into_fp32(out.device, left.dtype):
        return _mixed_gemm(out, left, right, add)
    left, right = left.to(out.dtype), right.to(out.dtype)
    return torch.addmm(out, left, right, out=out) if add else torch.mm(left, right, out=out)


def multiply_scaled_into(out: Tensor, left: Tensor, right: Tensor, factor: Tensor, *, add: bool) -> None:
    """`left @ (factor[:, None] * right)` for an fp32 `factor` of any size."""
    if left.dtype != torch.float16:
        multiply_into(out, left, (right * factor[:, None]).to(left.dtype), add=add)
        return
    # Small factors would underflow fp16, so their common magnitude stays outside the GEMM.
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


class _Tally(threading.local):
    flops = 0  # of this thread's latest op
    total = 0  # of all of this thread's ops


tally = _Tally()


def labelled(name: str) -> contextlib.AbstractContextManager[object]:
    """Labels a block in the trace, but only under a profiler: a label takes time, and dispatch modes see it."""
    return record_function(name) if profiler_is_running() else contextlib.nullcontext()


def phase(name: str, rows: int, columns: int, depth: int) -> contextlib.AbstractContextManager[object]:
    """Counts and labels one GEMM of `[rows, depth]` with `[depth, columns]`."""
    tally.flops += 2 * rows * columns * depth
    tally.total += 2 * rows * columns * depth
    return labelled(PHASE_PREFIX + name)


def head_phase(name: str, rows: int, head: Head) -> contextlib.AbstractContextManager[object]:
    """`phase` for a GEMM with all of the head's weight blocks."""
    return phase(name, rows, head.width, head.depth)
