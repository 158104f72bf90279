"""Deferred logits in the places where a tensor that holds no values goes wrong."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import grpo_ops
from grpo_ops import DeferredLogits, defer_logits, selective_log_softmax
from tests.logits.operations import Doubled, Reversed, SumOfCubes
from tests.oracles import relative_error
from tests.support import PlainLM, dense_logprobs, gradients_of, op_log

pytestmark = pytest.mark.filterwarnings("ignore:grpo_ops")
TOKENS = torch.arange(14).view(2, 7) * 7


def head():
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 7, 32), (101, 32), (101,)
    return [torch.randn(shape, generator=generator, dtype=torch.float64).mul(0.4).requires_grad_() for shape in shapes]


def same_as_dense(use):
    """Runs `use` on deferred and on ordinary logits, and compares its result and all gradients."""
    outcomes = []
    for make in (defer_logits, linear):
        tensors = head()
        result = use(make(*tensors))
        if result.requires_grad:
            (result * torch.linspace(-1, 2, result.numel()).view(result.shape)).sum().backward()
        outcomes.append([result.detach() + 0, *(tensor.grad for tensor in tensors)])
    torch.testing.assert_close(*outcomes)


def scored(logits):
    return selective_log_softmax(logits, TOKENS)


@pytest.fixture
def strict():
    return grpo_ops.compile(PlainLM(), strict=True)


def test_it_looks_like_the_logits_without_building_them(strict):
    logits = strict(TOKENS)
    assert isinstance(logits, torch.Tensor)
    assert (logits.shape, logits.size(-1), len(logits), logits.ndim, logits.numel()) == ((2, 7, 101), 101, 2, 3, 1414)
    assert (logits.dtype, logits.device, logits.stride()) == (torch.float32, torch.device("cpu"), (707, 101, 1))
    assert logits.requires_grad
    assert logits.grad_fn is not None
    assert logits.float() is logits.contiguous() is logits.to("cpu") is logits
    for derived in (logits.clone(), logits.double(), logits.detach(), logits[:, 1:].contiguous(), logits.mT):
        assert isinstance(derived, DeferredLogits)
    assert logits.new_zeros(3).shape == (3,)
    assert torch.ones(2, dtype=torch.int64).to(logits).dtype == torch.float32
    assert "DeferredLogits(shape=(2, 7, 101)" in f"{logits}"
    assert f"{logits[0, 1, 2]:.2f}" == f"{logits[0, 1].tolist()[2]:.2f}"


def test_hooks_run_and_the_graph_leads_to_every_parameter(strict):
    logits, calls = strict(TOKENS), []
    logits.register_hook(calls.append)
    reached, pending = set(), [logits.grad_fn]
    while pending:
        node = pending.pop()
        reached.add(getattr(node, "variable", None))
        pending += [parent for parent, _ in node.next_functions if parent is not None]
    assert reached >= set(strict.parameters())
    scored(logits.clone() / 2).sum().backward()
    assert calls == [None]


@pytest.mark.parametrize("settings", [{"fused": True}, {"foreach": True}, {}])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_logits_kept_across_an_optimizer_step_are_refused(strict, settings, grad_enabled):
    optimizer = torch.optim.AdamW(strict.parameters(), **settings)
    other = grpo_ops.compile(PlainLM())(TOKENS)
    with torch.set_grad_enabled(grad_enabled):
        kept = strict(TOKENS)[:, 1:] / 2
    scored(strict(TOKENS)).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="stale: an optimizer step"):
        kept.logsumexp(-1)
    assert scored(other).isfinite().all()


def test_a_step_that_leaves_a_frozen_head_alone_leaves_its_logits_valid(strict):
    strict.lm_head.requires_grad_(False)
    with torch.no_grad():
        kept = strict(TOKENS)
    expected = scored(strict(TOKENS))
    expected.sum().backward()
    torch.optim.SGD(strict.parameters(), lr=1).step()
    torch.testing.assert_close(scored(kept), expected)


@pytest.mark.parametrize(("position", "message"), [(0, "hidden states"), (1, "head's weights"), (2, "head's weights")])
def test_in_place_writes_to_the_head_are_refused(position, message):
    tensors = head()
    logits = defer_logits(*tensors)
    with torch.no_grad():
        tensors[position].add_(1)
    with pytest.raises(RuntimeError, match=f"stale.*{message}"):
        scored(logits)


def test_freed_storage_is_refused():
    hidden, weight, _ = head()
    logits = defer_logits(hidden, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        scored(logits)


def test_later_writes_to_an_operand_do_not_change_the_logits():
    def use(logits):
        temperature, rows = torch.full((2, 1, 1), 0.5, dtype=torch.float64), torch.tensor([1, 0])
        logits = (logits.detach() / temperature)[rows]
        temperature.fill_(9)
        rows.fill_(0)
        return scored(logits)

    same_as_dense(use)


def divide_a_slice(logits):
    logits[:, :-1].div_(0.5)
    return scored(logits)


def divide_by_assignment(logits):
    logits[1, 2:] /= 0.5
    return scored(logits)


def divide_the_parent(logits):
    view = logits[:, 1:]
    logits *= 3
    return view.logsumexp(-1)


def divide_each_row(logits):
    for number in range(2):
        logits[number].mul_(torch.linspace(1, 2 + number, 7, dtype=torch.float64)[:, None])
    return scored(logits)


@pytest.mark.parametrize("use", [divide_a_slice, divide_by_assignment, divide_the_parent, divide_each_row])
def test_in_place_scaling_reaches_every_view_and_stays_deferred(use, strict):
    same_as_dense(use)
    use(strict(TOKENS))


def add_to_a_slice(logits):
    sibling = logits[:, 2:]
    logits[:, :3, 5:9].add_(2)
    return sibling.logsumexp(-1)


def write_through_an_unknown_view(logits):
    logits[0].expand(1, 7, 101).mul_(2)
    return scored(logits)


def write_through_numpy(logits):
    logits = logits.detach()
    logits[1].numpy()[:] *= 2
    return scored(logits)


def write_under_no_grad(logits):
    with torch.no_grad():
        logits.mul_(2)
    return scored(logits)


def write_to_a_copy(logits):
    logits.clone().mul_(2)
    logits[TOKENS > 20].mul_(2)
    return scored(logits)


def write_out(logits):
    logits = logits.detach()
    torch.neg(logits[0], out=logits[1])
    return scored(logits)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def function_that_writes_to_a_view(logits):
    Doubled.apply(logits[:, :-1])
    return scored(logits)


def function_that_writes_to_the_parent(logits):
    view = logits[:, 1:]
    written = Doubled.apply(logits)
    return view.logsumexp(-1) + written.logsumexp(-1)[:, :-1] + SumOfCubes.apply(view)


def functions_that_write_twice(logits):
    first = Doubled.apply(logits[0])
    Doubled.apply(logits[:, 2:])
    return scored(logits) + first.logsumexp(-1)


def checkpoint_that_builds(logits):
    return checkpoint(lambda logits: scored(logits) + logits.sort(0).values[..., 3], logits, use_reentrant=False)


def checkpoint_that_builds_some_rows(logits):
    return checkpoint(lambda: logits[0].sort(0).values * logits.sin()[1] + scored(logits).sum(), use_reentrant=False)


def built_after_a_checkpoint(logits):
    fused = checkpoint(lambda logits: scored(logits / 2), logits, use_reentrant=False)
    logits.detach().numpy()
    return fused + logits.sort(0).values[..., 3]


def nested_checkpoints(logits):
    return checkpoint(lambda z: checkpoint(scored, z / 2, use_reentrant=False) * 2, logits, use_reentrant=False)


def derived_in_inference_mode(logits):
    with torch.inference_mode():
        other = logits[torch.tensor([1, 0])] * torch.linspace(1, 2, 101)
    return scored(logits + other)


def built_between_checkpoints(logits):
    first = checkpoint(scored, logits, use_reentrant=False)
    return first + logits.sort(0).values[..., 3] + checkpoint(scored, logits[:, :], use_reentrant=False)


def retained_for_a_view_of_a_view(logits):
    outer = logits[:, 1:]
    inner = outer[0]
    outer.retain_grad()
    (inner.logsumexp(-1).sum() + SumOfCubes.apply(outer).sum() + scored(logits).sum()).backward(retain_graph=True)
    return outer.grad


def gradient_of_the_built_term_alone(logits):
    fused, built = scored(logits), logits.sort(0).values.square().sum()
    return torch.autograd.grad(built, logits, retain_graph=True)[0] + fused[..., None]


def sequences_joined(logits):
    logits = logits / 0.7
    return torch.cat([logits[0, 2:5], logits[1]]).logsumexp(-1)


def test_rows_that_are_joined_again_take_one_sweep(strict):
    with op_log() as log:
        sequences_joined(strict(TOKENS))
    assert log.calls["grpo_ops::sweep"] == 1


def without_padding(logits, starts=(2, 0), lengths=(3, 7)):
    return torch.nested.narrow(logits, 1, torch.tensor(starts), torch.tensor(lengths), layout=torch.jagged)


def unpadded(logits):
    return torch.cat(list(without_padding(logits / 0.7).unbind())).logsumexp(-1)


def unpadded_without_gaps(logits):
    return torch.cat([sequence.logsumexp(-1) for sequence in without_padding(logits, (0, 0), (7, 4))])


def nested_in_any_other_way(logits):
    nested = without_padding(logits)
    assert (nested.is_nested, nested.size(0), nested.size(2), nested.lengths().tolist()) == (True, 2, 101, [3, 7])
    return torch.cat(nested.unbind()) + torch.cat((torch.ones_like(nested) + nested).unbind())


def nested_with_a_hook(logits):
    nested = without_padding(logits)
    nested.register_hook(lambda gradient: gradient * 3)
    return torch.cat(nested.unbind()).logsumexp(-1)


def nested_into_a_function(logits):
    return Reversed.apply(without_padding(logits, (0, 0), (7, 4))).values()


def written_through_a_nested_tensor(logits):
    with torch.no_grad():
        without_padding(logits, (0, 0), (7, 4)).mul_(2)
    return scored(logits)


@pytest.mark.parametrize("use", [unpadded, unpadded_without_gaps])
def test_dropping_padding_through_a_nested_tensor_stays_deferred(strict, use):
    same_as_dense(use)
    with op_log() as log:
        use(strict(TOKENS))
    assert log.calls["grpo_ops::sweep"] == (1 if use is unpadded else 2)


@pytest.mark.parametrize(
    "use", [nested_in_any_other_way, nested_with_a_hook, nested_into_a_function, written_through_a_nested_tensor]
)
def test_other_uses_of_a_nested_tensor_give_the_true_result(use):
    same_as_dense(use)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_compiled_function_takes_a_nested_tensor(fullgraph):
    values = torch.compile(lambda nested: nested.values() * 2, backend="eager", fullgraph=fullgraph)
    same_as_dense(lambda logits: values(without_padding(logits, (0, 0), (7, 4))))


def test_a_compiled_function_may_take_a_cycle(strict):
    strict(TOKENS)
    settings = {"factor": 2}
    settings["child"] = {"parent": settings}
    assert torch.compile(lambda x, s: x * s["factor"], backend="eager", fullgraph=True)(torch.ones(1), settings) == 2


def test_a_function_is_never_given_the_node_from_before_a_write_to_a_real_view():
    def use(logits, prepare=torch.clone):
        logits.tolist()
        logits.mT.masked_fill_(TOKENS[0] > 20, -4.0)
        return SumOfCubes.apply(prepare(logits))

    same_as_dense(use)
    with pytest.raises(RuntimeError, match="give it their clone"):
        use(defer_logits(*head()), lambda logits: logits).sum().backward()


def test_a_hook_on_a_nested_tensor_that_was_unbound_is_refused():
    nested = without_padding(defer_logits(*head()))
    nested.unbind()
    with pytest.raises(RuntimeError, match="no gradient of their own"):
        nested.register_hook(print)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_compiled_function_takes_deferred_logits_and_still_compiles_for_others(strict, fullgraph):
    graphs = []

    @torch.compile(fullgraph=fullgraph, backend=lambda graph, _: graphs.append(graph) or graph)
    def use(outputs):
        return dense_logprobs(outputs["logits"], TOKENS)

    use({"logits": strict(TOKENS)})
    graphs.clear()
    same_as_dense(lambda logits: use({"logits": logits}))
    assert len(graphs) == 1
    use({"logits": strict(TOKENS)})


def columns_of_one_row(logits):
    return logits[0, 1][torch.tensor([0, -1, 0])]


def function_that_returns_logits(logits):
    return scored(Reverse.apply(logits) / 2) + scored(logits)


def function_that_consumes_logits(logits):
    return SumOfCubes.apply(logits[:, 1:] / 2)


def function_after_a_write(logits):
    view = logits[:, 1:]
    logits.div_(2)
    first = SumOfCubes.apply(view.clone())
    logits[0].add_(1)
    return first + SumOfCubes.apply(view)


def reentrant_checkpoint(logits):
    return checkpoint(scored, logits, use_reentrant=True)


def non_reentrant_checkpoint(logits):
    return checkpoint(lambda logits: scored(logits / 2) + logits.logsumexp(-1), logits, use_reentrant=False)


def metric_that_builds_under_no_grad(logits):
    with torch.no_grad():
        logits.sort(0)
    return scored(logits)


def derived_under_no_grad(logits):
    with torch.no_grad():
        doubled = logits * 2
    return scored(doubled + logits)


def retained_gradient(logits):
    logits.retain_grad()
    scored(logits).sum().backward(retain_graph=True)
    return logits.grad


def detached_leaf(logits):
    leaf = logits.detach().requires_grad_()
    return torch.autograd.grad(scored(leaf).sum(), leaf)[0]


def backward_from_the_logits(logits):
    logits[:, 1:].backward(torch.ones(2, 6, 101, dtype=torch.float64))
    return logits.detach()[0, 0]


def saved_and_loaded(logits):
    buffer = io.BytesIO()
    torch.save(logits.detach(), buffer)
    buffer.seek(0)
    copies = torch.load(buffer), copy.deepcopy(logits.detach()), pickle.loads(pickle.dumps(logits.detach()))
    return sum(copies) + torch.from_numpy(np.asarray(logits.detach()))


def categorical(logits):
    distribution = torch.distributions.Categorical(logits=logits)
    return distribution.log_prob(TOKENS) + distribution.entropy()


def long_chain(logits):
    for _ in range(400):
        logits = logits * 1.001
    return scored(logits)


def learned_temperature(logits):
    temperature = logits[..., 0].exp() + 0.5
    return selective_log_softmax(logits, TOKENS, temperature=temperature)


@pytest.mark.parametrize(
    "use",
    [
        add_to_a_slice,
        write_through_an_unknown_view,
        write_through_numpy,
        write_under_no_grad,
        write_to_a_copy,
        write_out,
        function_that_returns_logits,
        function_that_consumes_logits,
        columns_of_one_row,
        function_after_a_write,
        sequences_joined,
        function_that_writes_to_a_view,
        function_that_writes_to_the_parent,
        functions_that_write_twice,
        checkpoint_that_builds,
        checkpoint_that_builds_some_rows,
        built_after_a_checkpoint,
        built_between_checkpoints,
        nested_checkpoints,
        derived_in_inference_mode,
        retained_for_a_view_of_a_view,
        gradient_of_the_built_term_alone,
        reentrant_checkpoint,
        non_reentrant_checkpoint,
        metric_that_builds_under_no_grad,
        derived_under_no_grad,
        retained_gradient,
        detached_leaf,
        backward_from_the_logits,
        saved_and_loaded,
        categorical,
        long_chain,
        learned_temperature,
    ],
)
def test_other_uses_give_the_true_result(use):
    same_as_dense(use)


def test_a_learned_temperature_builds_no_logits(strict):
    learned_temperature(strict(TOKENS)).sum().backward()
    assert strict.lm_head.weight.grad.any()


def test_the_gradient_of_fused_logits_is_refused_not_none():
    logits = defer_logits(*head())
    with pytest.raises(RuntimeError, match="retain_grad"):
        torch.autograd.grad(scored(logits).sum(), logits, allow_unused=True)


def gradient_of_both_terms(logits):
    return torch.autograd.grad(scored(logits).sum() + logits.sort(0).values.sum(), logits)


def backward_of_both_terms(logits):
    (scored(logits[:, :]).sum() + logits.sort(0).values.sum()).backward(inputs=[logits])


def retained_after_a_scale(logits):
    logits / 0.7
    logits.retain_grad()


def retained_after_a_function(logits):
    cubes = SumOfCubes.apply(logits)
    logits.retain_grad()
    cubes.sum().backward()


@pytest.mark.parametrize(
    "use", [gradient_of_both_terms, backward_of_both_terms, retained_after_a_scale, retained_after_a_function]
)
def test_a_part_of_the_logits_gradient_is_never_given_for_the_whole(use):
    with pytest.raises(RuntimeError, match=r"call retain_grad\(\) on them before using them"):
        use(defer_logits(*head()))


def test_a_write_to_what_a_checkpoint_built_and_saved_is_refused():
    logprobs = defer_logits(*head()).log_softmax(-1)
    rolled = checkpoint(lambda x: x.roll(1), logprobs, use_reentrant=False)
    logprobs.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rolled.sum().backward()


def test_a_write_to_what_a_checkpoint_will_use_again_is_refused():
    logits = defer_logits(*head())
    logprobs = checkpoint(lambda: scored(logits), use_reentrant=False)
    logits[[0]] *= 2
    with pytest.raises(RuntimeError, match="a checkpoint must use again"):
        logprobs.sum().backward()


def test_a_hook_never_gets_a_part_of_the_gradient():
    logits, calls = defer_logits(*head()), []
    loss = scored(logits).sum() + logits.sort(0).values.sum()
    logits.register_hook(calls.append)
    loss.backward()
    assert calls == [None]


def test_autocast_and_grad_mode_are_those_of_the_head(strict):
    with torch.autocast("cpu", torch.bfloat16):
        half, inside = strict(TOKENS), scored(strict(TOKENS))
    assert half.dtype == torch.bfloat16
    assert torch.equal(scored(half), inside)
    full, outside = strict(TOKENS), scored(strict(TOKENS))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(scored(full), outside)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            frozen, within = strict(TOKENS), scored(strict(TOKENS))
        assert not scored(frozen).requires_grad
        assert torch.equal(scored(frozen), within)


def test_a_head_frozen_after_the_forward_pass_is_as_it_was(strict):
    expected = gradients_of(strict, scored(strict(TOKENS)))
    logits = strict(TOKENS)
    strict.lm_head.requires_grad_(False)
    logprobs = scored(logits)
    strict.lm_head.requires_grad_(True)
    assert relative_error(gradients_of(strict, logprobs), expected) == 0


@pytest.mark.parametrize(
    "metric",
    [
        lambda logits: logits.argmax(-1),
        lambda logits: logits.max(dim=-1).indices,
        lambda logits: logits.topk(3).values,
        lambda logits: logits.mean(),
        lambda logits: logits.std(-1),
        lambda logits: logits.abs().max(),
        lambda logits: torch.isnan(logits).any(),
        lambda logits: logits.softmax(-1).square().sum(-1, keepdim=True),
        lambda logits: logits[..., [1, 5]],
        lambda logits: logits.log_softmax(-1).gather(-1, TOKENS[..., None].expand(2, 7, 3)),
        lambda logits: torch.nn.functional.cross_entropy(logits[0], TOKENS[0], label_smoothing=0.1),
        lambda logits: torch.nn.functional.cross_entropy(logits[0], TOKENS[0], torch.arange(101).to(logits)),
    ],
)
def test_metrics_run_in_bounded_memory(metric):
    same_as_dense(metric)
    logits = grpo_ops.compile(PlainLM(hidden=4), strict=True, options=grpo_ops.KernelOptions(row_tile=4))(TOKENS)
    with op_log() as log:
        metric(logits)
    assert log.largest <= 4 * 101


def test_nan_in_masked_rows_does_not_spread_on_the_chunked_route():
    hidden, weight, bias = head()
    mask = TOKENS % 3 != 0
    expected = dense_logprobs(linear(hidden, weight, bias).clamp(-2, 2), TOKENS) * mask
    logits = defer_logits(hidden.masked_fill(~mask[..., None], torch.nan), weight, bias).clamp(-2, 2)
    output = grpo_ops.grpo_loss(logits, TOKENS.masked_fill(~mask, -100), torch.tensor([1.0, -2.0]), mask=mask)
    torch.testing.assert_close(output.logprobs, expected)
    reference = -(expected * torch.tensor([[1.0], [-2.0]])).sum() / mask.sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, (hidden, weight, bias)) for loss in (output.loss, reference))
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.gather(-1, TOKENS[..., None] + 50),
        lambda logits: logits.log_softmax(-1).gather(-1, TOKENS[..., None] - 100),
        lambda logits: torch.nn.functional.cross_entropy(logits.flatten(0, 1), TOKENS.flatten() + 50),
    ],
)
def test_ids_outside_the_vocabulary_are_named(use):
    with pytest.raises(IndexError, match=r"token id -?\d+; expected ids in \[0, 101\)"):
        use(defer_logits(*head()))


def test_deferred_logits_cannot_be_made_directly():
    with pytest.raises(TypeError, match="defer_logits"):
        DeferredLogits(torch.zeros(3))


@pytest.mark.parametrize(
    "use",
    [lambda z, _: z.amax(-1), lambda z, ids: grpo_ops.grpo_loss(z, ids, torch.ones(2)).logprobs],
    ids=["chunk by chunk", "fused"],
)
def test_a_result_made_without_gradients_may_be_written_to_with_them(use):
    with torch.no_grad():
        result = use(grpo_ops.defer_logits(torch.randn(2, 3, 4), torch.randn(9, 4)), torch.ones(2, 3, dtype=torch.long))
    addend = torch.ones((), requires_grad=True)
    result += addend
    assert torch.autograd.grad(result.sum(), addend) == (6,)
