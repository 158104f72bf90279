"""The recorder for eager code: shapes come from meta tensors, and consumers run at once.

Runs a call on meta tensors. Most of torch's meta kernels are Python, and take longer than a small sweep.

Lets `explain` watch each computation on deferred logits.

Loops over a few rows at a time, each turn of which would read the whole head.
"""

import contextlib
import functools
import math
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from grpo_ops._modes import ordinary_tensors, without_autocast
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._settings import decode
from grpo_ops._torch_internals import is_plain, share_memory, without_data
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.kernels.plan import workspace_bytes
from grpo_ops.logits.autograd import anchor
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import Expression, Kind, Role, Step, flatten, is_narrow
from grpo_ops.logits.passes.rewrite import Program, program_for
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported
from grpo_ops.logits.root import Root
from grpo_ops.logits.saving import checkpoint_run
from grpo_ops.logits.taken import Taken
from grpo_ops.ops.mapping.run import run_row_map

_INDEXING = (steps.index_rows, steps.take_columns, steps.put_columns, operator.getitem, Tensor.__getitem__)


class EagerRecorder(Recorder):
    """Serves one call. `device` is the one that the logits report; the work is done on the first head's."""

    def __init__(
        self, roots: tuple[Root, ...], handles: list[Tensor], device: torch.device, operation: str = ""
    ) -> None:
        self.operation = operation  # the user's, for reports
        self.roots, self.handles, self.device = roots, handles, device
        self.grad_enabled = torch.is_grad_enabled()
        self._home = roots[0].hidden.device

    def example(self, function: Callable[..., Any], *args: Any) -> Any:
        def on_meta(value: Any) -> Any:
            if not isinstance(value, Tensor) or (is_plain(value) and value.device.type == "meta"):
                return value
            if function in _INDEXING and (value.ndim == 0 or value.dtype in (torch.bool, torch.uint8)):
                return value.cpu()  # the result's shape depends on it
            elsewhere = value.ndim > 0 and value.device != self.device and function not in _INDEXING
            if value.layout != torch.strided or value.is_nested or elsewhere:
                raise Unsupported("an operand is sparse, or on another device")
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

        try:
            return call_on_meta(function, map_nested(args, on_meta))
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise Unsupported(f"its result has no known shape ({str(error).splitlines()[0]})") from error

    def capture(self, value: Any, *, keep: bool) -> Any:
        with ordinary_tensors() if keep else contextlib.nullcontext():
            return map_nested(value, lambda leaf: leaf.to(self._home, copy=keep) if isinstance(leaf, Tensor) else leaf)

    def consume(self, function: Callable[..., Any], *args: Any, **result: Any) -> Any:
        root, logits = self.roots[0], next(arg for arg in args if isinstance(arg, Logits))
        served, found = root.memo.served, super().consume(function, *args, **result)
        if root.memo.served == served and math.prod(logits.shape[:-1]) == 1:
            note_single_row_sweep(root)
        return found

    def evaluate(self, expression: Expression) -> Any:
        shares = False

        def run(consumer: Expression) -> Any:
            nonlocal shares
            program, result = self._run(consumer)
            shares = program.shares
            return result

        with self._reading(), torch.set_grad_enabled(self.grad_enabled and expression.tracked):
            result = self._watched(expression, lambda: self._with_taken(expression, run))

        def own(part: Tensor) -> Tensor:
            """Callers may write to a result, so it is neither a shared sweep's memory nor a view."""
            part = anchor(part, self.handles).to(self.device, copy=shares or part.requires_grad)
            return part if part.requires_grad else part.detach()

        return map_nested(result, own)

    def _with_taken(self, expression: Expression, run: Callable[[Expression], Any]) -> Any:
        # A checkpoint's two runs must save the same tensors, so neither may see what was taken outside it.
        return Taken(self.run, checkpoint_run()).evaluate(expression, run)

    def _run(self, consumer: Expression) -> tuple[Program, Any]:
        structure, inputs = flatten(consumer)
        program = program_for(structure)
        if len(self.roots) > 1 or not program.shares:
            for root in self.roots if torch.is_grad_enabled() else ():
                root.memo.forget_early_sweeps()
            return program, program.run(inputs)
        sweep_ahead = functools.partial(self._sweep_ahead, consumer)
        return program, program.run(inputs, functools.partial(self.roots[0].memo.call, sweep_ahead))

    def _sweep_ahead(self, consumer: Expression) -> None:
        if (whole := all_turns(consumer)) is not None and program_for(flatten(whole)[0]).shares:
            self._run(whole)

    def materialise(self, logits: Logits) -> Tensor:
        """The values of `logits`, from only those rows that it selects."""
        if (element := _as_element(logits)) is not None:
            with torch.inference_mode(False), torch.set_grad_enabled(logits.requires_grad):
                self.grad_enabled, (row, column) = logits.requires_grad, element
                tokens = torch.full(row.shape[:-1], column, device=self._home)
                return self.consume(steps.pick, row, tokens, None, dtype=row.dtype)
        with torch.inference_mode(False), torch.set_grad_enabled(logits.requires_grad), self._reading():
            expression = logits.expression()
            return self._watched(expression, lambda: self._with_taken(expression, self._build)).to(logits.device)

    def _build(self, expression: Expression) -> Tensor:
        structure, inputs = flatten(expression)
        return program_for(structure).run([anchor(value, self.handles) for value in inputs])

    def _watched(self, expression: Expression, work: Callable[[], Any]) -> Any:
        return watched(self.operation, self.roots[0], expression, self.handles, work)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def scale_view(self, view: Logits, function: Callable[..., Any], factor: Any, result: Logits) -> None:
        whole = view.whole()
        count = math.prod(whole.shape[:-1])
        rows = torch.arange(count, device=self._home).view(*whole.shape[:-1], 1)
        for step, args in view.views:
            rows = step.function(rows, *args)
        factors = torch.ones(count, dtype=accumulator_dtype(view.dtype), device=self._home)
        factors[rows] = factor.to(factors) if isinstance(factor, Tensor) else factor
        factors = factors.view(*whole.shape[:-1], 1).to(self.device)
        operands = self.cast(whole, factors.dtype), factors
        self.assign(whole, self.rowwise(function, *operands, roles=(Role.LOGITS, Role.ROW_FACTOR)), (view, result))

    def without_data(self) -> contextlib.AbstractContextManager[Any]:
        return without_data()

    def move_to(self, device: torch.device) -> torch.device:
        return torch.empty(0, device=device).device

    def allow_result(self, logits: Logits, width: int) -> None:
        root = self.roots[0]
        size = math.prod(logits.shape[:-1]) * width * logits.dtype.itemsize
        if width > 1 and size > workspace_bytes(decode(KernelOptions, root.options), root.hidden):
            self.report(logits.shape[:-1], width, self.operation, "its result is about as large as they are")

    def report(self, rows: torch.Size, width: int, operation: str, reason: str) -> None:
        """Tells the user that these rows are computed in full, unless they are few or narrow."""
        first, widest = self.roots[0], max(root.width for root in self.roots)
        if math.prod(rows) > first.quiet_rows and not is_narrow(width, widest) and not first.muted:
            first.reporter.report(operation, reason)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with without_autocast(self._home), contextlib.ExitStack() as stack:
            for root in self.roots:
                stack.enter_context(root.read())
            yield


def _as_element(logits: Logits) -> tuple[Logits, int] | None:
    """`row[token]` as its row and column. As a consumer, it can share a sweep with the rest of a loop."""
    if [step.function for step, _ in logits.views[-2:]] != [steps.slice_columns, steps.only_column]:
        return None
    row = replace(logits, views=logits.views[:-2], last_rows=None)
    if logits.like.numel() != 1 or not (width := row.expression().step.width):
        return None
    return replace(row, like=logits.like.new_empty((*logits.shape, width))), logits.views[-2][1][0].start % width


_MOST = 256  # a step needs a few, and the next batch has other shapes
_results: OrderedDict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = OrderedDict()  # of new tensors


def call_on_meta(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    key = function, torch.get_default_dtype(), _key(args)
    if (known := _results.get(key)) is not None:
        return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
    result = function(*args)
    if type(result) is Tensor and result.is_meta:
        tensors = [leaf for leaf in nested_leaves(args) if isinstance(leaf, Tensor)]
        if all(tensor.is_meta and not share_memory(result, tensor) for tensor in tensors):
            if len(_results) >= _MOST:
                _results.popitem(last=False)
            _results[key] = result.shape, result.stride(), result.dtype
    return result


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (tuple, list)):
        return type(value), *map(_key, value)
    if isinstance(value, slice):
        return slice, _key(value.start), _key(value.stop), _key(value.step)
    if isinstance(value, float):  # no shape depends on one, and a temperature may change with each step
        return float
    return id(type(value)), value if isinstance(value, Hashable) else object()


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


_MANY_SWEEPS = 64
_ROW_ROLES = {Role.ROW, Role.ROW_FACTOR, Role.TABLE}


def all_turns(consumer: Expression) -> Expression | None:
    """A guess at a sweep for the whole loop: the logsumexp of the consumer's logits, without their last selection."""
    chain = [consumer]
    while isinstance(chain[-1].args[0], Expression):
        chain.append(chain[-1].args[0])
    *chain, logits = chain[1:]
    ends = [number for number, each in enumerate(chain) if _ends_logits(each.step)]
    chain = [each for number, each in enumerate(chain) if not ends or number > ends[-1] or _selects(each)]
    last = next((number for number, each in enumerate(chain) if _selects(each)), None)
    if last is None or any(_ROW_ROLES.intersection(each.step.roles) for each in chain[:last]):
        return None
    for each in reversed(chain[:last] + chain[last + 1 :]):
        logits = replace(each, args=(logits, *each.args[1:]))
    step = Step(steps.logsumexp, Kind.CONSUMER, (Role.LOGITS,), logits.step.dtype)
    return Expression(step, (logits,), logits.tracked, logits.depth + 1)


def _selects(expression: Expression) -> bool:
    return expression.step.kind is Kind.SELECTION


def _ends_logits(step: Step) -> bool:
    is_weighting = step.function is operator.mul and step.roles == (Role.LOGITS, Role.LOGITS)
    return is_weighting or step.function in (steps.log_softmax, steps.softmax)


def note_single_row_sweep(root: Root) -> None:
    root.single_row_sweeps += 1
    if root.single_row_sweeps == _MANY_SWEEPS:
        warnings.warn(
            "grpo_ops: a loop uses the logits one token at a time, in a way that cannot share one sweep. That is "
            "many times slower than without grpo_ops. Use them in one call, or loop over logits[None].",
            stacklevel=1,
        )
