"""The steps that are recorded on logits, the FX graphs that are made of them, and the interpreter for those.

Recording builds an `Expression`: an immutable tree of steps, which holds the real tensors. `flat` parts it into
those inputs and a `Structure` without them. The structure is the same for every batch, so the pass runs once for it:

    linear(hidden, weight) / 0.7
    ->  structure: linear(Input(0), Input(1), ...), truediv(Result(0), Input(2))
        inputs:    [hidden, weight, 0.7]

`DECLARED` is the one table of what the pass can rewrite. `fold` adds the steps that fold into a head's arguments, and
`consumers` adds those that an op computes.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from grpo_ops._nested import map_nested
from grpo_ops.ops.schema import Op, Signature

_CONSTANTS = (type(None), bool, str, torch.dtype, torch.memory_format)  # part of a structure, and never inputs


class _Label(enum.Enum):
    __hash__ = object.__hash__  # an enum's own is Python, and each recorded call hashes many


class Kind(_Label):
    """What a step does to the rows."""

    ROWWISE = enum.auto()  # each row of the result depends on that row of the operands alone
    SELECTION = enum.auto()  # picks or rearranges rows
    VIEW = enum.auto()  # any other view; the vocabulary is no longer known to be the last dimension
    CONSUMER = enum.auto()  # row-wise, with a result that is small enough to compute


class Role(_Label):
    """What an argument is to the rows."""

    LOGITS = enum.auto()
    ROW = enum.auto()  # a tensor that differs between rows
    ROW_FACTOR = enum.auto()  # the same, with one number per row and no gradient
    TABLE = enum.auto()  # a tensor as wide as the logits, which some of their rows share, such as [B, 1, V]
    COLUMN = enum.auto()  # a [V] tensor
    SCALAR = enum.auto()  # a 0-d tensor with no gradient
    FACTOR = enum.auto()  # a finite number other than 0
    SHARED = enum.auto()  # anything else that is the same for all rows


@dataclass(frozen=True)
class Step:
    """All that the pass may know about an operation. Sizes and numbers are left out: one graph serves all batches."""

    function: Callable[..., Any]
    kind: Kind
    roles: tuple[Role, ...]
    dtype: torch.dtype | None  # of the result
    width: int = 0  # the size of the last dimension, where it is known

    @property
    def name(self) -> str:
        return self.function.__name__.removesuffix(".default").strip("_")


def is_narrow(width: int, vocabulary_size: int) -> bool:
    """Whether this many columns are a selection, like those that `gather` takes, and no longer the logits."""
    return width <= max(1, vocabulary_size // 4)


@dataclass(frozen=True, eq=False)
class Expression:
    """A step on its arguments, some of which are expressions themselves."""

    step: Step
    args: tuple[Any, ...]
    tracked: bool  # whether gradients could flow from it
    depth: int
    taken: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)  # values that `Taken` has seen

    @functools.cached_property
    def flat(self) -> tuple["Structure", tuple[Any, ...]]:
        """Its structure, and the tensors, sizes and numbers that it runs on."""
        flattener = _Flattener()
        flattener.visit(self)
        return tuple(flattener.steps), tuple(flattener.inputs)


@dataclass(frozen=True, eq=False)
class Input:
    """Stands for the input of this number."""

    number: int


@dataclass(frozen=True, eq=False)
class Result:
    """Stands for the result of the step of this number."""

    number: int


_input, _result = functools.cache(Input), functools.cache(Result)  # one of each, which then compares by identity


Structure = tuple[tuple[Step, tuple[Hashable, ...]], ...]  # steps in order; arguments are Inputs, Results or constants


class _Flattener:
    """Equal steps on equal arguments become one, which is how the pass sees that two branches share their logits."""

    def __init__(self) -> None:
        self.steps: dict[tuple[Step, tuple[Hashable, ...]], Result] = {}
        self.inputs: list[Any] = []
        self._seen: dict[Hashable, Input | Result] = {}

    def visit(self, value: Any) -> Hashable:
        """The `Result` that stands for an expression, or the `Input` for anything else that is not a constant."""
        is_expression = type(value) is Expression
        key = id(value) if is_expression or isinstance(value, torch.Tensor) else identity(value)
        if (found := self._seen.get(key)) is not None:
            return found
        if is_expression:
            entry = value.step, tuple([arg if isinstance(arg, _CONSTANTS) else self.visit(arg) for arg in value.args])
            found = self.steps.setdefault(entry, _result(len(self.steps)))
        else:
            found = _input(len(self.inputs))
            self.inputs.append(value)
        self._seen[key] = found
        return found


def identity(value: object) -> object:
    """A key that is equal for interchangeable arguments: numbers by type and value, and tensors by identity."""
    if value is None or type(value) is int:
        return int, value
    if isinstance(value, (tuple, list)):
        return isinstance(value, tuple), *map(identity, value)
    if isinstance(value, slice):
        return slice, identity(value.start), identity(value.stop), identity(value.step)
    return (type(value), repr(value)) if isinstance(value, (int, float, *_CONSTANTS)) else id(value)


def to_graph(structure: Structure, constants: Sequence[object] | None = None) -> fx.Graph:
    """An FX graph with a placeholder for each input. Given the inputs as `constants`, it shows numbers in place."""
    graph = fx.Graph()
    values: dict[Hashable, Any] = {}
    for step, args in structure:
        names = names_of(step.function)
        for position, arg in enumerate(args):
            if not isinstance(arg, Input) or arg in values:
                continue
            if constants is not None and isinstance(constants[arg.number], (int, float, tuple, slice)):
                values[arg] = constants[arg.number]
            else:
                values[arg] = add_input(graph, names[position] if position < len(names) else "operand", arg.number)
    for number, (step, args) in enumerate(structure):
        resolved: Any = tuple(values[arg] if isinstance(arg, (Input, Result)) else arg for arg in args)
        node = values[_result(number)] = graph.create_node("call_function", step.function, resolved, name=step.name)
        node.meta["step"] = step
    graph.output(node)
    return graph


def emit(graph: fx.Graph, function: Callable[..., Any], *args: Any) -> Any:
    """Adds a call to the graph, or makes it now if every argument is a number."""
    if all(isinstance(arg, (int, float)) for arg in args):
        return function(*args)
    name = function.__name__.removesuffix(".default").strip("_")
    return graph.create_node("call_function", function, args, name=name)


def substitute(value: object, values: Mapping[fx.Node, object]) -> Any:
    return map_nested(value, lambda leaf: values[leaf] if isinstance(leaf, fx.Node) else leaf)


def add_input(graph: fx.Graph, name: str, number: int) -> fx.Node:
    """Adds a placeholder that `Interpreter` fills with the input of this number."""
    node = graph.placeholder(name)
    node.meta["input"] = number
    return node


# Takes an `fx.Node`, its arguments' values, and a function that looks up the values of any other nodes.
RunNode = Callable[[Any, tuple[Any, ...], Callable[[Any], Any]], Any]


class Interpreter:
    """Runs a graph on a list of inputs, and frees each result after its last use.

    A `GraphModule` would generate source code for each graph, and never free it. Dynamo traces this class when it
    fuses the body of a row map, so a plain call reads only numbers and functions, and never an `fx.Node`.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._nodes = [node for node in graph.nodes if node.op == "call_function"]
        results = {node: _result(number) for number, node in enumerate(self._nodes)}
        inputs = {node: _input(node.meta["input"]) for node in graph.find_nodes(op="placeholder")}
        self._places: dict[fx.Node, Input | Result] = {**inputs, **results}
        last_user = {used: node for node in graph.nodes for used in node.all_input_nodes if used in results}
        self._calls: list[tuple[Any, tuple[Any, ...], list[int]]] = []  # function, arguments, and the results to free
        for node in self._nodes:
            expiring = [results[used].number for used in node.all_input_nodes if last_user.get(used) is node]
            self._calls.append((node.target, substitute(node.args, self._places), expiring))
        self._output = substitute(graph.output_node().args[0], self._places)

    def __call__(self, inputs: Sequence[Any], run_node: RunNode | None = None) -> Any:
        """`run_node`, if given, runs each node in place of its target."""
        results: list[Any] = []

        def read(place: object) -> Any:
            if isinstance(place, Result):
                return results[place.number]
            return inputs[place.number] if isinstance(place, Input) else place

        def resolve(nodes: object) -> Any:
            return map_nested(nodes, lambda leaf: read(self._places[leaf]) if isinstance(leaf, fx.Node) else leaf)

        for number, (function, args, expiring) in enumerate(self._calls):
            if run_node is None:
                results.append(function(*map_nested(args, read)))
            else:
                results.append(run_node(self._nodes[number], map_nested(args, read), resolve))
            for expired in expiring:
                results[expired] = None
        return map_nested(self._output, read)


Rewrite = Callable[..., Any]  # takes the new graph, the term, and then the term's operands


@dataclass(frozen=True)
class Declaration:
    """How the pass rewrites one function."""

    rewrite: Rewrite
    names: tuple[str, ...]  # of the function's arguments, where it is one of ours
    rows: Collection[str] = ()  # a consumer's arguments that have an entry for each row of the logits
    fused: Op[..., Any] | None = None  # for an op on logits: its twin, which takes heads
    on_chunks: Signature | None = None  # what runs on each chunk if the tail does not fold; by default, the function
    finish: Signature | None = None  # what then runs on all chunks' results

    @property
    def defaults(self) -> dict[str, Any]:
        defaults = {} if self.fused is None else self.fused.signature.defaults
        return {name: value for name, value in defaults.items() if name in self.names}


DECLARED: dict[object, Declaration] = {}


def rewrites(*functions: Callable[..., Any], rows: Collection[str] = ()) -> Callable[[Rewrite], Rewrite]:
    """Declares the decorated function as the rule for each of `functions`. `rows` is as in `Declaration`."""

    def declare(rewrite: Rewrite) -> Rewrite:
        for function in functions:
            parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
            names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
            DECLARED[function] = Declaration(rewrite, names, rows)
        return rewrite

    return declare


def names_of(function: object) -> tuple[str, ...]:
    return DECLARED[function].names if function in DECLARED else ()


def is_fused_op(function: object) -> bool:
    return function in DECLARED and DECLARED[function].fused is not None
