"""On two ranks, with each group dealt over both, the drop-in gives stock TRL's update and logs."""

import tempfile
import warnings

import pytest
import torch.distributed as dist
from accelerate import PartialState

from grpo_ops.sharing.running import plans
from tests.distributed.ranks import launch
from tests.integrations.runs import assert_trains_like_trl, long_rollouts
from tests.offline import save_checkpoint

pytestmark = pytest.mark.slow


def _compare(checkpoint, settings):
    warnings.simplefilter("ignore")
    use_cpu = dist.get_backend() == "gloo"
    PartialState(cpu=use_cpu, backend=dist.get_backend())
    settings = dict(settings, per_device_train_batch_size=1, gradient_accumulation_steps=4, num_generations=8)
    # Rows of other lengths would round their common first entropy otherwise, and a quantile may fall between the two.
    lengths = [5] if "top_entropy_quantile" in settings else range(2, 8)
    settings |= dict(max_steps=2, use_cpu=use_cpu, extra=dict(rollout_func=long_rollouts(30, lengths)))
    with tempfile.TemporaryDirectory() as directory, plans.listening() as reports:
        assert_trains_like_trl(checkpoint, directory, **settings)
    assert "rank 1:" in str(reports[-1])
    assert "with a backward pass: 8 rows" in str(reports[-1])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", dict(loss_type="bnpo", beta=0.1, num_iterations=2, use_adaptive_entropy=True, entropy_coef=0.1)),
        ("llama", dict(top_entropy_quantile=0.45)),
        ("mixtral", dict(router_aux_loss_coef=0.5)),
    ],
    ids=["one pass", "entropy quantile", "router loss"],
)
def test_the_drop_in_moves_rows_between_ranks(model_type, settings, tmp_path):
    failures = launch(2, _compare, save_checkpoint(tmp_path, model_type), settings)
    assert not failures, "\n".join(failures.values())
