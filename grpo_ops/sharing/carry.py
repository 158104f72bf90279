"""Carries a prefix's keys and values from one packed pass to the next, so that the prefix need not run in each.

Sharing within a pass ends where memory does: with room for one row, nothing is shared. But all that a completion needs
of its prompt is each attention layer's keys and values, and all that it gives back is their gradient:

    with no_grad():  model(prompt)        # KEEP: each layer's keys and values are kept
    for each part of the group:           # SCORE: they attend to the kept tensors,
        loss(model(completions)).backward()    # whose gradients are summed in fp32
    (0 * model(prompt)).backward()        # REPAY: the sums enter the prompt's keys and values

Carried pieces stack, as a system prompt, a task and an episode's early turns do. Together they are one path from the
root of the tree. Every pass still gets its whole rows, so one that cannot run packed is right without them.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._torch_internals import without_dynamo
from grpo_ops.sharing.running import CannotShare

_Slot = tuple[nn.Module, str]  # an attention layer, and "key" or "value"


@dataclass
class Piece:
    """A run of a prefix's tokens, which ends at position `end`. Its tensors are `[1, heads, tokens, size]`."""

    end: int
    kept: dict[_Slot, Tensor] = field(default_factory=dict)
    owed: dict[_Slot, Tensor] = field(default_factory=dict)  # the gradients of `kept`, so far


@dataclass(frozen=True)
class Carry:
    """What one pass attends to besides its own tokens, and whether those are a piece that it keeps or repays."""

    path: tuple[Piece, ...] = ()
    keeps: Piece | None = None
    repays: Piece | None = None

    @property
    def length(self) -> int:
        """How many of each row's first tokens are carried, and do not run."""
        return self.path[-1].end if self.path else 0

    @without_dynamo
    def joined(self, layer: nn.Module, name: str, own: Tensor) -> Tensor:
        """A layer's keys or values for the whole path, given those of the pass's own tokens."""
        slot = layer, name
        if self.keeps is not None:
            if slot in self.keeps.kept:
                raise CannotShare("an attention layer runs twice in a pass")
            self.keeps.kept[slot] = own.clone()  # it may be a view of the queries too
        if self.repays is not None:
            own = _Repaid.apply(own, self.repays, slot)
        return _WithKept.apply(own, self.path, slot) if self.path else own


class _WithKept(torch.autograd.Function):
    """Puts the kept tensors before a pass's own, and adds their share of the gradient to what they are owed."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, path: tuple[Piece, ...], slot: _Slot) -> Tensor:
        ctx.path, ctx.slot = path, slot
        return torch.cat([*(piece.kept[slot] for piece in path), own], dim=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        *parts, own = gradient.tensor_split([piece.end for piece in ctx.path], dim=2)
        for piece, part in zip(ctx.path, parts, strict=True):
            if ctx.slot in piece.owed:
                piece.owed[ctx.slot] += part
            else:
                piece.owed[ctx.slot] = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
        return own, None, None


class _Repaid(torch.autograd.Function):
    """Passes a piece's keys or values on, and adds what they are owed to their gradient."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, piece: Piece, slot: _Slot) -> Tensor:
        ctx.piece, ctx.slot = piece, slot
        return own.view_as(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        owed = ctx.piece.owed.pop(ctx.slot, None)
        return gradient if owed is None else owed.add_(gradient).to(gradient.dtype), None, None
