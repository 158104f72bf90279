import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import grpo_ops
from grpo_ops.cli.workload import Workload
from tests.observe import cpu_work

CPU = torch.device("cpu")


def counted(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


# In a rollout half of the rows are live, and three quarters of those have a gradient.
@pytest.mark.parametrize(
    ("batch", "head", "recompute", "products"),
    [
        ("dense", "no-grad", False, 1),
        ("dense", "frozen", False, 2),
        ("dense", "trainable", False, 3),
        ("dense", "trainable", True, 4),
        ("rollout", "no-grad", False, 0.5),
        ("rollout", "frozen", False, 0.5 * 1.75),
        ("rollout", "trainable", False, 0.5 * 2.5),
        ("rollout", "trainable", True, 0.5 * 3.25),
    ],
)
def test_the_count_follows_the_data(batch, head, recompute, products):
    workload = Workload(128, 16, 48, head=head, batch=batch)
    step = workload.make_inputs(CPU).step(grpo_ops.KernelOptions(recompute=recompute))
    assert counted(step) == products * workload.product_flops


def test_the_count_is_that_of_the_products_that_ran_with_a_bias_and_clipped_rows():
    inputs = Workload(64, 16, 300, head="trainable").make_inputs(CPU)
    bias, tokens = torch.zeros(300, requires_grad=True), inputs.batch.tokens
    options = grpo_ops.KernelOptions(row_tile=16, column_tile=128)

    def step(old_logprobs):
        logits = grpo_ops.defer_logits(inputs.hidden, inputs.weight, bias, options=options)
        grpo_ops.grpo_loss(logits, tokens, inputs.batch.advantages, old_logprobs=old_logprobs).loss.backward()

    far_below = torch.full(tokens.shape, -30.0)  # clips every row with a positive advantage
    with cpu_work() as work:
        step(far_below)
    assert counted(lambda: step(far_below)) == 2 * work.multiplications < counted(lambda: step(None))


def test_a_counter_around_the_backward_pass_alone():
    workload = Workload(16, 16, 50, head="trainable")
    inputs = workload.make_inputs(CPU)
    logprobs = grpo_ops.selective_log_softmax(grpo_ops.defer_logits(inputs.hidden, inputs.weight), inputs.batch.tokens)
    assert counted(logprobs.sum().backward) == 2 * workload.product_flops


def test_a_sweep_without_tokens():
    workload = Workload(16, 16, 50, head="trainable")
    inputs, results = workload.make_inputs(CPU), []
    logits = grpo_ops.defer_logits(inputs.hidden, inputs.weight)
    assert counted(lambda: results.append(logits.logsumexp(-1).sum())) == workload.product_flops
    assert counted(results[0].backward) == 2 * workload.product_flops


def test_inference_mode():
    workload = Workload(16, 8, 50, head="no-grad")
    with torch.inference_mode():
        assert counted(workload.make_inputs(CPU).step()) == workload.product_flops


@pytest.mark.parametrize(("trainable", "products"), [(False, 2), (True, 3)])
def test_tensors_without_data_count_as_a_dense_batch(trainable, products):
    with FakeTensorMode():
        hidden, weight = torch.empty(2, 5, 8, requires_grad=True), torch.empty(50, 8, requires_grad=trainable)
        tokens, advantages = torch.zeros(2, 5, dtype=torch.long), torch.ones(2)
        flops = counted(lambda: grpo_ops.grpo_loss(grpo_ops.defer_logits(hidden, weight), tokens, advantages))
    assert flops == products * 2 * 10 * 8 * 50


@pytest.mark.slow
def test_a_counter_that_is_older_than_the_import():
    program = """
import torch
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    import grpo_ops
    grpo_ops.selective_log_softmax(grpo_ops.defer_logits(torch.ones(3, 5), torch.ones(7, 5)), torch.arange(3))
print(counter.get_total_flops())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [str(2 * 3 * 5 * 7)]
