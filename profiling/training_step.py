"""Time and peak memory of a whole GRPO step, generation included, beside stock TRL.

Run it with `python -m profiling.training_step [lora] [full]`. It writes profiling/results/training_step_<device>.json.
"""

import argparse
import functools
import json
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, set_seed

from grpo_ops._measure import MIB, describe_hardware, peak_memory, time_interleaved, time_once
from grpo_ops.integrations.trl import GRPOTrainer

PASSAGES = [
    "The ferry leaves the north pier at seven, and calls at three islands before it turns back in the afternoon. ",
    "To make the soup, soften two onions in butter, add the lentils and the stock, and let it simmer for an hour. ",
]
GROUP = 8


def prompts_of(model, length):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [tokenizer.decode(tokenizer(passage * length).input_ids[:length]) for passage in PASSAGES]


def reward(completion_ids, **_):
    """Differs within every group, so that no row is skipped for a zero advantage."""
    return [float(sum(ids) % 97) + 0.1 * row for row, ids in enumerate(completion_ids)]


class Run:
    """A trainer that has taken one step through `train()`, and takes each further one when it is called."""

    def __init__(self, trainer_class, tuning, arguments, directory):
        on_gpu = torch.cuda.is_available()
        config = trl.GRPOConfig(
            directory,
            max_steps=1,
            per_device_train_batch_size=GROUP,
            gradient_accumulation_steps=len(PASSAGES),
            num_generations=GROUP,
            generation_kwargs={"min_new_tokens": arguments.tokens},
            max_completion_length=arguments.tokens,
            lr_scheduler_type="constant",
            use_cpu=not on_gpu,
            bf16=on_gpu,
            save_strategy="no",
            disable_tqdm=True,
        )
        dataset = Dataset.from_dict({"prompt": prompts_of(arguments.model, arguments.prompt)})
        lora = LoraConfig(task_type="CAUSAL_LM") if tuning == "lora" else None
        self.trainer = trainer_class(arguments.model, reward, config, train_dataset=dataset, peft_config=lora)
        self.trainer.remove_callback(PrinterCallback)
        self.batch = [row for row in dataset for _ in range(config.num_generations)]
        self.device, self.learning_seconds, self.shapes = config.device, [], []
        before = self.weights()
        self.trainer.train()
        self.update = self.weights() - before

    def weights(self):
        return torch.cat([p.detach().flatten().cpu() for p in self.trainer.model.parameters() if p.requires_grad])

    def __call__(self):
        trainer = self.trainer
        set_seed(len(self.shapes))
        trainer.model.train()
        batches = []
        for _ in PASSAGES:
            batches.append(trainer._prepare_inputs(self.batch))  # the first call generates and rewards
            trainer._step += 1
        self.shapes.append(
            [sum(int(each[name].sum()) for each in batches) for name in ("prompt_mask", "completion_mask")]
        )
        self.learning_seconds.append(time_once(lambda: self.learn(batches), self.device))
        self.batches = batches

    def learn(self, batches):
        trainer = self.trainer
        for inputs in batches:
            trainer.accelerator.backward(trainer.compute_loss(trainer.model, inputs))
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()


def measure(tuning, arguments):
    with tempfile.TemporaryDirectory() as directory:
        classes = {"TRL": trl.GRPOTrainer, "grpo_ops": GRPOTrainer}
        runs = {name: Run(trainer_class, tuning, arguments, directory) for name, trainer_class in classes.items()}
    stock, device = runs["TRL"], runs["TRL"].device
    difference = (runs["grpo_ops"].update - stock.update).norm() / stock.update.norm()
    timings = time_interleaved(runs, device, rounds=arguments.rounds, warmup=0)
    return {
        "model": arguments.model,
        "hardware": describe_hardware(device),
        "versions": {name: version(name) for name in ("torch", "transformers", "trl")},
        "sequences": GROUP * len(PASSAGES),
        "max_completion_length": arguments.tokens,
        "first_update_difference": float(f"{difference:.2g}"),
        "trainers": {
            name: {
                "step_seconds": round(timings[name].median, 2),
                "spread": round(timings[name].spread, 2),
                "seconds_without_generation": round(statistics.median(run.learning_seconds), 2),
                "prompt_and_completion_tokens": list(run.shapes),
                "mib_without_generation": round(peak_memory(functools.partial(run.learn, run.batches), device) / MIB),
            }
            for name, run in runs.items()
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tunings", nargs="*", default=["lora", "full"], metavar="{lora,full}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=32, help="tokens in each completion")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"), help="a folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.tunings) - {"lora", "full"}:
        parser.error(f"unknown tuning {unknown.pop()!r}; expected lora or full")

    path = arguments.output / f"training_step_{'cuda' if torch.cuda.is_available() else 'cpu'}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for tuning in arguments.tunings:
        results[tuning] = measure(tuning, arguments)
        path.write_text(json.dumps(results, indent=1) + "\n")
        print(tuning, json.dumps(results[tuning]), flush=True)


if __name__ == "__main__":
    main()
