"""The two sides of the GEMM as the kernels take them: the head, and the rows that it scores.

The GEMM's results, bias included, are called products. A scale and a softcap turn them into logits.
`ops.arguments.HeadArgs` is how an op is given a head, and `Head` is that after preparation: its dtype is settled, its
bias is cast, and it can be cut into tiles of columns.
"""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_ops.distributed.shard import Shard


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@functools.cache
def _zero(device: torch.device, dtype: torch.dtype) -> Tensor:
    """As the addend of `addcmul`, this makes half-precision factors multiply in `dtype`, with no pass to cast them."""
    return torch.zeros(1, dtype=dtype, device=device)


def scale_and_cap(products: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Turns products into logits under autograd. `Head.finish_` does so in place, and Triton in its epilogue."""
    if softcap is None:
        return products if scale == 1 else products * scale
    return softcap * torch.tanh(products * (scale / softcap))


@dataclass(frozen=True)
class Head:
    """logits = scale_and_cap(hidden @ cat(weights, 1).T + bias, scale, softcap)"""

    weights: tuple[Tensor, ...]  # each [V, H_i]; a second block is a low-rank adapter
    bias: Tensor | None  # [V]
    scale: float
    softcap: float | None
    dtype: torch.dtype  # the GEMM's operands are rounded to it
    shard: Shard | None = None  # set when `weights` hold only this rank's part of the vocabulary
    start: int = 0  # index of the first column among this rank's columns
    filled: Tensor | None = None  # [V] bool: columns whose weights count as 0, and whose bias is a constant

    @property
    def width(self) -> int:
        return self.weights[0].shape[0]

    @property
    def widest_share(self) -> int:
        """The most columns that any rank holds."""
        return self.width if self.shard is None else self.shard.widest

    @property
    def depth(self) -> int:
        return sum(weight.shape[1] for weight in self.weights)

    @property
    def device(self) -> torch.device:
        return self.weights[0].device

    @property
    def accumulator(self) -> torch.dtype:
        return accumulator_dtype(self.dtype)

    def columns(self, start: int, stop: int) -> "Head":
        """One tile of the head."""
        bias, filled = (None if each is None else each[start:stop] for each in (self.bias, self.filled))
        weights = tuple(weight[start:stop] for weight in self.weights)
        return replace(self, weights=weights, bias=bias, start=start, filled=filled)

    def split(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """The part of `[..., H]` that belongs to each weight block."""
        return hidden.split([weight.shape[1] for weight in self.weights], dim=-1)

    def local_columns(self, tokens: Tensor) -> Tensor:
        return tokens if self.shard is None else tokens - self.shard.start

    def owns(self, columns: Tensor) -> Tensor:
        return (columns >= self.start) & (columns < self.start + self.width)

    def weight_rows(self, columns: Tensor) -> Tensor:
        """`[n, H]` weights of `[n]` columns, rounded to `dtype`; zero for those that another rank holds."""
        if self.width == 0:
            return columns.new_zeros((len(columns), self.depth), dtype=self.dtype)
        blocks = [torch.embedding(weight, self._nearest(columns)).to(self.dtype) for weight in self.weights]
        rows = blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=-1)
        if self.filled is not None:
            rows.masked_fill_(self.filled[self._nearest(columns), None], 0)
        return rows if self.shard is None else rows.masked_fill_(~self.owns(columns)[:, None], 0)

    def products_at(self, hidden: Tensor, columns: Tensor) -> Tensor:
        """The product of each rounded `[n, H]` row with its own column; zero for those that another rank holds."""
        products = torch.addcmul(_zero(self.device, self.accumulator), self.weight_rows(columns), hidden).sum(-1)
        if self.bias is not None and self.width:
            products += self.bias[self._nearest(columns)]
        return products if self.shard is None else products.masked_fill_(~self.owns(columns), 0)

    def _nearest(self, columns: Tensor) -> Tensor:
        """Columns that are safe as an index, even where another rank holds them."""
        return columns if self.shard is None else columns.clamp(0, self.width - 1)

    def sum_over_ranks(self, partial: Tensor) -> Tensor:
        return partial if self.shard is None else self.shard.sum_(partial)

    def finish_(self, products: Tensor) -> Tensor:
        """`scale_and_cap`, in place."""
        if self.softcap is not None:
            return products.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return products if self.scale == 1 else products.mul_(self.scale)

    def cap_slope(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        """The softcap's derivative where it gave these logits."""
        assert self.softcap is not None
        return torch.div(logits, self.softcap, out=out).square_().neg_().add_(1)


@dataclass(frozen=True)
class Rows:
    """Some unmasked rows. Each row's distribution is softmax(row_scale * logits)."""

    hidden: Tensor  # [n, H], contiguous, in the route's operand dtype
    targets: Tensor  # [n] int64 column among this rank's; out of range if held elsewhere, or if there is none
    target_logits: Tensor  # [n] before row_scale
    row_scale: Tensor | None  # [n]

    def __len__(self) -> int:
        return self.targets.shape[0]

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        row_scale = None if self.row_scale is None else self.row_scale[index]
        return Rows(self.hidden[index], self.targets[index], self.target_logits[index], row_scale)

    def scaled(self, values: Tensor) -> Tensor:
        return values if self.row_scale is None else values * self.row_scale


@dataclass(frozen=True)
class DenseRows:
    """Some rows of ordinary logits, read where they lie. Flattening a slice such as logits[:, :-1] would copy it."""

    logits: Tensor  # [..., V]
    index: Tensor  # [n] rows of the flattened logits
    table: Tensor  # [any, V]: a view of the same memory, with a row wherever one of the logits' may start
    places: Tensor  # [n] rows of `table`

    @classmethod
    def of(cls, logits: Tensor, index: Tensor) -> "DenseRows":
        dimensions: list[tuple[int, int]] = []  # size and stride, with neighbours merged where they can be
        for size, stride in zip(logits.shape[:-1], logits.stride(), strict=False):
            if size > 1 and dimensions and dimensions[-1][1] == size * stride:
                dimensions[-1] = dimensions[-1][0] * size, stride
            elif size > 1:
                dimensions.append((size, stride))
        # Every row starts at a multiple of this many elements.
        unit = math.gcd(*(stride for _, stride in dimensions)) or 1
        last = sum((size - 1) * stride for size, stride in dimensions) // unit
        table = logits.as_strided((last + 1, logits.shape[-1]), (unit, logits.stride(-1)))
        if [stride for _, stride in dimensions] in ([], [unit]):
            return cls(logits, index, table, index)
        rest, steps = index, []
        for size, stride in reversed(dimensions):
            steps.append(rest % size * (stride // unit))
            rest = rest // size
        return cls(logits, index, table, sum(steps[1:], steps[0]))

    def head(self) -> Head:
        """A head with no weights, scale or softcap, so that code for products can take these logits as they are."""
        dtype = accumulator_dtype(self.logits.dtype)
        return Head((self.logits.new_empty((self.logits.shape[-1], 0), dtype=dtype),), None, 1.0, None, dtype)
