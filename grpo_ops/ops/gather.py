"""`grpo_ops::gather_products`: `linear(hidden, weight, bias)` at `[N, K]` ids, 0 where an id is -1."""

from typing import Any

from torch import Tensor

from grpo_ops.kernels import gather
from grpo_ops.ops.arguments import HEAD, split_head
from grpo_ops.ops.registration import opaque_op, pad_gradients, restore, save


@opaque_op("gather_products", f"({HEAD}, Tensor ids) -> Tensor")
def gather_products(*arguments: Any) -> Tensor:
    head, (ids,) = split_head(arguments)
    head.require_same_rows(ids=ids)
    return gather.gather_products(head.hidden, head.head(), ids)


@gather_products.register_fake
def _(*arguments: Any) -> Tensor:
    head, (ids,) = split_head(arguments)
    return head.hidden.new_empty(ids.shape, dtype=head.accumulator)


@opaque_op(
    "gather_products_backward",
    f"({HEAD}, Tensor ids, Tensor upstream, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
)
def gather_products_backward(*arguments: Any) -> tuple[Tensor, ...]:
    head, (ids, upstream, wanted) = split_head(arguments)
    buffers = tuple(buffer.zero_() for buffer in head.new_gradients(wanted))
    gather.gather_gradients(head.hidden, head.head(), ids, upstream, head.as_gradients(buffers, wanted))
    return buffers


@gather_products_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return split_head(arguments)[0].new_gradients(arguments[-1])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save(ctx, inputs)


def _backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    inputs, wanted = restore(ctx), list(ctx.needs_input_grad[:4])
    return pad_gradients(ctx, [] if upstream is None else gather_products_backward(*inputs, upstream, wanted))


gather_products.register_autograd(_backward, setup_context=_setup)
