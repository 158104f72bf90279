"""The dense fp64 reference, in plain PyTorch and autograd. It shares no code with the library."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor


def dense_logits(hidden, weight, bias=None, *, scale=1.0, softcap=None):
    """In the arguments' own dtype."""
    logits = scale * torch.nn.functional.linear(hidden, weight, bias)
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def dense_scores(logits, tokens, *, mask=None, temperature=1.0, support=None):
    """Log-probs and entropies in the logits' dtype, 0 where masked."""
    live = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask != 0
    tokens = tokens.long().masked_fill(~live, 0)[..., None]
    logits = logits / (temperature[..., None] if isinstance(temperature, Tensor) else temperature)
    everything = logits.log_softmax(-1)
    entropy = -(everything.exp() * everything.masked_fill(everything == -math.inf, 0)).sum(-1)
    if support is not None:
        candidates = torch.cat([tokens, support], dim=-1)
        allowed = (candidates[..., None] == torch.arange(logits.shape[-1], device=logits.device)).any(-2)
        everything = logits.masked_fill(~allowed, -math.inf).log_softmax(-1)
    return everything.gather(-1, tokens)[..., 0].masked_fill(~live, 0), entropy.masked_fill(~live, 0)


def dense_divergence(student, teacher, kind, mix=0.5, temperature=1.0):
    """In the logits' dtype. An id that the first distribution of a KL bans adds nothing to it."""

    def kl(first, second):
        banned = first == -math.inf
        return (first.exp() * (first.masked_fill(banned, 0) - second.masked_fill(banned, 0))).sum(-1)

    student, teacher = ((each / temperature).log_softmax(-1) for each in (student, teacher))
    if kind != "jsd":
        return kl(student, teacher) if kind == "reverse_kl" else kl(teacher, student)
    mixture = torch.logaddexp(student.clamp(min=-1e30) + math.log(1 - mix), teacher.clamp(min=-1e30) + math.log(mix))
    return mix * kl(teacher, mixture) + (1 - mix) * kl(student, mixture)


def relative_error(actual, expected):
    """The norm of the difference over the norm of `expected`; NaN if either holds one. Dicts count as one tensor."""
    if isinstance(expected, dict):
        assert {name: value.shape for name, value in actual.items()} == {
            name: value.shape for name, value in expected.items()
        }
        actual, expected = (
            torch.cat([each[name].double().flatten() for name in expected]) for each in (actual, expected)
        )
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_near(actual, expected, tolerance, *, floor=0.0):
    """Compares tensors, or sequences of them, by norm: the error is at most `tolerance * (norm + floor)`."""
    if isinstance(expected, Tensor):
        actual, expected = [actual], [expected]
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape
        ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
        error, size = (ours - theirs).norm().item(), theirs.norm().item()
        assert error <= tolerance * (size + floor), f"tensor {number}: error {error:.3g} at norm {size:.3g}"


@dataclass(frozen=True)
class Case:
    """A head and a batch. The head's tensors are leaves; those that require grad are the `parameters`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    tokens: Tensor
    mask: Tensor | None
    advantages: Tensor

    @property
    def head(self):
        return self.hidden, self.weight, self.bias

    @property
    def parameters(self):
        return [tensor for tensor in self.head if tensor is not None and tensor.requires_grad]

    def gradients(self, value, **settings):
        return torch.autograd.grad(value, self.parameters, **settings)

    def but(self, **changes):
        """A copy with other tensors. A new hidden, weight or bias requires grad if the old one did."""
        for name in changes.keys() & {"hidden", "weight", "bias"}:
            if changes[name] is not None:
                changes[name] = changes[name].detach().requires_grad_(getattr(self, name).requires_grad)
        return replace(self, **changes)

    def to(self, dtype):
        head = zip(("hidden", "weight", "bias"), self.head, strict=True)
        return self.but(**{name: tensor.to(dtype) for name, tensor in head if tensor is not None})

    def double(self):
        return self.to(torch.float64)

    def logprobs_near(self, spread, **scoring):
        """The log-probs of a policy that differs a little from this one."""
        with torch.no_grad():
            logprobs = dense_scores(dense_logits(*self.double().head), self.tokens, mask=self.mask, **scoring)[0]
        noisy = logprobs + spread * torch.randn_like(logprobs)
        return noisy.to(torch.promote_types(self.hidden.dtype, torch.float32))


def random_case(
    batch=2, length=7, size=32, vocabulary=101, *, std=1.0, dtype=torch.float32, frozen=False, bias=True, device="cpu"
):
    """Logits of standard deviation `std`. Half of the targets are sampled from them, and the last row is padded."""
    hidden = torch.randn(batch, length, size)
    weight = torch.randn(vocabulary, size) * (std / math.sqrt(size))
    offsets = torch.randn(vocabulary) * 0.5 if bias else None
    logits = dense_logits(hidden, weight, offsets)
    sampled = (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)
    tokens = torch.where(torch.rand(batch, length) < 0.5, sampled, torch.randint(vocabulary, (batch, length)))
    mask = torch.ones(batch, length, dtype=torch.bool)
    mask[batch - 1 :, length - length // 3 :] = False
    return Case(
        hidden.to(device, dtype).requires_grad_(),
        weight.to(device, dtype).requires_grad_(not frozen),
        offsets.to(device, dtype).requires_grad_(not frozen) if bias else None,
        tokens.to(device),
        mask.to(device),
        torch.randn(batch).to(device),
    )
