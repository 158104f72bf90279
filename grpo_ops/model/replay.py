"""Runs a layer with packed weights later, a few rows at a time, where that gives what running it now would."""

import copy
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._modes import autocast_dtype, without_autocast
from grpo_ops._randomness import RandomState
from grpo_ops._torch_internals import has_hooks, version
from grpo_ops._validation import FLOAT_DTYPES
from grpo_ops.model.detours import undetoured

_DEPTH = 3  # of the objects within a layer's attributes that are kept as they were, such as its configuration


def has_packed_weights(module: nn.Module) -> bool:
    """Whether its largest tensor is its own, and of a type that no GEMM of ours takes."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    packed = [tensor.nbytes for tensor in own if tensor.ndim > 0 and tensor.dtype not in FLOAT_DTYPES]
    weight = getattr(module, "weight", None) if packed else None
    if not packed or (isinstance(weight, Tensor) and weight.ndim == 2 and weight.dtype in FLOAT_DTYPES):
        return False
    return all(tensor.nbytes <= max(packed) for tensor in (*module.parameters(), *module.buffers()))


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


def _attributes(module: nn.Module) -> dict[str, Any]:
    """With copies of its containers, which hold its parameters and children too."""
    return {
        name: copy.copy(each) if isinstance(each, (dict, list, set)) else each for name, each in vars(module).items()
    }


def _bound_to(twin: nn.Module, module: nn.Module, value: Any) -> Any:
    """A method of `module`, or a partial of it such as accelerate's hooks leave, as one of `twin`."""
    value = undetoured(value)
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, twin)
    if isinstance(value, functools.partial) and len(value.args) == 1 and value.args[0] is module:
        return functools.partial(value.func, twin, **value.keywords)
    return value


def _kept(value: Any, tensors: list[Tensor], depth: int = _DEPTH) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
    if depth == 0 or isinstance(value, (Tensor, ModuleType, enum.Enum)) or callable(value):
        return value
    if isinstance(value, (list, tuple)):
        items = [_kept(item, tensors, depth - 1) for item in value]
        return type(value)(items) if type(value) in (list, tuple) else value
    if isinstance(value, (dict, set)):
        twin: Any = copy.copy(value)
    elif _is_only_attributes(type(value)) and hasattr(value, "__dict__"):
        twin = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
        vars(twin).update(vars(value))
    else:
        return value
    if not isinstance(twin, set):
        contents = twin if isinstance(twin, dict) else vars(twin)
        contents.update({name: _kept(item, tensors, depth - 1) for name, item in list(contents.items())})
    return twin


def _is_only_attributes(kind: Any) -> bool:
    """A copy of anything else might lack something, or free what the original holds."""
    is_plain = kind is SimpleNamespace or kind.__new__ is object.__new__
    return is_plain and not hasattr(kind, "__del__") and not getattr(kind, "__slots__", None)


def _frozen(module: nn.Module, tensors: list[Tensor]) -> nn.Module:
    """The module as it is now, whatever is assigned to it later. Its tensors are shared, and added to `tensors`."""
    twin = object.__new__(type(module))
    vars(twin).update({name: _kept(_bound_to(twin, module, value), tensors) for name, value in vars(module).items()})
    for name, child in module.named_children():
        twin.add_module(name, _frozen(child, tensors))
    return twin


class Replay:
    """A layer's own forward, without its hooks, which have run. It takes rows, and then the `trainable` parameters."""

    def __init__(self, module: nn.Module, ndim: int, scratch: list[Tensor]) -> None:
        tensors: list[Tensor] = []
        self._module, self._ndim, self._is_tracked = _frozen(module, tensors), ndim, torch.is_grad_enabled()
        self.trainable = {
            name: tensor for name, tensor in module.named_parameters(remove_duplicate=False) if tensor.requires_grad
        }
        constants = {id(tensor): tensor for tensor in tensors if not tensor.requires_grad}
        self.constants = [constants[key] for key in constants.keys() - set(map(id, scratch))]

    def __call__(self, rows: Tensor, *parameters: Tensor) -> Tensor:
        module = _frozen(self._module, [])  # threads may replay at once
        for name, parameter in zip(self.trainable, parameters, strict=True):
            owner, _, own_name = name.rpartition(".")
            vars(module.get_submodule(owner))[own_name] = parameter
        with torch.set_grad_enabled(self._is_tracked or torch.is_grad_enabled()):
            logits = module.forward(rows.reshape(*[1] * (self._ndim - 2), -1, rows.shape[-1]))
        logits = logits if torch.is_grad_enabled() else logits.detach()
        return logits.reshape(*rows.shape[:-1], logits.shape[-1])


def has_hidden_code(module: nn.Module) -> bool:
    """Whether its forward runs a child's hook, or a function that would not take a copy for the module."""
    for each in module.modules():
        forward = undetoured(each.forward)
        if _bound_to(module, each, forward) is forward or (each is not module and has_hooks(each)):
            return True
    return False


def two_rows(hidden: Tensor, *, swapped: bool) -> Tensor:
    """The last row and the first; or the first, and then minus the last, which no quantiser's scale depends on."""
    first, last = (hidden.detach()[(end,) * (hidden.ndim - 1)] for end in (0, -1))
    rows = torch.stack([first, -last] if swapped else [last, first]).view(*[1] * (hidden.ndim - 2), 2, -1)
    return rows.requires_grad_(torch.is_grad_enabled())


def treats_rows_alike(straight: Tensor, swapped: Tensor) -> bool:
    """From the results for `two_rows`: whether a row gives the same in another place, beside another row."""
    if straight.shape[:-1].numel() != 2 or straight.shape != swapped.shape or not straight.is_floating_point():
        return False
    ours, theirs = (each.detach().flatten(0, -2)[row].float() for each, row in ((straight, 1), (swapped, 0)))
    ours, theirs = (each.masked_fill(each.abs() > 1e4, 0) for each in (ours, theirs))  # bans would hide any difference
    return not bool((ours - theirs).norm() > max(torch.finfo(straight.dtype).eps, 1e-5) * ours.norm())


def trial_again(
    head: UnderAutocast, hidden: Tensor, parameters: Sequence[Tensor], sample: Tensor
) -> Callable[[], bool]:
    """Tells whether `head` still gives `sample`. No copy holds a global, a closure, or what is nested too deeply."""
    sample, *arguments = (each.detach() for each in (sample, two_rows(hidden, swapped=True), *parameters))
    return lambda: treats_rows_alike(sample, head(*arguments))


class Snapshot:
    """What a trial run of a module could change: its attributes, its running statistics and the random state."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._attributes = [(each, _attributes(each)) for each in module.modules()]
        self._buffers = [(each, version(each), each.clone()) for each in module.buffers() if each.ndim < 2]
        self._random = RandomState(device)
        values = [value for each in module.modules() for value in vars(each).values()]
        tensors = [each for each in values if isinstance(each, Tensor)]
        self._others = [(each, version(each), each.clone() if each.ndim < 2 else None) for each in tensors]
        self._generators = [(each, each.get_state()) for each in values if isinstance(each, torch.Generator)]

    def scratch(self) -> list[Tensor]:
        """The tensors among its plain attributes that have been written to."""
        return [each for each, earlier, _ in self._others if version(each) != earlier]

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        modules = [(each, earlier) for each, earlier in self._attributes if not _same(earlier, vars(each))]
        buffers = [(each, values) for each, earlier, values in self._buffers if version(each) != earlier]
        has_drawn = not self._random.is_current()
        generators = [(each, state) for each, state in self._generators if not torch.equal(each.get_state(), state)]
        for generator, state in generators:
            generator.set_state(state)
        for module, attributes in modules:
            _restore(vars(module), attributes)
        for buffer, values in buffers:
            buffer.detach().copy_(values)
        for tensor, earlier, contents in self._others:
            if contents is not None and version(tensor) != earlier:
                tensor.detach().copy_(contents)
        self._random.restore()
        return bool(modules or buffers or generators or has_drawn)


def _restore(attributes: dict[str, Any], earlier: dict[str, Any]) -> None:
    """Containers stay the objects that they are: hook handles and users hold them."""
    for name in attributes.keys() - earlier.keys():
        del attributes[name]
    for name, value in earlier.items():
        current: Any = attributes.get(name)
        if not isinstance(value, (dict, list, set)) or type(current) is not type(value):
            attributes[name] = value
        elif not _same(value, current):
            current.clear()
            current.extend(value) if isinstance(current, list) else current.update(value)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, (list, set)) and type(first) is type(second):
        return len(first) == len(second) and {*map(id, first)} == {*map(id, second)}
    return first is second
