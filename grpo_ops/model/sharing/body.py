"""What can be told about a model without running it: what it is made of, and what rules sharing out."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from grpo_ops import _torch_internals as internals
from grpo_ops._modes import autocast_dtype
from grpo_ops.distributed.wrappers import is_distributed, is_sharded
from grpo_ops.model.capture import find_head
from grpo_ops.model.detours import undetoured
from grpo_ops.model.sharing.call import text_config

# Their hooks gather weights, move tensors or collect outputs, whatever shape those have.
_KNOWN_HOOKS = "torch.", "deepspeed.", "accelerate.", "transformers.", "trl.", "grpo_ops.", "peft.utils.", "peft.peft_"
_SPLITS_THE_TRUNK = re.compile(r"distributed.tensor|(tensor|expert|pipeline|context|sequence)_parallel\.py")
_CONTAINERS = {nn.ModuleDict, nn.ModuleList, nn.ParameterDict}  # they never run, and are most of a model with adapters
_ROW_WISE_VARIANTS = "Dora"  # others of PEFT's may depend on a token's place in the batch


def base_model_of(model: Any) -> nn.Module:
    """The language model within PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def implementations_of(model: nn.Module) -> list[str]:
    """Those that its config names, for attention and for experts."""
    settings = getattr(text_config(model), "__dict__", {})
    return [str(value) for name, value in settings.items() if "implementation" in name]


class Body:
    """A language model's modules, without itself and its head: these two always get the ordinary batch."""

    def __init__(self, model: nn.Module) -> None:
        head = find_head(model)
        self.model, self.outside = model, {model, *(() if head is None else head.modules())}
        every = internals.module_parents(model)
        self.modules = [module for module in every if type(module) not in _CONTAINERS and module not in self.outside]

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.model.parameters()), torch.device("cpu"))

    @property
    def is_probed_in_grad_mode(self) -> bool:
        """Some loss terms are made only in that mode. But a sharded model's hooks would wait for a backward pass."""
        return self.model.training and not torch.is_inference_mode_enabled() and not is_sharded(self.model)

    @functools.cached_property
    def identity(self) -> int:
        """Changes when a module is added, removed, or replaced by one of another kind."""
        return hash(tuple(map(type, self.modules)))

    def fingerprint(self, device: torch.device) -> int:
        """Changes when the model must be probed again; if it is sharded, never for what one rank may do alone."""
        settings = *implementations_of(self.model), getattr(text_config(self.model), "is_causal", True)
        dtypes = [getattr(next(self.model.parameters(), None), "dtype", None), autocast_dtype(device)]
        whole = device.type, self.model.training, self.is_probed_in_grad_mode, self._is_split, *settings, *dtypes
        forwards = [_code_of(kind.forward) for kind in self._kinds]
        noted: set[type] = {float} if is_sharded(self.model) else {float, bool, torch.Tensor}
        return hash((*whole, *forwards, *[_signature(module, noted) for module in self.modules]))

    @functools.cached_property
    def _kinds(self) -> list[type[nn.Module]]:
        return list(dict.fromkeys(map(type, self.modules)))

    @functools.cached_property
    def _hook_tables(self) -> list[tuple[nn.Module | None, dict[int, Any]]] | None:
        return internals.hook_tables(self.modules)

    @functools.cached_property
    def _is_split(self) -> bool:
        """By tensor parallelism or its like, whose code runs in hooks or in place of a `forward`."""
        if not is_distributed():
            return False
        functions = [undetoured(vars(each).get("forward")) for each in (self.model, *self.modules)]
        functions += [hook for _, table in self._hook_tables or () for hook in list(table.values())]
        files = {getattr(getattr(_function_of(each), "__code__", None), "co_filename", "") for each in functions}
        return any(map(_SPLITS_THE_TRUNK.search, files))

    def why_not_probed(self) -> str | None:
        if self._is_split:
            return "its trunk is split over ranks, which may need a certain number of tokens"
        for module in self.modules:
            for variant in vars(module).get("lora_variant", {}).values():
                if not type(variant).__name__.startswith(_ROW_WISE_VARIANTS):
                    return f"its adapters are of the variant {type(variant).__name__}"
        return None

    def why_hooked(self) -> str | None:
        if (tables := self._hook_tables) is None:
            return "its hooks cannot be listed"
        for module, table in tables:
            for hook in (_function_of(each) for each in list(table.values()) if not is_known_hook(each)):
                place, name = type(module).__name__, getattr(hook, "__name__", type(hook).__name__)
                return f"a hook on {'every module' if module is None else place}, {name}, expects the ordinary batch"
        return None

    def has_compiled_parts(self, besides: Sequence[nn.Module]) -> bool:
        is_wrapped = any(kind.__module__.startswith("torch._dynamo") for kind in self._kinds)
        return is_wrapped or not set(besides).issuperset(internals.compiled_among(self.modules))


def _signature(module: Any, noted: set[type]) -> tuple[Any, ...]:
    """Runs for thousands of modules at each call, while a GPU waits."""
    attributes = vars(module)
    signature = [id(module), type(module), module.training]
    for name, value in attributes.items():
        if type(value) not in noted or value is False:
            continue
        if type(value) is float:  # a rate of dropout, jitter or noise
            signature.append(value == 0)
        elif name[0] != "_":  # a flag that is on, or a tensor that is neither a parameter nor a buffer
            signature.append(name)
    if "forward" in attributes and (own := _code_of(attributes["forward"])) != _code_of(type(module).forward):
        signature.append(own)
    if "merged_adapters" in attributes:
        signature += module.disable_adapters, module.merged, *module.active_adapters
    return tuple(signature)


def _code_of(forward: Any) -> int:
    function = _function_of(undetoured(forward))
    return id(getattr(function, "__code__", type(function)))


def _function_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__func__", function)


def origin_of(hook: Any) -> str:
    return f"{getattr(_function_of(hook), '__module__', '')}."


def is_known_hook(hook: Any) -> bool:
    return origin_of(hook).startswith(_KNOWN_HOOKS) and "neftune" not in getattr(_function_of(hook), "__name__", "")
