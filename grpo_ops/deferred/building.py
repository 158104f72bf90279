"""Builds deferred logits for an operation that needs their values, and keeps writes visible to all views."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops.deferred import calls, links
from grpo_ops.deferred.recorder import Recorder
from grpo_ops.deferred.state import (
    Shared,
    Wrapper,
    built_expression,
    deferred_in,
    dense_view,
    is_built,
    own_node,
    recorder_for,
    relink,
    set_token,
    shared_by,
)
from grpo_ops.passes import steps
from grpo_ops.passes.builder import Logits, Storage
from grpo_ops.passes.graph import map_nested, nested_leaves
from grpo_ops.passes.rules import writes_in_place


def call_dense(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    operation, tensors = calls.name_of(function), deferred_in((args, kwargs))
    writes = writes_in_place(function, kwargs) or calls.changes_tensor(function)
    parts: dict[int, Tensor] = {}
    for tensor in tensors:
        logits = tensor._logits
        if writes or calls.exposes_storage(function) or logits.like.numel() >= logits.storage.like.numel():
            build(tensor, operation, reason)
    for tensor in tensors:
        if not is_built(tensor) and id(tensor) not in parts:
            _report(tensor, tensor._logits, operation, reason)
            parts[id(tensor)] = recorder_for([tensor]).build(tensor._logits)

    def values(value: Any) -> Any:
        if not isinstance(value, Wrapper):
            return value
        return parts[id(value)] if id(value) in parts else dense_view(value)

    result = function(*map_nested(args, values), **map_nested(kwargs, values))
    results = [leaf for leaf in nested_leaves(result) if isinstance(leaf, Tensor)]
    viewed = [t for t in tensors if id(t) in parts and any(internals.share_memory(r, parts[id(t)]) for r in results)]
    if viewed:  # a later write through the result must reach the parent
        for tensor in viewed:
            build(tensor, operation, reason)
        return call_dense(function, args, kwargs, reason)
    for tensor in tensors if writes else []:
        relink(shared_by(tensor), [])
    return next((tensor for tensor in tensors if writes and result is tensor._dense), result)


def build(tensor: Wrapper, operation: str, reason: str) -> None:
    """Builds all that `tensor` is a view of."""
    shared, storage = shared_by(tensor), tensor._logits.storage
    if shared.dense is not None:
        return
    whole = replace(tensor._logits, views=(), like=storage.like, cut=False)
    _report(tensor, whole, operation, reason)
    aliases = [alias for reference in shared.aliases if (alias := reference()) is not None]
    tokens = [*shared.tokens, *(token for alias in aliases for token in alias._tokens)]
    dense = Recorder(shared.roots, tokens, whole.device).build(whole)
    if dense.stride() != whole.like.stride():
        with torch.inference_mode(False), torch.enable_grad():
            dense = dense.new_empty_strided(dense.shape, whole.like.stride()).copy_(dense)
    shared.dense = dense
    for alias in aliases:  # now, before an operation such as squeeze_ can change what they are views of
        dense_view(alias)


def account_for_node(tensor: Wrapper, operation: str) -> None:
    """An autograd function that returned `tensor` gave it a backward formula, which fused consumers would skip."""
    node, logits = own_node(tensor), tensor._logits
    if node is tensor._node:
        return
    with torch.inference_mode(False), torch.enable_grad():
        if node.name() in links.PASS_THROUGH_NODES and not is_built(tensor):
            if tensor._may_attach:
                logits.cut, logits.storage.requires_grad = False, True
                if logits.views and logits.views[-1][0].function is steps.detach:  # how ZeRO returns its input
                    logits.views = logits.views[:-1]
            set_token(tensor, links.pass_through(tensor, node))
            return
        if is_built(tensor):
            values = dense_view(tensor).detach()
        else:
            _report(tensor, logits, operation, f"{node.name()} needs their gradient")
            values = recorder_for([tensor]).build(replace(logits, cut=True))
        dense = links.StandIn.apply(tensor, values)
    storage = Storage(built_expression(dense), logits.like, True, Shared((), [], [weakref.ref(tensor)], dense))
    tensor._logits, tensor._node, tensor._dense = replace(logits, storage=storage, views=(), cut=False), node, None


def _report(tensor: Wrapper, part: Logits, operation: str, reason: str) -> None:
    root = shared_by(tensor).roots[0]
    if part.like.numel() > root.quiet_size and not root.muted:
        root.policy.report(operation, reason)
