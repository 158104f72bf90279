"""`run_row_map`: chooses when a row map takes its gradients, and runs the engine under autograd.

On real tensors that is an autograd function. A tracer cannot follow the engine, whose loops depend on the mask, so it
gets two opaque ops instead: `row_map_sweep` and its backward. An op's arguments cannot hold a `RowMap`, so `register`
gives out a key that stands for the map and for those of its inputs that are not tensors.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_ops._modes import refuse_forward_mode, restore, save
from grpo_ops._nested import map_nested
from grpo_ops._torch_internals import is_traced
from grpo_ops.ops.arguments import HeadArgs, scale_gradient, zero_where_masked
from grpo_ops.ops.mapping.definition import HeadFunction, RowMap, as_tuple, inputs_of, only_number, with_tensors
from grpo_ops.ops.mapping.engine import Engine, KeptGradient, Mapped, describe_results, running
from grpo_ops.ops.mapping.operands import Operands, live_rows
from grpo_ops.ops.strategy import ONE_PASS, RECOMPUTE, SweepStrategy, choose_strategy

_TAGS = (torch.Tag.cudagraph_unsafe,)  # the ops wait for the device

Numbered = dict[int, Tensor]  # gradients, by the number of an input or the position of a result


def run_row_map(row_map: RowMap, mask: Tensor | None, reduction: str, *inputs: Any) -> Any:
    """The body's results for all rows. Those where `mask` is 0 are never computed, give 0, and are not in a mean."""
    refuse_forward_mode(*(value for value in inputs if isinstance(value, Tensor)))
    inputs = tuple(
        value.detach() if number in row_map.constant and isinstance(value, Tensor) else value
        for number, value in enumerate(inputs)
    )
    is_tracked, is_summed = torch.is_grad_enabled(), reduction != "none"
    wanted = [number for number, value in enumerate(inputs) if is_tracked and getattr(value, "requires_grad", False)]
    strategy = _choose_strategy(row_map, inputs, wanted, is_summed)
    run = _run_opaque if is_traced(inputs[0]) else _run_eager
    container, results = run(row_map, mask, is_summed, strategy, wanted, inputs)
    if reduction == "mean":
        count = max(1, inputs[0].shape[:-1].numel()) if mask is None else (mask != 0).sum().clamp(min=1)
        results = [results[0] / count]
    return results[0] if issubclass(container, Tensor) else container(results)  # type: ignore[call-arg]


def run_registered(key: str, mask: Tensor | None, reduction: str, *tensors: Tensor) -> Any:
    """`run_row_map` as a node of Dynamo's graph, which cannot hold a `RowMap` either."""
    row_map, inputs = _look_up(key, tensors)
    return run_row_map(row_map, mask, reduction, *inputs)


def _choose_strategy(row_map: RowMap, inputs: Sequence[Any], wanted: list[int], is_summed: bool) -> SweepStrategy:
    """One pass costs the fewest GEMMs, but takes each gradient before the result's own is known.

    A row's gradient can always be scaled afterwards. That of an input that all rows share, such as a weight, is a sum
    over the rows, and can be scaled only if they all get the same factor: that is, if the result is summed.
    """
    reads_fp16 = any(inputs[number].dtype == torch.float16 for number in wanted if number in row_map.reads)
    if not wanted or row_map.underflows or reads_fp16:  # an fp16 gradient needs the loss's scale from the start
        return RECOMPUTE
    shared = {number for number in wanted if number >= row_map.row_inputs}
    if not shared:
        return ONE_PASS
    if row_map.settings.recompute:
        return RECOMPUTE
    if is_traced(inputs[0]):  # how many rows are kept would depend on the mask
        return ONE_PASS if is_summed else RECOMPUTE

    heads = [with_tensors(head, inputs) for head in row_map.heads if isinstance(head, HeadArgs)]
    each_head = [
        choose_strategy(head, trains_logprobs_alone=False, knows_loss=is_summed) for head in heads if head.trained
    ]
    if is_summed and all(each.is_one_pass for each in each_head):
        return ONE_PASS
    kept_rows = min((each.kept_rows for each in each_head if each.kept_rows), default=0)
    if not kept_rows:
        return RECOMPUTE
    # Only our own GEMMs can wait for each row's factor. The body and a head's own code sum over the rows at once.
    in_functions = {number for head in row_map.heads if isinstance(head, HeadFunction) for number in inputs_of(head)}
    if shared.isdisjoint(row_map.reads) and in_functions.isdisjoint(wanted):
        return SweepStrategy(kept_rows=kept_rows)
    return ONE_PASS if is_summed else RECOMPUTE


class _Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _input_gradients(
    by_results: Sequence[Tensor | None],
    mask: Tensor | None,
    wanted: Mapping[int, _Like],
    taken: Numbered,
    add_the_rest: Callable[[Numbered, Numbered], Numbered] | None,
) -> Numbered:
    """The backward pass, both eager and traced.

    Args:
        by_results: The gradient of each result.
        mask: As in the forward pass.
        wanted: The inputs that need a gradient.
        taken: What the forward pass took of their gradients, as if that of its result were 1.
        add_the_rest: Takes the results' gradients and the scaled `taken`, and runs the engine. None after one pass.
    """
    upstream = {position: each for position, each in enumerate(by_results) if each is not None}
    if not upstream:
        return {}
    factor = next(iter(upstream.values()))  # if anything was taken, there is no other
    if add_the_rest is None:
        found = {number: _scaled(each, factor, mask, wanted[number].dtype) for number, each in taken.items()}
    else:
        found = add_the_rest(
            upstream, {number: _scaled(each, factor, mask, each.dtype) for number, each in taken.items()}
        )
    return {number: each.view(wanted[number].shape).to(wanted[number].dtype) for number, each in found.items()}


def _scaled(gradient: Tensor, factor: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`factor` is one number, or one for each row. A row that nothing uses gets 0, even if it holds NaN."""
    if factor.ndim == 0:
        return scale_gradient(gradient, factor, dtype)
    shape = gradient.shape[0], *[1] * (gradient.ndim - 1)
    factor = zero_where_masked(factor.reshape(shape), None if mask is None else mask.reshape(shape))
    return scale_gradient(gradient, factor, dtype).masked_fill_(factor == 0, 0)


def _run_backward(operands: Operands, mapped: Mapped, upstream: Numbered, is_summed: bool) -> Numbered:
    of_rows = {position: operands.upstream_of(each, is_summed) for position, each in upstream.items()}
    Engine(operands).backward(mapped, of_rows)
    return {number: operands.gradient(number) for number in operands.wanted}


def _likes(inputs: Sequence[Any], wanted: list[int]) -> dict[int, _Like]:
    return {number: _Like(inputs[number].shape, inputs[number].dtype) for number in wanted}


def _run_eager(
    row_map: RowMap,
    mask: Tensor | None,
    is_summed: bool,
    strategy: SweepStrategy,
    wanted: list[int],
    inputs: Sequence[Any],
) -> tuple[type, Sequence[Tensor]]:
    container: list[type] = []  # an autograd function's results lose their own
    results = _RowMap.apply(row_map, mask, is_summed, strategy, wanted, container, *inputs)
    return container[0], results


class _RowMap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        row_map: RowMap,
        mask: Tensor | None,
        is_summed: bool,
        strategy: SweepStrategy,
        wanted: list[int],
        container: list[type],
        *inputs: Any,
    ) -> tuple[Tensor, ...]:
        with running(inputs[0].device):
            operands = Operands(row_map, inputs, live_rows(inputs[0], mask), wanted)
            mapped = Engine(operands).forward(strategy)
            outputs = tuple(operands.output_of(each, is_summed) for each in mapped.results)
            is_done = mapped.strategy.is_one_pass
            taken = {number: operands.gradient(number) for number in wanted} if is_done else operands.gradients
        container.append(mapped.container)
        if not wanted:
            return outputs
        # Every tensor goes through `save`, where checkpoints and offloading can see it.
        ctx.row_map, ctx.is_summed, ctx.wanted = row_map, is_summed, _likes(inputs, wanted)
        ctx.mapped = replace(mapped, results=[], kept=[])
        ctx.taken = list(taken)
        ctx.kept = [(each.rows, each.head) for each in mapped.kept]
        saved = [operands.live, None if mask is None else mask != 0, mapped.results[0], *taken.values()]
        saved += [each.gradient for each in mapped.kept]
        saved += [] if is_done else map(_savable, inputs)
        save(ctx, saved, constant_outputs=[output for output in outputs if not output.is_floating_point()])
        return outputs

    @staticmethod
    def backward(ctx: Any, *by_results: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = iter(restore(ctx))
        live, mask, results = next(saved), next(saved), next(saved)
        taken = {number: next(saved) for number in ctx.taken}
        kept = [KeptGradient(rows, head, next(saved)) for rows, head in ctx.kept]
        inputs = list(saved)

        def add_the_rest(upstream: Numbered, so_far: Numbered) -> Numbered:
            with running(live.device):
                operands = Operands(ctx.row_map, inputs, live, ctx.wanted)
                operands.gradients.update(so_far)
                mapped = replace(ctx.mapped, results=[results], kept=kept)
                return _run_backward(operands, mapped, upstream, ctx.is_summed)

        is_done = ctx.mapped.strategy.is_one_pass
        found = _input_gradients(by_results, mask, ctx.wanted, taken, None if is_done else add_the_rest)
        settings = 6  # the arguments before `inputs`
        return *[None] * settings, *(found.get(number) for number in range(len(ctx.needs_input_grad) - settings))


def _savable(value: Any) -> Any:
    """A teacher's logits may have been made in inference mode, and autograd cannot save those."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


@dataclass
class _Entry:
    row_map: RowMap
    constants: dict[int, object]  # the inputs that are not tensors
    # The type and the number of the body's results, which are known once it has run, with data or without.
    container: type = Tensor
    count: int = 0


_entries: dict[str, _Entry] = {}


def register(row_map: RowMap, inputs: Sequence[object]) -> str:
    """The key for the ops. Compilers cache by it, so it covers all that the results' shapes depend on."""
    constants = {
        number: map_nested(value, _specialised) for number, value in enumerate(inputs) if not isinstance(value, Tensor)
    }
    key = hashlib.sha256(repr((row_map.name, row_map.options, constants)).encode()).hexdigest()[:24]
    _entries.setdefault(key, _Entry(row_map, constants))
    return key


def _specialised(value: object) -> object:
    if isinstance(value, torch.SymFloat):
        return float(value)
    return int(value) if isinstance(value, torch.SymInt) else value


def _look_up(key: str, tensors: Sequence[Tensor]) -> tuple[RowMap, list[Any]]:
    """The map, and its inputs with the constants back in their places."""
    if (entry := _entries.get(key)) is None:
        raise RuntimeError("This graph holds a function of the logits' rows from another process: trace it again here")
    rest, count = iter(tensors), len(tensors) + len(entry.constants)
    return entry.row_map, [entry.constants[each] if each in entry.constants else next(rest) for each in range(count)]


def _run_opaque(
    row_map: RowMap,
    mask: Tensor | None,
    is_summed: bool,
    strategy: SweepStrategy,
    wanted: list[int],
    inputs: Sequence[Any],
) -> tuple[type, Sequence[Tensor]]:
    key = register(row_map, inputs)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    outputs = row_map_sweep(tensors, mask, key, is_summed, strategy.is_one_pass, wanted)
    return _entries[key].container, outputs[: _entries[key].count]


@torch.library.custom_op("grpo_ops::row_map_sweep", mutates_args=(), tags=_TAGS)
def row_map_sweep(
    tensors: list[Tensor], mask: Tensor | None, key: str, is_summed: bool, is_one_pass: bool, wanted: list[int]
) -> list[Tensor]:
    """The results, and then the wanted gradients if one pass could take them."""
    row_map, inputs = _look_up(key, tensors)
    with running(tensors[0].device):
        operands = Operands(row_map, inputs, live_rows(inputs[0], mask), wanted)
        mapped = Engine(operands).forward(ONE_PASS if is_one_pass else RECOMPUTE)
        _entries[key].container, _entries[key].count = mapped.container, len(mapped.results)
        taken = wanted if is_one_pass and only_number(mapped.results) is not None else []
        if wanted and not mapped.strategy.is_one_pass:
            _require_traceable(mapped, is_promised=bool(taken))
        return [*(operands.output_of(each, is_summed) for each in mapped.results), *map(operands.gradient, taken)]


def _require_traceable(mapped: Mapped, is_promised: bool) -> None:
    """Eager code adapts to what a user's function does, but a traced graph has fixed its backward pass already."""
    if is_promised:
        raise RuntimeError(
            "fn has a backward pass that is not linear in its gradient, as a clipping hook makes it; expected a linear "
            "one in a traced graph. Call map_rows outside the graph."
        )
    if mapped.random_state is not None and not mapped.random_state.is_current():
        raise RuntimeError(
            "fn draws random numbers, which this traced graph's backward pass could not draw again; expected them as "
            "an argument of map_rows."
        )


@row_map_sweep.register_fake
def _shapes(
    tensors: list[Tensor], mask: Tensor | None, key: str, is_summed: bool, is_one_pass: bool, wanted: list[int]
) -> list[Tensor]:
    operands = _operands_without_data(key, tensors, wanted)
    returned = describe_results(operands)
    results = as_tuple(returned)
    _entries[key].container, _entries[key].count = type(returned), len(results)
    outputs = [each.new_empty(() if is_summed else (*operands.leading, *each.shape[1:])) for each in results]
    taken = wanted if is_one_pass and only_number(results) is not None else []
    return [*outputs, *map(operands.new_gradient, taken)]


def _operands_without_data(key: str, tensors: list[Tensor], wanted: list[int]) -> Operands:
    return Operands(*_look_up(key, tensors), live=tensors[0], wanted=wanted)  # nothing reads `live`


@torch.library.custom_op("grpo_ops::row_map_sweep_backward", mutates_args=(), tags=_TAGS)
def row_map_sweep_backward(
    tensors: list[Tensor],
    mask: Tensor | None,
    key: str,
    is_summed: bool,
    wanted: list[int],
    positions: list[int],  # of the results that `gradients` belong to
    gradients: list[Tensor],
) -> list[Tensor]:
    row_map, inputs = _look_up(key, tensors)
    with running(tensors[0].device):
        operands = Operands(row_map, inputs, live_rows(inputs[0], mask), wanted)
        upstream = dict(zip(positions, gradients, strict=True))
        return list(_run_backward(operands, Mapped([], Tensor, RECOMPUTE), upstream, is_summed).values())


@row_map_sweep_backward.register_fake
def _backward_shapes(
    tensors: list[Tensor], mask: Tensor | None, key: str, is_summed: bool, wanted: list[int], *_: object
) -> list[Tensor]:
    return list(map(_operands_without_data(key, tensors, wanted).new_gradient, wanted))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, mask, ctx.key, ctx.is_summed, _, ctx.wanted = inputs
    ctx.tensor_count = len(tensors)
    taken = output[_entries[ctx.key].count :]
    save(ctx, [mask, *tensors, *taken], constant_outputs=taken)


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    mask, *saved = restore(ctx)
    tensors = saved[: ctx.tensor_count]
    taken = dict(zip(ctx.wanted, saved[ctx.tensor_count :], strict=False))  # all or none
    _, inputs = _look_up(ctx.key, tensors)

    def recompute(upstream: Numbered, _: Numbered) -> Numbered:
        found = row_map_sweep_backward(
            tensors, mask, ctx.key, ctx.is_summed, ctx.wanted, list(upstream), list(upstream.values())
        )
        return dict(zip(ctx.wanted, found, strict=True))

    by_results = gradients[: _entries[ctx.key].count]
    by_input = _input_gradients(by_results, mask, _likes(inputs, ctx.wanted), taken, None if taken else recompute)
    by_tensor = [by_input.get(number) for number, value in enumerate(inputs) if isinstance(value, Tensor)]
    return by_tensor, None, None, None, None, None


row_map_sweep.register_autograd(_backward, setup_context=_setup)
