"""Equal rows are swept once, and each still gets its own gradient. The oracle is dense fp64 PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import grpo_ops
from grpo_ops import KernelOptions
from grpo_ops.ops.copies import find_originals
from tests.logits.test_shared_sweeps import entropy as entropy_of
from tests.logits.test_shared_sweeps import logprobs as logprobs_of
from tests.observe import products
from tests.ops.paths import every_deferred_path
from tests.oracles import assert_near, dense_logits, random_case

SIZE, VOCABULARY = 20, 37  # more columns than the hash reads


def with_copies(case, sources):
    """Its rows come from these, with their tokens. Each is still a leaf of its own."""
    return case.but(hidden=case.hidden.detach()[:, sources], tokens=case.tokens[:, sources])


def cross_entropy_of(logits, tokens):
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) % 3 == 0, -100)
    return torch.nn.functional.cross_entropy(logits[0], labels[0], reduction="none")[None]


SPELLINGS = {
    "log-probs": lambda logits, tokens: [logprobs_of(logits, tokens)],
    "ours": lambda logits, tokens: [grpo_ops.selective_log_softmax(logits, tokens)],
    "logsumexp": lambda logits, tokens: [logits.logsumexp(-1)],
    "entropy last": lambda logits, tokens: [logprobs_of(logits, tokens), entropy_of(logits)],
    "entropy first": lambda logits, tokens: [entropy_of(logits), logprobs_of(logits, tokens)],
    "logged entropy first": lambda logits, tokens: [entropy_of(logits).detach(), logprobs_of(logits, tokens)],
    "a loop": lambda logits, tokens: [torch.stack([*map(logprobs_of, logits[0], tokens[0])])[None]],
    "ignored labels": lambda logits, tokens: [cross_entropy_of(logits, tokens)],
    "a temperature for each row": lambda logits, tokens: [
        logprobs_of(logits / (1 + torch.arange(tokens.shape[1])[:, None] % 2), tokens)
    ],
}
# A row's source, whether it has another token, and its weight. Those of a row's copies often sum to 0.
_ROWS = st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.sampled_from([0, 1, -1, 2, 1e-310])), min_size=1)


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=25, deadline=None)
@given(rows=_ROWS, frozen=st.booleans(), recompute=st.booleans())
def test_each_copy_has_its_own_results_and_gradient(spelling, rows, frozen, recompute):
    sources, differs, weights = map(list, zip(*rows, strict=True))
    case = with_copies(random_case(1, 4, SIZE, VOCABULARY, dtype=torch.float64, frozen=frozen), sources)
    tokens, weights = (case.tokens + torch.tensor(differs)) % VOCABULARY, torch.tensor(weights, dtype=torch.float64)
    options = KernelOptions(row_tile=4, column_tile=16, recompute=recompute)
    found = []
    for logits in (grpo_ops.defer_logits(*case.head, options=options), dense_logits(*case.head)):
        results = SPELLINGS[spelling](logits, tokens)
        found.append([*results, *case.gradients((sum(results) * weights).sum() + 0 * case.hidden.sum())])
    torch.testing.assert_close(*found, rtol=1e-11, atol=1e-12)


@every_deferred_path
def test_on_each_route(path):
    case = with_copies(path.case(1, 5, SIZE, VOCABULARY), [0, 1, 2, 0, 1, 3, 0, 1, 4])
    weights = torch.tensor([1, 1, 1, -1, 2, 1, 0, -0.5, 1], device=case.hidden.device)
    found = []
    for logits in (path.logits(case), dense_logits(*case.head)):
        logprobs = logprobs_of(logits, case.tokens)
        found.append([logprobs, *case.gradients((logprobs * weights).sum())])
    assert_near(*found, 1e-5)


@pytest.mark.parametrize("spelling", ["log-probs", "ours", "logsumexp", "logged entropy first"])
@pytest.mark.parametrize("frozen", [False, True])
def test_copies_cost_no_products(spelling, frozen):
    def step(copies):
        case = with_copies(random_case(1, 30, SIZE, VOCABULARY, frozen=frozen), [*range(30)] * copies)
        results = SPELLINGS[spelling](grpo_ops.defer_logits(*case.head), case.tokens)
        case.gradients((results[-1] * torch.arange(1, 30 * copies + 1)).sum())

    assert products(lambda: step(8)) == products(lambda: step(1)) > 0


@pytest.mark.parametrize("frozen", [False, True])
def test_a_loop_over_tokens_reads_ahead_to_the_copies(frozen):
    case = with_copies(random_case(1, 600, SIZE, VOCABULARY, dtype=torch.float64, frozen=frozen), [*range(600)] * 3)
    found, work = [], []
    for make in (grpo_ops.defer_logits, dense_logits):

        def step(make=make):
            (logprobs,) = SPELLINGS["a loop"](make(*case.head), case.tokens)
            found.append([logprobs, *case.gradients((logprobs * torch.linspace(-1, 2, 1800)).sum())])

        work.append(products(step))
    assert_near(*found, 1e-11)
    assert 0 < work[0] < work[1] / 2


def test_many_copies_whose_gradients_nearly_cancel():
    """On so many rows, threads could add in any order. The rows are also shared out in several parts."""
    case = with_copies(random_case(1, 8192, 130, 16), [*range(8192)] * 8)
    rewards = torch.randn(8, 8192)
    advantages = (rewards - rewards.mean(0)).flatten()

    def gradients(make, case):
        return case.gradients((logprobs_of(make(*case.head), case.tokens) * advantages).sum())

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        first, *others = (gradients(grpo_ops.defer_logits, case) for _ in range(4))
    finally:
        torch.set_num_threads(threads)
    assert_near(first[:1], gradients(dense_logits, case)[:1], 1e-5)
    assert all(all(map(torch.equal, first, each)) for each in others)


def test_rows_that_differ_only_where_the_hash_does_not_look():
    hidden, tokens = torch.randn(SIZE).repeat(5, 1), torch.tensor([2**24, 2**24, 2**24 + 1, 2**24, 2**24])
    hidden[1, -1] += 1
    hidden[4, -1] = torch.nan
    assert find_originals(hidden, tokens, None, None).tolist() == [0, 1, 2, 0, 4]


def test_a_bad_token_is_refused_in_copies_too():
    case = with_copies(random_case(1, 1, SIZE, VOCABULARY), [0, 0])
    with pytest.raises(IndexError, match=str(VOCABULARY)):
        logprobs_of(grpo_ops.defer_logits(*case.head), torch.full((1, 2), VOCABULARY))
