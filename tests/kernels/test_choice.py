"""Which route runs, and what happens when a kernel misbehaves."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import grpo_ops
from grpo_ops.kernels import choice, first_use, gemms
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.route import Keep
from tests.oracles import dense_scores
from tests.routes import DEVICE, every_triton_route

triton = pytest.importorskip("triton")
from grpo_ops.kernels.triton import fused_gemm, row_kernels, runtime, triton_routes  # noqa: E402

pytestmark = pytest.mark.slow

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(choice, "_decisions", {})
    monkeypatch.setattr(choice, "_verdicts", {})
    monkeypatch.setattr(choice, "_warned", set())
    gemms._has_mixed_gemm.cache_clear()


@pytest.fixture
def checks(monkeypatch):
    """Records first-use checks in place of running them."""
    calls = []
    monkeypatch.setattr(first_use, "check_route", lambda route, *rest: calls.append((route.name, *rest)))
    monkeypatch.setattr(runtime, "target_of", lambda _: runtime.Target("cuda", 90, 227 * 1024))
    return calls


def head_of(dtype, device=DEVICE):
    return Head((SimpleNamespace(device=device, shape=(40, 16)),), None, 1.0, None, dtype)


def choose_route(head, route):
    return choice.choose_route(head, grpo_ops.KernelOptions(route=route))


def assert_scores_rightly(route, dtype=torch.bfloat16):
    hidden, weight = (torch.randn(size, 16, device=DEVICE, dtype=dtype) for size in (5, 40))
    tokens = torch.arange(5, device=DEVICE)
    logits = grpo_ops.defer_logits(hidden, weight, options=grpo_ops.KernelOptions(route=route))
    expected = dense_scores(hidden.double() @ weight.double().T, tokens)[0]
    torch.testing.assert_close(grpo_ops.selective_log_softmax(logits, tokens).double(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((9, 0), torch.bfloat16, "triton_gemm"),
        ((8, 0), torch.bfloat16, "triton_gemm"),
        ((7, 5), torch.bfloat16, "triton_rows"),
        ((9, 0), torch.float16, "triton_rows"),
        ((9, 0), torch.float32, "triton_rows"),
        ((9, 0), torch.float64, "torch"),
    ],
)
def test_automatic_choice_on_a_gpu(capability, dtype, expected, checks, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(gemms, "_try_mixed_gemm", lambda *_: None)
    assert choose_route(head_of(dtype, CUDA), "auto").name == expected
    assert checks == ([] if expected == "torch" else [(expected, CUDA, dtype)])
    gemms._has_mixed_gemm.cache_clear()


def test_a_build_without_half_precision_products_says_so_and_uses_fp32(checks, monkeypatch):
    def refuse(*_):
        raise RuntimeError("not supported for ROCm")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    monkeypatch.setattr(gemms, "_try_mixed_gemm", refuse)
    head = head_of(torch.bfloat16, CUDA)
    with pytest.warns(RuntimeWarning, match="run in fp32.*not supported for ROCm"):
        route = choose_route(head, "auto")
    assert (route.name, route.operand_dtype(head)) == ("triton_rows", torch.float32)
    gemms._has_mixed_gemm.cache_clear()


@pytest.mark.host_only
def test_a_cpu_never_imports_triton():
    code = """
import sys, torch, grpo_ops
from grpo_ops.kernels.choice import choose_route
from grpo_ops.kernels.head import Head
head = Head((torch.ones(4, 4),), None, 1.0, None, torch.bfloat16)
assert choose_route(head, grpo_ops.KernelOptions()).name == "torch"
assert "triton" not in sys.modules
"""
    subprocess.check_call([sys.executable, "-c", code])


@pytest.mark.parametrize("route", ["triton", "triton_rows", "triton_gemm"])
def test_a_route_that_cannot_run_says_why(route, monkeypatch):
    with pytest.raises(ValueError, match=rf"route is '{route}', which does not compute in torch\.float64"):
        assert_scores_rightly(route, torch.float64)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    with pytest.raises(ValueError, match="needs a CUDA or ROCm device"):
        choose_route(head_of(torch.float32, torch.device("cpu")), route)


def test_a_gpu_without_triton_warns_and_uses_the_torch_sweep(monkeypatch):
    monkeypatch.setitem(sys.modules, triton_routes.__name__, None)
    with pytest.warns(RuntimeWarning, match="ModuleNotFoundError.*slower PyTorch sweep"):
        assert choose_route(head_of(torch.float32, CUDA), "auto").name == "torch"


def test_each_route_and_dtype_is_checked_once_whatever_the_threads(checks):
    requests = [(dtype, route) for dtype in (torch.float16, torch.float32) for route in ("triton_gemm", "triton_rows")]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda request: choose_route(head_of(request[0]), request[1]), requests * 8))
    assert sorted(checks, key=str) == sorted(((route, DEVICE, dtype) for dtype, route in requests), key=str)


@every_triton_route
def test_the_check_leaves_random_state_alone_and_ignores_defaults(route):
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode():
            assert choose_route(head_of(torch.float32), route).name == route
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def counts_the_target(monkeypatch):
    row_arguments = fused_gemm.row_arguments
    monkeypatch.setattr(fused_gemm, "row_arguments", lambda block: (block.rows.targets + 1, *row_arguments(block)[1:]))
    return "log-sums are wrong"


def forgets_to_rescale(monkeypatch):
    merge = fused_gemm.merge
    monkeypatch.setattr(fused_gemm, "merge", lambda *arguments, stored: merge(*arguments, stored=False))
    return "probabilities are wrong"


def ignores_the_bias(monkeypatch):
    tail_arguments = fused_gemm.tail_arguments
    monkeypatch.setattr(fused_gemm, "tail_arguments", lambda block: (None, *tail_arguments(block)[1:]))
    return "are wrong"


def writes_no_gradient(monkeypatch):
    monkeypatch.setattr(triton_routes, "differentiate", lambda *_: None)
    return "entropy gradients are wrong"


def rounds_otherwise_without_gradients(monkeypatch):
    score_tile = fused_gemm.score_tile

    def uneven(block, floor, keep, *rest):
        sums = score_tile(block, floor, keep, *rest)
        sums.total.mul_(1 + 2**-22 * (keep is Keep.NOTHING))
        return sums

    monkeypatch.setattr(fused_gemm, "score_tile", uneven)
    return "sums change when it keeps nothing"


def does_not_compile(monkeypatch):
    launch = runtime.launch
    monkeypatch.setattr(runtime, "launch", lambda *values, **constants: launch(*values, **constants | {"ROWS": 3}))
    return "power of 2"


@pytest.mark.host_only
@pytest.mark.parametrize(
    "fault",
    [
        counts_the_target,
        forgets_to_rescale,
        ignores_the_bias,
        writes_no_gradient,
        rounds_otherwise_without_gradients,
        does_not_compile,
    ],
)
def test_a_faulty_kernel_never_trains_a_model(fault, monkeypatch):
    monkeypatch.setattr(choice, "_prefers_triton", lambda *_: True)
    details = fault(monkeypatch)
    instead = "slower PyTorch sweep" if fault in (writes_no_gradient, does_not_compile) else "route 'triton_rows'"
    with pytest.warns(
        RuntimeWarning, match=f"(?s)'triton_gemm'.* first-use check.*{details}.*{instead} runs"
    ) as caught:
        assert_scores_rightly("auto")
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert_scores_rightly("auto")
    for name in ("triton_gemm", *["triton"] * ("PyTorch" in instead)):
        with pytest.raises(RuntimeError, match=f"(?s)failed its first-use check.*{details}"):
            assert_scores_rightly(name)


def test_a_faulty_kernel_never_scores_ordinary_logits(monkeypatch):
    monkeypatch.setattr(choice, "_prefers_triton", lambda *_: True)
    monkeypatch.setattr(
        triton_routes, "reduce", lambda *arguments: row_kernels.reduce(*arguments[:-1])
    )  # forgets where the rows are
    logits, tokens = torch.randn(2, 4, 50, device=DEVICE)[:, 1:], torch.ones(2, 3, dtype=torch.long, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="first-use check.*log-sums are wrong.*slower PyTorch sweep"):
        found = grpo_ops.selective_log_softmax(logits, tokens)
    torch.testing.assert_close(found, dense_scores(logits, tokens)[0])


def test_a_row_kernel_with_a_slightly_wrong_scale_is_caught(monkeypatch):
    tail_arguments = row_kernels.tail_arguments

    def drifting(block):
        bias, scale, softcap = tail_arguments(block)
        return bias, scale * 1.0001, softcap

    monkeypatch.setattr(row_kernels, "tail_arguments", drifting)
    with pytest.raises(RuntimeError, match="'triton_rows' failed its first-use check"):
        assert_scores_rightly("triton_rows")


def test_running_out_of_memory_is_no_verdict_on_a_route(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patches:
        patches.setattr(first_use, "check_route", exhausted)
        with pytest.raises(torch.OutOfMemoryError):
            assert_scores_rightly("triton_rows")
    assert_scores_rightly("triton_rows")
