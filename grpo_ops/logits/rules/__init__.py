"""One rule for each torch operation that logits can go through without being materialised."""

from grpo_ops.logits.rules import elementwise, reductions, views, writes
from grpo_ops.logits.rules.decomposition import record_call
from grpo_ops.logits.rules.registry import follows_autocast, has_rule, writes_in_place

__all__ = [
    "elementwise",
    "follows_autocast",
    "has_rule",
    "record_call",
    "reductions",
    "views",
    "writes",
    "writes_in_place",
]
