"""Two steps of a TRL trainer on rollouts that do not depend on how many processes there are."""

import os
import sys

import torch
import trl
from accelerate import PartialState
from accelerate.utils import gather_object

import grpo_ops
from grpo_ops.integrations.trl import GRPOTrainer
from tests.distributed.zero import full_weights, import_deepspeed, zero_config
from tests.integrations.runs import make_trainer, weights

BATCH = 8


def _rollouts(prompts, trainer):
    first = trainer.state.global_step * BATCH + trainer.accelerator.process_index * len(prompts)
    completions = []
    for number in range(first, first + len(prompts)):
        ids = torch.randint(4, 150, (1 + number % 7,), generator=torch.Generator().manual_seed(number))
        # At the second step, the last group's rewards are all equal, and so the last rank's advantages are zero.
        completions.append((ids - ids % 2 if number >= 12 else ids).tolist())
    return dict(prompt_ids=trainer.processing_class(prompts)["input_ids"], completion_ids=completions, logprobs=None)


def trainer_for(trainer_class, checkpoint, directory, processes, **settings):
    defaults = dict(per_device_train_batch_size=BATCH // 2 // processes, max_steps=2, shuffle_dataset=False)
    defaults.update(use_cpu=torch.cuda.device_count() < 2, extra=dict(rollout_func=_rollouts))
    return make_trainer(trainer_class, checkpoint, directory, **{**defaults, **settings})


def _update(trainer, read_weights=weights):
    before = read_weights(trainer).cpu()
    trainer.train()
    return read_weights(trainer).cpu() - before


def update_in_one_process(checkpoint, directory):
    return _update(trainer_for(trl.GRPOTrainer, checkpoint, directory, 1, use_cpu=True))


def _train_on_two_ranks(checkpoint, directory, read_weights=weights, **settings):
    trainer = trainer_for(GRPOTrainer, checkpoint, directory, 2, ddp_timeout=120, **settings)
    grpo_ops.compile(trainer.model, strict=True)
    assert trainer.accelerator.num_processes == 2
    torch.save(_update(trainer, read_weights), f"{directory}/{trainer.accelerator.process_index}.pt")
    # Each rank's micro-batches hold rows of other lengths, so a count that is not reduced differs.
    counts = [[log[f"sharing/{name}_tokens"] for name in ("trunk", "batch")] for log in trainer.state.log_history[:2]]
    first, second = gather_object([counts])
    assert first == second


def train_under_zero_3(checkpoint, directory):
    def gathered_weights(trainer):
        assert hasattr(trainer.model.lm_head.weight, "ds_id")
        return torch.cat([weight.flatten().double() for weight in full_weights(list(trainer.model.parameters()))])

    import_deepspeed()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend=torch.distributed.get_backend())  # on a CPU, the trainer's own state would count one process
    config = zero_config(3, train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps="auto")
    settings = dict(use_cpu=False, deepspeed=config, accelerator_config={"use_configured_state": True})
    _train_on_two_ranks(checkpoint, directory, gathered_weights, **settings)


if __name__ == "__main__":
    _train_on_two_ranks(*sys.argv[1:])
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
