"""The call that `map_rows` makes. On ordinary tensors it runs the engine, and on deferred logits it is a consumer."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.chunked import USER_COPIES
from grpo_ops.logits.passes.graph import Role
from grpo_ops.logits.recorder import Logits
from grpo_ops.logits.rules.registry import Call, rule
from grpo_ops.ops.mapping.definition import RowMap
from grpo_ops.ops.mapping.run import run_row_map
from grpo_ops.ops.mapping.user_code import UserFunction


def map_rows(logits: Any, function: UserFunction, mask: Tensor | None, reduction: str, *others: Any) -> Tensor:
    if has_torch_function(rows := (logits, *others)):
        return handle_torch_function(map_rows, rows, logits, function, mask, reduction, *others)
    return run_row_map(_of_ordinary(len(rows)), mask, reduction, *rows, function)


@functools.cache
def _of_ordinary(count: int) -> RowMap:
    return RowMap("map_rows", (), _call_last, count, frozenset(range(count + 1)), frozenset(), USER_COPIES, "")


def _call_last(inputs: Sequence[Any]) -> Tensor:
    return inputs[-1](*inputs[:-1])


@rule(map_rows)
def _record(call: Call, logits: Any, function: UserFunction, mask: Tensor | None, reduction: str, *others: Any) -> Any:
    first, *rest = (Role.LOGITS if isinstance(each, Logits) else Role.ROW for each in (logits, *others))
    roles = first, Role.SHARED, Role.ROW, Role.SHARED, *rest
    return call.recorder.consume(steps.map_rows, logits, function, mask, reduction, *others, roles=roles)
