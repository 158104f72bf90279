"""Attends a few hundred queries at a time, for devices and dtypes that FlashAttention does not serve."""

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

    first: int  # of all queries
    size: int
    depth: int  # of the first, along its path
    path: int  # where that starts in `Segments.paths`


class _Operands(NamedTuple):
    query: Tensor  # [blocks, heads, queries, size]
    key: Tensor  # [blocks, key heads, keys, size]
    value: Tensor
    mask: Tensor  # [blocks, 1, queries, keys], additive


class _Call(NamedTuple):
    queries: Tensor  # [blocks, queries]: their indices. A shorter block repeats its last.
    is_padding: Tensor
    places: Tensor  # [blocks * queries]: where their results go, which for padding is a spare last row
    keys: Tensor  # [blocks, keys]
    operands: _Operands


def _batches(given: Attention) -> Iterator[tuple[range, list[_Block]]]:
    """Blocks of similar size that see the same stretch of their paths, such as a group's short completions."""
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
    device, longest = given.query.device, max(each.key_count for each in given.segments)
    paths, steps = given.segments.paths.to(device), torch.arange(_aligned(longest), device=device)
    # Each row of each mask is a stretch of this line, on which a query's own key is at `longest`.
    line = given.query.new_full((2 * longest + KEY_ALIGNMENT,), -torch.inf)
    line[max(0, longest + 1 - (given.window or longest)) : longest + 1] = 0
    for depths, blocks in _batches(given):
        first, size, depth, path = torch.tensor(blocks, device="cpu").to(device, non_blocking=True).T[..., None]
        rows = steps[: max(block.size for block in blocks)].flip(0)  # so a lone block's mask is a view of the line
        within, is_padding = rows.minimum(size - 1), rows >= size
        queries, keys = first + within, paths[path + steps[depths.start : depths.stop].minimum(depth + size - 1)]
        stretches, own = line.unfold(0, len(depths), 1), longest + depths.start
        if len(blocks) == 1:
            mask = stretches.narrow(0, own - blocks[0].depth - len(rows) + 1, len(rows))[None, None]
        else:
            mask = _gathered(stretches, own - depth - within)[:, None]
        query, key, value = map(_heads_first, given[:3], (queries, keys, keys))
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


class _Blockwise(abc.ABC):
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
    """The kernel behind SDPA on a CPU, which also gives the log-sum-exps that its backward pass needs."""

    name = "cpu"

    def attend(self, operands: _Operands, scale: float) -> tuple[Tensor, Tensor]:
        return internals.cpu_flash(*operands, scale)

    def differentiate(
        self, operands: _Operands, scale: float, result: Attended, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        return internals.cpu_flash_backward(upstream, *result, *operands, scale)


class SdpaBlocks(_Blockwise):
    """For any device. SDPA hides its log-sum-exps, so the backward pass attends again."""

    name = "sdpa"

    def attend(self, operands: _Operands, scale: float) -> tuple[Tensor, Tensor]:
        attended = tiled_sdpa(*operands[:3], operands.mask.contiguous(), scale=scale, enable_gqa=True)
        return attended, attended.new_zeros(attended.shape[:3])

    def differentiate(
        self, operands: _Operands, scale: float, result: Attended, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        with internals.above_autograd(), torch.enable_grad():
            query, key, value = leaves = [each.detach().requires_grad_() for each in operands[:3]]
            return torch.autograd.grad(
                self.attend(_Operands(query, key, value, operands.mask), scale)[0], leaves, upstream
            )
