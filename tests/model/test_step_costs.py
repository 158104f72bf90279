"""`explain` of a user's own step."""

import re

import pytest
import torch

import grpo_ops
from tests.support import PlainLM

IDS = torch.arange(64).view(2, 32)


def costs(report, operation):
    found = re.search(rf"`{operation}`(?: x \d+)? at {__file__}:\d+\n  (.*)\n  ([\d.]+) GEMMs, ([\d.]+) MiB", report)
    return found[1], float(found[2]), float(found[3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_use_has_its_route_gemms_and_memory(is_compiled):
    model = PlainLM(8192, 64, head=torch.nn.Linear(64, 8192, bias=False))
    model = grpo_ops.compile(model, strict=True) if is_compiled else model

    def step():
        logits = model(IDS)
        loss = logits.log_softmax(-1).gather(-1, IDS[..., None]).sum() + logits.logsumexp(-1).sum()
        loss = loss + sum(row.square().mean(-1).sum() for row in logits)
        (loss + (logits * 2).roll(1, 0).sum()).backward()

    report = str(grpo_ops.explain(model, step))
    route, gemms, memory = costs(report, "gather")
    assert (route, gemms) == ("An op: linear_statistics", 3)
    assert 2 <= memory < 5  # the kept rows, and tiles
    assert costs(report, "logsumexp")[1:] == (0, 0)
    route, gemms, _ = costs(report, "mean")
    assert route.startswith("Chunk by chunk")
    assert "`mean` x 2" in report
    assert gemms == 3
    assert costs(report, "roll")[:2] == ("Built in full", 3)
    assert "`roll` builds them, because no rule covers it." in report
    assert isinstance(model(IDS), grpo_ops.DeferredLogits) == is_compiled
    if is_compiled:
        with pytest.raises(RuntimeError, match="strict=True forbids"):
            step()


def test_a_step_that_raises_leaves_the_model_as_it_was():
    model = PlainLM()
    with pytest.raises(ZeroDivisionError):
        grpo_ops.explain(model, lambda: 1 / 0)
    assert type(model(IDS)) is torch.Tensor


def test_a_step_without_the_model():
    assert "does not use deferred logits" in str(grpo_ops.explain(PlainLM(), lambda: None))


def test_a_step_takes_no_inputs_but_an_input_may_be_called_step():
    model = type("Stepped", (PlainLM,), {"forward": lambda self, ids, step: PlainLM.forward(self, ids) * step})()
    assert "Folded: linear, mul" in str(grpo_ops.explain(model, ids=IDS, step=2))
    with pytest.raises(ValueError, match="expected either a step or the model's inputs"):
        grpo_ops.explain(model, lambda: None, ids=IDS)
