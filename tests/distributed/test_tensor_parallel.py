import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from grpo_ops.kernels import choice, first_use, race
from profiling.tensor_parallel_traffic import counting_traffic, measure
from tests.distributed.ranks import device, launch, on_ranks
from tests.distributed.training import (
    Reference,
    Trainer,
    assert_trains_alike,
    batch_of,
    build,
    fused_loss,
    handwritten_loss,
    logprob_loss,
    shard,
    whole,
)
from tests.oracles import assert_near, dense_logits, dense_scores, random_case
from tests.routes import needs_triton

pytestmark = pytest.mark.slow

PLANS_DTENSORS = hasattr(DistributedConfig, "tp_size")  # not in transformers 5.9


def _mesh():
    return init_device_mesh(device().type, (dist.get_world_size(),))


def _parallelize(model, mesh, style=None):
    """The head and the MLPs, so that the hidden states' gradient must be whole on every rank."""
    head = model.get_output_embeddings()
    parallelize_module(getattr(head, "base_layer", head), mesh, style or ColwiseParallel(output_layouts=Replicate()))
    for block in model.get_decoder().layers:
        *wide, narrow = (name for name, layer in block.mlp.named_children() if isinstance(layer, torch.nn.Linear))
        parallelize_module(block.mlp, mesh, {**dict.fromkeys(wide, ColwiseParallel()), narrow: RowwiseParallel()})
    return model


@pytest.mark.parametrize(
    ("settings", "loss", "idle"),
    [
        (dict(family="bias"), fused_loss, "no tokens"),
        (dict(family="softcap"), logprob_loss, "zero advantages"),
        (dict(family="llama"), handwritten_loss, None),
        (dict(frozen_head=True), fused_loss, "zero advantages"),
        (dict(lora=["q_proj", "lm_head"]), fused_loss, None),
    ],
    ids=["bias", "softcap", "handwritten", "frozen", "lora"],
)
@on_ranks(2)
def test_colwise_parallel_with_uneven_shards(settings, loss, idle):
    model = build(**settings)
    reference = Reference(model)
    grpo_ops.compile(_parallelize(model, _mesh()), strict=True)
    assert_trains_alike(Trainer(model, 0, 1, loss=loss), reference, idle)


@on_ranks(2)
def test_a_sequence_parallel_input_and_an_output_left_as_a_dtensor():
    mesh, model = _mesh(), build()
    reference = Reference(model)
    _parallelize(
        grpo_ops.compile(model, strict=True), mesh, ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    )

    def scatter(norm, inputs, hidden):
        return DTensor.from_local(hidden, mesh, [Replicate()]).redistribute(placements=[Shard(1)]).to_local()

    model.model.norm.register_forward_hook(scatter)
    assert_trains_alike(Trainer(model, 0, 1), reference)


@pytest.mark.skipif(not PLANS_DTENSORS, reason="this transformers has no DTensor plans")
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_the_tp_plan_of_transformers(tied, tmp_path):
    source = build(tied=tied, vocabulary=212)
    source.save_pretrained(tmp_path)
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=DistributedConfig(tp_size=2))
    assert model.lm_head.weight.placements == (Shard(0),)
    prompt, settings = batch_of(0).ids, dict(max_new_tokens=3, do_sample=False, use_cache=True)
    grpo_ops.compile(model, strict=True)
    assert torch.equal(model.generate(prompt, **settings), source.generate(prompt, **settings))
    assert_trains_alike(Trainer(model.train(), 0, 1), Reference(source), vocabulary=212)


@pytest.mark.skipif(PLANS_DTENSORS, reason="this transformers has only DTensor plans")
@pytest.mark.parametrize("head", [{}, {"lm_head": "colwise_gather_output"}], ids=["whole", "gathered"])
@on_ranks(2)
def test_a_tp_plan_of_transformers_that_holds_shards_as_ordinary_tensors(head, tmp_path):
    """Its default leaves the head whole. A split head gathers its logits by itself, which builds them."""
    source, batch = build(vocabulary=212), batch_of(0, vocabulary=212)
    source.save_pretrained(tmp_path)
    dist.barrier()
    plan = source.tp_plan | head
    plain, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path, tp_plan=plan).train() for _ in range(2))
    assert len(model.lm_head.weight) == (106 if head else 212)
    grpo_ops.compile(model, strict=not head)
    with pytest.warns(UserWarning, match="builds the logits in full") if head else contextlib.nullcontext():
        loss = logprob_loss(model(batch.ids).logits, batch, batch.mask.sum())
    expected = handwritten_loss(plain(batch.ids).logits, batch, batch.mask.sum())
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize(
    ("group", "reshard", "idle"), [("root", None, "zero advantages"), ("own", True, "no tokens"), ("own", False, None)]
)
@on_ranks(4)
def test_with_fsdp2_on_a_two_by_two_mesh(group, reshard, idle):
    mesh, model = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "tp")), build("bias")
    reference = Reference(model)
    style = ColwiseParallel(use_local_output=False) if reshard is False else None
    shard(_parallelize(grpo_ops.compile(model, strict=True), mesh["tp"], style), group, reshard, mesh=mesh["dp"])
    loss = logprob_loss if reshard else fused_loss
    assert_trains_alike(Trainer(model, mesh["dp"].get_local_rank(), 2, loss=loss), reference, idle)


def _distribute(tensor, mesh, placement):
    return distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_(tensor.requires_grad)


def _uses(case):
    """Each takes the logits, deferred or dense, and the scoring function that suits them."""
    tokens, mask, support = case.tokens, case.mask, case.tokens.flip(1)[..., None]
    weights = torch.linspace(-1, 2, tokens.numel(), device=tokens.device).view(tokens.shape)

    def in_place(logits, score):
        logits[..., 0] = -3.0
        return score(logits, tokens)[0]

    return weights, {
        "entropy": lambda logits, score: sum(score(logits, tokens, mask=mask, temperature=0.7)),
        "support": lambda logits, score: sum(score(logits, tokens, mask=mask, support=support)),
        "no live tokens": lambda logits, score: score(logits, tokens, mask=mask & False)[0],
        "gather": lambda logits, _: logits.gather(-1, tokens[..., None])[..., 0] - logits.logsumexp(-1),
        "chunk by chunk": lambda logits, score: score(logits.tanh(), tokens, mask=mask)[0],
        "a write": in_place,
        "built": lambda logits, _: logits.cumsum(1).mul_(2)[..., -1],
    }


@on_ranks(4)
def test_every_use_of_split_logits_gives_the_dense_result():
    """Over four ranks, 101 tokens leave the last with fewer, and 5 leave it with none."""
    mesh, options = _mesh(), KernelOptions(row_tile=5)

    def fused(logits, tokens, **keywords):
        return grpo_ops.selective_log_softmax(logits, tokens, return_entropy=True, **keywords)

    for vocabulary, frozen, placement in [
        (101, False, Shard(0)),
        (5, False, Shard(0)),
        (5, True, Shard(0)),
        (7, False, Replicate()),
    ]:
        case = random_case(vocabulary=vocabulary, std=2, dtype=torch.float64, frozen=frozen, device=device())
        weights, uses = _uses(case)
        head = [_distribute(tensor, mesh, placement) for tensor in (case.weight, case.bias)]
        for name, use in uses.items():
            warnings.filterwarnings("ignore" if name == "built" else "error", "grpo_ops")
            actual = use(grpo_ops.defer_logits(case.hidden, *head, softcap=5.0, options=options), fused)
            expected = use(dense_logits(*case.head, softcap=5.0), dense_scores)
            gradients = torch.autograd.grad((actual * weights).sum(), [case.hidden, *([] if frozen else head)])
            ours, theirs = [actual, *map(whole, gradients)], [expected, *case.gradients((expected * weights).sum())]
            assert all(torch.allclose(a, b, atol=1e-10) for a, b in zip(ours, theirs, strict=True)), (vocabulary, name)


@on_ranks(2)
def test_clipped_rows_are_skipped_in_step():
    mesh, case = _mesh(), random_case(4, 12, std=2, dtype=torch.float64, device=device())
    case.advantages[1] = 0
    head = [_distribute(tensor, mesh, Shard(0)) for tensor in (case.weight, case.bias)]
    keywords = dict(mask=case.mask, old_logprobs=case.logprobs_near(0.5))
    for config in (LossConfig(), LossConfig(importance_sampling_level="sequence"), LossConfig(entropy_coef=0.1)):
        hidden = _distribute(case.hidden, mesh, Replicate())
        logits = grpo_ops.defer_logits(hidden, *head, options=KernelOptions(row_tile=7))
        actual = grpo_ops.grpo_loss(logits, case.tokens, case.advantages, config=config, **keywords).loss
        logprobs, entropy = dense_scores(dense_logits(*case.head), case.tokens, mask=case.mask)
        expected = grpo_ops.loss_from_logprobs(
            logprobs, case.advantages, entropy=entropy, config=config, **keywords
        ).loss
        assert_near(list(map(whole, torch.autograd.grad(actual, [hidden, *head]))), case.gradients(expected), 1e-10)


@on_ranks(2)
def test_split_logits_under_torch_compile():
    case = random_case(bias=False, device=device())
    weight = _distribute(case.weight, _mesh(), Shard(0))

    @torch.compile(backend="eager")
    def score(hidden, weight):
        return grpo_ops.selective_log_softmax(grpo_ops.defer_logits(hidden, weight, scale=2.0), case.tokens)

    actual, expected = score(case.hidden, weight), dense_scores(dense_logits(*case.head, scale=2.0), case.tokens)[0]
    gradients = map(whole, torch.autograd.grad(actual.sum(), [case.hidden, weight]))
    assert_near([actual, *gradients], [expected, *case.gradients(expected.sum())], 1e-5)


@on_ranks(2)
def test_traffic_does_not_grow_with_the_vocabulary():
    small, large = (measure(_mesh(), 64, 16, vocabulary, fused=True) for vocabulary in (101, 4001))
    assert 4 * 16 <= small == large <= 4 * 16 + 32
    assert measure(_mesh(), 64, 16, 4001, fused=False) > 4 * 4001  # so the count sees logits where they do travel


@on_ranks(2)
def test_an_adapter_on_the_head_sends_no_logits():
    def bytes_per_token(vocabulary):
        model = build(lora=["lm_head"], vocabulary=vocabulary)
        trainer, totals = Trainer(_parallelize(grpo_ops.compile(model), _mesh()), 0, 1), []
        for batch in (batch_of(0), batch_of(0).part(0, 2)):
            with counting_traffic() as traffic:
                trainer.train(batch)
            totals.append(sum(traffic))
        return totals[0] - totals[1]  # the adapter's gradient travels once, however many tokens there are

    assert bytes_per_token(212) == bytes_per_token(2120) > 0


@on_ranks(2)
def test_layouts_that_cannot_be_served_are_named():
    mesh, batch = _mesh(), batch_of(0)
    for style, message in [
        (ColwiseParallel(), r"own slice of the vocabulary.*output_layouts=Replicate\(\)"),
        (ColwiseParallel(output_layouts=Shard(1)), r"output is placed as \(Shard\(dim=1\),\)"),
        (RowwiseParallel(input_layouts=Replicate()), r"weight is a DTensor placed as \(Shard\(dim=1\),\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            _parallelize(grpo_ops.compile(build()), mesh, style)(input_ids=batch.ids)
    model = _parallelize(grpo_ops.compile(build()), mesh)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(ValueError, match=r"DTensor of Tensor in torch\.int8"):
        model(input_ids=batch.ids)
    case = random_case(device=device())
    weight = _distribute(case.weight, mesh, Shard(0))
    with pytest.raises(ValueError, match="bias is an ordinary tensor"):
        grpo_ops.defer_logits(case.hidden, weight, case.bias)
    with pytest.raises(TypeError, match="weight is an ordinary tensor"):
        grpo_ops.defer_logits(_distribute(case.hidden, mesh, Replicate()), case.weight)
    lopsided = case.weight.detach().split([1, 100])[dist.get_rank()]
    with pytest.raises(ValueError, match="rows of the head's weight"):
        grpo_ops.defer_logits(
            case.hidden, DTensor.from_local(lopsided, mesh, [Shard(0)], shape=(101, 32), stride=(32, 1))
        )


@on_ranks(2)
def test_logits_kept_across_a_step_are_refused():
    trainer, batch = Trainer(_parallelize(grpo_ops.compile(build()), _mesh()), 0, 1), batch_of(0)
    old = trainer.logits(batch)
    trainer.train(batch)
    with pytest.raises(RuntimeError, match="stale"):
        fused_loss(old, batch, 1)


@on_ranks(2)
def test_ranks_that_disagree_about_the_batch_all_raise():
    case, odd = random_case(device=device()), dist.get_rank() == 1
    for frozen in (False, True):
        weight = _distribute(case.weight, _mesh(), Shard(0)).requires_grad_(not frozen)
        for changes, message in [
            (dict(tokens=case.tokens.flip(1)), "differ in their tokens"),
            (dict(mask=case.mask.flip(1)), "differ in their .*mask"),
            (dict(advantages=case.advantages * 0), "differ in their rows with a gradient"),
        ]:
            own = case.but(**changes) if odd else case
            with pytest.raises(ValueError, match=message):
                grpo_ops.grpo_loss(grpo_ops.defer_logits(own.hidden, weight), own.tokens, own.advantages, mask=own.mask)
    padded = case.tokens.masked_fill(~case.mask, -100 * dist.get_rank())  # what the mask hides may differ
    logprobs = grpo_ops.selective_log_softmax(grpo_ops.defer_logits(case.hidden, weight), padded, mask=case.mask)
    assert_near(logprobs, dense_scores(dense_logits(case.hidden, case.weight), case.tokens, mask=case.mask)[0], 1e-5)


@needs_triton
@pytest.mark.parametrize("situation", ["other favourites", "one rank's kernel is wrong"])
@on_ranks(2)
def test_ranks_take_the_same_route(situation):
    def check_route(route, *_):
        assert situation == "other favourites" or (dist.get_rank(), route.name) != (1, "triton_gemm")

    # Alone, rank 0 would take the Triton product. Rank 1 is the slower, and faster without it.
    times = {"triton_gemm": (1.0, 9.0 if situation == "other favourites" else 1.0), "triton_rows": (2.0, 3.0)}
    race.is_worthwhile, race.check_like, first_use.check_route = lambda *_: True, lambda *_: None, check_route
    race.time_routes = lambda routes, *_: {route: times[route.name][dist.get_rank()] for route in routes}
    choice._prefers_triton = lambda *_: True
    case, mesh = random_case(dtype=torch.bfloat16, bias=False, frozen=True, device=device()), _mesh()
    logits = grpo_ops.defer_logits(case.hidden, distribute_tensor(case.weight, mesh, [Shard(0)]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = grpo_ops.selective_log_softmax(logits, case.tokens)
    assert_near(found, dense_scores(dense_logits(*case.double().head), case.tokens)[0], 1e-6)
    assert [decision.route.name for decision in choice._decisions.values()] == ["triton_rows"]
    assert sum("'triton_rows' runs" in str(warning.message) for warning in caught) == (situation != "other favourites")


def _score_a_bad_id():
    case = random_case(device=device())
    case.tokens[0, 0] = 5000 if dist.get_rank() == 1 else 5
    logits = grpo_ops.defer_logits(case.hidden, _distribute(case.weight, _mesh(), Shard(0)))
    grpo_ops.selective_log_softmax(logits, case.tokens)


def test_an_invalid_id_on_one_rank_ends_every_rank():
    failures = launch(2, _score_a_bad_id, grace=30)
    assert "IndexError: tokens holds the unmasked token id 5000" in failures[1]
    assert "differ in their tokens" in failures[0]
