"""Settings travel through the ops as text."""

import dataclasses
import pickle

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from tests.observe import ops_called
from tests.oracles import random_case


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(LossConfig):
    loss_type: str = "luspo"
    note: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thrifty(KernelOptions):
    recompute: bool = True


def stored_by_the_first_release():
    config = Recipe()
    vars(config)["_text"] = ""
    return pickle.loads(pickle.dumps(config))


@pytest.mark.parametrize("make", [Recipe, lambda: Recipe(note="a field of its own"), stored_by_the_first_release])
def test_a_subclass_s_defaults_count(make):
    case = random_case(size=8)  # with more rows than H, only `recompute` keeps the loss from taking one pass
    with ops_called() as by_default:
        grpo_ops.grpo_loss(grpo_ops.defer_logits(*case.head), case.tokens, case.advantages, config=make())
    assert "loss_sweep" in by_default
    with ops_called() as called:
        logits = grpo_ops.defer_logits(*case.head, options=Thrifty())
        loss = grpo_ops.grpo_loss(logits, case.tokens, case.advantages, config=make()).loss
    torch.testing.assert_close(loss, -case.advantages.mean() * case.tokens.shape[1])  # luspo sums each sequence
    assert "loss_sweep" not in called
