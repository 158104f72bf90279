"""Compiles the body of a row map with Inductor, on a GPU.

There, a body's eager passes over each block cost more than the GEMMs do, and fusing them wins that back. A user's
function may hold anything, so the compiled form is first compared with the eager one, and is dropped with a warning
if it fails or differs.
"""

import threading
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import RandomState
from grpo_ops.ops.mapping.definition import Body, Results, RowMap, as_tuple
from grpo_ops.ops.mapping.user_code import UserFunction

_LEAST_WIDTH = 4096  # for a narrower vocabulary, no run would win the seconds of compiling back
_NOISE = 1e-4  # a difference with a smaller norm shows no fault
_lock = threading.Lock()
_fused: weakref.WeakKeyDictionary[RowMap, dict[object, "Fused"]] = weakref.WeakKeyDictionary()


def is_worthwhile(device: torch.device, width: int) -> bool:
    return device.type == "cuda" and width >= _LEAST_WIDTH


def body_for(row_map: RowMap, user: UserFunction | None, device: torch.device, width: int) -> Body:
    if row_map.settings.route == "torch" or not is_worthwhile(device, width):
        return row_map.body
    function = None if user is None else getattr(user.function, "func", user.function)  # looks through a partial
    key = device, getattr(function, "__code__", type(function))  # a lambda is a new object in each step
    with _lock:
        known = _fused.setdefault(row_map, {})
        if key not in known:
            known[key] = Fused(row_map.body)
        known[key].repeat_weak_checks()
        return known[key]


def _call(body: Body, arguments: Sequence[Any]) -> Results:
    return body(arguments)


class Fused:
    """A compiled body. Its first call with gradients, and its first without, are checked against the eager one."""

    def __init__(self, body: Body) -> None:
        # Dynamo keeps a few variants for each code object, so each body gets its own.
        own = types.FunctionType(_call.__code__.replace(), _call.__globals__)
        self._body = body
        self._compiled = torch.compile(own)
        # For calls with gradients and without: whether the check had results large enough to show a fault.
        self._checked: dict[bool, bool] = {}
        self.works = True

    @property
    def is_trusted(self) -> bool:
        return self.works and bool(self._checked)

    def repeat_weak_checks(self) -> None:
        """A student may start as a copy of its teacher. All results are then 0, and a check proves nothing."""
        self._checked = {tracked: True for tracked, was_strong in self._checked.items() if was_strong}

    def __call__(self, arguments: Sequence[Any]) -> Results:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        leaves = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        if self.works and bool(leaves) not in self._checked:
            self._checked[bool(leaves)] = self._check(arguments, leaves, tensors[0].device)
        return self._compiled(self._body, arguments) if self.works else self._body(arguments)

    def _check(self, arguments: Sequence[Any], leaves: list[Tensor], device: torch.device) -> bool:
        """Clears `works` on a fault. Returns whether the results were large enough to show one."""
        state = RandomState(device)
        with state.replayed():
            expected = _outcome(self._body, arguments, leaves)
            fault = None if state.is_current() else "it draws random numbers"
        try:
            if fault is None:
                found = _outcome(lambda copies: self._compiled(self._body, copies), arguments, leaves)
                fault = None if all(map(_is_near, found, expected)) else "its results differ from the eager ones"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if fault is not None:
            self.works = False
            message = f"grpo_ops: a function of the logits' rows runs unfused on {device}, which is slower: {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return all(_size(each) > 10 * _NOISE for each in expected)


def _outcome(body: Body, arguments: Sequence[Any], leaves: list[Tensor]) -> list[Tensor]:
    """The body's results and their gradients. It gets copies of the tensors that it could write to."""
    copies = [each.clone() if isinstance(each, Tensor) and not each.requires_grad else each for each in arguments]
    results = as_tuple(body(copies))
    tracked = [result.sum() for result in results if result.requires_grad]
    gradients = torch.autograd.grad(tracked, leaves, materialize_grads=True) if tracked and leaves else ()
    return [each.detach() for each in (*results, *gradients) if each.is_floating_point()]


def _is_near(found: Tensor, expected: Tensor) -> bool:
    """The bound is loose, since the eager body rounds between half-precision steps and Inductor does not."""
    is_alike = torch.equal(found.isfinite(), expected.isfinite())
    return is_alike and _size(found - expected) <= 0.05 * _size(expected) + _NOISE


def _size(tensor: Tensor) -> float:
    return float(tensor.float().nan_to_num(0, 0, 0).norm())
