"""Each whole route, launch code and drivers included, against dense fp64 PyTorch."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from grpo_ops._settings import encode
from tests.routes import DEVICE, every_route, every_triton_route

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@dataclass
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    tokens: torch.Tensor
    bias: torch.Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def leaves(self, dtype=None, trainable=True):
        tensors = self.hidden, self.weight, self.bias
        return [
            None if tensor is None else tensor.detach().to(dtype).requires_grad_(trainable or number == 0)
            for number, tensor in enumerate(tensors)
        ]

    def deferred(self, leaves, route, **options):
        options = KernelOptions(route=route, **options)
        return grpo_ops.defer_logits(*leaves, scale=self.scale, softcap=self.softcap, options=options)

    def dense_scores(self, leaves):
        logits = torch.nn.functional.linear(*leaves) * self.scale
        if self.softcap is not None:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        logprobs = (logits / self.temperature).log_softmax(-1)
        finite = logprobs.clamp(min=-1e4)
        return logprobs.gather(-1, self.tokens[..., None])[..., 0], -(finite.exp() * finite).sum(-1)

    def scores(self, leaves, route, **options):
        logits = self.deferred(leaves, route, **options)
        return grpo_ops.selective_log_softmax(logits, self.tokens, temperature=self.temperature, return_entropy=True)


def random_case(dtype, rows=(2, 9), size=40, width=300, *, tail=False, spread=3.0):
    hidden = torch.randn(*rows, size, device=DEVICE).to(dtype)
    weight = (torch.randn(width, size, device=DEVICE) * spread / math.sqrt(size)).to(dtype)
    case = Case(hidden, weight, torch.randint(width, rows, device=DEVICE))
    if not tail:
        return case
    return replace(case, bias=torch.randn(width, device=DEVICE).to(dtype), scale=1.3, softcap=9.0, temperature=0.7)


def assert_scores_match(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=2e-5, rtol=2e-6)


def assert_gradients_match(leaves, exact_leaves):
    for ours, theirs in zip(leaves, exact_leaves, strict=True):
        if ours is not None and ours.requires_grad:
            # Three roundings to the dtype, of half an eps each: probabilities, scaled hidden states, the result.
            allowed = 2e-5 + 1.5 * torch.finfo(ours.dtype).eps
            assert (ours.grad.double() - theirs.grad).norm() <= allowed * theirs.grad.norm()


def check_scores_and_gradients(case, route, *, trainable=True, entropy_weight=0.0, coefficient=1.0, **options):
    leaves, exact_leaves = case.leaves(trainable=trainable), case.leaves(torch.float64)
    found, expected = case.scores(leaves, route, **options), case.dense_scores(exact_leaves)
    assert_scores_match(found, expected)
    upstream = coefficient * torch.randn(case.tokens.shape, device=DEVICE)
    for logprobs, entropy in (found, expected):
        ((logprobs + entropy_weight * entropy if entropy_weight else logprobs) * upstream).sum().backward()
    assert_gradients_match(leaves, exact_leaves)


@every_route
@every_dtype
@pytest.mark.parametrize(
    ("trainable", "tail", "entropy_weight"), [(False, False, 0), (False, True, 0), (True, True, 0), (True, True, 0.5)]
)
def test_selective_log_softmax(route, dtype, trainable, tail, entropy_weight):
    check_scores_and_gradients(random_case(dtype, tail=tail), route, trainable=trainable, entropy_weight=entropy_weight)


@every_route
@every_dtype
@pytest.mark.parametrize("entropy_coef", [0.0, 0.3])
def test_grpo_loss_with_a_trainable_head(route, dtype, entropy_coef):
    case = random_case(dtype, tail=True)
    leaves, exact_leaves = case.leaves(), case.leaves(torch.float64)
    advantages = torch.tensor([1.0, -0.5], device=DEVICE)
    mask = torch.rand(case.tokens.shape, device=DEVICE) < 0.8
    config = LossConfig(loss_type="bnpo", entropy_coef=entropy_coef)
    logits = case.deferred(leaves, route, row_tile=8, column_tile=160)
    out = grpo_ops.grpo_loss(logits, case.tokens, advantages, mask=mask, temperature=case.temperature, config=config)
    out.loss.backward()

    logprobs, entropy = case.dense_scores(exact_leaves)
    (-(logprobs * advantages[:, None] + entropy_coef * entropy)[mask].mean()).backward()
    assert_scores_match((out.logprobs, out.entropy), (logprobs * mask, entropy * mask))
    assert_gradients_match(leaves, exact_leaves)


@every_triton_route
@pytest.mark.parametrize(
    ("rows", "size", "width"), [(1, 1, 1), (1, 1, 2), (129, 64, 256), (3, 129, 257), (2, 8, 2300), (1160, 8, 260)]
)
def test_sizes_around_the_edges_of_blocks(route, rows, size, width):
    check_scores_and_gradients(random_case(torch.float32, (rows,), size, width), route, trainable=False)


@every_route
@every_dtype
@pytest.mark.parametrize(("trainable", "column_tile"), [(False, None), (False, 300), (True, None)])
def test_unlikely_targets_keep_their_gradients(route, dtype, trainable, column_tile):
    case = random_case(dtype, width=600, spread=1.0)
    case.bias = torch.zeros(600, device=DEVICE, dtype=dtype)
    case.bias[[3, 400, 599]] = torch.tensor([78.0, 80.0, 50.0], device=DEVICE, dtype=dtype)
    case.bias[case.tokens[0, :3]] = -60
    coefficient = 1.0 if dtype == torch.float16 else 1e-12
    check_scores_and_gradients(case, route, trainable=trainable, coefficient=coefficient, column_tile=column_tile)


@every_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nearly_certain_targets_keep_their_digits(route, dtype):
    case = random_case(dtype, (5,), spread=1.0)
    case.tokens[:], case.bias = 7, torch.zeros(300, device=DEVICE, dtype=dtype)
    case.bias[7] = 75
    leaves, exact_leaves = case.leaves(trainable=False), case.leaves(torch.float64)
    logprobs = case.scores(leaves, route)[0]
    logits = torch.nn.functional.linear(*exact_leaves)
    expected = -(logits - logits[:, 7:8]).exp()[:, torch.arange(300) != 7].sum(1).log1p()
    assert expected.abs().max() < 1e-28
    torch.testing.assert_close(logprobs.double(), expected, atol=0, rtol=3e-5)
    logprobs.sum().backward()
    expected.sum().backward()
    assert_gradients_match(leaves, exact_leaves)


@every_route
@every_dtype
@pytest.mark.parametrize("offset", [-200.0, -19.0, 200.0])
def test_logsumexp_far_from_zero(route, dtype, offset):
    case = random_case(dtype, (5,))
    case.bias = torch.full((300,), offset, device=DEVICE, dtype=dtype)
    leaves, exact_leaves = case.leaves(trainable=False), case.leaves(torch.float64)
    head = *leaves, None, 1.0, None, None, "", encode(KernelOptions(route=route))
    found = torch.ops.grpo_ops.linear_statistics(*head, None, None, True)[2]
    expected = torch.nn.functional.linear(*exact_leaves).logsumexp(-1)
    assert_scores_match([found], [expected])
    found.sum().backward()
    expected.sum().backward()
    assert_gradients_match(leaves, exact_leaves)


@every_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("column_tile", [None, 256])
def test_tokens_banned_by_an_infinite_bias(route, dtype, column_tile):
    case = random_case(dtype, width=600)
    case.bias = torch.zeros(600, device=DEVICE, dtype=dtype)
    case.bias[:520], case.tokens = -math.inf, case.tokens % 80 + 520
    check_scores_and_gradients(case, route, entropy_weight=0.5, column_tile=column_tile)
    case.tokens[0, 0] = 5
    check_scores_and_gradients(case, route, trainable=False, column_tile=column_tile)


@every_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_nan_reaches_the_rows_that_it_touches_and_no_others(route, dtype):
    case = random_case(dtype, (6,), tail=True)
    case.hidden[2, 5] = math.nan
    for result in case.scores(case.leaves(), route):
        assert result.isnan().tolist() == [False, False, True, False, False, False]
    case.tokens[:], case.weight[299, 0] = 0, math.nan
    assert all(result.isnan().all() for result in case.scores(case.leaves(), route))


@every_route
@every_dtype
def test_logprobs_have_the_same_bits_whatever_gradient_is_wanted(route, dtype):
    case = random_case(dtype, tail=True)
    with torch.no_grad():
        expected = case.scores(case.leaves(), route)[0]
    for trainable, entropy_coef in ((False, 0.0), (True, 0.0), (True, 0.1)):
        logits, advantages = case.deferred(case.leaves(trainable=trainable), route), torch.ones(2, device=DEVICE)
        config = LossConfig(entropy_coef=entropy_coef)
        out = grpo_ops.grpo_loss(logits, case.tokens, advantages, temperature=case.temperature, config=config)
        assert torch.equal(out.logprobs, expected)


@every_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rank", "transposed"), [(3, True), (24, False)])
def test_an_adapter_beside_a_weight_with_any_strides(route, dtype, rank, transposed):
    case = random_case(dtype, (7,), size=72 + rank)
    hidden, joined, _ = case.leaves()
    weight = joined[:, :72].T.contiguous().T if transposed else joined[:, :72]
    adapter = joined[:, 72:].repeat_interleave(2, dim=1)[:, ::2]
    head = hidden, weight, None, adapter, 1.0, None, None, "", encode(KernelOptions(route=route))
    found = torch.ops.grpo_ops.linear_selective_log_softmax(*head, case.tokens, None, None, None, True)
    exact_leaves = case.leaves(torch.float64)
    expected = case.dense_scores(exact_leaves)
    assert_scores_match(found, expected)
    found[0].sum().backward()
    expected[0].sum().backward()
    assert_gradients_match((hidden, joined, None), exact_leaves)


@every_triton_route
@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e5])
def test_the_softcap_is_accurate_at_any_size(route, softcap):
    check_scores_and_gradients(replace(random_case(torch.float32), softcap=softcap), route)


@every_route
def test_fp32_weights_under_autocast(route):
    case = random_case(torch.bfloat16)
    leaves = case.leaves(torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = case.scores([leaves[0] * (1 + 2**-10), *leaves[1:]], route)
    assert_scores_match(found, case.dense_scores(case.leaves(torch.float64)))
