"""What a call asks of a device: its products, and how often the host waits for it."""

import warnings

import pytest
import torch

import grpo_ops
from tests.routes import DEVICE, every_route, every_triton_route

pytest.importorskip("triton")
from profiling import call_counts
from profiling.call_counts import CALLS, FP32_AUTOCAST, ORDINARY, WEIGHTS, WITH_BONUS, Job, count, counting

pytestmark = pytest.mark.slow


@pytest.mark.host_only
@every_triton_route
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(("call", "products"), list(zip(CALLS, (2, 3, 1, 2, 4), strict=True)))
def test_at_most_two_synchronisations_however_many_chunks(route, call, products, weights):
    few, many = (count(Job(call, 64, 16, 512, weights, row_tile=row_tile), route) for row_tile in (64, 16))
    assert few.flops == many.flops == products * 2 * 64 * 16 * 512
    assert many.triton == 4 * few.triton > 0
    assert 1 <= many.synchronisations == few.synchronisations <= 2


@pytest.mark.host_only
@pytest.mark.parametrize("call", [*CALLS, ORDINARY])
def test_autocast_adds_no_work(call):
    plain, autocast = (count(Job(call, 64, 16, 512, weights)) for weights in WEIGHTS[:2])
    assert autocast == plain


@pytest.mark.host_only
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("size", [896, 4096])
def test_a_one_chunk_loss_is_few_operations(weights, size):
    counts = count(Job(CALLS[0], 1024, size, weights=weights))
    samples = 2  # of the hidden states, when they are deferred and when they are used
    assert len(counts.others) - samples <= 120
    assert counts.before_product - samples <= 20


@pytest.mark.host_only
@pytest.mark.parametrize("size", [896, 4096])
@pytest.mark.parametrize("call", [*CALLS, WITH_BONUS])
def test_each_pass_casts_an_fp32_head_once(call, size):
    job = Job(call, size=size, weights=FP32_AUTOCAST)
    counts, passes = count(job), 2 if call == CALLS[4] else 1
    assert counts.cast == passes * job.width * size
    if size == 896:
        half = count(Job(call))
        assert (counts.triton, counts.blas) == (half.triton, half.blas)


@pytest.mark.host_only
@every_triton_route
@pytest.mark.parametrize("call", [CALLS[0], CALLS[1], CALLS[4]])
@pytest.mark.parametrize("width", [50257, 32001])
def test_blas_gets_aligned_operands_for_all_but_an_odd_vocabulary_s_last_column(route, call, width):
    counts = count(Job(call, 256, 32, width), route)
    assert counts.unaligned <= counts.flops / width


@pytest.mark.host_only
def test_ordinary_logits_are_read_where_they_lie():
    few, many = (count(Job(ORDINARY, rows, width=32000)) for rows in (64, 2048))
    assert (few.triton, few.others) == (many.triton, many.others)
    assert many.triton == 2
    assert len(many.others) <= 100
    assert many.largest <= 8 * 2048  # a few numbers for each row


@pytest.mark.host_only
def test_every_op_that_waits_for_the_device_stays_out_of_cuda_graphs():
    from torch._inductor.utils import get_first_incompatible_cudagraph_node
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(hidden, weight, tokens):
        logits, ones = grpo_ops.defer_logits(hidden, weight), torch.ones(tokens.shape)
        packing = {"cu_seqlens": torch.arange(0, 17, 8), "temperature": ones, "mask": ones}
        losses = [
            grpo_ops.grpo_loss(logits, tokens, torch.ones(2), **packing).loss,
            grpo_ops.selective_log_softmax(logits, tokens, mask=ones, support=tokens[..., None]),
            grpo_ops.selective_log_softmax(logits, tokens),
            grpo_ops.selective_log_softmax(hidden @ weight.T, tokens),
        ]
        return torch.autograd.grad(sum(loss.sum() for loss in losses), (hidden, weight))

    head = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((1, 16, 16), (32, 16))]
    with counting("triton_rows") as counts:
        step(*head, torch.arange(16)[None])
    waiting = set(counts.waits) - {""}
    assert {"sweep", "sweep_backward", "loss_sweep", "dense_sweep", "gather_products", "support_ids"} <= waiting
    assert "" not in counts.waits, "a wait outside the ops would be traced"
    assert [
        name for name in waiting if torch.Tag.cudagraph_unsafe not in getattr(torch.ops.grpo_ops, name).default.tags
    ] == []

    trace = make_fx(lambda logits, tokens: grpo_ops.selective_log_softmax(logits, tokens), tracing_mode="fake")
    graph = trace(torch.randn(4, 9), torch.arange(4))
    assert get_first_incompatible_cudagraph_node(graph).target is torch.ops.grpo_ops.dense_sweep.default


@pytest.mark.host_only
def test_the_committed_counts_are_current():
    if torch.__version__.split(".")[:2] != call_counts.PAGE.read_text().split("torch ")[-1].split(".")[:2]:
        pytest.skip("another release of torch may decompose operations otherwise")
    assert call_counts.PAGE.read_text() == call_counts.report(), "run python -m profiling.call_counts"


@pytest.mark.host_only
@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.tolist(),
        lambda values: values[0].item(),
        lambda values: bool(values.any()),
        lambda values: values.nonzero(),
        lambda values: values[values > 0],
        lambda values: torch.tensor([1.0]),
    ],
)
def test_the_counter_sees_each_kind_of_wait(wait):
    values = torch.ones(3)
    with counting("triton_rows") as counts:
        wait(values)
    assert counts.synchronisations == 1


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@every_route
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("weights", [WEIGHTS[0], FP32_AUTOCAST])
def test_cuda_reports_at_most_two_synchronisations(route, call, weights):
    run = Job(call, 64, 16, 512, weights, row_tile=16).prepare(route, DEVICE)
    run()  # the first use checks the route
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("called a synchronizing" in str(warning.message) for warning in caught) <= 2
