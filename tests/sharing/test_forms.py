"""Both forms give the plain batch's numbers, with whatever a model is trained with."""

import copy
import functools
import pickle
import threading

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import grpo_ops
from grpo_ops.model.compile import _decoder_blocks
from grpo_ops.sharing.running import listening
from tests import tiny_models
from tests.sharing.groups import assert_same_step, build, force_boxes, form_taken, grouped_rows, rows_with_images, step
from tests.step.alone import Rows, assert_as_if_alone, logprobs_together, take_gradients, text_rows

FORMS = {"mistral": "packed", "lfm2": "token-wise"}
each_form = pytest.mark.parametrize("model_type", FORMS)


def with_lora(model, **settings):
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **settings})
    return peft.get_peft_model(model, config)


@each_form
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_row_is_as_if_alone(model_type, attention):
    model, _ = build(model_type, attn_implementation=attention)
    with listening() as outcomes:
        assert_as_if_alone(model, grouped_rows(scale=5))
    assert [each.form for each in outcomes] == [FORMS[model_type]]


@each_form
@pytest.mark.parametrize("rows", [grouped_rows(), text_rows()], ids=["groups", "only padding"])
def test_linear_layers_run_on_the_distinct_tokens_alone(model_type, rows):
    (model, _), batch, flops = build(model_type), rows.batch(), {}
    whole = [torch.cat(pair).tolist() for pair in zip(rows.prompts, rows.completions, strict=True)]
    distinct = len({tuple(row[: at + 1]) for row in whole for at in range(len(row))})
    for share in (None, False):
        with FlopCounterMode(display=False) as counter:
            grpo_ops.completion_forward(grpo_ops.compile(model, share_prefixes=share), **batch)
        flops[share] = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert flops[None] * len(whole) * max(map(len, whole)) == flops[False] * distinct


@each_form
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_adapters(model_type, settings):
    model = with_lora(build(model_type)[0], **settings).train()
    assert form_taken(model).form == FORMS[model_type]
    with model.disable_adapter(), torch.no_grad():
        shared = logprobs_together(model, grouped_rows().batch())
        plain = logprobs_together(grpo_ops.compile(model, share_prefixes=False), grouped_rows().batch())
    torch.testing.assert_close(shared, plain, rtol=0, atol=2e-5)


@pytest.mark.slow
@each_form
@pytest.mark.parametrize("kind", ["bitsandbytes", "torchao"])
def test_quantised_layers(model_type, kind, tmp_path):
    model, _ = build(model_type)
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model.model, Int8WeightOnlyConfig())
    else:
        model.save_pretrained(tmp_path)
        config = transformers.BitsAndBytesConfig(load_in_4bit=True)
        model = with_lora(type(model).from_pretrained(tmp_path, quantization_config=config, device_map="cpu")).train()
    assert form_taken(model).form == FORMS[model_type]


@each_form
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whose", ["transformers", "torch"])
def test_checkpoints(model_type, reentrant, whose):
    model, _ = build(model_type)
    if whose == "torch":
        kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
        wrap = functools.partial(checkpoint_wrapper, checkpoint_impl=kind)
        blocks = [each.mlp if reentrant and model_type == "mistral" else each for each in model.model.layers]
        blocks = [each.feed_forward for each in blocks] if reentrant and model_type == "lfm2" else blocks
        apply_activation_checkpointing(model, wrap, lambda module: module in blocks)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert form_taken(model.train()).form == FORMS[model_type]


@each_form
def test_a_selective_checkpoint(model_type):
    model, _ = build(model_type)
    saved = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.add.Tensor, torch.ops.aten.mm.default]
    )
    wrap = functools.partial(checkpoint_wrapper, context_fn=saved)
    apply_activation_checkpointing(model, wrap, set(model.model.layers).__contains__)
    assert form_taken(model.train()).form == FORMS[model_type]


@each_form
def test_two_trees_before_one_backward_pass(model_type):
    model, _ = build(model_type)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    results = []
    for share in (False, None):
        grpo_ops.compile(model, share_prefixes=share)
        logprobs = torch.cat([logprobs_together(model, grouped_rows(seed, seed).batch()) for seed in (1, 2)])
        logprobs.square().sum().backward()
        results.append((logprobs.detach(), take_gradients(model)))
    assert_same_step(*results)


@pytest.mark.slow
@each_form
def test_trunk_backend_does_not_compile_again_for_each_tree(model_type):
    (model, _), graphs, counts = build(model_type), [], []
    plain = grpo_ops.compile(copy.deepcopy(model), share_prefixes=False)
    torch.compiler.reset()
    grpo_ops.compile(model, trunk_backend=lambda graph, _: graphs.append(graph) or graph)
    for scale in range(1, 6):
        batch = grouped_rows(scale, scale).batch()
        assert_same_step(ours := step(model, batch), step(plain, batch))
        assert ours[2].form == FORMS[model_type]
        counts.append(len(graphs))
    assert 0 < counts[2] == counts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "blocks"])
@pytest.mark.parametrize(
    ("model_type", "attention", "form"),
    [("mistral", "sdpa", "packed"), ("gpt2", "sdpa", "packed"), ("mistral", "eager", "token-wise")],
)
def test_the_user_s_own_torch_compile_keeps_its_graphs_whole(what, model_type, attention, form):
    model, graphs, counts = build(model_type, attn_implementation=attention)[0].train(), [], []
    if model_type == "gpt2":  # Dynamo cannot checkpoint a layer that has a place for a hub kernel, as Mistral's has
        model.gradient_checkpointing_enable({"use_reentrant": False})
    plain = grpo_ops.compile(copy.deepcopy(model), share_prefixes=False)

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    for block in _decoder_blocks(model, backend) if what == "blocks" else ():
        block.compile(backend=backend, fullgraph=True)
    compiled = torch.compile(model, backend=backend) if what == "model" else model
    for scale in (1, 2, 3):
        batch = grouped_rows(scale, scale).batch()
        assert_same_step(ours := step(compiled, batch), step(plain, batch))
        assert ours[2].form == form
        counts.append(len(graphs))
    assert counts[1] == counts[2]
    if form == "packed":
        assert any("tree_attention" in graph and ".mlp." in graph.replace("_modules_", ".") for graph in graphs)
    else:
        assert "torch.compile" in ours[2].why


@pytest.mark.parametrize("in_boxes", [False, True])
def test_flash_attention_with_its_window(in_boxes, monkeypatch):
    """transformers' own code, down to a dense stand-in for the kernel, which is causal from the lower right."""
    from transformers import modeling_flash_attention_utils as flash

    def kernel(query, key, value, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
        distance = columns[key.shape[1] - query.shape[1] : key.shape[1], None] - columns[: key.shape[1]]
        mask = (distance >= 0) & (distance <= window_size[0] if window_size[0] >= 0 else causal)
        operands = (each.transpose(1, 2) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*operands, mask, scale=softmax_scale).transpose(1, 2)

    columns = torch.arange(1000)
    for name in ("_flash_fn", "_flash_varlen_fn"):
        monkeypatch.setattr(flash, name, kernel)
    monkeypatch.setattr(flash, "_process_flash_kwargs_fn", flash._lazy_define_process_function(kernel))
    monkeypatch.setattr(flash, "_loaded_implementation", "flash_attention_2")
    if in_boxes:
        force_boxes(monkeypatch)
    model, _ = build("mistral")
    oracle = copy.deepcopy(model)
    model.config._attn_implementation_internal = "flash_attention_2"
    with listening() as outcomes:
        assert_as_if_alone(model, grouped_rows(scale=8), oracle=oracle)
    assert (outcomes[0].form, bool(outcomes[0].why_boxes)) == ("packed", in_boxes)


@pytest.mark.parametrize(("model_type", "form"), [("mixtral", "packed"), ("jamba", "token-wise")])
def test_a_balancing_loss_counts_a_prompt_once_for_each_row(model_type, form):
    (model, _), batch, results = build(model_type), grouped_rows().batch(), []
    for share in (False, None):
        grpo_ops.compile(model, share_prefixes=share)
        with listening() as outcomes:
            loss = grpo_ops.completion_forward(model, **batch, output_router_logits=True).aux_loss
        loss.backward()
        results.append((loss.detach(), take_gradients(model)))
    assert_same_step(*results)
    assert outcomes[0].form == form


@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize("model_type", [*FORMS, "gemma3n_text"])  # the last has several streams
def test_hidden_states_keep_their_shapes_and_values(model_type):
    (model, _), batch = build(model_type), grouped_rows().batch()
    lengths = batch["prompt_attention_mask"].sum(1) + batch["completion_attention_mask"].sum(1)
    plain, shared = (
        grpo_ops.completion_forward(
            grpo_ops.compile(model, share_prefixes=share), **batch, output_hidden_states=True
        ).hidden_states
        for share in (False, None)
    )
    is_live = torch.arange(lengths.max()) < lengths[:, None]
    for ours, theirs in zip(shared, plain, strict=True):
        torch.testing.assert_close(ours[..., is_live, :], theirs[..., is_live, :])


@each_form
def test_aligned_hidden_states_are_those_that_predict_each_completion_token(model_type):
    (model, _), rows = build(model_type), grouped_rows()
    output = grpo_ops.completion_forward(model, **rows.batch(), output_hidden_states=True, align=["hidden_states"])
    for ours, prompt, completion in zip(output.hidden_states[-1], rows.prompts, rows.completions, strict=True):
        alone = model(torch.cat([prompt, completion])[None], output_hidden_states=True).hidden_states[-1][0]
        torch.testing.assert_close(ours[: len(completion)], alone[len(prompt) - 1 : -1])


@pytest.mark.parametrize("model_type", ["vlm:llava", "vlm:qwen3_vl"])
def test_equal_ids_are_shared_only_where_the_images_are_equal(model_type):
    model, inputs = build(model_type)
    rows = rows_with_images(inputs)
    outcome = form_taken(model, rows)
    assert (outcome.form, outcome.distinct) == ("token-wise", 2 * 12 + sum(map(len, rows.completions)))


def test_a_projector_that_starts_at_zero_gets_each_image_s_gradient():
    model, inputs = tiny_models.build("vlm:gemma3")
    assert not model.model.multi_modal_projector.mm_input_projection_weight.any()
    assert form_taken(model, rows_with_images(inputs)).form == "plain"


@each_form
def test_in_bf16_a_row_s_numbers_do_not_depend_on_the_tree(model_type):
    model, rows = build(model_type, initializer_range=0.2)[0].bfloat16(), grouped_rows(scale=7)
    with listening() as outcomes, torch.no_grad():
        together = logprobs_together(model, rows.batch())
        apart = torch.cat([logprobs_together(model, rows.batch(part)) for part in (slice(4), slice(4, 8))])
    assert {each.form for each in outcomes} == {FORMS[model_type]}
    assert (together - apart).abs().median() == 0


@each_form
def test_under_autocast_the_first_step_has_all_its_gradients(model_type):
    model, _ = build(model_type)
    with torch.autocast("cpu", torch.bfloat16), listening() as outcomes:
        logprobs_together(model, grouped_rows().batch()).sum().backward()
    assert outcomes[0].form == FORMS[model_type]
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_rows_without_tokens():
    rows, empty = grouped_rows(), torch.zeros(0, dtype=torch.long)
    assert form_taken(build("llama")[0], Rows([empty, *rows.prompts], [empty, *rows.completions])).form == "packed"


@each_form
def test_threads_share_a_model_and_leave_it_as_it_was(model_type):
    (model, _), results = build(model_type), {}
    stored = len(pickle.dumps(model))

    def work(seed):
        with torch.no_grad():
            results[seed] = [logprobs_together(model, grouped_rows(seed, seed).batch()) for _ in range(4)]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in (1, 2, 3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert not any("forward" in vars(module) for module in model.modules())
    assert len(pickle.dumps(model)) == stored
    for seed in (1, 2, 3):
        expected = logprobs_together(grpo_ops.compile(model, share_prefixes=False), grouped_rows(seed, seed).batch())
        torch.testing.assert_close(torch.stack(results[seed]), expected.expand(4, -1), rtol=0, atol=2e-5)
