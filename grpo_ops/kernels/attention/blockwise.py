"""Segment by segment, a block of queries at a time, for devices and dtypes that FlashAttention does not serve."""

import abc
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops.kernels.attention.sdpa import tiled_sdpa
from grpo_ops.kernels.attention.segments import Attended, Attention, AttentionGradients

_BLOCK = 512  # queries in one call; also the keys in one step of the CPU kernel's online softmax
# Kernels treat a ragged last vector of keys apart, so that a token's rounding would depend on where its segment ends.
KEY_ALIGNMENT = 16


class _Operands(NamedTuple):
    query: Tensor  # [1, heads, queries, size]
    key: Tensor  # [1, key heads, keys, size]
    value: Tensor
    mask: Tensor  # [queries, keys], additive


def _blocks(given: Attention) -> Iterator[tuple[slice, Tensor, _Operands]]:
    """Each block's queries, the indices of its keys, and its operands."""
    segments, device = list(given.segments), given.query.device
    paths, longest = given.segments.paths.to(device), max(each.key_count for each in segments)
    # Every mask is a slice of this one, whose first query is at column `longest`.
    height = min(_BLOCK, max(each.query_count for each in segments))
    masks = given.query.new_full((height, longest + height + KEY_ALIGNMENT), -torch.inf)
    masks = (
        masks.triu(longest + 1)
        if given.window is None
        else masks.triu(longest + 1) + masks.tril(longest - given.window)
    )
    for segment in segments:
        path = paths[segment.path]
        path = torch.cat([path, path[-1:].expand(-len(path) % KEY_ALIGNMENT)])
        key, value = (_heads_first(each.index_select(0, path)) for each in (given.key, given.value))
        for first in range(segment.queries.start, segment.queries.stop, _BLOCK):
            queries = slice(first, min(first + _BLOCK, segment.queries.stop))
            count, depth = queries.stop - first, segment.key_count - (segment.queries.stop - first)
            start = 0 if given.window is None else max(0, depth + 1 - given.window) // _BLOCK * _BLOCK
            keys = slice(start, depth + count + -(depth + count) % KEY_ALIGNMENT)
            mask = masks[:count, longest - depth + keys.start : longest - depth + keys.stop]
            operands = _Operands(_heads_first(given.query[queries]), key[:, :, keys], value[:, :, keys], mask)
            yield queries, path[keys], operands


def _heads_first(values: Tensor) -> Tensor:
    return values.transpose(0, 1)[None]


def _tokens_first(values: Tensor) -> Tensor:
    return values[0].transpose(0, 1)


class _Blockwise(abc.ABC):
    @abc.abstractmethod
    def attend(self, block: _Operands, scale: float) -> tuple[Tensor, Tensor | float]: ...

    @abc.abstractmethod
    def differentiate(
        self, block: _Operands, scale: float, result: Attended, upstream: Tensor
    ) -> tuple[Tensor, ...]: ...

    def forward(self, given: Attention) -> Attended:
        query = given.query
        sums = query.new_empty((query.shape[1], len(query)), dtype=torch.promote_types(query.dtype, torch.float32))
        attended = query.new_empty(query.shape)
        for queries, _, block in _blocks(given):
            _heads_first(attended[queries])[:], sums[None, :, queries] = self.attend(block, given.scale)
        return Attended(attended, sums)

    def backward(self, given: Attention, result: Attended, upstream: Tensor) -> AttentionGradients:
        by_query = given.query.new_empty(given.query.shape)
        sums = [given.key.new_zeros(given.key.shape, dtype=result.logsumexp.dtype) for _ in range(2)]
        for queries, keys, block in _blocks(given):
            part = Attended(_heads_first(result.attended[queries]), result.logsumexp[None, :, queries])
            found = self.differentiate(block, given.scale, part, _heads_first(upstream[queries]))
            by_query[queries], *by_copies = map(_tokens_first, found)
            for total, each in zip(sums, by_copies, strict=True):
                total.index_add_(0, keys, each.to(total.dtype))
        return AttentionGradients(by_query, *sums)


class CpuBlocks(_Blockwise):
    """The kernel behind SDPA on a CPU, which also gives the log-sum-exps that its backward pass needs."""

    name = "cpu"

    def attend(self, block: _Operands, scale: float) -> tuple[Tensor, Tensor]:
        return internals.cpu_flash(*block, scale)

    def differentiate(self, block: _Operands, scale: float, result: Attended, upstream: Tensor) -> tuple[Tensor, ...]:
        return internals.cpu_flash_backward(upstream, *result, *block, scale)


class SdpaBlocks(_Blockwise):
    """For any device. SDPA hides its log-sum-exps, so the backward pass attends again."""

    name = "sdpa"

    def attend(self, block: _Operands, scale: float) -> tuple[Tensor, float]:
        mask = block.mask.clone(memory_format=torch.contiguous_format)  # CUDA's kernels need it aligned
        return tiled_sdpa(block.query, block.key, block.value, mask, scale=scale, enable_gqa=True), 0.0

    def differentiate(self, block: _Operands, scale: float, result: Attended, upstream: Tensor) -> tuple[Tensor, ...]:
        with internals.above_autograd(), torch.enable_grad():
            query, key, value = leaves = [each.detach().requires_grad_() for each in block[:3]]
            return torch.autograd.grad(
                self.attend(_Operands(query, key, value, block.mask), scale)[0], leaves, upstream
            )
