"""`trunk_backend`, and `torch.compile` around a compiled model."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import grpo_ops
from tests import tiny_models
from tests.oracles import relative_error
from tests.support import PlainLM, assert_same_scores, gradients_of, op_log, score

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def test_trunk_backend_compiles_the_blocks_but_not_for_generation():
    (model, inputs), backend = tiny_models.build("gemma2"), CompileCounterWithBackend("eager")
    inputs["use_cache"] = False
    expected, tokens = score(model, inputs, deferred=False), model.generate(inputs["input_ids"], max_new_tokens=3)
    keys = list(model.state_dict())
    grpo_ops.compile(model, strict=True, trunk_backend=backend)
    assert_same_scores(score(model, inputs, deferred=True), expected)
    frames = backend.frame_count
    assert 1 <= frames <= 2
    assert torch.equal(model.generate(inputs["input_ids"], max_new_tokens=3), tokens)
    assert list(model.state_dict()) == keys
    grpo_ops.uncompile(model)(inputs["input_ids"][:, :3])
    assert backend.frame_count == frames


def test_trunk_backend_inductor():
    model, inputs = PlainLM(), {"input_ids": torch.randint(101, (2, 7))}
    expected = score(model, inputs, deferred=False)
    grpo_ops.compile(model, strict=True, trunk_backend="inductor")
    assert_same_scores(score(model, inputs, deferred=True), expected)


@pytest.mark.parametrize("compile_first", [False, True])
def test_torch_compile_around_a_compiled_model(compile_first):
    (model, inputs), backend = tiny_models.build("gemma2"), CompileCounterWithBackend("eager")
    inputs["use_cache"] = False
    expected = score(model, inputs, deferred=False)
    if compile_first:
        model_wrapper = torch.compile(grpo_ops.compile(model, strict=True), backend=backend)
    else:
        model_wrapper = grpo_ops.compile(torch.compile(model, backend=backend), strict=True)
    for _ in range(3):
        logprobs, gradients = score(model_wrapper, inputs, deferred=True)
        gradients = {name.removeprefix("_orig_mod."): gradient for name, gradient in gradients.items()}
        assert_same_scores((logprobs, gradients), expected)
    assert backend.frame_count <= 2
    assert backend.op_count > 50  # the trunk is in a graph


def test_the_module_s_own_compile_method():
    model, inputs = PlainLM(), {"input_ids": torch.randint(101, (2, 7))}
    expected, backend = score(model, inputs, deferred=False), CompileCounterWithBackend("eager")
    grpo_ops.compile(model, strict=True).compile(backend=backend)
    assert_same_scores(score(model, inputs, deferred=True), expected)
    assert backend.op_count > 0


@pytest.mark.filterwarnings("error:grpo_ops")
def test_a_compiled_step_around_a_compiled_model():
    def step(ids, advantages):
        return grpo_ops.grpo_loss(model(ids)[:, :-1] / 0.7, ids[:, 1:], advantages).loss

    model, ids, advantages = PlainLM(), torch.randint(101, (2, 20)), torch.tensor([1.0, -2.0])
    expected = gradients_of(model, step(ids, advantages))
    grpo_ops.compile(model, strict=True)
    compiled = torch.compile(step, backend="aot_eager")
    for _ in range(2):
        assert relative_error(gradients_of(model, compiled(ids, advantages)), expected) < 1e-5
    with op_log() as log:
        compiled(ids, advantages)
    assert log.calls["grpo_ops::loss_sweep"] == 1
