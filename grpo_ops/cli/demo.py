"""Train a small language model with GRPO and LoRA on a task with a verifiable reward."""

import argparse
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_memory, time_interleaved
from grpo_ops.cli.support import CommandError, default_device, import_extra, loading, positive_int, require_route
from grpo_ops.kernels.options import ROUTES

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

NAMES = (
    "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Mary Nick Olga Paul Rose Sam Tina Victor".split()
)
JOBS = (
    "baker doctor farmer pilot nurse painter lawyer teacher driver singer dentist tailor judge chef miner poet".split()
)
CITIES = (
    "Paris London Berlin Madrid Rome Vienna Dublin Oslo Cairo Tokyo Boston Sydney Toronto Athens Delhi Lima".split()
)
RESIDENTS = 12  # people in each prompt's list
PROMPTS_PER_STEP = 2
GROUP_SIZE = 8  # answers sampled for each prompt
MAX_NEW_TOKENS = 16
UNSEEN = 24  # tasks that are held out of training
SHOWN = 4  # of those, how many are printed
_LEVELS = 10  # lines in the plot of the reward


class Task(NamedTuple):
    """Asks where someone in a list of people lives. The list makes a long prompt, which a group's answers share."""

    directory: str
    job: str
    city: str

    @classmethod
    def draw(cls, generator: random.Random) -> "Task":
        people = list(zip(*(generator.sample(words, RESIDENTS) for words in (NAMES, JOBS, CITIES)), strict=True))
        directory = "\n".join(f"{name} is a {job} and lives in {city}." for name, job, city in people)
        _, job, city = generator.choice(people)
        return cls(directory, job, city)

    @property
    def question(self) -> str:
        return f"Where does the {self.job} live?"

    def prompt(self, tokenizer: "PreTrainedTokenizerBase") -> str:
        text = f"Here is a list of people.\n\n{self.directory}\n\n{self.question} Answer in one sentence."
        if tokenizer.chat_template is None:
            return f"{text}\n"
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )

    def reward(self, answer: str, finished: bool) -> float:
        """Gives 0.5 for naming the right city and no other, and 1 for exactly the expected sentence."""
        if set(re.findall(r"\w+", answer)) & set(CITIES) != {self.city}:
            return 0.0
        return 1.0 if finished and answer.strip() == f"The {self.job} lives in {self.city}." else 0.5


@dataclass(frozen=True)
class Rollout:
    prompt_ids: Tensor  # [B, P], padded on the left
    prompt_mask: Tensor
    completion_ids: Tensor  # [B, T]
    completion_mask: Tensor  # 0 on padding
    loss_mask: Tensor  # also 0 on tool output, of which this task has none
    answers: list[str]
    rewards: Tensor  # [B]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--steps", type=positive_int, default=50, help="optimiser steps (default: %(default)s)")
    parser.add_argument("--route", choices=ROUTES, default="auto", help="the loss's kernels (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    torch.manual_seed(0)
    generator = random.Random(0)
    device, options = default_device(), grpo_ops.KernelOptions(route=arguments.route)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float32  # PEFT keeps the adapters in fp32
    require_route(arguments.route, device, dtype)
    model, tokenizer = load(arguments.model, device, dtype)
    model = grpo_ops.compile(model, strict=True, options=options)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)

    place = f"on {model.device} in {str(dtype).removeprefix('torch.')}"
    print(f"Teaching {arguments.model} {place} to look someone up in a list of {RESIDENTS} people.\n")
    unseen = [Task.draw(generator) for _ in range(UNSEEN)]
    before = roll_out(model, tokenizer, unseen, 1)
    rewards = []
    started = time.monotonic()
    for step in range(1, arguments.steps + 1):
        rollout = roll_out(model, tokenizer, [Task.draw(generator) for _ in range(PROMPTS_PER_STEP)], GROUP_SIZE)
        output = train_step(model, optimizer, rollout)
        rewards.append(rollout.rewards.mean().item())
        print(
            f"step {step:>3}/{arguments.steps}  reward {rewards[-1]:.2f}  entropy {output.metrics['entropy']:.2f}  "
            f"tokens {rollout.loss_mask.sum():>3}  {time.monotonic() - started:4.0f} s",
            flush=True,
        )

    print(f"\n{curve(rewards)}")
    after = roll_out(model, tokenizer, unseen, 1)
    for task, old, new in zip(unseen[:SHOWN], before.answers, after.answers, strict=False):
        print(f"\n{task.question} (The list says {task.city}.)\n  before: {old!r}\n  after:  {new!r}")
    print(f"\nOn {UNSEEN} lists that it never trained on:")
    for name, each in (("before", before.rewards), ("after", after.rewards)):
        print(f"  {name + ':':<8}the right city {(each > 0).sum()} times, the whole sentence {(each == 1).sum()} times")
    print(f"\n{operators(lambda: train_step(model, optimizer, rollout))}")
    if device.type == "cpu" and arguments.route.startswith("triton"):
        print("\nThe step is not timed, since Triton's interpreter says nothing about speed.")
    else:
        print(f"\n{step_beside_plain(model, options, rollout)}")
    return 0


def load(name: str, device: torch.device, dtype: torch.dtype) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    transformers, peft = import_extra("transformers", "demo"), import_extra("peft", "demo")
    transformers.logging.disable_progress_bar()
    with loading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16))  # PEFT's default: q_proj and v_proj
    if tokenizer.eos_token is None:
        raise CommandError(f"the tokenizer of {name!r} has no end-of-sequence token, which the reward needs")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to(device).eval(), tokenizer  # no dropout, so the policy that trains is the one that sampled


def roll_out(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", tasks: list[Task], samples: int
) -> Rollout:
    texts = [task.prompt(tokenizer) for task in tasks]
    prompts = tokenizer(texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
    prompt_ids, prompt_mask = prompts.input_ids.to(model.device), prompts.attention_mask.to(model.device)
    rows = torch.arange(len(tasks), device=model.device).repeat_interleave(samples)
    sampling = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0)
    ends = dict(max_new_tokens=MAX_NEW_TOKENS, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    with grpo_ops.generation_mode(model):
        # Each prompt is read once here too, up to its last token, and its samples get copies of the cache.
        start = {"input_ids": prompt_ids[:, :-1], "attention_mask": prompt_mask[:, :-1]}
        read = model.generate(**start, **ends | {"max_new_tokens": 1}, return_dict_in_generate=True)
        caches = {name: read[name] for name in read if name in ("cache", "past_key_values")}  # by transformers' version
        for cache in caches.values():
            cache.reorder_cache(rows)
        prompt_ids, prompt_mask = prompt_ids[rows], prompt_mask[rows]
        sequences = model.generate(input_ids=prompt_ids, attention_mask=prompt_mask, **caches, **sampling, **ends)
    completion_ids = sequences[:, prompt_ids.shape[1] :].clone()
    is_end = completion_ids == tokenizer.eos_token_id
    mask = is_end.cumsum(1) - is_end.long() == 0  # the first EOS is an action too; later ones are padding
    answers = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
    rewards = [
        tasks[row].reward(*sample) for row, *sample in zip(rows.tolist(), answers, is_end.any(1).tolist(), strict=True)
    ]
    scores = torch.tensor(rewards, device=model.device)
    return Rollout(prompt_ids, prompt_mask, completion_ids, mask, mask.clone(), answers, scores)


def train_step(model: "PreTrainedModel", optimizer: torch.optim.Optimizer, rollout: Rollout) -> grpo_ops.LossOutput:
    groups = rollout.rewards.view(-1, GROUP_SIZE)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    output = grpo_ops.Rollouts(
        rollout.prompt_ids,
        rollout.completion_ids,
        prompt_attention_mask=rollout.prompt_mask,
        completion_attention_mask=rollout.completion_mask,
        mask=rollout.loss_mask,
    ).grpo_backward(model, advantages)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return output


def curve(rewards: list[float]) -> str:
    width = 2 if len(rewards) <= 50 else 1
    lines = [
        f"{level / _LEVELS:.1f} |"
        + "".join(("#" if value * _LEVELS >= level - 0.5 else " ") * width for value in rewards)
        for level in range(_LEVELS, 0, -1)
    ]
    return "\n".join(["Reward by step", *(line.rstrip() for line in lines), "    +" + "-" * (width * len(rewards))])


def operators(step: Callable[[], object]) -> str:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints an error about having no GPU
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    events = [event for event in profile.key_averages() if event.key.startswith("grpo_ops::")]
    events.sort(key=lambda event: -event.cpu_time_total)
    rows = [f"  {event.key:<32}{event.cpu_time_total / 1000:8.1f} ms" for event in events]
    return "\n".join(["The library's ops in a profile of one more step (host time, callees included):", *rows])


def step_beside_plain(model: "PreTrainedModel", options: grpo_ops.KernelOptions, rollout: Rollout) -> str:
    """Measures the forward pass, the loss and the backward pass, on the rollout's first group."""
    prompts, prompt_mask = rollout.prompt_ids[:GROUP_SIZE], rollout.prompt_mask[:GROUP_SIZE]
    tokens, mask = rollout.completion_ids[:GROUP_SIZE], rollout.completion_mask[:GROUP_SIZE]
    device = tokens.device
    advantages = torch.linspace(-1, 1, len(tokens), device=device)

    def ours() -> None:
        rollouts = grpo_ops.Rollouts(prompts, tokens, prompt_attention_mask=prompt_mask, completion_attention_mask=mask)
        rollouts.grpo_backward(grpo_ops.compile(model, options=options), advantages)
        model.zero_grad()

    def plain() -> None:
        inputs = {"input_ids": torch.cat([prompts, tokens], 1), "attention_mask": torch.cat([prompt_mask, mask], 1)}
        kept = tokens.shape[1] + 1
        logits = grpo_ops.uncompile(model)(**inputs, use_cache=False, logits_to_keep=kept).logits[:, -kept:-1]
        logprobs = logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        losses = -(logprobs - logprobs.detach()).exp() * advantages[:, None] * mask
        (losses.sum() / mask.sum()).backward()
        model.zero_grad()

    variants = {"grpo_ops": ours, "plain PyTorch": plain}
    timings = time_interleaved(variants, device, rounds=3, warmup=1)
    rows = [
        f"  {name:<16}{timings[name].median * 1000:8.0f} ms{peak_memory(variant, device) / MIB:8.0f} MiB"
        for name, variant in variants.items()
    ]
    work = f"{len(tokens)} answers to a prompt of {prompt_mask[0].sum()} tokens"
    return "\n".join([f"The whole step without generation, for {work}, on {describe_hardware(device)}:", *rows])
