"""`compile(share_prefixes=True)`, under a trainer's own padded batches and loss code; and what `explain` says."""

import copy
import pickle

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.fx.experimental.proxy_tensor import make_fx

import grpo_ops
from grpo_ops.sharing.running import listening
from tests.sharing.groups import assert_same_step, build, grouped_rows, rows_with_images
from tests.sharing.test_forms import with_lora
from tests.step.alone import take_gradients


def padded(rows=None):
    """Prompts padded on the left, and completions on the right."""
    batch = (rows or grouped_rows()).batch()
    ids = torch.cat([batch.pop("prompt_ids"), batch.pop("completion_ids")], 1)
    mask = torch.cat([batch.pop("prompt_attention_mask"), batch.pop("completion_attention_mask")], 1)
    return {"input_ids": ids, "attention_mask": mask, "use_cache": False, **batch}


def step(model, inputs, call=None):
    with listening() as outcomes:
        logits = (call or model)(**inputs).logits
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    mask = torch.ones_like(ids) if mask is None or mask.ndim != 2 else mask[:, -ids.shape[1] :]
    kept = logits.shape[1] - 1
    logprobs = (logits[:, :-1] / 0.8).log_softmax(-1).gather(-1, ids[:, -kept:, None])[..., 0]
    logprobs = logprobs[(mask[:, 1:] * mask[:, :-1])[:, -kept:] != 0]
    (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
    return logprobs.detach(), take_gradients(model), outcomes


def form_taken(model, inputs):
    expected = step(model, copy.deepcopy(inputs))
    assert_same_step(ours := step(grpo_ops.compile(model, strict=True, share_prefixes=True), inputs), expected)
    (outcome,) = ours[2]
    return outcome.form


def counted(inputs):
    return inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def with_a_gap(inputs):
    inputs["attention_mask"][[0, 2], 9] = 0
    return inputs


CALLS = {
    "padded": (padded, "packed"),
    "positions": (lambda: counted(padded()), "packed"),
    "positions that differ between equal rows": (
        lambda: padded() | {"position_ids": torch.arange(19) + torch.arange(8)[:, None] % 2},
        "packed",
    ),
    "positions that restart": (
        lambda: padded() | {"position_ids": torch.arange(19)[None] % 10, "attention_mask": None},
        "packed",
    ),
    "no mask": (lambda: padded() | {"attention_mask": None}, "packed"),
    "logits_to_keep": (lambda: padded() | {"logits_to_keep": 8}, "packed"),
    "a gap": (lambda: with_a_gap(padded()), "token-wise"),
    "the default cache": (lambda: padded() | {"use_cache": None}, "token-wise"),
    "nothing to share": (lambda: {"input_ids": torch.randint(150, (4, 9))}, "plain"),
}


@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
@pytest.mark.parametrize("name", CALLS)
def test_calls(model_type, name):
    inputs, form = CALLS[name]
    assert form_taken(build(model_type)[0], inputs()) == form


@pytest.mark.parametrize(("model_type", "with_positions"), [("opt", "packed"), ("mamba", "token-wise")])
def test_padding_on_the_left_that_a_model_reads(model_type, with_positions):
    assert form_taken(build(model_type)[0], padded()) == "token-wise"
    assert form_taken(build(model_type)[0], counted(padded())) == with_positions


def test_the_audit_ignores_what_padding_attends_to():
    inputs = with_a_gap(padded())
    inputs["attention_mask"][:, :2] = 0
    assert form_taken(build("lfm2", attn_implementation="eager")[0], inputs) == "token-wise"


def test_images():
    model, inputs = build("vlm:llava")
    assert form_taken(model, padded(rows_with_images(inputs))) == "token-wise"


@pytest.mark.parametrize("name", ["a 4D mask", "a cache"])
def test_what_a_batch_holds_is_never_refused(name):
    (model, _), inputs = build("llama"), padded()
    if name == "a cache":
        with torch.no_grad():
            inputs["past_key_values"] = model(torch.randint(150, (8, 3))).past_key_values
        inputs["attention_mask"] = torch.cat([torch.ones(8, 3, dtype=torch.long), inputs["attention_mask"]], 1)
    else:
        inputs["attention_mask"] = torch.ones(8, 1, 19, 19, dtype=torch.bool)
    with pytest.warns(UserWarning, match="shares no prefixes"):
        assert form_taken(model, inputs) == "plain"


def test_the_default_cache_can_be_continued():
    (model, _), inputs = build("llama"), padded() | {"use_cache": None}
    mask = torch.cat([inputs["attention_mask"], torch.ones(8, 1, dtype=torch.long)], 1)
    results = []
    for share in (False, True):
        cache = grpo_ops.compile(model, share_prefixes=share)(**inputs).past_key_values
        with torch.no_grad():
            results.append(grpo_ops.uncompile(model)(torch.full((8, 1), 11), mask, past_key_values=cache).logits)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("how", ["forward", "peft after", "peft before", "accelerate", "a copy", "a pickle"])
def test_however_the_model_is_called(how):
    model = with_lora(build("llama")[0]) if how == "peft before" else build("llama")[0]
    grpo_ops.compile(model, share_prefixes=True)
    wrap = {
        "peft after": with_lora,
        "accelerate": lambda model: Accelerator(cpu=True).prepare(model),
        "a copy": copy.deepcopy,
        "a pickle": lambda model: pickle.loads(pickle.dumps(model)),
    }
    model = wrap.get(how, lambda model: model)(model)
    AcceleratorState._reset_state(reset_partial_state=True)
    ours = step(model, padded(), model.forward if how == "forward" else None)
    assert_same_step(ours, step(grpo_ops.uncompile(model), padded()))
    assert [each.form for each in ours[2]] == ["packed"]


def test_by_default_a_model_s_own_calls_and_always_its_generate_are_left_alone():
    (model, _), inputs = build("llama"), padded()
    expected = model(**inputs).logits, model.generate(inputs["input_ids"], max_new_tokens=3, use_cache=False)
    with listening() as outcomes:
        torch.testing.assert_close(grpo_ops.compile(model)(**inputs).logits[3, 0], expected[0][3, 0])
        grpo_ops.compile(model, share_prefixes=True)
        assert torch.equal(model.generate(inputs["input_ids"], max_new_tokens=3, use_cache=False), expected[1])
    assert outcomes == []


def test_a_model_that_cannot_share_is_refused_and_left_as_it_was():
    model, _ = build("xlnet")
    before = dict(vars(model))
    with pytest.raises(ValueError, match="XLNetLMHeadModel cannot share, because a token's results depend on the tok"):
        grpo_ops.compile(model, share_prefixes=True, strict=True)
    assert vars(model).keys() == before.keys()
    with pytest.raises(TypeError, match="share_prefixes is a str; expected None or a bool"):
        grpo_ops.compile(model, share_prefixes="packed")


def test_a_model_that_stops_being_able_to_is_refused_then():
    model = grpo_ops.compile(build("llama", attention_dropout=0.1)[0], share_prefixes=True, strict=True)
    with pytest.raises(ValueError, match="cannot share, because it draws random numbers"):
        model.train()(**padded())
    assert step(model.eval(), padded())[2][0].form == "packed"


def test_explain_names_the_form_the_reason_and_the_tokens_saved():
    ids = torch.tensor([[11, 12, 13, 14], [11, 12, 13, 15]])
    llama, lfm2 = build("llama")[0], build("lfm2")[0]
    assert str(grpo_ops.explain(llama)).endswith("or with share_prefixes=True:\n  packed")
    assert str(grpo_ops.explain(llama, input_ids=ids, use_cache=False)).endswith(
        "packed: the trunk runs 5 of 8 tokens, and 3 are saved"
    )
    report = grpo_ops.explain(lfm2, lambda: grpo_ops.completion_forward(lfm2, ids[:, :3], ids[:, 3:]))
    assert "token-wise, because its tokens meet outside attention" in str(report)
    assert str(report).endswith("linear layers and MLPs run 5 of 8 tokens, and 3 are saved")
    assert str(grpo_ops.explain(grpo_ops.compile(llama, share_prefixes=False))).endswith("share_prefixes is False")


@pytest.mark.parametrize(("first_label", "form"), [(12, "packed"), (0, "plain")])
def test_labels_share_unless_one_is_predicted_from_padding(first_label, form):
    (model, _), inputs = build("llama"), padded()
    is_scored = (inputs["attention_mask"] == 1) & (torch.arange(19) >= first_label)
    inputs["labels"] = inputs["input_ids"].where(is_scored, -100)
    expected = model(**inputs).loss
    with listening() as outcomes:
        torch.testing.assert_close(grpo_ops.compile(model, share_prefixes=True)(**inputs).loss, expected)
    assert outcomes[0].form == form


def test_labels_in_completion_forward():
    (model, _), batch = build("llama"), grouped_rows().batch()
    batch["labels"] = torch.randint(150, (8, 19))
    expected = grpo_ops.completion_forward(grpo_ops.compile(model, share_prefixes=False), **batch).loss
    with listening() as outcomes:
        torch.testing.assert_close(grpo_ops.completion_forward(grpo_ops.compile(model), **batch).loss, expected)
    assert outcomes[0].form == "packed"


def test_a_shared_model_s_trunk_is_still_an_ordinary_module():
    model, ids = grpo_ops.compile(build("llama")[0], share_prefixes=True), torch.randint(10, 150, (1, 20)).expand(2, -1)
    expected = model.model(ids, use_cache=False)[0]
    whole = torch.compile(model.model, fullgraph=True, backend="eager")
    torch.testing.assert_close(whole(ids, use_cache=False)[0], expected)

    twin = copy.copy(model.model)
    twin._modules = twin._modules | {"norm": torch.nn.Identity()}
    torch.testing.assert_close(model.model.norm(twin(ids, use_cache=False)[0]), expected)
    with listening() as outcomes:
        pickle.loads(pickle.dumps(copy.deepcopy(model))).model(ids, use_cache=False)
    assert [each.form for each in outcomes] == ["packed"]


def test_a_replica_of_a_shared_trunk_runs_its_own_modules():
    model, ids = grpo_ops.compile(build("llama")[0], share_prefixes=True), torch.randint(10, 150, (1, 20)).expand(2, -1)
    replica = model.model._replicate_for_data_parallel()
    replica._modules["norm"] = torch.nn.Tanh()
    assert replica(ids, use_cache=False)[0].abs().max() <= 1 < model.model(ids, use_cache=False)[0].abs().max()


def by_jit(module, ids):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    return torch.jit.trace(module, ids, check_trace=False)


def by_make_fx(module, ids):
    return make_fx(lambda each: module(each))(ids)


@pytest.mark.parametrize("trace", [by_jit, by_make_fx])
def test_a_trace_of_a_group_serves_other_batches(trace):
    class Trunk(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed_tokens, self.layers = torch.nn.Embedding(150, 8), torch.nn.ModuleList([torch.nn.Linear(8, 8)])

        def forward(self, input_ids):
            return self.layers[0](self.embed_tokens(input_ids))

    model = torch.nn.Module()
    model.model, model.lm_head = Trunk(), torch.nn.Linear(8, 150)
    group, other = torch.randint(10, 150, (1, 20)).expand(4, -1), torch.randint(10, 150, (4, 20))
    expected = model.model(other)
    grpo_ops.compile(model, share_prefixes=True)
    with listening() as outcomes:
        model.model(group)
        traced = trace(model.model, group)
    assert [each.form != "plain" for each in outcomes] == [True, False]
    assert torch.equal(traced(other), expected)


def test_a_model_within_a_compiled_adapter_generates_and_uncompiles():
    adapted = peft.get_peft_model(build("llama")[0], peft.LoraConfig(target_modules=["q_proj"]))
    grpo_ops.compile(adapted, share_prefixes=True)
    with listening() as outcomes:
        adapted.get_base_model().generate(torch.randint(10, 150, (1, 20)).expand(2, -1), max_new_tokens=2)
    assert outcomes == []
    assert b"grpo_ops" not in pickle.dumps(grpo_ops.uncompile(adapted.merge_and_unload()))
