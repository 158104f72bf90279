"""Show what the FX pass makes of a model, from its config alone."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo_ops.cli.support import CommandError, model_without_weights, positive_int
from grpo_ops.model.explanation import Explanation, explain_forward, with_batch

_READS = (Tensor.__bool__, Tensor.__int__, Tensor.__contains__, Tensor.item, Tensor.tolist)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name, or a folder with a config.json")
    parser.add_argument("--batch", type=positive_int, default=8, help="sequences (default: %(default)s)")
    parser.add_argument("--tokens", type=positive_int, default=1024, help="tokens in each (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    model = model_without_weights(arguments.model)
    try:
        report = explain_without_weights(model)
    except (RuntimeError, ValueError, TypeError) as error:
        raise CommandError(
            f"{type(model).__name__} does not run on token ids without weights ({str(error).splitlines()[0]}); "
            "load it, and call grpo_ops.explain(model, **inputs)"
        ) from error
    print(with_batch(report, (arguments.batch, arguments.tokens)))
    return 0


def explain_without_weights(model: nn.Module) -> Explanation:
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # type: ignore[operator]
    input_ids = torch.zeros((2, 8), dtype=torch.long, device="meta")
    with _AnyValue():
        return explain_forward(model, {"input_ids": input_ids, "use_cache": False})


class _AnyValue(TorchFunctionMode):
    """Answers reads of meta tensors as if they held zeros. Whichever way the trunk branches, it ends in the head."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _READS and args[0].is_meta:
            return function(torch.zeros(args[0].shape, dtype=args[0].dtype), *args[1:])
        if function in (Tensor.nonzero, torch.nonzero) and args[0].is_meta:
            return function(torch.zeros(args[0].shape), *args[1:], **(kwargs or {})).to("meta")
        return function(*args, **(kwargs or {}))
