"""`grpo_ops::tree_attention`: causal attention over a tree of tokens, in which each attends to its own prefix.

Rows that share a prompt hold it once, so a plain attention call would need a dense mask, and would save copies of the
prompt's keys and values. This op saves only its arguments and results: no mask, no repeated head and no such copy.
"""

import torch
from torch import Tensor

from grpo_ops.kernels.attention.kernel_choice import choose_kernel
from grpo_ops.kernels.attention.segments import Attended, Attention, AttentionGradients, AttentionKernel, Segments
from grpo_ops.kernels.gemms import tally
from grpo_ops.ops.schema import Derivatives, opaque_op

_HEAD_ALIGNMENT = 8  # flash needs it, and one size for keys and values


@opaque_op
def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Attended:
    """Its arguments are those of `Attention`, but values may have another size than keys."""
    kernel, given = _prepared(Attention(query, key, value, segments, scale, window))
    attended, logsumexp = kernel.forward(given)
    tally.flops = 2 * _scores(given) * (key.shape[2] + value.shape[2])
    return Attended(_cropped(attended, value), logsumexp)


@tree_attention.fake
def _shapes(query: Tensor, value: Tensor) -> Attended:
    count, heads, _ = query.shape
    logsumexp = query.new_empty((heads, count), dtype=torch.promote_types(query.dtype, torch.float32))
    return Attended(query.new_empty((count, heads, value.shape[2])), logsumexp)


@opaque_op
def tree_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    attended: Tensor,
    logsumexp: Tensor,
    upstream: Tensor,
) -> AttentionGradients:
    kernel, given = _prepared(Attention(query, key, value, segments, scale, window))
    size = given.query.shape[2]
    gradients = kernel.backward(given, Attended(_padded(attended, size), logsumexp), _padded(upstream, size))
    tally.flops = 2 * _scores(given) * (3 * key.shape[2] + 2 * value.shape[2])
    return AttentionGradients(*map(_cropped, gradients, (query, key, value)))


@tree_attention_backward.fake
def _gradient_shapes(query: Tensor, key: Tensor, value: Tensor) -> AttentionGradients:
    return AttentionGradients(*(each.new_empty(each.shape) for each in (query, key, value)))


@tree_attention.backward("attended")
def _derivatives(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    attended: Tensor,
    logsumexp: Tensor,
    by_attended: Tensor | None,
) -> Derivatives:
    if by_attended is None:
        return {}
    arguments = query, key, value, segments, scale, window
    return tree_attention_backward(*arguments, attended, logsumexp, by_attended)._asdict()


@tree_attention.flops
def _flops_of_one_row(query: Tensor, key: Tensor, value: Tensor) -> int:
    return 2 * query.shape[:2].numel() * len(key) * (key.shape[2] + value.shape[2])


@tree_attention_backward.flops
def _backward_flops_of_one_row(query: Tensor, key: Tensor, value: Tensor) -> int:
    return 2 * query.shape[:2].numel() * len(key) * (3 * key.shape[2] + 2 * value.shape[2])


def _scores(given: Attention) -> int:
    """How many query-key scores there are. Masked ones count too, as they do in torch's formula for SDPA."""
    return given.query.shape[1] * sum(each.query_count * each.key_count for each in given.segments)


def _prepared(given: Attention) -> tuple[AttentionKernel, Attention]:
    size = max(given.key.shape[2], given.value.shape[2])
    size += -size % _HEAD_ALIGNMENT
    query, key, value = (_padded(each, size) for each in given[:3])
    return choose_kernel(query.device, query.dtype, size), given._replace(query=query, key=key, value=value)


def _padded(heads: Tensor, size: int) -> Tensor:
    """Pads each head with zeros, which change no score. Kernels also need its entries side by side."""
    heads = heads if heads.shape[2] == size else torch.nn.functional.pad(heads, (0, size - heads.shape[2]))
    return heads if heads.stride(2) == 1 else heads.contiguous()


def _cropped(heads: Tensor, like: Tensor) -> Tensor:
    return (heads if heads.shape[2] == like.shape[2] else heads[..., : like.shape[2]]).to(like.dtype).contiguous()
