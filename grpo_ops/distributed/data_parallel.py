"""The data-parallel ranks of a step: finds them, moves Python values between them, and times their reduction.

A rank that raises while the others enter a collective leaves them hanging. So checks run within `failing_together`:

    with ranks.failing_together():
        check(arguments)    # if this raises on one rank, it raises on all
"""

import contextlib
import io
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from grpo_ops._torch_internals import fsdp_process_groups, is_replicated_in_place
from grpo_ops.distributed import deepspeed
from grpo_ops.distributed.wrappers import is_distributed

Value = TypeVar("Value")
_PASSED_ON = ValueError, TypeError, IndexError  # other ranks raise these as they are, and the rest as RuntimeError


class Ranks:
    """The ranks of `group`, or with None this process alone. All of them must call each method."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group if group is not None and group.size() > 1 else None
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())

    @property
    def device(self) -> torch.device:
        """Where their collectives take tensors: on the CPU if they can."""
        if self.group is None or "cpu:" in dist.get_backend_config(self.group):
            return torch.device("cpu")
        return torch.device(str(torch.accelerator.current_accelerator()), torch.accelerator.current_device_index())

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, self.group)
        return values

    def exchange(self, parcels: Sequence[Value], device: torch.device) -> list[Value]:
        """Sends each rank its parcel, and returns those for this one, with the others' tensors on `device`.

        A tensor is sent with its whole storage, so copy views first.
        """
        if self.group is None:
            return list(parcels)
        outgoing, sizes = io.BytesIO(), []
        for rank, parcel in enumerate(parcels):
            torch.save(None if rank == self.rank else parcel, file := io.BytesIO())
            sizes.append(outgoing.write(file.getbuffer()))
        incoming_sizes = [each[self.rank] for each in self.gather(sizes)]
        sent = torch.frombuffer(outgoing.getbuffer(), dtype=torch.uint8).to(self.device)
        received = sent.new_empty(sum(incoming_sizes))
        dist.all_to_all_single(received, sent, incoming_sizes, sizes, self.group)
        found = []
        for part in received.split(incoming_sizes):
            torch.frombuffer(data := bytearray(len(part)), dtype=torch.uint8).copy_(part)
            found.append(torch.load(io.BytesIO(data), map_location=device, weights_only=False))
        found[self.rank] = parcels[self.rank]
        return found

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. The block must have no collective of its own."""
        try:
            yield
        except Exception as error:
            self.gather((next((kind for kind in _PASSED_ON if isinstance(error, kind)), RuntimeError), str(error)))
            raise
        failures: list[Any] = self.gather(None)
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise failure[0](f"On rank {rank}: {failure[1]}")


def ranks_of(model: nn.Module, group: "dist.ProcessGroup | None", *, trains: bool) -> Ranks:
    """The ranks of `group`, which must suit the model's wrapper, or by default those of the wrapper."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is a {type(group).__name__}; expected a torch.distributed.ProcessGroup or None")
    groups = [each for each in _reducing_groups(model) if each.size() > 1]
    size = math.prod(each.size() for each in groups)
    if group is None and len(groups) > 1 and size < dist.get_world_size():
        raise ValueError("group is None; expected the data-parallel ranks, which no one group of the wrapper holds")
    if group is None:
        return Ranks(dist.group.WORLD if len(groups) > 1 else next(iter(groups), None))
    if trains and not groups and group.size() > 1:
        raise ValueError(
            f"group has {group.size()} ranks, and nothing reduces this {type(model).__name__}'s gradients over them; "
            "expected the model as DDP, FSDP or DeepSpeed has wrapped it"
        )
    if groups and group.size() != size:
        raise ValueError(f"group has {group.size()} ranks; expected the {size} of the model's wrapper")
    return Ranks(group)


def _reducing_groups(model: nn.Module) -> Sequence["dist.ProcessGroup"]:
    """The groups of the outermost wrapper. It averages gradients over the mesh that they span."""
    if not is_distributed():
        return []
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return [module.process_group]
        if deepspeed.is_engine(module):
            return [module.seq_data_parallel_group]  # type: ignore[list-item]
        if groups := fsdp_process_groups(module):
            return groups
        if is_replicated_in_place(module):
            raise ValueError("model is under torch's composable `replicate`; expected DistributedDataParallel or FSDP")
    parameters: Iterator[Any] = model.parameters()
    return [each.ds_process_group for each in parameters if deepspeed.is_partitioned(each)][:1]


def reduces_once(model: nn.Module) -> bool:
    """Whether the ranks meet only in a step's last pass."""
    return any(isinstance(each, DistributedDataParallel) for each in model.modules())


@contextlib.contextmanager
def accumulating(model: nn.Module) -> Iterator[None]:
    """For each pass of a step but the last: DDP does not reduce its gradients, and DeepSpeed does not end the step.

    FSDP reduces in every pass, since it would otherwise hold whole gradients. So does DDP with `static_graph`, which
    fails if its first pass does not.
    """
    with contextlib.ExitStack() as stack:
        for module in model.modules() if is_distributed() else ():
            if isinstance(module, DistributedDataParallel) and not module.static_graph:
                stack.enter_context(module.no_sync())
            elif deepspeed.is_engine(module):
                stack.enter_context(deepspeed.before_the_boundary(module))
                stack.enter_context(without_accelerate_s_sync())  # or `accelerator.backward` would step the optimiser
        yield


@contextlib.contextmanager
def without_accelerate_s_sync() -> Iterator[None]:
    """Turns `accelerator.sync_gradients` off for a while, if accelerate is in use."""
    if (module := sys.modules.get("accelerate.state")) is None:
        yield
        return
    state = module.GradientState()
    earlier, state.sync_gradients = state.sync_gradients, False
    try:
        yield
    finally:
        state.sync_gradients = earlier
