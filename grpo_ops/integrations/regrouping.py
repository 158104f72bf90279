"""Brings a prompt's completions back into one micro-batch, after TRL has shuffled them."""

from typing import Any

import torch
from torch import Tensor

_PADDING = {"sampling_mask": -1}


def regrouped(batches: list[dict[str, Any]], span: int) -> list[dict[str, Any]]:
    """Rows move only within each run of `span` micro-batches."""
    from trl.trainer import utils

    # TRL guesses the pixels' layout from their sizes, so it must see all rows, as it did before it split them.
    whole = {name: _joined(name, [batch[name] for batch in batches]) for name in batches[0]}
    whole = utils.split_pixel_values_by_grid(whole)
    whole = utils.permute_sequence_dict(whole, _by_prompt(whole, span * len(batches[0]["prompt_ids"])))
    cut = [utils.unsplit_pixel_values_by_grid(batch) for batch in utils.split_tensor_dict(whole, len(batches))]
    # TRL would give the vision tower an empty batch, and going around the tower would leave other ranks waiting.
    lacks_images = any(batch.get("pixel_values") is not None and not any(batch["num_images"]) for batch in cut)
    return batches if lacks_images else cut


def _by_prompt(batch: dict[str, Any], run: int) -> Tensor:
    """The order that sorts each `run` of rows."""
    prompts, images = batch["prompt_ids"].tolist(), batch.get("pixel_values")
    sums = (
        [0.0] * len(prompts)
        if images is None
        else torch.stack([each.sum(dtype=torch.float32) for each in images]).tolist()
    )
    return torch.tensor(sorted(range(len(prompts)), key=lambda row: (row // run, prompts[row], sums[row])))


def _joined(name: str, values: list[Any]) -> Any:
    """TRL has cut each micro-batch's columns at its longest completion."""
    if values[0] is None or getattr(values[0], "ndim", None) == 0:
        return values[0]
    if not all(isinstance(value, Tensor) for value in values):
        return [row for value in values for row in value]
    if len({value.shape[1:] for value in values}) == 1:
        return torch.cat(values)
    columns = [value.transpose(0, 1) for value in values]
    padded = torch.nn.utils.rnn.pad_sequence(columns, padding_value=_PADDING.get(name, 0))
    return padded.flatten(1, 2).transpose(0, 1)
