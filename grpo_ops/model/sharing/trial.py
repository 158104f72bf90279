"""Runs a model for a look at its numbers, and leaves no trace of that."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._randomness import RandomState
from grpo_ops.deferred.reporting import Collecting, collector
from grpo_ops.deferred.state import is_plainly_deferred, recorded
from grpo_ops.distributed.wrappers import unplaced
from grpo_ops.kernels.attention.sdpa import with_tiled_sdpa
from grpo_ops.model.sharing.module_states import ModuleStates
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.sharing.trunk import Trunk

_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def traceless(trunk: Trunk, device: torch.device, *, may_compile: bool = False) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether random numbers have been drawn."""
    with _one_at_a_time, contextlib.ExitStack() as stack:
        stack.enter_context(internals.unprofiled())  # these runs would be most of a trace
        random_state = RandomState(device, *(each.device for each in trunk.module.parameters()))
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
            stack.enter_context(with_tiled_sdpa(device))
        stack.enter_context(internals.without_dispatch_modes())  # or a counter of FLOPs would count these
        for _, table in internals.hook_tables([]) or ():  # those on every module, as that counter's are
            for key, hook in list(table.items()):
                stack.callback(_put_back, table, key, hook)
                table[key] = functools.partial(_outside_thread, threading.get_ident(), hook)
        yield random_state.have_devices_drawn


def _outside_thread(thread: int, hook: Callable[..., Any], /, *args: Any) -> Any:
    return None if threading.get_ident() == thread else hook(*args)


def _put_back(table: dict[int, Any], key: int, hook: Callable[..., Any]) -> None:
    if key in table:
        table[key] = hook


def readout(output: Any, rows: int) -> Tensor:
    """`[rows, tokens, size]`: a trunk's last hidden states. If it has the head, what that was given, or the logits."""
    fields = output if isinstance(output, dict) else getattr(output, "__dict__", {})
    values = fields.get("last_hidden_state", fields.get("logits", output))
    if isinstance(values, (tuple, list)):
        values = next((part for part in values if getattr(part, "ndim", 0) >= 3), None)
    if not isinstance(values := unplaced(values), Tensor) or values.ndim < 3 or len(values) != rows:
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
