"""Turns a consumer that no op computes into a `RowMap`: its heads, and a body of all other steps."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from grpo_ops._settings import decode
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import DECLARED, Interpreter, add_input, emit, is_fused_op, names_of
from grpo_ops.logits.passes.terms import RowInput, Term, look_up_rows, node_of, walk
from grpo_ops.ops.mapping.definition import LinearHead, OwnHead, RowMap
from grpo_ops.ops.mapping.run import run_row_map

_HEADS = steps.linear, steps.opaque_head
# These take a head's fp32 products as they are, as a folded tail would. Any other step gets the dtype that it recorded.
_UNROUNDED = {operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, torch.tanh, steps.cast}
_UNROUNDED |= {steps.copy, steps.detach, steps.slice_columns, steps.fill_columns, steps.restore}
USER_COPIES = 16  # a guess at what a user's function holds


def in_chunks(graph: fx.Graph, consumer: Term) -> Any:
    """A consumer's arguments `mask` and `reduction` are the engine's."""
    named, declaration = consumer.named, DECLARED.get(consumer.function)
    mask, reduction = node_of(named.get("mask")), named.get("reduction", "none")
    within = {"mask": None, "reduction": "none", "route": decode(KernelOptions, consumer.options).route}
    names = names_of(consumer.function)
    operands = [within.get(name, operand) for name, operand in named.items()] + list(consumer.operands[len(names) :])
    step, takes_fp32 = consumer.step, is_fused_op(consumer.function) or consumer.function is steps.map_rows
    if declaration is not None and declaration.on_chunks is not None:
        step = replace(step, function=declaration.on_chunks)
        operands = [(named | within)[name] for name in declaration.on_chunks.names]
    row_map, inputs = _MapBuilder(Term(step, tuple(operands), consumer.name), takes_fp32).build()
    results = emit(graph, run_row_map, row_map, mask, reduction, *inputs)
    if declaration is not None and (finish := declaration.finish) is not None:
        results = emit(graph, finish, results, *(node_of(named[name]) for name in finish.names[1:]))
    return results


class _MapBuilder:
    def __init__(self, consumer: Term, takes_fp32: bool) -> None:
        self._consumer, self._takes_fp32, self._terms = consumer, takes_fp32, walk(consumer)
        self._heads = [term for term in self._terms if term.function in _HEADS]
        operands = [operand for term in self._terms for operand in term.operands]
        rows = list(dict.fromkeys([consumer.hidden, *(each for each in operands if isinstance(each, RowInput))]))
        shared = [each for each in operands + [row.table for row in rows] if isinstance(each, fx.Node)]
        self._row_inputs, self._leaves = len(rows), [*rows, *dict.fromkeys(shared)]
        self._numbers: dict[Any, int] = {leaf: number for number, leaf in enumerate([*self._leaves, *self._heads])}
        self._body, self._written = fx.Graph(), dict[Any, Any]()
        self._underflows = False

    def build(self) -> tuple[RowMap, list[fx.Node]]:
        self._body.output(self._write(self._consumer))
        heads, trained = tuple(map(self._head, self._heads)), self._trained_leaves()
        # Each step's result may be saved for the backward pass, which needs about two more at a time.
        copies = len(self._terms) + 2 + (USER_COPIES if self._consumer.function is steps.map_rows else 0)
        row_map = RowMap(
            name=repr([(term.step, list(map(self._name_of, term.operands))) for term in self._terms]),
            heads=heads,
            body=Interpreter(self._body),
            row_inputs=self._row_inputs,
            reads=frozenset(self._numbers[leaf] for leaf in self._leaves if leaf in self._written),
            constant=frozenset(self._numbers[leaf] for leaf in self._leaves if leaf not in trained),
            copies=copies * (2 if any(term.step.dtype == torch.float64 for term in self._terms) else 1),
            options=self._consumer.options,
            underflows=self._underflows
            or any(isinstance(head, OwnHead) and head.dtype == torch.float16 for head in heads),
        )
        return row_map, [node_of(leaf) for leaf in self._leaves]

    def _name_of(self, operand: Any) -> Any:
        if isinstance(operand, Term):
            return "term", self._terms.index(operand)
        return ("input", self._numbers[operand]) if isinstance(operand, (RowInput, fx.Node)) else operand

    def _write(self, value: Any) -> Any:
        if not isinstance(value, (Term, RowInput, fx.Node)):
            return value
        if value not in self._written:
            if value in self._numbers:
                name = "products" if isinstance(value, Term) else node_of(value).name
                node = add_input(self._body, name, self._numbers[value])
                is_table = isinstance(value, RowInput) and value.table is not None
                node = emit(self._body, look_up_rows, self._write(value.table), node) if is_table else node  # type: ignore[union-attr]
            else:
                assert isinstance(value, Term)
                rounds = value.function not in _UNROUNDED and not (value is self._consumer and self._takes_fp32)
                self._underflows |= value.function is steps.cast and value.step.dtype == torch.float16
                node = emit(self._body, value.function, *[self._operand(each, rounds) for each in value.operands])
            self._written[value] = node
        return self._written[value]

    def _operand(self, operand: Any, rounds: bool) -> Any:
        node = self._write(operand)
        if rounds and isinstance(operand, Term) and operand.step.dtype in (torch.float16, torch.bfloat16):
            self._underflows |= operand.step.dtype == torch.float16
            return emit(self._body, steps.cast, node, operand.step.dtype)
        return node

    def _head(self, term: Term) -> LinearHead | OwnHead:
        named, numbers = term.named, self._numbers
        if term.function is steps.linear and not named["shard"]:
            hidden, weight, bias = (numbers.get(named[name]) for name in ("hidden", "weight", "bias"))
            assert hidden is not None
            assert weight is not None
            return LinearHead(hidden, weight, bias, None, named["dtype"])
        function, slots = term.function, [(numbers.get(each), each) for each in term.operands]
        constants = [None if number is not None else each for number, each in slots]
        taken = [number for number, _ in slots]
        assert term.step.dtype is not None
        return OwnHead(
            lambda inputs: function(
                *[each if n is None else inputs[n] for n, each in zip(taken, constants, strict=True)]
            ),
            numbers[term.hidden],
            tuple(numbers[each] for each in term.operands if isinstance(each, fx.Node)),
            term.step.width,
            term.step.dtype,
        )

    def _trained_leaves(self) -> set[Any]:
        """Those from which a gradient can flow to the consumer."""
        reached, pending = set[Any](), [self._consumer]
        while pending:
            term = pending.pop()
            if term.function is not steps.detach and (term.step.dtype is None or term.step.dtype.is_floating_point):
                new = [
                    each
                    for each in term.operands
                    if isinstance(each, (Term, RowInput, fx.Node)) and each not in reached
                ]
                reached.update(new, [each.table for each in new if isinstance(each, RowInput)])
                pending += [each for each in new if isinstance(each, Term)]
        return reached
