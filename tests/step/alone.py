"""Compares `completion_forward` with each row run alone. `python -m tests.step.alone` tries every architecture."""

import sys
from dataclasses import dataclass, field

import torch

import grpo_ops
from tests.tiny_models import build, model_types


@dataclass
class Rows:
    """Unpadded rows. Each has its own model inputs, and `per_token` ones for its prompt."""

    prompts: list
    completions: list
    inputs: list = field(default_factory=list)
    per_token: list = field(default_factory=list)

    def batch(self, rows=slice(None)):
        prompts, completions = self.prompts[rows], self.completions[rows]
        batch = {
            "prompt_ids": _pad(prompts, "left", 7),
            "completion_ids": _pad(completions, "right", 7),
            "prompt_attention_mask": _pad([torch.ones_like(ids) for ids in prompts], "left"),
            "completion_attention_mask": _pad([torch.ones_like(ids) for ids in completions], "right"),
        }
        for name in self.inputs[0] if self.inputs else ():
            batch[name] = torch.cat([inputs[name] for inputs in self.inputs[rows]])
        for name in self.per_token[0] if self.per_token else ():
            batch[name] = _pad([inputs[name] for inputs in self.per_token[rows]], "left")
        return batch


def _pad(rows, side, value=0):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)


def text_rows(prompts=(2, 5, 9), completions=(1, 7, 4)):
    return Rows(*([torch.randint(10, 150, (length,)) for length in lengths] for lengths in (prompts, completions)))


def rows_for(inputs):
    """Rows of unequal length that suit the inputs which `build` returned."""
    if "pixel_values" not in inputs:
        return text_rows()
    rows, parts = text_rows((), (6, 2)), (slice(1, 7), slice(0, 12))  # each holds the whole image
    rows.prompts = [ids[part] for ids, part in zip(inputs["input_ids"], parts, strict=True)]
    for row, part in enumerate(parts):
        rows.inputs.append({k: v.chunk(2)[row] for k, v in inputs.items() if k in ("pixel_values", "image_grid_thw")})
        rows.per_token.append({k: v[row, part] for k, v in inputs.items() if k.endswith("token_type_ids")})
    return rows


def logprobs_alone(model, rows):
    """Every completion token's log-prob, from the model's own logits."""
    result = []
    for row, (prompt, completion) in enumerate(zip(rows.prompts, rows.completions, strict=True)):
        ids, inputs = torch.cat([prompt, completion])[None], dict(rows.inputs[row] if rows.inputs else {})
        for name, values in rows.per_token[row].items() if rows.per_token else ():
            inputs[name] = torch.cat([values, torch.zeros_like(completion)])[None]
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs).logits
        result.append(logits[0, len(prompt) - 1 : -1].double().log_softmax(-1).gather(-1, completion[:, None])[:, 0])
    return torch.cat(result)


def logprobs_together(model, batch, **model_inputs):
    logits = grpo_ops.completion_forward(model, **batch, **model_inputs).logits
    assert isinstance(logits, grpo_ops.DeferredLogits)
    mask = batch["completion_attention_mask"]
    return grpo_ops.selective_log_softmax(logits, batch["completion_ids"], mask=mask)[mask != 0]


def take_gradients(model):
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    return torch.cat([gradient.flatten() for gradient in gradients])


def assert_as_if_alone(model, rows, *, oracle=None, micro_batches=(slice(None),)):
    oracle = oracle or model
    expected = logprobs_alone(oracle, rows)
    weights = torch.linspace(-1, 2, len(expected))
    (expected * weights).sum().backward()
    expected_gradients, done = take_gradients(oracle), 0
    for part in micro_batches:
        logprobs = logprobs_together(model, rows.batch(part))
        tokens = slice(done, done := done + len(logprobs))
        torch.testing.assert_close(logprobs.double(), expected[tokens], rtol=0, atol=2e-5)
        (logprobs * weights[tokens]).sum().backward()
    assert expected_gradients.norm() > 0
    assert (take_gradients(model) - expected_gradients).norm() <= 1e-4 * expected_gradients.norm()


def assert_rollouts_as_if_alone(model, rows, max_tokens=None, batch=None):
    """By default, with a budget of one row."""
    lengths = torch.tensor([len(each) for each in rows.completions])
    max_tokens = max_tokens or max(
        len(prompt) + int(length) for prompt, length in zip(rows.prompts, lengths, strict=True)
    )
    expected, advantages = logprobs_alone(model, rows), torch.linspace(-1, 2, len(lengths))
    (-(expected * advantages.repeat_interleave(lengths)).mean()).backward()
    expected_gradients, batch = take_gradients(model), batch or rows.batch()
    out = grpo_ops.Rollouts(**batch, max_tokens=max_tokens).grpo_backward(model, advantages)
    logprobs = out.logprobs[batch["completion_attention_mask"] != 0]
    torch.testing.assert_close(logprobs.double(), expected, rtol=0, atol=2e-5)
    assert expected_gradients.norm() > 0
    assert (take_gradients(model) - expected_gradients).norm() <= 1e-4 * expected_gradients.norm()


def build_with_short_window(model_type):
    """A sliding window, where the architecture has one, is made shorter than the rows and their padding."""
    model, inputs = build(model_type)
    if "pixel_values" not in inputs and vars(model.config).get("sliding_window"):
        return build(model_type, sliding_window=4)
    return model, inputs


if __name__ == "__main__":
    for name in sys.argv[1:] or model_types():
        outcome = "cannot be run alone"
        try:
            model, inputs = build_with_short_window(name)
            rows = rows_for(inputs)
            logprobs_alone(model, rows).sum().backward()
            model.zero_grad()
            outcome = "differs"
            assert_as_if_alone(model, rows)
            print(f"{name}: same", flush=True)
        except Exception as error:
            print(f"{name}: {outcome} ({' '.join(repr(error).split())[:200]})", flush=True)
