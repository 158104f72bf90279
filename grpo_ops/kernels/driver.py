"""The three ways through the vocabulary: score; score and take every gradient; take gradients of earlier scores."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from grpo_ops.kernels import gradients, statistics
from grpo_ops.kernels.gemms import head_phase, labelled
from grpo_ops.kernels.gradients import Gradients
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.plan import Kept, Plan, RowOrder
from grpo_ops.kernels.route import Block, Keep, Sums
from grpo_ops.kernels.statistics import Scores, Upstream


class _Chunk:
    """Some rows on their way through the vocabulary. The first `needed` of them may get a gradient."""

    def __init__(self, plan: Plan, order: RowOrder, part: slice, entropy: bool) -> None:
        self.plan, self.entropy = plan, entropy
        self.part, self.index = part, order.index[part]
        self.needed = max(0, min(order.needed, part.stop) - part.start)
        self.rows = plan.rows(self.index)
        self.sums: Sums | None = None  # over this rank's tiles so far
        self.weighted: Tensor | None = None  # [needed, H]: those tiles' probabilities times their weights

    def sweep(self, head: Head, keep: Keep = Keep.NOTHING, out: Tensor | None = None) -> Tensor:
        """Adds one tile to the sums. Returns the shift, to which the probabilities in `out` are relative."""
        earlier, block = self.sums, Block(self.rows, head, self.plan.workspace)
        with head_phase("score", len(self.rows), head):
            sums = self.plan.route.sweep(block, None if earlier is None else earlier.shift, keep, out, self.entropy)
        if earlier is not None:
            sums, decay = statistics.merge(earlier, sums)
            if self.weighted is not None:  # it follows the shift, as flash attention's output does
                self.weighted.mul_(decay[: self.needed, None])
        self.sums = sums
        return sums.shift

    def sweep_into(self, head: Head, kept: Tensor) -> None:
        block, columns = Block(self.rows, head, self.plan.workspace), kept[self.part, head.start :][:, : head.width]
        if head.width == self.plan.head.width:
            self.sweep(head, Keep.LOGITS, columns)
        else:
            self.sweep(head, Keep.LOGITS, tile := block.scratch(Keep.LOGITS.name))
            columns.copy_(tile)

    def sweep_for_jacobian(self, head: Head) -> None:
        block, started = Block(self.rows, head, self.plan.workspace), self.weighted is not None
        tile = block.scratch("tile", self.plan.operand_dtype)
        self.sweep(head, Keep.PROBABILITIES, tile)
        if self.weighted is None:
            self.weighted = _new_weighted(self.rows.hidden[: self.needed], head.accumulator)
        with head_phase("hidden_gradient", self.needed, head):
            block.multiply_by_weights(self.weighted, tile[: self.needed], add=started)

    def scores(self) -> Scores:
        sums = statistics.merge_ranks(self.sums or statistics.empty_sums(self.rows), self.plan.head)
        return statistics.finish(sums, self.rows, self.plan.tokens is not None)

    def jacobian(self, scores: Scores) -> Tensor:
        """d logprob / d hidden of the first `needed` rows."""
        head, rows = self.plan.head, self.rows[: self.needed]
        gradient = statistics.logprob_gradient(scores[: self.needed], rows, head)
        if self.sums is None or self.weighted is None:  # this rank holds none of the vocabulary
            result = torch.zeros_like(rows.hidden, dtype=head.accumulator)
        else:
            shift = gradient.shift if head.shard is None else self.sums.shift[: self.needed]
            result = self.weighted.mul_(gradient.factor_at(shift)[:, None])
        if self.plan.tokens is not None:
            result.addcmul_(head.weight_rows(rows.targets), gradient.target[:, None])
        return head.sum_over_ranks(result.contiguous())


def _new_weighted(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    if hidden.is_cpu and len(hidden) <= 256:  # with few rows, BLAS is faster on a column-major result
        return hidden.new_empty(hidden.T.shape, dtype=dtype).T
    return hidden.new_empty(hidden.shape, dtype=dtype)


def score(
    plan: Plan,
    order: RowOrder,
    *,
    entropy: bool,
    jacobian: Tensor | None = None,  # [N, H], filled with d logprob / d hidden where that is needed
    kept: Tensor | None = None,  # filled with the logits of the first rows in `order`
) -> Tensor:
    """Stacked `Scores` of all N rows."""
    first = 0 if kept is None else len(kept)
    stacked = plan.hidden.new_empty((statistics.SCORE_FIELDS, len(plan.hidden)), dtype=plan.head.accumulator)
    for group in plan.groups(0, first, Keep.LOGITS) + plan.groups(first, order.live, Keep.PROBABILITIES):
        chunks = [_Chunk(plan, order, part, entropy) for part in group]
        for head in plan.tiles():
            for chunk in chunks:
                if kept is not None and chunk.part.start < first:
                    chunk.sweep_into(head, kept)
                elif jacobian is not None and chunk.needed:
                    chunk.sweep_for_jacobian(head)
                else:
                    chunk.sweep(head)
        for chunk in chunks:
            scores = chunk.scores()
            stacked.index_copy_(1, chunk.index, scores.stack())
            if jacobian is not None and chunk.needed:
                jacobian.index_copy_(0, chunk.index[: chunk.needed], chunk.jacobian(scores))
        del chunks, chunk  # or two groups' rows would be alive at once
    if order.live < len(order.index):
        stacked.index_fill_(1, order.index[order.live :], 0)
    if jacobian is not None and order.needed < len(order.index):
        jacobian.index_fill_(0, order.index[order.needed :], 0)
    return stacked


def score_and_differentiate(
    plan: Plan,
    order: RowOrder,
    upstream_of: Callable[[Scores, Tensor], Upstream],  # of some rows, given the scores of all N so far
    out: Gradients,  # in the accumulator dtype
    *,
    entropy: bool,
    keep: Keep,  # LOGITS if the entropy will get a gradient, else PROBABILITIES
) -> Tensor:
    """Scores a chunk, learns its coefficients, and takes every gradient from the same tiles. Returns the scores."""
    out.prepare()
    plan.cast_whole_head()
    stacked = plan.hidden.new_zeros((statistics.SCORE_FIELDS, len(plan.hidden)), dtype=plan.head.accumulator)
    started = False
    for part in plan.chunks(order.live, keep, whole_rows=True):
        chunk = _Chunk(plan, order, part, entropy)
        if not chunk.needed:
            for head in plan.tiles():
                chunk.sweep(head)
            stacked.index_copy_(1, chunk.index, chunk.scores().stack())
            continue
        tiles = plan.whole_row_tiles(len(chunk.rows), keep)
        shifts = [chunk.sweep(head, keep, tile) for head, tile in zip(plan.tiles(), tiles, strict=True)]
        scores = chunk.scores()
        stacked.index_copy_(1, chunk.index, scores.stack())
        with labelled("grpo_ops/coefficients"):
            upstream = upstream_of(Scores(*stacked), chunk.index)

        active = _active_rows(upstream[: chunk.needed])
        rows = chunk.rows[active]
        if len(rows) == 0:
            continue
        gradient = statistics.product_gradient(scores[active], upstream[active], rows, plan.head)
        d_hidden = None if out.hidden is None else gradients.target_term(plan, rows, gradient)
        for head, tile, shift in zip(plan.tiles(), tiles, shifts, strict=True):
            block, tile_out = Block(rows, head, plan.workspace), Gradients(d_hidden, out.columns_of(head))
            gradients.add_tile(plan, block, _rows_of(tile, active), shift[active], gradient, tile_out, add=started)
        gradients.add_selected_columns(plan.head, out.parameters, rows.hidden, rows.targets, gradient.target)
        if out.hidden is not None and d_hidden is not None:
            out.hidden.index_copy_(0, chunk.index[active], d_hidden)
        started = True
    if not started:
        out.zero_parameters()
    out.zero_filled(plan.head)
    if out.hidden is not None:
        plan.head.sum_over_ranks(out.hidden)
    return stacked


def _active_rows(upstream: Upstream) -> slice | Tensor:
    """Leaves out clipped rows where looking at them needs no host synchronisation."""
    if upstream.by_logprobs.is_cpu and not (nonzero := upstream.nonzero()).all():
        return nonzero.nonzero()[:, 0]
    return slice(len(upstream.by_logprobs))


def _rows_of(tile: Tensor, rows: slice | Tensor) -> Tensor:
    """`tile[rows]`, with the tile's padding."""
    return tile.as_strided((len(tile), tile.stride(0)), tile.stride())[rows][:, : tile.shape[1]]


def differentiate(
    plan: Plan, index: Tensor, scores: Scores, upstream: Upstream, out: Gradients, kept: Kept | None = None
) -> None:
    """Gradients of the rows `index` and the kept ones, in any dtype.

    The vocabulary is the outer loop, so no fp32 [V, H] is needed.
    """
    out.prepare()
    plan.narrow_for_gradients()
    keep = Keep.PROBABILITIES if upstream.by_entropy is None else Keep.LOGITS
    parts: list[tuple[Tensor, slice | Tensor | None]] = []  # rows, and their places among the kept ones
    if kept is not None:
        plan.reserve(kept.logits)
        for part in plan.chunks(len(kept.rows), Keep.LOGITS):
            parts.append((kept.rows[part], part if len(kept.rows) == len(kept.logits) else kept.places[part]))
    parts += [(index[part], None) for part in plan.chunks(len(index), keep)]
    chunks = []
    for picked, places in parts:
        own = scores[picked]
        rows = plan.rows(picked, own.target_logits)
        gradient = statistics.product_gradient(own, upstream[picked], rows, plan.head)
        if places is not None and gradient.constant is None:
            gradient = replace(gradient, constant=torch.ones_like(own.shift), linear=torch.zeros_like(own.shift))
        d_hidden = None if out.hidden is None else gradients.target_term(plan, rows, gradient)
        chunks.append((picked, places, rows, gradient, d_hidden))
    if not chunks:
        out.zero_parameters()
        return

    for head in plan.tiles():
        with gradients.accumulating(plan, out.columns_of(head)) as sums:
            for number, (_, places, rows, gradient, d_hidden) in enumerate(chunks):
                block, shift = Block(rows, head, plan.workspace), gradient.shift
                if kept is not None and places is not None:
                    tile = _kept_tile(plan, block, kept.logits, places)
                else:
                    tile = block.scratch(keep.name, plan.dtype_of(keep))
                    with head_phase("rescore", len(rows), head):
                        shift = plan.route.sweep(block, shift, keep, tile, False).shift
                gradients.add_tile(plan, block, tile, shift, gradient, Gradients(d_hidden, sums), add=number > 0)
                gradients.add_selected_columns(head, sums, rows.hidden, rows.targets, gradient.target)

    out.zero_filled(plan.head)
    for picked, _, _, _, d_hidden in chunks:
        if out.hidden is not None and d_hidden is not None:
            out.hidden.index_copy_(0, picked, plan.head.sum_over_ranks(d_hidden).to(out.hidden.dtype))


def _kept_tile(plan: Plan, block: Block, kept: Tensor, places: slice | Tensor) -> Tensor:
    """Left as they are, for another backward pass."""
    tile = kept[:, block.head.start : block.head.start + block.head.width][places]
    is_in_place = not plan.route.overwrites_logits and block.head.start % plan.workspace.alignment == 0
    return tile if is_in_place and isinstance(places, slice) else block.scratch(Keep.LOGITS.name).copy_(tile)
