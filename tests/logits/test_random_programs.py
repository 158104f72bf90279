"""Random programs give on deferred logits what they give on ordinary ones, or a refusal that names its cause."""

import collections

import pytest

from tests.logits.programs import check, check_memory, draw, in_thread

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
