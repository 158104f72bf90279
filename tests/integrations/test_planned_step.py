"""The drop-in plans each optimiser step: TRL's update and logs at any micro-batch size, for fewer matrix products."""

import pytest
import torch
import trl

import grpo_ops
from grpo_ops.integrations.trl import GRPOTrainer
from grpo_ops.sharing.running import listening, plans
from tests import observe
from tests.integrations.runs import assert_trains_like_trl, long_rollouts, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")]

ONE_ROW = dict(per_device_train_batch_size=1, gradient_accumulation_steps=8, max_steps=2)
OBJECTIVES = {
    "dapo": {},
    "lora, old and reference passes": dict(peft={}, beta=0.3, num_iterations=2, learning_rate=0.3, max_steps=3),
    "bnpo": dict(loss_type="bnpo"),
    "adaptive entropy": dict(use_adaptive_entropy=True, entropy_coef=0.2, entropy_target=9.0, loss_type="grpo"),
    "entropy quantile": dict(top_entropy_quantile=0.45, entropy_coef=0.1, beta=0.1, loss_type="dr_grpo"),
    "several generations in a step": dict(steps_per_generation=4),
    "router loss": dict(model_type="mixtral", router_aux_loss_coef=0.5),
    "router loss and quantile": dict(model_type="mixtral", router_aux_loss_coef=0.5, top_entropy_quantile=0.45),
    "router loss, checkpoints off": dict(model_type="qwen3_moe", router_aux_loss_coef=2, gradient_checkpointing=False),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_one_row_in_each_micro_batch(checkpoint, tmp_path, name):
    settings = ONE_ROW | OBJECTIVES[name] | dict(extra=dict(rollout_func=long_rollouts(30, range(2, 8))))
    with plans.listening() as reports:
        assert_trains_like_trl(checkpoint(settings.pop("model_type", "llama")), tmp_path, **settings)
    assert "with a backward pass" in str(reports[-1])
    assert " 0 are carried\n  skipped" not in str(reports[-1])


def products(trainer_class, model, directory, **settings):
    """Of a step that generates nothing."""
    extra = dict(rollout_func=long_rollouts(160, [16]))
    trainer = make_trainer(trainer_class, model, directory, num_generations=8, max_steps=1, extra=extra, **settings)
    return observe.products(trainer.train)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("model_type", "settings", "lead"),
    [
        ("llama", {}, 3.5),
        ("llama", dict(peft=dict(lora_dropout=0.05)), 3.5),
        ("mixtral", dict(router_aux_loss_coef=0.1), 2),
    ],
    ids=["full", "lora dropout", "router loss"],
)
def test_the_lead_in_matrix_products(checkpoint, tmp_path, model_type, settings, lead, rows):
    settings = dict(settings, per_device_train_batch_size=rows, gradient_accumulation_steps=8 // rows)
    model = checkpoint(model_type, num_hidden_layers=4)
    stock, ours = (products(each, model, tmp_path, **settings) for each in (trl.GRPOTrainer, GRPOTrainer))
    assert stock >= lead * ours > 0


def test_max_tokens_bounds_the_passes(checkpoint, tmp_path):
    extra = dict(rollout_func=long_rollouts(30, [6]), max_tokens=14)
    with listening() as outcomes:
        make_trainer(GRPOTrainer, checkpoint(), tmp_path, extra=extra, max_steps=1).train()
    assert [each.distinct for each in outcomes] == [29, 13, 13, 29] * 2
    with pytest.raises(ValueError, match="max_tokens is 0"):
        make_trainer(GRPOTrainer, checkpoint(), tmp_path, extra=dict(max_tokens=0))


def test_a_second_pass_is_taken_only_where_it_is_cheaper(checkpoint, tmp_path):
    settings = ONE_ROW | dict(router_aux_loss_coef=0.5, extra=dict(rollout_func=long_rollouts(2, [20])), max_steps=1)
    with listening() as outcomes:
        assert_trains_like_trl(checkpoint("mixtral"), tmp_path, **settings)
    assert len(outcomes) == 8


def test_trl_s_own_micro_batches_share_under_dropout(checkpoint, tmp_path):
    settings = dict(router_aux_loss_coef=0.5, peft=dict(lora_dropout=0.05), max_steps=1)
    settings |= dict(gradient_accumulation_steps=1, extra=dict(rollout_func=long_rollouts(30, [5])))
    with listening() as outcomes:
        make_trainer(GRPOTrainer, checkpoint("mixtral"), tmp_path, **settings).train()
    assert [(each.form, each.distinct) for each in outcomes] == [("packed", 50)]


def test_a_batch_norm_keeps_trl_s_micro_batches_from_the_first_step(checkpoint, tmp_path):
    trainer = make_trainer(GRPOTrainer, checkpoint(), tmp_path, max_steps=1)
    trainer.model.tower = torch.nn.BatchNorm1d(1).eval()
    with plans.listening() as reports:
        trainer.train()
    assert reports == []


def whitening(base):
    class Trainer(base):
        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            return inputs | {"advantages": inputs["advantages"] - inputs["advantages"].mean()}

    return Trainer


def replaying(base):
    class Trainer(base):
        def _generate_and_score_completions(self, batch):
            rows = super()._generate_and_score_completions(batch)
            names = "prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages"
            return rows | {name: torch.cat([rows[name], rows[name][:2]]) for name in names}

    return Trainer


def masking_within_rows(base):
    class Trainer(base):
        def _generate_and_score_completions(self, batch):
            rows = super()._generate_and_score_completions(batch)
            rows["completion_mask"][:, 1] = 0
            return rows

    return Trainer


@pytest.mark.parametrize("subclass", [whitening, replaying, masking_within_rows])
def test_a_subclass_keeps_its_update(checkpoint, tmp_path, subclass):
    assert_trains_like_trl(checkpoint(), tmp_path, subclass=subclass)


def test_a_model_that_cannot_share_keeps_trl_s_micro_batches_and_says_so(checkpoint, tmp_path):
    settings = ONE_ROW | dict(extra=dict(rollout_func=long_rollouts(30, range(2, 8))))
    with pytest.warns(UserWarning, match="shares no prefixes.*draws random numbers"):
        assert_trains_like_trl(checkpoint(), tmp_path, neftune_noise_alpha=5.0, **settings)


@pytest.mark.parametrize(("generation", "accumulation"), [(4, 2), (2, 4), (6, 4)])
def test_rows_stay_in_their_optimiser_step(checkpoint, tmp_path, generation, accumulation):
    settings = dict(steps_per_generation=generation, gradient_accumulation_steps=accumulation, num_iterations=2)
    assert_trains_like_trl(checkpoint(), tmp_path, learning_rate=0.3, **settings)


@pytest.mark.parametrize("peft", [None, {}], ids=["reference model", "adapter"])
@pytest.mark.parametrize("share", [None, False])
def test_old_reference_and_training_passes(checkpoint, tmp_path, peft, share):
    settings = dict(peft=peft, beta=0.1, num_iterations=2, max_steps=1, extra=dict(rollout_func=long_rollouts(9, [4])))
    trainer = make_trainer(GRPOTrainer, checkpoint(), tmp_path, **settings)
    grpo_ops.compile(trainer.model, share_prefixes=share)
    with listening() as outcomes:
        trainer.train()
    assert [each.form for each in outcomes] == (["packed"] * 3 if share is None else ["plain"] * 6)


@pytest.mark.parametrize("share", [None, False])
def test_the_trunk_s_tokens_are_logged_beside_the_batch_s(checkpoint, tmp_path, share):
    settings = dict(beta=0.1, max_steps=2, eval_strategy="steps", eval_steps=1)
    settings["extra"] = dict(rollout_func=long_rollouts(20, [5]))
    trainer = make_trainer(GRPOTrainer, checkpoint(), tmp_path, **settings)
    grpo_ops.compile(trainer.model, share_prefixes=share)
    trainer.train()
    logged = {(name, log["step"]): value for log in trainer.state.log_history for name, value in log.items()}
    # Each is the mean over micro-batches of four rows, with their reference passes.
    for prefix, step in (("", 1), ("", 2), ("eval_", 1), ("eval_", 2)):
        assert logged[f"{prefix}sharing/batch_tokens", step] == 2 * 4 * 25
        assert logged[f"{prefix}sharing/trunk_tokens", step] == 2 * (20 + 4 * 5 if share is None else 4 * 25)
