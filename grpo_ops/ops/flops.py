"""Lets `torch.utils.flop_counter.FlopCounterMode` count the products that the sweeps really ran.

`register_flop_formula` cannot serve: its module imports Triton, and a counter copies the registry when it is built.
So the formulas are handed to each active counter just before an op runs.
"""

from typing import Any

import torch
from torch import Tensor

from grpo_ops._torch_internals import active_flop_registries, is_fake
from grpo_ops.kernels.phases import tally
from grpo_ops.ops.arguments import HeadArgs, split_head


def teach_flop_counters() -> None:
    for registry in active_flop_registries():
        registry.setdefault(torch.ops.grpo_ops.sweep, _sweep)
        registry.setdefault(torch.ops.grpo_ops.sweep_backward, _sweep_with_gradients)
        registry.setdefault(torch.ops.grpo_ops.loss_sweep, _sweep_with_gradients)


def _sweep(*arguments: Any, out_val: Any) -> int:
    return _count(split_head(arguments)[0], [arguments[-1], False, False, False])


def _sweep_with_gradients(*arguments: Any, out_val: Any) -> int:
    return _count(split_head(arguments)[0], arguments[-1])


def _count(head: HeadArgs, wanted: list[bool]) -> int:
    """A counter asks straight after the op, on the op's thread. Tensors without data count as a dense batch."""
    if not (head.hidden.is_meta or is_fake(head.hidden)):
        return tally.flops
    depths = head.hidden.shape[1], head.weight.shape[1], 1, _adapter_rank(head.adapter)
    depth = depths[0] + sum(size for size, want in zip(depths, wanted, strict=True) if want)
    return 2 * head.hidden.shape[0] * head.weight.shape[0] * depth


def _adapter_rank(adapter: Tensor | None) -> int:
    return 0 if adapter is None else adapter.shape[1]
