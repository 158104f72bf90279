"""Picks the route for a head."""

from grpo_ops.kernels.head import Head
from grpo_ops.kernels.route import Route
from grpo_ops.kernels.torch_route import TorchRoute


def choose_route(head: Head, requested: str) -> Route:
    if requested not in ("auto", "torch"):
        raise ValueError(f"KernelOptions.route is {requested!r}, which cannot run on {head.device}")
    return TorchRoute()
