"""Runs a model for a look at its numbers, and leaves no trace of that."""

import contextlib
import copy
import functools
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_ops import _torch_internals as internals
from grpo_ops._randomness import RandomState
from grpo_ops._settings import encode
from grpo_ops.deferred.reporting import Collecting, Silent, collector
from grpo_ops.deferred.state import is_plainly_deferred, recorded
from grpo_ops.distributed.wrappers import unplaced
from grpo_ops.model.interception import ForwardPass, in_forward_pass_of, intercepting
from grpo_ops.model.replay import has_packed_weights
from grpo_ops.model.sharing.body import Body, is_known_hook
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.tied import head_or_tied

_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def traceless(body: Body, device: torch.device) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether random numbers have been drawn."""
    model, modules = body.model, [*body.outside, *body.modules]
    with _one_at_a_time, contextlib.ExitStack() as stack:
        torch_s, python_s = RandomState(device, *(each.device for each in model.parameters())), random.getstate()
        stack.callback(torch_s.restore)
        stack.callback(random.setstate, python_s)
        stack.callback(ModuleStates(modules).restore)
        stack.callback(torch.clear_autocast_cache)  # weights that were cast here would get no gradient
        stack.callback(collector.reset, collector.set(Collecting()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(internals.without_dispatch_modes())  # or a counter of FLOPs would count these
        for table, key in _observers(modules):
            stack.callback(_put_back, table, key, table[key])
            table[key] = functools.partial(_outside_thread, threading.get_ident(), table[key])
        if (head := head_or_tied(model)) is not None and not in_forward_pass_of(head):
            stack.enter_context(intercepting(ForwardPass(model, head, encode(None), Silent())))
        yield lambda: not torch_s.is_current() or random.getstate() != python_s


def _observers(modules: Sequence[nn.Module]) -> list[tuple[dict[int, Any], int]]:
    tables = internals.hook_tables(modules) or []
    return [
        (table, key)
        for module, table in tables
        for key, hook in list(table.items())
        if module is None or not is_known_hook(hook)
    ]


def _outside_thread(thread: int, hook: Callable[..., Any], /, *args: Any) -> Any:
    return None if threading.get_ident() == thread else hook(*args)


_outside_thread.__module__ = "a suspended hook"  # so that other threads do not take it for one of ours


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:
        table[key] = hook


def readout(output: Any, rows: int) -> Tensor:
    """`[rows, tokens, size]`: what the head was given, or else the logits."""
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    if isinstance(logits, (tuple, list)):
        logits = next((part for part in logits if getattr(part, "ndim", 0) == 3), None)
    if not isinstance(logits := unplaced(logits), Tensor) or logits.ndim != 3 or len(logits) != rows:
        raise CannotShare("it returns no [batch, tokens, vocabulary] logits")
    values = recorded(logits)[1][0].hidden if is_plainly_deferred(logits) else logits
    return values.detach().reshape(rows, -1, values.shape[-1])


def token_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """The relative difference of each vector in the last dimension. It is infinite where either has a NaN."""
    is_banned = (ours <= -1e4) & (theirs <= -1e4)  # such logits would hide any difference
    ours, theirs = (each.float().masked_fill(is_banned, 0) for each in (ours, theirs))
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-20)).nan_to_num(torch.inf)


class _Attribute(NamedTuple):
    module: nn.Module
    table: dict[str, Any]
    name: str
    value: Any
    version: int
    contents: Any  # None for a large tensor

    @property
    def was_written(self) -> bool:
        if isinstance(self.value, list):
            return list(map(id, self.value)) != list(map(id, self.contents))
        return isinstance(self.value, Tensor) and internals.version(self.value) != self.version

    @property
    def holds_other_numbers(self) -> bool:
        current = self.table.get(self.name)
        if current is self.value and not self.was_written:
            return False
        if isinstance(current, Tensor) and isinstance(self.contents, Tensor):
            return not current.is_meta and not torch.equal(current, self.contents.to(current.device))
        return isinstance(current, list) or (isinstance(current, Tensor) and not current.is_meta)


class ModuleStates:
    """The numbers, tensors and lists that modules hold. Parameters are left to the wrappers that gather them."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._attributes = [
            _Attribute(module, table, name, value, *_contents(value))
            for module in modules
            if not has_packed_weights(module)  # its first call may repack them, for good
            for table in (vars(module), internals.buffer_table(module))
            for name, value in table.items()
            if value is None or type(value) in (int, float, list) or _is_state(value)
        ]

    def changed(self) -> list[nn.Module]:
        return [each.module for each in self._attributes if each.holds_other_numbers]

    def restore(self) -> None:
        for each in self._attributes:
            current = each.table.get(each.name)
            if current is not each.value and (type(current) in (int, float, list, tuple) or _is_state(current)):
                each.table[each.name] = each.value
            if each.was_written and isinstance(each.value, list):
                each.value[:] = each.contents
            elif each.was_written and each.contents is not None:
                each.value.detach().copy_(each.contents)


def _is_state(value: Any) -> bool:
    return type(value) is Tensor and not internals.is_flat_parameter(internals.base_of(value))


def _contents(value: Any) -> tuple[int, Any]:
    if not isinstance(value, Tensor):
        return 0, copy.copy(value)
    return internals.version(value), value.detach().clone() if value.numel() <= 2**16 and not value.is_meta else None
