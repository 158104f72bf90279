"""The one-pass route is taken when a token's gradient depends on its own row alone, and only then."""

import itertools

import pytest
import torch

import grpo_ops
from grpo_ops import LossConfig
from tests.losses.trl_oracle import LOSS_TYPES, trl_loss
from tests.observe import ops_called
from tests.oracles import random_case

pytestmark = pytest.mark.slow

pytest.importorskip("trl")

_ADVANTAGES = torch.tensor([[-1.0, -2.0]])


def _coefficient_of_the_first_token(logprobs, entropy, keywords):
    logprobs = logprobs.clone().requires_grad_()
    loss, _ = trl_loss(logprobs, entropy, _ADVANTAGES, **keywords)
    return torch.autograd.grad(loss, logprobs)[0][0, 0].item()


def _trl_couples_tokens(keywords):
    """Moves the second token's log-prob and entropy, and watches the first one's derivative."""
    seen = [
        _coefficient_of_the_first_token(*torch.tensor([[[-1, logprob]], [[1, entropy]]]).double(), keywords)
        for logprob, entropy in ((-1.0, 0.5), (-1.1, 0.5), (-0.9, 2.0), (-3.0, 0.5))
    ]
    return max(seen) - min(seen) > 1e-9


_EXTRAS = [{}, {"beta": 0.1, "entropy_coef": 0.1}, {"off_policy_mask_threshold": 0.5}, {"top_entropy_quantile": 0.5}]
_SAMPLERS = [
    None,
    {"vllm_importance_sampling_correction": False},
    {"vllm_importance_sampling_mode": "token_truncate"},
    {"vllm_importance_sampling_mode": "sequence_mask"},
]


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_one_pass_exactly_when_trl_shows_tokens_to_be_independent(loss_type, level):
    case, known = random_case(1, 2, 2, 5), torch.full((1, 2), -1.0)
    for extras, sampler, has_old in itertools.product(_EXTRAS, _SAMPLERS, (False, True)):
        if loss_type == "vespo" and sampler is _SAMPLERS[-1]:
            continue
        settings = {"loss_type": loss_type, "importance_sampling_level": level, **extras, **(sampler or {})}
        keywords = {
            "config": LossConfig(**settings, max_completion_length=2),
            "old_logprobs": known if has_old else None,
            "ref_logprobs": known,
            "sampler_logprobs": known if sampler else None,
        }
        with ops_called() as called:
            grpo_ops.grpo_loss(grpo_ops.defer_logits(*case.head), case.tokens, _ADVANTAGES, **keywords)
        assert ("loss_sweep" in called) != _trl_couples_tokens(keywords), (settings, has_old, sampler)
