"""Rewriting: each consumer that an op can compute is declared here, once."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from grpo_ops._nested import map_nested
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.fold import CannotFold, Folded, apply_declaration, fold_for_consumer
from grpo_ops.logits.passes.graph import DECLARED, Declaration, Rewrite, emit, rewrites
from grpo_ops.logits.passes.terms import Term, node_of
from grpo_ops.losses.divergences import divergence_of_rows
from grpo_ops.ops import public
from grpo_ops.ops.arguments import HeadArgs, Targets
from grpo_ops.ops.divergence import divergence, linear_divergence
from grpo_ops.ops.schema import Op, Signature

LOGPROBS, ENTROPY, LOGSUMEXP = range(len(public.Statistics._fields))


def fuse(graph: fx.Graph, term: Term) -> Any:
    """The node that gives the consumer's result. Raises CannotFold."""
    result = apply_declaration(graph, term, "no op computes this")
    return result if term.step.dtype is None else emit(graph, steps.cast, result, term.step.dtype)


def _call_fused_op(graph: fx.Graph, term: Term, *_: Any) -> Any:
    """Passes each logits' head, and its row scale, under the names that the fused op has for them."""
    fused = DECLARED[term.function].fused
    assert fused is not None
    named, widens = {name: node_of(operand) for name, operand in term.named.items()}, False
    prefixes = [each.name.removesuffix("hidden") for each in fused.signature.arguments if each.field == "hidden"]
    for prefix, name in zip(prefixes, term.named, strict=False):
        if not isinstance(logits := named[name], Term):
            raise CannotFold(term, f"its argument `{name}` is not deferred")
        head, row_scale = fold_for_consumer(graph, logits), named.get(f"{prefix}row_scale")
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
    op: Op[..., Any],  # starts with one or more logits, and gives a result for each row unless there is a `finish`
    *,
    fused: Op[..., Any],  # the same, with a `HeadArgs` for each
    rows: Collection[str],  # the other arguments that have an entry for each row; `mask` skips rows
    on_chunks: Callable[..., Any] | None = None,  # takes any of the op's arguments by name, and `route`
    finish: Callable[..., Any] | None = None,  # takes the result of `on_chunks`, and then any of them
    rewrite: Rewrite = _call_fused_op,
) -> None:
    """Keeps logits deferred through `op`: in eager code, in the `torch.compile` backend, and chunk by chunk."""
    names, heads = tuple(op.signature.names), list(fused.signature.types.values()).count(HeadArgs)
    if unknown := set(rows) - set(names):
        raise ValueError(f"rows holds {sorted(unknown)}; expected some of {op.name}'s arguments, {names}")
    chunked, last = (None if form is None else Signature(form) for form in (on_chunks, finish))
    DECLARED[op.overload] = Declaration(rewrite, names, {*names[:heads], *rows}, fused, chunked, last)


def as_float64(results: Any) -> Any:
    return map_nested(results, Tensor.double)


def score_rows(logits: Tensor, tokens: Tensor, row_scale: Tensor | None, support: Tensor | None, route: str) -> Any:
    return tuple(public.score_dense(logits, Targets(tokens, None, row_scale, support, with_entropy=True), route))


def _score(
    graph: fx.Graph, term: Term, logits: Term, tokens: Any, mask: Any, row_scale: Any, support: Any, _: Any
) -> Any:
    """A plain call is a sweep that later consumers can share."""
    if mask is None and row_scale is None and support is None and (head := fold_for_consumer(graph, logits)).source:
        swept = _sweep(graph, head, tokens, with_jacobian=True)
        results = _result(graph, swept, LOGPROBS), _result(graph, swept, ENTROPY)
        return emit(graph, as_float64, results) if _was_cast_to_float64(logits, head) else results
    return _call_fused_op(graph, term)


_TARGETS = "tokens", "mask", "row_scale", "support"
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


def _divergence(graph: fx.Graph, term: Term, *_: Any) -> Any:
    if any(fold_for_consumer(graph, logits).shard for logits in term.logits):
        raise CannotFold(term, "it needs whole rows of a vocabulary that is split over ranks")
    return _call_fused_op(graph, term)


declare(divergence, fused=linear_divergence, rows=["mask"], on_chunks=divergence_of_rows, rewrite=_divergence)


@rewrites(steps.map_rows)
def _map_rows(graph: fx.Graph, term: Term, *_: Any) -> Any:
    raise CannotFold(term, "it is a function of whole rows")


@rewrites(steps.grand_total)
def _grand_total(graph: fx.Graph, term: Term, summand: Term, reduction: str) -> Any:
    return emit(graph, torch.sum, _total(graph, term, summand))


@rewrites(steps.pick, rows=("tokens", "mask"))
def _pick(graph: fx.Graph, term: Term, logits: Term, tokens: Any, mask: Any) -> Any:
    sign, inner = _without_sign(logits)
    if inner.function is not steps.log_softmax:
        if mask is not None:
            raise CannotFold(inner, "expected log_softmax under nll_loss")
        return emit(graph, torch.squeeze, _gather(graph, term, logits, emit(graph, torch.unsqueeze, tokens, -1)), -1)
    swept = _sweep(graph, fold_for_consumer(graph, inner.operands[0]), tokens, with_jacobian=True, mask=mask)
    return _signed(graph, sign, _result(graph, swept, LOGPROBS))


@rewrites(steps.gather, rows=("index",))
def _gather(graph: fx.Graph, term: Term, logits: Term, index: Any) -> Any:
    inner = _without_copies(logits)
    normalised = inner.function in (steps.log_softmax, steps.softmax)
    head = fold_for_consumer(graph, inner.operands[0] if normalised else logits)
    result = _emit_op(graph, public.linear_gather, **head.arguments(graph), ids=index)
    if normalised:
        normaliser = _result(graph, _sweep(graph, head, None, with_jacobian=True), LOGSUMEXP)
        result = emit(graph, operator.sub, result, emit(graph, torch.unsqueeze, normaliser, -1))
    return emit(graph, torch.exp, result) if inner.function is steps.softmax else result


def column_ids(hidden: Tensor, width: int, columns: Any) -> Tensor:
    return torch.arange(width, device=hidden.device)[columns].expand(*hidden.shape[:-1], -1)


@rewrites(steps.take_columns)
def _take_columns(graph: fx.Graph, term: Term, logits: Term, columns: Any) -> Any:
    if not logits.step.width:
        raise CannotFold(term, "the vocabulary's size is not fixed")
    return _gather(graph, term, logits, emit(graph, column_ids, logits.hidden.node, logits.step.width, columns))


@rewrites(steps.logsumexp)
def _logsumexp(graph: fx.Graph, term: Term, logits: Term) -> Any:
    return _result(graph, _sweep(graph, fold_for_consumer(graph, logits), None, with_jacobian=True), LOGSUMEXP)


@rewrites(steps.total)
def _total(graph: fx.Graph, term: Term, summand: Term) -> Any:
    """The spellings of entropy: the sum of p * log p, of p * logits, or of entr(p)."""
    sign, summand = _without_sign(summand)
    if summand.function is steps.nan_to_zero:  # the ops take 0 * -inf for 0, and any other NaN fills its whole row
        return _signed(graph, sign, emit(graph, steps.nan_to_zero, _total(graph, term, summand.operands[0])))
    if summand.function is torch.special.entr and (logits := _logits_of_probabilities(summand.operands[0])):
        return _signed(
            graph, sign, _result(graph, _sweep(graph, fold_for_consumer(graph, logits), None, False), ENTROPY)
        )
    factors = [_without_sign(factor) for factor in summand.logits] if summand.function is operator.mul else []
    for (first_sign, first), (second_sign, second) in zip(factors, reversed(factors), strict=True):
        logits = _logits_of_probabilities(first)
        of_logprobs = second.function is steps.log_softmax and _without_copies(second.operands[0]) is logits
        if logits is not None and (of_logprobs or second is logits):
            swept = _sweep(graph, fold_for_consumer(graph, logits), None, with_jacobian=False)
            result, sign = _result(graph, swept, ENTROPY), -sign * first_sign * second_sign
            if not of_logprobs:
                result = emit(graph, operator.sub, result, _result(graph, swept, LOGSUMEXP))
            return _signed(graph, sign, result)
    raise CannotFold(term, "the sum is not an entropy")


def hollow_like(rows: Tensor, width: int) -> Tensor:
    """Has the shape of the logits of `rows`, and no memory."""
    return rows.new_zeros(()).expand(*rows.shape[:-1], width)


@rewrites(hollow_like)
def _hollow_like(graph: fx.Graph, term: Term, logits: Term, width: Any) -> Any:
    return emit(graph, hollow_like, logits.hidden.node, width)


def _sweep(graph: fx.Graph, head: Folded, tokens: Any, with_jacobian: bool, mask: Any = None) -> fx.Node:
    node = _emit_op(
        graph, public.linear_statistics, **head.arguments(graph), tokens=tokens, with_jacobian=with_jacobian, mask=mask
    )
    if head.source is not None:
        node.meta["selections"] = head.source.selections
    return node


def _emit_op(graph: fx.Graph, op: Op[..., Any], **named: Any) -> fx.Node:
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
    term = _without_copies(term)
    if term.function is torch.exp and (inner := _without_copies(term.operands[0])).function is steps.log_softmax:
        return _without_copies(inner.operands[0])
    return _without_copies(term.operands[0]) if term.function is steps.softmax else None
