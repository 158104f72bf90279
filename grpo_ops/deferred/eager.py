"""The recorder for eager code: shapes come from meta tensors, and consumers run at once."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import ordinary_tensors, without_autocast
from grpo_ops._nested import map_nested
from grpo_ops._settings import decode
from grpo_ops._torch_internals import is_plain, without_data
from grpo_ops.deferred import loops, uses
from grpo_ops.deferred.autograd import anchor
from grpo_ops.deferred.saving import checkpoint_run
from grpo_ops.deferred.shapes import call_on_meta
from grpo_ops.deferred.staleness import Root
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.kernels.plan import workspace_bytes
from grpo_ops.passes import steps
from grpo_ops.passes.graph import Expression, Role, flatten, is_narrow
from grpo_ops.passes.recorder import Logits, Recorder, Unsupported
from grpo_ops.passes.rewrite import Program, program_for
from grpo_ops.passes.taken import Taken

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
            loops.note_single_row_sweep(root)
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
        if (whole := loops.all_turns(consumer)) is not None and program_for(flatten(whole)[0]).shares:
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
        return uses.watched(self.operation, self.roots[0], expression, self.handles, work)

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
