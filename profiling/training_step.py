"""Time and peak memory of a whole GRPO step, with and without generation, beside stock TRL.

Run it with `python -m profiling.training_step [CASE ...]`. It writes profiling/results/training_step_<device>.json.
"""

import argparse
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, set_seed

from grpo_ops._measure import MIB, Timing, describe_hardware, peak_memory, time_interleaved, time_once
from grpo_ops.integrations.trl import GRPOTrainer

PASSAGE = "The ferry leaves the north pier at seven, and calls at three islands before it turns back in the afternoon. "
GROUP, MICRO_BATCH = 8, 2
LORA = dict(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05)  # as TRL's command line sets it


class Case(NamedTuple):
    has_lora: bool
    prompt: int
    completion: int


CASES = {
    "lora-long-prompt": Case(True, 256, 32),
    "full-long-prompt": Case(False, 256, 32),
    "lora-long-completions": Case(True, 32, 256),
}


def reward(completion_ids, **_):
    """No reward equals its group's mean, so no row is skipped for a zero advantage."""
    return [float(row % 2) for row in range(len(completion_ids))]


class Run:
    """A trainer that has taken one short step through `train()`, and takes a whole one each time that it is called."""

    def __init__(self, trainer_class, model, case, directory):
        on_gpu = torch.cuda.is_available()
        config = trl.GRPOConfig(
            directory,
            max_steps=1,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=GROUP // MICRO_BATCH,
            num_generations=GROUP,
            max_completion_length=4,
            lr_scheduler_type="constant",
            use_cpu=not on_gpu,
            bf16=on_gpu,
            save_strategy="no",
            disable_tqdm=True,
        )
        dataset, lora = Dataset.from_dict({"prompt": [PASSAGE]}), LoraConfig(**LORA) if case.has_lora else None
        self.trainer = trainer = trainer_class(model, reward, config, train_dataset=dataset, peft_config=lora)
        trainer.remove_callback(PrinterCallback)
        self.first_weights = self.weights()
        trainer.train()  # makes the optimiser's state, and lets the drop-in probe the model

        trainer.max_completion_length = case.completion
        trainer.generation_config.update(min_new_tokens=case.completion, max_new_tokens=case.completion)
        tokenizer = trainer.processing_class
        self.batch = [{"prompt": tokenizer.decode(tokenizer(PASSAGE * case.prompt).input_ids[: case.prompt])}] * GROUP
        self.device, self.tokens, self.peaks, self.generating, self.learning = config.device, [], [], [], []

    def weights(self):
        return torch.cat([p.detach().flatten().cpu() for p in self.trainer.model.parameters() if p.requires_grad])

    def __call__(self):
        trainer, rows = self.trainer, {}
        set_seed(len(self.tokens))
        trainer.model.train()
        seconds = time_once(lambda: rows.update(trainer._generate_and_score_completions(self.batch)), self.device)
        self.generating.append(seconds)
        self.tokens.append([int(rows[name].sum()) for name in ("prompt_mask", "completion_mask")])
        # The step's first micro-batch would generate. It gets these rows instead.
        with mock.patch.object(trainer, "_generate_and_score_completions", return_value=rows):
            peak = peak_memory(lambda: self.learning.append(time_once(self.learn, self.device)), self.device)
        self.peaks.append(peak)

    def learn(self):
        """One turn of the loop in `train()`."""
        trainer, steps = self.trainer, self.trainer.args.gradient_accumulation_steps
        for step in range(steps):
            trainer.accelerator.sync_gradients = step == steps - 1
            trainer.training_step(trainer.model, self.batch, None)
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()

    def results(self):
        whole = [sum(each) for each in zip(self.generating, self.learning, strict=True)]
        timings = {"without_generation": Timing(tuple(self.learning)), "with_generation": Timing(tuple(whole))}
        return {
            **{
                name: {"seconds": round(timing.median, 2), "spread": round(timing.spread, 2)}
                for name, timing in timings.items()
            },
            "mib_without_generation": [round(peak / MIB) for peak in self.peaks],
            "prompt_and_completion_tokens": self.tokens,
        }


def measure(case, arguments):
    with tempfile.TemporaryDirectory() as directory:
        classes = {"TRL": trl.GRPOTrainer, "grpo_ops": GRPOTrainer}
        runs = {name: Run(trainer_class, arguments.model, case, directory) for name, trainer_class in classes.items()}
    device = runs["TRL"].device
    time_interleaved(runs, device, rounds=arguments.rounds, warmup=0)
    stock, ours = (run.weights() - run.first_weights for run in runs.values())
    return {
        "model": arguments.model,
        "hardware": describe_hardware(device),
        "versions": {name: version(name) for name in ("torch", "transformers", "trl")},
        # Under dropout the two trainers draw different masks.
        "update_difference": None if case.has_lora else float(f"{(ours - stock).norm() / stock.norm():.2g}"),
        "trainers": {name: run.results() for name, run in runs.items()},
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"), help="a folder")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; expected one of {', '.join(CASES)}")

    path = arguments.output / f"training_step_{'cuda' if torch.cuda.is_available() else 'cpu'}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in arguments.cases:
        results[name] = measure(CASES[name], arguments)
        path.write_text(json.dumps(results, indent=1) + "\n")
        print(name, json.dumps(results[name]), flush=True)


if __name__ == "__main__":
    main()
