"""Tells whether transformers' attention and mask functions are as it ships them. Only then can the op do their work."""

import os
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch


def stock_attention() -> dict[str, Callable[..., Any]]:
    """Its attention functions, less any that has been patched, or whose kernel has, as for sequence parallelism."""
    from transformers.integrations import flash_attention as flash
    from transformers.integrations import flex_attention as flex
    from transformers.integrations import sdpa_attention as sdpa

    calls = {
        "sdpa": (sdpa.sdpa_attention_forward, torch.nn.functional.scaled_dot_product_attention),
        "flash": (flash.flash_attention_forward, flash._flash_attention_forward),
        "flex": (flex.flex_attention_forward, flex.compile_friendly_flex_attention),
    }
    return {name: functions[0] for name, functions in calls.items() if all(map(_is_stock, functions))}


def is_causal_mask(build: Callable[..., Any], mask_function: Any, window: int | None) -> bool:
    """Whether `build` makes the causal mask of `mask_function`, within `window` if there is one, at every length."""
    from transformers import masking_utils as masking

    causal = masking.causal_mask_function if window is None else masking.sliding_window_causal_mask_function(window)
    return _is_stock(build) and _is_same(mask_function, causal)


def _is_same(first: Any, second: Any) -> bool:
    """Closures with the same code and contents give the same mask, so none need be built and compared."""
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if not callable(first):
        return bool(first == second)
    contents = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (first, second))
    return _is_stock(first) and first.__code__ is second.__code__ and _is_same(*contents)


def _is_stock(function: Any) -> bool:
    """By the file of its code, since `functools.wraps` copies the names."""
    import transformers

    folders = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, transformers))
    code = getattr(function, "__code__", None)
    return isinstance(function, BuiltinFunctionType) if code is None else code.co_filename.startswith(folders)
