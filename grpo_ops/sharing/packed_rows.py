"""Finds the sequences in packed rows, which trainers pass in place of a padded batch, and their tree.

Such a row holds several sequences end to end. It has no attention mask, and its positions restart:

    input_ids        5 6 7 1 2 5 6 7 1 3 5 6 7 4
    position_ids     0 1 2 3 4 0 1 2 3 4 0 1 2 3
    cu_seq_lens_q    0 5 10 14                      optional, as are the other `BOUNDS`

That is the tree of the three rows in `tree.py`. Padding at the end is one more sequence, or one for each token.

Attention functions disagree on where a sequence starts: SDPA's mask cuts wherever a position does not follow the last,
and flash attention cuts at `cu_seq_lens_q`, or else at each lowest position of a batch of one row. So we share only
where all of those agree, and the probe finds out whether the model cuts at all, for each `Arrangement`.

The sequences are sorted on the host. On the device, each would have to be padded to the longest.
"""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_ops.sharing.tree import Tree

_FLASH_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
BOUNDS = *_FLASH_BOUNDS, "seq_idx"  # the last numbers each token's sequence


class Arrangement(NamedTuple):
    has_one_row: bool
    has_flash_bounds: bool


class SequenceTree(Tree):
    """A tree whose rows are the sequences of a `shape` batch. `edges` has each one's first place, and then the end."""

    def __init__(self, tokens: list[int], edges: list[int], shape: torch.Size, device: torch.device) -> None:
        sequences = [tokens[start:end] for start, end in itertools.pairwise(edges)]
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        ordered = [sequences[at] for at in order]
        on_host = [*order, 0, *itertools.starmap(_overlap, itertools.pairwise(ordered)), *map(len, ordered)]
        super().__init__(torch.tensor(on_host, device=device).view(3, -1), on_host, shape[1])
        self.edges, self.total = edges, shape.numel()
        self._firsts = torch.tensor(edges[:-1], device=device)

    @cached_property
    def source(self) -> Tensor:
        rows, depths = self.owners
        return self._firsts[self.order[rows]] + depths

    @cached_property
    def index(self) -> Tensor:
        places = torch.arange(self.total, device=self.order.device).view(-1, self.width)
        sequences = torch.searchsorted(self._firsts, places, right=True) - 1
        return self.keys_at(self.order.argsort()[sequences], places - self._firsts[sequences])


def _overlap(first: list[int], second: list[int]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class PackedRows(NamedTuple):
    tree: SequenceTree
    arrangement: Arrangement
    why_unclear: str | None  # why attention functions may disagree with `tree` on the sequences


def packed_rows(ids: Tensor, positions: Tensor, bounds: dict[str, Any]) -> PackedRows | None:
    """None if each row is one sequence and there are no `bounds`. This waits for the device."""
    host_ids, positions = torch.stack([ids.long(), positions.to(ids.device, torch.long).expand_as(ids)]).cpu()
    is_first = nn.functional.pad(positions.diff() != 1, (1, 0), value=True)
    edges = [*is_first.flatten().nonzero().flatten().tolist(), ids.numel()]
    if len(edges) == len(ids) + 1 and not bounds:
        return None
    why_unclear, has_flash_bounds = None, any(name in bounds for name in _FLASH_BOUNDS)
    if positions[is_first].any():
        why_unclear = "its position_ids have gaps, or restart elsewhere than at 0"
    elif has_flash_bounds and not _agree(bounds, edges):
        why_unclear = "its cu_seq_lens_q, cu_seq_lens_k, max_length_q and max_length_k do not all fit its position_ids"
    elif "seq_idx" in bounds and not _rises_at(bounds["seq_idx"], is_first):
        why_unclear = "its seq_idx does not fit its position_ids"
    tree = SequenceTree(host_ids.flatten().tolist(), edges, ids.shape, ids.device)
    return PackedRows(tree, Arrangement(len(ids) == 1, has_flash_bounds), why_unclear)


def bounds_for(edges: list[int], device: torch.device) -> dict[str, Any]:
    longest = max(end - start for start, end in itertools.pairwise(edges))
    offsets = torch.tensor(edges, dtype=torch.int32, device=device)
    return dict(zip(_FLASH_BOUNDS, (offsets, offsets, longest, longest), strict=True))


def _agree(bounds: dict[str, Any], edges: list[int]) -> bool:
    if not all(name in bounds for name in _FLASH_BOUNDS):
        return False
    longest = max(end - start for start, end in itertools.pairwise(edges))
    queries, keys, *lengths = (torch.as_tensor(bounds[name]).flatten().tolist() for name in _FLASH_BOUNDS)
    return queries == keys == edges and all(each >= [longest] for each in lengths)


def _rises_at(numbers: object, is_first: Tensor) -> bool:
    """Whether they go up at each later sequence of a row, and stay level within one."""
    if not isinstance(numbers, Tensor) or numbers.shape != is_first.shape:
        return False
    return torch.equal(numbers.cpu().long().diff().sign(), is_first[:, 1:].long())
