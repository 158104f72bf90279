"""A value that was taken from the logits has the same bits when it meets them again, however each GEMM rounds."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import grpo_ops
from grpo_ops.kernels.route import Block
from grpo_ops.ops.mapping import fusion
from tests.observe import cpu_work
from tests.oracles import assert_near

B, T, H, V = 3, 6, 32, 203
TOKENS = (torch.arange(B * T).view(B, T) * 37) % V
IDS = TOKENS[..., None]
MANY = (IDS + torch.arange(50)) % V  # so many come from a GEMM
MASK = TOKENS % 3 > 0
pytestmark = pytest.mark.filterwarnings("ignore:grpo_ops")


@pytest.fixture(autouse=True)
def _no_two_gemms_round_alike(monkeypatch):
    multiply, calls = Block.multiply_into, itertools.count(1)

    def perturbed(self, products):
        return multiply(self, products).mul_(1 - 4 * next(calls) * torch.finfo(products.dtype).eps)

    monkeypatch.setattr(Block, "multiply_into", perturbed)


def head(dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype).div(2).requires_grad_() for shape in ((B, T, H), (V, H), (V,))]


def test_two_uses_round_differently_here():
    """Otherwise the tests below would pass even if taken values were not kept."""
    tensors = head()
    first, second = (grpo_ops.defer_logits(*tensors).amax(-1) for _ in range(2))
    assert (first != second).all()


def written(z):
    ids = IDS.clone()
    values = z.gather(-1, ids)
    kept = values.clone()
    values.detach().zero_(), ids.zero_()
    return (z == kept).sum(-1)


def built_later(z):
    values = z.gather(-1, IDS)
    z.data_ptr()
    return (z == values).sum(-1)


def in_a_loop(z):
    values = torch.stack([row[token] for row, token in zip(z.flatten(0, 1), TOKENS.flatten(), strict=True)])
    return (z == values.view(B, T, 1)).sum(-1)


COMPILED = {
    "rank": lambda z: (z > z.gather(-1, IDS)).sum(-1),
    "rank with ties": lambda z: (z >= z.gather(-1, IDS)).sum(-1),
    "margin": lambda z: (z - z.gather(-1, IDS)).sign().sum(-1),
    "amax": lambda z: (z == z.amax(-1, keepdim=True)).sum(-1),
    "topk": lambda z: (z >= z.topk(5).values[..., -1:]).sum(-1),
    "other rows": lambda z: (z[:, 1:] == z.gather(-1, IDS)[:, 1:].clone()).sum(-1),
    "sorted": lambda z: (z == z.sort().values[:, 1:].gather(-1, IDS[:, 1:])[:, :1]).sum(-1),
    "greedy": lambda z: z.max(-1).values == z.gather(-1, z.argmax(-1, keepdim=True))[..., 0],
    "built mask": lambda z: (z == z.gather(-1, IDS)).sum(0),
}
USES = COMPILED | {
    "min": lambda z: (z == z.min(-1, keepdim=True).values).sum(-1),
    "a sorted column": lambda z: (z == z.sort(descending=True).values[..., 4, None]).sum(-1),
    "some sorted columns": lambda z: (z == z.sort().values[..., 9:][:, :, [3, 7]][..., 1:]).sum(-1),
    "among sorted ones": lambda z: ((ordered := z.sort().values) == ordered.gather(-1, IDS)).sum(-1),
    "no sorted rows": lambda z: z[:0].sort().values.gather(-1, IDS[:0]).isfinite(),
    "median": lambda z: (z == z.median(-1).values[..., None]).sum(-1),
    "kthvalue": lambda z: (z == z.kthvalue(7).values[..., None]).sum(-1),
    "largest of all": lambda z: (z == z.max()).sum(-1),
    "a number": lambda z: (z == z[1, 2, 3].item()).sum(-1),
    "masked rows": lambda z: (z[MASK] == z.gather(-1, IDS)[MASK]).sum(-1),
    "taken from some rows": lambda z: (z == z[1].gather(-1, IDS[1])).sum(-1),
    "a row twice": lambda z: (z[0] == z[0][torch.arange(T)[:, None], MANY[0, :, :3]][:, 1:2]).sum(-1),
    "gathered first": lambda z: z.gather(-1, z.argmax(-1, keepdim=True)) == z.topk(3).values,
    "many columns": lambda z: z.gather(-1, IDS) == z.gather(-1, MANY),
    "many columns first": lambda z: z.gather(-1, MANY) == z.gather(-1, IDS),
    "listed columns": lambda z: (z == z[:, :, [4, -2]][..., 1:]).sum(-1),
    "a column": lambda z: (z == z[..., 5].clone()[..., None]).sum(-1),
    "a column and the maximum": lambda z: z.amax(-1) == z[..., int(z[0, 0].argmax())],
    "a slice, built": lambda z: (z == z[..., 5:6]).sum(0),
    "a vocabulary slice": lambda z: (z == z[..., 10:].amax(-1, keepdim=True)).sum(-1),
    "top-k mask": lambda z: transformers.TopKLogitsWarper(5)(None, z[0]).isfinite().sum(-1),
    "min-p mask": lambda z: (z >= 1.0 * z.amax(-1, keepdim=True)).sum(-1),
    "map_rows": lambda z: (
        grpo_ops.map_rows(lambda rows, value: (rows == value).sum(-1), z, z.gather(-1, IDS))
        if isinstance(z, grpo_ops.DeferredLogits)
        else (z == z.gather(-1, IDS)).sum(-1)
    ),
    "in a checkpoint": lambda z: checkpoint(COMPILED["rank with ties"], z, use_reentrant=False),
    "written": written,
    "built later": built_later,
    "in a loop": in_a_loop,
    "row by row": lambda z: torch.stack(
        [(row == row[token]).sum() for row, token in zip(z[0], TOKENS[0], strict=True)]
    ),
    "an element and its sequence": lambda z: (z[1] == z[1, 2, 3]).sum(-1),
    "a column and its sequence": lambda z: (z[1] == z[1, :, 5:6]).sum(-1),
}
TAILS = {
    "plain": lambda z: z,
    "softcap": lambda z: 9 * torch.tanh(z / 9) / 0.7,
    "log_softmax": lambda z: z.log_softmax(-1),
    "softmax": lambda z: (z / torch.linspace(1, 2, T)[:, None]).softmax(-1),
    "unfolded": lambda z: z.sinh(),
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("use", USES)
def test_comparisons_give_what_ordinary_logits_do(use, tail):
    tensors = head()
    found, expected = (USES[use](TAILS[tail](make(*tensors))) for make in (grpo_ops.defer_logits, F.linear))
    assert torch.equal(found, expected)


SPELLINGS = {
    "plain": (lambda z: z, lambda z: z),
    "log_softmax twice": (lambda z: z.log_softmax(-1), lambda z: F.log_softmax(z.detach(), -1)),
    "in fp32": (lambda z: (z.float() / 0.7).log_softmax(-1), lambda z: (z.float() / 0.7).log_softmax(-1)),
    "taken in fp32": (lambda z: z.float(), lambda z: z),
    "compared in fp32": (lambda z: z, lambda z: z.float()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_token_equals_itself(spelling, dtype):
    z, (taken, compared) = grpo_ops.defer_logits(*head(dtype)), SPELLINGS[spelling]
    values = taken(z).gather(-1, IDS)
    assert (compared(z) == values).gather(-1, IDS).all()


def hinge(z):
    margins = (z - z.gather(-1, IDS)).relu().sum(-1) + z.amax(-1) * z.gather(-1, MANY).sum(-1)
    return (
        margins
        + z[..., 3]
        + z.sort().values[..., 7]
        + z.sort().values.detach().gather(-1, IDS)[..., 0]
        + z.sum(0).mean()
    )


@pytest.mark.parametrize("use", [hinge, lambda z: checkpoint(hinge, z, use_reentrant=False) * z.amin(-1)])
@pytest.mark.parametrize("tail", TAILS)
def test_gradients(tail, use):
    tensors = head()
    values = (use(TAILS[tail](make(*tensors))) for make in (grpo_ops.defer_logits, F.linear))
    assert_near(*([each, *torch.autograd.grad(each.sum(), tensors)] for each in values), 1e-11)


def test_rows_that_only_look_alike_keep_their_own_values():
    def use(z):
        twice = z[[0, 0]] / torch.tensor([1.0, 2.0])[:, None, None]
        parts = z[:, 1:] - z[:, :-1], z[:, 1:] - z[:, 1:].flip(-1), twice[0], twice[1], z / 2, z / 3, z[..., 1:], z
        return [part.amax(-1) for part in parts]

    tensors = head()
    assert_near(use(grpo_ops.defer_logits(*tensors)), use(F.linear(*tensors)), 1e-12)


def test_a_rank_takes_one_gemm_and_columns_take_none():
    z = grpo_ops.defer_logits(*head())
    with cpu_work() as work:
        COMPILED["rank"](z), z[..., 5].clone(), z.gather(-1, IDS)
    assert work.multiplications == B * T * H * V


def test_a_metric_does_not_round_a_later_loss(monkeypatch):
    monkeypatch.undo()
    tensors = head(torch.bfloat16)
    alone, after = (grpo_ops.defer_logits(*tensors) for _ in range(2))
    after.max(-1)
    for loss in (lambda z: z.float().square().sum(-1), lambda z: grpo_ops.map_rows(lambda rows: rows.std(-1), z)):
        assert torch.equal(loss(after), loss(alone))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("use", COMPILED)
def test_compiled(use, dynamic):
    def step(*tensors):
        return COMPILED[use](grpo_ops.defer_logits(*tensors))

    torch._dynamo.reset()
    tensors = head()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if use == "built mask" else "error", "grpo_ops")
        found = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=dynamic)(*tensors)
    assert torch.equal(found, COMPILED[use](F.linear(*tensors)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:grpo_ops")
def test_the_form_that_inductor_fuses_on_a_gpu(monkeypatch):
    def use(z):
        margins = z - z.gather(-1, IDS)
        return (margins.relu() + (margins >= 0)).sum(-1)

    monkeypatch.setattr(fusion, "is_worthwhile", lambda *_: True)
    tensors = head()
    values = (use(make(*tensors)) for make in (grpo_ops.defer_logits, F.linear))
    assert_near(*([each, *torch.autograd.grad(each.sum(), tensors)] for each in values), 1e-11)
