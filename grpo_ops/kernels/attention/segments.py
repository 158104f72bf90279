"""The interface of a kernel for attention over a tree of prefixes: what it is given, and what it must compute."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


class Segment(NamedTuple):
    queries: slice  # its range among all queries
    path: slice  # its range in `Segments.paths`

    @property
    def query_count(self) -> int:
        return self.queries.stop - self.queries.start

    @property
    def key_count(self) -> int:
        return self.path.stop - self.path.start


@dataclass(frozen=True)
class Segments:
    """Cuts the queries into runs of consecutive tokens, each with its path: the keys from the root to its last token.

    A segment's queries are the last tokens of its path, so attention is causal from the lower right. The rows `abc` and
    `abd` have the distinct tokens `a b c d`, the paths `[0, 1, 2]` and `[0, 1, 3]`, and the offsets
    `[[0, 3, 4], [0, 3, 6]]`. A key needs no query: it may have been kept from an earlier pass.
    """

    paths: Tensor  # [sum of the paths' lengths]: indices of keys, one path after the other
    offsets: Tensor  # [2, segments + 1] int32: where each segment starts among the queries, and in `paths`
    host_offsets: Tensor  # the same on the CPU, so that no layer waits for the device

    def __iter__(self) -> Iterator[Segment]:
        queries, paths = (itertools.starmap(slice, itertools.pairwise(each)) for each in self.host_offsets.tolist())
        return map(Segment, queries, paths)


class Attention(NamedTuple):
    """The inputs of one attention call."""

    query: Tensor  # [queries, heads, size]
    key: Tensor  # [keys, key heads, size]
    value: Tensor  # [keys, key heads, size]
    segments: Segments
    scale: float
    window: int | None  # how many keys a query sees, its own included


class Attended(NamedTuple):
    attended: Tensor  # [queries, heads, size]
    logsumexp: Tensor  # [heads, queries]: only for the same kernel's backward pass


class AttentionGradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor


class AttentionKernel(Protocol):
    name: str

    def forward(self, given: Attention) -> Attended: ...

    def backward(self, given: Attention, result: Attended, upstream: Tensor) -> AttentionGradients:
        """The gradients of keys and values are sums over paths, in at least fp32."""
        ...
