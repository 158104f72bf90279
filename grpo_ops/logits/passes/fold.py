"""Folds the steps between a head and its consumer into the arguments of an op.

An op computes its logits a tile at a time, so it must know all that was done to them. Each rule here takes the head
beneath one step, and returns a head that gives the step's result:

    tanh(linear(hidden, weight) / 30) * 30  ->  Folded(hidden, weight, scale=1, softcap=30)

A step that no argument can express raises `CannotFold`, and the consumer then runs chunk by chunk. In the comment above
each rule, `z` is the logits that the step gets, and the right side shows the fields that change.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._settings import decode, encode
from grpo_ops.distributed import collectives
from grpo_ops.distributed.shard import Shard
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import DECLARED, Role, emit, rewrites
from grpo_ops.logits.passes.terms import RowInput, Term, node_of
from grpo_ops.ops.arguments import HeadArgs

_MOST_PRODUCTS = 32  # all but the first are copied into one block
_NOT_AFFINE = "it follows a tanh, or a factor that differs between rows"


class CannotFold(Exception):
    """Users read the reason in warnings and in `explain`."""

    def __init__(self, term: Term, reason: str) -> None:
        super().__init__(f"{term.name}: {reason}")


@dataclass(frozen=True, kw_only=True)
class Folded(HeadArgs[fx.Node]):
    """A head's arguments as nodes, and what else the pass knows of its logits."""

    dtype: torch.dtype  # a recorded GEMM always knows its own
    source: RowInput | None  # the rows, while they and the scales say all about these logits, so sweeps can be shared
    row_scale: fx.Node | None = None  # a factor for each row, after the softcap
    # The hidden states and weight of each further product in a sum. `arguments` joins them into the one `adapter`.
    adapters: tuple[tuple[fx.Node, fx.Node], ...] = ()
    rounded: Term | None = None  # a sum with a more precise product than `dtype`, which only a later cast would excuse

    @property
    def is_affine(self) -> bool:
        return self.softcap is None and self.row_scale is None

    def arguments(self, graph: fx.Graph) -> dict[str, Any]:
        """The fields of `HeadArgs` as an op's schema takes them, and `row_scale`."""
        named = vars(self) | {"shard": encode(self.shard), "options": encode(self.options)}
        if self.adapters:
            hiddens, weights = zip(*self.adapters, strict=True)
            named["hidden"] = emit(graph, concatenate, self.hidden, *hiddens)
            named["adapter"] = weights[0] if len(weights) == 1 else emit(graph, concatenate, *weights)
        return named


def fold_for_consumer(graph: fx.Graph, term: Term) -> Folded:
    head = _fold(graph, term)
    if head.rounded is not None:
        raise CannotFold(head.rounded, f"it adds a product that is more precise than the {head.dtype} one")
    return head


def _fold(graph: fx.Graph, term: Term) -> Folded:
    if "folded" not in term.notes:
        term.notes["folded"] = apply_rewrite(graph, term, "the ops have no argument for this step")
    return term.notes["folded"]


def apply_rewrite(graph: fx.Graph, term: Term, otherwise: str) -> Any:
    """Runs the rule that is declared for the term's function, or raises `CannotFold` for the reason `otherwise`.

    A rule may raise too. The nodes that it has added by then are unused, and are removed later.
    """
    if term.function not in DECLARED:
        raise CannotFold(term, otherwise)
    return DECLARED[term.function].rewrite(graph, term, *map(node_of, term.operands))


# linear(hidden, weight, bias)  ->  Folded(hidden, weight, bias, scale=1)
@rewrites(steps.linear)
def _linear(
    graph: fx.Graph,
    term: Term,
    hidden: fx.Node,
    weight: fx.Node,
    bias: fx.Node | None,
    dtype: torch.dtype,
    shard: str,
    options: str,
) -> Folded:
    return Folded(
        hidden=hidden,
        weight=weight,
        bias=bias,
        adapter=None,
        scale=1.0,
        softcap=None,
        dtype=dtype,
        shard=decode(Shard, shard) if shard else None,
        options=decode(KernelOptions, options),
        source=term.hidden,
    )


@rewrites(steps.opaque_head)
def _opaque_head(graph: fx.Graph, term: Term, *_: object) -> Folded:
    raise CannotFold(term, "only the head's own code can read its weights")


# z.clone()  ->  no change
@rewrites(steps.copy, steps.restore)
def _copy(graph: fx.Graph, term: Term, logits: Term, *_: object) -> Folded:
    return _fold(graph, logits)


# z.float()  ->  no change, since the ops keep their products in fp32 or better anyway
@rewrites(steps.cast)
def _cast(graph: fx.Graph, term: Term, logits: Term, dtype: torch.dtype) -> Folded:
    head = _fold(graph, logits)
    if torch.promote_types(head.dtype, dtype) != dtype:
        raise CannotFold(term, f"it rounds a {head.dtype} product to {dtype}")
    return replace(head, rounded=None) if dtype == head.dtype else head


# z.detach()  ->  hidden.detach(), weight.detach(), bias.detach()
@rewrites(steps.detach)
def _detach(graph: fx.Graph, term: Term, logits: Term) -> Folded:
    def detached(node: fx.Node) -> fx.Node:
        """The same node each time, so that `_add_product` sees which products share a weight."""
        found = (each for each in (node, *node.users) if each.target is steps.detach)
        return next(found, None) or emit(graph, steps.detach, node)

    head = _fold(graph, logits)
    return replace(
        head,
        hidden=detached(head.hidden),
        weight=detached(head.weight),
        bias=head.bias and detached(head.bias),
        adapters=tuple((detached(hidden), detached(weight)) for hidden, weight in head.adapters),
    )


# z[..., :1000]  ->  weight[:1000], bias[:1000]
@rewrites(steps.slice_columns)
def _slice_columns(graph: fx.Graph, term: Term, logits: Term, columns: fx.Node) -> Folded:
    def sliced(node: fx.Node) -> fx.Node:
        return emit(graph, operator.getitem, node, columns)

    head = _fold(graph, logits)
    if head.shard is not None:
        raise CannotFold(term, "it slices a vocabulary that is split over ranks")
    return replace(
        head,
        weight=sliced(head.weight),
        bias=head.bias and sliced(head.bias),
        filled=head.filled and sliced(head.filled),
        fill_values=head.fill_values and sliced(head.fill_values),
        adapters=tuple((hidden, sliced(weight)) for hidden, weight in head.adapters),
        source=None,
    )


# z.masked_fill(banned, value)  ->  filled=banned, fill_values=value / scale
@rewrites(steps.fill_columns)
def _fill_columns(graph: fx.Graph, term: Term, logits: Term, mask: fx.Node, value: fx.Node | float) -> Folded:
    head = _fold(graph, logits)
    if not head.is_affine:
        raise CannotFold(term, _NOT_AFFINE)
    values = emit(graph, fill_values, mask, value, term.step.dtype, head.scale, head.fill_values)
    filled = mask if head.filled is None else emit(graph, operator.or_, head.filled, mask)
    return replace(head, filled=filled, fill_values=values, source=None)


# tanh(z)  ->  softcap=1
@rewrites(torch.tanh)
def _tanh(graph: fx.Graph, term: Term, logits: Term) -> Folded:
    head = _fold(graph, logits)
    if not head.is_affine:
        raise CannotFold(term, "it follows another tanh, or a factor that differs between rows")
    return replace(head, softcap=1.0)


# -z  ->  scale * -1
@rewrites(operator.neg)
def _negate(graph: fx.Graph, term: Term, logits: Term) -> Folded:
    return _scaled(graph, _fold(graph, logits), operator.mul, -1.0)


# z / 0.7                      ->  scale / 0.7, softcap / 0.7
# z / temperatures[..., None]  ->  row_scale / temperatures
@rewrites(operator.mul, operator.truediv)
def _scale(graph: fx.Graph, term: Term, logits: Term, factor: fx.Node | float) -> Folded:
    roles = term.step.roles
    if roles[0] is not Role.LOGITS or roles[1] not in (Role.FACTOR, Role.ROW_FACTOR, Role.SCALAR):
        raise CannotFold(term, "its factor is not one fixed, finite number for each row")
    head = _fold(graph, logits)
    if roles[1] is Role.FACTOR:
        return _scaled(graph, head, term.function, factor)
    factor = emit(graph, row_factor, factor, head.hidden, accumulator_dtype(head.dtype))
    row_scale = emit(graph, term.function, 1.0 if head.row_scale is None else head.row_scale, factor)
    return replace(head, row_scale=row_scale)


def _scaled(graph: fx.Graph, head: Folded, function: Callable[..., Any], factor: fx.Node | float) -> Folded:
    # c * s * tanh(z / s) = |c|s * tanh(cz / |c|s), so a factor after a softcap is a new scale and a new cap.
    softcap = None if head.softcap is None else emit(graph, function, head.softcap, emit(graph, operator.abs, factor))
    return replace(head, scale=emit(graph, function, head.scale, factor), softcap=softcap)


# z + offsets  ->  bias + offsets / scale
@rewrites(operator.add, operator.sub)
def _add(graph: fx.Graph, term: Term, logits: Term, addend: Term | fx.Node) -> Folded:
    roles = term.step.roles
    if roles[0] is not Role.LOGITS or roles[1] not in (Role.LOGITS, Role.COLUMN):
        raise CannotFold(term, "it adds something other than a bias or a second product")
    head = _fold(graph, logits)
    other = _fold(graph, addend) if isinstance(addend, Term) else None
    heads = [head] if other is None else [head, other]
    if not all(each.is_affine for each in heads):
        raise CannotFold(term, _NOT_AFFINE)
    if any(each.filled is not None for each in heads):
        raise CannotFold(term, "it follows a write to some columns")
    scale = head.scale if term.function is operator.add else emit(graph, operator.neg, head.scale)
    if other is not None:
        return _add_product(graph, term, head, other, scale)
    if term.step.dtype != head.dtype:
        raise CannotFold(term, f"its bias is more precise than the {head.dtype} product")
    if head.shard is not None:
        addend = emit(graph, collectives.own_rows, addend, encode(head.shard))
    return _with_bias(graph, head, emit(graph, operator.truediv, addend, scale))


# z + 2 * linear(x, b)       ->  hidden=cat([hidden, x * 2 / scale]), adapter=b   (LoRA)
# z + 2 * linear(x, weight)  ->  hidden + x * 2 / scale
def _add_product(graph: fx.Graph, term: Term, head: Folded, other: Folded, scale: fx.Node | float) -> Folded:
    """`scale` is the head's, negated if `other` is subtracted."""
    if other.shard not in (None, head.shard):
        raise CannotFold(term, "its operands are split over ranks in different ways")

    def rounded(node: fx.Node) -> fx.Node:
        """The operand as its own GEMM would have rounded it."""
        is_coarser = other.dtype.itemsize < head.dtype.itemsize
        return emit(graph, steps.cast, emit(graph, steps.cast, node, other.dtype), head.dtype) if is_coarser else node

    def own(node: fx.Node) -> fx.Node:
        """This rank's part of a parameter."""
        is_whole = head.shard is not None and other.shard is None
        return emit(graph, collectives.own_rows, node, encode(head.shard)) if is_whole else node

    ratio = emit(graph, operator.truediv, other.scale, scale)
    added = [
        (emit(graph, operator.mul, rounded(hidden), ratio), own(rounded(weight)))
        for hidden, weight in ((other.hidden, other.weight), *other.adapters)
    ]
    hidden_for: dict[fx.Node, fx.Node] = {}  # by weight
    for hidden, weight in ((head.hidden, head.weight), *head.adapters, *added):  # detaching may make two weights one
        hidden_for[weight] = emit(graph, operator.add, hidden_for[weight], hidden) if weight in hidden_for else hidden
    if len(hidden_for) > _MOST_PRODUCTS:
        raise CannotFold(term, f"it adds up more than {_MOST_PRODUCTS} products")
    is_finer = torch.promote_types(head.dtype, other.dtype) != head.dtype
    summed = replace(
        head,
        hidden=hidden_for[head.weight],
        adapters=tuple((hidden, weight) for weight, hidden in hidden_for.items() if weight is not head.weight),
        source=None,
        rounded=term if is_finer else head.rounded or other.rounded,
    )
    if other.bias is None:
        return summed
    return _with_bias(graph, summed, emit(graph, operator.mul, own(rounded(other.bias)), ratio))


def _with_bias(graph: fx.Graph, head: Folded, bias: fx.Node) -> Folded:
    return replace(head, bias=bias if head.bias is None else emit(graph, operator.add, head.bias, bias), source=None)


# The rules put calls of the following into the graph, where they run on real tensors.


def concatenate(*blocks: Tensor) -> Tensor:
    return torch.cat(blocks, dim=-1)


def row_factor(factor: Tensor, hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return factor.to(hidden.device, dtype).expand(*hidden.shape[:-1], 1)[..., 0]


def fill_values(
    mask: Tensor, value: Tensor | float, dtype: torch.dtype, scale: float, earlier: Tensor | None
) -> Tensor:
    """The products that give `value` once they are scaled. Columns outside `mask` keep their `earlier` ones."""
    values = torch.zeros_like(mask, dtype=dtype).masked_fill(mask, value).to(accumulator_dtype(dtype))
    largest = torch.finfo(values.dtype).max
    products = torch.where(values.isinf(), values / scale, (values / scale).clamp(-largest, largest))
    return products if earlier is None else torch.where(mask, products, earlier)
