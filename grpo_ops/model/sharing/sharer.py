"""Steps in where a language model calls its trunk, and says so where that runs plain."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from grpo_ops._torch_internals import dynamo_is_active, untraced, without_dynamo
from grpo_ops.model.sharing import forms
from grpo_ops.model.sharing.attempt import Attempt, SharingRequest
from grpo_ops.model.sharing.call import ModelCall, by_name
from grpo_ops.model.sharing.outcome import PLAIN, Outcome, note
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.sharing.trunk import trunks_of

_told: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class Sharer:
    """Serves one call of `request.model`. At its trunk, wrappers have gathered the weights and turned autocast on."""

    def __init__(self, request: SharingRequest, *, warns: bool = True) -> None:
        self.request, self.trunks, self._warns = request, trunks_of(request.model), warns
        self._is_running = self._has_run = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with forms.handled({trunk: functools.partial(self.run, trunk) for trunk in self.trunks}):
            yield
        if not self._has_run:
            why = f"its trunk, {type(self.trunks[-1]).__name__}, is not called"
            self._report(Outcome(PLAIN, why), why)

    @untraced
    def run(self, trunk: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_running:  # within a wrapper of the trunk
            return forward(*args, **kwargs)
        self._is_running = self._has_run = True
        try:
            attempt = _start(self.request, trunk, forward, args, kwargs, dynamo_is_active())
            while True:
                try:
                    output = attempt.choose_form()(forward, args, kwargs)
                except CannotShare as reason:
                    attempt.give_up(str(reason))
                    continue
                if attempt.passes_audit(output):
                    self._finish(attempt)
                    return output
                output = None
        finally:
            self._is_running = False

    @without_dynamo
    def _finish(self, attempt: Attempt) -> None:
        why = attempt.why_gain_is_lost
        is_news = why is not None and why not in _told.get(self.request.model, ())
        self._report(attempt.outcome, why if is_news and attempt.has_something_to_share() else None)

    def _report(self, outcome: Outcome, why_gain_is_lost: str | None) -> None:
        note(outcome)
        model = self.request.model
        told = _told.setdefault(model, set())
        if self._warns and why_gain_is_lost is not None and why_gain_is_lost not in told:
            told.add(why_gain_is_lost)
            loss = "shares no prefixes" if outcome.form == PLAIN else "shares prefixes only in its linear layers"
            warnings.warn(
                f"grpo_ops: this {type(model).__name__} {loss}, which costs time and memory, because "
                f"{why_gain_is_lost}. With share_prefixes=False, grpo_ops.compile silences this.",
                stacklevel=1,
            )


@without_dynamo
def _start(
    request: SharingRequest, trunk: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, is_compiling: bool
) -> Attempt:
    return Attempt(request, forward, ModelCall(request.model, trunk, by_name(trunk, args, kwargs)), is_compiling)
