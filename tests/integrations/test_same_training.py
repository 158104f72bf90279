"""With the same seed, the drop-in ends on stock TRL's weights and writes its logs."""

import copy
import os

import pytest
import torch
import trl
from datasets import Dataset
from torchvision.transforms.functional import to_pil_image

import grpo_ops
from grpo_ops.integrations.trl import GRPOTrainer
from tests.integrations.runs import PROMPTS, assert_trains_like_trl, make_trainer, train, weights

pytestmark = pytest.mark.slow

SETTINGS = {
    "full": {},
    "lora": dict(peft={}),
    "full, adamw": dict(optim="adamw_torch", learning_rate=1e-3, max_grad_norm=1.0),
    "lora, adamw": dict(peft={}, optim="adamw_torch", learning_rate=1e-3, max_grad_norm=1.0),
    "reference model, synced": dict(beta=0.3, sync_ref_model=True, ref_model_sync_steps=2),
    "reference by disabling the adapter": dict(peft={}, beta=0.3, learning_rate=0.5, use_bias_correction_kl=False),
    "iterations": dict(num_iterations=2, epsilon=0.02, epsilon_high=0.03, delta=1.05, max_steps=4),
    "one generation for two steps": dict(steps_per_generation=4, loss_type="cispo", epsilon_high=1.02),
    "evaluation": dict(eval_strategy="steps", eval_steps=2, beta=0.1, loss_type="dr_grpo"),
    "sequence ratios": dict(loss_type="grpo", importance_sampling_level="sequence", num_iterations=2, epsilon=0.01),
    "off-policy mask": dict(loss_type="sapo", num_iterations=2, off_policy_mask_threshold=0.001),
    "vespo": dict(loss_type="vespo", num_iterations=2),
    "entropy bonus": dict(entropy_coef=0.1, loss_type="bnpo"),
    "adaptive entropy, on": dict(use_adaptive_entropy=True, entropy_coef=0.2, entropy_target=9.0),
    "adaptive entropy, gated": dict(use_adaptive_entropy=True, entropy_coef=0.2, entropy_target=0.1),
    "truncated completions, padded": dict(mask_truncated_completions=True, pad_to_multiple_of=16, loss_type="luspo"),
    "reentrant checkpoints": dict(peft={}, gradient_checkpointing_kwargs={"use_reentrant": True}),
    "saved head": dict(peft=dict(modules_to_save=["lm_head"]), beta=0.1),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(checkpoint, tmp_path, name):
    assert_trains_like_trl(checkpoint(), tmp_path, **SETTINGS[name])


@pytest.mark.parametrize("name", ["iterations", "one generation for two steps", "evaluation", "vespo"])
def test_without_sharing_every_log_is_trl_s(checkpoint, tmp_path, name):
    logs = assert_trains_like_trl(checkpoint(), tmp_path, share_prefixes=False, **SETTINGS[name])
    assert "entropy" in logs[0]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {}),  # a softcap
        ("mixtral", dict(router_aux_loss_coef=0.5, eval_strategy="steps", eval_steps=3)),
    ],
)
def test_architectures(checkpoint, tmp_path, model_type, settings):
    logs = assert_trains_like_trl(checkpoint(model_type), tmp_path, **settings)
    assert (logs[0].get("aux_loss", 0) > 0) == bool(settings)


@pytest.mark.parametrize(("model_type", "peft"), [("vlm:llava", {}), ("vlm:qwen2_vl", None)])
def test_images(checkpoint, tmp_path, model_type, peft):
    images = [to_pil_image(torch.rand(3, 16, 8 * (1 + index % 3))) for index in range(len(PROMPTS))]
    dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS], "image": images})
    settings = dict(beta=0.1, num_iterations=2, max_steps=2)
    assert_trains_like_trl(checkpoint(model_type), tmp_path, dataset=dataset, peft=peft, **settings)


@pytest.mark.parametrize("peft", [None, {}], ids=["full", "lora"])
def test_resumes_from_a_checkpoint_of_trl_and_back(checkpoint, tmp_path, peft):
    settings = dict(peft=peft, save_strategy="steps", save_steps=1, optim="adamw_torch", learning_rate=1e-3, beta=0.1)
    stock = make_trainer(trl.GRPOTrainer, checkpoint(), tmp_path / "stock", **settings)
    update, _ = train(stock)
    ours = make_trainer(GRPOTrainer, checkpoint(), tmp_path / "ours", **settings)
    train(ours, resume_from_checkpoint=str(tmp_path / "stock/checkpoint-1"))
    back = make_trainer(trl.GRPOTrainer, checkpoint(), tmp_path / "back", **settings)
    train(back, resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2"))

    # Training from the start would end on the same weights, but save the earlier steps too.
    assert [sorted(path.name for path in (tmp_path / run).glob("checkpoint-*")) for run in ("ours", "back")] == [
        ["checkpoint-2", "checkpoint-3"],
        ["checkpoint-3"],
    ]
    assert sorted(os.listdir(tmp_path / "ours/checkpoint-3")) == sorted(os.listdir(tmp_path / "stock/checkpoint-3"))
    for resumed in (ours, back):
        assert (weights(resumed) - weights(stock)).norm() < 1e-3 * update.norm()


def test_settings_may_change_during_a_run(checkpoint, tmp_path):
    def scheduled(base):
        class Scheduled(base):
            def training_step(self, *arguments):
                self.beta, self.epsilon_low = 0.5 * (1 + self.state.global_step), 0.01
                return super().training_step(*arguments)

        return Scheduled

    assert_trains_like_trl(checkpoint(), tmp_path, subclass=scheduled, beta=0.01, num_iterations=2)


@pytest.mark.parametrize("compiled", ["never", "before the copy"])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_reference_model_that_is_a_copy_of_the_policy(checkpoint, tmp_path, compiled, bf16):
    def with_a_copy(base):
        class Trainer(base):
            def train(self, **arguments):
                if compiled != "never" and base is GRPOTrainer:
                    grpo_ops.compile(self.model, strict=True)
                self.ref_model = copy.deepcopy(self.model)
                return super().train(**arguments)

        return Trainer

    if bf16:  # the two trainers round differently, so only the penalty's presence is compared
        _, logs = train(make_trainer(with_a_copy(GRPOTrainer), checkpoint(), tmp_path, beta=0.5, bf16=True))
    else:
        logs = assert_trains_like_trl(checkpoint(), tmp_path, subclass=with_a_copy, beta=0.5)
    assert logs[2]["kl"] > 1e-3
