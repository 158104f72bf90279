"""Which rows a call scores, found and checked with one host synchronisation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_ops._validation import refuse_ids, refuse_mask


@dataclass(frozen=True)
class RowOrder:
    index: Tensor  # [N]: first the rows that may get a gradient, then the other unmasked ones, then the masked ones
    live: int  # how many are unmasked
    needed: int  # how many may get a gradient


def order_rows(
    count: int,
    device: torch.device,
    vocabulary_size: int,
    tokens: Tensor | None,  # [N]
    mask: Tensor | None,  # [N] of 0 and 1
    needed: Tensor | None = None,  # [N] bool
) -> RowOrder:
    # The device idles until the first GEMM is launched, so each flag is written in place, in few operations.
    flags = torch.empty((count, 4), dtype=torch.bool, device=device)
    live, front, bad_mask, bad_ids = flags.T
    if mask is None:
        live.fill_(True)
        bad_mask.zero_()
    else:
        torch.ne(mask, 0, out=live)
        torch.ne(mask, live, out=bad_mask)
    torch.logical_and(live, live if needed is None else needed, out=front)
    if tokens is None:
        bad_ids.zero_()
    else:
        torch.logical_and(live, tokens // vocabulary_size, out=bad_ids)  # the quotient is 0 for valid ids alone
    index = flags.view(torch.int32)[:, 0].argsort(descending=True, stable=True)  # a row's flags as one number
    live_count, front_count, bad_mask_count, bad_id_count = flags.sum(0).tolist()
    if mask is not None and bad_mask_count:
        refuse_mask(mask)
    if tokens is not None and bad_id_count:
        refuse_ids("tokens", tokens, bad_ids, vocabulary_size)
    return RowOrder(index, live_count, front_count)


@dataclass(frozen=True)
class Kept:
    """What a sweep has stored, so that its backward pass need not compute it again."""

    logits: Tensor  # [k, padded V], as `Keep.LOGITS` has them
    rows: Tensor  # those of them that get a gradient,
    places: Tensor  # and where each is in `logits`


def split_kept_rows(active: Tensor, logits: Tensor, among: Tensor | None) -> tuple[Tensor, Kept]:
    """The active rows that were not kept, and the others. Those kept are the first of `among`, as in `RowOrder`."""
    among = torch.ones_like(active) if among is None else among
    places = among.cumsum(0) - 1
    flags = torch.stack([active, active & among & (places < len(logits))])
    index = flags.sum(0).argsort(descending=True, stable=True)
    active_count, kept_count = flags.sum(1).tolist()
    return index[kept_count:active_count], Kept(logits, index[:kept_count], places[index[:kept_count]])
