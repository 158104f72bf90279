"""`grpo_ops::divergence` and `linear_divergence`: each row's divergence between a student and a teacher.

A divergence needs whole rows of both sides at once, so both ops are row maps. The second starts from the two heads,
and holds no more than a chunk of either's logits.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops._settings import decode, encode
from grpo_ops.kernels.head import scale_and_cap
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.losses.divergences import check_divergence, divergence_of_rows
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.mapping.definition import RowMap
from grpo_ops.ops.mapping.run import run_row_map
from grpo_ops.ops.schema import composite_op

_COPIES = 8
_SIDES = "student", "teacher"
_SETTINGS = "kind", "mix", "temperature"
_PARAMETERS = "weight", "bias", "adapter"
_TAIL = "scale", "softcap", "filled", "fill_values"
# The inputs of the map on two heads. Those with an entry for each row come first.
_INPUTS = (
    *(f"{side}.hidden" for side in _SIDES),
    *_SETTINGS,
    *(f"{side}.{field}" for side in _SIDES for field in _PARAMETERS + _TAIL),
)


@composite_op
def divergence(
    logits: Tensor, teacher: Tensor, mask: Tensor | None, kind: str, mix: float, temperature: float, reduction: str
) -> Tensor:
    check_divergence(logits.shape, teacher.shape, kind, mix, temperature, reduction)
    return run_row_map(_MAP_OF_LOGITS, mask, reduction, logits, teacher, kind, mix, temperature)


def _body_of_logits(inputs: Sequence[Any]) -> Tensor:
    return divergence_of_rows(*inputs)


_MAP_OF_LOGITS = RowMap(
    name="divergence",
    heads=(),
    body=_body_of_logits,
    row_inputs=2,
    reads=frozenset(range(2 + len(_SETTINGS))),
    constant=frozenset({1}),  # the teacher's logits
    copies=_COPIES,
    options="",
)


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
    heads = head, teacher
    if any(each.shard is not None for each in heads):
        raise ValueError("shard is given; expected whole heads. grpo_ops.divergence takes those that are split.")
    shapes = [(*each.hidden.shape[:-1], each.weight.shape[0]) for each in heads]
    check_divergence(shapes[0], shapes[1], kind, mix, temperature, reduction)
    named = {"kind": kind, "mix": mix, "temperature": temperature}
    for side, each in zip(_SIDES, heads, strict=True):
        named |= {f"{side}.{field}": value for field, value in vars(each).items()}
    forms = tuple((each.bias is not None, each.adapter is not None, each.gemm_dtype) for each in heads)
    return run_row_map(_map_of_heads(forms, encode(head.options)), mask, reduction, *(named[name] for name in _INPUTS))


@functools.lru_cache(maxsize=64)
def _map_of_heads(forms: tuple[tuple[bool, bool, torch.dtype], ...], options: str) -> RowMap:
    """`forms` has, for each side, whether it has a bias, whether it has an adapter, and its GEMM's dtype."""
    number = _INPUTS.index
    heads = tuple(
        HeadArgs(
            hidden=number(f"{side}.hidden"),
            weight=number(f"{side}.weight"),
            bias=number(f"{side}.bias") if has_bias else None,
            adapter=number(f"{side}.adapter") if has_adapter else None,
            scale=1.0,
            softcap=None,
            dtype=dtype,
            shard=None,
            options=decode(KernelOptions, options),
        )
        for side, (has_bias, has_adapter, dtype) in zip(_SIDES, forms, strict=True)
    )
    tails = [f"{side}.{field}" for side in _SIDES for field in _TAIL]
    teacher = [name for name in _INPUTS if name.startswith("teacher.")]
    return RowMap(
        name=f"divergence {forms}",
        heads=heads,
        body=_body_of_heads,
        row_inputs=2,
        reads=frozenset(map(number, [*_SETTINGS, *tails])),
        constant=frozenset(map(number, [*teacher, *tails])),
        copies=_COPIES,
        options=options,
    )


def _body_of_heads(arguments: Sequence[Any]) -> Tensor:
    *inputs, student, teacher = arguments
    named = dict(zip(_INPUTS, inputs, strict=True))
    student, teacher = _logits(student, named, "student"), _logits(teacher, named, "teacher")
    return divergence_of_rows(student, teacher, named["kind"], named["mix"], named["temperature"])


def _logits(products: Tensor, named: Mapping[str, Any], side: str) -> Tensor:
    if named[f"{side}.filled"] is not None:
        products = torch.where(named[f"{side}.filled"], named[f"{side}.fill_values"].to(products.dtype), products)
    return scale_and_cap(products, named[f"{side}.scale"], named[f"{side}.softcap"])
