"""`torch.compile(step, backend="grpo_ops")`: fuses the heads in Dynamo's graph, and hands it to Inductor.

`Walk` visits the nodes in order. It takes the result of each `linear` for logits, and follows them with the same rules
as eager code. Where it meets a consumer, it adds an op and gives that the consumer's users:

    z = linear(hidden, weight)                    ->  linear_statistics(hidden[:, :-1], weight, tokens)
    z[:, :-1].log_softmax(-1).gather(-1, tokens)

The original nodes are never changed, and are removed at the end only if nothing needs them. So where no rule applies,
the graph still builds the logits, and is still right. If the `linear` was probably a head, a warning says so.
"""

import math
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._settings import encode
from grpo_ops.kernels.options import check_options
from grpo_ops.logits.dynamo import (
    DynamoRecorder,
    arguments_of,
    examples_of,
    function_of,
    may_write,
    overlap,
    reads_no_values,
    reads_size,
    subgraphs_of,
    with_nodes,
)
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.consumers import hollow_like
from grpo_ops.logits.passes.graph import Expression, Role, is_fused_op, is_narrow
from grpo_ops.logits.recorder import Logits, Unsupported
from grpo_ops.logits.rules import has_rule, record_call, writes_in_place

_SCORING = ("log_softmax", "cross_entropy")  # a `linear` whose result reaches one of these is a head
_VOCABULARY_RATIO = 8  # no layer but a head widens its input this much


def backend(graph_module: fx.GraphModule, example_inputs: list[Any], **settings: Any) -> Callable[..., Any]:
    """`options={"grpo_ops": KernelOptions(...)}` is for the ops. Any other options, or else `mode`, are Inductor's."""
    others = dict(settings.get("options") or {})
    options = others.pop("grpo_ops", None)
    check_options(options, 'options["grpo_ops"]')
    fuse_heads(graph_module, encode(options))
    return internals.inductor(settings.get("mode"), others)(graph_module, example_inputs)


def fuse_heads(graph_module: fx.GraphModule, options: str = "") -> None:
    """Rewrites the graph in place. The encoded `options` go to each op that has none of its own."""
    Walk(graph_module, torch.nn.functional.linear).run()
    for module in graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                if getattr(node.target, "namespace", None) == "grpo_ops":
                    _default_options(node, options)
            module.recompile()


def _default_options(op: fx.Node, options: str) -> None:
    for position, name in enumerate(internals.argument_names(op.target)[: len(op.args)]):
        if name.endswith("options") and not op.args[position]:
            op.update_arg(position, options)


class Walk:
    """One rewrite of one graph.

    `gemm` is `steps.linear`, whose calls are all heads, or torch's own `linear`, any call of which may be one. Without
    `keeps_outputs`, logits that the graph returns are replaced by what they are made from, for defer.py to defer again.
    """

    def __init__(self, module: fx.GraphModule, gemm: Callable[..., Tensor], *, keeps_outputs: bool = True) -> None:
        self.module, self.graph, self.recorder = module, module.graph, DynamoRecorder(module.graph)
        self.gemm, self.keeps_outputs = gemm, keeps_outputs
        self.values: dict[fx.Node, Any] = {}  # the `Logits`, or tuple of them, of each node that is followed
        self.heads: dict[fx.Node, fx.Node] = {}  # the `linear` behind each of those nodes
        self.known_heads: set[fx.Node] = set()  # each `linear` that is certainly a head
        self.reasons: dict[fx.Node, str] = {}  # why a node could not be recorded
        self.forgotten: set[fx.Node] = set()  # the nodes that a write has removed from `values`
        self.replaced: dict[fx.Node, fx.Node] = {}  # what has replaced each consumer that gathers, or runs in chunks
        self.returned: dict[int, Logits] = {}  # the outputs that were taken out, by position
        self.operands: list[fx.Node] = []  # what those are made from: the graph now returns these last

    def run(self) -> None:
        examples = [node.meta.get("example_value") for node in self.graph.nodes]
        with internals.dynamo_s_fake_mode(nested_leaves(examples)):
            for node in list(self.graph.nodes):
                with self.graph.inserting_before(node):
                    self._visit(node)
        self._undo_needless_chunks()
        if not self.keeps_outputs:
            self._return_operands()
        self._remove_unused()
        self._warn_of_materialised_logits()
        self.module.recompile()

    def _visit(self, node: fx.Node) -> None:
        function = function_of(node)
        if node.op == "output" and not self.keeps_outputs:
            self._materialise_small_outputs(node)
        elif function is None or self._follow_grad_mode(node, function):
            return
        elif reads_size(node):
            self._visit_size(node)
        elif not self._record(node, function):
            self._visit_other(node)
        elif overlap(
            _written_by_rule(node), self.recorder.captured
        ):  # it wrote to one `linear`'s result, which is another's input
            self._forget()

    def _visit_size(self, node: fx.Node) -> None:
        """Reads a size that depends on data, as after `logits[mask]`, from the hidden states instead."""
        source = node.all_input_nodes[0]
        logits = self.values.get(source)
        if not isinstance(logits, Logits) or not logits.has_rows or function_of(node) is Tensor.stride:
            return
        if has_free_unbacked_symbols(logits.like) and isinstance(logits.shape[-1], int):
            hollow = self.recorder.node_of(self.recorder.consume(hollow_like, logits, logits.shape[-1]))
            node.replace_input_with(source, hollow)

    def _follow_grad_mode(self, node: fx.Node, function: Callable[..., Any]) -> bool:
        """Returns whether the node switches grad mode, and if so tells the recorder."""
        recorder, name = self.recorder, internals.grad_mode_function(function)
        if name == "set":
            recorder.grad_enabled = bool(node.args[0])
        elif name == "enter inference":
            recorder.outer_grad_modes.append(recorder.grad_enabled)
            recorder.grad_enabled = not node.args[0]
        elif name == "exit inference" and recorder.outer_grad_modes:
            recorder.grad_enabled = recorder.outer_grad_modes.pop()
        return name is not None

    def _record(self, node: fx.Node, function: Callable[..., Any]) -> bool:
        """Returns whether the node is a `linear`, or a use of logits that a rule covers."""
        sources = [source for source in node.all_input_nodes if source in self.values]
        if sources and (getattr(function, "__name__", None) in _SCORING or is_fused_op(function)):
            self.known_heads.add(self.heads[sources[0]])
        self.recorder.has_head = any(self._is_head(self.heads[source]) for source in sources)
        try:
            if function is self.gemm:
                self.values[node], self.heads[node] = self._root(node), node
            elif sources:
                self._follow(node, function, self.heads[sources[0]])
        except (Unsupported, RuntimeError) as refusal:  # the second is a question about a data-dependent size
            self.reasons[node] = str(refusal).splitlines()[0]
        return node in self.heads

    def _is_head(self, linear: fx.Node) -> bool:
        return linear in self.known_heads or _is_wide(linear)

    def _visit_other(self, node: fx.Node) -> None:
        """Handles a node that stays as it is."""
        if may_write(self.module, node, [*self.recorder.captured, *examples_of(list(self.values))]):
            self._forget()
        for subgraph in subgraphs_of(self.module, node):
            walk = Walk(subgraph, self.gemm)
            walk.recorder.grad_enabled = self.recorder.grad_enabled
            if internals.is_checkpoint(node.target):
                self._visit_checkpoint(node, walk)
            else:
                walk.run()
        if self.gemm is steps.linear:
            for source in node.all_input_nodes:
                if not reads_no_values(node, source) and not overlap(examples_of(node), examples_of(source)):
                    self._materialise_part(source, node)

    def _forget(self) -> None:
        """Stops following all logits, after a write that may have changed them or their operands."""
        self.forgotten.update(self.values)
        self.values.clear()
        self.recorder.forget()

    def _root(self, node: fx.Node) -> Logits:
        named = dict(zip(("input", "weight", "bias", "dtype", "shard", "options"), node.args, strict=False))
        operands: list[Any] = [(named | dict(node.kwargs)).get(name) for name in ("input", "weight", "bias")]
        hidden, weight, bias = (operand and self.recorder.example_of(operand) for operand in operands)
        like = self.recorder.example_of(node)
        if self.gemm is steps.linear:
            self.known_heads.add(node)
        if weight.ndim != 2 or type(weight) is not type(like) or hasattr(weight, "__tensor_flatten__"):
            raise Unsupported("its weight is a tensor subclass")
        args = hidden, weight, bias, like.dtype, "", named.get("options", "")
        return self.recorder.root(steps.linear, [Role.ROW, *[Role.SHARED] * 5], args, like)

    def _current(self, node: object) -> Logits | None:
        """The node's `Logits`, if they are still right."""
        value = self.values.get(node) if isinstance(node, fx.Node) else None
        return value if isinstance(value, Logits) and value.storage not in self.recorder.outdated else None

    def _visit_checkpoint(self, node: fx.Node, walk: "Walk") -> None:
        """Passes in what the logits are made from, and the logits themselves only if the subgraph still needs them."""
        given: dict[fx.Node, Any] = dict(zip(walk.graph.find_nodes(op="placeholder"), node.args[1:], strict=True))
        inside = {outer: inner for inner, outer in given.items()}

        def pass_in(outer: fx.Node) -> fx.Node:
            if outer not in inside:
                with walk.graph.inserting_after(list(given)[-1]):
                    inside[outer] = walk.graph.placeholder(f"operand_{outer.name}")
                given[inside[outer]] = outer
                inside[outer].meta["example_value"] = outer.meta["example_value"]
            walk.recorder.captured += examples_of(outer)
            return inside[outer]

        copies: dict[Any, Any] = {}
        for inner, outer in list(given.items()):
            if (logits := self._current(outer)) is not None:
                walk.values[inner], walk.heads[inner] = with_nodes(logits, pass_in, copies), inner
        walk.run()
        left = set(walk.graph.nodes)
        node.args = node.args[0], *(outer for inner, outer in given.items() if inner in left)

    def _materialise_part(self, source: fx.Node, reader: fx.Node) -> None:
        """Computes a slice of the logits on its own, for a node that reads only that slice."""
        if (logits := self._current(source)) is None:
            return
        is_small = _is_small(logits)
        is_slice = logits.views and all(step.function is steps.index_rows for step, _ in logits.views)
        if (is_small or is_slice) and (part := self.recorder.materialise(logits)) is not None:
            reader.replace_input_with(source, part)
            if not is_small:
                _warn(reader, source, self.reasons.get(reader, "it needs their values"))

    def _materialise_small_outputs(self, output: fx.Node) -> None:
        """Returns a small part as an ordinary tensor, which cannot go stale, unless another output is a view of it."""
        for source in output.all_input_nodes:
            logits = self._current(source)
            others = [each for each in output.all_input_nodes if each is not source]
            if logits is not None and _is_small(logits) and not overlap(examples_of(source), examples_of(others)):
                self._materialise_part(source, output)

    def _follow(self, node: fx.Node, function: Callable[..., Any], head: fx.Node) -> None:
        """Applies the node's rule. A result that is not logits replaces the node."""

        def known(arg: object) -> object:
            if not isinstance(arg, fx.Node):
                return arg
            return self.values[arg] if arg in self.values else self.recorder.example_of(arg)

        args, kwargs = map_nested(arguments_of(node), known)
        before = self.recorder.redundant_if_built
        if any(isinstance(leaf, Logits) and leaf.storage in self.recorder.outdated for leaf in nested_leaves(args)):
            raise Unsupported("a view of them was written to")
        if function is operator.getitem and isinstance(args[0], tuple):
            result = args[0][args[1]]
        else:
            in_float32 = getattr(node.meta.get("example_value"), "dtype", None) == torch.float32
            result = record_call(self.recorder, function, args, kwargs, in_float32=in_float32)
            dtypes = [leaf.dtype for leaf in nested_leaves(result) if isinstance(leaf, (Logits, Tensor))]
            if not has_rule(function) and dtypes != [example.dtype for example in examples_of(node)]:
                raise Unsupported("autocast changes its dtype")
        if result is None or isinstance(nested_leaves(result)[0], Logits):
            self.values[node] = result
        else:
            replacement = self.recorder.node_of(result)
            node.replace_all_uses_with(replacement)
            if self.recorder.redundant_if_built > before:
                self.replaced[node] = replacement
        self.heads[node] = head

    def _materialised_heads(self) -> set[fx.Node]:
        return {
            self.heads[source]
            for node in self.graph.nodes
            if self._needs_real_inputs(node)
            for source in self._logits_read_by(node)
            if node.op != "output" or self.keeps_outputs or self._current(source) is None
        }

    def _undo_needless_chunks(self) -> None:
        """If the logits are built anyway, consumers that would gather or run in chunks read them instead."""
        needed = self._materialised_heads() if self.replaced else set()
        for node, replacement in self.replaced.items():
            if self.heads[node] in needed:
                replacement.replace_all_uses_with(node)

    def _return_operands(self) -> None:
        """Makes the graph return what logits are made from in their place, unless it has to build them anyway."""
        output: Any = self.graph.output_node()
        needed = self._materialised_heads()
        self.returned = {
            position: self.values[node]
            for position, node in enumerate(output.args[0])
            if node in self.heads and self.heads[node] not in needed
        }
        operands: dict[fx.Node, fx.Node] = {}
        for logits in self.returned.values():
            with_nodes(logits, lambda node: operands.setdefault(node, node), {})
        self.operands = list(operands)
        kept = [node for position, node in enumerate(output.args[0]) if position not in self.returned]
        output.args = ((*kept, *operands),)

    def _remove_unused(self) -> None:
        """Erases the followed and added nodes without users. A write stays if a later node reads the same memory."""
        removable = {*self.heads, *self.recorder.added}
        read: list[Tensor] = []
        for node in reversed(self.graph.nodes):
            if node in removable and not node.users and not overlap(_written_by_rule(node), read):
                self.graph.erase_node(node)
            else:
                read += examples_of([each for each in node.all_input_nodes if not reads_no_values(node, each)])

    def _needs_real_inputs(self, node: fx.Node) -> bool:
        """Whether no rule has covered the node, or it is a `linear` itself."""
        return self.heads.get(node, node) is node

    def _logits_read_by(self, node: fx.Node) -> list[fx.Node]:
        return [each for each in node.all_input_nodes if each in self.heads and not reads_no_values(node, each)]

    def _warn_of_materialised_logits(self) -> None:
        """Warns once for each head, at the first node that needs its logits."""
        warned = set()
        for node in filter(self._needs_real_inputs, self.graph.nodes):
            for source in self._logits_read_by(node):
                head = self.heads[source]
                if head in warned or not self._is_head(head):
                    continue
                warned.add(head)
                reason = "it needs their values"
                if source in self.forgotten:
                    reason = "they, or what they are made from, may have been written to"
                _warn(node, source, self.reasons.get(node, reason))


def _written_by_rule(node: fx.Node) -> list[Tensor]:
    return examples_of(node.args[:1] or node.kwargs) if writes_in_place(function_of(node), dict(node.kwargs)) else []


def _is_small(logits: Logits) -> bool:
    """Whether it has at most one row for each sequence, or a few columns."""
    root = logits.expression()
    while parents := [arg for arg in root.args if isinstance(arg, Expression)]:
        root = parents[0]
    hidden = root.args[0].meta["example_value"]
    *rows, width = logits.computed.shape
    has_few_columns = isinstance(width, int) and root.step.width > 0 and is_narrow(width, root.step.width)
    return has_few_columns or statically_known_true(math.prod(rows) <= (hidden.shape[0] if hidden.ndim > 2 else 1))


def _is_wide(head: fx.Node) -> bool:
    return head.op != "placeholder" and statically_known_true(
        examples_of(head)[0].shape[-1] > _VOCABULARY_RATIO * examples_of(head.all_input_nodes)[0].shape[-1]
    )


def _warn(node: fx.Node, source: fx.Node, reason: str) -> None:
    if node.op == "output":
        node, reason = source, "they are returned, or the graph breaks before they are used"
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    place = f" at {':'.join(frames[-1])}" if frames else ""
    name = getattr(node.target, "__name__", node.target)
    warnings.warn(f"grpo_ops: `{name}`{place} builds the logits in full, because {reason}.", stacklevel=1)
