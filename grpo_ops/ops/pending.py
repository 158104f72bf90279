"""Counts the one-pass losses that wait for their backward pass: each holds a gradient the size of the head's weight."""

import threading
import weakref
from typing import Any

from torch import Tensor

from grpo_ops._torch_internals import saved_tensor_hooks
from grpo_ops.ops.groups import HeadArgs

_MOST = 2
_lock = threading.Lock()
_waiting: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()  # nodes, by weight


def may_hold_gradient(head: HeadArgs) -> bool:
    if "weight" not in head.trained:
        return True
    if saved_tensor_hooks() is not None:  # a checkpoint would compute it twice, and offloading would move it
        return False
    with _lock:
        # Ranks must take the same way, and need not drop an unused loss at the same time.
        return head.shard is not None or len(_waiting.get(head.weight.untyped_storage(), ())) < _MOST


def note_held_gradient(head: HeadArgs, loss: Tensor) -> None:
    if "weight" not in head.trained or loss.grad_fn is None:
        return
    with _lock:
        nodes, node = _waiting.setdefault(head.weight.untyped_storage(), weakref.WeakSet()), weakref.ref(loss.grad_fn)
        nodes.add(loss.grad_fn)
    loss.grad_fn.register_prehook(lambda _: nodes.discard(node()))
