"""Ranks whose batches have different trees, or nothing to share."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import PrepareModuleInput, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import grpo_ops
from grpo_ops.sharing import audit
from grpo_ops.sharing.running import listening
from tests import tiny_models
from tests.distributed import training
from tests.distributed.ranks import device, on_ranks
from tests.distributed.test_deepspeed import ZeroTrainer
from tests.distributed.training import Batch, Reference, Trainer, assert_trains_alike, build, shard
from tests.sharing import groups
from tests.sharing import test_known_code as known
from tests.sharing import test_own_batches as own
from tests.sharing import test_packed_rows as packing
from tests.step.alone import logprobs_together

pytestmark = pytest.mark.slow
_batch_of = training.batch_of


def batch_of(step, *_):
    """First only rank 0 has a prefix to share. Then each has a tree of its own."""
    batch = _batch_of(step)
    ids = batch.ids.clone()
    ids[:4, :6] = ids[0, :6].clone()
    ids[4:, : 4 * step] = ids[4, : 4 * step].clone()
    return Batch(ids, batch.mask, batch.advantages)


def trainer_for(layout, model):
    if layout == "zero 3":
        return ZeroTrainer(model, 3)
    if layout.startswith("fsdp 1"):
        units = set(model.get_decoder().layers)
        if layout.endswith("within checkpoints"):  # as PEFT's and verl's policies wrap each adapter
            model.gradient_checkpointing_enable({"use_reentrant": False})
            units |= {each for each in model.get_decoder().layers.modules() if isinstance(each, torch.nn.Linear)}
        policy = CustomPolicy(units.__contains__)
        wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device(), use_orig_params=True)
        trainer = Trainer(wrapped)
        trainer.weights = lambda: summoned(wrapped)
        return trainer
    return Trainer(DistributedDataParallel(model) if layout == "ddp" else shard(model, "root", True))


def summoned(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return [parameter.detach().clone() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("layout", "kind", "way"),
    [
        ("ddp", "llama", "completion_forward"),
        ("ddp", "lfm2", "compile"),
        ("fsdp 2", "llama", "compile"),
        ("fsdp 2", "llama", "completion_forward"),
        ("fsdp 2", "gpt_neox_japanese", "completion_forward"),  # its packed form raises in the middle of a block
        ("fsdp 1", "llama", "completion_forward"),
        ("fsdp 1, with units within checkpoints", "qwen3", "compile"),
        ("fsdp 1, with units within checkpoints", "lfm2", "compile"),
        ("zero 3", "llama", "completion_forward"),
        ("zero 3", "lfm2", "compile"),
        ("zero 3", "gpt_neox_japanese", "completion_forward"),
    ],
)
@on_ranks(2)
def test_each_rank_has_its_own_tree(layout, kind, way):
    training.batch_of = batch_of
    if kind == "llama":
        model = build(checkpointing=False, lora=["q_proj", "up_proj"] if layout == "zero 3" else None)
    else:
        model = groups.build(kind, use_cache=False)[0].to(device()).train()
    reference, trainer = Reference(model), trainer_for(layout, model)
    if way == "compile":
        grpo_ops.compile(trainer.model, strict=True, share_prefixes=True)
    else:  # the last token predicts one more, so that the logits are as wide as the ids
        trainer.logits = lambda batch: (
            grpo_ops.completion_forward(trainer.model, batch.ids[:, :1], batch.ids.roll(-1, 1)).logits
        )
    with listening() as outcomes:
        assert_trains_alike(trainer, reference)
    form = "packed" if kind in ("llama", "qwen3") else "token-wise"
    assert [each.form for each in outcomes] == ["plain" if dist.get_rank() else form] * 2 + [form] * 2


@pytest.mark.parametrize("parent", ["feed_forward", "self_attn"])
@on_ranks(2)
def test_compiled_blocks_and_inner_units_within_checkpoints(parent):
    """One rank runs token-wise and the other plain, and both must gather the weights in one order.

    Only a block with units inside may break its graph for that.
    """
    model = groups.build("lfm2", use_cache=False)[0].to(device()).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    reference, batches = copy.deepcopy(model), [torch.arange(10, 46, device=device()).view(4, 9) for _ in range(2)]
    batches[0][:, :6] = 10
    for layer in model.model.layers:
        within = getattr(layer, parent).modules() if hasattr(layer, parent) else ()
        for unit in [*(each for each in within if isinstance(each, torch.nn.Linear)), layer]:
            fully_shard(unit)
        layer.feed_forward.compile(backend="aot_eager", fullgraph=parent != "feed_forward")
    grpo_ops.compile(fully_shard(model), share_prefixes=True)
    with listening() as outcomes:
        model(batches[dist.get_rank()]).logits.logsumexp(-1).sum().backward()
    assert [each.form for each in outcomes] == ["plain" if dist.get_rank() else "token-wise"]
    (reference(torch.cat(batches)).logits.logsumexp(-1).sum() / 2).backward()
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_trunk_whose_tokens_are_split_over_ranks_is_not_probed():
    model, mesh = build(), init_device_mesh(device().type, (2,))
    batch = {name: ids.to(device()) for name, ids in groups.grouped_rows(scale=2).batch().items()}
    expected = logprobs_together(model, batch)
    plan = {
        "post_attention_layernorm": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
        ),
        "mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True),
    }
    parallelize_module(model.model.layers[0], mesh, plan)
    with listening() as outcomes:
        torch.testing.assert_close(logprobs_together(model, batch), expected, rtol=0, atol=2e-5)
    assert "split over ranks" in outcomes[0].why


@on_ranks(2)
def test_one_rank_evaluates_alone_and_one_has_a_hook():
    model, batch = build(), {name: ids.to(device()) for name, ids in groups.grouped_rows().batch().items()}
    if dist.get_rank() == 0:
        with torch.no_grad(), listening() as outcomes:
            grpo_ops.completion_forward(model.eval(), **batch)
        assert outcomes[0].form == "packed"
    shard(model.train(), "root", True)
    if dist.get_rank() == 1:
        model.model.norm.register_forward_hook(lambda *_: None)
    with listening() as outcomes:
        grpo_ops.selective_log_softmax(
            grpo_ops.completion_forward(model, **batch).logits, batch["completion_ids"]
        ).sum().backward()
    assert ("another rank", "custom code")[dist.get_rank()] in outcomes[0].why


def ragged(rank):
    """Only rank 0 has anything to share."""
    inputs = own.counted(own.padded(groups.grouped_rows(scale=3)))
    if rank:
        inputs = {"input_ids": torch.randint(150, (8, 9)), "use_cache": False}
    return {name: each.to(device()) if torch.is_tensor(each) else each for name, each in inputs.items()}


@pytest.mark.parametrize("layout", ["fsdp 2", "fsdp 1", "zero 3"])
@on_ranks(2)
def test_an_audit_that_fails_on_one_rank_is_heard_on_all(layout):
    def in_a_long_row(_, inputs, hidden):
        return 30 * hidden if hidden.shape[1] > 24 else hidden

    def wide_batch_of(step, *_):
        batch = _batch_of(step)
        ids = batch.ids.clone()
        ids[:4, :5] = ids[0, :5].clone()
        return Batch(ids, torch.ones_like(batch.mask), batch.advantages)

    training.batch_of = wide_batch_of
    model = build(checkpointing=False)
    model.model.layers[0].mlp.up_proj.register_forward_hook(in_a_long_row)
    reference, trainer = Reference(model), trainer_for(layout, model)
    grpo_ops.compile(trainer.model, share_prefixes=True)
    with listening() as outcomes, warnings.catch_warnings(record=True, action="always") as caught:
        assert_trains_alike(trainer, reference)
    told = [each for each in caught if "differed from its plain forward pass" in str(each.message)]
    assert len(told) == (dist.get_rank() == 0)  # the other has nothing to share
    assert {each.form for each in outcomes} == {"plain"}


needs_kolibri = pytest.mark.skipif("kolibri1_1" not in tiny_models.model_types(), reason="not in this transformers")


@pytest.mark.parametrize("kind", [pytest.param("kolibri1_1", marks=needs_kolibri), "dynamic"])
@on_ranks(2)
def test_what_only_real_rows_show_under_fsdp(kind):
    if kind == "dynamic":
        model, inputs = known.with_long_rope(kind), known.padded_beyond_its_rows()
    else:
        model, inputs = groups.build(kind)[0], ragged(dist.get_rank())
    expected = own.step(copy.deepcopy(model), inputs)[0]
    grpo_ops.compile(shard(model, "root", True), share_prefixes=True)
    logits = model(**inputs).logits
    ids, mask = inputs["input_ids"], inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    found = grpo_ops.selective_log_softmax(logits[:, :-1] / 0.8, ids[:, 1:])[mask[:, 1:] * mask[:, :-1] != 0]
    torch.testing.assert_close(found.detach(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("bounds", [False, True])
@on_ranks(2)
def test_packed_rows_on_one_rank_and_nothing_to_share_on_the_other(bounds):
    """The ranks take turns, after a call in which neither has packed rows, so that only one lacks a verdict."""
    model, rank = groups.build("llama")[0].to(device()), dist.get_rank()
    apart = {"input_ids": torch.arange(10, 46).view(4, 9), "use_cache": False}
    rows = packing.packed(packing.groups(), bounds=bounds)
    apart, rows = ({k: v.to(device()) if torch.is_tensor(v) else v for k, v in each.items()} for each in (apart, rows))
    reference = copy.deepcopy(model)
    grpo_ops.compile(shard(model, "root", True), share_prefixes=True, strict=True)

    def scored(model, inputs):
        logprobs = model(**inputs).logits.log_softmax(-1).gather(-1, inputs["input_ids"].roll(-1, 1)[..., None])
        logprobs.sum().backward()
        return logprobs.detach()

    for batches in [(apart, apart), (rows, apart), (apart, rows), (rows, apart)]:
        expected = [scored(reference, each) for each in batches]
        with listening() as outcomes:
            torch.testing.assert_close(scored(model, batches[rank]), expected[rank], rtol=0, atol=2e-5)
        assert [each.form for each in outcomes] == ["packed" if batches[rank] is rows else "plain"]
    ours = torch.cat([each.grad.full_tensor().flatten() for each in model.parameters()])
    mean = torch.cat([each.grad.flatten() for each in reference.parameters()]) / 2
    assert (ours - mean).norm() <= 1e-4 * mean.norm()


@on_ranks(2)
def test_ranks_audit_together_where_fsdp_keeps_the_weights_gathered():
    """Each rank's rows grow at other steps. Extra passes on one alone would change what FSDP prefetches there."""
    model, rank = build(checkpointing=False), dist.get_rank()
    for layer in model.model.layers:
        fully_shard(layer, reshard_after_forward=False)
    fully_shard(model)
    passes = []
    with mock.patch.object(audit, "why_it_differs", wraps=audit.why_it_differs) as audited:
        for step in range(3):
            prompts = torch.randint(50, (1, 4 * (1 + step * rank)), device=device()).expand(4, -1)
            tokens = torch.randint(50, (4, 3), device=device())
            with torch.no_grad():
                grpo_ops.completion_forward(model, prompts, tokens)
            logits = grpo_ops.completion_forward(model, prompts.repeat(1, 2), tokens).logits
            passes.append(audited.call_count)
            dist.all_gather_object(everywhere := [None] * 2, passes)
            assert everywhere[0] == everywhere[1]
            grpo_ops.selective_log_softmax(logits, tokens).sum().backward()
    assert passes[-1] > passes[0]
