"""Values, gradients and metrics beside the installed TRL."""

import dataclasses
import math
from random import Random

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from tests.losses.trl_oracle import LOSS_TYPES, random_advantages, random_config, random_keywords, trl_loss
from tests.oracles import assert_near, dense_logits, dense_scores, random_case

trl = pytest.importorskip("trl")

# TRL rounds some constants and its metrics to fp32, whatever its inputs are.
TOLERANCE = 1e-6


@pytest.mark.parametrize("seed", range(320))
def test_random_settings(seed):
    random = Random(seed)
    torch.manual_seed(seed)
    batch, length = random.randint(1, 5), random.randint(2, 9)
    case = random_case(batch, length, 8, 37, std=random.choice([1, 4]), dtype=torch.float64, frozen=seed % 16 < 8)
    mask = torch.rand(batch, length) < random.choice([0.4, 0.8, 1.0])
    tail = {"scale": random.choice([1.0, 0.7]), "softcap": random.choice([None, 5.0])}
    scoring = {"mask": mask, "temperature": random.choice([1.0, 0.6])}
    if random.random() < 0.15:
        scoring["support"] = torch.randint(-1, 37, (batch, length, 6))
    logprobs, entropy = dense_scores(dense_logits(*case.head, **tail), case.tokens, **scoring)
    keywords = random_keywords(random, logprobs, random_config(random, LOSS_TYPES[seed % 8]))
    advantages = random_advantages(random, batch, length)
    expected, metrics = trl_loss(logprobs, entropy, advantages, mask=mask, **keywords)
    gradients = case.gradients(expected)

    options = KernelOptions(row_tile=random.choice([None, 4]), column_tile=random.choice([None, 16]))
    for logits in (grpo_ops.defer_logits(*case.head, **tail, options=options), dense_logits(*case.head, **tail)):
        out = grpo_ops.grpo_loss(logits, case.tokens, advantages, **scoring, **keywords)
        assert_near([out.loss, *case.gradients(out.loss)], [expected, *gradients], TOLERANCE, floor=0.1)
        assert_near([out.logprobs, out.entropy], [logprobs, entropy], 1e-12, floor=1)
        assert out.metrics.keys() == out.counts.keys() == metrics.keys()
        for name, value in metrics.items():
            if math.isnan(value):  # TRL's extreme of no values
                assert out.counts[name] == 0
            else:
                assert out.metrics[name].item() == pytest.approx(value, rel=TOLERANCE, abs=1e-7), name


def test_defaults_are_those_of_grpo_config():
    theirs = {field.name: field.default for field in dataclasses.fields(trl.GRPOConfig)}
    ours = dataclasses.asdict(LossConfig())
    assert ours.pop("max_completion_length") is None
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize("quantile", [0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9])
def test_entropy_mask_keeps_the_same_tokens_at_every_count(quantile):
    config = LossConfig(top_entropy_quantile=quantile)
    for count in range(1, 42):
        logprobs, entropy = torch.zeros(1, count, requires_grad=True), torch.rand(1, count)
        ours = grpo_ops.loss_from_logprobs(logprobs, torch.ones(1), entropy=entropy, config=config).loss
        theirs, _ = trl_loss(logprobs.double(), entropy.double(), torch.ones(1), config=config)
        kept = [torch.autograd.grad(loss, logprobs)[0] != 0 for loss in (ours, theirs)]
        assert torch.equal(*kept), count


@pytest.mark.parametrize("gap", [-200, -90, -21, -12, 12, 21, 90, 200])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_wild_tokens_give_finite_gradients_of_the_true_sign(loss_type, gap):
    advantages = torch.tensor([-1.0, 0.0, 1.0])
    logprobs = torch.full((3, 1), -201.0 if gap < 0 else -1.0, requires_grad=True)
    near, far = logprobs.detach(), logprobs.detach() - gap
    trials = [
        ({"old_logprobs": far}, {}),
        ({"old_logprobs": far}, {"importance_sampling_level": "sequence"}),
        ({"ref_logprobs": far}, {"beta": 0.5}),
        ({"ref_logprobs": far}, {"beta": 0.5, "use_bias_correction_kl": False}),
        ({"ref_logprobs": far, "old_logprobs": far}, {"beta": 0.5}),
        ({"sampler_logprobs": far, "old_logprobs": near}, {"vllm_importance_sampling_mode": "token_truncate"}),
    ]
    for known, settings in trials:
        config = LossConfig(loss_type=loss_type, max_completion_length=1, **settings)
        out = grpo_ops.loss_from_logprobs(logprobs, advantages, config=config, **known)
        (ours,) = torch.autograd.grad(out.loss, logprobs)
        assert all(value.isfinite().all() for value in (out.loss, ours, *out.metrics.values()))

        exact = logprobs.detach().double().requires_grad_()
        loss, _ = trl_loss(exact, torch.zeros_like(exact), advantages, config=config, **known)
        (truth,) = torch.autograd.grad(loss, exact)
        if gap < -20 and config.beta and config.use_bias_correction_kl:
            # Autograd finds -r * x as the difference of two terms near r * exp(x), which cancel even in fp64.
            plain = dataclasses.replace(config, beta=0.0)
            (truth,) = torch.autograd.grad(trl_loss(exact, 0 * exact, advantages, config=plain, **known)[0], exact)
            truth = truth + (near - known.get("old_logprobs", near)).double().exp() * gap * config.beta / 3
        assert torch.equal(ours.sign(), truth.sign() * (ours != 0)), (known.keys(), settings)
        assert (truth[ours == 0].abs() < 1e-15).all()  # exp(-200) is 0 in fp32, and vespo drops a token of weight 0
        if abs(gap) < 20:
            assert_near(ours, truth, 1e-5)


def _trl_kernel(case, support, temperature, softcap):
    hidden, tokens = case.hidden.flatten(0, 1), case.tokens.flatten()
    arguments = temperature, 32, softcap, 1.0, ("log_probs", "entropy"), support.flatten(0, 1), None
    results = trl.kernels.ChunkedLogProbFunction.apply(hidden, case.weight, case.bias, tokens, *arguments)
    return [result.view(case.tokens.shape) for result in results[:2]]


def _supports(tokens):
    target, others = tokens[..., None], (tokens[..., None] + torch.tensor([1, 5, 9, 40])) % 101
    padding = torch.full_like(target, -1)
    return {
        "plain": torch.cat([others, target], -1),
        "padded anywhere": torch.cat([padding, others, padding, target, padding], -1),
        "repeated ids": torch.cat([target, others, others, target], -1),
        "the target alone": torch.cat([target, padding], -1),
        "empty": padding,
        "the whole vocabulary": torch.arange(101).expand(*tokens.shape, 101),
        "without the target": others,
    }


@pytest.mark.parametrize("kind", list(_supports(torch.zeros(1, dtype=torch.long))))
@pytest.mark.parametrize("make_logits", [grpo_ops.defer_logits, dense_logits])
@pytest.mark.parametrize(("std", "softcap"), [(1, None), (8, None), (8, 6.0)])
def test_support_follows_the_kernel_of_trl(kind, make_logits, std, softcap):
    import trl.kernels  # noqa: F401

    case = random_case(std=std)
    support, weights = _supports(case.tokens)[kind], torch.randn(2, 2, 7)

    def results(case, scores):
        return [*scores, *case.gradients((torch.stack(list(scores)) * weights).sum())]

    logits = make_logits(*case.head, softcap=softcap)
    scoring = {"temperature": 0.7, "support": support}
    ours = results(case, grpo_ops.selective_log_softmax(logits, case.tokens, **scoring, return_entropy=True))
    exact = case.double()
    assert_near(
        ours, results(exact, dense_scores(dense_logits(*exact.head, softcap=softcap), case.tokens, **scoring)), 1e-5
    )

    theirs = results(case, _trl_kernel(case, support, 0.7, softcap))
    # For a target outside the support, TRL's gradient is not the derivative of its value.
    compared = 2 if kind in ("without the target", "empty") else 5
    assert_near(ours[:compared], theirs[:compared], 1e-4)  # TRL's own error, on peaked logits, is 3e-5
