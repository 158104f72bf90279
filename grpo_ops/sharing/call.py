"""Sorts the inputs of one call of a trunk, and finds the tree of its tokens.

Equal ids are the same token only if all else that the model gets for them is equal too: the mask, the position, the
token type, the image. So `ModelCall` sorts each input by its name, and one that it does not know makes the call plain,
since it could differ from row to row:

    input_ids                                        ids
    attention_mask, position_ids, token_type_ids     per_token
    cu_seq_lens_q, max_length_q                      bounds
    pixel_values, image_grid_thw                     media
    return_dict, use_cache=False, anything None      ignored
    past_key_values, adapter_names                   unknown
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from grpo_ops._torch_internals import is_traced
from grpo_ops.sharing.packed_rows import BOUNDS, PackedRows, packed_rows
from grpo_ops.sharing.tree import Tree, overlaps

# These describe images, audio or an encoder's input, and have the rows' shape only by chance.
MEDIA = re.compile(
    r"pixel|patch|grid|size|shape|feature|encoder|input_values|(image|video|audio)_(embeds|hidden_states|position_ids)$"
)
_PER_TOKEN = re.compile(r"attention_mask|position_ids|.*type_ids")
_ASKS_FOR_OUTPUTS = {"output_hidden_states", "output_router_logits"}
_HARMLESS = {"return_dict", "logits_to_keep", "num_items_in_batch", *_ASKS_FOR_OUTPUTS}
_OUTPUT_SWITCH = re.compile(r"(output|return)_.*|use_cache")
_IGNORED_LABEL = -100
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
# A decoder may get these beside its embeddings. They are made from the same ids and images.
_FOLLOWS_THE_EMBEDDINGS = re.compile(r"attention_mask|position_ids|cache_position|per_layer_inputs|.*visual.*")


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return _parameters_after_self(type(module).forward)


@functools.lru_cache(maxsize=256)
def _parameters_after_self(forward: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return dict(list(inspect.signature(forward).parameters.items())[1:])


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `module`, all as keywords."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [name for name, each in parameters_of(module).items() if each.kind in kinds]
    return {names[at] if at < len(names) else f"argument {at + 1}": each for at, each in enumerate(args)} | kwargs


def name_of_ids(model: nn.Module) -> str:
    """The parameter that takes token ids: `input_ids`, or else the first, as in nanoGPT's `forward(idx)`."""
    name, first = next(iter(parameters_of(model).items()), ("", None))
    is_own = first is not None and first.kind is first.POSITIONAL_OR_KEYWORD
    return name if is_own and "input_ids" not in parameters_of(model) else "input_ids"


def takes(model: nn.Module, name: str) -> bool:
    """Whether `model` takes this input. `**kwargs` counts only on a model with a config, as transformers' have."""
    parameters = parameters_of(model)
    takes_any = hasattr(model, "config") and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return name in parameters or takes_any


def text_config(model: nn.Module) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def special_ids(model: nn.Module, names: re.Pattern[str]) -> Iterator[int]:
    """The token ids that the model's configs hold under these names."""
    for config in (getattr(model, "config", None), text_config(model)):
        for name, value in getattr(config, "__dict__", {}).items():
            if isinstance(value, int) and names.fullmatch(name):
                yield value


@dataclass
class ModelCall:
    """One call of `module`, the trunk of the language model `model`."""

    model: nn.Module
    module: nn.Module
    inputs: dict[str, Any]

    def __post_init__(self) -> None:
        others = {name: each for name, each in self.inputs.items() if not self._is_off(name, each)}
        self.ids: Any = others.pop(name_of_ids(self.module), None)
        self.per_token = {name: others.pop(name) for name in list(others) if _PER_TOKEN.fullmatch(name)}
        self.bounds = {name: others.pop(name) for name in BOUNDS if name in others}
        self.media = {name: others.pop(name) for name in list(others) if MEDIA.search(name)}
        self.unknown = [name for name in others if name not in _HARMLESS]

    def _is_off(self, name: str, value: object) -> bool:
        """Whether an input asks for nothing. False is not enough: `is_causal=False` switches something on."""
        default = getattr(parameters_of(self.module).get(name), "default", None)
        return value is None or (value is False and (default is False or bool(_OUTPUT_SWITCH.fullmatch(name))))

    def is_on(self, name: str) -> bool:
        """Whether a switch such as `use_cache` is set, by the call or else by the config."""
        given = self.inputs.get(name)
        return bool(getattr(text_config(self.model), name, False) if given is None else given)

    @property
    def device(self) -> torch.device | None:
        return next((each.device for each in (self.ids, *self.inputs.values()) if isinstance(each, Tensor)), None)

    @property
    def asks_for_outputs(self) -> bool:
        return any(map(self.is_on, _ASKS_FOR_OUTPUTS))

    @property
    def is_traced(self) -> bool:
        """Then its inputs have no data, or the graph must also serve other data."""
        tensors = (each for each in self.inputs.values() if isinstance(each, Tensor))
        return torch.jit.is_tracing() or get_proxy_mode() is not None or any(map(is_traced, tensors))

    def why_plain(self) -> str | None:
        if self.unknown:
            return f"the call has {self.unknown[0]}: leave that out"
        if self.is_on("output_attentions"):
            return "the call has output_attentions: leave that out"
        if type(self.ids) is not Tensor or self.ids.ndim != 2 or self.ids.is_floating_point():
            return "its trunk gets no [batch, tokens] ids"
        if not self.ids.numel():
            return "the batch is empty"
        for name, value in self.per_token.items():
            if not self._has_an_entry_per_token(name, value):
                return f"its {name} is not one entry for each token"
        if any(getattr(value, "requires_grad", False) for value in self.media.values()):
            return "an input needs a gradient for each row"
        if self.media and not (hasattr(self.model, "get_decoder") and list(special_ids(self.model, _PLACEHOLDER))):
            return f"the call has {next(iter(self.media))}"
        return None

    def _has_an_entry_per_token(self, name: str, value: object) -> bool:
        if type(value) is not Tensor or value.requires_grad:
            return False
        rows, width = self.ids.shape
        if name == "position_ids":  # one row may serve all, and multimodal RoPE adds a dimension in front
            return value.ndim in (2, 3) and value.shape[-2:] in ((1, width), (rows, width))
        return value.shape == (rows, width)

    def packed_rows(self) -> PackedRows | None:
        """The sequences within its rows, if it has positions and no mask. Then this waits for the device."""
        positions: Any = self.per_token.get("position_ids")
        is_batch = type(self.ids) is Tensor and self.ids.ndim == 2 and self.ids.numel() > 0
        has_positions = is_batch and self._has_an_entry_per_token("position_ids", positions)
        if "attention_mask" in self.per_token or not has_positions:
            return None
        return packed_rows(self.ids, positions if positions.ndim == 2 else positions[0], self.bounds)

    def reads_padding(self, labels: object) -> bool:
        """Whether a loss on `labels`, shifted or not, may read an output at padding. This waits for the device."""
        mask = self.per_token.get("attention_mask")
        if labels is None or mask is None:
            return False
        if not isinstance(labels, Tensor) or labels.shape != mask.shape:
            return True
        is_scored = labels.to(mask.device) != _IGNORED_LABEL
        return bool(((is_scored | nn.functional.pad(is_scored[:, 1:], (0, 1))) & (mask == 0)).any())

    def why_not_packed(self) -> str | None:
        if others := [*self.media, *(name for name in self.per_token if name.endswith("type_ids"))]:
            return f"the call has {others[0]}"
        if "position_ids" in self.per_token and self.per_token["position_ids"].ndim == 3:
            return "its positions have several dimensions"
        return "the call returns a cache: pass use_cache=False" if self.is_on("use_cache") else None

    def tree(
        self, *, packs: bool, packs_left_padding: bool = False, at_decoder: dict[str, Any] | None = None
    ) -> tuple[Tree, bool]:
        """Returns the tree, and whether the packed form can run it. This waits for the device, once.

        Args:
            packs: Whether the packed form is wanted. It needs rows without gaps in their mask or their positions.
            packs_left_padding: Whether the packed form may drop padding on the left.
            at_decoder: With images, the decoder's inputs, which then tell tokens apart.
        """
        ids, columns = self.ids, torch.arange(self.ids.shape[1], device=self.ids.device)
        inputs = {name: value.to(ids.device) for name, value in self.per_token.items()}
        mask = inputs.pop("attention_mask", torch.ones_like(ids))
        positions = inputs.pop("position_ids", columns[None])
        token_types = list(inputs.values())
        starts, ends = (mask != 0).max(1).indices, _end_of(mask != 0)
        is_inside = (columns >= starts[:, None]) & (columns < ends[:, None])
        parts = [ids, mask, *(positions if positions.ndim == 3 else [positions]), *token_types]
        if at_decoder is not None:
            parts.append(self._embedding_keys(at_decoder["inputs_embeds"]))
            if (found := at_decoder.get("position_ids")) is not None:  # a video's depend on its frame rate
                parts += found.double().view(torch.long).reshape(-1, *found.shape[-2:])
        keys = torch.stack([part.to(ids.device, torch.long).expand_as(ids) for part in parts], -1)  # [B, W, K]

        is_packed = torch.zeros((), dtype=torch.bool, device=ids.device)
        if packs:  # otherwise the padding on the left may reach a recurrent state, and counts as tokens
            positions = keys[..., 2]
            skips = (positions.diff() != 1) & is_inside[:, 1:] & is_inside[:, :-1]
            is_packed = (mask == is_inside).all() & ~skips.any()
            if not packs_left_padding:
                is_packed &= (starts == 0).all()
            # LongRoPE and dynamic RoPE scale by the batch's last position, so one token of padding stays to carry it.
            last = positions.where(columns >= ends[:, None], -1).amax(1).max(0)
            is_lost = is_packed & (last.values > positions.where(is_inside, -1).max())
            ends = ends + is_lost * (torch.arange(len(ids), device=ids.device) == last.indices)

        starts = starts * is_packed  # each row moves left by so much
        keys = keys.gather(1, (columns + starts[:, None]).clamp(max=len(columns) - 1)[..., None].expand_as(keys))
        found = overlaps(keys, ends - starts, self._indivisible(token_types, is_inside))
        *on_host, may_pack = torch.cat([found.flatten(), is_packed[None]]).tolist()
        return Tree(found, on_host, len(columns), starts), bool(may_pack)

    def _embedding_keys(self, embeds: Tensor) -> Tensor:
        """`[B, W]`: a digest of each embedding, which differs by row where an image's tokens are blank.

        A projector that starts at zero makes all images look alike, though each gives it its own gradient.
        """
        digests = _digests(embeds).to(self.ids.device)
        is_blank = self._is_placeholder() & ((digests == digests.roll(1, 1)) | (digests == 0))
        return digests + is_blank * torch.arange(len(digests), device=digests.device)[:, None]

    def _is_placeholder(self) -> Tensor:
        return torch.stack([self.ids == token for token in special_ids(self.model, _PLACEHOLDER)]).any(0)

    def _indivisible(self, types: list[Tensor], is_inside: Tensor) -> Tensor | None:
        """`[B]`: where the tokens that may look ahead end. Those are an image's, and any of a type but a row's last."""
        marks = [self._is_placeholder()] if self.media else []
        marks += [nn.functional.pad((each[:, 1:] != each[:, :-1]) & is_inside[:, 1:], (0, 1)) for each in types]
        return _end_of(torch.stack(marks).any(0) & is_inside) if marks else None

    def why_not_by_embeddings(self, decoder_inputs: dict[str, Any]) -> str | None:
        """Why the decoder's embeddings and positions are not enough to tell its tokens apart, if they are not."""
        inputs = {name: each for name, each in decoder_inputs.items() if not isinstance(each, (int, float, type(None)))}
        if getattr(inputs.pop("inputs_embeds", None), "shape", ())[:2] != self.ids.shape:
            return "its decoder does not get one embedding for each token"
        positions = inputs.get("position_ids")
        if positions is not None and positions.shape[-2:] not in (self.ids.shape, (1, self.ids.shape[1])):
            return "its decoder does not get a position for each token"
        others = [name for name in inputs if not _FOLLOWS_THE_EMBEDDINGS.fullmatch(name) and name not in self.per_token]
        return f"its decoder takes {others[0]}" if others else None


def _end_of(marks: Tensor) -> Tensor:
    """`[B]`: the column after each row's last mark."""
    return (marks * torch.arange(1, marks.shape[1] + 1, device=marks.device)).amax(1)


def _digests(embeds: Tensor) -> Tensor:
    """`[B, W]`: 64 bits for each embedding. Two that differ get the same with a chance below 2**-47."""
    words = embeds.detach().flatten(2).contiguous().view(torch.int16)
    generator = torch.Generator(embeds.device).manual_seed(0)
    weights = torch.randint(-(2**63), 2**63 - 1, words.shape[2:], generator=generator, device=embeds.device)
    return torch.stack([(row * weights).sum(1) for row in words])
