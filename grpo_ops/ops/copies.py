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

from grpo_ops.kernels.statistics import Upstream
from grpo_ops.ops.arguments import HeadArgs
from grpo_ops.ops.schema import opaque_op

_HASHED_COLUMNS, _HASH_BASE = 16, 0x2545F4914F6CDD1D
_COMPARED_AT_ONCE = 2**22  # numbers, so that no second [N, H] tensor exists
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

    rows = 1 + _COMPARED_AT_ONCE // max(1, hidden.shape[1])
    parts = zip(first.split(rows), hidden.split(rows), strict=True)
    is_equal = torch.cat([(hidden.index_select(0, index) == own).all(1) for index, own in parts])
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
    takers: Tensor  # [N]: the row that takes each row's pass
    shares: Tensor  # [N]: each row's part of that sum

    @classmethod
    def of(cls, by_logprobs: Tensor, originals: Tensor, tokens: Tensor | None) -> "Pooled":
        own = _own_numbers(originals)
        # An open sweep found its copies before it had tokens.
        takers = originals if tokens is None else originals.where(tokens[originals] == tokens, own)
        # A group's advantages may sum to 0, and no row's gradient could be recovered from that.
        is_left = _summed(by_logprobs, takers).abs() > _CANCELLED * _summed(by_logprobs.abs(), takers)
        takers = takers.where(is_left[takers], own)
        sums = _summed(by_logprobs, takers)
        return cls(Upstream(sums), takers, torch.where(is_left[takers], by_logprobs / sums[takers], 1))

    def shared_out(self, d_hidden: Tensor) -> Tensor:
        return d_hidden.index_select(0, self.takers).mul_(self.shares[:, None])


def _summed(values: Tensor, places: Tensor) -> Tensor:
    """Unlike `index_add`, this is deterministic on a GPU."""
    return torch.zeros_like(values).index_put((places,), values, accumulate=True)


def _own_numbers(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], device=rows.device)
