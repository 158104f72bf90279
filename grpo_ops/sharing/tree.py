"""Finds the distinct tokens of a batch, and the indices that lead to and from them.

The rows' prefixes form a tree, and sorting finds it: in sorted order, no earlier row shares more with a row than the
one just before it. Each row owns the tokens after that overlap, which are its segment.

    row            segment    tree.index
    5 6 7 1 2      (0, 5)     0 1 2 3 4
    5 6 7 1 3      (4, 5)     0 1 2 3 5
    5 6 7 4 pad    (3, 4)     0 1 2 6 6

Here `ids.flatten()[tree.source]` is the 7 distinct tokens, `5 6 7 1 2 3 4`, and `take(results, tree.index)` copies
their results back to the batch's shape.

Nothing here waits for the device. The caller copies the result of `overlaps` to the host once, and `Tree` keeps both
copies: sizes come from the host's, and indices from the device's.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from grpo_ops.kernels.attention.segments import Segments


def overlaps(keys: Tensor, lengths: Tensor, indivisible: Tensor | None = None) -> Tensor:
    """Returns `[3, B]`: the rows in sorted order, how many tokens each shares with the one before, and their lengths.

    Args:
        keys: `[B, W, K]` integers. Two tokens are the same if their keys, and those of all tokens before them, are.
        lengths: `[B]`. Rows start in column 0.
        indivisible: `[B]`. So many of a row's first tokens may see each other, and are shared whole or not at all.
    """
    width, parts = keys.shape[1:]
    is_live = torch.arange(width, device=keys.device) < lengths[:, None]
    keys = keys.long().masked_fill(~is_live[..., None], -1).flatten(1)
    order = _sorted_rows(keys)
    keys, lengths = keys[order], lengths[order]
    differs, first = (keys[1:] != keys[:-1]).max(1)
    shared = (first // parts).where(differs, width).minimum(lengths[1:]).minimum(lengths[:-1])
    if indivisible is not None:
        indivisible = indivisible[order]
        shared = shared.where(shared >= indivisible[1:].maximum(indivisible[:-1]), 0)
    return torch.stack([order, nn.functional.pad(shared, (1, 0)), lengths])


def _sorted_rows(keys: Tensor) -> Tensor:
    """The lexicographic order of the rows. `unique(dim=0)` would find it too, but waits for the device.

    Each column is replaced by its ranks. Those take few bits, so many columns pack into one int64. That repeats until
    one column is left.
    """
    bits, columns = len(keys).bit_length(), keys.T.contiguous()
    group = 62 // bits
    shifts = bits * torch.arange(group - 1, -1, -1, device=keys.device)[:, None]
    while len(columns) > 1:
        ranks = torch.searchsorted(columns.sort(1).values, columns)
        ranks = nn.functional.pad(ranks, (0, 0, 0, -len(ranks) % group))
        columns = (ranks.unflatten(0, (-1, group)) << shifts).sum(1)
    return columns[0].argsort(stable=True)


class Tree:
    """The `count` distinct tokens of a `[B, width]` batch, numbered segment by segment."""

    def __init__(self, found: Tensor, on_host: list[int], width: int, starts: Tensor | None = None) -> None:
        """`found` is from `overlaps`, and `on_host` is its flat copy. `starts` counts each row's left padding."""
        rows = found.shape[1]
        self.order, self.shared, self.lengths = found
        self.width, self.starts = width, starts
        self.rows = on_host[:rows]  # `order`, on the host
        self.segments = list(zip(on_host[rows : 2 * rows], on_host[2 * rows :], strict=True))  # (start, end)
        self.count = sum(end - start for start, end in self.segments)
        self.total = rows * width
        self.carried = self.segments[0][0]  # see `after`

    @classmethod
    def given(cls, shared: list[int], lengths: list[int], like: Tensor, starts: Tensor | None = None) -> "Tree":
        """The tree of the batch `like`, whose rows are in order already and whose overlaps are known."""
        values = [*range(len(shared)), *shared, *lengths]
        return cls(torch.tensor(values, device=like.device).view(3, -1), values, like.shape[1], starts)

    def after(self, carried: int) -> "Tree":
        """This tree without the first tokens that all rows share. Those are still keys, which a `Carry` supplies."""
        (_, length), *others = self.segments
        starts, ends = zip((carried, length), *others, strict=True)
        found = torch.stack([self.order, nn.functional.pad(self.shared[1:], (1, 0), value=carried), self.lengths])
        return Tree(found, [*self.rows, *starts, *ends], self.width, self.starts)

    @cached_property
    def owners(self) -> tuple[Tensor, Tensor]:
        """`[count]` each: the row that owns each token, in sorted order, and how far into that row the token is."""
        rows = torch.repeat_interleave(self.lengths - self.shared, output_size=self.count)
        return rows, torch.arange(self.count, device=rows.device) - self._offsets[rows]

    @cached_property
    def source(self) -> Tensor:
        """`[count]`: where each token is in the flattened batch."""
        rows, depths = self.owners
        rows = self.order[rows]
        return rows * self.width + depths + (0 if self.starts is None else self.starts[rows])

    @cached_property
    def _paths(self) -> Tensor:
        """The numbers of each row's keys, row after row in sorted order. Without padding, a long row costs no other."""
        rows = torch.repeat_interleave(self.lengths, output_size=sum(end for _, end in self.segments))
        places = torch.arange(len(rows), device=rows.device)
        # In order of depth, a token that its row does not own is a copy of the last one that is owned.
        depths, by_depth = (places - self._path_starts[rows]).sort(stable=True)
        rows = rows[by_depth]
        owners = rows[places.where(depths >= self.shared[rows], 0).cummax(0).values]
        keys = (self._offsets[owners] + self.carried + depths).where(depths >= self.carried, depths)
        return nn.functional.pad(keys.scatter(0, by_depth, keys), (0, 1))  # one more, for a batch of empty rows

    def keys_at(self, rows: Tensor, depths: Tensor) -> Tensor:
        """The numbers of the keys so far into these sorted rows. Past a row's end, that of its last key.

        The carried keys come first, so a token's key has the token's number plus `carried`.
        """
        return self._paths[self._path_starts[rows] + depths.minimum(self.lengths[rows] - 1).clamp(min=0)]

    @cached_property
    def index(self) -> Tensor:
        """`[B, width]`: the number of the token at each place of the batch. Carried places get the first."""
        columns = torch.arange(self.width, device=self.order.device)
        depths = columns if self.starts is None else columns - self.starts[:, None]
        return self.tokens_of(self.keys_at(self.order.argsort()[:, None], depths))

    def tokens_of(self, keys: Tensor) -> Tensor:
        return (keys - self.carried).clamp(min=0) if self.carried else keys

    def for_attention(self) -> Segments:
        """Describes the segments that are not empty, and the keys on each one's path, for the attention op."""
        sizes = [(end - start, end) for start, end in self.segments if start < end]
        host_offsets = torch.tensor([(0, 0), *sizes], device="cpu").T.cumsum(1, dtype=torch.int32).contiguous()
        # Found again on the device, since a copy from the host would wait for it.
        rows = (self.shared == self.lengths).argsort(stable=True)[: len(sizes)]
        counts = torch.stack([self.lengths - self.shared, self.lengths])[:, rows]
        offsets = nn.functional.pad(counts.cumsum(1), (1, 0))
        # From a key's place among all paths to its place in `self._paths`.
        shifts = (self._path_starts[rows] - offsets[1, :-1]).repeat_interleave(
            counts[1], output_size=sum(end for _, end in sizes)
        )
        paths = self._paths[shifts + torch.arange(len(shifts), device=shifts.device)]
        return Segments(paths, offsets.int(), host_offsets)

    @cached_property
    def _path_starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def _offsets(self) -> Tensor:
        """`[B]`: added to a depth within a row's segment, it gives that token's number."""
        return (self.lengths - self.shared).cumsum(0) - self.lengths


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, for an index that repeats. On a GPU, this backward pass is deterministic and sums in fp32."""
    rows = nn.functional.embedding(index.to(values.device), values.reshape(len(values), -1))
    return rows.view(*index.shape, *values.shape[1:])
