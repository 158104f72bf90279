"""The pass over one of Dynamo's graphs. The original nodes stay right throughout, and go only if nothing needs them."""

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
from grpo_ops.passes import steps
from grpo_ops.passes.consumers import hollow_like
from grpo_ops.passes.declarations import is_fused_op
from grpo_ops.passes.dynamo import DynamoRecorder, with_nodes
from grpo_ops.passes.graph import Role
from grpo_ops.passes.recorder import Logits, Unsupported
from grpo_ops.passes.rules import apply_rule, writes_in_place

_SIZES = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, torch.ops.aten.sym_size.int)
_SCORING = ("log_softmax", "cross_entropy")
_VOCABULARY_RATIO = 8  # no layer but a head widens its input this much


class Walk:
    """`gemm` is `steps.linear`, whose calls are all heads, or torch's own, any call of which may be one."""

    def __init__(self, module: fx.GraphModule, gemm: Callable[..., Tensor], *, keeps_outputs: bool = True) -> None:
        self.module, self.graph, self.recorder = module, module.graph, DynamoRecorder(module.graph)
        self.gemm, self.keeps_outputs = gemm, keeps_outputs
        self.values: dict[fx.Node, Any] = {}  # what is known of the nodes that hold logits
        self.heads: dict[fx.Node, fx.Node] = {}  # the `linear` behind each of those nodes
        self.scored: set[fx.Node] = set()  # the heads whose GEMM is known to give logits
        self.reasons: dict[fx.Node, str] = {}
        self.returned: dict[int, Logits] = {}  # the outputs that were taken out, by position
        self.operands: list[fx.Node] = []  # what those are made from: the graph now returns these last

    def run(self) -> None:
        examples = [node.meta.get("example_value") for node in self.graph.nodes]
        with internals.dynamo_s_fake_mode(nested_leaves(examples)):
            for node in list(self.graph.nodes):
                function = _function_of(node)
                if internals.sets_grad_mode(function):
                    self.recorder.grad_enabled = bool(node.args[0])
                elif function is not None:
                    with self.graph.inserting_before(node):
                        (self._visit_size if function in _SIZES else self._visit)(node, function)
        if not self.keeps_outputs:
            self._return_operands()
        self._remove_unused()
        self._warn_of_materialised_logits()
        self.module.recompile()

    def _visit_size(self, node: fx.Node, function: Any) -> None:
        """The number of rows that a boolean index keeps depends on data. The hidden states can tell it as well."""
        source = node.all_input_nodes[0]
        logits = self.values.get(source)
        if not isinstance(logits, Logits) or not logits.has_rows or function is Tensor.stride:
            return
        if has_free_unbacked_symbols(logits.like) and isinstance(logits.shape[-1], int):
            hollow = self.recorder.node_of(self.recorder.consume(hollow_like, logits, logits.shape[-1]))
            node.replace_input_with(source, hollow)

    def _visit(self, node: fx.Node, function: Any) -> None:
        sources = [source for source in node.all_input_nodes if source in self.values]
        if sources and (getattr(function, "__name__", None) in _SCORING or is_fused_op(function)):
            self.scored.add(self.heads[sources[0]])
        try:
            if function is self.gemm:
                self.values[node], self.heads[node] = self._root(node), node
                return
            if internals.hides_code(function):
                self._visit_regions(node)
            elif sources:
                self._follow(node, function, self.heads[sources[0]])
                return
        except (Unsupported, RuntimeError) as refusal:  # the second is a question about a data-dependent size
            self.reasons[node] = str(refusal).splitlines()[0]
        if writes_in_place(function, dict(node.kwargs)) or internals.hides_code(function):
            self._note_write(node)
        elif self.gemm is steps.linear:
            for source in sources:
                self._materialise_rows(source, node)

    def _root(self, node: fx.Node) -> Logits:
        named = dict(zip(("input", "weight", "bias", "dtype", "shard", "options"), node.args, strict=False))
        operands: list[Any] = [(named | dict(node.kwargs)).get(name) for name in ("input", "weight", "bias")]
        hidden, weight, bias = (operand and self.recorder.example_of(operand) for operand in operands)
        like = self.recorder.example_of(node)
        if self.gemm is steps.linear:
            self.scored.add(node)
        if weight.ndim != 2 or type(weight) is not type(like) or hasattr(weight, "__tensor_flatten__"):
            raise Unsupported("its weight is a tensor subclass")
        args = hidden, weight, bias, like.dtype, "", named.get("options", "")
        return self.recorder.root(steps.linear, [Role.ROW, *[Role.SHARED] * 5], args, like)

    def _current(self, node: Any) -> Logits | None:
        value = self.values.get(node) if isinstance(node, fx.Node) else None
        return value if isinstance(value, Logits) and value.storage not in self.recorder.outdated else None

    def _visit_regions(self, node: fx.Node) -> None:
        """A checkpoint, a branch or an autograd function is a graph of its own."""
        for source in node.all_input_nodes:
            body = operator.attrgetter(str(source.target))(self.module) if source.op == "get_attr" else None
            if isinstance(body, fx.GraphModule):
                walk = Walk(body, self.gemm)
                walk.recorder.grad_enabled = self.recorder.grad_enabled
                self._visit_checkpoint(node, walk) if internals.is_checkpoint(node.target) else walk.run()

    def _visit_checkpoint(self, node: fx.Node, walk: "Walk") -> None:
        """Passes in what the logits are made from, and the logits themselves only if the region still needs them."""
        given: dict[fx.Node, Any] = dict(zip(walk.graph.find_nodes(op="placeholder"), node.args[1:], strict=True))
        inside = {outer: inner for inner, outer in given.items()}

        def pass_in(outer: fx.Node) -> fx.Node:
            if outer not in inside:
                with walk.graph.inserting_after(list(given)[-1]):
                    inside[outer] = walk.graph.placeholder(f"operand_{outer.name}")
                given[inside[outer]] = outer
                inside[outer].meta["example_value"] = outer.meta["example_value"]
            walk.recorder.captured += _tensors(outer)
            return inside[outer]

        copies: dict[Any, Any] = {}
        for inner, outer in list(given.items()):
            if (logits := self._current(outer)) is not None:
                walk.values[inner], walk.heads[inner] = with_nodes(logits, pass_in, copies), inner
        walk.run()
        left = set(walk.graph.nodes)
        node.args = node.args[0], *(outer for inner, outer in given.items() if inner in left)

    def _materialise_rows(self, source: fx.Node, reader: fx.Node) -> None:
        """Gives an operation that only reads a slice of the logits those rows alone."""
        logits = self._current(source)
        if logits is None or not logits.views or any(step.function is not steps.index_rows for step, _ in logits.views):
            return
        if any(internals.share_memory(result, given) for result in _tensors(reader) for given in _tensors(source)):
            return
        reader.replace_input_with(source, self.recorder.materialise(logits))
        if not statically_known_true(logits.like.numel() <= len(logits.storage.like) * logits.shape[-1]):
            _warn(reader, source, self.reasons.get(reader, "it needs their values"))

    def _follow(self, node: fx.Node, function: Any, head: fx.Node) -> None:
        def known(arg: Any) -> Any:
            if not isinstance(arg, fx.Node):
                return arg
            return self.values[arg] if arg in self.values else self.recorder.example_of(arg)

        args, kwargs = map_nested((node.args, node.kwargs), known)
        if any(isinstance(leaf, Logits) and leaf.storage in self.recorder.outdated for leaf in nested_leaves(args)):
            raise Unsupported("a view of them was written to")
        if function is operator.getitem and isinstance(args[0], tuple):
            result = args[0][args[1]]
        else:
            in_float32 = getattr(node.meta.get("example_value"), "dtype", None) == torch.float32
            result = apply_rule(self.recorder, function, args, kwargs, in_float32=in_float32)
        if result is None or isinstance(nested_leaves(result)[0], Logits):
            self.values[node] = result
        else:
            node.replace_all_uses_with(self.recorder.node_of(result))
        self.heads[node] = head

    def _note_write(self, node: fx.Node) -> None:
        """Forgets everything if the node may write to logits, or to a tensor that they are made from."""
        targets = node.all_input_nodes if "out" in node.kwargs or internals.hides_code(node.target) else node.args[:1]
        watched = [*self.recorder.captured, *_tensors(list(self.values))]
        if any(internals.share_memory(target, tensor) for target in _tensors(targets) for tensor in watched):
            self.values.clear()
            self.recorder.forget()

    def _return_operands(self) -> None:
        """Returns what logits are made from in their place, unless the graph has to materialise them anyway."""
        output: Any = self.graph.output_node()
        needed = {
            self.heads[source]
            for node in self.graph.nodes
            if node not in self.heads and _function_of(node) not in _SIZES
            for source in node.all_input_nodes
            if source in self.heads and (node is not output or self._current(source) is None)
        }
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
        """A write to logits is needed only if something later reads the same memory."""
        removable, read = {*self.heads, *self.recorder.added}, list[Tensor]()
        for node in reversed(self.graph.nodes):
            writes = node in self.heads and writes_in_place(_function_of(node), dict(node.kwargs))
            observed = writes and any(internals.share_memory(a, b) for a in _tensors(node.args[:1]) for b in read)
            if node in removable and not node.users and not observed:
                self.graph.erase_node(node)
            elif _function_of(node) not in _SIZES:
                read += _tensors([source for source in node.all_input_nodes if source in self.heads])

    def _warn_of_materialised_logits(self) -> None:
        warned = set()
        for node in self.graph.nodes:
            if (node in self.heads and node is not self.heads[node]) or _function_of(node) in _SIZES:
                continue
            for source in node.all_input_nodes:
                head = self.heads.get(source)
                if head is not None and head not in warned and (head in self.scored or _is_wide(head)):
                    warned.add(head)
                    _warn(node, source, self.reasons.get(node, "it needs their values"))


def _function_of(node: fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def _tensors(nodes: Any) -> list[Tensor]:
    examples = [node.meta.get("example_value") for node in nested_leaves(nodes) if isinstance(node, fx.Node)]
    return [example for example in nested_leaves(examples) if isinstance(example, Tensor)]


def _is_wide(head: fx.Node) -> bool:
    return head.op != "placeholder" and statically_known_true(
        _tensors(head)[0].shape[-1] > _VOCABULARY_RATIO * _tensors(head.all_input_nodes)[0].shape[-1]
    )


def _warn(node: fx.Node, source: fx.Node, reason: str) -> None:
    if node.op == "output":
        node, reason = source, "they are returned, or the graph breaks before they are used"
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    place = f" at {':'.join(frames[-1])}" if frames else ""
    name = getattr(node.target, "__name__", node.target)
    warnings.warn(f"grpo_ops: `{name}`{place} builds the logits in full, because {reason}.", stacklevel=1)
