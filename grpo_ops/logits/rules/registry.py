"""Registers rules, and finds the one for a torch function under whichever of its names it was called."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._torch_internals import CALLER_KEYWORD, mutates_arguments
from grpo_ops.logits.passes.graph import DECLARED, Role, is_fused_op
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported

_NAMESPACES = (Tensor, torch, torch.nn.functional, torch.special, operator)
_WRITING_OPERATORS = set(
    "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift imatmul".split()
)

Rule = Callable[..., Any]
_RULES: dict[Hashable, tuple[str, Rule]] = {}  # for each torch function, its registered name and its rule
_ARITHMETIC: set[Rule] = set()


@dataclass(frozen=True)
class Call:
    """A rule's first argument. The rest are those of the torch function."""

    recorder: Recorder
    function: Callable[..., Any]
    name: str  # under which the rule was registered
    in_float32: bool = False  # autocast runs it in fp32, and its logits have been cast already


def rule(*targets: str | Callable[..., Any], autocast: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule for functions. A name stands for each function and method that torch has under it.

    `autocast` marks arithmetic, which autocast may run in fp32.
    """

    def register(function: Rule) -> Rule:
        if autocast:
            _ARITHMETIC.add(function)
        for target in targets:
            if isinstance(target, str):
                name, found = target, [getattr(space, target, None) for space in _NAMESPACES]
            else:
                name, found = target.__name__, [target]
            _RULES.update({each: (name, function) for each in found if callable(each) and not isinstance(each, type)})
        return function

    return register


def has_rule(function: Hashable) -> bool:
    return function in _RULES


def follows_autocast(function: Hashable) -> bool:
    return has_rule(function) and _RULES[function][1] in _ARITHMETIC


def apply_rule(
    recorder: Recorder, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, in_float32: bool
) -> Any:
    """Returns the `Logits` or the tensors that the call gives. `in_float32` says that autocast widens its inputs."""
    if is_fused_op(function):
        declaration = DECLARED[function]
        named = declaration.defaults | dict(zip(declaration.names, args, strict=False)) | kwargs
        if named.keys() == set(declaration.names):  # otherwise the op says what is wrong
            return recorder.consume(function, *(named[name] for name in declaration.names))
    if not has_rule(function) or kwargs.get("out") is not None or kwargs.get("inplace"):
        raise Unsupported("no rule covers it")
    name, handler = _RULES[function]
    kwargs = {key: value for key, value in kwargs.items() if key not in ("out", CALLER_KEYWORD)}
    if "input" in kwargs and not args:
        args = (kwargs.pop("input"),)
    if in_float32:
        args, kwargs = map_nested((args, kwargs), lambda value: widened(recorder, value))
    if not _accepts(handler, len(args), tuple(kwargs)):
        raise Unsupported("no rule covers these arguments")
    return handler(Call(recorder, function, name, in_float32), *args, **kwargs)


def writes_in_place(function: Hashable, kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "").split(".")[0]
    by_name = name.endswith("_") and not name.endswith("__") and function not in (operator.and_, operator.or_)
    by_argument = kwargs.get("out") is not None or bool(kwargs.get("inplace"))
    return by_name or mutates_arguments(function) or by_argument or name.strip("_") in _WRITING_OPERATORS


def require_rows(value: object) -> Logits:
    if not isinstance(value, Logits) or not value.has_rows:
        raise Unsupported("its first argument is not rows of logits")
    return value


def require_plain(*values: object) -> None:
    """Requires that there are no logits among `values`."""
    if any(isinstance(leaf, Logits) for leaf in nested_leaves(values)):
        raise Unsupported("it uses logits as an index or a setting")


def row_roles(operands: Sequence[object]) -> list[Role]:
    """The roles of operands that each have a row for each row of the logits."""
    return [Role.LOGITS if isinstance(each, Logits) else Role.ROW for each in operands]


def widened(recorder: Recorder, value: object) -> object:
    """Casts half-precision logits to fp32, as autocast would, and leaves anything else."""
    if isinstance(value, Logits) and value.dtype in (torch.float16, torch.bfloat16) and value.has_rows:
        return recorder.cast(value, torch.float32)
    return value


@functools.lru_cache(maxsize=1024)
def _accepts(handler: Rule, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(handler).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
