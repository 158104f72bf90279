"""`grpo_ops::gather_products`: `linear(hidden, weight, bias)` at `[N, K]` ids, 0 where an id is -1."""

from torch import Tensor

from grpo_ops.kernels import gather
from grpo_ops.kernels.torch_route import TorchRoute
from grpo_ops.ops.groups import HeadArgs, HeadGradients, wanted_of
from grpo_ops.ops.schema import Derivatives, Trained, opaque_op


@opaque_op
def gather_products(head: HeadArgs, ids: Tensor) -> Tensor:
    head.require_same_rows(ids=ids)
    return gather.gather_products(head.plan(None, None, TorchRoute()), ids)


@gather_products.fake
def _shape(head: HeadArgs, ids: Tensor) -> Tensor:
    return head.hidden.new_empty(ids.shape, dtype=head.accumulator)


@opaque_op
def gather_products_backward(head: HeadArgs, ids: Tensor, upstream: Tensor, wanted: list[bool]) -> HeadGradients:
    buffers, out = head.new_gradients(wanted)
    out.zero_parameters()
    gather.gather_gradients(head.plan(None, None, TorchRoute()), ids, upstream, out)
    return buffers


@gather_products_backward.fake
def _gradient_shapes(head: HeadArgs, wanted: list[bool]) -> HeadGradients:
    return head.new_gradients(wanted)[0]


@gather_products.backward("result")
def _derivatives(head: HeadArgs, ids: Tensor, trained: Trained, by_result: Tensor | None) -> Derivatives:
    return {} if by_result is None else gather_products_backward(head, ids, by_result, wanted_of(trained))._asdict()
