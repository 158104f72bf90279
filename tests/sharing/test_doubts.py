"""What the probe and the audit find, in known code and in custom code that its user answers for.

`form_taken` also shows that the numbers are then right.
"""

import copy
import dataclasses
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from transformers.integrations.neftune import activate_neftune

import grpo_ops
from grpo_ops.kernels.attention.segments import Attention
from grpo_ops.sharing import attention, forms, probe
from grpo_ops.sharing.running import listening
from tests.sharing.groups import assert_same_step, build, force_boxes, form_taken, grouped_rows, step, trusted
from tests.sharing.test_forms import with_lora
from tests.step.alone import Rows, logprobs_together


def llama(**overrides):
    return build("llama", **overrides)[0]


def positions_run_on(monkeypatch):
    enter = forms._enter_packed

    def faulty(*arguments):
        inputs = enter(*arguments)
        return inputs | {"position_ids": torch.ones_like(inputs["position_ids"]).cumsum(1) - 1}

    monkeypatch.setattr(forms, "_enter_packed", faulty)


def _with_masks(change):
    def inject(monkeypatch):
        def faulty(self, box, query):
            distance = torch.arange(0, box.end)[box.start :, None] - torch.arange(0, box.end)
            return change(distance, box)[None, None]

        force_boxes(monkeypatch)
        monkeypatch.setattr(attention.PackedMask, "_of", faulty)

    return inject


def keys_of_a_sibling(monkeypatch):
    cut = attention._cut

    def faulty(heads, index, shapes):
        parts = cut(heads, index, shapes)
        return [part.roll(1, 0) for part in parts] if len(index) > heads.shape[2] else parts

    force_boxes(monkeypatch)
    monkeypatch.setattr(attention, "_cut", faulty)


def _with_op_arguments(change):
    def inject(monkeypatch):
        op = attention.tree_attention
        monkeypatch.setattr(attention, "tree_attention", lambda *arguments: op(*change(Attention(*arguments))))

    return inject


def paths_shifted(given):
    return given._replace(segments=dataclasses.replace(given.segments, paths=given.segments.paths.roll(1)))


FAULTS = {
    "positions run on": positions_run_on,
    "keys of a sibling": keys_of_a_sibling,
    "causal from the upper left": _with_masks(lambda distance, box: distance >= box.start),
    "the prefix is lost": _with_masks(lambda distance, box: (distance >= 0) & (distance[:1] <= 0)),
    "one key ahead": _with_masks(lambda distance, box: distance >= -1),
    "the window is lost": _with_masks(lambda distance, box: distance >= 0),
    "the op's paths are shifted": _with_op_arguments(paths_shifted),
    "the op's window is lost": _with_op_arguments(lambda given: given._replace(window=None)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_probe_catches_a_fault_in_the_packed_form(fault, dtype, monkeypatch, recwarn):
    model = build("mistral" if "window" in fault else "llama", initializer_range=0.1)[0].to(dtype)
    assert "packed" in str(grpo_ops.explain(copy.deepcopy(model))).splitlines()[-1].split(",")[0]
    FAULTS[fault](monkeypatch)
    assert step(model, grouped_rows().batch())[2].form == "token-wise"
    assert not recwarn.list, "the audit caught it, and not the probe"


class Capped(nn.Module):
    """A mixture of experts that drops what an expert gets beyond its capacity."""

    def __init__(self, capacity):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 2), nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        self.capacity = capacity

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        choice, result = self.router(tokens).argmax(-1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            is_chosen = choice == number
            rows = (is_chosen & (is_chosen.cumsum(0) <= self.capacity)).nonzero()[:, 0]
            result = result.index_add(0, rows, expert(tokens[rows]))
        return result.view_as(hidden)


class Then(nn.Module):
    def __init__(self, block, function):
        super().__init__()
        self.block, self.function = block, function
        self.register_buffer("count", torch.zeros(()))

    def forward(self, hidden):
        return self.function(self, self.block(hidden))


def with_mlp(make):
    model = llama()
    model.model.layers[0].mlp = make(model.model.layers[0].mlp)
    return trusted(model)


def then(function):
    return with_mlp(lambda mlp: Then(mlp, function))


def counting(module, hidden):
    module.count += hidden.shape[:2].numel()
    return hidden


def with_neftune():
    model = llama().train()
    activate_neftune(model, 5.0)
    return model


MODELS = {
    "dropout": (lambda: llama(attention_dropout=0.1).train(), "plain", "draws random numbers"),
    "an adapter's dropout": (lambda: with_lora(llama(), lora_dropout=0.1).train(), "plain", "draws random numbers"),
    "dropout in evaluation": (lambda: llama(attention_dropout=0.1), "packed", None),
    "NEFTune": (with_neftune, "plain", "draws random numbers"),
    "a noisy router": (lambda: build("mixtral", router_jitter_noise=0.1)[0].train(), "plain", "draws random numbers"),
    "activated LoRA": (
        lambda: with_lora(
            llama(), alora_invocation_tokens=grouped_rows().prompts[0][5:7].tolist(), task_type="CAUSAL_LM"
        ),
        "plain",
        "hook|variant",
    ),
    "a capacity by counting": (lambda: with_mlp(lambda _: Capped(40)), "plain", "calls cumsum"),
    "a mean over rows": (lambda: then(lambda _, x: x + 0.1 * x.mean(0)), "plain", "other rows"),
    "a look ahead": (lambda: then(lambda _, x: x + 0.1 * x[:, -1:]), "plain", "tokens after it"),
    "a shift": (lambda: then(lambda _, x: x + nn.functional.pad(x, (0, 0, 1, -1))), "token-wise", "outside attention"),
    "a count of tokens": (lambda: then(counting), "token-wise", "keeps what it is given"),
    "scales from a far column": (
        lambda: build("llama4_text", floor_scale=32, layer_types=["full_attention"] * 2)[0],
        "token-wise",
        "along the row",
    ),
    "positions that start at 2": (lambda: build("roberta")[0], "token-wise", "count from 0"),
}


@pytest.mark.parametrize("name", MODELS)
def test_doubt_means_the_next_safer_form(name, recwarn):
    make, form, why = MODELS[name]
    outcome = form_taken(make(), grouped_rows(scale=1 if "LoRA" in name else 2))
    assert outcome.form == form
    assert outcome.why is None if why is None else any(part in outcome.why for part in why.split("|"))
    told = [str(each.message) for each in recwarn if "grpo_ops" in str(each.message)]
    assert [outcome.why in each for each in told] == [True] * (form == "plain")


def test_a_shift_of_values_that_are_still_zero():
    model = then(lambda module, x: x + nn.functional.pad(module.gain * x, (0, 0, 1, -1)))
    gain = model.model.layers[0].mlp.gain = nn.Parameter(torch.zeros(64))
    assert form_taken(model).form == "token-wise"
    nn.init.constant_(gain, 0.5)
    assert form_taken(model).form == "token-wise"


@pytest.mark.parametrize("is_training", [False, True])
def test_the_probe_lets_the_model_take_its_own_gradients(is_training):
    slopes = []

    def stepping(_, hidden):
        slopes.append(torch.func.grad(lambda gain: (gain * 3).sum())(torch.ones(())).item())
        return hidden

    step(then(stepping).train(is_training), grouped_rows().batch())
    assert len(slopes) > 2
    assert set(slopes) == {3}


def test_a_model_that_turns_gradients_on_in_evaluation():
    def with_slope(_, hidden):
        with torch.enable_grad():
            given = hidden.detach().requires_grad_()
            return hidden + torch.autograd.grad(given.sin(), given, torch.ones_like(given))[0]

    assert form_taken(then(with_slope).eval()).form == "packed"


def test_the_probe_restores_flags_dicts_and_long_buffers():
    def noting(module, hidden):
        module.stats["calls"] = module.stats.get("calls", 0) + 1
        module.long[0] += 1
        module.count.data += 1
        if not module.is_ready:
            module.is_ready, module.first = True, tuple(hidden.shape)
        return hidden

    model = then(noting)
    block = model.model.layers[0].mlp
    block.stats, block.is_ready, block.first = {}, False, None
    block.register_buffer("long", torch.zeros(2**21))
    step(model, grouped_rows().batch())
    assert (block.stats, block.long[0], block.count, block.first) == ({"calls": 1}, 1, 1, (8, 19, 64))


def test_a_window_longer_than_the_probe_s_rows():
    model, _ = build("mistral", sliding_window=20, initializer_range=0.1)
    assert form_taken(model, grouped_rows(scale=4)).form == "packed"


def in_a_long_row(_, hidden):
    """Nothing that the probe's rows reach, or that it watches for."""
    return 30 * hidden if hidden.shape[1] > 128 else hidden


def test_the_audit_catches_what_begins_after_the_probe_s_rows():
    model, batch = then(in_a_long_row), grouped_rows(scale=4).batch()
    expected = step(grpo_ops.compile(copy.deepcopy(model), share_prefixes=False), batch)
    with pytest.warns(UserWarning, match="differed from its plain forward pass") as caught:
        assert_same_step(step(model, batch), expected)
    assert len(caught) == 1
    assert_same_step(again := step(model, batch), expected)
    assert again[2].form == "plain"
    assert "differed" in again[2].why
    assert "differed" in step(model.train(), grouped_rows().batch())[2].why
    model.model.layers[0].mlp = model.model.layers[0].mlp.block
    assert form_taken(model).form == "packed"


@pytest.mark.parametrize("grows", [False, True])
def test_a_failed_audit_ends_when_the_model_changes_its_own_modules(grows):
    def remaking(module, hidden):
        long_calls.append(hidden.shape[1] > 128)
        assert sum(long_calls) < 9
        module.add_module(f"spare_{len(long_calls) * grows}", nn.Tanh())
        return in_a_long_row(module, hidden)

    model, batch, long_calls = then(remaking), grouped_rows(scale=4).batch(), []
    expected = step(grpo_ops.compile(model, share_prefixes=False), batch)
    with pytest.warns(UserWarning, match="differed from its plain forward pass") as caught:
        assert_same_step(step(trusted(model), batch), expected)
    assert len(caught) == 1


def test_the_audit_is_due_when_the_packed_row_grows():
    model, rows = then(in_a_long_row), grouped_rows(scale=4)
    assert form_taken(model, Rows(rows.prompts[:1] * 2, rows.completions[:1] * 2)).form == "packed"
    with pytest.warns(UserWarning, match="differed from its plain forward pass"):
        assert form_taken(model, rows).form == "plain"


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_hook_inside_sees_the_ordinary_batch(kind):
    model, shapes = llama(), []
    hook = getattr(model.model.layers[0].mlp.up_proj, f"register_{kind}_hook")
    with hook(lambda _, inputs, *__: shapes.append(inputs[0].shape[:2])):
        assert "on model.layers.0.mlp.up_proj, is custom code" in step(model, grouped_rows().batch())[2].why
    assert shapes == [(8, 19)]
    assert form_taken(model).form == "packed"


@pytest.mark.parametrize("name", ["output_attentions", "use_cache", "unheard_of"])
def test_other_inputs_take_the_plain_path(name):
    value = torch.randint(150, (8, 19)) if name == "unheard_of" else True
    outcome = form_taken(llama(attn_implementation="eager"), **{name: value})
    assert outcome.form == "plain"
    assert name in outcome.why


def test_rows_with_different_adapters():
    model = with_lora(llama()).eval()
    names, batch = ["default", "__base__"] * 4, grouped_rows().batch()
    with torch.no_grad():
        shared, plain = (
            logprobs_together(grpo_ops.compile(model, share_prefixes=share), batch, adapter_names=names)
            for share in (None, False)
        )
    assert torch.equal(shared, plain)


def test_the_probe_leaves_no_trace():
    results = []
    for model in (then(counting), llama(attention_dropout=0.5).train()):
        for share in (False, True):
            twin = grpo_ops.compile(copy.deepcopy(model), share_prefixes=share)
            torch.manual_seed(0)
            step(twin, grouped_rows().batch())
            results.append([torch.rand(()).item(), *(each.tolist() for each in twin.buffers())])
        assert results[-1] == results[-2]


def test_cached_parametrisations_keep_their_gradients():
    model = llama()
    nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.up_proj)
    plain = grpo_ops.compile(copy.deepcopy(model), share_prefixes=False)
    for scale in (1, 2):  # the first call is probed, and the second audited
        batch = grouped_rows(scale=scale).batch()
        with nn.utils.parametrize.cached():
            ours = step(model, batch)
        assert ours[2].form == "packed"
        assert_same_step(ours, step(plain, batch))


def test_the_caller_s_saved_tensor_hooks_see_only_the_real_call():
    model, counts = llama().train(), []
    model.gradient_checkpointing_enable({"use_reentrant": True})
    for _ in range(2):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each, saved=saved: saved.append(1) or each, lambda x: x):
            grpo_ops.completion_forward(model, **grouped_rows().batch())
        counts.append(len(saved))
    assert counts[0] == counts[1] > 0


def test_a_first_call_under_torch_func():
    model, batch = llama(attn_implementation="eager").train(), grouped_rows().batch()

    def total(gain):
        hidden = grpo_ops.completion_forward(model, **batch, output_hidden_states=True).hidden_states[-1]
        return (gain * hidden[:, 3]).sum()  # no row has padding there

    with listening() as outcomes:
        ours = torch.func.grad(total)(torch.ones(64))
    assert [each.form for each in outcomes] == ["packed"]
    grpo_ops.compile(model, share_prefixes=False)
    gain = torch.ones(64, requires_grad=True)
    torch.testing.assert_close(ours, torch.autograd.grad(total(gain), gain)[0])


def test_a_profiler_sees_only_the_real_call():
    model, counts = llama(), []
    for _ in range(2):
        with torch.profiler.profile(acc_events=True) as profiler:
            grpo_ops.completion_forward(model, **grouped_rows().batch())
        counts.append(sum(event.name == "aten::silu" for event in profiler.events()))
    assert counts[0] == counts[1] > 0


def test_a_cut_that_returns_nothing():
    def cutting(_, hidden):
        """As FSDP2 copies out the weights that it has gathered."""
        halves = [torch.empty_like(hidden), torch.empty_like(hidden)]
        torch.split_with_sizes_copy(hidden.detach().repeat(1, 1, 2), [64, 64], -1, out=halves)
        return hidden + halves[1].tanh()

    assert form_taken(then(cutting)).form == "packed"


def test_buffers_that_the_first_call_resizes():
    def observing(module, hidden):
        """As the observers of quantisation-aware training do."""
        if not module.count.numel():
            module.count.resize_(64).copy_(torch.linspace(0.5, 1.5, 64))
        return hidden * module.count

    model, batch = then(observing), grouped_rows().batch()
    model.model.layers[0].mlp.count = torch.empty(0)
    expected = step(grpo_ops.compile(copy.deepcopy(model), share_prefixes=False), batch)
    assert_same_step(ours := step(model, batch), expected)
    assert ours[2].form == "packed"


@pytest.mark.parametrize("key", ["device", "dtype"])
def test_a_table_that_is_built_for_each(key):
    def scaling(module, hidden):
        if module.key != getattr(hidden, key):
            module.key, module.table = getattr(hidden, key), torch.linspace(0.5, 1.5, 64)
        return hidden * module.table

    model = then(scaling)
    model.model.layers[0].mlp.key = model.model.layers[0].mlp.table = None
    assert step(model, grouped_rows().batch())[2].form == "packed"


def test_adapters_that_take_turns_are_probed_once(monkeypatch):
    real, runs, model, batch = probe.probe, [], with_lora(llama()), grouped_rows().batch()
    monkeypatch.setattr(probe, "probe", lambda *args, **kwargs: runs.append(1) or real(*args, **kwargs))
    for name in "wxyz":
        model.add_adapter(name, model.peft_config["default"])
    for name, is_training in [*itertools.product(model.peft_config, (True, False))] * 2:
        model.set_adapter(name)
        grpo_ops.completion_forward(model.train(is_training), **batch)
    assert len(runs) == 10


def test_a_mixture_of_experts_on_one_distinct_token():
    model, prompts, tokens = build("mixtral")[0], torch.full((4, 1), 20), torch.zeros(4, 2, dtype=torch.long)
    inputs = dict(completion_attention_mask=tokens, output_router_logits=True)
    shared, plain = (
        grpo_ops.completion_forward(grpo_ops.compile(model, share_prefixes=share), prompts, tokens, **inputs).aux_loss
        for share in (None, False)
    )
    torch.testing.assert_close(shared, plain)


def test_the_probe_runs_again_when_the_model_changes_and_only_then(monkeypatch):
    real, runs, model, batch = probe.probe, [], trusted(llama()), grouped_rows().batch()
    monkeypatch.setattr(probe, "probe", lambda *args, **kwargs: runs.append(1) or real(*args, **kwargs))
    changes = [
        lambda: None,
        lambda: model.set_attn_implementation("eager"),
        lambda: with_lora(model),
        lambda: model.train(),
        lambda: setattr(model.model.layers[1], "mlp", Then(model.model.layers[1].mlp, lambda _, x: x)),
        lambda: model.double(),
        lambda: setattr(model.config, "sliding_window", 4),
        lambda: setattr(model.model.layers[0].self_attn, "attention_dropout", 0.1),
    ]
    for count, change in enumerate(changes, 1):
        change()
        with listening() as outcomes:
            for _ in range(2):
                grpo_ops.completion_forward(model, **batch)
        assert len(runs) == count
    assert outcomes[-1].form == "plain"


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("model_type", ["llama", "lfm2", "bloom", "gemma4_text"])
def test_nothing_keeps_a_model_alive(model_type, reentrant):
    model = build(model_type)[0].train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.no_grad(), listening() as outcomes:
        grpo_ops.completion_forward(model, **grouped_rows().batch())
    assert outcomes[-1].form != "plain"
    step(model, grouped_rows().batch())
    references = [weakref.ref(each) for each in (model.get_input_embeddings(), *model.parameters())]
    del model
    gc.collect()
    assert not [each for each in references if each() is not None]
