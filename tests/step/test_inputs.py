"""What `completion_forward` passes to a model and takes back, on plain modules."""

import dataclasses
import warnings
from collections import namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import DynamicCache

import grpo_ops
from tests.step.alone import text_rows


class Recurrent(nn.Module):
    """Takes no mask, so any padding before a token would change its logits."""

    def __init__(self):
        super().__init__()
        self.embedding, self.rnn, self.lm_head = nn.Embedding(150, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 150)

    def logits(self, ids, keep=0):
        return self.lm_head(self.rnn(self.embedding(ids))[0][:, -keep:])

    def forward(self, tokens):
        return self.logits(tokens)


class Takes(Recurrent):
    def forward(self, input_ids, logits_to_keep=0):
        return {"logits": self.logits(input_ids, logits_to_keep)}


class Swallows(Recurrent):
    def forward(self, input_ids, **inputs):
        self.inputs = inputs
        return namedtuple("Output", "logits")(self.logits(input_ids))


class NeedsImages(Recurrent):
    def forward(self, pixel_values, input_ids, *, layout):
        self.inputs = {"pixel_values": pixel_values, "layout": layout}
        return dataclasses.make_dataclass("Output", ["logits"], frozen=True)(self.logits(input_ids))


def logits_of(output):
    return output["logits"] if isinstance(output, dict) else output.logits


def assert_right_logits(model, batch, **inputs):
    logits = logits_of(grpo_ops.completion_forward(model, **batch, **inputs))
    assert isinstance(logits, grpo_ops.DeferredLogits)
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    live = torch.cat([batch["prompt_attention_mask"], batch["completion_attention_mask"]], 1) != 0
    start = batch["prompt_ids"].shape[1]
    assert logits.shape == (*batch["completion_ids"].shape, 150)
    for row, column in live[:, start:].nonzero().tolist():
        context = ids[row, : start + column][live[row, : start + column]]
        torch.testing.assert_close(logits[row, column] + 0, model.logits(context[None])[0, -1])


@pytest.mark.parametrize("model_class", [Recurrent, Takes, Swallows])
@pytest.mark.parametrize("inputs", [{}, {"logits_to_keep": 8}], ids=str)
def test_logits_to_keep_is_taken_rejected_or_swallowed(model_class, inputs):
    assert_right_logits(model_class(), text_rows().batch(), **inputs)


def test_under_torch_compile():
    assert_right_logits(torch.compile(Takes(), backend="eager"), text_rows().batch())


@pytest.mark.filterwarnings("ignore:grpo_ops. completion_attention_mask has a 0 before a 1")
@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(0, 4), st.integers(0, 1000))
def test_padding_may_be_anywhere_and_hold_anything(rows, prompt_width, completion_width, seed):
    torch.manual_seed(seed)
    batch = {}
    for name, width in (("prompt", prompt_width), ("completion", completion_width)):
        live = torch.rand(rows, width) < 0.6
        if name == "prompt":
            live[:, seed % width] = True
        batch[f"{name}_ids"] = torch.randint(150, (rows, width)).masked_fill(~live, -100)
        batch[f"{name}_attention_mask"] = live.to((torch.bool, torch.int32, torch.float32)[seed % 3])
    if completion_width or prompt_width > 1:
        assert_right_logits(Recurrent(), batch)


@pytest.mark.parametrize(
    ("prompt", "completion", "warns"),
    [
        ([1, 1, 1], [1, 0, 0, 1], True),
        ([1, 1, 1], [0, 1, 1, 0], True),
        ([1, 1, 0], [0, 1, 1, 1], True),
        ([0, 1, 1], [1, 1, 0, 0], False),
        ([1, 0, 0], [1, 1, 1, 1], False),
        ([1, 1, 1], [0, 0, 0, 0], False),
    ],
    ids=str,
)
def test_a_gap_inside_a_completion_warns(prompt, completion, warns):
    batch = text_rows((3, 3), (4, 4)).batch()
    batch["prompt_attention_mask"][1], batch["completion_attention_mask"][1] = map(torch.tensor, (prompt, completion))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_right_logits(Recurrent(), batch)
    assert [each.filename for each in caught if "in the `mask` of grpo_loss" in str(each.message)] == [__file__] * warns


@pytest.mark.parametrize("shape", [(3, 9), (3, 16), (3, 16, 4), (5, 2)])
def test_images_arrive_intact_whatever_their_shape(shape):
    model, inputs = NeedsImages(), {"pixel_values": torch.randn(shape), "layout": torch.randn(3, 9)}
    assert_right_logits(model, text_rows().batch(), **inputs)
    assert all(model.inputs[name] is value for name, value in inputs.items())


def test_per_token_inputs_move_with_their_tokens():
    model, mask = Swallows(), torch.tensor([[0, 0, 1], [1, 1, 1]])
    grpo_ops.completion_forward(
        model,
        torch.ones(2, 3, dtype=torch.long),
        torch.ones(2, 2, dtype=torch.long),
        prompt_attention_mask=mask,
        completion_attention_mask=torch.tensor([[1, 1], [1, 0]]),
        token_type_ids=torch.tensor([[9, 9, 1], [2, 3, 4]]),
        position_ids=torch.tensor([[0, 0, 5], [0, 1, 2]]).expand(3, 2, 3),
        cross_attention_mask=mask[..., None],
        speaker=torch.arange(10).view(2, 5),
        labels=torch.arange(10).view(2, 5),
    )
    assert {name: value.tolist() for name, value in model.inputs.items()} == {
        "token_type_ids": [[1, 0, 0, 0], [2, 3, 4, 0]],
        "position_ids": [[[5, 6, 7, 0], [0, 1, 2, 3]]] * 3,
        "cross_attention_mask": [[[1], [1], [1], [0]], [[1], [1], [1], [1]]],
        "speaker": [[2, 3, 4, 0], [5, 6, 7, 8]],
        "labels": [[2, 3, 4, -100], [5, 6, 7, 8]],
    }


def test_a_model_that_was_not_compiled_is_left_as_it_was():
    model, batch = NeedsImages(), text_rows().batch()
    before = [dict(vars(module)).keys() for module in model.modules()]
    with pytest.raises(TypeError, match="layout"):
        grpo_ops.completion_forward(model, **batch, pixel_values=None)
    grpo_ops.completion_forward(model, **batch, pixel_values=None, layout=None)
    del model.inputs
    assert [vars(module).keys() for module in model.modules()] == before
    assert type(model.logits(batch["prompt_ids"])) is torch.Tensor


def filled_cache():
    cache = DynamicCache()
    cache.update(torch.ones(3, 1, 5, 4), torch.ones(3, 1, 5, 4), 0)
    return cache


@pytest.mark.parametrize("cache", [True, DynamicCache()], ids=["a flag", "empty"])
def test_a_cache_without_tokens_is_passed_on(cache):
    class Notes(Recurrent):
        def forward(self, input_ids, cache=None):
            self.given = cache
            return self.logits(input_ids)

    grpo_ops.completion_forward(model := Notes(), **text_rows().batch(), cache=cache)
    assert model.given is cache


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"prompt_ids": torch.ones(3, 9)}, TypeError, "prompt_ids has dtype"),
        ({"prompt_ids": torch.ones(3, 0, dtype=torch.long)}, ValueError, "prompt_ids has shape"),
        ({"completion_ids": torch.ones(2, 7, dtype=torch.long)}, ValueError, "completion_ids has shape"),
        ({"prompt_attention_mask": torch.ones(3, 16)}, ValueError, "prompt_attention_mask has shape"),
        ({"prompt_attention_mask": torch.zeros(3, 9)}, ValueError, "all 0 in row 0"),
        ({"prompt_attention_mask": torch.full((3, 9), 2)}, ValueError, "prompt_attention_mask holds 2"),
        ({"completion_attention_mask": torch.full((3, 7), 0.5)}, ValueError, "completion_attention_mask holds 0.5"),
        ({"attention_mask": torch.ones(3, 16)}, TypeError, "expected prompt_attention_mask"),
        ({"past_key_values": ()}, TypeError, "past_key_values is given"),
        ({"cache": filled_cache()}, TypeError, "cache holds earlier tokens"),
        ({"cache_params": filled_cache()}, TypeError, "cache_params holds earlier tokens"),
        ({"token_type_ids": torch.ones(3, 7)}, ValueError, "token_type_ids has shape"),
        ({"model": nn.Linear(2, 2)}, ValueError, "no head"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        grpo_ops.completion_forward(**{"model": Swallows(), **text_rows().batch(), **change})


@pytest.mark.parametrize(
    ("forward", "error"),
    [(lambda self, ids: {"scores": self.logits(ids)}, TypeError), (lambda self, ids: self.logits(ids, 1), ValueError)],
)
def test_an_output_without_every_rows_logits_is_refused(forward, error):
    with pytest.raises(error, match="model returned"):
        grpo_ops.completion_forward(type("Model", (Recurrent,), {"forward": forward})(), **text_rows().batch())
