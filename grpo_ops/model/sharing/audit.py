"""Now and then compares one real row with its plain forward pass, for what the probe's short rows cannot show."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from grpo_ops.distributed.wrappers import is_distributed
from grpo_ops.model.sharing.body import Body
from grpo_ops.model.sharing.call import ModelCall, name_of_ids, text_config
from grpo_ops.model.sharing.probe import Verdict
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.sharing.tree import Tree
from grpo_ops.model.sharing.trial import readout, token_errors, traceless

_EVERY, _GROWTH = 256, 1.25  # calls; and how much longer a row must be than any before it
_PARTS, _SHORTEST_PART = 8, 8  # a fault may begin late in the row, as where a window ends


def is_due(verdict: Verdict, call: ModelCall, tree: Tree) -> bool:
    """Never where a forward pass takes collectives, as a mixture of experts' may."""
    if verdict.is_sharded or (verdict.routes and is_distributed()) or call.media:
        return False
    if isinstance(call.inputs.get("logits_to_keep"), Tensor):
        return False
    verdict.calls_since_audit += 1
    return (
        verdict.calls_since_audit >= _EVERY or max(end for _, end in tree.segments) > _GROWTH * verdict.audited_length
    )


class Audit:
    """Of the longest row, which runs plainly now, while the batch's activations do not take memory yet."""

    def __init__(self, body: Body, forward: Callable[..., Any], verdict: Verdict, call: ModelCall, tree: Tree) -> None:
        at = max(range(len(tree.rows)), key=lambda at: tree.segments[at][::-1])
        self._verdict, self._tree, self._row, self._length = verdict, tree, tree.rows[at], tree.segments[at][1]
        row = slice(self._row, self._row + 1)
        inputs = call.inputs | {name: each[..., row, :] for name, each in call.per_token.items() if each.shape[-2] > 1}
        if inputs.get("output_router_logits") or getattr(text_config(body.model), "output_router_logits", False):
            inputs["output_router_logits"] = False
        inputs[name_of_ids(body.model)] = call.ids[row]
        with traceless(body, call.ids.device):
            self._expected = readout(forward(**inputs), 1)[0]

    def check(self, output: Any) -> None:
        verdict, tree = self._verdict, self._tree
        dropped = tree.width - len(self._expected)  # by logits_to_keep
        start = 0 if tree.starts is None else int(tree.starts[self._row])
        live = slice(max(start - dropped, 0), max(start + self._length - dropped, 0))
        errors = token_errors(readout(output, len(tree.rows))[self._row, live], self._expected[live])
        parts = errors.tensor_split(max(1, min(_PARTS, len(errors) // _SHORTEST_PART)))
        if self._expected[live].isnan().any() or not len(errors):
            return
        if (worst := max(float(part.median()) for part in parts)) > verdict.gross:
            raise CannotShare(f"a row of {self._length:,} tokens differed from its plain forward pass by {worst:.0%}")
        verdict.audited_length, verdict.calls_since_audit = max(verdict.audited_length, self._length), 0
