"""What the demo prints after training."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_memory, time_interleaved

_LEVELS = 10


def curve(rewards: list[float]) -> str:
    width = 2 if len(rewards) <= 50 else 1
    lines = [
        f"{level / _LEVELS:.1f} |"
        + "".join(("#" if value * _LEVELS >= level - 0.5 else " ") * width for value in rewards)
        for level in range(_LEVELS, 0, -1)
    ]
    return "\n".join(["Reward by step", *(line.rstrip() for line in lines), "    +" + "-" * (width * len(rewards))])


def operators(step: Callable[[], Any]) -> str:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints an error about having no GPU
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    events = [event for event in profile.key_averages() if event.key.startswith("grpo_ops::")]
    events.sort(key=lambda event: -event.cpu_time_total)
    rows = [f"  {event.key:<32}{event.cpu_time_total / 1000:8.1f} ms" for event in events]
    return "\n".join(["The library's ops in a profile of one more step (host time, callees included):", *rows])


def step_beside_plain(
    model: Any, options: grpo_ops.KernelOptions, prompts: Tensor, prompt_mask: Tensor, tokens: Tensor, mask: Tensor
) -> str:
    """Measures the forward pass, the loss and the backward pass, on one group of the last rollout."""
    device, trainable = tokens.device, [parameter for parameter in model.parameters() if parameter.requires_grad]
    advantages = torch.linspace(-1, 1, len(tokens), device=device)

    def ours() -> None:
        masks = {"prompt_attention_mask": prompt_mask, "completion_attention_mask": mask}
        logits = grpo_ops.completion_forward(grpo_ops.compile(model, options=options), prompts, tokens, **masks).logits
        torch.autograd.grad(grpo_ops.grpo_loss(logits, tokens, advantages, mask=mask).loss, trainable)

    def plain() -> None:
        inputs = {"input_ids": torch.cat([prompts, tokens], 1), "attention_mask": torch.cat([prompt_mask, mask], 1)}
        kept = tokens.shape[1] + 1
        logits = grpo_ops.uncompile(model)(**inputs, use_cache=False, logits_to_keep=kept).logits[:, -kept:-1]
        logprobs = logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        losses = -(logprobs - logprobs.detach()).exp() * advantages[:, None] * mask
        torch.autograd.grad(losses.sum() / mask.sum(), trainable)

    variants = {"grpo_ops": ours, "plain PyTorch": plain}
    timings = time_interleaved(variants, device, rounds=3, warmup=1)
    rows = [
        f"  {name:<16}{timings[name].median * 1000:8.0f} ms{peak_memory(variant, device) / MIB:8.0f} MiB"
        for name, variant in variants.items()
    ]
    work = f"{len(tokens)} answers to a prompt of {prompt_mask[0].sum()} tokens"
    return "\n".join([f"The whole step without generation, for {work}, on {describe_hardware(device)}:", *rows])
