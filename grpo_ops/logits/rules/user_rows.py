"""The inner call of `grpo_ops.map_rows`, and its rule.

It goes through `__torch_function__` as torch's own functions do. So on deferred logits it is a consumer, and on
ordinary tensors it runs the user's function chunk by chunk itself.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.chunked import USER_COPIES
from grpo_ops.logits.passes.graph import Role
from grpo_ops.logits.recorder import Logits
from grpo_ops.logits.rules.registry import Call, row_roles, rule
from grpo_ops.ops.mapping.definition import RowMap
from grpo_ops.ops.mapping.run import run_row_map
from grpo_ops.ops.mapping.user_code import UserFunction


def map_rows(logits: Tensor, function: UserFunction, mask: Tensor | None, reduction: str, *others: Tensor) -> Tensor:
    rows = logits, *others
    if has_torch_function(rows):
        return handle_torch_function(map_rows, rows, logits, function, mask, reduction, *others)
    return run_row_map(_row_map_for(len(rows)), mask, reduction, *rows, function)


@functools.cache
def _row_map_for(count: int) -> RowMap:
    """The map over `count` ordinary tensors, which takes the user's function as its last input."""
    return RowMap("map_rows", (), _call_last, count, frozenset(range(count + 1)), frozenset(), USER_COPIES, "")


def _call_last(inputs: Sequence[Any]) -> Tensor:
    return inputs[-1](*inputs[:-1])


@rule(map_rows)
def _record(
    call: Call,
    logits: Logits | Tensor,
    function: UserFunction,
    mask: Tensor | None,
    reduction: str,
    *others: Logits | Tensor,
) -> Tensor:
    first, *rest = row_roles((logits, *others))
    roles = first, Role.SHARED, Role.ROW, Role.SHARED, *rest
    return call.recorder.consume(steps.map_rows, logits, function, mask, reduction, *others, roles=roles)
