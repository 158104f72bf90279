"""Now and then compares real rows with their plain forward pass, for what the probe's short rows cannot show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops.distributed.wrappers import is_distributed
from grpo_ops.model.sharing.body import Body, implementations_of
from grpo_ops.model.sharing.call import ModelCall, name_of_ids
from grpo_ops.model.sharing.probe import Verdict
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.sharing.tree import Tree
from grpo_ops.model.sharing.trial import readout, token_errors, traceless

_EVERY, _GROWTH = 256, 1.25  # calls; and how much longer a row, or the packed row, must be than any before it
_PARTS, _SHORTEST_PART = 8, 8  # a fault may begin late in the row, as where a window ends


def is_due(verdict: Verdict, call: ModelCall, tree: Tree) -> bool:
    """Never where a forward pass takes collectives, as a mixture of experts' may."""
    if verdict.is_sharded or (verdict.routes and is_distributed()) or call.media:
        return False
    if isinstance(call.inputs.get("logits_to_keep"), Tensor):
        return False
    verdict.calls_since_audit += 1
    has_grown = _longest(tree) > _GROWTH * verdict.audited_length or tree.count > _GROWTH * verdict.audited_count
    return has_grown or verdict.calls_since_audit >= _EVERY


class Audit:
    """Its rows run plainly now, while the batch's activations take no memory yet."""

    def __init__(self, body: Body, forward: Callable[..., Any], verdict: Verdict, call: ModelCall, tree: Tree) -> None:
        self._verdict, self._tree, self._expected = verdict, tree, {}
        columns = torch.arange(tree.width, device=tree.lengths.device)
        self._mask = call.per_token.get("attention_mask", columns < tree.lengths[tree.order.argsort(), None])
        # Uncompiled, it builds all scores of a row.
        is_flex = "flex_attention" in implementations_of(body.model)
        owners = [at for at, (start, end) in enumerate(tree.segments) if start < end]
        longest = max(owners, key=lambda at: tree.segments[at][::-1])
        for at in dict.fromkeys([longest, owners[-1]]):  # the last has moved furthest from its place
            row = slice(tree.rows[at], tree.rows[at] + 1)
            inputs = {name: each[..., row, :] for name, each in call.per_token.items() if each.shape[-2] > 1}
            inputs = call.inputs | inputs | {name_of_ids(body.model): call.ids[row]}
            inputs |= {name: False for name in ("output_router_logits", "output_hidden_states") if call.is_on(name)}
            with traceless(body, call.ids.device, may_compile=is_flex):
                self._expected[at] = forward(**inputs)

    def check(self, output: Any) -> None:
        verdict, tree, ours = self._verdict, self._tree, readout(output, len(self._tree.rows))
        for at, plain in self._expected.items():
            row, length, expected = tree.rows[at], tree.segments[at][1], readout(plain, 1)[0]
            is_live = self._mask[row, -len(expected) :].to(expected.device) != 0  # logits_to_keep drops the first
            errors = token_errors(ours[row], expected)[is_live & ~expected.isnan().any(-1)]
            parts = errors.tensor_split(max(1, min(_PARTS, len(errors) // _SHORTEST_PART)))
            # Rounding may send a token to another expert, or weigh heavily on one in half precision.
            typical = Tensor.median if verdict.routes or verdict.is_coarse else Tensor.max
            if len(errors) and (worst := max(float(typical(part)) for part in parts)) > verdict.gross:
                raise CannotShare(f"a row of {length:,} tokens differed from its plain forward pass by {worst:.0%}")
        verdict.audited_length = max(verdict.audited_length, _longest(tree))
        verdict.audited_count, verdict.calls_since_audit = max(verdict.audited_count, tree.count), 0


def _longest(tree: Tree) -> int:
    return max(end for _, end in tree.segments)
