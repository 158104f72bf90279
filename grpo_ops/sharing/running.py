"""The shared pass that this thread is in. A checkpoint's second run comes later, and enters the same one.

The form that a call has taken, for `explain`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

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


PACKED, TOKEN_WISE, PLAIN = "packed", "token-wise", "plain"


class Outcome(NamedTuple):
    form: str
    why: str | None  # it is not a better form
    distinct: int = 0
    total: int = 0
    why_boxes: str | None = None  # the packed form does not take the attention op

    def describe(self, *, counted: bool = True) -> str:
        text = self.form if self.why is None else f"{self.form}, because {self.why}"
        if self.why_boxes is not None:
            text += f", with attention in boxes because {self.why_boxes}"
        if self.form == PLAIN or not counted:
            return text
        runner = "the trunk runs" if self.form == PACKED else "linear layers and MLPs run"
        return (
            f"{text}: {runner} {self.distinct:,} of {self.total:,} tokens, and {self.total - self.distinct:,} are saved"
        )


TURNED_OFF = Outcome(PLAIN, "share_prefixes is False")
_listener: ContextVar[list[Outcome] | None] = ContextVar("grpo_ops_outcomes", default=None)


@contextlib.contextmanager
def listening() -> Iterator[list[Outcome]]:
    token = _listener.set(heard := list[Outcome]())
    try:
        yield heard
    finally:
        _listener.reset(token)


def note(outcome: Outcome) -> None:
    if (heard := _listener.get()) is not None:
        heard.append(outcome)
