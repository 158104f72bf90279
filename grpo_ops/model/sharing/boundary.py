"""Tells code that ships with known packages from anybody else's.

A module that counts its tokens, steers the last positions or has a backward pass of its own would see other tokens in
a shared batch, and no trial run can find every such thing. So only known code shares by default.
"""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_TESTED = "torch transformers peft accelerate trl verl bitsandbytes torchao deepspeed liger_kernel kernels grpo_ops"
_CALLED_BY_TRANSFORMERS = "flash_attn flash_attn_interface fla mamba_ssm causal_conv1d einops timm numpy"
_KNOWN_PACKAGES = f"{_TESTED} {_CALLED_BY_TRANSFORMERS} huggingface_hub typing_extensions".split()
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MODEL_CODE = "transformers.models.", "transformers.integrations.", "transformers.masking_utils"
_FUNCTIONS = FunctionType, MethodType, functools.partial

Code = CodeType | type


def code_behind(callables: Iterable[Any], seen: dict[int, Any]) -> Iterator[Code]:
    """The code of these functions, classes and objects, and of all that they wrap, unless it is `seen` already."""
    pending = list(callables)
    for each in pending:
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, functools.partial):
            pending += [each.func, *_functions_among([*each.args, *each.keywords.values()])]
        elif isinstance(each, MethodType):
            pending.append(each.__func__)
        elif isinstance(each, FunctionType):
            yield each.__code__
            pending += _called_by(each) if is_known(each.__code__) else ()
        elif isinstance(each, type):
            yield each
            pending += [*each.__bases__, *_methods_of(each)] if is_known(each) else ()
        else:
            pending += [type(each), *(_wrapped_by(each) if is_known(type(each)) else ())]


def _called_by(function: FunctionType) -> list[Any]:
    """What a decorator wraps; and in a model's file, the helpers that people replace, such as `rotate_half`."""
    found = _wrapped_by(function)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # its variable is not set
            found += _functions_among([cell.cell_contents])
    if function.__globals__.get("__name__", "").startswith(_MODEL_CODE):
        found += filter(callable, map(function.__globals__.get, function.__code__.co_names))
    return found


def _wrapped_by(wrapper: Any) -> list[Any]:
    """`inner` is that of a compiled model's `forward`, and `hooks` are accelerate's."""
    if isinstance(wrapper, nn.Module):
        return []
    hooks = getattr(wrapper, "hooks", ()) if hasattr(wrapper, "pre_forward") else ()
    return [*hooks, *(getattr(wrapper, name) for name in ("__wrapped__", "inner") if hasattr(wrapper, name))]


def _methods_of(kind: type) -> list[Any]:
    """Those of a class with a `forward`. Its bases, such as `PreTrainedModel`, have hundreds that never run in it."""
    if kind is nn.Module or "forward" not in vars(kind):
        return []
    return _functions_among(each for name, each in vars(kind).items() if name != "__init__")


def _functions_among(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if isinstance(each, _FUNCTIONS)]


def file_of(code: Code) -> str:
    """Since `functools.wraps` copies a function's name and module, only its file says whose it is."""
    if isinstance(code, CodeType):
        return code.co_filename
    if code.__module__.partition(".")[0] in sys.stdlib_module_names:
        return "<frozen>"
    return getattr(sys.modules.get(code.__module__), "__file__", None) or ""


def name_of(code: Code) -> str:
    return code.co_qualname if isinstance(code, CodeType) else code.__name__


def is_known(code: Code) -> bool:
    # TorchScript's classes are torch's own, whatever code they hold.
    return name_of(code) not in ("ScriptModule", "ScriptFunction") and _is_known_file(file_of(code))


@functools.cache
def _is_known_file(file: str) -> bool:
    """The standard library only wraps the code of others."""
    top = PurePath(file.removeprefix(_STANDARD_LIBRARY)).parts[0] if file.startswith(_STANDARD_LIBRARY) else ""
    if file.startswith("<frozen") or top.removesuffix(".py") in sys.stdlib_module_names:
        return True
    hub_kernels: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return is_within(file, [*map(sys.modules.get, _KNOWN_PACKAGES), *(each.module for each in hub_kernels)])


def is_within(file: str, packages: Iterable[ModuleType | None]) -> bool:
    return any(
        file == getattr(each, "__file__", None)
        or any(file.startswith(folder + os.sep) for folder in getattr(each, "__path__", ()))
        for each in packages
    )
