"""`map_rows` and `divergence`: losses that need whole rows of logits."""

from collections.abc import Callable

from torch import Tensor

from grpo_ops import _validation as validation
from grpo_ops._torch_internals import without_dynamo
from grpo_ops.api.logprobs import prepare_mask
from grpo_ops.logits.passes.graph import is_narrow
from grpo_ops.logits.rules import user_rows
from grpo_ops.logits.tensor import DeferredLogits
from grpo_ops.losses.divergences import check_divergence
from grpo_ops.ops import divergence as ops
from grpo_ops.ops.mapping.user_code import UserFunction


@without_dynamo
def map_rows(
    fn: Callable[..., Tensor], logits: Tensor, *others: Tensor, mask: Tensor | None = None, reduction: str = "none"
) -> Tensor:
    """Applies `fn` to the logits, a few rows at a time. The result has their leading shape, and is 0 where masked.

    Args:
        fn: Takes real `[n, V]` logits in fp32 (fp64 for fp64) and the same rows of each of `others`, and returns `[n]`
            or `[n, k]`. It must treat each row by itself, and close over no trained tensor.
        logits: `[..., V]`, deferred or ordinary.
        others: More logits, or any tensors that start with the logits' leading shape. Each gets its gradient.
        mask: `[...]` of 0 and 1. Masked rows are never computed, and may hold anything.
        reduction: `"none"`, or the `"sum"` or `"mean"` of this call's unmasked rows. An empty mean is 0.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function of [n, V] logits")
    validation.require_tensor("logits", logits, validation.FLOAT_DTYPES)
    validation.require_vocabulary("logits", logits.shape, logits.shape)
    validation.require_reduction(reduction)
    rows = logits, *(_prepare_other(f"others[{number}]", other, logits) for number, other in enumerate(others))
    is_logits = tuple(each.is_floating_point() and each.shape == logits.shape for each in rows)
    function = UserFunction(fn, is_logits, reduction != "none")
    mask = prepare_mask(mask, logits.shape[:-1], logits.device)
    return user_rows.map_rows(logits, function, mask, reduction, *rows[1:])


def divergence(
    logits: Tensor,
    teacher: Tensor,
    *,
    kind: str = "reverse_kl",
    mix: float = 0.5,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    reduction: str = "none",
) -> Tensor:
    """The divergence of each row's distribution from the teacher's, in fp32 (fp64 for fp64).

    Args:
        logits: The student's `[..., V]`, deferred or ordinary.
        teacher: The teacher's, from a head of any hidden size. They get no gradient.
        kind: `"reverse_kl"` is KL(student ‖ teacher), `"forward_kl"` the other way, and `"jsd"` the generalised
            Jensen-Shannon divergence.
        mix: For `"jsd"`, the mixture is `(1 - mix) * student + mix * teacher`.
        mask: `[...]` of 0 and 1. Masked rows are never computed, and give 0.
        temperature: Divides both sides. The result is not multiplied by its square.
        reduction: `"none"`, or the `"sum"` or `"mean"` of this call's unmasked rows. An empty mean is 0.
    """
    validation.require_tensor("logits", logits, validation.FLOAT_DTYPES)
    validation.require_tensor("teacher", teacher, validation.FLOAT_DTYPES)
    check_divergence(logits.shape, teacher.shape, kind, mix, temperature, reduction)
    mask = prepare_mask(mask, logits.shape[:-1], logits.device)
    teacher = teacher.detach().to(logits.device)
    return ops.divergence(logits, teacher, mask, kind, float(mix), float(temperature), reduction)


def _prepare_other(name: str, other: Tensor, logits: Tensor) -> Tensor:
    validation.require_tensor(name, other)
    leading = logits.shape[:-1]
    if other.shape[: logits.ndim - 1] != leading:
        raise ValueError(f"{name} has shape {tuple(other.shape)}; expected one that starts with {tuple(leading)}")
    if isinstance(other, DeferredLogits):
        if other.ndim != logits.ndim:  # such as one column, whose copy is an ordinary tensor
            other = other.clone()
        elif not is_narrow(other.shape[-1], logits.shape[-1]):
            validation.require_vocabulary(name, other.shape, logits.shape)
    return other.to(logits.device)
