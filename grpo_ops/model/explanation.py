"""`explain`, which reports what becomes of a model's logits and of its shared prefixes.

Deferring and sharing change no results, so a user cannot otherwise see whether they work. There are two reports:

    print(explain(model))        # an `Explanation`
    print(explain(model, step))  # a `StepExplanation`

The first runs one forward pass, and shows the graph of its logits before and after the FX pass. The second runs the
user's own step under the profiler, and charges its GEMMs and memory to each line that uses the logits.
"""

import contextlib
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import Node
from torch.profiler import record_function

from grpo_ops._heads import head_or_tied
from grpo_ops._measure import MIB, Event, cpu_events
from grpo_ops._nested import nested_leaves
from grpo_ops._torch_internals import profiler_is_running
from grpo_ops.kernels.gemms import tally
from grpo_ops.logits import eager
from grpo_ops.logits.passes.graph import Expression, Interpreter, Kind, Role, Step, to_graph
from grpo_ops.logits.passes.rewrite import Program, rewrite
from grpo_ops.logits.recorder import Logits
from grpo_ops.logits.reporting import Collecting, collector, users_line
from grpo_ops.logits.root import Root
from grpo_ops.logits.state import is_plainly_deferred, recorded
from grpo_ops.model.compile import compile, language_model, uncompile
from grpo_ops.model.interception import ForwardPass, intercepting
from grpo_ops.model.overrides import STATE, request_for, state_within
from grpo_ops.ops import public
from grpo_ops.ops.mapping.definition import RowMap
from grpo_ops.sharing.call import takes
from grpo_ops.sharing.running import TURNED_OFF, Outcome, listening, plans
from grpo_ops.sharing.sharer import Sharer
from grpo_ops.sharing.trunk import base_model_of

_DENSE_COPIES = 3  # the logits, their log-softmax and one gradient are alive together, at the least
_LABEL = "grpo_ops use "  # and the use's number, in the profiler's trace


def explain(model: nn.Module, step: Any = None, **inputs: Any) -> "Explanation | StepExplanation":
    """Reports what becomes of a model's logits and of shared prefixes. The model need not be compiled.

    With `step`, a function without arguments that runs the model, the loss and the backward pass, it runs that once,
    and lists each use of the logits with its op, GEMMs and memory. Otherwise it runs `model(**inputs)`, by default on
    a few token ids, and shows what `selective_log_softmax` would do with the logits.
    """
    if callable(step):
        if inputs:
            raise ValueError(f"step is given with {', '.join(inputs)}; expected either a step or the model's inputs")
        return explain_step(language_model(model), step)
    return explain_forward(model, inputs if step is None else inputs | {"step": step})  # an input of that name


@dataclass(frozen=True, repr=False)
class Explanation:
    """The report on one forward pass. Print it."""

    _model: str
    _shape: tuple[int, ...]
    _dtype: torch.dtype
    _hidden_size: int
    _before: fx.Graph | None  # None if the logits were materialised
    _after: Program | None
    _materialised_because: tuple[str, ...]
    _sharing: str = ""

    @property
    def _steps(self) -> list[str]:
        """The names of the steps between the first GEMM and the consumer."""
        assert self._before is not None
        return [node.meta["step"].name for node in self._before.nodes if node.op == "call_function"][1:-1]

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self._of_logits(), self._sharing]))

    def _of_logits(self) -> str:
        title = f"{self._model}: logits {list(self._shape)}, {str(self._dtype).removeprefix('torch.')}"
        if self._before is None or self._after is None:
            reasons = self._materialised_because or ("The forward pass computes them without calling its head.",)
            return "\n".join(
                [title, "", "Not deferred: the logits are built in full, and no memory is saved.", *reasons]
            )
        if self._after.refusal is None:
            verdict = f"Folded: {', '.join(['linear', *self._steps])}\nNot folded: nothing"
        else:
            verdict = (
                f"Folded: nothing\nNot folded: {self._after.refusal}\n"
                "The graph runs chunk by chunk instead, which is slower but keeps memory bounded."
            )
        before, after = (textwrap.indent(format_graph(graph), "  ") for graph in (self._before, self._after.run.graph))
        return f"{title}\n\nBefore the pass:\n{before}\n\nAfter the pass:\n{after}\n\n{verdict}\n\n{self._memory()}"

    def _memory(self) -> str:
        rows = math.prod(self._shape[:-1])
        logits = rows * self._shape[-1] * self._dtype.itemsize
        return (
            f"Memory, calculated for {rows:,} tokens:\n"
            f"  the logits, never built: {_size(logits)}\n"
            f"  saved in a training step: {_size(_DENSE_COPIES * logits)} or more, less a bounded workspace\n"
            f"  the hidden states, kept instead: {_size(rows * self._hidden_size * self._dtype.itemsize)}"
        )


def explain_forward(model: nn.Module, inputs: dict[str, Any]) -> Explanation:
    target = language_model(model)
    head = head_or_tied(target)
    assert head is not None
    base, state = base_model_of(target), state_within(target)
    is_given = bool(inputs)
    if not is_given:
        inputs = {"input_ids": torch.zeros((2, 8), dtype=torch.long, device=next(target.parameters()).device)}
        inputs |= {"use_cache": False} if takes(base, "use_cache") else {}
    reporter = Collecting()
    options = vars(target)[STATE].options if STATE in vars(target) else ""
    setting = None if state is None else state.share_prefixes
    sharer = Sharer(replace(request_for(base, state, inputs), is_strict=False, warns=False))
    devices = list({parameter.device.index for parameter in target.parameters() if parameter.is_cuda})
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices),
        intercepting(ForwardPass(target, head, options, reporter, decodes=False)),
        listening() as outcomes,
        contextlib.nullcontext() if setting is False else sharer.installed(),
    ):
        output = target(**inputs)
    logits = _logits_in(output)
    where = " in completion_forward, the TRL drop-in, or with share_prefixes=True" if setting is None else ""
    found = [TURNED_OFF] if setting is False else outcomes
    sharing = "\n".join(f"Shared prefixes{where}:\n  {each.describe(counted=is_given)}" for each in found)
    report = Explanation(
        type(target).__name__, tuple(logits.shape), logits.dtype, 0, None, None, tuple(reporter.reasons), sharing
    )
    if not is_plainly_deferred(logits):
        return report
    value = recorded(logits)[0]
    graph = _scoring_graph(value)
    return replace(report, _hidden_size=value.hidden_size, _before=graph, _after=rewrite(graph))


def with_batch(report: Explanation, leading_shape: tuple[int, ...]) -> Explanation:
    """The report for a batch of another shape. Its graphs do not depend on the batch, so a small one can stand in."""
    return replace(report, _shape=(*leading_shape, report._shape[-1]))


def _logits_in(output: object) -> Tensor:
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    if isinstance(logits, (tuple, list)):
        logits = next((part for part in logits if isinstance(part, Tensor) and part.ndim > 1), None)
    if not isinstance(logits, Tensor):
        raise ValueError(f"model returned a {type(output).__name__}; expected logits, or an output that holds them")
    return logits


def _scoring_graph(logits: Logits) -> fx.Graph:
    """The graph of `selective_log_softmax` on these logits."""
    step = Step(public.selective_log_softmax.overload, Kind.CONSUMER, (Role.LOGITS, *[Role.ROW] * 4, Role.SHARED), None)
    args = logits.expression(), torch.empty(0), torch.empty(0), None, None, False
    structure, inputs = Expression(step, args, False, 0).flat
    return to_graph(structure, inputs)


def format_graph(graph: fx.Graph) -> str:
    lines = []
    for node in graph.nodes:
        if node.op == "call_function":
            lines.append(f"{node.name} = {describe_target(node)}({', '.join(map(describe_argument, node.args))})")
            bodies = [arg.body.graph for arg in node.args if isinstance(getattr(arg, "body", None), Interpreter)]
            lines += [textwrap.indent(format_graph(body), "    | ") for body in bodies]
    return "\n".join(lines)


def describe_target(node: fx.Node) -> str:
    target: Any = node.target
    namespace = "grpo_ops::" if getattr(target, "namespace", None) == "grpo_ops" else ""
    return namespace + target.__name__.removesuffix(".default")


def describe_argument(value: object) -> str:
    if isinstance(value, RowMap):
        return "<below>"
    if isinstance(value, slice):
        bounds = value.start, value.stop, *([] if value.step is None else [value.step])
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(value, (tuple, list)):
        return f"[{', '.join(map(describe_argument, value))}]"
    if isinstance(value, Tensor):
        return f"<tensor {list(value.shape)}>"
    return f"{value:.6g}" if isinstance(value, float) else repr(value).removeprefix("torch.")


def _size(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1024:.1f} KiB"


@dataclass
class _Use:
    """The calls of one operation on the logits from one line of the user's code, and what they cost."""

    operation: str
    place: str
    route: str
    gemm_flops: int  # of all rows with the head, as the uncompiled model has them
    calls: int = 0
    flops: int = 0
    peak: int = 0

    def line(self) -> str:
        calls = f" x {self.calls}" if self.calls > 1 else ""
        gemms = self.flops / max(1, self.gemm_flops)
        cost = f"{gemms:.2f} GEMMs, {self.peak / MIB:,.1f} MiB"
        return f"`{self.operation}`{calls} at {self.place}\n  {self.route}\n  {cost}"


@dataclass(frozen=True, repr=False)
class StepExplanation:
    """The report on a whole step. Print it."""

    _model: str
    _uses: tuple[_Use, ...]
    _reasons: tuple[str, ...]
    _passes: tuple[Outcome, ...] = ()
    _plans: tuple[object, ...] = ()

    def __repr__(self) -> str:
        lines = [self._of_logits()]
        if self._passes:
            lines += ["", "Shared prefixes:"]
        # A plan has many passes, and counts their tokens itself.
        for outcome, count in Counter(each.describe(counted=not self._plans) for each in self._passes).items():
            lines.append(f"  {outcome} (x {count})" if count > 1 else f"  {outcome}")
        return "\n\n".join(["\n".join(lines), *map(str, self._plans)])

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
    """Runs each use of deferred logits, and charges it with that work and with the backward pass of what it returns."""

    found: dict[tuple[str, str, str], _Use] = field(default_factory=dict)
    claimed: set[Node | None] = field(default_factory=set)  # those that are an earlier use's, or the model's
    hooks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __call__(self, operation: str, root: Root, inputs: Sequence[Any], route: str, work: Callable[[], Any]) -> Any:
        frame, _ = users_line()
        key = operation.removesuffix(".default"), f"{frame.f_code.co_filename}:{frame.f_lineno}", route
        use = self.found.setdefault(key, _Use(*key, 2 * root.hidden.numel() * root.width))
        use.calls += 1
        label = f"{_LABEL}{list(self.found).index(key)}"
        with _charged(use, label):
            result = work()
        self.claimed.update(leaf.grad_fn for leaf in nested_leaves(inputs) if isinstance(leaf, Tensor))
        pending = [leaf.grad_fn for leaf in nested_leaves(result) if isinstance(leaf, Tensor)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self.claimed and not hasattr(node, "variable"):  # a leaf has that
                self.claimed.add(node)
                self._charge_node(node, use, label)
                pending += [parent for parent, _ in node.next_functions]
        return result

    def _charge_node(self, node: Node, use: _Use, label: str) -> None:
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
        stack.callback(eager.watcher.reset, eager.watcher.set(watcher))
        passes = stack.enter_context(listening())
        planned = stack.enter_context(plans.listening())
        events = cpu_events(step)
    found = tuple(watcher.found.values())
    _read_trace(events, found)
    reasons = tuple(dict.fromkeys(reporter.reasons))
    return StepExplanation(type(model).__name__, found, reasons, tuple(passes), tuple(planned))


def _read_trace(events: list[Event], found: Sequence[_Use]) -> None:
    """Adds each use's peak memory from the trace, and the GEMMs of built logits, which our own tally does not see."""
    use, end, held = None, 0.0, 0
    for event in events:
        name = event.get("name", "")
        if name.startswith(_LABEL) and event["ts"] >= end:
            use = found[int(name.removeprefix(_LABEL))]
            end, held = event["ts"] + event["dur"], 0
        elif use is None or event["ts"] > end:
            continue
        elif name == "[memory]":
            held += event["args"]["Bytes"]
            use.peak = max(use.peak, held)
        elif name in ("aten::mm", "aten::addmm") and use.route == eager.BUILT:
            shapes = event["args"]["Input Dims"]
            left, right = shapes[1:3] if name == "aten::addmm" else shapes[:2]
            use.flops += 2 * torch.Size(left).numel() * right[1]
