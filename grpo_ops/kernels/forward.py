"""Scoring, with the gradient of each log-prob by its hidden state taken from the same tiles."""

from collections.abc import Callable

import torch
from torch import Tensor

from grpo_ops.kernels import statistics
from grpo_ops.kernels.head import Rows
from grpo_ops.kernels.phases import head_phase
from grpo_ops.kernels.plan import Plan
from grpo_ops.kernels.products import multiply_into
from grpo_ops.kernels.route import Block, Keep, Sums
from grpo_ops.kernels.statistics import Scores, Upstream


def score(plan: Plan, index: Tensor, entropy: bool, jacobian: Tensor | None = None, needed: int = 0) -> Tensor:
    """Stacked `Scores` for all N rows, zero outside `index`.

    Fills the rows `index[:needed]` of `jacobian` ([N, H]) with d logprob / d hidden.
    """
    stacked = new_scores(plan)
    for chunk in plan.chunks(len(index), Keep.PROBABILITIES):
        rows = plan.rows(index[chunk])
        front = max(0, min(needed, chunk.stop) - chunk.start)
        if jacobian is None or front == 0:
            scores = sweep_rows(plan, rows, entropy)[0]
        else:
            scores, gradient = _score_with_jacobian(plan, rows, entropy, front)
            jacobian.index_copy_(0, index[chunk][:front], gradient)
        stacked.index_copy_(1, index[chunk], scores.stack())
    return stacked


def new_scores(plan: Plan) -> Tensor:
    hidden = plan.problem.hidden
    return hidden.new_zeros((statistics.SCORE_FIELDS, hidden.shape[0]), dtype=plan.head.accumulator)


def sweep_rows(
    plan: Plan,
    rows: Rows,
    entropy: bool,
    keep: Keep = Keep.NOTHING,
    place: Callable[[Block], Tensor] | None = None,  # where each tile is written
    visit: Callable[[Block, Tensor, Tensor, Tensor], None] | None = None,  # gets the tile, its floor and its shift
) -> tuple[Scores, Sums]:
    """One pass over the vocabulary. Also returns this rank's own sums."""
    sums = statistics.empty_sums(rows)
    for head in plan.tiles():
        block = Block(rows, head, plan.workspace)
        out = None if place is None else place(block)
        with head_phase("score", len(rows), head):
            tile_sums = plan.route.sweep(block, sums.shift, keep, out, entropy)
        if visit is not None and out is not None:
            visit(block, out, sums.shift, tile_sums.shift)
        sums = statistics.merge(sums, tile_sums)
    return statistics.finish(statistics.merge_ranks(sums, plan.head), rows, plan.problem.tokens is not None), sums


def _score_with_jacobian(plan: Plan, rows: Rows, entropy: bool, front: int) -> tuple[Scores, Tensor]:
    """Accumulates the probability-weighted sum of the weights as flash attention does its output."""
    weighted = torch.zeros_like(rows.hidden[:front], dtype=plan.head.accumulator)
    if weighted.is_cpu and front <= 256:
        weighted = weighted.T.contiguous().T  # with few rows, BLAS is faster on a column-major result

    def place(block: Block) -> Tensor:
        return plan.workspace.take("tile", block.shape, plan.operand_dtype)

    def visit(block: Block, tile: Tensor, floor: Tensor, shift: Tensor) -> None:
        with head_phase("hidden_gradient", front, block.head):
            weighted.mul_((floor - shift)[:front, None].exp_())
            for part, weight in zip(block.head.split(weighted), block.head.weights, strict=True):
                multiply_into(part, tile[:front], weight, add=True)

    scores, sums = sweep_rows(plan, rows, entropy, Keep.PROBABILITIES, place, visit)
    rows, ones = rows[:front], torch.ones_like(scores.logprobs[:front])
    gradient = statistics.product_gradient(scores[:front], Upstream(ones), rows, plan.head)
    weighted.mul_(gradient.factor_at(sums.shift[:front])[:, None])
    weighted.addcmul_(plan.head.weight_rows(rows.targets), gradient.target[:, None])
    return scores, plan.head.sum_over_ranks(weighted.contiguous())
