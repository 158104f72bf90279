"""Random programs give on deferred logits what they give on ordinary ones, or a refusal that names its cause."""

import collections
import dataclasses
import random

import pytest
import torch

from tests.logits.programs import EVENTS, check, check_memory, draw, in_thread, reduced, run, valid_part
from tests.observe import cpu_work

pytestmark = pytest.mark.filterwarnings("ignore")


def verdicts(judge, seeds, **settings):
    found = collections.Counter()
    for seed in seeds:
        try:
            found[in_thread(judge, draw(seed, **settings))] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {draw(seed, **settings)}")
            raise
    return found


@pytest.mark.parametrize("start", [0, *(pytest.param(start, marks=pytest.mark.slow) for start in (150, 300, 450))])
def test_in_eager_code(start):
    assert verdicts(check, range(start, start + 150))["same"] > 90


@pytest.mark.slow
def test_inside_torch_compile():
    assert verdicts(check, range(40), traced=True)["same"] > 25


@pytest.mark.slow
def test_under_strict_no_tensor_exceeds_the_workspace():
    assert verdicts(check_memory, range(80))["bounded"] > 20


def passes_of(program):
    """The forward pass, and then the backward pass: each one's multiplications and results."""
    with cpu_work() as work:
        tensors, leaves = run(program, deferred=True)
        results = [reduced(tensor) for tensor in tensors]
    yield work.multiplications, [each.detach().flip(()) for each in results]
    with cpu_work() as work:
        if (total := sum(each.sum() for each in results)).requires_grad:
            total.backward()
    yield work.multiplications, [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_each_has_the_gemms_and_bits_that_it_has_alone(seed):
    programs = [dataclasses.replace(draw(each), threads=False) for each in range(12 * seed, 12 * seed + 12)]
    programs = [each for each in programs if not any(step[0] in EVENTS for step in each.steps)]
    programs = [valid_part(each)[0] for each in programs if in_thread(check, each) == "same"]
    assert len(programs) >= 5
    alone = [list(passes_of(each)) for each in programs]

    running, found = [passes_of(each) for each in programs], [[] for _ in programs]
    for at in random.Random(seed).sample([*range(len(programs))] * 2, 2 * len(programs)):
        found[at].append(next(running[at]))
    torch.testing.assert_close(found, alone, rtol=0, atol=0, equal_nan=True)
