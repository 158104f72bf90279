"""Loss code that never mentions the library, on compiled models and through the torch.compile backend."""

import copy
import warnings

import pytest
import torch

import grpo_ops
from grpo_ops.logits.backend import fuse_heads
from profiling.spellings import CHUNKED, SPELLINGS
from tests.oracles import dense_logits, relative_error
from tests.support import PlainLM, gradients_of, op_log

VOCABULARY = 1009


def softcap(logits):
    return torch.tanh(logits * 9 / 3.0) * 3.0


def batch(size=3, length=40):
    ids = torch.randint(VOCABULARY, (size, length + 1))
    return ids, ids[:, 1:].contiguous(), torch.rand(size, length) > 0.3


def assert_same(model, values, reference, expected):
    assert values.dtype == torch.float32
    torch.testing.assert_close(values.double(), expected.double(), atol=2e-5, rtol=1e-5)
    assert relative_error(gradients_of(model, values), gradients_of(reference, expected)) < 2e-5


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_compiled_model_builds_no_logits(name, frozen):
    model = PlainLM(VOCABULARY, 8, tail=lambda logits: softcap(logits) * 1)
    model.lm_head.requires_grad_(not frozen)
    reference, (ids, tokens, mask) = copy.deepcopy(model), batch()
    grpo_ops.compile(model, strict=True, options=grpo_ops.KernelOptions(row_tile=16))
    with op_log() as log:
        values = SPELLINGS[name](model(ids), tokens, mask)
        assert log.largest <= 16 * VOCABULARY
    assert (log.calls["aten::tanh"] > 3) == (name in CHUNKED)  # the trunk has two, and gather applies the cap once
    assert_same(model, values, reference, SPELLINGS[name](reference(ids), tokens, mask))


@pytest.mark.parametrize("name", SPELLINGS)
def test_under_autocast(name):
    """The oracle is fp64 on the same rounded operands. The logits are spread, so that any wrong step shows."""
    model, (ids, tokens, mask), given = PlainLM(VOCABULARY, 8), batch(), []
    model.lm_head.weight.data.mul_(4)
    model.lm_head.register_forward_pre_hook(lambda head, args: given.append((*args, head.weight, head.bias)))
    with torch.autocast("cpu", torch.bfloat16):
        plain = SPELLINGS[name](model(ids), tokens, mask)
        values = SPELLINGS[name](grpo_ops.compile(model, strict=True)(ids), tokens, mask)
    exact = SPELLINGS[name](dense_logits(*(operand.bfloat16().double() for operand in given[0])), tokens, mask)
    assert values.dtype == plain.dtype
    # A bf16 result is rounded as plain PyTorch's is. An fp32 one has seen no rounded logit.
    assert relative_error(values, exact) <= (1e-6 if values.dtype == torch.float32 else relative_error(plain, exact))


def test_trl_s_own_functions():
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    def step(model):
        logits = model(ids)[:, :-1] / 0.8
        return selective_log_softmax(logits, tokens, row_mask=mask) + entropy_from_logits(logits, chunk_size=50)

    model, (ids, tokens, mask) = PlainLM(VOCABULARY, 8), batch()
    reference = copy.deepcopy(model)
    with op_log() as log:
        values = step(grpo_ops.compile(model, strict=True))
    assert log.calls["grpo_ops::sweep"] == len(ids)  # the entropy comes from the sweeps for logsumexp
    assert_same(model, values, reference, step(reference))


@pytest.mark.parametrize("name", ["log_probs_and_entropy_metric", "entropy_from_logsumexp"])
def test_consumers_share_a_sweep(name):
    model, (ids, tokens, mask) = grpo_ops.compile(PlainLM(VOCABULARY, 8)), batch()
    with op_log() as log:
        SPELLINGS[name](model(ids), tokens, mask)
    assert log.calls["grpo_ops::sweep"] == 1


def test_a_sweep_is_shared_by_rows_with_the_same_temperature_each():
    def step(model):
        logits, temperature = model(ids), torch.linspace(0.5, 2, 41)[:, None]
        scaled, other = logits / temperature, logits / temperature.flip(0)
        with op_log() as log:
            first = scaled.log_softmax(-1).gather(-1, ids[..., None])[..., 0] + (scaled.softmax(-1) * scaled).sum(-1)
            second = other.logsumexp(-1)
        sweeps.append(log.calls["grpo_ops::sweep"])
        twice = logits[:, [3, 3]] / temperature[:2]  # a row is cached for one temperature only
        return first + second + twice.logsumexp(-1)[:, :1] + twice[:, :1].logsumexp(-1)

    model, ids, sweeps = PlainLM(VOCABULARY, 8), batch()[0], []
    reference = copy.deepcopy(model)
    values = step(grpo_ops.compile(model, strict=True))
    assert sweeps == [2]  # one for each set of temperatures
    assert_same(model, values, reference, step(reference))


def test_a_loop_over_single_tokens_that_shares_no_sweep_is_said_to_be_slow():
    logits = grpo_ops.defer_logits(torch.randn(70, 4), torch.randn(9, 4))
    with pytest.warns(UserWarning, match="one token at a time") as caught:
        torch.stack([row.amax(-1) for row in logits])
    assert len(caught) == 1


def test_sweeps_are_not_shared_between_temperatures_or_from_no_grad():
    def step(model):
        logits = model(ids)
        with torch.no_grad():
            metric = logits.logsumexp(-1)
        return metric + logits.logsumexp(-1) + (logits / 2).logsumexp(-1) + logits.detach().logsumexp(-1)

    model, ids = PlainLM(VOCABULARY, 8), batch()[0]
    reference = copy.deepcopy(model)
    assert_same(model, step(grpo_ops.compile(model, strict=True)), reference, step(reference))


class Recording:
    """The pass followed by AOTAutograd alone, which is quicker than Inductor and shows what is left to compute."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph_module, example_inputs):
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        fuse_heads(graph_module)
        return aot_autograd(fw_compiler=self.note, partition_fn=min_cut_rematerialization_partition)(
            graph_module, example_inputs
        )

    def note(self, graph_module, _):
        from functorch.compile import make_boxed_func

        self.graphs.append(graph_module.graph)
        return make_boxed_func(graph_module.forward)

    def builds_logits(self):
        values = [
            node.meta.get("val")
            for graph in self.graphs
            for node in graph.nodes
            if node.op == "call_function" and node.users
        ]
        return any(
            isinstance(v, torch.Tensor)
            and v.ndim > 1
            and str(v.shape[-1]) == str(VOCABULARY)
            and 0 not in v.stride()[-1:]
            for v in values
        )

    def count(self, name):
        return sum(str(node.target).startswith(f"grpo_ops.{name}.") for graph in self.graphs for node in graph.nodes)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_backend_builds_no_logits(name):
    model, (ids, tokens, mask) = PlainLM(VOCABULARY, 8, tail=lambda logits: softcap(logits) * 1), batch()
    reference, backend = copy.deepcopy(model), Recording()
    step = torch.compile(
        lambda *args: SPELLINGS[name](model(ids), *args), backend=backend, fullgraph=True, dynamic=True
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="grpo_ops")
        values = step(tokens, mask)
    assert_same(model, values, reference, SPELLINGS[name](reference(ids), tokens, mask))
    assert not backend.builds_logits()
    if name in ("log_probs_and_entropy_metric", "entropy_from_logsumexp"):
        assert backend.count("sweep") == 1


def test_backend_names_what_builds_the_logits():
    model, ids = PlainLM(VOCABULARY, 8), batch()[0]
    reference, backend = copy.deepcopy(model), Recording()
    step = torch.compile(lambda model: model(ids).roll(1, 0).logsumexp(-1), backend=backend, fullgraph=True)
    with pytest.warns(UserWarning, match=r"`roll` at .*spellings.py:\d+ builds the logits"):
        values = step(model)
    assert_same(model, values, reference, reference(ids).roll(1, 0).logsumexp(-1))
    assert backend.builds_logits()  # so it can see them, where other tests expect none


def write_through_a_view(logits, hidden):
    logits[:, 1:].div_(0.5)
    return logits.logsumexp(-1)


def write_through_an_unknown_view(logits, hidden):
    logits.expand(2, 5, -1).add_(3)
    return logits.logsumexp(-1)


def write_to_the_parent_of_a_written_view(logits, hidden):
    view = logits[:, 1:].mul_(2)
    logits.mul_(3)
    return view.logsumexp(-1)


def write_to_the_hidden_states(logits, hidden):
    hidden.mul_(2)
    return logits.logsumexp(-1)


def write_that_an_unknown_view_shows(logits, hidden):
    view = logits.expand(2, 5, -1)
    logits.div_(0.5)
    return view.sort(0).values


def write_to_the_result_of_an_earlier_linear(logits, hidden):
    earlier = logits[..., :8]
    later = torch.nn.functional.linear(earlier, hidden[0])
    logits.mul_(2)
    return later.logsumexp(-1)


def write_that_another_user_reads(logits, hidden):
    logits.div_(0.5)
    return logits.logsumexp(-1) + logits.sort(0).values[..., 0]


@pytest.mark.filterwarnings("ignore:grpo_ops")
@pytest.mark.parametrize("use", [value for name, value in list(globals().items()) if name.startswith("write_")])
def test_backend_respects_writes(use):
    def step(hidden, weight):
        hidden = hidden * 1
        return use(torch.nn.functional.linear(hidden, weight), hidden)

    inputs = torch.randn(2, 5, 8), torch.randn(VOCABULARY, 8)
    torch.testing.assert_close(torch.compile(step, backend=Recording(), fullgraph=True)(*inputs), step(*inputs))


@pytest.mark.slow
def test_backend_by_name_on_a_transformer_with_many_shapes():
    from torch._dynamo.utils import counters

    from tests import tiny_models

    def loss_of(model, ids, advantages):
        logits = model(ids, use_cache=False).logits
        return grpo_ops.grpo_loss(logits[:, :-1], ids[:, 1:], advantages, temperature=0.7).loss

    model, _ = tiny_models.build("gemma2", num_hidden_layers=1, layer_types=["full_attention"])
    reference, step = copy.deepcopy(model), torch.compile(loss_of, backend="grpo_ops", fullgraph=True, dynamic=True)
    counters.clear()
    for size, length in [(2, 9), (3, 5), (5, 13), (7, 4)]:
        ids, advantages = torch.randint(10, 150, (size, length)), torch.randn(size)
        loss = step(model, ids, advantages)
        assert_same(model, loss, reference, loss_of(reference, ids, advantages))
    assert counters["stats"]["unique_graphs"] == 1
    with torch.profiler.profile() as profile:
        step(model, ids, advantages)
    assert "grpo_ops::loss_sweep" in {event.name for event in profile.events()}
