"""Batches whose rows share prefixes, and a comparison of a model's results for them with sharing on and off."""

import torch

import grpo_ops
from grpo_ops.model.overrides import state_within
from grpo_ops.sharing import attention
from grpo_ops.sharing.running import listening
from tests import tiny_models
from tests.step.alone import Rows, logprobs_together, take_gradients

WINDOW = 4
# The tiny configs have only two layers, and so would leave out those that are not plain attention.
AWKWARD = {
    "bamba": dict(attn_layer_indices=[1]),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "llama4": dict(no_rope_layers=[1, 0], floor_scale=16, attention_chunk_size=WINDOW),
    "llama4_text": dict(no_rope_layers=[1, 0], floor_scale=16, attention_chunk_size=WINDOW),
}


def build(model_type, **overrides):
    """With every kind of layer that the architecture has, and any window shorter than the prompts."""
    overrides = AWKWARD.get(model_type, {}) | overrides
    model, inputs = tiny_models.build(model_type, **overrides)
    windows = {name: WINDOW for name in ("sliding_window", "window_size") if vars(model.config).get(name)}
    if windows and "pixel_values" not in inputs:
        return tiny_models.build(model_type, **windows | overrides)
    for name, parameter in model.named_parameters():
        if "projector" in name and parameter.ndim == 2 and not parameter.any():  # it would hide the images
            torch.nn.init.normal_(parameter, std=0.1)
    return model, inputs


def force_boxes(monkeypatch):
    """Every model passes this option."""
    monkeypatch.setattr(attention, "_BEYOND_THE_OP", ["scaling"])


def grouped_rows(seed=0, scale=1):
    """Two groups and a lone row, shuffled. Two rows part late, one repeats another, and one is another's prefix."""
    generator = torch.Generator().manual_seed(seed)

    def ids(length):
        return torch.randint(10, 150, (scale * length,), generator=generator)

    first, second, branch, twin = ids(12), ids(7), ids(4), ids(3)
    prompts = [first, second, first, ids(5), second, first, first, second]
    completions = [torch.cat([branch, ids(3)]), twin, ids(5), ids(2), ids(6), torch.cat([branch, ids(1)]), branch, twin]
    return Rows(prompts, completions)


def rows_with_images(inputs):
    """One prompt with two images, so that equal ids are not always the same tokens."""
    rows = Rows([], [torch.randint(10, 150, (length,)) for length in (3, 5, 2, 4)])
    for image in (0, 1, 1, 0):
        rows.prompts.append(inputs["input_ids"][0])
        rows.inputs.append({k: v.chunk(2)[image] for k, v in inputs.items() if k in ("pixel_values", "image_grid_thw")})
        rows.per_token.append({k: v[0] for k, v in inputs.items() if k.endswith("token_type_ids")})
    return rows


def rows_for(inputs):
    return rows_with_images(inputs) if "pixel_values" in inputs else grouped_rows()


def step(model, batch, **model_inputs):
    """Log-probs, gradients and the form that was taken."""
    with listening() as outcomes:
        logprobs = logprobs_together(model, batch, **model_inputs)
    (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
    return logprobs.detach(), take_gradients(model), outcomes[-1]


def assert_same_step(ours, expected):
    torch.testing.assert_close(ours[0], expected[0], rtol=0, atol=2e-5)
    assert expected[1].norm() > 0
    assert (ours[1] - expected[1]).norm() <= 1e-4 * expected[1].norm()


def trusted(model):
    return grpo_ops.compile(model, share_prefixes=True)


def form_taken(model, rows=None, **model_inputs):
    """Raises unless sharing, with the setting that the model has, gives what the plain batch does."""
    batch, setting = (rows or grouped_rows()).batch(), getattr(state_within(model), "share_prefixes", None)
    torch.manual_seed(0)
    expected = step(grpo_ops.compile(model, share_prefixes=False), batch, **model_inputs)
    torch.manual_seed(0)
    ours = step(grpo_ops.compile(model, share_prefixes=setting or None), batch, **model_inputs)
    assert_same_step(ours, expected)
    return ours[2]
