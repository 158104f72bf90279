"""Finding: reads a graph as a tree of row-wise terms, with every row selection moved down to the tree's leaves."""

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
    selections: tuple[Selection, ...] = ()
    table: fx.Node | None = None  # if set, `node` numbers the rows of this, which are too wide to repeat


@dataclass(frozen=True, eq=False)
class Term:
    step: Step
    operands: tuple[Any, ...]  # Terms, RowInputs, and what all rows share
    name: str  # of its node in the recorded graph
    notes: dict[str, Any] = field(default_factory=dict)  # what an analysis has found, so that it runs once

    @property
    def function(self) -> Any:
        return self.step.function

    @property
    def logits(self) -> list["Term"]:
        return [operand for operand in self.operands if isinstance(operand, Term)]

    @property
    def first_head(self) -> "Term":
        """Any other heads beneath this term have the same rows."""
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
        """The first head's."""
        return self.first_head.named["options"]

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(names_of(self.function), self.operands, strict=False))


def node_of(operand: Any) -> Any:
    return operand.node if isinstance(operand, RowInput) else operand


def expand_rows(operand: Tensor, hidden: Tensor) -> Tensor:
    return operand.expand(*hidden.shape[:-1], operand.shape[-1])


def number_rows(table: Tensor, hidden: Tensor) -> Tensor:
    return expand_rows(torch.arange(table.shape[:-1].numel(), device=table.device).view(*table.shape[:-1], 1), hidden)


def look_up_rows(table: Tensor, numbers: Tensor) -> Tensor:
    return table.flatten(0, -2)[numbers[..., 0]]


class TermReader:
    """Writes the row selections, and nothing else, into `graph`."""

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


def write(graph: fx.Graph, value: Any, written: dict[Any, Any]) -> Any:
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
        if (term := pending.pop()) not in found:
            found[term] = None
            pending += () if until is not None and until(term) else reversed(term.logits)
    return list(found)
