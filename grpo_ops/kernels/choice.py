"""Picks the route for a head: the fastest of those that give right results on this device.

A Triton kernel is compiled on the user's machine, for a card and by a release of Triton that may never have been tested
together. So a route must pass the checks in `first_use.py` before it is used, and for a large head `race.py` times
those that compete. If none passes, `route="auto"` warns and takes the PyTorch route, and a named route raises.

The decision is cached for each device, dtype and shape of head. It never depends on the rows or on which gradients are
taken, since routes round differently, and the old and new log-probs of a step should agree to the bit.
"""

import importlib
import math
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo_ops.kernels import first_use, race
from grpo_ops.kernels.gemms import multiplies_into_fp32
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.kernels.route import Route
from grpo_ops.kernels.torch_route import TorchRoute


@dataclass
class Decision:
    route: Route | None = None  # None if no Triton route works
    seconds: dict[Route, float] = field(default_factory=dict)  # of each route that was timed
    faults: list[str] = field(default_factory=list)  # a sentence for each route that failed


_decisions: dict[Hashable, Decision] = {}
_verdicts: dict[Hashable, str | None] = {}  # of first-use checks: what went wrong, if anything
_warned: set[str] = set()  # the faults that have been reported
_lock = threading.RLock()


def choose_route(head: Head, options: KernelOptions) -> Route:
    return _follow(decide(head, options), options.route)


def decide(head: Head, options: KernelOptions) -> Decision:
    names = _contenders(options.route, head.device, head.dtype)
    if not names:
        return Decision(TorchRoute())
    shape = head.widest_share, *(weight.shape[1] for weight in head.weights), head.bias is None, head.softcap is None
    group = None if head.shard is None else head.shard.group
    repeatable = torch.are_deterministic_algorithms_enabled()
    key = names, head.device, head.dtype, shape, group, race.is_worthwhile(head, options), repeatable
    with _lock:
        if key not in _decisions:
            _decisions[key] = _decide(names, head, options)
        return _decisions[key]


def choose_dense_route(logits: Tensor, requested: str) -> Route:
    """Picks the route for ordinary logits. They need no GEMM, so both Triton routes come down to the row kernels."""
    device, dtype = logits.device, logits.dtype
    if dtype == torch.float64 or not _contenders(requested, device, dtype):
        return TorchRoute()
    with _lock:
        if (device, dtype) not in _decisions:
            decision = Decision()
            for route in _variants("triton_rows", device, dtype, False, decision):
                decision.route = route if _passes(first_use.check_dense, route, device, dtype, decision) else None
            _decisions[device, dtype] = decision
    return _follow(_decisions[device, dtype], requested)


def obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Says why the route cannot run on this device in this dtype, or returns None if it can."""
    if name == "torch":
        return None
    if dtype == torch.float64:
        return "does not compute in torch.float64"
    try:
        runtime = importlib.import_module("grpo_ops.kernels.triton.runtime")
    except ImportError as error:
        return f"needs Triton 3.6 or later ({error})"
    if device.type != "cuda" and not (device.type == "cpu" and runtime.INTERPRETED):
        return f"needs a CUDA or ROCm device, or Triton's interpreter, and cannot run on {device}"
    return None


def _prefers_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float64


def _contenders(requested: str, device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Names the Triton routes to try, in order of preference. Where nothing is timed, the first that works wins."""
    if requested == "torch" or (requested == "auto" and not _prefers_triton(device, dtype)):
        return ()
    if requested != "auto" and (reason := obstacle(requested, device, dtype)):
        raise ValueError(f"KernelOptions.route is {requested!r}, which {reason}; expected 'auto' or 'torch'")
    if requested not in ("auto", "triton"):
        return (requested,)
    if dtype == torch.float32 or (device.type == "cuda" and not multiplies_into_fp32(device, dtype)):
        return ("triton_rows",)  # without tensor cores the Triton GEMM is no match for BLAS
    # fp16 is too narrow for blocks of columns to share a shift, which costs the Triton GEMM one more pass.
    return ("triton_gemm", "triton_rows") if dtype == torch.bfloat16 else ("triton_rows", "triton_gemm")


def _decide(names: tuple[str, ...], head: Head, options: KernelOptions) -> Decision:
    decision = Decision()
    device, dtype = head.device, head.dtype
    routes = [route for name in names for route in _variants(name, device, dtype, head.softcap is not None, decision)]
    if race.is_worthwhile(head, options) and len(routes) > 1:
        routes = _ranked(routes, head, options, decision)

    best: dict[str, Route] = {}  # the best configuration that works, by the route's name
    for route in routes:
        # One route is enough, unless ranks split the head: another rank may be unable to run this one's favourite.
        is_wanted = not best or (head.shard is not None and route.name not in best)
        if is_wanted and _passes(first_use.check_route, route, device, dtype, decision):
            best[route.name] = route
    costs = [decision.seconds.get(best[name], 0.0) if name in best else math.inf for name in names]
    if head.shard is not None:  # all must take one route: it sizes the chunks, and they exchange sums for each chunk
        costs = head.shard.largest(torch.tensor(costs, dtype=torch.float64, device=device)).tolist()
        lost = [name for name, cost in zip(names, costs, strict=True) if name in best and cost == math.inf]
        decision.faults += [f"The route {name!r} failed on another rank that shares this head" for name in lost]
    if min(costs) < math.inf:
        decision.route = best[names[costs.index(min(costs))]]
    return decision


def _ranked(routes: list[Route], head: Head, options: KernelOptions, decision: Decision) -> list[Route]:
    """Returns the routes that are right at this head's hidden size, the fastest first."""
    working = []
    for route in routes:
        if (fault := first_use.fault_in(race.check_like, route, head, options)) is None:
            working.append(route)
        else:
            decision.faults.append(f"The route {route} failed at this head's size on {head.device}: {fault}")
    # The winner may vary from run to run, and the last bits of the results vary with the route.
    if len(working) < 2 or torch.are_deterministic_algorithms_enabled():
        return working
    try:
        decision.seconds = race.time_routes(working, head, options)
    except torch.OutOfMemoryError:
        decision.faults.append(f"There was no memory to time the routes on {head.device}: lower workspace_bytes")
        return working
    return sorted(working, key=decision.seconds.__getitem__)


def _variants(name: str, device: torch.device, dtype: torch.dtype, softcap: bool, decision: Decision) -> list[Route]:
    """Returns the route in each of its configurations, or none if Triton cannot be loaded."""
    routes: list[Route] = []

    def load() -> None:
        triton_routes = importlib.import_module("grpo_ops.kernels.triton.triton_routes")
        routes.extend(triton_routes.variants(name, device, dtype, softcap))

    if fault := first_use.fault_in(load):
        decision.faults.append(f"The route {name!r} cannot be loaded on {device}: {fault}")
    return routes


def _passes(
    check: Callable[..., None], route: Route, device: torch.device, dtype: torch.dtype, decision: Decision
) -> bool:
    key = check, route, device, dtype
    if key not in _verdicts:
        _verdicts[key] = first_use.fault_in(*key)
    if fault := _verdicts[key]:
        decision.faults.append(f"The route {route} failed its first-use check on {device} in {dtype}: {fault}")
    return fault is None


def _follow(decision: Decision, requested: str) -> Route:
    """Returns the route to run. Warns once of each fault, or raises if the user named a route and none works."""
    if decision.route is None and requested != "auto":
        raise RuntimeError(f"KernelOptions.route is {requested!r}. {'. '.join(decision.faults)}. {first_use.REPORT}")
    route = decision.route or TorchRoute()
    with _lock:
        unreported = [fault for fault in decision.faults if fault not in _warned]
        _warned.update(unreported)
    if unreported:
        instead = "The slower PyTorch sweep" if decision.route is None else f"The route {route}"
        warnings.warn(f"{'. '.join(unreported)}. {instead} runs. {first_use.REPORT}", RuntimeWarning, stacklevel=2)
    return route
