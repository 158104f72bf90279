"""`Row`: one sequence without its padding, with all that belongs to it, so that it can go to any pass on any rank.

`batch_of` joins a pass's rows again. `cut_inputs` parts the model's other inputs by row, which for images takes the
ids, since a processor stacks pixels by image or by patch and not by row:

    input_ids        [[a, IMG, IMG, b], [c, d, e, f], [IMG, IMG, IMG, IMG]]
    pixel_values     three images of two tokens each: the first row gets one, and the last row two
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._nested import map_nested
from grpo_ops.sharing.call import MEDIA, special_ids
from grpo_ops.step.layout import PER_TOKEN, continued

_GRIDS = {"image": "image_grid_thw", "video": "video_grid_thw"}  # each has a row of three sizes for each image


@dataclass
class Row:
    ids: Tensor  # [prompt and completion], on the CPU
    prompt_length: int
    first_scored: int = 0  # in the completion; the logits that predict earlier tokens are never read
    values: dict[str, Tensor] = field(default_factory=dict)  # what its loss needs, mostly `[T, ...]`
    per_token: dict[str, Tensor] = field(default_factory=dict)  # the model's inputs of `[len(ids), ...]`
    stacked: dict[str, Any] = field(default_factory=dict)  # its share of the others: tensors, or lists of one entry

    @property
    def completion_length(self) -> int:
        return len(self.ids) - self.prompt_length

    def copied(self) -> "Row":
        """A copy that holds no view of a whole batch."""
        return replace(self, **map_nested(vars(self), lambda each: each.clone() if isinstance(each, Tensor) else each))


def padded(parts: Sequence[Tensor], width: int | None = None, fill: float = 0) -> Tensor:
    """Stacks tensors of unequal shapes, each padded at its ends. The first dimension is cut or padded to `width`."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    shape[:1] = shape[:1] if width is None else [width]
    stacked = parts[0].new_full((len(parts), *shape), fill)
    for place, part in zip(stacked, parts, strict=True):
        region = tuple(slice(min(sizes)) for sizes in zip(shape, part.shape, strict=True))
        place[region] = part[region]
    return stacked


def batch_of(rows: Sequence[Row], width: int, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The `[B, P + width]` ids and mask, with prompts padded on the left, and the model's other inputs."""
    prompt_width = max(row.prompt_length for row in rows)

    def placed(parts: Sequence[Tensor | None]) -> Tensor:
        some = [part for part in parts if part is not None]
        trailing = [max(sizes) for sizes in zip(*(part.shape[1:] for part in some), strict=True)]
        whole = some[0].new_zeros((len(rows), prompt_width + width, *trailing))
        for place, row, part in zip(whole, rows, parts, strict=True):
            if part is not None:
                place[prompt_width - row.prompt_length :][tuple(map(slice, part.shape))] = part
        return whole.to(device)

    inputs: dict[str, Any] = {}
    for name in dict.fromkeys(name for row in rows for name in row.per_token):
        inputs[name] = placed([row.per_token.get(name) for row in rows])
        if name == "position_ids" and inputs[name].ndim == 3:
            inputs[name] = inputs[name].movedim(2, 0)
    for name in dict.fromkeys(name for row in rows for name in row.stacked):
        inputs[name] = _concatenated([row.stacked[name] for row in rows if name in row.stacked], device)
    return placed([row.ids for row in rows]), placed([torch.ones_like(row.ids) for row in rows]), inputs


def _concatenated(parts: list[Any], device: torch.device) -> Any:
    if not isinstance(parts[0], Tensor):
        return list(itertools.chain(*parts))
    if len({part.shape[1:] for part in parts}) > 1:  # each rank's processor has padded to its own largest image
        return padded([entry.to(device) for part in parts for entry in part])
    return torch.cat([part.to(device) for part in parts])


def rows_of(ids: Tensor, mask: Tensor, prompt_width: int) -> list[Row]:
    """Parts `[B, P + T]` ids. The mask must have no gap within a prompt or a completion."""
    ids, mask = ids.cpu().long(), mask.cpu() != 0
    prompt_lengths = mask[:, :prompt_width].sum(1).tolist()
    return [Row(row[live], length) for row, live, length in zip(ids, mask, prompt_lengths, strict=True)]


def cut_inputs(
    model: nn.Module, rows: Sequence[Row], mask: Tensor, prompt_width: int, inputs: dict[str, Any]
) -> dict[str, Any]:
    """Gives each row its part of `inputs`, and returns those that belong to no row. `mask` is that of `rows_of`."""
    common = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(f"{name} requires grad; expected a model input without a gradient")
        is_whole = isinstance(value, Tensor) and value.shape[:2] == mask.shape and not MEDIA.search(name)
        if not isinstance(value, (list, tuple)) and not (isinstance(value, Tensor) and value.ndim):
            common[name] = value
        elif is_whole or PER_TOKEN.fullmatch(name):
            for row, part in zip(rows, _by_token(name, value, mask, prompt_width), strict=True):
                row.per_token[name] = part
        else:
            for row, part in zip(rows, _by_row(model, rows, name, inputs), strict=True):
                row.stacked |= {} if part is None or not len(part) else {name: part}
    return common


def _by_token(name: str, value: Any, mask: Tensor, prompt_width: int) -> list[Tensor]:
    if isinstance(value, Tensor):
        if name == "position_ids" and value.ndim == 3:  # rotary positions in several dimensions come first
            value = torch.stack([continued(name, part, mask.shape, prompt_width) for part in value], dim=2)
        value = continued(name, value, mask.shape, prompt_width)
        return [row[live] for row, live in zip(value.cpu(), mask.cpu() != 0, strict=True)]
    parts = [torch.as_tensor(row, device="cpu") for row in _one_for_each_row(name, value, len(mask))]
    prompt_lengths, lengths = ((each != 0).sum(1).tolist() for each in (mask[:, :prompt_width], mask))
    shapes = zip(parts, prompt_lengths, lengths, strict=True)
    return [continued(name, part[None], (1, length), prompt)[0] for part, prompt, length in shapes]


def _one_for_each_row(name: str, value: Sequence[Any], rows: int) -> Sequence[Any]:
    if len(value) != rows:
        raise ValueError(f"{name} is a list of {len(value)}; expected {rows}, one entry for each row")
    return value


def _by_row(model: nn.Module, rows: Sequence[Row], name: str, inputs: dict[str, Any]) -> Sequence[Any]:
    value = inputs[name]
    if not isinstance(value, Tensor):
        entries = _one_for_each_row(name, value, len(rows))
        return [each if each is None or isinstance(each, Tensor) else [each] for each in entries]
    if not len(value):
        return [None] * len(rows)
    medium = next((each for each in ("video", "audio") if each in name), "image")
    counts = _placeholders_in(model, rows, medium) if MEDIA.search(name) else []
    if len(value) == len(rows) and not any(counts):
        return value.split(1)
    # A processor that stacks by row gives a row without images an entry of zeros.
    pixels = inputs.get("pixel_values") if medium == "image" else None
    pixels = pixels if isinstance(pixels, Tensor) and len(pixels) == len(value) else value
    if len(value) == len(rows) and all(count or not entry.any() for count, entry in zip(counts, pixels, strict=True)):
        return [entry if count else None for count, entry in zip(counts, value.split(1), strict=True)]
    sizes = value.prod(-1).tolist() if name == _GRIDS.get(medium) else [1] * len(value)
    if (shares := _entries_in_proportion(counts, sizes)) is None:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which does not tell which entries are whose; expected "
            f"{len(rows)} entries, one for each row, or a list with a tensor or None for each row"
        )
    return value.split(shares)


def _placeholders_in(model: nn.Module, rows: Sequence[Row], medium: str) -> list[int]:
    placeholders = torch.tensor(list(special_ids(model, re.compile(f"{medium}_token_(id|index)"))), device="cpu")
    return [int(torch.isin(row.ids, placeholders).sum()) for row in rows]


def _entries_in_proportion(counts: list[int], sizes: list[int]) -> list[int] | None:
    """How many entries each row has, if they fill its count of placeholders in order, in proportion to their sizes."""
    # Both sums are scaled to the same total, so a row ends where an entry does.
    entry_ends = {end * sum(counts): at for at, end in enumerate(itertools.accumulate(sizes, initial=0))}
    row_ends = [end * sum(sizes) for end in itertools.accumulate(counts, initial=0)]
    if not any(counts) or not all(end in entry_ends for end in row_ends):
        return None
    return [entry_ends[end] - entry_ends[start] for start, end in itertools.pairwise(row_ends)]
