"""`run_row_map`: the engine under autograd."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import refuse_forward_mode, restore, save
from grpo_ops._torch_internals import is_traced
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.ops.groups import HeadArgs
from grpo_ops.ops.mapping import opaque
from grpo_ops.ops.mapping.definition import LinearHead, RowMap, Strategy
from grpo_ops.ops.mapping.engine import Engine, running
from grpo_ops.ops.mapping.heads import head_args
from grpo_ops.ops.mapping.operands import Operands, live_rows, scale_ahead, spread, unmasked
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
        container, results = opaque.run_opaque(row_map, mask, is_summed, is_ahead, wanted, inputs)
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
    row_map, inputs = opaque.look_up(key, tensors)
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
