"""Gradients that need each row's coefficient: from tiles that were kept, or from tiles computed again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.profiler import record_function

from grpo_ops.kernels import forward, statistics
from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.pages import prefer_huge_pages
from grpo_ops.kernels.phases import head_phase, phase
from grpo_ops.kernels.plan import Plan
from grpo_ops.kernels.products import add_rows_, multiply_into, multiply_scaled_into
from grpo_ops.kernels.route import Block, Keep
from grpo_ops.kernels.statistics import ProductGradient, Scores, Upstream


@dataclass(frozen=True)
class Gradients:
    """Where to write gradients; None for those that nobody needs."""

    hidden: Tensor | None  # [N, H] of zeros
    parameters: Sequence[Tensor | None]  # [V, H_i] for each weight block, then [V, 1] for the bias; any contents


def score_and_differentiate(
    plan: Plan,
    index: Tensor,
    needed: int,  # rows after `index[:needed]` are known to have no gradient
    entropy: bool,
    keep: Keep,  # LOGITS if the entropy will get a gradient, else PROBABILITIES
    upstream_of: Callable[[Scores], Upstream],  # over all N rows; right for those scored so far
    out: Gradients,  # in the accumulator dtype
) -> Tensor:
    """Scores a chunk, learns its coefficients, and takes every gradient from the same tiles. Returns the scores."""
    _prepare(out.parameters)
    stacked, started = forward.new_scores(plan), False
    for chunk in plan.chunks(len(index), keep, whole_rows=True):
        rows, front = plan.rows(index[chunk]), min(needed, chunk.stop) - chunk.start
        if front <= 0:
            stacked.index_copy_(1, index[chunk], forward.sweep_rows(plan, rows, entropy)[0].stack())
            continue
        scores, tiles = _score_and_keep(plan, rows, entropy, keep)
        stacked.index_copy_(1, index[chunk], scores.stack())
        with record_function("grpo_ops/coefficients"):
            upstream = upstream_of(Scores(*stacked))[index[chunk]]
        active = _active_rows(upstream[:front])
        rows = rows[active]
        if len(rows) == 0:
            continue
        gradient = statistics.product_gradient(scores[active], upstream[active], rows, plan.head)
        d_hidden = None if out.hidden is None else _target_term(plan.head, rows, gradient)
        for head, (tile, shift) in zip(plan.tiles(), tiles, strict=True):
            columns = [None if part is None else part[head.start : head.start + head.width] for part in out.parameters]
            block = Block(rows, head, plan.workspace)
            _spread(plan, block, tile[active], shift[active], gradient, d_hidden, columns, add=started)
        add_selected_columns(plan.head, out.parameters, rows.hidden, rows.targets, gradient.target)
        if out.hidden is not None and d_hidden is not None:
            out.hidden.index_copy_(0, index[chunk][active], d_hidden)
        started = True
    if not started:
        _zero(out.parameters)
    if out.hidden is not None:
        plan.head.sum_over_ranks(out.hidden)
    return stacked


def recompute(plan: Plan, index: Tensor, scores: Scores, upstream: Upstream, out: Gradients) -> None:
    """Gradients of the rows `index`, in any dtype. The vocabulary is the outer loop, so no fp32 [V, H] is needed."""
    _prepare(out.parameters)
    plan.narrow_for_gradients()
    keep = Keep.PROBABILITIES if upstream.entropy is None else Keep.LOGITS
    chunks = []
    for chunk in plan.chunks(len(index), keep):
        picked = index[chunk]
        rows = plan.rows(picked, scores.target_logits[picked])
        gradient = statistics.product_gradient(scores[picked], upstream[picked], rows, plan.head)
        chunks.append((picked, rows, gradient, None if out.hidden is None else _target_term(plan.head, rows, gradient)))
    if not chunks:
        _zero(out.parameters)
        return

    for head in plan.tiles():
        final = [None if part is None else part[head.start : head.start + head.width] for part in out.parameters]
        exact = [_accumulator_for(plan, *part) for part in enumerate(final)]
        for number, (_, rows, gradient, d_hidden) in enumerate(chunks):
            block = Block(rows, head, plan.workspace)
            tile = plan.workspace.take(keep.name, block.shape, plan.dtype_of(keep))
            with head_phase("rescore", len(rows), head):
                shift = plan.route.sweep(block, gradient.shift, keep, tile, False).shift
            _spread(plan, block, tile, shift, gradient, d_hidden, exact, add=number > 0)
            add_selected_columns(head, exact, rows.hidden, rows.targets, gradient.target)
        for destination, source in zip(final, exact, strict=True):
            if destination is not None and source is not None and source is not destination:
                destination.copy_(source)

    for picked, _, _, d_hidden in chunks:
        if out.hidden is not None and d_hidden is not None:
            out.hidden.index_copy_(0, picked, plan.head.sum_over_ranks(d_hidden).to(out.hidden.dtype))


def add_selected_columns(
    head: Head, parameters: Sequence[Tensor | None], hidden: Tensor, columns: Tensor, gradient: Tensor
) -> None:
    """Adds the parameters' gradients for one product per row: `hidden` is [n, H], the last two are [n]."""
    for destination, operand in zip(parameters, _operands(head, hidden), strict=True):
        if destination is not None:
            add_rows_(destination, columns - head.start, operand * gradient[:, None])


def _score_and_keep(plan: Plan, rows: Rows, entropy: bool, keep: Keep) -> tuple[Scores, list[tuple[Tensor, Tensor]]]:
    kept = prefer_huge_pages(plan.workspace.take("kept", (plan.head.width * len(rows),), plan.dtype_of(keep)))
    tiles: list[tuple[Tensor, Tensor]] = []

    def place(block: Block) -> Tensor:
        return kept.narrow(0, block.head.start * len(rows), block.head.width * len(rows)).view(block.shape)

    def visit(block: Block, tile: Tensor, floor: Tensor, shift: Tensor) -> None:
        tiles.append((tile, shift))

    return forward.sweep_rows(plan, rows, entropy, keep, place, visit)[0], tiles


def _active_rows(upstream: Upstream) -> slice | Tensor:
    """Leaves out clipped rows where looking at them needs no host synchronisation."""
    if upstream.logprobs.is_cpu and not (nonzero := upstream.nonzero()).all():
        return nonzero.nonzero()[:, 0]
    return slice(len(upstream.logprobs))


def _target_term(head: Head, rows: Rows, gradient: ProductGradient) -> Tensor:
    return head.weight_rows(rows.targets).mul_(gradient.target[:, None])


def _spread(
    plan: Plan,
    block: Block,
    tile: Tensor,
    shift: Tensor,
    gradient: ProductGradient,
    d_hidden: Tensor | None,
    parameters: Sequence[Tensor | None],
    *,
    add: bool,
) -> None:
    """One tile's share of every gradient. The row factors go on the [n, H] side, so no pass crosses the tile."""
    if gradient.constant is not None and gradient.linear is not None:
        logits, shift = tile, gradient.shift
        tile = plan.workspace.take("tile", block.shape, plan.operand_dtype)
        plan.route.differentiate(block, logits, shift, gradient.constant, gradient.linear, tile)
    factor, head = gradient.factor_at(shift), block.head
    if d_hidden is not None:
        with head_phase("hidden_gradient", len(tile), head):
            for part, weight in zip(head.split(d_hidden), head.weights, strict=True):
                product = plan.workspace.take("hidden product", part.shape, part.dtype)
                part.addcmul_(multiply_into(product, tile, weight, add=False), factor[:, None])
    for destination, operand in zip(parameters, _operands(head, block.rows.hidden), strict=True):
        if destination is not None:
            with phase("weight_gradient", *block.shape, operand.shape[1]):
                multiply_scaled_into(destination, tile.T, operand, factor, add=add)


def _operands(head: Head, hidden: Tensor) -> tuple[Tensor, ...]:
    """What each parameter is multiplied by. A bias is a weight whose input is always 1."""
    return *head.split(hidden), hidden.new_ones((hidden.shape[0], 1))


def _accumulator_for(plan: Plan, number: int, final: Tensor | None) -> Tensor | None:
    if final is None or final.dtype == plan.head.accumulator:
        return final
    return plan.workspace.take(f"gradient {number}", final.shape, plan.head.accumulator)


def _prepare(parameters: Sequence[Tensor | None]) -> None:
    for part in parameters:
        if part is not None:
            prefer_huge_pages(part)


def _zero(parameters: Sequence[Tensor | None]) -> None:
    for part in parameters:
        if part is not None:
            part.zero_()
