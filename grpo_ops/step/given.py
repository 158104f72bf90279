"""`GivenRows`: checks the arguments of `Rollouts`, which may be padded tensors or lists of lists.

Every value is checked before the first pass, since an error in a later one would leave half a step in the gradients.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops import _validation as validation
from grpo_ops.sharing.call import MEDIA, parameters_of, special_ids, text_config
from grpo_ops.step.forward import check_inputs, check_token_types
from grpo_ops.step.rows import padded

PerToken = Tensor | Sequence[Sequence[Any]] | Sequence[Tensor]
_PROMPT_MASK, _COMPLETION_MASK = "prompt_attention_mask", "completion_attention_mask"
_READ_FROM_KWARGS = re.compile(r"(output|return)_.*|.*type_ids|adapter_names|is_causal")
_CPU = torch.device("cpu")


class GivenRows:
    """One rank's rows as `[B, P + T]` ids on the CPU, and their `[B, T]` mask, temperature and support."""

    def __init__(
        self,
        prompt_ids: PerToken,
        completion_ids: PerToken,
        prompt_attention_mask: PerToken | None,
        completion_attention_mask: PerToken | None,
        mask: PerToken | None,
        temperature: float | PerToken,
        support: PerToken | None,
        model_inputs: dict[str, Any],
    ) -> None:
        prompts, prompt_mask = _ids_and_mask("prompt_ids", prompt_ids, _PROMPT_MASK, prompt_attention_mask)
        self.tokens, is_token = _ids_and_mask(
            "completion_ids", completion_ids, _COMPLETION_MASK, completion_attention_mask
        )
        if len(self.tokens) != len(prompts):
            raise ValueError(f"completion_ids has {len(self.tokens)} rows; expected {len(prompts)}, as prompt_ids")
        _check_padding(prompt_mask, is_token)
        self.ids, self.attention_mask = torch.cat([prompts, self.tokens], 1), torch.cat([prompt_mask, is_token], 1)
        self.prompt_width = prompts.shape[1]
        self.device = completion_ids.device if isinstance(completion_ids, Tensor) else _CPU
        self._lengths = list(zip(is_token.sum(1).tolist(), _lengths_of(completion_ids), strict=True))

        self.mask = is_token if mask is None else is_token & _binary("mask", self.per_token("mask", mask))
        self.temperature = self._temperature(temperature)
        self.support = None if support is None else self.per_token("support", support, ndim=3, fill=-1)
        if self.support is not None and self.support.numel():
            validation.require_ids("support", self.support)

        self.model_inputs = {name: each for name, each in model_inputs.items() if name != "logits_to_keep"}
        check_inputs(self.model_inputs)
        check_token_types(self.model_inputs, prompts, self.tokens)

    def per_token(
        self, name: str, value: PerToken, *, ndim: int | None = 2, fill: int = 0, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`value` as `[B, T, ...]`. A list's rows must be as long as their completions, with or without padding."""
        value = _from_numpy(value)
        if isinstance(value, Tensor):
            if value.shape[:2] != self.tokens.shape or value.ndim != (ndim or value.ndim):
                expected = f"{tuple(self.tokens.shape)}{' and then K' if ndim == 3 else ''}"
                raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {expected}, as completion_ids")
            return value
        parts = _rows_of(name, value, fill, dtype)
        if len(parts) != len(self.tokens):
            raise ValueError(f"{name} has {len(parts)} rows; expected {len(self.tokens)}, as completion_ids")
        for row, (part, lengths) in enumerate(zip(parts, self._lengths, strict=True)):
            if len(part) not in lengths:
                raise ValueError(f"{name} has {len(part)} entries in row {row}; expected {lengths[0]}, one per token")
        if not any(map(len, parts)):
            return torch.full((*self.tokens.shape, *[0] * ((ndim or 2) - 2)), fill, dtype=dtype, device=_CPU)
        return self.per_token(name, _stacked(name, parts, self.tokens.shape[1], fill), ndim=ndim)

    def per_row_or_token(self, name: str, value: PerToken | Sequence[float], dtype: torch.dtype | None) -> Tensor:
        """A tensor of B rows, from one or from a list of numbers or of per-token lists."""
        value = _from_numpy(value)
        if not isinstance(value, Tensor):
            _require_list(name, value)
            if any(map(_is_sequence, value)):
                return self.per_token(name, value, ndim=None, dtype=dtype)
            value = _dense(name, value, 0, dtype)
        if not value.ndim or len(value) != len(self.tokens):
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {len(self.tokens)} rows")
        return value

    def _temperature(self, value: float | PerToken) -> float | Tensor:
        if isinstance(value, (list, tuple)):
            value = self.per_token("temperature", value, fill=1, dtype=torch.float64)
        if not isinstance(value, Tensor):
            validation.require_number("temperature", value, positive=True)
            return float(value)  # type: ignore[arg-type]
        if value.requires_grad or not validation.broadcasts_to(value.shape, self.tokens.shape):
            raise ValueError(
                f"temperature has shape {tuple(value.shape)} and requires_grad={value.requires_grad}; expected one "
                f"without a gradient that broadcasts to {tuple(self.tokens.shape)}"
            )
        value = value.cpu().double().expand(self.tokens.shape)
        is_valid = (value > 0) & value.isfinite()
        if (invalid := value[self.mask & ~is_valid]).numel():
            raise ValueError(f"temperature holds {invalid[0].item()}; expected positive, finite numbers")
        return value.where(is_valid, 1)

    def check_input_names(self, model: nn.Module) -> None:
        """transformers' models take any keyword, so a mistyped one, such as `loss_mask`, would be ignored."""
        others = [name for name in self.model_inputs if not (MEDIA.search(name) or _READ_FROM_KWARGS.fullmatch(name))]
        if others and hasattr(model, "config"):
            kinds = {type(each): each for each in model.modules()}
            named = {name for each in kinds.values() for name in parameters_of(each)}
            if unknown := [name for name in others if name not in named]:
                raise TypeError(
                    f"{unknown[0]} is no argument of Rollouts, and no input of {type(model).__name__}; expected mask, "
                    f"{_PROMPT_MASK}, {_COMPLETION_MASK}, temperature, support, max_tokens or group"
                )

    def check_vocabulary(self, model: nn.Module) -> None:
        tables = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
        size = getattr(text_config(model), "vocab_size", None) or max(tables, default=2**31 - 1)
        placeholders = torch.tensor(list(special_ids(model, re.compile(r".*_token_(id|index)"))), device=_CPU)
        is_read = self.attention_mask & ~torch.isin(self.ids, placeholders)  # a model may replace those itself
        start = self.prompt_width
        checks = [
            ("prompt_ids", self.ids[:, :start][is_read[:, :start]], 0, max([size, *tables])),
            ("completion_ids", self.tokens[is_read[:, start:]], 0, max([size, *tables])),
            ("completion_ids", self.tokens[self.mask], 0, size),
            *([] if self.support is None else [("support", self.support[self.mask], -1, size)]),
        ]
        for name, ids, least, limit in checks:
            if (invalid := ids[(ids < least) | (ids >= limit)]).numel():
                raise IndexError(f"{name} holds the token id {invalid[0].item()}; expected ids in [0, {limit})")


def _ids_and_mask(name: str, ids: PerToken, mask_name: str, mask: PerToken | None) -> tuple[Tensor, Tensor]:
    ids, mask, lengths = _from_numpy(ids), _from_numpy(mask), None
    if not isinstance(ids, Tensor):
        rows = _rows_of(name, ids, 0, None)
        lengths = [len(row) for row in rows]
        ids = _stacked(name, rows, None, 0) if rows else torch.zeros((0, 0), dtype=torch.long, device=_CPU)
    if ids.numel():
        validation.require_ids(name, ids)
    if ids.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(ids.shape)}; expected [B, tokens], or a list of lists of ids")
    ids = ids.cpu().long()
    limits = torch.tensor([ids.shape[1]] * len(ids) if lengths is None else lengths, device=_CPU)
    is_token = torch.arange(ids.shape[1], device=_CPU) < limits[:, None]
    if mask is None:
        return ids, is_token
    if not isinstance(mask, Tensor):
        rows = _rows_of(mask_name, mask, 0, None)
        if [len(row) for row in rows] != limits.tolist():
            raise ValueError(f"{mask_name} has rows of other lengths than {name}; expected one entry per token")
        mask = _stacked(mask_name, rows, ids.shape[1], 0) if ids.numel() else is_token
    validation.require_shape(mask_name, mask, ids.shape, "one entry per token")
    return ids, is_token & _binary(mask_name, mask)


def gaps_in(prompt_mask: Tensor, completion_mask: Tensor) -> tuple[Tensor, Tensor]:
    """`[B]` each: whether a prompt has padding between its tokens, and whether a completion has any before one."""
    prompt_starts = (prompt_mask[:, 1:] > prompt_mask[:, :-1]).sum(1) + prompt_mask[:, :1].sum(1)
    return prompt_starts > 1, (completion_mask[:, 1:] > completion_mask[:, :-1]).any(1)


def _check_padding(prompt_mask: Tensor, completion_mask: Tensor) -> None:
    if (unprompted := (~prompt_mask.any(1)).nonzero()).numel():
        raise ValueError(f"prompt_ids has no token in row {int(unprompted[0])}; expected one to predict the next from")
    for name, has_gap in zip((_PROMPT_MASK, _COMPLETION_MASK), gaps_in(prompt_mask, completion_mask), strict=True):
        if has_gap.any():
            raise ValueError(
                f"{name} has a gap in row {int(has_gap.nonzero()[0])}; expected 0 only on padding, "
                "which for completions is on the right. To leave tokens such as tool output out of the loss, keep them "
                "at 1 here, and set them to 0 in `mask`."
            )


def _binary(name: str, mask: Tensor) -> Tensor:
    mask = mask.detach().cpu()
    if (invalid := mask[validation.invalid_mask_entries(mask)]).numel():
        raise ValueError(f"{name} holds {invalid[0].item()}; expected only 0 and 1")
    return mask != 0


def _from_numpy(value: Any) -> Any:
    return torch.tensor(value, device=_CPU) if hasattr(value, "__array_interface__") else value


def _lengths_of(ids: PerToken) -> list[int]:
    return [len(row) for row in ids]


def _require_list(name: str, value: object) -> None:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor or a list")


def _is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _rows_of(name: str, value: Sequence[Any], fill: int, dtype: torch.dtype | None) -> list[Tensor]:
    _require_list(name, value)
    if not all(map(_is_sequence, value)):
        kind = next(type(row).__name__ for row in value if not _is_sequence(row))
        raise TypeError(f"{name} is a list of {kind}; expected a list for each row")
    return [_dense(name, row, fill, dtype) for row in value]


def _dense(name: str, value: Any, fill: int, dtype: torch.dtype | None) -> Tensor:
    """A tensor of nested lists, whose inner ones may have unequal lengths, as top-p candidates do."""
    if isinstance(value, (list, tuple)) and value and _is_sequence(value[0]):
        return _stacked(name, _rows_of(name, value, fill, dtype), None, fill)
    try:
        return torch.as_tensor(value, dtype=dtype, device=_CPU)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} holds something other than numbers ({error})") from None


def _stacked(name: str, parts: list[Tensor], width: int | None, fill: int) -> Tensor:
    """An empty list says nothing of its dtype or its dimensions, and gets those of the others."""
    full = [part for part in parts if len(part)] or [parts[0].long()]
    if len({part.ndim for part in full}) > 1:
        raise ValueError(f"{name} holds lists of unequal depth; expected the same kind of entry for every token")
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in full))
    return padded([(part if len(part) else full[0][:0]).to(dtype) for part in parts], width, fill)
