"""The two levels: each head's GEMM on a large chunk, and the body with its gradient on blocks that stay in cache.

Keeps a body's autograd graph apart from the caller's.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import RandomState, without_autocast
from grpo_ops._torch_internals import above_autograd, saved_tensor_hooks, share_memory
from grpo_ops.kernels.gemms import PHASE_PREFIX, labelled
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.plan import room_for_tiles, workspace_bytes
from grpo_ops.kernels.workspace import even_slices
from grpo_ops.ops.mapping import fusion, user_code
from grpo_ops.ops.mapping.definition import LinearHead, Strategy, as_tuple, only_number
from grpo_ops.ops.mapping.operands import LinearMultiplier, Operands, OwnMultiplier, shape_of_products

_CPU_CHUNK, _DEVICE_CHUNK = 256, 4096  # rows. Any more hardly speed a GEMM up.
_CPU_BLOCK = 2**18 + 2**16  # elements, of which a few tensors fit the cache
_FUSED_COPIES = 4
_FEWEST_TRIAL_ROWS, _MOST_TRIAL_ROWS = 3, 16


@dataclass
class Mapped:
    """What the forward pass leaves."""

    results: list[Tensor]  # of the unmasked rows
    container: type  # in which the body returns them
    strategy: Strategy
    done: int = 0  # the first rows, which the backward pass need not compute again
    kept: list[tuple[slice, int, Tensor]] = field(default_factory=list)  # rows, a head, and its products' gradient
    random_state: RandomState | None = None  # before the other rows
    block_rows: int = 0  # on which those rows' draws depend


class Engine:
    def __init__(self, operands: Operands) -> None:
        self._operands, self._map, inputs = operands, operands.row_map, operands.inputs
        self._device, self._count = inputs[0].device, len(operands.live)
        self._heads = [
            LinearMultiplier(head, operands) if isinstance(head, LinearHead) else OwnMultiplier(head, operands)
            for head in self._map.heads
        ]
        self._budget = workspace_bytes(self._map.settings, inputs[0])
        self._user_function = user_code.function_among(inputs)
        width = max(
            [shape_of_products(head, inputs)[0] for head in self._map.heads]
            + [inputs[number].shape[len(operands.leading) :].numel() for number in range(self._map.row_inputs)]
        )
        self._body = fusion.body_for(self._map, self._user_function, self._device, width)
        copies = _FUSED_COPIES if isinstance(self._body, fusion.Fused) and self._body.is_trusted else self._map.copies
        fitting = self._budget // 4 // (4 * max(1, width))
        rows = fitting // copies
        # Without gradients, the function holds about half as much.
        self._trial_rows = min(max(_FEWEST_TRIAL_ROWS, 2 * fitting // self._map.copies), _MOST_TRIAL_ROWS)
        self._block_rows = max(1, min(rows, _CPU_BLOCK // max(1, width)) if inputs[0].is_cpu else rows)

    def forward(self, strategy: Strategy, most_kept: int = 0) -> Mapped:
        if self._count == 0:
            results = describe_results(self._operands)
            return Mapped([each[:0] for each in as_tuple(results)], type(results), strategy)
        mapped = Mapped([], Tensor, strategy, block_rows=self._block_rows)
        is_checked = self._user_function is not None and self._user_function.is_tracked
        for chunk, keeps in self._forward_chunks(most_kept):
            tracked = mapped.strategy is Strategy.AHEAD or (mapped.strategy is Strategy.KEEP and keeps)
            if self._user_function is not None and mapped.done == chunk.start:
                mapped.random_state = RandomState(self._device)
            buffers = [head.multiply(chunk, tracked=tracked, keeps=keeps and head.is_trained) for head in self._heads]
            with labelled(PHASE_PREFIX + "row_function"):
                if self._user_function is not None and chunk.start == 0:
                    self._refuse_mixed_rows(chunk, buffers)
                    if tracked and not self._has_linear_backward(chunk, buffers):
                        tracked, mapped.strategy = False, Strategy.RECOMPUTE
                for block in self._blocks(chunk):
                    arguments = self._arguments(chunk, block, buffers, tracked)
                    with torch.set_grad_enabled(tracked or is_checked):
                        returned = self._call(arguments, block.stop - block.start)
                    results, mapped.container = as_tuple(returned), type(returned)
                    if is_checked:
                        user_code.refuse_trained_closure(results[0], arguments)
                    # Once: a small tensor for each block would keep the heap from reusing the large ones' memory.
                    mapped.results = mapped.results or [
                        each.new_empty((self._count, *each.shape[1:])) for each in results
                    ]
                    for whole, result in zip(mapped.results, results, strict=True):
                        whole[block] = result
                    if tracked and (position := only_number(results)) is not None:
                        upstream = {position: torch.ones_like(results[position])}
                        self._differentiate_block(chunk, block, buffers, arguments, results, upstream)
                    elif tracked:
                        tracked, mapped.strategy = False, Strategy.RECOMPUTE
            if tracked:
                mapped.done = chunk.stop
                self._finish_chunk(chunk, buffers, mapped.kept if keeps else None)
            del buffers, arguments, returned, results  # or two chunks would be alive at once
        return mapped

    def backward(self, mapped: Mapped, upstream: dict[int, Tensor]) -> None:
        """Adds the gradients that the forward pass has left. `upstream` has those of the unmasked rows' results."""
        for rows, number, gradient in mapped.kept:
            (factor,) = upstream.values()
            self._heads[number].differentiate(rows, gradient, factor[rows].flatten().to(gradient.dtype))
        self._block_rows = mapped.block_rows or self._block_rows
        held = sum(gradient.untyped_storage().nbytes() for _, _, gradient in mapped.kept)
        with contextlib.nullcontext() if mapped.random_state is None else mapped.random_state.replayed():
            for chunk in self._chunks(mapped.done, self._count, held):
                buffers = [head.multiply(chunk, tracked=True, keeps=False) for head in self._heads]
                with labelled(PHASE_PREFIX + "row_function"):
                    self._differentiate_again(chunk, buffers, mapped, upstream)
                self._finish_chunk(chunk, buffers, None)
                del buffers

    def _differentiate_again(self, chunk: slice, buffers: Any, mapped: Mapped, upstream: dict[int, Tensor]) -> None:
        again = torch.empty_like(mapped.results[0][chunk]) if self._user_function is not None else None
        for block in self._blocks(chunk):
            arguments = self._arguments(chunk, block, buffers, True)
            with torch.enable_grad():
                results = as_tuple(self._body(arguments))
            if again is not None:
                again[_within(chunk, block)] = results[0]
            own = {position: gradient[block] for position, gradient in upstream.items()}
            self._differentiate_block(chunk, block, buffers, arguments, results, own)
        if again is not None:
            user_code.require_same_results(again, mapped.results[0][chunk])

    def _forward_chunks(self, most_kept: int) -> Iterator[tuple[slice, bool]]:
        """Each, and whether it is kept."""
        kept = held = 0
        if most_kept:
            row_bytes = sum(head.row_bytes for head in self._heads if head.is_trained)
            # Beside more than half of the workspace, the other rows' GEMMs would be too thin.
            kept = self._count if self._count <= most_kept else min(most_kept, self._budget // 2 // row_bytes)
            held = kept * row_bytes
            yield from ((chunk, True) for chunk in self._chunks(0, kept, held, own_buffers=True))
        yield from ((chunk, False) for chunk in self._chunks(kept, self._count, held))

    def _chunks(self, start: int, stop: int, held: int, *, own_buffers: bool = False) -> list[slice]:
        row_bytes = sum(head.row_bytes for head in self._heads if not (own_buffers and head.is_trained))
        most = self._map.settings.row_tile or (_CPU_CHUNK if self._device.type == "cpu" else _DEVICE_CHUNK)
        most = max(1, min(most, room_for_tiles(self._budget, held) // max(1, row_bytes)))
        return [slice(start + part.start, start + part.stop) for part in even_slices(stop - start, most, multiple=16)]

    def _blocks(self, chunk: slice) -> list[slice]:
        parts = even_slices(chunk.stop - chunk.start, self._block_rows)
        return [slice(chunk.start + part.start, chunk.start + part.stop) for part in parts]

    def _arguments(self, chunk: slice, block: slice, buffers: Any, tracked: bool) -> list[Any]:
        operands, within = self._operands, _within(chunk, block)
        arguments = [
            operands.part(number, block, tracked=tracked) if number in self._map.reads else None
            for number in range(len(operands.inputs))
        ]
        for head, (products, _) in zip(self._heads, buffers, strict=True):
            arguments.append(products[within].detach().requires_grad_(tracked and head.is_trained))
        return arguments

    def _call(self, arguments: list[Any], count: int) -> Any:
        returned = self._body(arguments)
        if any(result.shape[:1] != (count,) for result in as_tuple(returned)):
            raise ValueError("A consumer that runs chunk by chunk must give a result for each row: see `declare`")
        return returned

    def _refuse_mixed_rows(self, chunk: slice, buffers: Any) -> None:
        """A block may hold only one row, and neighbours may be equal, as padding is."""
        if chunk.stop == 1:
            return
        step = -(-chunk.stop // self._trial_rows)
        arguments = self._arguments(chunk, slice(0, chunk.stop, step), buffers, False)
        is_rows = [self._operands.is_rows(number) for number in range(len(self._operands.inputs))]
        user_code.refuse_mixed_rows(self._map.body, arguments, is_rows + [True] * len(self._heads))

    def _has_linear_backward(self, chunk: slice, buffers: Any) -> bool:
        return user_code.has_linear_backward(self._map.body, self._arguments(chunk, slice(0, 1), buffers, True))

    def _differentiate_block(
        self,
        chunk: slice,
        block: slice,
        buffers: Any,
        arguments: list[Any],
        results: Sequence[Tensor],
        upstream: dict[int, Tensor],
    ) -> None:
        """The products' gradients go to their buffers."""
        leaves = {number: each for number, each in enumerate(arguments) if getattr(each, "requires_grad", False)}
        used = [position for position in upstream if results[position].requires_grad]
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if used and leaves:
            outputs, gradients = [results[each] for each in used], [upstream[each] for each in used]
            found = torch.autograd.grad(outputs, list(leaves.values()), gradients, allow_unused=True)
        first_head = len(self._operands.inputs)
        products = [arguments[number] for number in leaves if number >= first_head]
        # A function's own backward may return the very products that are about to be replaced.
        found = [each.clone() if each is not None and _overlaps(each, products) else each for each in found]
        for number, gradient in zip(leaves, found, strict=True):
            if number >= first_head:
                _store(buffers[number - first_head][1][_within(chunk, block)], gradient)
            elif gradient is not None:
                self._operands.add_gradient(number, block, gradient)

    def _finish_chunk(self, chunk: slice, buffers: Any, kept: list[tuple[slice, int, Tensor]] | None) -> None:
        for number, (head, (_, gradient)) in enumerate(zip(self._heads, buffers, strict=True)):
            if not head.is_trained:
                continue
            if kept is None:
                head.differentiate(chunk, gradient)
            else:
                kept.append((chunk, number, gradient))


@contextlib.contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Around the engine, so that a trace shows it as an op."""
    with labelled("grpo_ops::map_rows"), without_autocast(device), own_autograd(), torch.no_grad():
        yield


def describe_results(operands: Operands) -> Any:
    """The body's result for one made-up row."""
    row_map, inputs = operands.row_map, list(operands.inputs)
    if (function := user_code.function_among(inputs)) is not None and function.is_reduced:
        return inputs[0].new_zeros(1, dtype=accumulator_dtype(inputs[0].dtype))
    for number in range(row_map.row_inputs):
        inputs[number] = inputs[number].new_full(
            (1, *inputs[number].shape[len(operands.leading) :]), inputs[number].is_floating_point()
        )
    shapes = [shape_of_products(head, inputs) for head in row_map.heads]
    with torch.no_grad():
        return row_map.body([*inputs, *(inputs[0].new_ones((1, width), dtype=dtype) for width, dtype in shapes)])


def _within(chunk: slice, block: slice) -> slice:
    return slice(block.start - chunk.start, block.stop - chunk.start, block.step)


def _overlaps(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(share_memory(tensor, other) for other in others)


def _store(buffer: Tensor, gradient: Tensor | None) -> None:
    if gradient is None:
        buffer.zero_()
    elif buffer.is_cpu and buffer.dtype != torch.float16:  # subnormal numbers slow a CPU's GEMM many times over
        torch.ops.aten.hardshrink.out(gradient, torch.finfo(buffer.dtype).tiny, out=buffer)
    else:
        buffer.copy_(gradient)


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """For graphs that are made and used up within the block, even in an op's kernel or in a checkpoint."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with above_autograd(), contextlib.nullcontext() if saved_tensor_hooks() is None else hooks:
        yield
