"""verl's own worker, built from its own config as a user would type it, and batches as its trainers make them."""

import os
from unittest import mock

from tests.verl import cpu  # noqa: F401  (verl's modules read the platform on import)

# isort: split
import hydra
import torch
import torch.distributed as dist
from verl.utils import tensordict_utils
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import left_right_2_no_padding

from grpo_ops.distributed.wrappers import local_part

FLAG = "actor_rollout_ref.model.external_lib=grpo_ops.integrations.verl"
FP32 = "{param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}"
# Under SGD with a rate of 1 and no clipping, an update is the gradient.
ON_A_CPU = {
    "+model.override_config.attn_implementation": "sdpa",
    "actor.strategy": "fsdp2",
    "actor.fsdp_config.use_torch_compile": False,
    "+actor.fsdp_config.mixed_precision": FP32,
    "actor.optim.optimizer": "SGD",
    "actor.optim.lr": 1.0,
    "actor.optim.weight_decay": 0.0,
    "actor.optim.clip_grad": 1e9,
    "actor.ppo_micro_batch_size_per_gpu": 1,
    "rollout.log_prob_micro_batch_size_per_gpu": 1,
    "rollout.name": "vllm",
}


def overrides(settings):
    """Each setting is one of `actor_rollout_ref`. None leaves verl's default."""
    items = ((name, value) for name, value in (ON_A_CPU | settings).items() if value is not None)
    return [f"{'+' * name.count('+')}actor_rollout_ref.{name.lstrip('+')}={value}" for name, value in items]


def config_of(*arguments):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", list(arguments))


def worker_of(path, settings, *, flag):
    config = config_of(*overrides({"model.path": path} | settings), *[FLAG] * flag)
    # An earlier worker's flag has registered our engine. Under another vendor's name, verl finds its own.
    with mock.patch.dict(os.environ, {"MASTER_PORT": "0"} | ({} if flag else {"VERL_ENGINE_VENDOR": "other"})):
        torch.manual_seed(0)
        worker = ActorRolloutRefWorker(config.actor_rollout_ref, "actor")
        worker.init_model()
    assert type(worker.actor.engine).__name__ == ("PlannedEngine" if flag else "FSDPEngineWithLMHead")
    return worker


def samples_of(groups=2, size=4, prompt=24, responses=(3, 9), zero_groups=0, has_tools=False, seed=0, ids=(10, 150)):
    """All ranks' samples, group after group. The first `zero_groups` have no advantage."""
    generator, samples = torch.Generator().manual_seed(seed), []
    for group in range(groups):
        prompt_ids = torch.randint(*ids, (prompt,), generator=generator)
        for _ in range(size):
            length = int(torch.randint(responses[0], responses[1] + 1, (), generator=generator))
            mask = torch.ones(length, dtype=torch.long)
            mask[1 : length // 2] = not has_tools
            sample = {"prompts": prompt_ids, "responses": torch.randint(*ids, (length,), generator=generator)}
            advantage = torch.randn((), generator=generator) * (group >= zero_groups)
            samples.append(sample | {"response_mask": mask, "advantages": advantage * mask})
    return samples


def dealt(samples):
    """This rank's samples. Each group is spread over the ranks, as verl's `balance_batch` leaves it."""
    return samples[dist.get_rank() :: dist.get_world_size()]


def batch_of(samples, *, padded=False, **settings):
    """Nested, as verl's trainer gives it, or `padded`, as its older one does."""
    samples = [each | {"input_ids": torch.cat([each["prompts"], each["responses"]])} for each in samples]
    samples = [{"position_ids": torch.arange(len(each["input_ids"]))} | each for each in samples]
    columns = {name: [each[name] for each in samples] for name in samples[0]}
    media = {name: columns.pop(name) for name in ["multi_modal_inputs"] if name in columns}
    settings = {"temperature": 0.7} | settings
    if not padded:
        fields = {name: tensordict_utils.nested_tensor_from_tensor_list(each) for name, each in columns.items()}
        data = tensordict_utils.get_tensordict(fields | media | {"loss_mask": fields["response_mask"]})
    else:
        fields = {name: _padded(each, "left" if name == "prompts" else "right") for name, each in columns.items()}
        fields["input_ids"] = torch.cat([fields["prompts"], fields["responses"]], dim=1)
        fields["attention_mask"] = (fields["input_ids"] != 0).long()
        fields["position_ids"] = (fields["attention_mask"].cumsum(1) - 1).clamp(min=0)
        data = left_right_2_no_padding(tensordict_utils.get_tensordict(fields | media))
    for name, value in settings.items():
        if isinstance(value, torch.Tensor):
            data[name] = value
        else:
            tensordict_utils.assign_non_tensor_data(data, name, value)
    return data


def _padded(rows, side):
    return torch.nn.utils.rnn.pad_sequence([*rows], batch_first=True, padding_side=side)


def scores_of(worker, samples, **settings):
    """Each sample's log-probs and entropies by name, as the trainer reads them, with 0 where masked."""
    data = batch_of(samples, **{"calculate_entropy": True, "compute_loss": False} | settings)
    output = worker.compute_log_prob(data)
    return {
        name: [
            row[len(each["prompts"]) - 1 : -1] * each["response_mask"]
            for each, row in zip(samples, output[name].unbind(), strict=True)
        ]
        for name in output.keys() & {"log_probs", "entropy"}
    }


def update(worker, samples, **settings):
    """Takes one optimiser step on the ranks' samples, and returns verl's metrics."""
    total = len(samples) * dist.get_world_size()
    data = batch_of(samples, **{"global_batch_size": total, "mini_batch_size": total} | settings)
    return tensordict_utils.get(worker.update_actor(data), "metrics")


def undone_update(worker, samples, **settings):
    """This rank's shards of the update, as one vector, and the metrics. The weights end as they were."""
    worker.actor.engine.module.zero_grad()
    before = [each.clone() for each in _shards(worker)]
    metrics = update(worker, samples, **settings)
    changes = torch.cat([(new - old).flatten() for new, old in zip(_shards(worker), before, strict=True)])
    for new, old in zip(_shards(worker), before, strict=True):
        new.copy_(old)
    return changes, metrics


def _shards(worker):
    return [local_part(each.detach()) for each in worker.actor.engine.optimizer.param_groups[0]["params"]]
