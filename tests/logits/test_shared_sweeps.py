"""One sweep serves all consumers of the same rows, in any order and in loops, and keeps the rows that fit."""

import itertools
import random

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from grpo_ops import KernelOptions, defer_logits, selective_log_softmax
from tests.observe import cpu_work
from tests.oracles import assert_near, dense_logits, random_case
from tests.routes import DEVICE, every_route
from tests.support import op_log

B, T, H, V = 2, 40, 80, 304  # a call keeps the logits of at most H rows, which here are all
TEMPERATURES = torch.linspace(0.6, 1.2, 4, dtype=torch.float64)
either_head = pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "trained"])


def logprobs(z, tokens):
    return z.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def entropy(z, _=None):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def logged_entropy(z, _):
    with torch.no_grad():
        return entropy(z)


def ignoring_some(z, tokens):
    labels = tokens.masked_fill(tokens % 3 == 0, -100).flatten()
    return cross_entropy(z.flatten(0, 1), labels, reduction="none").view(tokens.shape)


def gemms(use, case, *, tolerance=1e-5, tail=None, **options):
    """Of `use` and its backward pass, whose results are those of dense fp64."""
    tail, outcomes = tail or {}, []
    for each, make in ((case.double(), dense_logits), (case, defer_logits)):
        settings = {} if make is dense_logits else {"options": KernelOptions(**options)}
        with cpu_work() as work:
            values = use(make(*each.head, **tail, **settings), case.tokens).cpu()
            weighted = values * torch.linspace(-1, 2, values.numel()).view(values.shape)
            outcomes.append([values, *each.gradients(weighted.sum())])
    assert_near(outcomes[1], outcomes[0], tolerance)
    return work.multiplications / (case.tokens.numel() * case.weight.numel())


def new_case(frozen, **settings):
    return random_case(B, T, H, V, frozen=frozen, bias=False, **settings)


@either_head
@pytest.mark.parametrize(
    "order",
    list(itertools.permutations([logprobs, logged_entropy, lambda z, _: z.detach().logsumexp(-1)])),
    ids=lambda order: ",".join(each.__name__ for each in order),
)
def test_consumers_take_plain_pytorch_s_gemms_unless_one_without_a_gradient_comes_first(frozen, order):
    temperature = torch.rand(B, T, 1) + 0.5

    def use(z, ids):
        return sum(each(z / temperature, ids) for each in order)

    assert gemms(use, new_case(frozen)) == 3 - frozen + (order[0] is not logprobs)
    case = new_case(frozen)
    with torch.no_grad(), cpu_work() as work:
        use(defer_logits(*case.head), case.tokens)
    assert work.multiplications == B * T * V * H


@pytest.mark.parametrize("order", [(logprobs, entropy), (entropy, logprobs), (entropy, ignoring_some)])
def test_a_gradient_of_the_entropy_costs_no_gemm_unless_a_jacobian_came_first(order):
    def use(z, ids):
        return sum(each(z, ids) for each in order)

    assert gemms(use, new_case(frozen=False)) == 3
    assert gemms(use, new_case(frozen=True)) == (4 if order[0] is logprobs else 2)


@either_head
def test_only_the_rows_that_a_mask_skipped_are_swept_again(frozen):
    case = new_case(frozen)
    live = (case.tokens % 3 != 0).float().mean().item()
    found = gemms(lambda z, ids: ignoring_some(z, ids) + logged_entropy(z, ids), case)
    assert found == pytest.approx((3 - frozen) * live + 1 - live)


@every_route
@either_head
@pytest.mark.parametrize("first", [entropy, lambda z: z.logsumexp(-1)], ids=["entropy", "logsumexp"])
def test_late_targets_under_a_tail_with_some_rows_kept(route, frozen, first):
    case, factor = random_case(2, 9, 16, 150, frozen=frozen, device=DEVICE), torch.rand(2, 9, 1, device=DEVICE) + 0.5

    def use(z, ids):
        return first(z * factor) + logprobs(z * factor, ids) + logprobs(z * factor, ids.roll(1, 0))

    gemms(use, case, tail={"scale": 1.3, "softcap": 2.0}, route=route, workspace_bytes=10_000)


@every_route
@pytest.mark.parametrize("column_tile", [None, 50, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_kept_rows_give_the_gradients_of_recomputed_ones_each_time(route, column_tile, dtype):
    case, found = random_case(2, 9, 16, 150, dtype=dtype, device=DEVICE), []
    for recompute in (True, False):
        options = KernelOptions(route=route, column_tile=column_tile, recompute=recompute)
        scores = selective_log_softmax(defer_logits(*case.head, options=options), case.tokens, mask=case.mask)
        found += [case.gradients(scores[:, 2:].sum(), retain_graph=True) for _ in range(2)]
    assert_near(found[2], found[0], max(1e-6, torch.finfo(dtype).eps))
    assert_near(found[3], found[2], 0)


LOOPS = {
    "rows": lambda z, ids: torch.stack([logprobs(*pair) for pair in zip(z.flatten(0, 1), ids.flatten(), strict=True)]),
    "indices": lambda z, ids: torch.stack([logprobs(z[b, t] / 0.7, ids[b, t]) for b in range(B) for t in range(T)]),
    "elements": lambda z, ids: torch.stack(
        [row.log_softmax(-1)[token] for row, token in zip(z.flatten(0, 1), ids.flatten(), strict=True)]
    ),
    "nested": lambda z, ids: torch.stack([row.float().logsumexp(-1) for sequence in z for row in sequence]),
    "after log_softmax": lambda z, ids: torch.stack(
        [row[ids[0, :1]] for row in z.log_softmax(-1).flatten(0, 1)]  # columns are gathered apart
    ),
    "twice": lambda z, ids: torch.cat(
        [
            use(*pair)
            for use in (logprobs, logged_entropy)
            for pair in zip(z.view(-1, 1, V), ids.view(-1, 1), strict=True)
        ]
    ),
    "selective_log_softmax": lambda z, ids: torch.cat(
        [selective_log_softmax(*pair) for pair in zip(z.flatten(0, 1).split(2), ids.flatten().split(2), strict=True)]
    ),
}


@either_head
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_shares_one_sweep(frozen, name):
    case = new_case(frozen)
    with cpu_work() as work:
        LOOPS[name](defer_logits(*case.head), case.tokens)
    assert work.products <= 12
    assert gemms(LOOPS[name], case) <= (2 if frozen else 4)


LONG_LOOPS = {
    "forward": lambda z: [z[b, t] for b in range(4) for t in range(150)],
    "backward": lambda z: [z[b, t] for b in range(4) for t in range(149, -1, -3)],
    "in strides": lambda z: [z[b, t] for b in range(4) for t in range(0, 150, 20)],
    "all sequences at once": lambda z: z.unbind(1),
    "a temperature each": lambda z: [z[b, t] / TEMPERATURES[b] for b in range(4) for t in range(0, 150, 2)],
    "all at once with temperatures": lambda z: (z / TEMPERATURES[:, None, None]).unbind(1),
}


@either_head
@pytest.mark.parametrize("name", LONG_LOOPS)
def test_a_long_loop_reads_ahead(frozen, name):
    case, outcomes = random_case(4, 150, 8, 50, frozen=frozen, dtype=torch.float64), []
    for make in (dense_logits, defer_logits):
        with op_log() as log:
            values = torch.stack([row.logsumexp(-1) for row in LONG_LOOPS[name](make(*case.head))])
        outcomes.append([values, *case.gradients(values.square().sum())])
    assert 0 < log.calls["grpo_ops::sweep"] <= 12  # three for each sequence
    assert_near(outcomes[1], outcomes[0], 1e-12)


def random_use(draw):
    """A consumer of some rows, or a short loop over them, perhaps with a temperature or without a gradient."""
    consumer = draw.choice([logprobs, logprobs, ignoring_some, entropy, lambda z, _: z.logsumexp(-1)])
    b, t, turns = draw.randrange(B), draw.randrange(T - 8), range(draw.randrange(1, 8))
    indices = draw.choice(
        [
            [(slice(None), slice(t, None))],
            [(slice(b, b + 1), slice(t + 1))],
            [([b, b], slice(t, t + 3))],
            [(slice(b, b + 1), slice(t + turn, t + turn + 1)) for turn in turns],
            [(slice(None), slice(t + turn, t + turn + 2)) for turn in reversed(turns)],
        ]
    )
    temperature = draw.choice([1, 1, 0.7, torch.tensor(0.7), torch.linspace(0.5, 2, T)[:, None]])
    is_tracked, shift = draw.random() < 0.7, draw.choice([0, 0, 1])

    def use(z, ids):
        with torch.set_grad_enabled(is_tracked):
            return torch.cat([consumer((z / temperature)[at], ids.roll(shift)[at]).flatten() for at in indices])

    return use


@pytest.mark.parametrize("seed", range(24))
def test_random_uses_of_the_same_logits(seed):
    draw = random.Random(seed)
    uses, tail = [random_use(draw) for _ in range(6)], draw.choice([{}, {"scale": 1.3, "softcap": 2.0}])

    def use(z, ids):
        return torch.cat([*(each(z, ids) for each in uses), logprobs(z, ids).flatten()])

    gemms(use, random_case(B, T, 16, V, frozen=seed % 2 == 0), tail=tail)


def test_a_few_single_rows_do_not_sweep_the_rest():
    assert gemms(lambda z, ids: z[0, 1].logsumexp(-1) + z[1, -1].logsumexp(-1), new_case(False)) == 3 * 2 / (B * T)


def test_two_neighbours_read_only_a_little_ahead():
    case = random_case(1, 2048, 8, V, bias=False)
    with torch.no_grad(), cpu_work() as work:
        logits = defer_logits(*case.head)
        logits[0, 1000].logsumexp(-1), logits[0, 1001].logsumexp(-1)
    assert work.multiplications <= 65 * V * 8


def test_a_few_rows_of_many_do_not_sweep_the_rest():
    case = random_case(8, 256, H, V, bias=False)
    assert gemms(lambda z, ids: torch.stack([each[-1].logsumexp(-1) for each in z]), case) == 3 * 8 / 2048


@either_head
def test_nan_in_rows_that_nothing_uses_stays_there(frozen):
    case = new_case(frozen)
    case.hidden.data[1] = torch.nan
    logits = defer_logits(*case.head, softcap=5.0)
    logits.logsumexp(-1)
    assert all(each.isfinite().all() for each in case.gradients(logprobs(logits[0], case.tokens[0]).sum()))


@either_head
def test_an_entropy_without_a_gradient_holds_no_logits(frozen):
    logits = defer_logits(*new_case(frozen).head)
    with cpu_work() as work:
        logged_entropy(logits, None)
    assert work.held < B * T * V


def test_a_loop_holds_no_logits():
    case = random_case(B, T, H, 4096, bias=False)
    logits = defer_logits(*case.head)
    with cpu_work() as work:
        values = LOOPS["rows"](logits, case.tokens)
    assert values.requires_grad
    assert work.held < B * T * 4096


def test_a_read_in_inference_mode_between_two_others():
    def use(z, ids):
        z[:, :-1].div_(0.7)
        first = logprobs(z[0], ids[0])
        with torch.inference_mode():
            entropy(z)
        return first + logprobs(z[1], ids[1]) + entropy(z[1])

    gemms(use, new_case(frozen=False))


def test_each_turn_of_a_loop_may_have_its_own_backward_pass():
    case = new_case(frozen=False)
    with cpu_work() as work:
        for row, token in zip(defer_logits(*case.head)[0], case.tokens[0], strict=True):
            (entropy(row) + logprobs(row, token)).backward()
    assert work.multiplications == 3 * T * V * H  # nothing was read ahead
    dense = dense_logits(*case.head)[0]
    expected = case.gradients((entropy(dense) + logprobs(dense, case.tokens[0])).sum())
    assert_near([each.grad for each in case.parameters], expected, 1e-5)


def test_a_bad_token_is_named_after_a_sweep_too():
    logits = defer_logits(*new_case(True).head)
    entropy(logits)
    with pytest.raises(IndexError, match="304"):
        logprobs(logits, torch.full((B, T), V))


def test_a_row_that_comes_twice_has_two_targets():
    def use(z, ids):
        return entropy(z)[:1] + logprobs(z[[0, 0]], ids)

    gemms(use, new_case(frozen=False))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_entropy_that_zeroes_nan(value):
    case = random_case(B, T, H, V)
    case.bias.data[5] = value
    found, expected = (
        (z.softmax(-1) * z).nan_to_num_(nan=0.0, posinf=torch.inf, neginf=-torch.inf).sum(-1)
        for z in (defer_logits(*case.head).detach(), dense_logits(*case.head).detach())
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("size", "room", "kept"), [(80, 30, 30), (20, 30, 20)])
def test_a_call_keeps_the_rows_that_fit_and_no_more_than_the_hidden_size(size, room, kept):
    found = gemms(logprobs, random_case(B, T, size, V, bias=False), workspace_bytes=room * V * 4 * 4 // 3)
    assert found == 4 - kept / (B * T)


@pytest.mark.parametrize("way", ["recompute", "checkpoint", "hooks"])
def test_no_rows_are_kept_where_memory_is_dearer_than_time(way):
    def use(z, ids):
        if way == "checkpoint":
            return checkpoint(logprobs, z, ids, use_reentrant=False)
        if way == "hooks":
            with torch.autograd.graph.save_on_cpu():
                return logprobs(z, ids)
        return logprobs(z, ids)

    assert gemms(use, new_case(frozen=False), recompute=way == "recompute") == 4 + (way == "checkpoint")
