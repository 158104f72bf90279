"""Lets a sweep score equal rows once.

A trainer that packs its rows asks for a log-prob at every place, and so at each copy of a prompt. Those rows have the
same hidden state and the same token. Each row's *original* is the first row that equals it:

    hidden       a b c a b d
    tokens       1 2 3 1 4 5
    originals    0 1 2 0 4 5

Only originals are swept, and the others read their scores. Rows are compared by value, so it does not matter where they
came from, and each still gets its own gradient. Nothing here waits for the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import add_rows_
from grpo_ops.kernels.statistics import Upstream
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.schema import opaque_op

_HASHED_COLUMNS, _HASH_BASE = 16, 0x2545F4914F6CDD1D
_NUMBERS_AT_ONCE = 2**22  # so that no second [N, H] tensor exists
_CANCELLED = 1e-12  # of its terms' sizes: a smaller sum could underflow in the kernels


def originals_in(head: HeadArgs, tokens: Tensor | None, mask: Tensor | None, row_scale: Tensor | None) -> Tensor | None:
    """For `[N, H]` hidden states. Ranks that split a head must sweep the same rows, so they look for no copies."""
    return None if head.shard is not None else find_originals(head.hidden.detach(), tokens, mask, row_scale)


@opaque_op
def find_originals(hidden: Tensor, tokens: Tensor | None, mask: Tensor | None, row_scale: Tensor | None) -> Tensor:
    """A hash proposes each row's original, and a full comparison decides. So a collision costs only time."""
    others = [each for each in (tokens, mask, row_scale) if each is not None]
    hashed = torch.cat([hidden[:, :_HASHED_COLUMNS].float(), *(each[:, None].float() for each in others)], dim=1)
    powers = torch.full(hashed.shape[1:], _HASH_BASE, device=hidden.device).cumprod(0)
    hashes = (hashed.contiguous().view(torch.int32) * powers).sum(1)
    ordered, order = hashes.sort(stable=True)
    first = order[torch.searchsorted(ordered, hashes)]

    is_equal = torch.cat([(hidden.index_select(0, index) == own).all(1) for own, index in _in_parts(hidden, [first])])
    for each in others:
        is_equal &= each[first] == each
    return first.where(is_equal, _own_numbers(first))


@find_originals.fake
def _shape(hidden: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape[0], dtype=torch.long)


def without_copies(mask: Tensor | None, originals: Tensor | None) -> Tensor | None:
    if originals is None:
        return mask
    is_original = originals == _own_numbers(originals)
    return is_original if mask is None else mask * is_original


class Pooled(NamedTuple):
    """Lets one row take the backward pass for its copies. The gradients are linear in the derivative at a log-prob."""

    upstream: Upstream  # that row has the sum of their derivatives, and the others have 0
    takers: Tensor  # [N]: the row that takes each row's pass, which is never a later one
    shares: Tensor  # [N]: each row's part of that sum

    @classmethod
    def of(cls, by_logprobs: Tensor, originals: Tensor, tokens: Tensor | None) -> "Pooled":
        own = _own_numbers(originals)
        # An open sweep found its copies before it had tokens.
        takers = originals if tokens is None else originals.where(tokens[originals] == tokens, own)
        totals = by_logprobs.new_zeros((len(own), 2))
        add_rows_(totals, takers, torch.stack([by_logprobs, by_logprobs.abs()], dim=1))
        sums, sizes = totals.T
        # A group's advantages may sum to 0, and no row's gradient could be recovered from that.
        is_pooled = (sums.abs() > _CANCELLED * sizes)[takers]
        shares = torch.where(is_pooled, by_logprobs / sums[takers], 1)
        return cls(Upstream(sums.where(is_pooled, by_logprobs)), takers.where(is_pooled, own), shares)

    def share_out_(self, d_hidden: Tensor) -> None:
        """From the end, so that each row is read before it is overwritten."""
        for rows, takers, shares in reversed(_in_parts(d_hidden, [self.takers, self.shares])):
            torch.mul(d_hidden.index_select(0, takers), shares[:, None], out=rows)


def _in_parts(hidden: Tensor, per_row: list[Tensor]) -> list[tuple[Tensor, ...]]:
    rows = 1 + _NUMBERS_AT_ONCE // max(1, hidden.shape[1])
    return list(zip(*(each.split(rows) for each in (hidden, *per_row)), strict=True))


def _own_numbers(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], device=rows.device)
