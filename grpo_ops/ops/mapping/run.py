"""`run_row_map`: the engine under autograd.

The engine as two opaque ops, for tracers. A key stands for the `RowMap` and the inputs that are no tensors.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import refuse_forward_mode, restore, save
from grpo_ops._nested import map_nested
from grpo_ops._torch_internals import is_traced
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.mapping.definition import LinearHead, RowMap, Strategy, as_tuple, only_number
from grpo_ops.ops.mapping.engine import Engine, Mapped, describe_results, running
from grpo_ops.ops.mapping.operands import Operands, head_args, live_rows, scale_ahead, spread, unmasked
from grpo_ops.ops.strategy import choose_strategy


def run_row_map(row_map: RowMap, mask: Tensor | None, reduction: str, *inputs: Any) -> Any:
    """Rows where `mask` is 0 are never computed, and give 0. A reduction covers the others."""
    refuse_forward_mode(*(value for value in inputs if isinstance(value, Tensor)))
    inputs = tuple(
        value.detach() if number in row_map.constant and isinstance(value, Tensor) else value
        for number, value in enumerate(inputs)
    )
    is_tracked, is_summed = torch.is_grad_enabled(), reduction != "none"
    wanted = [number for number, value in enumerate(inputs) if is_tracked and getattr(value, "requires_grad", False)]
    heads = [head_args(row_map, head, inputs) for head in row_map.heads if isinstance(head, LinearHead)]
    if is_traced(inputs[0]):
        is_ahead = _strategy(row_map, inputs, wanted, is_summed, [])[0] is Strategy.AHEAD
        container, results = run_opaque(row_map, mask, is_summed, is_ahead, wanted, inputs)
    else:
        strategy, containers = _strategy(row_map, inputs, wanted, is_summed, heads), list[Any]()
        results = _RowMap.apply(row_map, mask, is_summed, strategy, wanted, containers, *inputs)
        container = containers[0]
    if reduction == "mean":
        count = max(1, inputs[0].shape[:-1].numel()) if mask is None else (mask != 0).sum().clamp(min=1)
        results = [results[0] / count]
    return results[0] if issubclass(container, Tensor) else container(results)  # type: ignore[call-arg]


def run_registered(key: str, mask: Tensor | None, reduction: str, *tensors: Tensor) -> Any:
    """As a node of a graph, which can hold no `RowMap`."""
    row_map, inputs = look_up(key, tensors)
    return run_row_map(row_map, mask, reduction, *inputs)


def _strategy(
    row_map: RowMap, inputs: Sequence[Any], wanted: list[int], is_summed: bool, heads: Sequence[HeadArgs]
) -> tuple[Strategy, int]:
    """Also the most rows to keep."""
    shared = {number for number in wanted if number >= row_map.row_inputs}
    underflows = row_map.underflows or any(inputs[each].dtype == torch.float16 for each in row_map.reads & set(wanted))
    if not wanted or underflows or (shared and row_map.settings.recompute):
        return Strategy.RECOMPUTE, 0
    each_head = [
        choose_strategy(each, trains_logprobs_alone=False, knows_loss=is_summed) for each in heads if each.trained
    ]
    if not shared or (is_summed and all(each.is_one_pass for each in each_head)):
        return Strategy.AHEAD, 0
    own = [head for head in row_map.heads if not isinstance(head, LinearHead)]
    is_in_gemms = shared.isdisjoint(row_map.reads) and not any(
        {head.hidden, *head.parameters} & set(wanted) for head in own
    )
    most_rows = min((each.kept_rows for each in each_head if each.kept_rows), default=0)
    if most_rows and is_in_gemms:
        return Strategy.KEEP, most_rows
    return Strategy.AHEAD if most_rows and is_summed else Strategy.RECOMPUTE, 0


class _RowMap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        row_map: RowMap,
        mask: Tensor | None,
        is_summed: bool,
        strategy: tuple[Strategy, int],
        wanted: list[int],
        containers: list[type],  # learns the type of the result
        *inputs: Any,
    ) -> tuple[Tensor, ...]:
        with running(inputs[0].device):
            operands = Operands(row_map, inputs, live_rows(inputs[0], mask), wanted)
            mapped = Engine(operands).forward(*strategy)
            outputs = tuple(spread(each, operands, is_summed) for each in mapped.results)
            is_done = mapped.strategy is Strategy.AHEAD
            ahead = {number: operands.gradient(number) for number in (wanted if is_done else operands.gradients)}
        containers.append(mapped.container)
        if wanted:
            ctx.row_map, ctx.is_summed, ctx.ahead = row_map, is_summed, list(ahead)
            ctx.likes = {number: (inputs[number].shape, inputs[number].dtype) for number in wanted}
            ctx.mapped, ctx.kept = replace(mapped, results=[], kept=[]), [each[:2] for each in mapped.kept]
            stored = *ahead.values(), *(each[2] for each in mapped.kept), *(() if is_done else map(_savable, inputs))
            constants = [output for output in outputs if not output.is_floating_point()]
            unmasked_rows = None if mask is None else mask != 0
            save(ctx, [operands.live, unmasked_rows, mapped.results[0], *stored], constant_outputs=constants)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        live, mask, results, *saved = restore(ctx)
        stored, found, is_done = iter(saved), {}, ctx.mapped.strategy is Strategy.AHEAD
        if upstream := {position: each for position, each in enumerate(gradients) if each is not None}:
            for number in ctx.ahead:
                dtype = ctx.likes[number][1] if is_done else accumulator_dtype(ctx.likes[number][1])
                found[number] = scale_ahead(next(stored), next(iter(upstream.values())), mask, dtype)
        if upstream and not is_done:
            mapped = replace(ctx.mapped, results=[results], kept=[(*each, next(stored)) for each in ctx.kept])
            with running(live.device):
                operands = Operands(ctx.row_map, list(stored), live, ctx.likes)
                operands.gradients.update(found)
                rows = {position: unmasked(each, operands, ctx.is_summed) for position, each in upstream.items()}
                Engine(operands).backward(mapped, rows)
                found = {number: operands.gradient(number) for number in ctx.likes}
        shaped = {number: gradient.view(ctx.likes[number][0]) for number, gradient in found.items()}
        return *[None] * 6, *(shaped.get(number) for number in range(len(ctx.needs_input_grad) - 6))


def _savable(value: Any) -> Any:
    """A teacher's logits may have been made in inference mode."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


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
