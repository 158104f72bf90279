"""Imports other trainers' unedited modules, without their start-up code and their missing requirements."""

import abc
import contextlib
import importlib.abc
import importlib.machinery
import sys
from pathlib import Path
from unittest import mock

import torch


class _Blank(abc.ABCMeta):
    """Stands for a base class, a decorator, a type or a constant. Code that needs its result fails."""

    register = property(lambda _: _blank("register"))  # not that of abstract classes

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _blank(name)

    def __call__(cls, *args, **kwargs):
        if not vars(cls).get("is_blank"):
            return super().__call__(*args, **kwargs)
        return args[0] if len(args) == 1 and callable(args[0]) else cls

    def __bool__(cls):
        return False  # as the answer to `is_vllm_available()`

    def __getitem__(cls, _):
        return cls


def _blank(name):
    return _Blank(name, (), {"is_blank": True})


class _Blanking(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages, real):
        self.packages, self.real = packages, real

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] not in self.packages or name in self.real:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        found = importlib.machinery.PathFinder.find_spec(name, path)
        spec.submodule_search_locations = list((found and found.submodule_search_locations) or [])
        return spec

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__") or f"{module.__name__}.{name}" in self.real:
                raise AttributeError(name)
            return _blank(name)

        module.__getattr__ = attribute


class Releases(contextlib.ExitStack):
    """What it has imported or replaced is gone when it closes."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder).resolve()

    def add(self, release, package, *, only=None, absent=()):
        """With `only`, all of the package's other modules are blanks, as are the packages in `absent`."""
        (path,) = self.folder.glob(f"{release}*")
        self.enter_context(mock.patch.object(sys, "path", [str(path), *sys.path]))
        packages = {package, *absent}
        self.callback(sys.modules.update, _forget(packages))
        self.callback(_forget, packages)
        finder = _Blanking(set(absent) if only is None else packages, only or ())
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), finder)
        self.callback(sys.meta_path.remove, finder)

    def load(self, release, *modules, absent=()):
        """The first of `modules`."""
        self.add(release, modules[0].split(".")[0], only=modules, absent=absent)
        return importlib.import_module(modules[0])

    def replace(self, owner, name, value):
        self.enter_context(mock.patch.object(owner, name, value))

    def add_flash_attention(self):
        """Makes its cross-entropy and its unpadding importable, and returns a function that imports the first."""
        name = "flash_attn.ops.triton.cross_entropy"
        if not torch.cuda.is_available():
            self.replace(torch.cuda, "device", lambda _: contextlib.nullcontext())
        self.add("flash-attn", "flash_attn", only=[name, "flash_attn.bert_padding"])
        return lambda: importlib.import_module(name)


def _forget(packages):
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages}
