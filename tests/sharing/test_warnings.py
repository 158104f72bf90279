"""A model that runs plain says so once, with the cause and the way out."""

import warnings

import pytest
import torch

import grpo_ops
from grpo_ops.sharing.running import listening
from tests.sharing import test_own_batches as own
from tests.sharing.groups import build, grouped_rows, step
from tests.sharing.test_forms import with_lora


def with_a_hook():
    model = build("llama")[0]
    model.model.layers[1].register_forward_hook(lambda *_: None)
    return model


def with_dropout():
    return with_lora(build("llama")[0], lora_dropout=0.05).train()


def told_by(*calls):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for call in calls:
            call()
    return [str(each.message) for each in caught if "grpo_ops" in str(each.message)]


@pytest.mark.parametrize(
    ("make", "share", "inputs", "words"),
    [
        (with_a_hook, None, {}, ["<lambda>, on model.layers.1,", "share_prefixes=True"]),
        (with_dropout, None, {}, ["draws random numbers", "set lora_dropout"]),
        (with_dropout, True, {}, ["draws random numbers", "set lora_dropout"]),
        (lambda: build("xlnet")[0], True, {}, ["the tokens after it", "share_prefixes=False"]),
        (lambda: build("llama")[0], None, {"use_cache": True}, ["use_cache: leave that out"]),
    ],
)
def test_each_model_warns_once(make, share, inputs, words):
    for _ in range(2):
        model = grpo_ops.compile(make(), share_prefixes=share)
        (told,) = told_by(*[lambda model=model: step(model, grouped_rows().batch(), **inputs)] * 3)
        assert all(each in told for each in ["shares no prefixes", *words])


def test_a_trainer_s_own_call_warns_too():
    model = grpo_ops.compile(with_dropout(), share_prefixes=True)
    assert len(told_by(*[lambda: model(**own.padded())] * 2)) == 1


@pytest.mark.parametrize("make", [with_a_hook, with_dropout])
def test_silence_where_nothing_is_lost(make):
    model, apart = make(), (torch.randint(150, (4, 9)), torch.randint(150, (4, 3)))
    assert not told_by(
        lambda: grpo_ops.completion_forward(model, *apart),
        lambda: grpo_ops.explain(model),
        lambda: grpo_ops.compile(model)(**own.padded()),
        lambda: step(grpo_ops.compile(model, share_prefixes=False), grouped_rows().batch()),
    )
    assert told_by(lambda: step(grpo_ops.compile(model), grouped_rows().batch()))


def test_a_trainer_s_own_batch_with_nothing_to_share_is_silent():
    model, ids = grpo_ops.compile(with_dropout(), share_prefixes=True), torch.randint(150, (4, 9))
    assert not told_by(lambda: model(ids), lambda: model(ids[:1], labels=ids[:1]))
    assert told_by(lambda: model(ids[:1].expand(4, -1)))


def test_strict_alone_only_warns():
    model = grpo_ops.compile(with_a_hook(), strict=True)
    assert told_by(lambda: step(model, grouped_rows().batch()))


def test_listeners_nest():
    model, batch = build("llama")[0], grouped_rows().batch()
    with listening() as outer:
        with listening() as inner:
            grpo_ops.completion_forward(model, **batch)
        grpo_ops.completion_forward(grpo_ops.compile(model, share_prefixes=False), **batch)
    assert [each.form for each in inner] == ["packed"]
    assert [each.form for each in outer] == ["packed", "plain"]
