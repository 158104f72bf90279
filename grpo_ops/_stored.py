"""Lets pickles from earlier releases load, although the code that they name has moved.

A pickle stores a class or a function as its import path. `torch.save(model)` of a compiled model thus names
`grpo_ops.model.overrides.State`, and earlier releases wrote `grpo_ops.compilation.overrides.State`. When you move a
public name, or anything that a compiled model holds, add its old path to the table.

`LossOutput`, `LossConfig` and `KernelOptions` must not move at all. `torch.load` compares the path in a file with the
present path of each class on its allow-list, and never looks here.
"""

import importlib
import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old path, and where the object is now. Both are relative to the package.
MOVED = {
    "compilation.compile:compile": "model.compile:compile",
    "compilation.compile:uncompile": "model.compile:uncompile",
    "compilation.explain:explain": "model.explanation:explain",
    "compilation.overrides:Override": "model.overrides:Override",
    "compilation.overrides:State": "model.overrides:State",
    "compilation.overrides:forward": "model.overrides:forward",
    "compilation.overrides:generate": "model.overrides:generate",
    "compilation.overrides:rebuild": "model.overrides:rebuild",
    "deferred.defer:defer_logits": "logits.defer:defer_logits",
    "deferred.roots:Policy": "logits.reporting:Reporter",
    "deferred.tensor:DeferredLogits": "logits.tensor:DeferredLogits",
    "logprobs:selective_log_softmax": "api.logprobs:selective_log_softmax",
    "loss:grpo_loss": "api.grpo:grpo_loss",
    "loss:loss_from_logprobs": "api.grpo:loss_from_logprobs",
    "tracing:profile": "api.profiler:profile",
    "trainer.forward:completion_forward": "step.forward:completion_forward",
    "trainer.generation:generation_mode": "step.generation:generation_mode",
}


def register_old_paths() -> None:
    """Runs when the package is imported, which `pickle` does by itself before it looks for a module within it."""
    for old, new in MOVED.items():
        module, name = old.split(":")
        setattr(_module_at(f"grpo_ops.{module}"), name, pkgutil.resolve_name(f"grpo_ops.{new}"))


def _module_at(path: str) -> ModuleType:
    """The real module if there is one, and else an empty one."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError:
        parent, _, name = path.rpartition(".")
        module = sys.modules[path] = importlib.util.module_from_spec(ModuleSpec(path, None, is_package=True))
        setattr(_module_at(parent), name, module)
        return module
