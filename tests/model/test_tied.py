"""Models that have no head module, as small research trainers write them."""

import pytest
import torch
from torch import nn

import grpo_ops
from tests.support import assert_same_scores, op_log, score

INPUTS = {"input_ids": torch.arange(14).view(2, 7) * 4}
HEADS = {
    "matmul": lambda x, weight: x @ weight.T,
    "t": lambda x, weight: torch.matmul(x, weight.t()).float() / 2,
    "linear": lambda x, weight: nn.functional.linear(x, weight=weight),
}


class Headless(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.positions, self.embed_tokens, self.head = nn.Embedding(128, 16), nn.Embedding(61, 16), head
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(16, 61), nn.Tanh(), nn.Linear(61, 16))])

    def forward(self, input_ids):
        x = self.embed_tokens(input_ids) + self.positions.weight[: input_ids.shape[1]]
        x = x * (x @ self.positions.weight.T).sigmoid().roll(1).mean()  # as relative attention does
        return self.head(self.blocks[0](x), self.embed_tokens.weight)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("trunk_backend", [None, pytest.param("eager", marks=pytest.mark.slow)])
def test_the_gemm_with_the_embeddings_is_the_head(head, trunk_backend):
    model = Headless(head)
    expected = score(model, INPUTS, deferred=False)
    assert "Not folded: nothing" in str(grpo_ops.explain(model, **INPUTS))
    grpo_ops.compile(model, strict=True, trunk_backend=trunk_backend)
    with op_log() as log:
        assert_same_scores(score(model, INPUTS, deferred=True), expected)
    assert log.calls["grpo_ops::sweep"] == 1
    with torch.no_grad():
        assert type(model(INPUTS["input_ids"][:, :1])) is torch.Tensor


def test_completion_forward():
    model, ids = Headless(HEADS["matmul"]), INPUTS["input_ids"]
    logits = grpo_ops.completion_forward(model, ids[:, :3], ids[:, 3:]).logits
    assert isinstance(logits, grpo_ops.DeferredLogits)
    torch.testing.assert_close(logits.logsumexp(-1), model(ids)[:, 2:-1].logsumexp(-1))


@pytest.mark.parametrize("head", [lambda x, weight: torch.einsum("bth,vh->btv", x, weight), nn.Linear(16, 61)])
@pytest.mark.parametrize("form", [lambda z: z, lambda z: (z, None), lambda z: {"logits": z}])
def test_logits_that_come_from_anything_else_are_reported(head, form):
    model = Headless(lambda x, weight: form(head(x) if isinstance(head, nn.Module) else head(x, weight)))
    with pytest.raises(RuntimeError, match="without calling its head"):
        grpo_ops.compile(model, strict=True)(**INPUTS)
