"""Reads and sets torch's ambient state: autocast, grad and inference mode, and the random generators.

Deferred work runs later than the line that asked for it, and some of it runs twice. It must still see the autocast
state and the random numbers that the line would have seen.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Returns the dtype of autocast on this device, or None where autocast is off or does not exist."""
    if torch.compiler.is_dynamo_compiling():  # torch 2.11 cannot trace `is_autocast_available`
        exists = device.type != "meta"
    else:
        exists = torch.amp.is_autocast_available(device.type)
    return torch.get_autocast_dtype(device.type) if exists and torch.is_autocast_enabled(device.type) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leaves inference mode, so that tensors made here count their versions, and autograd may save them later."""
    is_tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_tracked):
        yield


def gemm_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype in which `linear(hidden, weight)` runs here and now."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    return dtype if dtype == torch.float64 else autocast_dtype(hidden.device) or dtype


def save(ctx: Any, values: Sequence[object], *, constant_outputs: Sequence[Tensor] = ()) -> None:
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


class RandomState:
    """A snapshot of the default generators: the CPU's, and those of the given devices."""

    def __init__(self, *devices: torch.device) -> None:
        self._devices = [device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta")]
        self._states = [torch.get_rng_state(), *(torch.get_device_module(at).get_rng_state(at) for at in self._devices)]

    def is_current(self) -> bool:
        """Whether nothing has drawn a random number since the snapshot."""
        return all(map(torch.equal, self._states, RandomState(*self._devices)._states))

    def have_devices_drawn(self) -> bool:
        """Whether the devices have drawn since. With an accelerator, it ignores the CPU, where a loader may draw."""
        first = 1 if self._devices else 0
        return not all(map(torch.equal, self._states[first:], RandomState(*self._devices)._states[first:]))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._devices, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Lets the block draw from the snapshot, and then puts the generators back as they were."""
        now = RandomState(*self._devices)
        self.restore()
        try:
            yield
        finally:
            now.restore()
