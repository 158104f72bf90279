"""Notices when the library catches an error that torch raised on real data.

On a CPU such an error is an exception. On a GPU it is an assertion in the kernel, and the process is lost.
"""

import ast
import functools
import importlib
import re
import sys
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import grpo_ops

_BROAD = {"RuntimeError", "IndexError", "LookupError", "Exception", "BaseException"}
errors = []  # since the test began
# The probe gives a model shapes that it may not expect. Those errors arise on the host; an index's would not.
_ONLY_INDICES_COUNT = {"_why_it_fails"}


class _Watch(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.raised = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        try:
            return function(*args, **(kwargs or {}))
        except (RuntimeError, IndexError) as error:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if tensors and not any(tensor.is_meta or is_fake(tensor) for tensor in tensors):
                self.raised.append((function, error))
            raise


def watched(function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        watch = _Watch()
        try:
            with watch:
                return function(*args, **kwargs)
        finally:
            passing_on = id(sys.exc_info()[1])  # the exception itself would close a reference cycle with this frame
            caught = [(call, error) for call, error in watch.raised if id(error) != passing_on]
            if function.__name__ in _ONLY_INDICES_COUNT:
                caught = [(call, error) for call, error in caught if re.search("out of (range|bounds)", str(error))]
            errors.extend(f"{function.__qualname__} caught {error!r} from {call}" for call, error in caught)

    return run


def _catches_broadly(node):
    handlers = [handler for handler in ast.walk(node) if isinstance(handler, ast.ExceptHandler)]
    suppressions = [
        call for call in ast.walk(node) if isinstance(call, ast.Call) and "suppress" in ast.unparse(call.func)
    ]
    caught = [handler.type or ast.Name("BaseException") for handler in handlers] + suppressions
    return any(isinstance(name, ast.Name) and name.id in _BROAD for part in caught for name in ast.walk(part))


def catchers():
    """The owner and name of each function that could catch one. The commands print what they catch."""
    package = Path(grpo_ops.__file__).parent
    for path in sorted(set(package.rglob("*.py")) - set(package.glob("cli/*.py"))):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for top in filter(_catches_broadly, ast.parse(path.read_text()).body):
            if isinstance(top, ast.ClassDef):
                owner = getattr(importlib.import_module(module), top.name)
                yield from ((owner, method.name) for method in filter(_catches_broadly, top.body))
            else:
                yield importlib.import_module(module), top.name


def install():
    for owner, name in list(catchers()):
        function = vars(owner)[name]
        replacement = watched(function)
        replacement.__dict__.update({key: getattr(function, key) for key in ["cache_clear"] if hasattr(function, key)})
        importers = [module for key, module in sys.modules.items() if key.startswith("grpo_ops.") and module]
        for holder in (owner, *importers):
            if vars(holder).get(name) is function:
                setattr(holder, name, replacement)
