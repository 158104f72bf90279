"""Sorting rows and drawing from them, as top-p and min-p samplers do."""

from typing import Any

import torch

from grpo_ops.passes import steps
from grpo_ops.passes.recorder import Unsupported
from grpo_ops.passes.rules.registry import Call, require_rows, rule


@rule("sort", "argsort")
def _sort(call: Call, logits: Any, dim: Any = -1, descending: Any = False, *, stable: Any = False) -> Any:
    if not require_rows(logits).is_last(dim):
        raise Unsupported("it sorts across rows")
    order = call.recorder.rowwise(steps.argsort, logits, bool(descending), bool(stable))
    if call.name == "argsort":
        return order
    return torch.return_types.sort((call.recorder.rowwise(torch.gather, logits, -1, order), order))  # type: ignore[arg-type]


@rule("multinomial")
def _multinomial(call: Call, weights: Any, num_samples: Any, replacement: Any = False, *, generator: Any = None) -> Any:
    if require_rows(weights).ndim > 2 or not call.recorder.runs_at_once:
        raise Unsupported("it draws from more than two dimensions, or within a compiled graph")
    arguments = steps.positional(torch.multinomial, (weights, num_samples, replacement), {"generator": generator})
    return call.recorder.consume(*arguments, dtype=torch.int64, width=num_samples)
