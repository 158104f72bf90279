"""Every change that grpo_ops makes to the classes, functions and registries of other libraries.

Importing the package makes none of them. A feature calls its function here when it first needs the patch, and passes
the callbacks that do the work, so this module knows nothing of the rest. Each patch leaves other callers' results as
they were. docs/patches.md lists them for users, with the attributes that `compile` sets on the model that it is given.
"""

import contextlib
import functools
import importlib.abc
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from grpo_ops._torch_internals import active_flop_registries, hook_tables, native_linear, serves

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]  # gives the function itself, or one to call in its place


@functools.cache
def watch_optimizer_steps(before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]) -> None:
    """Calls these around the step of every optimizer.

    Deferred logits refer to the head's weights, and must raise once a step has changed those. A tensor's version
    counter would show that, but fused optimizers write to their parameters without counting a new version.
    """
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: before(optimizer))
    register_optimizer_step_post_hook(lambda optimizer, args, kwargs: after(optimizer))


def add_flop_formulas(formulas: Mapping[Any, Function]) -> None:
    """Gives these to each `FlopCounterMode` that is active, unless it has its own for the same op.

    A counter sees a custom op as one call, and not the GEMMs within it. The public `register_flop_formula` cannot
    serve: its module imports Triton, and a counter that exists already has copied the registry.
    """
    for registry in active_flop_registries():
        registry.update({**formulas, **registry})


@functools.cache
@serves("deferred logits as arguments of a function with fullgraph=True", otherwise=None)
def leave_uncompiled(is_untraceable: Callable[[list[Any], bool], bool]) -> None:
    """Makes `torch.compile` run a call eagerly if `is_untraceable(arguments, fullgraph)`.

    Dynamo cannot trace deferred logits. It usually breaks its graph at them, but with `fullgraph=True` it would raise,
    and it takes nested ones for torch's own. Trainers compile their log-prob functions in both ways.
    """
    from torch._dynamo import convert_frame, eval_frame
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    convert: Function = convert_frame.ConvertFrameAssert.__call__
    count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", lambda _: -1)

    @functools.wraps(convert)
    def unless_untraceable(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if self._export or not is_untraceable(list(frame.f_locals.values()), self._one_graph):
            return convert(self, frame, *args, **kwargs)
        if count(-1) >= 0:  # torch raises if it counts no frame
            count(1)
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)

    convert_frame.ConvertFrameAssert.__call__ = unless_untraceable  # type: ignore[method-assign]


@serves("keeping defer_logits deferred inside torch.compile", otherwise=None)
def wrap_current_backend(marker: Function, wrap: Callable[[Function, bool], Function], *, unless: type) -> None:
    """Replaces the backend of the one graph that Dynamo is building with `wrap(backend, is_exported)`.

    `defer_logits` within `torch.compile` leaves a call of `marker` in the graph, as one node. Our FX pass must rewrite
    that before the user's backend sees it, and torch has no hook between Dynamo and an arbitrary backend.
    """
    torch.compiler.allow_in_graph(marker)
    graph: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    if not isinstance(graph.compiler_fn, unless):
        graph.compiler_fn = wrap(graph.compiler_fn, graph.export)


@functools.cache
@serves("shared prefixes", otherwise=False)
def wrap_checkpointed_functions(wrap: Wrap) -> bool:
    """Makes both kinds of activation checkpoint call `wrap`, in their first run, on the function that they run again.

    A checkpointed block runs again in the backward pass, when the model's call has long returned. If its first run saw
    shared prefixes, its second must too. The model makes its own checkpoints, so we cannot pass them a `context_fn`.
    Returns whether this torch could be patched.
    """
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    reentrant: Any = torch.utils.checkpoint.CheckpointFunction
    create, forward = frame.__init__, reentrant.forward

    @functools.wraps(create)
    def create_wrapped(self: Any, recompute_fn: Function, *args: Any, **kwargs: Any) -> None:
        create(self, wrap(recompute_fn), *args, **kwargs)

    @functools.wraps(forward)
    def forward_wrapped(ctx: Any, run_function: Function, *args: Any) -> Any:
        return forward(ctx, wrap(run_function), *args)

    frame.__init__, reentrant.forward = create_wrapped, staticmethod(forward_wrapped)
    return True


@functools.cache
def wrap_attention_lookups(wrap_attention: Wrap, wrap_mask: Wrap) -> None:
    """Passes each attention function and mask function that a transformers model looks up through these.

    With shared prefixes, the trunk gets one row of distinct tokens, in which each token must attend to its own prefix
    alone. Registering another attention implementation would mean changing the model's config, which its code branches
    on and other threads read, and would miss the eager function that each model passes as a default.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    attention_for, mask_for = AttentionInterface.get_interface, AttentionMaskInterface.__getitem__

    @functools.wraps(attention_for)
    def get_interface(*args: Any, **kwargs: Any) -> Function:
        return wrap_attention(attention_for(*args, **kwargs))

    def get_mask(self: Any, name: str) -> Function:
        return wrap_mask(mask_for(self, name))

    AttentionInterface.get_interface = get_interface
    AttentionMaskInterface.__getitem__ = get_mask


@contextlib.contextmanager
def without_global_module_hooks() -> Iterator[None]:
    """Makes the hooks that are registered for all modules skip this thread's calls, for a while.

    The probe and the audit run a model in addition to training, and a hook that counts or logs must not see that.
    """
    thread = threading.get_ident()

    def on_other_threads(hook: Function, /, *args: Any) -> Any:
        return None if threading.get_ident() == thread else hook(*args)

    hooks = [(table, key, hook) for _, table in hook_tables([]) or () for key, hook in list(table.items())]
    for table, key, hook in hooks:
        table[key] = functools.partial(on_other_threads, hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook


_linear_lock = threading.Lock()
_replaced_linears: list[Function] = []  # one entry for each thread that is within `native_linear_instead`


@contextlib.contextmanager
def native_linear_instead(is_in_the_way: Callable[[Function], bool]) -> Iterator[None]:
    """Puts torch's own `torch.nn.functional.linear` back for a while, if what has replaced it `is_in_the_way`.

    ZeRO stage 3 replaces it with an autograd function, whose backward formula needs the gradient of the full logits.
    The replacement returns when the last thread has left.
    """
    with _linear_lock:
        linear = _replaced_linears[0] if _replaced_linears else torch.nn.functional.linear
        if swaps := is_in_the_way(linear):
            _replaced_linears.append(linear)
            torch.nn.functional.linear = native_linear()
    try:
        yield
    finally:
        with _linear_lock:
            if swaps:
                _replaced_linears.pop()
                if not _replaced_linears:
                    torch.nn.functional.linear = linear


def intercept_apply(module_name: str, class_name: str, handler: Function) -> None:
    """Offers each call of an autograd function to `handler(function, *args)`, which may return `NotImplemented`.

    `Function.apply` skips `__torch_function__`, so a library's own kernel for log-probs would build deferred logits in
    full. Some trainers import such a kernel only after the logits have been made. So a finder on `sys.meta_path` also
    patches the module whenever it is imported later. Nothing is imported here.
    """

    def patch(module: ModuleType) -> None:
        if (function := getattr(module, class_name, None)) is None:
            return
        own = vars(function).get("apply")

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            if cls is function and (result := handler(function, *args, **kwargs)) is not NotImplemented:
                return result
            return (super(function, cls).apply if own is None else own.__get__(None, cls))(*args, **kwargs)

        function.apply = classmethod(apply)

    sys.meta_path.insert(0, _PatchingFinder(module_name, patch))
    if (module := sys.modules.get(module_name)) is not None:
        patch(module)


class _PatchingFinder(importlib.abc.MetaPathFinder):
    """Lets the other finders find one module, and calls `patch` on it once it has run."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, self._patch)
        return spec


class _PatchingLoader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, patch: Callable[[ModuleType], None]) -> None:
        self._loader, self._patch = loader, patch

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader  # Triton reads its kernels' source through it
        self._loader.exec_module(module)
        self._patch(module)
