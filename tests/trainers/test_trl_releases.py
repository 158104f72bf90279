"""Other releases of TRL: their own functions on a compiled model, and the drop-in on them."""

import importlib
import sys

import pytest
import torch

from tests.trainers.comparison import IDS, compare


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_the_triton_function_of_1_14(load, monkeypatch, dtype, masked):
    utils = load("trl==1.14", "trl.trainer.utils")
    monkeypatch.setattr(utils, "_supports_trl_loss_kernel", lambda *_: True)  # as on a GPU
    settings = {"temperature": 0.7, "row_mask": (IDS % 2).int() if masked else None, "entropy_requires_grad": False}
    gemms = compare(lambda z, ids: sum(utils.selective_log_softmax_and_entropy(z, ids, **settings)), dtype=dtype)
    assert gemms == (1 if masked else 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loops_of_1_9_after_a_division_in_place(load, dtype):
    utils = load("trl==1.9", "trl.trainer.utils")

    def step(logits, tokens):
        logits = logits[:, :-1][:, -6:]
        logits.div_(0.7)
        return utils.selective_log_softmax(logits, tokens[:, -6:]) + utils.entropy_from_logits(logits).detach()

    assert compare(step, dtype=dtype) == 2 * 6 / 8


def test_the_drop_in_trains_like_1_17(load, checkpoint, tmp_path, monkeypatch):
    load("trl==1.17", "trl")
    for name in ("grpo_ops.integrations.trl", "tests.integrations.runs"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.warns(UserWarning, match="TRL 1.17.1 is installed"):
        importlib.import_module("tests.integrations.runs").assert_trains_like_trl(checkpoint(), tmp_path, beta=0.1)
