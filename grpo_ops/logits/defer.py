"""Makes deferred logits: `defer_logits` for users who hold hidden states, and its inner forms for `compile`.

Dynamo cannot trace a `DeferredLogits`. So inside `torch.compile`, `defer_logits` gives it an ordinary GEMM, on whose
result every operation means what it always does. The walk of backend.py then rewrites that one graph before the user's
backend gets it, whichever that is. If the graph returns logits, it returns their operands instead, and they are
deferred again outside it:

    @torch.compile
    def forward(x):
        return defer_logits(trunk(x), weight)[:, :-1]  # the graph ends at `trunk(x)`; the caller gets DeferredLogits
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops import _torch_internals as internals
from grpo_ops import _validation as validation
from grpo_ops._modes import gemm_dtype, ordinary_tensors, refuse_forward_mode, without_autocast
from grpo_ops._patches import wrap_current_backend
from grpo_ops._settings import decode, encode
from grpo_ops._torch_internals import without_dynamo
from grpo_ops.distributed.deepspeed import refuse_partitioned
from grpo_ops.distributed.shard import Shard
from grpo_ops.distributed.wrappers import Held, hold, is_dtensor
from grpo_ops.kernels.options import KernelOptions, check_options
from grpo_ops.logits.backend import Walk
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import Expression, Interpreter, Role, add_input, emit, substitute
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
        _rewrite_this_graph()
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

    local_hidden, local_weight, local_bias, shard = dtensor.local_head(hidden, weight, bias)
    local_hidden = local_hidden.to(weight.device)
    if shard and not is_dtensor(hidden):
        dtensor.require_same_hidden(local_hidden, decode(Shard, shard))
    return defer_linear(local_hidden, local_weight, local_bias, options, Reporter(), shard)


def defer_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: str, reporter: Reporter, shard: str = ""
) -> DeferredLogits:
    return _defer_gemm(hidden, weight, bias, gemm_dtype(hidden, weight), shard, options, reporter)


def _defer_gemm(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    shard: str,
    options: str,
    reporter: Reporter | None = None,
) -> DeferredLogits:
    """The deferred form of `steps.linear`, with the same arguments."""
    hidden = _pin_hidden(hidden)
    held = [_hold(tensor) for tensor in (weight, bias) if tensor is not None]
    width = decode(Shard, shard).vocabulary_size if shard else weight.shape[0]
    args = hidden, held[0].values, None if bias is None else held[1].values, dtype, shard, options
    roles = [Role.ROW, *[Role.SHARED] * 5]
    root = Root(hidden, held, width, options, reporter or Reporter())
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
    """Defers a head that only its own code can apply, such as a quantised one: `head(hidden, *parameters)`.

    `constants` are the other tensors that it reads. `sample` is a few rows of its result, for their width and dtype.
    """
    hidden = _pin_hidden(hidden)
    held = [_hold(tensor) for tensor in parameters]
    width = sample.shape[-1]
    roles = [Role.SHARED, Role.ROW, *[Role.SHARED] * (1 + len(parameters))]
    args = head, hidden, options, *(part.values for part in held)
    root = Root(hidden, [*held, *map(Held, constants)], width, options, reporter)
    return from_root(root, steps.opaque_head, roles, args, _like(hidden, width, sample.dtype))


def _hold(parameter: Tensor) -> Held:
    held = hold(parameter)
    return held._replace(values=_pin(held.values))


def _pin(tensor: Tensor) -> Tensor:
    """An alias that stays as the tensor is now, whatever later happens to its `.data` or `requires_grad`."""
    refuse_forward_mode(tensor)  # detaching would drop its tangent
    return torch.ops.aten.alias(tensor) if tensor.requires_grad and torch.is_grad_enabled() else tensor.detach()


def _pin_hidden(hidden: Tensor) -> Tensor:
    if not hidden.is_inference():
        return _pin(hidden)
    with ordinary_tensors():
        return hidden.clone()  # an inference tensor has no version counter to show a later write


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


@internals.run_while_tracing
def _rewrite_this_graph() -> None:
    """Wraps the backend of the graph that Dynamo is building, in which each `steps.linear` is then one node."""
    wrap_current_backend(steps.linear, _RewritingBackend, unless=_RewritingBackend)


@dataclass
class _RewritingBackend:
    backend: Callable[..., Any]
    exports: bool  # then the graph must return what the function does

    def __call__(self, graph_module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        walk = Walk(graph_module, steps.linear, keeps_outputs=self.exports)
        walk.run()
        compiled = self.backend(graph_module, example_inputs)
        if not walk.returned:
            return compiled
        positions, operand_count = list(walk.returned), len(walk.operands)
        remake = Interpreter(_graph_that_defers(list(walk.returned.values()), walk.operands))

        def run(*inputs: Any) -> Sequence[Any]:
            outputs = list(compiled(*inputs))
            kept = len(outputs) - operand_count
            outputs, operands = outputs[:kept], outputs[kept:]
            for position, logits in zip(positions, remake(operands), strict=True):
                outputs.insert(position, logits)
            return outputs

        return run


def _graph_that_defers(returned: list[Logits], operands: list[fx.Node]) -> fx.Graph:
    """A graph from `operands` to the `returned` logits, whose heads are deferred in place of their GEMM.

    Its other steps are those that Dynamo's graph would have run on ordinary logits. Here they are recorded again.
    """
    graph = fx.Graph()
    inputs = {operand: add_input(graph, operand.name, number) for number, operand in enumerate(operands)}
    written: dict[tuple[Expression, bool], fx.Node] = {}  # so that views of the same logits still share them

    def write(value: object, device: torch.device, tracked: bool) -> Any:
        if not isinstance(value, Expression):
            return substitute(value, inputs)
        if (value, tracked) not in written:
            function = _defer_gemm if value.step.function is steps.linear else value.step.function
            args = [write(arg, device, tracked) for arg in value.args]
            written[value, tracked] = emit(graph, _call_as_traced, device, tracked, function, *args)
        return written[value, tracked]

    outputs = []
    for logits in returned:
        device, tracked = logits.device, logits.storage.requires_grad
        node = write(logits.storage.expression, device, tracked)
        for step, args in logits.views:
            node = emit(graph, _call_as_traced, device, tracked, step.function, node, *substitute(args, inputs))
        outputs.append(emit(graph, steps.detach, node) if logits.is_detached else node)
    graph.output(tuple(outputs))
    return graph


def _call_as_traced(device: torch.device, tracked: bool, function: Callable[..., Tensor], *args: Any) -> Tensor:
    """A step already has the dtypes that autocast chose, and the caller's grad mode may not be the traced one."""
    with without_autocast(device), torch.set_grad_enabled(tracked):
        return function(*args)
