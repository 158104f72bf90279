"""`Shard`: one rank's part of a vocabulary that is split over a tensor-parallel group, and that group's collectives.

Every rank scores the same rows against its own columns. The ranks then exchange a few sums for each row, never logits.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_ops._settings import Settings
from grpo_ops._torch_internals import process_group
from grpo_ops._validation import invalid_mask_entries, refuse_ids, refuse_mask


@dataclass(frozen=True, kw_only=True)
class Shard(Settings):
    """The vocabulary is cut as `torch.chunk` cuts it, so the last ranks may hold fewer tokens, or none."""

    group: str  # name of the process group
    start: int  # id of this rank's first token
    vocabulary_size: int  # over all ranks

    def __post_init__(self) -> None:
        self._encode()

    @classmethod
    def of(cls, group: "dist.ProcessGroup", vocabulary_size: int) -> "Shard":
        start = min(group.rank() * -(-vocabulary_size // group.size()), vocabulary_size)
        return cls(group=group.group_name, start=start, vocabulary_size=vocabulary_size)

    @property
    def ranks(self) -> int:
        return process_group(self.group).size()

    @property
    def widest(self) -> int:
        """The most columns that any rank holds."""
        return -(-self.vocabulary_size // self.ranks)

    @property
    def width(self) -> int:
        """The number of columns that this rank holds."""
        return min(self.widest, self.vocabulary_size - self.start)

    def sum_(self, partial: Tensor) -> Tensor:
        dist.all_reduce(partial, group=process_group(self.group))
        return partial

    def largest(self, values: Tensor) -> Tensor:
        return torch.stack(self.gather(values)).amax(0)

    def gather(self, local: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(local) for _ in range(self.ranks)]
        dist.all_gather(parts, local, group=process_group(self.group))
        return parts

    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, self.start, self.width)

    def join(self, part: Tensor, dim: int) -> Tensor:
        """Gathers every rank's `own_part` into the whole tensor."""
        shape = list(part.shape)
        shape[dim] = self.widest
        padded = part.new_zeros(shape)
        padded.narrow(dim, 0, self.width).copy_(part)
        return torch.cat(self.gather(padded), dim).narrow(dim, 0, self.vocabulary_size).contiguous()

    def require_same_rows(self, device: torch.device, **rows: Tensor | None) -> None:
        """Raises on every rank unless all hold the same integers. Otherwise their collectives would not pair up.

        Entries of `tokens` that `mask` hides may differ. A rank that holds an invalid mask or id says that instead.
        """
        tokens, mask = rows.get("tokens"), rows.get("mask")
        if tokens is not None and mask is not None:
            tokens = rows["tokens"] = tokens.masked_fill(mask == 0, 0)
        parts = self.gather(torch.stack([_fingerprint(values, device) for values in rows.values()]))
        differs = (torch.stack(parts) != parts[0]).any(2).any(0).tolist()
        if not any(differs):
            return
        if mask is not None and invalid_mask_entries(mask).any():
            refuse_mask(mask)
        if tokens is not None and (invalid := (tokens < 0) | (tokens >= self.vocabulary_size)).any():
            refuse_ids("tokens", tokens, invalid, self.vocabulary_size)
        names = " and ".join(name.replace("_", " ") for name, odd in zip(rows, differs, strict=True) if odd)
        raise ValueError(
            f"The {self.ranks} ranks that share this head's vocabulary differ in their {names}; expected the same "
            "batch on every rank of a tensor-parallel group"
        )


def _fingerprint(values: Tensor | None, device: torch.device) -> Tensor:
    """Returns the number of entries, and a checksum that depends on their order."""
    if values is None:
        return torch.zeros(2, dtype=torch.int64, device=device)
    positions = torch.arange(1, values.numel() + 1, device=device)
    weights = (positions * 48271 % 2147483647).square() % 2147483647
    return torch.stack([positions.new_full((), values.numel()), (values.flatten().long() * weights).sum()])
