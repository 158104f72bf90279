"""A quantised head of a known package runs again, chunk by chunk. Any other runs once, as in the uncompiled model."""

import warnings
from types import MethodType

import bitsandbytes
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import grpo_ops
from tests.support import PackedHead, PackedHeadWithItsOwnProduct, PlainLM, four_bit_head, gradients_of

IDS = torch.arange(14).view(2, 7) * 7
SIZES = 64, 128
CHUNKS = grpo_ops.KernelOptions(row_tile=5)


def eight_bit_head():
    return bitsandbytes.nn.Linear8bitLt(*SIZES, has_fp16_weights=False).to("cpu")


def torchao_head():
    head = nn.Linear(*SIZES)
    quantize_(head, Int8WeightOnlyConfig())
    return head


KNOWN = {
    "4 bits": lambda: four_bit_head(*SIZES),
    "4 bits, dispatched": lambda: add_hook_to_module(four_bit_head(*SIZES), AlignDevicesHook("cpu")),
    "8 bits": eight_bit_head,
    "torchao": torchao_head,
}


def build(make_head):
    torch.manual_seed(0)
    return PlainLM(SIZES[1], SIZES[0], head=make_head())


def run(model):
    """Log-probs, gradients, how often the head's hook and code ran, and the next random number."""
    calls = []
    model.lm_head.register_forward_hook(lambda _, args, output: calls.append(1) or output * 0.5)
    torch.manual_seed(1)
    logits, draw = model(IDS), torch.rand(())
    logprobs = logits.log_softmax(-1).gather(-1, IDS[..., None])
    gradients = gradients_of(model, logprobs) if torch.is_grad_enabled() else {}
    return logprobs, gradients, len(calls), getattr(model.lm_head, "calls", 0), draw


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", KNOWN)
def test_a_known_head_stays_deferred(name, training, mode):
    plain, model = (build(KNOWN[name]).train(training) for _ in range(2))
    with mode():
        torch.testing.assert_close(run(grpo_ops.compile(model, strict=True, options=CHUNKS)), run(plain))


@pytest.mark.parametrize("name", ["4 bits", "8 bits"])
def test_a_known_head_under_autocast(name):
    plain, model = build(KNOWN[name]), grpo_ops.compile(build(KNOWN[name]), strict=True, options=CHUNKS)
    with torch.autocast("cpu", torch.bfloat16):
        expected, logits = plain(IDS), model(IDS)
    assert logits.dtype == expected.dtype
    torch.testing.assert_close(logits.float().logsumexp(-1), expected.float().logsumexp(-1))


def counting(self, hidden):
    self.calls = getattr(self, "calls", 0) + 1
    return bitsandbytes.nn.Linear4bit.forward(self, hidden * self.calls)


def subclassed(_):
    head = four_bit_head(*SIZES)
    head.__class__ = type("Counting", (type(head),), {"forward": counting})
    return head


def with_its_own_forward(_):
    head = four_bit_head(*SIZES)
    head.forward = MethodType(counting, head)
    return head


def with_a_patched_class(monkeypatch):
    forward = bitsandbytes.nn.Linear4bit.forward
    monkeypatch.setattr(bitsandbytes.nn.Linear4bit, "forward", lambda self, hidden: forward(self, hidden.cumsum(1)))
    return four_bit_head(*SIZES)


def with_a_custom_accelerate_hook(_):
    class Dropping(ModelHook):
        def pre_forward(self, module, hidden):
            return (nn.functional.dropout(hidden, 0.1),), {}

    return add_hook_to_module(four_bit_head(*SIZES), Dropping())


def with_a_custom_weight(_):
    class Mixing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is nn.functional.linear:
                return torch.einsum("bth,vh->btv", args[0].cumsum(1), args[1].as_subclass(torch.Tensor))
            return super().__torch_function__(function, types, args, kwargs)

    head = nn.Linear(*SIZES, bias=False)
    head.weight = nn.Parameter(head.weight.detach().as_subclass(Mixing), requires_grad=False)
    return head


def with_its_own_product(_):
    return PackedHeadWithItsOwnProduct(*SIZES)


CUSTOM = [subclassed, with_its_own_forward, with_a_patched_class, with_a_custom_accelerate_hook]
CUSTOM += [with_a_custom_weight, with_its_own_product]


@pytest.mark.parametrize("make_head", CUSTOM)
def test_a_custom_head_runs_once_and_warns(make_head, monkeypatch):
    plain, model = (build(lambda: make_head(monkeypatch)) for _ in range(2))
    expected = run(plain)
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = run(grpo_ops.compile(model, options=CHUNKS))
    assert ["builds the logits in full" in str(each.message) for each in caught] == [True]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_custom_head_that_unpacks_for_linear_runs_once_and_stays_deferred():
    class Dropping(PackedHead):
        calls = 0

        def forward(self, hidden):
            self.calls += 1
            return super().forward(nn.functional.dropout(hidden, 0.1))

    plain, model = (build(lambda: Dropping(*SIZES)) for _ in range(2))
    torch.testing.assert_close(run(grpo_ops.compile(model, strict=True)), run(plain), rtol=1e-4, atol=1e-4)


def assign_data(head):
    head.weight.data = head.weight.data + 1


CHANGES = [
    ("4 bits", lambda head: head.weight.add_(1)),
    ("4 bits", lambda head: head.weight.data.add_(1)),
    ("4 bits", lambda head: head.weight.quant_state.absmax.mul_(2)),
    ("4 bits", lambda head: head.bias.add_(1)),
    ("4 bits", assign_data),
    ("8 bits", lambda head: head.weight.add_(1)),
    ("8 bits", lambda head: head.state.SCB.mul_(2)),
    ("torchao", lambda head: head.weight.copy_(torchao_head().weight)),
]


@pytest.mark.parametrize(("name", "change"), CHANGES)
def test_changed_weights_make_the_logits_stale(name, change):
    model = grpo_ops.compile(build(KNOWN[name]), strict=True)
    logits = model(IDS)
    with torch.no_grad():
        change(model.lm_head)
    with pytest.raises(RuntimeError, match=r"stale: .* changed the head's weights"):
        logits.logsumexp(-1)


@pytest.mark.parametrize("name", KNOWN)
def test_logits_keep_a_weight_that_the_head_has_replaced(name):
    model = build(KNOWN[name])
    expected, logits = model(IDS).logsumexp(-1), grpo_ops.compile(model, strict=True)(IDS)
    model.lm_head.weight = KNOWN[name]().weight
    torch.testing.assert_close(logits.logsumexp(-1), expected)
