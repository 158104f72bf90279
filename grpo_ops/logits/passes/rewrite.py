"""The pass itself: from a graph of recorded steps to a program that computes no more logits than it must.

A graph that ends in a consumer becomes a call of an op, or else a loop over chunks. Any other graph asks for the
logits themselves, and then only the rows that it selects are computed:

    linear(hidden, weight)[:, -1]  ->  linear(hidden[:, -1], weight)
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.chunked import in_chunks
from grpo_ops.logits.passes.consumers import Value, fuse
from grpo_ops.logits.passes.fold import CannotFold
from grpo_ops.logits.passes.graph import Interpreter, Kind, Role, Step, Structure, emit, is_narrow, substitute, to_graph
from grpo_ops.logits.passes.terms import Term, TermReader, walk, write


@dataclass(frozen=True)
class Program:
    run: Interpreter
    refusal: str | None  # why the consumer runs chunk by chunk and not in an op
    shares: bool  # whether it holds a sweep that other consumers may reuse


@functools.lru_cache(maxsize=512)
def program_for(structure: Structure) -> Program:
    return rewrite(to_graph(structure))


def rewrite(recorded: fx.Graph) -> Program:
    graph = fx.Graph()
    refusal = None
    reader = TermReader(graph)
    values: dict[fx.Node, object] = {}  # a term while the logits are deferred, and else what is in the new graph
    for node in recorded.nodes:
        if node.op == "placeholder":
            values[node] = graph.node_copy(node)
            continue
        args = substitute(node.args, values)
        if node.op == "output":
            graph.output(_materialised(graph, args[0]))
            continue
        step: Step = node.meta["step"]
        if step.kind is Kind.VIEW or not _reads_terms(step, args):
            values[node] = emit(graph, step.function, *(_materialised(graph, arg) for arg in args))
        elif step.kind is not Kind.CONSUMER:
            values[node] = reader.read(step, args, node.name)
        else:
            values[node], refusal = _consume(graph, reader.read(step, args, node.name))
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)
    return Program(Interpreter(graph), refusal, any("selections" in node.meta for node in graph.nodes))


def _reads_terms(step: Step, args: tuple[object, ...]) -> bool:
    """Whether all of the step's logits are still deferred."""
    return all(isinstance(arg, Term) for arg, role in zip(args, step.roles, strict=True) if role is Role.LOGITS)


def _consume(graph: fx.Graph, consumer: Term) -> tuple[Value, str | None]:
    """The consumer's result, and why no op computes it if none does."""
    try:
        return fuse(graph, consumer), None
    except CannotFold as error:
        return in_chunks(graph, consumer), str(error)


# linear(hidden, weight)[..., :2]  ->  linear_gather(hidden, weight, ids=[0, 1])
def _materialised(graph: fx.Graph, value: Any) -> Any:
    """Writes a term out as plain steps. A slice of a few columns is a consumer, so that the others are never built."""
    if not isinstance(value, Term):
        return value
    written: dict[object, object] = {}
    built = walk(value, until=_is_few_columns)
    for term in filter(_is_few_columns, built):
        if term.first_head not in built:  # or the same logit would have two values
            step = replace(term.step, function=steps.take_columns, kind=Kind.CONSUMER)
            written[term] = _consume(graph, Term(step, term.operands, term.name))[0]
    return write(graph, value, written)


def _is_few_columns(term: Term) -> bool:
    is_slice = term.function is steps.slice_columns
    return is_slice and is_narrow(term.step.width, max(each.step.width for each in walk(term)))
