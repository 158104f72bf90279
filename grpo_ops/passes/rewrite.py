"""The pass: from a graph of steps to one that never materialises the logits."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from grpo_ops._settings import decode
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.passes import steps
from grpo_ops.passes.chunked import RowFunction, run_in_chunks
from grpo_ops.passes.consumers import fuse
from grpo_ops.passes.declarations import DECLARED
from grpo_ops.passes.fold import CannotFold
from grpo_ops.passes.graph import Kind, Role, Runnable, Step, Structure, emit, is_narrow, substitute, to_graph
from grpo_ops.passes.terms import RowInput, Term, TermReader, node_of, walk, write


@dataclass(frozen=True)
class Program:
    run: Runnable
    refusal: str | None  # why the consumer runs chunk by chunk and not in an op
    shares: bool  # whether it holds a sweep that other consumers may reuse


@functools.lru_cache(maxsize=512)
def program_for(structure: Structure) -> Program:
    return rewrite(to_graph(structure))


def rewrite(recorded: fx.Graph) -> Program:
    """A graph that ends in a consumer gets an op. Any other materialises the rows that it selects."""
    graph, refusal = fx.Graph(), None
    reader = TermReader(graph)
    values: dict[fx.Node, Any] = {}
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
    return Program(Runnable(graph), refusal, any("selections" in node.meta for node in graph.nodes))


def _reads_terms(step: Step, args: tuple[Any, ...]) -> bool:
    return all(isinstance(arg, Term) for arg, role in zip(args, step.roles, strict=True) if role is Role.LOGITS)


def _consume(graph: fx.Graph, consumer: Term) -> tuple[Any, str | None]:
    try:
        return fuse(graph, consumer), None
    except CannotFold as error:
        return _in_chunks(graph, consumer), str(error)


def _materialised(graph: fx.Graph, value: Any) -> Any:
    """A slice of a few columns is computed as a consumer, so that the columns beside it never are in full."""
    if not isinstance(value, Term):
        return value
    written: dict[Any, Any] = {}
    for term in walk(value):
        if term.function is steps.slice_columns and is_narrow(term.step.width, _widest(term)):
            step = replace(term.step, function=steps.take_columns, kind=Kind.CONSUMER)
            written[term] = _consume(graph, Term(step, term.operands, term.name))[0]
    return write(graph, value, written)


def _widest(term: Term) -> int:
    return max(each.step.width for each in walk(term))


def _in_chunks(graph: fx.Graph, consumer: Term) -> Any:
    if (declaration := DECLARED.get(consumer.function)) is None:
        return _chunk(graph, consumer, None)
    named, on_chunks, finish = consumer.named, declaration.on_chunks, declaration.finish
    route = decode(KernelOptions, consumer.options).route
    within = named | {"mask": None, "route": route}  # masked rows never get there
    step = consumer.step if on_chunks is None else replace(consumer.step, function=on_chunks)
    operands = tuple(within[name] for name in (declaration.names if on_chunks is None else on_chunks.names))
    results = _chunk(graph, Term(step, operands, consumer.name), node_of(named.get("mask")))
    return (
        results
        if finish is None
        else emit(graph, finish, results, *(node_of(named[name]) for name in finish.names[1:]))
    )


def _chunk(graph: fx.Graph, consumer: Term, mask: fx.Node | None) -> fx.Node:
    terms = walk(consumer)
    operands = [operand for term in terms for operand in term.operands]
    rows = list(dict.fromkeys([consumer.hidden, *(operand for operand in operands if isinstance(operand, RowInput))]))
    operands += [row.table for row in rows]
    shared = list(dict.fromkeys(operand for operand in operands if isinstance(operand, fx.Node)))
    body = fx.Graph()
    placeholders: dict[Any, Any] = {}
    leaves: list[RowInput | fx.Node] = [*rows, *shared]
    for number, leaf in enumerate(leaves):
        placeholders[leaf] = body.placeholder(node_of(leaf).name)
        placeholders[leaf].meta["input"] = number
    body.output(write(body, consumer, placeholders))
    # Each step's result may be saved for the backward pass, which needs about two more rows at a time.
    itemsize = 8 if any(term.step.dtype == torch.float64 for term in terms) else 4
    row_bytes = itemsize * _widest(consumer) * (len(terms) + 1)
    function = RowFunction(Runnable(body), len(rows), row_bytes, consumer.options)
    return emit(graph, run_in_chunks, function, mask, *(row.node for row in rows), *shared)
