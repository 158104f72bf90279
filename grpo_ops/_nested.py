"""Walks nested arguments. torch's pytree leaves reference cycles behind."""

from collections.abc import Callable
from typing import Any


def map_nested(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` inside tuples, lists, dicts and slices."""
    if not isinstance(value, (tuple, list, dict, slice)):
        return function(value)
    if isinstance(value, slice):
        return slice(*map_nested((value.start, value.stop, value.step), function))
    if isinstance(value, dict):
        return {key: map_nested(item, function) for key, item in value.items()}
    items = [map_nested(item, function) for item in value]
    is_named_result = hasattr(value, "n_fields")  # such as that of topk
    return type(value)(items) if is_named_result else tuple(items) if isinstance(value, tuple) else items


def nested_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_nested(value, leaves.append)
    return leaves
