"""Warns the user when logits are materialised, once for each line of their code, or raises under `strict=True`."""

import sys
import warnings
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"  # torch and grpo_ops

# While it is set, as by `explain`, it gets the reports of every model.
collector: ContextVar["Collecting | None"] = ContextVar("grpo_ops_collector", default=None)


@dataclass
class Reporter:
    strict: bool = False
    warned: set[tuple[str, str, int]] = field(default_factory=set)  # operation, file and line

    def report(self, operation: str, reason: str) -> None:
        if (other := collector.get()) is not None:
            other.report(operation, reason)
            return
        frame, level = users_line()
        place = operation, frame.f_code.co_filename, frame.f_lineno
        message = f"grpo_ops: `{operation}` at {place[1]}:{place[2]} builds the logits in full, because {reason}"
        advice = _advice(frame)
        if self.strict:
            raise RuntimeError(
                f"{message}. strict=True forbids that: select fewer rows first, or compile without it.{advice}"
            )
        if place not in self.warned:
            self.warned.add(place)
            warnings.warn(f"{message}. The result is right, but the memory is not saved.{advice}", stacklevel=level)

    def report_bypass(self, model: str) -> None:
        """Warns that a compiled model ran without calling its head. No logits are built, so `strict` allows it."""
        if (place := ("bypass", "", 0)) not in self.warned:
            self.warned.add(place)
            warnings.warn(
                f"grpo_ops: compile has no effect here: {model} was run without calling its head, as a trainer's own "
                "fused head or loss does. With share_prefixes=True, it would run each shared prefix once. For TRL's "
                "GRPOTrainer, use grpo_ops.integrations.trl.",
                stacklevel=1,
            )


class Silent(Reporter):
    def report(self, operation: str, reason: str) -> None:
        pass


class Collecting(Reporter):
    def __init__(self) -> None:
        super().__init__()
        self.reasons: list[str] = []

    def report(self, operation: str, reason: str) -> None:
        self.reasons.append(f"`{operation}` builds them, because {reason}.")


def users_line() -> tuple[FrameType, int]:
    """The nearest frame outside torch and this library, and its `stacklevel` for the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    return frame, level


def _advice(frame: FrameType | None) -> str:
    """What to do if the line is in transformers' evaluation loop, which the user cannot change."""
    while frame is not None and frame.f_code.co_name != "prediction_step":
        if frame.f_code.co_name == "evaluation_loop" and frame.f_globals.get("__name__") == "transformers.trainer":
            return " Trainer keeps all logits for compute_metrics: reduce them in preprocess_logits_for_metrics."
        frame = frame.f_back
    return ""
