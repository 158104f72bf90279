"""Rules for ATen's operators: those of the functions with their names, and two general ones."""

from typing import Any

import torch
from torch import Tensor

from grpo_ops._torch_internals import argument_names
from grpo_ops.passes import steps
from grpo_ops.passes.recorder import Logits, Recorder, Unsupported
from grpo_ops.passes.rules.elementwise import record_elementwise
from grpo_ops.passes.rules.registry import Call, apply_rule, has_rule, require_plain, require_rows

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
