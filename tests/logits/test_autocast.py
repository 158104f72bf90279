"""Deferred logits under autocast, on real data."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake

import grpo_ops
from grpo_ops.logits import calls
from tests.logits.test_fake_cuda import USES, V
from tests.routes import DEVICE


@pytest.mark.parametrize("use", ["some columns", "some rows", "banned", "weighted"])
def test_the_ordinary_result(use):
    """The guard in conftest.py fails this if an index is tried on a tensor that it does not fit."""
    hidden, weight = (torch.randint(-2, 3, shape, device=DEVICE) / 4 for shape in ((3, 6, 16), (V, 16)))
    tokens = torch.ones(3, 6, dtype=torch.long, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found, expected = (
            USES[use](z, tokens) for z in (grpo_ops.defer_logits(hidden, weight), F.linear(hidden, weight))
        )
    torch.testing.assert_close(found, expected, **({"rtol": 2**-8, "atol": 0} if DEVICE.type == "cuda" else {}))


def test_autocast_s_rule_is_learnt_once_and_without_data():
    given = []

    def multiply(left, right):
        given.extend([left, right])
        return torch.prod(left * right)

    with torch.autocast("cpu", torch.bfloat16):
        for size in (3, 5):
            operand = torch.ones(size, dtype=torch.bfloat16)
            assert calls.autocast_widens(multiply, (operand,), {"right": operand}, operand.device)
    assert [is_fake(tensor) for tensor in given] == [True] * 4


def test_a_wrong_shape_raises_and_logs_nothing(caplog, monkeypatch):
    monkeypatch.setattr(torch._subclasses.fake_tensor.log, "handlers", [caplog.handler])
    monkeypatch.setattr(calls, "_widens", {})
    with (
        torch.autocast("cpu"),
        pytest.raises(RuntimeError, match="must match"),
        pytest.warns(UserWarning, match="builds"),
    ):
        torch.maximum(grpo_ops.defer_logits(torch.ones(3, 4), torch.ones(9, 4)), torch.ones(5))
    assert caplog.records == []
