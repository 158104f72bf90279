"""Inside `torch.compile`, `defer_logits` gives a tensor like any other, and its consumers still build no logits."""

import warnings

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from grpo_ops import DeferredLogits, KernelOptions, defer_logits, selective_log_softmax
from tests.logits.operations import SumOfCubes
from tests.logits.test_traps import TOKENS, head, scored
from tests.observe import cpu_work

pytestmark = pytest.mark.slow
SMALL = KernelOptions(column_tile=16, recompute=True)  # or all of these few rows would be kept
LOGITS_BYTES = 14 * 101 * 8


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def outcome(step):
    tensors = head()
    result = step(*tensors)
    if result.requires_grad:
        (result * torch.linspace(-1, 2, result.numel()).view(result.shape)).sum().backward()
    return [result.detach() + 0, *(tensor.grad for tensor in tensors)]


def compiled(use, backend="aot_eager", fullgraph=True):
    return torch.compile(lambda *head: use(defer_logits(*head, options=SMALL)), backend=backend, fullgraph=fullgraph)


def write_through_a_view(z):
    view = z[:, :3]
    view /= 0.5
    return scored(z)


@torch.library.custom_op("tests::ban", mutates_args=["logits"])
def ban(count: int, logits: torch.Tensor) -> None:
    logits[..., :count] = -3


def write_through_numpy(z):
    z.numpy()[..., :30] = 2


WRITES = [
    lambda z: torch.nn.functional.hardtanh(z, -1.0, 1.0, True),
    lambda z: torch.nn.functional.relu(z[:, 1:], True),
    lambda z: ban(30, z[:, 1:]),
    lambda z: torch.clamp_(input=z, min=0.0),
    write_through_numpy,
    lambda z: torch._foreach_mul_([z[:, -1]], 2.0),
]


@pytest.mark.filterwarnings("ignore:grpo_ops")
@pytest.mark.parametrize("write", WRITES)
def test_no_write_is_lost(write):
    def use(z):
        write(z)
        return scored(z)

    with torch.no_grad():
        torch.testing.assert_close(outcome(compiled(use)), outcome(lambda *head: use(linear(*head))))


def test_a_write_to_the_hidden_states_leaves_the_logits_as_they_were():
    def step(hidden, weight, bias):
        hidden = hidden * 1
        z = defer_logits(hidden, weight, bias)
        torch.nn.functional.relu(hidden, True)
        return scored(z)

    with torch.no_grad(), pytest.warns(UserWarning, match="may have been written to"):
        found = torch.compile(step, backend="aot_eager", fullgraph=True)(*head())
    torch.testing.assert_close(found, scored(linear(*head())))


def with_a_reference_in_inference_mode(z):
    with torch.inference_mode():
        reference = z / 2
    return scored(z) - scored(reference).clone()


def indexed_in_inference_mode(z):
    with torch.inference_mode():
        reference = z[torch.arange(2).flip(0)]
    return scored(z + reference)


def test_other_uses_of_the_hidden_states_build_nothing():
    def step(hidden, weight, bias):
        z = defer_logits(hidden, weight, bias)
        values = checkpoint(lambda x: x.tanh().sum(-1), hidden, use_reentrant=False) + SumOfCubes.apply(hidden)
        return scored(z) + values

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="grpo_ops")
        torch.testing.assert_close(outcome(torch.compile(step, backend="aot_eager", fullgraph=True)), outcome(step))


def test_small_results_are_ordinary_tensors():
    results = compiled(lambda z: (z.log_softmax(-1)[..., 3], z[:, -1].softmax(-1), z.new_zeros(2)))(*head())
    assert [type(result) for result in results] == [torch.Tensor] * 3


@pytest.mark.filterwarnings("ignore:grpo_ops")
@pytest.mark.parametrize(
    "use",
    [
        lambda z: z != 0,
        lambda z: scored(1 - z),
        lambda z: scored(z) * len(z) * isinstance(z, torch.Tensor),
        lambda z: torch.cat([z, z]),
        lambda z: -(z**2) @ z.mT,
        lambda z: scored(z.div_(0.7)),
        write_through_a_view,
        with_a_reference_in_inference_mode,
        indexed_in_inference_mode,
    ],
)
def test_every_operation_gives_the_true_result(use):
    torch.testing.assert_close(outcome(compiled(use)), outcome(lambda *head: use(linear(*head))))


def closed_over(z):
    return checkpoint(lambda: scored(z / 2), use_reentrant=False)


def after_a_graph_break(z):
    z = z[:, :-1] / 0.7
    torch._dynamo.graph_break()
    return selective_log_softmax(z, TOKENS[:, 1:])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "use",
    [
        scored,
        lambda z: cross_entropy(z.flatten(0, 1) * 2, TOKENS.flatten()),
        lambda z: z[:, -1].sort(0).values,
        lambda z: checkpoint(scored, z[:, :], use_reentrant=False),
        closed_over,
        lambda z: sum(checkpoint(lambda row: row.logsumexp(-1), z[i], use_reentrant=False) for i in range(2)),
        lambda z: z.log_softmax(-1)[..., 3].mean(),
        after_a_graph_break,
    ],
)
def test_no_backend_builds_the_logits(use, backend):
    step, tensors = compiled(use, backend, fullgraph=use is not after_a_graph_break), head()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="grpo_ops")
        torch.testing.assert_close(outcome(step), outcome(lambda *head: use(linear(*head))))
    with cpu_work() as work:
        step(*tensors)
    assert 0 < max(work.allocations) < LOGITS_BYTES * 0.8


def test_logits_that_the_graph_must_build_are_reported():
    with pytest.warns(UserWarning, match=r"`sort` at .*test_traced.py:\d+ builds the logits"):
        compiled(lambda z: z.sort(0).values)(*head())


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_returned_logits_are_deferred_with_their_views_and_go_stale(backend):
    def step(z):
        z = torch.tanh(z / 3) * 3
        with torch.no_grad():
            reference = z * 2
        return z[:, 1:], scored(z.clone()), z, reference

    def use(view, logprobs, z, reference):
        assert not reference.requires_grad
        view.mul_(2)
        return logprobs + scored(z) + scored(reference)

    run, tensors = compiled(step, backend), head()
    torch.testing.assert_close(
        outcome(lambda *head: use(*run(*head))), outcome(lambda *head: use(*step(linear(*head))))
    )
    results = run(*tensors)
    assert [isinstance(result, DeferredLogits) for result in results] == [True, False, True, True]
    with torch.no_grad():
        tensors[1].add_(1)
    with pytest.raises(RuntimeError, match="stale"):
        scored(results[2])


def test_other_graphs_are_left_alone():
    graphs = []

    def keep(graph_module, _):
        graphs.append(str(graph_module.graph))
        return graph_module

    compiled(scored, keep)(*head())
    torch.compile(lambda *head: linear(*head).logsumexp(-1), backend=keep)(*head())
    assert ["grpo_ops" in graph for graph in graphs] == [True, False]
