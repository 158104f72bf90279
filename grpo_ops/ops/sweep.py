"""`grpo_ops::sweep`: each row's log-prob, entropy and logsumexp, from one pass over the vocabulary.

It takes hidden states and a head, and computes the logits a tile at a time. `dense_sweep` gives the same results from
logits that already exist. Row arguments are `[N]`. What `sweep` holds for the backward pass is its caller's choice:
see `strategy`.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops.kernels import dense, driver
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.kernels.plan import order_rows, split_kept_rows
from grpo_ops.kernels.statistics import SCORE_FIELDS, Scores, Upstream
from grpo_ops.ops.arguments import HeadArgs, HeadGradients, refuse_trained_row_scale, wanted_of, zero_where_masked
from grpo_ops.ops.copies import Pooled, without_copies
from grpo_ops.ops.schema import Derivatives, Trained, opaque_op


class Swept(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    logsumexp: Tensor
    scores: Tensor  # stacked `Scores`, for the backward pass
    # The Jacobian, [N, H]: d logprobs / d hidden, for the rows in `needed` if that is given. Or else the kept logits.
    stored: Tensor


@dataclass(frozen=True, kw_only=True)
class KeptRows:
    """The logits that the forward pass has kept, which the backward pass then need not compute."""

    kept_logits: Tensor | None = None
    kept_among: Tensor | None = None  # [N] bool: the kept rows are the first of these; if None, the first of all


@opaque_op
def sweep(
    head: HeadArgs,
    tokens: Tensor | None,
    mask: Tensor | None,
    row_scale: Tensor | None,
    needed: Tensor | None,  # bool: the rows that can have a gradient
    with_entropy: bool,
    with_jacobian: bool,
    kept_rows: int,  # without a Jacobian: store the logits of at most this many of the first unmasked, needed rows
    originals: Tensor | None = None,  # see `copies`. Copies count as masked in `stored`. Not together with `needed`.
) -> Swept:
    head.require_same_rows(tokens=tokens, mask=mask, rows_with_a_gradient=needed)
    mask = without_copies(mask, originals)
    order = order_rows(len(head.hidden), head.hidden.device, head.vocabulary_size, tokens, mask, needed)
    plan = head.plan(tokens, row_scale)
    if with_jacobian or kept_rows <= 0:
        stored = head.hidden.new_empty(head.hidden.shape if with_jacobian else 0, dtype=head.accumulator)
        stacked = driver.score(plan, order, entropy=with_entropy, jacobian=stored if with_jacobian else None)
    else:
        # A device's tiles fill the workspace, and would shrink for the sake of a small share of the rows.
        is_worthwhile = head.hidden.is_cpu or 2 * kept_rows >= order.needed
        stored = plan.new_kept_rows(min(kept_rows, order.needed) if is_worthwhile else 0)
        stacked = driver.score(plan, order, entropy=with_entropy, kept=stored)
    return Swept(*_unstack(stacked if originals is None else stacked[:, originals], with_entropy), stored)


@sweep.fake
def _sweep_shapes(head: HeadArgs, with_entropy: bool, with_jacobian: bool, kept_rows: int) -> Swept:
    stacked = head.hidden.new_empty((SCORE_FIELDS, head.hidden.shape[0]), dtype=head.accumulator)
    shape: tuple[int | torch.SymInt, ...] = head.hidden.shape if with_jacobian else (0,)
    if kept_rows > 0 and not with_jacobian:
        shape = tuple(torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    return Swept(*_unstack(stacked, with_entropy), stacked.new_empty(shape))


@sweep.flops
def _sweep_flops(head: HeadArgs, with_jacobian: bool) -> int:
    return head.dense_flops([with_jacobian, False, False, False])


@opaque_op
def sweep_backward(
    head: HeadArgs,
    tokens: Tensor | None,
    row_scale: Tensor | None,
    scores: Tensor,
    upstream: Upstream,
    wanted: list[bool],
    kept: KeptRows,
    originals: Tensor | None = None,  # only if the log-probs alone have a derivative
) -> HeadGradients:
    buffers, out = head.new_gradients(wanted, exact=False)
    pooled = None if originals is None else Pooled.of(upstream.by_logprobs, originals, tokens)
    upstream, stored = upstream if pooled is None else pooled.upstream, None
    if kept.kept_logits is None or len(kept.kept_logits) == 0:
        index = upstream.nonzero().nonzero()[:, 0]
    else:
        index, stored = split_kept_rows(upstream.nonzero(), kept.kept_logits, kept.kept_among)
    head.require_same_rows(rows_with_a_gradient=index)
    driver.differentiate(head.plan(tokens, row_scale), index, Scores(*scores), upstream, out, stored)
    if pooled is not None and out.hidden is not None:
        pooled.share_out_(out.hidden)
    return buffers


@sweep_backward.fake
def _gradient_shapes(head: HeadArgs, wanted: list[bool]) -> HeadGradients:
    return head.new_gradients(wanted, exact=False)[0]


@sweep_backward.flops
def _gradient_flops(head: HeadArgs, wanted: list[bool]) -> int:
    return head.dense_flops(wanted)


@sweep.backward("logprobs", "entropy", "logsumexp", check=refuse_trained_row_scale)
def _derivatives(
    head: HeadArgs,
    tokens: Tensor | None,
    mask: Tensor | None,
    row_scale: Tensor | None,
    needed: Tensor | None,
    with_entropy: bool,
    with_jacobian: bool,
    originals: Tensor | None,
    scores: Tensor,
    stored: Tensor,
    trained: Trained,
    upstream: Upstream,
) -> Derivatives:
    upstream = _masked(upstream, scores, mask, with_entropy)
    saved = stored if with_jacobian else kept_rows_of(stored, without_copies(mask, originals), needed)
    has_unused_rows = needed is None
    found = derivatives(head, tokens, row_scale, originals, scores, saved, trained, upstream, has_unused_rows)
    return found | {"hidden": found["hidden"].to(head.hidden.dtype)}


def kept_rows_of(stored: Tensor, mask: Tensor | None, needed: Tensor | None) -> KeptRows:
    """Reads `Swept.stored` of a sweep without a Jacobian."""
    if stored.ndim < 2:
        return KeptRows()
    flags = [each != 0 for each in (mask, needed) if each is not None]
    return KeptRows(kept_logits=stored, kept_among=functools.reduce(torch.logical_and, flags) if flags else None)


def derivatives(
    head: HeadArgs,
    tokens: Tensor | None,
    row_scale: Tensor | None,
    originals: Tensor | None,
    scores: Tensor,
    saved: Tensor | KeptRows,  # a tensor is the Jacobian
    trained: Trained,
    upstream: Upstream,
    has_unused_rows: bool = True,
) -> dict[str, Tensor]:
    """The gradients of a sweep's head, by name. That of `hidden` is still in the accumulator dtype."""
    wanted = wanted_of(trained)
    kept = saved if isinstance(saved, KeptRows) else KeptRows()
    is_logprobs_alone = upstream.by_entropy is None and upstream.by_logsumexp is None
    if not (isinstance(saved, Tensor) and set(trained) == {"hidden"}):
        pooling = originals if is_logprobs_alone else None
        return sweep_backward(head, tokens, row_scale, scores, upstream, wanted, kept, pooling)._asdict()
    slopes = upstream.by_logprobs[:, None]
    d_hidden = saved * slopes if originals is None else saved.index_select(0, originals).mul_(slopes)
    if has_unused_rows:  # their Jacobian may hold NaN
        d_hidden = d_hidden.masked_fill(slopes == 0, 0)
    if not is_logprobs_alone:
        # The Jacobian covers only the log-probs.
        rest = replace(upstream, by_logprobs=torch.zeros_like(upstream.by_logprobs))
        d_hidden = d_hidden + sweep_backward(head, tokens, row_scale, scores, rest, wanted, kept).hidden
    return {"hidden": d_hidden}


class DenseSwept(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    logsumexp: Tensor
    scores: Tensor


@opaque_op
def dense_sweep(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None,
    row_scale: Tensor | None,
    with_entropy: bool,
    route: str = "auto",
) -> DenseSwept:
    order = order_rows(len(tokens), logits.device, logits.shape[-1], tokens, mask)
    stacked = dense.score(logits, tokens, row_scale, order.index[: order.live], with_entropy, route)
    return DenseSwept(*_unstack(stacked, with_entropy))


@dense_sweep.fake
def _shapes(logits: Tensor, tokens: Tensor, with_entropy: bool) -> DenseSwept:
    stacked = logits.new_empty((SCORE_FIELDS, tokens.shape[0]), dtype=accumulator_dtype(logits.dtype))
    return DenseSwept(*_unstack(stacked, with_entropy))


@opaque_op
def dense_sweep_backward(
    logits: Tensor, tokens: Tensor, row_scale: Tensor | None, scores: Tensor, upstream: Upstream, route: str = "auto"
) -> Tensor:
    return dense.differentiate(logits, tokens, row_scale, Scores(*scores), upstream, route)


@dense_sweep_backward.fake
def _gradient_shape(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


@dense_sweep.backward("logprobs", "entropy", "logsumexp", check=refuse_trained_row_scale)
def _derivative(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None,
    row_scale: Tensor | None,
    with_entropy: bool,
    route: str,
    scores: Tensor,
    upstream: Upstream,
) -> Derivatives:
    upstream = _masked(upstream, scores, mask, with_entropy)
    return {"logits": dense_sweep_backward(logits, tokens, row_scale, scores, upstream, route)}


def _unstack(stacked: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The first four of `Swept`. They are copies, since an op's results may not share memory."""
    scores = Scores(*stacked)
    entropy = scores.entropy.clone() if with_entropy else stacked.new_empty(0)
    return scores.logprobs.clone(), entropy, scores.logsumexp.clone(), stacked


def _masked(upstream: Upstream, scores: Tensor, mask: Tensor | None, with_entropy: bool) -> Upstream:
    """Zeroes masked rows, for which autograd may give anything. It gives None for an unused result."""
    by_logprobs = torch.zeros_like(scores[0]) if upstream.by_logprobs is None else upstream.by_logprobs
    others = upstream.by_entropy if with_entropy else None, upstream.by_logsumexp
    return Upstream(
        zero_where_masked(by_logprobs, mask), *(by if by is None else zero_where_masked(by, mask) for by in others)
    )
