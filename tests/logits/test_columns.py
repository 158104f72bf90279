"""Reading a few columns, and banning some, in each spelling."""

import math

import pytest
import torch
from torch.nn.functional import linear

import grpo_ops
from grpo_ops import KernelOptions
from tests.observe import cpu_work, ops_called
from tests.ops.paths import every_deferred_path
from tests.oracles import assert_near, dense_logits
from tests.routes import DEVICE

V, ROWS = 1009, (4, 30)
LOGITS_BYTES = math.prod(ROWS) * V * 8
IDS = torch.tensor([3, 1000, 7])
MASK = torch.zeros(V, dtype=torch.bool).index_fill(0, IDS, True)
TOKENS = torch.arange(120).view(ROWS) * 7 % V  # 7 is a target, and banned


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = torch.nn.Linear(4, V, dtype=torch.float64)

    def forward(self, hidden):
        return self.lm_head(hidden)


def compare(use):
    """Returns the ops that ran, and the largest allocation."""
    model, hidden = Head(), torch.randn(*ROWS, 4, dtype=torch.float64, requires_grad=True)

    def outcome():
        result = use(model(hidden)) + 0
        weights = torch.linspace(-1, 2, result.numel()).view(result.shape)
        return result, torch.autograd.grad((result * weights).sum(), [hidden, *model.parameters()])

    expected = outcome()
    grpo_ops.compile(model, strict=True, options=KernelOptions(workspace_bytes=LOGITS_BYTES // 8))
    with cpu_work() as work, ops_called() as called:
        found = outcome()
    torch.testing.assert_close(found, expected)
    assert max(work.allocations) <= LOGITS_BYTES // 8
    return called


READS = {
    "one": lambda z: z[..., 5],
    "last": lambda z: z[:, 1:, -1].contiguous(),
    "by a tensor": lambda z: z[..., torch.tensor(5)],
    "of some rows": lambda z: z[TOKENS > 99, 5].reshape(-1),
    "select": lambda z: z.select(-1, 5).exp(),
    "slice": lambda z: z[..., 5:9].roll(1, 0),
    "narrow": lambda z: z.narrow(-1, -4, 4).roll(1, 0),
    "list": lambda z: z[..., [5, -2]],
    "mask": lambda z: z[..., MASK],
    "grid": lambda z: z[..., IDS.view(3, 1)],
    "index_select": lambda z: z.index_select(-1, IDS),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("before", ["clone", "log_softmax", "softmax"])
def test_a_few_columns_cost_what_gather_does(read, before):
    called = compare(lambda z: read(z.clone() if before == "clone" else getattr(z, before)(-1)))
    assert (called.count("gather_products"), called.count("sweep")) == (1, before != "clone")


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z.clamp(max=0.3).cumsum(-1)[..., 5],
        lambda z: z[..., :600][..., :300].softmax(-1)[..., :90].roll(1, 0),
        lambda z: (z + torch.rand(4, 1, V, generator=torch.manual_seed(0)).double())[:, 1:].flatten(0, 1).logsumexp(-1),
        lambda z: z.masked_fill((TOKENS[:, :1, None] > torch.arange(V)).expand(z.shape), -3).logsumexp(-1),
        lambda z: lowered(z, (..., [3, 7])).logsumexp(-1),
        lambda z: z.scatter_(-1, TOKENS[..., None], -1e9).logsumexp(-1),
    ],
)
def test_what_does_not_fold_stays_within_the_workspace(use):
    compare(use)


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z.view(-1)[5],
        lambda z: z.mT[:, 5],
        lambda z: z.diagonal(0, 1, 2),
        lambda z: z[..., list(range(V))],
        lambda z: z.topk(V).values,
        lambda z: z.gather(-1, torch.arange(V).expand(z.shape)),
    ],
)
def test_what_would_compute_every_logit_is_refused(use):
    with pytest.raises(RuntimeError, match="strict=True"):
        compare(use)


def assigned(z, index, value):
    z[index] = value
    return z


def lowered(z, index):
    z[index] -= 1e4
    return z


BANS = {
    "list": lambda z: assigned(z, (..., [3, 7]), -1e9),
    "tensor value": lambda z: assigned(z, (..., IDS), torch.tensor(-1e9).double()),
    "boolean": lambda z: assigned(z, (slice(None), slice(None), MASK), -1e9),
    "mild": lambda z: assigned(z, (..., 7), -2.0),
    "masked_fill": lambda z: z.masked_fill(MASK, -1e9),
    "masked_fill_": lambda z: z.masked_fill_(mask=MASK.expand(z.shape), value=-1e9),
    "where": lambda z: torch.where(MASK[None, None], -1e9, z),
    "where not": lambda z: z.where(~MASK, -1e9),
    "index_fill": lambda z: z.index_fill(-1, IDS, -1e9),
    "index_fill_": lambda z: z.index_fill_(2, IDS, -1e9),
    "scatter_": lambda z: z.scatter_(-1, IDS.expand(*z.shape[:2], 3), -1e9),
    "fill_": lambda z: (z[..., 900:].fill_(-1e9), z[..., :9][..., 7].zero_(), z)[-1],
    "subtracted": lambda z: z - 1e4 * MASK.double(),
    "lowered": lambda z: lowered(lowered(z, (..., slice(900, None))), (..., 7)),
    "then scaled": lambda z: (z / 2).masked_fill(MASK, -5.0)[..., :-1].mul(-0.3).tanh(),
}


@pytest.mark.parametrize("ban", BANS.values(), ids=BANS)
@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["whole", "through a view"])
def test_a_ban_folds(ban, rows):
    def use(z):
        return grpo_ops.selective_log_softmax(ban(z if rows.start is None else z[:, rows]), TOKENS[:, rows])

    assert compare(use) == ["find_originals", "sweep", "sweep_backward"]


@pytest.mark.parametrize("ban", BANS.values(), ids=BANS)
def test_a_ban_through_a_view_reaches_its_own_rows_alone(ban):
    compare(lambda z: (ban(z[1:3, ::2]), z.logsumexp(-1))[1])


@every_deferred_path
@pytest.mark.parametrize("value", [-1e9, 0.5, torch.finfo(torch.float32).min])
def test_filled_columns_on_every_path(path, value):
    case = path.case()
    exact, mask = case.double(), torch.arange(len(case.weight), device=DEVICE) % 3 == 0
    case.tokens[0, 0] = 3 if value > -1e30 else 1
    case.tokens[case.tokens % 3 == (0 if value < -1e30 else 5)] += 1

    def results(case, logits):
        out = grpo_ops.grpo_loss(logits.masked_fill(mask, value), case.tokens, case.advantages, mask=case.mask)
        return [out.logprobs / out.logprobs.abs().clamp(min=1e3), out.entropy, *case.gradients(out.loss)]

    exact = exact.but(tokens=case.tokens)
    assert_near(
        results(case, path.logits(case, options={"column_tile": 16})), results(exact, dense_logits(*exact.head)), 1e-5
    )


def test_a_more_precise_narrow_product_is_not_rounded():
    hidden, weight = torch.randn(5, 32).bfloat16(), torch.zeros(101, 32).bfloat16()
    low_rank = torch.randn(5, 2), torch.randn(101, 2) * 9
    found = (grpo_ops.defer_logits(hidden, weight) + grpo_ops.defer_logits(*low_rank)).logsumexp(-1)
    torch.testing.assert_close(found, linear(*low_rank).logsumexp(-1), rtol=1e-6, atol=1e-6)
