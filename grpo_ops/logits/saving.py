"""Makes deferred logits work under saved-tensor hooks, as in activation checkpointing and offloading.

A *region* is the code that runs under one pair of those hooks, and the pair identifies it. A checkpoint runs its
function twice, under different hooks, and both runs must save the same tensors. So whatever keeps state between calls
asks `current_region` whether it is still where that state was made.

The hidden states and the head are saved by the link of every recorded step, and by every consumer. An offloader would
copy them each time. Within `packing_once`, the user's hooks see each view of them only once:

    with torch.autograd.graph.save_on_cpu():
        (defer_logits(hidden, weight) / 0.7).logsumexp(-1)  # three nodes save `weight`, and it is copied once
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops._torch_internals import is_plain, saved_tensor_hooks, share_memory, version

Region = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # the hooks that pack and unpack


def current_region() -> Region | None:
    """The hooks that the user has on, if any. Those of `packing_once` do not count."""
    hooks = saved_tensor_hooks()
    return hooks[0].hooks if hooks is not None and isinstance(hooks[0], _Packer) else hooks


def checkpoint_run() -> Hashable:
    """A key that differs for each run of each checkpoint, and is None outside them."""
    hooks = current_region()
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    return weakref.ref(hooks[0])


def outside_any_region() -> contextlib.AbstractContextManager[None]:
    """Saves tensors as if no hooks were on. Under hooks autograd skips its version check, so this repeats it."""

    def unpack(saved: tuple[Tensor, int]) -> Tensor:
        if version(saved[0]) != saved[1]:
            raise RuntimeError("Logits that the backward pass needs have been modified by an inplace operation")
        return saved[0]

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: (tensor.detach(), version(tensor)), unpack)


class PackedOnce:
    """One head's hidden states and parameters, and those of their views that have been packed."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.packed: weakref.WeakValueDictionary[Hashable, _Packed] = weakref.WeakValueDictionary()


def packing_once(heads: Sequence[PackedOnce]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if (hooks := current_region()) is None else _packing(_Packer(hooks, heads))


@contextlib.contextmanager
def _packing(packer: "_Packer") -> Iterator[None]:
    try:
        with torch.autograd.graph.saved_tensors_hooks(packer, _Packed.tensor):
            yield
    finally:
        packer.heads = ()  # autograd keeps the packer, which must not keep what was offloaded


class _Packer:
    """A pack hook that stands in front of the user's, and reuses what that has already packed."""

    def __init__(self, hooks: Region, heads: Sequence[PackedOnce]) -> None:
        self.hooks, self.heads = hooks, heads

    def __call__(self, tensor: Tensor) -> "_Packed":
        pack, unpack = self.hooks
        for head in self.heads if is_plain(tensor) else ():
            owners = tuple(number for number, own in enumerate(head.tensors) if share_memory(tensor, own))
            if owners:
                key = id(pack), id(unpack), owners, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
                if (packed := head.packed.get(key)) is None:
                    packed = head.packed[key] = _Packed(tensor, self.hooks)
                return packed
        return _Packed(tensor, self.hooks)


class _Packed:
    """A saved tensor, which is unpacked only once: a checkpoint or an offloader gives each one back only once."""

    def __init__(self, tensor: Tensor, hooks: Region) -> None:
        self._pack, self._unpack = hooks  # both are kept alive, since `_Packer` uses their ids as a key
        self._packed = self._pack(tensor)
        self._tensor: Tensor | None = None

    def tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor, self._packed = self._unpack(self._packed), None
        return self._tensor
