"""`grpo_ops::divergence`, on logits and on two heads."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops._settings import encode
from grpo_ops.kernels.head import scale_and_cap
from grpo_ops.losses.divergences import check_divergence, divergence_of_rows
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.mapping.definition import LinearHead, RowMap
from grpo_ops.ops.mapping.run import run_row_map
from grpo_ops.ops.schema import composite_op

_COPIES = 8
_STARTS = 5, 12  # of each head's inputs: weight, bias, adapter, and then its tail


@composite_op
def divergence(
    logits: Tensor, teacher: Tensor, mask: Tensor | None, kind: str, mix: float, temperature: float, reduction: str
) -> Tensor:
    check_divergence(logits.shape, teacher.shape, kind, mix, temperature, reduction)
    return run_row_map(_OF_LOGITS, mask, reduction, logits, teacher, kind, mix, temperature)


@composite_op
def linear_divergence(
    head: HeadArgs,
    teacher: HeadArgs,
    mask: Tensor | None,
    kind: str,
    mix: float,
    temperature: float,
    reduction: str,
) -> Tensor:
    sides = head, teacher
    if any(side.shard is not None for side in sides):
        raise ValueError("shard is given; expected whole heads. grpo_ops.divergence takes those that are split.")
    shapes = [(*side.hidden.shape[:-1], side.weight.shape[0]) for side in sides]
    check_divergence(shapes[0], shapes[1], kind, mix, temperature, reduction)
    forms = tuple((side.bias is not None, side.adapter is not None, side.gemm_dtype) for side in sides)
    inputs = [head.hidden, teacher.hidden, kind, mix, temperature]
    for side in sides:
        inputs += side.weight, side.bias, side.adapter, side.scale, side.softcap, side.filled, side.fill_values
    return run_row_map(_of_heads(forms, encode(head.options)), mask, reduction, *inputs)


def _logits_body(inputs: Sequence[Any]) -> Tensor:
    return divergence_of_rows(*inputs)


def _heads_body(inputs: Sequence[Any]) -> Tensor:
    student, teacher = (
        _tail(each, *inputs[start + 3 : start + 7]) for each, start in zip(inputs[-2:], _STARTS, strict=True)
    )
    return divergence_of_rows(student, teacher, *inputs[2:5])


def _tail(products: Tensor, scale: float, softcap: float | None, filled: Tensor | None, values: Any) -> Tensor:
    products = products if filled is None else torch.where(filled, values.to(products.dtype), products)
    return scale_and_cap(products, scale, softcap)


_OF_LOGITS = RowMap("divergence", (), _logits_body, 2, frozenset(range(5)), frozenset({1}), _COPIES, "")


@functools.lru_cache(maxsize=64)
def _of_heads(forms: tuple[tuple[bool, bool, torch.dtype], ...], options: str) -> RowMap:
    heads = tuple(
        LinearHead(side, start, start + 1 if has_bias else None, start + 2 if has_adapter else None, dtype)
        for side, (start, (has_bias, has_adapter, dtype)) in enumerate(zip(_STARTS, forms, strict=True))
    )
    tails = [number for start in _STARTS for number in range(start + 3, start + 7)]
    constant = frozenset({1, *range(_STARTS[1], _STARTS[1] + 3), *tails})
    return RowMap(
        f"divergence {forms}", heads, _heads_body, 2, frozenset({2, 3, 4, *tails}), constant, _COPIES, options
    )
