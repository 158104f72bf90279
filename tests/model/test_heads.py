"""Every kind of head stays deferred under strict=True, and gives the uncompiled model's numbers."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn

import grpo_ops
from tests import tiny_models
from tests.observe import cpu_work
from tests.support import PackedHead, PlainLM, assert_same_scores, four_bit_head, logits_of, op_log, score


def check(model, inputs, tolerance=1e-5):
    expected = score(model, inputs, deferred=False)
    with op_log() as log:
        actual = score(grpo_ops.compile(model, strict=True), inputs, deferred=True)
    assert_same_scores(actual, expected, tolerance)
    return log.calls


def plain_inputs(vocabulary=101):
    return {"input_ids": torch.randint(vocabulary, (2, 7))}


class KeywordHead(nn.Linear):
    def forward(self, hidden):
        return nn.functional.linear(input=hidden * 2, weight=self.weight, bias=self.bias) / 3


class MatmulHead(nn.Linear):
    def forward(self, hidden):
        return hidden @ self.weight.T + self.bias


class FlatteningHead(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden.flatten(0, 1)).view(*hidden.shape[:2], -1)


@pytest.mark.parametrize("kind", [nn.Linear, KeywordHead, MatmulHead, FlatteningHead, PackedHead])
@pytest.mark.parametrize(("vocabulary", "hidden"), [(101, 32), (64, 64)])
def test_heads_that_reach_the_op(kind, vocabulary, hidden):
    calls = check(PlainLM(vocabulary, hidden, head=kind(hidden, vocabulary)), plain_inputs(vocabulary))
    assert calls["grpo_ops::sweep"] == 1


@pytest.mark.parametrize(("vocabulary", "hidden"), [(101, 32), (64, 64)])
def test_head_of_several_layers(vocabulary, hidden):
    layers = nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, vocabulary)
    calls = check(PlainLM(vocabulary, hidden, head=nn.Sequential(*layers)), plain_inputs(vocabulary))
    assert calls["grpo_ops::sweep"] == 1


def test_packed_head_with_its_own_product_runs_in_chunks():
    model, inputs = PlainLM(hidden=64, head=four_bit_head(64, 101)), plain_inputs()
    expected = score(model, inputs, deferred=False)
    grpo_ops.compile(model, strict=True, options=grpo_ops.KernelOptions(row_tile=5))
    with op_log() as log:
        assert_same_scores(score(model, inputs, deferred=True), expected)
    assert log.calls["grpo_ops::dense_sweep_backward"] == 3


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_head_whose_out_features_is_out_of_date(with_lora):
    model = PlainLM()
    model = with_adapter(model, target_modules=["lm_head"]) if with_lora else model
    for module in model.lm_head.modules():
        if getattr(module, "out_features", None) == 101:
            module.out_features = 96
    assert check(model, plain_inputs())["grpo_ops::sweep"] == 1


def test_head_with_a_product_that_cannot_be_seen_is_reported():
    class EinsumHead(nn.Linear):
        def forward(self, hidden):
            return torch.einsum("bth,vh->btv", hidden, self.weight)

    model, inputs = PlainLM(head=EinsumHead(32, 101)), plain_inputs()
    expected = model(**inputs)
    with pytest.warns(UserWarning, match="EinsumHead.*builds the logits in full"):
        assert torch.equal(grpo_ops.compile(model)(**inputs), expected)
    with pytest.raises(RuntimeError, match="strict=True"):
        grpo_ops.compile(model, strict=True)(**inputs)


def test_tied_embeddings_sum_both_uses_once():
    model, inputs = tiny_models.build("llama", tie_word_embeddings=True)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    check(model, inputs)


def with_adapter(model, **settings):
    settings = {"target_modules": ["q_proj", "lm_head"], **settings}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, init_lora_weights=False, **settings))


ADAPTERS = {
    "trunk": {"target_modules": ["q_proj"]},
    "head": {},
    "head with bias and dropout": {"lora_bias": True, "lora_dropout": 0.3},
    "dora": {"use_dora": True},
    "modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("compile_first", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name, compile_first):
    base, inputs = tiny_models.build("gemma2", tie_word_embeddings=False)
    base_logits, models = logits_of(base, inputs), []
    for model in (copy.deepcopy(base), grpo_ops.compile(base, strict=True) if compile_first else base):
        torch.manual_seed(2)
        models.append(with_adapter(model, **ADAPTERS[name]).train())
    reference, model = models[0], models[1] if compile_first else grpo_ops.compile(models[1], strict=True)
    with op_log() as log:
        actual = score(model, inputs, deferred=True)
    assert_same_scores(actual, score(reference, inputs, deferred=False))
    assert log.calls["grpo_ops::sweep"] == (name != "dora")
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(logits_of(model, inputs).logsumexp(-1), base_logits.logsumexp(-1))


def test_paca_on_the_head_builds_the_logits_and_gets_its_own_gradients():
    """It swaps its columns into the weight for the GEMM alone, and its backward needs the logits' gradient."""
    base, inputs = tiny_models.build("llama")
    model = peft.get_peft_model(base, peft.PacaConfig(r=4, target_modules=["q_proj", "lm_head"], init_weights=False))
    expected, logits = score(model, inputs, deferred=False), logits_of(model, inputs).detach()
    assert any("lm_head" in name for name in expected[1])
    with pytest.warns(UserWarning, match="builds the logits in full, because the head writes to its weights"):
        assert_same_scores(score(grpo_ops.compile(model), inputs, deferred=True), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), warnings.catch_warnings(action="ignore"):
            torch.testing.assert_close(logits_of(model, inputs).logsumexp(-1), logits.logsumexp(-1))


def test_strict_leaves_no_adapter_in_the_weight():
    model = peft.get_peft_model(PlainLM(), peft.PacaConfig(r=4, target_modules=["lm_head"], init_weights=False))
    model.add_adapter("second", peft.PacaConfig(r=4, target_modules=["lm_head"], init_weights=False))
    model.base_model.set_adapter(["default", "second"])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"writes to its weights.*strict=True"):
        grpo_ops.compile(model, strict=True)(**plain_inputs())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_lora_on_the_head_neither_copies_nor_differentiates_the_base_weight():
    model, inputs = tiny_models.build("llama")
    model = grpo_ops.compile(with_adapter(model), strict=True)
    logits, head = logits_of(model, inputs), model.get_output_embeddings().base_layer.weight
    with torch.profiler.profile(record_shapes=True) as profile:
        grpo_ops.grpo_loss(logits, inputs["input_ids"], torch.tensor([1.0, -2.0])).loss.backward()
    products = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    sizes = [{size for shape in shapes for size in shape} for shapes in products]
    assert sum(set(head.shape) <= found for found in sizes) == 2
    with cpu_work() as work:
        grpo_ops.grpo_loss(logits_of(model, inputs), inputs["input_ids"], torch.tensor([1.0, -2.0])).loss.backward()
    assert max(work.allocations) < head.nbytes


def test_adapters_added_switched_and_merged_after_compile():
    base, inputs = tiny_models.build("llama")
    reference = with_adapter(base)
    model = grpo_ops.compile(copy.deepcopy(reference), strict=True)
    second = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    changes = [
        lambda model: model.add_adapter("second", copy.deepcopy(second)),
        lambda model: model.set_adapter("second"),
        lambda model: model.base_model.set_adapter(["default", "second"]),
        lambda model: (model.merge_adapter(), model.get_input_embeddings().requires_grad_()),
        lambda model: model.unmerge_adapter(),
    ]
    for change in changes:
        for each in (reference, model):
            torch.manual_seed(3)
            change(each)
        assert_same_scores(score(model, inputs, deferred=True), score(reference, inputs, deferred=False))


def test_fp32_adapter_on_a_bf16_head_is_as_accurate_as_the_model():
    base, inputs = tiny_models.build("llama")
    model = with_adapter(base.bfloat16(), target_modules=["lm_head"])
    exact = copy.deepcopy(model)
    exact.get_output_embeddings().float().register_forward_pre_hook(lambda _, args: args[0].float())
    expected, plain = score(exact, inputs, deferred=False), score(model, inputs, deferred=False)
    with op_log() as log:
        ours = score(grpo_ops.compile(model, strict=True), inputs, deferred=True)
    assert log.calls["grpo_ops::sweep"] == 1
    assert (ours[0] - expected[0]).norm() <= (plain[0] - expected[0]).norm()


def test_head_offloaded_by_hooks():
    from accelerate import cpu_offload

    model, inputs = tiny_models.build("llama")
    expected = logits_of(model, inputs).logsumexp(-1)
    cpu_offload(model, torch.device("cpu"))
    with torch.no_grad():
        logits = logits_of(grpo_ops.compile(model, strict=True), inputs)
    assert model.lm_head.weight.is_meta
    assert isinstance(logits, grpo_ops.DeferredLogits)
    torch.testing.assert_close(logits.logsumexp(-1), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a second device")
def test_head_on_another_device():
    from accelerate import dispatch_model

    model, inputs = tiny_models.build("llama")
    expected = score(model, inputs, deferred=False)
    dispatch_model(model, {"model": "cpu", "lm_head": 0}, main_device="cpu")
    logprobs, gradients = score(grpo_ops.compile(model, strict=True), inputs, deferred=True)
    assert_same_scores((logprobs, {name: gradient.cpu() for name, gradient in gradients.items()}), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_bitsandbytes_head(lora):
    import bitsandbytes

    model, inputs = tiny_models.build("llama", vocab_size=256)
    head = bitsandbytes.nn.Linear4bit(64, 256, bias=False, compute_dtype=torch.float32, quant_type="nf4")
    head.load_state_dict(model.lm_head.state_dict())
    model.lm_head = head.to("cpu")
    assert head.weight.dtype == torch.uint8
    model.is_loaded_in_4bit = True
    check((with_adapter(model) if lora else model).train(), inputs)


def test_torchao_head():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, inputs = tiny_models.build("llama")
    quantize_(model, Int8WeightOnlyConfig(), filter_fn=lambda _, name: name == "lm_head")
    assert type(model.lm_head.weight) not in (torch.Tensor, nn.Parameter)
    check(model, inputs)
