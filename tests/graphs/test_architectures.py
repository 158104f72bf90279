"""Every architecture is deferred and right, and the files in graphs/ say what is true today."""

from collections import Counter

import pytest

from tests import tiny_models
from tests.graphs import coverage, heads
from tests.graphs.regenerate import FOLDER

TABLE = (FOLDER / coverage.FILE).read_text()
ROWS = {line.split("|")[1].strip(): line for line in TABLE.splitlines() if line.startswith("| ")}
STALE = "out of date: run python -m tests.graphs.regenerate"
same_transformers = TABLE.startswith(coverage.TITLE + "\n")
needs_same_transformers = pytest.mark.skipif(not same_transformers, reason="graphs/ describes another transformers")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", tiny_models.model_types())
def test_architecture(model_type):
    """On any transformers, a model that the table shows running must run."""
    row = coverage.row(model_type, may_fail=coverage.NOT_BUILT in ROWS.get(model_type, coverage.NOT_BUILT))
    if same_transformers:
        assert row in TABLE.splitlines(), STALE
    elif coverage.NOT_BUILT in row:
        pytest.skip(coverage.NOT_BUILT)


@needs_same_transformers
def test_table_lists_these_architectures_and_no_others():
    assert coverage.table([ROWS.get(name, "") for name in tiny_models.model_types()]) == TABLE, STALE


def test_nearly_all_share_prefixes():
    forms = Counter(row.split("|")[-2].split(":")[0].strip() for row in ROWS.values() if "deferred and right" in row)
    assert forms["plain"] <= (10 if coverage.IS_OLDEST else 4)  # there, six more are not causal
    assert forms["packed, op"] >= forms.total() / 2


@pytest.mark.skipif(coverage.IS_OLDEST or not same_transformers, reason="the pictures are of another transformers")
@pytest.mark.parametrize("name", heads.HEADS)
def test_graphs_are_current(name):
    report = heads.report(name)
    assert (FOLDER / f"{name}.txt").read_text() == f"{report}\n", STALE
    assert heads.stamp(report) in (FOLDER / f"{name}.svg").read_text(), STALE
    assert f"({name}.svg)" in (FOLDER / "README.md").read_text()
