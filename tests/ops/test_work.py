"""Counted products and memory of the PyTorch route on a CPU, and which results are the same to the bit."""

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from tests.observe import cpu_work
from tests.ops.paths import every_path
from tests.oracles import random_case

SIZE, VOCABULARY = 40, 300  # as many as there are rows: the loss takes one pass, and a sweep keeps all logits
LIVE, MOVING, UNCLIPPED = 30, 20, 14  # unmasked rows; those with an advantage; those of them that are not clipped


def _rollout(frozen):
    case = random_case(4, 10, SIZE, VOCABULARY, frozen=frozen, bias=False)
    mask = torch.arange(10) < torch.tensor([[10], [10], [10], [0]])
    return case.but(mask=mask, advantages=torch.tensor([1.0, 0.0, -1.0, 1.0]))


def _rows_multiplied(case, value_of, **options):
    """Rows times products, over forward and backward: N rows through one product of the whole head count N."""
    logits = grpo_ops.defer_logits(*case.head, options=KernelOptions(row_tile=16, column_tile=128, **options))
    with cpu_work() as work:
        value = value_of(logits)
        if value.requires_grad:
            case.gradients(value)
    return work.multiplications / (SIZE * VOCABULARY)


@pytest.mark.parametrize(
    ("frozen", "settings", "options", "expected"),
    [
        (True, {}, {}, LIVE + MOVING),
        (True, {}, {"recompute": True}, LIVE + MOVING),
        (True, {"importance_sampling_level": "sequence", "top_entropy_quantile": 0.5}, {}, LIVE + MOVING),
        (True, {"beta": 0.1}, {}, 2 * LIVE),
        (True, {"entropy_coef": 0.1}, {}, 2 * LIVE),
        (True, {"entropy_coef": 0.1, "importance_sampling_level": "sequence"}, {}, 2 * LIVE),
        (True, {"entropy_coef": 0.1, "importance_sampling_level": "sequence"}, {"recompute": True}, 3 * LIVE),
        (False, {"epsilon": 100.0}, {}, LIVE + 2 * MOVING),
        (False, {}, {}, LIVE + 2 * UNCLIPPED),
        (False, {"beta": 0.1}, {}, 3 * LIVE),
        (False, {"entropy_coef": 0.1}, {}, 3 * LIVE),
        (False, {}, {"recompute": True}, LIVE + 3 * UNCLIPPED),
        (False, {"importance_sampling_level": "sequence", "epsilon": 100.0}, {}, LIVE + 2 * MOVING),
    ],
    ids=str,
)
def test_products_of_the_loss(frozen, settings, options, expected):
    case = _rollout(frozen)
    old = case.logprobs_near(0)
    old[0, : MOVING - UNCLIPPED] -= 1
    keywords = {"mask": case.mask, "old_logprobs": old, "ref_logprobs": old + 0.5, "config": LossConfig(**settings)}

    def loss(logits):
        return grpo_ops.grpo_loss(logits, case.tokens, case.advantages, **keywords).loss

    assert _rows_multiplied(case, loss, **options) == expected
    with torch.no_grad():
        assert _rows_multiplied(case, loss, **options) == LIVE


@pytest.mark.parametrize(("frozen", "expected"), [(True, 2 * LIVE), (False, LIVE + 2 * MOVING)])
def test_products_of_a_loss_written_on_selective_log_softmax(frozen, expected):
    case = _rollout(frozen)

    def loss(logits):
        logprobs, _ = grpo_ops.selective_log_softmax(logits, case.tokens, mask=case.mask, return_entropy=True)
        return (logprobs * case.advantages[:, None]).sum()

    assert _rows_multiplied(case, loss) == expected
    with torch.no_grad():
        assert _rows_multiplied(case, loss) == LIVE


def test_an_entropy_gradient_recomputes_only_its_rows():
    case = _rollout(frozen=True)

    def loss(logits):
        logprobs, entropy = grpo_ops.selective_log_softmax(logits, case.tokens, mask=case.mask, return_entropy=True)
        return logprobs.sum() + entropy[0, :3].sum()

    assert _rows_multiplied(case, loss) == 2 * LIVE + 2 * 3


def test_rows_that_the_sampler_correction_drops_are_skipped():
    case = _rollout(frozen=True)
    old = case.logprobs_near(0)
    keywords = {"mask": case.mask, "old_logprobs": old, "sampler_logprobs": old - torch.eye(4)[0, :, None]}
    rows = _rows_multiplied(case, lambda x: grpo_ops.grpo_loss(x, case.tokens, case.advantages, **keywords).loss)
    assert rows == LIVE + MOVING - 10


@pytest.mark.parametrize("return_entropy", [False, True])
def test_a_support_needs_a_product_only_for_the_entropy(return_entropy):
    case = _rollout(frozen=False)
    keywords = {"mask": case.mask, "support": torch.randint(VOCABULARY, (4, 10, 5)), "return_entropy": return_entropy}
    rows = _rows_multiplied(case, lambda x: grpo_ops.grpo_loss(x, case.tokens, case.advantages, **keywords).loss)
    assert rows == LIVE * return_entropy


def _memory(case, config=None, **options):
    logits = grpo_ops.defer_logits(*case.head, softcap=30.0, options=KernelOptions(**options))
    with cpu_work() as work:
        out = grpo_ops.grpo_loss(logits, case.tokens, case.advantages, config=config or LossConfig())
        (0.5 * out.loss).backward()
    return work


@pytest.mark.parametrize("head", ["frozen", "trained", "recomputed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_is_the_only_tensor_of_the_weight_s_size(head, dtype):
    case = random_case(2, 128, 256, 4096, frozen=head == "frozen", dtype=dtype)
    work = _memory(case, row_tile=8, column_tile=256, recompute=head == "recomputed")
    expected = {"frozen": [], "recomputed": [dtype.itemsize], "trained": sorted({4, dtype.itemsize})}[head]
    elements = case.weight.numel()
    assert sorted(size / elements for size in work.allocations if size >= elements) == expected


@pytest.mark.parametrize("head", ["frozen", "trained", "recomputed"])
@pytest.mark.parametrize("config", [LossConfig(), LossConfig(entropy_coef=0.1)], ids=["", "entropy"])
@pytest.mark.parametrize("bound", [2**20, 2**22])
@pytest.mark.slow
def test_the_workspace_bound_holds(head, config, bound):
    case = random_case(4, 128, 4, 6000, frozen=head == "frozen")  # 12 MB of logits
    work = _memory(case, config, workspace_bytes=bound, recompute=head == "recomputed")
    gradients = sum(parameter.nbytes for parameter in case.parameters)
    per_token = 512 * case.tokens.numel()  # some dozens of [N] and [N, H] tensors
    assert work.peak <= bound + gradients + per_token


@every_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_pass_gives_the_same_log_probs_and_every_run_the_same_bits(path, dtype):
    case = path.case(4, 9, 36, 301, std=8, dtype=dtype)
    tail = {"softcap": 30.0, "options": {"column_tile": 256}}
    first = path.results(case, tail, temperature=0.7)
    assert all(torch.equal(*pair) for pair in zip(path.results(case, tail, temperature=0.7), first, strict=True))
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            logits = path.logits(case, **tail)
            old = grpo_ops.selective_log_softmax(logits, case.tokens, mask=case.mask, temperature=0.7)
        assert torch.equal(old, first[1])
    out = path.loss(case, tail, temperature=0.7, old_logprobs=old, config=LossConfig(epsilon=0.0, entropy_coef=0.1))
    assert torch.equal(out.logprobs, old)
    assert out.metrics["clip_ratio/region_mean"] == 0

    # Rows without a gradient move to the back, and a BLAS may round a row by its place in the product.
    skipping = case.but(advantages=case.advantages * torch.tensor([0, 1, 0, 1]).to(case.advantages))
    torch.testing.assert_close(path.loss(skipping, tail, temperature=0.7).logprobs, old, rtol=2e-6, atol=2e-6)
