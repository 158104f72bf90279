"""`completion_forward` on a module that holds a policy, and outputs that are aligned like the logits."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import grpo_ops
from tests import tiny_models

PROMPTS, COMPLETIONS = torch.arange(10, 22).view(3, 4), torch.arange(30, 45).view(3, 5)
MASKS = {
    "prompt_attention_mask": torch.arange(4) >= torch.tensor([[0], [3], [1]]),
    "completion_attention_mask": torch.arange(5) < torch.tensor([[2], [5], [4]]),
}


class WithValueHead(nn.Module):
    def __init__(self, policy, form):
        super().__init__()
        self.policy, self.value, self.form = policy, nn.Linear(policy.config.hidden_size, 1), form

    def forward(self, input_ids, attention_mask):
        output = self.policy(input_ids, attention_mask=attention_mask, output_hidden_states=True)
        return self.form(logits=output.logits, values=self.value(output.hidden_states[-1])[..., 0])


def as_tuple(logits, values):
    return logits, None, values


def each_row_alone(function):
    found = []
    for prompt, completion, given, made in zip(PROMPTS, COMPLETIONS, *MASKS.values(), strict=True):
        ids = torch.cat([prompt[given], completion[made]])[None]
        found.append(function(ids)[0, given.sum() - 1 : -1])
    return torch.cat(found)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", [SimpleNamespace, dict, as_tuple])
def test_a_value_head(form, compiled):
    policy, live = tiny_models.build("llama")[0], MASKS["completion_attention_mask"]
    model = WithValueHead(policy, dict)
    expected = [each_row_alone(lambda ids, name=name: model(ids, None)[name]) for name in ("logits", "values")]
    model.form = form
    if compiled:
        grpo_ops.compile(policy, strict=True)
    align = [2] if form is as_tuple else ["values"]
    output = grpo_ops.completion_forward(model, PROMPTS, COMPLETIONS, **MASKS, align=align)
    logits, values = output[::2] if form is as_tuple else (output if form is dict else vars(output)).values()
    assert isinstance(logits, grpo_ops.DeferredLogits)
    torch.testing.assert_close([logits[live].logsumexp(-1), values[live]], [expected[0].logsumexp(-1), expected[1]])


def test_hidden_states_are_aligned_only_on_request():
    model, settings = tiny_models.build("llama")[0], {"output_hidden_states": True, **MASKS}
    aligned = grpo_ops.completion_forward(model, PROMPTS, COMPLETIONS, **settings, align=["hidden_states"])
    expected = each_row_alone(lambda ids: model(ids, output_hidden_states=True).hidden_states[1])
    torch.testing.assert_close(aligned.hidden_states[1][MASKS["completion_attention_mask"]], expected)
    assert grpo_ops.completion_forward(model, PROMPTS, COMPLETIONS, **settings).hidden_states[1].shape[1] == 7


def test_refusals():
    model = WithValueHead(tiny_models.build("llama")[0], dict)
    with pytest.raises(TypeError, match="align is 'values'; expected a list"):
        grpo_ops.completion_forward(model, PROMPTS, COMPLETIONS, align="values")
    with pytest.raises(ValueError, match=r"align holds \['value'\]"):
        grpo_ops.completion_forward(model, PROMPTS, COMPLETIONS, align=["value"])
    model.reference = tiny_models.build("llama")[0]
    with pytest.raises(ValueError, match="holds 2 language models"):
        grpo_ops.completion_forward(model, PROMPTS, COMPLETIONS)
    grpo_ops.compile(model.reference)
    assert isinstance(grpo_ops.completion_forward(model, PROMPTS, COMPLETIONS)["logits"], grpo_ops.DeferredLogits)
