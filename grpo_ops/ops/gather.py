"""Logits at a few ids of each row, and log-probs that are normalised over those ids alone.

`gather_products` is `linear(hidden, weight, bias)` at `[N, K]` ids, and 0 where an id is -1. Its main use is a sampler
with top-k or top-p, which draws from only a part of the vocabulary, its support. Log-probs that match it need the
logits of that part and no others:

    ids = support_ids(tokens, mask, support, vocabulary_size)
    logprobs = normalise_over(ids, scale_and_cap(gather_products(head, ids), head.scale, head.softcap), row_scale)
"""

import torch
from torch import Tensor

from grpo_ops._validation import refuse_ids
from grpo_ops.kernels import whole_rows
from grpo_ops.kernels.plan import order_rows
from grpo_ops.kernels.torch_route import TorchRoute
from grpo_ops.kernels.workspace import even_slices
from grpo_ops.ops.arguments import HeadArgs, HeadGradients, wanted_of, zero_where_masked
from grpo_ops.ops.schema import Derivatives, SymInt, Trained, opaque_op

_MOST_SORTED_ON_CPU = 64  # ids in a row


@opaque_op
def gather_products(head: HeadArgs, ids: Tensor) -> Tensor:
    head.require_same_rows(ids=ids)
    return whole_rows.gather_products(head.plan(None, None, TorchRoute()), ids)


@gather_products.fake
def _shape(head: HeadArgs, ids: Tensor) -> Tensor:
    return head.hidden.new_empty(ids.shape, dtype=head.accumulator)


@opaque_op
def gather_products_backward(head: HeadArgs, ids: Tensor, upstream: Tensor, wanted: list[bool]) -> HeadGradients:
    buffers, out = head.new_gradients(wanted)
    out.zero_parameters()
    whole_rows.gather_gradients(head.plan(None, None, TorchRoute()), ids, upstream, out)
    return buffers


@gather_products_backward.fake
def _gradient_shapes(head: HeadArgs, wanted: list[bool]) -> HeadGradients:
    return head.new_gradients(wanted)[0]


@gather_products.backward("result")
def _derivatives(head: HeadArgs, ids: Tensor, trained: Trained, by_result: Tensor | None) -> Derivatives:
    return {} if by_result is None else gather_products_backward(head, ids, by_result, wanted_of(trained))._asdict()


@opaque_op
def support_ids(tokens: Tensor, mask: Tensor | None, support: Tensor, vocabulary_size: SymInt) -> Tensor:
    """`[..., 1 + K]` ids: the target, then the support's other tokens once each. -1 fills the rest and masked rows."""
    count = tokens.numel()
    flat_mask = None if mask is None else mask.reshape(-1)
    order_rows(
        count, tokens.device, vocabulary_size, tokens.reshape(-1), flat_mask
    )  # only to check the tokens and mask
    ids = torch.cat([tokens[..., None].long(), support], dim=-1).contiguous()
    if mask is not None:
        ids.masked_fill_(mask[..., None] == 0, -1)
    lowest, highest = torch.stack(ids.aminmax()).tolist() if count else (0, 0)
    if lowest < -1 or highest >= vocabulary_size:
        invalid = (support < -1) | (support >= vocabulary_size)
        invalid = zero_where_masked(invalid, None if mask is None else mask[..., None])
        refuse_ids("support", support, invalid, vocabulary_size)
    is_by_table = ids.is_cpu and ids.shape[-1] > _MOST_SORTED_ON_CPU
    drop_repeats = _drop_repeats_by_table if is_by_table else _drop_repeats_by_sorting
    drop_repeats(ids.view(count, ids.shape[-1]), vocabulary_size)
    return ids


@support_ids.fake
def _ids_shape(support: Tensor) -> Tensor:
    return support.new_empty((*support.shape[:-1], support.shape[-1] + 1), dtype=torch.int64)


def _drop_repeats_by_sorting(ids: Tensor, _: int) -> None:
    others = ids[:, 1:].sort(-1).values
    repeated = others == torch.cat([ids[:, :1], others], dim=-1)[:, :-1]
    ids[:, 1:] = others.masked_fill_(repeated | (others == ids[:, :1]), -1)


def _drop_repeats_by_table(ids: Tensor, vocabulary_size: int) -> None:
    """A CPU sorts slowly. Each id writes its slot into a table, the target's last, and stays if it finds it there."""
    rows = max(1, min(len(ids), 2**18 // vocabulary_size))
    table = ids.new_empty((rows, vocabulary_size + 1), dtype=torch.int32)
    slots = torch.arange(ids.shape[1]).int()
    for chunk in even_slices(len(ids), rows):
        places = ids[chunk] + 1
        table.scatter_(1, places, slots.expand_as(places)).scatter_(1, places[:, :1], 0)
        ids[chunk].masked_fill_(table.gather(1, places) != slots, -1)


def normalise_over(ids: Tensor, logits: Tensor, row_scale: Tensor | None) -> Tensor:
    """The log-prob of each row's first id among its others, given `support_ids` and the logits at them."""
    if row_scale is not None:
        logits = logits * row_scale[..., None].masked_fill(ids[..., :1] < 0, 1)
    target, others = logits.split([1, logits.shape[-1] - 1], dim=-1)
    # The lowest finite number stands in for -inf, whose logsumexp has a NaN gradient.
    lowest = torch.finfo(logits.dtype).min
    others = others.masked_fill(ids[..., 1:] < 0, lowest).clamp(min=lowest).logsumexp(-1).clamp(min=lowest)
    target = target[..., 0].masked_fill(ids[..., 0] < 0, 0)
    target = target + torch.where(target == torch.inf, torch.nan, 0)  # an overflow is not certainty
    return torch.nn.functional.logsigmoid(target - others)
