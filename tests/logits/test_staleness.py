"""Writes that no version counter shows give the old values or the stale error, never the new values."""

import peft
import pytest
import torch
from torch.nn.functional import linear

import grpo_ops
from grpo_ops.logits.root import grid_of
from tests.logits.test_traps import TOKENS, head, scored
from tests.support import PlainLM

USES = {"fused": scored, "chunked": lambda z: z.amax(-1), "built": lambda z: z[:, -1].sort(0).values}
every_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


@every_use
def test_hidden_states_that_are_reused_in_inference_mode(use):
    with torch.inference_mode():
        hidden, weight, _ = (tensor.clone() for tensor in head())
        expected, first = use(linear(hidden, weight)), grpo_ops.defer_logits(hidden, weight)
        hidden += 1
        second = grpo_ops.defer_logits(hidden, weight)
        torch.testing.assert_close([use(first), use(second)], [expected, use(linear(hidden, weight))])


@every_use
@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_weights_that_are_loaded_in_inference_mode(use, made_in_inference_mode):
    with torch.inference_mode(made_in_inference_mode):
        model = grpo_ops.compile(PlainLM())
    with torch.inference_mode():
        logits = model(TOKENS)
        model.load_state_dict(PlainLM().state_dict())
        with pytest.raises(RuntimeError, match="stale"):
            use(logits)


@every_use
@pytest.mark.parametrize("position", [1, 2])
def test_a_write_through_data(use, position):
    tensors = head()
    logits = grpo_ops.defer_logits(*tensors)
    tensors[position].data.mul_(0.999)
    with pytest.raises(RuntimeError, match="stale: an in-place write changed the head's weights"):
        use(logits)


@pytest.mark.parametrize(
    "index", [0, [777, 778], 5002, (slice(None), 0), (slice(None), 37), (slice(None), 95)], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_write_through_data_to_any_row_or_column(index, transposed):
    weight = torch.randn(96, 5003).T if transposed else torch.randn(5003, 96)
    logits = grpo_ops.defer_logits(torch.randn(2, 7, 96), weight)
    weight.data[index] = 0.5
    with pytest.raises(RuntimeError, match="stale: an in-place write changed the head's weights"):
        scored(logits)


def test_a_write_through_data_to_one_entry_of_the_bias():
    bias = torch.zeros(5003)
    logits = grpo_ops.defer_logits(torch.randn(2, 7, 8), torch.randn(5003, 8), bias)
    bias.data[778] = 1
    with pytest.raises(RuntimeError, match="stale: an in-place write changed the head's weights"):
        scored(logits)


@pytest.mark.parametrize("shape", [(2, 7, 96), (14, 96), (300, 8), (96,)], ids=str)
def test_a_write_through_data_to_one_hidden_state(shape):
    hidden = torch.randn(shape)
    logits = grpo_ops.defer_logits(hidden, torch.randn(101, shape[-1]))
    hidden.data.view(-1, shape[-1])[-1] = 0
    with pytest.raises(RuntimeError, match="stale: an in-place write changed the hidden states"):
        logits.logsumexp(-1)


@pytest.mark.parametrize("shape", [(5003, 96), (96, 5003), (5003 * 48, 1), (5003 * 48,)], ids=str)
def test_a_sample_has_about_one_entry_for_each_token_id(shape):
    assert 5003 <= grid_of(torch.empty(shape), 5003).numel() < 1.02 * 5003


def test_a_step_of_master_weights_that_changes_one_value_in_a_hundred():
    weight = torch.randn(5003, 96).bfloat16()
    logits = grpo_ops.defer_logits(torch.randn(2, 7, 96).bfloat16(), weight)
    weight.data.mul_(1 + (torch.rand(weight.shape) < 0.01) / 64)
    with pytest.raises(RuntimeError, match="stale"):
        scored(logits)


def test_merging_an_adapter():
    model = peft.get_peft_model(PlainLM(), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    logits = grpo_ops.compile(model)(TOKENS)
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="stale"):
        scored(logits)


def test_a_fused_step_whose_hook_clears_the_gradients():
    model = grpo_ops.compile(PlainLM())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    kept = model(TOKENS)
    scored(model(TOKENS)).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="stale: an optimizer step"):
        scored(kept)


def test_nan_weights_are_not_taken_for_changed_ones():
    hidden, weight, _ = head()
    assert scored(grpo_ops.defer_logits(hidden, weight * torch.nan)).isnan().all()
