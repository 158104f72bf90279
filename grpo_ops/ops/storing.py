"""Chooses what a sweep stores for its backward pass, which then needs no GEMM to find the logits again."""

from typing import NamedTuple

from torch import Tensor

from grpo_ops.kernels.workspace import ALIGNMENT
from grpo_ops.ops import pending
from grpo_ops.ops.groups import HeadArgs
from grpo_ops.ops.sweep import Keeping, Swept, sweep


class Storing(NamedTuple):
    with_jacobian: bool = False
    most_rows: int = 0

    @classmethod
    def best_for(cls, head: HeadArgs, *, with_jacobian: bool) -> "Storing":
        """`with_jacobian` says that only the log-probs are expected to get a gradient."""
        if with_jacobian and set(head.trained) == {"hidden"} and not pending.entropy_had_gradient(head):
            return cls(with_jacobian=True)
        if (room := pending.room_for_rows(head)) == 0:
            return cls()
        width = len(head.weight) + -len(head.weight) % ALIGNMENT
        return cls(most_rows=room // max(1, width * head.accumulator.itemsize))

    def sweep(
        self,
        head: HeadArgs,
        tokens: Tensor | None,
        mask: Tensor | None,
        row_scale: Tensor | None,
        needed: Tensor | None,
        with_entropy: bool,
    ) -> Swept:
        keeping = Keeping(most_kept_rows=self.most_rows)
        swept = sweep(head, tokens, mask, row_scale, needed, with_entropy, self.with_jacobian, keeping)
        if self.most_rows:
            pending.note_kept_rows(swept.stored)
        return swept
