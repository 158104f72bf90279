"""What `compile` changes about a model, and all that it leaves alone."""

import copy
import inspect
import pickle
import types

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.checkpoint import checkpoint

import grpo_ops
from grpo_ops import DeferredLogits
from tests import tiny_models
from tests.oracles import relative_error
from tests.support import PlainLM, assert_same_scores, gradients_of, logits_of, op_log, score


@pytest.fixture
def llama():
    return tiny_models.build("llama")


def test_class_keys_and_signature_stay(llama):
    model, inputs = llama
    keys, signature, attributes = list(model.state_dict()), inspect.signature(model.forward), set(vars(model))
    assert grpo_ops.compile(model) is model
    assert (type(model), list(model.state_dict())) == (transformers.LlamaForCausalLM, keys)
    assert inspect.signature(model.forward) == signature
    assert isinstance(model.forward(**inputs).logits, DeferredLogits)
    assert isinstance(model(**inputs, return_dict=False)[0], DeferredLogits)
    assert "forward" not in vars(model.lm_head)
    assert type(model.lm_head(torch.randn(2, 3, 64))) is torch.Tensor

    assert grpo_ops.uncompile(grpo_ops.compile(model)) is model
    assert type(model(**inputs).logits) is torch.Tensor
    assert set(vars(model)) == attributes
    assert grpo_ops.uncompile(model) is model


def test_compiling_again_replaces_the_settings(llama):
    model, inputs = llama
    grpo_ops.compile(grpo_ops.compile(model), strict=True)
    with pytest.raises(RuntimeError, match="strict=True"):
        model(**inputs).logits.sort(0)


def test_checkpoints_are_the_model_s_own(llama, tmp_path):
    model, inputs = llama
    model.save_pretrained(tmp_path / "plain")
    expected = model(**inputs).logits
    grpo_ops.compile(model).save_pretrained(tmp_path / "compiled")
    contents = [
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("plain", "compiled")
    ]
    assert contents[0] == contents[1]
    assert torch.equal(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "compiled")(**inputs).logits, expected
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(llama, duplicate):
    model, inputs = llama
    expected = score(model, inputs, deferred=False)
    other = duplicate(grpo_ops.compile(model, strict=True))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert_same_scores(score(other, inputs, deferred=True), expected)
    assert_same_scores(score(grpo_ops.uncompile(other), inputs, deferred=False), expected)


@pytest.mark.parametrize("compile_first", [False, True])
def test_forward_wrapped_by_accelerate(llama, compile_first, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    AcceleratorState._reset_state(reset_partial_state=True)
    (model, inputs), accelerator = llama, Accelerator(cpu=True, mixed_precision="bf16")
    expected = score(accelerator.prepare(copy.deepcopy(model)), inputs, deferred=False)
    if compile_first:
        model = accelerator.prepare(grpo_ops.compile(model, strict=True))
    else:
        model = grpo_ops.compile(accelerator.prepare(model), strict=True)
    assert logits_of(model, inputs).dtype == torch.float32
    assert "logits_to_keep" in inspect.signature(model.forward).parameters
    assert_same_scores(score(model, inputs, deferred=True), expected, 1e-2)

    other = copy.deepcopy(model)
    nn.init.zeros_(other.lm_head.weight)
    assert logits_of(other, inputs).amax(-1).eq(0).all()
    assert_same_scores(score(grpo_ops.uncompile(model), inputs, deferred=False), expected)
    unwrapped = accelerator.unwrap_model(grpo_ops.compile(model), keep_fp32_wrapper=False)
    assert logits_of(unwrapped, inputs).dtype == torch.float32


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "temperature": 0.7},
        {"num_beams": 3},
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=["greedy", "sampled", "beam", "no cache", "assisted"],
)
def test_generate_is_unchanged(settings):
    def generate():
        torch.manual_seed(5)
        return model.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True, **settings)

    model, inputs = tiny_models.build("gemma2")
    inputs = {name: tensor[:1] for name, tensor in inputs.items()}
    expected = generate()
    grpo_ops.compile(model, strict=True)
    actual = generate()
    assert torch.equal(actual.sequences, expected.sequences)
    assert all(type(ours) is torch.Tensor for ours in actual.logits)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_hand_written_decoding_loop_is_allowed_under_strict(llama):
    def decode():
        torch.manual_seed(5)
        ids, cache, tokens = inputs["input_ids"], None, []
        for _ in range(3):
            output = model(ids, past_key_values=cache, use_cache=True)
            ids, cache = torch.multinomial(output.logits[:, -1].softmax(-1), 1), output.past_key_values
            tokens.append(ids)
        return torch.cat(tokens, 1)

    model, inputs = llama
    with torch.no_grad():
        expected = decode()
        grpo_ops.compile(model, strict=True)
        assert torch.equal(decode(), expected)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "mixtral", "vlm:qwen2_vl"])
def test_labels(model_type):
    model, inputs = tiny_models.build(model_type)
    inputs["labels"] = inputs["input_ids"].masked_fill(torch.rand(inputs["input_ids"].shape) < 0.3, -100)
    expected = model(**inputs).loss
    expected_gradients = gradients_of(model, expected)
    with op_log() as log:
        loss = grpo_ops.compile(model, strict=True)(**inputs).loss
    assert log.calls["grpo_ops::sweep"] == 1
    torch.testing.assert_close(loss, expected)
    assert relative_error(gradients_of(model, loss), expected_gradients) < 1e-5


def test_softcap_30_with_logits_near_120_in_a_nested_config():
    model, inputs = tiny_models.build("vlm:gemma3")
    capped, text_inputs = tiny_models.build("gemma4", final_logit_softcapping=30.0)
    for each, given in ((model, inputs), (capped, text_inputs)):
        each.config.get_text_config().final_logit_softcapping = 30.0
        head = each.get_output_embeddings()
        raw = []
        with head.register_forward_hook(lambda _, args, output, raw=raw: raw.append(output.abs().max())):
            each(**given)
        head.weight = nn.Parameter(head.weight.detach() * 120 / raw[0].item())
        tokens = given["input_ids"]
        expected = (each(**given).logits.double() / 0.6).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        logits = grpo_ops.compile(each, strict=True)(**given).logits
        actual = grpo_ops.selective_log_softmax(logits, tokens, temperature=0.6)
        torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=1e-5)
        assert relative_error(gradients_of(each, actual), gradients_of(each, expected)) < 1e-4


def ban_columns(logits):
    logits[:, :, [3, 4, 100]] = torch.finfo(logits.dtype).min
    return logits


TAILS = {
    "negative scale and cap": (lambda logits: torch.tanh(logits * -3) * -2, True),
    "vocabulary slice": (lambda logits: logits[..., :90].float(), True),
    "added bias": (lambda logits: logits * 2 + torch.arange(101.0).view(1, -1).sin(), True),
    "tensor scale": (lambda logits: logits * torch.tensor(1.7), True),
    "banned columns": (ban_columns, True),
    "clamp": (lambda logits: logits.clamp(-0.5, 0.5), False),
    "two caps": (lambda logits: (logits.tanh() * 3).tanh(), False),
    "normalised": (lambda logits: logits - logits.amax(-1, keepdim=True), False),
    "rounded": (lambda logits: logits.bfloat16().float(), False),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails(name):
    tail, folds = TAILS[name]
    model, inputs = PlainLM(tail=tail), {"input_ids": torch.randint(10, 90, (2, 7))}
    expected = score(model, inputs, deferred=False)
    grpo_ops.compile(model, strict=True, options=grpo_ops.KernelOptions(row_tile=4))
    with op_log() as log:
        actual = score(model, inputs, deferred=True)
    assert_same_scores(actual, expected, 1e-2 if name == "rounded" else 1e-5)
    assert log.calls["grpo_ops::sweep"] == folds
    assert ("Not folded: nothing" in str(grpo_ops.explain(model, **inputs))) == folds


@pytest.mark.parametrize("calls_the_earlier_one", [False, True])
def test_a_forward_that_is_replaced_after_compile(llama, calls_the_earlier_one):
    model, inputs = llama
    expected, ids = model(**inputs).logits.logsumexp(-1), inputs["input_ids"]
    earlier = grpo_ops.compile(model, strict=True).forward

    def replacement(self, input_ids, **others):
        output = (earlier if calls_the_earlier_one else type(self).forward.__get__(self))(input_ids, **others)
        output.logits = output.logits * 1
        return output

    def check(logits):
        assert isinstance(logits, grpo_ops.DeferredLogits)
        torch.testing.assert_close(logits.logsumexp(-1), expected)
        with pytest.raises(RuntimeError, match="strict=True"):
            logits.sort(0)

    model.forward = method = types.MethodType(replacement, model)
    check(model(**inputs).logits)
    assert isinstance(grpo_ops.completion_forward(model, ids[:, :3], ids[:, 3:]).logits, grpo_ops.DeferredLogits)
    check(grpo_ops.compile(model, strict=True).forward(**inputs).logits)
    assert type(grpo_ops.uncompile(model)(**inputs).logits) is torch.Tensor
    assert model.forward is method


@pytest.mark.slow
def test_a_trainer_that_keeps_all_logits_is_told_how_not_to(llama, tmp_path):
    model, inputs = llama
    rows = [{"input_ids": ids, "labels": ids} for ids in inputs["input_ids"]]
    settings = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", disable_tqdm=True)
    arguments = {"eval_dataset": rows, "compute_metrics": lambda found: {"rank": found.predictions.ndim}}
    trainer = transformers.Trainer(grpo_ops.compile(model, strict=True), settings, **arguments)
    with pytest.raises(RuntimeError, match="preprocess_logits_for_metrics"):
        trainer.evaluate()
    trainer.preprocess_logits_for_metrics = lambda logits, _: logits.argmax(-1)
    assert trainer.evaluate()["eval_rank"] == 2


def test_a_head_within_the_model_s_own_checkpoint_is_reported():
    class Checkpointing(PlainLM):
        def forward(self, ids):
            return checkpoint(lambda x: self.lm_head(x).logsumexp(-1), self.embed(ids), use_reentrant=False)

    model, ids = Checkpointing(), torch.randint(101, (2, 7))
    expected = gradients_of(model, model(ids))
    with pytest.warns(UserWarning, match="calls its head within a checkpoint"):
        torch.testing.assert_close(gradients_of(model, grpo_ops.compile(model)(ids)), expected)


@pytest.mark.filterwarnings("error:grpo_ops")
def test_a_pass_for_hidden_states_alone_is_no_bypass():
    model = type("Embedding", (PlainLM,), {"forward": lambda self, ids: {"hidden": self.embed(ids)}})()
    assert grpo_ops.compile(model, strict=True)(torch.ones(2, 3).long())["hidden"].shape == (2, 3, 32)


def test_hidden_states_in_place_of_the_logits_are_a_bypass():
    model = type("Headless", (PlainLM,), {"forward": lambda self, ids: self.embed(ids)})()
    with pytest.warns(UserWarning, match="compile has no effect here"):
        grpo_ops.compile(model, strict=True)(torch.ones(2, 3).long())


def test_a_tail_across_rows_is_built_with_one_warning():
    model, inputs = PlainLM(tail=lambda logits: logits.roll(1, 1)), {"input_ids": torch.randint(101, (2, 7))}
    expected = score(model, inputs, deferred=False)
    grpo_ops.compile(model)
    with pytest.warns(UserWarning, match=rf"`roll` at {__file__}:\d+ builds the logits") as caught:
        results = [score(model, inputs, deferred=False) for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_same_scores(results[-1], expected)
    assert "`roll` builds them" in str(grpo_ops.explain(model, **inputs))
    with pytest.raises(RuntimeError, match=r"`roll` at .*strict=True"):
        grpo_ops.compile(model, strict=True)(**inputs)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_forward_that_skips_its_head_is_reported(as_tensor):
    class Bypassing(PlainLM):
        def forward(self, input_ids):
            logits = nn.functional.linear(self.embed(input_ids), self.lm_head.weight)
            return logits if as_tensor else transformers.modeling_outputs.CausalLMOutput(logits=logits)

    with pytest.raises(RuntimeError, match="without calling its head"):
        grpo_ops.compile(Bypassing(), strict=True)(torch.randint(101, (2, 7)))


@pytest.mark.parametrize(
    ("model", "settings", "error", "message"),
    [
        (nn.Linear(3, 3), {}, ValueError, "Linear with no head"),
        ("gpt2", {}, TypeError, "model is a str"),
        (PlainLM(), {"options": {"route": "torch"}}, TypeError, "options is a dict"),
        (PlainLM(), {"strict": "yes"}, TypeError, "strict is a str"),
        (PlainLM(), {"trunk_backend": "inducter"}, ValueError, "trunk_backend is 'inducter'"),
    ],
)
def test_refusals_change_nothing(model, settings, error, message):
    before = dict(getattr(model, "__dict__", {}))
    with pytest.raises(error, match=message):
        grpo_ops.compile(model, **settings)
    assert getattr(model, "__dict__", {}) == before


def test_a_transformers_backbone_has_no_head(llama):
    with pytest.raises(ValueError, match="LlamaModel with no head"):
        grpo_ops.compile(llama[0].model)


def test_explain_leaves_the_model_and_the_generator_alone():
    model, _ = tiny_models.build("gemma2", attention_dropout=0.5)
    attributes, state = set(vars(model.train())), torch.get_rng_state()
    report = str(grpo_ops.explain(model))
    assert "Folded: linear, truediv, tanh, mul" in report
    assert "tanh(" not in report.split("After the pass")[1]
    assert set(vars(model)) == attributes
    assert torch.equal(torch.get_rng_state(), state)
