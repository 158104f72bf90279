"""Compiles the Triton kernels for GPUs that this machine need not have, and reads what each binary uses.

The library's own launch code runs on tensors without data, so Triton specialises as it would on the device.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.route import Block
from grpo_ops.kernels.triton import runtime
from grpo_ops.kernels.triton.runtime import Target
from grpo_ops.kernels.workspace import Workspace

TARGETS = {
    "sm_75": Target("cuda", 75, 64 * 1024),
    "sm_80": Target("cuda", 80, 163 * 1024),
    "sm_89": Target("cuda", 89, 99 * 1024),
    "sm_90": Target("cuda", 90, 227 * 1024),
    "sm_100": Target("cuda", 100, 227 * 1024),
    "sm_120": Target("cuda", 120, 99 * 1024),
    "gfx942": Target("hip", "gfx942", 64 * 1024),
}
FEATURES = ("temperature", "softcap", "bias", "adapter")
_TENSOR_CORES = re.compile(r"\b(tcgen05\.mma|wgmma\.mma_async|mma\.sync|v_mfma)")


@dataclass(frozen=True)
class Resources:
    tensor_cores: str  # the instruction, or "none"
    registers: int  # per thread
    spills: int  # bytes per thread
    shared_memory: int  # bytes


def empty_block(
    dtype: torch.dtype, features: Collection[str], count: int = 4096, size: int = 4096, width: int = 131072
) -> Block:
    """A tile with some of `FEATURES`."""
    depths = (size, 16) if "adapter" in features else (size,)
    with torch.device("meta"):
        weights = tuple(torch.empty(width, depth, dtype=dtype) for depth in depths)
        bias = torch.empty(width) if "bias" in features else None
        hidden, targets = torch.empty(count, sum(depths), dtype=dtype), torch.empty(count, dtype=torch.int64)
        rows = Rows(hidden, targets, torch.empty(count), torch.empty(count) if "temperature" in features else None)
    head = Head(weights, bias, 1.0, 30.0 if "softcap" in features else None, dtype)
    return Block(rows, head, Workspace(hidden.device))


def compile_launches(target: Target, run: Callable[[], object]) -> dict[str, Any]:
    """Each kernel that `run` launches, compiled, by name."""
    if runtime.INTERPRETED:
        raise RuntimeError("Triton cannot compile while TRITON_INTERPRET is set")
    binaries = {}

    def compile_instead(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: Any) -> None:
        name = kernel.__name__.removesuffix("_kernel")
        binaries[name] = kernel.warmup(*arguments, grid=(programs,), **constants, **runtime.OPTIONS)

    driver = mock.Mock()
    driver.get_current_device.return_value = target  # the key of Triton's cache
    driver.get_current_target.return_value = GPUTarget(
        target.backend, target.arch, 64 if target.backend == "hip" else 32
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(runtime, "launch", compile_instead),
    ):
        run()
    return binaries


def resources(binary: Any) -> Resources:
    assembly = binary.asm.get("ptx") or binary.asm["amdgcn"]
    instruction = _TENSOR_CORES.search(assembly)
    if "cubin" in binary.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        report, patterns = assembly, (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    registers, spills = (int(re.findall(pattern, report)[0]) for pattern in patterns)
    return Resources(instruction[1] if instruction else "none", registers, spills, binary.metadata.shared)
