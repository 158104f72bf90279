"""The three algorithms that take chunks of rows through the tiles of the vocabulary.

To score a row is to compute its log-prob, entropy and logsumexp. Its gradient needs its probabilities p, which exist
only while their tile does, and the algorithms differ in when they use them:

    score                       the forward pass; for a frozen head it can also accumulate d logprob / d hidden
    score_and_differentiate     both passes at once, for a loss whose derivative is known as soon as a row is scored
    differentiate               the backward pass of `score`, which computes each tile again unless it was kept

`ops/strategy.py` chooses among them. In shapes, N counts all rows and n those of a chunk, V counts all columns and v
those of a tile, and H is the hidden size.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_ops.kernels import gradients, statistics
from grpo_ops.kernels.gemms import head_phase, labelled
from grpo_ops.kernels.gradients import Gradients
from grpo_ops.kernels.head import Head, Rows
from grpo_ops.kernels.plan import Kept, Plan, RowOrder
from grpo_ops.kernels.route import Block, Keep, Sums
from grpo_ops.kernels.statistics import SCORE_FIELDS, ProductGradient, Scores, Upstream


def score(
    plan: Plan,
    order: RowOrder,
    *,
    entropy: bool,
    jacobian: Tensor | None = None,  # [N, H]: filled with d logprob / d hidden, or 0 for rows that get no gradient
    kept: Tensor | None = None,  # [k, padded V]: filled with the logits of the first k rows in `order`
) -> Tensor:
    """Scores every unmasked row. Returns stacked `Scores`, which are 0 for the masked rows.

    The Jacobian of a row is `weight[target] - p @ weight`, whatever the loss. So it can be summed over the tiles here,
    and the backward pass needs no GEMM.
    """
    kept_count = 0 if kept is None else len(kept)
    stacked = plan.hidden.new_empty((SCORE_FIELDS, len(plan.hidden)), dtype=plan.head.accumulator)  # [fields, N]
    # A group is a single chunk, unless the weights must be cast: then its chunks share each tile's cast.
    groups = plan.groups(0, kept_count, Keep.LOGITS) + plan.groups(kept_count, order.live, Keep.PROBABILITIES)
    for group in groups:
        chunks = [_Chunk(plan, order, part, entropy) for part in group]
        for head in plan.tiles():  # [v, H]
            for chunk in chunks:
                if kept is not None and chunk.part.start < kept_count:
                    chunk.score_tile_and_keep_logits(head, kept)
                elif jacobian is not None and chunk.needed:
                    chunk.score_tile_for_jacobian(head)
                else:
                    chunk.score_tile(head)
        for chunk in chunks:
            scores = chunk.scores()  # each [n]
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
    upstream_of: Callable[[Scores, Tensor], Upstream],  # (all N scores so far, [n] rows) -> the loss's derivatives
    out: Gradients,  # in the accumulator dtype
    *,
    entropy: bool,
    keep: Keep,  # LOGITS if the entropy will get a gradient, else PROBABILITIES
) -> Tensor:
    """Scores every unmasked row, and writes the gradients of a loss to `out`. Returns stacked `Scores`.

    All tiles of one chunk stay in the workspace until its gradients are taken, so no logit is computed twice.
    """
    out.prefer_huge_pages()
    plan.cast_whole_head()
    stacked = plan.hidden.new_zeros((SCORE_FIELDS, len(plan.hidden)), dtype=plan.head.accumulator)  # [fields, N]
    started = False  # the first chunk with a gradient overwrites the parameters' gradients, and later ones add to them
    for part in plan.chunks(order.live, keep, whole_rows=True):
        chunk = _Chunk(plan, order, part, entropy)
        if not chunk.needed:
            for head in plan.tiles():
                chunk.score_tile(head)
            stacked.index_copy_(1, chunk.index, chunk.scores().stack())
            continue

        # 1. Score the chunk, and keep its tiles.
        tiles = plan.whole_row_tiles(len(chunk.rows), keep)  # each [n, v]
        shifts = [
            chunk.score_tile(head, keep, tile) for head, tile in zip(plan.tiles(), tiles, strict=True)
        ]  # each [n]
        scores = chunk.scores()
        stacked.index_copy_(1, chunk.index, scores.stack())

        # 2. Ask the loss for its derivatives at these rows. The m active rows may have one that is not zero.
        with labelled("grpo_ops/coefficients"):
            upstream = upstream_of(Scores(*stacked), chunk.index)  # each [n]
        active = _active_rows(upstream[: chunk.needed])
        rows = chunk.rows[active]
        if len(rows) == 0:
            continue
        gradient = statistics.product_gradient(scores[active], upstream[active], rows, plan.head)  # each [m]

        # 3. Multiply the same tiles into the gradients. They hold 0 at the targets, whose terms are added apart.
        d_hidden = None if out.hidden is None else gradients.target_term(plan, rows, gradient)  # [m, H]
        for head, tile, shift in zip(plan.tiles(), tiles, shifts, strict=True):
            block = Block(rows, head, plan.workspace)
            tile_out = Gradients(d_hidden, out.columns_of(head))  # [m, H] and [v, H]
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


def differentiate(
    plan: Plan,
    index: Tensor,  # the rows that get a gradient, other than those in `kept`
    scores: Scores,  # each [N], from `score`
    upstream: Upstream,  # each [N]
    out: Gradients,  # in any dtype
    kept: Kept | None = None,
) -> None:
    """Writes the gradients of rows that were scored earlier to `out`.

    Here the vocabulary is the outer loop. One tile's weight gradient is then complete before the next begins, and can
    be rounded at once, so a half-precision head needs no fp32 `[V, H]` buffer.
    """
    out.prefer_huge_pages()
    plan.narrow_for_gradients()
    keep = Keep.PROBABILITIES if upstream.by_entropy is None else Keep.LOGITS

    # 1. Cut the rows into chunks, those with kept logits first, and work out each row's coefficients.
    parts: list[tuple[Tensor, slice | Tensor | None]] = []  # each chunk's `index` and `places`
    if kept is not None:
        plan.reserve(kept.logits)
        uses_all = len(kept.rows) == len(kept.logits)  # then a slice finds a chunk's logits, without a copy
        for part in plan.chunks(len(kept.rows), Keep.LOGITS):
            parts.append((kept.rows[part], part if uses_all else kept.places[part]))
    parts += [(index[part], None) for part in plan.chunks(len(index), keep)]
    chunks = []
    for chunk_index, places in parts:
        chunk_scores = scores[chunk_index]
        rows = plan.rows(chunk_index, chunk_scores.target_logits)
        gradient = statistics.product_gradient(chunk_scores, upstream[chunk_index], rows, plan.head)  # each [n]
        if places is not None and gradient.constant is None:  # these make `add_tile` turn logits into probabilities
            constant, linear = torch.ones_like(gradient.shift), torch.zeros_like(gradient.shift)
            gradient = replace(gradient, constant=constant, linear=linear)
        d_hidden = None if out.hidden is None else gradients.target_term(plan, rows, gradient)  # [n, H]
        chunks.append(_BackwardChunk(chunk_index, places, rows, gradient, d_hidden))
    if not chunks:
        out.zero_parameters()
        return

    # 2. Read or recompute each tile, and multiply it into the gradients.
    for head in plan.tiles():  # [v, H]
        with gradients.accumulating(plan, out.columns_of(head)) as d_parameters:  # each [v, H]
            for number, chunk in enumerate(chunks):
                rows, gradient = chunk.rows, chunk.gradient
                block = Block(rows, head, plan.workspace)
                if kept is not None and chunk.places is not None:
                    tile = _kept_tile(plan, block, kept.logits, chunk.places)  # [n, v]
                    shift = gradient.shift
                else:
                    tile = block.scratch(keep.name, plan.dtype_of(keep))  # [n, v]
                    with head_phase("rescore", len(rows), head):
                        shift = plan.route.score_tile(block, gradient.shift, keep, tile, False).shift
                tile_out = Gradients(chunk.d_hidden, d_parameters)
                gradients.add_tile(plan, block, tile, shift, gradient, tile_out, add=number > 0)
                gradients.add_selected_columns(head, d_parameters, rows.hidden, rows.targets, gradient.target)
    out.zero_filled(plan.head)

    # 3. Put each chunk's gradient of the hidden states in its place.
    for chunk in chunks:
        if out.hidden is not None and chunk.d_hidden is not None:
            out.hidden.index_copy_(0, chunk.index, plan.head.sum_over_ranks(chunk.d_hidden).to(out.hidden.dtype))


class _Chunk:
    """The online softmax of one chunk of rows: `score_tile` adds a tile to its sums, and `scores` finishes them."""

    def __init__(self, plan: Plan, order: RowOrder, part: slice, entropy: bool) -> None:
        self.plan = plan
        self.entropy = entropy
        self.part = part  # of `order.index`
        self.index = order.index[part]  # [n]
        self.needed = max(0, min(order.needed, part.stop) - part.start)  # so many of its first rows may get a gradient
        self.rows = plan.rows(self.index)
        self.sums: Sums | None = None  # over this rank's tiles so far
        self.weighted: Tensor | None = None  # [needed, H]: exp(z - shift) @ weight, over the same tiles

    def score_tile(self, head: Head, keep: Keep = Keep.NOTHING, out: Tensor | None = None) -> Tensor:
        """Adds one tile to the sums. Returns the shift, to which any probabilities in `out` are relative."""
        block = Block(self.rows, head, self.plan.workspace)
        floor = None if self.sums is None else self.sums.shift
        with head_phase("score", len(self.rows), head):
            sums = self.plan.route.score_tile(block, floor, keep, out, self.entropy)
        if self.sums is not None:
            sums, decay = statistics.merge(self.sums, sums)
            if self.weighted is not None:  # rescale it to the new shift, as flash attention does its output
                self.weighted.mul_(decay[: self.needed, None])
        self.sums = sums
        return sums.shift

    def score_tile_and_keep_logits(self, head: Head, kept: Tensor) -> None:
        destination = kept[self.part, head.start :][:, : head.width]  # [n, v]
        if head.width == self.plan.head.width:
            self.score_tile(head, Keep.LOGITS, destination)
        else:  # a route writes a tile at the tile's own stride, which is not that of `kept`
            tile = Block(self.rows, head, self.plan.workspace).scratch(Keep.LOGITS.name)
            self.score_tile(head, Keep.LOGITS, tile)
            destination.copy_(tile)

    def score_tile_for_jacobian(self, head: Head) -> None:
        block = Block(self.rows, head, self.plan.workspace)
        tile = block.scratch("tile", self.plan.operand_dtype)  # [n, v]
        self.score_tile(head, Keep.PROBABILITIES, tile)
        started = self.weighted is not None
        if self.weighted is None:
            self.weighted = _new_weighted(self.rows.hidden[: self.needed], head.accumulator)
        with head_phase("hidden_gradient", self.needed, head):
            block.multiply_by_weights(self.weighted, tile[: self.needed], add=started)

    def scores(self) -> Scores:
        sums = statistics.merge_ranks(self.sums or statistics.empty_sums(self.rows), self.plan.head)
        return statistics.finish(sums, self.rows, self.plan.tokens is not None)

    def jacobian(self, scores: Scores) -> Tensor:
        """Returns d logprob / d hidden of the first `needed` rows, `[needed, H]`."""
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


@dataclass(frozen=True)
class _BackwardChunk:
    index: Tensor  # [n]
    places: slice | Tensor | None  # where its rows are among the kept logits, or None if they must be recomputed
    rows: Rows
    gradient: ProductGradient
    d_hidden: Tensor | None  # [n, H], summed over the tiles


def _new_weighted(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    if hidden.is_cpu and len(hidden) <= 256:  # with few rows, BLAS is faster on a column-major result
        return hidden.new_empty(hidden.T.shape, dtype=dtype).T
    return hidden.new_empty(hidden.shape, dtype=dtype)


def _active_rows(upstream: Upstream) -> slice | Tensor:
    """Leaves out rows with a zero derivative, such as clipped ones. Only on a CPU: a device would have to sync."""
    if upstream.by_logprobs.is_cpu and not (nonzero := upstream.nonzero()).all():
        return nonzero.nonzero()[:, 0]
    return slice(len(upstream.by_logprobs))


def _rows_of(tile: Tensor, rows: slice | Tensor) -> Tensor:
    """Returns `tile[rows]` with the same padding after each row, which the kernels count on."""
    return tile.as_strided((len(tile), tile.stride(0)), tile.stride())[rows][:, : tile.shape[1]]


def _kept_tile(plan: Plan, block: Block, kept: Tensor, places: slice | Tensor) -> Tensor:
    """Returns a tile of kept logits. It is a copy if the route would overwrite it: `backward` may run again."""
    tile = kept[:, block.head.start : block.head.start + block.head.width][places]
    is_in_place = not plan.route.overwrites_logits and block.head.start % plan.workspace.alignment == 0
    return tile if is_in_place and isinstance(places, slice) else block.scratch(Keep.LOGITS.name).copy_(tile)
