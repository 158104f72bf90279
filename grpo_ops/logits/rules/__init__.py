"""One rule for each torch function that logits can go through without being materialised.

A rule takes a `Call`, and then the torch function's own arguments with a `Logits` in place of each deferred tensor. It
records a step and returns a new `Logits`, or computes a consumer and returns tensors. If it does not apply, it raises
`Unsupported` with a reason, and the call runs on real logits. That call also raises torch's own error for bad
arguments, so a rule never has to.

    @rule("cumsum", autocast=True)  # torch.cumsum and Tensor.cumsum
    def _cumsum(call: Call, logits: Logits, dim: object) -> Logits:
        if not require_rows(logits).is_last(dim):
            raise Unsupported("it sums across rows")
        return call.recorder.rowwise(torch.cumsum, logits, -1)

Logits "have rows" while their last dimension is the vocabulary, which `logits.mT` for one has moved. Importing the
modules here registers their rules. A function without a rule gets a second chance in decomposition.py.
"""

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
