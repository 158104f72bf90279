"""TRL's RLOO and DPO trainers under `compile(share_prefixes=True)`. Their fused head goes around `forward`."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from torch.utils.flop_counter import FlopCounterMode

import grpo_ops
from grpo_ops.sharing.running import listening
from tests.integrations.runs import SGD_ON_A_CPU, even_tokens, lora, train
from tests.observe import products_so_far
from tests.sharing.groups import build
from tests.sharing.test_own_batches import padded

SETTINGS = dict(SGD_ON_A_CPU, max_steps=2)


def words(count, seed):
    return " ".join(
        f"w{each}" for each in torch.randint(10, 150, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
    )


def rloo(model, directory, prompts, peft, **settings):
    settings = dict(per_device_train_batch_size=8, num_generations=4, max_completion_length=6, beta=0.1) | settings
    dataset = Dataset.from_dict({"prompt": [words(length, at) for at, length in enumerate(prompts)]})
    return trl.RLOOTrainer(
        model, even_tokens, trl.RLOOConfig(str(directory), **SETTINGS | settings), dataset, peft_config=peft
    )


def dpo(model, directory, prompts, peft, **settings):
    pairs = [
        {"prompt": words(length, at), "chosen": f" {words(8, 100 + at)}", "rejected": f" {words(5, 200 + at)}"}
        for at, length in enumerate(prompts)
    ]
    config = trl.DPOConfig(str(directory), **SETTINGS | dict(per_device_train_batch_size=2) | settings)
    return trl.DPOTrainer(model, args=config, train_dataset=Dataset.from_list(pairs), peft_config=peft)


def make(kind, path, directory, *, compiles=None, has_lora=False, prompts=(30, 17, 22, 9), **settings):
    """A reference model is the trainer's own copy, and so is compiled by itself."""
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    if compiles == "before":
        grpo_ops.compile(model, share_prefixes=True, strict=True)
    trainer = kind(model, directory, prompts, lora() if has_lora else None, **settings)
    trainer.remove_callback(transformers.PrinterCallback)
    if compiles == "after":
        grpo_ops.compile(trainer.model, share_prefixes=True, strict=True)
    if compiles and trainer.ref_model is not None:
        grpo_ops.compile(trainer.ref_model, share_prefixes=True, strict=True)
    return trainer


@pytest.mark.slow
@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize("kind", [rloo, dpo])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", dict(gradient_checkpointing=False)),
        ("llama", dict(has_lora=True, gradient_checkpointing=True, learning_rate=0.5)),
        ("mixtral", dict(gradient_checkpointing=True, router_aux_loss_coef=0.5)),
    ],
    ids=["full", "lora and checkpoints", "router loss and checkpoints"],
)
def test_the_update_and_the_logs_are_the_trainer_s_own(checkpoint, tmp_path, kind, model_type, settings):
    expected, expected_logs = train(make(kind, checkpoint(model_type), tmp_path, **settings))
    assert expected.norm() > 1e-3
    for compiles in ("before", "after"):
        with listening() as outcomes:
            update, logs = train(make(kind, checkpoint(model_type), tmp_path, compiles=compiles, **settings))
        assert [each.form for each in outcomes] == ["packed"] * (6 if kind is rloo else 4)
        assert (update - expected).norm() < 1e-3 * expected.norm()
        for log, expected_log in zip(logs, expected_logs, strict=True):
            assert log == pytest.approx(expected_log, rel=1e-3, abs=1e-5)


def products(trainer):
    """Of a step, less its generation."""
    generate, generated = trainer.model.generate, []

    def uncounted(*args, **kwargs):
        before = products_so_far(counter)
        output = generate(*args, **kwargs)
        generated.append(products_so_far(counter) - before)
        return output

    trainer.model.generate = uncounted
    with FlopCounterMode(display=False) as counter:
        trainer.train()
    return products_so_far(counter) - sum(generated)


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("kind", "settings", "share"),
    [
        (
            rloo,
            dict(num_generations=8, max_completion_length=16, generation_kwargs={"min_new_tokens": 16}),
            (160 + 8 * 16) / (8 * 176),
        ),
        (dpo, {}, (160 + 9 + 6) / (2 * 169)),
    ],
    ids=["rloo", "dpo"],
)
@pytest.mark.parametrize(("layers", "as_on_a_gpu"), [(8, False), (1, True)])
def test_a_step_costs_its_distinct_tokens(checkpoint, tmp_path, kind, settings, share, has_lora, layers, as_on_a_gpu):
    """TRL's head is 5% of eight layers' model, and 28% of one's. It skips the prompts only on a GPU."""
    path = checkpoint(num_hidden_layers=layers)
    settings = dict(settings, has_lora=has_lora, prompts=[160] * 2, max_steps=1)
    stock = products(make(kind, path, tmp_path, **settings))
    with mock.patch("trl.trainer.utils._use_triton", return_value=as_on_a_gpu):
        ours = products(make(kind, path, tmp_path, compiles="before", **settings))
    assert 0 < ours <= 1.3 * share * stock


def test_without_share_prefixes_the_warning_names_it(checkpoint, tmp_path):
    trainer = make(dpo, checkpoint(), tmp_path, max_steps=1)
    grpo_ops.compile(trainer.model)
    with pytest.warns(UserWarning, match="compile has no effect here.*With share_prefixes=True"):
        trainer.train()


def forms_at_the_trunk(trunk):
    with listening() as outcomes:
        trunk(**padded())
    return [each.form for each in outcomes]


def test_a_trunk_shares_for_as_long_as_its_own_model_asks():
    model, _ = build("llama")
    before = set(vars(model.model))
    grpo_ops.compile(model, share_prefixes=True)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert forms_at_the_trunk(model.model) == ["packed"]
    assert forms_at_the_trunk(copy.deepcopy(model.model)) == []
    assert forms_at_the_trunk(grpo_ops.compile(model).model) == []
    assert set(vars(model.model)) == before
    for each in copies:
        assert forms_at_the_trunk(each.model) == ["packed"]
        assert set(vars(grpo_ops.uncompile(each).model)) == before
