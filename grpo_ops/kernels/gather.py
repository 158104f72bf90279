"""Products at a few columns of each row. They need no sweep."""

import torch
from torch import Tensor

from grpo_ops.kernels.backward import Gradients, add_selected_columns
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.plan import even_slices

_CHUNK_ELEMENTS = 2**21


def _chunks(hidden: Tensor, ids: Tensor) -> list[slice]:
    elements = _CHUNK_ELEMENTS * (1 if hidden.is_cpu else 16)
    return even_slices(len(ids), max(1, elements // max(1, ids.shape[1] * hidden.shape[1])))


def gather_products(hidden: Tensor, head: Head, ids: Tensor) -> Tensor:
    """`[N, K]` products at `[N, K]` ids, 0 where the id is -1."""
    products = hidden.new_empty(ids.shape, dtype=head.accumulator)
    for chunk in _chunks(hidden, ids):
        products[chunk] = head.products_at(hidden[chunk], head.local_columns(ids[chunk]))
    return products


def gather_gradients(hidden: Tensor, head: Head, ids: Tensor, upstream: Tensor, out: Gradients) -> None:
    """Adds to `out`, which holds zeros in the accumulator dtype."""
    upstream = upstream.masked_fill(ids < 0, 0)
    for chunk in _chunks(hidden, ids):
        columns, gradient = head.local_columns(ids[chunk]), upstream[chunk]
        if out.hidden is not None:
            torch.sum(head.weight_rows(columns).mul_(gradient[..., None]), dim=1, out=out.hidden[chunk])
        if any(part is not None for part in out.parameters):
            repeated = head.rounded(hidden[chunk]).repeat_interleave(ids.shape[1], dim=0)
            add_selected_columns(head, out.parameters, repeated, columns.flatten(), gradient.flatten())
    if out.hidden is not None:
        head.sum_over_ranks(out.hidden)
