"""What a call asks of a device: its products, and how often the host waits for it."""

import warnings

import pytest
import torch

import grpo_ops
from tests.routes import DEVICE, every_route, every_triton_route

pytest.importorskip("triton")
from profiling.call_counts import CALLS, count_call, counting, prepare_call


@every_triton_route
@pytest.mark.parametrize(("call", "products"), list(zip(CALLS, (2, 3, 1, 2, 4), strict=True)))
def test_at_most_two_synchronisations_however_many_chunks(route, call, products):
    (few_flops, few), (many_flops, many) = (count_call(call, route, 64, 512, row_tile) for row_tile in (64, 16))
    assert few_flops == many_flops == products
    assert many.triton == 4 * few.triton > 0
    assert 1 <= many.synchronisations == few.synchronisations <= 2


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
def test_cuda_reports_at_most_two_synchronisations(route, call):
    run = prepare_call(call, grpo_ops.KernelOptions(route=route, row_tile=16), 64, 512, DEVICE)
    run()  # the first use checks the route
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("called a synchronizing" in str(warning.message) for warning in caught) <= 2
