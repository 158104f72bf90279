"""A head gives the one result that its one call would have, whatever moves on before the logits are used."""

import copy
import warnings

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

import grpo_ops
from tests.support import PackedHead, PackedHeadWithItsOwnProduct, PlainLM, gradients_of

IDS = torch.arange(14).view(2, 7) * 7


class BanningHead(nn.Linear):
    """An integer buffer that is no weight, and a step that no rule covers."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("banned", torch.tensor([3, 5]))

    def forward(self, hidden):
        return super().forward(hidden).index_fill(-1, self.banned, -9.0).roll(1, -1)


def plain(self, forward, hidden):
    return forward(hidden) * self.factor


def dropping(self, forward, hidden):
    return forward(nn.functional.dropout(hidden, 0.01 if len(hidden) == 1 else 0.3)) * self.factor


def counting(self, forward, hidden):
    self.calls += 1
    return forward(hidden) * self.factor * self.calls


def averaging(self, forward, hidden):
    self.mean.lerp_(hidden.detach().mean(), 0.5)
    return forward(hidden) * self.factor * (1 + self.mean.clone())


def with_a_child(self, forward, hidden):
    return forward(self.child(hidden)) * self.factor


def mixing_rows(self, forward, hidden):
    return forward(hidden.cumsum(-2)) * self.factor


def build(base, behaviour):
    class Head(base):
        def forward(self, hidden):
            return behaviour(self, super().forward, hidden)

    head = Head(32, 101)
    head.factor, head.calls, head.child = 2.0, 0, nn.Tanh()
    head.register_buffer("mean", torch.zeros(()))
    return PlainLM(head=head)


def run(model, behaviour):
    calls, head = [], model.lm_head
    for hooked in (head, head.child)[: 1 + (behaviour is with_a_child)]:
        hooked.register_forward_hook(lambda _, args, output: calls.append(output.shape) or output * 0.5)
    torch.manual_seed(1)
    logits = model(IDS)
    head.factor, draw = 7.0, torch.rand(())
    logprobs = grpo_ops.selective_log_softmax(logits, IDS)
    return logprobs, gradients_of(model, logprobs), [len(calls), head.calls], head.mean, draw


@pytest.mark.filterwarnings("ignore:grpo_ops")
@pytest.mark.parametrize("behaviour", [plain, dropping, counting, averaging, with_a_child, mixing_rows])
@pytest.mark.parametrize("base", [BanningHead, PackedHead, PackedHeadWithItsOwnProduct])
def test_hooks_random_numbers_and_attributes(base, behaviour):
    model = build(base, behaviour)
    expected = run(copy.deepcopy(model), behaviour)
    torch.testing.assert_close(run(grpo_ops.compile(model), behaviour), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dispatched", [False, True])
def test_a_packed_head_with_a_hook_of_its_own_stays_deferred(dispatched):
    model = build(PackedHeadWithItsOwnProduct, plain)
    expected = run(copy.deepcopy(model), plain)
    if dispatched:
        add_hook_to_module(model.lm_head, AlignDevicesHook("cpu"))
    torch.testing.assert_close(run(grpo_ops.compile(model, strict=True), plain), expected, rtol=1e-4, atol=1e-4)


def test_a_packed_head_that_cannot_be_run_again_is_reported_and_left_as_it_was():
    model = grpo_ops.compile(build(PackedHeadWithItsOwnProduct, counting))
    with warnings.catch_warnings(record=True, action="always") as caught:
        model(IDS)
    assert ["builds the logits in full" in str(warning.message) for warning in caught] == [True]
    assert model.lm_head.calls == 1


def test_a_write_to_packed_weights_makes_the_logits_stale():
    model = grpo_ops.compile(build(PackedHeadWithItsOwnProduct, plain))
    logits = model(IDS)
    model.lm_head.weight.add_(1)
    with pytest.raises(RuntimeError, match="stale"):
        logits.logsumexp(-1)
