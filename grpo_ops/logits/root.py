"""The hidden states and weights that deferred logits are computed from, and the check that they have not changed.

Ordinary logits keep their values. Deferred ones are computed when they are used, so this would silently give the
updated model's log-probs, and must raise instead:

    logits = model(ids).logits
    optimizer.step()
    old_logprobs = selective_log_softmax(logits, tokens)

Three checks see three kinds of write. A tensor's version counter shows ordinary in-place operations. A hook on all
optimizers shows fused ones, which count no version. A sample of the values shows a write through `.data`, as EMA
updates and weight syncs make.
"""

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from grpo_ops._patches import watch_optimizer_steps
from grpo_ops._torch_internals import is_plain, is_traced, version
from grpo_ops._validation import require_storage
from grpo_ops.distributed.wrappers import Held, local_part
from grpo_ops.logits.reporting import Reporter
from grpo_ops.logits.saving import PackedOnce
from grpo_ops.logits.shared_sweeps import SharedSweeps

_lock = threading.RLock()
_live_roots: "weakref.WeakSet[Root]" = weakref.WeakSet()
_had_gradients: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()


class Root:
    """One call of a head. All logits that are made from its result refer to it."""

    def __init__(self, hidden: Tensor, held: Sequence[Held], width: int, options: str, reporter: Reporter) -> None:
        self.hidden, self.held, self.width, self.options, self.reporter = hidden, held, width, options, reporter
        self.parameters = [parameter.values for parameter in held]
        # One row for each sequence is what decoding materialises, and is no cause for a warning.
        self.quiet_rows = hidden.shape[0] if hidden.ndim > 2 else 1
        self.sweeps = SharedSweeps(hidden)
        self.packed = PackedOnce([tensor for tensor in (hidden, *self.parameters) if is_plain(tensor)])
        self.stepped = False  # an optimizer has updated them
        self.muted = False  # no warning is given if they are materialised
        self.single_row_sweeps = 0
        self._versions = [version(tensor) for tensor in (hidden, *self.parameters)]
        self._samples = [
            (number, grid, Sample(grid))
            for number, tensor in enumerate((hidden, *self.parameters))
            if (grid := grid_of(tensor, width if number else hidden.numel())) is not None
        ]
        watch_optimizer_steps(_note_gradients, _mark_stepped)
        with _lock:
            _live_roots.add(self)

    @contextlib.contextmanager
    def read(self) -> Iterator[None]:
        """Wraps a computation of the logits, and raises if the hidden states or the weights have changed."""
        versions = [version(tensor) for tensor in (self.hidden, *self.parameters)]
        if self.stepped or versions != self._versions:
            changed = "hidden states" if versions[0] != self._versions[0] else "head's weights"
            raise stale_error("an optimizer step" if self.stepped else "an in-place write", changed)
        for tensor in self.parameters:
            if type(tensor) is Tensor:
                require_storage("weight", tensor)
        samples = [(number, earlier, Sample(grid)) for number, grid, earlier in self._samples]
        yield  # compared afterwards: the op has then waited for the device, and no rank is left in its collectives
        for number, earlier, now in samples:
            if not earlier.equals(now):
                self._versions[number] = -1  # for good: the cache of sweeps now holds results of the new values
                raise stale_error("an in-place write", "head's weights" if number else "hidden states")


def stale_error(cause: str, changed: str) -> RuntimeError:
    return RuntimeError(
        f"These deferred logits are stale: {cause} changed the {changed} after they were made. "
        "Take the log-probs that you need from them first."
    )


def _fresh_roots() -> list[Root]:
    with _lock:
        return [root for root in _live_roots if not root.stepped]


def _with_gradients(optimizer: torch.optim.Optimizer) -> set[int]:
    groups = optimizer.param_groups
    return {_address(tensor) for group in groups for tensor in group["params"] if tensor.grad is not None} - {0}


def _note_gradients(optimizer: torch.optim.Optimizer) -> None:
    # A closure makes the gradients after this, and the optimizer's own hooks may clear them before `_mark_stepped`.
    if _fresh_roots():
        _had_gradients[optimizer] = _with_gradients(optimizer)


def _mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    earlier, roots = _had_gradients.pop(optimizer, set()), _fresh_roots()
    updated = earlier | _with_gradients(optimizer) if roots else set()
    for root in roots:
        watched = [root.hidden, *(held.values if held.master is None else held.master for held in root.held)]
        unknown = any(held.has_unknown_master for held in root.held)
        root.stepped = unknown or any(_address(tensor) in updated for tensor in watched)
        if root.stepped:
            root.sweeps.clear()  # it may keep rows


def _address(tensor: Tensor) -> int:
    tensor = local_part(tensor)
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0


def grid_of(tensor: Tensor, rows: int) -> Tensor | None:
    """The entries to sample, as a view: one of every row, and for a dense matrix one of every column too.

    Packed weights are flat, and are taken to hold `rows` rows. None if the values cannot be read.
    """
    if not is_plain(tensor) or is_traced(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return None
    tensor = torch.atleast_1d(tensor.detach())
    if tensor.ndim == 1 or (tensor.ndim == 2 and 1 in tensor.shape):
        return tensor.flatten()[:: max(1, tensor.numel() // max(1, rows))]
    tensor = tensor.T if tensor.ndim == 2 and tensor.T.is_contiguous() else tensor
    if tensor.ndim > 2 or not tensor.is_contiguous():
        return tensor[..., 0]
    # A step that shares no factor with the width comes to each column in turn.
    step = next(each for each in range(min(tensor.shape), 0, -1) if math.gcd(each, tensor.shape[1]) == 1)
    return tensor.view(-1)[::step]


class Sample:
    """A copy of a few values. It goes to the host in the background, so that it adds no wait for the device."""

    def __init__(self, grid: Tensor) -> None:
        self._values = grid.to("cpu", non_blocking=grid.is_cuda, copy=True, memory_format=torch.contiguous_format)
        self._arrived = torch.cuda.current_stream(grid.device).record_event() if grid.is_cuda else None

    def equals(self, other: "Sample") -> bool:
        """Bit for bit, so that NaN equals itself."""
        return self._bytes == other._bytes

    @functools.cached_property
    def _bytes(self) -> bytes:
        if self._arrived is not None:
            self._arrived.synchronize()
        return ctypes.string_at(self._values.data_ptr(), self._values.nbytes)
