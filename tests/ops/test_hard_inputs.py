"""Inputs that have broken other libraries: garbage in padding, empty batches, extreme logits, odd forms."""

import math

import pytest
import torch

import grpo_ops
from grpo_ops import LossConfig
from tests.losses.trl_oracle import LOSS_TYPES
from tests.ops.paths import every_deferred_path, every_path, every_path_without_triton, plain_results
from tests.oracles import assert_near, dense_logits, dense_scores

FP32 = 2e-5  # by norm; logits of size 30 are themselves rounded by 2e-6
_EVERY_TERM = LossConfig(beta=0.1, entropy_coef=0.1, vllm_importance_sampling_mode="token_truncate")


def _known(case):
    return {f"{name}_logprobs": case.logprobs_near(0.2) for name in ("old", "ref", "sampler")}


def _equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@every_path
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("with_support", [False, True])
def test_garbage_under_the_mask_changes_nothing(path, garbage, with_support):
    case = path.case(std=8)
    padding = ~case.mask
    keywords = {**_known(case), "temperature": torch.rand_like(case.mask, dtype=torch.float32) + 0.5}
    support = torch.randint(101, (2, 7, 4)).to(case.tokens) if with_support else None
    advantages = torch.randn_like(keywords["temperature"])

    def results(spoil):
        spoiled = case.but(hidden=spoil(case.hidden, garbage)) if path.route != "dense" else case
        logits = path.logits(spoiled)
        out = grpo_ops.grpo_loss(
            logits + spoil(torch.zeros_like(logits), garbage) if path.route == "dense" else logits,
            spoil(case.tokens, -100),
            spoil(advantages, garbage),
            mask=case.mask,
            support=spoil(support, 9999) if with_support else None,
            config=_EVERY_TERM,
            **{name: spoil(value, garbage) for name, value in keywords.items()},
        )
        return [*spoiled.gradients(out.loss), out.loss, out.logprobs, out.entropy, *out.metrics.values()]

    dirty = results(lambda tensor, value: tensor.masked_fill(padding[(...,) + (None,) * (tensor.ndim - 2)], value))
    assert _equal(dirty, results(lambda tensor, value: tensor))
    assert not dirty[0][padding].any()


@every_path
@pytest.mark.parametrize("advantage", [1.0, 0.0])
def test_nan_in_an_unmasked_row_comes_out(path, advantage):
    case = path.case()
    hidden = case.hidden.detach().clone()
    hidden[0, 3, 5] = math.nan
    case = case.but(hidden=hidden, advantages=torch.tensor([advantage, 1.0]).to(hidden))
    loss, logprobs, entropy, *gradients = path.results(case)
    assert logprobs.isnan().nonzero().tolist() == entropy.isnan().nonzero().tolist() == [[0, 3]]
    assert all(tensor.isnan().any() for tensor in (loss, *gradients))


@every_path
@pytest.mark.parametrize("with_support", [False, True])
def test_an_infinite_logit_at_the_target_is_not_certainty(path, with_support):
    case = path.case(1, 1)
    case = case.but(bias=case.bias.index_fill(0, case.tokens[0], math.inf))
    loss, logprobs, _, *gradients = path.results(
        case, support=(case.tokens[..., None] + 1) % 101 if with_support else None
    )
    assert all(tensor.isnan().any() for tensor in (loss, logprobs, *gradients))


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_entropy_quantile": 0.5}, {"off_policy_mask_threshold": 0.1}, {"importance_sampling_level": "sequence"}],
)
def test_no_mask_or_clip_hides_a_nan(loss_type, settings):
    logprobs = torch.tensor([[-1.0, math.nan, -2.0]], requires_grad=True)
    old = torch.full((1, 3), -1.0)
    config = LossConfig(
        loss_type=loss_type, max_completion_length=3, vllm_importance_sampling_mode="token_mask", **settings
    )
    keywords = {"entropy": -logprobs, "old_logprobs": old, "sampler_logprobs": old - 5, "config": config}
    loss = grpo_ops.loss_from_logprobs(logprobs, -torch.ones(1), **keywords).loss
    assert loss.isnan()
    assert torch.autograd.grad(loss, logprobs)[0].isnan().any()


@every_path
@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_a_token_that_the_sampler_could_not_score_gets_no_correction(path, mode):
    case = path.case(std=8)
    old, sampler = case.logprobs_near(0.1), case.logprobs_near(0.1)
    unscored, config = torch.rand_like(old) < 0.3, LossConfig(vllm_importance_sampling_mode=mode)
    results = [
        path.results(case, old_logprobs=old, sampler_logprobs=torch.where(unscored, fill, sampler), config=config)
        for fill in (math.nan, old)
    ]
    assert _equal(*results)


@every_path
def test_a_fully_masked_sequence_adds_nothing(path):
    case = path.case(std=8)
    case = case.but(mask=case.mask & torch.tensor([[False], [True]]).to(case.mask))
    assert_near(path.results(case), plain_results(case.double()), FP32)


@every_path
@pytest.mark.parametrize("shape", [(2, 7), (0, 7), (2, 0)])
def test_without_tokens_the_loss_and_the_gradients_are_zero(path, shape):
    case = path.case(*shape)
    case = case.but(mask=torch.zeros_like(case.mask))
    extras = [{}, {"beta": 0.1, "entropy_coef": 0.1}, {"top_entropy_quantile": 0.5, "off_policy_mask_threshold": 0.1}]
    for number, loss_type in enumerate(LOSS_TYPES * 3):
        mode = "token_mask" if loss_type == "vespo" else "sequence_mask"
        config = LossConfig(
            loss_type=loss_type, max_completion_length=7, vllm_importance_sampling_mode=mode, **extras[number % 3]
        )
        support = case.tokens[..., None] if number % 5 == 0 else None
        out = path.loss(case, **_known(case), support=support, num_tokens=[None, 0][number % 2], config=config)
        assert not any(tensor.any() for tensor in (out.loss, out.logprobs, out.entropy, *case.gradients(out.loss)))
        assert all(value.isfinite() for value in out.metrics.values())


@every_path
@pytest.mark.parametrize("gap", [12, 21, 90, 200])
def test_wild_ratios_and_kl_gaps_reach_the_head_finite_and_rightly_signed(path, gap):
    case = path.case(3, 1, std=8)
    case = case.but(advantages=torch.tensor([-1.0, 0.0, 1.0]).to(case.advantages))
    exact, logprobs = case.double(), case.logprobs_near(0)
    (uphill, *_) = exact.gradients(dense_scores(dense_logits(*exact.head), case.tokens)[0].sum())
    for keywords, signs in [
        ({"old_logprobs": logprobs - gap}, [1, 0, 0]),
        ({"ref_logprobs": logprobs + gap, "config": LossConfig(beta=1.0)}, [-1, -1, -1]),
        ({"ref_logprobs": logprobs + gap, "config": LossConfig(beta=1.0, use_bias_correction_kl=False)}, [-1, -1, -1]),
    ]:
        results = path.results(case, **keywords)
        assert all(tensor.isfinite().all() for tensor in results)
        assert (results[3] * uphill).sum((1, 2)).sign().tolist() == signs


@every_path
@pytest.mark.parametrize("logprob", [-300.0, -79.0, -1e-9])
@pytest.mark.parametrize("advantage", [1.0, 1e-6])
def test_extreme_targets_are_accurate_in_relative_terms(path, logprob, advantage):
    case = path.case(1, 1)
    target, bias = case.tokens.item(), case.bias.detach().clone()
    margin = logprob - math.log(-math.expm1(logprob))
    logits = dense_logits(*case.double().head).detach()[0, 0]
    bias[target] += margin + torch.cat([logits[:target], logits[target + 1 :]]).logsumexp(0) - logits[target]
    case = case.but(bias=bias, advantages=torch.full_like(case.advantages, advantage))
    ours, exact = path.results(case), plain_results(case.double())
    assert exact[1].item() == pytest.approx(logprob, rel=1e-4)
    assert_near(ours, exact, FP32)
    if path.head != "frozen":  # the target's row is much the largest, and would hide the others
        others = torch.arange(101) != target
        assert_near([part[others] for part in ours[4:]], [part[others] for part in exact[4:]], FP32)


@every_path
@pytest.mark.parametrize("vocabulary", [1, 127, 129, 1025])
@pytest.mark.parametrize("softcap", [None, 6.0])
def test_odd_vocabularies_with_banned_ids(path, vocabulary, softcap):
    case = path.case(2, 7, 32, vocabulary, std=8)
    banned = torch.rand_like(case.bias) < 0.3
    banned[: 600 * (vocabulary > 600)] = True  # whole tiles
    banned[case.tokens] = False
    case, tail = case.but(bias=case.bias.masked_fill(banned, -math.inf)), {"softcap": softcap}
    ours = path.results(case, {**tail, "options": {"column_tile": 512}})
    assert_near(ours, plain_results(case.double(), tail), FP32)
    assert (ours[1] <= 0).all()
    assert (ours[2] >= 0).all()


@every_path
@pytest.mark.parametrize("std", [1, 8])
@pytest.mark.parametrize("banned", [False, True])
def test_random_upstream_gradients(path, std, banned):
    case, tail = path.case(std=std), {"scale": 0.8, "softcap": None if banned else 20.0}
    if banned:
        unused = ~torch.isin(torch.arange(101).to(case.tokens), case.tokens)
        case = case.but(bias=case.bias.masked_fill(unused & (torch.rand_like(case.bias) < 0.5), -math.inf))
    upstream, exact = torch.randn(2, 2, 7).to(case.advantages), case.double()
    upstream[:, 0, 0] = upstream[0, 0, 1] = upstream[1, 0, 2] = 0
    scoring = {"mask": case.mask, "temperature": torch.tensor([[0.6], [1.3]]).to(upstream)}
    ours = grpo_ops.selective_log_softmax(path.logits(case, **tail), case.tokens, **scoring, return_entropy=True)
    theirs = dense_scores(dense_logits(*exact.head, **tail), case.tokens, **scoring)
    for used in ([0], [1], [0, 1]):
        gradients = [
            source.gradients(sum((scores[part] * upstream[part]).sum() for part in used), retain_graph=True)
            for source, scores in ((case, ours), (exact, theirs))
        ]
        assert_near(*gradients, FP32)


def _sliced(tensor):
    return tensor.detach().repeat_interleave(2, dim=-1)[..., 1::2]


def _transposed(tensor):
    return tensor.detach().transpose(0, -1).contiguous().transpose(0, -1)


@every_path
@pytest.mark.parametrize("restride", [_sliced, _transposed])
def test_strides_do_not_matter(path, restride):
    case = path.case(std=8)
    keywords = {**_known(case), "temperature": torch.rand_like(case.mask, dtype=torch.float32) + 0.5}
    strided = case.but(**{name: restride(tensor) for name, tensor in vars(case).items()})
    assert not any(tensor.is_contiguous() for tensor in (strided.hidden, strided.weight, strided.tokens))
    assert_near(
        path.results(strided, **{name: restride(value) for name, value in keywords.items()}, config=_EVERY_TERM),
        path.results(case, **keywords, config=_EVERY_TERM),
        FP32,
    )


@every_path
def test_other_forms_of_masks_ids_and_advantages(path):
    case = path.case(std=8)
    plain = path.results(case)
    for changes in [
        {"mask": case.mask.long(), "tokens": case.tokens.int()},
        {"mask": case.mask.float(), "advantages": case.advantages[:, None]},
        {"mask": case.mask.bfloat16(), "advantages": case.advantages[:, None].expand(2, 7).double()},
    ]:
        assert _equal(path.results(case.but(**changes)), plain)


@every_path_without_triton
@pytest.mark.parametrize("index", [(0, 0), 0, (slice(None), slice(1, -1)), (None, slice(None), None)])
def test_any_leading_shape_is_scored(path, index):
    case = path.case()
    exact = case.double()
    ours = grpo_ops.selective_log_softmax(path.logits(case)[index], case.tokens[index])
    theirs = dense_scores(dense_logits(*exact.head)[index], case.tokens[index])[0]
    assert_near([ours, *case.gradients(ours.sum())], [theirs, *exact.gradients(theirs.sum())], FP32)


@every_path_without_triton
def test_a_learned_temperature_gets_its_gradient(path):
    case = path.case()
    temperature = torch.full_like(case.advantages[:, None], 0.7, requires_grad=True)
    ours = grpo_ops.selective_log_softmax(path.logits(case), case.tokens, mask=case.mask, temperature=temperature)
    theirs = dense_scores(dense_logits(*case.double().head), case.tokens, mask=case.mask, temperature=temperature)[0]
    assert_near(*(torch.autograd.grad(scores.sum(), temperature) for scores in (ours, theirs)), FP32)


@every_deferred_path
def test_rows_with_zero_advantage_are_scored_and_get_no_gradient(path):
    case = path.case(4, 9, std=8)
    case = case.but(advantages=case.advantages * torch.tensor([0, 1, 0, 1]).to(case.advantages))
    ours = path.results(case, {"options": {"row_tile": 16, "column_tile": 64}})
    assert_near(ours, plain_results(case.double()), FP32)
    assert not ours[3][::2].any()
