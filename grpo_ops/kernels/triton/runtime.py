"""Describes the device that the kernels run on, launches them there, and lists the GEMM's block sizes that suit it.

With `TRITON_INTERPRET=1`, Triton runs kernels on the CPU through NumPy, which is how they are tested without a GPU.
"""

import contextlib
import functools
from dataclasses import dataclass

import torch
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns if this is left to its default, which 3.10 will turn off


@dataclass(frozen=True)
class Target:
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # such as 90, or "gfx942"
    shared_memory: int  # bytes that one program may use


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target("interpreter", 0, 0)
    driver = triton.runtime.driver.active
    with torch.cuda.device(device):
        target, properties = driver.get_current_target(), driver.utils.get_device_properties(device.index)
    return Target(target.backend, target.arch, properties["max_shared_mem"])


def launch(
    kernel: "triton.JITFunction", programs: int, device: torch.device, *arguments: object, **constants: int
) -> None:
    """Launches `programs` instances of a kernel, on a grid of one axis: only the first axis may exceed 65,535."""
    if programs == 0:
        return
    # Triton launches on the current device, wherever its arguments are.
    with _without_float_warnings() if INTERPRETED else torch.cuda.device(device):
        kernel[(programs,)](*arguments, **constants, **OPTIONS)


def _without_float_warnings() -> contextlib.AbstractContextManager[object]:
    import numpy  # the interpreter's own dependency

    return numpy.errstate(all="ignore")


@dataclass(frozen=True)
class GemmConfig:
    """The block of a tile that one program of the Triton GEMM computes, and how it is compiled."""

    rows: int
    columns: int
    depth: int  # hidden entries per step
    warps: int
    stages: int
    copy_engine: bool = False  # load through TMA wherever the operands' alignment allows

    def __str__(self) -> str:
        loads = ", TMA" if self.copy_engine else ""
        return f"{self.rows}x{self.columns}x{self.depth}, {self.warps} warps, {self.stages} stages{loads}"


_WITHOUT_TENSOR_CORES = GemmConfig(64, 64, 16, 8, 2)
_AMPERE = GemmConfig(128, 256, 64, 8, 3), GemmConfig(128, 128, 64, 8, 4), GemmConfig(128, 128, 32, 8, 3)
_HOPPER = (
    GemmConfig(128, 256, 64, 8, 4, copy_engine=True),
    GemmConfig(128, 256, 64, 8, 3),
    GemmConfig(128, 128, 64, 8, 5, copy_engine=True),
)
_BLACKWELL = GemmConfig(128, 128, 128, 8, 3, copy_engine=True), GemmConfig(128, 128, 64, 8, 5, copy_engine=True)
_AMD = GemmConfig(128, 256, 64, 8, 2), GemmConfig(128, 128, 64, 4, 2)


def candidates(target: Target, dtype: torch.dtype, *, softcap: bool) -> list[GemmConfig]:
    """Lists the configurations that fit the target's shared memory. The first is used wherever nothing is timed."""
    configs: tuple[GemmConfig, ...]
    if target.backend == "interpreter":  # its cost is per step, whatever the size of a block
        return [_HOPPER[0]]
    if dtype == torch.float32 or (isinstance(target.arch, int) and target.arch < 80):
        return [_WITHOUT_TENSOR_CORES]
    if not isinstance(target.arch, int):
        configs = _AMD
    elif 100 <= target.arch < 120:
        configs = _BLACKWELL
    else:
        configs = _HOPPER if target.arch == 90 else _AMPERE
        # The widest blocks have no registers left for a tanh, and on sm_120 they spill even without one.
        if target.arch >= 120 or softcap:
            configs = tuple(config for config in configs if config.columns <= 128)
    return [config for config in configs if _shared_memory(config, target, dtype) <= target.shared_memory]


def _shared_memory(config: GemmConfig, target: Target, dtype: torch.dtype) -> int:
    # Where the tensor cores read registers and not shared memory, one of the stages is held in registers.
    reads_shared = isinstance(target.arch, int) and 90 <= target.arch < 120
    buffers = config.stages if reads_shared else config.stages - 1
    return (config.rows + config.columns) * config.depth * dtype.itemsize * buffers
