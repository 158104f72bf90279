"""What the objective does across processes. Two ranks are launched once."""

import pytest
import torch
import torch.distributed as dist

import grpo_ops
from grpo_ops import LossConfig
from tests.distributed.ranks import launch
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


def _run_rank(folder):
    rank, group = dist.get_rank(), dist.new_group(backend="gloo")  # the case stays on the CPU where there are GPUs
    results = {trial: _gradients(trial, _PARTS[rank], 2, group) for trial in _TRIALS}
    results["no group"] = _gradients("quantile", _PARTS[rank], 2)
    torch.save(results, folder / f"{rank}.pt")


def test_two_ranks_give_the_gradient_of_the_whole_batch(tmp_path):
    assert launch(2, _run_rank, tmp_path) == {}
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    averaged = {name: [(a + b) / 2 for a, b in zip(first[name], second[name], strict=True)] for name in first}
    for trial in _TRIALS:
        assert_near(averaged[trial], _gradients(trial), 1e-12)
    # Without a group, each rank's own quantile keeps other tokens.
    assert min(map(relative_error, averaged["no group"], _gradients("quantile"))) > 1e-3
