"""Reads a graph as a tree of row-wise terms, with every row selection moved down to the tree's leaves.

Users select rows from the logits, but an op starts from the hidden states. A row-wise step commutes with a selection,
so that can be applied to each tensor that has an entry for each row:

    (linear(hidden, weight) / temperatures)[:, :-1]  ->  linear(hidden[:, :-1], weight) / temperatures[:, :-1]
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops.logits.passes.graph import Kind, Role, Step, emit, identity, names_of

Selection = tuple[Step, tuple[Any, ...]]


@dataclass(frozen=True, eq=False)
class RowInput:
    """A tensor with one entry for each row of the logits: hidden states, a temperature, a mask."""

    node: fx.Node  # in the new graph, with the selections applied
    selections: tuple[Selection, ...] = ()  # those that have been applied
    table: fx.Node | None = None  # if set, `node` holds indices into its rows, which are too wide to repeat


@dataclass(frozen=True, eq=False)
class Term:
    """A row-wise step that has not been written into the new graph."""

    step: Step
    operands: tuple[Any, ...]  # Terms, RowInputs, and what all rows share
    name: str  # of its node in the recorded graph
    notes: dict[str, Any] = field(default_factory=dict)  # what an analysis has found, so that it runs once

    @property
    def function(self) -> Callable[..., Any]:
        return self.step.function

    @property
    def logits(self) -> list["Term"]:
        return [operand for operand in self.operands if isinstance(operand, Term)]

    @property
    def first_head(self) -> "Term":
        """The leftmost head beneath this term. Any others have the same rows."""
        term = self
        while term.logits:
            term = term.logits[0]
        return term

    @property
    def hidden(self) -> RowInput:
        """The first head's hidden states, which give the rows their shape."""
        return next(operand for operand in self.first_head.operands if isinstance(operand, RowInput))

    @property
    def options(self) -> str:
        """The first head's `KernelOptions`, as text."""
        return self.first_head.named["options"]

    @property
    def named(self) -> dict[str, Any]:
        """The operands by the names of the function's parameters, where it is declared."""
        return dict(zip(names_of(self.function), self.operands, strict=False))


def node_of(operand: Any) -> Any:
    return operand.node if isinstance(operand, RowInput) else operand


class TermReader:
    """Makes a term of each step. Only the row selections are written into `graph`, on the leaves."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._selected: dict[Hashable, Any] = {}

    def read(self, step: Step, args: tuple[Any, ...], name: str) -> Term:
        if step.kind is Kind.SELECTION:
            return self._select(args[0], (step, args[1:]))
        first = next((arg for arg in args if isinstance(arg, Term)), None)
        operands = []
        for arg, role in zip(args, step.roles, strict=True):
            if role in (Role.ROW, Role.ROW_FACTOR) and arg is not None:
                if first is not None and step.kind is Kind.ROWWISE:
                    # A selection's indices are for the logits' rows, so the operand may not rely on broadcasting.
                    arg = emit(self.graph, expand_rows, arg, first.hidden.node)
                arg = RowInput(arg)
            elif role is Role.TABLE and first is not None:
                arg = RowInput(emit(self.graph, number_rows, arg, first.hidden.node), table=arg)
            operands.append(arg)
        return Term(step, tuple(operands), name)

    def _select(self, value: Any, selection: Selection) -> Any:
        if not isinstance(value, (Term, RowInput)):
            return value
        step, args = selection
        key = value, step.function, identity(args)
        if key not in self._selected:
            if isinstance(value, RowInput):
                node = emit(self.graph, step.function, value.node, *args)
                self._selected[key] = RowInput(node, (*value.selections, selection), value.table)
            else:
                operands = tuple([self._select(operand, selection) for operand in value.operands])
                self._selected[key] = Term(value.step, operands, value.name)
        return self._selected[key]


def write(graph: fx.Graph, value: object, written: dict[object, object]) -> Any:
    """Adds a term's steps to `graph`. `written` maps the terms that are already there."""
    if isinstance(value, Term) and value not in written:
        written[value] = emit(graph, value.function, *(write(graph, operand, written) for operand in value.operands))
    node = written.get(value, node_of(value))
    if isinstance(value, RowInput) and value.table is not None:
        return emit(graph, look_up_rows, value.table, node)
    return node


def walk(term: Term, until: Callable[[Term], bool] | None = None) -> list[Term]:
    """The term and those beneath it, once each. It does not go beneath one for which `until` holds."""
    found: dict[Term, None] = {}
    pending = [term]
    while pending:
        term = pending.pop()
        if term not in found:
            found[term] = None
            if until is None or not until(term):
                pending += reversed(term.logits)
    return list(found)


# Calls of the following go into the graph, where they run on real tensors.


def expand_rows(operand: Tensor, hidden: Tensor) -> Tensor:
    return operand.expand(*hidden.shape[:-1], operand.shape[-1])


def number_rows(table: Tensor, hidden: Tensor) -> Tensor:
    """For each row of `hidden`, the index of the row of `table` that broadcasting pairs it with."""
    return expand_rows(torch.arange(table.shape[:-1].numel(), device=table.device).view(*table.shape[:-1], 1), hidden)


def look_up_rows(table: Tensor, numbers: Tensor) -> Tensor:
    return table.flatten(0, -2)[numbers[..., 0]]
