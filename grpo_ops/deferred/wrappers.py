"""What a sharding wrapper will do to a head's parameter between the head's forward and the use of its logits."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals


class Held(NamedTuple):
    """A parameter's values, for as long as the logits need them."""

    values: Tensor
    master: Tensor | None = None  # what the optimizer updates in its place
    has_unknown_master: bool = False  # then any optimizer's step may have changed it


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    return internals.local_tensor(tensor) if is_dtensor(tensor) else tensor


def hold(parameter: Tensor) -> Held:
    if not is_distributed():
        return Held(parameter)
    for gathered, master, reshards in internals.fsdp_gathered_parameters():
        if internals.share_memory(local_part(gathered), parameter):
            # Resharding frees the memory itself, under every alias, as soon as the forward pass returns.
            return Held(parameter.clone() if reshards else parameter, master)
    whole = internals.base_of(parameter)
    if internals.is_flat_parameter(whole):  # FSDP1 frees it in the same way
        return Held(parameter.clone(), has_unknown_master=whole.requires_grad)
    # ZeRO trains flat copies. Its third stage only lets go of the gathered memory, which an alias keeps alive.
    is_zero = hasattr(whole, "ds_id") or hasattr(whole, "_hp_mapping")
    return Held(parameter, has_unknown_master=is_zero and whole.requires_grad)


def is_gathered(parameter: Tensor) -> bool:
    """Whether a wrapper has gathered this for the forward pass, so that its module's code cannot be run later."""
    if hasattr(parameter, "ds_id") or internals.is_flat_parameter(internals.base_of(parameter)):
        return True
    return is_distributed() and any(parameter is found for found, _, _ in internals.fsdp_gathered_parameters())
