"""Rewriting: replaces a consumer of foldable logits with an op, one rule per consumer."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from grpo_ops.ops import front
from grpo_ops.passes import steps
from grpo_ops.passes.graph import emit
from grpo_ops.passes.tail import CannotFold, Folded, fold
from grpo_ops.passes.terms import RowInput, Term

LOGPROBS, ENTROPY, LOGSUMEXP = range(3)  # the results of linear_statistics

_Rule = Callable[..., Any]
_RULES: dict[Any, _Rule] = {}


def _replaces(*functions: Any) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def fuse(graph: fx.Graph, term: Term) -> Any:
    """The node that gives the consumer's result. Raises CannotFold."""
    if term.function not in _RULES:
        raise CannotFold(term, "no op computes this")
    operands = [operand.node if isinstance(operand, RowInput) else operand for operand in term.operands]
    result = _RULES[term.function](graph, term, *operands)
    return result if term.step.dtype is None else emit(graph, steps.cast, result, term.step.dtype)


@_replaces(front.selective_log_softmax, front.grpo_loss)
def _library_op(graph: fx.Graph, term: Term, logits: Term, tokens: Any, mask: Any, row_scale: Any, *rest: Any) -> Any:
    head = fold(graph, logits)
    if head.row_scale is not None:
        row_scale = head.row_scale if row_scale is None else emit(graph, operator.mul, head.row_scale, row_scale)
    op = front.linear_grpo_loss if term.function is front.grpo_loss else front.linear_selective_log_softmax
    if op is front.linear_selective_log_softmax and head.source and mask is row_scale is rest[0] is None:
        swept = _sweep(graph, head, tokens, with_jacobian=True)
        results: Any = _result(graph, swept, LOGPROBS), _result(graph, swept, ENTROPY)
    else:
        results = emit(graph, op, *head.head_args(graph), tokens, mask, row_scale, *rest)
    widened = logits.step.dtype == torch.float64 and head.dtype != torch.float64
    return emit(graph, as_float64, results) if widened else results


def as_float64(results: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(result.double() for result in results)


@_replaces(steps.pick)
def _pick(graph: fx.Graph, term: Term, logits: Term, tokens: Any, mask: Any) -> Any:
    sign, inner = _without_sign(logits)
    if inner.function is not steps.log_softmax:
        if mask is not None:
            raise CannotFold(inner, "expected log_softmax under nll_loss")
        return emit(graph, torch.squeeze, _gather(graph, term, logits, emit(graph, torch.unsqueeze, tokens, -1)), -1)
    head = fold(graph, inner.operands[0])
    if mask is None:
        swept = _sweep(graph, head, tokens, with_jacobian=True)
    else:
        targets = tokens, mask, head.row_scale, None, False
        swept = emit(graph, front.linear_selective_log_softmax, *head.head_args(graph), *targets)
    return _signed(graph, sign, _result(graph, swept, LOGPROBS))


@_replaces(steps.gather)
def _gather(graph: fx.Graph, term: Term, logits: Term, index: Any) -> Any:
    inner = _without_copies(logits)
    normalised = inner.function in (steps.log_softmax, steps.softmax)
    head = fold(graph, inner.operands[0] if normalised else logits)
    result = emit(graph, front.linear_gather, *head.head_args(graph), index, head.row_scale)
    if normalised:
        normaliser = _result(graph, _sweep(graph, head, None, with_jacobian=True), LOGSUMEXP)
        result = emit(graph, operator.sub, result, emit(graph, torch.unsqueeze, normaliser, -1))
    return emit(graph, torch.exp, result) if inner.function is steps.softmax else result


@_replaces(steps.logsumexp)
def _logsumexp(graph: fx.Graph, term: Term, logits: Term) -> Any:
    return _result(graph, _sweep(graph, fold(graph, logits), None, with_jacobian=True), LOGSUMEXP)


@_replaces(steps.total)
def _total(graph: fx.Graph, term: Term, summand: Term) -> Any:
    """The spellings of entropy: the sum of p * log p, of p * logits, or of entr(p)."""
    sign, summand = _without_sign(summand)
    if summand.function is torch.special.entr and (logits := _logits_of_probabilities(summand.operands[0])):
        return _signed(graph, sign, _result(graph, _sweep(graph, fold(graph, logits), None, False), ENTROPY))
    factors = [_without_sign(factor) for factor in summand.logits] if summand.function is operator.mul else []
    for (first_sign, first), (second_sign, second) in zip(factors, reversed(factors), strict=True):
        logits = _logits_of_probabilities(first)
        of_logprobs = second.function is steps.log_softmax and _without_copies(second.operands[0]) is logits
        if logits is not None and (of_logprobs or second is logits):
            swept = _sweep(graph, fold(graph, logits), None, with_jacobian=False)
            result, sign = _result(graph, swept, ENTROPY), -sign * first_sign * second_sign
            if not of_logprobs:
                result = emit(graph, operator.sub, result, _result(graph, swept, LOGSUMEXP))
            return _signed(graph, sign, result)
    raise CannotFold(term, "the sum is not an entropy")


def hollow_like(rows: torch.Tensor, width: int) -> torch.Tensor:
    """Has the shape of the logits of `rows`, and no memory."""
    return rows.new_zeros(()).expand(*rows.shape[:-1], width)


@_replaces(hollow_like)
def _hollow_like(graph: fx.Graph, term: Term, logits: Term, width: Any) -> Any:
    return emit(graph, hollow_like, logits.hidden.node, width)


def _sweep(graph: fx.Graph, head: Folded, tokens: Any, with_jacobian: bool) -> fx.Node:
    node = emit(graph, front.linear_statistics, *head.head_args(graph), tokens, head.row_scale, with_jacobian)
    if head.source is not None:
        node.meta["selections"] = head.source.selections
    return node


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
