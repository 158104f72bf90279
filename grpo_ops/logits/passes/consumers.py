"""The consumers that an op can compute, with the rule that rewrites each into a call of that op.

A consumer is the step that reduces each row of logits to a few numbers. Our own ops on logits each have a twin that
takes heads, and `declare` pairs the two. Torch's own spellings are matched as patterns, and most of them become
`linear_statistics`: one pass over the vocabulary that gives each row's log-prob, entropy and logsumexp.

In the comment above each rule, `z` is logits and `head` is what `fold` makes of them.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._nested import map_nested
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.fold import CannotFold, Folded, apply_rewrite, fold_for_consumer
from grpo_ops.logits.passes.graph import DECLARED, Declaration, Rewrite, emit, rewrites
from grpo_ops.logits.passes.terms import Term, node_of
from grpo_ops.losses.divergences import divergence_of_rows
from grpo_ops.ops import public
from grpo_ops.ops.arguments import HeadArgs, Targets
from grpo_ops.ops.divergence import divergence, linear_divergence
from grpo_ops.ops.schema import Op, Signature

LOGPROBS, ENTROPY, LOGSUMEXP = range(len(public.Statistics._fields))
_TARGETS = "tokens", "mask", "row_scale", "support"

Value = fx.Node | tuple[fx.Node, ...]  # a consumer's result in the new graph


def fuse(graph: fx.Graph, term: Term) -> Value:
    """Writes the op that computes a consumer into `graph`, or raises `CannotFold`."""
    result = apply_rewrite(graph, term, "no op computes this")
    return result if term.step.dtype is None else emit(graph, steps.cast, result, term.step.dtype)


# grpo_loss(z, tokens, ...)  ->  linear_grpo_loss(head, tokens, ...)
def _call_fused_op(graph: fx.Graph, term: Term, *_: object) -> Value:
    """Passes the head of each logits argument, and its row scale, under the names that the fused op has for them."""
    fused = DECLARED[term.function].fused
    assert fused is not None
    named = {name: node_of(operand) for name, operand in term.named.items()}
    widens = False
    # The first head's arguments have no prefix, and a second's have one such as "teacher_".
    prefixes = [each.name.removesuffix("hidden") for each in fused.signature.arguments if each.field == "hidden"]
    for prefix, name in zip(prefixes, term.named, strict=False):
        logits = named[name]
        if not isinstance(logits, Term):
            raise CannotFold(term, f"its argument `{name}` is not deferred")
        head = fold_for_consumer(graph, logits)
        row_scale = named.get(f"{prefix}row_scale")
        if head.row_scale is not None:
            if f"{prefix}row_scale" not in fused.signature.names:
                raise CannotFold(term, "it has no argument for a factor that differs between rows")
            row_scale = head.row_scale if row_scale is None else emit(graph, operator.mul, head.row_scale, row_scale)
        arguments = head.arguments(graph) | {"row_scale": row_scale}
        named |= {prefix + key: value for key, value in arguments.items()}
        widens |= _was_cast_to_float64(logits, head)
    results = _emit_op(graph, fused, **named)
    return emit(graph, as_float64, results) if widens else results


def _was_cast_to_float64(logits: Term, head: Folded) -> bool:
    return logits.step.dtype == torch.float64 and head.dtype != torch.float64


def declare(
    op: Op[..., Any],
    *,
    fused: Op[..., Any],
    rows: Collection[str],
    on_chunks: Callable[..., Any] | None = None,
    finish: Callable[..., Any] | None = None,
    rewrite: Rewrite = _call_fused_op,
) -> None:
    """Keeps logits deferred through `op`: in eager code, in the `torch.compile` backend, and chunk by chunk.

    Args:
        op: Starts with one or more logits, and gives a result for each row unless there is a `finish`.
        fused: The same op, with a `HeadArgs` in place of each of those logits.
        rows: The other arguments that have an entry for each row. One named `mask` skips rows.
        on_chunks: Runs on each chunk in place of `op`. It takes any of the op's arguments by name, and `route`.
        finish: Runs once on the results of all chunks, which it takes first, before any of the op's arguments.
        rewrite: The rule, if it is more than a call of `fused`.
    """
    names = tuple(op.signature.names)
    if unknown := set(rows) - set(names):
        raise ValueError(f"rows holds {sorted(unknown)}; expected some of {op.name}'s arguments, {names}")
    heads = list(fused.signature.types.values()).count(HeadArgs)
    DECLARED[op.overload] = Declaration(
        rewrite=rewrite,
        names=names,
        rows={*names[:heads], *rows},
        fused=fused,
        on_chunks=None if on_chunks is None else Signature(on_chunks),
        finish=None if finish is None else Signature(finish),
    )


def as_float64(results: Any) -> Any:
    return map_nested(results, Tensor.double)


def score_rows(
    logits: Tensor, tokens: Tensor, row_scale: Tensor | None, support: Tensor | None, route: str
) -> tuple[Tensor, ...]:
    return tuple(public.score_dense(logits, Targets(tokens, None, row_scale, support, with_entropy=True), route))


# selective_log_softmax(z, tokens)  ->  linear_statistics(head, tokens), whose sweep later consumers can share
def _score(
    graph: fx.Graph,
    term: Term,
    logits: Term,
    tokens: fx.Node,
    mask: fx.Node | None,
    row_scale: fx.Node | None,
    support: fx.Node | None,
    _: object,
) -> Value:
    is_plain = mask is None and row_scale is None and support is None
    if is_plain and (head := fold_for_consumer(graph, logits)).source is not None:
        swept = _sweep(graph, head, tokens, with_jacobian=True)
        results = _result(graph, swept, LOGPROBS), _result(graph, swept, ENTROPY)
        return emit(graph, as_float64, results) if _was_cast_to_float64(logits, head) else results
    return _call_fused_op(graph, term)


declare(
    public.selective_log_softmax,
    fused=public.linear_selective_log_softmax,
    rows=_TARGETS,
    on_chunks=score_rows,
    rewrite=_score,
)
declare(
    public.grpo_loss, fused=public.linear_grpo_loss, rows=_TARGETS, on_chunks=score_rows, finish=public.loss_of_scores
)


# divergence(z, teacher)  ->  linear_divergence(head, teacher_head)
def _divergence(graph: fx.Graph, term: Term, *_: object) -> Value:
    if any(fold_for_consumer(graph, logits).shard for logits in term.logits):
        raise CannotFold(term, "it needs whole rows of a vocabulary that is split over ranks")
    return _call_fused_op(graph, term)


declare(divergence, fused=linear_divergence, rows=["mask"], on_chunks=divergence_of_rows, rewrite=_divergence)


@rewrites(steps.map_rows)
def _map_rows(graph: fx.Graph, term: Term, *_: object) -> Value:
    raise CannotFold(term, "it is a function of whole rows")


# (p * log_p).sum()  ->  (p * log_p).sum(-1).sum()
@rewrites(steps.grand_total)
def _grand_total(graph: fx.Graph, term: Term, summand: Term, reduction: str) -> fx.Node:
    return emit(graph, torch.sum, _total(graph, term, summand))


# pick(z.log_softmax(-1), tokens)  ->  linear_statistics(head, tokens).logprobs
# pick(z, tokens)                  ->  linear_gather(head, tokens)
@rewrites(steps.pick, rows=("tokens", "mask"))
def _pick(graph: fx.Graph, term: Term, logits: Term, tokens: fx.Node, mask: fx.Node | None) -> fx.Node:
    sign, inner = _without_sign(logits)
    if inner.function is not steps.log_softmax:
        if mask is not None:
            raise CannotFold(inner, "expected log_softmax under nll_loss")
        return emit(graph, torch.squeeze, _gather(graph, term, logits, emit(graph, torch.unsqueeze, tokens, -1)), -1)
    swept = _sweep(graph, fold_for_consumer(graph, inner.operands[0]), tokens, with_jacobian=True, mask=mask)
    return _signed(graph, sign, _result(graph, swept, LOGPROBS))


# z.gather(-1, index)                  ->  linear_gather(head, index)
# z.log_softmax(-1).gather(-1, index)  ->  linear_gather(head, index) - linear_statistics(head).logsumexp
@rewrites(steps.gather, rows=("index",))
def _gather(graph: fx.Graph, term: Term, logits: Term, index: fx.Node) -> fx.Node:
    inner = _without_copies(logits)
    normalised = inner.function in (steps.log_softmax, steps.softmax)
    head = fold_for_consumer(graph, inner.operands[0] if normalised else logits)
    result = _emit_op(graph, public.linear_gather, **head.arguments(graph), ids=index)
    if normalised:
        normaliser = _result(graph, _sweep(graph, head, None, with_jacobian=True), LOGSUMEXP)
        result = emit(graph, operator.sub, result, emit(graph, torch.unsqueeze, normaliser, -1))
    return emit(graph, torch.exp, result) if inner.function is steps.softmax else result


def column_ids(hidden: Tensor, width: int, columns: steps.Columns) -> Tensor:
    return torch.arange(width, device=hidden.device)[columns].expand(*hidden.shape[:-1], -1)


# z[..., [3, 5]]  ->  linear_gather(head, [3, 5] for each row)
@rewrites(steps.take_columns)
def _take_columns(graph: fx.Graph, term: Term, logits: Term, columns: fx.Node) -> fx.Node:
    if not logits.step.width:
        raise CannotFold(term, "the vocabulary's size is not fixed")
    return _gather(graph, term, logits, emit(graph, column_ids, logits.hidden.node, logits.step.width, columns))


# z.logsumexp(-1)  ->  linear_statistics(head).logsumexp
@rewrites(steps.logsumexp)
def _logsumexp(graph: fx.Graph, term: Term, logits: Term) -> fx.Node:
    return _result(graph, _sweep(graph, fold_for_consumer(graph, logits), None, with_jacobian=True), LOGSUMEXP)


# With p = z.softmax(-1) and statistics = linear_statistics(head), these are the spellings of entropy:
# entr(p).sum(-1)                  ->  statistics.entropy
# (p * z.log_softmax(-1)).sum(-1)  ->  -statistics.entropy
# (p * z).sum(-1)                  ->  statistics.logsumexp - statistics.entropy
@rewrites(steps.total)
def _total(graph: fx.Graph, term: Term, summand: Term) -> fx.Node:
    sign, summand = _without_sign(summand)
    if summand.function is steps.nan_to_zero:  # the ops take 0 * -inf for 0, and any other NaN fills its whole row
        return _signed(graph, sign, emit(graph, steps.nan_to_zero, _total(graph, term, summand.operands[0])))
    if summand.function is torch.special.entr and (logits := _logits_of_probabilities(summand.operands[0])):
        swept = _sweep(graph, fold_for_consumer(graph, logits), None, with_jacobian=False)
        return _signed(graph, sign, _result(graph, swept, ENTROPY))
    factors = [_without_sign(factor) for factor in summand.logits] if summand.function is operator.mul else []
    for (first_sign, first), (second_sign, second) in zip(factors, reversed(factors), strict=True):
        logits = _logits_of_probabilities(first)
        of_logprobs = second.function is steps.log_softmax and _without_copies(second.operands[0]) is logits
        if logits is not None and (of_logprobs or second is logits):
            swept = _sweep(graph, fold_for_consumer(graph, logits), None, with_jacobian=False)
            result = _result(graph, swept, ENTROPY)
            if not of_logprobs:
                result = emit(graph, operator.sub, result, _result(graph, swept, LOGSUMEXP))
            return _signed(graph, -sign * first_sign * second_sign, result)
    raise CannotFold(term, "the sum is not an entropy")


def hollow_like(rows: Tensor, width: int) -> Tensor:
    """A tensor with the shape of the logits of `rows`, and no memory."""
    return rows.new_zeros(()).expand(*rows.shape[:-1], width)


# hollow_like(z, width)  ->  hollow_like(hidden, width), for a graph that only asks for the logits' shape
@rewrites(hollow_like)
def _hollow_like(graph: fx.Graph, term: Term, logits: Term, width: fx.Node) -> fx.Node:
    return emit(graph, hollow_like, logits.hidden.node, width)


def _sweep(
    graph: fx.Graph, head: Folded, tokens: fx.Node | None, with_jacobian: bool, mask: fx.Node | None = None
) -> fx.Node:
    node = _emit_op(
        graph, public.linear_statistics, **head.arguments(graph), tokens=tokens, with_jacobian=with_jacobian, mask=mask
    )
    if head.source is not None:
        node.meta["selections"] = head.source.selections
    return node


def _emit_op(graph: fx.Graph, op: Op[..., Any], **named: object) -> fx.Node:
    """Calls `op` with those of `named` that it takes. Trailing arguments that have their defaults are left out."""
    names, defaults = list(op.signature.names), op.signature.defaults
    while names[-1] in defaults and named[names[-1]] is defaults[names[-1]]:
        names.pop()
    return emit(graph, op.overload, *(named[name] for name in names))


def _result(graph: fx.Graph, results: fx.Node, number: int) -> fx.Node:
    return emit(graph, operator.getitem, results, number)


def _signed(graph: fx.Graph, sign: int, node: fx.Node) -> fx.Node:
    return node if sign > 0 else emit(graph, operator.neg, node)


def _without_copies(term: Term) -> Term:
    """Looks through copies, and casts that lose nothing."""
    while term.function in (steps.copy, steps.cast):
        source = term.operands[0]
        if term.step.dtype is None or torch.promote_types(source.step.dtype, term.step.dtype) != term.step.dtype:
            break
        term = source
    return term


def _without_sign(term: Term) -> tuple[int, Term]:
    sign, term = 1, _without_copies(term)
    while term.function is operator.neg:
        sign, term = -sign, _without_copies(term.operands[0])
    return sign, term


def _logits_of_probabilities(term: Term) -> Term | None:
    """`z`, if the term is `z.softmax(-1)` or `z.log_softmax(-1).exp()`."""
    term = _without_copies(term)
    if term.function is torch.exp and (inner := _without_copies(term.operands[0])).function is steps.log_softmax:
        return _without_copies(inner.operands[0])
    return _without_copies(term.operands[0]) if term.function is steps.softmax else None
