"""Other trainers' distillation losses get their own numbers under `strict`."""

import copy
from types import SimpleNamespace

import pytest
import torch

import grpo_ops
from tests.observe import cpu_work
from tests.oracles import relative_error
from tests.routes import DEVICE
from tests.support import gradients_of
from tests.trainers.steps import policy

V = 307
IDS = (torch.arange(72).view(3, 24) * 13 % V).to(DEVICE)
LABELS = IDS.masked_fill(IDS % 4 == 0, -100)


def compare(loss, *, most=1, compiles_teacher=True):
    """`most` bounds the GEMMs, as a share of plain PyTorch's."""
    for frozen in (True, False):
        models, outcomes = [policy(V, 16).to(DEVICE), policy(V, 32).to(DEVICE).requires_grad_(False)], []
        models[0].lm_head.requires_grad_(not frozen)
        compiled = [grpo_ops.compile(copy.deepcopy(model), strict=True) for model in models]
        for student, teacher in (models, (compiled[0], compiled[1] if compiles_teacher else models[1])):
            with cpu_work() as work:
                values = loss(student, teacher).cpu()
                outcomes.append((values, gradients_of(student, values), work.multiplications))
        (*expected, plain), (*found, ours) = outcomes
        assert all(error < 1e-5 for error in map(relative_error, found, expected))
        assert ours <= most * plain


@pytest.mark.parametrize("compiles_teacher", [True, False])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_trl_s_gkd_loss(beta, compiles_teacher):
    from trl.experimental.gkd import GKDTrainer

    def loss(student, teacher):
        trainer = object.__new__(GKDTrainer)
        trainer.teacher_model, trainer.beta = teacher, beta
        return trainer.compute_loss(
            student, {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "labels": LABELS}
        )

    compare(loss, compiles_teacher=compiles_teacher)


def test_trl_s_gkd_trainer_trains_alike(checkpoint, tmp_path):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    turns = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Red is a colour."}]
    settings = {"max_steps": 2, "lmbda": 0.5, "max_new_tokens": 4, "optim": "sgd", "learning_rate": 1.0, "bf16": False}
    folder, updates = checkpoint(), []
    for prepare in (lambda model: model, lambda model: grpo_ops.compile(model, strict=True)):
        student, teacher = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
        teacher.lm_head.weight.data.mul_(3)
        before = copy.deepcopy(student.state_dict())
        config = GKDConfig(tmp_path, per_device_train_batch_size=2, report_to=[], save_strategy="no", **settings)
        GKDTrainer(
            prepare(student),
            prepare(teacher),
            config,
            processing_class=AutoTokenizer.from_pretrained(folder),
            train_dataset=Dataset.from_dict({"messages": [turns] * 4}),
        ).train()
        updates.append({name: value.cpu() - before[name] for name, value in student.state_dict().items()})
    assert relative_error(*updates) < 1e-3


@pytest.mark.parametrize("top_k", [None, 8])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_ms_swift_s_gkd_loss(releases, beta, top_k):
    swift = releases.load("ms-swift", "swift.rlhf_trainers.gkd_loss")

    def loss(student, teacher):
        targets = swift.TeacherOutput(full_logits=teacher(IDS).logits)
        targets = targets if top_k is None else targets.to_topk(top_k)
        total, count = swift.gkd_loss(student(IDS).logits, targets, LABELS, beta, 0.9, chunk_size=20)
        return total / count

    compare(loss)


@pytest.mark.parametrize("in_chunks", [False, True])
def test_verl_s_top_k_loss(releases, in_chunks):
    verl = releases.load("verl", "verl.trainer.distillation.fsdp.losses")
    releases.replace(verl, "get_ulysses_sequence_parallel_world_size", lambda: 1)
    settings = SimpleNamespace(use_chunked_topk=in_chunks, chunked_topk_chunk_size=40, log_prob_min_clamp=-10.0)

    def loss(student, teacher):
        top = [
            torch.nested.as_nested_tensor(each, layout=torch.jagged)
            for each in teacher(IDS).logits.log_softmax(-1).topk(8)
        ]
        logits = student(IDS.view(1, -1)).logits
        found = verl.compute_forward_kl_topk(logits, *top, SimpleNamespace(distillation_loss=settings), "thd")
        return torch.cat([each.float() for each in found.values()])

    compare(loss, most=1.25)  # its metric, the student's own top k, takes a GEMM
