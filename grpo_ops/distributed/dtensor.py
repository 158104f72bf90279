"""Supports a head whose weight is a DTensor, split over the vocabulary as `ColwiseParallel` splits it.

`local_head` turns the operands into this rank's ordinary tensors, on which the ops run. `PlacedLogits` then answers the
parallel style's output hook, which expects a DTensor and would gather all logits.

This module is imported only once a DTensor is met, since `torch.distributed.tensor` loads slowly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as Along

from grpo_ops import _torch_internals as internals
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._settings import encode
from grpo_ops._validation import FLOAT_DTYPES
from grpo_ops.distributed.shard import Shard


def local_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None, str]:
    """This rank's hidden states, weight and bias, as ordinary tensors whose gradients reach the DTensors.

    The fourth result is an encoded `Shard`, or "" if every rank holds the whole vocabulary.
    """
    if not isinstance(weight, DTensor):
        raise TypeError("weight is an ordinary tensor; expected a DTensor, since hidden or bias is one")
    mesh, placements = weight.device_mesh, weight.placements
    split = [number for number, placement in enumerate(placements) if not placement.is_replicate()]
    splits_rows = all(placements[number] == Along(0) and type(placements[number]) is Along for number in split)
    if len(split) > 1 or not splits_rows:
        raise ValueError(
            f"The head's weight is a DTensor placed as {placements}; expected Shard(0), the vocabulary, on at most one "
            "mesh dimension and Replicate() on the others, as ColwiseParallel places it"
        )
    if bias is not None and not (
        isinstance(bias, DTensor) and (bias.device_mesh, bias.placements) == (mesh, placements)
    ):
        given = f"placed as {bias.placements}" if isinstance(bias, DTensor) else "an ordinary tensor"
        raise ValueError(f"The head's bias is {given}; expected a DTensor placed as its weight is, {placements}")
    shard = Shard.of(mesh.get_group(split[0]), weight.shape[0]) if split and mesh.size(split[0]) > 1 else None
    local = weight.to_local()
    if shard is not None and len(local) != shard.width:
        raise ValueError(
            f"This rank holds {len(local)} of the {len(weight)} rows of the head's weight; expected {shard.width}, as "
            "distribute_tensor splits them"
        )
    if not internals.is_plain(local) or local.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"The head's weight is a DTensor of {type(local).__name__} in {local.dtype}; expected ordinary "
            "floating-point shards. Leave a tensor-parallel head out of quantisation."
        )
    bias = bias.to_local() if isinstance(bias, DTensor) else None
    return _replicated(hidden, weight, split), local, bias, encode(shard)


def _replicated(hidden: Tensor, weight: DTensor, split: list[int]) -> Tensor:
    if not isinstance(hidden, DTensor):
        return hidden
    others = [placement for number, placement in enumerate(hidden.placements) if number not in split]
    if hidden.device_mesh != weight.device_mesh or not all(placement.is_replicate() for placement in others):
        raise ValueError(
            f"The hidden states are placed as {hidden.placements} on {hidden.device_mesh}; expected them on the "
            f"head's {weight.device_mesh}, and replicated wherever its weight is"
        )
    local = hidden.redistribute(placements=[Replicate()] * len(hidden.placements)).to_local()
    return local if type(local) is Tensor else local.clone()  # waits for a gather that is still running


def require_same_hidden(hidden: Tensor, shard: Shard) -> None:
    """Raises unless all ranks hold the same hidden states.

    Outside its forward pass, a weight under FSDP2 is also `Shard(0)`. Only its ranks' different batches tell it apart.
    """
    size = hidden.detach().nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64)
    parts = torch.stack(shard.gather(torch.stack([size.new_full((), hidden.numel()), size])))
    if not torch.allclose(parts.amin(0), parts.amax(0), rtol=1e-6, atol=0):
        raise ValueError(
            f"weight is split over {shard.ranks} ranks that hold different hidden states, as under FSDP2; expected a "
            "tensor-parallel group with one batch. With FSDP2 use grpo_ops.compile(model), which runs the head inside "
            "the wrapper that gathers it."
        )


class PlacedLogits(DTensor):
    """Deferred logits that pose as a DTensor for a parallel style's output hook. `redistribute` moves no data."""

    whole: Tensor  # the deferred logits, over the whole vocabulary
    placements: tuple[Placement, ...] = ()  # this and the mesh replace properties that read a DTensor's spec
    device_mesh: Any = None

    @classmethod
    def of(cls, whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> "PlacedLogits":
        placed = internals.storageless_tensor(cls, whole, whole.device)
        placed.whole, placed.device_mesh, placed.placements = whole, mesh, tuple(placements)
        return placed

    @classmethod
    def product(cls, whole: Tensor, weight: Any) -> "PlacedLogits":
        """Places the logits as `linear` with this DTensor weight would."""
        placements = [Along(whole.ndim - 1) if part.is_shard() else part for part in weight.placements]
        return cls.of(whole, weight.device_mesh, placements)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **_: object) -> "PlacedLogits":
        columns = Along(-1), Along(self.ndim - 1)
        if not all(placement.is_replicate() or placement in columns for placement in placements):
            raise ValueError(
                f"The head's output is placed as {tuple(placements)}; expected Replicate() or Shard(-1), since every "
                "rank of a tensor-parallel group scores the same rows"
            )
        return self.of(self.whole, self.device_mesh, placements)

    def to_local(self, **_: object) -> Tensor:
        if any(part.is_shard() and self.device_mesh.size(dim) > 1 for dim, part in enumerate(self.placements)):
            raise ValueError(
                "The head returns each rank's own slice of the vocabulary, as ColwiseParallel() does by default, and a "
                "softmax over a slice is wrong; expected ColwiseParallel(output_layouts=Replicate()) or "
                "'colwise_gather_output'. Deferred logits are not gathered."
            )
        return self.whole

    def full_tensor(self, **_: object) -> Tensor:
        return self.whole

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first = next(leaf for leaf in nested_leaves((args, kwargs)) if isinstance(leaf, cls))
        args, kwargs = map_nested((args, kwargs or {}), lambda leaf: leaf.whole if isinstance(leaf, cls) else leaf)
        result = function(*args, **kwargs)
        if isinstance(result, type(first.whole)) and result.shape == first.whole.shape:
            return cls.of(result, first.device_mesh, first.placements)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.whole!r} placed as {self.placements}"
