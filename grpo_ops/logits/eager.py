"""The `Recorder` for ordinary, eager PyTorch code.

    shifted = logits[:, :-1]         # recorded: its shape comes from running the call on a meta tensor
    lse = shifted.logsumexp(-1)      # a consumer: the recorded steps go through the FX pass, and its result runs now

`logits/dynamo.py` is its counterpart for code under `torch.compile`.
"""

import contextlib
import functools
import math
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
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
from grpo_ops.logits.passes.graph import Expression, Role, is_narrow
from grpo_ops.logits.passes.rewrite import Program, program_for
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported
from grpo_ops.logits.root import Root
from grpo_ops.logits.saving import checkpoint_run
from grpo_ops.logits.taken import Taken
from grpo_ops.ops.mapping.run import run_row_map

_INDEXING = (steps.index_rows, steps.take_columns, steps.put_columns, operator.getitem, Tensor.__getitem__)
_SLOW_LOOP = 64  # sweeps of a single row, after which the user is warned
_MOST_SHAPES = 256  # a step needs a few, and the next batch has other shapes
BUILT = "Built in full"

_shapes: OrderedDict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = OrderedDict()


class Watcher(Protocol):
    """`explain` sets one, to measure each computation on deferred logits."""

    def __call__(self, operation: str, root: Root, inputs: Sequence[Any], route: str, work: Callable[[], Any]) -> Any:
        """Runs `work`, which starts from `inputs`, and returns its result. `route` says how it is computed."""


watcher: ContextVar[Watcher | None] = ContextVar("grpo_ops_watcher", default=None)


class EagerRecorder(Recorder):
    """Records or computes one torch call. The logits report `device`, but the work is done where the first head is."""

    def __init__(
        self, roots: tuple[Root, ...], handles: list[Tensor], device: torch.device, operation: str = ""
    ) -> None:
        self.operation = operation  # the name of the user's call, for warnings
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
            return _call_on_meta(function, map_nested(args, on_meta))
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise Unsupported(f"its result has no known shape ({str(error).splitlines()[0]})") from error

    def capture(self, value: Any, *, keep: bool) -> Any:
        with ordinary_tensors() if keep else contextlib.nullcontext():
            return map_nested(value, lambda leaf: leaf.to(self._home, copy=keep) if isinstance(leaf, Tensor) else leaf)

    def consume(self, function: Callable[..., Any], *args: Any, **result: Any) -> Any:
        root, logits = self.roots[0], next(arg for arg in args if isinstance(arg, Logits))
        served = root.sweeps.served
        values = super().consume(function, *args, **result)
        if root.sweeps.served == served and math.prod(logits.shape[:-1]) == 1:
            _note_single_row_sweep(root)
        return values

    def evaluate(self, expression: Expression) -> Any:
        is_cached = False

        def run(consumer: Expression) -> Any:
            nonlocal is_cached
            structure, inputs = consumer.flat
            program = program_for(structure)
            is_cached = program.shares and len(self.roots) == 1
            return program.run(inputs, self.roots[0].sweeps.run if is_cached else None)

        def hand_out(part: Tensor) -> Tensor:
            """Callers may write to a result, so it is neither a cached sweep's memory nor a view."""
            part = anchor(part, self.handles).to(self.device, copy=is_cached or part.requires_grad)
            return part if part.requires_grad else part.detach()

        with torch.set_grad_enabled(self.grad_enabled and expression.tracked):
            result = self._compute(expression, run)
        return map_nested(result, hand_out)

    def _compute(self, expression: Expression, run: Callable[[Expression], Any]) -> Any:
        """Calls `run`, and raises if what the logits are made from has changed since."""
        # A checkpoint's two runs must save the same tensors, so neither may see what was taken outside it.
        work = functools.partial(Taken(self.run, checkpoint_run()).evaluate, expression, run)
        with without_autocast(self._home), contextlib.ExitStack() as stack:
            for root in self.roots:
                stack.enter_context(root.read())
            if (watch := watcher.get()) is None:
                return work()
            structure, inputs = expression.flat
            return watch(self.operation, self.roots[0], [*inputs, *self.handles], _route(program_for(structure)), work)

    def materialise(self, logits: Logits) -> Tensor:
        """The values of `logits`, from only those rows that it selects."""
        with torch.inference_mode(False), torch.set_grad_enabled(logits.requires_grad):
            if (element := _as_element(logits)) is None:
                return self._compute(logits.expression(), self._build).to(logits.device)
            row, column = element
            self.grad_enabled = logits.requires_grad
            tokens = torch.full(row.shape[:-1], column, device=self._home)
            return self.consume(steps.pick, row, tokens, None, dtype=row.dtype)

    def _build(self, expression: Expression) -> Tensor:
        structure, inputs = expression.flat
        return program_for(structure).run([anchor(value, self.handles) for value in inputs])

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def scale_view(self, view: Logits, function: Callable[..., Any], factor: Any, result: Logits) -> None:
        """Scales all rows, the others by 1, which still folds into the ops' `row_scale`."""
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


def _as_element(logits: Logits) -> tuple[Logits, int] | None:
    """If `logits` is `row[token]`, its row and column. As a `pick`, it can share a sweep with the rest of a loop."""
    if [step.function for step, _ in logits.views[-2:]] != [steps.slice_columns, steps.only_column]:
        return None
    row = replace(logits, views=logits.views[:-2], last_rows=None)
    if logits.like.numel() != 1 or not (width := row.expression().step.width):
        return None
    return replace(row, like=logits.like.new_empty((*logits.shape, width))), logits.views[-2][1][0].start % width


def _call_on_meta(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Remembers new tensors' shapes: most of torch's meta kernels are Python, and take longer than a small sweep."""
    key = function, torch.get_default_dtype(), _key(args)
    if (known := _shapes.get(key)) is not None:
        shape, strides, dtype = known
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = function(*args)
    if type(result) is Tensor and result.is_meta:
        tensors = [leaf for leaf in nested_leaves(args) if isinstance(leaf, Tensor)]
        if all(tensor.is_meta and not share_memory(result, tensor) for tensor in tensors):
            if len(_shapes) >= _MOST_SHAPES:
                _shapes.popitem(last=False)
            _shapes[key] = result.shape, result.stride(), result.dtype
    return result


def _key(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (tuple, list)):
        return type(value), *map(_key, value)
    if isinstance(value, slice):
        return slice, _key(value.start), _key(value.stop), _key(value.step)
    if isinstance(value, float):  # no shape depends on one, and a temperature may change with each step
        return float
    return id(type(value)), value if isinstance(value, Hashable) else object()


def _route(program: Program) -> str:
    targets = [node.target for node in program.run.graph.nodes]
    if ops := [
        target.__name__.removesuffix(".default") for target in targets if getattr(target, "namespace", "") == "grpo_ops"
    ]:
        return f"An op: {', '.join(dict.fromkeys(ops))}"
    return f"Chunk by chunk ({program.refusal or 'a few columns'})" if run_row_map in targets else BUILT


def _note_single_row_sweep(root: Root) -> None:
    root.single_row_sweeps += 1
    if root.single_row_sweeps == _SLOW_LOOP:
        warnings.warn(
            "grpo_ops: a loop uses the logits one token at a time, in a way that cannot share one sweep. That is "
            "many times slower than without grpo_ops. Use them in one call, or loop over logits[None].",
            stacklevel=1,
        )
