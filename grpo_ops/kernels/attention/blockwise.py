"""Tree attention through SDPA, for devices and dtypes that FlashAttention does not serve.

One call over all distinct tokens would need a `[queries, keys]` mask, and would compute mostly masked scores. Instead,
each segment is cut into blocks of a few hundred queries, and a block attends to a copy of the keys on its own path.
Short blocks of similar shape are batched into one call.

The masks are cut from a single line of 0 and -inf. With a block's queries in reverse order, each row of its causal mask
is the row above moved one place to the left, so the mask of a long block is a view that takes no memory:

    line         0  0  0  -  -      (- is -inf)
    query 2      0  0  0
    query 1      0  0  -
    query 0      0  -  -
"""

import abc
import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops.kernels.attention.cuda import tiled_sdpa
from grpo_ops.kernels.attention.segments import Attended, Attention, AttentionGradients

_BLOCK = 512  # queries in one call; also the keys in one step of the CPU kernel's online softmax
_COPIED_KEYS = 4096  # in one call, unless a single block sees more
# Kernels treat a ragged last vector of keys apart, so that a token's rounding would depend on where its segment ends.
KEY_ALIGNMENT = 16


class _Block(NamedTuple):
    """Consecutive queries of one segment."""

    first: int  # the index of its first query, among all queries
    size: int
    depth: int  # the position of its first query on the segment's path
    path: int  # where that path starts in `Segments.paths`


class _Operands(NamedTuple):
    query: Tensor  # [blocks, heads, queries, size]
    key: Tensor  # [blocks, key heads, keys, size]
    value: Tensor
    mask: Tensor  # [blocks, 1, queries, keys], additive


class _Call(NamedTuple):
    """One call of SDPA on a batch of blocks."""

    queries: Tensor  # [blocks, queries]: their indices. A shorter block repeats its last.
    is_padding: Tensor
    places: Tensor  # [blocks * queries]: where their results go, which for padding is a spare last row
    keys: Tensor  # [blocks, keys]
    operands: _Operands


class _Blockwise(abc.ABC):
    """Runs the calls and scatters their results. A subclass says how one call is computed."""

    @abc.abstractmethod
    def attend(self, operands: _Operands, scale: float) -> tuple[Tensor, Tensor]: ...

    @abc.abstractmethod
    def differentiate(
        self, operands: _Operands, scale: float, result: Attended, upstream: Tensor
    ) -> tuple[Tensor, ...]: ...

    def forward(self, given: Attention) -> Attended:
        attended = _with_spare_row(given.query)
        sums = attended.new_empty(attended.shape[:2], dtype=torch.promote_types(attended.dtype, torch.float32))
        for call in _calls(given):
            for whole, part in zip((attended, sums), self.attend(call.operands, given.scale), strict=True):
                whole.index_copy_(0, call.places, _tokens_first(part).to(whole.dtype))
        return Attended(attended[:-1], sums[:-1].T.contiguous())

    def backward(self, given: Attention, result: Attended, upstream: Tensor) -> AttentionGradients:
        by_query = _with_spare_row(given.query)
        sums = [given.key.new_zeros(given.key.shape, dtype=result.logsumexp.dtype) for _ in range(2)]
        for call in _calls(given):
            saved = Attended(*(_heads_first(each, call.queries) for each in (result.attended, result.logsumexp.T)))
            by_attended = _heads_first(upstream, call.queries).masked_fill_(call.is_padding[:, None, :, None], 0)
            by_own, *by_copies = map(_tokens_first, self.differentiate(call.operands, given.scale, saved, by_attended))
            by_query.index_copy_(0, call.places, by_own)
            for total, part in zip(sums, by_copies, strict=True):
                total.index_add_(0, call.keys.flatten(), part.to(total.dtype))
        return AttentionGradients(by_query[:-1], *sums)


class CpuBlocks(_Blockwise):
    """Calls the kernel behind SDPA on a CPU directly, to get the log-sum-exps that its backward pass needs."""

    name = "cpu"

    def attend(self, operands: _Operands, scale: float) -> tuple[Tensor, Tensor]:
        return internals.cpu_flash(*operands, scale)

    def differentiate(
        self, operands: _Operands, scale: float, result: Attended, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        return internals.cpu_flash_backward(upstream, *result, *operands, scale)


class SdpaBlocks(_Blockwise):
    """Calls SDPA, on any device. That hides its log-sum-exps, so the backward pass runs the forward pass again."""

    name = "sdpa"

    def attend(self, operands: _Operands, scale: float) -> tuple[Tensor, Tensor]:
        attended = tiled_sdpa(*operands[:3], operands.mask.contiguous(), scale=scale, enable_gqa=True)
        return attended, attended.new_zeros(attended.shape[:3])

    def differentiate(
        self, operands: _Operands, scale: float, result: Attended, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        with internals.above_autograd(), torch.enable_grad():
            query, key, value = (each.detach().requires_grad_() for each in operands[:3])
            attended, _ = self.attend(_Operands(query, key, value, operands.mask), scale)
            return torch.autograd.grad(attended, (query, key, value), upstream)


def _batches(given: Attention) -> Iterator[tuple[range, list[_Block]]]:
    """Yields batches of blocks that have similar sizes and see the same range of positions on their paths."""
    alike: dict[tuple[range, int], list[_Block]] = collections.defaultdict(list)
    for segment in given.segments:
        for first in range(segment.queries.start, segment.queries.stop, _BLOCK):
            left = segment.queries.stop - first
            block = _Block(first, min(left, _BLOCK), segment.key_count - left, segment.path.start)
            start = 0 if given.window is None else max(0, block.depth + 1 - given.window) // _BLOCK * _BLOCK
            alike[range(start, _aligned(block.depth + block.size)), _aligned(block.size)].append(block)
    for (depths, height), blocks in alike.items():
        together = max(1, min(_BLOCK // height, _COPIED_KEYS // len(depths)))
        for at in range(0, len(blocks), together):
            yield depths, blocks[at : at + together]


def _aligned(count: int) -> int:
    return count + -count % KEY_ALIGNMENT


def _calls(given: Attention) -> Iterator[_Call]:
    device = given.query.device
    longest = max(each.key_count for each in given.segments)
    paths = given.segments.paths.to(device)
    steps = torch.arange(_aligned(longest), device=device)
    # Each row of each mask is a stretch of this line, on which a query's own key is at `longest`.
    line = given.query.new_full((2 * longest + KEY_ALIGNMENT,), -torch.inf)
    line[max(0, longest + 1 - (given.window or longest)) : longest + 1] = 0
    for depths, blocks in _batches(given):
        table = torch.tensor(blocks, device="cpu").to(device, non_blocking=True)
        first, size, depth, path = table.T[..., None]  # each [blocks, 1]
        rows = steps[: max(block.size for block in blocks)].flip(0)  # so a lone block's mask is a view of the line
        within = rows.minimum(size - 1)  # [blocks, queries]: each query's position in its block
        is_padding = rows >= size
        queries = first + within
        keys = paths[path + steps[depths.start : depths.stop].minimum(depth + size - 1)]  # [blocks, keys]

        stretches = line.unfold(0, len(depths), 1)
        own = longest + depths.start  # a query at depth d takes the stretch own - d
        if len(blocks) == 1:
            mask = stretches.narrow(0, own - blocks[0].depth - len(rows) + 1, len(rows))[None, None]
        else:
            mask = _gathered(stretches, own - depth - within)[:, None]

        query = _heads_first(given.query, queries)
        key = _heads_first(given.key, keys)
        value = _heads_first(given.value, keys)
        places = queries.masked_fill(is_padding, len(given.query)).flatten()
        yield _Call(queries, is_padding, places, keys, _Operands(query, key, value, mask))


def _with_spare_row(like: Tensor) -> Tensor:
    return like.new_empty((len(like) + 1, *like.shape[1:]))


def _gathered(values: Tensor, index: Tensor) -> Tensor:
    return values.index_select(0, index.flatten()).view(*index.shape, *values.shape[1:])


def _heads_first(values: Tensor, index: Tensor) -> Tensor:
    return _gathered(values, index).transpose(1, 2)


def _tokens_first(values: Tensor) -> Tensor:
    return values.transpose(1, 2).flatten(0, 1)
