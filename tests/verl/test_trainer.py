"""verl's whole trainer under a Ray of the test's own, with two workers and a scripted rollout.

Run as a module, this file starts Ray on loopback, runs verl's `main` on its arguments, and stops Ray.
"""

import json
import os
import subprocess
import sys
import tempfile
from unittest import mock

import datasets
import torch
from torch.testing import assert_close

from tests.distributed.ranks import LOOPBACK

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, Ray then takes loopback and seeks no outer address
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # or other work on the machine starves them
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VERL_USE_EXTERNAL_MODULES": "tests.verl.scripted",
    "PYTHONPATH": os.getcwd(),
    "PYTHONDONTWRITEBYTECODE": "",  # or each of a dozen processes would compile torch and verl again
}
STEPS = 2


def trained(path, folder, *, flag):
    """Each step's metrics, and the weights that verl has sent to the rollout before the first and after the last."""
    from tests.verl import workers  # as a module, this file must leave it to verl to import its plug-ins

    folder.mkdir()
    prompts = [[{"role": "user", "content": " ".join(f"w{10 + at + word}" for word in range(40))}] for at in range(4)]
    rows = [{"prompt": each, "data_source": "any", "reward_model": {"ground_truth": ""}} for each in prompts]
    datasets.Dataset.from_list(rows).to_parquet(folder / "prompts.parquet")
    settings = {
        "model.path": path,
        "actor.ppo_mini_batch_size": 2,
        "actor.optim.lr": 0.05,
        "actor.use_kl_loss": True,
        "actor.kl_loss_coef": 0.1,
        "ref.log_prob_micro_batch_size_per_gpu": 1,
        "ref.fsdp_config.use_torch_compile": False,
        "+ref.fsdp_config.mixed_precision": workers.FP32,
        "rollout.name": "scripted",
        "rollout.n": 4,
        "rollout.temperature": 0.7,
        "rollout.agent.num_workers": 1,
        "+rollout.engine_kwargs.folder": folder,
    }
    arguments = f"""
        data.train_files={folder}/prompts.parquet data.val_files={folder}/prompts.parquet data.train_batch_size=2
        data.shuffle=False data.dataloader_num_workers=0 data.filter_overlong_prompts=False
        algorithm.adv_estimator=grpo reward.num_workers=1
        reward.custom_reward_function.path=pkg://tests.verl.scripted reward.custom_reward_function.name=reward
        trainer.device=cpu trainer.n_gpus_per_node=2 trainer.total_training_steps={STEPS} trainer.val_before_train=False
        trainer.logger=[file] trainer.default_local_dir={folder} hydra.run.dir={folder}
        transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    """.split()
    command = [sys.executable, "-m", __name__, *arguments, *workers.overrides(settings), *[workers.FLAG] * flag]
    environment = os.environ | ENVIRONMENT | {"VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl")}
    environment["DIST_INIT_METHOD"] = f"file://{folder}/store"  # torch's own store would listen on every address
    subprocess.run(command, env=environment, check=True, timeout=600)
    metrics = [json.loads(line)["data"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return metrics, *(torch.load(folder / f"weights-{step}.pt") for step in (0, STEPS))


def test_the_flag_alone_gives_the_same_training(path, tmp_path):
    metrics, _, last = trained(path, tmp_path / "ours", flag=True)
    own_metrics, first, expected = trained(path, tmp_path / "stock", flag=False)
    for name in first:
        change = (expected[name] - first[name]).norm()
        assert (last[name] - expected[name]).norm() < 1e-3 * change, name
    assert len(metrics) == len(own_metrics) == STEPS
    for step, own in zip(metrics, own_metrics, strict=True):
        # Each of two prompts, but for its last token, runs twice where verl runs it four times.
        assert step["actor/sharing/trunk_tokens"] <= step["actor/sharing/batch_tokens"] - 2 * 2 * 39
        assert step.keys() - own.keys() == {"actor/sharing/trunk_tokens", "actor/sharing/batch_tokens"}
        names = [f"actor/{name}" for name in "loss pg_loss kl_loss entropy grad_norm pg_clipfrac".split()]
        assert_close([step[name] for name in names], [own[name] for name in names], rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    import ray
    from verl.trainer.main_ppo import main

    # Even with the dashboard and usage statistics off, this process of Ray's would ask cloud metadata addresses.
    with tempfile.TemporaryDirectory() as logs, mock.patch("ray._private.node.Node.start_api_server"):
        settings = {"num_cpus": 16, "num_gpus": 2, "object_store_memory": 2**28, "include_dashboard": False}
        ray.init("local", _node_ip_address="127.0.0.1", _temp_dir=logs, **settings)
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            main()
        finally:
            ray.shutdown()
