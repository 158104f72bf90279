"""What a node of Dynamo's graph reads and writes, found by running it on fake tensors."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves

_SIZES = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, torch.ops.aten.sym_size.int)


def function_of(node: fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def arguments_of(node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """With `inplace` by name, as an override of `__torch_function__` gets it."""
    function = function_of(node)
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    cut = names.index("inplace") if "inplace" in names else len(node.args)
    return node.args[:cut], dict(zip(names[cut:], node.args[cut:], strict=False)) | dict(node.kwargs)


def examples_of(nodes: Any) -> list[Tensor]:
    examples = [node.meta.get("example_value") for node in nested_leaves(nodes) if isinstance(node, fx.Node)]
    return [example for example in nested_leaves(examples) if isinstance(example, Tensor)]


def overlap(first: list[Tensor], second: list[Tensor]) -> bool:
    return any(internals.share_memory(one, other) for one in first for other in second)


def reads_size(node: fx.Node) -> bool:
    return function_of(node) in _SIZES


def reads_no_values(node: fx.Node, source: fx.Node) -> bool:
    name = getattr(function_of(node), "__name__", "")
    is_template = name.startswith("new_") or (name.endswith("_like") and getattr(torch, name, None) is node.target)
    return reads_size(node) or (is_template and node.args[:1] == (source,) and source not in node.args[1:])


def regions_of(module: fx.GraphModule, node: fx.Node) -> list[fx.GraphModule]:
    """A checkpoint, a branch or an autograd function runs graphs of its own."""
    held = [operator.attrgetter(str(each.target))(module) for each in node.all_input_nodes if each.op == "get_attr"]
    return [each for each in held if isinstance(each, fx.GraphModule)] if internals.hides_code(node.target) else []


def may_write(module: fx.GraphModule, node: fx.Node, watched: list[Tensor]) -> bool:
    """Whether it may write to the memory of any of `watched`. If in doubt, it does."""
    function, given = function_of(node), examples_of(node.all_input_nodes)
    if function is None or not (given := [tensor for tensor in given if overlap([tensor], watched)]):
        return False
    if regions := regions_of(module, node):
        # A region's own inputs need not be the same fake tensors.
        inner = [examples_of(list(region.graph.find_nodes(op="placeholder"))) for region in regions]
        pairs = zip(regions, inner, strict=True)
        return any(may_write(region, each, own) for region, own in pairs for each in region.graph.nodes)
    if internals.hides_code(function) or internals.mutates_arguments(function):
        return True
    copies: dict[int, Tensor] = {}
    written: list[Any] = []

    def stand_in(value: Any) -> Any:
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
