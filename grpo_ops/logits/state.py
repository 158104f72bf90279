"""The fields of a `DeferredLogits`, and the state that it shares with its views.

A write through one view must show in all the others. So a tensor and its views form a `ViewGroup`, and are
materialised together. From then on each of them forwards every call to the same view of one real tensor:

    view = logits[:, 1:]
    logits.tolist()  # materialises the group
    view.mul_(2)     # runs on `group.dense[:, 1:]`, so `logits` changes too

Links and handles are explained in autograd.py, and regions in saving.py.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import nested_leaves
from grpo_ops.logits import autograd
from grpo_ops.logits.eager import EagerRecorder
from grpo_ops.logits.recorder import Logits
from grpo_ops.logits.root import Root
from grpo_ops.logits.saving import Region, current_region

Deferred = TypeVar("Deferred", bound="DeferredBase")


@dataclass
class ViewGroup:
    """What a deferred tensor shares with its views."""

    roots: tuple[Root, ...]  # the heads that it is made from
    handles: list[Tensor] = field(default_factory=list)  # of the tensor that the others are views of
    aliases: list["weakref.ref[DeferredBase]"] = field(default_factory=list)  # all members, oldest first
    dense: Tensor | None = None  # the materialised tensor, which takes over for good
    dense_node: Node | None = None  # its grad_fn when it was made
    dense_version: int = 0  # its version when it was made
    linked_node: Node | None = None  # its grad_fn when the members were last linked to it
    is_exposed: bool = False  # its memory or its gradient has been handed out, as by `numpy` or `retain_grad`
    region: Region | None = field(default_factory=current_region)  # in which it was made
    was_deferred_in_region: bool = False  # it was used in another region, perhaps a checkpoint that will run again
    lock: contextlib.AbstractContextManager[object] = field(default_factory=threading.RLock)


@dataclass(eq=False)
class Usage:
    """Whether a tensor's own gradient can still be had.

    After `logits.logsumexp(-1)` or `logits / 0.7`, some gradient goes to the head without passing through `logits`,
    which are then *bypassed*. `logits.grad` would miss that part, so `retain_grad` is refused.
    """

    parent: "Usage | None"  # of the tensor that it is a view of
    is_bypassed: bool = False
    is_retained: bool = False  # `retain_grad` has been called

    def lineage(self) -> Iterator["Usage"]:
        """Itself, its parent, and so on up."""
        usage: Usage | None = self
        while usage is not None:
            yield usage
            usage = usage.parent


class DeferredBase(Tensor):
    """The fields of `DeferredLogits`, in a base class so that the modules which it imports can use them."""

    _logits: Logits
    _handles: list[Tensor]  # its handle, if it requires grad
    _node: Node | None  # the grad_fn that we know of; any other is from somebody's autograd function
    _node_version: int  # the tensor's version when it got that node
    _parent_requires_grad: bool  # even if it was made under no_grad, as in an autograd function's forward
    _dense: Tensor | None  # its view of the group's materialised tensor
    _usage: Usage
    _written_alias: "DeferredBase | None"  # another view that was written to under no_grad, perhaps by such a function


def wrap(cls: type[Deferred], logits: Logits, parents: Sequence[DeferredBase]) -> Deferred:
    """Makes the tensor for `logits`, which were recorded from `parents`, and adds it to its group and to autograd."""
    base = next((parent for parent in parents if parent._logits.storage is logits.storage), None)
    # Even in inference mode, a view of an ordinary tensor is an ordinary tensor.
    is_ordinary_view = base is not None and torch.is_inference_mode_enabled() and not base.is_inference()
    with torch.inference_mode(False) if is_ordinary_view else contextlib.nullcontext():
        tensor = internals.storageless_tensor(cls, logits.like, logits.device)
    tensor._logits = logits
    tensor._handles = []
    tensor._node = tensor._dense = tensor._written_alias = None
    tensor._node_version = 0
    tensor._parent_requires_grad = any(parent._logits.requires_grad for parent in parents)
    tensor._usage = Usage(None if base is None else base._usage)
    if logits.storage.view_group is None:
        logits.storage.view_group = ViewGroup(roots_of(parents))
    group = group_of(tensor)
    with group.lock:
        if len(group.aliases).bit_count() == 1:  # drop dead references only at powers of two, to keep loops linear
            group.aliases = [alias for alias in group.aliases if alias() is not None]
        group.aliases.append(weakref.ref(tensor))
    if logits.requires_grad:
        handles = [handle for parent in parents for handle in parent._handles]
        with internals.without_subclass_overrides():
            set_handle(tensor, autograd.link(tensor, logits.expression(), handles))
    return tensor


def group_of(tensor: DeferredBase) -> ViewGroup:
    return tensor._logits.storage.view_group


def recorded(tensor: Any) -> tuple[Logits, tuple[Root, ...]]:
    """What has been recorded for a deferred tensor, and the heads that it is made from."""
    return tensor._logits, group_of(tensor).roots


def deferred_in(value: object) -> list[DeferredBase]:
    return [leaf for leaf in nested_leaves(value) if isinstance(leaf, DeferredBase)]


def recorder_for(tensors: Sequence[DeferredBase], operation: str = "") -> EagerRecorder:
    handles = [handle for tensor in tensors if tensor._logits.requires_grad for handle in tensor._handles]
    return EagerRecorder(roots_of(tensors), handles, tensors[0]._logits.device, operation)


def roots_of(tensors: Sequence[DeferredBase]) -> tuple[Root, ...]:
    return tuple(dict.fromkeys([root for tensor in tensors for root in group_of(tensor).roots]))


def aliases_of(group: ViewGroup) -> list[DeferredBase]:
    """The group's live members. Each comes after those that it is a view of."""
    return [alias for reference in list(group.aliases) if (alias := reference()) is not None]


def is_materialised(tensor: DeferredBase) -> bool:
    return group_of(tensor).dense is not None


def is_plainly_deferred(tensor: Tensor) -> bool:
    """Whether `tensor` is deferred, not materialised, and has not come out of somebody's autograd function."""
    return isinstance(tensor, DeferredBase) and not is_materialised(tensor) and own_node(tensor) is tensor._node


def needs_dense(tensor: DeferredBase) -> bool:
    """Whether a call must take the materialised tensor.

    A checkpoint must save the same tensors in both of its runs. So calls in one go on as if the logits were still
    deferred, for as long as that gives the same values.
    """
    group, region = group_of(tensor), current_region()
    if region is None or region == group.region:
        return group.dense is not None
    if group.dense is None:
        group.was_deferred_in_region = True
    elif group.was_deferred_in_region and internals.in_backward_pass():
        if internals.version(group.dense) != group.dense_version:
            raise RuntimeError("Logits that a checkpoint must use again have been modified by an inplace operation")
    elif internals.version(group.dense) != group.dense_version or group.is_exposed:
        group.was_deferred_in_region = False
    return not group.was_deferred_in_region


def note_bypass(tensor: DeferredBase) -> None:
    if tensor._logits.requires_grad and torch.is_grad_enabled():
        for usage in tensor._usage.lineage():
            usage.is_bypassed = True


def real_tensor(tensor: DeferredBase) -> Tensor:
    """The real tensor that materialised logits stand for; the same object each time, as hooks and `.grad` need."""
    if tensor._dense is None:
        with group_of(tensor).lock:
            take_views(group_of(tensor))
    assert tensor._dense is not None
    return tensor._dense


def take_views(group: ViewGroup) -> None:
    """Gives each member its view of `group.dense`.

    A view of a view is taken from its nearest live parent, so that the parent's gradient includes its own.
    """
    parents: dict[Usage, DeferredBase] = {}
    for tensor in aliases_of(group):
        logits = tensor._logits
        if tensor._dense is None:
            parent = next((parents[usage] for usage in tensor._usage.lineage() if usage in parents), None)
            if parent is None:
                dense, views = group.dense, logits.views
            else:
                dense, views = parent._dense, logits.views[len(parent._logits.views) :]
            assert dense is not None
            with torch.inference_mode(False), torch.enable_grad():
                dense = dense.detach() if logits.is_detached else dense
                for step, args in views:
                    dense = step.function(dense, *args)
            tensor._dense = dense
        if not logits.is_detached:
            parents[tensor._usage] = tensor


def own_node(tensor: Tensor) -> Node | None:
    """`tensor.grad_fn`, without going through `__torch_function__`."""
    with internals.without_subclass_overrides():
        return tensor.grad_fn


def own_version(tensor: DeferredBase) -> int:
    with internals.without_subclass_overrides():
        return internals.version(tensor)


def set_handle(tensor: DeferredBase, handle: Tensor) -> None:
    tensor._handles, tensor._node, tensor._node_version = [handle], own_node(tensor), own_version(tensor)
    if not tensor._logits.views:
        group_of(tensor).handles = tensor._handles


def relink(group: ViewGroup, handles: list[Tensor], written: DeferredBase | None = None) -> None:
    """Gives the members new links, to the group's present contents.

    After a write to `written`, only the members that may overlap it need one. They then stand for new values, which
    nothing has bypassed yet.
    """
    if not torch.is_grad_enabled():
        return
    if group.dense is not None:
        group.linked_node = group.dense.grad_fn
    start, stop = (0, math.inf) if written is None else _extent(written)
    for tensor in aliases_of(group):
        first, last = _extent(tensor)
        is_untouched = tensor._node is not None and (first > stop or last < start)
        if is_untouched or own_node(tensor) is not tensor._node:
            continue
        if not (tensor._logits if group.dense is None else real_tensor(tensor)).requires_grad:
            continue
        with internals.without_subclass_overrides():
            with internals.keeping_version(tensor) if written is None else contextlib.nullcontext():
                if group.dense is None:
                    handle = autograd.link(tensor, tensor._logits.expression(), handles)
                else:
                    handle = autograd.link_to_real(tensor, real_tensor(tensor))
            set_handle(tensor, handle)
        if written is not None:
            tensor._usage.is_bypassed = False


def _extent(tensor: DeferredBase) -> tuple[int, int]:
    """The offsets that its first and last element would have in memory."""
    like = tensor._logits.like
    start = int(like.storage_offset())
    return start, start + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
