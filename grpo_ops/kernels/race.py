"""Times the Triton routes against each other on one head, since the fastest depends on the card and the head's shape.

The trial is a whole sweep over made-up rows. `triton.autotune` would not do: it would time whichever batch came first,
write to that batch's buffers, and leave out BLAS and the cost of the launches.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from grpo_ops._measure import time_interleaved
from grpo_ops.kernels import driver
from grpo_ops.kernels.first_use import compare_results, normalised
from grpo_ops.kernels.gemms import tally
from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.kernels.plan import Plan, RowOrder
from grpo_ops.kernels.route import Block, Keep, Route
from grpo_ops.kernels.torch_route import TorchRoute
from grpo_ops.kernels.workspace import Workspace

_WORTH_TIMING = 2**22  # a head with fewer weights is not timed
_TRIAL_FLOPS = 2.5e12  # in the logits' GEMM alone: over a millisecond at a B200's nominal 2.25e15 a second
_TRIAL_ROWS = 4096  # in each of the trial's sweeps
_LEAST_WORKSPACE = 64 * 2**20  # with less there are so many tiles that a trial would time Python, for a long while
_CHECKED_SHAPE = 1024, 4096  # rows and columns of the tile in `check_like`


def is_worthwhile(head: Head, options: KernelOptions) -> bool:
    is_large = head.widest_share * head.depth >= _WORTH_TIMING
    return head.device.type != "cpu" and is_large and (options.workspace_bytes or _LEAST_WORKSPACE) >= _LEAST_WORKSPACE


def time_routes(routes: list[Route], head: Head, options: KernelOptions) -> dict[Route, float]:
    """Returns the median seconds that each route takes for the trial."""
    calls = math.ceil(_TRIAL_FLOPS / (2 * _TRIAL_ROWS * head.widest_share * head.depth))
    run = _trial(head, options, _TRIAL_ROWS, calls)
    timings = time_interleaved({str(route): functools.partial(run, route) for route in routes}, head.device)
    return {route: timings[str(route)].median for route in routes}


def _trial(head: Head, options: KernelOptions, count: int, calls: int) -> Callable[[Route], None]:
    """Returns a function that scores `count` made-up rows `calls` times, with the Jacobian of a frozen head."""
    head = replace(head, shard=None)
    options = KernelOptions(workspace_bytes=options.workspace_bytes)
    hidden = _normal(_generator(head), head, count, head.depth).div_(head.depth**0.5)
    jacobian = torch.empty_like(hidden, dtype=head.accumulator)
    order = RowOrder(torch.arange(count, device=head.device), live=count, needed=count)

    def run(route: Route) -> None:
        flops = tally.flops
        for _ in range(calls):
            plan = Plan(hidden=hidden, head=head, tokens=None, row_scale=None, route=route, options=options)
            driver.score(plan, order, entropy=True, jacobian=jacobian)
        tally.flops = flops  # the trial is no part of the caller's work

    return run


def check_like(route: Route, head: Head, options: KernelOptions) -> None:
    """Checks the binary that `head` will run, which Triton compiles for its hidden size, against the PyTorch route.

    The weights are made up, since the head's own may hold NaN.
    """
    _trial(head, options, count=16, calls=1)(route)  # the head's own strides may call for yet another binary
    generator, (count, width) = _generator(head), _CHECKED_SHAPE
    width += head.width % 16  # Triton compiles other code for an odd width
    weights = tuple(_normal(generator, head, width, part.shape[1]).div_(head.depth**0.5) for part in head.weights)
    bias = None if head.bias is None else _normal(generator, head, width).float()
    head = replace(head, weights=weights, bias=bias, scale=1.0, shard=None, filled=None)
    hidden = _normal(generator, head, count, head.depth)
    targets = torch.randint(width, (count,), generator=generator, device=head.device)
    rows = Rows(hidden, targets, head.finish_(head.products_at(hidden, targets)), None)

    block, some = Block(rows, head, Workspace(head.device)), torch.arange(0, count, 17, device=head.device)
    sample = replace(block, rows=rows[some])
    exact, out = sample.scratch("exact"), block.scratch("out", head.dtype).fill_(torch.nan)
    expected = normalised(TorchRoute().score_tile(sample, None, Keep.PROBABILITIES, exact, True), exact)
    compare_results(
        normalised(route.score_tile(block, None, Keep.PROBABILITIES, out, True), out, some), expected, out.dtype
    )


def _generator(head: Head) -> torch.Generator:
    return torch.Generator(head.device).manual_seed(0)


def _normal(generator: torch.Generator, head: Head, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=head.device, dtype=head.dtype)
