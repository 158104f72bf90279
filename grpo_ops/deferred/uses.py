"""Lets `explain` watch each computation on deferred logits."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from grpo_ops.deferred.staleness import Root
from grpo_ops.ops.mapping.run import run_row_map
from grpo_ops.passes.graph import Expression, flatten
from grpo_ops.passes.rewrite import Program, program_for

BUILT = "Built in full"


class Watcher(Protocol):
    def __call__(self, operation: str, root: Root, inputs: Sequence[Any], route: str, work: Callable[[], Any]) -> Any:
        """Runs `work`, which starts from `inputs`."""


watcher: ContextVar[Watcher | None] = ContextVar("grpo_ops_watcher", default=None)


def watched(operation: str, root: Root, expression: Expression, others: Sequence[Any], work: Callable[[], Any]) -> Any:
    """Runs `work`, which computes `expression`, and may also start from `others`."""
    if (watch := watcher.get()) is None:
        return work()
    structure, inputs = flatten(expression)
    return watch(operation, root, [*inputs, *others], _route(program_for(structure)), work)


def _route(program: Program) -> str:
    targets = [node.target for node in program.run.graph.nodes]
    if ops := [
        target.__name__.removesuffix(".default") for target in targets if getattr(target, "namespace", "") == "grpo_ops"
    ]:
        return f"An op: {', '.join(dict.fromkeys(ops))}"
    return f"Chunk by chunk ({program.refusal or 'a few columns'})" if run_row_map in targets else BUILT
