"""Puts an adapter in front of an autograd function, now or whenever its module is imported."""

import importlib.abc
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from grpo_ops.deferred.state import is_plainly_deferred

Adapter = Callable[..., Any]  # takes the arguments of the function's forward by name; NotImplemented declines
Handler = Callable[..., Any]  # takes the function, and then the arguments of its `apply`; likewise


def put_in_front(module_name: str, class_name: str, handler: Handler) -> None:
    def change(module: ModuleType) -> None:
        if (function := getattr(module, class_name, None)) is None:
            return
        own = vars(function).get("apply")

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            if cls is function and (result := handler(function, *args, **kwargs)) is not NotImplemented:
                return result
            return (super(function, cls).apply if own is None else own.__get__(None, cls))(*args, **kwargs)

        function.apply = classmethod(apply)

    sys.meta_path.insert(0, _AfterImport(module_name, change))
    if (module := sys.modules.get(module_name)) is not None:
        change(module)


def for_deferred_logits(adapter: Adapter) -> Handler:
    def handle(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and is_plainly_deferred(args[0])):
            return NotImplemented
        bound = inspect.signature(function.forward).bind(None, *args, **kwargs)
        bound.apply_defaults()
        named = dict(list(bound.arguments.items())[1:])
        # A release with an argument that the adapter does not know gets real logits, and the user a warning.
        return adapter(**named) if named.keys() <= inspect.signature(adapter).parameters.keys() else NotImplemented

    return handle


class _AfterImport(importlib.abc.MetaPathFinder):
    """Some trainers import a kernel inside the function that calls it, after the logits have been made."""

    def __init__(self, name: str, change: Callable[[ModuleType], None]) -> None:
        self._name, self._change = name, change

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Changing(spec.loader, self._change)
        return spec


class _Changing(importlib.abc.Loader):
    def __init__(self, loader: Any, change: Callable[[ModuleType], None]) -> None:
        self._loader, self._change = loader, change

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader  # Triton reads its kernels' source through it
        self._loader.exec_module(module)
        self._change(module)
