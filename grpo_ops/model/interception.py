"""Takes over the calls of a model's head for the length of one forward pass.

    with intercepting(ForwardPass(model, model.lm_head, options, reporter)):
        logits = model(ids).logits  # deferred

Hooks would not do: those on the head are lost when an adapter replaces it, and `model.forward()` skips those on the
model. So the head is looked up on each call, gets a detour that runs it under `HeadCapture`, and is left untouched
between calls.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._detours import Detour, detoured
from grpo_ops._heads import embeddings_of, has_packed_weights, vocabulary_sizes
from grpo_ops._torch_internals import is_checkpoint_hook, without_dynamo
from grpo_ops.distributed.deepspeed import without_zero_linear
from grpo_ops.distributed.wrappers import dtensors_of, unplaced
from grpo_ops.logits.reporting import Reporter
from grpo_ops.logits.saving import current_region
from grpo_ops.logits.tensor import DeferredLogits
from grpo_ops.model.capture import HeadCapture, TiedCapture


@dataclass
class ForwardPass:
    """The settings of one call of a model, and what has become of its head so far."""

    model: nn.Module
    head: nn.Module  # or the model, if it has none but its embeddings
    options: str
    reporter: Reporter
    decodes: bool = True  # whether a single position without gradients is taken for a decoding step
    reached_head: bool = False
    capture: HeadCapture | None = None  # set while the head runs
    region: Any = field(default_factory=current_region)  # the saved-tensor hooks around the whole pass

    @property
    def widths(self) -> set[int]:
        if self.head is self.model:
            return {len(embedding.weight) for embedding in embeddings_of(self.model)}
        return vocabulary_sizes(self.head)

    def leaves_ordinary(self, hidden: Tensor) -> bool:
        """Whether this call of the head computes real logits: in a decoding step, or within a checkpoint."""
        if self.decodes and hidden.ndim == 3 and hidden.shape[1] == 1 and not torch.is_grad_enabled():
            return True
        region = current_region()
        if region is None or region == self.region or not is_checkpoint_hook(region[0]):
            return False
        # Its second run comes after the forward pass, and must save what the first did.
        self.reporter.report(f"{type(self.model).__name__}.forward", "it calls its head within a checkpoint")
        return True


_current: ContextVar[ForwardPass | None] = ContextVar("grpo_ops_forward_pass", default=None)


def in_forward_pass_of(head: nn.Module) -> bool:
    current = _current.get()
    return current is not None and current.head is head


@contextlib.contextmanager
def intercepting(forward_pass: ForwardPass) -> Iterator[None]:
    head = forward_pass.head
    token = _current.set(forward_pass)
    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, token)
        if head is forward_pass.model:
            stack.enter_context(TiedCapture(functools.partial(_run_tied, forward_pass)))
            yield
            return
        packed = [module for module in head.modules() if module is not head and has_packed_weights(module)]
        stack.enter_context(detoured([head, *packed], _Intercepted))
        if dtensors_of(head):  # this hook comes after those of the head's parallel style
            stack.enter_context(head.register_forward_hook(lambda _, inputs, logits: unplaced(logits)))
        yield


def _run_tied(current: ForwardPass, hidden: Tensor, gemm: Callable[[], Tensor]) -> Tensor:
    current.reached_head = True
    if current.leaves_ordinary(hidden):
        return gemm()
    with HeadCapture(hidden, set(), current.options, current.reporter) as capture:
        logits = gemm()
    capture.unmute()
    if not capture.captured:
        current.reporter.report(
            f"{type(current.model).__name__}.forward", "its GEMM with the embeddings is of no known form"
        )
    return logits


class _Intercepted(Detour):
    """The detour of a head, and of each quantised layer within it."""

    @without_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = _current.get()
        hidden = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if current is None or hidden is None:
            return self.forward(*args, **kwargs)
        if current.capture is not None:  # a layer within the running head
            return self._run(current.capture, hidden, args, kwargs)
        if self.module is not current.head:
            return self.forward(*args, **kwargs)

        current.reached_head = True
        if current.leaves_ordinary(hidden):
            return self.forward(*args, **kwargs)
        capture = HeadCapture(hidden, current.widths, current.options, current.reporter, dtensors_of(self.module))
        current.capture = capture
        try:
            with without_zero_linear(), capture:
                logits = self._run(capture, hidden, args, kwargs)
        finally:
            current.capture = None
            capture.unmute()
        if not capture.captured or (isinstance(logits, Tensor) and not _is_deferred(logits, capture)):
            current.reporter.report(
                type(self.module).__name__, "its forward does not end in a row-wise use of `linear`"
            )
        return logits

    def _run(self, capture: HeadCapture, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) + len(kwargs) == 1 and args and has_packed_weights(self.module):
            return capture.call_packed(self.module, self.forward, hidden)
        return self.forward(*args, **kwargs)


def _is_deferred(logits: Tensor, capture: HeadCapture) -> bool:
    """Also true for wide logits that the head has built, since the operation that built them has warned already."""
    return isinstance(unplaced(logits), DeferredLogits) or capture.captured[-1].shape[-1] > capture.hidden_size
