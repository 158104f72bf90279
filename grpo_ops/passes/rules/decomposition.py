"""A torch function that has no rule is followed through the operators that it is made of."""

from operator import getitem
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._modes import without_autocast
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops.passes import steps
from grpo_ops.passes.recorder import Logits, Recorder, Unsupported
from grpo_ops.passes.rules import primitives
from grpo_ops.passes.rules.registry import apply_rule, widened, writes_in_place


def record_call(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any], *, in_float32: bool) -> Any:
    """`apply_rule`, or else the rules of its operators."""
    try:
        return apply_rule(recorder, function, args, kwargs, in_float32=in_float32)
    except Unsupported as refusal:
        if not (recorder.has_head and _is_torch_s(function)) or writes_in_place(function, kwargs):
            raise
        reason = str(refusal)  # the exception itself would close a reference cycle around the logits
    try:
        if in_float32:
            args, kwargs = map_nested((args, kwargs), lambda value: widened(recorder, value))
        return _Replay(recorder).run(function, args, kwargs)
    except Unsupported:
        raise Unsupported(reason) from None


def _is_torch_s(function: Any) -> bool:
    """Anybody else's may hold state, or a gradient of its own, which its operators do not show."""
    owner = getattr(function, "__objclass__", function)
    return (getattr(owner, "__module__", None) or "").split(".")[0] in ("torch", getitem.__module__)


class _Replay:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._values: dict[int, Any] = {}  # by the id of the tensor without data that stands for each
        self._unexpanded: dict[int, Any] = {}

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = {id(leaf): leaf for leaf in nested_leaves((args, kwargs)) if isinstance(leaf, (Logits, Tensor))}
        logits = next(leaf for leaf in given.values() if isinstance(leaf, Logits))
        if not logits.has_rows:
            raise Unsupported
        with self._recorder.without_data(), torch.no_grad():
            stand_ins = {key: self._recorder.stand_in(value) for key, value in given.items()}
            args, kwargs = map_nested((args, kwargs), lambda leaf: stand_ins.get(id(leaf), leaf))
            try:
                with internals.noting_operators(calls := list[Any](), primitives.is_known):
                    result = function(*args, **kwargs)
            except Exception as error:  # it needs values, or it will say what is wrong when it is given them
                raise Unsupported from error
        if not (leaves := nested_leaves(result)) or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise Unsupported
        self._values = {id(stand_ins[key]): value for key, value in given.items()}
        with without_autocast(logits.device):
            for operator, own_args, own_kwargs, results in calls:
                found = self._call(operator, own_args, own_kwargs, results, logits.shape[-1])
                self._values.update(zip(map(id, nested_leaves(results)), nested_leaves(found), strict=True))
        return map_nested(result, self._value)

    def _value(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in self._values:
            raise Unsupported
        return self._values[id(leaf)] if isinstance(leaf, Tensor) else leaf

    def _call(self, operator: Any, stand_ins: Any, named_stand_ins: dict[str, Any], results: Any, width: Any) -> Any:
        args, kwargs = map_nested((stand_ins, named_stand_ins), self._value)
        if internals.mutates_arguments(operator) or torch.Tag.nondeterministic_seeded in operator.tags:
            raise Unsupported
        leaves = nested_leaves((args, kwargs))
        if any(isinstance(leaf, Logits) for leaf in leaves):
            if torch.Tag.pointwise in operator.tags:  # it broadcasts by itself, and would copy an expanded operand
                args = tuple(self._unexpanded.get(id(each), arg) for each, arg in zip(stand_ins, args, strict=True))
            return primitives.record_primitive(self._recorder, operator, args, kwargs)
        if operator is torch.ops.aten.expand.default:
            self._unexpanded[id(results)] = args[0]
        elif _makes_logits(results, leaves, width):
            raise Unsupported
        return self._recorder.run(*steps.positional(operator, args, kwargs))


def _makes_logits(results: Any, arguments: list[Any], width: Any) -> bool:
    """Whether it makes rows as wide as the logits out of something smaller."""
    largest = max((leaf.numel() for leaf in arguments if isinstance(leaf, Tensor)), default=0)
    tensors = [leaf for leaf in nested_leaves(results) if isinstance(leaf, Tensor) and leaf.ndim > 1]
    return any(tensor.shape[-1] == width and tensor.numel() > max(largest, width) for tensor in tensors)
