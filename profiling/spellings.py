"""Ways in which trainers write their loss on `[B, T + 1, V]` logits. None of them mentions grpo_ops.

Each takes `(logits, tokens, mask)`, with `[B, T]` tokens and a bool mask, and returns one tensor. The tests and the
memory benchmark run them all.
"""

import torch
import torch.nn.functional as F

TEMPERATURE = 0.7
SPELLINGS = {}


def spelling(function):
    SPELLINGS[function.__name__] = function
    return function


def _select(values, tokens):
    return values.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


@spelling
def log_softmax_then_gather(logits, tokens, mask):
    return _select((logits[:, :-1, :].float() / TEMPERATURE).log_softmax(dim=-1), tokens)


@spelling
def slice_after_log_softmax(logits, tokens, mask):
    logprobs = F.log_softmax(logits, dim=2, dtype=torch.float32)[:, :-1]
    return torch.take_along_dim(logprobs, tokens[..., None], dim=2)[..., 0]


@spelling
def gather_minus_logsumexp(logits, tokens, mask):
    logits = logits[:, :-1].contiguous()
    return _select(logits, tokens) - torch.logsumexp(logits, -1)


@spelling
def logsumexp_of_each_sequence(logits, tokens, mask):
    """As TRL and verl do for fp32."""
    logits = logits[:, :-1] / TEMPERATURE
    normalisers = torch.stack([torch.logsumexp(sequence, dim=-1) for sequence in logits])
    return torch.gather(logits, dim=-1, index=tokens[..., None])[..., 0] - normalisers


@spelling
def log_softmax_of_each_sequence(logits, tokens, mask):
    """As TRL, verl and OpenRLHF do for half precision."""
    pairs = zip(logits[:, :-1], tokens, strict=True)
    return torch.stack([_select(F.log_softmax(sequence, dim=-1), ids) for sequence, ids in pairs])


@spelling
def in_place_temperature(logits, tokens, mask):
    """As verl does."""
    logits.div_(TEMPERATURE)
    return _select(logits[:, :-1].log_softmax(-1), tokens)


@spelling
def in_place_on_a_slice_then_chunks(logits, tokens, mask):
    """As OpenRLHF does."""
    logits = logits.to(torch.float32)[:, :-1]
    logits.div_(TEMPERATURE)
    flat = logits.reshape(-1, logits.shape[-1])
    normalisers = torch.zeros(flat.shape[0], device=flat.device, dtype=flat.dtype)
    for start in range(0, flat.shape[0], 512):
        normalisers[start : start + 512] = torch.logsumexp(flat[start : start + 512], dim=-1)
    return _select(logits, tokens) - normalisers.view(tokens.shape)


@spelling
def temperature_of_each_sequence(logits, tokens, mask):
    temperatures = torch.linspace(0.5, 1.5, logits.shape[0], device=logits.device)
    return _select((logits[:, :-1] / temperatures[:, None, None]).log_softmax(-1), tokens)


@spelling
def boolean_indexing(logits, tokens, mask):
    return _select(logits[:, :-1][mask].float().log_softmax(-1), tokens[mask])


@spelling
def advanced_indexing(logits, tokens, mask):
    logprobs = logits[:, :-1].flatten(0, 1).log_softmax(-1)
    return logprobs[torch.arange(tokens.numel(), device=tokens.device), tokens.flatten()]


@spelling
def cross_entropy_mean(logits, tokens, mask):
    flat = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
    return torch.nn.CrossEntropyLoss()(flat, tokens.masked_fill(~mask, -100).view(-1))


@spelling
def cross_entropy_sum(logits, tokens, mask):
    labels = tokens.masked_fill(~mask, 0).flatten()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels, ignore_index=0, reduction="sum")


@spelling
def cross_entropy_transposed(logits, tokens, mask):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens.masked_fill(~mask, -100), reduction="none")


@spelling
def nll_loss(logits, tokens, mask):
    return F.nll_loss(F.log_softmax(logits[:, :-1], -1).flatten(0, 1), tokens.masked_fill(~mask, -100).flatten())


@spelling
def entropy_in_chunks(logits, tokens, mask):
    """As TRL does."""
    chunks = [F.log_softmax(chunk, dim=-1) for chunk in logits.reshape(-1, logits.shape[-1]).split(128, dim=0)]
    return torch.cat([-(torch.exp(logprobs) * logprobs).sum(-1) for logprobs in chunks])


@spelling
def entropy_from_logsumexp(logits, tokens, mask):
    """As verl and OpenRLHF do."""
    return torch.logsumexp(logits, dim=-1) - torch.sum(F.softmax(logits, dim=-1) * logits, dim=-1)


@spelling
def entropy_of_softmax(logits, tokens, mask):
    return (-logits.softmax(-1) * logits.log_softmax(-1)).sum(dim=-1)


@spelling
def log_probs_and_entropy_metric(logits, tokens, mask):
    logits = logits[:, :-1] / TEMPERATURE
    logprobs = _select(logits.log_softmax(-1), tokens)
    with torch.no_grad():
        entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    return logprobs + entropy


@spelling
def log_probs_and_accuracy(logits, tokens, mask):
    correct = logits[:, :-1].argmax(dim=-1) == tokens
    return _select(logits[:, :-1].log_softmax(-1), tokens) + correct


@spelling
def entropy_with_an_epsilon(logits, tokens, mask):
    """No op computes this, so it runs chunk by chunk."""
    probabilities = logits.softmax(-1)
    return -(probabilities * torch.log(probabilities + 1e-10)).sum(-1)


CHUNKED = ("log_probs_and_accuracy", "entropy_with_an_epsilon")
