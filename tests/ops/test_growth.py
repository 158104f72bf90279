"""Work and memory that must grow no faster than the job. profiling/scaling.py has the times."""

import pytest
import torch
from torch.nn.functional import linear

import grpo_ops
from grpo_ops import KernelOptions, LossConfig, defer_logits, selective_log_softmax
from grpo_ops.ops import gather as support_op
from tests.observe import cpu_work
from tests.oracles import assert_near, dense_logits, dense_scores, random_case


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64).mul_(0.3).requires_grad_() for shape in shapes]


def test_many_losses_hold_a_few_head_gradients():
    (hidden, weight), tokens = leaves((16, 2, 64), (4096, 64)), torch.randint(4096, (16, 2))

    def gradients(logits):
        losses = [grpo_ops.grpo_loss(logits[i : i + 1], tokens[i : i + 1], torch.ones(1)).loss for i in range(16)]
        return torch.autograd.grad(sum(losses), (hidden, weight))

    with cpu_work() as work:
        found = gradients(defer_logits(hidden, weight))
    assert work.peak < 5 * weight.nbytes
    torch.testing.assert_close(found, gradients(linear(hidden, weight)))


def elements_handled(rows):
    (hidden, weight), tokens = leaves((4, rows // 4, 4), (9, 4)), torch.ones(4, rows // 4).long()
    logits = defer_logits(hidden, weight, options=KernelOptions(row_tile=16))
    with cpu_work() as work:
        grpo_ops.grpo_loss(logits, tokens, torch.ones(4))
    return sum(work.allocations)


def test_a_chunk_evaluates_its_own_tokens_alone():
    assert elements_handled(1024) < 4.1 * elements_handled(256)


@pytest.mark.parametrize("with_old", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "beta": 0.1, "entropy_coef": 0.1},
        {"loss_type": "dr_grpo", "max_completion_length": 9, "vllm_importance_sampling_mode": "token_mask"},
        {"loss_type": "sapo", "vllm_importance_sampling_mode": "sequence_truncate"},
        {"loss_type": "cispo", "importance_sampling_level": "sequence", "vllm_importance_sampling_mode": "token_mask"},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "vllm_importance_sampling_correction": False},
        {"loss_type": "vespo", "vllm_importance_sampling_correction": False},
    ],
    ids=lambda settings: settings["loss_type"],
)
def test_many_chunks_give_the_gradient_of_the_whole_objective(settings, packed, with_old):
    case = random_case(*((1, 36) if packed else (3, 12)), dtype=torch.float64)
    known = {f"{name}_logprobs": case.logprobs_near(0.2) for name in ("ref", "sampler", "old")[: 2 + with_old]}
    known |= {"cu_seqlens": torch.tensor([0, 5, 22, 36])} if packed else {}
    arguments = case.tokens, torch.randn(case.tokens.shape)
    found, expected = (
        grpo_ops.grpo_loss(z, *arguments, mask=case.mask, accumulation_steps=2, config=LossConfig(**settings), **known)
        for z in (defer_logits(*case.head, options=KernelOptions(row_tile=3)), dense_logits(*case.head))
    )
    torch.testing.assert_close(case.gradients(found.loss), case.gradients(expected.loss))


@pytest.mark.parametrize(
    "use",
    [
        lambda z, ids: selective_log_softmax(z[:, :].float() / 0.7, ids).sum(),
        lambda z, ids: sum(selective_log_softmax(row, tokens).sum() for row, tokens in zip(z, ids, strict=True)),
        lambda z, ids: grpo_ops.grpo_loss(z / 0.7, ids, torch.ones(4)).loss + z.clamp(max=1).amax(),
    ],
)
def test_saved_tensor_hooks_pack_the_head_once(use):
    hidden, weight = (leaf.detach().float().requires_grad_() for leaf in leaves((4, 3, 5), (11, 5)))
    ids, shapes, store = torch.randint(11, (4, 3)), [], {}

    def pack(tensor):
        shapes.append(tensor.shape)
        store[len(shapes)] = tensor.detach().clone()
        return len(shapes)

    with torch.autograd.graph.saved_tensors_hooks(pack, store.pop):  # as offloaders do, it gives each back once
        loss = use(defer_logits(hidden, weight), ids)
    assert shapes.count(weight.shape) == 1
    expected = use(linear(hidden, weight), ids)
    torch.testing.assert_close(*(torch.autograd.grad(each, (hidden, weight)) for each in (loss, expected)))


def edges_of_a_loop(tokens):
    hidden, weight = leaves((tokens, 4), (9, 4))

    def total(z):
        return sum(row.log_softmax(-1).gather(-1, torch.tensor([1])) - (row.softmax(-1) * row).sum(-1) for row in z)

    loss = total(defer_logits(hidden, weight))
    seen, pending, edges = set(), [loss.grad_fn], 0
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [later for later, _ in node.next_functions]
            edges += len(node.next_functions)
    torch.testing.assert_close(*(torch.autograd.grad(each, weight) for each in (loss, total(linear(hidden, weight)))))
    return edges


def test_a_loop_over_tokens_makes_edges_in_proportion():
    assert edges_of_a_loop(32) <= 2 * edges_of_a_loop(16)


@pytest.mark.parametrize("other", [lambda z: z, lambda z: z.detach()], ids=["itself", "detached"])
def test_logits_added_to_themselves_stay_one_product(other):
    hidden, weight = leaves((6, 4), (9, 4))

    def outcome(z):
        for _ in range(10):
            z = z + 0.1 * other(z)
        return (result := z.logsumexp(-1)), torch.autograd.grad(result.sum(), (hidden, weight))

    with cpu_work() as work:
        found = outcome(defer_logits(hidden, weight))
    assert work.multiplications <= 8 * 6 * 4 * 9
    torch.testing.assert_close(found, outcome(linear(hidden, weight)))


def test_products_whose_weights_become_one_when_detached():
    def outcome(z):
        z = (z + 0.1 * z.detach()).detach()
        return (z + 0.1 * z).logsumexp(-1)

    head = leaves((6, 4), (9, 4))
    torch.testing.assert_close(outcome(defer_logits(*head)), outcome(linear(*head)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "products"), [(2, 0), (300, 3)])
def test_a_large_support_takes_gemms_and_a_small_one_none(size, products, dtype):
    case = random_case(2, 5, 8, 1000, dtype=dtype)
    exact, support = case.double(), torch.randint(-1, 1000, (2, 5, size))
    with cpu_work() as work:
        logits = defer_logits(*case.head, options=KernelOptions(row_tile=3, column_tile=256))
        found = selective_log_softmax(logits, case.tokens, mask=case.mask, support=support)
        gradients = case.gradients(found.sum())
    assert work.multiplications // (case.mask.sum() * case.weight.numel()) == products
    expected = dense_scores(dense_logits(*exact.head), case.tokens, mask=case.mask, support=support)[0]
    assert_near(found, expected, 1e-6)
    assert_near(gradients, exact.gradients(expected.sum()), max(torch.finfo(dtype).eps, 1e-12))


@pytest.mark.parametrize("drop", [support_op._drop_repeats_by_sorting, support_op._drop_repeats_by_table])
def test_a_host_and_a_device_keep_each_id_once(drop):
    ids = torch.randint(-1, 9, (50, 12))
    ids[:, 0] = ids[:, 0].abs()
    drop(kept := ids.clone(), 9)
    assert torch.equal(kept[:, 0], ids[:, 0])
    assert [sorted(row[row >= 0].tolist()) for row in kept] == [row[row >= 0].unique().tolist() for row in ids]
