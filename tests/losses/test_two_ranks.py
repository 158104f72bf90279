"""What the objective does across processes. Two gloo ranks are launched once."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import grpo_ops
from grpo_ops import LossConfig
from tests.oracles import assert_near, random_case, relative_error

pytestmark = pytest.mark.slow

_QUANTILE = LossConfig(top_entropy_quantile=0.4)
# The sequences that have tokens, and the objective.
_TRIALS = {
    "dapo": ([0, 1, 2, 3], LossConfig()),
    "dapo, one rank without tokens": ([2, 3], LossConfig()),
    "quantile": ([0, 1, 2, 3], _QUANTILE),
    "quantile, one rank without tokens": ([2, 3], _QUANTILE),
}
_PARTS = [(slice(0, 2), slice(0, 2)), (slice(2, 4), slice(0, 12))]  # each rank pads to its own longest


def _gradients(trial, part=(slice(None), slice(None)), ranks=1, group=None):
    torch.manual_seed(0)
    rows, config = _TRIALS[trial]
    case = random_case(4, 12, std=3, dtype=torch.float64)
    case = case.but(hidden=case.hidden * torch.tensor([0.1, 0.1, 1, 1])[:, None, None])  # rank 0 has the high entropies
    mask = (torch.arange(12) < torch.tensor([[1], [2], [9], [12]])) & torch.isin(torch.arange(4), torch.tensor(rows))[
        :, None
    ]
    logits = grpo_ops.defer_logits(case.hidden[part], case.weight, case.bias)
    keywords = {"mask": mask[part], "num_tokens": mask.sum().item() / ranks, "group": group, "config": config}
    return case.gradients(grpo_ops.grpo_loss(logits, case.tokens[part], case.advantages[part[0]], **keywords).loss)


def _run_rank(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timeout)
    results = {trial: _gradients(trial, _PARTS[rank], 2, dist.group.WORLD) for trial in _TRIALS}
    results["no group"] = _gradients("quantile", _PARTS[rank], 2)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_give_the_gradient_of_the_whole_batch(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command, root = [sys.executable, "-m", "tests.losses.test_two_ranks", str(tmp_path)], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=180) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    averaged = {name: [(a + b) / 2 for a, b in zip(first[name], second[name], strict=True)] for name in first}
    for trial in _TRIALS:
        assert_near(averaged[trial], _gradients(trial), 1e-12)
    # Without a group, each rank's own quantile keeps other tokens.
    assert min(map(relative_error, averaged["no group"], _gradients("quantile"))) > 1e-3


if __name__ == "__main__":
    _run_rank(int(sys.argv[2]), sys.argv[1])
