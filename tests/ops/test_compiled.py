"""The public functions under `torch.compile(fullgraph=True, dynamic=True)`."""

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from tests.observe import cpu_work
from tests.oracles import assert_near, dense_logits, random_case

pytestmark = pytest.mark.slow

_CONFIG = LossConfig(beta=0.1, loss_type="grpo")
_COUPLED = LossConfig(importance_sampling_level="sequence", entropy_coef=0.1, top_entropy_quantile=0.6)
_OPTIONS = KernelOptions(column_tile=16)
# A size of 1 gets a graph of its own, once for each of the two dimensions.
_SHAPES = [(2, 7), (3, 11), (5, 2), (4, 4), (7, 13), (8, 37), (1, 5), (1, 17), (3, 1), (11, 1), (13, 3), (2, 8)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def _compile(step, backend="aot_eager"):
    """Also returns the graphs. A trace that Dynamo abandons and restarts is not among them."""
    graphs = []

    def counting(graph, inputs):
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        graphs.append(graph)
        return compiled

    return torch.compile(step, backend=counting, fullgraph=True, dynamic=True), graphs


def _deferred(*head):
    return grpo_ops.defer_logits(*head, scale=0.8, softcap=20.0, options=_OPTIONS)


def _loss(logits, tokens, mask, advantages, known):
    keywords = {"mask": mask, "old_logprobs": known, "ref_logprobs": known - 0.1, "temperature": 0.7}
    out = grpo_ops.grpo_loss(logits, tokens, advantages, **keywords, accumulation_steps=2, config=_CONFIG)
    return out.loss, out.logprobs, out.entropy, out.metrics["kl"], out.counts["kl"]


def _two_passes(logits, tokens, mask, advantages, known):
    keywords = {"mask": mask, "old_logprobs": known, "sampler_logprobs": known + 0.1, "num_tokens": mask.sum()}
    keywords["num_sequences"] = mask.any(1).sum()
    return (grpo_ops.grpo_loss(logits, tokens, advantages, **keywords, config=_COUPLED).loss,)


def _own_loss(logits, tokens, mask, advantages, known):
    scoring = {"mask": mask, "temperature": 1 + advantages[:, None].square(), "return_entropy": True}
    logprobs, entropy = grpo_ops.selective_log_softmax(logits, tokens, **scoring)
    return grpo_ops.loss_from_logprobs(logprobs, advantages, mask=mask).loss + entropy.mean(), logprobs


def _supported(logits, tokens, mask, advantages, known):
    support = torch.stack([tokens // 2, tokens, -torch.ones_like(tokens)], dim=-1)
    return (grpo_ops.grpo_loss(logits, tokens, advantages, mask=mask, support=support).loss,)


def _step(make_logits, use):
    return lambda head, *batch: use(make_logits(*head), *batch)


def _assert_same(compiled, step, case):
    arguments = case.head, case.tokens, case.mask, case.advantages, case.logprobs_near(0.2)
    ours, eager = compiled(*arguments), step(*arguments)
    assert_near([*ours, *case.gradients(3 * ours[0])], [*eager, *case.gradients(3 * eager[0])], 1e-6, floor=0.1)


def _case(shape, frozen=False):
    return random_case(*shape, 9, 41, std=3, frozen=frozen)


@pytest.mark.parametrize(
    ("make_logits", "use", "frozen"),
    [(_deferred, _loss, False), (_deferred, _loss, True), (dense_logits, _loss, False), (_deferred, _own_loss, False)],
)
def test_twelve_batch_shapes_take_at_most_three_graphs(make_logits, use, frozen):
    step = _step(make_logits, use)
    compiled, graphs = _compile(step)
    for shape in _SHAPES:
        _assert_same(compiled, step, _case(shape, frozen))
    assert 1 <= len(graphs) <= 3


@pytest.mark.parametrize(
    ("make_logits", "use", "frozen", "backend"),
    [
        (_deferred, _two_passes, False, "aot_eager"),
        (_deferred, _supported, False, "aot_eager"),
        (dense_logits, _supported, False, "aot_eager"),
        (_deferred, _loss, False, "inductor"),
        (_deferred, _own_loss, True, "inductor"),
    ],
)
def test_one_graph_equals_eager(make_logits, use, frozen, backend):
    step = _step(make_logits, use)
    compiled, graphs = _compile(step, backend)
    for shape in _SHAPES[:3]:
        _assert_same(compiled, step, _case(shape, frozen))
    assert len(graphs) == 1


def test_packed_batches_and_changing_numbers_take_one_graph():
    def step(head, tokens, advantages, cu_seqlens, num_tokens):
        keywords = {"cu_seqlens": cu_seqlens, "num_tokens": num_tokens, "config": _COUPLED}
        return grpo_ops.grpo_loss(_deferred(*head), tokens, advantages, **keywords).loss

    compiled, graphs = _compile(step)
    for number, bounds in enumerate(([0, 2, 7], [0, 1, 5, 11], [0, 4, 4, 6, 13])):
        case, advantages = _case((1, bounds[-1])), torch.randn(len(bounds) - 1)
        arguments = case.head, case.tokens, advantages, torch.tensor(bounds), 20 + number
        losses = compiled(*arguments), step(*arguments)
        assert_near(*([loss, *case.gradients(loss)] for loss in losses), 1e-6)
    assert len(graphs) == 1


def test_a_compiled_step_follows_changes_of_its_numbers_and_settings():
    def step(head, tokens, advantages, temperature, scale, config):
        logits = grpo_ops.defer_logits(*head, scale=scale)
        keywords = {"temperature": temperature, "old_logprobs": torch.full_like(tokens, -4.0, dtype=torch.float32)}
        return grpo_ops.grpo_loss(logits, tokens, advantages, **keywords, config=config).loss

    (compiled, _), case = _compile(step), _case((2, 7))
    for temperature, scale, epsilon in [(0.7, 0.5, 0.2), (0.9, 0.5, 0.2), (0.9, 2.0, 0.2), (1.0, 2.0, 0.5)]:
        arguments = case.head, case.tokens, case.advantages, temperature, scale, LossConfig(epsilon=epsilon)
        assert_near(compiled(*arguments), step(*arguments), 1e-6)


def test_settings_may_be_built_inside_the_compiled_step():
    def step(head, tokens, advantages):
        logits = grpo_ops.defer_logits(*head, options=KernelOptions(column_tile=16))
        return grpo_ops.grpo_loss(
            logits, tokens, advantages, config=LossConfig(loss_type="cispo", epsilon_high=0.5)
        ).loss

    case = _case((2, 7))
    assert_near(*(run(case.head, case.tokens, case.advantages) for run in (_compile(step)[0], step)), 1e-6)


def test_a_compiled_step_follows_grad_mode_and_autocast():
    step, case = _step(_deferred, _loss), _case((2, 7))
    compiled, _ = _compile(step)
    arguments = case.head, case.tokens, case.mask, case.advantages, case.logprobs_near(0.2)
    for grad, products in ((False, 1), (True, 3 + 1 / 9)):  # the bias's gradient is a product with one column
        with torch.set_grad_enabled(grad), torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(compiled(*arguments)[1], step(*arguments)[1])
            with cpu_work() as work:
                compiled(*arguments)
        assert work.multiplications == pytest.approx(products * case.mask.sum().item() * case.weight.numel())


def test_values_are_still_checked_in_a_compiled_step():
    step, case = _step(_deferred, _own_loss), _case((2, 7))
    compiled, _ = _compile(step)
    mask, known = case.mask.long(), case.logprobs_near(0)
    for batch, error, message in [
        ((case.tokens + 41, mask, case.advantages), IndexError, "tokens holds"),
        ((case.tokens, mask * 2, case.advantages), ValueError, "mask holds 2"),
        ((case.tokens, mask, case.advantages * torch.nan), ValueError, "temperature holds nan"),
    ]:
        with pytest.raises(error, match=message):
            compiled(case.head, *batch, known)


def test_logits_deferred_without_gradients_get_none_where_they_are_scored():
    case = random_case()

    def step(hidden, weight, bias):
        with torch.no_grad():
            reference = grpo_ops.defer_logits(hidden, weight, bias)
        return grpo_ops.selective_log_softmax(reference, case.tokens), reference.logsumexp(-1)

    results = torch.compile(step, backend="aot_eager", fullgraph=True)(*case.head)
    assert [result.requires_grad for result in results] == [False, False]
