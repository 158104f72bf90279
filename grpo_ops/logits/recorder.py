"""Follows logits through operations, views and in-place writes, without computing them."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._torch_internals import is_plain, share_memory
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import DECLARED, Expression, Kind, Role, Step, names_of

_MAX_DEPTH = 160  # the pass recurses over expressions


class Unsupported(Exception):
    """The operation needs the logits themselves."""


@dataclass(eq=False)
class Storage:
    """What a tensor and its views share. An in-place write replaces the expression, and so reaches them all."""

    expression: Expression
    like: Tensor  # has the shape, strides and dtype, but no data
    requires_grad: bool
    state: Any = None  # the recorder's own
    # The last step of the view that was last written through, and that view's contents, which may fold.
    shortcut: tuple[Any, Expression] | None = None
    members: tuple[int, list[Any]] | None = None  # of a stack of different logits, after its dimension


@dataclass(eq=False)
class Logits:
    """Stands for one tensor."""

    storage: Storage
    views: tuple[tuple[Step, tuple[Any, ...]], ...]
    like: Tensor
    device: torch.device
    hidden_size: int  # of the widest GEMM in it
    cut: bool = False  # a view that was detached, or made under no_grad
    last_rows: Any = None  # `like` before the first view that moved the vocabulary: reading computes all of that

    @property
    def requires_grad(self) -> bool:
        return self.storage.requires_grad and not self.cut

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
        """Has the shape of what reading it would compute."""
        return self.like if self.has_rows else self.storage.like if self.last_rows is None else self.last_rows

    def is_last(self, dim: Any) -> bool:
        return type(dim) is int and dim in (-1, self.ndim - 1)

    def whole(self) -> "Logits":
        """All that this is a view of."""
        return replace(self, views=(), like=self.storage.like, cut=False, last_rows=None)

    def expression(self) -> Expression:
        expression, (last_step, contents) = self.storage.expression, self.storage.shortcut or (None, None)
        for view in self.views:
            step, args = view
            if view is last_step and contents is not None:
                expression = contents
                continue
            tracked = expression.tracked and step.function is not steps.detach
            expression = Expression(step, (expression, *args), tracked, expression.depth + 1)
        return expression


class Recorder(ABC):
    """What the rules record with. There is one subclass for each source of graphs."""

    grad_enabled: bool
    runs_at_once = True
    has_head = True  # whether the current call's GEMMs are known to be heads, and so are worth running apart

    @abstractmethod
    def example(self, function: Callable[..., Any], *args: Any) -> Any:
        """The result's shape, strides and dtype. `Logits` among the arguments have been replaced by their `like`."""

    @abstractmethod
    def capture(self, value: Any, *, keep: bool) -> Any:
        """An argument as an expression holds it. With `keep`, later writes to it must not change the expression."""

    @abstractmethod
    def evaluate(self, expression: Expression) -> Any:
        """The result of a consumer."""

    @abstractmethod
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Applies `function` to small tensors."""

    @abstractmethod
    def scale_view(self, view: Logits, function: Callable[..., Any], factor: Any, result: Logits) -> None:
        """Multiplies or divides, in place, a view that selects some rows of its storage. It then equals `result`."""

    def without_data(self) -> contextlib.AbstractContextManager[Any]:
        """Around `stand_in`, and what is done to its results."""
        return contextlib.nullcontext()

    def stand_in(self, value: Logits | Tensor) -> Tensor:
        """A new tensor without data, which follows autocast."""
        like = value.like if isinstance(value, Logits) else value
        if like.layout != torch.strided or like.is_nested or not is_plain(like):
            raise Unsupported("an operand is sparse, or a tensor subclass")
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=value.device)

    def allow_result(self, logits: Logits, width: Any) -> None:  # noqa: B027
        """Called before a consumer takes `width` numbers from each row."""

    def move_to(self, device: torch.device) -> torch.device:
        """The device that logits report after `to(device)`. The work stays on the head's."""
        raise Unsupported("it moves the logits to another device")

    def infer(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.example(function, *map_nested(args, lambda arg: arg.like if isinstance(arg, Logits) else arg))

    def root(self, function: Callable[..., Any], roles: Sequence[Role], args: Sequence[Any], like: Tensor) -> Logits:
        hidden = args[roles.index(Role.ROW)]
        step = Step(function, Kind.ROWWISE, tuple(roles), like.dtype, _known(like.shape[-1]))
        return self._new(self._expression(step, args, keep=False), like, hidden.device, hidden.shape[-1])

    def rowwise(
        self,
        function: Callable[..., Any],
        *args: Any,
        roles: Sequence[Role] | None = None,
        any_width: bool = False,  # only for a function that does not fold
        kind: Kind = Kind.ROWWISE,  # a VIEW has any shape, and can only be materialised
    ) -> Logits:
        """A new tensor whose rows each depend on the same row of the operands."""
        operands = [arg for arg in args if isinstance(arg, Logits)]
        like, end = self.infer(function, *args), 0 if kind is Kind.VIEW else -1 if any_width else None
        if not isinstance(like, Tensor):
            raise Unsupported("it has several results")
        if not all(operand.has_rows and operand.shape[:end] == like.shape[:end] for operand in operands):
            raise Unsupported("it broadcasts the logits, or they are no longer rows over the vocabulary")
        step = Step(function, kind, tuple(roles or _shared_roles(args)), like.dtype, _known(like.shape[-1]))
        hidden_size = max(operand.hidden_size for operand in operands)
        return self._new(self._expression(step, args, keep=True), like, operands[0].device, hidden_size)

    def cast(self, logits: Logits, dtype: torch.dtype) -> Logits:
        return logits if dtype == logits.dtype else self.rearrange(Kind.ROWWISE, steps.cast, logits, dtype)

    def rearrange(self, kind: Kind, function: Callable[..., Any], logits: Logits, *args: Any) -> Logits:
        """A view of `logits` wherever torch would make one, else a copy."""
        like = self.infer(function, logits, *args)
        if like is logits.like:  # such as `flatten` of one dimension, which no_grad does not cut
            return logits
        width = _known(like.shape[-1]) if like.ndim else 0
        step = Step(function, kind, _shared_roles((logits, *args)), like.dtype, width)
        if not share_memory(like, logits.like):
            if kind is Kind.VIEW or not logits.has_rows:
                raise Unsupported("it copies logits that are no longer rows over the vocabulary")
            return self._new(
                self._expression(step, (logits, *args), keep=True), like, logits.device, logits.hidden_size
            )
        if len(logits.views) > _MAX_DEPTH:
            raise Unsupported(f"more than {_MAX_DEPTH} operations have been recorded")
        views = (*logits.views, (step, self.capture(args, keep=True)))
        cut = logits.cut or function is steps.detach or not self.grad_enabled
        last_rows = logits.like if kind is Kind.VIEW and logits.has_rows else logits.last_rows
        return replace(logits, views=views, like=like, cut=cut, last_rows=last_rows)

    def consume(
        self,
        function: Callable[..., Any],
        *args: Any,
        dtype: torch.dtype | None = None,
        width: Any = 1,
        roles: Sequence[Role] | None = None,
    ) -> Any:
        """Computes a row-wise function of one or more logits. Its declaration says which other arguments are rows."""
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

    def assign(self, target: Logits, result: Logits, shortcut: tuple[Logits, Logits] | None = None) -> None:
        """Makes `result` the contents of `target`, which is not a view. `shortcut` is a view, and what it then is."""
        self.require_writable(target)
        if target.views:
            raise Unsupported("it writes to a view of the logits")
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise Unsupported("the result does not fit the tensor that it is written to")
        result = self.cast(result, target.dtype)
        target.storage.expression = result.expression()
        target.storage.shortcut = None if shortcut is None else (shortcut[0].views[-1], shortcut[1].expression())
        target.storage.requires_grad = result.requires_grad

    def _new(self, expression: Expression, like: Tensor, device: torch.device, hidden_size: int) -> Logits:
        return Logits(
            Storage(expression, like, self.grad_enabled and expression.tracked), (), like, device, hidden_size
        )

    def _expression(self, step: Step, args: Sequence[Any], *, keep: bool) -> Expression:
        captured = [self._operand(arg) if isinstance(arg, Logits) else self.capture(arg, keep=keep) for arg in args]
        parents = [arg for arg in captured if isinstance(arg, Expression)]
        depth = 1 + max((parent.depth for parent in parents), default=0)
        if depth > _MAX_DEPTH and step.kind is not Kind.CONSUMER:
            raise Unsupported(f"more than {_MAX_DEPTH} operations have been recorded")
        tensors = [leaf for leaf in nested_leaves(args) if isinstance(leaf, Tensor)]
        tracked = any(parent.tracked for parent in parents) or any(tensor.requires_grad for tensor in tensors)
        return Expression(
            step, tuple(captured), tracked and (step.dtype is None or step.dtype.is_floating_point), depth
        )

    def _operand(self, logits: Logits) -> Expression:
        """What was made under no_grad is cut from the graph only here, where gradients could start to flow again."""
        expression = logits.expression()
        if self.grad_enabled and expression.tracked and not logits.requires_grad:
            step = Step(steps.detach, Kind.ROWWISE, (Role.LOGITS,), logits.dtype, expression.step.width)
            return Expression(step, (expression,), False, expression.depth + 1)
        return expression


def _shared_roles(args: Sequence[Any]) -> tuple[Role, ...]:
    return tuple(Role.LOGITS if isinstance(arg, Logits) else Role.SHARED for arg in args)


def _known(size: Any) -> int:
    return size if isinstance(size, int) else 0
