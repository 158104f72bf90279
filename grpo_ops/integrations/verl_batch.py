"""Turns verl's batch into `Row`s, and scores back into what verl's loss and trainer read.

verl holds each row's ids without padding. Its model outputs have an entry for each of those, which scores the next
token. It reads only the response's, so we compute no others:

    input_ids    a  b  c  x  y        a prompt of three tokens, and a response of two
    log_probs    0  0  x  y  0

The other per-token fields cover the response alone. They are nested in verl's trainer, and padded in its older one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils import tensordict_utils
from verl.utils.model import extract_multi_modal_inputs
from verl.workers.engine.utils import prepare_micro_batches

from grpo_ops.distributed.data_parallel import Ranks
from grpo_ops.step.layout import PER_TOKEN
from grpo_ops.step.rows import Row
from grpo_ops.step.runner import Part, Results
from grpo_ops.step.scoring import assign, assign_mask, rows_with

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LOSS_FIELDS = "response_mask", "old_log_probs", "advantages", "rollout_is_weights", "ref_log_prob"
_OUTPUT_NAMES = {"logprobs": "log_probs", "entropy": "entropy"}
_NOT_STACKED = "image_bound", "input_features", "feature_attention_mask"  # verl joins these in ways of their own
_LEAST_TEMPERATURE = 1e-8  # as in verl


def setting(data: TensorDict, name: str) -> Any:
    return tensordict_utils.get_non_tensor_data(data, name, None)


def why_not_rows(data: TensorDict) -> str | None:
    if missing := [name for name in ("prompts", "responses", "response_mask") if name not in data]:
        return f"the batch has no {missing[0]}"
    positions = data["position_ids"]
    if positions.ndim == 2 and not all(_counts_up(each) for each in positions.unbind()):
        return "a row's position_ids do not count up from 0"
    names = {name for inputs in _media_by_row(data) for name in inputs}
    odd = sorted(name for name in names if name in _NOT_STACKED or PER_TOKEN.fullmatch(name))
    return f"multi_modal_inputs holds {odd[0]}" if odd else None


def _counts_up(positions: Tensor) -> bool:
    return torch.equal(positions, torch.arange(len(positions)).to(positions))


def _media_by_row(data: TensorDict) -> list[dict[str, Any]]:
    return [extract_multi_modal_inputs([each]) for each in data.get("multi_modal_inputs", [None] * len(data))]


@dataclass
class MicroBatch:
    """One of verl's own micro-batches, whose rows have these `numbers` in the batch."""

    data: TensorDict
    numbers: Sequence[int]
    rows: list[Row]
    has_entropy: bool

    def scores(self, results: Results, device: int | str) -> dict[str, Tensor]:
        """The rows' results by name, each with one entry for each of their ids."""
        lengths = [len(row.ids) for row in self.rows]
        names = ("logprobs", "entropy") if self.has_entropy else ("logprobs",)
        scores = {name: torch.zeros(sum(lengths), device=device) for name in names}
        for name, flat in scores.items():
            for number, place in zip(self.numbers, self._responses(flat), strict=True):
                if number in results:
                    place.copy_(results[number][name][: len(place)])
        return scores

    def model_output(self, scores: dict[str, Tensor]) -> dict[str, Tensor]:
        offsets = self.data["input_ids"].offsets()
        return {
            _OUTPUT_NAMES[name]: torch.nested.nested_tensor_from_jagged(flat, offsets.to(flat.device))
            for name, flat in scores.items()
        }

    def assign(self, values: Sequence[Tensor], names: Sequence[str]) -> None:
        """Gives each row its response's part of tensors that are laid out as the scores are."""
        for name, flat in zip(names, values, strict=True):
            for row, part in zip(self.rows, self._responses(flat), strict=True):
                row.values[name] = part

    def _responses(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([len(row.ids) for row in self.rows])
        return [part[row.prompt_length - 1 : -1] for row, part in zip(self.rows, parts, strict=True)]


class VerlBatch:
    """This rank's part of one of verl's batches. All ranks of `group` must make theirs together."""

    def __init__(self, data: TensorDict, group: "ProcessGroup", ranks: Ranks) -> None:
        with ranks.failing_together():
            self.data, self.rows = data, _rows_of(data)
        fields = data.select(*(name for name in _LOSS_FIELDS if name in data)).to_padded_tensor()
        mask = fields["response_mask"] != 0
        assign(self.rows, **dict(fields.items()))
        assign_mask(self.rows, mask)
        self.scored = rows_with(mask)
        self.with_advantage = rows_with(mask & (fields["advantages"] != 0)) if "advantages" in fields else []
        self.has_entropy = bool(setting(data, "calculate_entropy"))

        temperature = data["temperature"]
        self.temperature = 1.0 if isinstance(temperature, Tensor) else max(float(temperature), _LEAST_TEMPERATURE)
        if isinstance(temperature, Tensor):  # one for each row
            assign(self.rows, temperature=temperature.float().clamp(min=_LEAST_TEMPERATURE)[:, None].expand(mask.shape))

        own = int(data["loss_mask"].sum()), sum(len(row.ids) for row in self.rows)
        scored_tokens, self.tokens = map(sum, zip(*ranks.gather(own), strict=True))
        self.counts = {
            "dp_size": ranks.size,
            "batch_num_tokens": scored_tokens,
            "global_batch_size": setting(data, "global_batch_size"),
        }
        tensordict_utils.assign_non_tensor(data, sp_size=1, **self.counts)
        parts, numbers = prepare_micro_batches(data, group)
        numbers = numbers or torch.arange(len(data)).view(len(parts), -1).tolist()
        self.micro_batches = [
            MicroBatch(part, each, [self.rows[number] for number in each], self.has_entropy)
            for part, each in zip(parts, numbers, strict=True)
        ]
        largest = max(sum(len(row.ids) for row in each.rows) for each in self.micro_batches)
        is_dynamic = setting(data, "use_dynamic_bsz") is not False
        self.max_tokens = setting(data, "max_token_len_per_gpu") if is_dynamic else max(ranks.gather(largest))


def _rows_of(data: TensorDict) -> list[Row]:
    prompts = data["prompts"]
    lengths = prompts.offsets().diff() if prompts.is_nested else data["attention_mask"][:, : prompts.shape[1]].sum(1)
    if not lengths.all():
        raise ValueError(f"prompts is empty in row {int(lengths.argmin())}; expected a token to predict the next from")
    rows = []
    columns = data["input_ids"].unbind(), lengths.tolist(), data["position_ids"].unbind(), _media_by_row(data)
    for ids, prompt_length, positions, media in zip(*columns, strict=True):
        media.pop("images_seqlens", None)  # verl counts FLOPs with it, and a call with an unknown input shares nothing
        rows.append(row := Row(ids.cpu().long(), prompt_length, stacked=media))
        if positions.ndim == 2:  # those of images. The model counts the others itself, and the row can then be packed.
            row.per_token["position_ids"] = positions.cpu().T
    return rows


def as_verl_s_batch(part: Part, scores: dict[str, Tensor], counts: dict[str, Any]) -> tuple[dict[str, Tensor], Any]:
    """A pass's `[rows, T]` scores and values, as the model output and the batch that verl's loss takes.

    That finds each response after its prompt, and skips the last id's entry. The shortest prompt will do: one token.
    """
    prompts = part.tokens[:, :1]
    fields = {name: values for name in _LOSS_FIELDS if (values := part.values(name)) is not None}
    fields |= {"prompts": prompts, "responses": part.tokens}
    fields["attention_mask"] = torch.ones_like(torch.cat([prompts, part.tokens], dim=1))
    model_output = {_OUTPUT_NAMES[name]: nn.functional.pad(each, (0, 1)).flatten() for name, each in scores.items()}
    return model_output, tensordict_utils.get_tensordict(fields, counts)
