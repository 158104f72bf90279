"""The recorder for `torch.compile`, and what backend.py needs to know about the nodes of Dynamo's graph.

Dynamo keeps a fake tensor on each node, its *example value*. Rules see those examples as they would see real tensors.
`DynamoRecorder` maps them back to their nodes, and where the eager recorder would compute, it adds nodes to the graph.

A recorded expression is evaluated later than the code that it stands for, so a write in between would change its
result. `may_write` finds such writes by running a node on fake tensors.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops.logits.passes.consumers import hollow_like
from grpo_ops.logits.passes.graph import Expression, emit, identity
from grpo_ops.logits.passes.rewrite import program_for
from grpo_ops.logits.recorder import Logits, Recorder, Storage, Unsupported
from grpo_ops.logits.taken import Taken
from grpo_ops.ops import public
from grpo_ops.ops.mapping.definition import RowMap
from grpo_ops.ops.mapping.run import register, run_registered, run_row_map

_SYMBOLIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZES = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, torch.ops.aten.sym_size.int)


class DynamoRecorder(Recorder):
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.grad_enabled = graph, torch.is_grad_enabled()
        self.outer_grad_modes: list[bool] = []  # around each inference mode that the graph has entered
        self.has_head = self.runs_at_once = False
        self.redundant_if_built = 0  # counts the added calls that are not worth it if the logits get built anyway
        self.added: list[fx.Node] = []
        self.captured: list[Tensor] = []  # what expressions hold; a write to one makes them wrong
        self.outdated: set[Storage] = set()  # those that `scale_view` has left behind
        self._nodes: dict[int, fx.Node] = {}  # by the id of their example
        self._reusable: dict[Hashable, fx.Node] = {}

    def example_of(self, node: fx.Node) -> Any:
        if "example_value" not in node.meta:
            raise Unsupported("one of its arguments is not a tensor or a number")
        self._nodes[id(node.meta["example_value"])] = node
        return node.meta["example_value"]

    def node_of(self, example: object) -> Any:
        """The node that gives an example. A constant stands for itself."""
        if id(example) in self._nodes and isinstance(example, (*_SYMBOLIC, tuple)):
            return self._nodes[id(example)]
        if isinstance(example, torch.SymInt):  # as from within a decomposition
            return self._size_node(example.node.expr)
        if isinstance(example, _SYMBOLIC):
            raise Unsupported("it needs a size that the graph does not hold")
        return example

    def _size_node(self, size: Any) -> fx.Node | int:
        """The node for a sympy expression, if it is made of sums and products of the graph's own sizes."""
        if size.is_Integer:
            return int(size)
        for node in self.graph.find_nodes(op="placeholder"):
            if isinstance(example := node.meta.get("example_value"), torch.SymInt) and example.node.expr == size:
                return node
        if not (size.is_Add or size.is_Mul):
            raise Unsupported("it needs a size that the graph does not hold")
        function = operator.add if size.is_Add else operator.mul
        return functools.reduce(lambda *pair: self._add(function, pair), map(self._size_node, size.args))

    def forget(self) -> None:
        self.captured.clear()
        self._reusable.clear()

    def example(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def capture(self, value: Any, *, keep: bool) -> Any:
        tensors = [leaf for leaf in nested_leaves(value) if isinstance(leaf, Tensor)]
        if keep and tensors and True in self.outer_grad_modes:
            raise Unsupported("autograd could not save its operand later, which was made in inference mode")
        self.captured += tensors
        return map_nested(value, self.node_of)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        # A consumer's several results have one node.
        nodes = (self.node_of(arg) if id(arg) in self._nodes else map_nested(arg, self.node_of) for arg in args)
        result = self.example_of(self._add(function, tuple(nodes)))
        if isinstance(result, tuple):
            parts = [self._add(_part, (self.node_of(result), number)) for number in range(len(result))]
            return tuple(self.example_of(part) for part in parts)
        return result

    def evaluate(self, expression: Expression) -> Any:
        result = self._taken.evaluate(expression, self._consume)
        return self.example_of(result if expression.step.function is hollow_like else self._add(fresh, (result,)))

    @property
    def _taken(self) -> Taken:
        return Taken(lambda function, *args: self._add(function, args))

    def _consume(self, expression: Expression) -> fx.Node:
        structure, inputs = expression.flat
        program = program_for(structure)
        if program.refusal is not None and not self.has_head:
            raise Unsupported(program.refusal)
        return program.run(inputs, lambda node, args, _: self._reuse(_target(node), args))

    def materialise(self, logits: Logits) -> fx.Node | None:
        """A node that computes only the part that `logits` shows, or None if that would take a loop over chunks."""
        expression = self._operand(logits)
        if any(node.target is run_row_map for node in program_for(expression.flat[0]).run.graph.nodes):
            return None
        return self._taken.evaluate(expression, self._build)

    def _build(self, expression: Expression) -> fx.Node:
        structure, inputs = expression.flat
        return program_for(structure).run(inputs, lambda node, args, _: self._add(_target(node), args))

    def scale_view(self, view: Logits, function: Callable[..., Any], factor: Tensor | float, result: Logits) -> None:
        """The view becomes a tensor of its own. Other views of its old storage are left to the original nodes."""
        self.outdated.add(view.storage)
        view.storage, view.views = replace(result.storage, like=view.like), ()

    def _reuse(self, function: Callable[..., Any], args: tuple[Any, ...]) -> fx.Node:
        """Adds a call, unless an equal one is in the graph. What was computed under no_grad serves only no_grad."""
        self.redundant_if_built += function in (run_row_map, public.linear_gather.overload)
        if function is run_row_map:
            function, args = run_registered, _registered(*args)
        wanted = function, identity(args)
        keys = [wanted]
        if function is public.linear_statistics.overload:  # any sweep of the same rows has their entropy and logsumexp
            named = public.linear_statistics.signature.name(args)
            keys.append((function, identity(list((named | {"tokens": None, "with_jacobian": None}).values()))))
            wanted = keys[-1] if named["tokens"] is None else wanted
        for grad_enabled in (True, self.grad_enabled):
            if (wanted, grad_enabled) in self._reusable:
                return self._reusable[wanted, grad_enabled]
        node = self._add(function, args)
        self._reusable.update({(key, self.grad_enabled): node for key in keys})
        return node

    def _add(self, function: Callable[..., Any], args: tuple[Any, ...]) -> fx.Node:
        with torch.set_grad_enabled(self.grad_enabled):
            example = function(*map_nested(args, _example))
        node = emit(self.graph, function, *args)
        if isinstance(node, fx.Node):
            node.meta["example_value"] = example
            self.added.append(node)
        return node


def fresh(results: Any) -> Any:
    """Copies, because consumers that share a sweep must not share memory."""
    return map_nested(results, lambda result: result.clone() if isinstance(result, Tensor) else result)


def _part(results: tuple[Any, ...], number: int) -> Any:
    return results[number]


def _target(call: fx.Node) -> Callable[..., Any]:
    assert callable(call.target)
    return call.target


def _example(value: object) -> object:
    return value.meta["example_value"] if isinstance(value, fx.Node) else value


def _registered(row_map: RowMap, mask: fx.Node | None, reduction: str, *inputs: Any) -> tuple[Any, ...]:
    """Turns the arguments of `run_row_map` into those of `run_registered`, whose only inputs are tensors."""
    examples = map_nested(inputs, _example)
    tensors = [node for node, example in zip(inputs, examples, strict=True) if isinstance(example, Tensor)]
    settings = [example for example in examples if not isinstance(example, Tensor)]
    for leaf in nested_leaves(settings):
        if isinstance(leaf, Tensor) or (isinstance(leaf, _SYMBOLIC) and has_free_unbacked_symbols([leaf])):
            raise Unsupported("one of its settings is known only when it runs")
    return register(row_map, examples), mask, reduction, *tensors


def with_nodes(logits: Logits, replacement: Callable[[fx.Node], fx.Node], copies: dict[Any, Any]) -> Logits:
    """A copy of `logits` in which each node is replaced. Calls with the same `copies` keep shared storage shared."""

    def visit(value: Any) -> Any:
        if isinstance(value, Expression) and value not in copies:
            copies[value] = replace(value, args=map_nested(value.args, visit))
        elif isinstance(value, Storage) and value not in copies:
            copies[value] = replace(value, expression=visit(value.expression), written_view=None, stacked=None)
        if isinstance(value, (Expression, Storage)):
            return copies[value]
        return replacement(value) if isinstance(value, fx.Node) else value

    return replace(logits, storage=visit(logits.storage), views=map_nested(logits.views, visit))


def function_of(node: fx.Node) -> Callable[..., Any] | None:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" and callable(node.target) else None


def arguments_of(node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The node's arguments, with `inplace` by name, as `__torch_function__` would get it."""
    function = function_of(node)
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    count = names.index("inplace") if "inplace" in names else len(node.args)
    return node.args[:count], dict(zip(names[count:], node.args[count:], strict=False)) | dict(node.kwargs)


def examples_of(nodes: object) -> list[Tensor]:
    examples = [node.meta.get("example_value") for node in nested_leaves(nodes) if isinstance(node, fx.Node)]
    return [example for example in nested_leaves(examples) if isinstance(example, Tensor)]


def overlap(first: list[Tensor], second: list[Tensor]) -> bool:
    return any(internals.share_memory(one, other) for one in first for other in second)


def reads_size(node: fx.Node) -> bool:
    return function_of(node) in _SIZES


def reads_no_values(node: fx.Node, source: fx.Node) -> bool:
    """Whether `node` uses `source` only for its size, or as a template."""
    name = getattr(function_of(node), "__name__", "")
    is_template = name.startswith("new_") or (name.endswith("_like") and getattr(torch, name, None) is node.target)
    return reads_size(node) or (is_template and node.args[:1] == (source,) and source not in node.args[1:])


def subgraphs_of(module: fx.GraphModule, node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that a node runs, if it is a checkpoint, a branch or an autograd function."""
    held = [operator.attrgetter(str(each.target))(module) for each in node.all_input_nodes if each.op == "get_attr"]
    return [each for each in held if isinstance(each, fx.GraphModule)] if internals.hides_code(node.target) else []


def may_write(module: fx.GraphModule, node: fx.Node, watched: list[Tensor]) -> bool:
    """Whether `node` may write to the memory of any of `watched`. If in doubt, it does."""
    function = function_of(node)
    if function is None:
        return False
    given = [tensor for tensor in examples_of(node.all_input_nodes) if overlap([tensor], watched)]
    if not given:
        return False
    if subgraphs := subgraphs_of(module, node):
        # A subgraph's own inputs need not be the same fake tensors.
        inner = [examples_of(list(subgraph.graph.find_nodes(op="placeholder"))) for subgraph in subgraphs]
        pairs = zip(subgraphs, inner, strict=True)
        return any(may_write(subgraph, each, own) for subgraph, own in pairs for each in subgraph.graph.nodes)
    if internals.hides_code(function) or internals.mutates_arguments(function):
        return True
    copies: dict[int, Tensor] = {}
    written: list[Any] = []

    def stand_in(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return copies.setdefault(id(value), value.new_empty_strided(value.shape, value.stride()))

    try:
        with torch.inference_mode(False), torch.no_grad():
            examples = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["example_value"])
            args, kwargs = map_nested(examples, stand_in)
            with internals.noting_writes(written):
                function(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, LookupError):
        return True
    targets = [each for each in nested_leaves(written) if isinstance(each, Tensor)]
    return overlap(targets, [copies[id(tensor)] for tensor in given])
