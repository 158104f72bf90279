"""Which models' attention the op serves, what it keeps, and what a GPU would do to the probe and the audit."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import masking_utils
from transformers.integrations import flash_attention, flex_attention, sdpa_attention

import grpo_ops
from grpo_ops.sharing import attention, probe, tree
from grpo_ops.step import forward
from profiling.sharing import kept_for_backward
from tests.sharing.groups import assert_same_step, build, form_taken, grouped_rows, step, trusted
from tests.sharing.test_doubts import then
from tests.step.alone import logprobs_alone, logprobs_together


def with_masks(monkeypatch, **overlay):
    create = functools.partial(masking_utils.create_causal_mask, **overlay)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "create_causal_mask", create)


@pytest.mark.parametrize(
    ("model_type", "settings", "why"),
    [
        ("llama", dict(num_key_value_heads=1), None),
        ("mistral", dict(sliding_window=20), None),
        ("granite", dict(attention_multiplier=3.0), None),
        ("deepseek_v3", {}, None),  # its values are smaller than its keys
        ("llama", dict(attn_implementation="eager"), "eager_attention_forward"),
        ("gemma2", dict(attn_logit_softcapping=0.5, attn_implementation="eager"), "eager_attention_forward"),
        ("gpt_oss", {}, "eager_attention_forward"),  # sinks
    ],
)
def test_who_takes_the_op(model_type, settings, why):
    outcome = form_taken(build(model_type, initializer_range=0.1, **settings)[0], grouped_rows(scale=3))
    assert outcome.form == "packed"
    assert outcome.why_boxes is None if why is None else why in outcome.describe()


def test_a_mask_that_differs_only_in_long_rows_keeps_boxes(monkeypatch):
    model = trusted(build("llama", initializer_range=0.1)[0])
    with_masks(monkeypatch, and_mask_function=lambda row, head, query, key: (query < 30) | (key % 3 > 0))
    assert "neither causal nor" in form_taken(model, grouped_rows(scale=3)).why_boxes


def sharper(attend, place):
    """By so little that neither the probe nor the audit would notice if it were left out."""

    @functools.wraps(attend)
    def patched(*args, **kwargs):
        return attend(*args[:place], args[place] * 1.004, *args[place + 1 :], **kwargs)

    return patched


@pytest.mark.parametrize("where", ["registry", "registry and module", "torch", "mask"])
def test_patched_attention_is_called(where, monkeypatch):
    if where == "torch":
        monkeypatch.setattr(F, "scaled_dot_product_attention", sharper(F.scaled_dot_product_attention, 0))
    elif where == "mask":
        overlay = lambda window: lambda row, head, query, key: (key > query - window) | (key == 0)  # noqa: E731
        monkeypatch.setattr(masking_utils, "sliding_window_overlay", overlay)
    else:
        patched = sharper(sdpa_attention.sdpa_attention_forward, 1)
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", patched)
        if "module" in where:
            monkeypatch.setattr(sdpa_attention, "sdpa_attention_forward", patched)
    model, rows = build("mistral", sliding_window=20, initializer_range=0.1)[0], grouped_rows(scale=3)
    assert "custom code" in form_taken(model, rows).why
    assert form_taken(trusted(model), rows).why_boxes


def test_flash_attention_is_not_stock_if_its_kernel_is_patched(monkeypatch):
    assert attention.stock_attention().keys() == {"sdpa", "flash", "flex"}
    monkeypatch.setattr(
        flash_attention, "_flash_attention_forward", sharper(flash_attention._flash_attention_forward, 0)
    )
    assert attention.stock_attention().keys() == {"sdpa", "flex"}


def test_changes_after_the_first_call(monkeypatch):
    model = trusted(build("llama", initializer_range=0.1)[0])
    assert form_taken(model).why_boxes is None
    with monkeypatch.context() as patches:
        with_masks(patches, and_mask_function=lambda row, head, query, key: (key == query) | (key % 3 > 0))
        assert form_taken(model).why_boxes


def test_the_probe_restores_what_a_container_holds():
    def counting(_, hidden):
        model.model.layers.calls += 1
        return hidden

    model = then(counting)
    model.model.layers.calls = 0
    step(model, grouped_rows().batch())
    assert model.model.layers.calls == 1


@pytest.mark.parametrize("option", [dict(softcap=2.0), dict(s_aux=torch.zeros(4)), dict(sliding_window=3)], ids=str)
def test_an_option_of_flash_attention_that_the_mask_does_not_show_keeps_boxes(option):
    packing = attention.Packing(tree.Tree.given([0], [5], torch.zeros(1, 5)))
    mask = attention.PackedMask(
        packing, masking_utils.flash_attention_mask, mask_function=masking_utils.causal_mask_function
    )
    why_not = functools.partial(
        attention._why_not_the_op, flash_attention.flash_attention_forward, None, [torch.zeros(1)], mask, ()
    )
    assert why_not({"scaling": 0.3, "dropout": 0.0, "softcap": None}) is None
    assert why_not(option)


@pytest.mark.parametrize(("prompt", "completion"), [(2048, 128), (1024, 512)])
def test_a_group_keeps_what_one_row_of_its_distinct_tokens_does(prompt, completion):
    model = build("llama", num_key_value_heads=2, num_hidden_layers=8)[0].train()
    group, row = kept_for_backward(model, prompt, completion)
    assert group <= 1.1 * row


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_the_op_and_is_audited_compiled(monkeypatch):
    def noting(query, *args, **kwargs):
        stances[query.shape[2]] = torch._dynamo.eval_frame._stance.stance
        with torch.compiler.set_stance("force_eager"):  # compiling it for a CPU takes a minute
            return flex_attention.flex_attention(query, *args, **kwargs)

    stances, rows = {}, grouped_rows(scale=2)
    model = build("mistral", num_key_value_heads=2)[0]
    expected = logprobs_alone(model, rows)
    create = masking_utils.create_block_mask
    monkeypatch.setattr(masking_utils, "create_block_mask", lambda _compile, **settings: create(**settings))
    monkeypatch.setattr(flex_attention, "WrappedFlexAttention", lambda training: lambda: noting)
    model.set_attn_implementation("flex_attention")
    logprobs, _, outcome = step(trusted(model), rows.batch())
    assert (outcome.form, outcome.why_boxes) == ("packed", None)
    torch.testing.assert_close(logprobs.double(), expected, rtol=0, atol=2e-5)
    assert stances.pop(38) == "default"
    assert set(stances.values()) == {"force_eager"}


def test_results_that_vary_from_run_to_run_are_taken_for_noise(monkeypatch):
    """As where experts' results are summed by atomics. Within one run, equal rows may well agree."""

    def wobbling(_, hidden):
        return hidden * (1 + 4e-3 * torch.randn(64, generator=generator))

    generator, batch = torch.Generator().manual_seed(0), grouped_rows().batch()
    assert step(then(wobbling), batch)[2].form == "plain"
    monkeypatch.setattr(probe, "_REPEATS_ON_CPU", probe._REPEATS_ON_DEVICE)
    assert step(then(wobbling), batch)[2].form == "packed"
    shifting = then(lambda _, x: wobbling(_, x + torch.nn.functional.pad(x, (0, 0, 1, -1))))
    assert "outside attention" in step(shifting, batch)[2].why
    drifting = then(lambda _, x: x * (1 + torch.randn(64, generator=generator)))
    assert "vary from run to run" in step(drifting, batch)[2].why


def test_hub_kernels_that_replace_forward_with_each_mode():
    """transformers sets a kernel's `forward` on each known module, and does so again in `train` and `eval`."""

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(_, values):
            return torch.from_numpy(values.detach().numpy() * 2)  # as opaque as a kernel

        @staticmethod
        def backward(_, gradient):
            return gradient * 2

    def for_training(self, hidden):
        return Doubling.apply(type(self).forward(self, hidden))

    def for_inference(self, hidden):
        return type(self).forward(self, hidden) * 2

    model, batch = trusted(build("llama")[0]), grouped_rows().batch()
    for kernel in (for_training, for_inference, for_training):
        norms = [module for module in model.train(kernel is for_training).modules() if "Norm" in type(module).__name__]
        for module in norms:
            module.forward = types.MethodType(kernel, module)
        expected = step(grpo_ops.compile(copy.deepcopy(model), share_prefixes=False), batch)
        assert_same_step(ours := step(model, batch), expected)
        assert (ours[2].form, ours[2].why_boxes) == ("packed", None)
        assert {module.forward.__func__ for module in norms} == {kernel}


@pytest.mark.parametrize(
    ("capability", "dtype", "keeps"), [(9, "bfloat16", False), (9, "float32", True), (7, "float16", True)]
)
def test_the_plain_batch_keeps_its_mask_where_there_is_no_flash(capability, dtype, keeps, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    assert forward._needs_mask(build("llama")[0].to(getattr(torch, dtype)), {}, torch.device("cuda", 0)) == keeps


def test_a_tangent_is_refused_and_not_dropped():
    model, batch = build("llama")[0], grouped_rows().batch()
    logprobs_together(model, batch)
    projection = model.model.layers[0].self_attn.q_proj
    weight = projection._parameters.pop("weight").detach()
    with torch.autograd.forward_ad.dual_level():
        projection._buffers["weight"] = torch.autograd.forward_ad.make_dual(weight, torch.ones_like(weight))
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            grpo_ops.completion_forward(model, **batch)
