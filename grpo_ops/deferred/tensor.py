"""`DeferredLogits`: records what the rules cover, and gives every other operation the real logits."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops.deferred import calls, links
from grpo_ops.deferred.recorder import Recorder, autocast_widens
from grpo_ops.deferred.roots import Root
from grpo_ops.ops.registration import refuse_forward_mode
from grpo_ops.passes import steps
from grpo_ops.passes.builder import Logits, Storage, Unsupported
from grpo_ops.passes.graph import Expression, Kind, Role, Step, map_nested, nested_leaves
from grpo_ops.passes.rules import apply_rule, has_rule, writes_in_place

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.view.default)


@dataclass
class _Shared:
    """What a deferred tensor shares with its views."""

    roots: tuple[Root, ...]
    tokens: list[Tensor] = field(default_factory=list)
    aliases: list["weakref.ref[DeferredLogits]"] = field(default_factory=list)
    dense: Tensor | None = None  # once it is built, it takes over for good


class DeferredLogits(Tensor):
    """A tensor with the logits' shape, dtype and device that holds hidden states and the head instead of values.

    Every tensor operation gives the true result. `compile` and `defer_logits` make these.
    """

    _logits: Logits
    _tokens: list[Tensor]
    _node: Any  # the grad_fn that is accounted for
    _may_attach: bool  # made under no_grad from logits that require grad, as in an autograd function's forward
    _dense: Tensor | None

    def __new__(cls, *args: Any, **kwargs: Any) -> "DeferredLogits":
        raise TypeError("DeferredLogits are made by grpo_ops.compile and grpo_ops.defer_logits")

    @classmethod
    @internals.without_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if calls.reads_metadata(function, args, kwargs):
            args = tuple(arg._dense if getattr(arg, "_dense", None) is not None else arg for arg in args)
            with internals.without_subclass_overrides():
                return function(*args, **kwargs)
        if calls.concerns_autograd(function):
            return _call_autograd(function, args, kwargs)
        position = calls.template_position(function)
        if position is not None and position < len(args) and isinstance(args[position], cls):
            template = torch.empty((), dtype=args[position].dtype, device=args[position].device)
            return function(*args[:position], template.expand(args[position].shape), *args[position + 1 :], **kwargs)

        tensors = _deferred_in((args, kwargs))
        for tensor in tensors:
            _account_for_node(tensor, calls.name_of(function))
        if any(is_built(tensor) for tensor in tensors):
            return _call_dense(function, args, kwargs, "another of its operands has been built")
        try:
            return _record(function, args, kwargs, tensors)
        except Unsupported as refusal:
            reason = str(refusal)
        return _call_dense(function, args, kwargs, reason)

    @classmethod
    @internals.without_dynamo
    def __torch_dispatch__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """Reached only by calls from C++. Autograd has seen them already, and will send its gradient to the link."""
        if function in _ALIASES and (len(args) == 1 or tuple(args[1]) == args[0].shape):
            return _wrap(replace(args[0]._logits, cut=True), args[:1])

        def values(value: Any) -> Any:
            if not isinstance(value, cls):
                return value
            _build(value, function.__name__, "it was called from C++")
            return dense_view(value).detach()

        result = function(*map_nested(args, values), **map_nested(kwargs or {}, values))
        return args[0] if function._schema.is_mutable and isinstance(args[0], cls) else result

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        if is_built(self) or self.numel() <= 64:
            return repr(dense_view(self) if is_built(self) else _recorder([self]).build(self._logits))
        return f"DeferredLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else format(repr(self), specification)


def from_root(
    root: Root, function: Callable[..., Any], roles: Sequence[Role], args: Sequence[Any], like: Tensor
) -> Any:
    refuse_forward_mode(root.hidden, *root.parameters)
    logits = Recorder((root,), [], root.hidden.device).root(function, roles, args, like)
    logits.storage.state = _Shared((root,))
    return _wrap(logits, [])


def is_built(tensor: DeferredLogits) -> bool:
    return _shared(tensor).dense is not None


def is_plainly_deferred(tensor: Tensor) -> bool:
    """Whether a consumer of `tensor` would get by without its values."""
    return isinstance(tensor, DeferredLogits) and not is_built(tensor) and _own_node(tensor) is tensor._node


def dense_view(tensor: DeferredLogits) -> Tensor:
    """The real tensor that built logits stand for; the same object each time, as hooks and `.grad` need."""
    if tensor._dense is None:
        dense: Any = _shared(tensor).dense
        with torch.inference_mode(False), torch.enable_grad():
            dense = dense.detach() if tensor._logits.cut else dense
            for step, args in tensor._logits.views:
                dense = step.function(dense, *args)
        tensor._dense = dense
    return tensor._dense


def recorded(tensor: DeferredLogits) -> tuple[Logits, tuple[Root, ...]]:
    return tensor._logits, _shared(tensor).roots


def _shared(tensor: DeferredLogits) -> _Shared:
    return tensor._logits.storage.state


def _deferred_in(value: Any) -> list[DeferredLogits]:
    return [leaf for leaf in nested_leaves(value) if isinstance(leaf, DeferredLogits)]


def _own_node(tensor: DeferredLogits) -> Any:
    with internals.without_subclass_overrides():
        return tensor.grad_fn


def _recorder(tensors: Sequence[DeferredLogits]) -> Recorder:
    roots = tuple(dict.fromkeys(root for tensor in tensors for root in _shared(tensor).roots))
    tokens = [token for tensor in tensors if tensor._logits.requires_grad for token in tensor._tokens]
    return Recorder(roots, tokens, tensors[0].device)


def _wrap(logits: Logits, parents: Sequence[DeferredLogits]) -> DeferredLogits:
    tensor = internals.storageless_tensor(DeferredLogits, logits.like, logits.device)
    tensor._logits, tensor._tokens, tensor._node, tensor._dense = logits, [], None, None
    tensor._may_attach = any(parent._logits.requires_grad for parent in parents)
    if logits.storage.state is None:
        logits.storage.state = _Shared(_recorder(parents).roots)
    shared = _shared(tensor)
    if len(shared.aliases) % 64 == 0:
        shared.aliases = [alias for alias in shared.aliases if alias() is not None]
    shared.aliases.append(weakref.ref(tensor))
    if logits.requires_grad:
        _link(tensor, logits.expression(), [token for parent in parents for token in parent._tokens])
    return tensor


def _link(tensor: DeferredLogits, expression: Expression, tokens: list[Tensor]) -> None:
    with internals.without_subclass_overrides():
        _set_token(tensor, links.link(tensor, expression, tokens))


def _set_token(tensor: DeferredLogits, token: Tensor) -> None:
    tensor._tokens, tensor._node = [token], _own_node(tensor)
    if not tensor._logits.views:
        _shared(tensor).tokens = tensor._tokens


def _relink(shared: _Shared, tokens: list[Tensor]) -> None:
    """After an in-place write, each view's node must lead to the new contents."""
    for alias in shared.aliases if torch.is_grad_enabled() else []:
        if (tensor := alias()) is None or _own_node(tensor) is not tensor._node:
            continue
        if shared.dense is not None and dense_view(tensor).requires_grad:
            _link(tensor, _built_expression(dense_view(tensor)), tokens)
        elif shared.dense is None and tensor._logits.requires_grad:
            _link(tensor, tensor._logits.expression(), tokens)


def _built_expression(dense: Tensor) -> Expression:
    return Expression(Step(steps.built, Kind.ROWWISE, (Role.ROW,), dense.dtype), (dense,), dense.requires_grad, 1)


def _account_for_node(tensor: DeferredLogits, operation: str) -> None:
    """An autograd function that returned `tensor` gave it a backward formula, which fused consumers would skip."""
    node, logits = _own_node(tensor), tensor._logits
    if node is tensor._node:
        return
    with torch.inference_mode(False), torch.enable_grad():
        if node.name() in links.PASS_THROUGH_NODES and not is_built(tensor):
            if tensor._may_attach:
                logits.cut, logits.storage.requires_grad = False, True
                if logits.views and logits.views[-1][0].function is steps.detach:  # how ZeRO returns its input
                    logits.views = logits.views[:-1]
            _set_token(tensor, links.pass_through(tensor, node))
            return
        if is_built(tensor):
            values = dense_view(tensor).detach()
        else:
            _report(tensor, logits, operation, f"{node.name()} needs their gradient")
            values = _recorder([tensor]).build(replace(logits, cut=True))
        dense = links.StandIn.apply(tensor, values)
    storage = Storage(_built_expression(dense), logits.like, True, _Shared((), [], [weakref.ref(tensor)], dense))
    tensor._logits, tensor._node, tensor._dense = replace(logits, storage=storage, views=(), cut=False), node, None


def _record(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[DeferredLogits]) -> Any:
    recorder, known = _recorder(tensors), {tensor._logits: tensor for tensor in tensors}
    before = {logits.storage: logits.storage.expression for logits in known}
    args, kwargs = map_nested((args, kwargs), lambda arg: arg._logits if isinstance(arg, DeferredLogits) else arg)
    in_float32 = has_rule(function) and autocast_widens(function, args, kwargs, recorder.device)
    result = apply_rule(recorder, function, args, kwargs, in_float32=in_float32)
    for storage, expression in before.items():
        if storage.expression is not expression:
            storage.state.roots = recorder.roots
            _relink(storage.state, recorder.tokens)

    def as_tensor(value: Any) -> Any:
        return (known[value] if value in known else _wrap(value, tensors)) if isinstance(value, Logits) else value

    return map_nested(result, as_tensor)


def _report(tensor: DeferredLogits, part: Logits, operation: str, reason: str) -> None:
    root = _shared(tensor).roots[0]
    if part.like.numel() > root.quiet_size and not root.muted:
        root.policy.report(operation, reason)


def _build(tensor: DeferredLogits, operation: str, reason: str) -> None:
    """Builds all that `tensor` is a view of."""
    shared, storage = _shared(tensor), tensor._logits.storage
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


def _call_dense(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    operation, tensors = calls.name_of(function), _deferred_in((args, kwargs))
    writes = writes_in_place(function, kwargs) or calls.changes_tensor(function)
    parts: dict[int, Tensor] = {}
    for tensor in tensors:
        logits = tensor._logits
        if writes or calls.exposes_storage(function) or logits.like.numel() >= logits.storage.like.numel():
            _build(tensor, operation, reason)
    for tensor in tensors:
        if not is_built(tensor) and id(tensor) not in parts:
            _report(tensor, tensor._logits, operation, reason)
            parts[id(tensor)] = _recorder([tensor]).build(tensor._logits)

    def values(value: Any) -> Any:
        if not isinstance(value, DeferredLogits):
            return value
        return parts[id(value)] if id(value) in parts else dense_view(value)

    result = function(*map_nested(args, values), **map_nested(kwargs, values))
    results = [leaf for leaf in nested_leaves(result) if isinstance(leaf, Tensor)]
    viewed = [t for t in tensors if id(t) in parts and any(internals.share_memory(r, parts[id(t)]) for r in results)]
    if viewed:  # a later write through the result must reach the parent
        for tensor in viewed:
            _build(tensor, operation, reason)
        return _call_dense(function, args, kwargs, reason)
    for tensor in tensors if writes else []:
        _relink(_shared(tensor), [])
    return next((tensor for tensor in tensors if writes and result is tensor._dense), result)


def _call_autograd(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def settled(value: Any) -> Any:
        is_settled = isinstance(value, DeferredLogits) and is_built(value) and _own_node(value) is value._node
        return dense_view(value) if is_settled else value

    args, kwargs = map_nested((args, kwargs), settled)
    if _deferred_in(args[1] if function is torch.autograd.grad else kwargs.get("inputs")):
        raise RuntimeError(
            "Deferred logits have no gradient of their own: call retain_grad() on them before using them"
        )
    if function is Tensor.register_hook:
        args = args[0], links.guard_hook(args[1])
    with internals.without_subclass_overrides():
        return function(*args, **kwargs)
