"""Walks arguments that are nested in tuples, lists, dicts and slices.

torch's pytree would do, but it leaves reference cycles, which keep tensors alive until the garbage collector runs.
"""

from collections.abc import Callable
from typing import Any

_CONTAINERS = tuple, list, dict, slice


def map_nested(value: Any, function: Callable[[Any], Any]) -> Any:
    """Returns a copy of the containers, with `function` applied to each leaf."""
    if not isinstance(value, _CONTAINERS):
        return function(value)
    if isinstance(value, slice):
        return slice(*map_nested((value.start, value.stop, value.step), function))
    if isinstance(value, dict):
        return {key: map_nested(item, function) for key, item in value.items()} if value else {}
    items = [map_nested(item, function) if isinstance(item, _CONTAINERS) else function(item) for item in value]
    if type(value) is tuple:
        return tuple(items)
    if hasattr(value, "n_fields"):  # a named result of torch's, such as that of topk
        return type(value)(items)
    return tuple(items) if isinstance(value, tuple) else items


def nested_leaves(value: Any) -> list[Any]:
    leaves, pending = [], [value]
    while pending:
        value = pending.pop()
        if not isinstance(value, _CONTAINERS):
            leaves.append(value)
        elif isinstance(value, slice):
            pending += value.step, value.stop, value.start
        else:
            pending += reversed(value.values() if isinstance(value, dict) else value)
    return leaves
