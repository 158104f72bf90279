"""The planner alone, beside counts that are taken from sets of prefixes."""

import sys
from array import array
from random import Random

import pytest

from grpo_ops.step.planner import Budget, Outline, PassKind, plan
from tests.step.trees import groups_of, random_rows


def outlines(prompts, completions):
    return [Outline(array("i", p + c), len(p) - 1) for p, c in zip(prompts, completions, strict=True)]


def prefixes(rows):
    return {tuple(row.ids[:end]) for row in rows for end in range(1, len(row.ids) + 1)}


@pytest.mark.parametrize("seed", range(200))
def test_a_plan_can_be_run(seed):
    random = Random(seed)
    rows, ranks, trains = outlines(*random_rows(random, 40)), random.choice([1, 2, 3, 7]), seed % 4 > 0
    packs = random.random() < 0.8
    budget = Budget(random.choice([1, 10, 25, 60, 500]), packs=packs, carries=packs and random.random() < 0.8)
    schedules = plan(rows, ranks, budget, trains=trains)

    scored = [row for passes in schedules for each in passes if each.kind is PassKind.SCORE for row in each.rows]
    assert sorted(scored) == list(range(len(rows)))
    assert len(schedules) == ranks
    assert len({tuple(each.has_backward for each in passes) for passes in schedules}) == 1
    assert schedules[0][-1].has_backward == trains
    for passes in schedules:
        kept = []
        for each in (each for each in passes if each.kind is not PassKind.IDLE):
            own = [rows[row] for row in each.rows]
            if each.kind is PassKind.REPAY:
                assert kept.pop() == each._replace(kind=PassKind.KEEP, has_backward=False)
            while not trains and kept and kept[-1].end > each.start:
                kept.pop()
            assert each.start == (kept[-1].end if kept else 0)
            assert not kept or set(each.rows) <= set(kept[-1].rows)
            if each.kind is PassKind.KEEP:
                assert budget.carries
                assert len({tuple(row.ids[: each.end]) for row in own}) == 1
                assert each.start < each.end <= min(row.first_read for row in own)
                kept.append(each)
            elif each.kind is PassKind.SCORE:
                longest = max(len(row.ids) for row in own)
                assert each.tokens == len(prefixes(own)) - each.start <= max(budget.max_tokens, longest - each.start)
                assert all(packs and own[at].ids == own[at + 1].ids[: len(own[at].ids)] for at in each.riders)
                assert packs or len(own) * longest <= max(budget.max_tokens, longest)
        assert not (trains and kept)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_groups_come_together_and_cost_their_distinct_tokens(ranks):
    rows = outlines(*groups_of(8, 8, 100, 20))
    Random(0).shuffle(rows)
    for passes in plan(rows, ranks, Budget(120), trains=False):
        last_prompt_tokens = sum(each.kind is PassKind.SCORE for each in passes) - 8 // ranks  # each pass runs that one
        assert sum(each.tokens for each in passes) == len(prefixes(rows)) // ranks + last_prompt_tokens


def test_one_group_is_split_over_idle_ranks():
    schedules = plan(outlines(*groups_of(1, 8, 10, 100)), 4, Budget(8192), trains=True)
    assert [[each.tokens for each in passes] for passes in schedules] == [[210]] * 4


def test_attention_counts_in_the_balance():
    """One row of 400 tokens costs as much as eight of 100."""
    rows = [Outline(array("i", [first] * length), 0) for first, length in enumerate([400, *[100] * 8])]
    schedules = plan(rows, 2, Budget(8192, attention_parity=100), trains=True)
    assert [[each.tokens for each in passes] for passes in schedules] == [[400], [800]]


def test_ranks_in_lockstep_make_passes_of_similar_sizes():
    """Some groups need two passes. If those alone carried their prompts, all ranks would wait for each."""
    random, rows = Random(0), []
    for group in range(64):
        prompt = [group] * random.randint(48, 80)
        rows += outlines([prompt] * 8, [[row] * random.randint(8, 56) for row in range(8)])
    plans = [plan(rows, 8, Budget(256, in_lockstep=each), trains=True) for each in (True, False)]
    ours, others = (sum(max(each.tokens for each in turn) for turn in zip(*each, strict=True)) for each in plans)
    assert ours < others
    for passes in plans[0]:
        assert [each.tokens for each in passes] == sorted((each.tokens for each in passes), reverse=True)


def test_a_few_common_tokens_are_not_carried():
    prompts, completions = groups_of(4, 4, 100, 20)
    schedule = plan(outlines([[1, 2, 3, *each] for each in prompts], completions), 1, Budget(200), trains=True)[0]
    assert [each.tokens for each in schedule] == [183] * 4


def test_a_pass_has_a_bounded_padded_batch():
    (passes,) = plan(outlines(*groups_of(1, 50, 1000, 2)), 1, Budget(2004), trains=False)
    assert [len(each.rows) for each in passes] == [50, 32, 18]


@pytest.mark.parametrize("shape", ["groups", "one episode"])
def test_the_work_grows_linearly_with_the_rows(shape):
    def calls(count):
        if shape == "groups":
            rows = [Outline(array("i", [row // 8] * 30 + [row] * 10), 29) for row in range(count)]
        else:  # the tree is as deep as it has rows
            rows = [Outline(array("i", [0] * (3 * row + 3) + [1]), 3 * row + 2) for row in range(count)]
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            plan(rows, 4, Budget(40), trains=True)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(2048) < 4.2 * calls(512)
