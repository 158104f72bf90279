"""Checks of arguments, with errors that name the argument, what was given and what was expected.

The `require_` functions read no tensor's values, so `torch.compile` can trace them. Values are checked inside ops (see
`ops/checks.py`), which call the `refuse_` functions once they have found a bad one.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ID_DTYPES = (torch.int64, torch.int32)


def require_tensor(name: str, value: object, dtypes: Sequence[torch.dtype] | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {' or '.join(str(dtype) for dtype in dtypes)}")
    if value.dtype.is_complex:
        raise TypeError(f"{name} has dtype {value.dtype}; expected real numbers")


def require_ids(name: str, value: object) -> None:
    require_tensor(name, value, _ID_DTYPES)


def require_shape(name: str, value: Tensor, shape: Sequence[int], reason: str) -> None:
    if tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {tuple(shape)}, {reason}")


def require_number(name: str, value: Any, *, positive: bool) -> None:
    is_number = isinstance(value, (int, float, numbers.Real)) and type(value) is not bool
    if not is_number:
        raise TypeError(f"{name} is a {type(value).__name__}; expected a number")
    lowest = 0 if positive else -math.inf
    if not lowest < value < math.inf:
        raise ValueError(f"{name} is {value}; expected a {'positive, ' if positive else ''}finite number")


def require_aligned(logits_shape: Sequence[int], tokens: Tensor) -> None:
    leading = tuple(logits_shape[:-1])
    require_vocabulary("logits", logits_shape, logits_shape)
    if tuple(tokens.shape) == leading:
        return
    reason = f"the leading shape of logits {tuple(logits_shape)}"
    if tokens.ndim == len(leading) and tokens.shape[-1] != leading[-1]:
        reason += ". Logits are not shifted here: pass logits[:, :-1] with tokens[:, 1:]"
    require_shape("tokens", tokens, leading, reason)


def require_vocabulary(name: str, shape: Sequence[int], logits_shape: Sequence[int]) -> None:
    """Checks that the logits have a vocabulary, and that `shape`, of other logits, is the same as theirs."""
    if len(logits_shape) == 0 or logits_shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits_shape)}; expected [..., vocabulary] with at least one token")
    if len(shape) != len(logits_shape) or tuple(shape[:-1]) != tuple(logits_shape[:-1]):
        raise ValueError(f"{name} has shape {tuple(shape)}; expected that of logits, {tuple(logits_shape)}")
    if shape[-1] != logits_shape[-1]:
        raise ValueError(
            f"{name} has a vocabulary of {shape[-1]}; expected that of logits, {logits_shape[-1]}. "
            "If one is only padded, slice it: [..., :size]."
        )


def require_reduction(reduction: object) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is {reduction!r}; expected 'none', 'sum' or 'mean'")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == full for size, full in pairs)


def require_storage(name: str, tensor: Tensor) -> None:
    if tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
        raise RuntimeError(
            f"The memory of the head's {name} was freed before its logits were used, as a sharding wrapper does. "
            "Use the logits before the next forward pass, backward pass or reshard."
        )


def invalid_mask_entries(mask: Tensor) -> Tensor:
    return (mask != 0) & (mask != 1)


def refuse_mask(mask: Tensor) -> None:
    raise ValueError(f"mask holds {mask[invalid_mask_entries(mask)][0].item()}; expected only 0 and 1")


def refuse_ids(name: str, ids: Tensor, invalid: Tensor, vocabulary_size: int) -> None:
    raise IndexError(
        f"{name} holds the unmasked token id {ids[invalid][0].item()}; expected ids in [0, {vocabulary_size}). "
        "Mask padding ids such as -100, and pass logits, not hidden states."
    )
