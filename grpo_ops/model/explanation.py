"""`explain`: what the pass makes of a model."""

import contextlib
import math
import textwrap
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from grpo_ops.deferred.reporting import Collecting
from grpo_ops.deferred.state import is_plainly_deferred, recorded
from grpo_ops.model.compile import language_model
from grpo_ops.model.interception import ForwardPass, intercepting
from grpo_ops.model.overrides import STATE, request_for, state_within
from grpo_ops.model.sharing.call import takes
from grpo_ops.model.sharing.outcome import TURNED_OFF, listening
from grpo_ops.model.sharing.sharer import Sharer
from grpo_ops.model.sharing.trunk import base_model_of
from grpo_ops.model.step_costs import StepExplanation, explain_step
from grpo_ops.model.tied import head_or_tied
from grpo_ops.ops import public
from grpo_ops.ops.mapping.definition import RowMap
from grpo_ops.passes.chunked import StraightLine
from grpo_ops.passes.graph import Expression, Kind, Role, Step, flatten, to_graph
from grpo_ops.passes.recorder import Logits
from grpo_ops.passes.rewrite import Program, rewrite

_DENSE_COPIES = 3  # the logits, their log-softmax and one gradient are alive together, at the least


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it."""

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
        """What lies between the first GEMM and the consumer."""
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


def explain(model: nn.Module, step: Any = None, **inputs: Any) -> Explanation | StepExplanation:
    """Reports what becomes of a model's logits and of shared prefixes. The model need not be compiled.

    With `step`, a function without arguments that runs the model, the loss and the backward pass, it runs that once,
    and lists each use of the logits with its route, GEMMs and memory. Otherwise it runs `model(**inputs)`, by default
    on a few token ids, and shows what `selective_log_softmax` would do with the logits.
    """
    if callable(step):
        if inputs:
            raise ValueError(f"step is given with {', '.join(inputs)}; expected either a step or the model's inputs")
        return explain_step(language_model(model), step)
    return explain_forward(model, inputs if step is None else inputs | {"step": step})  # an input of that name


def explain_forward(model: nn.Module, inputs: dict[str, Any]) -> Explanation:
    target = language_model(model)
    head = head_or_tied(target)
    assert head is not None
    base, state, is_given = base_model_of(target), state_within(target), bool(inputs)
    if not is_given:
        inputs = {"input_ids": torch.zeros((2, 8), dtype=torch.long, device=next(target.parameters()).device)}
        inputs |= {"use_cache": False} if takes(base, "use_cache") else {}
    reporter, options = Collecting(), vars(target)[STATE].options if STATE in vars(target) else ""
    setting = None if state is None else state.share_prefixes
    sharer = Sharer(replace(request_for(base, state, inputs), is_strict=False), warns=False)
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
    where = " in completion_forward, the TRL drop-in, or with share_prefixes=True" * (setting is None)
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
    """The graphs do not depend on the batch, so a small one can stand for any."""
    return replace(report, _shape=(*leading_shape, report._shape[-1]))


def _logits_in(output: Any) -> Any:
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    if isinstance(logits, (tuple, list)):
        logits = next((part for part in logits if isinstance(part, Tensor) and part.ndim > 1), None)
    if not isinstance(logits, Tensor):
        raise ValueError(f"model returned a {type(output).__name__}; expected logits, or an output that holds them")
    return logits


def _scoring_graph(logits: Logits) -> fx.Graph:
    step = Step(public.selective_log_softmax.overload, Kind.CONSUMER, (Role.LOGITS, *[Role.ROW] * 4, Role.SHARED), None)
    args = logits.expression(), torch.empty(0), torch.empty(0), None, None, False
    structure, inputs = flatten(Expression(step, args, False, 0))
    return to_graph(structure, inputs)


def format_graph(graph: fx.Graph) -> str:
    lines = []
    for node in graph.nodes:
        if node.op == "call_function":
            lines.append(f"{node.name} = {describe_target(node)}({', '.join(map(describe_argument, node.args))})")
            bodies = [arg.body.graph for arg in node.args if isinstance(getattr(arg, "body", None), StraightLine)]
            lines += [textwrap.indent(format_graph(body), "    | ") for body in bodies]
    return "\n".join(lines)


def describe_target(node: fx.Node) -> str:
    target: Any = node.target
    namespace = "grpo_ops::" if getattr(target, "namespace", None) == "grpo_ops" else ""
    return namespace + target.__name__.removesuffix(".default")


def describe_argument(value: Any) -> str:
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
