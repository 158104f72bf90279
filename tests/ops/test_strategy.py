"""A call's strategy follows from its own arguments: not from earlier calls, nor from those that wait for `backward`."""

import dataclasses
import random

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig, defer_logits
from tests.logits.test_shared_sweeps import entropy, logged_entropy, logprobs
from tests.observe import cpu_work
from tests.oracles import Case, random_case

H, V = 16, 208


def loss_with(**settings):
    return lambda z, case: grpo_ops.grpo_loss(z, case.tokens, case.advantages, config=LossConfig(**settings)).loss


def teacher_for(case):
    return defer_logits(case.hidden.detach().flip(0), case.weight.detach())


USES = {
    "grpo_loss": loss_with(),
    "an entropy bonus": loss_with(entropy_coef=0.1),
    "two sweeps": loss_with(top_entropy_quantile=0.5),
    "selective_log_softmax": lambda z, case: grpo_ops.selective_log_softmax(z, case.tokens, mask=case.mask).sum(),
    "log-probs": lambda z, case: logprobs(z, case.tokens).sum(),
    "log-probs, then entropy": lambda z, case: (logprobs(z, case.tokens) + entropy(z)).sum(),
    "entropy, then log-probs": lambda z, case: (entropy(z) + logprobs(z, case.tokens)).sum(),
    "logged entropy first": lambda z, case: (logged_entropy(z, None) * logprobs(z, case.tokens)).sum(),
    "a loop": lambda z, case: sum(logprobs(*pair) for pair in zip(z[0], case.tokens[0], strict=True)),
    "a divergence": lambda z, case: grpo_ops.divergence(z, teacher_for(case), reduction="sum"),
    "rows' results": lambda z, case: grpo_ops.map_rows(lambda rows: rows.tanh().square().sum(-1), z).square().sum(),
}


@dataclasses.dataclass
class Call:
    name: str
    case: Case
    options: KernelOptions

    def steps(self):
        """The forward pass, and then the backward pass: each one's multiplications and results."""
        with cpu_work() as work:
            loss = USES[self.name](defer_logits(*self.case.head, options=self.options), self.case)
        yield work.multiplications, [loss.detach().clone()]
        with cpu_work() as work:
            gradients = self.case.gradients(loss)
        yield work.multiplications, gradients


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "trained"])
@pytest.mark.parametrize("seed", range(4))
def test_each_call_has_the_gemms_and_bits_that_it_has_alone(seed, frozen):
    draw, weight, calls = random.Random(seed), random_case(1, 1, H, V, frozen=frozen).weight, []
    for name in draw.choices(list(USES), k=8):
        case = random_case(2, draw.choice([3, 7, 20]), H, V, frozen=frozen, bias=False)
        case = dataclasses.replace(case, weight=weight)
        calls.append(Call(name, case, KernelOptions(workspace_bytes=draw.choice([None, 12 * V * 4]))))
    alone = [list(Call(each.name, each.case.but(weight=weight.clone()), each.options).steps()) for each in calls]

    running, found = [call.steps() for call in calls], [[] for _ in calls]
    for at in draw.sample([*range(len(calls))] * 2, 2 * len(calls)):
        found[at].append(next(running[at]))
    torch.testing.assert_close(found, alone, rtol=0, atol=0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("length", [3, 7, 40])
@pytest.mark.parametrize("name", sorted(USES.keys() - {"a loop"}))
def test_a_waiting_call_holds_at_most_the_smaller_of_its_logits_and_the_head(name, length, recompute):
    vocabulary = 4096  # beside which the tensors with an entry for each row are small
    case = random_case(2, length, H, vocabulary, bias=False)
    logits = defer_logits(*case.head, options=KernelOptions(recompute=recompute))
    with cpu_work() as work:
        loss = USES[name](logits, case)
    assert loss.requires_grad
    assert work.held < 4 * vocabulary * (min(2 * length, H) * (not recompute) + 1)


@pytest.mark.parametrize("length", [3, 8, 40])
@pytest.mark.parametrize(
    ("name", "frozen", "gemms"),
    [
        ("grpo_loss", True, 2),
        ("grpo_loss", False, 3),
        ("an entropy bonus", True, 2),
        ("an entropy bonus", False, 3),
        ("a divergence", False, 4),
    ],
)
def test_a_loss_takes_plain_pytorch_s_gemms_at_any_size(name, frozen, gemms, length):
    case = random_case(2, length, H, V, frozen=frozen, bias=False)
    call = Call(name, case, KernelOptions(workspace_bytes=12 * V * 4))
    assert sum(count for count, _ in call.steps()) == gemms * 2 * length * H * V
