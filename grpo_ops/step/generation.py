"""`generation_mode`, which switches a model from training to sampling and back.

In training mode, dropout changes the samples, and gradient checkpointing turns transformers' cache off. Calling
`model.train()` afterwards would not undo the switch, since it also wakes modules that the user keeps in eval mode.
"""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)
_ABSENT = object()


@contextlib.contextmanager
def generation_mode(model: Model) -> Iterator[Model]:
    """For rollouts: eval mode, cache on, checkpointing off. Each module gets its exact earlier state back."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    with contextlib.ExitStack() as stack:
        modules = list(model.modules())
        for module in modules:
            if hasattr(type(module), "gradient_checkpointing") or "gradient_checkpointing" in vars(module):
                _set(stack, module, "gradient_checkpointing", False)
        configs = (vars(module).get(name) for module in modules for name in ("config", "generation_config"))
        for config in {id(config): config for config in configs if hasattr(config, "use_cache")}.values():
            _set(stack, config, "use_cache", True)
        stack.callback(_restore_modes, [(module, module.training) for module in modules])
        model.eval()
        yield model


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:  # parents come first, since train() reaches their children
        if module.training != training:
            module.train(training)  # a module's own train() may do more than set the flag
            module.training = training


def _set(stack: contextlib.ExitStack, owner: object, name: str, value: bool) -> None:
    stack.callback(_restore, owner, name, vars(owner).get(name, _ABSENT))
    vars(owner)[name] = value


def _restore(owner: object, name: str, value: object) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
