"""The contributors' guide adds a consumer of two heads. It registers ops, so it runs in a process of its own."""

import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import Tensor

import grpo_ops
from grpo_ops.logits.backend import fuse_heads
from grpo_ops.logits.passes.consumers import declare
from grpo_ops.ops import public
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.schema import composite_op
from tests.observe import ops_called
from tests.oracles import assert_near, dense_logits, dense_scores, random_case

ROOT = Path(__file__).parents[2]
TAILS = {  # of the reference, with the ops that must then run
    "folded": (lambda z: 5 * torch.tanh(z / 5), "sweep"),
    "not folded": (lambda z: z.clamp(max=1), "dense_sweep"),
    "a factor for each row": (lambda z: z * torch.linspace(1, 2, 7)[:, None], "dense_sweep"),
    "ordinary": (None, "dense_sweep"),
}


@pytest.mark.slow
def test_the_guide_s_consumer():
    subprocess.check_call([sys.executable, "-m", "tests.logits.test_new_consumer"], cwd=ROOT)


def main():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL | re.MULTILINE)
    for name, code in zip(("ops.logprob_ratio", "logits.passes.consumers", "api.ratio"), blocks, strict=True):
        guide = vars(sys.modules.setdefault(f"grpo_ops.{name}", ModuleType(f"grpo_ops.{name}")))
        exec(code, guide)
    warnings.filterwarnings("error", message="grpo_ops")
    torch.manual_seed(0)
    ours, theirs = random_case(), random_case(size=20)

    def step(make, tail, ratio):
        reference = dense_logits(*theirs.head) if tail is None else tail(make(*theirs.head))
        return ratio(make(*ours.head)[:, :] / 0.7, reference, ours.tokens)

    def check(run, tail, expected_op):
        with ops_called() as called:
            found = run()
        expected = step(dense_logits, tail, lambda a, b, ids: dense_scores(a, ids)[0] - dense_scores(b, ids)[0])
        leaves = [*ours.parameters, *theirs.parameters]
        assert_near(*([value, *torch.autograd.grad(value.square().sum(), leaves)] for value in (found, expected)), 1e-5)
        forward = [name for name in called if not name.endswith("_backward") and name != "find_originals"]
        assert forward == [expected_op] * 2, called

    for tail, op in TAILS.values():
        check(lambda tail=tail: step(grpo_ops.defer_logits, tail, guide["ratio"]), tail, op)

    def traced(make, tail, backend):
        graphs = []

        def keep(graph_module, _):
            backend(graph_module)
            graphs.append(graph_module)
            return lambda *inputs: graphs.append(inputs) or graph_module(*inputs)

        torch.compile(lambda: step(make, tail, guide["ratio"]), backend=keep, fullgraph=True)()
        return lambda: graphs[0](*graphs[1])[0]

    check(traced(grpo_ops.defer_logits, TAILS["folded"][0], lambda _: None), *TAILS["folded"])
    torch.compiler.reset()
    check(traced(dense_logits, TAILS["folded"][0], fuse_heads), *TAILS["folded"])
    check_mistakes()


def check_mistakes():
    @composite_op
    def total(logits: Tensor, factor: float = 2.0, mask: Tensor | None = None) -> Tensor:
        return factor * logits.logsumexp(-1).sum()

    @composite_op
    def linear_total(head: HeadArgs, factor: float = 2.0, mask: Tensor | None = None) -> Tensor:
        return factor * public.linear_statistics(head, None, None, True).logsumexp.sum()

    with pytest.raises(ValueError, match=r"rows holds \['masks'\]"):
        declare(total, fused=linear_total, rows=["masks"])
    declare(total, fused=linear_total, rows=["mask"])
    case = random_case()
    logits, expected = grpo_ops.defer_logits(*case.head), dense_logits(*case.head).logsumexp(-1).sum()
    found = [total(logits), total.overload(logits), total.overload(logits, factor=3.0)]
    assert_near(found, [2 * expected, 2 * expected, 3 * expected], 1e-6)
    with pytest.raises(TypeError, match="factr"):
        total(logits, factr=3.0)
    with pytest.raises(ValueError, match="must give a result for each row"):
        total(logits.clamp(max=1))


if __name__ == "__main__":
    main()
