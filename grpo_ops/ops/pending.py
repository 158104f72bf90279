"""Bounds what all calls that wait for their backward pass hold: gradients the size of a weight, and kept rows."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from grpo_ops._torch_internals import graph_is_kept, saved_tensor_hooks
from grpo_ops.kernels.plan import workspace_bytes
from grpo_ops.ops.groups import HeadArgs

_MOST = 2
_lock = threading.Lock()
_waiting: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()  # nodes, by weight
_kept: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_with_entropy: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # weights of frozen heads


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


def room_for_rows(head: HeadArgs) -> int:
    """Bytes of logits that a sweep may keep. A quarter of the workspace is left for its tiles."""
    if not (head.trained and _is_eager(head)) or head.options.recompute or saved_tensor_hooks() is not None:
        return 0
    return free_room(head)


def free_room(head: HeadArgs) -> int:
    with _lock:
        held = sum(storage.nbytes() for storage in _kept if storage.device == head.hidden.device)
    return max(0, workspace_bytes(head.options, head.hidden) * 3 // 4 - held)


def note_kept_rows(logits: Tensor) -> None:
    with _lock:
        _kept.add(logits.untyped_storage())


def entropy_had_gradient(head: HeadArgs) -> bool:
    """In the last backward pass. A forward pass cannot tell, and its Jacobian is wasted if the entropy gets one."""
    if not _with_entropy or saved_tensor_hooks() is not None:  # a checkpoint's second run must save what its first did
        return False
    return _is_eager(head) and head.weight.untyped_storage() in _with_entropy


def note_entropy_gradient(head: HeadArgs, by_entropy: Tensor | None) -> None:
    if (by_entropy is not None or _with_entropy) and _is_eager(head):
        note = _with_entropy.add if by_entropy is not None and by_entropy.any() else _with_entropy.discard
        note(head.weight.untyped_storage())


def _is_eager(head: HeadArgs) -> bool:
    """A traced graph runs many times, and ranks that share a head must all take the same way."""
    is_real = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in (head.hidden, head.weight))
    return is_real and not head.hidden.is_meta and head.shard is None and not torch.jit.is_tracing()


def scale_gradient(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """The multiplication comes before the cast, or a gradient scaler could not save small gradients."""
    eager = type(gradient) is Tensor  # a tracer's tensors are subclasses
    if eager and gradient.is_cuda and dtype.itemsize < gradient.dtype.itemsize:
        # One pass over [V, H]. On a CPU this form makes an fp32 temporary.
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))
    # A second [V, H] is avoided wherever nothing will read the first again.
    return (gradient.mul_(factor) if eager and not graph_is_kept() else gradient * factor).to(dtype)
