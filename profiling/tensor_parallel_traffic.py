"""Counts the bytes per token that a vocabulary-parallel head communicates, forward and backward.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 profiling/tensor_parallel_traffic.py

A collective counts as the size of its result on one rank. What a link carries also depends on the algorithm.
"""

import argparse
import contextlib
import datetime
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.profiler import ProfilerActivity, profile

import grpo_ops

_ITEM_BYTES = {"float": 4, "double": 8, "c10::BFloat16": 2, "c10::Half": 2, "long int": 8, "long long": 8}


@contextlib.contextmanager
def counting_traffic():
    """After the block, the list holds each collective's bytes. The backend's own events show those inside ops too."""
    sizes = []
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        yield sizes
    for event in trace.profiler.kineto_results.events():
        if event.name().startswith(("gloo:", "nccl:")) and event.shapes():
            copies = dist.get_world_size() if "gather" in event.name() else 1
            sizes.append(copies * torch.Size(event.shapes()[0]).numel() * _ITEM_BYTES[event.dtypes()[0]])


class Head(torch.nn.Module):
    def __init__(self, hidden_size, vocabulary):
        super().__init__()
        self.lm_head = torch.nn.Linear(hidden_size, vocabulary, bias=False)

    def forward(self, hidden):
        return self.lm_head(hidden)


def measure(mesh, rows, hidden_size, vocabulary, *, fused, frozen=False):
    """Bytes per token. Without `fused`, the same model runs uncompiled and gathers its logits."""
    torch.manual_seed(0)
    with torch.device(mesh.device_type):
        model = Head(hidden_size, vocabulary).requires_grad_(not frozen)
        hidden = torch.randn(1, rows, hidden_size, requires_grad=True)
        tokens, advantages = torch.randint(vocabulary, (1, rows)), torch.ones(1)
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    with counting_traffic() as sizes:
        logits = (grpo_ops.compile(model, strict=True) if fused else model)(hidden)
        grpo_ops.grpo_loss(logits if fused else logits.clone(), tokens, advantages).loss.backward()
        hidden.grad.sum().item()  # waits for the last collective
    return sum(sizes) / rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--hidden-size", type=int, default=128)
    parser.add_argument("--vocabularies", type=int, nargs="+", default=[8000, 32000, 128256, 262144])
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=datetime.timedelta(minutes=5))
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    lines = [
        f"Bytes per token, forward and backward: {mesh.size()} ranks, {dist.get_backend()}, fp32, "
        f"N = {args.tokens}, H = {args.hidden_size}, torch {torch.__version__}.\n",
        "| V | grpo_ops, trainable head | grpo_ops, frozen head | Gathered logits |",
        "|---:|---:|---:|---:|",
    ]
    variants = [dict(fused=True), dict(fused=True, frozen=True), dict(fused=False)]
    for vocabulary in args.vocabularies:
        figures = [measure(mesh, args.tokens, args.hidden_size, vocabulary, **variant) for variant in variants]
        lines.append(f"| {vocabulary:,} | " + " | ".join(f"{figure:,.1f}" for figure in figures) + " |")
    if dist.get_rank() == 0:
        print("\n".join(lines), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    os._exit(0)  # gloo's threads outlive the process group, and can abort an interpreter that is shutting down
