"""Losses on whole rows under each wrapper, with a teacher that is sharded too."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import grpo_ops
from tests.distributed.ranks import on_ranks
from tests.distributed.test_deepspeed import ZeroTrainer
from tests.distributed.training import Reference, Trainer, assert_trains_alike, build, shard
from tests.distributed.zero import import_deepspeed, zero_config
from tests.oracles import dense_divergence

pytestmark = pytest.mark.slow


def kl(student, teacher):
    return (student.softmax(-1) * (student.log_softmax(-1) - teacher.log_softmax(-1))).sum(-1)


LOSSES = {
    "divergence": lambda *logits, mask: grpo_ops.divergence(*logits, mask=mask, reduction="sum"),
    "map_rows": lambda *logits, mask: grpo_ops.map_rows(kl, *logits, mask=mask).sum(),
    "unchanged": lambda *logits, mask: kl(*logits)[mask].sum(),
}


def against(teacher, total):
    def loss(logits, batch, count):
        with torch.no_grad():
            targets = teacher(input_ids=batch.ids).logits
        return total(logits[:, :-1], targets[:, :-1], mask=batch.mask) / count

    return loss


@pytest.mark.parametrize(("name", "frozen"), [("divergence", False), ("map_rows", False), ("unchanged", True)])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "zero3"])
@on_ranks(2)
def test_distillation(wrapper, name, frozen):
    student, teacher = build("bias", frozen_head=frozen), build("softcap").requires_grad_(False)
    reference = Reference(student)
    reference.loss = against(
        copy.deepcopy(teacher).double(), lambda *logits, mask: dense_divergence(*logits, "reverse_kl")[mask].sum()
    )
    student, teacher = grpo_ops.compile(student, strict=True), grpo_ops.compile(teacher, strict=True)
    if wrapper == "zero3":
        teacher = import_deepspeed().initialize(model=teacher, config=zero_config(3))[0]
        trainer = ZeroTrainer(student, 3, loss=against(teacher, LOSSES[name]))
    elif wrapper == "fsdp2":
        trainer = Trainer(shard(student, "own", True), loss=against(shard(teacher, "own", True), LOSSES[name]))
    else:
        trainer = Trainer(DistributedDataParallel(student), loss=against(teacher, LOSSES[name]))
    assert_trains_alike(trainer, reference, "no tokens")
