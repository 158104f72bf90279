"""`map_rows` and `divergence` against dense fp64."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from grpo_ops import KernelOptions, defer_logits, divergence, map_rows
from grpo_ops.ops.mapping import fusion, user_code
from tests.observe import cpu_work
from tests.oracles import assert_near, dense_divergence, dense_logits, random_case

B, T, H, V = 3, 7, 8, 203
KINDS = ["reverse_kl", "forward_kl", "jsd"]
# Between disjoint peaks the JSD is flat: its gradient is 1e-10, and fp32 resolves 1e-7.
FLOORS = {"reverse_kl": 0, "forward_kl": 0, "jsd": 0.01}
MASK = torch.arange(B * T).view(B, T) % 4 != 1
SMALL = KernelOptions(workspace_bytes=20 * V * 4, column_tile=128)  # some rows are kept, and blocks hold one
every_head = pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "trained"])
every_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


def kl(student, teacher):
    return dense_divergence(student, teacher, "reverse_kl")


def reduced(values, reduction, mask=MASK):
    values = values.masked_fill(~mask.view(*mask.shape, *[1] * (values.ndim - mask.ndim)), 0)
    return {"none": values, "sum": values.sum(), "mean": values.sum() / mask.sum()}[reduction]


def with_gradients(values, leaves):
    weighted = values * torch.linspace(2, -1, values.numel()).view(values.shape)
    return [values.detach(), *torch.autograd.grad(weighted.sum(), leaves)]


def pair(frozen=False, **settings):
    return random_case(B, T, H, V, frozen=frozen, **settings), random_case(B, T, 2 * H, V, **settings)


@every_head
@every_reduction
@pytest.mark.parametrize(
    "options", [None, SMALL, KernelOptions(recompute=True, row_tile=4)], ids=["", "small", "again"]
)
def test_map_rows(frozen, reduction, options):
    (student, other), weights = pair(frozen), torch.rand(B, T, requires_grad=True)

    def loss(ours, theirs, tokens, weight):
        return kl(ours, theirs) * weight + ours.gather(-1, tokens[..., None])[..., 0]

    logits = defer_logits(*student.head, softcap=5.0, options=options), defer_logits(*other.head, scale=0.5)
    values = map_rows(loss, *logits, student.tokens, weights, mask=MASK, reduction=reduction)
    found = with_gradients(values, [*student.parameters, *other.parameters[:1], weights])
    student, other = student.double(), other.double()
    dense = loss(
        dense_logits(*student.head, softcap=5.0), dense_logits(*other.head, scale=0.5), student.tokens, weights
    )
    assert_near(found, with_gradients(reduced(dense, reduction), [*student.parameters, other.hidden, weights]), 1e-5)


@pytest.mark.parametrize("deferred", [(True, True), (True, False), (False, True), (False, False)], ids=str)
@pytest.mark.parametrize("function", [kl, lambda s, t: (s * t).topk(3).values], ids=["number", "vector"])
def test_map_rows_of_deferred_and_ordinary_slices(deferred, function):
    cases, outcomes = pair(dtype=torch.float64), []
    for makes, run in ((deferred, functools.partial(map_rows, mask=MASK[:, 1:])), ((False, False), None)):
        logits = [
            [dense_logits, defer_logits][make](*case.head)[:, :-1] for make, case in zip(makes, cases, strict=True)
        ]
        values = reduced(function(*logits), "none", MASK[:, 1:]) if run is None else run(function, *logits)
        outcomes.append(with_gradients(values, cases[0].parameters + cases[1].parameters))
    assert_near(*outcomes, 1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("make", [defer_logits, dense_logits])
def test_the_function_gets_fp32_rows_that_it_may_write_to(dtype, make):
    case = random_case(B, T, H, V, dtype=dtype)

    def loss(rows, others):
        assert type(rows) is torch.Tensor
        assert (rows.dtype, others.dtype, rows.shape[1:]) == (torch.float32, torch.float32, (V,))
        return rows.div_(0.5).logsumexp(-1) - others.logsumexp(-1)

    logits = make(*case.head)
    found = with_gradients(map_rows(loss, logits, logits), case.parameters)
    dense = dense_logits(*(case := case.double()).head)
    expected = with_gradients((dense / 0.5).logsumexp(-1) - dense.logsumexp(-1), case.parameters)
    assert_near(found, expected, 2 * torch.finfo(dtype).eps)


@every_head
@every_reduction
@pytest.mark.parametrize("loss", [divergence, functools.partial(map_rows, kl)], ids=["divergence", "map_rows"])
def test_gemms(frozen, reduction, loss):
    """The teacher's is taken once, and masked rows' never. A reduction needs no room for rows."""
    size = B * T if reduction == "none" else H  # a call keeps at most so many rows
    student, teacher = (random_case(B, T, size, V, frozen=frozen, bias=False) for _ in range(2))
    options = None if reduction == "none" and not frozen else SMALL
    logits = defer_logits(*student.head, options=options), defer_logits(*teacher.head).detach()
    with cpu_work() as work:
        student.gradients(loss(*logits, mask=MASK, reduction=reduction).sum())
    assert work.multiplications == (4 - frozen) * MASK.sum() * size * V


@every_head
@every_reduction
@pytest.mark.parametrize("loss", [divergence, functools.partial(map_rows, kl)], ids=["divergence", "map_rows"])
def test_masked_rows_may_hold_anything_and_all_may_be_masked(frozen, reduction, loss):
    student, teacher = pair(frozen)
    student.hidden.data[~MASK] = torch.nan
    for mask in (MASK, torch.zeros_like(MASK)):
        values = loss(defer_logits(*student.head), defer_logits(*teacher.head), mask=mask, reduction=reduction)
        found = with_gradients(values, student.parameters)
        assert all(each.isfinite().all() and bool(each.any()) == bool(mask.any()) for each in found)


@pytest.mark.filterwarnings("error:grpo_ops")
def test_columns_of_deferred_logits_are_tensors_like_any_other():
    case = random_case(B, T, H, V)

    def loss(rows, one, few):
        return rows.logsumexp(-1) - one * few.sum(-1)

    logits, dense = defer_logits(*case.head), dense_logits(*case.head)
    values = map_rows(loss, logits, logits[..., 5], logits[..., :3]), loss(dense, dense[..., 5], dense[..., :3])
    assert_near(*(with_gradients(each, case.parameters) for each in values), 1e-5)


def test_a_function_with_its_own_gradient():
    class Squares(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            ctx.save_for_backward(rows)
            return rows.square().sum(-1)

        @staticmethod
        def backward(ctx, upstream):
            return 3 * ctx.saved_tensors[0] * upstream[:, None]

    case = random_case(B, T, H, V)
    found = with_gradients(map_rows(Squares.apply, defer_logits(*case.head)), case.parameters)
    expected = Squares.apply(dense_logits(*case.head).flatten(0, 1)).view(B, T)
    assert_near(found, with_gradients(expected, case.parameters), 1e-5)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream.clamp(-1e-3, 1e-3)


def hooked(rows):
    if rows.requires_grad:
        rows.register_hook(lambda gradient: gradient.relu())
    return rows


@every_head
@every_reduction
@pytest.mark.parametrize("options", [None, SMALL], ids=["", "small"])
@pytest.mark.parametrize("edit", [Clipped.apply, hooked], ids=["function", "hook"])
def test_a_backward_that_is_not_linear(edit, options, frozen, reduction):
    case = random_case(B, T, H, V, frozen=frozen, dtype=torch.float64)

    def loss(rows):
        return edit(rows).logsumexp(-1)

    found = map_rows(loss, defer_logits(*case.head, options=options), mask=MASK, reduction=reduction)
    expected = reduced(loss(dense_logits(*case.head)), reduction)
    assert_near(*(with_gradients(-each, case.parameters) for each in (found, expected)), 1e-12)


def test_a_backward_that_is_not_linear_behind_a_first_row_without_a_gradient():
    case, weights = random_case(B, T, H, V, dtype=torch.float64), torch.arange(B * T).view(B, T)

    def loss(rows, weights):
        return Clipped.apply(rows).logsumexp(-1) * weights

    found = map_rows(loss, defer_logits(*case.head), weights, reduction="mean")
    expected = loss(dense_logits(*case.head), weights).mean()
    assert_near(*(with_gradients(each, case.parameters) for each in (found, expected)), 1e-12)


@pytest.mark.parametrize("options", [None, SMALL, KernelOptions(recompute=True)], ids=["", "small", "again"])
def test_the_gradient_of_a_random_function_is_that_of_its_draw(options):
    case = random_case(B, T, H, V, bias=False, dtype=torch.float64)
    values = map_rows(lambda rows: (rows * torch.rand_like(rows)).sum(-1), defer_logits(*case.head, options=options))
    state = torch.get_rng_state()
    d_hidden, d_weight = case.gradients(values.sum())
    assert torch.equal(state, torch.get_rng_state())
    assert_near([(d_hidden * case.hidden).sum(-1), (d_weight * case.weight).sum()], [values, values.sum()], 1e-12)


@every_head
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:grpo_ops")
def test_in_a_checkpoint(frozen, reentrant):
    student, teacher = pair(frozen)

    def loss(hidden, make=defer_logits):
        return map_rows(kl, make(hidden, *student.head[1:]), make(*teacher.head).detach(), reduction="mean")

    checkpoint(loss, student.hidden, use_reentrant=reentrant).backward()
    assert_near([each.grad for each in student.parameters], student.gradients(loss(student.hidden, dense_logits)), 1e-5)


@every_head
@every_reduction
def test_two_backward_passes(frozen, reduction):
    student, teacher = pair(frozen)
    loss = 3 * divergence(defer_logits(*student.head), defer_logits(*teacher.head), reduction=reduction).sum()
    first = [each.clone() for each in student.gradients(loss, retain_graph=True)]
    assert_near(student.gradients(loss), first, 0)


@pytest.mark.parametrize("loss", [divergence, functools.partial(map_rows, kl)], ids=["divergence", "map_rows"])
def test_a_loss_scale_saves_the_small_gradients_of_fp16_logits(loss):
    teacher = torch.randn(4, 20000).half()
    student = (teacher + 0.01 * torch.randn_like(teacher)).requires_grad_()
    values = loss(student, teacher, reduction="mean"), kl(student.double(), teacher.double()).mean()
    assert_near(*(torch.autograd.grad(65536 * each, student) for each in values), 2e-3)


@pytest.mark.parametrize("options", [None, KernelOptions(recompute=True)], ids=["", "again"])
def test_a_teacher_from_inference_mode(options):
    student, teacher = pair()
    with torch.inference_mode():
        targets = dense_logits(*teacher.head)
    values = (
        divergence(defer_logits(*student.head, options=options), targets),
        kl(dense_logits(*student.head), targets.clone()),
    )
    assert_near(*(with_gradients(each, student.parameters) for each in values), 1e-5)


def test_mixed_rows_are_refused_where_a_block_holds_one():
    with pytest.raises(ValueError, match="mixes rows"):
        map_rows(
            lambda rows: (total := rows.logsumexp(-1)) - total.mean(), defer_logits(*pair()[0].head, options=SMALL)
        )


MIXING = {
    "clamp at a quantile": lambda values: values.clamp(max=values.quantile(0.9)),
    "clamp at a low quantile": lambda values: values.clamp(min=values.detach().quantile(0.05)),
    "clamp at a row": lambda values: values.clamp(max=values.quantile(0.8, interpolation="higher")),
    "all but the largest": lambda values: values * (values.argsort().argsort() < max(1, len(values) - 1)),
    "above the median": lambda values: values * (values >= values.median()),
    "a running maximum": lambda values: values.cummax(0).values,
    "a result for each pair": lambda values: values[:, None] - values,
}


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("name", MIXING)
def test_mixed_rows_are_refused_wherever_the_extreme_ones_lie(name, padding):
    for seed in range(12):
        torch.manual_seed(seed)
        hidden, weight = torch.randn(B * T, H), torch.randn(V, H)
        hidden[:padding] = 0
        with pytest.raises(ValueError, match="mixes rows"):
            map_rows(lambda rows: MIXING[name](rows.logsumexp(-1)), defer_logits(hidden, weight))


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False])
def test_opcheck(frozen):
    student, teacher = pair(frozen, dtype=torch.float64)
    heads = [(*case.head, None, 0.8, 3.0, None, "", "") for case in (student, teacher)]
    settings = MASK, "jsd", 0.3, 0.9, "none" if frozen else "mean"
    torch.library.opcheck(torch.ops.grpo_ops.linear_divergence.default, (*heads[0], *heads[1], *settings))
    logits = [dense_logits(*case.head).detach() for case in (student, teacher)]
    torch.library.opcheck(torch.ops.grpo_ops.divergence.default, (logits[0].requires_grad_(), logits[1], *settings))


_SCALE = torch.ones(V, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda z: map_rows(lambda rows: rows.sum(), z), ValueError, r"fn returned shape \(\)"),
        (lambda z: map_rows(lambda rows: rows.sum(0), z), ValueError, r"fn returned shape \(203,\)"),
        (lambda z: map_rows(lambda rows: rows[:, :2], z, reduction="sum"), ValueError, "since it is reduced"),
        (lambda z: map_rows(lambda rows: rows.max(-1), z), TypeError, "fn returned a max"),
        (lambda z: map_rows(lambda rows: rows @ _SCALE, z), ValueError, "closes over a trained tensor"),
        (lambda z: map_rows(lambda rows: rows @ _SCALE.exp(), z.detach()), ValueError, "closes over a trained"),
        (lambda z: map_rows(lambda rows: (rows - rows.mean(0)).amax(-1), z), ValueError, "mixes rows"),
        (lambda z: map_rows(kl, z, z[..., 1:]), ValueError, r"others\[0\] has a vocabulary of 202"),
        (lambda z: map_rows(kl, z, torch.ones(T)), ValueError, r"others\[0\] has shape \(7,\)"),
        (lambda z: map_rows(z, kl), TypeError, "fn is a DeferredLogits"),
        (lambda z: map_rows(kl, z, z, mask=MASK * 2), ValueError, "mask holds 2"),
        (lambda z: map_rows(kl, z, z, reduction="batchmean"), ValueError, "reduction is 'batchmean'"),
        (lambda z: divergence(z, z[..., 1:]), ValueError, "teacher has a vocabulary of 202"),
        (lambda z: divergence(z, z[:, 1:]), ValueError, r"teacher has shape \(3, 6, 203\)"),
        (lambda z: divergence(z, z, kind="kl"), ValueError, "kind is 'kl'"),
        (lambda z: divergence(z, z, kind="jsd", mix=1), ValueError, "mix is 1"),
        (lambda z: divergence(z, z, temperature=0), ValueError, "temperature is 0"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(defer_logits(*random_case(B, T, H, V).head))


def test_a_closure_that_changes_before_the_backward_pass_is_refused():
    case, factors = random_case(B, T, H, V), [1.0]
    values = map_rows(lambda rows: rows[:, :2] * factors[-1], defer_logits(*case.head))
    factors.append(2.0)
    with pytest.raises(RuntimeError, match="something that it closes over has changed"):
        values.sum().backward()


TAILS = {
    "folded": lambda z: 4 * torch.tanh(z / 4),
    "banned": lambda z: z.masked_fill(torch.arange(V) % 9 == 0, -torch.inf),
    "by row": lambda z: z / torch.linspace(0.5, 2, T)[:, None],
    "unfolded": lambda z: z.sigmoid() * 5,
    "peaked": lambda z: z * 40,
}


@every_head
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tail", TAILS)
def test_divergence(frozen, kind, tail):
    cases, settings = pair(frozen), {"mix": 0.3, "temperature": 0.8}
    values = divergence(*(TAILS[tail](defer_logits(*case.head)) for case in cases), kind=kind, mask=MASK, **settings)
    assert not torch.autograd.grad(values.sum(), cases[1].hidden, allow_unused=True, retain_graph=True)[0]
    found, cases = with_gradients(values, cases[0].parameters), [case.double() for case in cases]
    expected = dense_divergence(*(TAILS[tail](dense_logits(*case.head)) for case in cases), kind, **settings)
    assert_near(found, with_gradients(reduced(expected, "none"), cases[0].parameters), 2e-5, floor=FLOORS[kind])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("std", [1, 10])
def test_a_student_that_nearly_equals_its_teacher(kind, std):
    teacher = torch.randn(16, 5000) * std
    student = (teacher + 1e-3 * torch.randn_like(teacher)).requires_grad_()
    expected = with_gradients(dense_divergence(student.double(), teacher.double(), kind), [student])
    plain = dense_divergence(student, teacher, kind)
    found = with_gradients(divergence(student, teacher, kind=kind), [student])
    assert_near(found, expected, 3e-3)
    assert (found[0] - expected[0]).norm() < (plain - expected[0]).norm() / 50
    assert not divergence(teacher, teacher, kind=kind).any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", [0, 1])
def test_an_id_that_one_side_bans_and_nan(kind, side):
    logits = torch.randn(2, 3, 50)
    logits[side, 0, 4], logits[side, 1, 4] = -torch.inf, torch.nan
    expected = dense_divergence(*logits.double(), kind)
    assert expected[0].isinf() == (kind == ["forward_kl", "reverse_kl"][side])
    torch.testing.assert_close(divergence(*logits, kind=kind), expected.float(), equal_nan=True)


@pytest.mark.parametrize(("kind", "beta"), [("forward_kl", 0.0), ("jsd", 0.3), ("reverse_kl", 1.0)])
@pytest.mark.parametrize("std", [1.0, 15.0])
@pytest.mark.parametrize("is_near", [False, True])
def test_divergence_beside_trl_s(kind, beta, std, is_near):
    function = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    student, teacher = (random_case(1, 16, H, V, std=std) for _ in range(2))
    teacher = student.but(hidden=student.hidden * 1.01) if is_near else teacher
    student.bias.data[::9] = teacher.bias.data[::9] = -1e4
    theirs, _ = function.apply(student.hidden[0], *student.head[1:], teacher.hidden[0], *teacher.head[1:], beta, 0.8)
    ours = divergence(defer_logits(*student.head), defer_logits(*teacher.head), kind=kind, mix=0.3, temperature=0.8)
    expected = with_gradients(theirs, student.parameters)
    assert_near(with_gradients(ours[0], student.parameters), expected, 1e-3 if is_near else 2e-5, floor=FLOORS[kind])


def test_divergence_under_autocast_is_that_of_the_rounded_operands():
    cases = pair()
    with torch.autocast("cpu", torch.bfloat16):
        found = divergence(*(defer_logits(*case.head) for case in cases))
    assert found.dtype == torch.float32
    assert_near(found, kl(*(dense_logits(*case.to(torch.bfloat16).double().head) for case in cases)), 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:grpo_ops")
@every_head
@pytest.mark.parametrize(("reduction", "backend"), [("none", "aot_eager"), ("mean", "inductor")])
def test_divergence_in_one_graph(frozen, reduction, backend):
    def loss(student, teacher, mask):
        return divergence(defer_logits(*student), defer_logits(*teacher), kind="jsd", mask=mask, reduction=reduction)

    torch._dynamo.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)
    for length in (T, 4):
        student, teacher = (random_case(B, length, H, V, frozen=frozen) for _ in range(2))
        arguments = student.head, teacher.head, MASK[:, :length].contiguous()
        assert_near(*(with_gradients(run(*arguments), student.parameters) for run in (compiled, loss)), 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize(
    "loss", [divergence, kl, lambda s, t: map_rows(lambda *rows: kl(*rows), s, t)], ids=["divergence", "kl", "map_rows"]
)
def test_the_form_that_inductor_fuses_on_a_gpu(monkeypatch, loss):
    monkeypatch.setattr(fusion, "is_worthwhile", lambda *_: True)
    for length in (T, 4):
        student, teacher = (random_case(B, length, H, V) for _ in range(2))
        expected = with_gradients(kl(dense_logits(*student.head), dense_logits(*teacher.head)), student.parameters)
        values = loss(defer_logits(*student.head), defer_logits(*teacher.head).detach())
        assert_near(with_gradients(values, student.parameters), expected, 1e-5)
        with monkeypatch.context() as patches, torch.profiler.profile() as trace:
            for trial in ("refuse_mixed_rows", "has_linear_backward"):  # those are eager
                patches.setattr(user_code, trial, lambda *_: True)
            values = loss(defer_logits(*student.head), defer_logits(*teacher.head).detach())
        assert_near(with_gradients(values, student.parameters), expected, 1e-5)
        assert not [event for event in trace.events() if event.name == "aten::_log_softmax"]


def test_a_random_function_runs_unfused_with_the_same_draws_twice(monkeypatch):
    monkeypatch.setattr(fusion, "is_worthwhile", lambda *_: True)
    case, options = random_case(B, T, H, V, bias=False), KernelOptions(recompute=True, workspace_bytes=2**18)
    with pytest.warns(RuntimeWarning, match="draws random numbers"):
        values = map_rows(lambda rows: (rows * torch.rand(1)).sum(-1), defer_logits(*case.head, options=options))
    assert_near((case.gradients(values.sum())[0] * case.hidden).sum(-1), values, 1e-5)


def test_a_fused_form_that_is_wrong_is_not_used(monkeypatch):
    monkeypatch.setattr(fusion, "is_worthwhile", lambda *_: True)
    monkeypatch.setattr(torch, "compile", lambda function: lambda *args: 2 * function(*args))
    case = random_case(B, T, H, V)
    with pytest.warns(RuntimeWarning, match="runs unfused on cpu.*differ"):
        values = map_rows(lambda rows: rows.amax(-1), defer_logits(*case.head))
    assert_near(values, dense_logits(*case.head).amax(-1), 1e-6)


def eager_and_traced_gradient(fn, dtype):
    def gradient(logits):
        return torch.autograd.grad(map_rows(fn, logits).sum(), logits)[0]

    logits = torch.randn(4, 9, dtype=dtype, requires_grad=True)
    return gradient(logits), make_fx(gradient, tracing_mode="fake")(logits)(logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["one pass", "recompute"])
def test_a_traced_function_has_the_eager_gradient(dtype):
    assert torch.equal(*eager_and_traced_gradient(lambda rows: rows.logsumexp(-1), dtype))


def test_a_traced_graph_refuses_a_function_whose_gradient_it_would_get_wrong():
    with pytest.raises(RuntimeError, match="not linear in its gradient"):
        eager_and_traced_gradient(lambda rows: Clipped.apply(rows).logsumexp(-1), torch.float32)
    with pytest.raises(RuntimeError, match="draws random numbers"):
        eager_and_traced_gradient(lambda rows: (rows * torch.rand_like(rows)).sum(-1), torch.float16)
