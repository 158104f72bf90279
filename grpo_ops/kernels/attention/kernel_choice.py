"""Picks the attention kernel for a device, a dtype and a head size.

The fast kernels are private operators of torch, which may change between releases. So each is compared with dense fp64
attention on its first use, and plain SDPA runs instead, with a warning, if it fails.
"""

import functools
import warnings

import torch
from torch import Tensor

from grpo_ops.kernels.attention.blockwise import CpuBlocks, SdpaBlocks
from grpo_ops.kernels.attention.cuda import VarlenFlash, has_flash
from grpo_ops.kernels.attention.segments import Attention, AttentionGradients, AttentionKernel, Segments
from grpo_ops.kernels.first_use import REPORT, MismatchError, fault_in

CHECKED = "output", "d query", "d key", "d value"
_CPU = torch.device("cpu")
_LARGEST_FLASH_HEAD = 256
# Queries and keys of each segment. They are unequal, and cross a kernel's tiles of 128.
_SEGMENTS, _WINDOW = [(131, 140), (37, 150), (1, 70)], 45


@functools.cache
def choose_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> AttentionKernel:
    *faster, last = candidates(device, dtype, head_size)
    for kernel in faster:
        if (fault := fault_in(check_kernel, kernel, device, dtype, head_size)) is None:
            return kernel
        warnings.warn(
            f"The attention kernel {kernel.name!r} failed its first-use check on {device} in {dtype}: {fault}. "
            f"The slower {last.name!r} runs. {REPORT}",
            RuntimeWarning,
            stacklevel=1,
        )
    return last


def candidates(device: torch.device, dtype: torch.dtype, head_size: int) -> list[AttentionKernel]:
    """Lists the kernels that may run here, the fastest first. The last is plain SDPA, which runs everywhere."""
    if device.type == "cpu":
        return [CpuBlocks(), SdpaBlocks()]
    # On ROCm, the layout of flash's log-sum-exps depends on the release of torch.
    if has_flash(device, dtype) and head_size <= _LARGEST_FLASH_HEAD and not torch.version.hip:
        return [VarlenFlash(), SdpaBlocks()]
    return [SdpaBlocks()]


def check_kernel(kernel: AttentionKernel, device: torch.device, dtype: torch.dtype, head_size: int) -> dict[str, float]:
    """Returns the worst error of each result in `CHECKED`, relative to its largest entry, or raises."""
    generator = torch.Generator(_CPU).manual_seed(0)
    offsets = torch.tensor([(0, 0), *_SEGMENTS], device=_CPU).T.cumsum(1).int().contiguous()
    queries, keys = int(offsets[0, -1]), max(count for _, count in _SEGMENTS)
    paths = torch.cat([torch.randperm(keys, generator=generator, device=_CPU)[:count] for _, count in _SEGMENTS])
    query, upstream, key, value = (
        torch.randn(*shape, head_size, generator=generator, dtype=torch.float32, device=_CPU).to(dtype)
        for shape in [(queries, 4)] * 2 + [(keys, 2)] * 2
    )
    worst: dict[str, float] = {}
    for window in (None, _WINDOW):
        settings = 1.5 / head_size**0.5, window
        segments = Segments(paths.to(device), offsets.to(device), offsets)
        given = Attention(query.to(device), key.to(device), value.to(device), segments, *settings)
        result = kernel.forward(given)
        found = result.attended, *kernel.backward(given, result, upstream.to(device))
        exact = Attention(query.double(), key.double(), value.double(), Segments(paths, offsets, offsets), *settings)
        attended, gradients = _dense(exact, upstream.double())
        for name, ours, theirs in zip(CHECKED, found, (attended, *gradients), strict=True):
            error = float((ours.to(_CPU).double() - theirs).abs().max() / theirs.abs().max())
            if not error <= 2e-5 + 4 * torch.finfo(dtype).eps:
                raise MismatchError(f"its {name} is off by {error:.1e} of the largest entry, with window={window}")
            worst[name] = max(worst.get(name, 0.0), error)
    return worst


def _dense(given: Attention, upstream: Tensor) -> tuple[Tensor, AttentionGradients]:
    """Computes the reference with one dense mask. Its gradients are in closed form, as inference mode may be on."""
    visible = torch.zeros(len(given.query), len(given.key), dtype=torch.bool, device=_CPU)
    for segment in given.segments:
        depths = torch.arange(segment.key_count, device=_CPU)
        distance = depths[-segment.query_count :, None] - depths
        is_seen = (distance >= 0) & (distance < (given.window or segment.key_count))
        visible[segment.queries, given.segments.paths[segment.path]] = is_seen
    # q: queries, k: keys, h: key heads, g: the query heads of one key head, d: a head's entries
    query, upstream = (each.unflatten(1, (given.key.shape[1], -1)) for each in (given.query, upstream))
    scores = torch.einsum("qhgd,khd->hgqk", query, given.key) * given.scale
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    by_weights = torch.einsum("qhgd,khd->hgqk", upstream, given.value)
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True)) * given.scale
    attended = torch.einsum("hgqk,khd->qhgd", weights, given.value).flatten(1, 2)
    return attended, AttentionGradients(
        torch.einsum("hgqk,khd->qhgd", by_scores, given.key).flatten(1, 2),
        torch.einsum("hgqk,qhgd->khd", by_scores, query),
        torch.einsum("hgqk,qhgd->khd", weights, upstream),
    )
