"""The `Route` classes that run the Triton kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import multiplies_into_fp32
from grpo_ops.kernels.head import DenseRows, Head, Rows
from grpo_ops.kernels.route import Block, Keep, Route, Sums
from grpo_ops.kernels.triton import fused_gemm, runtime
from grpo_ops.kernels.triton.row_kernels import differentiate, reduce
from grpo_ops.kernels.triton.runtime import GemmConfig, candidates
from grpo_ops.kernels.workspace import Workspace


class RowsRoute(Route):
    """Multiplies a tile with BLAS, and then reduces it with one row kernel."""

    name = "triton_rows"
    overwrites_logits = False

    def operand_dtype(self, head: Head) -> torch.dtype:
        # The interpreter stands in for a device that has half-precision GEMMs.
        native = head.device.type == "cpu" or multiplies_into_fp32(head.device, head.dtype)
        return head.dtype if native else head.accumulator

    def tile_shape(self, head: Head) -> tuple[int, int]:
        return 4096, 32768  # a smaller tile takes a fast card less time than its launches take the host

    def scratch_bytes(self, head: Head) -> int:
        return head.accumulator.itemsize

    def reduce(
        self, block: Block, products: Tensor, floor: Tensor | None, keep: Keep, out: Tensor | None, entropy: bool
    ) -> Sums:
        return reduce(block, products, floor, keep, out)

    def differentiate(
        self, block: Block, logits: Tensor, shift: Tensor, constant: Tensor, linear: Tensor, out: Tensor
    ) -> None:
        differentiate(block, logits, shift, constant, linear, out)

    def reduce_dense(self, dense: DenseRows, rows: Rows, entropy: bool) -> Sums:
        if not _has_contiguous_rows(dense):
            return super().reduce_dense(dense, rows, entropy)
        return reduce(_in_place(dense, rows), dense.table, None, Keep.NOTHING, None, dense.places.contiguous())

    def differentiate_dense(
        self, dense: DenseRows, rows: Rows, shift: Tensor, constant: Tensor, linear: Tensor, out: Tensor
    ) -> None:
        if not _has_contiguous_rows(dense):
            return super().differentiate_dense(dense, rows, shift, constant, linear, out)
        places, index = dense.places.contiguous(), dense.index.contiguous()
        return differentiate(_in_place(dense, rows), dense.table, shift, constant, linear, out, places, index)


def _has_contiguous_rows(dense: DenseRows) -> bool:
    return dense.logits.stride(-1) == 1


def _in_place(dense: DenseRows, rows: Rows) -> Block:
    """Returns a block for reading ordinary logits where they lie, without padding after their rows."""
    return Block(rows, dense.head(), Workspace(dense.logits.device, alignment=1))


@dataclass(frozen=True)
class GemmRoute(RowsRoute):
    """A Triton GEMM that reduces its own result, so that no fp32 logits reach memory."""

    name = "triton_gemm"
    config: GemmConfig

    def __str__(self) -> str:
        return f"{self.name!r} ({self.config})"

    def tile_shape(self, head: Head) -> tuple[int, int]:
        return 4096, head.widest_share

    def scratch_bytes(self, head: Head) -> int:
        return 0  # it needs only three numbers for each block of columns

    def score_tile(self, block: Block, floor: Tensor | None, keep: Keep, out: Tensor | None, entropy: bool) -> Sums:
        return fused_gemm.score_tile(block, floor, keep, out, self.config)


def variants(name: str, device: torch.device, dtype: torch.dtype, softcap: bool) -> list[Route]:
    """Returns the route of this name in each configuration that suits the device."""
    if name == RowsRoute.name:
        return [RowsRoute()]
    return [GemmRoute(config) for config in candidates(runtime.target_of(device), dtype, softcap=softcap)]
