"""What autograd saves for deferred logits while saved-tensor hooks are on, as in checkpointing and offloading."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops._torch_internals import is_plain, saved_tensor_hooks, share_memory, version


class _Packed:
    """Unpacked once, however many nodes hold it: a checkpoint or an offloader gives each tensor back only once."""

    def __init__(self, tensor: Tensor, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._packed, self._pack, self._unpack = (
            pack(tensor),
            pack,
            unpack,
        )  # while the hooks live, their ids are theirs
        self._tensor: Tensor | None = None

    def tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor, self._packed = self._unpack(self._packed), None
        return self._tensor


class PackedOnce:
    """The hidden states and the head, which each step and each consumer of the same logits saves."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.packed: weakref.WeakValueDictionary[Any, _Packed] = weakref.WeakValueDictionary()


class _Packer:
    def __init__(self, hooks: tuple[Any, Any], heads: Sequence[PackedOnce]) -> None:
        self.hooks, self.heads = hooks, heads

    def __call__(self, tensor: Tensor) -> _Packed:
        pack, unpack = self.hooks
        for head in self.heads if is_plain(tensor) else ():
            if owners := tuple(number for number, own in enumerate(head.tensors) if share_memory(tensor, own)):
                key = id(pack), id(unpack), owners, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
                if (packed := head.packed.get(key)) is None:
                    packed = head.packed[key] = _Packed(tensor, pack, unpack)
                return packed
        return _Packed(tensor, pack, unpack)


def current_region() -> Any:
    """The hooks that the user has on, if any. A checkpoint's first run has other hooks than its second."""
    hooks = saved_tensor_hooks()
    return hooks[0].hooks if hooks is not None and isinstance(hooks[0], _Packer) else hooks


def checkpoint_run() -> Hashable:
    """Differs for each run of each checkpoint, and is None outside them."""
    hooks = current_region()
    is_checkpoint = hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    return weakref.ref(hooks[0]) if is_checkpoint else None


def packing_once(heads: Sequence[PackedOnce]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if (hooks := current_region()) is None else _packing(_Packer(hooks, heads))


@contextlib.contextmanager
def _packing(packer: _Packer) -> Iterator[None]:
    try:
        with torch.autograd.graph.saved_tensors_hooks(packer, _Packed.tensor):
            yield
    finally:
        packer.heads = ()  # autograd keeps the packer, which must not keep what was offloaded


def outside_any_region() -> contextlib.AbstractContextManager[None]:
    """Saves tensors as autograd does without hooks. With any, it leaves the check for later writes to them."""

    def unpack(saved: tuple[Tensor, int]) -> Tensor:
        if version(saved[0]) != saved[1]:
            raise RuntimeError("Logits that the backward pass needs have been modified by an inplace operation")
        return saved[0]

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: (tensor.detach(), version(tensor)), unpack)
