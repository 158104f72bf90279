"""Every private torch name that the library uses, so that an upgrade has one file to check."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]

without_dynamo = torch._disable_dynamo  # torch.compiler.disable would import Dynamo, and Triton with it
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def graph_is_kept() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def process_group(name: str) -> "torch.distributed.ProcessGroup":
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def version(tensor: Tensor) -> int:
    """Counts in-place writes. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def share_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def storageless_tensor(cls: type, like: Tensor, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(  # type: ignore[type-var]
        cls, like.shape, strides=like.stride(), storage_offset=like.storage_offset(), dtype=like.dtype, device=device
    )


def is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None


def undo_module_compile(module: torch.nn.Module) -> None:
    module._compiled_call_impl = None


def inductor(graph_module: torch.fx.GraphModule, example_inputs: list[Any], **settings: Any) -> Any:
    """Inductor as `torch.compile` would call it, with its `mode` and `options`."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = {**list_mode_options(settings.get("mode") or "default"), **(settings.get("options") or {})}
    return compile_fx(graph_module, example_inputs, config_patches=patches)


def active_flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each `FlopCounterMode` that is active on this thread."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    counters = [getattr(mode, "counter", None) for mode in modes]
    return [counter.flop_registry for counter in counters if counter is not None and hasattr(counter, "flop_registry")]


def is_fake(tensor: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The device, dtype, non_blocking flag and memory format that `Tensor.to` was given."""
    return torch._C._nn._parse_to(*args, **kwargs)


def sets_grad_mode(function: Any) -> bool:
    """Whether this is how Dynamo's graphs enter and leave `no_grad`."""
    return function is torch._C._set_grad_enabled


def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()
