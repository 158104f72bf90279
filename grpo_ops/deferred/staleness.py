"""A head's GEMM as it was captured: the root of all logits made from it, which knows when they go stale."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from grpo_ops._patches import watch_optimizer_steps
from grpo_ops._torch_internals import is_plain, version
from grpo_ops._validation import require_storage
from grpo_ops.deferred.reporting import Reporter
from grpo_ops.deferred.samples import Sample, grid_of
from grpo_ops.deferred.saving import PackedOnce
from grpo_ops.deferred.sweep_memo import SweepMemo
from grpo_ops.distributed.wrappers import Held, local_part


class Root:
    def __init__(self, hidden: Tensor, held: Sequence[Held], width: int, options: str, reporter: Reporter) -> None:
        self.hidden, self.held, self.width, self.options, self.reporter = hidden, held, width, options, reporter
        self.parameters = [parameter.values for parameter in held]
        # One row for each sequence is what decoding materialises, and is no cause for a warning.
        self.quiet_rows = hidden.shape[0] if hidden.ndim > 2 else 1
        self.memo = SweepMemo(hidden, self.parameters)
        self.packed = PackedOnce([tensor for tensor in (hidden, *self.parameters) if is_plain(tensor)])
        self.stepped = self.muted = False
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
        """Around a computation of the logits. Raises if what they are made from has changed."""
        versions = [version(tensor) for tensor in (self.hidden, *self.parameters)]
        if self.stepped or versions != self._versions:
            changed = "hidden states" if versions[0] != self._versions[0] else "head's weights"
            raise stale_error("an optimizer step" if self.stepped else "an in-place write", changed)
        for tensor in self.parameters:
            if type(tensor) is Tensor:
                require_storage("weight", tensor)
        samples = [(number, earlier, Sample(grid)) for number, grid, earlier in self._samples]
        yield  # the op's own wait for the device brings them, and no other rank is left in its collectives
        for number, earlier, now in samples:
            if not earlier.equals(now):
                self._versions[number] = -1  # for good: the memo now holds results of the new values
                raise stale_error("an in-place write", "head's weights" if number else "hidden states")


def stale_error(cause: str, changed: str) -> RuntimeError:
    return RuntimeError(
        f"These deferred logits are stale: {cause} changed the {changed} after they were made. "
        "Take the log-probs that you need from them first."
    )


_lock = threading.RLock()
_live_roots: weakref.WeakSet[Root] = weakref.WeakSet()
_had_gradients: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()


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
            root.memo.clear()  # it may keep rows


def _address(tensor: Tensor) -> int:
    tensor = local_part(tensor)
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0
