"""Offsets past 2**31 and grids past 65,535, really executed."""

import pytest
import torch

import grpo_ops
from grpo_ops.kernels import choice
from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.route import Block, Keep
from grpo_ops.kernels.workspace import Workspace
from tests.oracles import assert_near, dense_scores
from tests.routes import DEVICE

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from grpo_ops.kernels.triton import runtime, triton_routes  # noqa: E402


def untouched(count, dtype):
    """On a CPU it is address space only, but for the pages that a test writes."""
    try:
        return torch.empty(count, dtype=dtype, device=DEVICE)
    except RuntimeError:
        pytest.skip("this machine refuses so large an allocation")


@pytest.mark.parametrize(
    "strides", [(2**26, 1), (2**26 + 1, 1), (1, 2**25)], ids=["rows apart", "rows apart, unaligned", "columns apart"]
)
def test_a_weight_that_spans_more_than_2_to_the_31_entries(strides):
    width, size = 40, 80
    span = (width - 1) * strides[0] + (size - 1) * strides[1]
    assert span > 2**31
    weight = untouched(span + 1, torch.bfloat16).as_strided((width, size), strides)
    weight.copy_(torch.randn(width, size) / 4)
    hidden, tokens = torch.randn(3, size, device=DEVICE).bfloat16(), torch.tensor([0, 20, 39], device=DEVICE)
    logits = grpo_ops.defer_logits(hidden, weight, options=grpo_ops.KernelOptions(route="triton_gemm"))
    expected = dense_scores(hidden.double() @ weight.double().T, tokens)[0]
    torch.testing.assert_close(grpo_ops.selective_log_softmax(logits, tokens).double(), expected, atol=1e-5, rtol=0)


@pytest.fixture
def last_program_only(monkeypatch):
    """The interpreter would take hours over a whole tile. It runs each grid's last program, which has the last rows."""
    if not runtime.INTERPRETED:
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    launch, place = runtime.launch, builder.set_grid_idx

    def launch_last(kernel, programs, *values, **constants):
        monkeypatch.setattr(builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", (programs - 1, 0, 0)))
        launch(kernel, 1, *values, **constants)
        monkeypatch.setattr(builder, "set_grid_idx", place)

    monkeypatch.setattr(runtime, "launch", launch_last)


@pytest.mark.usefixtures("last_program_only")
def test_tiles_of_more_than_2_to_the_31_entries():
    count, width = 2**22 + 2**16 + 1, 512  # the last row is a block of its own, and starts past 2**31
    hidden, weight = untouched((count, 16), torch.bfloat16), torch.randn(width, 16, device=DEVICE).bfloat16()
    hidden[-1] = torch.randn(16)
    expected = (weight.double() @ hidden[-1].double()).softmax(0)
    vector = torch.zeros(count, device=DEVICE)
    rows = Rows(hidden, torch.full((count,), -1, device=DEVICE), vector, None)
    block = Block(rows, Head((weight,), None, 1.0, None, torch.bfloat16), Workspace(DEVICE))
    floor, route = None, triton_routes.variants("triton_gemm", DEVICE, torch.bfloat16, False)[0]
    logits, out = untouched((count, width), torch.float32), untouched((count, width), torch.bfloat16)

    def assert_probabilities(found, columns=slice(None)):
        torch.testing.assert_close(found[columns].double(), expected[columns], atol=0, rtol=2**-7)
        out[-1] = 0

    # Leave what the first block of columns would have, where its program does not run: a shift of 30 and no mass.
    block.workspace.take("partial sums", (count, 3, 2), torch.float32)[-1, :, 0] = torch.tensor([30.0, 0.0, 0.0])
    logits[-1], out[-1] = 0, 0
    route.score_tile(block, floor, Keep.LOGITS, logits, True)
    exact = weight.double() @ hidden[-1].double()
    torch.testing.assert_close(logits[-1, 256:].double(), exact[256:], atol=1e-5, rtol=0)
    shift = route.score_tile(block, floor, Keep.PROBABILITIES, out, True).shift[-1]
    assert_probabilities(out[-1].double() * (shift - exact.logsumexp(0)).exp(), slice(256, None))

    logits[-1] = exact
    sums = route.reduce(block, logits, floor, Keep.PROBABILITIES, out, True)
    assert_probabilities(out[-1] / sums.total[-1:])
    route.differentiate(block, logits, sums.shift, 1 / sums.total, vector, out)
    assert_probabilities(out[-1])


def test_ordinary_logits_that_span_more_than_2_to_the_31_entries(monkeypatch):
    monkeypatch.setattr(choice, "_prefers_triton", lambda *_: True)
    logits = untouched(2**31 + 2**27, torch.bfloat16).as_strided((3, 2, 100), (2**30 + 16, 112, 1))
    logits = logits.copy_(torch.randn(3, 2, 100)).requires_grad_()
    tokens, exact = torch.randint(100, (3, 2), device=DEVICE), logits.detach().double().requires_grad_()
    found, expected = grpo_ops.selective_log_softmax(logits, tokens), dense_scores(exact, tokens)[0]
    torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=0)
    assert_near(torch.autograd.grad(found.sum(), logits), torch.autograd.grad(expected.sum(), exact), 2**-8)


@triton.jit
def _count_programs(out_ptr):
    tl.store(out_ptr, tl.num_programs(0))
    tl.store(out_ptr + 1, tl.num_programs(1) * tl.num_programs(2))


def test_launches_use_the_one_grid_axis_that_has_no_small_limit():
    programs, out = 9 if runtime.INTERPRETED else 70000, torch.zeros(2, dtype=torch.int32, device=DEVICE)
    runtime.launch(_count_programs, programs, DEVICE, out)
    assert out.tolist() == [programs, 1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("route", ["triton_rows", "triton_gemm"])
def test_tensors_on_a_device_that_is_not_the_current_one(route):
    hidden, weight = (torch.randn(rows, 64, device="cuda:1").bfloat16() for rows in (9, 512))
    tokens = torch.arange(9, device="cuda:1")
    logits = grpo_ops.defer_logits(hidden, weight, options=grpo_ops.KernelOptions(route=route))
    expected = dense_scores(hidden.double() @ weight.double().T, tokens)[0]
    torch.testing.assert_close(grpo_ops.selective_log_softmax(logits, tokens).double(), expected, atol=5e-5, rtol=0)
