"""The audit: now and then, runs real rows plainly too, and compares them with their shared results.

The probe's rows have 11 tokens, so it misses a fault that begins later, as where a sliding window of 4,096 tokens ends.
An audit is therefore due at the first call, whenever the batch has grown well beyond any that was audited, and at a
fixed interval. A row alone rounds otherwise than in its batch, so the audit sees only gross faults.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import RandomState
from grpo_ops.sharing.call import ModelCall, name_of_ids, takes
from grpo_ops.sharing.packed_rows import SequenceTree
from grpo_ops.sharing.probe import Verdict
from grpo_ops.sharing.tree import Tree
from grpo_ops.sharing.trial import WithoutDropout, last_hidden_states, leaving_no_trace, token_errors
from grpo_ops.sharing.trunk import Trunk

_INTERVAL = 256  # calls
_GROWTH = 1.25  # a row, or the number of distinct tokens, this much larger than any audited makes an audit due
# A row is judged in parts, since the median of a whole row would hide a fault that begins late.
_MOST_PARTS, _SHORTEST_PART = 8, 8


def is_due(verdict: Verdict, tree: Tree) -> bool:
    """Counts one more shared call, and says whether to audit it."""
    verdict.calls_since_audit += 1
    has_grown = _longest(tree) > _GROWTH * verdict.audited_length or tree.count > _GROWTH * verdict.audited_count
    return has_grown or verdict.calls_since_audit >= _INTERVAL


def why_it_differs(
    trunk: Trunk,
    forward: Callable[..., Any],
    call: ModelCall,
    before: RandomState,
    output: object,
    verdict: Verdict,
    tree: Tree | None,
) -> str | None:
    """Runs rows of `call` plainly, from the random state `before` it, and compares them with its `output`.

    A rank that has shared nothing has no `tree`. It still runs as many passes as the others, who need its weights.
    """
    # Pixels are not indexed by row, so a batch with images runs whole. So do packed rows, since the model's own
    # results for a sequence may depend on its place.
    runs_whole = call.media or call.bounds or isinstance(tree, SequenceTree)
    passes = [slice(None)] * 2 if runs_whole else [slice(row, row + 1) for row in _rows_to_audit(tree)]
    if passes[0] == passes[1] and not trunk.groups:
        passes.pop()
    errors = []
    dropout = WithoutDropout() if verdict.has_dropout else contextlib.nullcontext()
    for rows in passes:
        # Uncompiled, flex attention builds all scores of a row.
        with leaving_no_trace(trunk, may_compile="flex_attention" in trunk.implementations), dropout:
            before.restore()
            plain = forward(**_inputs_of(call, rows))
        if tree is not None:
            ours = last_hidden_states(output, len(call.ids))[rows]
            for mask in _masks_of(call, tree):
                errors += _errors(verdict, ours, last_hidden_states(plain, len(ours)), mask[rows])
    if tree is None:
        return None
    if (worst := max(errors, default=0)) > verdict.tolerance:
        return f"a row of up to {_longest(tree):,} tokens differed from its plain forward pass by {worst:.0%}"
    verdict.audited_length = max(verdict.audited_length, _longest(tree))
    verdict.audited_count = max(verdict.audited_count, tree.count)
    verdict.calls_since_audit = 0
    return None


def _rows_to_audit(tree: Tree | None) -> list[int]:
    """The longest row, and the last in the packed row, which has moved furthest from its place."""
    if tree is None:
        return [0, 0]
    owners = [at for at, (start, end) in enumerate(tree.segments) if start < end]
    longest = max(owners, key=lambda at: tree.segments[at][::-1])  # by its end, and then by its start
    return [tree.rows[longest], tree.rows[owners[-1]]]


def _inputs_of(call: ModelCall, rows: slice) -> dict[str, Any]:
    inputs = {name: each[..., rows, :] for name, each in call.per_token.items() if each.shape[-2] > 1}
    inputs = call.inputs | inputs | {name_of_ids(call.module): call.ids[rows]}
    switches = "output_router_logits", "output_hidden_states", "use_cache"
    return inputs | {name: False for name in switches if call.is_on(name) and takes(call.module, name)}


def _masks_of(call: ModelCall, tree: Tree) -> list[Tensor]:
    """The sets of places to judge. In packed rows, two sequences count alone too, or the others could outvote them."""
    if isinstance(tree, SequenceTree):
        places = torch.arange(tree.total, device=tree.lengths.device).view(-1, tree.width)
        spans = [(0, tree.total), *(tree.edges[at : at + 2] for at in _rows_to_audit(tree))]
        return [(places >= start) & (places < end) for start, end in spans]
    columns = torch.arange(tree.width, device=tree.lengths.device)
    mask = call.per_token.get("attention_mask", columns < tree.lengths[tree.order.argsort(), None])
    return [mask * (columns >= tree.carried).to(mask.device)]


def _errors(verdict: Verdict, ours: Tensor, expected: Tensor, mask: Tensor) -> list[float]:
    is_live = mask[:, -expected.shape[1] :].to(expected.device) != 0  # logits_to_keep drops the first
    found = []
    for row, plain, live in zip(ours, expected, is_live, strict=True):
        errors = token_errors(row, plain)[live & ~plain.isnan().any(-1)]
        if not len(errors):
            continue
        parts = errors.tensor_split(max(1, min(_MOST_PARTS, len(errors) // _SHORTEST_PART)))
        # Rounding may send a token to another expert, or weigh heavily on one in half precision.
        has_outliers = verdict.has_router or verdict.is_low_precision
        found += [float(part.median() if has_outliers else part.max()) for part in parts]
    return found


def _longest(tree: Tree) -> int:
    return max(end for _, end in tree.segments)
