"""Runs TRL's trainer or the drop-in on a tiny checkpoint, and compares the two."""

import zlib

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback

import grpo_ops
from grpo_ops.integrations.trl import GRPOTrainer

PROMPTS = ["w10 w11", "w20 w21 w22 w23 w24", "w30 w31 w32 w33 w34 w35 w36 w37 w38", "w40", "w50 w51 w52", "w60 w61"]
SGD_ON_A_CPU = dict(
    use_cpu=True,
    bf16=False,
    report_to="none",
    disable_tqdm=True,
    save_strategy="no",
    logging_steps=1,
    optim="sgd",  # Adam would hide a gradient of the wrong size
    learning_rate=0.05,
    max_grad_norm=0,
)
_NOT_COMPARED = ("time", "per_second", "sharing/")


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def long_rollouts(prompt_length, completion_lengths):
    """A `rollout_func` whose ids depend only on the prompt, the step and the row's place in the generation."""

    def ids(length, *key):
        generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
        return torch.randint(4, 150, (length,), generator=generator).tolist()

    def rollouts(prompts, trainer):
        first, step = trainer.accelerator.process_index * len(prompts), trainer.state.global_step
        completions = [
            [4 + row, *ids(completion_lengths[row % len(completion_lengths)] - 1, prompt, step, row)]
            for row, prompt in enumerate(prompts, first)
        ]
        prompt_ids = [ids(prompt_length, each) for each in prompts]
        return dict(prompt_ids=prompt_ids, completion_ids=completions, logprobs=None)

    return rollouts


def lora(**settings):
    return LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **settings})


def make_trainer(trainer_class, model, directory, *, peft=None, dataset=None, reward=even_tokens, extra=(), **settings):
    defaults = dict(
        SGD_ON_A_CPU,
        max_steps=3,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=8,
        pad_to_multiple_of=None,
        temperature=0.8,
    )
    dataset = dataset or Dataset.from_dict({"prompt": PROMPTS})
    trainer = trainer_class(
        model,
        reward,
        trl.GRPOConfig(str(directory), **{**defaults, **settings}),
        train_dataset=dataset,
        eval_dataset=dataset.select(range(2)),
        peft_config=None if peft is None else lora(**peft),
        **dict(extra),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def weights(trainer):
    return torch.cat([tensor.detach().flatten().double() for tensor in trainer.model.parameters()])


def train(trainer, **arguments):
    """The change in the weights, and the logs without their timings and the drop-in's own."""
    before = weights(trainer)
    trainer.train(**arguments)
    return weights(trainer) - before, [comparable(log) for log in trainer.state.log_history]


def comparable(log):
    return {key: value for key, value in log.items() if not any(word in key for word in _NOT_COMPARED)}


def assert_trains_like_trl(model, directory, *, subclass=lambda base: base, share_prefixes=None, **settings):
    expected, expected_logs = train(make_trainer(subclass(trl.GRPOTrainer), model, directory, **settings))
    trainer = make_trainer(subclass(GRPOTrainer), model, directory, **settings)
    if share_prefixes is not None:
        grpo_ops.compile(trainer.model, share_prefixes=share_prefixes)
    update, logs = train(trainer)
    assert expected.norm() > 1e-3
    assert (update - expected).norm() < 1e-3 * expected.norm()
    for log, expected_log in zip(logs, expected_logs, strict=True):
        assert log == pytest.approx(expected_log, rel=1e-3, abs=1e-5)
    return logs
