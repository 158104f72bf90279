"""Checks a route before its first use, against the PyTorch route in fp64.

A miscompiled kernel would otherwise train on wrong gradients without any sign. The problems are small, and made to
reach each branch of the kernels: aligned and odd sizes, an adapter, a bias, a softcap, and targets that are nearly
certain, very unlikely or absent.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from grpo_ops.kernels.head import DenseRows, Head, Rows
from grpo_ops.kernels.route import Block, Keep, Route, Sums
from grpo_ops.kernels.torch_route import TorchRoute
from grpo_ops.kernels.workspace import Workspace

REPORT = "Please report this with the output of `grpo-ops check`."
_CPU = torch.device("cpu")
_FP32_TOLERANCE = 2e-4  # logits reach 300 here, where fp32 has steps of 3e-5


class MismatchError(Exception):
    """A kernel ran, but its results are wrong."""

    pass


def fault_in(work: Callable[..., object], *arguments: object) -> str | None:
    """Runs `work`, and returns what it raised as text, or None if it succeeded."""
    try:
        work(*arguments)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def check_route(route: Route, device: torch.device, dtype: torch.dtype) -> None:
    # Triton compiles other code, vectorised and pipelined, for the aligned sizes that real heads have.
    for awkward in (False, True):
        exact = _problem(awkward)
        block = _converted(exact, route, device, dtype)
        compare_results(_results(route, block), _results(TorchRoute(), exact), block.rows.hidden.dtype)


def check_dense(route: Route, device: torch.device, dtype: torch.dtype) -> None:
    """Checks the route on ordinary logits, read through a slice and out of order."""
    for width in (2064, 531):
        generator = torch.Generator(_CPU).manual_seed(0)
        logits = torch.randint(-128, 128, (3, 6, width), generator=generator, device=_CPU).double() / 8
        index = torch.randperm(15, generator=generator, device=_CPU)[:11]
        targets = torch.randint(width, index.shape, generator=generator, device=_CPU)
        found = _dense_results(route, logits.to(device, dtype), index.to(device), targets.to(device))
        compare_results(found, _dense_results(TorchRoute(), logits, index, targets), dtype)


def _dense_results(route: Route, logits: Tensor, index: Tensor, targets: Tensor) -> dict[str, Tensor]:
    dense = DenseRows.of(logits[:, :-1], index)
    ones = torch.ones_like(index, dtype=dense.head().accumulator)
    rows = Rows(ones.new_empty((len(index), 0)), targets, ones, ones * 0.75)
    sums = route.reduce_dense(dense, rows, True)
    out = torch.full_like(logits, math.nan).flatten(0, 1)
    route.differentiate_dense(dense, rows, ones * 12, ones / 2, ones / -4, out)
    results = {**normalised(sums), "gradients": out[index]}
    return {name: values.to(_CPU).double() for name, values in results.items()}


def compare_results(found: dict[str, Tensor], expected: dict[str, Tensor], tile_dtype: torch.dtype) -> None:
    for name, values in expected.items():
        if values.ndim == 2 and name != "logits":  # a tile: rounded at most twice, relative to its row's largest
            allowed = (_FP32_TOLERANCE + torch.finfo(tile_dtype).eps) * values.abs().amax(1, keepdim=True) + 1e-30
        else:
            allowed = _FP32_TOLERANCE + 1e-6 * values.abs()
        wrong = ~((found[name] - values).abs() <= allowed)
        if wrong.any():
            where = tuple(wrong.nonzero()[0].tolist())
            raise MismatchError(
                f"{int(wrong.sum())} of the {wrong.numel()} {name} are wrong: at {where} it gave "
                f"{found[name][where]:.7g} for {values[where]:.7g}"
            )


def _problem(awkward: bool) -> Block:
    """Makes a tile's operands in fp64, from numbers whose products are exact in every dtype, TF32 included."""
    generator = torch.Generator(_CPU).manual_seed(0)
    count, width, sizes = (37, 531, (75, 5)) if awkward else (131, 528, (320,))

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device=_CPU)

    weights = tuple(integers(-4, 5, width, size).double() / 8 for size in sizes)
    hidden = integers(-4, 5, count, sum(sizes)).double() / 8
    targets = integers(0, width, count)
    targets[:2] = torch.tensor([0, width - 1], device=_CPU)
    head = Head(weights, None, 1.0, None, torch.float64)
    hidden[2::5] = head.weight_rows(targets[2::5])  # nearly certain targets
    hidden[3::5] *= 32  # unlikely ones
    row_scale = None
    if awkward:
        head = replace(head, bias=integers(-8, 9, width).double() / 4, scale=0.75, softcap=30.0)
        row_scale = integers(2, 9, count).double() / 4
    target_logits = head.finish_(head.products_at(hidden, targets))
    targets[4::7], target_logits[4::7] = -1, 0
    return Block(Rows(hidden, targets, target_logits, row_scale), head, Workspace(_CPU))


def _converted(exact: Block, route: Route, device: torch.device, dtype: torch.dtype) -> Block:
    """Returns the same operands as the route would be given them, on this device and for a head of this dtype."""

    def vector(values: Tensor | None) -> Tensor | None:
        return None if values is None else values.to(device, torch.float32)

    head = replace(exact.head, weights=tuple(weight.to(device, dtype) for weight in exact.head.weights), dtype=dtype)
    operand, rows = route.operand_dtype(head), exact.rows
    head = replace(head, weights=tuple(weight.to(operand) for weight in head.weights), bias=vector(head.bias))
    target_logits = rows.target_logits.to(device, torch.float32)
    rows = Rows(rows.hidden.to(device, operand), rows.targets.to(device), target_logits, vector(rows.row_scale))
    return Block(rows, head, Workspace(device))


def _results(route: Route, block: Block) -> dict[str, Tensor]:
    """Runs each method of the route, and returns the results in forms that do not depend on its choice of shift."""
    rows, dtype = block.rows, block.head.accumulator
    probabilities, gradient, logits = (
        block.scratch(f"checked {number}", tile_dtype).fill_(math.nan)
        for number, tile_dtype in enumerate((rows.hidden.dtype, rows.hidden.dtype, dtype))
    )
    sums = route.score_tile(block, None, Keep.PROBABILITIES, probabilities, True)
    results = normalised(sums, probabilities)
    for keep, out in ((Keep.NOTHING, None), (Keep.LOGITS, logits)):
        if not torch.equal(route.score_tile(block, None, keep, out, True).total.nan_to_num(), sums.total.nan_to_num()):
            raise MismatchError(f"its sums change when it keeps {keep.name.lower()}")
    later = normalised(route.score_tile(block, sums.shift + 3, Keep.NOTHING, None, True))
    results.update({f"{name} above a floor": values for name, values in later.items()})

    is_target = torch.arange(block.head.width, device=logits.device) == rows.targets[:, None]
    results["logits"] = logits.masked_fill(is_target, 0)
    peak = (logits if rows.row_scale is None else logits * rows.row_scale[:, None]).masked_fill(is_target, -math.inf)
    ones = torch.ones_like(sums.shift)
    route.differentiate(block, logits, peak.amax(1), ones / 2, ones / -4, gradient)
    results["entropy gradients"] = gradient
    return {name: values.to(_CPU).double() for name, values in results.items()}


def normalised(
    sums: Sums, probabilities: Tensor | None = None, rows: slice | Tensor = slice(None)
) -> dict[str, Tensor]:
    """Returns the sums and probabilities of `rows`, by name, in forms that do not depend on the shift."""
    results = {
        "log-sums": (sums.shift + sums.total.log())[rows],
        "mean logits": (sums.shift + sums.moment / sums.total)[rows],
    }
    if probabilities is not None:
        results["probabilities"] = probabilities[rows] / sums.total[rows, None]
    return results
