"""Writes that no version counter shows give the old values or the stale error, never the new values."""

import peft
import pytest
import torch
from torch.nn.functional import linear

import grpo_ops
from tests.deferred.test_traps import TOKENS, head, scored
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
