"""Autocast and autograd, as the ops and the autograd functions meet them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from grpo_ops._torch_internals import above_autograd, graph_is_kept, saved_tensor_hooks


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None where autocast is off, or does not exist."""
    # torch 2.11 cannot trace the proper question.
    exists = (
        device.type != "meta" if torch.compiler.is_dynamo_compiling() else torch.amp.is_autocast_available(device.type)
    )
    return torch.get_autocast_dtype(device.type) if exists and torch.is_autocast_enabled(device.type) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Those made here count their versions, and autograd may save them later, even within inference mode."""
    is_tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_tracked):
        yield


def gemm_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype in which `linear(hidden, weight)` runs here and now."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    return dtype if dtype == torch.float64 else autocast_dtype(hidden.device) or dtype


def save(ctx: Any, values: Sequence[Any], *, constant_outputs: Sequence[Tensor] = ()) -> None:
    """Saves tensors and plain values for `restore`."""
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
    ctx.plain_values = [None if isinstance(value, Tensor) else value for value in values]
    ctx.mark_non_differentiable(*constant_outputs)
    # Otherwise autograd allocates zeros for each unused output, one of which may be [V, H].
    ctx.set_materialize_grads(False)


def restore(ctx: Any) -> list[Any]:
    refuse_second_derivative()
    return [plain if saved is None else saved for saved, plain in zip(ctx.saved_tensors, ctx.plain_values, strict=True)]


def refuse_second_derivative() -> None:
    # once_differentiable would let this pass, and give a silently wrong second derivative.
    if torch.is_grad_enabled():
        raise RuntimeError("grpo_ops has no second derivative: call backward or grad with create_graph=False")


def refuse_forward_mode(*tensors: Tensor | None) -> None:
    # A custom op drops tangents, and jvp then reports a derivative of zero.
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError("grpo_ops has no forward-mode derivative: use backward or torch.autograd.grad")


def scale_gradient(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """The multiplication comes before the cast, or a gradient scaler could not save small gradients."""
    eager = type(gradient) is Tensor  # a tracer's tensors are subclasses
    if eager and gradient.is_cuda and dtype.itemsize < gradient.dtype.itemsize:
        # One pass over [V, H]. On a CPU this form makes an fp32 temporary.
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))
    # A second [V, H] is avoided wherever nothing will read the first again.
    return (gradient.mul_(factor) if eager and not graph_is_kept() else gradient * factor).to(dtype)


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """For graphs that are made and used up within the block, even in an op's kernel or in a checkpoint."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with above_autograd(), contextlib.nullcontext() if saved_tensor_hooks() is None else hooks:
        yield


class RandomState:
    """Of the default generators: the CPU's and a device's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._states = device, [torch.get_rng_state()]
        if device.type != "cpu":
            self._states.append(torch.get_device_module(device).get_rng_state(device))

    def is_current(self) -> bool:
        return all(map(torch.equal, self._states, RandomState(self._device)._states))

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """The block draws from this state, and leaves no trace."""
        now = RandomState(self._device)
        self._restore()
        try:
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._states[1], self._device)
