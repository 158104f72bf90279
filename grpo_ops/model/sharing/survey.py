"""Follows one plain forward pass, to find the blocks that are shown to treat each token by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops.model.replay import has_packed_weights
from grpo_ops.model.sharing.forms import handled, pass_on
from grpo_ops.model.sharing.operations import Operation, Watch
from grpo_ops.model.sharing.token_wise import is_one_input
from grpo_ops.model.sharing.trial import token_errors
from grpo_ops.model.sharing.trunk import Trunk

_ROUNDING = 1e-4  # of one block, in fp32


@dataclass
class _Seen:
    multiplies: bool = False
    routes: bool = False
    is_token_wise: bool = True


class Survey:
    def __init__(self, trunk: Trunk, ids: Tensor, watch: Watch) -> None:
        self._trunk, self._ids, self._watch = trunk, ids, watch
        self._seen, self._running = {trunk.module: _Seen(is_token_wise=False)}, [trunk.module]
        self.is_coarse = False  # whether anything is rounded to less than fp32
        self.why_rows_mix: str | None = None

    @property
    def routes(self) -> bool:
        return any(seen.routes for seen in self._seen.values())

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        handlers: Any = {module: functools.partial(self._run, module) for module in self._trunk.modules}
        with handled(handlers), self._watch.telling(self._note):
            yield

    def blocks(self, besides: set[nn.Module]) -> list[nn.Module]:
        """The outermost ones that hold a GEMM, and nothing that must see the whole batch."""
        found: dict[nn.Module, None] = {}
        pending = [self._trunk.module]
        while pending:
            seen = self._seen.get(module := pending.pop(), _Seen())
            if seen.multiplies and seen.is_token_wise and besides.isdisjoint(module.modules()):
                found[module] = None
            else:
                pending += module.children()
        return list(found)

    def _note(self, operation: Operation) -> None:
        is_float = isinstance(operation.result, Tensor) and operation.result.is_floating_point()
        self.is_coarse |= is_float and operation.result.dtype.itemsize < 4
        has_rows = getattr(next(iter(operation.args), None), "shape", ())[:1] == self._ids.shape[:1]
        if operation.exchanges_tokens or (not has_rows and operation.combines(self._ids.numel())):
            place = type(self._running[-1]).__name__
            self.why_rows_mix = self.why_rows_mix or f"its {place} calls {operation.name} on all rows' tokens together"
        is_gemm, chooses, columns = operation.is_gemm, operation.chooses, self._ids.shape[1]
        mixes = columns in operation.axes or operation.counts_columns(columns)
        for seen in (self._seen[module] for module in self._running) if is_gemm or chooses or mixes else ():
            seen.multiplies |= is_gemm
            seen.routes |= chooses
            seen.is_token_wise &= not mixes

    def _run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        seen, is_quantised = self._seen.setdefault(module, _Seen()), _is_quantised(module)
        is_linear = is_quantised or isinstance(module, nn.Linear)
        self.is_coarse |= is_quantised
        given = args[0].clone() if is_one_input(args, kwargs, self._ids.shape) else None  # it may be written to
        self._running.append(module)
        try:
            # A quantised layer may take its scales from all tokens, which are the same with or without their copies.
            with self._watch.telling(None) if is_quantised else contextlib.nullcontext():
                output = forward(*args, **kwargs)
            for each in self._running if is_linear else ():
                self._seen[each].multiplies = True
        finally:
            self._running.pop()
        if given is None or not self._has_a_row_per_token(output) or not torch.equal(given, args[0]):
            seen.is_token_wise = False
        elif seen.is_token_wise and seen.multiplies and type(module) is not nn.Linear:
            self._try_out(module, lambda tokens: _first(forward(tokens, *args[1:], **kwargs)), given)
        return output

    def _has_a_row_per_token(self, output: Any) -> bool:
        parts = [each for each in output if each is not None] if type(output) is tuple else [output]
        return isinstance(_first(output), Tensor) and all(
            type(each) is Tensor
            and each.is_floating_point()
            and (
                (each.ndim > 2 and each.shape[:2] == self._ids.shape)
                or (each.ndim, len(each)) == (2, self._ids.numel())
            )
            for each in parts
        )

    def _try_out(self, module: nn.Module, block: Callable[[Tensor], Tensor], given: Tensor) -> None:
        """With its tokens in other places."""
        seen, tokens, count = self._seen[module], given.flatten(0, 1), self._ids.numel()
        tolerance = max(_ROUNDING, 2 * torch.finfo(torch.bfloat16).eps * self.is_coarse)
        places = torch.arange(count, device=tokens.device)
        order = (places * 7 + 5) % count
        # The same calls are made whatever their results, so that the ranks of a sharded model stay in step.
        with handled(dict.fromkeys(module.modules(), pass_on)), self._watch.telling(None):
            kept, moved = (block(tokens[index].view(given.shape)).reshape(count, -1) for index in (places, order))
            errors = token_errors(moved, kept[order])
            # Most tokens get the very same bits, unless experts' results are summed in no fixed order.
            seen.is_token_wise = bool(errors.max() <= tolerance and (seen.routes or errors.median() <= _ROUNDING))


def _first(output: Any) -> Any:
    return output[0] if type(output) is tuple and output else output


def _is_quantised(module: nn.Module) -> bool:
    if isinstance(module, nn.Linear) and type(module.weight) not in (Tensor, nn.Parameter):
        return True
    return next(module.children(), None) is None and hasattr(module, "in_features") and has_packed_weights(module)
