"""`completion_forward`, which runs a model on prompts and completions and returns the logits that predict the latter.

Trainers pad prompts on the left and completions on the right. Run like that, a row's results can depend on its padding,
through its positions or a recurrent state. So the rows are moved to the left (`layout.py`), run with deferred logits
and shared prefixes, and their outputs are moved back.

It also removes a trap of LoRA with reentrant checkpoints. Those give a block's adapters no gradient unless the block's
input needs one, and frozen embeddings give an input that does not. `gradients_through_checkpoints` makes it need one.
"""

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Collection, Iterator, MutableMapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops import _validation as validation
from grpo_ops._heads import head_or_tied
from grpo_ops._modes import autocast_dtype
from grpo_ops._nested import map_nested
from grpo_ops._settings import encode
from grpo_ops._torch_internals import module_parents
from grpo_ops.distributed.wrappers import unwrapped
from grpo_ops.kernels.attention.cuda import has_flash
from grpo_ops.logits.reporting import Reporter
from grpo_ops.model.compile import policy_within
from grpo_ops.model.interception import ForwardPass, intercepting
from grpo_ops.model.overrides import State, is_overridden, request_for, state_within
from grpo_ops.sharing.call import text_config
from grpo_ops.sharing.running import TURNED_OFF, record_outcome
from grpo_ops.sharing.sharer import PlannedTree, Sharer
from grpo_ops.sharing.trunk import base_model_of
from grpo_ops.step.layout import Layout

_EMBEDDINGS = (nn.Embedding, nn.Conv2d, nn.Conv3d)  # of tokens, and of image patches
# Each input that the caller must not pass on, and what to give instead.
_REFUSED_INPUTS = {
    "input_ids": "prompt_ids and completion_ids",
    "attention_mask": "prompt_attention_mask and completion_attention_mask",
    "past_key_values": "the whole prompt in prompt_ids",
}


def completion_forward(
    model: nn.Module,
    prompt_ids: Tensor,
    completion_ids: Tensor,
    *,
    prompt_attention_mask: Tensor | None = None,
    completion_attention_mask: Tensor | None = None,
    align: Collection[str | int] = (),
    **model_inputs: Any,
) -> Any:
    """Runs `model` on prompts and completions, each row as if it were alone. A prefix that rows share runs once.

    Args:
        model: A causal language model, compiled or not, or a module that holds one.
        prompt_ids: `[B, P]`, padded on either side.
        completion_ids: `[B, T]`.
        prompt_attention_mask: `[B, P]`, 0 on padding.
        completion_attention_mask: `[B, T]`, 0 on padding. Tokens that only the loss ignores stay 1: a gap warns.
        align: Other outputs to return as `[B, T, ...]`, like the logits: `["values"]`, or `["hidden_states"]`.
        model_inputs: Passed on. Those with an entry for each token move with their tokens.

    Returns:
        The model's output. Its `logits` are deferred and `[B, T, V]`: `logits[b, t]` predicts `completion_ids[b, t]`.
    """
    _check_ids(prompt_ids, completion_ids)
    check_inputs(model_inputs)
    check_token_types(model_inputs, prompt_ids, completion_ids)
    model_inputs.pop("logits_to_keep", None)  # deferred rows cost nothing, and the layout moves those that are wanted
    input_ids = torch.cat([prompt_ids, completion_ids], dim=1)
    layout = Layout.of(
        _mask_for("prompt_attention_mask", prompt_attention_mask, prompt_ids),
        _mask_for("completion_attention_mask", completion_attention_mask, completion_ids),
        ids=input_ids if shares_prefixes(model) else None,
    )
    if isinstance(align, str) or not isinstance(align, Collection):
        raise TypeError(f"align is {align!r}; expected a list of the outputs' names")
    if layout.closes_gap:
        warnings.warn(
            "grpo_ops: completion_attention_mask has a 0 before a 1 in a row, which takes that token out of the "
            "context of those after it. To leave tokens such as tool output out of the loss alone, keep them at 1 "
            "here, and set them to 0 in the `mask` of grpo_loss or selective_log_softmax. Pad on the right.",
            stacklevel=2,
        )
    return forward_in_layout(model, input_ids, layout, model_inputs, align)


def shares_prefixes(model: nn.Module) -> bool:
    state = state_within(model) if isinstance(model, nn.Module) else None
    return state is None or state.share_prefixes is not False


def forward_in_layout(
    model: nn.Module,
    input_ids: Tensor,
    layout: Layout,
    model_inputs: dict[str, Any],
    align: Collection[str | int] = (),
    **sharing_settings: Any,
) -> Any:
    """`completion_forward` without its checks, for `[B, P + T]` ids whose layout the caller has made.

    `sharing_settings` are further fields of the `SharingRequest`.
    """
    inner = policy_within(model)
    base, state = base_model_of(inner), state_within(inner)
    # PEFT's forward takes anything, so the signature that counts is that of the model within it.
    called = base if unwrapped(model) is inner else unwrapped(model)
    parameters = inspect.signature(type(called).forward).parameters
    takes_any = hasattr(base, "config") and any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    inputs = layout.inputs(input_ids, model_inputs)
    input_ids = inputs.pop("input_ids")
    if "use_cache" in parameters or takes_any:
        inputs.setdefault("use_cache", False)
    is_required = "attention_mask" in parameters and parameters["attention_mask"].default is inspect.Parameter.empty
    if ("attention_mask" in parameters or takes_any) and (is_required or _needs_mask(base, inputs, input_ids.device)):
        inputs["attention_mask"] = layout.attention_mask
    takes_only_keywords = [each.kind for each in parameters.values()][1:] == [inspect.Parameter.VAR_KEYWORD]
    by_name = "input_ids" in parameters or takes_only_keywords
    sharing = _sharing(base, state, layout, input_ids, inputs, sharing_settings)
    with _deferring(inner, state), gradients_through_checkpoints(base), sharing:
        output = model(input_ids=input_ids, **inputs) if by_name else model(input_ids, **inputs)
    return _aligned(SimpleNamespace(logits=output) if isinstance(output, Tensor) else output, layout, align)


def _check_ids(prompt_ids: Tensor, completion_ids: Tensor) -> None:
    validation.require_ids("prompt_ids", prompt_ids)
    validation.require_ids("completion_ids", completion_ids)
    if prompt_ids.ndim != 2 or prompt_ids.numel() == 0:
        raise ValueError(f"prompt_ids has shape {tuple(prompt_ids.shape)}; expected [B, P] with at least one token")
    if completion_ids.ndim != 2 or len(completion_ids) != len(prompt_ids):
        raise ValueError(f"completion_ids has shape {tuple(completion_ids.shape)}; expected [{len(prompt_ids)}, T]")
    if completion_ids.device != prompt_ids.device:
        raise ValueError(f"completion_ids is on {completion_ids.device}; expected {prompt_ids.device}, as prompt_ids")


def check_inputs(model_inputs: dict[str, Any]) -> None:
    for name, instead in _REFUSED_INPUTS.items():
        if model_inputs.pop(name, None) is not None:
            raise TypeError(f"{name} is given; expected {instead}")
    for name in ("cache", "cache_params"):  # transformers' other names for it, which a model may use for anything
        layers = getattr(model_inputs.get(name), "layers", ())
        if any(layer.get_seq_length() for layer in layers if hasattr(layer, "get_seq_length")):
            raise TypeError(f"{name} holds earlier tokens; expected {_REFUSED_INPUTS['past_key_values']}")


def check_token_types(model_inputs: dict[str, Any], prompt_ids: Tensor, completion_ids: Tensor) -> None:
    """Refuses types that are 0 on images too. Type 0 then marks a prefix that looks ahead, as the completion would."""
    types = model_inputs.get("token_type_ids")
    is_continued = isinstance(types, Tensor) and types.shape == prompt_ids.shape and completion_ids.numel() > 0
    if is_continued and model_inputs.get("pixel_values") is not None and not model_inputs["token_type_ids"].any():
        raise ValueError(
            "token_type_ids is 0 for the whole prompt, images included, so the completion's type is not known; "
            "expected [B, P + T], with 1 for the completion if type 0 attends in both directions"
        )


def _mask_for(name: str, mask: Tensor | None, ids: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    validation.require_tensor(name, mask)
    validation.require_shape(name, mask, ids.shape, "one entry per token")
    return mask.to(ids.device)


def _needs_mask(model: nn.Module, inputs: dict[str, Any], device: torch.device) -> bool:
    """Whether to pass the mask. Causal attention never sees padding on the right, and is fastest without one."""
    # Up to torch 2.13, grouped heads without a mask or flash fall to the math kernel, which builds all scores.
    if device.type == "cuda" and not has_flash(device, autocast_dtype(device) or getattr(model, "dtype", None)):
        return True
    config = text_config(model)
    # A router's balancing loss would count the padding. Other inputs may make attention look ahead, as images do.
    has_other_inputs = any(value is not None and value is not False for value in inputs.values())
    if has_other_inputs or getattr(config, "output_router_logits", False) or not getattr(config, "is_causal", True):
        return True
    return not any(vars(module).get("is_causal") for module in model.modules())


def _sharing(
    model: nn.Module, state: State | None, layout: Layout, ids: Tensor, inputs: dict[str, Any], settings: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    if not layout.shares:
        record_outcome(TURNED_OFF)
        return contextlib.nullcontext()
    planned = PlannedTree(layout.tree, ids, inputs.get("attention_mask"))
    return Sharer(replace(request_for(model, state, inputs), planned=planned, **settings)).installed()


def _deferring(model: nn.Module, state: State | None) -> contextlib.AbstractContextManager[None]:
    """Intercepts the head, unless the model is compiled and its own `forward` will do that."""
    head = head_or_tied(model)
    if head is None or (state is not None and any(map(is_overridden, model.modules()))):
        return contextlib.nullcontext()
    settings = (encode(None), Reporter()) if state is None else (state.options, state.policy)
    return intercepting(ForwardPass(model, head, *settings))


def logits_in(output: Any) -> Tensor:
    """The logits in a result of `forward_in_layout`."""
    return _field(output, _name_of_logits(output))


def _field(output: Any, name: str | int) -> Any:
    if type(output) in (tuple, list):
        return output[name] if isinstance(name, int) and -len(output) <= name < len(output) else None
    return output.get(name) if isinstance(output, MutableMapping) else getattr(output, str(name), None)


def _name_of_logits(output: Any) -> str | int:
    name: str | int | None = "logits"
    if type(output) in (tuple, list):
        name = next((at for at, each in enumerate(output) if getattr(each, "ndim", 0) == 3), None)
    if name is None or not isinstance(_field(output, name), Tensor):
        raise TypeError(f"model returned a {type(output).__name__}; expected the logits, or an output with `logits`")
    return name


def _aligned(output: Any, layout: Layout, others: Collection[str | int]) -> Any:
    """`output` with its logits, and the fields named in `others`, at the positions that predict the completions."""
    first, field = _name_of_logits(output), functools.partial(_field, output)
    if missing := [name for name in others if field(name) is None]:
        raise ValueError(f"align holds {missing}; expected names, or positions in a tuple, that the model's output has")
    fields = {name: map_nested(field(name), functools.partial(layout.completions, name=name)) for name in others}
    fields[first] = layout.completions(field(first), "logits")
    return _with_fields(output, fields)


def _with_fields(output: Any, fields: dict[Any, object]) -> Any:
    if hasattr(output, "_replace"):  # a named tuple
        return output._replace(**fields)
    if type(output) in (tuple, list):
        items = list(output)
        for at, value in fields.items():
            items[at] = value
        return type(output)(items)
    if isinstance(output, MutableMapping):
        for name, value in fields.items():
            output[name] = value  # transformers' outputs refuse `update`
        return output
    output = copy.copy(output)
    for name, value in fields.items():
        object.__setattr__(output, name, value)  # it may be a frozen dataclass
    return output


@contextlib.contextmanager
def gradients_through_checkpoints(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch.is_grad_enabled():
            for embedding in _frozen_embeddings_before_adapters(model):
                stack.enter_context(embedding.register_forward_hook(_require_grad))
        yield


def _frozen_embeddings_before_adapters(model: nn.Module) -> Iterator[nn.Module]:
    """Frozen embeddings in a checkpointed tower that trains. Backward need not run through a wholly frozen tower."""
    parents = module_parents(model)
    checkpointed = [module for module in parents if vars(module).get("gradient_checkpointing") and module.training]
    towers = {parent for module in checkpointed for parent in _lineage(module, parents)}
    if not towers:
        return
    for module in parents:
        if isinstance(module, _EMBEDDINGS) and not _trains(module):
            tower = next(parent for parent in _lineage(module, parents) if parent in towers)
            if _trains(tower):
                yield module


def _lineage(module: nn.Module | None, parents: dict[nn.Module, nn.Module | None]) -> Iterator[nn.Module]:
    """The module and its ancestors, up to the model."""
    while module is not None:
        yield module
        module = parents[module]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _require_grad(module: nn.Module, args: object, output: object) -> object:
    if isinstance(output, Tensor) and torch.is_grad_enabled() and not output.requires_grad:
        return output.detach().requires_grad_().clone()  # models write images into it, which a leaf forbids
    return output
