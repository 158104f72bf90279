"""By default, a trunk with custom code gives the unmodified model's numbers and state, and is never run on trial."""

import collections
import copy
import functools
import importlib.util
import random
import sys
import types
from unittest import mock

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import grpo_ops
from grpo_ops.sharing import probe
from grpo_ops.sharing.running import listening
from tests.sharing.groups import build, form_taken, grouped_rows, step, trusted
from tests.sharing.test_forms import with_lora
from tests.step.alone import take_gradients

pytestmark = pytest.mark.filterwarnings("ignore:grpo_ops. this")
PROMPT, COMPLETION = 40, 6


class WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(_, hidden, loss):
        return hidden.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient, torch.ones(())


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, loads):
        context.loads = loads
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        context.loads += gradient.shape[:2].numel()
        return gradient, None


class Custom(nn.Module):
    """Each method is a thing that people do to hidden states within a trunk."""

    def __init__(self, kind, is_on=True):
        super().__init__()
        self.kind, self.is_on, self.routes = kind, is_on, None
        self.bias = nn.Parameter(torch.zeros(64), requires_grad=False)
        self.register_buffer("loads", torch.zeros(()))
        self.register_buffer("strength", torch.tensor(float(is_on)))
        self.queue = collections.deque(torch.rand(8))

    def switch_on(self):
        self.is_on = True
        self.strength.fill_(1)

    def state(self):
        return [self.bias.tolist(), self.loads.item(), len(self.queue), getattr(self.routes, "shape", None)]

    def forward(self, hidden):
        return getattr(self, self.kind)(hidden) if self.is_on or self.kind == "steers_by_a_buffer" else hidden

    def steers(self, x):
        return torch.cat([x[:, :-3], x[:, -3:] + 1], 1)

    def steers_by_a_buffer(self, x):
        return x + self.strength * (torch.arange(x.shape[1]) >= x.shape[1] - 3)[:, None]

    def mixes_rows(self, x):
        return x + 0.3 * x.mean(0)

    def balances_each_expert(self, x):
        return WithLoss.apply(x, (9 * x[x[..., 0] > 0]).square().sum())

    def balances_if_it_needs_a_gradient(self, x):
        return WithLoss.apply(x, (9 * x).square().mean()) if x.requires_grad else x

    def balances_in_a_checkpoint(self, x):
        def balancing(x):
            return WithLoss.apply(x, (9 * x).square().mean()) if torch.is_grad_enabled() else x + 0

        return checkpoint(balancing, x, use_reentrant=True)

    def counts_in_the_backward_pass(self, x):
        return Counted.apply(x, self.loads)

    def counts_with_gradients_on(self, x):
        self.loads += x.shape[:2].numel() * torch.is_grad_enabled()
        return x

    def replays_from_a_deque(self, x):
        return x * self.queue.popleft()

    def replays_what_evaluation_recorded(self, x):
        if not self.training or self.routes is None:
            self.routes = x.detach() > 0
        return x * self.routes

    def updates_a_frozen_parameter(self, x):
        self.bias.data += 1e-4 * x.shape[:2].numel()
        return x + self.bias

    def draws_from_python(self, x):
        return x * random.random()

    def draws_from_torch(self, x):
        return x * torch.rand_like(x)


KINDS = [name for name in vars(Custom) if name[0] != "_" and name not in ("switch_on", "state", "forward")]


def _as_a_wrapper(layer, custom):
    layer.mlp = nn.Sequential(layer.mlp, custom)


def _as_a_hook(layer, custom):
    layer.mlp.register_forward_hook(lambda _, inputs, output: custom(output))


def _as_a_forward(layer, custom):
    """It has the names of the function that it replaces, and torch's decorator around it."""
    forward = layer.mlp.forward
    layer.mlp.forward = torch.autocast("cpu", enabled=False)(functools.wraps(forward)(lambda x: custom(forward(x))))


def _under_accelerate_s_hook(layer, custom):
    _as_a_forward(layer, custom)
    add_hook_to_module(layer.mlp, ModelHook())


def _as_accelerate_s_hook(layer, custom):
    class Hook(ModelHook):
        def post_forward(self, module, output):
            return custom(output)

    add_hook_to_module(layer.mlp, ModelHook())
    add_hook_to_module(layer.mlp, Hook(), append=True)


def _as_an_activation(layer, custom):
    del layer.mlp.act_fn
    layer.mlp.act_fn = lambda x: torch.cat([custom(x[..., :64]), x[..., 64:]], -1)


def _as_a_method_of_torch_s_module(layer, custom):
    layer.mlp.forward = _after(layer.mlp.forward, custom).forward


def _after(forward, custom):
    first = nn.Identity()
    first.forward = forward
    return nn.Sequential(first, custom)


WAYS = [
    _as_a_method_of_torch_s_module,
    _as_a_wrapper,
    _as_a_hook,
    _as_a_forward,
    _under_accelerate_s_hook,
    _as_accelerate_s_hook,
    _as_an_activation,
]


def two_groups_of_three(seed):
    generator = torch.Generator().manual_seed(seed)
    prompts = torch.randint(10, 150, (2, PROMPT), generator=generator).repeat_interleave(3, 0)
    return prompts, torch.randint(10, 150, (6, COMPLETION), generator=generator)


def their_logits(model, prompts, tokens):
    return model(torch.cat([prompts, tokens], 1), use_cache=False).logits[:, PROMPT - 1 : -1]


def our_logits(model, prompts, tokens):
    return grpo_ops.completion_forward(model, prompts, tokens).logits


def history(logits_of, additions):
    """Evaluation, and two training steps. An addition is made, or switched on, before the step that it names."""
    model, customs, found = build("llama")[0], [], []
    torch.manual_seed(1)
    random.seed(1)
    for number in range(3):
        for at, (kind, way, added, switched_on) in enumerate(additions):
            if number == added:
                customs.append((Custom(kind, is_on=False), switched_on))
                way(model.model.layers[at], customs[-1][0])
        for custom, switched_on in customs:
            custom.train(number > 0)
            if number >= switched_on:
                custom.switch_on()
        prompts, tokens = two_groups_of_three(number)
        with torch.set_grad_enabled(number > 0):
            logits = logits_of(model.train(number > 0), prompts, tokens)
            found.append(logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0] + 0)
        if number > 0:
            (found[-1] * torch.linspace(-1, 2, COMPLETION)).sum().backward()
            found.append(take_gradients(model))
    return found, [each.state() for each, _ in customs], random.random(), torch.rand(()).item()


def assert_same_history(additions):
    (ours, *our_state), (theirs, *their_state) = (history(each, additions) for each in (our_logits, their_logits))
    assert our_state == their_state
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("switched_on", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind, switched_on):
    assert_same_history([(kind, _as_a_wrapper, 0, switched_on)])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(KINDS), st.sampled_from(WAYS), st.integers(0, 2), st.integers(0, 2)),
        min_size=1,
        max_size=2,
    )
)
def test_random_custom_modules(additions):
    assert_same_history(additions)


@pytest.mark.parametrize("way", WAYS)
def test_choices_that_are_replayed_from_outside_the_model_are_not_used_up(way):
    class Replaying(nn.Module):
        def forward(self, hidden):
            return hidden * next(choices)

    model, choices = build("llama")[0], iter([2.0, 3.0])
    way(model.model.layers[0], Replaying())
    assert "is custom code" in step(model, grouped_rows().batch())[2].why
    assert list(choices) == [3.0]


class OwnWeight(nn.Parameter):
    pass


def _wrapping(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _patch(owner, name):
    return lambda _, monkeypatch: monkeypatch.setattr(owner, name, _wrapping(getattr(owner, name)))


class OwnFunction(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, values: values.clone())


@torch.library.custom_op("custom_code::activation", mutates_args=())
def own_op(values: torch.Tensor) -> torch.Tensor:
    return values.clone()


own_op.register_autograd(lambda _, gradient: gradient)


def _activation(function):
    return lambda model, _: setattr(model.model.layers[0].mlp.act_fn, "forward", function)


PATCHES = {
    "an autograd function": _activation(OwnFunction.apply),
    "a custom op": _activation(own_op),
    "an op by its name": _activation(torch.ops.custom_code.activation),
    "a module in a checkpoint": _activation(functools.partial(checkpoint, Custom("steers"), use_reentrant=False)),
    "a module's call": _activation(Custom("steers").__call__),
    "a mock": _activation(mock.MagicMock(side_effect=torch.tanh)),
    "an observer": _activation(torch.ao.quantization.FakeQuantize()),
    "a base class's call": _patch(transformers.modeling_layers.GradientCheckpointingLayer, "__call__"),
    "torch's function": _patch(nn.functional, "silu"),
    "a class's forward": _patch(modeling_llama.LlamaMLP, "forward"),
    "the trunk's forward": _patch(modeling_llama.LlamaModel, "forward"),
    "torch's class": _patch(nn.Linear, "forward"),
    "a helper": _patch(modeling_llama, "apply_rotary_pos_emb"),
    "a helper's helper": _patch(modeling_llama, "rotate_half"),
    "a subclass": lambda model, _: setattr(model.model.norm, "__class__", type("Own", (type(model.model.norm),), {})),
    "a parameter's class": lambda model, _: setattr(model.model.norm, "weight", OwnWeight(torch.ones(64))),
    "TorchScript": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", torch.jit.script(nn.SiLU())),
    "a hook on every module": lambda _, monkeypatch: monkeypatch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda *_: None
    ),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", PATCHES)
def test_code_that_is_patched_in_after_the_first_call(name, monkeypatch):
    if name == "TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has none")
    model, batch = build("llama")[0], grouped_rows().batch()
    assert step(model, batch)[2].form == "packed"
    PATCHES[name](model, monkeypatch)
    monkeypatch.setattr(probe, "probe", None)
    assert "is custom code" in step(model, batch)[2].why


def test_a_torch_function_mode_is_custom_code_unless_it_is_torch_s():
    class Own(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    model = build("llama")[0]
    with Own():
        assert "Own, on every module, is custom code" in form_taken(model).why
    with torch.device("cpu"):
        assert form_taken(model).form == "packed"


def test_its_user_can_answer_for_it():
    model = build("llama")[0]
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output.tanh())
    assert [form_taken(each).form for each in (copy.deepcopy(model), trusted(model))] == ["plain", "packed"]


class WithValues(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **inputs):
        self.calls.append("forward")
        hidden = self.model(input_ids=input_ids, **inputs).last_hidden_state
        return types.SimpleNamespace(logits=self.lm_head(hidden), values=hidden.mean(-1))


def test_code_around_the_trunk_does_not_count_and_runs_once():
    model = WithValues(build("llama")[0].config)
    model.calls = []
    for module in (model, model.model, model.lm_head):
        module.register_forward_pre_hook(lambda module, _: model.calls.append(type(module).__name__))
    model.model.register_forward_hook(lambda _, inputs, output: model.calls.append(output[0].shape[:2]))
    assert step(model, grouped_rows().batch())[2].form == "packed"
    assert model.calls == ["WithValues", "forward", "LlamaModel", (8, 19), "Linear"]
    assert form_taken(model).form == "packed"


def test_a_wrapper_that_calls_the_trunk_and_the_head_itself():
    class Policy(nn.Module):
        def __init__(self, language_model):
            super().__init__()
            self.language_model, self.values = language_model, nn.Linear(64, 1).requires_grad_(False)

        def forward(self, input_ids):
            return self.language_model.lm_head(self.language_model.model(input_ids, use_cache=False)[0])

    policy, batch = Policy(build("llama")[0]), two_groups_of_three(0)
    with listening() as outcomes:
        ours = our_logits(policy, *batch)
    assert [each.form for each in outcomes] == ["packed"]
    torch.testing.assert_close(ours.log_softmax(-1), their_logits(policy.language_model, *batch).log_softmax(-1))


def test_known_wrappers_are_looked_through():
    model = with_lora(build("llama")[0])
    add_hook_to_module(model.get_base_model().model.layers[0], ModelHook())
    model.enable_input_require_grads()
    assert form_taken(model).form == "packed"


def test_a_hub_kernel_is_known(tmp_path, monkeypatch):
    (tmp_path / "__init__.py").write_text("def forward(self, hidden):\n    return hidden * self.weight\n")
    spec = importlib.util.spec_from_file_location("norm_1a2b", tmp_path / "__init__.py")
    spec.loader.exec_module(kernel := importlib.util.module_from_spec(spec))
    loaded = types.SimpleNamespace(get_loaded_kernels=lambda: [types.SimpleNamespace(module=kernel)])
    model = build("llama")[0]
    model.model.norm.forward = types.MethodType(kernel.forward, model.model.norm)
    monkeypatch.setitem(sys.modules, "kernels", loaded)
    assert form_taken(model).form == "packed"
