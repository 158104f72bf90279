"""Rewrites graphs/: `python -m tests.graphs.regenerate`. The pictures need Graphviz."""

import shutil
import subprocess
import sys
from pathlib import Path

import transformers

from tests import tiny_models
from tests.graphs import coverage, heads

FOLDER = Path(__file__).parents[2] / "graphs"


def draw_heads():
    if shutil.which("dot") is None:
        sys.exit("Graphviz's dot is not on the PATH")
    for name in heads.HEADS:
        report = heads.report(name)
        drawn = subprocess.run(
            ["dot", "-Tsvg"], input=heads.dot_source(report), capture_output=True, text=True, check=True
        )
        (FOLDER / f"{name}.txt").write_text(f"{report}\n")
        (FOLDER / f"{name}.svg").write_text(f"{drawn.stdout}{heads.stamp(report)}\n")


def main():
    transformers.logging.set_verbosity_error()
    if not coverage.IS_OLDEST:
        draw_heads()
    rows = [coverage.row(name, may_fail=True) for name in tiny_models.model_types()]
    (FOLDER / coverage.FILE).write_text(coverage.table(rows))


if __name__ == "__main__":
    main()
