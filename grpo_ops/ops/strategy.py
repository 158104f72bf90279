"""Chooses how a call gets its gradients, from its own arguments alone.

The gradient of a log-softmax needs the probabilities, and those are the `[N, V]` tensor that we do not want to store.
Computing them again costs a GEMM, so each strategy but the last holds something smaller until `backward`:

    strategy     holds                              GEMMs, forward and backward
    Jacobian     d logprobs / d hidden, [N, H]      2
    one pass     the gradients themselves, [V, H]   3, or 2 for a frozen head
    kept rows    the logits of at most H rows       3, or 2 for a frozen head, plus 1 for the other rows
    recompute    nothing                            4, or 3 for a frozen head
"""

from typing import NamedTuple

import torch
from torch import Tensor

from grpo_ops._torch_internals import saved_tensor_hooks
from grpo_ops.kernels.plan import room_for_kept, workspace_bytes
from grpo_ops.kernels.workspace import ALIGNMENT
from grpo_ops.ops.arguments import HeadArgs


class SweepStrategy(NamedTuple):
    """With nothing set, the backward pass computes the logits again."""

    with_jacobian: bool = False
    is_one_pass: bool = False
    kept_rows: int = 0  # at most


RECOMPUTE = SweepStrategy()
ONE_PASS = SweepStrategy(is_one_pass=True)


def choose_strategy(head: HeadArgs, *, trains_logprobs_alone: bool, knows_loss: bool = False) -> SweepStrategy:
    """The strategy with the fewest GEMMs that this call allows.

    Args:
        head: With the rows' hidden states, masked ones included.
        trains_logprobs_alone: Only the log-probs are expected to get a gradient, and not the entropy.
        knows_loss: The call computes the loss itself, and a row's gradient depends on that row alone.
    """
    if not head.trained:
        return RECOMPUTE
    if set(head.trained) == {"hidden"} and trains_logprobs_alone:
        return SweepStrategy(with_jacobian=True)
    if head.options.recompute:
        return RECOMPUTE
    if knows_loss and "weight" not in head.trained:
        return ONE_PASS
    if saved_tensor_hooks() is not None:  # a checkpoint would compute what is held twice, and offloading would move it
        return RECOMPUTE
    if not _can_keep_rows(head):
        return ONE_PASS if knows_loss else RECOMPUTE
    vocabulary, hidden_size = head.weight.shape
    rows = head.hidden.shape[:-1].numel()
    if knows_loss:  # whichever is smaller, [N, V] or [V, H]
        return SweepStrategy(kept_rows=hidden_size) if rows < hidden_size else ONE_PASS
    row_bytes = max(1, vocabulary + -vocabulary % ALIGNMENT) * head.accumulator.itemsize
    room = room_for_kept(workspace_bytes(head.options, head.hidden))
    return SweepStrategy(kept_rows=min(hidden_size, room // row_bytes))


def _can_keep_rows(head: HeadArgs) -> bool:
    """How many are kept depends on the data, which a traced graph cannot follow, nor ranks that split the head."""
    is_real = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in (head.hidden, head.weight))
    return is_real and not head.hidden.is_meta and head.shard is None and not torch.jit.is_tracing()
