"""What only shows after many steps, after an exception, or with a second thread."""

import collections
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import grpo_ops
from grpo_ops.logits.passes.rewrite import program_for
from tests import tiny_models
from tests.support import PlainLM, assert_same_scores, score

pytestmark = pytest.mark.slow


def training_step(model, optimizer, step):
    """Shapes, slices and the temperature change on every step."""
    size, length, temperature = 1 + step % 3, 3 + step % 17, 1.1 + step / 2000
    ids = torch.randint(10, 100, (size, length))
    if step % 20 == 0:
        with grpo_ops.generation_mode(model):
            ids = model.generate(ids, max_new_tokens=2, do_sample=True, pad_token_id=0)
    kept = 1 + step % (length - 1)
    tokens = ids[:, -kept:]
    with torch.no_grad():
        old = grpo_ops.selective_log_softmax(model(ids).logits[:, -kept - 1 : -1] / temperature, tokens)
    logits = model(ids).logits[:, -kept - 1 : -1]
    if step % 2:
        loss = grpo_ops.grpo_loss(logits, tokens, torch.randn(size), old_logprobs=old, temperature=temperature).loss
    else:
        logits.div_(temperature)
        loss = (logits.log_softmax(-1).gather(-1, tokens[..., None]) - logits.amax(-1, keepdim=True)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def census():
    objects = gc.get_objects()
    tensors = [value for value in objects if issubclass(type(value), torch.Tensor)]
    return collections.Counter(objects=len(objects), tensors=len(tensors), passes=program_for.cache_info().misses)


def test_a_thousand_steps_leave_nothing_behind_without_the_garbage_collector():
    model, _ = tiny_models.build("gemma2", num_hidden_layers=1, layer_types=["full_attention"])
    optimizer = torch.optim.SGD(grpo_ops.compile(model, strict=True).train().parameters(), lr=1e-3)
    gc.collect()
    gc.disable()
    try:
        for step in range(1000):
            if step == 200:
                early = census()
            training_step(model, optimizer, step)
        growth = census() - early
    finally:
        gc.enable()
    assert growth["tensors"] == growth["passes"] == 0, growth
    assert growth["objects"] < 800, growth  # less than one for each step


@pytest.mark.filterwarnings("ignore:grpo_ops")
@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.logsumexp(-1),
        lambda logits: logits.amax(-1),
        lambda logits: logits.roll(1, 0),
        lambda logits: logits.sin_(),
    ],
)
def test_hidden_states_are_freed_at_once(use):
    model, seen = grpo_ops.compile(PlainLM()), []
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(weakref.ref(args[0].untyped_storage())))
    gc.disable()
    try:
        loss = use(model(torch.randint(101, (2, 7)))).sum()
        assert seen[0]() is not None
        loss.backward()
        assert seen[0]() is None  # although the loss and its graph are still held
    finally:
        gc.enable()


def test_the_same_inputs_give_the_same_bits():
    model, inputs = tiny_models.build("gemma2")
    first, second = (score(grpo_ops.compile(copy.deepcopy(model)), inputs, deferred=True) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


class Interruption(BaseException):
    pass


def interrupt(*args):
    raise Interruption


@pytest.mark.parametrize("place", ["trunk", "head", "backward"])
def test_an_exception_leaves_the_model_usable(place):
    model, inputs = PlainLM(head=nn.Sequential(nn.Linear(32, 101))), {"input_ids": torch.randint(101, (2, 7))}
    expected = score(model, inputs, deferred=False)
    grpo_ops.compile(model, strict=True)
    register = {
        "trunk": model.blocks[1].register_forward_hook,
        "head": model.lm_head[0].register_forward_hook,
        "backward": model.blocks[1][0].weight.register_hook,
    }
    with register[place](interrupt), pytest.raises(Interruption):
        score(model, inputs, deferred=True)
    assert "forward" not in vars(model.lm_head)
    assert type(model.lm_head(torch.randn(2, 7, 32))) is torch.Tensor
    assert_same_scores(score(model, inputs, deferred=True), expected)


def test_threads_do_not_disturb_each_other():
    """Each thread waits inside its head for the others. One of them runs a model that is not compiled."""
    barrier, ids = threading.Barrier(3, timeout=60), torch.randint(101, (2, 7))

    def meet(*_):
        barrier.wait()

    def train(model, dtype, deferred):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
        for _ in range(5):
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                logits = model(ids)
            assert (logits.dtype, isinstance(logits, grpo_ops.DeferredLogits)) == (dtype, deferred)
            losses.append(-grpo_ops.selective_log_softmax(logits, ids).mean())
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    models = [PlainLM(head=nn.Sequential(nn.Linear(32, 101))) for _ in range(3)]
    models = [grpo_ops.compile(models[0], strict=True), grpo_ops.compile(models[1], strict=True), models[2]]
    settings = [torch.float32, torch.bfloat16, torch.float32], [True, True, False]
    expected = list(map(train, copy.deepcopy(models), *settings))
    for model in models:
        model.lm_head[0].register_forward_pre_hook(meet)
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(train, models, *settings)), expected, atol=0, rtol=0)
