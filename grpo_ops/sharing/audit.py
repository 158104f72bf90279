"""Now and then compares real rows with their plain forward pass, for what the probe's short rows cannot show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import RandomState
from grpo_ops.sharing.call import ModelCall, name_of_ids, takes
from grpo_ops.sharing.probe import Verdict
from grpo_ops.sharing.tree import Tree
from grpo_ops.sharing.trial import readout, token_errors, traceless
from grpo_ops.sharing.trunk import Trunk

_EVERY, _GROWTH = 256, 1.25  # calls; and how much longer a row, or the packed row, must be than any before it
_PARTS, _SHORTEST_PART = 8, 8  # a fault may begin late in the row, as where a window ends


def is_due(verdict: Verdict, tree: Tree) -> bool:
    verdict.calls_since_audit += 1
    has_grown = _longest(tree) > _GROWTH * verdict.audited_length or tree.count > _GROWTH * verdict.audited_count
    return has_grown or verdict.calls_since_audit >= _EVERY


def why_it_differs(
    trunk: Trunk,
    forward: Callable[..., Any],
    call: ModelCall,
    before: RandomState,
    output: Any,
    verdict: Verdict,
    tree: Tree | None,
) -> str | None:
    """Runs rows of `call` plainly, from the random state `before` it, and compares them with its `output`.

    A rank that has shared nothing has no `tree`. It runs as many passes as the others, whose weights it holds.
    """
    choices = [slice(None)] * 2 if call.media else [slice(row, row + 1) for row in _rows_to_audit(tree)]
    if choices[0] == choices[1] and not trunk.groups:
        choices.pop()
    errors = []
    for rows in choices:
        # Uncompiled, flex attention builds all scores of a row.
        with traceless(trunk, call.ids.device, may_compile="flex_attention" in trunk.implementations):
            before.restore()
            plain = forward(**_inputs_of(call, rows))
        if tree is not None:
            ours = readout(output, len(call.ids))[rows]
            errors += _errors(verdict, ours, readout(plain, len(ours)), _mask_of(call, tree)[rows])
    if tree is None:
        return None
    if (worst := max(errors, default=0)) > verdict.gross:
        return f"a row of up to {_longest(tree):,} tokens differed from its plain forward pass by {worst:.0%}"
    verdict.audited_length = max(verdict.audited_length, _longest(tree))
    verdict.audited_count, verdict.calls_since_audit = max(verdict.audited_count, tree.count), 0
    return None


def _rows_to_audit(tree: Tree | None) -> list[int]:
    """The longest, and the last, which has moved furthest from its place."""
    if tree is None:
        return [0, 0]
    owners = [at for at, (start, end) in enumerate(tree.segments) if start < end]
    return [tree.rows[max(owners, key=lambda at: tree.segments[at][::-1])], tree.rows[owners[-1]]]


def _inputs_of(call: ModelCall, rows: slice) -> dict[str, Any]:
    inputs = {name: each[..., rows, :] for name, each in call.per_token.items() if each.shape[-2] > 1}
    inputs = call.inputs | inputs | {name_of_ids(call.module): call.ids[rows]}
    switches = "output_router_logits", "output_hidden_states", "use_cache"
    return inputs | {name: False for name in switches if call.is_on(name) and takes(call.module, name)}


def _mask_of(call: ModelCall, tree: Tree) -> Tensor:
    columns = torch.arange(tree.width, device=tree.lengths.device)
    return call.per_token.get("attention_mask", columns < tree.lengths[tree.order.argsort(), None])


def _errors(verdict: Verdict, ours: Tensor, expected: Tensor, mask: Tensor) -> list[float]:
    is_live = mask[:, -expected.shape[1] :].to(expected.device) != 0  # logits_to_keep drops the first
    found = []
    for row, plain, live in zip(ours, expected, is_live, strict=True):
        errors = token_errors(row, plain)[live & ~plain.isnan().any(-1)]
        parts = errors.tensor_split(max(1, min(_PARTS, len(errors) // _SHORTEST_PART))) if len(errors) else ()
        # Rounding may send a token to another expert, or weigh heavily on one in half precision.
        found += [float(part.median() if verdict.routes or verdict.is_coarse else part.max()) for part in parts]
    return found


def _longest(tree: Tree) -> int:
    return max(end for _, end in tree.segments)
