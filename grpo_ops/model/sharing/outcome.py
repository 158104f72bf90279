"""The form that a call has taken, for `explain`."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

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
