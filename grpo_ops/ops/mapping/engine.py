"""The loops of a row map: each head's GEMM on a large chunk of rows, and the body on blocks that stay in cache.

The body is differentiated one block at a time, in an autograd graph of its own. That gives the gradient of the chunk's
products, which two more GEMMs turn into those of the hidden states and the head. A `SweepStrategy` says when:

    is_one_pass   All of it runs in the forward pass, as if each result's gradient were 1. The caller scales it later.
    kept_rows     The body of the first rows does. Their products' gradient is kept, and its GEMMs run in `backward`.
    neither       `backward` runs the heads and the body again. It also does so for rows that were not kept.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_ops._modes import RandomState, without_autocast
from grpo_ops._torch_internals import above_autograd, saved_tensor_hooks, share_memory
from grpo_ops.kernels.gemms import PHASE_PREFIX, labelled
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.plan import room_for_tiles, workspace_bytes
from grpo_ops.kernels.workspace import even_slices
from grpo_ops.ops.mapping import fusion, user_code
from grpo_ops.ops.mapping.definition import HeadFunction, Results, as_tuple, only_number, shape_of_products
from grpo_ops.ops.mapping.operands import FunctionMultiplier, LinearMultiplier, Operands, Products
from grpo_ops.ops.strategy import RECOMPUTE, SweepStrategy

_CPU_CHUNK, _DEVICE_CHUNK = 256, 4096  # rows. Any more hardly speed a GEMM up.
_CPU_BLOCK = 2**18 + 2**16  # elements, of which a few tensors fit the cache
_FUSED_COPIES = 4  # `RowMap.copies`, once Inductor has fused the body
_FEWEST_TRIAL_ROWS, _MOST_TRIAL_ROWS = 3, 16  # on which a user's function is checked


class KeptGradient(NamedTuple):
    rows: slice
    head: int
    gradient: Tensor  # of that head's products


@dataclass
class Mapped:
    """What the forward pass gives, and what it leaves for the backward pass."""

    results: list[Tensor]  # of the unmasked rows
    container: type  # in which the body returns them
    strategy: SweepStrategy  # `RECOMPUTE` if the body turned out not to allow the one that was asked for
    done: int = 0  # how many of the first rows the backward pass need not compute again
    kept: list[KeptGradient] = field(default_factory=list)
    random_state: RandomState | None = None  # as it was after the rows that are done
    block_rows: int = 0  # a random body draws the same again only on the same blocks


class _Multiplied(NamedTuple):
    """A chunk whose GEMMs have run."""

    rows: slice  # among the unmasked rows, as a block is too
    products: list[Products]  # of each head

    def within(self, block: slice) -> slice:
        return slice(block.start - self.rows.start, block.stop - self.rows.start, block.step)


class Engine:
    """Runs one forward or backward pass, inside `running`. Gradients are added to `operands`."""

    def __init__(self, operands: Operands) -> None:
        row_map, inputs = operands.row_map, operands.inputs
        self._operands, self._map = operands, row_map
        self._device = inputs[0].device
        self._count = len(operands.live)
        self._heads = [
            FunctionMultiplier(head, operands) if isinstance(head, HeadFunction) else LinearMultiplier(head, operands)
            for head in row_map.heads
        ]
        self._budget = workspace_bytes(row_map.settings, inputs[0])
        self._user_function = user_code.function_among(inputs)
        widths = [shape_of_products(head, inputs)[0] for head in row_map.heads]
        widths += [operands.row_shape(number).numel() for number in range(row_map.row_inputs)]
        width = max(1, *widths)
        self._body = fusion.body_for(row_map, self._user_function, self._device, width)

        fitting = self._budget // 4 // (4 * width)  # fp32 rows in a quarter of the workspace
        is_fused = isinstance(self._body, fusion.Fused) and self._body.is_trusted
        rows = fitting // (_FUSED_COPIES if is_fused else row_map.copies)
        self._block_rows = max(1, min(rows, _CPU_BLOCK // width) if inputs[0].is_cpu else rows)
        # Without gradients, the function holds about half as much.
        self._trial_rows = min(max(_FEWEST_TRIAL_ROWS, 2 * fitting // row_map.copies), _MOST_TRIAL_ROWS)

    def forward(self, strategy: SweepStrategy) -> Mapped:
        if self._count == 0:
            results = describe_results(self._operands)
            return Mapped([each[:0] for each in as_tuple(results)], type(results), strategy)
        mapped = Mapped([], Tensor, strategy, block_rows=self._block_rows)
        for rows, keeps in self._forward_chunks(strategy.kept_rows):
            self._forward_chunk(rows, keeps, mapped)
        return mapped

    def _forward_chunk(self, rows: slice, keeps: bool, mapped: Mapped) -> None:
        wants_gradient = mapped.strategy.is_one_pass or (keeps and mapped.strategy.kept_rows > 0)
        if self._user_function is not None and mapped.done == rows.start:
            mapped.random_state = RandomState(self._device)
        chunk, tracked = self._multiply(rows, tracked=wants_gradient, keeps=keeps), wants_gradient
        with labelled(PHASE_PREFIX + "row_function"):
            if self._user_function is not None and rows.start == 0:
                self._refuse_mixed_rows(chunk)
                tracked = tracked and self._has_linear_backward(chunk)
            for block in self._blocks(rows):
                tracked = self._forward_block(chunk, block, mapped, tracked)
        if not tracked:
            if wants_gradient:
                mapped.strategy = RECOMPUTE
            return
        mapped.done = rows.stop
        if keeps:
            mapped.kept += self._gradients_of(chunk)
        else:
            self._differentiate_heads(chunk)

    def _forward_block(self, chunk: _Multiplied, block: slice, mapped: Mapped, tracked: bool) -> bool:
        """Stores the block's results. If `tracked`, it also takes their gradient, and returns whether it could."""
        is_checked = self._user_function is not None and self._user_function.is_tracked
        arguments = self._arguments(chunk, block, tracked)
        with torch.set_grad_enabled(tracked or is_checked):
            returned = self._body(arguments)
        results = as_tuple(returned)
        if any(result.shape[:1] != (block.stop - block.start,) for result in results):
            raise ValueError("A consumer that runs chunk by chunk must give a result for each row: see `declare`")
        if is_checked:
            user_code.refuse_trained_closure(results[0], arguments)
        if not mapped.results:
            # A small tensor for each block would keep the heap from reusing the large ones' memory.
            mapped.results = [each.new_empty((self._count, *each.shape[1:])) for each in results]
            mapped.container = type(returned)
        for whole, result in zip(mapped.results, results, strict=True):
            whole[block] = result
        position = only_number(results) if tracked else None
        if position is not None:
            self._differentiate_body(chunk, block, arguments, results, {position: torch.ones_like(results[position])})
        return position is not None

    def backward(self, mapped: Mapped, upstream: dict[int, Tensor]) -> None:
        """Adds the gradients that the forward pass has not taken. `upstream` has those of `mapped.results`."""
        for rows, number, gradient in mapped.kept:
            (factor,) = upstream.values()
            self._heads[number].differentiate(rows, gradient, factor[rows].flatten().to(gradient.dtype))
        self._block_rows = mapped.block_rows or self._block_rows
        held = sum(each.gradient.untyped_storage().nbytes() for each in mapped.kept)
        with contextlib.nullcontext() if mapped.random_state is None else mapped.random_state.replayed():
            for rows in self._chunks(mapped.done, self._count, held):
                self._backward_chunk(rows, mapped, upstream)

    def _backward_chunk(self, rows: slice, mapped: Mapped, upstream: dict[int, Tensor]) -> None:
        chunk = self._multiply(rows, tracked=True, keeps=False)
        with labelled(PHASE_PREFIX + "row_function"):
            is_checked = self._user_function is not None and bool(mapped.results)  # a traced graph keeps none
            again = torch.empty_like(mapped.results[0][rows]) if is_checked else None
            for block in self._blocks(rows):
                self._backward_block(chunk, block, upstream, again)
            if again is not None:
                user_code.require_same_results(again, mapped.results[0][rows])
        self._differentiate_heads(chunk)

    def _backward_block(
        self, chunk: _Multiplied, block: slice, upstream: dict[int, Tensor], again: Tensor | None
    ) -> None:
        arguments = self._arguments(chunk, block, tracked=True)
        with torch.enable_grad():
            results = as_tuple(self._body(arguments))
        if again is not None:
            again[chunk.within(block)] = results[0]
        own = {position: gradient[block] for position, gradient in upstream.items()}
        self._differentiate_body(chunk, block, arguments, results, own)

    def _forward_chunks(self, most_kept: int) -> Iterator[tuple[slice, bool]]:
        """The rows of each chunk, and whether its gradient is kept."""
        kept = held = 0
        if most_kept:
            row_bytes = sum(head.row_bytes for head in self._heads if head.is_trained)
            # Beside more than half of the workspace, the other rows' GEMMs would be too thin.
            kept = self._count if self._count <= most_kept else min(most_kept, self._budget // 2 // row_bytes)
            held = kept * row_bytes
            yield from ((rows, True) for rows in self._chunks(0, kept, held, are_kept=True))
        yield from ((rows, False) for rows in self._chunks(kept, self._count, held))

    def _chunks(self, start: int, stop: int, held: int, *, are_kept: bool = False) -> list[slice]:
        """Cuts the rows to fit beside `held` bytes. Those already count a trained head's products, if they are kept."""
        row_bytes = sum(head.row_bytes for head in self._heads if not (are_kept and head.is_trained))
        most = self._map.settings.row_tile or (_CPU_CHUNK if self._device.type == "cpu" else _DEVICE_CHUNK)
        most = max(1, min(most, room_for_tiles(self._budget, held) // max(1, row_bytes)))
        return [slice(start + part.start, start + part.stop) for part in even_slices(stop - start, most, multiple=16)]

    def _blocks(self, rows: slice) -> list[slice]:
        parts = even_slices(rows.stop - rows.start, self._block_rows)
        return [slice(rows.start + part.start, rows.start + part.stop) for part in parts]

    def _multiply(self, rows: slice, *, tracked: bool, keeps: bool) -> _Multiplied:
        products = [head.multiply(rows, tracked=tracked, keeps=keeps and head.is_trained) for head in self._heads]
        return _Multiplied(rows, products)

    def _arguments(self, chunk: _Multiplied, block: slice, tracked: bool) -> list[Any]:
        """The body's arguments for one block. If `tracked`, those that need a gradient are new leaves."""
        operands, within = self._operands, chunk.within(block)
        arguments = [
            operands.part(number, block, tracked=tracked) if number in self._map.reads else None
            for number in range(len(operands.inputs))
        ]
        for head, products in zip(self._heads, chunk.products, strict=True):
            arguments.append(products.values[within].detach().requires_grad_(tracked and head.is_trained))
        return arguments

    def _refuse_mixed_rows(self, first: _Multiplied) -> None:
        """Tries rows from all over the chunk: a block may hold only one, and neighbours may be equal, as padding is."""
        count = first.rows.stop
        if count == 1:
            return
        step = -(-count // self._trial_rows)
        arguments = self._arguments(first, slice(0, count, step), tracked=False)
        is_rows = [self._operands.is_rows(number) for number in range(len(self._operands.inputs))]
        user_code.refuse_mixed_rows(self._user_body, arguments, is_rows + [True] * len(self._heads))

    def _has_linear_backward(self, first: _Multiplied) -> bool:
        return user_code.has_linear_backward(self._user_body, self._arguments(first, slice(0, 1), tracked=True))

    def _user_body(self, arguments: Sequence[Any]) -> Tensor:
        """The unfused body, where it ends in a user's function and so has one result."""
        return as_tuple(self._map.body(arguments))[0]

    def _differentiate_body(
        self,
        chunk: _Multiplied,
        block: slice,
        arguments: list[Any],
        results: Sequence[Tensor],
        upstream: dict[int, Tensor],
    ) -> None:
        """Writes the products' gradients to the chunk's buffers, and adds those of other inputs to the operands'."""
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
                _store(chunk.products[number - first_head].gradient[chunk.within(block)], gradient)
            elif gradient is not None:
                self._operands.add_gradient(number, block, gradient)

    def _gradients_of(self, chunk: _Multiplied) -> list[KeptGradient]:
        trained = [number for number, head in enumerate(self._heads) if head.is_trained]
        return [KeptGradient(chunk.rows, number, chunk.products[number].gradient) for number in trained]

    def _differentiate_heads(self, chunk: _Multiplied) -> None:
        for head, products in zip(self._heads, chunk.products, strict=True):
            if head.is_trained:
                head.differentiate(chunk.rows, products.gradient)


@contextlib.contextmanager
def running(device: torch.device) -> Iterator[None]:
    """The modes that the engine needs, and a label that shows it as one op in a profile."""
    with labelled("grpo_ops::map_rows"), without_autocast(device), _own_autograd(), torch.no_grad():
        yield


@contextlib.contextmanager
def _own_autograd() -> Iterator[None]:
    """Lets the body build a graph and use it up at once, even in an op's kernel or under a checkpoint's hooks."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with above_autograd(), contextlib.nullcontext() if saved_tensor_hooks() is None else hooks:
        yield


def describe_results(operands: Operands) -> Results:
    """The body's results for one made-up row, which show their shapes and dtypes."""
    row_map, inputs = operands.row_map, list(operands.inputs)
    function = user_code.function_among(inputs)
    if function is not None and function.is_reduced:
        return inputs[0].new_zeros(1, dtype=accumulator_dtype(inputs[0].dtype))
    for number in range(row_map.row_inputs):
        value = 1 if inputs[number].is_floating_point() else 0  # safe as a divisor, or as an index
        inputs[number] = inputs[number].new_full((1, *operands.row_shape(number)), value)
    shapes = [shape_of_products(head, inputs) for head in row_map.heads]
    with torch.no_grad():
        return row_map.body([*inputs, *(inputs[0].new_ones((1, width), dtype=dtype) for width, dtype in shapes)])


def _overlaps(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(share_memory(tensor, other) for other in others)


def _store(buffer: Tensor, gradient: Tensor | None) -> None:
    if gradient is None:
        buffer.zero_()
    elif buffer.is_cpu and buffer.dtype != torch.float16:  # subnormal numbers slow a CPU's GEMM many times over
        torch.ops.aten.hardshrink.out(gradient, torch.finfo(buffer.dtype).tiny, out=buffer)
    else:
        buffer.copy_(gradient)
