"""The speed of `generate()` on a compiled model beside the same weights uncompiled.

python -m profiling.generation
"""

import argparse
import statistics
from pathlib import Path

import torch
import transformers

import grpo_ops
from grpo_ops._measure import describe_hardware, time_interleaved
from grpo_ops.cli.support import default_device

RESULT = Path(__file__).parent / "results" / "generation.md"
NEW_TOKENS = 8


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--output", type=Path, default=RESULT)
    arguments, device = parser.parse_args(argv), default_device()
    plain, compiled = (
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
        for _ in range(2)
    )
    compiled.load_state_dict(plain.state_dict(), assign=True)  # the same memory, so that its placement favours neither
    grpo_ops.compile(compiled, strict=True)
    prompt = torch.arange(100, 108, device=device)[None]
    settings = dict(attention_mask=torch.ones_like(prompt), min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    variants = {
        "plain": lambda: plain.generate(prompt, **settings),
        "compiled": lambda: compiled.generate(prompt, **settings),
    }
    if not torch.equal(*(variant() for variant in variants.values())):
        raise SystemExit("the compiled model generates other tokens")
    timings = time_interleaved(variants, device, rounds=arguments.rounds)
    ratios = [ours / theirs for ours, theirs in zip(timings["compiled"].samples, timings["plain"].samples, strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    text = (
        f"{arguments.model}, fp32, {NEW_TOKENS} greedy tokens, {arguments.rounds} interleaved rounds, on "
        f"{describe_hardware(device)}.\n\n"
        "| Plain, median | Compiled, median | Median of each round's ratio | Quartiles |\n|--:|--:|--:|--:|\n"
        f"| {timings['plain'].median * 1000:.1f} ms | {timings['compiled'].median * 1000:.1f} ms | {middle:.3f} | "
        f"{low:.3f} to {high:.3f} |\n"
    )
    print(text)
    arguments.output.write_text(text)


if __name__ == "__main__":
    main()
