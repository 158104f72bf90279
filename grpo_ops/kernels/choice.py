"""Picks the route for a head. A Triton route is checked against the PyTorch sweep before its first use."""

import importlib
import threading
import warnings

import torch

from grpo_ops.kernels.first_use import check_route
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.products import multiplies_into_fp32
from grpo_ops.kernels.route import Route
from grpo_ops.kernels.torch_route import TorchRoute

_CLASSES = {"triton_rows": "RowsRoute", "triton_gemm": "GemmRoute"}
_Key = tuple[str, torch.device, torch.dtype]
_checked: dict[_Key, Route | Exception] = {}
_warned: set[_Key] = set()
_lock = threading.RLock()


def choose_route(head: Head, requested: str) -> Route:
    device, dtype = head.device, head.dtype
    if requested == "torch" or (requested == "auto" and not _prefers_triton(device, dtype)):
        return TorchRoute()
    name = requested if requested in _CLASSES else _triton_route_for(device, dtype)
    if requested != "auto" and (reason := obstacle(name, device, dtype)):
        raise ValueError(f"KernelOptions.route is {requested!r}, which {reason}; expected 'auto' or 'torch'")

    key = name, device, dtype
    with _lock:
        if key not in _checked:
            _checked[key] = _load_and_check(*key)
        outcome = _checked[key]
        if isinstance(outcome, Route):
            return outcome
        failure = f"The route {name!r} failed its first-use check on {device} in {dtype}"
        details = f"Please report this with the output of `grpo-ops check`. {type(outcome).__name__}: {outcome}"
        if requested != "auto":
            raise RuntimeError(f"{failure}. {details}") from outcome
        if key not in _warned:
            _warned.add(key)
            warnings.warn(f"{failure}, so the slower PyTorch sweep runs. {details}", RuntimeWarning, stacklevel=2)
    return TorchRoute()


def obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the route cannot run at all, if so."""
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


def _triton_route_for(device: torch.device, dtype: torch.dtype) -> str:
    # fp16 lacks the range that the fused product needs to be fast, and BLAS is better without bf16 tensor cores.
    tensor_cores = device.type != "cuda" or multiplies_into_fp32(device, dtype)
    return "triton_gemm" if dtype == torch.bfloat16 and tensor_cores else "triton_rows"


def _load_and_check(name: str, device: torch.device, dtype: torch.dtype) -> Route | Exception:
    try:
        route = getattr(importlib.import_module("grpo_ops.kernels.triton.routes"), _CLASSES[name])()
        check_route(route, device, dtype)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels
    except Exception as error:
        return error.with_traceback(None)  # its frames would keep the caller's tensors alive
    return route
