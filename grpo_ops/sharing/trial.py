"""Lets the probe and the audit run a model without side effects, and compare what it returns.

Their runs are extra, and training must go on as if they had never happened. Otherwise they would shift the random
stream, update a running average, or show up in a user's count of FLOPs.

    with leaving_no_trace(trunk):
        hidden = last_hidden_states(forward(ids), len(ids))

`ModuleStates` is the part that saves and restores the numbers and tensors that modules hold. It leaves parameters
alone, since wrappers such as FSDP swap those as they gather them.
"""

import contextlib
import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_ops import _torch_internals as internals
from grpo_ops._heads import has_packed_weights
from grpo_ops._modes import RandomState
from grpo_ops._nested import nested_leaves
from grpo_ops._patches import without_global_module_hooks
from grpo_ops.distributed.wrappers import unplaced
from grpo_ops.kernels.attention.cuda import with_tiled_sdpa
from grpo_ops.logits.reporting import Collecting, collector
from grpo_ops.logits.state import is_plainly_deferred, recorded
from grpo_ops.sharing.running import CannotShare
from grpo_ops.sharing.trunk import Trunk

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_LARGEST_COPY = 2**20  # entries of a matrix; a larger one is a table or a mask
_DROPOUT_RATES: dict[object, str] = {
    nn.functional.dropout: "p",
    nn.functional.scaled_dot_product_attention: "dropout_p",
}
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def leaving_no_trace(trunk: Trunk, *, may_compile: bool = False) -> Iterator[Callable[[], bool]]:
    """Undoes the block's side effects. Yields a function that tells whether random numbers have been drawn."""
    with _one_at_a_time, contextlib.ExitStack() as stack:
        stack.enter_context(internals.unprofiled())  # these runs would be most of a trace
        random_state = RandomState(trunk.device, *(each.device for each in trunk.module.parameters()))
        stack.callback(random_state.restore)
        stack.callback(ModuleStates(list(trunk.module.modules())).restore)
        # Weights that were cast or computed here, and cached, would get no gradient.
        stack.callback(torch.clear_autocast_cache)
        stack.callback(internals.parametrization_forgetter())
        stack.callback(collector.reset, collector.set(Collecting()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        warnings.filterwarnings("default", module="grpo_ops.kernels")  # a failed first-use check is told only once
        stack.enter_context(torch.no_grad())
        stack.enter_context(internals.without_saved_tensor_hooks())  # they would expect a backward pass
        if not may_compile:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(with_tiled_sdpa(trunk.device))
        stack.enter_context(internals.without_dispatch_modes())  # or a counter of FLOPs would count these
        stack.enter_context(without_global_module_hooks())  # such as that counter's
        yield random_state.have_devices_drawn


class WithoutDropout(TorchFunctionMode):
    """Skips dropout, so that two runs can be compared. Any other noise is still drawn."""

    has_skipped = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        rate = _DROPOUT_RATES.get(function)
        if rate in kwargs and kwargs[rate] and kwargs.get("training", True):
            self.has_skipped, kwargs = True, kwargs | {rate: 0.0}
        return function(*args, **kwargs)


def last_hidden_states(output: object, rows: int) -> Tensor:
    """Finds `[rows, tokens, size]` in a trunk's output. If the trunk has the head, that is its input, or the logits."""
    fields = output if isinstance(output, dict) else getattr(output, "__dict__", {})
    values = fields.get("last_hidden_state", fields.get("logits", output))
    if isinstance(values, (tuple, list)):
        values = next((part for part in values if getattr(part, "ndim", 0) >= 3), None)
    values = unplaced(values)
    if not isinstance(values, Tensor) or values.ndim < 3 or len(values) != rows:
        raise CannotShare("its trunk returns no [batch, tokens, features] tensor")
    if is_plainly_deferred(values):
        hidden = recorded(values)[1][0].hidden
        return hidden.detach().reshape(rows, -1, hidden.shape[-1])
    return values.detach().flatten(2)


def token_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """The relative difference of each vector in the last dimension. It is infinite where either has a NaN."""
    is_banned = (ours <= -1e4) & (theirs <= -1e4)  # such logits would hide any difference
    ours, theirs = (each.float().masked_fill(is_banned, 0) for each in (ours, theirs))
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-20)).nan_to_num(torch.inf)


class _Attribute(NamedTuple):
    """`table[name]` as it was saved. `table` is a module's attributes, its buffers, or a dict among those."""

    module: nn.Module
    table: dict[Any, Any]
    name: object
    value: Any  # the object itself
    version: int
    contents: Any  # a copy of it, or None for a large tensor

    @property
    def was_written(self) -> bool:
        """Whether the saved object has been changed in place."""
        if isinstance(self.value, (list, dict)):  # a dict's values are attributes of their own
            return list(map(id, self.value)) != list(map(id, self.contents))
        if not isinstance(self.value, Tensor):
            return False
        # Fused kernels and writes through `.data` count no version.
        is_comparable = self.contents is not None and self.value.layout == torch.strided and not self.value.is_quantized
        return internals.version(self.value) != self.version or (is_comparable and _differ(self.value, self.contents))

    @property
    def holds_other_numbers(self) -> bool:
        current = self.table.get(self.name)
        if current is self.value and not self.was_written:
            return False
        if isinstance(current, Tensor) and isinstance(self.contents, Tensor):
            return not current.is_meta and not torch.equal(current, self.contents.to(current.device))
        return isinstance(current, (list, dict)) or any(not each.is_meta for each in _tensors_in(current))

    def restore(self) -> None:
        current = self.table.get(self.name)
        if current is not self.value and current is not None and _is_state(current):
            self.table[self.name] = self.value
        if not self.was_written or not _is_state(self.value):
            return
        if isinstance(self.value, list):
            self.value[:] = self.contents
        elif isinstance(self.value, dict):
            for key in self.value.keys() - self.contents.keys():
                del self.value[key]
        elif self.contents is not None and self.value.shape != self.contents.shape:
            self.value.data = self.contents
        elif self.contents is not None:
            self.value.detach().copy_(self.contents)


class ModuleStates:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._attributes = [
            attribute
            for module in modules
            if not has_packed_weights(module)  # its first call may repack them, for good
            for table in (vars(module), internals.buffer_table(module))
            for attribute in _attributes_in(module, table)
        ]

    def changed(self) -> list[nn.Module]:
        return [each.module for each in self._attributes if each.holds_other_numbers]

    def restore(self) -> None:
        for each in self._attributes:
            each.restore()


def _attributes_in(module: nn.Module, table: dict[Any, Any]) -> Iterator[_Attribute]:
    for name, value in list(table.items()):
        if name in _OF_EVERY_MODULE or not _is_state(value):
            continue
        if isinstance(value, Tensor):
            is_copied = (value.ndim < 2 or value.numel() <= _LARGEST_COPY) and not value.is_meta
            contents = value.detach().clone() if is_copied else None
            yield _Attribute(module, table, name, value, internals.version(value), contents)
        else:
            yield _Attribute(module, table, name, value, 0, copy.copy(value))
            if isinstance(value, dict):
                yield from _attributes_in(module, value)


def _is_state(value: object, depth: int = 3) -> bool:
    """Whether it is plain data, and safe to restore. Other objects may be a wrapper's, which tracks each call."""
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_state(each, depth - 1) for each in items)
    if type(value) is Tensor:
        return not internals.is_flat_parameter(internals.base_of(value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device)


def _differ(first: Tensor, second: Tensor) -> bool:
    """Compares bytes, so that a NaN equals itself."""
    dense = (each.detach().clone(memory_format=torch.contiguous_format).flatten() for each in (first, second))
    return not torch.equal(*(each.to(second.device).view(torch.uint8) for each in dense))


def _tensors_in(value: object) -> list[Tensor]:
    return [each for each in nested_leaves(value) if type(each) is Tensor]
