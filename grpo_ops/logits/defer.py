"""`defer_logits`, for trainers that hold hidden states.

`defer_logits` inside `torch.compile`, under any backend.

Dynamo sees an ordinary GEMM, so every operation on its result means what it always does. The pass then runs on that
graph before the user's backend, and logits that leave the graph are made afresh as `DeferredLogits`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops import _torch_internals as internals
from grpo_ops import _validation as validation
from grpo_ops._modes import gemm_dtype, ordinary_tensors, refuse_forward_mode, without_autocast
from grpo_ops._nested import map_nested
from grpo_ops._patches import wrap_current_backend
from grpo_ops._settings import decode, encode
from grpo_ops._torch_internals import without_dynamo
from grpo_ops.distributed.deepspeed import refuse_partitioned
from grpo_ops.distributed.shard import Shard
from grpo_ops.distributed.wrappers import Held, hold, is_dtensor
from grpo_ops.kernels.options import KernelOptions, check_options
from grpo_ops.logits.backend import Walk
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import Expression, Role, substitute
from grpo_ops.logits.recorder import Logits
from grpo_ops.logits.reporting import Reporter
from grpo_ops.logits.root import Root
from grpo_ops.logits.tensor import DeferredLogits, from_root


def defer_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    options: KernelOptions | None = None,
) -> Tensor:
    """Deferred `z = scale * linear(hidden, weight, bias)`, then `softcap * tanh(z / softcap)`.

    `hidden` is `[..., H]`, `weight` `[V, H]` and `bias` `[V]`. The GEMM runs in the autocast dtype if autocast is
    on now, else in the dtype that `hidden` and `weight` promote to. `weight` and `bias` may be DTensors that are
    split over the vocabulary, if every rank of their group passes the same `hidden`.
    """
    _check(hidden, weight, bias)
    validation.require_number("scale", scale, positive=False)
    if softcap is not None:
        validation.require_number("softcap", softcap, positive=True)
    check_options(options)
    logits: Tensor
    if any(hasattr(tensor, "placements") for tensor in (hidden, weight, bias)):
        logits = _defer_distributed(hidden, weight, bias, encode(options))
    elif torch.compiler.is_dynamo_compiling():
        rewrite_this_graph(_defer_step)
        logits = steps.linear(hidden.to(weight.device), weight, bias, gemm_dtype(hidden, weight), "", encode(options))
    else:
        logits = defer_linear(hidden.to(weight.device), weight, bias, encode(options), Reporter())
    if scale != 1:
        logits = logits * float(scale)
    if softcap is not None:
        logits = torch.tanh(logits / float(softcap)) * float(softcap)
    return logits if logits.device == hidden.device else logits.to(hidden.device)


@without_dynamo
def _defer_distributed(hidden: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> DeferredLogits:
    from grpo_ops.distributed import dtensor

    head = dtensor.local_head(hidden, weight, bias)
    if head.shard and not is_dtensor(hidden):
        dtensor.require_same_hidden(head)
    return defer_linear(head.hidden.to(weight.device), head.weight, head.bias, options, Reporter(), head.shard)


def defer_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: str, reporter: Reporter, shard: str = ""
) -> DeferredLogits:
    return _defer_step(hidden, weight, bias, gemm_dtype(hidden, weight), shard, options, reporter)


def _defer_step(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    shard: str,
    options: str,
    reporter: Reporter | None = None,
) -> DeferredLogits:
    hidden, reporter = _pin_hidden(hidden), reporter or Reporter()
    held = [_hold(tensor) for tensor in (weight, bias) if tensor is not None]
    width = decode(Shard, shard).vocabulary_size if shard else weight.shape[0]
    args = hidden, held[0].values, None if bias is None else held[1].values, dtype, shard, options
    roles = [Role.ROW, *[Role.SHARED] * 5]
    root = Root(hidden, held, width, options, reporter)
    return from_root(root, steps.linear, roles, args, _like(hidden, width, dtype))


def defer_opaque(
    head: Callable[..., Tensor],
    hidden: Tensor,
    parameters: Sequence[Tensor],
    constants: Sequence[Tensor],
    sample: Tensor,
    options: str,
    reporter: Reporter,
) -> DeferredLogits:
    """Defers `head(hidden, *parameters)`, which also reads `constants`, and of which `sample` is any few rows."""
    hidden, held, width = _pin_hidden(hidden), [_hold(tensor) for tensor in parameters], sample.shape[-1]
    roles = [Role.SHARED, Role.ROW, *[Role.SHARED] * (1 + len(parameters))]
    args, like = (head, hidden, options, *(part.values for part in held)), _like(hidden, width, sample.dtype)
    root = Root(hidden, [*held, *map(Held, constants)], width, options, reporter)
    return from_root(root, steps.opaque_head, roles, args, like)


def _hold(parameter: Tensor) -> Held:
    held = hold(parameter)
    return held._replace(values=_pin(held.values))


def _pin(tensor: Tensor) -> Tensor:
    """The tensor as it is now, whatever later happens to its `.data` or `requires_grad`."""
    refuse_forward_mode(tensor)  # detaching would drop its tangent
    return torch.ops.aten.alias(tensor) if tensor.requires_grad and torch.is_grad_enabled() else tensor.detach()


def _pin_hidden(hidden: Tensor) -> Tensor:
    if not hidden.is_inference():
        return _pin(hidden)
    with ordinary_tensors():
        return hidden.clone()  # no version would tell of a write to the original


def _like(hidden: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return torch.empty((*hidden.shape[:-1], width), dtype=dtype, device="meta")


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    validation.require_tensor("hidden", hidden, validation.FLOAT_DTYPES)
    validation.require_tensor("weight", weight, validation.FLOAT_DTYPES)
    refuse_partitioned(weight)
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected [vocabulary, hidden size]")
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}; expected [..., {weight.shape[1]}] "
            f"for weight {tuple(weight.shape)}"
        )
    if bias is not None:
        validation.require_tensor("bias", bias, validation.FLOAT_DTYPES)
        validation.require_shape("bias", bias, weight.shape[:1], "one entry per row of weight")
        if bias.device != weight.device:
            raise ValueError(f"bias is on {bias.device}; expected the device of weight, {weight.device}")


Defer = Callable[..., Tensor]  # takes the arguments of `steps.linear`


@internals.run_while_tracing
def rewrite_this_graph(defer: Defer) -> None:
    """After this, a call of `steps.linear` is one node of the graph that Dynamo is building, and marks a head."""
    wrap_current_backend(steps.linear, functools.partial(_Rewriting, defer=defer), unless=_Rewriting)


@dataclass
class _Rewriting:
    backend: Callable[..., Any]
    exports: bool  # then the graph must return what the function does
    defer: Defer

    def __call__(self, graph_module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        walk = Walk(graph_module, steps.linear, keeps_outputs=self.exports)
        walk.run()
        compiled, returned, operands = self.backend(graph_module, example_inputs), walk.returned, walk.operands
        if not returned:
            return compiled

        def run(*inputs: Any) -> Sequence[Any]:
            outputs = list(compiled(*inputs))
            kept = len(outputs) - len(operands)
            remake = _Remake(self.defer, dict(zip(operands, outputs[kept:], strict=True)))
            del outputs[kept:]
            for position, logits in returned.items():
                outputs.insert(position, remake.tensor(logits))
            return outputs

        return run


class _Remake:
    """Does to deferred logits what the graph would have done to ordinary ones."""

    def __init__(self, defer: Defer, operands: dict[fx.Node, Any]) -> None:
        self._defer, self._operands = defer, operands
        self._made: dict[tuple[Any, bool], Tensor] = {}

    def tensor(self, logits: Logits) -> Tensor:
        with without_autocast(logits.device), torch.set_grad_enabled(logits.storage.requires_grad):
            tensor = self._run(logits.storage.expression)
            for step, args in logits.views:
                tensor = step.function(tensor, *substitute(args, self._operands))
        return tensor.detach() if logits.cut else tensor

    def _run(self, value: Any) -> Any:
        if not isinstance(value, Expression):
            return substitute(value, self._operands)
        if (key := (value, torch.is_grad_enabled())) not in self._made:
            function = self._defer if value.step.function is steps.linear else value.step.function
            self._made[key] = function(*map_nested(value.args, self._run))
        return self._made[key]
