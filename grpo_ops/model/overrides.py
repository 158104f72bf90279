"""The `forward` and `generate` that a compiled model gets, as attributes of the instance.

Trainers check a model's class and save its `state_dict`, so we neither wrap nor subclass it. `install` sets:

    _grpo_ops    the settings, a `State`
    forward      runs the original with its head intercepted and, if asked, its prefixes shared
    generate     runs the original with real logits

An `Override` acts as a bound method. A real one would not survive pickling, and a closure would make a copy of the
model run the original's weights. Three more attributes guard against what others do to a model. The module's call still
defers if a kernel library replaces `forward`, `__reduce_ex__` gives each copy its own overrides, and `nn.DataParallel`
gets a clear error.

With share_prefixes=True, the trunk's call is overridden too, for callers that pass none of these. TRL's RLOO and
DPO trainers replace `forward` with one that calls the trunk and a head of its own, and PEFT calls that one directly.

Pickles name `State`, `Override`, `forward`, `generate`, `rebuild` and `rebuild_trunk`, and hold their attributes: see
`_stored.py`.
"""

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from grpo_ops._detours import undetoured
from grpo_ops._heads import find_head, head_or_tied
from grpo_ops._torch_internals import CALL_METHOD, REPLICATE_METHOD, untraced, without_dynamo
from grpo_ops.logits.reporting import Reporter
from grpo_ops.model import adapters
from grpo_ops.model.interception import ForwardPass, in_forward_pass_of, intercepting
from grpo_ops.sharing.call import by_name
from grpo_ops.sharing.forms import Handler, is_handled, pass_on
from grpo_ops.sharing.sharer import Sharer, SharingRequest
from grpo_ops.sharing.trunk import base_model_of, trunks_of

STATE = "_grpo_ops"
_CACHES = "past_key_values", "cache", "cache_params"  # transformers' names for it
_compiled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# The heads of the models whose `generate` is running.
_generating: ContextVar[tuple[nn.Module | None, ...]] = ContextVar("grpo_ops_generating", default=())


@dataclass
class State:
    """A compiled model's settings. They live on the model, so that a copy has its own."""

    previous: dict[str, Callable[..., Any] | None]  # the instance attributes that were overridden, if any
    policy: Reporter = field(default_factory=Reporter)  # warns or raises; pickles hold this name
    options: str = ""
    enabled: bool = True
    compiled_blocks: list[nn.Module] = field(default_factory=list)
    share_prefixes: bool | None = None


@without_dynamo
def original(model: nn.Module, name: str) -> Callable[..., Any]:
    """The method as it was before `compile`."""
    state = vars(model).get(STATE)
    previous = None if state is None else state.previous.get(name)
    return previous or getattr(type(model), name).__get__(model)


@without_dynamo
def _enter_forward(model: nn.Module, stack: contextlib.ExitStack) -> ForwardPass | None:
    """Intercepts the head, unless the model is uncompiled, is generating, or has its head intercepted already."""
    state = vars(model).get(STATE)
    if state is None or not state.enabled:
        return None
    head = head_or_tied(model)
    if head is None:
        raise ValueError(f"This compiled {type(model).__name__} no longer has a head; call grpo_ops.uncompile on it")
    if head in _generating.get() or in_forward_pass_of(head):
        return None
    forward_pass = ForwardPass(model, head, state.options, state.policy)
    stack.enter_context(intercepting(forward_pass))
    return forward_pass


@without_dynamo
def _enter_sharing(
    model: nn.Module,
    inner: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    stack: contextlib.ExitStack,
) -> Handler:
    """Installs a `Sharer` if share_prefixes is True, and returns the handler that runs `inner`."""
    state = vars(model)[STATE]
    if not state.share_prefixes:
        return pass_on
    sharer = Sharer(request_for(base_model_of(model), state, by_name(model, args, kwargs)))
    if is_handled(sharer.trunks[0]):  # the caller, such as completion_forward, is sharing already
        return pass_on
    stack.enter_context(sharer.installed())
    # If the model is its own trunk, its `forward` is under way, too late for the handler that was just installed.
    is_own_trunk = sharer.trunks == [model] and inner != original(model, CALL_METHOD)
    return functools.partial(sharer.run, model) if is_own_trunk else pass_on


def request_for(model: nn.Module, state: State | None, inputs: dict[str, Any]) -> SharingRequest:
    request = SharingRequest(model, labels=inputs.get("labels"))
    if state is not None:
        request.is_trusted, request.compiled_blocks = bool(state.share_prefixes), state.compiled_blocks
        request.is_strict = request.is_trusted and state.policy.strict
    return request


def state_within(model: nn.Module) -> State | None:
    """The settings of the first compiled model within `model`."""
    states = (vars(module).get(STATE) for module in model.modules())
    return next((state for state in states if state is not None and state.enabled), None)


@untraced
def forward(model: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        forward_pass = _enter_forward(model, stack)
        run = pass_on if forward_pass is None else _enter_sharing(model, inner, args, kwargs, stack)
        output = run(inner, args, kwargs)
    if forward_pass is not None and not forward_pass.reached_head:
        _report_skipped_head(forward_pass, output)
    return output


@without_dynamo
def _report_skipped_head(forward_pass: ForwardPass, output: object) -> None:
    """Warns if a forward pass has made logits or a loss without calling its head."""
    name = type(forward_pass.model).__name__
    fields = output if isinstance(output, dict) else getattr(output, "__dict__", {})
    first = output[0] if isinstance(output, (tuple, list)) and output else output
    is_wide = isinstance(first, Tensor) and not forward_pass.widths.isdisjoint(first.shape[-1:])
    if is_wide or isinstance(fields.get("logits", getattr(output, "logits", None)), Tensor):
        forward_pass.reporter.report(f"{name}.forward", "it computes them without calling its head")
    elif any(fields.get(key) is not None for key in ("loss", "log_probs")) or _is_loss_or_hidden(first, forward_pass):
        _report_bypass(forward_pass.model)


def _report_bypass(model: nn.Module) -> None:
    state = vars(model).get(STATE)
    if state is not None and state.enabled and not state.share_prefixes:  # sharing needs no head
        state.policy.report_bypass(type(model).__name__)


def _is_loss_or_hidden(output: object, forward_pass: ForwardPass) -> bool:
    """Hidden states with a gradient count, since a trainer that asks for them applies the head itself."""
    if not isinstance(output, Tensor):
        return False
    hidden_size = getattr(forward_pass.head, "in_features", 0)
    return output.ndim == 0 or (output.requires_grad and output.shape[-1] == hidden_size)


@untraced
def generate(model: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the original with no head intercepted, since decoding needs the logits themselves."""
    state = vars(model).get(STATE)
    with contextlib.ExitStack() as stack:
        stack.callback(_generating.reset, _generating.set((*_generating.get(), head_or_tied(model))))
        if state is not None and state.compiled_blocks:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # or each cache length would recompile
        return inner(*args, **kwargs)


def install(model: nn.Module, state: State) -> None:
    vars(model)[STATE] = state
    vars(model).update({name: Override(model, _FUNCTIONS[name]) for name in state.previous})
    _guard(model)


@without_dynamo
def is_overridden(model: nn.Module) -> bool:
    return isinstance(undetoured(vars(model).get("forward")), Override)


def reinstall(model: nn.Module) -> None:
    """Wraps a `forward` that has replaced ours. If that calls ours in turn, the inner one passes the call through."""
    if not isinstance(current := vars(model).get("forward"), Override):
        vars(model)["forward"] = Override(model, forward, replaced=current)


def override_trunk(model: nn.Module, shares: bool) -> None:
    """Puts `call_trunk` on the model's trunk, or takes it off."""
    base = base_model_of(model)
    trunk = trunks_of(base)[-1]
    if shares and trunk is not base:
        _overridden_trunk(trunk)
    else:
        release_trunk(trunk)


def _overridden_trunk(trunk: nn.Module) -> nn.Module:
    vars(trunk).update({name: functools.partial(function, trunk) for name, function in _OF_A_TRUNK.items()})
    return trunk


def release_trunk(module: nn.Module) -> None:
    for name, function in _OF_A_TRUNK.items():
        if getattr(vars(module).get(name), "func", None) is function:
            del vars(module)[name]


def _reduce_trunk(trunk: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Gives each copy its own overrides. A shallow one would otherwise keep running the original."""
    create, arguments, attributes, *rest = cast(tuple[Any, ...], type(trunk).__reduce_ex__(trunk, protocol))
    attributes = {name: value for name, value in attributes.items() if name not in _OF_A_TRUNK}
    return rebuild_trunk, (create, arguments), attributes, *rest


def rebuild_trunk(create: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    return _overridden_trunk(create(*arguments))


def _replicate_trunk(trunk: nn.Module) -> nn.Module:
    """nn.DataParallel's replicas run plain. With the overrides, each would call the original."""
    replica: nn.Module = getattr(type(trunk), REPLICATE_METHOD)(trunk)
    release_trunk(replica)
    return replica


def call_trunk(trunk: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the trunk's call, and shares there if the caller has gone around the model's overrides."""
    call = getattr(type(trunk), CALL_METHOD)
    if torch.compiler.is_compiling() or any(kwargs.get(name) is not None for name in _CACHES):  # one graph, or decoding
        return call(trunk, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        _enter_sharing_at(trunk, stack)
        return call(trunk, *args, **kwargs)


@without_dynamo
def _enter_sharing_at(trunk: nn.Module, stack: contextlib.ExitStack) -> None:
    """Looks the model up. If the trunk held it, a copy of the trunk alone would take the model along."""
    for model in () if is_handled(trunk) else list(_compiled):
        state = vars(model).get(STATE)
        if state is not None and state.enabled and state.share_prefixes and trunk in trunks_of(base_model_of(model)):
            head = head_or_tied(model)
            if head is not None and head not in _generating.get() and not in_forward_pass_of(head):
                stack.enter_context(Sharer(request_for(base_model_of(model), state, {})).installed())
            return


def remove(model: nn.Module) -> None:
    """Takes the overrides off. If something has since wrapped them, they stay, and pass calls through."""
    if isinstance(current := vars(model).get("forward"), Override) and current.replaced is not None:
        vars(model)["forward"] = current.replaced
    if not all(isinstance(vars(model).get(name), Override) for name in vars(model)[STATE].previous):
        return
    for name, previous in vars(model).pop(STATE).previous.items():
        del vars(model)[name]
        if previous is not None:
            vars(model)[name] = previous
    for name in _UNSTORED:
        vars(model).pop(name, None)


def _report_fused_head(arguments: list[object]) -> None:
    """Warns if a kernel is given a compiled head's weight.

    `_report_skipped_head` can miss that: an adapter's wrapper may call a replaced `forward`, and then no override runs.
    """
    for model in list(_compiled):
        weight = getattr(find_head(model), "weight", None)
        if weight is not None and any(each is weight for each in arguments):
            _report_bypass(model)


def _guard(model: nn.Module) -> None:
    """Sets the attributes that pickles leave out, on a compiled model or a copy of one."""
    _compiled.add(model)
    adapters.install(_report_fused_head)
    vars(model).update({name: Override(model, function, name) for name, function in _GUARDS.items()})
    vars(model)[CALL_METHOD] = functools.partial(_call, model)  # `Module.compile` would refuse an Override


def _reduce(model: nn.Module, inner: Callable[..., Any], protocol: int) -> tuple[Any, ...]:
    """Stores the overrides unbound, for `rebuild`. A shallow copy would otherwise keep running the original model."""
    reduced = inner(protocol)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):  # the class's own format
        return reduced
    create, arguments, attributes, *rest = reduced
    attributes = {name: value for name, value in attributes.items() if name not in _UNSTORED}
    unbound = {
        name: Override(None, value._function, value.__name__, value.replaced)
        for name, value in attributes.items()
        if isinstance(value, Override) and value.__self__ is model
    }
    if (state := attributes.get(STATE)) is not None:
        attributes[STATE] = replace(state, policy=copy.copy(state.policy), compiled_blocks=[])
    return rebuild, (create, arguments, tuple(unbound.values())), attributes | unbound, *rest


def rebuild(create: Callable[..., nn.Module], arguments: tuple[Any, ...], unbound: tuple["Override", ...]) -> nn.Module:
    """Creates the copied or unpickled model, and binds its overrides to it."""
    model = create(*arguments)
    for override in unbound:
        override.__self__ = model
    _guard(model)
    return model


@untraced
def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the module's call, and defers there if a kernel library has replaced our `forward`."""
    inner = original(model, CALL_METHOD)
    if is_overridden(model):
        return inner(*args, **kwargs)
    return forward(model, inner, *args, **kwargs)


def _replicate(model: nn.Module, inner: Callable[..., Any]) -> nn.Module:
    raise RuntimeError(
        "nn.DataParallel cannot run a model that grpo_ops.compile has changed: it gathers all logits on one device. "
        "transformers' Trainer adds it when one process sees several GPUs. Start one process for each GPU, with "
        "torchrun or accelerate launch, or pick one GPU with CUDA_VISIBLE_DEVICES."
    )


_FUNCTIONS = {"forward": forward, "generate": generate}
_GUARDS: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduce, REPLICATE_METHOD: _replicate}
_OF_A_TRUNK: dict[str, Callable[..., Any]] = {
    CALL_METHOD: call_trunk,
    "__reduce_ex__": _reduce_trunk,
    REPLICATE_METHOD: _replicate_trunk,
}
_UNSTORED = (*_GUARDS, CALL_METHOD)


class Override:
    """Acts as a method of `model` that calls `function(model, inner, ...)`, where `inner` is the method it replaces.

    It has a bound method's attributes, since accelerate wraps `__func__` and transformers reads the signature.
    """

    replaced: Any = None  # somebody's later `forward`, which this one calls in place of the original

    def __init__(self, model: Any, function: Callable[..., Any], name: str | None = None, replaced: Any = None) -> None:
        self.__self__ = model
        self.__name__ = name or function.__name__
        self._function = function
        self.replaced = replaced

    @without_dynamo
    def _inner(self, model: nn.Module) -> Callable[..., Any]:
        if self.replaced is None:
            return original(model, self.__name__)
        is_method = isinstance(self.replaced, MethodType) and self.replaced.__self__ is self.__self__
        return MethodType(self.replaced.__func__, model) if is_method else self.replaced

    @property
    def inner(self) -> Callable[..., Any]:
        return self._inner(self.__self__)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if self.__self__ is not None:  # the first release's pickles do not go through `rebuild`
            _guard(self.__self__)

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.__self__, self._inner(self.__self__), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        # generate() and trainers read it to learn which inputs the model takes.
        return inspect.signature(self.inner)

    @property
    def __func__(self) -> Callable[..., Any]:
        name = self.__name__  # a copy of the model binds this function, which must not keep the original alive
        return self._unbound(self._inner if self.replaced is not None else lambda model: original(model, name))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """accelerate removes its own wrapper by following this chain, and binds its end to the model."""
        own = getattr(type(self.__self__), self.__name__)
        if inspect.unwrap(self.inner) is inspect.unwrap(own):
            return self._unbound(own.__get__)
        return self.__func__

    def _unbound(self, inner_of: Callable[[nn.Module], Callable[..., Any]]) -> Callable[..., Any]:
        function, signature = self._function, self.__signature__

        def unbound(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return function(model, inner_of(model), *args, **kwargs)

        parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
        unbound.__name__ = self.__name__
        vars(unbound)["__signature__"] = signature.replace(parameters=parameters)
        return unbound
