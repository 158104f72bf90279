"""Run by test_compilation.py, in a process without the interpreter. Prints what it compiled, as JSON."""

import functools
import json
import sys
from dataclasses import asdict, replace

import torch

from grpo_ops.kernels import first_use
from grpo_ops.kernels.route import Keep
from grpo_ops.kernels.triton.runtime import candidates
from grpo_ops.kernels.triton.triton_routes import GemmRoute, RowsRoute
from profiling.kernel_binaries import FEATURES, TARGETS, compile_launches, empty_block, resources
from profiling.kernel_resources import binaries


def launch_all(target, block, keep, has_floor):
    vector, logits = block.rows.target_logits, block.scratch("logits")
    tile, floor = block.scratch("tile", block.head.dtype), vector if has_floor else None
    out = {Keep.NOTHING: None, Keep.PROBABILITIES: tile, Keep.LOGITS: logits}[keep]
    GemmRoute(candidates(target, block.head.dtype, softcap=False)[0]).score_tile(block, floor, keep, out, True)
    RowsRoute().reduce(block, logits, floor, keep, out, True)
    RowsRoute().differentiate(block, logits, vector, vector, vector, tile)


def real_head(features, count=4096):
    return empty_block(torch.bfloat16, features, count, size=896, width=50257)


def main(name):
    target, kernels = TARGETS[name], []
    for block in (real_head(("temperature",)), empty_block(torch.float32, FEATURES)):
        for kernel, binary in binaries(name, block):
            ptx = binary.asm.get("ptx", "")
            narrow = "st.global.b16" in ptx and block.head.dtype == torch.bfloat16
            kernels.append(
                {"kernel": kernel, "dtype": str(block.head.dtype), "narrow_stores": narrow, **asdict(resources(binary))}
            )

    # AMD compiles once more for tensors under 2 GiB, so the sizes here stay on one side of that.
    compiled = []
    for count, start, keep in (1, 0, Keep.NOTHING), (16, 1, Keep.PROBABILITIES), (37, 128, Keep.LOGITS):
        block = real_head(("temperature",), count + 1)
        block = replace(block, rows=block.rows[1:], head=replace(block.head, start=start))
        compiled.append(compile_launches(target, functools.partial(launch_all, target, block, keep, start > 0)))
    distinct = {kernel: len({found[kernel].hash for found in compiled}) for kernel in compiled[0]}

    first_use_memory = []
    for awkward in (False, True):
        route = GemmRoute(candidates(target, torch.bfloat16, softcap=False)[0])
        block = first_use._converted(first_use._problem(awkward), route, torch.device("cpu"), torch.bfloat16)
        found = compile_launches(target, functools.partial(launch_all, target, block, Keep.NOTHING, False))
        first_use_memory += [binary.metadata.shared for binary in found.values()]
    print(json.dumps({"kernels": kernels, "binaries": distinct, "first_use_memory": first_use_memory}))


if __name__ == "__main__":
    main(sys.argv[1])
