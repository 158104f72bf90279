"""Runs a model for a look at its numbers, and leaves no trace of that."""

import contextlib
import functools
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops import _torch_internals as internals
from grpo_ops._randomness import RandomState
from grpo_ops._settings import encode
from grpo_ops.deferred.reporting import Collecting, Silent, collector
from grpo_ops.deferred.state import is_plainly_deferred, recorded
from grpo_ops.distributed.wrappers import unplaced
from grpo_ops.kernels.attention.sdpa import with_tiled_sdpa
from grpo_ops.model.interception import ForwardPass, in_forward_pass_of, intercepting
from grpo_ops.model.sharing.body import Body, is_known_hook, origin_of
from grpo_ops.model.sharing.module_states import ModuleStates
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.tied import head_or_tied

_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def traceless(
    body: Body, device: torch.device, *, grad_mode: bool = False, may_compile: bool = False
) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether random numbers have been drawn."""
    model, modules = body.model, list(body.model.modules())
    with _one_at_a_time, contextlib.ExitStack() as stack:
        stack.enter_context(internals.unprofiled())  # these runs would be most of a trace
        random_state = RandomState(device, *(each.device for each in model.parameters()))
        stack.callback(random_state.restore)
        if threading.active_count() == 1:  # or another thread might get its numbers twice
            stack.callback(random.setstate, random.getstate())
        stack.callback(ModuleStates(modules).restore)
        # Weights that were cast or computed here, and cached, would get no gradient.
        stack.callback(torch.clear_autocast_cache)
        stack.callback(internals.parametrization_forgetter())
        stack.callback(collector.reset, collector.set(Collecting()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        warnings.filterwarnings("default", module="grpo_ops.kernels")  # a failed first-use check is told only once
        stack.enter_context(torch.set_grad_enabled(grad_mode))
        stack.enter_context(internals.without_saved_tensor_hooks())  # they would expect a backward pass
        if not may_compile:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(with_tiled_sdpa(device))
        stack.enter_context(internals.without_dispatch_modes())  # or a counter of FLOPs would count these
        for table, key in _observers(modules):
            stack.callback(_put_back, table, key, table[key])
            table[key] = functools.partial(_outside_thread, threading.get_ident(), table[key])
        if (head := head_or_tied(model)) is not None and not in_forward_pass_of(head):
            stack.enter_context(intercepting(ForwardPass(model, head, encode(None), Silent())))
        yield random_state.have_devices_drawn


def _observers(modules: Sequence[nn.Module]) -> list[tuple[dict[int, Any], int]]:
    tables = internals.hook_tables(modules) or []
    return [
        (table, key)
        for module, table in tables
        for key, hook in list(table.items())
        if module is None or not is_known_hook(hook) or origin_of(hook).startswith("grpo_ops.integrations.")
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
