"""A dense stand-in for torch's varlen FlashAttention, on the CPU. It refuses what the real kernel does."""

import contextlib
import itertools

import torch
from torch.library import _scoped_library


@contextlib.contextmanager
def flash_on_cpu(**faults):
    """Registered under torch's own schemas, so that a wrong argument fails as it would on a GPU."""

    def forward(*arguments, **options):
        out, logsumexp = _attend(*arguments[:9], **options, faults=faults)
        return out.to(arguments[0].dtype), logsumexp.float(), *(torch.empty(0) for _ in range(3))

    def backward(upstream, query, key, value, out, logsumexp, *arguments, **options):
        assert upstream.dtype == out.dtype == query.dtype
        assert (logsumexp.shape, logsumexp.is_contiguous()) == (query.shape[1::-1], True)
        found = _attend(query, key, value, *arguments[:6], **options, faults=faults, saved=(upstream, out, logsumexp))
        return tuple(each.to(query.dtype) for each in found)

    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


def _attend(query, key, value, cum_q, cum_k, max_q, max_k, dropout, is_causal, *, faults, saved=None, **options):
    options = {"max_q": max_q, **options, **faults}
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert (key.shape, key.shape[2], key.shape[2] % 8) == (value.shape, query.shape[2], 0)
    assert all(each.stride(-1) == 1 for each in (query, key, value, cum_q, cum_k))
    assert (cum_q.dtype, cum_k.dtype, cum_q[-1], cum_k[-1]) == (torch.int32, torch.int32, len(query), len(key))
    assert options["max_q"] >= max(2, cum_q.diff().max())
    assert (max_k >= cum_k.diff().max(), dropout, is_causal) == (True, 0, True)

    visible, left = torch.zeros(len(query), len(key), dtype=torch.bool), options["window_size_left"]
    for (q0, k0), (q1, k1) in itertools.pairwise(zip(cum_q.tolist(), cum_k.tolist(), strict=True)):
        shift = 0 if options.get("upper_left") else (k1 - k0) - (q1 - q0)
        block = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril(shift)
        visible[q0:q1, k0:k1] = block if left < 0 else block.triu(shift - left)
    groups, scale = query.shape[1] // key.shape[1], options["scale"] or query.shape[2] ** -0.5
    q = query.double().transpose(0, 1)
    k, v = (each.double().repeat_interleave(groups, 1).transpose(0, 1) for each in (key, value))
    scores = (scale * q @ k.mT).masked_fill(~visible, -torch.inf)
    if saved is None:
        return (scores.softmax(-1) @ v).transpose(0, 1).contiguous(), scores.logsumexp(-1)
    upstream, out = (each.double().transpose(0, 1) for each in saved[:2])
    weights = (scores - saved[2][..., None]).exp()
    by_scores = scale * weights * (upstream @ v.mT - (upstream * out).sum(-1, keepdim=True))
    by_copies = (each.unflatten(0, (-1, groups)).sum(1) for each in (by_scores.mT @ q, weights.mT @ upstream))
    return [each.transpose(0, 1) for each in (by_scores @ k, *by_copies)]
