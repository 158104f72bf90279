import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

import grpo_ops
from grpo_ops.logits.state import recorded
from tests.distributed.ranks import on_ranks
from tests.distributed.training import (
    Reference,
    Trainer,
    assert_trains_alike,
    batch_of,
    build,
    fused_loss,
    logprob_loss,
    logprobs_of,
)
from tests.distributed.zero import full_weights, import_deepspeed, zero_config
from tests.observe import cpu_work

pytestmark = pytest.mark.slow


class ZeroTrainer(Trainer):
    def __init__(self, model, stage, *, micro_batches=1, loss=None):
        super().__init__(model, micro_batches=micro_batches, loss=loss)
        config = zero_config(stage, gradient_accumulation_steps=micro_batches)
        self.model = import_deepspeed().initialize(model=model, optimizer=self.optimizer, config=config)[0]

    def weights(self):
        return full_weights(self.trainable)

    def backward(self, loss):
        self.model.backward(loss * self.micro_batches)  # the engine divides by it
        self.model.step()

    def step(self):
        pass


@pytest.mark.parametrize(
    ("settings", "loss", "idle", "micro_batches"),
    [
        (dict(family="bias"), fused_loss, "no tokens", 1),
        (dict(family="softcap", tied=True), logprob_loss, "zero advantages", 2),
        (dict(lora=["q_proj", "lm_head"], checkpointing=True), fused_loss, "zero advantages", 1),
        (dict(frozen_head=True), logprob_loss, "no tokens", 1),
    ],
    ids=["bias", "tied", "lora", "frozen"],
)
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_zero(stage, settings, loss, idle, micro_batches):
    model = build(**settings)
    reference = Reference(model)
    trainer = ZeroTrainer(grpo_ops.compile(model, strict=True), stage, micro_batches=micro_batches, loss=loss)
    assert_trains_alike(trainer, reference, idle)


@on_ranks(2)
def test_zero_3_neither_copies_the_head_nor_makes_a_dense_gradient():
    model, gathered = build(frozen_head=True, vocabulary=20011), []
    trainer, batch = ZeroTrainer(model, 3), batch_of(0)
    grpo_ops.compile(trainer.model, strict=True, options=grpo_ops.KernelOptions(column_tile=512))
    model.lm_head.register_forward_pre_hook(lambda head, _: gathered.append(head.weight.data_ptr()))
    logits = trainer.logits(batch)
    assert model.lm_head.weight.numel() == 0
    assert [weight.data_ptr() for weight in recorded(logits)[1][0].parameters] == gathered
    with cpu_work() as work:
        trainer.model.backward(fused_loss(logits, batch, 1))
    assert max(work.allocations) < logits.numel() * logits.element_size()
    with pytest.raises(ValueError, match="partitioned by ZeRO stage 3"):
        grpo_ops.defer_logits(torch.zeros(1, 32), model.lm_head.weight)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_logits_kept_across_a_step_are_refused(stage):
    trainer, batch = ZeroTrainer(grpo_ops.compile(build()), stage), batch_of(0)
    with torch.no_grad():
        old = trainer.logits(batch)
    trainer.train(batch)
    with pytest.raises(RuntimeError, match="stale: an optimizer step"):
        logprobs_of(old, batch)


@on_ranks(2)
def test_a_backward_pass_that_would_miss_the_accumulation_factor_is_refused():
    trainer, batch = ZeroTrainer(grpo_ops.compile(build()), 2, micro_batches=2), batch_of(0)
    with pytest.raises(RuntimeError, match=r"engine\.backward\(loss\)"):
        fused_loss(trainer.logits(batch), batch, 1).backward()


@pytest.mark.parametrize("compile_first", [True, False])
@pytest.mark.parametrize("stage", [None, 2, 3])
@on_ranks(2)
def test_accelerate(stage, compile_first):
    model = build()
    reference, trainer = Reference(model), Trainer(model)
    if stage is None:
        accelerator = Accelerator(cpu=dist.get_backend() == "gloo")
    else:
        import_deepspeed()
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        plugin = DeepSpeedPlugin(hf_ds_config=zero_config(stage), zero3_init_flag=False)
        handlers = [InitProcessGroupKwargs(backend=dist.get_backend())]
        accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=handlers)
        trainer.weights = lambda: full_weights(trainer.trainable)
    assert accelerator.num_processes == 2
    if compile_first:
        grpo_ops.compile(model, strict=True)
    trainer.model, trainer.optimizer = accelerator.prepare(model, trainer.optimizer)
    assert type(trainer.model).__name__ == ("DistributedDataParallel" if stage is None else "DeepSpeedEngine")
    if not compile_first:
        grpo_ops.compile(trainer.model, strict=True)
    trainer.backward = accelerator.backward
    assert_trains_alike(trainer, reference, "no tokens")


@pytest.mark.parametrize("compile_first", [True, False])
@on_ranks(2)
def test_accelerate_with_autocast(compile_first):
    """The oracle is the same model under autocast in one process: bf16 is not within 1e-3 of fp64."""
    accelerator = Accelerator(cpu=dist.get_backend() == "gloo", mixed_precision="bf16")
    model, reference = build(), Trainer(grpo_ops.compile(build()), 0, 1, micro_batches=2)
    reference.logits = torch.autocast(accelerator.device.type, torch.bfloat16)(reference.logits)
    trainer = Trainer(grpo_ops.compile(model, strict=True) if compile_first else model)
    trainer.model, trainer.optimizer = accelerator.prepare(model, trainer.optimizer)
    if not compile_first:
        grpo_ops.compile(trainer.model, strict=True)
    trainer.backward = accelerator.backward
    assert_trains_alike(trainer, reference)
