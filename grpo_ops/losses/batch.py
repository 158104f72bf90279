"""What the objective knows before any token is scored. Padded and packed batches differ only here."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from grpo_ops.losses.config import LossConfig


@dataclass(frozen=True)
class Batch:
    config: LossConfig
    dtype: torch.dtype
    live: Tensor  # [B, T] bool; a packed batch is one row
    given_advantages: Tensor  # [sequences] or [B, T]
    old_logprobs: Tensor | None  # [B, T], as are the next two; anything under the mask
    ref_logprobs: Tensor | None
    sampler_logprobs: Tensor | None
    cu_seqlens: Tensor | None  # [sequences + 1]
    num_tokens: Tensor | None  # []
    accumulation_steps: int
    group: str | None  # name of the process group that shares the entropy quantile

    @property
    def sequences(self) -> int:
        return self.live.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def corrected(self) -> bool:
        return self.sampler_logprobs is not None and self.config.vllm_importance_sampling_correction

    @cached_property
    def advantages(self) -> Tensor:
        given = self.given_advantages
        return self.select(self.spread(given) if given.ndim == 1 else given)

    @cached_property
    def lengths(self) -> Tensor:
        return self.sum(self.live)

    @cached_property
    def _sequence_of_token(self) -> Tensor:
        assert self.cu_seqlens is not None
        positions = torch.arange(self.live.shape[1], device=self.live.device)
        return torch.searchsorted(self.cu_seqlens[1:].long(), positions, right=True)[None]

    def select(self, values: Tensor) -> Tensor:
        """Zero under the mask. A product with the mask would let NaN in padding through."""
        return torch.where(self.live, values.to(self.dtype), 0)

    def sum(self, values: Tensor) -> Tensor:
        """`[B, T]` to each sequence's sum over its unmasked tokens."""
        values = self.select(values)
        if self.cu_seqlens is None:
            return values.sum(1)
        if values.numel() == 0:
            return values.new_zeros(self.sequences)
        return torch.segment_reduce(values[0], "sum", offsets=self.cu_seqlens.long(), unsafe=True, initial=0)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.lengths.clamp(min=1)

    def spread(self, values: Tensor) -> Tensor:
        """`[sequences]` to `[B, T]`."""
        return values[:, None].expand(self.live.shape) if self.cu_seqlens is None else values[self._sequence_of_token]
