"""One rule for each torch operation that logits can go through without being materialised."""

from grpo_ops.passes.rules import elementwise, reductions, views, writes
from grpo_ops.passes.rules.registry import apply_rule, follows_autocast, has_rule, writes_in_place

__all__ = [
    "apply_rule",
    "elementwise",
    "follows_autocast",
    "has_rule",
    "reductions",
    "views",
    "writes",
    "writes_in_place",
]
