"""`completion_forward` gives each row's log-probs and gradients as if it ran alone."""

import copy

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import grpo_ops
from tests import tiny_models
from tests.step.alone import (
    assert_as_if_alone,
    build_with_short_window,
    logprobs_alone,
    logprobs_together,
    rows_for,
    take_gradients,
    text_rows,
)
from tests.tiny_models import VLMS, build

KINDS = {
    "llama": "rotary positions",
    "gpt2": "learned positions",
    "roberta": "positions counted from the pad id",
    "bloom": "ALiBi",
    "gemma2": "a sliding window and a softcap",
    "mamba2": "a state space",
    "rwkv": "recurrent, and ignores its mask",
    "lfm2": "convolutions",
    "mixtral": "experts",
    "kolibri1_1": "takes any mask for left padding",
    "xlnet": "looks ahead, so needs the mask",
    "xlm": "looks ahead, and infers a missing mask from the pad id",
}


def with_lora(model, **settings):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "qkv"], init_lora_weights=False, **settings)
    )


@pytest.mark.parametrize("model_type", [*KINDS, *(f"vlm:{name}" for name in VLMS)])
def test_architectures(model_type):
    if model_type not in tiny_models.model_types():
        pytest.skip("this version of transformers does not have it")
    model, inputs = build_with_short_window(model_type)
    assert_as_if_alone(model, rows_for(inputs))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_accumulation(model_type, attention):
    model, _ = build_with_short_window(model_type)
    model.set_attn_implementation(attention)
    oracle = copy.deepcopy(model)
    grpo_ops.compile(model.train(), strict=True)
    assert_as_if_alone(model, text_rows(), oracle=oracle, micro_batches=(slice(2), slice(2, 3)))


@pytest.mark.parametrize(
    ("model_type", "overrides", "inputs", "gets_mask"),
    [
        ("llama", {}, {}, False),
        ("llama", {"is_causal": False}, {}, True),
        ("mixtral", {}, {}, False),
        ("mixtral", {}, {"output_router_logits": True}, True),
        ("mixtral", {"output_router_logits": True}, {}, True),
        ("bert", {"is_decoder": False}, {}, True),
    ],
)
def test_the_mask_is_dropped_only_where_that_is_exact(model_type, overrides, inputs, gets_mask):
    model, seen = build(model_type, **overrides)[0], {}
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    rows = text_rows()
    logprobs = logprobs_together(model, rows.batch(), **inputs)
    assert ("attention_mask" in seen) == gets_mask
    assert seen["input_ids"].shape == (3, 13)
    torch.testing.assert_close(logprobs.double(), logprobs_alone(model, rows), rtol=0, atol=2e-5)


def test_a_completion_never_joins_a_prefix_that_looks_ahead():
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    text = dict(sizes, model_type="gemma", vocab_size=256, num_key_value_heads=1, head_dim=8)
    vision = dict(sizes, model_type="siglip_vision_model", image_size=16, patch_size=8)
    config = transformers.PaliGemmaConfig(
        text_config=text, vision_config=vision, image_token_index=200, projection_dim=16, hidden_size=16
    )
    model, pixels = transformers.PaliGemmaForConditionalGeneration(config).eval(), torch.randn(1, 3, 16, 16)
    prompt, tokens = torch.tensor([[200] * 4 + [11, 12]]), torch.tensor([[21, 22, 23]])
    with pytest.raises(ValueError, match="the completion's type is not known"):
        grpo_ops.completion_forward(model, prompt, tokens, pixel_values=pixels, token_type_ids=torch.zeros_like(prompt))

    ids, types = torch.cat([prompt, tokens], 1), torch.tensor([[0] * 6 + [1] * 3])
    logits = grpo_ops.completion_forward(model, prompt, tokens, pixel_values=pixels, token_type_ids=types).logits
    for end in range(6, 9):
        expected = model(ids[:, :end], pixel_values=pixels, token_type_ids=types[:, :end]).logits[0, -1]
        torch.testing.assert_close(logits[0, end - 6] + 0, expected)


def test_the_auxiliary_loss_ignores_padding_and_keeps_its_gradient():
    model, rows = build("mixtral")[0], text_rows()
    alone = [
        model(torch.cat(row)[None], output_router_logits=True).router_logits
        for row in zip(rows.prompts, rows.completions, strict=True)
    ]
    expected = load_balancing_loss_func(tuple(torch.cat(layer) for layer in zip(*alone, strict=True)), 4, 2)
    expected.backward()
    expected_gradients = take_gradients(model)

    aux_loss = grpo_ops.completion_forward(model, **rows.batch(), output_router_logits=True).aux_loss
    aux_loss.backward()
    torch.testing.assert_close(aux_loss, expected)
    assert (take_gradients(model) - expected_gradients).norm() < 1e-4 * expected_gradients.norm()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wrapper", ["lora", "lora without a task", "accelerate", "ddp"])
def test_wrappers(wrapper, compiled, request):
    model, _ = build("llama")
    if wrapper.startswith("lora"):
        model = with_lora(model, task_type="CAUSAL_LM" if wrapper == "lora" else None)
    oracle = copy.deepcopy(model)
    model = grpo_ops.compile(model, strict=True) if compiled else model
    if wrapper == "accelerate":
        request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
        AcceleratorState._reset_state(reset_partial_state=True)  # an earlier trainer may have left bf16 on
        model = Accelerator(cpu=True).prepare(model)
    elif wrapper == "ddp":
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    assert_as_if_alone(model, text_rows(), oracle=oracle)


@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_soft_prompts(config_class):
    model = peft.get_peft_model(build("llama")[0], config_class(task_type="CAUSAL_LM", num_virtual_tokens=3))
    rows, expected = text_rows(), []
    for prompt, completion in zip(rows.prompts, rows.completions, strict=True):
        ids = torch.cat([prompt, completion])[None]
        logits = model(ids, attention_mask=torch.ones_like(ids)).logits[0, -len(completion) - 1 : -1]
        expected.append(logits.log_softmax(-1).gather(-1, completion[:, None])[:, 0])
    torch.testing.assert_close(logprobs_together(model, rows.batch()), torch.cat(expected))


@pytest.mark.parametrize("enabled", ["before lora", "after lora", "and its hook removed"])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "vlm:qwen2_vl"])
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:None of the inputs")
def test_adapters_get_gradients_through_checkpoints(model_type, reentrant, enabled):
    base, inputs = build(model_type)
    oracle = with_lora(copy.deepcopy(base))
    if enabled == "before lora":
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = with_lora(base).train()
    model.load_state_dict(oracle.state_dict())
    if enabled != "before lora":
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if enabled == "and its hook removed":
        model.disable_input_require_grads()
    hooks = dict(model.get_input_embeddings()._forward_hooks)
    assert_as_if_alone(model, rows_for(inputs), oracle=oracle)
    assert model.get_input_embeddings()._forward_hooks == hooks


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_backward_stays_out_of_a_frozen_vision_tower():
    base, inputs = build("vlm:qwen2_vl")
    model, seen = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).train(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    base.model.visual.merger.register_forward_hook(lambda _, args, output: seen.append(output.requires_grad))
    assert logprobs_together(model, rows_for(inputs).batch()).requires_grad
    assert seen == [False]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_adapters_get_gradients_through_reentrant_checkpoints_under_compile_alone():
    base, inputs = build("llama")
    model = with_lora(base).train()
    model(**inputs).logits.log_softmax(-1)[..., 5].sum().backward()
    expected = take_gradients(model)
    grpo_ops.compile(model, strict=True).gradient_checkpointing_enable({"use_reentrant": True})
    logits = model(**inputs).logits
    grpo_ops.selective_log_softmax(logits, torch.full(logits.shape[:-1], 5)).sum().backward()
    assert (take_gradients(model) - expected).norm() < 1e-4 * expected.norm()


def test_the_reference_is_the_disabled_adapter_or_a_second_model():
    reference, rows = build("llama")[0], text_rows()
    policy = with_lora(copy.deepcopy(reference), modules_to_save=["lm_head"])
    with torch.no_grad():
        policy.get_output_embeddings().weight.mul_(3)
        expected = logprobs_alone(reference, rows).float()
        with policy.disable_adapter():
            logits = grpo_ops.completion_forward(policy, **rows.batch()).logits
        # The logits keep the head that they were made with.
        disabled = grpo_ops.selective_log_softmax(logits, rows.batch()["completion_ids"])
        torch.testing.assert_close(disabled[rows.batch()["completion_attention_mask"] != 0], expected)
        torch.testing.assert_close(logprobs_together(reference, rows.batch()), expected)
        assert (logprobs_together(policy, rows.batch()) - expected).abs().max() > 0.05


def test_precision_is_each_models_own():
    model, rows, seen = build("llama")[0], text_rows(), []
    half = copy.deepcopy(model).bfloat16()
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    before = logprobs_together(model, rows.batch())
    assert grpo_ops.completion_forward(half, **rows.batch()).logits.dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert grpo_ops.completion_forward(model, **rows.batch()).logits.dtype == torch.bfloat16
    assert torch.equal(logprobs_together(model, rows.batch()), before)
    assert seen == [torch.float32, torch.bfloat16, torch.float32]
