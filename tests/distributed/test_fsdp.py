import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import grpo_ops
from grpo_ops.logits.state import recorded
from tests.distributed.ranks import device, on_ranks
from tests.distributed.training import (
    Reference,
    Trainer,
    assert_trains_alike,
    batch_of,
    build,
    fused_loss,
    handwritten_loss,
    logprob_loss,
    logprobs_of,
    shard,
)
from tests.oracles import assert_near

pytestmark = pytest.mark.slow

_LAYOUTS = [(group, reshard) for group in ("root", "own", "with norm") for reshard in (False, True)]


@pytest.mark.parametrize(("loss", "idle"), [(fused_loss, "no tokens"), (logprob_loss, "zero advantages")])
@pytest.mark.parametrize(("group", "reshard"), _LAYOUTS)
@on_ranks(2)
def test_where_the_head_is(group, reshard, loss, idle):
    model = build("bias" if group == "own" else "llama")
    reference = Reference(model)
    grpo_ops.compile(shard(model, group, reshard), strict=True)
    assert_trains_alike(Trainer(model, loss=loss), reference, idle)


_MODELS = {
    "tied": dict(family="softcap", tied=True),
    "frozen head": dict(frozen_head=True),
    "lora": dict(lora=["q_proj", "v_proj"], checkpointing=False),
    "lora on the head": dict(lora=["q_proj", "lm_head"]),
    "checkpointing": dict(checkpointing=False),
    "reentrant checkpointing": dict(checkpointing=True),
}


@pytest.mark.parametrize(("group", "reshard"), [("root", None), ("own", True)])
@pytest.mark.parametrize("kind", _MODELS)
@on_ranks(2)
def test_kinds_of_model(kind, group, reshard):
    model = build(**_MODELS[kind])
    reference = Reference(model)
    shard(
        grpo_ops.compile(model, strict=True), "with embedding" if (kind, group) == ("tied", "own") else group, reshard
    )
    assert_trains_alike(Trainer(model), reference, "zero advantages" if group == "own" else "no tokens")


@on_ranks(2)
def test_accumulation_without_synchronising():
    model = build()
    reference = Reference(model)
    trainer = Trainer(shard(grpo_ops.compile(model, strict=True), "own", True), micro_batches=2, loss=handwritten_loss)

    @contextlib.contextmanager
    def accumulating():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    trainer.accumulating = accumulating
    assert_trains_alike(trainer, reference)


@on_ranks(2)
def test_two_forward_passes_whose_backward_passes_come_afterwards():
    """The first backward pass frees the head that the second reads."""
    for group in ("root", "own"):
        model = build()
        reference = Reference(model)
        trainer, losses = Trainer(shard(grpo_ops.compile(model), group, False), micro_batches=2, loss=logprob_loss), []

        def backward(loss, losses=losses):
            losses.append(loss)
            for _ in range(2 if len(losses) == 2 else 0):
                losses.pop().backward()

        trainer.backward = backward
        assert_trains_alike(trainer, reference)


def _of_selected_rows(logits, batch, count):
    losses = torch.nn.functional.cross_entropy(logits[:, :-1][batch.mask], batch.tokens[batch.mask], reduction="none")
    return (losses * batch.advantages[:, None].expand_as(batch.mask)[batch.mask]).sum() / count


def _of_a_tail_that_no_op_computes(logits, batch, count):
    loss = logprob_loss if isinstance(logits, grpo_ops.DeferredLogits) else handwritten_loss
    return loss(logits.tanh().tanh(), batch, count)


@pytest.mark.parametrize("loss", [_of_selected_rows, _of_a_tail_that_no_op_computes])
@on_ranks(2)
def test_a_rank_without_tokens_keeps_in_step_on_other_routes(loss):
    model = build("bias")
    reference = Reference(model)
    reference.loss = loss
    trainer = Trainer(shard(grpo_ops.compile(model, strict=True), "own", True), loss=loss)
    assert_trains_alike(trainer, reference, "no tokens")


class _InBfloat16(Trainer):
    """One process doing the arithmetic of mixed precision: each half of the batch in bf16, and the rest in fp32."""

    def train(self, batch):
        logprobs = []
        for part in (batch.part(0, 2), batch.part(1, 2)):
            half = grpo_ops.compile(copy.deepcopy(self.model))
            for parameter in half.parameters():
                parameter.data, parameter.grad = parameter.data.bfloat16(), None
            logits = half(input_ids=part.ids).logits
            logprobs.append(logprobs_of(logits, part).detach())
            fused_loss(logits, part, batch.mask.sum() / 2).backward()
            for master, parameter in zip(self.model.parameters(), half.parameters(), strict=True):
                master.grad = parameter.grad.float() / 2 + (0 if master.grad is None else master.grad)
        self.step()
        return torch.cat(logprobs)


@pytest.mark.parametrize(("group", "reshard"), [("root", None), ("own", True)])
@pytest.mark.parametrize("master", [torch.float32, torch.float64])
@on_ranks(2)
def test_mixed_precision(master, group, reshard):
    """bf16 is too coarse to be within 1e-3 of fp64, so fp32 under fp64 weights stands in for it against that oracle."""
    model = build().to(master)
    reference = Reference(model) if master == torch.float64 else _InBfloat16(copy.deepcopy(model), 0, 1)
    dtype = torch.float32 if master == torch.float64 else torch.bfloat16
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=master)
    shard(grpo_ops.compile(model, strict=True), group, reshard, mp_policy=policy)
    assert_trains_alike(Trainer(model), reference)


@on_ranks(2)
def test_a_frozen_head_is_copied_only_if_resharding_frees_it():
    for group, reshard in _LAYOUTS:
        model, batch, gathered = build(frozen_head=True), batch_of(0), []
        shard(grpo_ops.compile(model, strict=True), group, reshard)
        model.lm_head.register_forward_pre_hook(lambda head, _, seen=gathered: seen.append(head.weight.data_ptr()))
        logits = model(input_ids=batch.ids).logits
        assert ([weight.data_ptr() for weight in recorded(logits)[1][0].parameters] != gathered) == reshard
        assert isinstance(model.lm_head.weight, DTensor) == reshard  # the wrapper did what it was asked to
        fused_loss(logits, batch, 1).backward()


@on_ranks(2)
def test_logits_kept_across_a_step_are_refused():
    for group, reshard in _LAYOUTS:
        model, batch = build(), batch_of(0)
        frozen = shard(grpo_ops.compile(copy.deepcopy(model)), group, reshard)
        trainer = Trainer(shard(grpo_ops.compile(model), group, reshard))
        with torch.no_grad():
            old, of_another_model = trainer.logits(batch), frozen(input_ids=batch.ids).logits
            expected = logprobs_of(old, batch)
        trainer.train(batch)
        trainer.logits(batch)  # gathers the new weights, perhaps into the old memory
        with pytest.raises(RuntimeError, match="stale: an optimizer step"):
            logprobs_of(old, batch)
        assert_near(logprobs_of(of_another_model, batch), expected, 1e-6)


@on_ranks(2)
def test_using_a_head_that_the_backward_pass_freed_is_refused():
    model, batch = shard(grpo_ops.compile(build()), "root", None), batch_of(0)
    logits = model(input_ids=batch.ids).logits
    fused_loss(logits, batch, 1).backward()
    with pytest.raises(RuntimeError, match="was freed before its logits were used"):
        logprobs_of(logits, batch)


@on_ranks(2)
def test_a_resting_weight_is_not_mistaken_for_tensor_parallelism():
    model = shard(build(), "own", True)
    hidden = torch.randn(2, 3, 32, device=device()) + dist.get_rank()
    with pytest.raises(ValueError, match="hold different hidden states, as under FSDP2"):
        grpo_ops.defer_logits(hidden, model.lm_head.weight)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, packed):
        ctx.packed = packed
        return torch.einsum("...h,vh->...v", hidden, packed.to(hidden.dtype) / 100)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ (ctx.packed.to(gradient.dtype) / 100), None


class _PackedHead(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.packed = torch.nn.Parameter((100 * weight).to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return _PackedProduct.apply(hidden, self.packed)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="FSDP2 cannot shard an integer parameter")
@on_ranks(2)
def test_a_packed_head_that_is_resharded_builds_its_logits_and_says_so():
    model = build()
    model.lm_head = _PackedHead(model.lm_head.weight)
    reference = Reference(model)
    with pytest.warns(UserWarning, match="_PackedHead.*builds the logits in full"):
        assert_trains_alike(Trainer(shard(grpo_ops.compile(model), "own", True)), reference)


@on_ranks(4)
def test_hybrid_sharding():
    model = build()
    reference = Reference(model)
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("replicate", "shard"))
    shard(grpo_ops.compile(model, strict=True), "own", True, mesh=mesh)
    assert_trains_alike(Trainer(model), reference, "no tokens")


@pytest.mark.parametrize(("units", "original"), [({LlamaDecoderLayer}, False), ({torch.nn.Linear}, True)])
@on_ranks(2)
def test_fsdp1(units, original):
    model = build()
    reference = Reference(model)
    policy = ModuleWrapPolicy(units)
    wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=original, device_id=device())
    trainer = Trainer(grpo_ops.compile(wrapped, strict=True), loss=logprob_loss)

    def weights():
        with FullyShardedDataParallel.summon_full_params(wrapped):
            return [parameter.detach().clone() for parameter in wrapped.parameters()]

    trainer.weights = weights
    assert_trains_alike(trainer, reference, "no tokens")
