"""Small pieces that the tests of models and of deferred logits share."""

import collections
import contextlib

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import grpo_ops
from tests.oracles import relative_error


class PlainLM(nn.Module):
    """A language model that knows nothing of transformers."""

    def __init__(self, vocabulary=101, hidden=32, head=None, tail=None):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, hidden)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh()) for _ in range(2))
        self.lm_head = nn.Linear(hidden, vocabulary) if head is None else head
        self.tail = tail

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.lm_head(hidden)
        return logits if self.tail is None else self.tail(logits)


class PackedHead(nn.Module):
    """Two 4-bit weights in each byte."""

    def __init__(self, hidden, vocabulary):
        super().__init__()
        self.register_buffer("weight", torch.randint(256, (vocabulary, hidden // 2), dtype=torch.uint8))
        self.scales = nn.Parameter(torch.rand(vocabulary, 1) / 8)

    def unpacked(self):
        return (torch.cat([self.weight & 15, self.weight >> 4], dim=1).float() - 8) * self.scales

    def forward(self, hidden):
        return nn.functional.linear(hidden, self.unpacked())


class PackedHeadWithItsOwnProduct(PackedHead):
    def forward(self, hidden):
        return torch.einsum("...h,vh->...v", hidden, self.unpacked())


def four_bit_head(hidden, vocabulary, **options):
    import bitsandbytes

    options = {"compute_dtype": torch.float32, "quant_type": "nf4", **options}
    return bitsandbytes.nn.Linear4bit(hidden, vocabulary, **options).to("cpu")


def logits_of(model, inputs):
    output = model(**inputs)
    return output if isinstance(output, torch.Tensor) else output.logits


def dense_logprobs(logits, tokens):
    return logits.double().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def gradients_of(model, values):
    """Every parameter's gradient for a fixed, uneven weighting of `values`."""
    model.zero_grad(set_to_none=True)
    (values * torch.linspace(-1, 2, values.numel()).view(values.shape)).sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def score(model, inputs, *, deferred):
    """Next-token log-probs and gradients: through the library if `deferred`, else through dense fp64."""
    torch.manual_seed(1)
    logits = logits_of(model, inputs)
    assert isinstance(logits, grpo_ops.DeferredLogits) == deferred
    tokens = inputs["input_ids"][:, -logits.shape[1] + 1 :] % logits.shape[-1]
    logprobs = (grpo_ops.selective_log_softmax if deferred else dense_logprobs)(logits[:, :-1], tokens)
    return logprobs.detach().double(), gradients_of(model, logprobs)


def assert_same_scores(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual[0], expected[0], atol=tolerance, rtol=tolerance)
    assert relative_error(actual[1], expected[1]) < tolerance


class _OpLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()
        self.largest = 0  # elements in the largest result

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if grpo_ops.DeferredLogits in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            return result
        self.calls[function.name()] += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel() if 0 not in result.stride() else 0)
        return result


@contextlib.contextmanager
def op_log():
    """Counts the ops that are dispatched, without looking inside the custom ones."""
    with _OpLog() as log:
        yield log
