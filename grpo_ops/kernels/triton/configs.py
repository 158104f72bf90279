"""The block sizes that the product may use on each kind of device."""

from dataclasses import dataclass

import torch

from grpo_ops.kernels.triton.runtime import Target


@dataclass(frozen=True)
class GemmConfig:
    rows: int
    columns: int
    depth: int  # hidden entries per step
    warps: int
    stages: int
    group: int = 8  # blocks of rows that cross the columns together


def candidates(target: Target, dtype: torch.dtype) -> list[GemmConfig]:
    """The first is used wherever nothing is timed."""
    return [GemmConfig(128, 256, 64, 8, 3)]
