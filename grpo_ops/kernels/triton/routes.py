"""The kernels behind the `Route` interface."""

import torch
from torch import Tensor

from grpo_ops.kernels.head import Head
from grpo_ops.kernels.products import multiplies_into_fp32
from grpo_ops.kernels.route import Block, Keep, Route, Sums
from grpo_ops.kernels.triton import gemm
from grpo_ops.kernels.triton.differentiate import differentiate
from grpo_ops.kernels.triton.reduce import reduce
from grpo_ops.kernels.triton.tuning import config_for


class RowsRoute(Route):
    """BLAS products, then one row kernel."""

    name = "triton_rows"

    def operand_dtype(self, head: Head) -> torch.dtype:
        # The interpreter stands in for a device that has half-precision products.
        native = head.device.type == "cpu" or multiplies_into_fp32(head.device, head.dtype)
        return head.dtype if native else head.accumulator

    def tile_shape(self, head: Head) -> tuple[int, int]:
        return 2048, 16384

    def scratch_bytes(self, head: Head) -> int:
        return head.accumulator.itemsize

    def reduce(
        self, block: Block, products: Tensor, floor: Tensor, keep: Keep, out: Tensor | None, entropy: bool
    ) -> Sums:
        return reduce(block, products, floor, keep, out)

    def differentiate(
        self, block: Block, logits: Tensor, shift: Tensor, constant: Tensor, linear: Tensor, out: Tensor
    ) -> None:
        differentiate(block, logits, shift, constant, linear, out)


class GemmRoute(RowsRoute):
    """A Triton product that reduces its own result, so that no fp32 logits reach memory."""

    name = "triton_gemm"

    def tile_shape(self, head: Head) -> tuple[int, int]:
        # Weights of another dtype are copied a tile at a time, and an odd width misaligns every row of its tile.
        whole = head.weights[0].dtype == head.dtype and head.vocabulary_size % 16 == 0
        return 4096, head.vocabulary_size if whole else 16384

    def scratch_bytes(self, head: Head) -> int:
        return 0  # three numbers for each block of columns round to that

    def sweep(self, block: Block, floor: Tensor, keep: Keep, out: Tensor | None, entropy: bool) -> Sums:
        return gemm.sweep(block, floor, keep, out, config_for(block))
