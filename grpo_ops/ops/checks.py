"""Checks of tensors' values, written as ops so that they also run inside compiled graphs.

Each returns a copy of what it has checked. Use that in place of the argument, or a compiler drops the unused check.
"""

import torch
from torch import Tensor

from grpo_ops._validation import invalid_mask_entries, refuse_ids, refuse_mask
from grpo_ops.ops.arguments import zero_where_masked
from grpo_ops.ops.schema import Derivatives, SymInt, opaque_op


@opaque_op
def check_mask(mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool and invalid_mask_entries(mask).any():
        refuse_mask(mask)
    return mask.clone()


@opaque_op
def check_temperature(temperature: Tensor, mask: Tensor | None) -> Tensor:
    invalid = zero_where_masked(~((temperature > 0) & temperature.isfinite()), mask)
    if invalid.any():
        raise ValueError(f"temperature holds {temperature[invalid][0].item()}; expected positive, finite numbers")
    return temperature.clone()


@check_temperature.backward("result")
def _derivative(by_result: Tensor | None) -> Derivatives:
    return {"temperature": by_result}


@opaque_op
def check_ids(ids: Tensor, mask: Tensor | None, vocabulary_size: SymInt, name: str) -> Tensor:
    invalid = zero_where_masked((ids < 0) | (ids >= vocabulary_size), mask)
    if invalid.any():
        refuse_ids(name, ids, invalid, vocabulary_size)
    return ids.clone()


@opaque_op
def check_cu_seqlens(cu_seqlens: Tensor, tokens: SymInt) -> Tensor:
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0 or bounds[-1] != tokens or bounds != sorted(bounds):
        raise ValueError(f"cu_seqlens is {bounds}; expected boundaries that rise from 0 to the {tokens} tokens")
    return cu_seqlens.clone()


@opaque_op
def check_count(count: Tensor, name: str) -> Tensor:
    valid = (count >= 0) & count.isfinite()
    if count.is_cpu and not valid:
        raise ValueError(f"{name} is {count.item()}; expected a finite count that is not negative")
    # On a device, a NaN loss reports it without a host synchronisation in every step.
    return count.clone() if count.is_cpu else torch.where(valid, count, torch.nan)


@check_count.fake
def _count_shape(count: Tensor) -> Tensor:
    return torch.empty_like(count) if count.is_cpu else torch.where(count >= 0, count, torch.nan)


for _op in (check_mask, check_temperature, check_ids, check_cu_seqlens):
    _op.fake_like_first_argument()
