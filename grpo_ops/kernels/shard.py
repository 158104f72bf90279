"""A head whose vocabulary is split over ranks. Every rank of the group scores the same rows."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_ops._settings import Settings
from grpo_ops._torch_internals import process_group


@dataclass(frozen=True, kw_only=True)
class Shard(Settings):
    group: str  # name of the process group
    start: int  # id of this rank's first token
    vocabulary_size: int  # over all ranks

    def __post_init__(self) -> None:
        self._encode()

    @property
    def ranks(self) -> int:
        return process_group(self.group).size()

    def sum_(self, partial: Tensor) -> Tensor:
        dist.all_reduce(partial, group=process_group(self.group))
        return partial

    def gather(self, local: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(local) for _ in range(self.ranks)]
        dist.all_gather(parts, local, group=process_group(self.group))
        return parts
