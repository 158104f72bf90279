"""Finds a language model's trunk, and tells what can be known about it without running it.

The trunk turns ids into last hidden states: in a `LlamaForCausalLM`, it is `model.model`. Users change models between
calls, by adding a hook, switching an adapter or calling `train()`. So each call reads the trunk afresh into a `Trunk`,
which says whether it holds custom code (`why_unknown`), whether known code rules sharing out (`why_not_probed`), and
whether an earlier verdict of the probe still holds (`fingerprint`).
"""

import functools
import re
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from grpo_ops import _torch_internals as internals
from grpo_ops._detours import undetoured
from grpo_ops._heads import find_head
from grpo_ops._modes import autocast_dtype
from grpo_ops.distributed.wrappers import is_distributed, sharding_groups
from grpo_ops.sharing.boundary import Code, code_behind, file_of, is_accelerate_hook, is_known, name_of
from grpo_ops.sharing.call import parameters_of

_SPLITS_THE_TRUNK = re.compile(
    r"distributed.tensor|(tensor|expert|pipeline|context|sequence)_parallel\.py"
    r"|deepspeed.(moe|sequence|runtime.sequence_parallel)"
)
_PEFT_METHOD = re.compile(r"peft.tuners.")  # its hooks hand a layer something for each row or token
_SCALED_BY_LENGTH = re.compile(r"dynamic|longrope")
_ROW_WISE_VARIANTS = "Dora"  # others of PEFT's may depend on a token's place in the batch
_CONTAINERS = {nn.ModuleDict, nn.ModuleList, nn.ParameterDict}  # they never run, and are most of a model with adapters
# Attributes of these types are neither code nor switches, and are skipped.
_DATA = {int, str, type(None), tuple, list, set, dict, OrderedDict, torch.Tensor, torch.dtype, torch.device}
_REGISTRIES = {
    "transformers.modeling_utils": "ALL_ATTENTION_FUNCTIONS",
    "transformers.masking_utils": "ALL_MASK_ATTENTION_FUNCTIONS",
    "transformers.integrations.moe": "ALL_EXPERTS_FUNCTIONS",
}


def base_model_of(model: Any) -> nn.Module:
    """The language model within PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def trunks_of(model: nn.Module) -> list[nn.Module]:
    """The child that turns ids into hidden states, and within it each module that it merely wraps.

    The model may call any of these. One without such a child is its own trunk.
    """
    head = find_head(model)
    for child in model.children():
        chain = [child]
        while len(inner := list(chain[-1].children())) == 1 and not isinstance(inner[0], nn.ModuleList):
            chain += inner
        holds_head = head is not None and find_head(chain[-1]) is head
        takes_ids = "input_ids" in parameters_of(chain[-1])
        if takes_ids and not holds_head and any(isinstance(each, nn.ModuleList) for each in chain[-1].modules()):
            return chain
    return [model]


class Trunk:
    """A snapshot of `module`, the trunk of `model`, for one call on `device`: by default, that of its weights.

    Hooks on `module` itself do not count, since they always see the ordinary batch.
    """

    def __init__(self, model: nn.Module, module: nn.Module, device: torch.device | None = None) -> None:
        self.model, self.module = model, module
        self.has_head = module is model
        self.device = device or next((each.device for each in module.parameters()), torch.device("cpu"))
        every = [each for each in internals.module_parents(module) if type(each) not in _CONTAINERS]
        head = find_head(model) if self.has_head else None
        self.outside = {module, *(() if head is None else head.modules())}  # never run on the distinct tokens alone
        self.modules = every[1:]
        self._kinds = {type(each): each for each in every}
        self._configs: dict[int, Any] = {}
        self._attached: list[tuple[nn.Module, object]] = []  # functions that modules hold as attributes
        self._variants: list[tuple[nn.Module, object]] = []  # LoRA's variants, such as DoRA
        self._settings = [self._read(each) for each in every]
        self._hook_tables = internals.hook_tables(self.modules)

        # Each of these maps a piece of code to the module that has it, for the warning.
        seen: dict[int, object] = {id(each): each for each in (model, *every)}  # modules are judged by their classes
        classes = [(owner, kind) for kind, owner in (self._kinds | internals.parameter_kinds(every)).items()]
        registered = [(module, each) for each in self._registered_functions()]
        self._class_code = _code_in(classes, seen)
        self._hook_code = _code_in(self._hooks(), seen)
        self._added_code = _code_in([*self._attached, *self._variants, *registered], seen)

    def _read(self, module: Any) -> tuple[object, ...]:
        """Returns a module's switches, and collects its config and the functions that it holds.

        It does all that in one loop because it runs for thousands of modules at each call, while a GPU waits.
        """
        attributes = vars(module).copy()  # another thread may add a detour
        settings: list[object] = [id(module), type(module)]
        for name, value in attributes.items():
            if (kind := type(value)) in _DATA:
                continue
            if kind is bool:
                if value and name[0] != "_":
                    settings.append(name)
            elif kind is float:  # a rate of dropout, jitter or noise
                settings.append(value == 0)
            elif name == "config" and hasattr(value, "__dict__"):
                self._configs[id(value)] = value
            elif name != internals.COMPILED_CALL and (callable(value) or is_accelerate_hook(value)):
                self._attached.append((module, undetoured(value)))
        if "merged_adapters" in attributes:  # one of PEFT's layers
            settings += module.disable_adapters, module.merged, *module.active_adapters
            self._variants += [(module, each) for each in attributes.get("lora_variant", {}).values()]
        return tuple(settings)

    def _hooks(self) -> list[tuple[nn.Module | None, object]]:
        hooks = [(owner, hook) for owner, table in self._hook_tables or () for hook in list(table.values())]
        hooks += [(None, mode) for mode in internals.function_modes()]  # these hook every call of a torch function
        # Ours come and go, and are no reason to probe again.
        return [each for each in hooks if not getattr(each[1], "__module__", "").startswith("grpo_ops.")]

    def _registered_functions(self) -> list[object]:
        """The functions that transformers looks up by name, for attention, masks and experts."""
        registries = [getattr(sys.modules.get(place), name, {}) for place, name in _REGISTRIES.items()]
        return [each[name] for each in registries for name in self.implementations if name in each]

    @functools.cached_property
    def groups(self) -> list["torch.distributed.ProcessGroup"]:
        """The process groups over which its weights are sharded."""
        return sharding_groups(self.module)

    @functools.cached_property
    def identity(self) -> int:
        """Changes when a module is added, removed, or replaced by one of another kind."""
        return hash(tuple(map(type, self.modules)))

    @functools.cached_property
    def implementations(self) -> list[str]:
        """The implementations of attention and of experts that its configs name, such as "sdpa"."""
        settings = (each for config in self._configs.values() for each in vars(config).copy().items())
        return [value for name, value in settings if "implementation" in name and isinstance(value, str)]

    @functools.cached_property
    def fingerprint(self) -> int:
        """Changes when the trunk must be probed again."""
        dtypes = getattr(next(self.module.parameters(), None), "dtype", None), autocast_dtype(self.device)
        configs = [_values_of(each) for each in self._configs.values()]
        return hash((self.device.type, *dtypes, *configs, *self._settings, frozenset(map(id, self._code))))

    @property
    def _code(self) -> dict[Code, nn.Module | None]:
        return self._class_code | self._hook_code | self._added_code

    @functools.cached_property
    def why_unknown(self) -> str | None:
        """Names the first piece of custom code, if there is any."""
        if self._hook_tables is None:
            return "its hooks cannot be listed"
        for code, owner in self._code.items():
            if not is_known(code):
                name, place = name_of(code), self._place_of(owner)
                what = f"its {name} ({place})" if code is type(owner) else f"{name}, on {place},"
                return (
                    f"{what} is custom code: if that treats each token by itself and keeps no state, call "
                    "grpo_ops.compile(model, share_prefixes=True)"
                )
        return None

    def _place_of(self, owner: nn.Module | None) -> str:
        names = (name for name, each in self.model.named_modules() if each is owner)
        return next(names, "every module") or "the model"

    def why_not_probed(self) -> str | None:
        """Names known code that cannot share, where the probe would miss that or would itself do harm."""
        added = [*self._kinds, *self._hook_code, *self._added_code]
        if is_distributed() and any(_SPLITS_THE_TRUNK.search(file_of(each)) for each in added):
            return "its trunk is split over ranks, which may need a certain number of tokens"
        if hooks := [each for each in self._hook_code if _PEFT_METHOD.search(file_of(each))]:
            return f"its adapters have a hook, {name_of(hooks[0])}, that expects the ordinary batch"
        for name in (type(each).__name__ for _, each in self._variants):
            if not name.startswith(_ROW_WISE_VARIANTS):
                return f"its adapters are of the variant {name}"
        for table in (each for each in self.modules if isinstance(each, nn.Embedding)):
            if table.scale_grad_by_freq or table.max_norm:
                option = "scale_grad_by_freq" if table.scale_grad_by_freq else "max_norm"
                return f"an embedding has {option}, and so depends on which tokens it is given"
        return None

    def why_not_carried(self) -> str | None:
        """Names what is decided once for a whole pass, and so could differ between a prefix and the rest of its row."""
        for module in (self.module, *self.modules):
            if _SCALED_BY_LENGTH.search(str(vars(module).get("rope_type"))):
                return "its rotary embedding depends on the length of the row"
            if module.training and vars(module).get("layerdrop"):
                return "it drops layers at random"
        return None

    def has_compiled_parts(self, besides: Sequence[nn.Module]) -> bool:
        is_wrapped = any(kind.__module__.startswith("torch._dynamo") for kind in self._kinds)
        return is_wrapped or not set(besides).issuperset(internals.compiled_among([self.module, *self.modules]))


def _code_in(
    callables: Sequence[tuple[nn.Module | None, object]], seen: dict[int, object]
) -> dict[Code, nn.Module | None]:
    return {code: owner for owner, each in callables for code in code_behind([each], seen)}


def _values_of(config: object) -> tuple[object, ...]:
    values = vars(config).copy().items()
    return tuple((name, _values_of(each) if hasattr(each, "to_dict") else repr(each)) for name, each in values)
