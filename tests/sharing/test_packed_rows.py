"""Rows that hold several sequences, whose positions restart. The oracle is the unmodified model's same call."""

import copy
import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening, masking_utils
from transformers import modeling_flash_attention_utils as flash
from transformers.models.gemma2 import modeling_gemma2

import grpo_ops
from grpo_ops.sharing.running import listening
from tests.observe import cpu_work, products
from tests.sharing.groups import assert_same_step, build, grouped_rows, trusted
from tests.sharing.test_forms import with_lora
from tests.step.alone import take_gradients


def packed(sequences, *, rows=1, bounds=False, pads_with_zeros=False):
    """Deals the sequences over rows. A short row ends in a sequence of padding, or in positions of 0."""
    dealt = [sequences[row::rows] for row in range(min(rows, len(sequences)))]
    width = max(sum(map(len, row)) for row in dealt)
    for row in dealt:
        if missing := width - sum(map(len, row)):
            row += [[0]] * missing if pads_with_zeros else [[0] * missing]
    every = [each for row in dealt for each in row]
    inputs = {
        "input_ids": torch.tensor([token for each in every for token in each]).view(-1, width),
        "position_ids": torch.cat([torch.arange(len(each)) for each in every]).view(-1, width),
        "use_cache": False,
    }
    if bounds:
        edges, longest = torch.tensor([0, *itertools.accumulate(map(len, every))]).int(), max(map(len, every))
        inputs |= dict(cu_seq_lens_q=edges, cu_seq_lens_k=edges, max_length_q=longest, max_length_k=edges.diff().max())
    return inputs


def groups(scale=1):
    rows = grouped_rows(scale=scale)
    return [torch.cat(each).tolist() for each in zip(rows.prompts, rows.completions, strict=True)]


def distinct(inputs):
    prefixes, prefix = set(), ()
    for token, position in zip(
        *(inputs[name].flatten().tolist() for name in ("input_ids", "position_ids")), strict=True
    ):
        prefixes.add(prefix := (*prefix[:position], token))
    return len(prefixes)


def step(model, inputs):
    """Scores every place, as trainers do, the padding too."""
    with listening() as outcomes:
        logits = model(**inputs).logits
    logprobs = logits.log_softmax(-1).gather(-1, inputs["input_ids"].roll(-1, 1)[..., None]).flatten()
    (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
    return logprobs.detach(), take_gradients(model), outcomes


def outcome_of(model, inputs):
    expected = step(grpo_ops.uncompile(model), inputs)
    assert_same_step(ours := step(trusted(model), inputs), expected)
    (outcome,) = ours[2]
    return outcome


@functools.cache
def cached(model_type, attention):
    return build(model_type, attn_implementation=attention)[0]


@settings(max_examples=40, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.lists(st.integers(10, 12), min_size=1, max_size=6)), min_size=1, max_size=7
    ),
    st.sampled_from([("mistral", "sdpa"), ("gemma2", "eager")]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_random_packings(parts, model, rows, bounds, pads_with_zeros):
    sequences = [[*range(20, 20 + shared), *own] for shared, own in parts]
    inputs = packed(sequences, rows=rows, bounds=bounds, pads_with_zeros=pads_with_zeros)
    outcome, count = outcome_of(cached(*model), inputs), distinct(inputs)
    if 1 < count <= 15 / 16 * inputs["input_ids"].numel():
        assert (outcome.form, outcome.distinct) == ("packed", count)
    else:
        assert f"{count} of the batch's {inputs['input_ids'].numel()} tokens are distinct" in outcome.why


@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpoints(reentrant):
    model = build("qwen3")[0].train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert outcome_of(with_lora(model), packed(groups(), bounds=True)).form == "packed"


def test_the_model_s_own_loss_with_its_router_s():
    model, inputs = build("mixtral", router_aux_loss_coef=0.5)[0], packed(groups())
    inputs |= dict(labels=inputs["input_ids"].masked_fill(inputs["position_ids"] == 0, -100), output_router_logits=True)
    results = []
    for prepare in (grpo_ops.uncompile, trusted):
        with listening() as outcomes:
            loss = prepare(model)(**inputs).loss
        loss.backward()
        results.append((loss.detach(), take_gradients(model)))
    assert_same_step(*results)
    assert outcomes[0].form == "packed"


@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize("bounds", [False, True])
def test_the_batch_of_transformers_collator(bounds):
    collate = DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=bounds)
    inputs = collate([{"input_ids": each} for each in groups()]) | {"use_cache": False, "labels": None}
    outcome = outcome_of(build("llama")[0], inputs)
    assert (outcome.form, outcome.distinct) == ("packed", distinct(inputs))


def with_positions(inputs, change):
    return inputs | {"position_ids": change(inputs["position_ids"])}


NOT_APART = {
    "a cache": ("llama", lambda inputs: inputs | {"use_cache": None}, "pass use_cache=False"),
    "a convolution": ("lfm2", dict, "its tokens meet outside attention"),
    "a recurrence": ("jamba", dict, "its tokens meet outside attention"),
    "a model that ignores restarts": ("vlm:qwen2_vl", dict, "does not keep the sequences of these packed rows apart"),
    "restarts at 2": ("llama", lambda inputs: with_positions(inputs, lambda each: each + 2), "elsewhere than at 0"),
    "a bound alone": ("llama", lambda inputs: inputs | {"max_length_q": 19}, "do not all fit its position_ids"),
    "one seq_idx": ("llama", lambda inputs: inputs | {"seq_idx": 0 * inputs["input_ids"]}, "seq_idx does not fit"),
}


@pytest.mark.parametrize("name", NOT_APART)
def test_where_sequences_may_not_be_apart_they_run_plain_with_a_warning(name):
    model_type, change, why = NOT_APART[name]
    with pytest.warns(UserWarning, match=f"shares no prefixes.*{why}"):
        assert outcome_of(build(model_type)[0], change(packed(groups()))).form == "plain"


def test_under_a_mask_of_ones_a_row_is_one_sequence():
    inputs = packed([each for each in groups() for _ in range(2)], rows=2)
    outcome = outcome_of(build("llama")[0], inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])})
    assert (outcome.form, outcome.distinct) == ("token-wise", inputs["input_ids"].shape[1])


def test_the_probe_sees_one_layer_s_leak_in_half_precision(monkeypatch):
    model = build("gemma2")[0].bfloat16()
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data.fill_(-0.97)  # attention adds 3% of what it would

    def leaking(**arguments):
        return masking_utils.create_sliding_window_causal_mask(**arguments | {"position_ids": None})

    assert step(trusted(copy.deepcopy(model)), packed(groups()))[2][0].form == "packed"
    monkeypatch.setattr(modeling_gemma2, "create_sliding_window_causal_mask", leaking)
    with pytest.warns(UserWarning, match="does not keep the sequences of these packed rows apart"):
        assert step(trusted(model), packed(groups()))[2][0].form == "plain"


def test_the_audit_sees_a_leak_that_begins_in_long_rows(monkeypatch):
    model, find = build("llama")[0], masking_utils.find_packed_sequence_indices
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", lambda each: find(each).clamp(max=4))
    longer = torch.randint(10, 150, (1, 90)).expand(3, -1)
    assert (
        step(trusted(model), {"input_ids": longer, "attention_mask": longer > 0, "use_cache": False})[2][0].form
        == "packed"
    )
    with pytest.warns(UserWarning, match="differed from its plain forward pass"):
        assert outcome_of(model, packed(groups())).form == "plain"


@pytest.fixture
def flash_model(monkeypatch):
    """transformers' own code, down to dense stand-ins for the kernels."""

    def kernel(query, key, value, dropout_p=0.0, softmax_scale=None, causal=False):
        operands = (each.transpose(1, 2) for each in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*operands, is_causal=causal, scale=softmax_scale).transpose(1, 2)

    def varlen(*operands, cu_seqlens_q, cu_seqlens_k, **options):
        parts = zip(*(each[None].split(cu_seqlens_q.diff().tolist(), 1) for each in operands), strict=True)
        return torch.cat([kernel(*each, **options) for each in parts], 1)[0]

    monkeypatch.setattr(flash, "_flash_fn", kernel)
    monkeypatch.setattr(flash, "_flash_varlen_fn", varlen)
    monkeypatch.setattr(flash, "_process_flash_kwargs_fn", flash._lazy_define_process_function(kernel))
    monkeypatch.setattr(flash, "_loaded_implementation", "flash_attention_2")
    model, _ = build("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


@pytest.mark.parametrize(("rows", "bounds"), [(1, False), (1, True), (2, True)])
def test_flash_attention(flash_model, rows, bounds):
    inputs = packed(groups(), rows=rows, bounds=bounds)
    outcome = outcome_of(flash_model, inputs)
    assert (outcome.form, outcome.distinct) == ("packed", distinct(inputs))


def test_flash_attention_where_it_does_not_cut_at_the_restarts(flash_model):
    with pytest.warns(UserWarning, match="does not keep the sequences of these packed rows apart"):
        assert outcome_of(flash_model, packed(groups(), rows=2)).form == "plain"
    inputs = packed(groups(), bounds=True)
    fewer = inputs["cu_seq_lens_q"][::2]
    with pytest.warns(UserWarning, match="do not all fit its position_ids"):
        assert outcome_of(flash_model, inputs | dict(cu_seq_lens_q=fewer, cu_seq_lens_k=fewer)).form == "plain"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_one_long_sequence_does_not_pad_the_short_ones(attention):
    sizes = dict(hidden_size=4, intermediate_size=4, num_attention_heads=1, num_key_value_heads=1, head_dim=4)
    model = trusted(build("llama", attn_implementation=attention, **sizes)[0])
    inputs = packed([[11] * 200, *([12, 10 + at % 100] for at in range(1000))])
    with torch.no_grad():
        model(**inputs)  # the audit runs it plainly too
        with cpu_work() as work, listening() as outcomes:
            model(**inputs)
    assert outcomes[0].form == "packed"
    assert max(work.allocations) < 1001 * 200 * 4  # bytes: one int32 for each place of the padded batch


def test_explain_counts_the_distinct_tokens():
    inputs = packed([list(range(10, 30))] * 8)
    report = grpo_ops.explain(build("llama")[0], **inputs)
    assert str(report).endswith("packed: the trunk runs 20 of 160 tokens, and 140 are saved")


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("layers", [1, 8])
def test_a_packed_group_costs_its_distinct_tokens(lora, layers):
    """The head is 28% of the model with one layer, and 5% with eight."""
    model = build("llama", num_hidden_layers=layers)[0]
    model = with_lora(model) if lora else model
    inputs = packed([[*range(10, 170), *[10 + row] * 16] for row in range(8)])
    ideal = products(lambda: step(model, packed([[10] * distinct(inputs)])))
    assert products(lambda: step(model, inputs)) > 4.8 * ideal
    assert ideal <= products(lambda: step(trusted(model), inputs)) <= 1.3 * ideal


@pytest.mark.slow
@pytest.mark.parametrize("how", ["the model", "its blocks"])
def test_under_torch_compile(how):
    (model, _), inputs = build("llama"), packed(groups())
    expected = step(model, inputs)
    grpo_ops.compile(model, share_prefixes=True, trunk_backend="eager" if how == "its blocks" else None)
    ours = step(torch.compile(model, backend="eager") if how == "the model" else model, inputs)
    assert_same_step(ours, expected)
    assert [each.form for each in ours[2]] == ["packed"]
