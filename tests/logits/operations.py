"""The operations that random programs are made of."""

import math

import torch
import torch.nn.functional as F

import grpo_ops


def noise(shape, seed, like):
    """In [0.5, 1.5). Arithmetic, since `torch.compile` takes no generator."""
    positions = torch.arange(math.prod(shape), dtype=torch.float64).view(shape)
    return ((positions + seed + 1).square() * 0.6180339887 % 1 + 0.5).to(like.dtype)


def ids(x, seed, *trailing):
    return ((noise((*x.shape[:-1], *trailing), seed, x) - 0.5) * 0.999 * x.shape[-1]).long()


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


def lower(x, index):
    x[index] -= 0.75
    return x


def columns(x, seed):
    return noise(x.shape[-1:], seed, x) > 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class SumOfCubes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.pow(3).sum(-1)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient[..., None]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient  # not the true derivative, so that skipping it shows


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
    "lowered": lambda x, y, n: lower(x, [(..., 1), (..., slice(2, None)), (..., [0, 2]), slice(1, None)][n % 4]),
    "fill_": lambda x, y, n: (x[[(..., slice(1, 3)), (..., 0), 0, (slice(1, None), ..., 2)][n % 4]].fill_(-1.5), x)[1],
    "ban": lambda x, y, n: [
        lambda: x.masked_fill_(columns(x, n), -4.0),
        lambda: torch.where(columns(x, n), x, -2.5),
        lambda: x.index_fill(-1, torch.tensor([1]), -30.0),
        lambda: x.scatter_(-1, torch.tensor([2, 0]).expand(*x.shape[:-1], 2), -1.0),
        lambda: x.scatter(-1, ids(x, n, 1), 0.5),
    ][n % 5](),
    "one column": lambda x, y, n: [x.select(-1, -1), x.narrow(-1, 1, 1), x.index_select(-1, torch.tensor([2]))][n % 3],
    "shared rows": lambda x, y, n: x + noise((*[1] * (x.ndim - 2), *x.shape[-2:]) if n % 2 else x[:, :1].shape, n, x),
    "compare": lambda x, y, n: x * (x > 0.123) + len(x),
    "itself": lambda x, y, n: x + 0.1 * (x.detach() if n % 2 else x),
    "join": lambda x, y, n: [torch.cat, torch.stack][n % 2]([x[-1:], x[:1]] if n % 3 else list(x), dim(x, n // 2)),
    "loop": lambda x, y, n: torch.stack([row.logsumexp(-1) for row in x]),
    "token loop": lambda x, y, n: torch.stack(
        [row.log_softmax(-1).gather(-1, token) for row, token in zip(x, ids(x, n, 1), strict=True)]
    ),
    "late target": lambda x, y, n: (
        (x if n % 2 else x.detach()).logsumexp(-1) + x.log_softmax(-1).gather(-1, ids(x, n // 2, 1))[..., 0]
    ),
    "map_rows": lambda x, y, n: grpo_ops.map_rows(
        [lambda a, b: (a.sin() * b).sum(-1), lambda a, b: (a * b)[:, :2], lambda a, b: a.logsumexp(-1)][n % 3],
        x,
        y if y.shape == x.shape else x,
        mask=None if n % 2 else noise(x.shape[:-1], n, x) > 0.8,
        reduction=["none", "none", "sum", "mean"][n % 4],
    ),
    "divergence": lambda x, y, n: grpo_ops.divergence(
        x, y, kind=["reverse_kl", "forward_kl", "jsd"][n % 3], reduction=["none", "mean"][n % 2]
    ),
    "decomposed": lambda x, y, n: [
        lambda: F.kl_div(x.log_softmax(-1), y.log_softmax(-1), reduction=["none", "sum"][n % 2], log_target=True),
        lambda: F.mse_loss(x, y),
        lambda: torch.stack([x, y], dim(x, n)).logsumexp(dim(x, n)),
        lambda: x.flip(dim(x, n)),
        lambda: F.pad(x, (1, 0)),
        lambda: x.expand_as(y),
        lambda: torch.cat([x, y[..., :2]], -1),
    ][n % 7](),
    "whole rows": lambda x, y, n: [
        lambda: F.layer_norm(x, x.shape[-1:], eps=0.1),
        lambda: F.rms_norm(x, x.shape[-1:], noise(x.shape[-1:], n, x), eps=0.1),
        lambda: F.normalize(x, dim=dim(x, n), eps=0.1),
        lambda: F.cosine_similarity(x, y, dim(x, n), eps=0.1),
    ][n % 4](),
    "margin": lambda x, y, n: (x - x.gather(-1, ids(x, n, 1))).tanh() + (x > x.gather(-1, ids(x, n, 1)) + 0.123),
    "loss": lambda x, y, n: grpo_ops.grpo_loss(x, ids(x, n), noise(x.shape[:1], n, x) - 1).loss,
    "support": lambda x, y, n: grpo_ops.selective_log_softmax(x, ids(x, n), support=ids(x, n + 1, 2)),
    "build": lambda x, y, n: x.roll(1, 0),
    "function": lambda x, y, n: [Reversed, SumOfCubes, Doubled][n % 3].apply(x),
}
