"""Which rows a call scores, found and checked with one host synchronisation."""

import torch
from torch import Tensor


def invalid_mask_entries(mask: Tensor) -> Tensor:
    return (mask != 0) & (mask != 1)


def refuse_mask(mask: Tensor) -> None:
    raise ValueError(f"mask holds {mask[invalid_mask_entries(mask)][0].item()}; expected only 0 and 1")


def refuse_ids(name: str, ids: Tensor, invalid: Tensor, vocabulary_size: int) -> None:
    raise IndexError(
        f"{name} holds the unmasked token id {ids[invalid][0].item()}; expected ids in [0, {vocabulary_size}). "
        "Mask padding ids such as -100, and pass logits, not hidden states."
    )


def select_rows(
    count: int,
    device: torch.device,
    vocabulary_size: int,
    tokens: Tensor | None,  # [N]
    mask: Tensor | None,  # [N] of 0 and 1
    first: Tensor | None = None,  # [N] bool
) -> tuple[Tensor, int]:
    """Indices of the unmasked rows with those in `first` at the front, and how many of those there are."""
    live = torch.ones(count, dtype=torch.bool, device=device) if mask is None else mask != 0
    front = live if first is None else live & first
    nowhere = torch.zeros_like(live)
    bad_mask = nowhere if mask is None else invalid_mask_entries(mask)
    bad_ids = nowhere if tokens is None else live & ((tokens < 0) | (tokens >= vocabulary_size))
    live_count, front_count, bad_mask_count, bad_id_count = (
        torch.stack([live, front, bad_mask, bad_ids]).sum(1).tolist()
    )
    if mask is not None and bad_mask_count:
        refuse_mask(mask)
    if tokens is not None and bad_id_count:
        refuse_ids("tokens", tokens, bad_ids, vocabulary_size)
    priority = live.to(torch.int8) + front
    return priority.argsort(descending=True, stable=True)[:live_count], front_count
