"""Tracks the shared pass that a thread is running, and reports which form each call took.

Layers deep in the model need the batch's tree, and we cannot hand it to them as an argument. They read
`thread.current`, which `entered` sets. A checkpoint runs its block a second time during the backward pass, perhaps on
another thread, so each checkpointed function is wrapped to enter the pass of its first run again.

`explain`, the TRL trainer's logs and the tests learn what happened by listening:

    with listening() as outcomes:
        completion_forward(model, prompts, tokens)
    outcomes[0].describe()  # "packed: the trunk runs 80 of 360 tokens, and 280 are saved"
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from grpo_ops._patches import wrap_checkpointed_functions

PACKED, TOKEN_WISE, PLAIN = "packed", "token-wise", "plain"
Report = TypeVar("Report")


class CannotShare(Exception):
    """A form does not fit. The message is a clause about the model or its inputs, to follow "because"."""


class SharedPass:
    """One forward pass in a shared form: a `Packing` or a `TokenWise`."""

    def installed(self) -> contextlib.AbstractContextManager[None]:
        """Sets up whatever the model's blocks need while they run."""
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


class Outcome(NamedTuple):
    """The form that one call of a trunk took."""

    form: str
    why: str | None  # why it is not a better form
    distinct: int = 0  # tokens
    total: int = 0  # places in the batch, padding included
    why_boxes: str | None = None  # why the packed form does not use the attention op
    why_not_carried: str | None = None  # why the packed form could not use a prefix of an earlier pass

    def describe(self, *, counted: bool = True) -> str:
        text = self.form if self.why is None else f"{self.form}, because {self.why}"
        if self.why_boxes is not None:
            text += f", with attention in boxes because {self.why_boxes}"
        if self.form == PLAIN or not counted:
            return text
        runner = "the trunk runs" if self.form == PACKED else "linear layers and MLPs run"
        saved = self.total - self.distinct
        return f"{text}: {runner} {self.distinct:,} of {self.total:,} tokens, and {saved:,} are saved"


TURNED_OFF = Outcome(PLAIN, "share_prefixes is False")


class Listeners(Generic[Report]):
    """Hands reports of one kind to whoever is listening for them in this thread."""

    def __init__(self, name: str) -> None:
        self._lists: ContextVar[tuple[list[Report], ...]] = ContextVar(name, default=())

    @contextlib.contextmanager
    def listening(self, *, alone: bool = False) -> Iterator[list[Report]]:
        """Collects the reports of the block. Blocks nest, and all of them get each, unless an inner one is `alone`."""
        reports: list[Report] = []
        token = self._lists.set((reports,) if alone else (*self._lists.get(), reports))
        try:
            yield reports
        finally:
            self._lists.reset(token)

    def record(self, report: Report) -> None:
        for reports in self._lists.get():
            reports.append(report)


_outcomes = Listeners[Outcome]("grpo_ops_outcomes")
listening, record_outcome = _outcomes.listening, _outcomes.record
plans = Listeners[object]("grpo_ops_plans")  # of `Rollouts`, for `explain` to print
