"""flash-attn's Triton cross-entropy, by itself and in the trainers that call it."""

import pytest
import torch

import grpo_ops
from tests.support import PlainLM
from tests.trainers.comparison import IDS, V, compare


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"inplace_backward": True, "ignore_index": 13},
        {"label_smoothing": 0.2},
        {"logit_scale": 0.7, "lse_square_scale": 0.01},
        {"label_smoothing": 0.1, "logit_scale": 1.3, "lse_square_scale": 0.1, "ignore_index": 26},
    ],
    ids=str,
)
def test_each_setting(flash_attn, settings):
    def losses(logits, tokens):
        labels = tokens.flatten().masked_fill(tokens.flatten() == 39, settings.get("ignore_index", -100))
        both = flash_attn().cross_entropy_loss(logits.flatten(0, 1), labels, **settings)
        assert [(each.dtype, each.requires_grad) for each in both] == [(torch.float32, True), (torch.float32, False)]
        return torch.cat(both)

    compare(losses, frozen=False)


def test_what_the_adapter_declines_runs_the_kernel_with_a_warning(flash_attn):
    logits = grpo_ops.compile(PlainLM(V).to(IDS.device))(IDS).flatten(0, 1)
    given = logits.logsumexp(-1).detach() + 1
    with pytest.warns(UserWarning, match="builds the logits in full"):
        found = flash_attn().cross_entropy_loss(logits, IDS.flatten(), precomputed_lse=given)[0]
    torch.testing.assert_close(found, given - logits.gather(-1, IDS.view(-1, 1))[:, 0])


def test_a_label_outside_the_vocabulary_is_left_to_the_kernel(flash_attn):
    logits, labels = grpo_ops.compile(PlainLM(V).to(IDS.device))(IDS)[0], IDS[0] - 1
    with pytest.warns(UserWarning, match="builds the logits in full"):
        assert flash_attn().cross_entropy_loss(logits, labels)[0][0] == 0


def test_ordinary_logits_run_the_kernel(flash_attn):
    grpo_ops.compile(PlainLM())
    logits = torch.randn(4, 9, device=IDS.device, requires_grad=True)
    assert flash_attn().cross_entropy_loss(logits, IDS[0, :4] % 9)[0].grad_fn.name() == "CrossEntropyLossBackward"


def test_a_trainer_that_imports_the_kernel_after_the_logits_are_made(releases, flash_attn):
    openrlhf = releases.load("openrlhf", "openrlhf.models.utils", absent=["deepspeed"])
    logits = grpo_ops.compile(PlainLM(V).to(IDS.device), strict=True)(IDS)
    assert openrlhf.log_probs_from_logits(logits, IDS).shape == IDS.shape
    assert compare(lambda logits, tokens: openrlhf.log_probs_from_logits(logits, tokens, 0.7)) == 2
