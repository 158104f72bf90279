"""Writes results/kernel_resources.md: what each Triton kernel uses on each GPU. Needs no GPU."""

import argparse
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import triton

from grpo_ops.kernels.head import DenseRows, Rows
from grpo_ops.kernels.route import Block, Keep
from grpo_ops.kernels.triton.runtime import candidates
from grpo_ops.kernels.triton.triton_routes import GemmRoute, RowsRoute
from profiling.kernel_binaries import FEATURES, TARGETS, Resources, compile_launches, empty_block, resources
from profiling.tables import table

PAGE = Path(__file__).parent / "results" / "kernel_resources.md"
_HEADS = (  # dtype, features, H, V
    (torch.bfloat16, (), 4096, 131072),
    (torch.bfloat16, (), 896, 151936),
    (torch.bfloat16, ("temperature",), 896, 50257),
    (torch.bfloat16, ("temperature",), 4096, 32001),
    (torch.bfloat16, ("temperature", "softcap"), 2304, 256000),
    (torch.bfloat16, ("temperature", "bias", "adapter"), 4096, 131072),
    (torch.bfloat16, FEATURES, 4096, 131072),
    (torch.float16, ("temperature",), 896, 50257),
    (torch.float16, FEATURES, 4096, 131072),
    (torch.float32, FEATURES, 4096, 131072),
)
_INTRODUCTION = f"""# What each kernel uses

From `python -m profiling.kernel_resources`, which compiles for each target without a GPU. Each figure is the largest
over {len(_HEADS)} heads: bf16, fp16 and fp32; H from 896 to 4,096; aligned and odd vocabularies; with and without a
temperature, a softcap, a bias and an adapter. Registers and spills are per thread, from `cuobjdump` or AMD's metadata.
The 64x64x16 product serves only where `triton_gemm` is named for fp32 or on sm_75, for which Triton emits no
tensor-core instructions. A hidden size that is no multiple of 16 compiles to other code, which can spill.
"""


def binaries(name: str, block: Block) -> Iterator[tuple[str, object]]:
    """Every kernel and configuration that such a head can launch on the target."""
    target, dtype, vector = TARGETS[name], block.head.dtype, block.rows.target_logits
    for config in candidates(target, dtype, softcap=block.head.softcap is not None):
        found = compile_launches(
            target, functools.partial(GemmRoute(config).score_tile, block, None, Keep.NOTHING, None, True)
        )
        yield from ((f"gemm {config}", found["gemm"]), ("merge", found["merge"]))

    def of_tiles() -> None:
        logits = block.scratch("logits")
        RowsRoute().reduce(block, logits, None, Keep.NOTHING, None, True)
        RowsRoute().differentiate(block, logits, vector, vector, vector, block.scratch("out", dtype))

    def of_ordinary_logits() -> None:
        logits = block.rows.hidden.new_empty(block.shape)
        dense = DenseRows.of(logits, block.rows.targets)
        rows = Rows(vector.new_empty((len(vector), 0)), block.rows.targets, vector, block.rows.row_scale)
        RowsRoute().reduce_dense(dense, rows, True)
        RowsRoute().differentiate_dense(dense, rows, vector, vector, vector, logits)

    yield from compile_launches(target, of_tiles).items()
    for kernel, binary in compile_launches(target, of_ordinary_logits).items():
        yield f"{kernel}, ordinary logits", binary


def resource_table(names: Iterable[str]) -> str:
    rows = []
    for name in names:
        variants: dict[str, list[Resources]] = {}
        for dtype, features, size, width in _HEADS:
            for kernel, binary in binaries(name, empty_block(dtype, features, size=size, width=width)):
                variants.setdefault(kernel, []).append(resources(binary))
        for kernel, found in sorted(variants.items(), key=lambda item: not item[0].startswith("gemm")):
            instructions = ", ".join(sorted({used.tensor_cores for used in found}))
            registers, spills = max(used.registers for used in found), max(used.spills for used in found)
            shared = f"{max(used.shared_memory for used in found):,} of {TARGETS[name].shared_memory:,}"
            rows.append([name, kernel, instructions, registers, spills, shared])
    return table(["Target", "Kernel", "Tensor cores", "Registers", "Spilled bytes", "Shared memory, bytes"], rows)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m profiling.kernel_resources", description=__doc__).parse_args()
    PAGE.write_text(f"{_INTRODUCTION}\n{resource_table(TARGETS)}\n\nCompiled by Triton {triton.__version__}.\n")
    print(PAGE.read_text())
