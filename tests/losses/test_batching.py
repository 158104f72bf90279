"""However the same sequences are laid out or split, the loss and its gradients stay the same."""

import dataclasses
from random import Random

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from grpo_ops.losses.evaluation import _quantile
from tests.losses.trl_oracle import LOSS_TYPES, random_advantages, random_config, random_keywords
from tests.oracles import assert_near, dense_logits, random_case

every_objective = pytest.mark.parametrize("loss_type", LOSS_TYPES)
_SMALL_TILES = KernelOptions(row_tile=8, column_tile=16)


def _draw(loss_type, seed, lengths):
    random = Random(f"{loss_type} {seed}")
    torch.manual_seed(random.getrandbits(32))
    case = random_case(len(lengths), max(lengths), 8, 37, std=3, dtype=torch.float64, frozen=seed % 2 == 1)
    present = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    case = case.but(
        mask=present & (torch.rand(present.shape) < 0.85), advantages=random_advantages(random, *present.shape)
    )
    return case, present, random_keywords(random, case.logprobs_near(0), random_config(random, loss_type))


def _loss(case, keywords, pick=lambda tensor: tensor, advantages=None, **more):
    """The loss of the part of the batch that `pick` takes from each `[B, T, ...]` tensor."""
    keywords = {name: pick(value) if name.endswith("logprobs") else value for name, value in keywords.items()}
    logits = grpo_ops.defer_logits(pick(case.hidden), case.weight, case.bias, options=_SMALL_TILES)
    advantages = pick(case.advantages) if advantages is None else advantages
    return grpo_ops.grpo_loss(logits, pick(case.tokens), advantages, mask=pick(case.mask), **{**keywords, **more})


def _results(case, out):
    return [out.loss, *case.gradients(out.loss), *out.metrics.values(), *out.counts.values()]


@every_objective
@pytest.mark.parametrize("seed", range(8))
def test_packed_equals_padded(loss_type, seed):
    lengths = [(1, 2, 9, 12), (0, 5, 0, 3, 0)][seed >= 6]
    case, present, keywords = _draw(loss_type, seed, lengths)
    cu_seqlens = torch.tensor([0, *lengths]).cumsum(0).to(torch.int32 if seed % 2 else torch.int64)

    def pack(tensor):
        return tensor[present][None] if seed % 4 < 2 else tensor[present]

    advantages = case.advantages if case.advantages.ndim == 1 else case.advantages[present]
    padded, packed = _loss(case, keywords), _loss(case, keywords, pack, advantages, cu_seqlens=cu_seqlens)
    assert_near(_results(case, packed), _results(case, padded), 1e-12, floor=1)
    assert_near([packed.logprobs, packed.entropy], [pack(padded.logprobs), pack(padded.entropy)], 1e-12)

    known = {name: pack(value) if name.endswith("logprobs") else value for name, value in keywords.items()}
    scored = {"entropy": packed.entropy, "mask": pack(case.mask), "cu_seqlens": cu_seqlens}
    assert_near(grpo_ops.loss_from_logprobs(packed.logprobs, advantages, **scored, **known).loss, packed.loss, 1e-12)


@every_objective
@pytest.mark.parametrize("seed", range(6))
def test_loss_from_logprobs_equals_grpo_loss(loss_type, seed):
    case, _, keywords = _draw(loss_type, seed, (1, 2, 9, 12))
    logits = (grpo_ops.defer_logits if seed < 4 else dense_logits)(*case.head)
    logprobs, entropy = grpo_ops.selective_log_softmax(logits, case.tokens, mask=case.mask, return_entropy=True)
    garbage = torch.where(case.mask, 0, torch.nan)
    out = grpo_ops.loss_from_logprobs(
        logprobs + garbage, case.advantages, entropy=entropy + garbage, mask=case.mask, **keywords
    )
    assert not any(tensor.requires_grad for tensor in (out.logprobs, out.entropy, *out.metrics.values()))
    assert_near(_results(case, out), _results(case, _loss(case, keywords)), 1e-12, floor=1)


def _draw_for_splitting(loss_type, seed):
    """Without the entropy terms, which depend on the split."""
    case, _, keywords = _draw(loss_type, seed, (1, 2, 9, 12))
    config = dataclasses.replace(keywords["config"], entropy_coef=0.0, top_entropy_quantile=1.0)
    return case, {**keywords, "config": config, "num_tokens": case.mask.sum()}


def _accumulated(case, keywords, steps):
    parts = torch.arange(len(case.tokens)).chunk(steps)
    loss = sum(_loss(case, keywords, lambda x, rows=rows: x[rows], accumulation_steps=steps).loss for rows in parts)
    return [loss, *case.gradients(loss)]


@pytest.mark.parametrize("loss_type", [name for name in LOSS_TYPES if name != "bnpo"])
@pytest.mark.parametrize("seed", range(4))
def test_the_split_into_micro_batches_does_not_matter(loss_type, seed):
    case, keywords = _draw_for_splitting(loss_type, seed)
    whole = _accumulated(case, keywords, 1)
    for steps in (2, 4):
        assert_near(_accumulated(case, keywords, steps), whole, 1e-12, floor=1e-3)


@pytest.mark.parametrize("loss_type", [name for name in LOSS_TYPES if name != "bnpo"])
@pytest.mark.parametrize("seed", range(4))
def test_with_both_counts_micro_batches_may_hold_unequal_numbers_of_rows(loss_type, seed):
    case, keywords = _draw_for_splitting(loss_type, seed)
    counts = {"num_sequences": [4, torch.tensor(4)][seed // 2], "accumulation_steps": 3}
    parts = slice(0, 3), slice(3, 4), slice(4, 4)
    loss = sum(_loss(case, keywords, lambda x, rows=rows: x[rows], **counts).loss for rows in parts)
    assert_near([loss, *case.gradients(loss)], _accumulated(case, keywords, 1), 1e-12, floor=1e-3)


@pytest.mark.parametrize(("loss_type", "weights"), [("grpo", (2, 8)), ("dr_grpo", (20, 20)), ("luspo", (2, 2))])
@pytest.mark.parametrize("count", [2, 0.5, 0])
def test_a_sequence_count_replaces_the_batch_s_own(loss_type, weights, count):
    mask, logprobs = torch.arange(4) < torch.tensor([[1], [4]]), torch.zeros(2, 4, requires_grad=True)
    config = LossConfig(loss_type=loss_type, max_completion_length=10)
    grpo_ops.loss_from_logprobs(logprobs, torch.ones(2), mask=mask, num_sequences=count, config=config).loss.backward()
    torch.testing.assert_close(logprobs.grad, -2 / (count or 1) * mask / torch.tensor(weights)[:, None])


@pytest.mark.parametrize("loss_type", ["bnpo", "dapo"])
def test_without_a_token_count_each_micro_batch_weighs_the_same(loss_type):
    mask = torch.arange(4) < torch.tensor([[1], [4]])
    logprobs, config = torch.zeros(2, 4, requires_grad=True), LossConfig(loss_type=loss_type)
    for row in (slice(0, 1), slice(1, 2)):
        keywords = {"mask": mask[row], "accumulation_steps": 2, "config": config}
        grpo_ops.loss_from_logprobs(logprobs[row], torch.ones(1), **keywords).loss.backward()
    assert logprobs.grad.tolist() == [[-1 / 2, 0, 0, 0], [-1 / 8] * 4]


@every_objective
def test_counts_merge_the_metrics_of_parts(loss_type):
    case, _, _ = _draw(loss_type, 0, (1, 2, 9, 12))
    case = case.but(mask=case.mask & torch.tensor([[False], [True], [True], [True]]))
    config = LossConfig(
        loss_type=loss_type, beta=0.1, max_completion_length=12, vllm_importance_sampling_mode="token_mask"
    )
    keywords = {f"{name}_logprobs": case.logprobs_near(0.5) for name in ("old", "ref", "sampler")} | {"config": config}
    parts = [_loss(case, keywords, lambda x, row=row: x[row : row + 1]) for row in range(4)]
    for name, whole in _loss(case, keywords).metrics.items():
        values, counts = (torch.stack([getattr(part, kind)[name] for part in parts]) for kind in ("metrics", "counts"))
        extreme = {"min": torch.min, "max": torch.max}.get(name[-3:])
        merged = extreme(values[counts > 0]) if extreme else (values * counts).sum() / counts.sum()
        assert merged.item() == pytest.approx(whole.item(), abs=1e-12), name


def test_the_entropy_quantile_takes_more_values_than_torch_quantile():
    values = torch.arange(2**24 + 1, dtype=torch.float32)
    assert _quantile(values, 0.75) == 0.75 * 2**24
