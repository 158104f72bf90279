"""Errors of log-probs, entropies and gradients against dense fp64, beside plain PyTorch's, as a Markdown table."""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

import grpo_ops
from grpo_ops.cli.support import default_device, positive_int
from grpo_ops.kernels.options import ROUTES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _results(hidden: Tensor, weight: Tensor, tokens: Tensor, upstream: Tensor, route: str | None) -> list[Tensor]:
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    if route is None:
        everything = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32)).log_softmax(-1)
        logprobs, entropy = everything.gather(-1, tokens[..., None])[..., 0], -(everything.exp() * everything).sum(-1)
        loss = -(logprobs * upstream).sum()
    else:
        logits = grpo_ops.defer_logits(hidden, weight, options=grpo_ops.KernelOptions(route=route))
        out = grpo_ops.grpo_loss(logits, tokens, upstream, num_tokens=1)
        assert out.entropy is not None
        logprobs, entropy, loss = out.logprobs, out.entropy, out.loss
    return [result.detach().double() for result in (logprobs, entropy, *torch.autograd.grad(loss, [hidden, weight]))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=positive_int, default=128)
    parser.add_argument("--hidden", type=positive_int, default=256)
    parser.add_argument("--vocabulary", type=positive_int, default=16384)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=["auto"])
    settings = parser.parse_args(arguments)

    torch.manual_seed(0)
    hidden = torch.randn(1, settings.tokens, settings.hidden)
    weight = torch.randn(settings.vocabulary, settings.hidden) * 8 / settings.hidden**0.5  # logits of deviation 8
    tokens, upstream = (hidden[0] @ weight.T).softmax(-1).multinomial(1).T, torch.randn(1, settings.tokens)
    hidden, weight, tokens, upstream = (tensor.to(default_device()) for tensor in (hidden, weight, tokens, upstream))

    print("| Inputs | Computed by | Log-prob, largest error | Entropy, largest error | dH, relative | dW, relative |")
    print("|---|---|---|---|---|---|")
    for name, dtype in DTYPES.items():
        head = hidden.to(dtype), weight.to(dtype)
        exact = _results(head[0].double(), head[1].double(), tokens, upstream, None)
        for route in (None, *settings.routes):
            gaps = [ours - truth for ours, truth in zip(_results(*head, tokens, upstream, route), exact, strict=True)]
            errors = [gaps[0].abs().max(), gaps[1].abs().max(), *(gaps[i].norm() / exact[i].norm() for i in (2, 3))]
            label = "plain PyTorch" if route is None else f"`{route}`"
            print(f"| {name} | {label} | " + " | ".join(f"{error:.1e}" for error in errors) + " |")


if __name__ == "__main__":
    main()
