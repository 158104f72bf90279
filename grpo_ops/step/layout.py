"""Moves each row's tokens to the left, so that the model sees padding only at the end of a row.

    prompt     completion        the model's input     columns that predict the completion
    _ _ a b    x y _             a b x y _             1 2
    _ c d e    z w _             c d e z w             2 3

A causal model then gives each row the results that it has alone, and the batch is only as wide as its longest row.
Every other input with an entry for each token moves in the same way, and `Layout.completions` moves outputs back.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _validation as validation
from grpo_ops.sharing.call import MEDIA
from grpo_ops.sharing.tree import Tree, overlaps

# A processor gives these for the prompt alone, so they may be as wide as the prompt or as the whole row.
PER_TOKEN = re.compile(r".*type_ids|position_ids|cross_attention_mask")


@dataclass(frozen=True)
class Layout:
    source: Tensor  # [B, width]: the column that each token comes from
    live: Tensor  # [B, width] bool
    predictors: Tensor  # [B, T]: the position, in the flattened inputs, whose logits predict each completion token
    prompt_width: int
    moves: bool = True  # False if the batch stays as it is
    shares: bool = False  # whether prefixes are to be shared
    tree: Tree | None = None  # of the moved ids
    closes_gap: bool = False  # whether a completion has padding between its tokens

    @classmethod
    def of(
        cls,
        prompt_mask: Tensor,
        completion_mask: Tensor,
        multiple: int = 1,
        *,
        always_moves: bool = True,
        ids: Tensor | None = None,
    ) -> "Layout":
        """Lays out a batch, with one wait for the device.

        Args:
            multiple: The width is the longest row's, rounded up to this as far as the batch has columns.
            always_moves: If False, a batch in which some token is predicted from padding stays as it is.
            ids: `[B, P + T]`. If they are given, the layout has their tree, for sharing.
        """
        mask = torch.cat([prompt_mask, completion_mask], dim=1)
        prompt_width, shares = prompt_mask.shape[1], ids is not None
        live = mask != 0
        lengths = live.sum(1)
        unprompted = live[:, prompt_width:].any(1) & ~live[:, :prompt_width].any(1)
        not_binary = live & (mask != 1)
        counts = live.cumsum(1)
        gaps = (live[:, 1:] > live[:, :-1]) & (counts[:, :-1] > 0)  # the last column of each gap
        gaps = gaps[:, prompt_width:] if always_moves else gaps
        facts = (lengths.max(), unprompted.any(), gaps.any(), not_binary.any(), not_binary[:, :prompt_width].any())
        source = torch.argsort(~live, dim=1, stable=True)
        found = lengths[:0] if ids is None else overlaps(ids.gather(1, source)[..., None], lengths)
        on_host = torch.cat([torch.stack(facts), found.flatten()]).tolist()  # the one host sync
        longest, lacks_prompt, has_gap, bad_mask, bad_prompt_mask, *on_host = on_host
        if bad_mask:
            name = "prompt_attention_mask" if bad_prompt_mask else "completion_attention_mask"
            raise ValueError(f"{name} holds {mask[not_binary][0].item()}; expected only 0 and 1")
        if (lacks_prompt or has_gap) and not always_moves:
            columns = torch.arange(mask.numel(), device=mask.device).view(mask.shape)
            predictors = columns[:, prompt_width - 1 : -1]
            return cls(columns % mask.shape[1], live, predictors, prompt_width, moves=False, shares=shares)
        if lacks_prompt:
            row = int(unprompted.nonzero()[0])
            raise ValueError(f"prompt_attention_mask is all 0 in row {row}; expected a token to predict the next from")

        width = max(longest, 2)  # a single column would be taken for a decoding step
        width = min(width + -width % multiple, mask.shape[1])
        source = source[:, :width]
        tree = Tree(found, on_host, width) if shares else None
        predictors = (counts[:, prompt_width - 1 : -1] - 1).clamp(min=0)
        predictors = predictors + width * torch.arange(len(mask), device=mask.device)[:, None]
        live = live.gather(1, source)
        return cls(source, live, predictors, prompt_width, shares=shares, tree=tree, closes_gap=bool(has_gap))

    @property
    def attention_mask(self) -> Tensor:
        return self.live.long()

    def inputs(self, input_ids: Tensor, others: dict[str, Any]) -> dict[str, Any]:
        """The model's inputs, from `[B, P + T]` ids and the caller's other inputs."""
        return {"input_ids": self._move(input_ids), **{name: self._move_input(name, others[name]) for name in others}}

    def completions(self, values: Tensor, name: str | int) -> Tensor:
        """Picks `[B, T, ...]`, the positions that predict the completions, from one of the model's outputs."""
        rows, width = self.live.shape
        shape = tuple(getattr(values, "shape", ()))
        expected = f"[{rows}, {width}, {'V' if name == 'logits' else '...'}]"
        if len(shape) < 2 or shape[0] != rows or shape[1] < width or (name == "logits" and len(shape) != 3):
            raise ValueError(f"model returned {name} of shape {shape}; expected {expected}")
        positions = self.predictors.to(values.device)
        soft_prompt = shape[1] - width  # tokens that the model has put in front, as in prompt tuning
        return values[positions // width, positions % width + soft_prompt]

    def _move(self, values: Tensor, padding: int = 0) -> Tensor:
        """`[B, P + T, ...]` to `[B, width, ...]`."""
        if not self.moves:
            return values
        source, live = self.source.to(values.device), self.live.to(values.device)
        rows = torch.arange(len(source), device=values.device)[:, None]
        return values[rows, source].masked_fill(~live.view(*live.shape, *[1] * (values.ndim - 2)), padding)

    def _move_input(self, name: str, value: Any) -> Any:
        """Moves a model input that has an entry for each token, and returns any other as it is."""
        batch, completion_width = self.predictors.shape
        whole = batch, self.prompt_width + completion_width
        if value is None or not PER_TOKEN.fullmatch(name):
            per_token = isinstance(value, Tensor) and value.shape[:2] == whole and not MEDIA.search(name)
            return self._move(value, -100 if name == "labels" else 0) if per_token else value

        validation.require_tensor(name, value)
        if name == "position_ids" and value.ndim == 3:  # rotary positions in several dimensions come first
            return torch.stack([self._move_input(name, part) for part in value])
        return self._move(continued(name, value, whole, self.prompt_width))


def continued(name: str, value: Tensor, shape: Sequence[int], prompt_width: int) -> Tensor:
    """An input with an entry for each token of a `[B, P + T]` batch of this shape, or only for each of its prompts'."""
    rows, width = shape
    if name == "position_ids" and value.ndim == 2 and len(value) == 1:
        value = value.expand(rows, -1)
    if value.shape[:2] == (rows, prompt_width):
        value = torch.cat([value, _continuation(name, value, width - prompt_width)], dim=1)
    if value.shape[:2] != (rows, width):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected it to start with {(rows, prompt_width)} for "
            f"the prompts, or {(rows, width)} for prompts and completions"
        )
    return value


def _continuation(name: str, prompt_values: Tensor, count: int) -> Tensor:
    """Extends a prompt's per-token input by `count` tokens, as `generate()` would."""
    if name == "position_ids":
        return prompt_values.amax(1, keepdim=True) + torch.arange(1, count + 1, device=prompt_values.device)
    last = prompt_values[:, -1:].expand(-1, count, *prompt_values.shape[2:])
    return last if name == "cross_attention_mask" else torch.zeros_like(last)
