"""Imports other trainers' unedited modules, without their packages' start-up code and missing requirements."""

import contextlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import pytest
import torch

from tests.integrations.conftest import checkpoint  # noqa: F401


@pytest.fixture
def load(request, monkeypatch):
    """`load(release, module)`. The packages in `bare` skip their `__init__`, and the modules in `absent` are mocks."""
    folder, packages = Path(request.config.getoption("--trainers")).resolve(), set()

    def forget(package):
        for name in [name for name in sys.modules if name.split(".")[0] == package]:
            del sys.modules[name]

    def load(release, module, *, bare=(), absent=(), now=True):
        (path,) = folder.glob(f"{release}*")
        if (package := module.split(".")[0]) not in packages:
            packages.add(package)
            forget(package)
        monkeypatch.syspath_prepend(path)
        for name in bare:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(path.joinpath(*name.split(".")))]
        for name in absent:
            monkeypatch.setitem(sys.modules, name, MagicMock())
        return importlib.import_module(module) if now else None

    yield load
    for package in packages:
        forget(package)


@pytest.fixture
def flash_attn(load, monkeypatch):
    """Makes its cross-entropy importable, and returns a function that imports it."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    name = "flash_attn.ops.triton.cross_entropy"
    load("flash-attn", name, bare=["flash_attn"], now=False)
    return lambda: importlib.import_module(name)
