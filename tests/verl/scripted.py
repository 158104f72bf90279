"""Stands in for an inference engine, in each process of a Ray cluster: its responses follow from the prompt alone."""

import collections
import random

from tests.verl import cpu  # noqa: F401

# isort: split
import ray
import torch
import torch.distributed as dist
from verl.workers.rollout import base, replica

_init_process_group = dist.init_process_group
# verl asks for "cpu:gloo,<device>:<backend>", which names a CPU twice.
dist.init_process_group = lambda backend, **others: _init_process_group("gloo", **others)


class Server:
    def __init__(self):
        self.requests = collections.Counter()

    async def generate(self, prompt_ids, **others):
        self.requests[tuple(prompt_ids)] += 1
        draws = random.Random(f"{prompt_ids} {self.requests[tuple(prompt_ids)]}")
        tokens = [draws.randrange(10, 150) for _ in range(draws.randrange(3, 12))]
        return replica.TokenOutput(token_ids=tokens, log_probs=[-5.0] * len(tokens), extra_fields={"global_steps": 0})


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        self._server_address, self._server_handle = "scripted", ray.remote(num_cpus=0)(Server).remote()


class Rollout(base.BaseRollout):
    async def update_weights(self, weights, global_steps, **others):
        """Saves the weights that an inference engine would load."""
        weights = dict(weights)
        if dist.get_rank() == 0:
            torch.save(weights, f"{self.config.engine_kwargs['folder']}/weights-{global_steps}.pt")

    async def resume(self, tags):
        pass

    async def release(self):
        pass


def reward(solution_str, **others):
    return sum(map(ord, solution_str)) % 7 / 7


base._ROLLOUT_REGISTRY["scripted", "async"] = f"{__name__}.Rollout"
replica.RolloutReplicaRegistry.register("scripted", lambda: Replica)
