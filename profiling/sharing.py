"""What sharing prefixes gains over the whole forward pass, loss and backward pass, and what it does to bf16's ratios.

`python -m profiling.sharing` writes profiling/results/sharing.md.
"""

import argparse
import copy
import functools
import statistics
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_memory, time_interleaved, time_once
from grpo_ops.sharing.running import listening
from grpo_ops.step.layout import Layout
from profiling.tables import table

GROUP, VOCABULARY = 8, 13_056
SMOLLM2 = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)
QUESTIONS = [
    "Explain to a child why the sky is blue by day and red at sunset, and what that has to do with rainbows.",
    "A train covers 120 km in an hour and a half, and then 80 km in an hour. Work out its mean speed, step by step.",
    "Write a short letter to a neighbour, to ask whether they could water your plants while you are away next week.",
    "Name three things that make a good password, and say for each of them why it makes guessing harder.",
]


class Shape(NamedTuple):
    prompt: int
    shortest: int
    longest: int
    prompts: int = 1

    def __str__(self):
        lengths = f"all {self.longest}" if self.shortest == self.longest else f"{self.shortest} to {self.longest}"
        return f"{self.prompt}, {lengths}" + ", nothing to share" * (self.prompts == GROUP)

    def batch(self, device):
        lengths = torch.linspace(self.shortest, self.longest, GROUP, device=device).long()
        prompts = torch.randint(VOCABULARY, (self.prompts, self.prompt), device=device)
        return {
            "prompt_ids": prompts.repeat_interleave(GROUP // self.prompts, 0),
            "completion_ids": torch.randint(VOCABULARY, (GROUP, self.longest), device=device),
            "completion_attention_mask": (torch.arange(self.longest, device=device) < lengths[:, None]).long(),
        }


SHAPES = [Shape(256, 32, 32), Shape(128, 32, 128), Shape(64, 64, 256), Shape(64, 64, 64, prompts=GROUP)]


def plain_step(model, batch, advantages):
    tokens, mask = batch["completion_ids"], batch["completion_attention_mask"]
    ids = torch.cat([batch["prompt_ids"], tokens], 1)
    whole_mask = torch.cat([torch.ones_like(batch["prompt_ids"]), mask], 1)
    logits = model(input_ids=ids, attention_mask=whole_mask, use_cache=False, logits_to_keep=tokens.shape[1] + 1).logits
    logprobs = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    return gradient(model, -((logprobs - logprobs.detach()).exp() * advantages[:, None] * mask).sum() / mask.sum())


def our_step(model, batch, advantages, **inputs):
    logits = grpo_ops.completion_forward(model, **batch, **inputs).logits
    mask = batch["completion_attention_mask"]
    return gradient(model, grpo_ops.grpo_loss(logits, batch["completion_ids"], advantages, mask=mask).loss)


def gradient(model, loss):
    parts = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return torch.cat([part.flatten() for part in parts])


def speed_rows(arguments, device):
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=arguments.layers, **SMOLLM2)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).to(device)
    unshared = grpo_ops.compile(copy.deepcopy(model), share_prefixes=False)
    for shape in SHAPES:
        batch, advantages = shape.batch(device), torch.randn(GROUP, device=device)
        # Only the token-wise form takes this input, which Llama ignores.
        types = {"token_type_ids": torch.zeros_like(batch["prompt_ids"])}
        steps = {
            "plain": functools.partial(plain_step, model, batch, advantages),
            "off": functools.partial(our_step, unshared, batch, advantages),
            "packed": functools.partial(our_step, model, batch, advantages),
            "token-wise": functools.partial(our_step, model, batch, advantages, **types),
        }
        with listening() as outcomes:
            expected, *gradients = (step() for step in steps.values())
        assert [each.form for each in outcomes[1:]] == (["plain"] * 2 if shape.prompts == GROUP else list(steps)[2:])
        error = max((each - expected).norm() / expected.norm() for each in gradients)
        timings = time_interleaved(steps, device, rounds=arguments.rounds, warmup=0)
        seconds, memory = timings["plain"].median, {name: peak_memory(steps[name], device) / MIB for name in steps}
        cells = [f"{seconds / timings[name].median:.2f}x, {memory[name]:,.0f} MiB" for name in list(steps)[1:]]
        ideal = outcomes[1].total / outcomes[1].distinct if outcomes[1].total else 1
        spread = max(timing.spread for timing in timings.values())
        yield [
            shape,
            f"{ideal:.2f}x",
            f"{seconds:.2f} s, {memory['plain']:,.0f} MiB",
            *cells,
            f"{spread:.0%}",
            f"{error:.0e}",
        ]


def kept_for_backward(model, prompt, completion):
    """The bytes that autograd saves for a group, and for one row of as many tokens as the group has distinct ones."""

    def kept(prompts, tokens):
        storages = {}

        def note(saved):
            storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage()
            return saved

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            grpo_ops.completion_forward(model, prompts, tokens)
        weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    prompts = torch.randint(model.config.vocab_size, (1, prompt), device=model.device)
    tokens = torch.randint(model.config.vocab_size, (GROUP, completion), device=model.device)
    return kept(prompts.expand(GROUP, -1), tokens), kept(prompts, tokens.view(1, -1))


def memory_rows(arguments, device):
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=arguments.layers, **SMOLLM2)
    model = transformers.LlamaForCausalLM(config).to(device).train()
    for checkpointing in "Off", "On":
        if checkpointing == "On":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for prompt, completion in (2048, 128), (1024, 512):
            group, row = (each / MIB for each in kept_for_backward(model, prompt, completion))
            yield [f"{prompt:,}, all {completion}", checkpointing, f"{group:,.0f}", f"{row:,.0f}", f"{group / row:.2f}"]


def host_rows(arguments, device):
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1, head_dim=8)
    for tuning in "Full", "LoRA":
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=100, num_hidden_layers=36, **sizes))
        trunk, batch = model.model, (torch.randint(100, (1, 12)).expand(GROUP, -1), torch.randint(100, (GROUP, 4)))
        if tuning == "LoRA":
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        model.train().gradient_checkpointing_enable()
        marks, samples = [], {False: [], None: []}

        def timed(*args, trunk=trunk, marks=marks, **kwargs):
            start = time.perf_counter()
            output = type(trunk).forward(trunk, *args, **kwargs)
            marks.append(time.perf_counter() - start)
            return output

        trunk.forward = timed
        for share in [False, None] * (1 + 3 * arguments.rounds):
            call = functools.partial(grpo_ops.completion_forward, grpo_ops.compile(model, share_prefixes=share), *batch)
            samples[share].append(time_once(call, torch.device("cpu")) - marks[-1])
        yield [tuning, *(f"{1e3 * statistics.median(each[1:]):.1f}" for each in samples.values())]


def planning_rows(arguments, device):
    for rows, width in [
        (arguments.planned_rows // shrink, 32_768 // narrow) for shrink, narrow in ((4, 4), (1, 4), (1, 1))
    ]:
        ids = torch.randint(VOCABULARY, (rows, width), device=device)
        ids[:, : width // 2] = ids[torch.randperm(rows) // GROUP * GROUP, : width // 2]
        mask = torch.arange(width, device=device) < torch.randint(width // 2 + 1, width + 1, (rows, 1), device=device)
        start = time.perf_counter()
        tree = Layout.of(mask[:, : width // 2], mask[:, width // 2 :], ids=ids).tree
        int(tree.index[-1, -1] + tree.for_attention().paths[-1])
        seconds = time.perf_counter() - start
        yield [f"{rows:,} x {width:,}", f"{seconds:.2f}", f"{1e9 * seconds / ids.numel():.0f}"]


def rollout(model, tokenizer, tokens, questions=QUESTIONS):
    chats = [[{"role": "user", "content": question}] for question in questions for _ in range(GROUP)]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    prompts = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    sampled = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=tokens)[:, prompts.input_ids.shape[1] :]
    lengths = torch.randint(tokens // 4, tokens + 1, (len(sampled), 1), device=model.device)
    mask = ((sampled == tokenizer.eos_token_id).cumsum(1) == 0) & (torch.arange(tokens, device=model.device) < lengths)
    names = "prompt_ids", "prompt_attention_mask", "completion_ids", "completion_attention_mask"
    return dict(zip(names, (prompts.input_ids, prompts.attention_mask, sampled, mask), strict=True))


@torch.no_grad()
def logprobs_in(model, batch, micro_batches):
    result = torch.zeros(batch["completion_ids"].shape, device=model.device)
    for rows in micro_batches:
        part = {name: values[rows] for name, values in batch.items()}
        result[rows] = grpo_ops.selective_log_softmax(
            grpo_ops.completion_forward(model, **part).logits, part["completion_ids"]
        )
    return result[batch["completion_attention_mask"]]


def ratio_rows(arguments, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    batch = rollout(model, transformers.AutoTokenizer.from_pretrained(arguments.model), arguments.tokens)
    rows = torch.arange(len(batch["prompt_ids"]))
    exact, others = (
        logprobs_in(model, batch, rows.split(GROUP)),
        {"Shuffled, 8 rows": rows[torch.randperm(len(rows))].split(8)},
    )
    others["In order, 16 rows"], others["One row each"] = rows.split(16), rows.split(1)
    for share in (False, None):
        model = grpo_ops.compile(model.bfloat16(), share_prefixes=share)
        new = logprobs_in(model, batch, rows.split(GROUP))
        for name, micro_batches in others.items():
            log_ratio = new - logprobs_in(model, batch, micro_batches)
            clipped = [f"{((log_ratio.exp() - 1).abs() > epsilon).float().mean():.2%}" for epsilon in (0.2, 0.02)]
            figures = log_ratio.abs().mean(), log_ratio.abs().max(), (new - exact).abs().mean()
            mean, most, error = (f"{each:.4f}" for each in figures)
            yield [name, "Off" if share is False else "On", f"{len(new):,}", mean, most, *clipped, error]


PARTS = {"speed": speed_rows, "memory": memory_rows, "host": host_rows, "planning": planning_rows, "ratios": ratio_rows}


def page(arguments):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sections = {}
    for name, rows in PARTS.items():
        torch.manual_seed(0)
        sections[name] = (
            [print(row, flush=True) or row for row in rows(arguments, device)] if name in arguments.parts else []
        )
    speed = ["Prompt, completions", "Ideal", "Plain PyTorch", "Sharing off", "Packed", "Token-wise", "Spread", "Error"]
    ratios = ["Old pass", "Sharing", "Tokens", "Mean", "Largest", "Beyond 0.2", "Beyond 0.02", "From fp32"]
    versions = " and ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"""# Shared prefixes

`python -m profiling.sharing` on {describe_hardware(device)}, with {versions}.

## Forward pass, loss and backward pass

One group of {GROUP} through {arguments.layers} layers of SmolLM2-135M's shape, with V={VOCABULARY:,}, in fp32, with
LoRA on every linear layer. Plain PyTorch gets the padded batch and `logits_to_keep`; the others are
`completion_forward` and `grpo_loss`. Each cell has the speed-up, from the medians of {arguments.rounds} interleaved
rounds after the first call, and the peak memory. "Ideal" is all tokens over distinct ones, "Spread" the widest range of
a row's times, and "Error" the largest relative difference from plain PyTorch's gradient. With nothing to share, the
last three columns all run the plain batch.

{table(speed, sections["speed"])}

## Kept for the backward pass

The MiB that autograd saves beyond the weights, in the same model with all weights trained: for a group of {GROUP}, and
for one ordinary row of as many tokens as the group has distinct ones. The difference is the head's input, which keeps
the batch's shape and does not grow with the number of layers.

{table(["Prompt, completions", "Checkpointing", "Group", "One row", "Ratio"], sections["memory"])}

## Host time

The milliseconds that `completion_forward` spends outside the trunk of a 36-layer Qwen3 with checkpointing, at sizes so
small that arithmetic does not count. Most go to seeing that the model has not changed since the probe.

{table(["Tuning", "Sharing off", "Shared"], sections["host"])}

## Planning

Laying out shuffled groups, finding their tree and building the packed form's indices, once.

{table(["Rows x tokens", "Seconds", "Nanoseconds a token"], sections["planning"])}

## Ratios in bf16

{arguments.model} at unchanged weights, on {len(QUESTIONS)} groups of {GROUP} of its own samples,
cut to random lengths. The training pass takes one group at a time, and the old pass other micro-batches. The figures
are the log-ratio's size, the share of tokens whose ratio is further from 1 than a clip range, and the training pass's
mean distance from its log-probs in fp32. A single row has nothing to share, and runs plain.

{table(ratios, sections["ratios"])}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64, help="the longest completion that is sampled")
    parser.add_argument("--planned-rows", type=int, default=1024)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results") / "sharing.md")
    arguments = parser.parse_args()
    arguments.output.write_text(page(arguments))


if __name__ == "__main__":
    main()
