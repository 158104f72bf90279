"""Records a torch function that has no rule, by way of the ATen operators that it is made of.

Torch has too many functions to give each a rule. So the function runs on fake tensors, while its operators are noted,
and these are then replayed on the logits one by one:

    F.kl_div(z, p, reduction="sum")  ->  sum(xlogy(p, p) - p * z)

An operator uses the rule of the function with its name. Two general rules cover more: one for any pointwise operator,
and one for operators along the last dimension. If any operator cannot be recorded, the user hears the reason that the
function itself was refused for, which is why `Unsupported` has no message here.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from grpo_ops import _torch_internals as internals
from grpo_ops._modes import without_autocast
from grpo_ops._nested import map_nested, nested_leaves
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

# These use the rule of the function with the same name.
_NAMED = """sum mean logsumexp amax amin any all max min argmax argmin std var median topk kthvalue sort cumsum gather
    scatter masked_fill index_select view unsqueeze squeeze select transpose permute clone detach stack cat""".split()
_KEEPING_WIDTH = "logcumsumexp", "cumprod", "flip", "roll"
# Each treats a row by itself if its `dim` or `dims` is the last.
_ALONG = (*"linalg_vector_norm prod nansum mode nanmedian var_mean std_mean aminmax".split(), *_KEEPING_WIDTH)
_WITHOUT_DERIVATIVE = "airy", "bessel", "polynomial"  # a recorded step would claim to have one
_MOST_COLUMNS = 16  # of a matrix that rows are multiplied by, which each block reads again

Respelled = tuple[Callable[..., Any], tuple[Any, ...]]  # a function that has a rule, and its arguments


def record_call(
    recorder: Recorder, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, in_float32: bool
) -> Any:
    """Applies the function's rule, or else the rules of its operators."""
    try:
        return apply_rule(recorder, function, args, kwargs, in_float32=in_float32)
    except Unsupported as refusal:
        if not (recorder.has_head and _belongs_to_torch(function)) or writes_in_place(function, kwargs):
            raise
        reason = str(refusal)  # the exception itself would close a reference cycle around the logits
    try:
        if in_float32:
            args, kwargs = map_nested((args, kwargs), lambda value: widened(recorder, value))
        return _Replay(recorder).run(function, args, kwargs)
    except Unsupported:
        raise Unsupported(reason) from None


def _belongs_to_torch(function: object) -> bool:
    """Anybody else's function may hold state, or have a gradient of its own, which its operators do not show."""
    owner = getattr(function, "__objclass__", function)
    return (getattr(owner, "__module__", None) or "").split(".")[0] in ("torch", getitem.__module__)


class _Replay:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._values: dict[int, Any] = {}  # the real argument or result behind each fake tensor, by the fake's id
        self._unexpanded: dict[int, Tensor] = {}  # for a result of `expand`, its input

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = {id(leaf): leaf for leaf in nested_leaves((args, kwargs)) if isinstance(leaf, (Logits, Tensor))}
        logits = next(leaf for leaf in given.values() if isinstance(leaf, Logits))
        if not logits.has_rows:
            raise Unsupported
        with self._recorder.without_data(), torch.no_grad():
            stand_ins = {key: self._recorder.stand_in(value) for key, value in given.items()}
            args, kwargs = map_nested((args, kwargs), lambda leaf: stand_ins.get(id(leaf), leaf))
            calls: list[Any] = []
            try:
                with internals.noting_operators(calls, _is_known):
                    result = function(*args, **kwargs)
            except Exception as error:  # it needs values, or it will say what is wrong when it is given them
                raise Unsupported from error
        leaves = nested_leaves(result)
        if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise Unsupported
        self._values = {id(stand_ins[key]): value for key, value in given.items()}
        with without_autocast(logits.device):
            for operator, own_args, own_kwargs, results in calls:
                found = self._call(operator, own_args, own_kwargs, results, logits.shape[-1])
                self._values.update(zip(map(id, nested_leaves(results)), nested_leaves(found), strict=True))
        return map_nested(result, self._value)

    def _value(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._values:
            raise Unsupported
        return self._values[id(leaf)]

    def _call(
        self, operator: Any, stand_ins: Sequence[object], named_stand_ins: dict[str, Any], results: object, width: int
    ) -> Any:
        args, kwargs = map_nested((stand_ins, named_stand_ins), self._value)
        if internals.mutates_arguments(operator) or torch.Tag.nondeterministic_seeded in operator.tags:
            raise Unsupported
        leaves = nested_leaves((args, kwargs))
        if any(isinstance(leaf, Logits) for leaf in leaves):
            if torch.Tag.pointwise in operator.tags:  # it broadcasts by itself, and would copy an expanded operand
                args = tuple(self._unexpanded.get(id(each), arg) for each, arg in zip(stand_ins, args, strict=True))
            return _record_operator(self._recorder, operator, args, kwargs)
        if operator is torch.ops.aten.expand.default:
            self._unexpanded[id(results)] = args[0]
        elif _makes_logits(results, leaves, width):
            raise Unsupported
        return self._recorder.run(*steps.positional(operator, args, kwargs))


def _makes_logits(results: object, arguments: list[Any], width: int) -> bool:
    """Whether an operator makes rows as wide as the logits out of something smaller, as `one_hot` does."""
    largest = max((leaf.numel() for leaf in arguments if isinstance(leaf, Tensor)), default=0)
    tensors = [leaf for leaf in nested_leaves(results) if isinstance(leaf, Tensor) and leaf.ndim > 1]
    return any(tensor.shape[-1] == width and tensor.numel() > max(largest, width) for tensor in tensors)


def _is_known(operator: Any) -> bool:
    """Whether the operator can be recorded. Any other is decomposed further, if PyTorch knows how."""
    if any(part in operator.__name__ for part in _WITHOUT_DERIVATIVE):
        return False
    names = (*_NAMED, *_ALONG, "mm", "mv", "constant_pad_nd")
    return torch.Tag.pointwise in operator.tags or operator.__name__ in _RESPELLED or _name_of(operator) in names


def _record_operator(recorder: Recorder, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _name_of(operator)
    if not _is_known(operator):
        raise Unsupported
    if operator.__name__ in _RESPELLED:
        function, args = _RESPELLED[operator.__name__](*args, **kwargs)
        return apply_rule(recorder, function, args, {}, in_float32=False)
    if name in _NAMED or (torch.Tag.pointwise in operator.tags and has_rule(getattr(torch, name, None))):
        if name in ("std", "var", "sum", "mean") and len(args) > 1 and isinstance(args[1], list):
            logits, dims, *rest = args  # ATen lists the dimensions, and an empty list means all
            args = logits, dims[0] if len(dims) == 1 else dims or None, *rest
        return apply_rule(recorder, getattr(torch, name, None) or getattr(Tensor, name), args, kwargs, in_float32=False)
    if torch.Tag.pointwise in operator.tags:
        return record_elementwise(Call(recorder, operator, name), *args, **kwargs)
    logits = require_rows(args[0])
    require_plain(args[1:], kwargs)
    if name in ("mm", "mv") and args[1].shape[1:].numel() <= _MOST_COLUMNS:
        return recorder.consume(operator, *args, dtype=logits.dtype)
    if name == "constant_pad_nd" and len(args[1]) == 2:
        return recorder.rowwise(*steps.positional(operator, args, kwargs), any_width=True)
    named = dict(zip(internals.argument_names(operator), args, strict=False)) | kwargs
    return _along_vocabulary(recorder, operator, logits, named)


def _along_vocabulary(recorder: Recorder, operator: Any, logits: Logits, named: dict[str, Any]) -> Any:
    del named["self"]
    key = "dims" if "dims" in named else "dim"
    is_list = isinstance(named.get(key), list)
    dims = named[key] if is_list else [named.get(key)]
    if _name_of(operator) not in _ALONG or len(dims) != 1 or not logits.is_last(dims[0]):
        raise Unsupported
    named[key] = [-1] if is_list else -1
    call = steps.positional(operator, (logits,), named)
    return recorder.rowwise(*call) if _name_of(operator) in _KEEPING_WIDTH else recorder.consume(*call)


def _name_of(operator: Any) -> str:
    return operator.overloadpacket.__name__


def _softmax(name: str) -> Callable[..., Respelled]:
    return lambda logits, dim, widens: (getattr(torch, name), (logits, dim, torch.float32 if widens else None))


def _expand(logits: Logits, shape: list[int], **_: object) -> Respelled:
    if len(shape) != logits.ndim or any(size not in (-1, own) for size, own in zip(shape, logits.shape, strict=True)):
        raise Unsupported
    return Tensor.__getitem__, (logits, ...)


def _slice(logits: Logits, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Respelled:
    return Tensor.__getitem__, (logits, (*[slice(None)] * (dim % logits.ndim), slice(start, stop, step)))


def _to_copy(logits: Logits, dtype: torch.dtype | None = None, **others: object) -> Respelled:
    if any(value not in (None, False, torch.strided, logits.device) for value in others.values()):
        raise Unsupported
    return Tensor.to, (logits, dtype or logits.dtype, False, True)


# Operators whose rule has another name, or other arguments.
_RESPELLED: dict[str, Callable[..., Respelled]] = {
    "_log_softmax.default": _softmax("log_softmax"),
    "_softmax.default": _softmax("softmax"),
    "_to_copy.default": _to_copy,
    "_unsafe_view.default": lambda *args: (Tensor.reshape, args),
    "expand.default": _expand,
    "slice.Tensor": _slice,
}
