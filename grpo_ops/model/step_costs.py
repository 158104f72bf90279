"""`explain` of a whole step: the route, GEMMs and memory of each use of the logits."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from grpo_ops._measure import MIB, Event, cpu_events
from grpo_ops._nested import nested_leaves
from grpo_ops._torch_internals import profiler_is_running
from grpo_ops.deferred import uses
from grpo_ops.deferred.reporting import Collecting, collector, users_line
from grpo_ops.deferred.staleness import Root
from grpo_ops.kernels.phases import tally
from grpo_ops.model.compile import compile, uncompile
from grpo_ops.model.overrides import STATE
from grpo_ops.model.sharing.outcome import Outcome, listening

_LABEL = "grpo_ops use "


@dataclass
class _Use:
    operation: str
    place: str
    route: str
    gemm_flops: int  # of all rows with the head, as the uncompiled model has them
    calls: int = 0
    flops: int = 0
    peak: int = 0

    def line(self) -> str:
        calls, gemms = f" x {self.calls}" * (self.calls > 1), self.flops / max(1, self.gemm_flops)
        cost = f"{gemms:.2f} GEMMs, {self.peak / MIB:,.1f} MiB"
        return f"`{self.operation}`{calls} at {self.place}\n  {self.route}\n  {cost}"


@dataclass(frozen=True, repr=False)
class StepExplanation:
    """Print it."""

    _model: str
    _uses: tuple[_Use, ...]
    _reasons: tuple[str, ...]
    _passes: tuple[Outcome, ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"  {each.describe()}" + f" (x {count})" * (count > 1) for each, count in Counter(self._passes).items()
        ]
        return "\n".join([self._of_logits(), *(["", "Shared prefixes:", *lines] if lines else [])])

    def _of_logits(self) -> str:
        if not self._uses:
            return "\n".join([f"{self._model}: the step does not use deferred logits.", *self._reasons])
        legend = (
            "A GEMM is that of all of a pass's tokens with the head. Plain PyTorch takes 1 for each pass of a model,\n"
            "and in its backward pass 1 more, or 2 with a trainable head. MiB is the most that a use allocates at once."
        )
        parts = [f"{self._model}: uses of the logits", *(use.line() for use in self._uses), *self._reasons, legend]
        return "\n\n".join(parts)


@dataclass
class _Watcher:
    found: dict[tuple[str, str, str], _Use] = field(default_factory=dict)
    claimed: set[Any] = field(default_factory=set)  # autograd nodes
    hooks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __call__(self, operation: str, root: Root, inputs: Sequence[Any], route: str, work: Callable[[], Any]) -> Any:
        frame, _ = users_line()
        key = operation.removesuffix(".default"), f"{frame.f_code.co_filename}:{frame.f_lineno}", route
        use = self.found.setdefault(key, _Use(*key, 2 * root.hidden.numel() * root.width))
        use.calls, label = use.calls + 1, f"{_LABEL}{list(self.found).index(key)}"
        with _charged(use, label):
            result = work()
        self.claimed.update(leaf.grad_fn for leaf in nested_leaves(inputs) if isinstance(leaf, Tensor))
        pending = [leaf.grad_fn for leaf in nested_leaves(result) if isinstance(leaf, Tensor)]
        while pending:
            if (node := pending.pop()) is not None and node not in self.claimed and not hasattr(node, "variable"):
                self.claimed.add(node)
                self._charge_node(node, use, label)
                pending += [parent for parent, _ in node.next_functions]
        return result

    def _charge_node(self, node: Any, use: _Use, label: str) -> None:
        running = self.hooks.enter_context(contextlib.ExitStack())
        self.hooks.enter_context(node.register_prehook(lambda _: running.enter_context(_charged(use, label))))
        self.hooks.enter_context(node.register_hook(lambda *_: running.close()))


@contextlib.contextmanager
def _charged(use: _Use, label: str) -> Iterator[None]:
    before = tally.total
    with record_function(label):
        yield
    use.flops += tally.total - before


def explain_step(model: nn.Module, step: Callable[[], object]) -> StepExplanation:
    if profiler_is_running():
        raise RuntimeError("A profiler is already running; grpo_ops.explain cannot run a step in it")
    watcher, reporter = _Watcher(), Collecting()
    with watcher.hooks as stack:
        if STATE not in vars(model) or not vars(model)[STATE].enabled:
            stack.callback(uncompile, compile(model))
        stack.callback(collector.reset, collector.set(reporter))
        stack.callback(uses.watcher.reset, uses.watcher.set(watcher))
        passes = stack.enter_context(listening())
        events = cpu_events(step)
    found = tuple(watcher.found.values())
    _read_trace(events, found)
    return StepExplanation(type(model).__name__, found, tuple(dict.fromkeys(reporter.reasons)), tuple(passes))


def _read_trace(events: list[Event], found: Sequence[_Use]) -> None:
    """Each use's memory, and the GEMMs of built logits, which are PyTorch's own."""
    use, end, held = None, 0.0, 0
    for event in events:
        name = event.get("name", "")
        if name.startswith(_LABEL) and event["ts"] >= end:
            use, end, held = found[int(name.removeprefix(_LABEL))], event["ts"] + event["dur"], 0
        elif use is None or event["ts"] > end:
            continue
        elif name == "[memory]":
            held += event["args"]["Bytes"]
            use.peak = max(use.peak, held)
        elif name in ("aten::mm", "aten::addmm") and use.route == uses.BUILT:
            left, right = event["args"]["Input Dims"][name == "aten::addmm" :][:2]
            use.flops += 2 * torch.Size(left).numel() * right[1]
