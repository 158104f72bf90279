"""The fallback for a consumer that no op computes: runs its recorded steps on a few rows at a time.

That is slower than an op, but its memory is just as bounded. The steps become a `RowMap`, whose heads are the GEMMs
and whose body is everything else:

    logsumexp(linear(hidden, weight) * gains)  # a factor for each column does not fold
    ->  run_row_map(RowMap(heads=[linear], body=logsumexp(products * gains)), hidden, weight, gains)
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from grpo_ops._settings import decode
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import DECLARED, Input, Interpreter, add_input, emit, is_fused_op
from grpo_ops.logits.passes.terms import RowInput, Term, look_up_rows, node_of, walk
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.mapping.definition import HeadFunction, RowMap
from grpo_ops.ops.mapping.run import run_row_map

_HEADS = steps.linear, steps.opaque_head
# These take a head's fp32 products as they are, as a folded tail would. Any other step gets the dtype that it recorded.
_UNROUNDED = {operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, torch.tanh, steps.cast}
_UNROUNDED |= {steps.copy, steps.detach, steps.slice_columns, steps.fill_columns, steps.restore}
USER_COPIES = 16  # a guess at `RowMap.copies` for a user's function


def in_chunks(graph: fx.Graph, consumer: Term) -> fx.Node:
    named = consumer.named
    # The row map applies the mask and the reduction, so the body gets neither.
    mask, reduction = node_of(named.get("mask")), named.get("reduction", "none")
    in_body = named | {"mask": None, "reduction": "none", "route": decode(KernelOptions, consumer.options).route}
    declaration = DECLARED.get(consumer.function)
    if declaration is not None and declaration.on_chunks is not None:
        step = replace(consumer.step, function=declaration.on_chunks)
        operands = tuple(in_body[name] for name in declaration.on_chunks.names)
    else:
        step = consumer.step
        operands = (*(in_body[name] for name in named), *consumer.operands[len(named) :])
    takes_fp32 = is_fused_op(consumer.function) or consumer.function is steps.map_rows
    row_map, inputs = _MapBuilder(Term(step, operands, consumer.name), takes_fp32).build()
    results = emit(graph, run_row_map, row_map, mask, reduction, *inputs)
    if declaration is not None and declaration.finish is not None:
        others = (node_of(named[name]) for name in declaration.finish.names[1:])
        results = emit(graph, declaration.finish, results, *others)
    return results


class _MapBuilder:
    def __init__(self, consumer: Term, takes_fp32: bool) -> None:
        self._consumer = consumer
        self._takes_fp32 = takes_fp32  # whether the consumer gets its logits unrounded
        self._terms = walk(consumer)
        self._heads = [term for term in self._terms if term.function in _HEADS]
        operands = [operand for term in self._terms for operand in term.operands]
        rows = list(dict.fromkeys([consumer.hidden, *(each for each in operands if isinstance(each, RowInput))]))
        shared = [each for each in operands + [row.table for row in rows] if isinstance(each, fx.Node)]
        self._row_inputs = len(rows)
        self._leaves = [*rows, *dict.fromkeys(shared)]  # the map's inputs
        # The body's arguments: the inputs, and then each head's products.
        self._numbers: dict[object, int] = {each: number for number, each in enumerate([*self._leaves, *self._heads])}
        self._body = fx.Graph()
        self._written: dict[object, fx.Node] = {}
        self._underflows = False

    def build(self) -> tuple[RowMap, list[fx.Node]]:
        """The map, and the nodes of its inputs."""
        self._body.output(self._write(self._consumer))
        heads = tuple(map(self._head, self._heads))
        has_fp16_head = any(isinstance(head, HeadFunction) and head.dtype == torch.float16 for head in heads)
        trained = self._trained_leaves()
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
            underflows=self._underflows or has_fp16_head,
        )
        return row_map, [node_of(leaf) for leaf in self._leaves]

    def _name_of(self, operand: object) -> object:
        if isinstance(operand, Term):
            return "term", self._terms.index(operand)
        return ("input", self._numbers[operand]) if isinstance(operand, (RowInput, fx.Node)) else operand

    def _write(self, value: Any) -> Any:
        """The value as the body has it. A constant stays as it is."""
        if not isinstance(value, (Term, RowInput, fx.Node)):
            return value
        if value not in self._written:
            if isinstance(value, Term) and value.function not in _HEADS:
                self._written[value] = self._write_step(value)
            else:
                self._written[value] = self._write_argument(value)
        return self._written[value]

    def _write_argument(self, value: Term | RowInput | fx.Node) -> fx.Node:
        name = "products" if isinstance(value, Term) else node_of(value).name
        node = add_input(self._body, name, self._numbers[value])
        if isinstance(value, RowInput) and value.table is not None:
            return emit(self._body, look_up_rows, self._write(value.table), node)
        return node

    def _write_step(self, term: Term) -> fx.Node:
        rounds = term.function not in _UNROUNDED and not (term is self._consumer and self._takes_fp32)
        self._underflows |= term.function is steps.cast and term.step.dtype == torch.float16
        args = []
        for operand in term.operands:
            arg = self._write(operand)
            if rounds and isinstance(operand, Term) and operand.step.dtype in (torch.float16, torch.bfloat16):
                self._underflows |= operand.step.dtype == torch.float16
                arg = emit(self._body, steps.cast, arg, operand.step.dtype)
            args.append(arg)
        return emit(self._body, term.function, *args)

    def _head(self, term: Term) -> HeadArgs[int] | HeadFunction:
        named, numbers = term.named, self._numbers
        if term.function is steps.linear and not named["shard"]:
            return HeadArgs(
                hidden=numbers[named["hidden"]],
                weight=numbers[named["weight"]],
                bias=numbers.get(named["bias"]),
                adapter=None,
                scale=1.0,
                softcap=None,
                dtype=named["dtype"],
                shard=None,
                options=decode(KernelOptions, self._consumer.options),
            )
        function = term.function
        args = [Input(numbers[each]) if each in numbers else each for each in term.operands]
        assert term.step.dtype is not None
        return HeadFunction(
            function=lambda inputs: function(*[inputs[arg.number] if isinstance(arg, Input) else arg for arg in args]),
            hidden=numbers[term.hidden],
            parameters=tuple(numbers[each] for each in term.operands if isinstance(each, fx.Node)),
            width=term.step.width,
            dtype=term.step.dtype,
        )

    def _trained_leaves(self) -> set[object]:
        """Everything from which a gradient can flow to the consumer."""
        reached: set[object] = set()
        pending = [self._consumer]
        while pending:
            term = pending.pop()
            if term.function is steps.detach or not (term.step.dtype is None or term.step.dtype.is_floating_point):
                continue
            for operand in term.operands:
                if isinstance(operand, Term) and operand not in reached:
                    pending.append(operand)
                if isinstance(operand, (Term, RowInput, fx.Node)):
                    reached.add(operand)
                if isinstance(operand, RowInput):
                    reached.add(operand.table)
        return reached
