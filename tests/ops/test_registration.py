"""Each op's schema, fake implementation and autograd formula."""

import dataclasses
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from grpo_ops._settings import encode
from tests.ops.paths import every_path_without_triton
from tests.oracles import assert_near, dense_logits, dense_scores, random_case

ops = torch.ops.grpo_ops
_TILES = KernelOptions(row_tile=4, column_tile=4)


def _case(frozen=False, dtype=torch.float64):
    return random_case(2, 3, 4, 7, std=2, dtype=dtype, frozen=frozen)


def _head(case, adapter=None, softcap=3.0):
    """With an adapter, `case.hidden` has its columns too."""
    return (case.hidden, case.weight, case.bias, adapter, 0.8, softcap, None, "", encode(_TILES))


def _samples():
    """Arguments for every op, from which `_opaque_calls` derives those of the ops beneath."""
    trained, frozen, half = _case(dtype=torch.float32), _case(frozen=True), _case(dtype=torch.bfloat16)
    tokens, mask, row_scale, ids = trained.tokens, trained.mask, torch.rand(2, 3) + 0.5, torch.randint(7, (2, 3, 2))
    known = [trained.logprobs_near(0.2) for _ in range(3)]

    def batch(**settings):
        return (trained.advantages, *known, None, torch.tensor(9.0), 2, None, encode(LossConfig(**settings)))

    logits = dense_logits(*trained.head).detach().requires_grad_()
    targets, supported = (tokens, mask, row_scale, None, True), (tokens, mask, None, ids, False)
    adapted = _head(frozen.but(hidden=torch.randn(2, 3, 6).double()), torch.randn(7, 2).double().requires_grad_())
    return [
        (ops.selective_log_softmax, (logits, *targets)),
        (ops.selective_log_softmax, (logits, *supported)),
        (ops.grpo_loss, (logits, *targets, *batch(entropy_coef=0.1))),
        (ops.linear_selective_log_softmax, (*_head(half), *targets)),
        (ops.linear_selective_log_softmax, (*_head(frozen), tokens, None, None, None, False)),
        (ops.linear_statistics, (*_head(frozen), None, row_scale, True)),
        (ops.linear_gather, (*_head(half), ids, row_scale)),
        (ops.linear_grpo_loss, (*_head(half), *targets, *batch(beta=0.1))),
        (ops.linear_grpo_loss, (*adapted, tokens, None, None, None, False, *batch())),
        (ops.linear_grpo_loss, (*_head(frozen), *targets, *batch())),
        (ops.check_temperature, (row_scale[:, :1].expand(2, 3), mask)),
        (ops.check_mask, (mask.long(),)),
        (ops.check_cu_seqlens, (torch.tensor([0, 2, 3]), 3)),
        (ops.check_count, (torch.tensor(3), "num_tokens")),
    ]


@functools.cache
def _calls():
    """The samples, and each call of an opaque op that their forward and backward passes make."""
    torch.manual_seed(0)
    samples, beneath = _samples(), []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "grpo_ops":
                beneath.append((function.overloadpacket, tuple(map(_leaf, args))))
            return function(*args, **(kwargs or {}))

    for op, arguments in samples:
        with Record():
            results = op(*arguments)
            results = results if isinstance(results, tuple) else [results]
            if differentiable := [result.sum() for result in results if result.requires_grad]:
                torch.autograd.backward(differentiable)
    front = [(op, tuple(map(_leaf, arguments))) for op, arguments in samples if "check" not in op.__name__]
    return front + beneath


def _leaf(value):
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value


_FRONT = ["selective_log_softmax", "grpo_loss"]
_OPS = [
    *(prefix + name for name in _FRONT for prefix in ("", "linear_")),
    *("linear_statistics", "linear_gather", "loss_sweep", "objective", "rows_with_gradient", "support_ids"),
    "find_originals",
    *(name + suffix for name in ("sweep", "dense_sweep", "gather_products") for suffix in ("", "_backward")),
    *(f"check_{name}" for name in ("mask", "ids", "temperature", "cu_seqlens", "count")),
]


def test_no_op_is_missing_from_the_list():
    assert {op.__name__ for op, _ in _calls()} == set(_OPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", _OPS)
def test_opcheck(name):
    calls = [arguments for op, arguments in _calls() if op.__name__ == name]
    for arguments in calls[:3]:
        if name.endswith("backward"):  # runs without grad mode only
            arguments = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
        torch.library.opcheck(getattr(ops, name).default, tuple(arguments))


def _gradcheck(function, case, *more):
    def of_parameters(hidden, *rest):
        weight, bias = case.head[1:] if len(case.parameters) == 1 else rest[:2]
        return function(hidden, weight, bias, *rest[len(case.parameters) - 1 :])

    assert torch.autograd.gradcheck(of_parameters, [*case.parameters, *more], atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make_logits", [functools.partial(grpo_ops.defer_logits, options=_TILES), dense_logits])
@pytest.mark.parametrize("support", [None, torch.tensor([0, 3, -1]).expand(2, 3, 3)], ids=["", "support"])
def test_gradcheck_of_scores(frozen, make_logits, support):
    case = _case(frozen)

    def scores(*head):
        keywords = {"mask": case.mask, "temperature": 0.7, "support": support, "return_entropy": True}
        return grpo_ops.selective_log_softmax(make_logits(*head, scale=0.8, softcap=3.0), case.tokens, **keywords)

    _gradcheck(scores, case)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.3},
        {"loss_type": "sapo", "entropy_coef": 0.2, "beta": 0.3, "use_bias_correction_kl": False},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "top_entropy_quantile": 0.7},
    ],
)
@pytest.mark.slow
def test_gradcheck_of_the_loss(frozen, settings):
    case = _case(frozen)
    known = {f"{name}_logprobs": case.logprobs_near(0.2) for name in ("old", "ref", "sampler")}

    def loss(*head):
        logits, config = grpo_ops.defer_logits(*head, options=_TILES), LossConfig(**settings)
        return grpo_ops.grpo_loss(logits, case.tokens, case.advantages, mask=case.mask, config=config, **known).loss

    _gradcheck(loss, case)


def _adapted(base_trains, adapter_trains):
    """The head's arguments, the same logits in plain PyTorch, and the tensors that train."""
    case = random_case(2, 7, 8, 37, std=3, dtype=torch.float64, frozen=not base_trains)
    case = case.but(hidden=torch.randn(2, 7, 11).double())
    adapter = torch.randn(37, 3).double().requires_grad_(adapter_trains)
    logits = dense_logits(case.hidden, torch.cat([case.weight, adapter], 1), case.bias, scale=0.8, softcap=3.0)
    return case, _head(case, adapter), logits, [*case.parameters, *([adapter] if adapter_trains else [])]


def _assert_same(ours, theirs, parameters):
    weights = [torch.randn_like(result) for result in theirs]
    for used in [*([number] for number in range(len(theirs))), range(len(theirs))]:
        totals = [sum((results[number] * weights[number]).sum() for number in used) for results in (ours, theirs)]
        assert_near(*(torch.autograd.grad(total, parameters, retain_graph=True) for total in totals), 1e-12)
    assert_near(ours, theirs, 1e-12)


every_adapter = pytest.mark.parametrize("trains", [(False, False), (False, True), (True, False), (True, True)], ids=str)


@every_adapter
@pytest.mark.parametrize("support", [None, torch.tensor([0, 3, -1]).expand(2, 7, 3)], ids=["", "support"])
def test_an_adapter_is_more_columns_of_the_weight(trains, support):
    case, head, logits, parameters = _adapted(*trains)
    targets = case.tokens, case.mask, None, support, True
    logprobs, entropy = dense_scores(logits, case.tokens, mask=case.mask, support=support)
    _assert_same(ops.linear_selective_log_softmax(*head, *targets), [logprobs, entropy], parameters)

    batch = (case.advantages, None, None, None, None, None, 1, None, "")
    loss = -((logprobs - logprobs.detach()).exp() * case.advantages[:, None])[case.mask].mean()
    _assert_same(ops.linear_grpo_loss(*head, *targets, *batch)[:1], [loss], parameters)


@every_adapter
@pytest.mark.parametrize("with_jacobian", [False, True])
@pytest.mark.parametrize("with_tokens", [False, True])
def test_linear_statistics(trains, with_jacobian, with_tokens):
    case, head, logits, parameters = _adapted(*trains)
    row_scale = torch.rand(2, 7).double() + 0.5
    logits = logits * row_scale[..., None]
    ours = ops.linear_statistics(*head, case.tokens if with_tokens else None, row_scale, with_jacobian)
    theirs = [*dense_scores(logits, case.tokens), logits.logsumexp(-1)]
    _assert_same(ours[not with_tokens :], theirs[not with_tokens :], parameters)


@every_adapter
@pytest.mark.parametrize("count", [0, 1, 50])
def test_linear_gather(trains, count):
    _, head, logits, parameters = _adapted(*trains)
    ids, row_scale = torch.randint(37, (2, 7, count)), torch.rand(2, 7).double()
    theirs = logits.gather(-1, ids) * row_scale[..., None]
    _assert_same([ops.linear_gather(*head, ids.int(), row_scale)], [theirs], parameters)
    with pytest.raises(IndexError, match=r"index holds .* -1"):
        ops.linear_gather(*head, torch.full((2, 7, 1), -1), None)


def test_a_row_scale_that_requires_grad_is_refused():
    case = _case()
    targets = case.tokens, None, torch.ones(2, 3, requires_grad=True), None, True
    batch = (case.advantages, None, None, None, None, None, 1, None, "")
    for op, arguments in [
        (ops.selective_log_softmax, (dense_logits(*case.head), *targets)),
        (ops.linear_selective_log_softmax, (*_head(case), *targets)),
        (ops.linear_grpo_loss, (*_head(case), *targets, *batch)),
    ]:
        with pytest.raises(ValueError, match="row_scale requires grad"):
            op(*arguments)


@every_path_without_triton
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(path, reentrant):
    case = path.case()
    takes_two_sweeps = path.head == "trained" and not reentrant
    expected = case.gradients(
        3 * (dataclasses.replace(path, head="recomputed") if takes_two_sweeps else path).loss(case).loss
    )

    def loss(hidden):
        logits = path.logits(dataclasses.replace(case, hidden=hidden))
        return grpo_ops.grpo_loss(logits, case.tokens, case.advantages, mask=case.mask).loss

    (3 * checkpoint(loss, case.hidden, use_reentrant=reentrant)).backward()
    assert all(torch.equal(leaf.grad, gradient) for leaf, gradient in zip(case.parameters, expected, strict=True))


@every_path_without_triton
def test_a_retained_graph_gives_its_gradients_again(path):
    case = path.case()
    loss = 2 * path.loss(case).loss
    once = [gradient.clone() for gradient in case.gradients(loss, retain_graph=True)]
    for retain in (True, True, False):
        loss.backward(retain_graph=retain)
    assert_near([leaf.grad for leaf in case.parameters], [3 * gradient for gradient in once], 1e-6)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@every_path_without_triton
def test_only_the_loss_carries_gradient_and_results_may_be_overwritten(path):
    case = path.case()
    expected, out = case.gradients(path.loss(case).loss), path.loss(case)
    for tensor in (out.logprobs, out.entropy, *out.metrics.values(), *out.counts.values()):
        assert not tensor.requires_grad
        tensor.zero_()
    assert all(torch.equal(*pair) for pair in zip(case.gradients(out.loss), expected, strict=True))


@every_path_without_triton
@pytest.mark.parametrize("trained", ["weight", "bias"])
def test_one_of_the_head_s_tensors_may_train_alone(path, trained):
    case = random_case(device=path.case().hidden.device)
    expected = dict(zip(("hidden", "weight", "bias"), case.gradients(path.loss(case).loss), strict=True))[trained]
    for name in {"hidden", "weight", "bias"} - {trained}:
        getattr(case, name).requires_grad_(False)
    assert_near(case.gradients(path.loss(case).loss), [expected], 1e-6)
