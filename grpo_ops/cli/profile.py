"""Trace the loss for a shape or a model, and print where the time went."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import grpo_ops
from grpo_ops._measure import MIB, Work, describe_hardware, peak_memory, time_interleaved, time_once
from grpo_ops.api.profiler import costs_by_phase, format_costs
from grpo_ops.cli.support import CommandError, import_extra, loading, positive_int
from grpo_ops.cli.workload import DTYPES, SampleBatch, Workload, add_workload_arguments, bare_products, read_workload
from grpo_ops.kernels.options import KernelOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("--model", help="trace this whole model, which also gives H and V")
    parser.add_argument("--row-tile", type=positive_int)
    parser.add_argument("--column-tile", type=positive_int)
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("traces"), help="folder for the trace (%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # imports Triton, which the other commands may not need

    workload, device, options = read_workload(arguments)
    options = replace(
        options, row_tile=arguments.row_tile, column_tile=arguments.column_tile, recompute=arguments.recompute
    )
    if arguments.model is None:
        inputs = workload.make_inputs(device)
        step, weight = inputs.step(options), inputs.weight
    else:
        workload, step, weight = _model_step(arguments.model, workload, device, options)

    try:
        step()  # also compiles and checks the kernels
        with grpo_ops.profile(arguments.output) as path:
            traced_seconds = time_once(step, device)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    with FlopCounterMode(display=False) as counter:
        step()
    flops = sum(count for op, count in counter.get_flop_counts()["Global"].items() if str(op).startswith("grpo_ops."))
    peak = peak_memory(step, device)
    timings = time_interleaved({"step": step, "bare": _bare(workload, weight)}, device, rounds=arguments.rounds)
    seconds, bare_seconds = timings["step"].median, timings["bare"].median
    costs = costs_by_phase(json.loads(path.read_text())["traceEvents"])
    op_seconds = sum(cost.total for cost in costs.values())

    print(f"{workload} on {describe_hardware(device)}\n")
    print(format_costs(costs, traced_seconds))
    print(f"\nStep, untraced  {seconds * 1e3:.1f} ms, or {seconds / bare_seconds:.2f} bare products")
    print(f"Work counted    {flops / workload.product_flops:.3f} products of 2*N*V*H FLOPs")
    print(
        f"Achieved        {flops / op_seconds / 1e9:,.0f} GFLOP/s in the traced ops, "
        f"{workload.product_flops / bare_seconds / 1e9:,.0f} in the bare product"
    )
    print(f"Rows skipped    {_skipped(workload, workload.make_batch(device))}")
    print(f"Peak memory     {peak / MIB:,.0f} MiB, gradients included")
    print(f"Trace           {path}")
    return 0


def _bare(workload: Workload, weight: Tensor) -> Work:
    """Returns the yardstick: the logits' GEMM alone, with nothing done to its result."""
    # A CPU's sweep multiplies in fp32 whatever the dtype.
    weight = weight.detach().float() if weight.is_cpu else weight
    hidden = torch.randn(workload.tokens, workload.hidden, dtype=weight.dtype, device=weight.device)
    return bare_products(hidden, weight, 1, *((1024, 1024) if weight.is_cpu else (4096, workload.vocabulary)))


def _skipped(workload: Workload, batch: SampleBatch) -> str:
    text = f"{int((~batch.mask).sum())} of {workload.tokens} masked"
    if workload.head == "no-grad":
        return text
    return f"{text}; {int(batch.mask[batch.advantages == 0].sum())} more scored without a gradient (zero advantage)"


def _model_step(
    name: str, workload: Workload, device: torch.device, options: KernelOptions
) -> tuple[Workload, Work, Tensor]:
    transformers = import_extra("transformers", "transformers")
    with loading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[workload.dtype])
    model = grpo_ops.compile(model.to(device).requires_grad_(workload.head != "no-grad"), options=options)
    head = model.get_output_embeddings().requires_grad_(workload.head == "trainable")
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    workload = replace(workload, vocabulary=head.weight.shape[0], hidden=head.weight.shape[1])
    batch = workload.make_batch(device)
    input_ids = batch.tokens.roll(1, dims=1)
    return workload, lambda: batch.run(model(input_ids=input_ids, use_cache=False).logits, leaves), head.weight
