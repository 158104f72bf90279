"""Walks nested arguments. torch's pytree leaves reference cycles behind."""

from collections.abc import Callable
from typing import Any

_CONTAINERS = tuple, list, dict, slice


def map_nested(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` inside tuples, lists, dicts and slices."""
    if not isinstance(value, _CONTAINERS):
        return function(value)
    if isinstance(value, slice):
        return slice(*map_nested((value.start, value.stop, value.step), function))
    if isinstance(value, dict):
        return {key: map_nested(item, function) for key, item in value.items()} if value else {}
    items = [map_nested(item, function) if isinstance(item, _CONTAINERS) else function(item) for item in value]
    if type(value) is tuple:
        return tuple(items)
    is_named_result = hasattr(value, "n_fields")  # such as that of topk
    return type(value)(items) if is_named_result else tuple(items) if isinstance(value, tuple) else items


def nested_leaves(value: Any) -> list[Any]:
    leaves, pending = [], [value]
    while pending:
        if not isinstance(value := pending.pop(), _CONTAINERS):
            leaves.append(value)
        elif isinstance(value, slice):
            pending += value.step, value.stop, value.start
        else:
            pending += reversed(value.values() if isinstance(value, dict) else value)
    return leaves
