"""Run by test_compilation.py, in a process without the interpreter. Prints what it compiled, as JSON."""

import functools
import json
import sys
from dataclasses import asdict, replace

import torch

from grpo_ops.kernels.route import Keep
from grpo_ops.kernels.triton import gemm
from grpo_ops.kernels.triton.configs import candidates
from grpo_ops.kernels.triton.routes import RowsRoute
from profiling.kernel_binaries import FEATURES, TARGETS, compile_launches, empty_block
from profiling.kernel_resources import measure


def launch_all(target, count, start, keep):
    block = empty_block(torch.bfloat16, ("temperature",), count + 1)
    block = replace(block, rows=block.rows[1:], head=replace(block.head, start=start))
    vector, logits, tile = block.rows.target_logits, block.scratch("logits"), block.rows.hidden.new_empty(block.shape)
    out = {Keep.NOTHING: None, Keep.PROBABILITIES: tile, Keep.LOGITS: logits}[keep]
    gemm.sweep(block, vector, keep, out, candidates(target, torch.bfloat16, softcap=False)[0])
    RowsRoute().reduce(block, logits, vector, keep, out, True)
    RowsRoute().differentiate(block, logits, vector, vector, vector, tile)


def main(name):
    heads = (torch.bfloat16, ("temperature",)), (torch.float32, FEATURES)
    kernels = [
        {"kernel": kernel, "dtype": str(dtype), **asdict(used)}
        for dtype, features in heads
        for kernel, used in measure(name, dtype, features)
    ]
    # AMD compiles once more for tensors under 2 GiB, so the sizes here stay on one side of that.
    calls = (1, 0, Keep.NOTHING), (16, 1, Keep.PROBABILITIES), (37, 128, Keep.LOGITS)
    compiled = [compile_launches(TARGETS[name], functools.partial(launch_all, TARGETS[name], *call)) for call in calls]
    binaries = {kernel: len({found[kernel].hash for found in compiled}) for kernel in compiled[0]}
    print(json.dumps({"kernels": kernels, "binaries": binaries}))


if __name__ == "__main__":
    main(sys.argv[1])
