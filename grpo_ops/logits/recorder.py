"""Records operations on logits, including views and in-place writes, without computing them.

The rules never see a `DeferredLogits` or a node of Dynamo's graph. They see a `Logits`, which describes one tensor, and
they call a `Recorder` to make the next. So one set of rules serves both eager code and `torch.compile`.

As in PyTorch, a tensor is a storage and a way to view it. But a `Storage` here holds no memory, only the `Expression`
that would compute its contents. A write replaces that expression, and so reaches every view:

    z = defer_logits(h, w)  # storage: linear(h, w)
    v = z[:, 1:]            # the same storage, with one view: index_rows
    y = v * 2               # a new storage: mul(index_rows(linear(h, w)), 2)
    z /= 0.7                # z's storage is truediv(linear(h, w), 0.7), which changes v and not y
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import SymInt, Tensor

from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._torch_internals import is_plain, share_memory
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import DECLARED, Expression, Kind, Role, Step, names_of

_MAX_DEPTH = 160  # the pass recurses over expressions

View = tuple[Step, tuple[Any, ...]]  # a step that makes a view, and its arguments after the logits


class Unsupported(Exception):
    """The call cannot be recorded. The message ends the user's warning: "builds the logits in full, because ..."."""


@dataclass(eq=False)
class Storage:
    """The contents that a tensor and its views share."""

    expression: Expression
    like: Tensor  # has the shape, strides and dtype, but no data
    requires_grad: bool
    view_group: Any = None  # in eager code, the `state.ViewGroup` of the tensors that share it
    # After a write through a view of some rows, `expression` treats those rows apart, and may no longer fold into an
    # op. That view's own contents still may, so they are kept here, with the view's last step.
    written_view: tuple[View, Expression] | None = None
    stacked: "tuple[int, list[Logits | Tensor]] | None" = None  # for `torch.stack`: its dimension and its members


@dataclass(eq=False)
class Logits:
    """Describes one tensor of logits: a storage, and the chain of views that leads from it to this tensor."""

    storage: Storage
    views: tuple[View, ...]
    like: Tensor  # has the shape, strides and dtype, but no data
    device: torch.device
    hidden_size: int  # the largest among the heads that it is made from
    is_detached: bool = False  # it is a view made by `detach`, or under no_grad
    last_rows: Tensor | None = None  # `like` as it was before a view such as `.mT` moved the vocabulary

    @property
    def requires_grad(self) -> bool:
        return self.storage.requires_grad and not self.is_detached

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    @property
    def ndim(self) -> int:
        return self.like.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def has_rows(self) -> bool:
        """Whether the last dimension is known to be the vocabulary."""
        is_stack = self.storage.expression.step.kind is Kind.VIEW
        return not is_stack and all(step.kind is not Kind.VIEW for step, _ in self.views)

    @property
    def computed(self) -> Tensor:
        """Has the shape of what must be computed to read it. For `z[0].mT[:3]`, that is all of `z[0]`."""
        if self.has_rows:
            return self.like
        return self.storage.like if self.last_rows is None else self.last_rows

    def is_last(self, dim: object) -> bool:
        return type(dim) is int and dim in (-1, self.ndim - 1)

    def whole(self) -> "Logits":
        """The tensor that this is a view of."""
        return replace(self, views=(), like=self.storage.like, is_detached=False, last_rows=None)

    def expression(self) -> Expression:
        """The storage's present expression, with the views applied to it."""
        expression, written = self.storage.expression, self.storage.written_view
        for view in self.views:
            if written is not None and view is written[0]:
                expression = written[1]
                continue
            step, args = view
            tracked = expression.tracked and step.function is not steps.detach
            expression = Expression(step, (expression, *args), tracked, expression.depth + 1)
        return expression


class Recorder(ABC):
    """What a rule calls: `rowwise` and `rearrange` to record a step, `consume` to compute one, and `assign` to write.

    `EagerRecorder` computes at once, and `DynamoRecorder` adds nodes to a graph. So a rule must not call torch on its
    ordinary tensor arguments itself, but go through `run`.
    """

    grad_enabled: bool
    runs_at_once = True  # False while a graph is being rewritten
    has_head = True  # False if the `linear` behind this call may be any layer, which is not worth running in chunks

    @abstractmethod
    def example(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` for the shape, strides and dtype of its result. Rules use `infer`, which takes `Logits`."""

    @abstractmethod
    def capture(self, value: Any, *, keep: bool) -> Any:
        """Converts an argument to what an expression holds. With `keep`, later writes must not reach the result."""

    @abstractmethod
    def evaluate(self, expression: Expression) -> Any:
        """Computes an expression whose last step is a consumer."""

    @abstractmethod
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` on ordinary tensors, such as token ids or a consumer's results."""

    @abstractmethod
    def scale_view(self, view: Logits, function: Callable[..., Any], factor: Tensor | float, result: Logits) -> None:
        """Multiplies or divides, in place, a view that selects some rows of its storage. It then equals `result`."""

    def without_data(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to make and use the tensors of `stand_in`."""
        return contextlib.nullcontext()

    def stand_in(self, value: Logits | Tensor) -> Tensor:
        """A new tensor like `value`, without data. Unlike a meta tensor, it follows autocast."""
        like = value.like if isinstance(value, Logits) else value
        if like.layout != torch.strided or like.is_nested or not is_plain(like):
            raise Unsupported("an operand is sparse, or a tensor subclass")
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=value.device)

    def allow_result(self, logits: Logits, width: int) -> None:  # noqa: B027
        """Called before a consumer takes `width` numbers from each row, to warn if that is too many."""

    def move_to(self, device: torch.device) -> torch.device:
        """The device that logits report after `to(device)`. The work stays on the head's."""
        raise Unsupported("it moves the logits to another device")

    def infer(self, function: Callable[..., Any], *args: Any) -> Any:
        """What `function` would return, as tensors without data."""
        return self.example(function, *map_nested(args, lambda arg: arg.like if isinstance(arg, Logits) else arg))

    def root(self, function: Callable[..., Any], roles: Sequence[Role], args: Sequence[Any], like: Tensor) -> Logits:
        """Records a head's GEMM, with which every expression starts."""
        hidden = args[roles.index(Role.ROW)]
        step = Step(function, Kind.ROWWISE, tuple(roles), like.dtype, _static_width(like.shape[-1]))
        return self._new(self._expression(step, args, keep=False), like, hidden.device, hidden.shape[-1])

    def rowwise(
        self,
        function: Callable[..., Any],
        *args: Any,
        roles: Sequence[Role] | None = None,
        any_width: bool = False,
        kind: Kind = Kind.ROWWISE,
    ) -> Logits:
        """Records a new tensor whose rows each depend on the same row of the operands.

        By default, arguments other than logits are the same for all rows, and the result has the operands' shape.
        `any_width` frees its last dimension, and is only for a function that does not fold. A `Kind.VIEW` may have any
        shape, and can only be materialised.
        """
        operands = [arg for arg in args if isinstance(arg, Logits)]
        like = self.infer(function, *args)
        if not isinstance(like, Tensor):
            raise Unsupported("it has several results")
        end = -1 if any_width else None
        if not all(each.has_rows and (kind is Kind.VIEW or each.shape[:end] == like.shape[:end]) for each in operands):
            raise Unsupported("it broadcasts the logits, or they are no longer rows over the vocabulary")
        step = Step(function, kind, tuple(roles or _shared_roles(args)), like.dtype, _static_width(like.shape[-1]))
        hidden_size = max(operand.hidden_size for operand in operands)
        return self._new(self._expression(step, args, keep=True), like, operands[0].device, hidden_size)

    def cast(self, logits: Logits, dtype: torch.dtype) -> Logits:
        return logits if dtype == logits.dtype else self.rearrange(Kind.ROWWISE, steps.cast, logits, dtype)

    def rearrange(self, kind: Kind, function: Callable[..., Any], logits: Logits, *args: Any) -> Logits:
        """Records a step on one tensor of logits: as a view wherever torch would make one, and else as a copy."""
        like = self.infer(function, logits, *args)
        if like is logits.like:  # such as `flatten` of one dimension, which even no_grad does not detach
            return logits
        width = _static_width(like.shape[-1]) if like.ndim else 0
        step = Step(function, kind, _shared_roles((logits, *args)), like.dtype, width)
        if not share_memory(like, logits.like):
            if kind is Kind.VIEW or not logits.has_rows:
                raise Unsupported("it copies logits that are no longer rows over the vocabulary")
            expression = self._expression(step, (logits, *args), keep=True)
            return self._new(expression, like, logits.device, logits.hidden_size)
        if len(logits.views) > _MAX_DEPTH:
            raise Unsupported(f"more than {_MAX_DEPTH} operations have been recorded")
        views = (*logits.views, (step, self.capture(args, keep=True)))
        is_detached = logits.is_detached or function is steps.detach or not self.grad_enabled
        last_rows = logits.like if kind is Kind.VIEW and logits.has_rows else logits.last_rows
        return replace(logits, views=views, like=like, is_detached=is_detached, last_rows=last_rows)

    def consume(
        self,
        function: Callable[..., Any],
        *args: Any,
        dtype: torch.dtype | None = None,
        width: int = 1,
        roles: Sequence[Role] | None = None,
    ) -> Any:
        """Computes a consumer, which takes `width` numbers from each row, and returns ordinary tensors.

        Its declaration in the pass says which other arguments have an entry for each row.
        """
        operands = [arg for arg in args if isinstance(arg, Logits)]
        if not all(operand.has_rows and operand.shape[:-1] == operands[0].shape[:-1] for operand in operands):
            raise Unsupported("the logits are no longer rows over the vocabulary")
        self.allow_result(operands[0], width)
        roles = list(roles or _shared_roles(args))
        for position, name in enumerate(names_of(function)[: len(args)]):
            if name in DECLARED[function].rows and roles[position] is Role.SHARED:
                roles[position] = Role.ROW
        return self.evaluate(self._expression(Step(function, Kind.CONSUMER, tuple(roles), dtype), args, keep=False))

    def require_writable(self, target: Logits) -> None:
        if target.storage.requires_grad and not (self.grad_enabled and target.requires_grad):
            raise Unsupported("it writes to the logits behind autograd's back")

    def assign(self, target: Logits, result: Logits, written: tuple[Logits, Logits] | None = None) -> None:
        """Makes `result` the contents of `target`, which must not be a view.

        If the user wrote through a view, `written` is that view and its new contents.
        """
        self.require_writable(target)
        if target.views:
            raise Unsupported("it writes to a view of the logits")
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise Unsupported("the result does not fit the tensor that it is written to")
        result = self.cast(result, target.dtype)
        target.storage.expression = result.expression()
        target.storage.written_view = None if written is None else (written[0].views[-1], written[1].expression())
        target.storage.requires_grad = result.requires_grad

    def _new(self, expression: Expression, like: Tensor, device: torch.device, hidden_size: int) -> Logits:
        storage = Storage(expression, like, requires_grad=self.grad_enabled and expression.tracked)
        return Logits(storage, (), like, device, hidden_size)

    def _expression(self, step: Step, args: Sequence[Any], *, keep: bool) -> Expression:
        captured = [self._operand(arg) if isinstance(arg, Logits) else self.capture(arg, keep=keep) for arg in args]
        parents = [arg for arg in captured if isinstance(arg, Expression)]
        depth = 1 + max((parent.depth for parent in parents), default=0)
        if depth > _MAX_DEPTH and step.kind is not Kind.CONSUMER:
            raise Unsupported(f"more than {_MAX_DEPTH} operations have been recorded")
        tensors = [leaf for leaf in nested_leaves(args) if isinstance(leaf, Tensor)]
        tracked = any(parent.tracked for parent in parents) or any(tensor.requires_grad for tensor in tensors)
        is_differentiable = step.dtype is None or step.dtype.is_floating_point
        return Expression(step, tuple(captured), tracked and is_differentiable, depth)

    def _operand(self, logits: Logits) -> Expression:
        """Logits made under no_grad get their `detach` step only here, where gradients could start to flow again."""
        expression = logits.expression()
        if self.grad_enabled and expression.tracked and not logits.requires_grad:
            step = Step(steps.detach, Kind.ROWWISE, (Role.LOGITS,), logits.dtype, expression.step.width)
            return Expression(step, (expression,), False, expression.depth + 1)
        return expression


def _shared_roles(args: Sequence[object]) -> tuple[Role, ...]:
    return tuple(Role.LOGITS if isinstance(arg, Logits) else Role.SHARED for arg in args)


def _static_width(size: int | SymInt) -> int:
    """A `Step` holds 0 for a symbolic width."""
    return size if isinstance(size, int) else 0
