"""The task of loop.py with TRL. Only the import of `GRPOTrainer` differs from a script for TRL itself.

Run it with `python examples/trl_trainer.py [--model NAME] [--steps N]`. It saves the adapter under ./trainer_output.
"""

import torch
from datasets import Dataset
from loop import QUESTIONS, parse_arguments
from peft import LoraConfig
from trl import GRPOConfig

from grpo_ops.integrations.trl import GRPOTrainer


def about_eight_tokens(completion_ids, **kwargs):
    return [-float(abs(len(ids) - 8)) for ids in completion_ids]


def train(name, steps):
    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir="trainer_output",
        max_steps=steps,
        learning_rate=1e-3,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=16,
        gradient_checkpointing=False,
        logging_steps=1,
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
    )
    dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in QUESTIONS]})
    lora = LoraConfig(lora_alpha=16, task_type="CAUSAL_LM")
    trainer = GRPOTrainer(name, about_eight_tokens, config, train_dataset=dataset, peft_config=lora)
    trainer.train()
    return trainer.model


if __name__ == "__main__":
    model = train(*parse_arguments())
