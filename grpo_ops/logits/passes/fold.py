"""Analysing: folds the terms between a head and its consumer into the ops' arguments, one rule per step."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops.distributed import collectives
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import DECLARED, Role, emit, rewrites
from grpo_ops.logits.passes.terms import RowInput, Term, node_of

_MOST_PRODUCTS = 32  # all but the first are copied into one block


class CannotFold(Exception):
    def __init__(self, term: Term, reason: str) -> None:
        super().__init__(f"{term.name}: {reason}")


@dataclass(frozen=True)
class Folded:
    """row_scale * cap(scale * (hidden @ weight.T + bias + the adapters' products)), in nodes and numbers."""

    hidden: Any
    weight: Any
    bias: Any
    dtype: torch.dtype
    shard: str
    options: str
    source: RowInput | None  # set while the rows and their scales say all about these logits, so sweeps can be shared
    scale: Any = 1.0
    softcap: Any = None
    row_scale: Any = None
    adapters: tuple[tuple[Any, Any], ...] = ()  # (hidden, weight) pairs
    filled: Any = None  # as in `HeadArgs`, and so is the next
    fill_values: Any = None
    rounded: Term | None = None  # a sum whose more precise part this rounds, which only a later cast would excuse

    @property
    def is_affine(self) -> bool:
        return self.softcap is None and self.row_scale is None

    def arguments(self, graph: fx.Graph) -> dict[str, Any]:
        """The fields of `HeadArgs`, and `row_scale`."""
        if not self.adapters:
            return vars(self) | {"adapter": None}
        hiddens, weights = zip(*self.adapters, strict=True)
        hidden = emit(graph, concatenate, self.hidden, *hiddens)
        adapter = weights[0] if len(weights) == 1 else emit(graph, concatenate, *weights)
        return vars(self) | {"hidden": hidden, "adapter": adapter}


def concatenate(*blocks: Tensor) -> Tensor:
    return torch.cat(blocks, dim=-1)


def row_factor(factor: Tensor, hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return factor.to(hidden.device, dtype).expand(*hidden.shape[:-1], 1)[..., 0]


def fold_for_consumer(graph: fx.Graph, term: Term) -> Folded:
    head = fold(graph, term)
    if head.rounded is not None:
        raise CannotFold(head.rounded, f"it adds a product that is more precise than the {head.dtype} one")
    return head


def fold(graph: fx.Graph, term: Term) -> Folded:
    if "folded" not in term.notes:
        term.notes["folded"] = apply_declaration(graph, term, "the ops have no argument for this step")
    return term.notes["folded"]


def apply_declaration(graph: fx.Graph, term: Term, otherwise: str) -> Any:
    """Raises CannotFold. The nodes that it has added by then are unused, and are removed later."""
    if term.function not in DECLARED:
        raise CannotFold(term, otherwise)
    return DECLARED[term.function].rewrite(graph, term, *map(node_of, term.operands))


@rewrites(steps.linear)
def _linear(
    graph: fx.Graph, term: Term, hidden: Any, weight: Any, bias: Any, dtype: Any, shard: str, options: str
) -> Folded:
    return Folded(hidden, weight, bias, dtype, shard, options, source=term.hidden)


@rewrites(steps.opaque_head)
def _opaque_head(graph: fx.Graph, term: Term, *_: Any) -> Folded:
    raise CannotFold(term, "only the head's own code can read its weights")


@rewrites(steps.copy, steps.restore)
def _copy(graph: fx.Graph, term: Term, logits: Term, *_: Any) -> Folded:
    return fold(graph, logits)


@rewrites(steps.cast)
def _cast(graph: fx.Graph, term: Term, logits: Term, dtype: torch.dtype) -> Folded:
    head = fold(graph, logits)
    if torch.promote_types(head.dtype, dtype) != dtype:
        raise CannotFold(term, f"it rounds a {head.dtype} product to {dtype}")
    return replace(head, rounded=None) if dtype == head.dtype else head


@rewrites(steps.detach)
def _detach(graph: fx.Graph, term: Term, logits: Term) -> Folded:
    head = fold(graph, logits)
    hidden, weight, bias = (node and _detached(graph, node) for node in (head.hidden, head.weight, head.bias))
    adapters = tuple((_detached(graph, x), _detached(graph, w)) for x, w in head.adapters)
    return replace(head, hidden=hidden, weight=weight, bias=bias, adapters=adapters)


def _detached(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """The same node each time, so that `_add` sees which products share a weight."""
    found = (each for each in (node, *node.users) if each.target is steps.detach)
    return next(found, None) or emit(graph, steps.detach, node)


@rewrites(steps.slice_columns)
def _slice_columns(graph: fx.Graph, term: Term, logits: Term, columns: Any) -> Folded:
    head = fold(graph, logits)
    if head.shard:
        raise CannotFold(term, "it slices a vocabulary that is split over ranks")
    names = "weight", "bias", "filled", "fill_values"
    sliced = {name: vars(head)[name] and emit(graph, operator.getitem, vars(head)[name], columns) for name in names}
    adapters = tuple((hidden, emit(graph, operator.getitem, block, columns)) for hidden, block in head.adapters)
    return replace(head, **sliced, adapters=adapters, source=None)


def fill_values(mask: Tensor, value: Any, dtype: torch.dtype, scale: float, earlier: Tensor | None) -> Tensor:
    """The products that give `value` once they are scaled."""
    values = torch.zeros_like(mask, dtype=dtype).masked_fill(mask, value).to(accumulator_dtype(dtype))
    largest = torch.finfo(values.dtype).max
    products = torch.where(values.isinf(), values / scale, (values / scale).clamp(-largest, largest))
    return products if earlier is None else torch.where(mask, products, earlier)


@rewrites(steps.fill_columns)
def _fill_columns(graph: fx.Graph, term: Term, logits: Term, mask: Any, value: Any) -> Folded:
    head = fold(graph, logits)
    if not head.is_affine:
        raise CannotFold(term, "it follows a tanh, or a factor that differs between rows")
    values = emit(graph, fill_values, mask, value, term.step.dtype, head.scale, head.fill_values)
    filled = mask if head.filled is None else emit(graph, operator.or_, head.filled, mask)
    return replace(head, filled=filled, fill_values=values, source=None)


@rewrites(torch.tanh)
def _tanh(graph: fx.Graph, term: Term, logits: Term) -> Folded:
    head = fold(graph, logits)
    if not head.is_affine:
        raise CannotFold(term, "it follows another tanh, or a factor that differs between rows")
    return replace(head, softcap=1.0)


@rewrites(operator.neg)
def _negate(graph: fx.Graph, term: Term, logits: Term) -> Folded:
    return _scaled(graph, fold(graph, logits), operator.mul, -1.0)


@rewrites(operator.mul, operator.truediv)
def _scale(graph: fx.Graph, term: Term, logits: Term, factor: Any) -> Folded:
    roles = term.step.roles
    if roles[0] is not Role.LOGITS or roles[1] not in (Role.FACTOR, Role.ROW_FACTOR, Role.SCALAR):
        raise CannotFold(term, "its factor is not one fixed, finite number for each row")
    head = fold(graph, logits)
    if roles[1] is Role.FACTOR:
        return _scaled(graph, head, term.function, factor)
    factor = emit(graph, row_factor, factor, head.hidden, accumulator_dtype(head.dtype))
    row_scale = emit(graph, term.function, 1.0 if head.row_scale is None else head.row_scale, factor)
    return replace(head, row_scale=row_scale)


def _scaled(graph: fx.Graph, head: Folded, function: Any, factor: Any) -> Folded:
    # c * s * tanh(z / s) = |c|s * tanh(cz / |c|s), so a factor after a softcap is a new scale and a new cap.
    softcap = None if head.softcap is None else emit(graph, function, head.softcap, emit(graph, operator.abs, factor))
    return replace(head, scale=emit(graph, function, head.scale, factor), softcap=softcap)


@rewrites(operator.add, operator.sub)
def _add(graph: fx.Graph, term: Term, logits: Term, addend: Any) -> Folded:
    roles = term.step.roles
    if roles[0] is not Role.LOGITS or roles[1] not in (Role.LOGITS, Role.COLUMN):
        raise CannotFold(term, "it adds something other than a bias or a second product")
    head = fold(graph, logits)
    other = fold(graph, addend) if roles[1] is Role.LOGITS else None
    if not head.is_affine or (other is not None and not other.is_affine):
        raise CannotFold(term, "it follows a tanh, or a factor that differs between rows")
    if head.filled is not None or (other is not None and other.filled is not None):
        raise CannotFold(term, "it follows a write to some columns")
    if other is not None and other.shard not in ("", head.shard):
        raise CannotFold(term, "its operands are split over ranks in different ways")

    def own(node: Any) -> Any:
        is_whole = head.shard and (other is None or not other.shard)
        return emit(graph, collectives.own_rows, node, head.shard) if is_whole else node

    scale = head.scale if term.function is operator.add else emit(graph, operator.neg, head.scale)
    if other is None:
        if term.step.dtype != head.dtype:
            raise CannotFold(term, f"its bias is more precise than the {head.dtype} product")
        return _with_bias(graph, head, emit(graph, operator.truediv, own(addend), scale))

    def as_rounded(node: Any) -> Any:
        is_coarser = other.dtype.itemsize < head.dtype.itemsize
        return emit(graph, steps.cast, emit(graph, steps.cast, node, other.dtype), head.dtype) if is_coarser else node

    ratio = emit(graph, operator.truediv, other.scale, scale)
    added = [
        (emit(graph, operator.mul, as_rounded(hidden), ratio), own(as_rounded(weight)))
        for hidden, weight in ((other.hidden, other.weight), *other.adapters)
    ]
    blocks: dict[Any, Any] = {}
    for hidden, weight in ((head.hidden, head.weight), *head.adapters, *added):  # detaching may make two weights one
        blocks[weight] = emit(graph, operator.add, blocks[weight], hidden) if weight in blocks else hidden
    if len(blocks) > _MOST_PRODUCTS:
        raise CannotFold(term, f"it adds up more than {_MOST_PRODUCTS} products")
    is_finer = torch.promote_types(head.dtype, other.dtype) != head.dtype
    rounded, hidden = term if is_finer else head.rounded or other.rounded, blocks.pop(head.weight)
    adapters = tuple((hidden, weight) for weight, hidden in blocks.items())
    head = replace(head, hidden=hidden, adapters=adapters, source=None, rounded=rounded)
    if other.bias is None:
        return head
    return _with_bias(graph, head, emit(graph, operator.mul, own(as_rounded(other.bias)), ratio))


def _with_bias(graph: fx.Graph, head: Folded, bias: Any) -> Folded:
    return replace(head, bias=bias if head.bias is None else emit(graph, operator.add, head.bias, bias), source=None)
