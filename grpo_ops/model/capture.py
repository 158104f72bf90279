"""Catches the vocabulary GEMM while a head runs, and returns deferred logits in place of its result.

Reading `head.weight` ourselves would be wrong for any head that does more than one `linear`, such as one with LoRA, a
norm or a scale. So the head's own `forward` runs, under `HeadCapture`, and only the GEMM that makes the logits is
replaced. What the head does after it is recorded like any other operation on deferred logits:

    hidden = self.norm(hidden)               # runs
    logits = F.linear(hidden, self.weight)   # is caught, and returns DeferredLogits
    return logits * self.scale               # is recorded

Some models have no head module, and end in `hidden @ self.embedding.weight.T`. `TiedCapture` watches their whole
forward pass for that product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_ops._modes import gemm_dtype
from grpo_ops._torch_internals import is_plain, native_linear, share_memory, without_dynamo
from grpo_ops._validation import FLOAT_DTYPES
from grpo_ops.distributed.wrappers import as_dtensor, is_dtensor, is_gathered
from grpo_ops.logits.calls import name_of
from grpo_ops.logits.defer import defer_linear, defer_opaque
from grpo_ops.logits.materialise import materialise
from grpo_ops.logits.reporting import Reporter, Silent
from grpo_ops.logits.rules import writes_in_place
from grpo_ops.logits.state import is_plainly_deferred, recorded
from grpo_ops.logits.tensor import DeferredLogits
from grpo_ops.model.replay import Replay, UnderAutocast, can_run_again, is_known_code

MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class HeadCapture(TorchFunctionMode):
    """While it is active, a GEMM of `hidden`'s rows with a weight of one of these `widths` gives deferred logits."""

    def __init__(
        self, hidden: Tensor, widths: set[int], options: str, reporter: Reporter, distributed: Sequence[Tensor] = ()
    ) -> None:
        super().__init__()
        self.distributed = distributed  # the head's parameters that are DTensors
        self.leading_shape, self.hidden_size = hidden.shape[:-1], hidden.shape[-1]
        self.widths, self.options, self.reporter = widths, options, reporter
        self.paused = False
        self.captured: list[DeferredLogits] = []
        self._errors: list[Exception] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.captured and args and is_plain(args[0]) and writes_in_place(function, kwargs):
            self._build_before_write(args[0], function)
        operands = None if self.paused else self._as_linear(function, args, kwargs)
        if operands is None or not self._is_vocabulary_gemm(*operands[:2]):
            return function(*args, **kwargs)
        if not any(is_dtensor(operand) for operand in operands):
            return self._note(self._defer(*operands))
        # A direct call of forward() skips FSDP2's gather, and leaves the weight a DTensor. That must raise as usual.
        is_mixed = len({is_dtensor(value) for value in (*args, *kwargs.values()) if value is not None}) > 1
        return function(*args, **kwargs) if is_mixed else self._defer_distributed(*operands)

    def _as_linear(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The input, weight and bias of a call that is a `linear`, or a `matmul` with a matrix."""
        if function is native_linear():
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            weight, bias = (as_dtensor(named.get(name), self.distributed) for name in ("weight", "bias"))
            return named["input"], weight, bias
        if function in MATMULS and len(args) == 2 and args[1].ndim == 2:
            return args[0], args[1].T, None
        return None

    def _build_before_write(self, target: Tensor, function: Callable[..., Any]) -> None:
        """Builds the logits if their weight is about to change. A head may merge an adapter in for the GEMM alone."""
        for logits in self.captured:
            weights = [weight for root in recorded(logits)[1] for weight in root.parameters if is_plain(weight)]
            if not self._errors and any(share_memory(target, weight) for weight in weights):
                try:
                    materialise(logits, name_of(function), "the head writes to its weights after it has used them")
                except Exception as error:  # raised here, it would leave the adapter in the weight for good
                    self._errors.append(error)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self._errors:
            raise self._errors.pop()

    def _defer_distributed(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from grpo_ops.distributed import dtensor

        hidden, local_weight, bias, shard = dtensor.local_head(hidden, weight, bias)
        logits = defer_linear(hidden, local_weight, bias, self.options, self.reporter, shard)
        return dtensor.PlacedLogits.product(self._note(logits), weight)

    def _is_vocabulary_gemm(self, hidden: Tensor, weight: Tensor) -> bool:
        # DoRA also multiplies its adapter by an identity matrix, which only the leading shape tells apart.
        rows = hidden.shape[:-1]
        has_the_rows = rows == self.leading_shape or rows == (self.leading_shape.numel(),)
        is_wide = weight.ndim == 2 and self._is_wide(weight.shape[0])
        return has_the_rows and is_wide and hidden.dtype in FLOAT_DTYPES and hidden.shape[-1] == weight.shape[1]

    def _defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(hidden, DeferredLogits):  # an earlier layer of the head, as wide as the vocabulary
            hidden = torch.ops.aten.alias(hidden)
        if not is_plain(weight):
            return self._defer_subclass(hidden, weight, bias)
        dtypes = {gemm_dtype(tensor, tensor) for tensor in (hidden, weight)}
        if len(dtypes) > 1 or hidden.device != weight.device:
            return nn.functional.linear(hidden, weight, bias)  # raises what the model would have raised
        return defer_linear(hidden, weight, bias, self.options, self.reporter)

    def _defer_subclass(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Defers the GEMM of a tensor subclass, such as torchao's quantised weight, if it is frozen and known code."""
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        if is_trained or is_gathered(weight) or not is_known_code([type(weight)]):
            return nn.functional.linear(hidden, weight, bias)
        head = UnderAutocast.of(lambda rows, *bias: nn.functional.linear(rows, weight, *bias), hidden)
        parameters = [] if bias is None else [bias]
        with torch.no_grad():
            sample = head(_first_row(hidden), *parameters)
        return defer_opaque(head, hidden, parameters, [weight], sample, self.options, self.reporter)

    def call_packed(self, layer: nn.Module, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """Defers a layer with packed weights: its GEMM, if it unpacks them for a plain one, or else all of it."""
        if self.paused or hidden.shape[:-1] != self.leading_shape or hidden.shape[:-1].numel() < 2:
            return forward(hidden)
        if self.distributed or any(map(is_gathered, layer.parameters())) or not can_run_again(layer):
            return forward(hidden)
        sample = self._run_one_row(forward, hidden)
        if is_plainly_deferred(sample) or not isinstance(sample, Tensor) or not self._is_wide(sample.shape[-1]):
            return forward(hidden)
        replay = Replay(layer, hidden)
        head, trainable = UnderAutocast.of(replay, hidden), list(replay.trainable.values())
        return self._note(defer_opaque(head, hidden, trainable, replay.constants, sample, self.options, self.reporter))

    def _run_one_row(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """Shows the layer's width and dtype, and whether it ends in a plain GEMM. A first call also sets it up."""
        row = _first_row(hidden).detach().requires_grad_(hidden.requires_grad)
        self.paused = True
        try:
            with HeadCapture(row, self.widths, self.options, Silent()):
                return forward(row)
        finally:
            self.paused = False

    def _is_wide(self, width: int) -> bool:
        return not self.widths or width in self.widths

    def _note(self, logits: Tensor) -> Tensor:
        if isinstance(logits, DeferredLogits):
            self.captured.append(logits)
            if logits.shape[-1] <= self.hidden_size:  # it may be an inner layer, which the head builds with no warning
                recorded(logits)[1][0].muted = True
        return logits

    def unmute(self) -> None:
        """Turns warnings back on for narrow results, once the head has returned."""
        for logits in self.captured:
            for root in recorded(logits)[1]:
                root.muted = False


def _first_row(hidden: Tensor) -> Tensor:
    return hidden[(slice(1),) * (hidden.ndim - 1)]


class TiedCapture(TorchFunctionMode):
    """Hands each GEMM with an embedding table that this forward pass has looked up to `as_head(hidden, gemm)`."""

    def __init__(self, as_head: Callable[[Tensor, Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._as_head = as_head
        self._tables: list[Tensor] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and function is nn.functional.embedding:
            self._tables += args[1:2]
        if torch.compiler.is_dynamo_compiling() or not (function in MATMULS or function is native_linear()):
            return function(*args, **kwargs)
        return self._multiply(function, args, kwargs)

    @without_dynamo
    def _multiply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, weight = (*args, *(kwargs[name] for name in ("input", "weight", "other") if name in kwargs))[:2]
        rows = weight.T if function in MATMULS and weight.ndim == 2 else weight
        tables = (each for each in self._tables if (each.shape, each.stride()) == (rows.shape, rows.stride()))
        if is_plain(weight) and any(share_memory(weight, table) for table in tables):
            return self._as_head(hidden, lambda: function(*args, **kwargs))
        return function(*args, **kwargs)
