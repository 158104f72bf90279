"""Puts deferred logits into the autograd graph, although their gradient is never computed.

An op sends its gradient straight to the hidden states and the head. But DDP and FSDP find parameters by walking the
graph from the model's outputs, and hang their hooks on those outputs. So the logits need a node that leads to all that
they were made from, and that node must run in the backward pass. Three things arrange that:

- The *link* is that node, the `grad_fn` of a deferred tensor. It usually runs with a gradient of None.
- A *handle* is an empty tensor that comes out of the same node. Whatever depends on the handle makes the node run.
- The *anchor* makes a consumer's result depend on the handles of its logits.

    hidden, weight --> op ------------------> anchor --> log-probs    (the gradient flows back this way)
    hidden, weight --> link --> handle -----> anchor                  (and this way carries None)
"""

from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import restore, save, without_autocast
from grpo_ops._torch_internals import run_when_ready
from grpo_ops.distributed.wrappers import is_distributed
from grpo_ops.logits.passes.graph import Expression, Structure
from grpo_ops.logits.passes.rewrite import program_for


def link(tensor: Tensor, expression: Expression, handles: list[Tensor]) -> Tensor:
    """Gives `tensor` a node that leads to the inputs of `expression` and to `handles`. Returns its own handle."""
    structure, inputs = expression.flat
    handle = _Link.apply(tensor, structure, len(inputs), *inputs, *handles)[1]
    if handle.grad_fn is not None and is_distributed():
        run_when_ready(handle.grad_fn)  # FSDP's hook gathers the head again, which the op's backward pass may read
    return handle


def link_to_real(tensor: Tensor, real: Tensor) -> Tensor:
    """Gives `tensor` a node that passes any gradient to `real`, its materialised form. Returns its handle."""
    return _RealLink.apply(tensor, real)[1]


def anchor(tensor: Any, handles: list[Tensor]) -> Any:
    """A view of `tensor` whose backward pass also runs the handles' nodes. Without a gradient, `tensor` itself."""
    tracked = isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()
    return _Anchor.apply(tensor, *handles) if tracked and handles else tensor


def pass_through(tensor: Tensor, node: Any) -> Tensor:
    """Returns a handle for `node`, one of a wrapper's `PASS_THROUGH_NODES`, which `tensor` came out of."""
    node.set_materialize_grads(False)  # or it would be handed zeros the size of the logits
    return _Handle.apply(tensor)


def is_link(node: Any) -> bool:
    """A saved tensor that hooks have detached comes back with its old link as its node."""
    return node.name() == f"{_Link.__name__}Backward"


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, structure: Structure, count: int, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The first `count` of `inputs` are the expression's, and the rest are handles."""
        ctx.mark_dirty(tensor)  # so that this very object gets the node
        save(ctx, [structure, *inputs[:count]])
        return tensor, torch.empty(0, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_gradient = ctx.needs_input_grad[3:]
        found = {}
        if gradient is not None:
            # `Function.apply` and `logits.backward(gradient)` go around the rules, and send a full gradient here.
            # The logits are then computed again, to pass it on.
            structure, *inputs = restore(ctx)
            wanted = [number for number in range(len(inputs)) if needs_gradient[number]]
            inputs = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
            leaves = [inputs[number].requires_grad_() for number in wanted]
            with without_autocast(leaves[0].device):
                with torch.enable_grad():
                    logits = program_for(structure).run(inputs)
                if logits.requires_grad:
                    gradients = torch.autograd.grad(logits, leaves, gradient.to(logits.device), allow_unused=True)
                    found = dict(zip(wanted, gradients, strict=True))
        return None, None, None, *(found.get(number) for number in range(len(needs_gradient)))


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


class _Handle(torch.autograd.Function):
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
