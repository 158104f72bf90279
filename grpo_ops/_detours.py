"""Replaces modules' `forward` for the length of a `with` block, and then leaves the modules exactly as they were.

A hook cannot run something else in place of `forward`, and a lasting replacement would end up in the model's copies and
pickles. A detour is an instance attribute, so the module's own hooks still run around it:

    class Doubled(Detour):
        def __call__(self, *args):
            return 2 * self.forward(*args)

    with detoured([layer], Doubled):
        layer(x)

Detours of different classes form a chain. Blocks that ask for the same class on one module, nested or in several
threads, share one detour, and the last to leave removes it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from torch import nn

_lock = threading.Lock()


class Detour:
    """Stands in for `module.forward` in all threads. So a subclass first looks up whether this thread wants it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.forward: Callable[..., Any] = module.forward  # what it replaces
        self.was_overridden = "forward" in vars(module)
        self.users = 0

    @property
    def as_forward(self) -> Any:
        """What is stored as the module's `forward`: the detour itself, or one of its methods."""
        return self

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # `inspect.signature` follows it
        return self.forward


def undetoured(forward: Any) -> Any:
    """The function behind any detours. Every other value is returned as it is."""
    while (detour := _detour_in(forward)) is not None:
        forward = detour.forward
    return forward


def _detour_in(forward: object) -> Detour | None:
    detour = forward.__self__ if isinstance(forward, MethodType) else forward
    return detour if isinstance(detour, Detour) else None


@contextlib.contextmanager
def detoured(modules: Iterable[nn.Module], kind: type[Detour]) -> Iterator[None]:
    with _lock:
        detours = [_join(module, kind) for module in modules]
    try:
        yield
    finally:
        with _lock:
            for detour in detours:
                _leave(detour)


def _chain(module: nn.Module) -> Iterator[Detour]:
    forward = vars(module).get("forward")
    while (detour := _detour_in(forward)) is not None:
        yield detour
        forward = detour.forward


def _join(module: nn.Module, kind: type[Detour]) -> Detour:
    detour = next((each for each in _chain(module) if type(each) is kind), None)
    if detour is None:
        detour = kind(module)
        vars(module)["forward"] = detour.as_forward
    detour.users += 1
    return detour


def _leave(detour: Detour) -> None:
    """Threads may leave in any order, so another kind of detour may lead to this one."""
    detour.users -= 1
    if detour.users:
        return
    if before := next((each for each in _chain(detour.module) if _detour_in(each.forward) is detour), None):
        before.forward, before.was_overridden = detour.forward, detour.was_overridden
    elif detour.was_overridden:
        vars(detour.module)["forward"] = detour.forward
    else:
        del vars(detour.module)["forward"]
