"""The drop-in shares prompts in each of its passes, and brings a group together where the update allows."""

from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset

import grpo_ops
from grpo_ops.integrations.trl import GRPOTrainer, regrouped
from grpo_ops.sharing.running import listening
from tests.integrations.runs import assert_trains_like_trl, make_trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "is_regrouped"),
    [
        ({}, True),
        (dict(loss_type="bnpo"), False),
        (dict(entropy_coef=0.1), False),
        (dict(top_entropy_quantile=0.5), False),
        (dict(peft=dict(lora_dropout=0.1)), False),
        (dict(share_prefixes=False), False),
    ],
    ids=str,
)
def test_a_micro_batch_holds_one_prompt(checkpoint, tmp_path, settings, is_regrouped):
    share = settings.get("share_prefixes")
    settings = {name: value for name, value in settings.items() if name != "share_prefixes"}
    trainer = make_trainer(GRPOTrainer, checkpoint(), tmp_path, gradient_accumulation_steps=4, max_steps=1, **settings)
    grpo_ops.compile(trainer.model, share_prefixes=share)
    trainer.train()
    assert ([len(batch["prompt_ids"].unique(dim=0)) for batch in trainer._buffered_inputs] == [1] * 4) == is_regrouped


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


@pytest.mark.parametrize("subclass", [whitening, replaying])
def test_a_subclass_keeps_its_update(checkpoint, tmp_path, subclass):
    assert_trains_like_trl(checkpoint(), tmp_path, subclass=subclass)


@pytest.mark.parametrize(("generation", "accumulation"), [(4, 2), (2, 4), (6, 4)])
def test_rows_stay_in_their_optimiser_step(checkpoint, tmp_path, generation, accumulation):
    settings = dict(steps_per_generation=generation, gradient_accumulation_steps=accumulation, num_iterations=2)
    assert_trains_like_trl(checkpoint(), tmp_path, learning_rate=0.3, **settings)


@pytest.mark.parametrize("layout", ["one row for each sample", "one row for each image"])
@pytest.mark.parametrize("counts", [(1, 1, 1, 2, 1, 2, 2, 2), (0, 2, 0, 2, 2, 2, 2, 2)], ids=str)
def test_images_stay_with_their_rows(layout, counts):
    """A micro-batch may have as many images as rows by chance."""

    def micro_batch(rows):
        sizes = [counts[row] for row in rows]
        pixels = torch.tensor(rows, dtype=torch.float32)[:, None, None].expand(-1, 2, 3)
        if layout == "one row for each image":
            pixels = pixels.repeat_interleave(torch.tensor(sizes), 0)
        prompts = -torch.tensor(rows)[:, None]
        return {"prompt_ids": prompts, "pixel_values": pixels, "num_images": sizes}

    batches = regrouped([micro_batch([row, row + 1]) for row in range(0, 8, 2)], 2)
    torch.testing.assert_close(batches, [micro_batch(rows) for rows in ([3, 2], [1, 0], [7, 6], [5, 4])])


def test_a_mixture_of_experts_with_its_balancing_loss_is_packed(checkpoint, tmp_path):
    with listening() as outcomes:
        assert_trains_like_trl(checkpoint("mixtral"), tmp_path, router_aux_loss_coef=0.5, max_steps=1)
    assert [each.form for each in outcomes] == ["packed"] * 2


@pytest.mark.parametrize("peft", [None, {}], ids=["reference model", "adapter"])
@pytest.mark.parametrize("share", [None, False])
def test_old_reference_and_training_passes(checkpoint, tmp_path, peft, share):
    trainer = make_trainer(GRPOTrainer, checkpoint(), tmp_path, peft=peft, beta=0.1, num_iterations=2, max_steps=1)
    grpo_ops.compile(trainer.model, share_prefixes=share)
    with listening() as outcomes:
        trainer.train()
    assert [each.form for each in outcomes] == ["packed" if share is None else "plain"] * 6


@pytest.mark.parametrize("settings", [{}, dict(top_entropy_quantile=0.5)], ids=["our loss", "TRL's"])
@pytest.mark.parametrize("share", [None, False])
def test_the_trunk_s_tokens_are_logged_beside_the_batch_s(checkpoint, tmp_path, settings, share):
    settings = dict(settings, beta=0.1, max_steps=2, eval_strategy="steps", eval_steps=1)
    dataset = Dataset.from_dict({"prompt": [" ".join([f"w{word}"] * word) for word in range(10, 16)]})
    trainer, passes = make_trainer(GRPOTrainer, checkpoint(), tmp_path, dataset=dataset, **settings), {}
    grpo_ops.compile(trainer.model, share_prefixes=share)
    stock = trl.GRPOTrainer._get_per_token_logps_and_entropies

    def recording(self, model, ids, mask, *arguments, **others):
        key = ("", self.state.global_step + 1) if self.model.training else ("eval_", self.state.global_step)
        rows = [row[live != 0].tolist() for row, live in zip(ids, mask, strict=True)]
        passes.setdefault(key, []).extend(rows[at : at + 4] for at in range(0, len(rows), 4))
        return stock(self, model, ids, mask, *arguments, **others)

    with mock.patch.object(trl.GRPOTrainer, "_get_per_token_logps_and_entropies", recording):
        trainer.train()
    logged = {(name, log["step"]): value for log in trainer.state.log_history for name, value in log.items()}
    assert len(passes) == 4
    for (prefix, step), batches in passes.items():
        padded = sum(len(rows) * max(map(len, rows)) for rows in batches)
        distinct = sum(len({tuple(row[: at + 1]) for row in rows for at in range(len(row))}) for rows in batches)
        assert logged[f"{prefix}sharing/batch_tokens", step] == padded / 2  # the mean of two micro-batches
        assert logged[f"{prefix}sharing/trunk_tokens", step] == (distinct if share is None else padded) / 2
