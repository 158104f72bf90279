"""Dtypes, autocast and gradient scaling."""

import itertools

import pytest
import torch

import grpo_ops
from profiling import accuracy
from tests.ops.paths import every_deferred_path, every_path, every_path_without_triton, plain_results
from tests.oracles import assert_near, dense_logits, dense_scores, relative_error
from tests.routes import DEVICE

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _plain_under_autocast(case, dtype):
    """Plain PyTorch with its product in `dtype`, and gradients cast back, as autocast does it."""
    cast = case.to(dtype)
    _, logprobs, entropy, *gradients = plain_results(cast)
    return [logprobs, entropy, *(new.to(old.dtype) for new, old in zip(gradients, case.parameters, strict=True))]


@every_deferred_path
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("hidden_dtype", "weight_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_the_error_is_at_most_that_of_plain_pytorch(path, hidden_dtype, weight_dtype, autocast):
    case = path.case(std=8, dtype=weight_dtype)
    case = case.but(hidden=torch.randn_like(case.hidden, dtype=hidden_dtype))
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        out = path.loss(case)
    gradients = case.gradients(out.loss)
    assert {out.loss.dtype, out.logprobs.dtype, out.entropy.dtype} == {torch.float32}
    assert [gradient.dtype for gradient in gradients] == [parameter.dtype for parameter in case.parameters]

    # Both sides round their operands to the product's dtype, so the errors are taken from there.
    product = autocast or torch.promote_types(hidden_dtype, weight_dtype)
    exact, plain = plain_results(case.to(product).double())[1:], _plain_under_autocast(case, product)
    for ours, theirs, truth in zip([out.logprobs, out.entropy, *gradients], plain, exact, strict=True):
        rounding = 2e-6  # where both are all fp32, either may be ahead
        assert relative_error(ours, truth) <= relative_error(theirs, truth) + rounding


@every_path_without_triton
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_autocast_reaches_the_product_and_nothing_else(path, autocast):
    case = path.case(std=8)
    support = torch.randint(101, (2, 7, 9)).to(case.tokens)
    for keywords in ({}, {"support": support}, {"config": grpo_ops.LossConfig(entropy_coef=0.1)}):
        with torch.autocast(DEVICE.type, autocast):
            logits, inside = path.logits(case), path.results(case, **keywords)
        outside = grpo_ops.grpo_loss(logits, case.tokens, case.advantages, mask=case.mask, **keywords)
        expected = [outside.loss, outside.logprobs, outside.entropy, *case.gradients(outside.loss)]
        assert all(torch.equal(*pair) for pair in zip(inside, expected, strict=True))
        if path.route != "dense":
            assert torch.equal(inside[1], path.loss(case.to(autocast), **keywords).logprobs)


@every_path_without_triton
def test_autocast_leaves_fp64_alone(path):
    case = path.case(dtype=torch.float64)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = path.results(case)
    assert_near(results, plain_results(case), 1e-7)  # the advantages are fp32
    assert {result.dtype for result in results} == {torch.float64}


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_dense_half_precision_logits_are_scored_in_fp32(dtype):
    logits = (8 * torch.randn(2, 7, 101, device=DEVICE)).to(dtype).requires_grad_()
    exact, tokens = logits.detach().double().requires_grad_(), torch.randint(101, (2, 7), device=DEVICE)
    ours, theirs = grpo_ops.selective_log_softmax(logits, tokens, return_entropy=True), dense_scores(exact, tokens)
    assert_near(ours, theirs, 1e-6)
    sum(ours).sum().backward()
    sum(theirs).sum().backward()
    assert logits.grad.dtype == dtype
    assert_near(logits.grad, exact.grad, torch.finfo(dtype).eps / 2)


@every_path
def test_an_fp32_head_stays_fp32_beside_a_bf16_one(path):
    single, half = path.case(std=8), path.case(std=8, dtype=torch.bfloat16)
    alone = [case.gradients(path.loss(case).loss) for case in (single, half)]
    losses = [path.loss(case).loss for case in (single, half)]
    together = torch.autograd.grad(sum(losses), [*single.parameters, *half.parameters])
    assert all(torch.equal(*pair) for pair in zip(together, [*alone[0], *alone[1]], strict=True))
    assert_near(alone[0], plain_results(single.double())[3:], 1e-5)


@every_deferred_path
def test_fp16_logits_beyond_its_range(path):
    case = path.case(bias=False)
    case = case.but(hidden=case.hidden * 200, weight=case.weight * 200).to(torch.float16)
    assert dense_logits(*case.head).isinf().any()
    assert_near(path.results(case), plain_results(case.double()), 2e-3)


@every_deferred_path
@pytest.mark.parametrize("entropy_coef", [0.0, 1e-8])
def test_a_gradient_scaler_saves_small_fp16_gradients(path, entropy_coef):
    case = path.case(std=8, dtype=torch.float16)
    case, config = case.but(advantages=case.advantages * 1e-7), grpo_ops.LossConfig(entropy_coef=entropy_coef)
    exact, loss = case.double(), path.loss(case, config=config).loss
    logprobs, entropy = dense_scores(dense_logits(*exact.head), case.tokens, mask=case.mask)
    truth = -(logprobs * case.advantages[:, None] + entropy_coef * entropy).sum() / case.mask.sum()
    for scale in (2**16, 2**24):
        scaled = case.gradients(loss * scale, retain_graph=True)
        assert_near(scaled, exact.gradients(truth * scale, retain_graph=True), 2e-3)


@every_path
@pytest.mark.parametrize("fault", [None, "overflow", "inf in the hidden states"])
def test_grad_scaler_skips_a_step_only_on_a_real_inf(path, fault):
    case = path.case()
    if fault == "overflow":
        case = case.but(advantages=case.advantages * 1e35)
    elif fault:
        case.hidden.detach()[0, 0, 0] = torch.inf
    trained = case.parameters[-1]
    optimizer, before = torch.optim.SGD([trained], lr=1.0), trained.detach().clone()
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=65536.0)
    with torch.autocast(DEVICE.type, torch.float16):
        loss = path.loss(case).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(trained, before) == (scaler.get_scale() < 65536) == (fault is not None)


def test_the_accuracy_table_shows_half_precision_ahead_of_plain_pytorch(capsys):
    accuracy.main(["--tokens", "16", "--hidden", "16", "--vocabulary", "64"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["fp32", "fp32", "bf16", "bf16", "fp16", "fp16"]
    for plain, ours in (rows[2:4], rows[4:]):
        assert all(float(mine) < float(theirs) for mine, theirs in zip(ours[2:], plain[2:], strict=True))
