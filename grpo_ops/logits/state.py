"""What a deferred tensor knows: its recorded value, its views, and its node in the autograd graph."""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import nested_leaves
from grpo_ops.logits import autograd
from grpo_ops.logits.eager import EagerRecorder
from grpo_ops.logits.recorder import Logits
from grpo_ops.logits.root import Root
from grpo_ops.logits.saving import current_region


@dataclass
class ViewGroup:
    """What a deferred tensor shares with its views."""

    roots: tuple[Root, ...]
    handles: list[Tensor] = field(default_factory=list)
    aliases: list["weakref.ref[DeferredBase]"] = field(default_factory=list)
    dense: Tensor | None = None  # once it is materialised, it takes over for good
    dense_node: Any = None  # its grad_fn and
    dense_version: int = 0  # its version, when it was made
    linked_node: Any = None  # its grad_fn when the views' nodes were last led to it
    is_exposed: bool = False  # whether its memory or its gradient has been handed out
    region: Any = field(default_factory=current_region)  # the saved-tensor hooks that it was made under
    was_deferred_in_region: bool = False  # under other hooks, and so perhaps in a checkpoint that will run again
    lock: Any = field(default_factory=threading.RLock)


@dataclass(eq=False)
class Usage:
    """Whether all of a tensor's gradient would pass through its materialised form."""

    parent: "Usage | None"  # of the tensor that it is a view of
    is_bypassed: bool = False
    is_retained: bool = False

    def lineage(self) -> Iterator["Usage"]:
        usage: Usage | None = self
        while usage is not None:
            yield usage
            usage = usage.parent

    def bypass(self) -> None:
        for usage in self.lineage():
            usage.is_bypassed = True


class DeferredBase(Tensor):
    """The state of a `DeferredLogits`."""

    _logits: Logits
    _handles: list[Tensor]
    _node: Any  # the grad_fn that is accounted for
    _node_version: int  # its version then
    _may_attach: bool  # made under no_grad from logits that require grad, as in an autograd function's forward
    _dense: Tensor | None
    _usage: Usage
    _written: "DeferredBase | None"  # another view that was written to under no_grad, as an autograd function does


def is_materialised(tensor: DeferredBase) -> bool:
    return group_of(tensor).dense is not None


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
        tensor._usage.bypass()


def aliases_of(group: ViewGroup) -> list[DeferredBase]:
    """Each after those that it is a view of."""
    return [alias for reference in list(group.aliases) if (alias := reference()) is not None]


def is_plainly_deferred(tensor: Tensor) -> bool:
    """Whether a consumer of `tensor` would get by without its values."""
    return isinstance(tensor, DeferredBase) and not is_materialised(tensor) and own_node(tensor) is tensor._node


def real_tensor(tensor: DeferredBase) -> Tensor:
    """The real tensor that materialised logits stand for; the same object each time, as hooks and `.grad` need."""
    if tensor._dense is None:
        with group_of(tensor).lock:
            take_views(group_of(tensor))
    assert tensor._dense is not None
    return tensor._dense


def take_views(group: ViewGroup) -> None:
    """Takes each view from the nearest one that it was taken from, whose gradient then includes its own."""
    taken: dict[Usage, DeferredBase] = {}
    for tensor in aliases_of(group):
        if tensor._dense is None:
            parent = next((taken[usage] for usage in tensor._usage.lineage() if usage in taken), None)
            dense: Any = group.dense if parent is None else parent._dense
            with torch.inference_mode(False), torch.enable_grad():
                dense = dense.detach() if tensor._logits.cut else dense
                for step, args in tensor._logits.views[0 if parent is None else len(parent._logits.views) :]:
                    dense = step.function(dense, *args)
            tensor._dense = dense
        if not tensor._logits.cut:
            taken[tensor._usage] = tensor


def recorded(tensor: Any) -> tuple[Logits, tuple[Root, ...]]:
    return tensor._logits, group_of(tensor).roots


def group_of(tensor: DeferredBase) -> ViewGroup:
    return tensor._logits.storage.state


def deferred_in(value: Any) -> list[DeferredBase]:
    return [leaf for leaf in nested_leaves(value) if isinstance(leaf, DeferredBase)]


def own_node(tensor: Any) -> Any:
    with internals.without_subclass_overrides():
        return tensor.grad_fn


def recorder_for(tensors: Sequence[DeferredBase], operation: str = "") -> EagerRecorder:
    handles = [handle for tensor in tensors if tensor._logits.requires_grad for handle in tensor._handles]
    return EagerRecorder(roots_of(tensors), handles, tensors[0]._logits.device, operation)


def roots_of(tensors: Sequence[DeferredBase]) -> tuple[Root, ...]:
    return tuple(dict.fromkeys([root for tensor in tensors for root in group_of(tensor).roots]))


def wrap(cls: type, logits: Logits, parents: Sequence[DeferredBase]) -> DeferredBase:
    base = next((parent for parent in parents if parent._logits.storage is logits.storage), None)
    is_ordinary_view = base is not None and torch.is_inference_mode_enabled() and not base.is_inference()
    with torch.inference_mode(False) if is_ordinary_view else contextlib.nullcontext():
        tensor = internals.storageless_tensor(cls, logits.like, logits.device)
    tensor._logits, tensor._handles, tensor._node, tensor._dense = logits, [], None, None
    tensor._may_attach = any(parent._logits.requires_grad for parent in parents)
    tensor._usage, tensor._written, tensor._node_version = Usage(None if base is None else base._usage), None, 0
    if logits.storage.state is None:
        logits.storage.state = ViewGroup(roots_of(parents))
    group = group_of(tensor)
    with group.lock:
        if len(group.aliases).bit_count() == 1:
            group.aliases = [alias for alias in group.aliases if alias() is not None]
        group.aliases.append(weakref.ref(tensor))
    if logits.requires_grad:
        handles = [handle for parent in parents for handle in parent._handles]
        with internals.without_subclass_overrides():
            set_handle(tensor, autograd.link(tensor, logits.expression(), handles))
    return tensor


def set_handle(tensor: DeferredBase, handle: Tensor) -> None:
    tensor._handles, tensor._node, tensor._node_version = [handle], own_node(tensor), own_version(tensor)
    if not tensor._logits.views:
        group_of(tensor).handles = tensor._handles


def own_version(tensor: DeferredBase) -> int:
    with internals.without_subclass_overrides():
        return internals.version(tensor)


def relink(group: ViewGroup, handles: list[Tensor], written: DeferredBase | None = None) -> None:
    """Leads each view's node to the current contents. After a write, they are new to the views that it reached."""
    start, stop = (0, math.inf) if written is None else _extent(written)
    if group.dense is not None and torch.is_grad_enabled():
        group.linked_node = group.dense.grad_fn
    for tensor in aliases_of(group) if torch.is_grad_enabled() else []:
        first, last = _extent(tensor)
        if (tensor._node is not None and (first > stop or last < start)) or own_node(tensor) is not tensor._node:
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
        tensor._usage.is_bypassed &= written is None


def _extent(tensor: DeferredBase) -> tuple[int, int]:
    """Where its first and last element would lie."""
    like = tensor._logits.like
    start = int(like.storage_offset())
    return start, start + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
