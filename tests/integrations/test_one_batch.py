"""One prepared batch through both trainers' `compute_loss`, with inputs such as vLLM and tools give."""

import importlib
import sys

import pytest
import torch
import transformers
import trl

import grpo_ops
from grpo_ops.integrations.trl import GRPOTrainer
from tests.integrations.runs import comparable, make_trainer, train
from tests.observe import ops_called
from tests.step.alone import logprobs_alone, take_gradients, text_rows


def prepared(rows):
    batch = rows.batch()
    return {
        "prompt_ids": batch["prompt_ids"],
        "prompt_mask": batch["prompt_attention_mask"],
        "completion_ids": batch["completion_ids"],
        "completion_mask": batch["completion_attention_mask"],
        "advantages": torch.tensor([1.0, -0.7, 0.4]),
        "num_items_in_batch": torch.tensor(31),
    }


def in_training(trainer_class, model, directory, *, use_vllm=False, **settings):
    trainer = make_trainer(trainer_class, model, directory, **settings)
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = use_vllm, 2
    trainer.model.train()
    return trainer


def step(trainer, inputs):
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    return (
        loss.item(),
        take_gradients(trainer.model),
        {key: value for key, (value,) in comparable(trainer._metrics["train"]).items()},
    )


def assert_same_step(model, directory, inputs, *, subclass=lambda base: base, **settings):
    (expected_loss, expected, expected_logs), (loss, gradients, logs) = (
        step(in_training(subclass(base), model, directory, **settings), inputs)
        for base in (trl.GRPOTrainer, GRPOTrainer)
    )
    assert loss == pytest.approx(expected_loss, rel=1e-4, abs=1e-6)
    assert (gradients - expected).norm() < 1e-4 * expected.norm()
    assert logs == pytest.approx(expected_logs, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        dict(use_vllm=True, vllm_importance_sampling_mode="sequence_mask"),
        dict(use_vllm=True, vllm_importance_sampling_mode="token_truncate", vllm_importance_sampling_clip_max=1.1),
        dict(use_vllm=True, vllm_importance_sampling_correction=False, off_policy_mask_threshold=0.01),
        dict(use_vllm=False),  # a rollout_func reports log-probs too, and TRL then corrects nothing
        dict(use_vllm=True, top_entropy_quantile=0.5, entropy_coef=0.1),
    ],
    ids=str,
)
@pytest.mark.parametrize("with_old", [False, True])
def test_sampler_logprobs_candidates_and_tool_tokens(checkpoint, tmp_path, settings, with_old):
    inputs = prepared(text_rows())
    ids, mask = inputs["completion_ids"], inputs["completion_mask"]
    inputs["sampling_mask"] = torch.stack([ids, ids + 1, ids + 2, torch.where(ids % 2 == 0, ids + 3, -1)], dim=-1)
    inputs["tool_mask"] = torch.ones_like(ids).index_fill(1, torch.tensor([1, 2]), 0)
    with torch.no_grad():
        stock = in_training(trl.GRPOTrainer, checkpoint(), tmp_path)
        whole = torch.cat([inputs["prompt_ids"], ids], 1), torch.cat([inputs["prompt_mask"], mask], 1)
        logprobs, _, _ = stock._get_per_token_logps_and_entropies(
            stock.model, *whole, ids.shape[1], sampling_mask=inputs["sampling_mask"]
        )
    for name in ("sampling", "ref", "old")[: 2 + with_old]:
        inputs[f"{name}_per_token_logps"] = logprobs + 0.2 * torch.randn_like(logprobs)
    inputs["sampling_per_token_logps"][1, 4] = torch.nan
    assert_same_step(checkpoint(), tmp_path, inputs, beta=0.1, **settings)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("granitemoehybrid", {"num_local_experts": 0}), ("glm4_moe", {}), ("qwen3_moe", {"decoder_sparse_step": 99})],
)
def test_auxiliary_loss_of_models_that_compute_none(checkpoint, tmp_path, model_type, overrides):
    if not hasattr(transformers.CONFIG_MAPPING[model_type](), "output_router_logits"):
        pytest.skip("TRL refuses an auxiliary loss for this model in this version of transformers")
    inputs = prepared(text_rows(prompts=(4, 4, 4)))
    assert_same_step(checkpoint(model_type, **overrides), tmp_path, inputs, router_aux_loss_coef=0.5)


def test_an_unlikely_tool_token_leaves_the_logs_finite(checkpoint, tmp_path):
    inputs = prepared(text_rows())
    inputs["tool_mask"] = torch.ones(3, 7).index_fill(1, torch.tensor([1]), 0)
    inputs["old_per_token_logps"] = inputs["ref_per_token_logps"] = torch.where(inputs["tool_mask"] == 0, -200.0, -5.0)
    loss, _, logs = step(in_training(GRPOTrainer, checkpoint(), tmp_path, beta=0.1), inputs)
    assert torch.tensor([loss, *logs.values()]).isfinite().all()


def _own_mask(base):
    class OwnMask(base):
        def get_off_policy_mask(self, advantages, **_):
            return (advantages > 0).float()

    return OwnMask


def _own_logprobs(base):
    class OwnLogprobs(base):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            logprobs, *others = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return 2 * logprobs, *others

    return OwnLogprobs


class _Doubled(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return 2 * super()._compute_loss(model, inputs)


def _own_loss_underneath(base):
    return _Doubled if base is trl.GRPOTrainer else type("Mixed", (base, _Doubled), {})


@pytest.mark.parametrize("subclass", [_own_mask, _own_logprobs, _own_loss_underneath])
def test_a_subclass_keeps_its_objective(checkpoint, tmp_path, subclass):
    assert_same_step(checkpoint(), tmp_path, prepared(text_rows()), subclass=subclass, off_policy_mask_threshold=1.0)


def test_an_fp32_head_stays_fp32_under_autocast(checkpoint, tmp_path):
    trainer = in_training(GRPOTrainer, checkpoint(), tmp_path, bf16=True, cast_lm_head_to_fp32=True, temperature=1.0)
    head, hidden, ids = trainer.model.lm_head, [], torch.randint(10, 150, (2, 6))
    forward = head.forward
    head.register_forward_pre_hook(lambda _, args: hidden.append(args[0]))
    logprobs, _, _ = trainer._get_per_token_logps_and_entropies(trainer.model, ids, torch.ones_like(ids), 5)

    expected = (hidden[0].double() @ head.weight.double().T).log_softmax(-1)[:, :-1].gather(-1, ids[:, 1:, None])
    torch.testing.assert_close(logprobs.double(), expected[..., 0], rtol=0, atol=1e-5)
    assert head.forward is forward


def test_learned_positions_start_at_each_prompt(checkpoint, tmp_path):
    """Here TRL's own trainer counts positions from the start of the padding, unlike its `generate()`."""
    trainer, rows = in_training(GRPOTrainer, checkpoint("gpt2"), tmp_path, temperature=1.0), text_rows()
    inputs = prepared(rows)
    ids, mask = (torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], 1) for name in ("ids", "mask"))
    logprobs, _, _ = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 7, batch_size=2)
    expected = logprobs_alone(trainer.model, rows)
    torch.testing.assert_close(logprobs[inputs["completion_mask"] != 0].double(), expected, rtol=0, atol=2e-5)


def test_whole_rows_padded_on_the_left(checkpoint, tmp_path):
    ids, mask = torch.randint(10, 150, (3, 9)), (torch.arange(9) >= torch.tensor([[0], [2], [5]])).long()
    expected, found = (
        trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 6, compute_entropy=True)[:2]
        for trainer in (in_training(base, checkpoint(), tmp_path) for base in (trl.GRPOTrainer, GRPOTrainer))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def test_pad_to_multiple_of_rounds_the_packed_width(checkpoint, tmp_path):
    trainer, widths = in_training(GRPOTrainer, checkpoint(), tmp_path, pad_to_multiple_of=5), []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    step(trainer, prepared(text_rows()))
    assert widths == [15]  # the longest row has 13 tokens, and the batch 16 columns


@pytest.mark.parametrize("peft", [None, {}], ids=["full", "lora"])
def test_the_ops_do_the_work(checkpoint, tmp_path, peft):
    settings = dict(peft=peft, beta=0.1, max_steps=1, max_completion_length=3)
    trainer = make_trainer(GRPOTrainer, checkpoint(), tmp_path, **settings)
    grpo_ops.compile(trainer.model, strict=True)
    with torch.profiler.profile() as profiler:
        train(trainer)
    names = {event.name() for event in profiler.profiler.kineto_results.events()}
    assert {"grpo_ops::linear_grpo_loss", "grpo_ops::linear_selective_log_softmax"} <= names
    assert not any("ChunkedLogProb" in name for name in names)


def drop_in_for(version, monkeypatch):
    monkeypatch.setattr(trl, "__version__", version)
    monkeypatch.delitem(sys.modules, "grpo_ops.integrations.trl")
    monkeypatch.setattr(grpo_ops.integrations, "trl", grpo_ops.integrations.trl)  # puts it back afterwards
    return importlib.import_module("grpo_ops.integrations.trl").GRPOTrainer


@pytest.mark.parametrize("version", ["1.19.2", "1.21.0.dev0", "1.200.0", "2.0.0"])
def test_another_trl_keeps_its_own_loss_on_our_logprobs(checkpoint, tmp_path, monkeypatch, version):
    inputs, trainer_class = prepared(text_rows()), drop_in_for(version, monkeypatch)
    with pytest.warns(UserWarning, match=f"TRL {version} is installed") as caught:
        _, trainer = (in_training(trainer_class, checkpoint(), tmp_path) for _ in range(2))
    assert sum("grpo_ops" in str(warning.message) for warning in caught) == 1
    with ops_called() as called:
        found = step(trainer, inputs)
    assert called == [*["tree_attention"] * 2, "sweep", "sweep_backward", *["tree_attention_backward"] * 2]
    torch.testing.assert_close(found[1], step(in_training(trl.GRPOTrainer, checkpoint(), tmp_path), inputs)[1])


def test_a_trl_that_needs_no_drop_in_says_so(monkeypatch):
    with pytest.raises(ImportError, match=r"TRL 1.9.2 is installed.*grpo_ops.compile\(model\)"):
        drop_in_for("1.9.2", monkeypatch)


@pytest.mark.parametrize("peft", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("compile_first", [False, True])
def test_trl_s_own_trainer_is_told_once_that_it_bypasses_compile(checkpoint, tmp_path, peft, compile_first):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    model = grpo_ops.compile(model, strict=True) if compile_first else model
    trainer = in_training(trl.GRPOTrainer, model, tmp_path, peft=peft)
    if not compile_first:
        grpo_ops.compile(trainer.model, strict=True)
    with pytest.warns(UserWarning, match="compile has no effect here.*grpo_ops.integrations.trl") as caught:  # noqa: PT031
        for _ in range(2):
            trainer.compute_loss(trainer.model, prepared(text_rows()))
    assert sum("grpo_ops" in str(warning.message) for warning in caught) == 1


def test_a_missing_trl_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "grpo_ops.integrations.trl")
    with pytest.raises(ImportError, match=r"grpo-ops\[trl\]"):
        importlib.import_module("grpo_ops.integrations.trl")
