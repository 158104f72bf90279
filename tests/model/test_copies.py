"""Every kind of copy of a compiled model runs its own weights, or is refused by name."""

import copy
import pickle

import pytest
import torch
from torch import nn

import grpo_ops
from tests import tiny_models
from tests.support import PlainLM

COPIES = {"shallow": copy.copy, "deep": copy.deepcopy, "pickled": lambda model: pickle.loads(pickle.dumps(model))}


def with_head(model, head):
    model._modules = {**model._modules, "lm_head": head}  # a shallow copy shares this dict
    return model


@pytest.mark.parametrize("first", COPIES)
@pytest.mark.parametrize("second", COPIES)
def test_a_copy_with_another_head(first, second):
    plain, inputs = tiny_models.build("llama")
    model, head = grpo_ops.compile(copy.deepcopy(plain), strict=True), nn.Linear(*plain.lm_head.weight.T.shape)
    twin, expected = with_head(COPIES[second](COPIES[first](model)), head), with_head(copy.copy(plain), head)
    for ours, theirs in ((twin, expected), (twin.forward, expected), (model, plain)):
        logits = ours(**inputs).logits
        assert isinstance(logits, grpo_ops.DeferredLogits)
        torch.testing.assert_close(logits.logsumexp(-1), theirs(**inputs).logits.logsumexp(-1))
    settings = {"input_ids": inputs["input_ids"], "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(twin.generate(**settings), expected.generate(**settings))

    assert vars(grpo_ops.uncompile(twin)).keys() == vars(plain).keys()
    assert isinstance(model(**inputs).logits, grpo_ops.DeferredLogits)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["alone", "within another module"])
def test_data_parallel_is_refused_by_name(wrap, monkeypatch):
    from torch.nn.parallel.replicate import replicate

    module = wrap(grpo_ops.compile(PlainLM()))
    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [tensors] * 2)
    with pytest.raises(RuntimeError, match=r"nn\.DataParallel cannot run.*one process for each GPU"):
        replicate(module, [0, 1])
    assert len(replicate(grpo_ops.uncompile(module), [0, 1])) == 2


def test_a_shallow_copy_has_its_own_settings():
    model = grpo_ops.compile(PlainLM(), strict=True, trunk_backend="eager")
    grpo_ops.uncompile(grpo_ops.compile(copy.copy(model), strict=False))
    assert model.blocks[0]._compiled_call_impl is not None
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="strict=True"):
        model(torch.ones(2, 3, dtype=torch.long)).sort(0)


def test_a_class_s_own_way_to_pickle_stays():
    class Remade(PlainLM):
        def __reduce__(self):
            return PlainLM, (7,)

    assert copy.deepcopy(grpo_ops.compile(Remade())).lm_head.out_features == 7
