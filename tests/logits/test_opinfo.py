"""PyTorch's own samples of each operator, with the first argument deferred."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import grpo_ops
from grpo_ops.logits.rules import has_rule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
GROUPS = 4
UNINITIALISED = {"empty_like", "new_empty", "new_empty_strided", "resize_", "resize_as_"}


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if op.supports_dtype(torch.float64, "cpu") and op.name not in UNINITIALISED]


def outcome(function, sample, make):
    """The logits are the sample itself, as its product with an identity matrix."""
    hidden = sample.input.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    weight = torch.eye(hidden.shape[-1], dtype=hidden.dtype)
    logits = make(hidden, weight)
    args, kwargs = tree_map(
        lambda v: v.detach().clone() if isinstance(v, torch.Tensor) else v, (sample.args, sample.kwargs)
    )
    torch.manual_seed(0)
    results = tree_leaves([function(logits, *args, **kwargs), logits])
    results = [r.to_dense() if isinstance(r, torch.Tensor) and r.layout != torch.strided else r for r in results]
    tracked = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad and r.is_floating_point()]
    total = sum((result * torch.linspace(1, 2, result.numel()).view(result.shape)).sum() for result in tracked)
    values = [result.detach().flip(()) if isinstance(result, torch.Tensor) else result for result in results]
    return values, len(tracked), torch.autograd.grad(total, hidden)


def usable(sample):
    tensor = sample.input
    is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.dtype == torch.float64
    return is_plain and tensor.ndim > 0 and 0 < tensor.numel() < 3000 and bool(tensor.isfinite().all())


def differences(op, function, limit):
    torch.manual_seed(0)
    # `sample_inputs` would inspect the stack, which under xdist takes ten times as long as the test.
    samples = op.sample_inputs_func(op, "cpu", torch.float64, False)
    for sample in itertools.islice(filter(usable, samples), limit):
        try:
            expected = outcome(function, sample, torch.nn.functional.linear)
        except Exception:  # ordinary logits fail too, as with an operator that has no derivative
            continue
        try:
            torch.testing.assert_close(outcome(function, sample, grpo_ops.defer_logits), expected, equal_nan=True)
            yield None
        except Exception as error:
            yield f"{op.name} {getattr(function, '__name__', '')} {sample.summary()}: {str(error)[:200]!r}"


@pytest.mark.parametrize("group", range(GROUPS))
def test_operators(group):
    found = []
    for op in operators()[group::GROUPS]:
        for function in filter(None, (op.op, op.method_variant, op.inplace_variant)):
            found += differences(op, function, 40 if has_rule(function) else 2)
    assert not any(found), "\n".join(filter(None, found))
    assert len(found) > 400
