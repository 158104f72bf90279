"""Times a step of verl's own worker on SmolLM2: as it is, with `use_fused_kernels`, and with our flag.

    make test-verl && .venv-verl/bin/python -m profiling.verl_step > profiling/results/verl.md

It also counts what is lost when verl deals a group over several optimiser steps.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import sys
import tempfile
from unittest import mock

from tests.verl import workers

# isort: split
import huggingface_hub
import torch
import torch.distributed as dist
import transformers
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from grpo_ops._measure import MIB, Timing, describe_hardware, peak_memory, time_once
from profiling.tables import table
from tests.distributed.ranks import LOOPBACK

MODEL, CPU = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.device("cpu")
STOCK, FUSED, OURS = "verl", "verl, `use_fused_kernels`", "grpo_ops"
# The rows of the group, the prompt's length, the range of the responses' lengths, and the rows of a micro-batch.
CASES = [(8, 192, (8, 32), 1), (8, 192, (8, 32), 8), (4, 32, (96, 128), 4)]
TINY = (2, 8, (2, 4), 1)


def variants():
    """Each one's worker, and the model's `forward`, which `use_fused_kernels` replaces for the whole class."""
    path = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    found = {}
    for name in (STOCK, OURS, FUSED):
        settings = {"actor.optim.lr": 0.0, "model.use_fused_kernels": name == FUSED}
        found[name] = workers.worker_of(path, settings, flag=name == OURS), transformers.LlamaForCausalLM.forward
    return {name: found[name] for name in (STOCK, FUSED, OURS)}


def measured(worker, forward, case):
    """The seconds, peak bytes and gradient norm of an old pass and an optimiser step."""
    size, prompt, responses, rows = case
    samples = workers.samples_of(1, size, prompt, responses, ids=(100, 49152))
    settings, found = {"micro_batch_size_per_gpu": rows, "use_remove_padding": rows == 1}, {}

    def step():
        old = workers.scores_of(worker, samples, **settings)["log_probs"]
        scored = [each | {"old_log_probs": values} for each, values in zip(samples, old, strict=True)]
        found["norm"] = workers.update(worker, scored, **settings)["grad_norm"][0]

    with mock.patch.object(transformers.LlamaForCausalLM, "forward", forward):
        peak = peak_memory(lambda: found.update(seconds=time_once(step, CPU)), CPU)
    return found["seconds"], peak, found["norm"]


def step_table(cases, rounds):
    built, lines = variants(), []
    for each in built.values():
        measured(*each, TINY)
    for case in cases:
        runs = {name: [] for name in built}
        for number in range(rounds):
            for name in reversed(built) if number % 2 else built:
                runs[name].append(measured(*built[name], case))
        times = {name: Timing(tuple(seconds for seconds, _, _ in each)) for name, each in runs.items()}
        size, prompt, (shortest, longest), rows = case
        for name, timing in times.items():
            peak = statistics.median(peak for _, peak, _ in runs[name])
            results = f"{timing.median:.1f}", f"{timing.spread:.0%}", f"{times[STOCK].median / timing.median:.2f}"
            shape = size, prompt, f"{shortest} to {longest}", rows
            lines.append([*shape, name, *results, f"{peak / MIB:,.0f}", f"{runs[name][0][2]:.4f}"])
    header = "G|P|T|Rows in a micro-batch|Engine|Seconds|Spread|Speed|Peak MiB|Gradient norm"
    return table(header.split("|"), lines)


def dealing_table(prompts=256, size=8, ranks=8):
    draws, lines = random.Random(0), []
    prompt_lengths = [draws.randint(2048, 6144) for _ in range(prompts)]
    lengths = [length + draws.randint(256, 768) for length in prompt_lengths for _ in range(size)]
    dealt = get_seqlen_balanced_partitions(calculate_workload(torch.tensor(lengths)).tolist(), ranks, equal_size=True)
    responses = sum(lengths) - size * sum(prompt_lengths)
    for steps in (1, 2, 4, 8):
        leads = []
        for orders in (dealt, [draws.sample(rows, len(rows)) for rows in dealt]):
            mini_batches = torch.tensor(orders).chunk(steps, dim=1)
            groups = itertools.chain(*((each // size).unique().tolist() for each in mini_batches))
            leads.append(f"{sum(lengths) / (responses + sum(prompt_lengths[group] for group in groups)):.2f}")
        lines.append([steps, *leads])
    return table(["Optimiser steps in a batch", "In order", "Shuffled"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="a few tokens, to see that it runs")
    arguments = parser.parse_args()
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=LOOPBACK)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):  # verl prints as it goes
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        steps = step_table([TINY] if arguments.tiny else CASES, arguments.rounds)
        dist.destroy_process_group()
    print(f"""# A step of verl

Made by `python -m profiling.verl_step`, on {describe_hardware(CPU)}, with verl 0.9.1, torch {torch.__version__} and
transformers {transformers.__version__}.

## Time and memory

A step is `compute_log_prob` and `update_actor` of verl's own worker, on one group of G rows of random ids, with P
prompt and T response tokens. The model is {MODEL}, fully trained in fp32 with checkpointing, under FSDP2 on one rank.
The optimiser is SGD, and there is no KL term. `use_fused_kernels` has its torch backend, since the others need a GPU.
Micro-batches of several rows are padded: without flash-attn, a packed one would pay for attention between its rows.

Each figure is the median of {arguments.rounds} rounds, in which the engines take turns. The spread is the slowest
round minus the fastest. The peak is resident memory beyond the weights, gradients included.

{steps}

## Groups dealt over optimiser steps

This is a count, and no model runs. A batch has 256 groups of 8, one after the other, with prompts of 2,048 to 6,144
tokens and responses of 256 to 768. verl's own balancing deals it over 8 ranks, and each rank cuts its part into
mini-batches, in order or after a shuffle. The figure is the batch's tokens over the sum of each optimiser step's
distinct tokens.

{dealing_table()}""")


if __name__ == "__main__":
    main()
