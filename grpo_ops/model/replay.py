"""Runs a quantised head later, a few rows at a time.

The ops cannot read packed weights, such as those of bitsandbytes' `Linear4bit`. So deferred logits keep the layer
itself, and call its `forward` on each chunk of hidden states. That gives the model's own logits only if the layer keeps
no state, draws no random numbers and treats each row by itself. We trust the layers of known packages to do so (see
`sharing/boundary.py`). Any other layer runs once, when the model calls it, and builds its logits with a warning.

`Linear8bitLt` with a `threshold` picks its outlier columns from all rows that it is given. Its rounding then depends on
the chunk, just as it depends on the batch.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MethodType, ModuleType

import torch
from torch import Tensor, nn

from grpo_ops._detours import undetoured
from grpo_ops._modes import autocast_dtype, without_autocast
from grpo_ops._torch_internals import share_memory
from grpo_ops.logits.root import stale_error
from grpo_ops.sharing.boundary import code_behind, is_accelerate_hook, is_known


@dataclass(frozen=True)
class UnderAutocast:
    """`function`, under the autocast state that the head first ran in."""

    function: Callable[..., Tensor]
    autocast_dtype: torch.dtype | None

    @classmethod
    def of(cls, function: Callable[..., Tensor], hidden: Tensor) -> "UnderAutocast":
        return cls(function, autocast_dtype(hidden.device))

    def __call__(self, hidden: Tensor, *parameters: Tensor) -> Tensor:
        dtype, device = self.autocast_dtype, hidden.device
        with without_autocast(device) if dtype is None else torch.autocast(device.type, dtype):
            return self.function(hidden, *parameters)


def is_known_code(callables: Iterable[object]) -> bool:
    """Whether these classes and functions, and all that they wrap, ship with known packages."""
    return all(map(is_known, code_behind(callables, {})))


def can_run_again(layer: nn.Module) -> bool:
    """Whether a copy of the layer can run later, with only known code. A child could be anything, such as dropout."""
    forward = undetoured(layer.forward)
    if next(layer.children(), None) is not None or not _is_bound(forward, layer):
        return False
    attached = [undetoured(each) for each in vars(layer).copy().values() if callable(each) or is_accelerate_hook(each)]
    return is_known_code([type(layer), forward, *attached, *map(type, layer.parameters())])


class Replay:
    """A layer's `forward`, frozen as it is, without its hooks, which have run. It takes rows, and then `trainable`."""

    def __init__(self, layer: nn.Module, hidden: Tensor) -> None:
        self._layer, self._ndim = _shallow_copy(layer), hidden.ndim
        # bitsandbytes picks its kernel by these, and on a CPU repacks its weight for rows that need no gradient.
        self._grad_enabled, self._rows_need_grad = torch.is_grad_enabled(), hidden.requires_grad
        parameters = layer.named_parameters(remove_duplicate=False)
        self.trainable = {name: tensor for name, tensor in parameters if tensor.requires_grad}
        self._frozen = [tensor for tensor in _tensors_of(layer) if not tensor.requires_grad]
        self.constants = [tensor.detach() for tensor in self._frozen]  # plain tensors, which `Root` watches for writes

    def __call__(self, rows: Tensor, *parameters: Tensor) -> Tensor:
        if not all(map(share_memory, self._frozen, self.constants)):
            raise stale_error("an assignment to `.data`", "head's weights")
        layer = _shallow_copy(self._layer)  # threads may replay at once
        vars(layer).update(zip(self.trainable, parameters, strict=True))
        with torch.set_grad_enabled(self._grad_enabled or torch.is_grad_enabled()):
            inputs = rows.reshape(*[1] * (self._ndim - 2), -1, rows.shape[-1])
            if self._rows_need_grad and not inputs.requires_grad:
                inputs = inputs.detach().requires_grad_()
            logits = layer.forward(inputs)
        is_differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in (rows, *parameters))
        return (logits if is_differentiated else logits.detach()).reshape(*rows.shape[:-1], logits.shape[-1])


def _is_bound(value: object, layer: nn.Module) -> bool:
    """Whether it is a method of `layer`, or the partial that accelerate's hooks leave in place of one."""
    if isinstance(value, functools.partial):
        return len(value.args) == 1 and value.args[0] is layer and not value.keywords
    return isinstance(value, MethodType) and value.__self__ is layer


def _shallow_copy(layer: nn.Module) -> nn.Module:
    """Shares the layer's tensors, and keeps them whatever is later assigned to the layer, as by merging an adapter."""
    twin = object.__new__(type(layer))
    for name, value in vars(layer).copy().items():
        value = undetoured(value)
        if isinstance(value, dict):  # these hold its parameters and buffers
            value = value.copy()
        elif _is_bound(value, layer):
            value = MethodType(value.__func__ if isinstance(value, MethodType) else value.func, twin)
        vars(twin)[name] = value
    return twin


def _tensors_of(layer: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, and the tensors within its attributes, such as `weight.quant_state.absmax`."""
    found: dict[int, object] = {}
    pending = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
    for value in pending:
        if id(value) not in found and not callable(value) and not isinstance(value, ModuleType):
            found[id(value)] = value
            pending += getattr(value, "__dict__", {}).values()
    return [value for value in found.values() if isinstance(value, Tensor)]
