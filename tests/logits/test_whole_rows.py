"""Unchanged code that needs whole rows of logits stays deferred, in eager mode and through the backend."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributions import Categorical, kl_divergence

import grpo_ops
from grpo_ops.logits.backend import fuse_heads
from tests.observe import cpu_work
from tests.oracles import assert_near

N, V = 12, 203
TOKENS = torch.arange(N) * 7
SOFT = torch.linspace(0, 1, N * V, dtype=torch.float64).view(N, V).softmax(-1)


def warped(warper):
    return lambda s, t: warper(None, s).logsumexp(-1)


def top_p_with_a_shift(s, t):
    ordered, order = s.sort(descending=True)
    removed = ordered.softmax(-1).cumsum(-1) > 0.8
    removed[..., 1:] = removed[..., :-1].clone()
    removed[..., 0] = False
    s = s.clone()
    s[removed.scatter(1, order, removed)] = -torch.inf
    return s.logsumexp(-1)


def mixture(s, t):
    return torch.logsumexp(torch.stack([s.log_softmax(-1) - 0.4, t.log_softmax(-1) - 1.1]), dim=0)


USES = {
    "kl by hand": lambda s, t: (s.softmax(-1) * (s.log_softmax(-1) - t.log_softmax(-1))).sum(-1),
    "kl_div": lambda s, t: F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    "kl_div of logs": lambda s, t: F.kl_div(
        t.log_softmax(-1), s.log_softmax(-1), reduction="none", log_target=True
    ).sum(-1),
    "soft targets": lambda s, t: F.cross_entropy(s, t.softmax(-1), reduction="none"),
    "ordinary soft targets": lambda s, t: F.cross_entropy(s, SOFT, label_smoothing=0.1),
    "smoothed": lambda s, t: F.cross_entropy(s, TOKENS, label_smoothing=0.2),
    "logaddexp": lambda s, t: torch.logaddexp(s, t).mean(-1),
    "stack": lambda s, t: (mixture(s, t) * s.softmax(-1)).sum(-1),
    "stack with an ordinary tensor": lambda s, t: torch.stack([s, SOFT, t], -1).mean(-1).logsumexp(-1),
    "mse_loss": lambda s, t: F.mse_loss(s, t),
    "huber_loss": lambda s, t: F.huber_loss(s, t, reduction="sum"),
    "binary_cross_entropy": lambda s, t: F.binary_cross_entropy_with_logits(s, t.sigmoid()),
    "norm": lambda s, t: (s - t).norm(dim=-1),
    "normalize": lambda s, t: (F.normalize(s, dim=-1) * t).sum(-1),
    "standardised": lambda s, t: F.kl_div(
        F.layer_norm(s, [V]).log_softmax(-1), F.layer_norm(t, [V]).softmax(-1), reduction="sum"
    ),
    "layer_norm": lambda s, t: F.layer_norm(s, (V,), SOFT[0] * V, SOFT[1], eps=0.1).logsumexp(-1),
    "rms_norm": lambda s, t: F.rms_norm(s, [V], SOFT[0] * V).logsumexp(-1),
    "cosine": lambda s, t: F.cosine_similarity(s, t, dim=-1),
    "cosine with ordinary rows": lambda s, t: F.cosine_similarity(SOFT, s) + F.cosine_similarity(s, SOFT[0], eps=0.1),
    "z-score": lambda s, t: ((s - s.mean(-1, keepdim=True)) / s.std(-1, keepdim=True) * t).var(-1),
    "nanmean": lambda s, t: s.masked_fill(torch.isclose(s, t, atol=0.5), torch.nan).nanmean(-1),
    "pointwise": lambda s, t: torch.lerp(s.sin(), t.erf(), 0.3).atan().amax(-1),
    "expected value": lambda s, t: s.softmax(-1) @ SOFT[0],
    "cumulative": lambda s, t: s.flip(-1).logcumsumexp(-1).mean(-1),
    "one more column": lambda s, t: torch.cat([F.pad(s, (0, 1)), t[:, :2]], -1).logsumexp(-1),
    "sorted": lambda s, t: (s.softmax(-1).sort().values - t.softmax(-1).sort().values).abs().sum(-1),
    "relative to the likeliest": lambda s, t: ((p := s.softmax(-1).sort(-1, True)[0]) / p[:, :1]).sum(-1),
    "top-p with a shift": top_p_with_a_shift,
}
EAGER_USES = {
    "Categorical.entropy": lambda s, t: Categorical(logits=s).entropy(),
    "Categorical.log_prob": lambda s, t: Categorical(logits=s).log_prob(TOKENS),
    "Categorical of probabilities": lambda s, t: Categorical(probs=s.softmax(-1)).log_prob(TOKENS),
    "kl_divergence": lambda s, t: kl_divergence(Categorical(logits=s), Categorical(logits=t)),
    "top-k": warped(transformers.TopKLogitsWarper(5)),
    "top-p": warped(transformers.TopPLogitsWarper(0.7)),
    "min-p": warped(transformers.MinPLogitsWarper(0.1)),
}


class TwoHeads(torch.nn.Module):
    def __init__(self, width=V):
        super().__init__()
        self.lm_head = torch.nn.Linear(6, width, dtype=torch.float64)
        self.hidden = torch.nn.Parameter(torch.randn(N, 6, dtype=torch.float64) * 3)

    def forward(self):
        return self.lm_head(self.hidden)


def outcome(use, student, teacher):
    with torch.no_grad():
        targets = teacher()
    values = use(student(), targets)
    weighted = values * torch.linspace(-1, 2, values.numel()).view(values.shape)
    return [values, *torch.autograd.grad(weighted.sum(), [each for each in student.parameters() if each.requires_grad])]


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", USES | EAGER_USES)
def test_eager(name, frozen):
    use, models = (USES | EAGER_USES)[name], (TwoHeads(), TwoHeads())
    models[0].lm_head.requires_grad_(not frozen)
    expected = outcome(use, *models)
    options = grpo_ops.KernelOptions(row_tile=5)
    found = outcome(use, *(grpo_ops.compile(model, strict=True, options=options) for model in models))
    assert_near(found, expected, 1e-12)


@pytest.mark.parametrize("name", ["kl_div", "soft targets", "stack", "mse_loss", "standardised", "cosine"])
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_under_a_mode(name, mode):
    student, teacher = TwoHeads().float(), TwoHeads().float()
    with mode():
        expected = USES[name](student(), teacher())
        found = USES[name](grpo_ops.compile(student, strict=True)(), grpo_ops.compile(teacher, strict=True)())
    assert found.dtype == expected.dtype
    assert_near(found, expected, 1e-5 if mode is torch.inference_mode else 2 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize("name", USES)
def test_backend(name):
    student, teacher, targets = TwoHeads(), TwoHeads(), []

    def backend(module, examples):
        fuse_heads(module)
        targets.extend(node.target for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(module, examples)

    def step():
        with torch.no_grad():
            others = teacher()
        return USES[name](student(), others)

    torch._dynamo.reset()
    found, expected = (
        outcome(lambda *_, run=run: run(), student, teacher)
        for run in (torch.compile(step, backend=backend, fullgraph=True), step)
    )
    assert_near(found, expected, 1e-12)
    assert F.linear not in targets


@pytest.mark.slow
@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize("name", ["kl_div", "soft targets", "mse_loss"])
def test_backend_with_any_number_of_rows(name):
    head = torch.nn.Linear(6, V, dtype=torch.float64)

    def step(hidden):
        return USES[name](head(hidden), head(hidden * 2).detach()).mean() + F.cross_entropy(
            head(hidden), head(-hidden).softmax(-1)
        )

    def backend(module, examples):
        fuse_heads(module)
        assert F.linear not in [node.target for node in module.graph.nodes]
        return torch._dynamo.lookup_backend("aot_eager")(module, examples)

    torch._dynamo.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for rows in (5, 7, 9):
        hidden = torch.randn(rows, 6, dtype=torch.float64)
        assert_near(
            *([loss := run(hidden), *torch.autograd.grad(loss, head.weight)] for run in (compiled, step)), 1e-12
        )


@pytest.mark.filterwarnings("ignore:grpo_ops")
def test_the_backend_leaves_a_wide_layer_that_is_built_anyway():
    encoder, decoder, targets = torch.nn.Linear(6, V), torch.nn.Linear(V, 40), []

    def step(inputs):
        codes = encoder(inputs).relu()
        return codes.sum(-1).mean() + decoder(codes).square().mean()

    def backend(module, _):
        fuse_heads(module)
        targets.extend(node.target.__name__ for node in module.graph.nodes if node.op == "call_function")
        return module

    inputs = torch.randn(N, 6)
    assert torch.compile(step, backend=backend, fullgraph=True)(inputs) == step(inputs)
    assert targets == ["linear", "linear", "add"]


@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_a_norm_s_own_parameters_get_their_gradients(kind):
    model, norm = TwoHeads(), kind(V, dtype=torch.float64)
    leaves = [*model.parameters(), *norm.parameters()]
    losses = [F.cross_entropy(norm(logits), TOKENS) for logits in (model(), grpo_ops.compile(model, strict=True)())]
    assert_near(*([loss, *torch.autograd.grad(loss, leaves)] for loss in reversed(losses)), 1e-12)


def test_a_draw_follows_the_distribution():
    model = TwoHeads(5)
    expected = model().softmax(-1).detach()
    drawn = Categorical(logits=grpo_ops.compile(model, strict=True)()).sample((4,))
    assert drawn.shape == (4, N)
    counts = F.one_hot(model().softmax(-1).multinomial(4000, True), 5).double().mean(1)
    torch.testing.assert_close(counts, expected, atol=0.04, rtol=0)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "kl by hand",
        "kl_div",
        "kl_div of logs",
        "soft targets",
        "logaddexp",
        "stack",
        "norm",
        "normalize",
        "standardised",
        "cosine",
    ],
)
def test_one_reduction_takes_plain_pytorch_s_gemms(name, frozen):
    models = [grpo_ops.compile(TwoHeads(), strict=True) for _ in range(2)]
    models[0].lm_head.requires_grad_(not frozen).bias.requires_grad_(False)
    with cpu_work() as work:
        outcome(USES[name], *models)
    recomputed = 0 if frozen or name in ("kl_div", "standardised") else 2 * (N - 6)  # both heads, for rows beyond H
    assert work.multiplications == ((4 - frozen) * N + recomputed) * V * 6


@pytest.mark.filterwarnings("ignore:grpo_ops")
@pytest.mark.parametrize(
    "use",
    [
        lambda s, t: torch.stack([s, t]).view(-1)[::50],
        lambda s, t: torch.stack([s, t], 1).log_softmax(-1)[..., 3],
        lambda s, t: (stack := torch.stack([s, t]), s.mul_(2), stack[1].add_(1), stack.sum(0).logsumexp(-1))[-1],
        lambda s, t: (stack := torch.stack([s, t]), s.mul_(2), stack.sum(0).logsumexp(-1))[-1],
        lambda s, t: F.layer_norm(s, [N, V]).logsumexp(-1) + F.normalize(s, dim=0).logsumexp(-1),
        lambda s, t: F.cosine_similarity(s, t, dim=0).sum() + F.cosine_similarity(s, t[:1]),
        lambda s, t: s.flip(0).logsumexp(-1) + s.cumprod(0).mean(-1),
    ],
)
def test_other_uses_give_the_true_result(use):
    models = TwoHeads(), TwoHeads()
    expected = outcome(use, *models)
    assert_near(outcome(use, *map(grpo_ops.compile, models)), expected, 1e-12)
