"""The engine as two opaque ops, for tracers. A key stands for the `RowMap` and the inputs that are no tensors."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import restore, save
from grpo_ops._nested import map_nested
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.ops.mapping.definition import RowMap, Strategy, as_tuple, only_number
from grpo_ops.ops.mapping.engine import Engine, Mapped, describe_results, running
from grpo_ops.ops.mapping.operands import Operands, live_rows, scale_ahead, spread, unmasked

_TAGS = (torch.Tag.cudagraph_unsafe,)  # they wait for the device


@dataclass
class _Entry:
    row_map: RowMap
    constants: dict[int, Any]
    container: type = Tensor  # these two are known once it has run, with data or without
    count: int = 0


_entries: dict[str, _Entry] = {}


def register(row_map: RowMap, inputs: Sequence[Any]) -> str:
    """Compilers cache by the key, so it tells all that the results' shapes depend on."""
    constants = {
        number: map_nested(value, _fixed) for number, value in enumerate(inputs) if not isinstance(value, Tensor)
    }
    key = hashlib.sha256(repr((row_map.name, row_map.options, constants)).encode()).hexdigest()[:24]
    _entries.setdefault(key, _Entry(row_map, constants))
    return key


def _fixed(value: Any) -> Any:
    if isinstance(value, (torch.SymFloat, torch.SymInt)):
        return float(value) if isinstance(value, torch.SymFloat) else int(value)
    return value


def look_up(key: str, tensors: Sequence[Any]) -> tuple[RowMap, list[Any]]:
    if (entry := _entries.get(key)) is None:
        raise RuntimeError("This graph holds a function of the logits' rows from another process: trace it again here")
    rest, count = iter(tensors), len(tensors) + len(entry.constants)
    return entry.row_map, [entry.constants[each] if each in entry.constants else next(rest) for each in range(count)]


def run_opaque(
    row_map: RowMap, mask: Tensor | None, is_summed: bool, is_ahead: bool, wanted: list[int], inputs: Sequence[Any]
) -> tuple[type, list[Tensor]]:
    key, tensors = register(row_map, inputs), [value for value in inputs if isinstance(value, Tensor)]
    outputs = row_map_sweep(tensors, mask, key, is_summed, is_ahead, wanted)
    return _entries[key].container, outputs[: _entries[key].count]


@torch.library.custom_op("grpo_ops::row_map_sweep", mutates_args=(), tags=_TAGS)
def row_map_sweep(
    tensors: list[Tensor], mask: Tensor | None, key: str, is_summed: bool, is_ahead: bool, wanted: list[int]
) -> list[Tensor]:
    """The results, and then the wanted gradients if they could be taken ahead."""
    row_map, inputs = look_up(key, tensors)
    with running(tensors[0].device):
        operands = Operands(row_map, inputs, live_rows(inputs[0], mask), wanted)
        mapped = Engine(operands).forward(Strategy.AHEAD if is_ahead else Strategy.RECOMPUTE)
        _entries[key].container, _entries[key].count = mapped.container, len(mapped.results)
        ahead = wanted if is_ahead and only_number(mapped.results) is not None else []
        return [*(spread(each, operands, is_summed) for each in mapped.results), *map(operands.gradient, ahead)]


@row_map_sweep.register_fake
def _shapes(
    tensors: list[Tensor], mask: Tensor | None, key: str, is_summed: bool, is_ahead: bool, wanted: list[int]
) -> list[Tensor]:
    operands = Operands(*look_up(key, tensors), tensors[0], wanted)
    results = as_tuple(returned := describe_results(operands))
    _entries[key].container, _entries[key].count = type(returned), len(results)
    outputs = [each.new_empty(() if is_summed else (*operands.leading, *each.shape[1:])) for each in results]
    return outputs + _gradient_shapes(operands, wanted if is_ahead and only_number(results) is not None else [])


def _gradient_shapes(operands: Operands, wanted: list[int]) -> list[Tensor]:
    likes = [operands.flat(number) if operands.is_rows(number) else operands.inputs[number] for number in wanted]
    return [like.new_empty(like.shape, dtype=accumulator_dtype(like.dtype)) for like in likes]


@torch.library.custom_op("grpo_ops::row_map_sweep_backward", mutates_args=(), tags=_TAGS)
def row_map_sweep_backward(
    tensors: list[Tensor],
    mask: Tensor | None,
    key: str,
    is_summed: bool,
    wanted: list[int],
    positions: list[int],
    gradients: list[Tensor],
) -> list[Tensor]:
    row_map, inputs = look_up(key, tensors)
    with running(tensors[0].device):
        operands = Operands(row_map, inputs, live_rows(inputs[0], mask), wanted)
        upstream = dict(zip(positions, (unmasked(each, operands, is_summed) for each in gradients), strict=True))
        Engine(operands).backward(Mapped([], Tensor, Strategy.RECOMPUTE), upstream)
        return [operands.gradient(number) for number in wanted]


@row_map_sweep_backward.register_fake
def _backward_shapes(
    tensors: list[Tensor], mask: Tensor | None, key: str, is_summed: bool, wanted: list[int], *_: Any
) -> list[Tensor]:
    return _gradient_shapes(Operands(*look_up(key, tensors), tensors[0], wanted), wanted)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, mask, ctx.key, ctx.is_summed, _, ctx.wanted = inputs
    ctx.count, ahead = len(tensors), output[_entries[ctx.key].count :]
    save(ctx, [mask, *tensors, *ahead], constant_outputs=ahead)


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    mask, *saved = restore(ctx)
    tensors, found = saved[: ctx.count], saved[ctx.count :]
    results = enumerate(gradients[: _entries[ctx.key].count])
    upstream = {position: each for position, each in results if each is not None}
    inputs, by_input = look_up(ctx.key, tensors)[1], {}
    if upstream and found:
        factor = next(iter(upstream.values()))
        found = [scale_ahead(each, factor, mask, inputs[n].dtype) for n, each in zip(ctx.wanted, found, strict=True)]
    elif upstream:
        arguments = ctx.key, ctx.is_summed, ctx.wanted, list(upstream), list(upstream.values())
        found = row_map_sweep_backward(tensors, mask, *arguments)
    if upstream:
        by_input = {
            n: each.view(inputs[n].shape).to(inputs[n].dtype) for n, each in zip(ctx.wanted, found, strict=True)
        }
    by_tensor = [by_input.get(number) for number, value in enumerate(inputs) if isinstance(value, Tensor)]
    return by_tensor, None, None, None, None, None


row_map_sweep.register_autograd(_backward, setup_context=_setup)
