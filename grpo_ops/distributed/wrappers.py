"""Recognises what DDP, FSDP, ZeRO and DTensor do to a model, and keeps a head's parameters usable under them.

Deferred logits read the head's weight after the model's forward pass has returned. By then FSDP may have freed the
gathered weight's memory, so `hold` copies it first. These wrappers also run collectives whenever a module runs, so a
pass that only one rank makes would hang the others: `is_sharded` and `sharding_groups` tell callers of that.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_ops import _torch_internals as internals
from grpo_ops.distributed import deepspeed

# Autograd functions that wrap a model's outputs only to learn when the backward pass starts.
PASS_THROUGH_NODES = {internals.DDP_OUTPUT_NODE, *deepspeed.HOOK_NODES}


class Held(NamedTuple):
    """A head's parameter, in a form that stays valid for as long as the logits need it."""

    values: Tensor
    master: Tensor | None = None  # the shard that the optimizer updates in its place
    has_unknown_master: bool = False  # if so, any optimizer's step may have changed the parameter


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    return internals.local_tensor(tensor) if is_dtensor(tensor) else tensor


def dtensors_of(head: nn.Module) -> list[Tensor]:
    return [parameter for parameter in head.parameters() if is_dtensor(parameter)]


def as_dtensor(tensor: Any, dtensors: Sequence[Tensor]) -> Any:
    """Returns the DTensor of which `tensor` is the local shard, or else `tensor`.

    Without gradients, transformers hands a parallel head its own shards as ordinary tensors.
    """
    if internals.is_plain(tensor) and not torch.is_grad_enabled():
        for parameter in dtensors:
            if internals.share_memory(local_part(parameter), tensor) and local_part(parameter).shape == tensor.shape:
                return parameter
    return tensor


@internals.without_dynamo
def unplaced(logits: Any) -> Any:
    """Returns the deferred logits within a `dtensor.PlacedLogits`, and anything else as it is."""
    return getattr(logits, "whole", logits) if is_dtensor(logits) else logits


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns `model` without the wrappers of DDP, FSDP, DeepSpeed or `torch.compile`."""
    children = list(model.named_children())
    return unwrapped(children[0][1]) if len(children) == 1 and children[0][0] in internals.WRAPPED_MODULES else model


def is_sharded(model: nn.Module) -> bool:
    """Whether running the model takes collectives, so that no rank may run it more often than another."""
    return is_distributed() and any(is_dtensor(each) or is_gathered(each) for each in model.parameters())


def sharding_groups(module: nn.Module) -> list["torch.distributed.ProcessGroup"]:
    """Returns the groups over which `module` gathers its weights. All of their ranks must run it equally often."""
    if not is_distributed():
        return []
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    # FSDP2 prefetches in the order of earlier passes, so even weights that it now holds gathered count.
    shards = {id(gathered): shard for gathered, shard, _ in internals.fsdp_gathered_parameters()}
    parameters: list[Any] = [shards.get(id(each), each) for each in module.parameters()]
    layouts = dict.fromkeys((each.device_mesh, each.placements) for each in parameters if is_dtensor(each))
    groups = [mesh.get_group(at) for mesh, ways in layouts for at, way in enumerate(ways) if not way.is_replicate()]
    groups += [each.ds_process_group for each in parameters if deepspeed.is_partitioned(each)]
    units = FullyShardedDataParallel.fsdp_modules(module)
    groups += [each.process_group for each in units if each.sharding_strategy is not ShardingStrategy.NO_SHARD]
    return list(dict.fromkeys(groups))


def holds_units(module: nn.Module) -> bool:
    """Whether it or a module within it gathers weights for itself, as an FSDP unit and any layer under ZeRO 3 do."""
    if not is_distributed():
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return any(
        isinstance(each, (FSDPModule, FullyShardedDataParallel))
        or any(map(deepspeed.is_partitioned, each.parameters(recurse=False)))
        for each in module.modules()
    )


def on_any_rank(groups: Sequence["torch.distributed.ProcessGroup"], device: torch.device, *flags: bool) -> list[bool]:
    """Whether each flag is set here, or on another rank of the mesh that these groups span."""
    if not groups:
        return list(flags)
    found = torch.tensor(flags, dtype=torch.int32, device=device)
    for group in groups:
        torch.distributed.all_reduce(found, torch.distributed.ReduceOp.MAX, group)
    return [bool(each) for each in found.tolist()]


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
    # ZeRO stage 3 only drops its reference to the gathered memory, so an alias keeps that alive.
    return Held(parameter, has_unknown_master=deepspeed.trains_a_copy(whole))


def is_gathered(parameter: Tensor) -> bool:
    """Whether a wrapper gathers this parameter only for the forward pass, so that its module cannot run later."""
    if deepspeed.is_partitioned(parameter) or internals.is_flat_parameter(internals.base_of(parameter)):
        return True
    return is_distributed() and any(parameter is found for found, _, _ in internals.fsdp_gathered_parameters())
