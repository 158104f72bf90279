"""A head gives the one result that its one call would have, whatever moves on before the logits are used."""

import copy
import warnings
from types import SimpleNamespace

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
    return forward(nn.functional.dropout(hidden, 0.01)) * self.factor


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


def mixing_a_little(self, forward, hidden):
    return forward(hidden + 0.03 * hidden.roll(1, -2)) * self.factor


def by_position(self, forward, hidden):
    return forward(hidden * (1 + 0.02 * torch.arange(hidden.shape[-2]))[:, None]) * self.factor


def with_its_own_generator(self, forward, hidden):
    return forward(hidden * (1 + 0.02 * torch.randn(hidden.shape, generator=self.generator))) * self.factor


def by_grad_mode(self, forward, hidden):
    return forward(hidden) * (self.factor if torch.is_grad_enabled() else 1)


def configured(self, forward, hidden):
    return forward(hidden) / self.config.temperatures[0]


BEHAVIOURS = [plain, dropping, counting, averaging, with_a_child, mixing_rows, mixing_a_little, by_position]
BEHAVIOURS += [with_its_own_generator, by_grad_mode, configured]


def build(base, behaviour):
    class Head(base):
        def forward(self, hidden):
            return behaviour(self, super().forward, hidden)

    head = Head(32, 101)
    head.factor, head.calls, head.child = 2.0, 0, nn.Tanh()
    head.config, head.generator = SimpleNamespace(temperatures=[0.7]), torch.Generator().manual_seed(0)
    head.register_buffer("mean", torch.zeros(()))
    return PlainLM(head=head)


def run(model, behaviour):
    calls, head = [], model.lm_head
    for hooked in (head, head.child)[: 1 + (behaviour is with_a_child)]:
        hooked.register_forward_hook(lambda _, args, output: calls.append(output.shape) or output * 0.5)
    torch.manual_seed(1)
    logits = model(IDS)
    head.factor, head.config.temperatures[0], draw = 7.0, 3.0, torch.rand(())
    logprobs = grpo_ops.selective_log_softmax(logits, IDS)
    return logprobs, gradients_of(model, logprobs), [len(calls), head.calls], head.mean, draw


@pytest.mark.filterwarnings("ignore:grpo_ops")
@pytest.mark.parametrize("behaviour", BEHAVIOURS)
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


def test_a_packed_head_s_handles_and_scratch_tensors_are_left_alone(tmp_path):
    freed = []

    class Handle:
        def __del__(self):
            freed.append(True)

    def with_scratch(self, forward, hidden):
        return forward(hidden) + self.workspace.zero_()

    model = build(PackedHeadWithItsOwnProduct, with_scratch)
    with (tmp_path / "log").open("w") as log:
        vars(model.lm_head).update(handle=Handle(), log=log, workspace=torch.empty(101))
        expected, first = model(IDS).logsumexp(-1), grpo_ops.compile(model, strict=True)(IDS)
        torch.testing.assert_close([model(IDS).logsumexp(-1), first.logsumexp(-1)], [expected] * 2)
    assert freed == []


def test_a_packed_head_that_cannot_be_run_again_is_reported_and_left_as_it_was():
    model = grpo_ops.compile(build(PackedHeadWithItsOwnProduct, counting))
    with warnings.catch_warnings(record=True, action="always") as caught:
        model(IDS)
    assert ["builds the logits in full" in str(warning.message) for warning in caught] == [True]
    assert model.lm_head.calls == 1


@pytest.mark.parametrize("name", ["weight", "factor"])
def test_a_write_to_a_packed_head_s_tensors_makes_the_logits_stale(name):
    model = grpo_ops.compile(build(PackedHeadWithItsOwnProduct, plain))
    model.lm_head.factor = torch.tensor(2.0)
    logits = model(IDS)
    getattr(model.lm_head, name).add_(1)
    with pytest.raises(RuntimeError, match="stale"):
        logits.logsumexp(-1)


@pytest.mark.parametrize("place", ["closure", "nested"])
def test_a_change_that_no_copy_of_a_packed_head_holds_makes_the_logits_stale(place):
    settings = {"factor": 2.0}

    def scaled(self, forward, hidden):
        return forward(hidden) * (settings if place == "closure" else self.nested[0][0][0][0])["factor"]

    model = build(PackedHeadWithItsOwnProduct, scaled)
    model.lm_head.nested = [[[[settings]]]]
    expected, logits = model(IDS).logsumexp(-1), grpo_ops.compile(model, strict=True)(IDS)
    torch.testing.assert_close(logits.logsumexp(-1), expected)
    settings["factor"] = 2.01
    with pytest.raises(RuntimeError, match="stale: something that the head reads"):
        logits.amax(-1)
