"""Writes the tables of docs/gpu.md: what each kernel uses on each GPU, and what each call launches. Needs no GPU."""

import argparse
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import torch
import triton

from grpo_ops.kernels.route import Keep
from grpo_ops.kernels.triton import gemm
from grpo_ops.kernels.triton.configs import GemmConfig, candidates
from grpo_ops.kernels.triton.routes import RowsRoute
from profiling import call_counts
from profiling.kernel_binaries import FEATURES, TARGETS, Resources, compile_launches, empty_block, resources

PAGE = Path(__file__).parent.parent / "docs" / "gpu.md"
_HEADS = (
    (torch.bfloat16, ()),
    (torch.bfloat16, ("temperature",)),
    (torch.bfloat16, ("temperature", "softcap")),
    (torch.bfloat16, ("temperature", "bias", "adapter")),
    (torch.bfloat16, FEATURES),
    (torch.float16, ("temperature",)),
    (torch.float16, FEATURES),
    (torch.float32, FEATURES),
)


def measure(name: str, dtype: torch.dtype, features: Collection[str]) -> Iterator[tuple[str, Resources]]:
    """Every kernel and configuration that such a head can launch on the target."""
    target, block = TARGETS[name], empty_block(dtype, features)
    vector, route = block.rows.target_logits, RowsRoute()
    logits, out = block.scratch("logits"), block.rows.hidden.new_empty(block.shape)
    for config in candidates(target, dtype, softcap="softcap" in features):
        binaries = compile_launches(target, functools.partial(gemm.sweep, block, vector, Keep.NOTHING, None, config))
        yield _label(config), resources(binaries["gemm"])
        yield "merge", resources(binaries["merge"])

    def row_kernels() -> None:
        route.reduce(block, logits, vector, Keep.NOTHING, None, True)
        route.differentiate(block, logits, vector, vector, vector, out)

    for kernel, binary in compile_launches(target, row_kernels).items():
        yield kernel, resources(binary)


def _label(config: GemmConfig) -> str:
    loads = ", TMA" if config.copy_engine else ""
    return f"gemm {config.rows}x{config.columns}x{config.depth}, {config.warps} warps, {config.stages} stages{loads}"


def resource_table(names: Iterable[str]) -> str:
    rows = []
    for name in names:
        variants: dict[str, list[Resources]] = {}
        for dtype, features in _HEADS:
            for kernel, used in measure(name, dtype, features):
                variants.setdefault(kernel, []).append(used)
        for kernel, found in sorted(variants.items(), key=lambda item: not item[0].startswith("gemm")):
            instructions = ", ".join(sorted({used.tensor_cores for used in found}))
            registers, spills = max(used.registers for used in found), max(used.spills for used in found)
            shared = f"{max(used.shared_memory for used in found):,} of {TARGETS[name].shared_memory:,}"
            rows.append([name, kernel, instructions, registers, spills, shared])
    return _table(["Target", "Kernel", "Tensor cores", "Registers", "Spilled bytes", "Shared memory, bytes"], rows)


def call_table() -> str:
    rows = []
    for route in call_counts.ROUTES:
        for call in call_counts.CALLS:
            flops, counts = call_counts.count_call(call, route, rows=8192, width=131072)
            rows.append([route, call, f"{flops:g}", counts.triton, counts.blas, counts.others, counts.synchronisations])
    header = ["Route", "Call", "FLOPs / 2NVH", "Triton launches", "BLAS calls", "Other operations", "Host waits"]
    return _table(header, rows)


def _table(header: list[str], rows: list[list[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def main() -> None:
    argparse.ArgumentParser(prog="python -m profiling.kernel_resources", description=__doc__).parse_args()
    page = PAGE.read_text()
    versions = f"Compiled by Triton {triton.__version__}."
    for name, text in (("calls", call_table()), ("resources", f"{resource_table(TARGETS)}\n\n{versions}")):
        page = re.sub(f"(<!-- {name} -->\n).*(<!-- end of {name} -->)", rf"\g<1>{text}\n\g<2>", page, flags=re.DOTALL)
        print(text, end="\n\n")
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
