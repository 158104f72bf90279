"""Random programs of tensor operations give the same values and gradients on deferred as on ordinary logits."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import grpo_ops

pytestmark = pytest.mark.filterwarnings("ignore")


def noise(shape, seed, like):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) + 0.5).to(like.dtype)


def ids(x, seed, *trailing):
    return torch.randint(x.shape[-1], (*x.shape[:-1], *trailing), generator=torch.Generator().manual_seed(seed))


def dim(x, n):
    return n % (2 * x.ndim) - x.ndim


def without_grad(function):
    return torch.no_grad()(function)


def assign(x, index, value):
    x[index] = value
    return x


def augment(x, index, factor):
    x[index] *= factor
    return x


# Each takes two tensors from the program so far and a small number.
OPERATIONS = {
    "slice": lambda x, y, n: x[(slice(None),) * (n % x.ndim) + (slice(n % 2, None, 1 + n % 3),)],
    "index": lambda x, y, n: x[n % 2 - 1],
    "column": lambda x, y, n: x[..., n % 3],
    "columns": lambda x, y, n: x[..., 1:-1],
    "listed columns": lambda x, y, n: x[..., [0, 2]],
    "new axis": lambda x, y, n: x[:, None] if n % 2 else x.unsqueeze(dim(x, n)),
    "listed rows": lambda x, y, n: x[torch.tensor([0, -1, 0])],
    "boolean rows": lambda x, y, n: x[noise(x.shape[: 1 + n % x.ndim], n, x) > 0.8],
    "advanced": lambda x, y, n: x[torch.arange(x.shape[0]), torch.arange(x.shape[0]) % x.shape[1] - n % 2],
    "reshape": lambda x, y, n: x.reshape(-1, x.shape[-1]),
    "view": lambda x, y, n: x.view(1, -1, x.shape[-1]) if n % 3 else x.view(-1),
    "flatten": lambda x, y, n: x.flatten(0, dim(x, n)),
    "squeeze": lambda x, y, n: x.squeeze() if n % 3 == 0 else x.squeeze(dim(x, n)),
    "transpose": lambda x, y, n: x.transpose(0, dim(x, n)),
    "permute": lambda x, y, n: x.permute(*reversed(range(x.ndim - 1)), -1),
    "narrow": lambda x, y, n: x.narrow(dim(x, n), 0, 1),
    "pieces": lambda x, y, n: [x.chunk(2, dim(x, n)), x.split(2, dim(x, n)), x.unbind(dim(x, n))][n % 3][-1].clone(),
    "expand": lambda x, y, n: x.expand(2, *x.shape) * 1,
    "copy": lambda x, y, n: [x.clone(), x.contiguous(), x.to(copy=True), x.double()][n % 4],
    "detach": lambda x, y, n: x.detach(),
    "scale": lambda x, y, n: [x * -1.5, 2 * x, x / 0.7, -x, x * 0, torch.div(x, 3), 1 - x, x + 1][n % 8],
    "row factor": lambda x, y, n: x / noise((*x.shape[:-1], 1), n, x),
    "scalar tensor": lambda x, y, n: noise((), n, x) * x,
    "bias": lambda x, y, n: x + noise(x.shape[-1:], n, x),
    "dense operand": lambda x, y, n: x * noise(x.shape, n, x),
    "tanh": lambda x, y, n: torch.tanh(x / 2) * 2,
    "unary": lambda x, y, n: [x.sigmoid(), x.clamp(-0.9, 1.1), F.gelu(x), x.sin(), x.tanh().exp()][n % 5],
    "masked_fill": lambda x, y, n: x.masked_fill(noise(x.shape[-1:], n, x) > 1.2, -3.0),
    "binary": lambda x, y, n: [x + y, x - y, x * y, torch.add(x, y, alpha=2)][n % 4],
    "cat": lambda x, y, n: torch.cat([x, y]),
    "softmax": lambda x, y, n: x.softmax(-1 if n % 4 else dim(x, n)),
    "log_softmax": lambda x, y, n: F.log_softmax(x, dim=-1 if n % 4 else dim(x, n)),
    "no_grad": without_grad(lambda x, y, n: x * 2),
    "gather": lambda x, y, n: x.gather(-1, ids(x, n, 1 + n % 2)),
    "logsumexp": lambda x, y, n: x.logsumexp(-1 if n % 3 else (0, -1), keepdim=bool(n % 2)),
    "sum": lambda x, y, n: [x.sum(), x.sum(-1), x.mean(dim(x, n)), x.mean((0, -1), True)][n % 4],
    "max": lambda x, y, n: x.max(-1, keepdim=bool(n % 2)).values.detach(),  # ties leave the gradient open
    "entropy": lambda x, y, n: -(x.softmax(-1) * [x.log_softmax(-1), x, y, y.log_softmax(-1)][n % 4]).sum(-1),
    "cross_entropy": lambda x, y, n: F.cross_entropy(
        x.flatten(0, -2), ids(x, n).flatten(), ignore_index=n % 3, reduction="sum"
    ),
    "library": lambda x, y, n: sum(
        grpo_ops.selective_log_softmax(x, ids(x, n), temperature=1 + n % 2, return_entropy=True)
    ),
    "div_": lambda x, y, n: x.div_(0.8),
    "mul_ by rows": lambda x, y, n: x.mul_(noise((*x.shape[:-1], 1), n, x)),
    "add_": lambda x, y, n: x.add_(0.3),
    "add_ another": lambda x, y, n: x.add_(y.clone()),
    "clamp_": lambda x, y, n: x.clamp_(max=1.3),
    "set columns": lambda x, y, n: assign(x, (..., [slice(1, 2), 0, [0, 2]][n % 3]), -2.0),
    "set rows": lambda x, y, n: assign(x, 0, 0.25),
    "augmented": lambda x, y, n: augment(x, [0, slice(1, None), (..., 0), [0]][n % 4], 1.5),
}
# Most steps work on a recent tensor, so that chains form, and older ones are read again at the end.
STEPS = st.lists(
    st.tuples(
        st.sampled_from(sorted(OPERATIONS)), st.sampled_from([1, 1, 1, 2, 3]), st.integers(1, 3), st.integers(0, 23)
    ),
    min_size=2,
    max_size=9,
)


def outcome(make, steps, reverse):
    """Also returns the steps that ran: ordinary logits decide which are valid."""
    generator = torch.Generator().manual_seed(0)
    leaves = [
        torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()
        for shape in ((3, 4, 5), (7, 5), (7,))
    ]
    tensors, valid = [make(*leaves) * 0.5], []
    for step in steps:
        name, first, second, number = step
        try:
            tensors.append(
                OPERATIONS[name](tensors[-min(first, len(tensors))], tensors[-min(second, len(tensors))], number)
            )
            valid.append(step)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            if make is not F.linear:
                raise
    results = [
        tensor.logsumexp(-1) if tensor.ndim and tensor.numel() else tensor + 0
        for tensor in (reversed(tensors) if reverse else tensors)
    ]
    total = sum((result * noise(result.shape, 1, result)).sum() for result in results)
    flags = [tensor.requires_grad for tensor in tensors]
    values = [tensor.detach().flip(()) for tensor in tensors]
    return valid, (flags, [result.detach() + 0 for result in results], values, torch.autograd.grad(total, leaves))


@settings(max_examples=400)
@given(STEPS, st.booleans())
def test_random_programs(steps, reverse):
    try:
        valid, _ = outcome(F.linear, steps, reverse)
        _, expected = outcome(F.linear, valid, reverse)
    except RuntimeError:  # autograd refuses the program, for a write to a tensor that it saved
        return
    torch.testing.assert_close(outcome(grpo_ops.defer_logits, valid, reverse)[1], expected, equal_nan=True)
