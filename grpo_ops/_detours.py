"""Stands in for modules' `forward` for a while, and leaves them as they were."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from torch import nn

_lock = threading.Lock()


class Detour:
    """Threads may share a model, so a subclass looks up what to do, and calls `forward` if there is nothing."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.was_overridden, self.users = module, "forward" in vars(module), 0
        self.forward: Callable[..., Any] = module.forward

    @property
    def as_forward(self) -> Any:
        return self

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # `inspect.signature` follows it
        return self.forward


def undetoured(forward: Any) -> Any:
    while (detour := _detour_in(forward)) is not None:
        forward = detour.forward
    return forward


def _detour_in(forward: Any) -> Detour | None:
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
