"""Puts deferred logits into the autograd graph, although gradients go around them.

DDP and FSDP find parameters through the model's outputs and hang their hooks there. So each deferred tensor has a
node that leads to everything it was made from, and whatever uses the tensor depends on that node through a handle,
an empty tensor. The node runs in the backward pass, usually with no gradient at all.
"""

from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import restore, save, without_autocast
from grpo_ops._torch_internals import run_when_ready
from grpo_ops.distributed.wrappers import is_distributed
from grpo_ops.logits.passes.graph import Expression, Structure, flatten
from grpo_ops.logits.passes.rewrite import program_for


def pass_through(tensor: Tensor, node: Any) -> Tensor:
    """A handle for `node`, a wrapper's `PASS_THROUGH_NODES`, which `tensor` came out of."""
    node.set_materialize_grads(False)  # or it would be handed zeros the size of the logits
    return Handle.apply(tensor)


def is_link(node: Any) -> bool:
    """A saved tensor that hooks have detached comes back with its old node."""
    return node.name() == f"{_Link.__name__}Backward"


def link(tensor: Tensor, expression: Expression, handles: list[Tensor]) -> Tensor:
    """Gives `tensor` its node, in place, and returns its handle."""
    structure, inputs = flatten(expression)
    handle = _Link.apply(tensor, structure, len(inputs), *inputs, *handles)[1]
    if handle.grad_fn is not None and is_distributed():
        run_when_ready(handle.grad_fn)  # FSDP's hook gathers the head again, which the op's backward pass may read
    return handle


def link_to_real(tensor: Tensor, real: Tensor) -> Tensor:
    """`link`, for logits that have been materialised."""
    return _RealLink.apply(tensor, real)[1]


def anchor(tensor: Any, handles: list[Tensor]) -> Any:
    """A view of `tensor` whose backward pass also runs the handles' nodes."""
    tracked = isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()
    return _Anchor.apply(tensor, *handles) if tracked and handles else tensor


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, structure: Structure, count: int, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.mark_dirty(tensor)
        save(ctx, [structure, *inputs[:count]])
        return tensor, torch.empty(0, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        found = {}
        if gradient is not None:
            # `Function.apply` and `backward(gradient)` bypass the recorder, and send the full gradient here.
            structure, *inputs = restore(ctx)
            wanted = [number for number in range(len(inputs)) if ctx.needs_input_grad[3 + number]]
            inputs = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
            leaves = [inputs[number].requires_grad_() for number in wanted]
            with without_autocast(leaves[0].device):
                with torch.enable_grad():
                    logits = program_for(structure).run(inputs)
                if logits.requires_grad:
                    gradients = torch.autograd.grad(logits, leaves, gradient.to(logits.device), allow_unused=True)
                    found = dict(zip(wanted, gradients, strict=True))
        return None, None, None, *(found.get(number) for number in range(len(ctx.needs_input_grad) - 3))


class _RealLink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor, torch.empty(0, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *handles: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class Handle(torch.autograd.Function):
    """A handle for the node that somebody else gave to `tensor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> None:
        return None


class Surrogate(torch.autograd.Function):
    """A copy of `values` that sends its gradient to `tensor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
