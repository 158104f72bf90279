from array import array

import pytest
import torch

from grpo_ops._measure import peak_allocated
from grpo_ops.sharing.running import plans
from grpo_ops.step.planner import Budget, Outline, plan
from profiling import one_row, rollouts

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def test_the_planned_step_carries_and_skips():
    with plans.listening() as reports:
        rows = list(one_row.compare("tiny", "LoRA", one_row.Case(20, 4, idle_groups=1), 1, CPU))
    assert [len(row) for row in rows] == [len(one_row.HEADER)] * 3
    assert "and 19 are carried\n  skipped: 0 rows" in str(reports[-2])
    assert "and 19 are carried\n  skipped: 8 rows" in str(reports[-1])


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_gives_no_figures(monkeypatch, factor):
    monkeypatch.setattr(one_row, "planned_step", lambda *given: one_row.loop_step(*given[:3], given[3] * factor))
    with pytest.raises(RuntimeError, match="differ from the loop's"):
        next(one_row.compare("tiny", "Full", one_row.Case(6, 2), 1, CPU))


def test_two_rows_have_the_whole_loop_s_peak():
    case = one_row.Case(20, 4)
    model, batch = one_row.build("tiny", "Full", CPU), one_row.batch_for(case, 96, CPU)

    def step(rows):
        one_row.loop_step(model, *(each[:rows] for each in batch))
        model.zero_grad()

    step(1)
    whole = peak_allocated(lambda: step(8), CPU)
    assert one_row.peak_of(lambda: step(2), CPU) == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize(("max_tokens", "tokens"), [(220, 220), (100, 99 * 1.25 + 2 + 4 * 30)])
def test_a_plan_costs_its_distinct_tokens_and_a_carried_prefix_s_first_run(max_tokens, tokens):
    rows = [Outline(array("i", [0] * 100 + [row] * 30), 99) for row in range(1, 5)]
    (passes,) = plan(rows, 1, Budget(max_tokens), trains=True)
    assert sum(rollouts.cost_of(each, rows, torch.inf) for each in passes) == tokens


def test_one_part_leaves_the_page_s_others(tmp_path):
    page, kept = tmp_path / "rollouts.md", "## Ratios in bf16\n\nA method.\n\n| A table |\n"
    page.write_text(f"# Planned steps\n\n## Planning\n\nAn outdated figure.\n\n{kept}")
    rollouts.main(["--parts", "planning", "--planned-rows=64", "--rounds=1", f"--output={page}"])
    assert page.read_text().endswith(f" |\n\n{kept}")
    assert "outdated" not in page.read_text()
    assert "| 64 | 32,768 |" in page.read_text()
