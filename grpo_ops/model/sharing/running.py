"""The shared pass that this thread is in. A checkpoint's second run comes later, and enters the same one."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from grpo_ops._patches import wrap_checkpointed_functions


class CannotShare(Exception):
    """Says why, as a clause about the model or its inputs."""


class SharedPass:
    def installed(self) -> contextlib.AbstractContextManager[Any]:
        """Whatever the model's blocks need while they run."""
        return contextlib.nullcontext()


class _Thread(threading.local):  # Dynamo can trace this, and not a ContextVar
    def __init__(self) -> None:
        self.current: SharedPass | None = None


thread = _Thread()


@contextlib.contextmanager
def entered(shared_pass: SharedPass) -> Iterator[None]:
    if not wrap_checkpointed_functions(_in_current_pass):
        raise CannotShare("a checkpoint's second run could not be followed")
    earlier, thread.current = thread.current, shared_pass
    try:
        with shared_pass.installed():
            yield
    finally:
        thread.current = earlier


def _in_current_pass(function: Callable[..., Any]) -> Callable[..., Any]:
    if (shared_pass := thread.current) is None:
        return function

    def again(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if thread.current is shared_pass else entered(shared_pass):
            return function(*args, **kwargs)

    return again
