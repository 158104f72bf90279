"""Wraps every private name of torch that the library uses, except those in `_patches.py`.

A new release of torch may drop any of them. None is read on import, and `@serves` names the feature that each one is
needed for, so a missing name costs only that feature, with a message that says so:

    @serves("noticing a running profiler", otherwise=False)
    def profiler_is_running() -> bool:
        return torch.autograd._profiler_enabled()
"""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
REPLICATE_METHOD = "_replicate_for_data_parallel"  # what nn.DataParallel calls to copy a module
CALL_METHOD = "_call_impl"  # what calling a module runs, hooks included
COMPILED_CALL = "_compiled_call_impl"  # what `Module.compile` puts in its place
COMPILED_MODULE = "_orig_mod"  # the child of what torch.compile returns
WRAPPED_MODULES = "module", COMPILED_MODULE, "_fsdp_wrapped_module"  # the child of DDP or DeepSpeed, compile, FSDP1
# Private methods and properties that reach a tensor subclass's `__torch_function__`.
SIZE_METHODS = ["_is_view"]
STORAGE_METHODS = ["_typed_storage"]
GRADIENT_PROPERTIES = ["_grad"]
CUSTOM_OP_FUNCTION = "_init_fn"  # where the result of `torch.library.custom_op` keeps the user's function
CALLER_KEYWORD = "_stacklevel"  # an argument of `F.softmax` that matters only to its warnings
DDP_OUTPUT_NODE = "_DDPSinkBackward"
_NO_SUBSTITUTE = object()
_DEFERRING = "deferred logits"
_SHARING = "shared prefixes"


def serves(feature: str, otherwise: object = _NO_SUBSTITUTE) -> Callable[[F], F]:
    """Guards a function against a missing name. It then warns and returns `otherwise`, or raises if there is none.

    Give `otherwise` only where that answer is always safe.
    """

    def guard(function: F) -> F:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                message = f"grpo_ops: torch {torch.__version__} lacks a private name for {feature} ({error})"
                if otherwise is _NO_SUBSTITUTE:
                    raise RuntimeError(f"{message}. Use an earlier torch, or a later grpo_ops.") from error
                warnings.warn(f"{message}. The rest works without it.", RuntimeWarning, stacklevel=1)
                return otherwise

        return cast(F, guarded)

    return guard


# torch.compile


def without_dynamo(function: F, *, recursive: bool = True) -> F:
    """`torch.compiler.disable`, without importing Dynamo, which would import Triton too."""
    return cast(F, getattr(torch, "_disable_dynamo", torch.compiler.disable)(function, recursive=recursive))


def untraced(function: F) -> F:
    """Keeps `torch.compile` out of this function, but lets it compile what the function calls."""
    return without_dynamo(function, recursive=False)


@untraced
def dynamo_is_active() -> bool:
    """Whether a `torch.compile` further up the stack would compile the next call. Ask from an `untraced` function."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return callable(getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)())


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@serves("the torch.compile backend")
def inductor(mode: str | None, options: dict[str, Any]) -> Callable[..., Any]:
    """Returns Inductor's compile function, configured as `torch.compile` would for this mode and these options."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    return functools.partial(compile_fx, config_patches={**list_mode_options(mode or "default"), **options})


@serves("the torch.compile backend")
def grad_mode_function(function: object) -> str | None:
    """Names the call if it is one by which Dynamo's graphs enter or leave `no_grad` or `inference_mode`."""
    modes = torch.autograd.grad_mode
    known = torch._C._set_grad_enabled, modes._enter_inference_mode, modes._exit_inference_mode
    names = zip(known, ("set", "enter inference", "exit inference"), strict=True)
    return next((name for each, name in names if function is each), None)


@serves("the torch.compile backend")
def hides_code(function: object) -> bool:
    """Whether a node of Dynamo's runs a subgraph or a user's kernel, either of which may write to its inputs."""
    return isinstance(function, torch._ops.HigherOrderOperator)


@serves("the torch.compile backend")
def is_checkpoint(function: object) -> bool:
    return function is torch.ops.higher_order.tag_activation_checkpoint


@serves("the torch.compile backend")
def dynamo_s_fake_mode(examples: list[Any]) -> contextlib.AbstractContextManager[object]:
    """Lets a backend compute with Dynamo's fake tensors without adding to the data-dependent sizes of its graph."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = next((example.fake_mode for example in examples if hasattr(example, "fake_mode")), None)
    if mode is None:
        return contextlib.nullcontext()
    return _entering(mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols())


# Tensors and their subclasses


@serves(_DEFERRING)
def without_subclass_overrides() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


@serves(_DEFERRING)
def storageless_tensor(cls: type, like: Tensor, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), storage_offset=like.storage_offset(), dtype=like.dtype, device=device
    )


def is_plain(tensor: object) -> bool:
    """Whether this is a `Tensor` or a `Parameter` and no other subclass. A fake tensor stands for a plain one."""
    return type(tensor) in (Tensor, torch.nn.Parameter) or is_fake(tensor)


@serves(_DEFERRING)
def version(tensor: Tensor) -> int:
    """Returns the count of in-place writes, or 0 for an inference tensor, which keeps none."""
    return 0 if tensor.is_inference() else tensor._version


@serves("retain_grad on deferred logits")
def keeping_version(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """Writes to `tensor` within this block do not count towards its version."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


@serves(_DEFERRING)
def share_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


@serves("distributed training")
def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


@serves("`to` on deferred logits")
def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Returns the device, dtype, non_blocking flag and memory format that `Tensor.to` was given."""
    return torch._C._nn._parse_to(*args, **kwargs)


@serves("fake tensors", otherwise=False)
def is_fake(tensor: object) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


@serves("functions of whole rows under torch.compile", otherwise=False)
def is_traced(tensor: Tensor) -> bool:
    """Whether the tensor has no data: it is a meta tensor or a fake one, even inside a tracer's wrappers."""
    return tensor.is_meta or (type(tensor) is not Tensor and torch._subclasses.fake_tensor.is_fake(tensor))


@serves("deferred logits under autocast")
def without_data() -> contextlib.AbstractContextManager[object]:
    """Tensors made here are fake: they follow autocast, reach no kernel, and no dispatch mode sees them."""
    modes = torch.utils._python_dispatch._disable_current_modes(), _fake_mode_class()()
    return _entering(*modes, _silenced("torch._subclasses.fake_tensor"))  # it logs each call that fails


@functools.cache
def _fake_mode_class() -> type:
    """Without a GPU, torch's own class fakes one for the process. In 2.11 that crashes once its thread has ended."""
    return type("FakeTensorMode", (torch._subclasses.FakeTensorMode,), {"avoid_device_init": False})


@serves("deferred logits in nested tensors", otherwise=False)
def makes_jagged_view(function: object) -> bool:
    """Whether this is what `torch.nested.narrow` ends in, on (values, offsets, a dummy, lengths, ragged dim)."""
    return function is torch._nested_view_from_jagged


@serves("deferred logits in nested tensors")
def jagged_tensor(mixin: type, values: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    """Wraps `values` in a jagged tensor whose class also derives from `mixin`, without touching their memory."""
    hollow = torch.empty((), dtype=values.dtype, device=values.device).expand(values.shape)
    jagged = _jagged_class(mixin)(hollow, offsets, lengths=lengths)
    jagged._values = values
    return jagged


@functools.cache
def _jagged_class(mixin: type) -> type:
    from torch.nested._internal.nested_tensor import NestedTensor

    return type(NestedTensor.__name__, (mixin, NestedTensor), {})


# Operators, and the modes that watch them


@serves("compile")
def native_linear() -> Callable[..., Tensor]:
    """Returns torch's own `linear`, even if another library has replaced `torch.nn.functional.linear`."""
    return torch._C._nn.linear


@serves(_DEFERRING)
def mutates_arguments(function: object) -> bool:
    """Whether `function` is an operator whose schema says that it writes to an argument."""
    if isinstance(function, torch._ops.OpOverloadPacket):  # only its `out` form may write, which `out=` shows
        return all(getattr(function, name)._schema.is_mutable for name in function.overloads())
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable


@serves("the torch.compile backend")
def argument_names(op: object) -> list[str]:
    return [argument.name for argument in op._schema.arguments] if isinstance(op, torch._ops.OpOverload) else []


@serves("the torch.compile backend")
def noting_writes(written: list[Any]) -> contextlib.AbstractContextManager[object]:
    """Appends to `written` each argument that an operator in the block writes to, even if no version counts it."""

    class Noting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
            arguments = function._schema.arguments
            given = dict(zip((each.name for each in arguments), args, strict=False)) | (kwargs or {})
            written.extend(given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write)
            return function(*args, **(kwargs or {}))

    return Noting()


@serves("functions that have no rule")
def noting_operators(calls: list[Any], is_known: Callable[[Any], bool]) -> contextlib.AbstractContextManager[object]:
    """Appends to `calls` each operator in the block that returns tensors, with its arguments and results.

    An ATen operator that is not known is decomposed where torch can, and its parts are noted in its place.
    """
    decompositions = _core_decompositions()

    class Operators(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if function.namespace == "aten" and not is_known(function):
                with self:  # in inference mode, even a composite operator arrives whole
                    result = decompositions.get(function, function.decompose)(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            result = function(*args, **kwargs)
            if isinstance(result, (Tensor, tuple, list)) and not isinstance(result, torch.Size):
                calls.append((function, args, kwargs, result))
            return result

    return Operators()


@functools.cache
def _core_decompositions() -> dict[Any, Any]:
    return dict(torch._decomp._core_aten_decompositions_post_autograd())


@serves(_SHARING)
def function_modes() -> list[torch.overrides.TorchFunctionMode]:
    return list(torch.overrides._get_current_function_mode_stack())


@serves(_SHARING, otherwise=contextlib.nullcontext())
def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    return torch.utils._python_dispatch._disable_current_modes()


@serves("FlopCounterMode", otherwise=())
def active_flop_registries() -> list[dict[Any, Any]]:
    """Returns the table of formulas of each `FlopCounterMode` that is active on this thread."""
    counters = [
        getattr(mode, "counter", None) for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    ]
    return [counter.flop_registry for counter in counters if counter is not None and hasattr(counter, "flop_registry")]


@serves("noticing a running profiler", otherwise=False)
def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()


@serves("keeping the probe out of traces", otherwise=contextlib.nullcontext())
def unprofiled() -> contextlib.AbstractContextManager[object]:
    """Hides this thread's operators from a running profiler."""
    stack = contextlib.ExitStack()
    if profiler_is_running():
        torch.autograd._enable_record_function(False)
        stack.callback(torch.autograd._enable_record_function, True)
    return stack


# Autograd


@serves("functions of whole rows")
def above_autograd() -> contextlib.AbstractContextManager[None]:
    """Turns autograd back on inside an op's kernel, which the dispatcher runs with autograd's keys excluded."""
    if torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


@serves("deferred logits in checkpoints", otherwise=False)
def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


@serves("scaling a head's gradient in place", otherwise=True)
def graph_is_kept() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@serves("distributed training")
def run_when_ready(node: Any) -> None:
    """Puts an autograd node ahead of all others that are ready, except those that accumulate a leaf's gradient."""
    node._set_sequence_nr(2**62 + node._sequence_nr())


@serves("deferred logits in checkpoints", otherwise=None)
def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Returns the innermost pack and unpack hooks, which activation checkpointing and offloading install, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@serves("shared prefixes within checkpoints and offloading")
def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[object]:
    stack = contextlib.ExitStack()
    while (hooks := saved_tensor_hooks()) is not None:
        stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    return stack


@serves("deferred logits in checkpoints", otherwise=False)
def is_checkpoint_hook(pack: object) -> bool:
    """Whether this pack hook is that of a non-reentrant `checkpoint`."""
    return getattr(pack, "__qualname__", "").startswith(torch.utils.checkpoint._checkpoint_hook.__name__)


@serves(_SHARING)
def transform_depth() -> int:
    """How many of `torch.func`'s transforms are running."""
    return int(torch._C._functorch.get_dynamic_layer_stack_depth())


# Modules


@serves("completion_forward")
def module_parents(model: torch.nn.Module) -> dict[Any, Any]:
    """Maps each module in `model` to its parent. `model.modules()` builds names too, and is several times slower."""
    parents: dict[Any, Any] = {model: None}
    pending = [model]
    for module in pending:
        for child in module._modules.values():
            if child is not None and child not in parents:
                parents[child] = module
                pending.append(child)
    return parents


@serves(_SHARING)
def parameter_kinds(modules: Iterable[torch.nn.Module]) -> dict[type, torch.nn.Module]:
    """Maps each class of parameter in these modules to a module that has one."""
    return {type(parameter): each for each in modules for parameter in each._parameters.values()}


@serves(_SHARING, otherwise={})
def buffer_table(module: torch.nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


@serves(_SHARING, otherwise=None)
def hook_tables(modules: Iterable[torch.nn.Module]) -> list[tuple[torch.nn.Module | None, dict[int, Any]]] | None:
    """Returns each dict of hooks that is not empty, with its module, or with None for the global hooks."""
    shared = torch.nn.modules.module
    tables: list[Any] = [
        (None, shared._global_forward_pre_hooks),
        (None, shared._global_forward_hooks),
        (None, shared._global_backward_pre_hooks),
        (None, shared._global_backward_hooks),
    ]
    for each in modules:
        if each._forward_pre_hooks or each._forward_hooks or each._backward_pre_hooks or each._backward_hooks:
            own = each._forward_pre_hooks, each._forward_hooks, each._backward_pre_hooks, each._backward_hooks
            tables += [(each, table) for table in own]
    return [(module, table) for module, table in tables if table]


@serves("trunk_backend")
def compiled_among(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Returns the modules on which `Module.compile` was called."""
    return [module for module in modules if module._compiled_call_impl is not None]


def undo_module_compile(module: torch.nn.Module) -> None:
    module._compiled_call_impl = None


@serves(_SHARING, otherwise=lambda: None)
def parametrization_forgetter() -> Callable[[], None]:
    """Returns a function that drops whatever `parametrize.cached` keeps after this call."""
    cache = torch.nn.utils.parametrize._cache
    earlier = set(cache)

    def forget() -> None:
        for key in cache.keys() - earlier:
            del cache[key]

    return forget


# Attention kernels. These need no guard: a failed first-use check says what is missing, and another kernel runs.


def varlen_flash(**arguments: Any) -> tuple[Tensor, Tensor]:
    """Calls the FlashAttention kernel directly.

    The public `varlen_attn` has no grouped heads in torch 2.11, and may pick cuDNN, whose causal mask starts from the
    upper left. A segment's starts from the lower right.
    """
    return torch.ops.aten._flash_attention_forward.default(**arguments, return_debug_mask=False)[:2]


def varlen_flash_backward(upstream: Tensor, out: Tensor, logsumexp: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    seed = upstream.new_empty(2, dtype=torch.uint64)  # only dropout reads it
    return torch.ops.aten._flash_attention_backward.default(
        grad_out=upstream, out=out, logsumexp=logsumexp, rng_state=seed, unused=seed, **arguments
    )


def cpu_flash(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        query, key, value, attn_mask=mask, scale=scale
    )


def cpu_flash_backward(
    upstream: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        upstream, query, key, value, out, logsumexp, 0.0, False, attn_mask=mask, scale=scale
    )


# Distributed training


@serves("collectives")
def process_group(name: str) -> "torch.distributed.ProcessGroup":
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


@serves("DTensor weights")
def local_tensor(distributed: Any) -> Tensor:
    """Returns this rank's part of a DTensor, outside autograd."""
    return distributed._local_tensor


def is_flat_parameter(tensor: Tensor) -> bool:
    """Whether this is the flat buffer in which FSDP1 holds a unit's parameters."""
    return getattr(tensor, "_is_flat_param", False)


@serves("FSDP2, under which logits now raise that their head was freed", otherwise=())
def fsdp_gathered_parameters() -> list[tuple[Tensor, Tensor, bool]]:
    """Lists each parameter that FSDP2 holds gathered, with its shard, and whether it reshards after forward."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    found = []
    for reference in list(torch.distributed._composable_state._module_state_mapping.values()):
        if isinstance(state := reference(), fsdp._fully_shard._fsdp_state.FSDPState):
            for group in _fsdp_parameter_groups(state):
                if group.is_unsharded:
                    reshards = group._reshard_after_forward
                    found += [(held.unsharded_param, held.sharded_param, reshards) for held in group.fsdp_params]
    return found


@serves("the ranks of a model under FSDP")
def fsdp_process_groups(module: Any) -> list["torch.distributed.ProcessGroup"]:
    """The groups over which FSDP shards and replicates this module's parameters, if it is one of FSDP's units."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    if isinstance(module, fsdp.FullyShardedDataParallel):
        return [module.process_group, *([module._inter_node_pg] if "HYBRID" in module.sharding_strategy.name else [])]
    if not isinstance(module, fsdp.FSDPModule):
        return []
    meshes = [group.mesh_info for group in _fsdp_parameter_groups(module._get_fsdp_state())][:1]
    names = "shard_process_group", "replicate_process_group"
    return [getattr(mesh, name) for mesh in meshes for name in names if hasattr(mesh, name)]


def is_replicated_in_place(module: torch.nn.Module) -> bool:
    """Whether it is under the composable form of DDP, which torch has not made public."""
    return any(kind.__module__ == "torch.distributed._composable.replicate" for kind in type(module).__mro__)


def _fsdp_parameter_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    def nothing(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(name)
    logger.addFilter(nothing)
    try:
        yield
    finally:
        logger.removeFilter(nothing)


@contextlib.contextmanager
def _entering(*managers: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield
