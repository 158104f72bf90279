"""Rules for consumers, which take a few numbers from each row: `gather`, `cross_entropy`, `sum`, `topk` and the like.

A consumer works on each row alone. A call that also reduces over rows is therefore split into a consumer, and ordinary
torch on its small result:

    F.cross_entropy(z, y)  ->  reduce_losses(pick(log_softmax(z), y))

`sort` and `multinomial` are here too, for top-p and min-p samplers. Sorted logits stay deferred, as a `gather` by an
`argsort` that is itself deferred.
"""

import operator
from dataclasses import replace
from typing import Any, TypeGuard

import torch
from torch import Tensor

from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.logits.passes import steps
from grpo_ops.logits.passes.graph import Kind, Role
from grpo_ops.logits.recorder import Logits, Recorder, Unsupported
from grpo_ops.logits.rules.elementwise import role_of
from grpo_ops.logits.rules.registry import Call, require_plain, require_rows, rule
from grpo_ops.logits.rules.views import reduce_stack


@rule("gather")
def _gather(call: Call, logits: Logits | Tensor, dim: object, index: object) -> Logits | Tensor:
    recorder, logits = call.recorder, require_rows(logits)
    if logits.is_last(dim) and isinstance(index, Logits):  # as from a sort
        return recorder.rowwise(torch.gather, logits, -1, index, any_width=True)
    if not (logits.is_last(dim) and _is_ids(index) and index.ndim == logits.ndim):
        raise Unsupported("it does not gather along the vocabulary")
    if index.shape[:-1] != logits.shape[:-1]:
        raise Unsupported("its index does not have one entry for each row")
    if index.shape[-1] != 1:
        return recorder.consume(steps.gather, logits, index, dtype=logits.dtype, width=index.shape[-1])
    tokens = recorder.run(torch.squeeze, index, -1)
    return recorder.run(torch.unsqueeze, _pick(recorder, logits, tokens, None), -1)


@rule("take_along_dim")
def _take_along_dim(call: Call, logits: Logits | Tensor, indices: object, dim: object = None) -> Logits | Tensor:
    if not _is_ids(indices):
        raise Unsupported("its indices are not token ids")
    return _gather(call, logits, dim, call.recorder.run(steps.from_the_front, indices, require_rows(logits).shape[-1]))


def _is_ids(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)


def _pick(recorder: Recorder, logits: Logits, tokens: Tensor, mask: Tensor | None) -> Tensor:
    return recorder.consume(steps.pick, logits, tokens, mask, dtype=logits.dtype)


@rule("cross_entropy", "nll_loss", autocast=True)
def _classification_loss(
    call: Call,
    logits: Logits | Tensor,
    target: object,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    recorder, logits = call.recorder, _classes_last(logits)
    dtype = torch.float32 if call.in_float32 else logits.dtype
    require_plain(target, weight)
    if not isinstance(target, Tensor) or target.dtype != torch.int64 or target.shape != logits.shape[:-1]:
        raise Unsupported("its target is not one token id for each row")
    legacy = size_average is not None or reduce is not None
    has_odd_weight = weight is not None and (label_smoothing != 0 or weight.shape != logits.shape[-1:])
    if legacy or has_odd_weight or reduction not in ("none", "mean", "sum") or not 0 <= label_smoothing <= 1:
        raise Unsupported("no rule covers these arguments")
    logprobs = recorder.cast(logits, accumulator_dtype(dtype))
    if call.name == "cross_entropy":
        logprobs = recorder.rowwise(steps.log_softmax, logprobs)
    mask = recorder.run(operator.ne, target, ignore_index)
    picked = _pick(recorder, logprobs, target, mask)
    if label_smoothing != 0:
        uniform = recorder.consume(torch.mean, logprobs, -1)
        picked = recorder.run(torch.lerp, picked, uniform, label_smoothing)
    return recorder.run(reduce_losses, picked, target, mask, weight, reduction, dtype)


def _classes_last(logits: Logits | Tensor) -> Logits:
    """These losses take the classes in dimension 1, so callers transpose `[B, T, V]` logits. This undoes that."""
    if isinstance(logits, Logits) and logits.has_rows and logits.ndim <= 2:
        return logits
    if isinstance(logits, Logits) and logits.ndim == 3 and logits.views and logits.views[-1][0].kind is Kind.VIEW:
        step, dims = logits.views[-1]
        swaps = step.name in ("transpose", "swapaxes", "swapdims") and sorted(dim % 3 for dim in dims) == [1, 2]
        if swaps or (step.name == "permute" and [dim % 3 for dim in dims[0]] == [0, 2, 1]):
            return require_rows(replace(logits, views=logits.views[:-1], like=logits.like.transpose(1, 2)))
    raise Unsupported("its classes are not the vocabulary")


def reduce_losses(
    logprobs: Tensor, target: Tensor, mask: Tensor, weight: Tensor | None, reduction: str, dtype: torch.dtype
) -> Tensor:
    weights = mask if weight is None else weight[target.masked_fill(~mask, 0)] * mask
    losses = (-logprobs * weights).masked_fill(~mask, 0)
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / weights.sum()
    return losses.to(dtype)


@rule("sum", "mean", "logsumexp", "amax", "amin", "any", "all", autocast=True)
def _in_two_stages(
    call: Call, logits: Logits | Tensor, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Logits | Tensor:
    """Reduces each row, and then the rows if `dim` asks for that."""
    recorder, function = call.recorder, getattr(torch, call.name)
    if not keepdim and dtype is None and (mixed := reduce_stack(recorder, call.name, logits, dim)) is not None:
        return mixed
    logits = require_rows(logits)
    dims = _listed(dim, logits.ndim)
    if not any(logits.is_last(each) for each in dims):
        raise Unsupported("it reduces across rows, and keeps the vocabulary")
    logits = recorder.cast(logits, dtype or logits.dtype)
    result_dtype = recorder.infer(function, logits, dims, keepdim).dtype
    is_floating = result_dtype.is_floating_point
    if len(dims) > 1 and is_floating:
        logits = recorder.cast(logits, accumulator_dtype(result_dtype))  # or each row's result would be rounded

    is_total = call.name == "sum" or (call.name == "mean" and all(type(size) is int for size in logits.shape))
    if is_total and len(dims) == logits.ndim > 1 and not keepdim and is_floating:
        total = recorder.consume(steps.grand_total, logits, "sum", dtype=logits.dtype)  # one pass gives every gradient
        total = total if call.name == "sum" else recorder.run(operator.truediv, total, logits.shape.numel())
        return recorder.run(steps.cast, total, result_dtype)

    if call.name in ("sum", "logsumexp"):
        step = steps.total if call.name == "sum" else steps.logsumexp
        rows = recorder.consume(step, logits, dtype=recorder.infer(step, logits).dtype)
    elif call.name in ("amax", "amin") and is_floating:
        rows = recorder.run(operator.getitem, recorder.consume(steps.extreme, logits, call.name), 0)
    else:
        rows = recorder.consume(function, logits, -1)
    if len(dims) == 1:
        return recorder.run(torch.unsqueeze, rows, -1) if keepdim else rows
    reduced = recorder.run(function, recorder.run(torch.unsqueeze, rows, -1), dims, keepdim)
    return recorder.run(steps.cast, reduced, result_dtype)


def _listed(dim: object, ndim: int) -> list[object]:
    if dim is None:
        return list(range(ndim))
    return list(dim) if isinstance(dim, (tuple, list)) else [dim]


@rule("max", "min", "argmax", "argmin", "std", "var", "median", "count_nonzero", "nanmean", autocast=True)
def _along_vocabulary(call: Call, logits: Logits | Tensor, dim: object = None, *args: Any, **kwargs: Any) -> Any:
    if call.name in ("max", "min") and dim is None and not args and not kwargs:
        return _in_two_stages(replace(call, name=f"a{call.name}"), logits)
    return _per_row(call, logits, dim, (-1, *args), kwargs)


@rule("cosine_similarity", autocast=True)
def _cosine_similarity(
    call: Call, x1: Logits | Tensor, x2: Logits | Tensor, dim: object = 1, eps: float = 1e-8
) -> Tensor:
    first, other = (x1, x2) if isinstance(x1, Logits) else (x2, x1)
    logits = require_rows(first)
    if not logits.is_last(dim) or not isinstance(other, (Logits, Tensor)):
        raise Unsupported("it does not reduce over the vocabulary")
    dtype = call.recorder.infer(call.function, logits, other, dim, eps).dtype
    if other.shape not in (logits.shape, logits.shape[-1:]):
        raise Unsupported("it broadcasts rows")
    roles = Role.LOGITS, role_of(other, logits), Role.SHARED, Role.SHARED
    return call.recorder.consume(call.function, logits, other, -1, eps, dtype=dtype, roles=roles)


@rule("topk", "kthvalue", autocast=True)
def _topk(call: Call, logits: Logits, k: int, dim: object = -1, *args: Any, **kwargs: Any) -> Any:
    return _per_row(call, logits, dim, (k, -1, *args), kwargs, width=k if call.name == "topk" else 1)


def _per_row(
    call: Call,
    logits: Logits | Tensor,
    dim: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    width: int = 1,
) -> Any:
    if not require_rows(logits).is_last(dim):
        raise Unsupported("it does not reduce over the vocabulary alone")
    require_plain(args, kwargs)
    function, *operands = steps.positional(call.function, (logits, *args), kwargs)
    return call.recorder.consume(function, *operands, width=width)


@rule("sort", "argsort")
def _sort(
    call: Call, logits: Logits, dim: object = -1, descending: bool = False, *, stable: bool | None = False
) -> Logits | torch.return_types.sort:
    if not require_rows(logits).is_last(dim):
        raise Unsupported("it sorts across rows")
    order = call.recorder.rowwise(steps.argsort, logits, bool(descending), bool(stable))
    if call.name == "argsort":
        return order
    return torch.return_types.sort((call.recorder.rowwise(torch.gather, logits, -1, order), order))  # type: ignore[arg-type]


@rule("multinomial")
def _multinomial(
    call: Call,
    weights: Logits,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    if require_rows(weights).ndim > 2 or not call.recorder.runs_at_once:
        raise Unsupported("it draws from more than two dimensions, or within a compiled graph")
    arguments = steps.positional(torch.multinomial, (weights, num_samples, replacement), {"generator": generator})
    return call.recorder.consume(*arguments, dtype=torch.int64, width=num_samples)
