"""What the kernels run on, and how they are launched."""

import functools
from dataclasses import dataclass
from typing import Any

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


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: Any) -> None:
    """The grid has one axis, since only the first may exceed 65,535."""
    if programs == 0:
        return
    # Triton launches on the current device, wherever its arguments are.
    with _without_float_warnings() if INTERPRETED else torch.cuda.device(device):
        kernel[(programs,)](*arguments, **constants, **OPTIONS)


def _without_float_warnings() -> Any:
    import numpy  # the interpreter's own dependency

    return numpy.errstate(all="ignore")
