"""Runs a call on meta tensors. Most of torch's meta kernels are Python, and take longer than a small sweep."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from grpo_ops._nested import nested_leaves
from grpo_ops._torch_internals import share_memory

_MOST = 256  # a step needs a few, and the next batch has other shapes
_results: OrderedDict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = OrderedDict()  # of new tensors


def call_on_meta(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    key = function, torch.get_default_dtype(), _key(args)
    if (known := _results.get(key)) is not None:
        return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
    result = function(*args)
    if type(result) is Tensor and result.is_meta:
        tensors = [leaf for leaf in nested_leaves(args) if isinstance(leaf, Tensor)]
        if all(tensor.is_meta and not share_memory(result, tensor) for tensor in tensors):
            if len(_results) >= _MOST:
                _results.popitem(last=False)
            _results[key] = result.shape, result.stride(), result.dtype
    return result


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (tuple, list)):
        return type(value), *map(_key, value)
    if isinstance(value, slice):
        return slice, _key(value.start), _key(value.stop), _key(value.step)
    if isinstance(value, float):  # no shape depends on one, and a temperature may change with each step
        return float
    return id(type(value)), value if isinstance(value, Hashable) else object()
