"""What it gains to plan a whole step, what planning costs, and what it does to bf16's ratios.

`python -m profiling.rollouts` writes profiling/results/rollouts.md. With `--parts`, the page keeps its other sections.
"""

import argparse
import re
import time
from array import array
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

import grpo_ops
from grpo_ops._measure import describe_hardware
from grpo_ops.cli.support import default_device
from grpo_ops.step.planner import Budget, Outline, PassKind, plan
from profiling import drop_in_products, one_row, sharing
from profiling.tables import table

GROUP, RANKS, LONGEST_ROW = 8, 64, 32_768


def printed(rows):
    return [print(row, flush=True) or row for row in rows]


def time_section(arguments, device):
    rows = printed(one_row.rows("wide", one_row.CASES, arguments.rounds, device))
    return f"""`grpo_backward` with `max_tokens` of one row, beside `completion_forward` and `grpo_loss` on one row at a
time, so neither side builds logits. Groups have {GROUP} rows, and checkpointing is on. At 128/1024 there are four
groups, of which three have zero advantage. LoRA is on every linear layer.

The models are Qwen3-8B shrunk until a CPU runs them in minutes, in fp32 with random weights. They keep its MLP's ratio,
its four query heads for each key head, and a head with 8% of the linear weights. Ratios of time depend on the width,
and ratios of memory on the depth, so there are two models. This one has a hidden size of 384 and two layers. On a row
of 1,088 tokens, attention is a quarter of its FLOPs, and 3% of the original's. Its memory does not stand for a real
model's: [the next table's](#memory-at-full-depth) does.

Seconds are the median of {arguments.rounds} interleaved rounds. MiB is the peak of all tensors but the weights, so it
includes gradients and carried keys and values. The error is the relative difference from the loop's gradient.

{table(one_row.HEADER, rows)}"""


def memory_section(arguments, device):
    rows = printed(one_row.rows("deep", one_row.CASES[:2], 2, device))
    return f"""The same with all 36 layers, so that carried keys and values stand to checkpoints and one layer's
activations as in the original. The hidden size is 128, and there are two rounds. Attention is about half of this
model's FLOPs, and gains less from sharing than linear layers do.

{table(one_row.HEADER, rows)}"""


def products_section(arguments, device):
    sizes = f"{drop_in_products.PROMPT}/{drop_in_products.COMPLETION}"
    return f"""The FLOPs of all matrix products outside attention and generation, in one step on a group of {GROUP} at
P/T of {sizes}, with checkpointing. The first step's probe is included. The models are a small Llama and Mixtral, whose
heads have 8% of the linear weights that a token uses. On a CPU, TRL's head also scores the prompts, and that is in its
count. The last column takes those products out, as TRL does on a GPU.

{table(drop_in_products.HEADER, printed(drop_in_products.rows()))}"""


def outlines(count, is_ragged):
    """Shuffled groups, each with a prompt of up to half the longest row."""
    rows = []
    for _ in range(count // GROUP):
        lengths = torch.randint(LONGEST_ROW // 32, LONGEST_ROW // 2, (1 + GROUP,)).tolist()
        prompt, *completions = (
            array("i", torch.randint(100_000, (length,), dtype=torch.int32).numpy().tobytes())
            for length in (lengths if is_ragged else [LONGEST_ROW // 2] * len(lengths))
        )
        rows += [Outline(prompt + each, len(prompt) - 1) for each in completions]
    return [rows[at] for at in torch.randperm(len(rows)).tolist()]


def cost_of(one_pass, rows, parity):
    """In tokens through the linear layers, forward and backward. Attention adds to that with each token's position."""

    def cost(start, end):
        return (end - start) * (1 + (start + end) / 2 / parity)

    if one_pass.kind is not PassKind.SCORE:
        return cost(one_pass.start, one_pass.end) * (1 if one_pass.has_backward else 1 / 4)
    total, earlier = 0, None
    for row in (rows[number] for number in one_pass.rows):
        prompt = row.ids[: row.first_read + 1]
        total += cost(len(prompt) if prompt == earlier else one_pass.start, len(row.ids))
        earlier = prompt
    return total


def costs_of(rows, budget):
    """Of the plan's passes, as `[ranks, passes]`."""
    schedules = plan(rows, RANKS, budget, trains=True)
    return torch.tensor([[cost_of(each, rows, budget.attention_parity) for each in passes] for passes in schedules])


def planning_rows(arguments):
    budget = Budget(LONGEST_ROW)
    for is_ragged in False, True:
        for count in (arguments.planned_rows // shrink for shrink in (8, 4, 2, 1)):
            rows, seconds = outlines(count, is_ragged), []
            for _ in range(arguments.rounds):
                start = time.perf_counter()
                plan(rows, RANKS, budget, trains=True)
                seconds.append(time.perf_counter() - start)
            loads = costs_of(rows, budget).sum(1)  # of each rank
            in_lockstep = costs_of(rows, Budget(LONGEST_ROW, in_lockstep=True)).amax(0).sum()
            yield [
                f"{count:,}",
                f"{LONGEST_ROW // 16:,} to {LONGEST_ROW:,}" if is_ragged else f"{LONGEST_ROW:,}",
                f"{min(seconds):.2f} to {max(seconds):.2f}",
                f"{1e6 * min(seconds) / count:.0f}",
                f"{loads.max() / loads.mean():.2f}",
                f"{in_lockstep / loads.mean():.2f}",
            ]


def planning_section(arguments, device):
    header = ["Rows", "Tokens in a row", "Seconds", "Microseconds a row", "Slowest rank", "In lockstep"]
    return f"""One call of the planner, which each rank makes, for shuffled groups of {GROUP} over {RANKS} simulated
ranks, with `max_tokens={LONGEST_ROW}`. Prompts and completions each have up to half of that. Gathering the ids is not
included.

The last two columns are calculated from the plan's FLOPs, with attention, at a hidden size of 4,096, as multiples of
the mean rank's load. DDP waits once, for the slowest rank. Under FSDP and ZeRO-3 the ranks run in lockstep, and each
pass takes as long as its largest on any rank.

{table(header, printed(planning_rows(arguments)))}"""


def log_ratios(arguments, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    batch = sharing.rollout(model, tokenizer, arguments.tokens, sharing.QUESTIONS[:2])
    mask, rows = batch["completion_attention_mask"], torch.arange(2 * GROUP, device=device)
    model.bfloat16().requires_grad_(False).model.norm.requires_grad_()  # the ratios need no long backward pass
    longest = batch["prompt_ids"].shape[1] + mask.shape[1]
    for name, max_tokens in ("one row", longest), ("the whole step", len(rows) * longest):
        rollouts = grpo_ops.Rollouts(**batch, max_tokens=max_tokens)
        old = rollouts.logprobs(model)
        new = rollouts.grpo_backward(model, (rows < GROUP) * (rows % 2 - 0.5), old_logprobs=old).logprobs
        yield f"`Rollouts`, with a budget of {name}", (new - old)[mask]
    model = grpo_ops.compile(model, share_prefixes=False)
    old, new = (sharing.logprobs_in(model, batch, cut) for cut in (rows.split(1), torch.randperm(len(rows)).split(2)))
    yield "No sharing: one row, then two shuffled rows", new - old


def ratio_rows(arguments, device):
    for name, log_ratio in log_ratios(arguments, device):
        beyond = [f"{((log_ratio.exp() - 1).abs() > epsilon).float().mean():.2%}" for epsilon in (0.02, 0.2)]
        yield [name, f"{len(log_ratio):,}", f"{log_ratio.abs().mean():.4f}", f"{log_ratio.abs().max():.4f}", *beyond]


def ratios_section(arguments, device):
    header = ["Passes", "Tokens", "Mean", "Largest", "Beyond 0.02", "Beyond 0.2 (clipped)"]
    return f"""{arguments.model} at unchanged weights, on two groups of {GROUP} of its own samples, cut to random
lengths. With `Rollouts`, the old pass is `logprobs` and the training pass is `grpo_backward`. One group has zero
advantage, so the two calls have different plans. Without sharing, the two passes have different micro-batches. The
figures are the log-ratio's size, and the share of tokens whose ratio is further from 1 than a clip range.

{table(header, printed(ratio_rows(arguments, device)))}"""


PARTS = {
    "time": ("Beside one row for each call", time_section),
    "memory": ("Memory at full depth", memory_section),
    "products": ("The drop-in's matrix products", products_section),
    "planning": ("Planning", planning_section),
    "ratios": ("Ratios in bf16", ratios_section),
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the ratios")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="the longest completion that is sampled")
    parser.add_argument("--planned-rows", type=int, default=8192)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results") / "rollouts.md")
    arguments, device = parser.parse_args(argv), default_device()

    earlier = arguments.output.read_text() if arguments.output.exists() else ""
    sections = dict(re.findall(r"^## (.*?)\n\n(.*?)\n(?=\n## |\Z)", earlier, flags=re.DOTALL | re.MULTILINE))
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    opening = f"# Planned steps\n\n`python -m profiling.rollouts` on {describe_hardware(device)}, with {versions}."
    for title, section in (PARTS[name] for name in arguments.parts):
        torch.manual_seed(0)
        sections[title] = section(arguments, device)
        body = [f"## {each}\n\n{sections[each]}" for each, _ in PARTS.values() if each in sections]
        arguments.output.write_text("\n\n".join([opening, *body]) + "\n")


if __name__ == "__main__":
    main()
