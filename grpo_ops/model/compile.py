"""`compile` and `uncompile`, and the functions that find the language model within a user's wrappers.

`compile` traces nothing. It stores its settings on the model and overrides `forward` (see `overrides.py`), and the work
is done at each call. Only `trunk_backend` involves `torch.compile`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from grpo_ops import _torch_internals as internals
from grpo_ops._heads import find_head, head_or_tied
from grpo_ops._settings import encode
from grpo_ops.distributed.wrappers import unwrapped
from grpo_ops.kernels.options import KernelOptions, check_options
from grpo_ops.model import overrides
from grpo_ops.model.overrides import STATE, State
from grpo_ops.sharing.probe import require_sharing
from grpo_ops.sharing.trunk import base_model_of

Model = TypeVar("Model", bound=nn.Module)


def compile(
    model: Model,
    *,
    strict: bool = False,
    trunk_backend: str | Callable[..., Any] | None = None,
    options: KernelOptions | None = None,
    share_prefixes: bool | None = None,
) -> Model:
    """Makes `model` return `DeferredLogits`, in place. Its class, `state_dict` and `generate()` stay as they were.

    Calling it again only replaces the settings.

    Args:
        model: A module with `get_output_embeddings()` or an `lm_head`, or one that multiplies by its embeddings'
            weight; or a wrapper around one.
        strict: Raise, instead of warning, where logits would be built in full, and with `share_prefixes=True` where
            the model cannot share.
        trunk_backend: A `torch.compile` backend, such as `"inductor"`, for the decoder blocks.
        options: How the ops sweep the vocabulary.
        share_prefixes: Whether a prefix that rows share runs once, and padding not at all. By default that holds in
            `completion_forward` and the TRL drop-in, if the trunk has no custom code. With `True` you answer for such
            code, and it holds in every call, whose outputs at padding are then unspecified.
    """
    target = language_model(model)
    check_options(options)
    if not isinstance(strict, bool):
        raise TypeError(f"strict is a {type(strict).__name__}; expected a bool")
    if share_prefixes is not None and not isinstance(share_prefixes, bool):
        raise TypeError(f"share_prefixes is a {type(share_prefixes).__name__}; expected None or a bool")
    blocks = [] if trunk_backend is None else _decoder_blocks(target, trunk_backend)
    if share_prefixes and strict:
        require_sharing(base_model_of(target))

    if STATE not in vars(target):
        names = ["forward", "generate"] if hasattr(type(target), "generate") else ["forward"]
        overrides.install(target, State({name: vars(target).get(name) for name in names}))
    overrides.reinstall(target)
    state: State = vars(target)[STATE]
    state.enabled = True
    state.options = encode(options)
    state.policy.strict = strict
    state.share_prefixes = share_prefixes
    overrides.override_trunk(target, bool(share_prefixes))
    _restore_blocks(state)
    compiled_by_user = internals.compiled_among(blocks)
    state.compiled_blocks = [block for block in blocks if block not in compiled_by_user]
    for block in state.compiled_blocks:
        block.compile(backend=trunk_backend)
    return model


def uncompile(model: Model) -> Model:
    """Undoes `compile`, on `model` and on any model inside it."""
    _require_module(model)
    for module in model.modules():
        overrides.release_trunk(module)  # it outlives the model that was compiled, as after `merge_and_unload`
        if (state := vars(module).get(STATE)) is None:
            continue
        state.enabled = False
        _restore_blocks(state)
        overrides.remove(module)
    return model


def is_compiled(model: nn.Module) -> bool:
    return overrides.state_within(model) is not None


def policy_within(model: nn.Module) -> nn.Module:
    """The language model that gives `model`'s logits: itself, or one that it holds beside, say, a value head."""
    _require_module(model)
    inside = [] if find_head(unwrapped(model)) is not None else _outermost_with_heads(model)
    uncompiled = [each for each in inside if not is_compiled(each)]  # the others defer by themselves
    if len(uncompiled) > 1 and len(uncompiled) == len(inside):
        raise ValueError(
            f"model is a {type(model).__name__} that holds {len(inside)} language models; expected one, or "
            "grpo_ops.compile on the one that gives the logits"
        )
    if len(uncompiled) == 1:
        return uncompiled[0]
    return inside[0] if inside else language_model(model)


def _outermost_with_heads(module: nn.Module) -> list[nn.Module]:
    if find_head(module) is not None:
        return [module]
    return list(dict.fromkeys(found for child in module.children() for found in _outermost_with_heads(child)))


def language_model(model: nn.Module) -> nn.Module:
    """`model` without the wrappers of DDP, FSDP, DeepSpeed or `torch.compile`."""
    _require_module(model)
    model = unwrapped(model)
    if head_or_tied(model) is None:
        raise ValueError(
            f"model is a {type(model).__name__} with no head; expected get_output_embeddings() or lm_head to give "
            "the module that computes the logits"
        )
    return model


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def _decoder_blocks(model: nn.Module, backend: str | Callable[..., Any]) -> list[nn.Module]:
    """The members of the largest `ModuleList`."""
    if not callable(backend) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"trunk_backend is {backend!r}; expected a torch.compile backend such as 'inductor'")
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
    if not stacks:
        raise ValueError(f"trunk_backend is given, but {type(model).__name__} has no ModuleList of decoder blocks")
    return list(max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters())))


def _restore_blocks(state: State) -> None:
    for block in state.compiled_blocks:
        internals.undo_module_compile(block)
    state.compiled_blocks = []
