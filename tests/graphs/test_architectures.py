"""Every architecture is deferred and right, and the files in graphs/ say what is true today."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import grpo_ops
from tests import tiny_models
from tests.graphs import coverage, heads
from tests.graphs.regenerate import FOLDER
from tests.observe import ops_called
from tests.sharing import groups

TABLE = (FOLDER / coverage.FILE).read_text()
ROWS = {line.split("|")[1].strip(): line for line in TABLE.splitlines() if line.startswith("| ")}
STALE = "out of date: run python -m tests.graphs.regenerate"
same_transformers = TABLE.startswith(coverage.TITLE + "\n")
needs_same_transformers = pytest.mark.skipif(not same_transformers, reason="graphs/ describes another transformers")
# Only these may run without shared prefixes, whatever a regenerated table says.
CANNOT_SHARE = {"cpmant", "prophetnet", "xlm", "xlnet"}
if coverage.IS_OLDEST:  # there, six more are not causal
    CANNOT_SHARE |= {"big_bird", "doge", "glm_moe_dsa", "megatron-bert", "rembert", "roformer"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", tiny_models.model_types())
def test_architecture(model_type):
    """On any transformers, a model that the table shows running must run."""
    row = coverage.row(model_type, may_fail=coverage.NOT_BUILT in ROWS.get(model_type, coverage.NOT_BUILT))
    if same_transformers:
        assert ("| plain" in row) == (model_type in CANNOT_SHARE)
        assert row in TABLE.splitlines(), STALE
    elif coverage.NOT_BUILT in row:
        pytest.skip(coverage.NOT_BUILT)


@needs_same_transformers
def test_table_lists_these_architectures_and_no_others():
    assert coverage.table([ROWS.get(name, "") for name in tiny_models.model_types()]) == TABLE, STALE


@pytest.mark.parametrize(
    ("model_type", "takes_attention_op"),
    [
        *((name, True) for name in ("llama", "qwen2", "qwen3", "gemma3_text", "phi3", "gpt2")),
        ("gemma2", False),  # its attention has a softcap
        ("lfm2", False),  # it has convolutions
    ],
)
def test_common_architectures_run_a_group_s_prompt_once(model_type, takes_attention_op):
    model, flops = groups.build(model_type)[0], {}
    prompts, completions = torch.randint(10, 150, (1, 20)).expand(4, -1), torch.arange(10, 22).view(4, 3)
    for share in (False, None):
        with FlopCounterMode(display=False) as counter:
            grpo_ops.completion_forward(grpo_ops.compile(model, share_prefixes=share), prompts, completions)
        counts = counter.get_flop_counts()["Global"]
        flops[share] = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert flops[None] / flops[False] == pytest.approx((20 + 4 * 3) / (4 * 23))
    with ops_called() as ops:
        grpo_ops.completion_forward(model, prompts, completions)
    assert ("tree_attention" in ops) == takes_attention_op


@pytest.mark.skipif(coverage.IS_OLDEST or not same_transformers, reason="the pictures are of another transformers")
@pytest.mark.parametrize("name", heads.HEADS)
def test_graphs_are_current(name):
    report = heads.report(name)
    assert (FOLDER / f"{name}.txt").read_text() == f"{report}\n", STALE
    assert heads.stamp(report) in (FOLDER / f"{name}.svg").read_text(), STALE
    assert f"({name}.svg)" in (FOLDER / "README.md").read_text()
