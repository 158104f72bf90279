"""A torch function that has no rule is followed through the operators that it is made of.

Rules for ATen's operators: those of the functions with their names, and two general ones.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._modes import without_autocast
from grpo_ops._nested import map_nested, nested_leaves
from grpo_ops._torch_internals import argument_names
from grpo_ops.logits.passes import steps
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported
from grpo_ops.logits.rules.elementwise import record_elementwise
from grpo_ops.logits.rules.registry import (
    Call,
    apply_rule,
    has_rule,
    require_plain,
    require_rows,
    widened,
    writes_in_place,
)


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
                with internals.noting_operators(calls := list[Any](), is_known):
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
            return record_primitive(self._recorder, operator, args, kwargs)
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


aten = torch.ops.aten
_NAMED = """sum mean logsumexp amax amin any all max min argmax argmin std var median topk kthvalue sort cumsum gather
    scatter masked_fill index_select view unsqueeze squeeze select transpose permute clone detach stack cat""".split()
# Each treats a row by itself if its `dim` or `dims` is the last.
_ALONG = (
    "linalg_vector_norm prod nansum mode nanmedian var_mean std_mean aminmax logcumsumexp cumprod flip roll".split()
)
_WITHOUT_DERIVATIVE = "airy", "bessel", "polynomial"  # a recorded step would claim to have one
_MOST_COLUMNS = 16  # of a matrix that rows are multiplied by, which each block reads again


def _softmax(name: str) -> Any:
    return lambda logits, dim, widens: (getattr(torch, name), (logits, dim, torch.float32 if widens else None))


def _expand(logits: Logits, shape: list[int], **_: Any) -> Any:
    if len(shape) != logits.ndim or any(size not in (-1, own) for size, own in zip(shape, logits.shape, strict=True)):
        raise Unsupported
    return Tensor.__getitem__, (logits, ...)


def _slice(logits: Logits, dim: int = 0, start: Any = None, stop: Any = None, step: Any = 1) -> Any:
    return Tensor.__getitem__, (logits, (*[slice(None)] * (dim % logits.ndim), slice(start, stop, step)))


def _to_copy(logits: Logits, dtype: Any = None, **others: Any) -> Any:
    if any(value not in (None, False, torch.strided, logits.device) for value in others.values()):
        raise Unsupported
    return Tensor.to, (logits, dtype or logits.dtype, False, True)


# What the functions with rules call them.
_RESPELLED = {
    "_log_softmax.default": _softmax("log_softmax"),
    "_softmax.default": _softmax("softmax"),
    "_to_copy.default": _to_copy,
    "_unsafe_view.default": lambda *args: (Tensor.reshape, args),
    "expand.default": _expand,
    "slice.Tensor": _slice,
}


def _name_of(operator: Any) -> str:
    return operator.overloadpacket.__name__


def is_known(operator: Any) -> bool:
    """Any other is decomposed further, if PyTorch knows how."""
    if any(part in operator.__name__ for part in _WITHOUT_DERIVATIVE):
        return False
    names = (*_NAMED, *_ALONG, "mm", "mv", "constant_pad_nd")
    return torch.Tag.pointwise in operator.tags or operator.__name__ in _RESPELLED or _name_of(operator) in names


def record_primitive(recorder: Recorder, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _name_of(operator)
    if not is_known(operator):
        raise Unsupported
    if operator.__name__ in _RESPELLED:
        (function, args), kwargs = _RESPELLED[operator.__name__](*args, **kwargs), {}
        return apply_rule(recorder, function, args, kwargs, in_float32=False)
    if name in _NAMED or (torch.Tag.pointwise in operator.tags and has_rule(getattr(torch, name, None))):
        if name in ("std", "var", "sum", "mean") and len(args) > 1 and isinstance(args[1], list):
            args = args[0], args[1][0] if len(args[1]) == 1 else args[1] or None, *args[2:]
        return apply_rule(recorder, getattr(torch, name, None) or getattr(Tensor, name), args, kwargs, in_float32=False)
    if torch.Tag.pointwise in operator.tags:
        return record_elementwise(Call(recorder, operator, name), *args, **kwargs)
    logits = require_rows(args[0])
    require_plain(args[1:], kwargs)
    if name in ("mm", "mv") and args[1].shape[1:].numel() <= _MOST_COLUMNS:
        return recorder.consume(operator, *args, dtype=logits.dtype)
    if name == "constant_pad_nd" and len(args[1]) == 2:
        return recorder.rowwise(*steps.positional(operator, args, kwargs), any_width=True)
    return _along_vocabulary(
        recorder, operator, logits, dict(zip(argument_names(operator), args, strict=False)) | kwargs
    )


def _along_vocabulary(recorder: Recorder, operator: Any, logits: Logits, named: dict[str, Any]) -> Any:
    key, _ = "dims" if "dims" in named else "dim", named.pop("self")
    dims: Any = named.get(key) if isinstance(named.get(key), list) else [named.get(key)]
    if _name_of(operator) not in _ALONG or len(dims) != 1 or not logits.is_last(dims[0]):
        raise Unsupported
    named[key] = [-1] if isinstance(named[key], list) else -1
    call = steps.positional(operator, (logits,), named)
    keeps_width = _name_of(operator) in ("logcumsumexp", "cumprod", "flip", "roll")
    return recorder.rowwise(*call) if keeps_width else recorder.consume(*call)
