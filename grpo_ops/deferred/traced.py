"""`defer_logits` inside `torch.compile`, under any backend.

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
from grpo_ops._modes import without_autocast
from grpo_ops._nested import map_nested
from grpo_ops._patches import wrap_current_backend
from grpo_ops.passes import steps
from grpo_ops.passes.graph import Expression, substitute
from grpo_ops.passes.recorder import Logits
from grpo_ops.passes.walk import Walk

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
