"""`Batch`: the inputs of the objective that are known before any token is scored.

A padded batch has a sequence in each row, and a packed one has them all in one row, cut by `cu_seqlens`. The formulas
never see the difference, since they go between tokens and sequences only through `sum`, `mean` and `spread`.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from grpo_ops.losses.config import LossConfig


@dataclass
class Batch:
    """These arguments travel through the ops as a group. Call `over` before any other method, to give it a mask."""

    advantages: Tensor  # [sequences] or [B, T]
    old_logprobs: Tensor | None  # [B, T], as are the next two; masked entries may hold anything
    ref_logprobs: Tensor | None
    sampler_logprobs: Tensor | None
    cu_seqlens: Tensor | None  # [sequences + 1]; a packed batch is one row
    num_tokens: Tensor | None  # []
    accumulation_steps: int
    group: str | None  # name of the process group that shares the entropy quantile
    config: LossConfig
    num_sequences: Tensor | None = field(default=None, kw_only=True)  # []
    weights: Tensor | None = field(default=None, kw_only=True)  # [B, T, 3]: see `evaluation.token_weights`
    mask: Tensor = field(init=False)  # [B, T] of 0 and 1
    dtype: torch.dtype = field(init=False)

    def over(self, like: Tensor, mask: Tensor | None, dtype: torch.dtype) -> "Batch":
        """Returns a copy with this mask, or one of all True in the shape of `like`, that computes in `dtype`."""
        batch = replace(self)
        batch.mask = torch.ones_like(like, dtype=torch.bool) if mask is None else mask
        batch.dtype = dtype
        return batch

    @cached_property
    def live(self) -> Tensor:
        """The mask as booleans."""
        return self.mask if self.mask.dtype == torch.bool else self.mask != 0

    @cached_property
    def tokens(self) -> Tensor:
        """The number of unmasked tokens."""
        return self.live.sum(dtype=self.dtype)

    @cached_property
    def zero(self) -> Tensor:
        """A scalar 0, which `torch.where` would otherwise make on every call."""
        return torch.zeros((), dtype=self.dtype, device=self.mask.device)

    @property
    def sequences(self) -> int:
        return self.mask.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def corrected(self) -> bool:
        """Whether the loss corrects for the gap between the sampler's log-probs and the policy's."""
        return self.sampler_logprobs is not None and self.config.vllm_importance_sampling_correction

    @property
    def spread_advantages(self) -> Tensor:
        return self.spread(self.advantages) if self.advantages.ndim == 1 else self.advantages

    @cached_property
    def token_advantages(self) -> Tensor:
        return self.select(self.spread_advantages)

    @cached_property
    def lengths(self) -> Tensor:
        """The number of unmasked tokens in each sequence."""
        return self.live.sum(1, dtype=self.dtype) if self.cu_seqlens is None else self.sum(self.live)

    @cached_property
    def _sequence_of_token(self) -> Tensor:
        assert self.cu_seqlens is not None
        positions = torch.arange(self.mask.shape[1], device=self.mask.device)
        return torch.searchsorted(self.cu_seqlens[1:].long(), positions, right=True)[None]

    def select(self, values: Tensor) -> Tensor:
        """Sets masked entries to 0. Multiplying by the mask would let NaN in the padding through."""
        return torch.where(self.live, values if values.dtype == torch.bool else values.to(self.dtype), self.zero)

    def sum(self, values: Tensor) -> Tensor:
        """Sums `[..., B, T]` over each sequence's unmasked tokens, to `[..., sequences]`."""
        values = self.select(values)
        if self.cu_seqlens is None:
            return values.sum(-1)
        if values.numel() == 0:
            return values.new_zeros((*values.shape[:-2], self.sequences))
        columns = values[..., 0, :].movedim(-1, 0).contiguous()  # [T, ...]
        offsets = self.cu_seqlens.long()
        return torch.segment_reduce(columns, "sum", offsets=offsets, unsafe=True, initial=0).movedim(0, -1)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.lengths.clamp(min=1)

    def spread(self, values: Tensor) -> Tensor:
        """Repeats each of `[sequences]` values over its sequence's tokens, to `[B, T]`."""
        return values[:, None].expand(self.mask.shape) if self.cu_seqlens is None else values[self._sequence_of_token]
