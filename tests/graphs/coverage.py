"""Checks one architecture against its own uncompiled numbers, and gives its row of the coverage table."""

from collections import Counter
from pathlib import Path

import transformers

import grpo_ops
from tests import tiny_models
from tests.sharing import groups
from tests.step.alone import assert_rollouts_as_if_alone
from tests.support import assert_same_scores, score

NOT_BUILT = "no tiny model runs"
RELEASE = ".".join(transformers.__version__.split(".")[:2])
TITLE = f"# Architectures of transformers {RELEASE}"
IS_OLDEST = f"transformers=={RELEASE}.*" in (Path(__file__).parents[1] / "oldest.txt").read_text()
FILE = "coverage_oldest.md" if IS_OLDEST else "coverage.md"


def row(model_type, *, may_fail):
    """Raises if the compiled model is not deferred or not right, or if the plain one fails to run and may not."""
    try:
        model, inputs = tiny_models.build(model_type)
        inputs["use_cache"] = False
        expected = score(model, inputs, deferred=False)
    except Exception:  # the uncompiled model fails, so there is nothing to compare with
        if not may_fail:
            raise
        return f"| {model_type} | | {NOT_BUILT} | |"
    assert_same_scores(score(grpo_ops.compile(model, strict=True), inputs, deferred=True), expected)
    report = grpo_ops.explain(model, **inputs)
    route = "op" if report._after.refusal is None else "chunk by chunk"
    head = ", ".join(["linear", *report._steps])
    return f"| {model_type} | {head} | deferred and right: {route} | {sharing(model_type)} |"


def sharing(model_type):
    """Raises unless the form that is taken gives the plain batch's log-probs and gradients, and `Rollouts` does."""
    model, inputs = groups.build(model_type)
    outcome = groups.form_taken(model, groups.rows_for(inputs))
    assert_rollouts_as_if_alone(model, groups.rows_for(inputs))
    form = outcome.form + {"packed": ", boxes" if outcome.why_boxes else ", op"}.get(outcome.form, "")
    uncarried = f". Not carried: {outcome.why_not_carried}" if outcome.why_not_carried else ""
    return ": ".join(filter(None, [form, outcome.why or outcome.why_boxes])) + uncarried


def table(rows):
    built = [line for line in rows if NOT_BUILT not in line]
    forms = Counter(line.split("|")[-2].split(":")[0].split(".")[0].strip() for line in built)
    introduction = (
        f"All {len(built)} architectures that `tests/tiny_models.py` can build and train return deferred logits under\n"
        "`strict=True`. Their log-probs and gradients are within 1e-5 of the uncompiled model's, in fp32.\n"
        f"For the other {len(rows) - len(built)}, the uncompiled tiny model itself does not build or train.\n"
        "\n"
        f"With shared prefixes, {forms['packed, op']} run packed on the attention op, {forms['packed, boxes']} packed "
        f"with attention in boxes, {forms['token-wise']} token-wise and\n{forms['plain']} plain. "
        "Each is within 2e-5 of its own log-probs with sharing off, and 1e-4 of its gradient, on shuffled groups\n"
        "with a nested branch and prompts longer than its window. A real checkpoint may have other kinds of layer\n"
        "than the tiny one: ask `explain`. `Rollouts` with a budget of one row is as close to each row run alone. It\n"
        "carries the prefixes of packed models, unless the table says otherwise.\n"
        "\n"
        "`python -m tests.graphs.regenerate` writes this file, with this release of transformers installed."
    )
    header = "| Architecture | Head | Result | Shared prefixes |", "|---|---|---|---|"
    return "\n".join([TITLE, "", introduction, "", *header, *rows, ""])
