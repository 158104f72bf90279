"""Answers questions about a torch call before any rule sees it.

Many calls need no values, and must not materialise the logits: `logits.shape` reads metadata, `logits.grad_fn` concerns
autograd, and `torch.zeros_like(logits)` uses them as a template. Others need more than a temporary copy of the values:
`logits.numpy()` exposes their memory, and `all_reduce(logits)` writes to it.

A rule must also give the dtype that the real call would, and autocast runs some functions in fp32. PyTorch publishes no
list of those, and meta tensors ignore autocast, so `autocast_widens` tries the call.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._modes import autocast_dtype, without_autocast
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops.logits.recorder import Logits

_remembered = functools.lru_cache(maxsize=1024)  # each call on deferred logits asks these
_METADATA_METHODS = (
    """size dim ndimension numel nelement stride storage_offset is_contiguous element_size
    is_floating_point is_complex is_signed is_conj is_neg is_inference is_pinned is_shared get_device dim_order
    has_names is_same_size result_type __len__ __dir__""".split()
    + internals.SIZE_METHODS
)
_METADATA = {getattr(space, name) for space in (Tensor, torch) for name in _METADATA_METHODS if name in dir(space)}
_DATA_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_AUTOGRAD_PROPERTIES = {
    "grad",
    "grad_fn",
    "requires_grad",
    "is_leaf",
    "retains_grad",
    "output_nr",
    *internals.GRADIENT_PROPERTIES,
}
_AUTOGRAD = {Tensor.register_hook, Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_EXPOSING = (
    """numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr const_data_ptr untyped_storage storage
    as_strided as_strided_copy as_strided_scatter is_set_to""".split()
    + internals.STORAGE_METHODS
)
_TEMPLATE_SECOND = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}
_widens: dict[Hashable, bool] = {}  # the answers of `autocast_widens`


@_remembered
def name_of(function: Any) -> str:
    """The name that the user wrote. A property such as `.T` arrives as its descriptor's `__get__` or `__set__`."""
    name = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):
        descriptor = function.__self__
        return getattr(descriptor, "fget", descriptor).__name__
    return name


def _is_getter(function: Hashable) -> bool:
    return getattr(function, "__name__", "") == "__get__"


def reads_metadata(function: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if _is_getter(function):
        return name_of(function) not in _DATA_PROPERTIES and name_of(function) not in _AUTOGRAD_PROPERTIES
    return function in _METADATA or (function is Tensor.type and len(args) == 1 and not kwargs)


@_remembered
def concerns_autograd(function: Hashable) -> bool:
    return function in _AUTOGRAD or (_is_getter(function) and name_of(function) in _AUTOGRAD_PROPERTIES)


@_remembered
def template_position(function: Hashable) -> int | None:
    """Which argument, if any, lends only its shape, dtype and device, as that of `zeros_like` does."""
    name = name_of(function)
    if name.startswith("new_") or (name.endswith("_like") and getattr(torch, name, None) is function):
        return 0
    return 1 if function in _TEMPLATE_SECOND else None


def changes_tensor(function: Hashable) -> bool:
    """Whether it writes although its name and arguments do not show that: a collective, or a property's setter."""
    is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed.distributed_c10d")
    return is_collective or getattr(function, "__name__", "") == "__set__"


def exposes_storage(function: Hashable) -> bool:
    return name_of(function) in _EXPOSING


def autocast_widens(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> bool:
    """Whether autocast would run this call in fp32.

    Each kind of call is tried once, on fake tensors. On real ones, a bad index would end a CUDA process.
    """
    if (dtype := autocast_dtype(device)) is None:
        return False
    key = function, device.type, dtype, tuple(kwargs), tuple(map(_kind_of, nested_leaves((args, kwargs))))
    if key not in _widens:
        with internals.without_data(), torch.no_grad():
            args, kwargs = map_nested((args, kwargs), lambda value: _fake(value, dtype))
            try:
                with without_autocast(device):
                    is_half = _dtype_of(function(*args, **kwargs)) == dtype
                _widens[key] = is_half and _dtype_of(function(*args, **kwargs)) == torch.float32
            except (RuntimeError, IndexError, TypeError, ValueError):
                return False  # the rule, or the call itself, says what is wrong with these arguments
    return _widens[key]


def _kind_of(value: object) -> object:
    """All that autocast and type promotion look at in an argument."""
    if isinstance(value, (Tensor, Logits)):
        return value.dtype, value.ndim == 0
    return value if isinstance(value, torch.dtype) else type(value)


def _fake(value: object, half: torch.dtype) -> object:
    """Makes a floating tensor half precision, so that only autocast can give an fp32 result."""
    if not isinstance(value, (Tensor, Logits)):
        return value
    follows = value.dtype.is_floating_point and value.dtype != torch.float64  # autocast leaves fp64 alone
    return torch.empty(value.shape, dtype=half if follows else value.dtype, device=value.device)


def _dtype_of(result: object) -> torch.dtype | None:
    return getattr(nested_leaves(result)[0], "dtype", None)
