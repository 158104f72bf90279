"""`Rollouts` on several ranks, beside one process that takes TRL's loss on the uncut batch."""

import copy
import functools
import os
from random import Random

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import grpo_ops
from grpo_ops import LossConfig, Rollouts
from tests.distributed.ranks import device, on_ranks
from tests.distributed.training import shard, whole
from tests.distributed.zero import full_weights, import_deepspeed, zero_config
from tests.observe import products
from tests.oracles import assert_near
from tests.sharing import groups
from tests.step.alone import logprobs_alone, take_gradients
from tests.step.test_rollouts import plain_gradient, with_dropout
from tests.step.trees import TOLERANCE, Step, gradients_of, groups_of, logits_alone, pad, tiny_llama

pytestmark = pytest.mark.slow
IN_FP32 = 1e-4


def wrapped(model, wrapper):
    model = model.to(device())
    if wrapper.startswith("ddp"):
        return DistributedDataParallel(model, static_graph="static" in wrapper)
    if wrapper == "hsdp":
        mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("replicate", "shard"))
        return shard(model, "root", False, mesh=mesh)
    return shard(model, *{"fsdp2": ("root", False), "fsdp2, own head": ("own", True)}[wrapper])


def dealt(seed, rows, rank=None, ranks=None):
    """This rank's rows. Some ranks get none."""
    random, ranks = Random(seed), ranks or dist.get_world_size()
    owners = random.choices(range(ranks), [random.random() ** 2 for _ in range(ranks)], k=rows)
    return [row for row in range(rows) if owners[row] == (dist.get_rank() if rank is None else rank)]


def assert_random_steps(wrapper, seeds):
    for checkpointing in (None, False, True):
        reference = tiny_llama()
        model = wrapped(tiny_llama(checkpointing=checkpointing), wrapper)
        for seed in (next(seeds) for _ in range(3)):
            step, budget = Step.random(seed, reference), Random(seed).choice([1, 8, 20, 8192])
            step.assert_matched(model, dealt(seed, len(step.prompts)), budget, as_lists=seed % 2 == 0)
            assert_near(gradients_of(model), step.gradient, TOLERANCE, floor=1e-3)


@pytest.mark.parametrize(
    ("wrapper", "first"), [("ddp", 100), ("ddp, static", 160), ("fsdp2", 110), ("fsdp2, own head", 120)]
)
@on_ranks(2)
def test_random_steps_on_two_ranks(wrapper, first):
    assert_random_steps(wrapper, iter(range(first, 999)))


@pytest.mark.parametrize(("wrapper", "first"), [("ddp", 130), ("fsdp2", 140)])
@on_ranks(3)
def test_random_steps_on_three_ranks(wrapper, first):
    assert_random_steps(wrapper, iter(range(first, 999)))


@on_ranks(4)
def test_random_steps_on_a_mesh_of_shards_and_replicas():
    assert_random_steps("hsdp", iter(range(150, 999)))


def assert_steps_alike(model, read_weights, optimizer_step, **settings):
    """SGD at a rate of 1 takes the gradient off the weights, whichever wrapper holds it."""
    reference = tiny_llama()
    for seed in range(200, 204):
        before = torch.cat([each.flatten() for each in read_weights()])
        torch.nn.utils.vector_to_parameters(before.double().cpu(), reference.parameters())
        step = Step.random(seed, reference)
        step.assert_matched(model, dealt(seed, len(step.prompts)), 8, tolerance=IN_FP32, **settings)
        optimizer_step()
        after = torch.cat([each.flatten() for each in read_weights()])
        assert_near((before - after) / 0.1, step.gradient, 10 * IN_FP32, floor=1e-1)


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP])
@on_ranks(2)
def test_fsdp1(strategy):
    settings = dict(auto_wrap_policy=ModuleWrapPolicy({LlamaDecoderLayer}), use_orig_params=True, device_id=device())
    model = FullyShardedDataParallel(tiny_llama(torch.float32, False), sharding_strategy=strategy, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def weights():
        with FullyShardedDataParallel.summon_full_params(model):
            return [each.detach().clone() for each in model.parameters()]

    assert_steps_alike(model, weights, lambda: (optimizer.step(), optimizer.zero_grad()))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("through_accelerate", [False, True])
@on_ranks(2)
def test_zero_takes_one_step_for_each_call(stage, through_accelerate):
    model, deepspeed = tiny_llama(torch.float32, stage == 3 or None).to(device()), import_deepspeed()
    parameters = list(model.parameters())
    optimizer, weights = torch.optim.SGD(parameters, 0.1), functools.partial(full_weights, parameters)
    if through_accelerate:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        plugin = DeepSpeedPlugin(hf_ds_config=zero_config(stage), zero3_init_flag=False)
        handlers = [InitProcessGroupKwargs(backend=dist.get_backend())]
        accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=handlers)
        engine, optimizer = accelerator.prepare(model, optimizer)
        assert_steps_alike(engine, weights, optimizer.step, backward=accelerator.backward)
    else:
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=zero_config(stage))[0]
        assert_steps_alike(engine, weights, engine.step)
    assert engine.global_steps == 4
    if through_accelerate:  # a loss that fails on one rank must not step the optimiser
        rollouts = Rollouts(*groups_of(2, 2, 9, 3))
        with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
            rollouts.loss_backward(
                engine, lambda logits, *_: logits[..., 0].sum() * (1 / dist.get_rank()), backward=accelerator.backward
            )
        assert engine.global_steps == 4


@on_ranks(4)
def test_ranks_that_split_the_head_are_not_data_parallel():
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    model, step = tiny_llama().to(device()), Step.random(7, tiny_llama())
    parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    shard(model, "own", True, mesh=mesh["dp"])
    step.assert_matched(model, list(range(len(step.prompts)))[mesh["dp"].get_local_rank() :: 2], 8)
    assert_near(gradients_of(model), step.gradient, TOLERANCE)


def own_half(*columns):
    return [each[dist.get_rank() :: 2] for each in columns]


@pytest.mark.parametrize("max_tokens", [184, 8192])
@on_ranks(2)
def test_groups_that_are_dealt_over_the_ranks_keep_their_lead(max_tokens):
    model, reductions = wrapped(tiny_llama(torch.float32, False, num_hidden_layers=4), "ddp"), []
    prompts, completions, advantages = own_half(*groups_of(2, 8, 160, 24), torch.randn(16))

    def reduce(_, bucket):
        reductions.append(bucket.is_last())
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0] / 2)

    def row_by_row():
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = torch.tensor([prompt + completion], device=device())
            model(ids, logits_to_keep=25).logits.log_softmax(-1).sum().backward()

    plain = products(row_by_row)
    model.register_comm_hook(None, reduce)
    ours = products(lambda: Rollouts(prompts, completions, max_tokens=max_tokens).grpo_backward(model, advantages))
    assert plain >= 3.5 * ours > 0
    assert sum(reductions) == 1


@on_ranks(2)
def test_a_loss_of_one_s_own_sees_the_step_s_largest_t():
    reference, (prompts, completions) = tiny_llama(), groups_of(2, 4, 12, 6)
    completions = [each[: 6 - 3 * (row % 2)] for row, each in enumerate(completions)]
    weights, features = torch.randn(8, 6), torch.randn(8, 3)  # three columns are one rank's T, and no tokens

    def fn(logits, tokens, mask, weights, features):
        assert (logits.shape[1], weights.shape[1], features.shape[1]) == (6, 6, 3)
        logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        return ((logprobs * mask * weights).sum(1) * features.sum(1)).sum() / 8

    tokens = pad(completions)
    expected = fn(logits_alone(reference, prompts, completions), tokens, tokens != 0, weights, features)
    expected.backward()
    model = wrapped(tiny_llama(), "fsdp2")
    prompts, completions, weights, features = own_half(prompts, completions, weights, features)
    rollouts = Rollouts(prompts, completions, max_tokens=10)
    loss = rollouts.loss_backward(model, fn, weights[:, : len(completions[0])], features)
    assert_near([loss, gradients_of(model)], [expected, gradients_of(reference)], TOLERANCE)


@on_ranks(2)
def test_a_sharded_model_shares_under_dropout():
    model, (prompts, completions) = with_dropout("adapter", False).to(device()), groups_of(3, 4, 20, 5)
    shard(model, "root", False)
    rollouts = Rollouts(*own_half(prompts, completions), max_tokens=12)
    report = str(grpo_ops.explain(model, lambda: rollouts.grpo_backward(model, torch.randn(6))))
    assert "76 are carried" in report  # three prompts, of which one is on both ranks
    assert "rank 1:" in report
    assert gradients_of(model).norm() > 0


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ["vlm:llava", "vlm:qwen2_vl"])
@on_ranks(2)
def test_passes_without_images(wrapper, name):
    """Only one row has an image, and in the second step it has no gradient."""
    model, inputs = groups.build(name)
    rows, reference = groups.rows_with_images(inputs), copy.deepcopy(model)
    for row in (1, 2, 3):
        rows.prompts[row], rows.inputs[row] = torch.randint(10, 150, (6 + row,)), {}
        rows.per_token[row] = {key: torch.zeros(6 + row, dtype=torch.long) for key in rows.per_token[0]}
    if wrapper == "fsdp2":
        for block in (each for each in model.modules() if type(each).__name__.endswith(("Layer", "VisionBlock"))):
            torch.distributed.fsdp.fully_shard(block, mesh=init_device_mesh(device().type, (2,)))
        model = torch.distributed.fsdp.fully_shard(model.to(device()), mesh=init_device_mesh(device().type, (2,)))
    else:  # a tower's last layers may never be used
        model = DistributedDataParallel(model.to(device()), find_unused_parameters=name == "vlm:llava")
    own = {key: [each.get(key) for each in rows.inputs] for key in rows.inputs[0]}
    own |= {key: [each[key] for each in rows.per_token] for key in rows.per_token[0]}
    own = dict(zip(own, own_half(*own.values()), strict=True))
    rollouts = Rollouts(*own_half(rows.prompts, rows.completions), max_tokens=1, **own)
    lengths = torch.tensor([len(each) for each in rows.completions])
    for advantages in (torch.tensor([1.0, -2, 3, 1]), torch.tensor([0.0, -2, 3, 1])):
        (-(logprobs_alone(reference, rows) * advantages.repeat_interleave(lengths)).mean()).backward()
        rollouts.grpo_backward(model, *own_half(advantages), score_all=False)
        found = [whole(torch.zeros_like(each) if each.grad is None else each.grad) for each in model.parameters()]
        assert_near(torch.cat([each.flatten() for each in found]), take_gradients(reference), IN_FP32)
        model.zero_grad()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@on_ranks(2)
def test_bad_input_on_one_rank_raises_on_all_and_changes_nothing(wrapper):
    model, (prompts, completions), is_bad = wrapped(tiny_llama(), wrapper), groups_of(1, 4, 9, 3), dist.get_rank() == 1
    advantages = [1.0, -1, 2, 0]

    def step(ids=completions, advantages=advantages, temperature=1.0, mask=None, **settings):
        rollouts = Rollouts(prompts, ids, temperature=temperature, mask=mask, max_tokens=5)
        rollouts.grpo_backward(model, advantages, **settings)

    for mistake, error, message in [
        (dict(advantages=advantages[1:]), ValueError, r"advantages has shape \(3,\)"),
        (dict(ids=completions[1:]), ValueError, "completion_ids has 3 rows"),
        (dict(mask=[[1, 1]] * 4), ValueError, "mask has 2 entries in row 0"),
        (dict(ids=[[999]] * 4), IndexError, "completion_ids holds the token id 999"),
        (dict(old_logprobs=torch.zeros(4, 3)), ValueError, "whether old_logprobs is given is True on rank 1"),
        (dict(config=LossConfig(epsilon=0.1)), ValueError, "config is .* on rank 1"),
        (dict(temperature=0.5), ValueError, "temperature is 0.5 on rank 1"),
        (dict(backward=3), TypeError, "backward is a int"),
    ]:
        with pytest.raises(error, match=message):
            step(**mistake if is_bad else {})
    with pytest.raises(ValueError, match="call is 'logprobs' on rank 1"):
        Rollouts(prompts, completions).logprobs(model) if is_bad else step()
    assert all(each.grad is None for each in model.parameters())

    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        Rollouts(prompts, completions, max_tokens=5).loss_backward(model, lambda z, *_: z[..., 0].sum() * (1 / is_bad))
    model.zero_grad()
    step()
    expected = plain_gradient(tiny_llama(), prompts, completions, torch.tensor(advantages))
    assert_near(gradients_of(model), expected, TOLERANCE)


@on_ranks(2)
def test_a_group_must_suit_the_wrapper():
    model, rows = tiny_llama().to(device()), groups_of(1, 4, 9, 3)
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    rollouts = Rollouts(*own_half(*rows), group=dist.group.WORLD)
    assert_near(rollouts.logprobs(model), Rollouts(*own_half(*rows)).logprobs(model), TOLERANCE)
    with pytest.raises(ValueError, match="nothing reduces this LlamaForCausalLM's gradients"):
        rollouts.grpo_backward(model, [1.0, 2.0])
    with pytest.raises(ValueError, match="group has 1 ranks; expected the 2 of the model's wrapper"):
        Rollouts(*rows, group=alone).logprobs(wrapped(model, "fsdp2"))
    with pytest.raises(ValueError, match="composable `replicate`"):
        Rollouts(*rows).grpo_backward(replicate(tiny_llama().to(device())), [1.0] * 4)
