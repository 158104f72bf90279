"""The route in plain PyTorch. It runs on any device, is tuned for CPU caches, and is the reference for the others."""

import math

import torch
from torch import Tensor

from grpo_ops.kernels.gemms import multiplies_into_fp32
from grpo_ops.kernels.head import Head
from grpo_ops.kernels.route import FP16_HEADROOM, Block, Keep, Route, Sums

_LOG2_E = math.log2(math.e)


class TorchRoute(Route):
    name = "torch"

    def operand_dtype(self, head: Head) -> torch.dtype:
        return head.dtype if multiplies_into_fp32(head.device, head.dtype) else head.accumulator

    def alignment(self, head: Head) -> int:
        return 1 if head.device.type == "cpu" else super().alignment(head)

    def tile_shape(self, head: Head) -> tuple[int, int]:
        return (1024, 2048) if head.device.type == "cpu" else (2048, 8192)

    def scratch_bytes(self, head: Head) -> int:
        return (2 if head.softcap is None else 3) * head.accumulator.itemsize

    def reduce(
        self, block: Block, products: Tensor, floor: Tensor | None, keep: Keep, out: Tensor | None, entropy: bool
    ) -> Sums:
        head = block.head
        logits = head.finish_(products if head.bias is None else products.add_(head.bias))
        if keep is Keep.LOGITS:
            assert out is not None
            out.copy_(logits)
        stored = out if keep is Keep.PROBABILITIES else None
        slope = None if stored is None else _slope(block, logits)
        logits = _without_targets_(block, logits)

        peak = logits.amax(1)
        if block.rows.hidden.dtype == torch.float16:
            peak = peak - FP16_HEADROOM
        shift = peak.clamp_(min=torch.finfo(peak.dtype).min) if floor is None else torch.maximum(peak, floor)
        exponents = _exponents_(logits, shift)
        in_place = stored is not None and stored.dtype == exponents.dtype
        powers = torch.exp2(exponents, out=stored if in_place else block.scratch("powers"))
        total = powers.sum(1)
        moment = exponents.mul_(powers).sum(1).div_(_LOG2_E) if entropy else torch.zeros_like(total)
        if slope is not None:
            powers.mul_(slope)
        if stored is not None and not in_place:
            stored.copy_(powers)
        return Sums(shift, total, moment)

    def differentiate(
        self, block: Block, logits: Tensor, shift: Tensor, constant: Tensor, linear: Tensor, out: Tensor
    ) -> None:
        slope = _slope(block, logits)
        exponents = _exponents_(_without_targets_(block, logits), shift)
        powers = torch.exp2(exponents, out=block.scratch("powers"))
        if slope is not None:
            powers.mul_(slope)
        torch.mul(exponents.mul_(linear[:, None] / _LOG2_E).add_(constant[:, None]), powers, out=out)


def _slope(block: Block, logits: Tensor) -> Tensor | None:
    return None if block.head.softcap is None else block.head.cap_slope(logits, out=block.scratch("slope"))


def _without_targets_(block: Block, logits: Tensor) -> Tensor:
    """Applies the row scale, and puts -inf at each row's target."""
    rows, head = block.rows, block.head
    if rows.row_scale is not None:
        logits.mul_(rows.row_scale[:, None])
    columns = (rows.targets - head.start)[:, None]
    inside = columns.clamp(0, head.width - 1)
    return logits.scatter_(1, inside, logits.gather(1, inside).masked_fill_(inside == columns, -math.inf))


def _exponents_(logits: Tensor, shift: Tensor) -> Tensor:
    """Turns z into (z - shift) * log2(e), in place, for exp2: that takes half the time of exp on a CPU."""
    exponents = logits.sub_(shift[:, None]).mul_(_LOG2_E)
    # Subnormal powers slow CPU GEMMs many times over, and -inf would turn the moment into NaN. Both become an
    # exponent whose power is exactly 0.
    smallest = math.log2(torch.finfo(logits.dtype).tiny)
    return torch.threshold_(exponents, smallest, 2 * smallest)
