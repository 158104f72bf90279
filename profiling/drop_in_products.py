"""Counts the matrix products of one optimiser step, in the drop-in and in stock TRL, for `profiling.rollouts`."""

import math
import tempfile
from pathlib import Path

import torch
import trl

from grpo_ops.integrations.trl import GRPOTrainer
from profiling.training_step import GROUP, LORA, reward
from tests.integrations.runs import long_rollouts, make_trainer
from tests.offline import save_checkpoint

PROMPT, COMPLETION = 160, 16
VOCABULARY = 521  # no other dimension has this size, which thus marks the head's products
SIZES = dict(hidden_size=64, intermediate_size=192, num_attention_heads=4, num_key_value_heads=1, num_hidden_layers=8)
EXPERTS = dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=96)
SETTINGS = {
    "Full fine-tuning": ("llama", {}, {}),
    "`lora_dropout=0.05`": ("llama", {}, dict(peft=LORA | dict(r=4))),
    "Router loss": ("mixtral", EXPERTS, dict(router_aux_loss_coef=0.1)),
}
HEADER = ["Setting", "Rows in a micro-batch", "TRL, GFLOP", "Drop-in, GFLOP", "Lead", "Lead if TRL scores no prompts"]
_FIRST_OPERAND = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}


def products(trainer_class, model, directory, micro_batch, **settings):
    """The FLOPs of a step that generates nothing: all of them, and the head's. `FlopCounterMode` misses `addmm_`."""
    settings |= dict(per_device_train_batch_size=micro_batch, gradient_accumulation_steps=GROUP // micro_batch)
    settings["extra"] = dict(rollout_func=long_rollouts(PROMPT, [COMPLETION]))
    trainer = make_trainer(
        trainer_class, model, directory, reward=reward, num_generations=GROUP, max_steps=1, **settings
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as trace:
        trainer.train()
    total = head = 0
    for event in trace.profiler.kineto_results.events():
        if event.name() in _FIRST_OPERAND:
            left, right = event.shapes()[_FIRST_OPERAND[event.name()] :][:2]
            flops = 2 * math.prod(left) * right[1]
            total, head = total + flops, head + flops * (VOCABULARY in (*left, *right))
    return total, head


def rows():
    for name, (model_type, sizes, settings) in SETTINGS.items():
        with tempfile.TemporaryDirectory() as directory:
            model = save_checkpoint(Path(directory, "model"), model_type, vocab_size=VOCABULARY, **SIZES | sizes)
            for micro_batch in 1, 2:
                stock, head = products(trl.GRPOTrainer, model, directory, micro_batch, **settings)
                ours, _ = products(GRPOTrainer, model, directory, micro_batch, **settings)
                on_prompts = head * (PROMPT - 1) / (PROMPT + COMPLETION - 1)
                leads = (f"{each / ours:.2f}x" for each in (stock, stock - on_prompts))
                yield [name, micro_batch, f"{stock / 1e9:.2f}", f"{ours / 1e9:.2f}", *leads]
