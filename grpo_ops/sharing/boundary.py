"""The boundary: tells code that ships with known packages from custom code.

A module that counts its tokens, steers the last positions or has a backward pass of its own would see other tokens in
a shared batch, and no trial run can find every such thing. So by default only known code shares.

Code is judged by the file that it comes from, since `functools.wraps` copies a function's name and module. Wrappers are
looked through, so a user's function stays custom inside one of torch's:

    wrapped = torch.no_grad()(my_forward)
    all(map(is_known, code_behind([wrapped], {})))  # False
"""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from grpo_ops._torch_internals import CUSTOM_OP_FUNCTION

_TESTED = "torch transformers peft accelerate trl verl bitsandbytes torchao deepspeed liger_kernel kernels grpo_ops"
_CALLED_BY_TRANSFORMERS = "flash_attn flash_attn_interface fla mamba_ssm causal_conv1d einops timm numpy"
_KNOWN_PACKAGES = f"{_TESTED} {_CALLED_BY_TRANSFORMERS} huggingface_hub typing_extensions".split()
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Code in these modules calls helpers by name, which people patch (`rotate_half`, `F.silu`). So names are followed too.
_MODEL_CODE = (
    "transformers.models.",
    "transformers.integrations.",
    "transformers.masking_utils",
    "transformers.activations",
    "torch.nn.modules.",
)
# These classes are torch's own or Python's, but their instances run anybody's code.
_HOLDS_ANY_CODE = "ScriptModule", "ScriptFunction", "OpOverload", "OpOverloadPacket", "Mock", "MagicMock"
# Observers keep statistics behind a switch that is a tensor, so a trunk's fingerprint would not show it change.
_OBSERVERS = os.path.join("torch", "ao", "quantization", "")

Code = CodeType | type


def code_behind(callables: Iterable[object], seen: dict[int, object]) -> Iterator[Code]:
    """Yields the code of these functions, classes and objects, and of all that the known ones among them wrap.

    It skips whatever is in `seen`, by id, and adds the rest to it.
    """
    pending = list(callables)
    for each in pending:
        if each is None or id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, functools.partial):
            pending += [each.func, *filter(callable, [*each.args, *each.keywords.values()])]
        elif isinstance(each, (MethodType, BuiltinMethodType)):  # such as a module's call, or a Function's `apply`
            owner = each.__self__ if isinstance(each.__self__, (type, nn.Module)) else None
            pending += [getattr(each, "__func__", None), owner]
        elif isinstance(each, FunctionType):
            yield each.__code__
            pending += _called_by(each) if is_known(each.__code__) else ()
        elif isinstance(each, type):
            yield each
            pending += [*each.__bases__, *_methods_of(each)] if is_known(each) else ()
        else:
            pending += [type(each), *(_wrapped_by(each) if is_known(type(each)) else ())]


def _called_by(function: FunctionType) -> list[object]:
    found = _wrapped_by(function)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # its variable is not set
            found.append(cell.cell_contents)
    if function.__globals__.get("__name__", "").startswith(_MODEL_CODE):
        scopes = function.__globals__, vars(nn.functional), vars(torch)
        found += [scope.get(name) for scope in scopes for name in function.__code__.co_names]
    return list(filter(callable, found))


def _wrapped_by(wrapper: object) -> list[object]:
    """A compiled model's `forward` holds the original as `inner`, and accelerate chains its hooks in `hooks`."""
    if isinstance(wrapper, nn.Module):
        return [*wrapper.children(), vars(wrapper).get("forward")]
    hooks = getattr(wrapper, "hooks", ()) if is_accelerate_hook(wrapper) else ()
    return [*hooks, *(getattr(wrapper, name, None) for name in ("__wrapped__", "inner", CUSTOM_OP_FUNCTION))]


def is_accelerate_hook(value: object) -> bool:
    return hasattr(value, "pre_forward")


def _methods_of(kind: type) -> list[FunctionType]:
    """The methods that may run in a forward pass. Bases like `PreTrainedModel` have hundreds that never do."""
    has_forward = kind is not nn.Module and "forward" in vars(kind)
    names = vars(kind).keys() - {"__init__"} if has_forward else ["__call__"]
    return [each for name in sorted(names) if isinstance(each := vars(kind).get(name), FunctionType)]


def file_of(code: Code) -> str:
    if isinstance(code, CodeType):
        return code.co_filename
    if code.__module__.partition(".")[0] in sys.stdlib_module_names:
        return "<frozen>"
    return getattr(sys.modules.get(code.__module__), "__file__", None) or ""


def name_of(code: Code) -> str:
    return code.co_qualname if isinstance(code, CodeType) else code.__name__


def is_known(code: Code) -> bool:
    return name_of(code) not in _HOLDS_ANY_CODE and _is_known_file(file_of(code))


@functools.cache
def _is_known_file(file: str) -> bool:
    if _is_standard_library(file):  # it only wraps the code of others
        return True
    if _OBSERVERS in file:
        return False
    hub_kernels: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return _is_within(file, [*map(sys.modules.get, _KNOWN_PACKAGES), *(each.module for each in hub_kernels)])


def _is_standard_library(file: str) -> bool:
    if not file.startswith(_STANDARD_LIBRARY):
        return file.startswith("<frozen")
    top = PurePath(file.removeprefix(_STANDARD_LIBRARY)).parts[0]  # site-packages may be in the same folder
    return top.removesuffix(".py") in sys.stdlib_module_names


def _is_within(file: str, packages: Iterable[ModuleType | None]) -> bool:
    return any(
        file == getattr(each, "__file__", None)
        or any(file.startswith(folder + os.sep) for folder in getattr(each, "__path__", ()))
        for each in packages
    )
