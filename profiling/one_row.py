"""`Rollouts.grpo_backward` with a budget of one row, beside a loop that makes one call for each row.

Neither side builds logits, so the difference is all in how the step is cut. The models are Qwen3s with random weights.
It needs transformers and PEFT, but no network: `python -m profiling.one_row --model Qwen3-1.7B`
"""

import argparse
import functools
import itertools
from typing import NamedTuple

import peft
import torch
import transformers

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_allocated, time_interleaved
from grpo_ops.cli.support import default_device
from profiling import whole_step
from profiling.speed import TOLERANCE
from profiling.tables import table

GROUP, TUNINGS, LOOP = 8, ("LoRA", "Full"), "One row for each call"
HEADER = ["P/T", "Tuning", "Step", "Seconds", "Lead", "Lead in each round", "MiB", "Memory", "Error"]


def shrunk_qwen3_8b(width, layers):
    """It keeps the MLP's ratio, four query heads for each key head, and the head's 8% of the linear weights."""
    sizes = dict(hidden_size=width, intermediate_size=3 * width, head_dim=width // 4, num_hidden_layers=layers)
    vocabulary = 151_936 * width * layers // (4096 * 36)
    return dict(sizes, vocab_size=vocabulary, num_attention_heads=4, num_key_value_heads=1, tie_word_embeddings=False)


MODELS = {"wide": shrunk_qwen3_8b(384, 2), "deep": shrunk_qwen3_8b(128, 36)} | {
    name: dict(sizes, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
    for name, sizes in whole_step.MODELS.items()
}


class Case(NamedTuple):
    prompt: int
    completion: int
    idle_groups: int = 0  # with zero advantage, beside the one group that has a gradient


CASES = [Case(1024, 64), Case(512, 256), Case(128, 1024, idle_groups=3)]


def build(name, tuning, device):
    config = transformers.Qwen3Config(**MODELS[name])
    with device:
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if tuning == "LoRA":
        rank = max(config.hidden_size // 128, 2)  # 32 at Qwen3-8B's width
        lora = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    return model.train()


def batch_for(case, vocabulary, device):
    groups = 1 + case.idle_groups
    prompts = torch.randint(vocabulary, (groups, case.prompt), device=device).repeat_interleave(GROUP, 0)
    tokens = torch.randint(vocabulary, (len(prompts), case.completion), device=device)
    advantages = torch.randn(len(prompts), device=device)
    advantages[GROUP:] = 0
    return prompts, tokens, advantages


def loop_step(model, prompts, tokens, advantages):
    counts = dict(num_tokens=tokens.numel(), num_sequences=len(tokens))
    for prompt, completion, advantage in zip(prompts.split(1), tokens.split(1), advantages.split(1), strict=True):
        logits = grpo_ops.completion_forward(model, prompt, completion).logits
        grpo_ops.grpo_loss(logits, completion, advantage, **counts).loss.backward()


def planned_step(model, prompts, tokens, advantages, **options):
    rollouts = grpo_ops.Rollouts(prompts, tokens, max_tokens=prompts.shape[1] + tokens.shape[1])
    rollouts.grpo_backward(model, advantages, **options)


def compare(name, tuning, case, rounds, device):
    """The table's rows for one case. Raises if a gradient differs from the loop's."""
    model = build(name, tuning, device)
    batch = batch_for(case, model.config.vocab_size, device)
    steps = {LOOP: loop_step, "`Rollouts`": planned_step}
    if case.idle_groups:
        steps["`score_all=False`"] = functools.partial(planned_step, score_all=False)
    trained, gradients = [each for each in model.parameters() if each.requires_grad], {}

    def run(label, rows=slice(None)):
        steps[label](model, *(each[rows] for each in batch))
        gradients[label] = [each.grad for each in trained]
        model.zero_grad()

    for label in steps:  # the first call probes the model, and loads code
        run(label, slice(2))
    timings = time_interleaved({each: functools.partial(run, each) for each in steps}, device, rounds=rounds, warmup=0)
    errors = {label: relative_error(gradients[label], gradients[LOOP]) for label in steps}
    if not all(error <= TOLERANCE[model.dtype] for error in errors.values()):
        raise RuntimeError(f"At {case} with {tuning}, the gradients differ from the loop's by {errors}")

    peaks = {}
    for label, timing in timings.items():
        gradients.clear()
        # The loop holds its gradients from the second row on, and each later row peaks as that one does.
        peaks[label] = peak_of(functools.partial(run, label, slice(2 if label == LOOP else None)), device)
        leads = [theirs / ours for theirs, ours in zip(timings[LOOP].samples, timing.samples, strict=True)]
        lead, memory = timings[LOOP].median / timing.median, peaks[label] / peaks[LOOP]
        ratios = f"{lead:.2f}x", f"{min(leads):.2f} to {max(leads):.2f}", f"{memory:.2f}x", f"{errors[label]:.0e}"
        first = [f"{case.prompt}/{case.completion}", tuning] if label == LOOP else ["", ""]
        ratios = [""] * 4 if label == LOOP else ratios
        yield [*first, label, f"{timing.median:.2f}", *ratios[:2], f"{peaks[label] / MIB:,.1f}", *ratios[2:]]


def peak_of(work, device):
    """As `peak_allocated`, which on a CPU would take longer to write its trace than the step takes."""
    if device.type != "cpu":
        return peak_allocated(work, device)
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as trace:
        work()
    changes = [(each.start_ns(), each.nbytes()) for each in trace.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(size for _, size in sorted(changes)))


def relative_error(found, expected):
    differences = [torch.dist(ours.float(), theirs.float()) for ours, theirs in zip(found, expected, strict=True)]
    return float(torch.stack(differences).norm() / torch.stack([each.float().norm() for each in expected]).norm())


def rows(name, cases, rounds, device):
    shrink = 32 if name == "tiny" else 1
    for case in cases:
        sized = case._replace(prompt=case.prompt // shrink, completion=case.completion // shrink)
        for tuning in TUNINGS:
            torch.manual_seed(0)
            yield from compare(name, tuning, sized, rounds, device)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="wide", help="its shape (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, device = parser.parse_args(argv), default_device()
    print(f"{arguments.model}'s shape with checkpointing, G={GROUP}, on {describe_hardware(device)}.\n")
    print(table(HEADER, []), flush=True)
    for row in rows(arguments.model, CASES, arguments.rounds, device):
        print(f"| {' | '.join(row)} |", flush=True)  # row by row, in case a deadline ends the process


if __name__ == "__main__":
    main()
