"""Rules for arithmetic, comparisons, softmax and other functions that keep the logits' shape.

The pass folds only what it recognises, so these rules record each meaning in one way. `z.div(t)`, `z / t` and
`torch.true_divide(z, t)` all become `operator.truediv`. And each way to ban tokens, which writes one number to the same
columns of every row, becomes `steps.fill_columns`:

    z.masked_fill(banned, -inf)
    torch.where(banned, -inf, z)
    z.index_fill(-1, banned_ids, -inf)
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import Role
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported
from grpo_ops.logits.rules.registry import Call, require_plain, require_rows, row_roles, rule

# The functions that the pass looks for, with the names that torch has for each.
_FOLDABLE: dict[Callable[..., Any], list[str]] = {
    operator.add: ["add", "__add__", "__radd__"],
    operator.sub: ["sub", "subtract", "__sub__"],
    operator.mul: ["mul", "multiply", "__mul__", "__rmul__"],
    operator.truediv: ["div", "divide", "true_divide", "truediv", "__div__", "__truediv__"],
    operator.neg: ["neg", "negative", "__neg__"],
    torch.tanh: ["tanh"],
    torch.exp: ["exp"],
    torch.special.entr: ["entr"],
}
CANONICAL = {name: function for function, names in _FOLDABLE.items() for name in names}
UNFOLDABLE = """abs absolute clamp clip clamp_min clamp_max masked_fill where nan_to_num maximum minimum pow square sqrt
    rsqrt reciprocal log log1p log2 expm1 exp2 sigmoid logsigmoid softplus relu gelu silu hardtanh xlogy sign __abs__
    __pow__ __rpow__ __rsub__ __rdiv__ __rtruediv__""".split()
_PREDICATES = """isnan isinf isfinite isneginf isposinf eq ne lt le gt ge logical_not logical_and logical_or invert
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __and__ __or__ isclose""".split()
# The functions that can spell a ban, with the names of their arguments after the first.
_FILLS = {
    "masked_fill": ("mask", "value"),
    "where": ("input", "other"),
    "index_fill": ("dim", "index", "value"),
    "scatter": ("dim", "index", "value"),
}


@rule(*CANONICAL, *UNFOLDABLE, *_PREDICATES, autocast=True)
def record_elementwise(call: Call, *args: Any, **kwargs: Any) -> Logits:
    recorder = call.recorder
    if call.name == "where" and len(args) + len(kwargs) == 1:
        raise Unsupported("it lists the positions of its argument")
    is_canonical = call.name in CANONICAL and not kwargs and len(args) <= 2
    function, *operands = steps.positional(CANONICAL[call.name] if is_canonical else call.function, args, kwargs)
    like = recorder.infer(function, *operands)
    logits = [each for each in operands if isinstance(each, Logits)]
    if not isinstance(like, Tensor) or not any(each.shape == like.shape for each in logits):
        raise Unsupported("it broadcasts the logits")
    if any(each.shape != like.shape for each in logits):  # as in `z - z[..., :1]`; the wrapper keeps it from folding
        roles = [role_of(operand, logits[0]) for operand in operands]
        return recorder.rowwise(steps.WithKeywords(function, ()), *operands, roles=roles, any_width=True)
    if like.dtype == logits[0].dtype and (fill := as_fill(recorder, call.name, call.function, args, kwargs)):
        return record_fill(recorder, *fill)
    if call.name == "nan_to_num" and _only_zeroes_nan(*args, **kwargs):
        return recorder.rowwise(steps.nan_to_zero, logits[0])
    operands = [without_repeats(recorder, operand) for operand in operands]
    if function in (operator.add, operator.mul):
        # The widest GEMM goes first: it is the one that the op must not copy.
        operands.sort(key=lambda operand: -operand.hidden_size if isinstance(operand, Logits) else 1)
    # A comparison casts as arithmetic does, so that `z` meets a value from `z.float()` unrounded.
    is_comparison = like.dtype == torch.bool and len(args) == 2 and not kwargs and logits[0].dtype.is_floating_point
    dtype = recorder.infer(operator.add, *operands).dtype if is_comparison else like.dtype
    if (is_canonical or is_comparison) and dtype.is_floating_point:
        operands = [recorder.cast(each, dtype) if isinstance(each, Logits) else each for each in operands]
    return recorder.rowwise(function, *operands, roles=[role_of(operand, logits[0]) for operand in operands])


def role_of(operand: object, logits: Logits | None = None) -> Role:
    """What an operand of an elementwise function is to the rows, by the way that it broadcasts."""
    if isinstance(operand, Logits):
        return Role.LOGITS
    if isinstance(operand, (int, float, torch.SymFloat)) and not isinstance(operand, bool):
        return Role.FACTOR if 0 < abs(operand) < math.inf else Role.SHARED  # type: ignore[operator]
    if not isinstance(operand, Tensor):
        require_plain(operand)
        return Role.SHARED
    if operand.is_complex():
        raise Unsupported("it has a complex operand")
    if operand.ndim == 0:
        return Role.SHARED if operand.requires_grad else Role.SCALAR
    if operand.shape[-1] == 1:
        return Role.ROW if operand.requires_grad else Role.ROW_FACTOR
    if operand.ndim == 1:
        return Role.COLUMN
    return Role.ROW if logits is None or operand.shape[:-1] == logits.shape[:-1] else Role.TABLE


def _only_zeroes_nan(_: object, nan: object = None, posinf: object = None, neginf: object = None) -> bool:
    return not nan and posinf == math.inf and neginf == -math.inf


@rule("index_fill", "scatter")
def _write_columns(call: Call, target: Logits | Tensor, *args: Any, **kwargs: Any) -> Logits:
    recorder, logits = call.recorder, require_rows(target)
    recorder.infer(*steps.positional(call.function, (logits, *args), kwargs))
    if fill := as_fill(recorder, call.name, call.function, (logits, *args), kwargs):
        return record_fill(recorder, *fill)
    if call.name != "scatter" or len(args) + len(kwargs) != 3 or set(kwargs) - {"dim", "index", "value", "src"}:
        raise Unsupported("it writes something other than one number to whole columns")
    dim, index, values = *args, *(kwargs[name] for name in ("dim", "index", "value", "src") if name in kwargs)
    is_number = not isinstance(values, (Tensor, Logits))
    rows = [index] if is_number else [index, values]
    if not logits.is_last(dim) or any(each.shape[:-1] != logits.shape[:-1] for each in rows):
        raise Unsupported("its index does not have one entry for each row")
    roles = [Role.LOGITS, Role.SHARED, *row_roles(rows)]
    if is_number:
        roles.append(Role.SHARED)
    return recorder.rowwise(torch.scatter, logits, -1, index, values, roles=roles, any_width=True)


@rule("log_softmax", "softmax", autocast=True)
def _softmax(call: Call, logits: Logits, dim: object = None, dtype: object = None) -> Logits:
    if not require_rows(logits).is_last(dim) or not (dtype is None or isinstance(dtype, torch.dtype)):
        raise Unsupported("it does not normalise over the vocabulary")
    return call.recorder.rowwise(getattr(steps, call.name), call.recorder.cast(logits, dtype or logits.dtype))


@rule("cumsum", autocast=True)
def _cumsum(call: Call, logits: Logits, dim: object) -> Logits:
    if not require_rows(logits).is_last(dim):
        raise Unsupported("it sums across rows")
    return call.recorder.rowwise(torch.cumsum, logits, -1)


@rule(F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm, autocast=True)
def _standardise(call: Call, logits: Logits | Tensor, normalized_shape: object, *args: Any, **kwargs: Any) -> Logits:
    require_plain(args, kwargs)
    if not isinstance(normalized_shape, (tuple, list)) or len(normalized_shape) != 1:
        raise Unsupported("it normalises across rows")
    function, *operands = steps.positional(call.function, (require_rows(logits), normalized_shape, *args), kwargs)
    if call.in_float32:  # autocast widens the weight and the bias too
        operands = [call.recorder.run(Tensor.float, each) if isinstance(each, Tensor) else each for each in operands]
    return call.recorder.rowwise(function, *operands)


@rule("normalize", autocast=True)
def _normalize(call: Call, logits: Logits, p: float = 2.0, dim: object = 1, eps: float = 1e-12) -> Logits:
    if not require_rows(logits).is_last(dim):
        raise Unsupported("it does not normalise over the vocabulary")
    return call.recorder.rowwise(call.function, logits, p, -1, eps)


class Fill(NamedTuple):
    """A ban: `logits[..., columns] = value`."""

    logits: Logits
    columns: object  # anything that indexes the last dimension
    value: Tensor | float


def is_constant(value: object) -> bool:
    """Whether it is one real number, with no gradient."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad and not value.is_complex()
    return isinstance(value, (int, float))


def without_repeats(recorder: Recorder, operand: Any) -> Any:
    """Undoes broadcasting, so that a ban or a bias is seen to be the same for all rows.

    An expanded dimension gets size 1 again, and `[1, ..., 1, V]` becomes `[V]`.
    """
    if not isinstance(operand, Tensor) or operand.ndim < 2 or operand.layout != torch.strided or operand.is_nested:
        return operand
    repeats = [stride == 0 and size > 1 for size, stride in zip(operand.shape[:-1], operand.stride(), strict=False)]
    if any(repeats) and not operand.requires_grad:
        operand = recorder.run(steps.index_rows, operand, tuple(slice(1 if each else None) for each in repeats))
    return recorder.run(torch.flatten, operand) if all(size == 1 for size in operand.shape[:-1]) else operand


def as_fill(
    recorder: Recorder, name: str, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Fill | None:
    """The call as a `Fill`, or None if it is not one. The caller has checked that torch would accept it."""
    if name not in _FILLS or not args:
        return None
    keywords = _FILLS[name][len(args) - 1 :]
    if set(kwargs) != set(keywords):
        return None
    logits, *rest = *args, *(kwargs[each] for each in keywords)
    if name == "where":  # reorder its arguments to those of `masked_fill`
        condition, first = (rest[0], logits) if function is Tensor.where else (logits, rest[0])
        if isinstance(first, Logits) and isinstance(condition, Tensor):
            logits, rest = first, [recorder.run(torch.logical_not, without_repeats(recorder, condition)), rest[1]]
        else:
            logits, rest = rest[1], [condition, first]
    *dim, columns, value = rest
    if not (isinstance(logits, Logits) and logits.has_rows and isinstance(columns, Tensor) and is_constant(value)):
        return None
    if (dim and not logits.is_last(dim[0])) or (name == "scatter" and columns.shape[:-1] != logits.shape[:-1]):
        return None
    columns = without_repeats(recorder, columns)
    is_one_row = columns.ndim <= 1 if dim else columns.shape == logits.shape[-1:]
    return Fill(logits, columns, value) if is_one_row else None


def record_fill(recorder: Recorder, logits: Logits, columns: object, value: Tensor | float) -> Logits:
    if not (isinstance(columns, Tensor) and columns.dtype == torch.bool and columns.ndim == 1):
        columns = recorder.run(steps.column_mask, logits.shape[-1], columns, logits.device)
    return recorder.rowwise(steps.fill_columns, logits, columns, value)
