"""verl's unedited worker and engine on two ranks, without the flag and with it."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import multiprocessing.forkserver
import warnings
from unittest import mock

from tests.verl import workers

# isort: split
import pytest
import torch
import torch.distributed as dist
import verl
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.testing import assert_close
from verl.trainer.ppo import core_algos
from verl.utils.metric import reduce_metrics
from verl.workers.engine import EngineRegistry, FSDPEngine
from verl.workers.utils.losses import ppo_loss

from grpo_ops.distributed.data_parallel import Ranks
from tests.distributed.ranks import on_ranks
from tests.observe import cpu_work
from tests.offline import tokenizer
from tests.tiny_models import IMAGE_TOKEN, build

DYNAMIC = {
    "actor.use_dynamic_bsz": True,
    "actor.ppo_micro_batch_size_per_gpu": None,
    "actor.ppo_max_token_len_per_gpu": 70,
}
KL_AND_ENTROPY = {"actor.use_kl_loss": True, "actor.kl_loss_coef": 0.1, "actor.entropy_coeff": 0.05}
AGGREGATIONS = "token-mean token-sum seq-mean-token-sum seq-mean-token-mean seq-mean-token-sum-norm".split()


@pytest.fixture(scope="module", autouse=True)
def _ranks_start_with_verl_imported():
    multiprocessing.forkserver.set_forkserver_preload([__name__])
    multiprocessing.forkserver.ensure_running()


def pair_of(path, settings=None):
    return [workers.worker_of(path, settings or {}, flag=flag) for flag in (False, True)]


def with_known_logprobs(worker, samples, **settings):
    """Old and reference log-probs far enough from the policy's that tokens are clipped."""
    generator = torch.Generator().manual_seed(dist.get_rank())

    def near(values):
        return values + 0.3 * torch.randn(values.shape, generator=generator)

    return [
        each | {"old_log_probs": near(own), "ref_log_prob": near(own), "rollout_is_weights": near(0 * own).exp()}
        for each, own in zip(samples, workers.scores_of(worker, samples, **settings)["log_probs"], strict=True)
    ]


@contextlib.contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if "grpo_ops" in str(each.message)]


def assert_same_update(pair, samples, tolerance=1e-4, **settings):
    """Compares the update and all of verl's metrics, and returns our two counts of tokens, if a plan ran."""
    found = []
    for worker in pair:
        torch.manual_seed(0)  # Clip-Cov draws its tokens
        changes, metrics = workers.undone_update(worker, samples, **settings)
        metrics = reduce_metrics(metrics)
        found.append(
            (changes, {name: float(metrics[name]) for name in metrics if not name.startswith(("perf", "mfu"))})
        )
    (expected, own_metrics), (changes, metrics) = found
    counts = [metrics.pop(f"sharing/{name}_tokens", None) for name in ("trunk", "batch")]
    assert (changes - expected).norm() <= tolerance * expected.norm()
    assert_close(metrics, own_metrics, rtol=tolerance, atol=tolerance / 10)
    return counts


def assert_same_step(pair, samples, tolerance=1e-4, **settings):
    expected, scores = (workers.scores_of(worker, samples, **settings) for worker in pair)
    assert_close(scores, expected, rtol=0, atol=tolerance)
    samples = with_known_logprobs(pair[0], samples, **settings)
    return assert_same_update(pair, samples, tolerance, **{"calculate_entropy": True} | settings)


def set_loss(pair, mode, **fields):
    for worker in pair:
        config = worker.loss_fn.keywords["config"]
        loss = dataclasses.replace(
            config.policy_loss, loss_mode=mode, dro_beta=0.5, kl_cov_ratio=0.3, clip_cov_ratio=0.3
        )
        loss = dataclasses.replace(loss, clip_cov_lb=0.0)
        worker.set_loss_fn(functools.partial(ppo_loss, config=dataclasses.replace(config, policy_loss=loss, **fields)))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        KL_AND_ENTROPY | DYNAMIC,
        {"model.use_remove_padding": False, "actor.ppo_micro_batch_size_per_gpu": 2},
        {"model.lora_rank": 4, "model.enable_gradient_checkpointing": False},
        {"+model.override_config.tie_word_embeddings": False},
        {"actor.strategy": "fsdp"} | KL_AND_ENTROPY,
        {"actor.strategy": "fsdp", "model.lora_rank": 4} | DYNAMIC,
    ],
    ids=["packed", "dynamic", "padded", "lora", "untied", "fsdp1", "fsdp1-lora"],
)
@on_ranks(2)
def test_same_scores_update_and_metrics(path, settings):
    pair, samples = pair_of(path, settings), workers.samples_of(groups=3, zero_groups=1, has_tools=True)
    samples[5]["response_mask"] *= 0  # as verl pads a batch
    with our_warnings() as messages:
        for padded in (False, True):  # verl's two trainers
            run, held = assert_same_step(pair, workers.dealt(samples), padded=padded)
            assert held == sum(len(each["prompts"]) + len(each["responses"]) for each in samples)
            assert run < 0.7 * held
    assert messages == []


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@on_ranks(2)
def test_every_objective_gives_verl_s_update(path, aggregation):
    pair = pair_of(path, DYNAMIC)
    samples = with_known_logprobs(pair[0], workers.dealt(workers.samples_of(zero_groups=1, has_tools=True)))
    assert len(core_algos.POLICY_LOSS_REGISTRY) == 12
    for mode in core_algos.POLICY_LOSS_REGISTRY:
        set_loss(pair, mode, loss_agg_mode=aggregation)
        assert None not in assert_same_update(pair, samples), mode


@on_ranks(2)
def test_other_terms_and_a_user_s_own_objective(path):
    pair = pair_of(path, DYNAMIC)
    samples = with_known_logprobs(pair[0], workers.dealt(workers.samples_of(zero_groups=1)))

    def of_the_whole_micro_batch(log_prob, response_mask, **others):
        return log_prob[response_mask].var() / 2, {}

    core_algos.register_policy_loss("vanilla")(of_the_whole_micro_batch)
    terms = [dict(entropy_coeff=0.1), dict(use_kl_loss=True, kl_loss_coef=0.1)]
    terms.append(dict(loss_agg_mode="seq-mean-token-sum-norm", loss_scale_factor=9))
    for mode, fields in itertools.product(["vanilla", "gspo", "geo_mean"], terms):
        set_loss(pair, mode, **fields)
        assert None not in assert_same_update(pair, samples, calculate_entropy=True), (mode, fields)


@pytest.mark.parametrize(("zero_groups", "lead"), [(0, 3.5), (2, 5)])
@on_ranks(2)
def test_products_on_the_slower_rank(path, zero_groups, lead):
    pair = pair_of(path)
    samples = workers.dealt(workers.samples_of(4, 8, prompt=192, responses=(8, 32), zero_groups=zero_groups))
    assert_same_step(pair, samples)
    samples, products = with_known_logprobs(pair[0], samples), []
    for worker in pair:
        with cpu_work() as work:
            workers.scores_of(worker, samples)
            workers.update(worker, samples)
        products.append(max(Ranks(dist.group.WORLD).gather(work.multiplications)))
    print(f"verl takes {products[0] / products[1]:.2f} times our products")
    assert products[0] >= lead * products[1]


@on_ranks(2)
def test_the_reference_of_an_adapter_and_a_temperature_for_each_row(path):
    pair, samples = pair_of(path, {"model.lora_rank": 4}), workers.dealt(workers.samples_of())
    reference = workers.scores_of(pair[0], samples)
    for worker in pair:
        workers.update(worker, with_known_logprobs(worker, samples))
    assert_close(workers.scores_of(pair[1], samples, no_lora_adapter=True), reference, rtol=0, atol=1e-5)
    assert not torch.allclose(workers.scores_of(pair[1], samples)["log_probs"][0], reference["log_probs"][0], atol=1e-3)
    assert None not in assert_same_step(pair, samples, temperature=torch.linspace(0.5, 1.5, len(samples)))


@pytest.mark.parametrize(("strategy", "dtype"), [("fsdp", "bf16"), ("fsdp2", "bf16"), ("fsdp2", "fp16")])
@on_ranks(2)
def test_half_precision_is_as_near_to_fp32_as_verl_s(path, strategy, dtype):
    settings, samples = {"actor.strategy": strategy}, workers.dealt(workers.samples_of(groups=4))
    exact = workers.worker_of(path, settings, flag=False)
    samples = with_known_logprobs(exact, samples)
    pair = pair_of(path, settings | {"+actor.fsdp_config.mixed_precision": f"{{param_dtype:{dtype}}}"})
    for worker in [exact, *pair]:
        set_loss([worker], "gpg")  # rounding would move tokens across a clip
        if dtype == "fp16" and worker is not exact:  # verl's own is for a GPU, and turns itself off here
            worker.actor.engine.scaler = ShardedGradScaler("cpu", init_scale=256)
    expected = workers.undone_update(exact, samples)[0]
    own_error, error = ((workers.undone_update(worker, samples)[0] - expected).norm() for worker in pair)
    assert 1e-5 * expected.norm() < error < 1.5 * own_error < 0.1 * expected.norm()


@on_ranks(2)
def test_a_step_with_nothing_to_learn_and_a_rank_with_nothing_to_score(path):
    pair, samples = pair_of(path), workers.dealt(workers.samples_of(zero_groups=2))
    assert None not in assert_same_step(pair, samples)
    samples = workers.dealt(workers.samples_of())
    samples = [each | {"response_mask": each["response_mask"] * dist.get_rank()} for each in samples]
    assert None not in assert_same_step(pair, samples)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
@on_ranks(2)
def test_momentum_and_decay_go_on_in_a_step_with_nothing_to_learn(path, strategy):
    """AdamW skips a parameter whose gradient is None, and moves one whose gradient is zero."""
    settings = {"actor.optim.optimizer": "AdamW", "actor.optim.lr": 1e-3, "actor.optim.weight_decay": 1.0}
    pair = pair_of(path, settings | {"actor.strategy": strategy, "+model.override_config.tie_word_embeddings": False})
    samples = with_known_logprobs(pair[0], workers.dealt(workers.samples_of()))
    for worker in pair:
        workers.undone_update(worker, samples)
    samples = [each | {"advantages": 0 * each["advantages"]} for each in samples]
    assert None not in assert_same_update(pair, samples, tolerance=1e-3)


@on_ranks(2)
def test_both_passes_of_an_objective_draw_the_same_dropout(path):
    worker = workers.worker_of(path, DYNAMIC | {"+model.override_config.attention_dropout": 0.5}, flag=True)
    samples = with_known_logprobs(worker, workers.dealt(workers.samples_of()))

    def one_pass_or_two(mode):
        set_loss([worker], mode)
        torch.manual_seed(0)
        return workers.undone_update(worker, samples)[0]

    @core_algos.register_policy_loss("unknown")
    def unknown(**arguments):
        torch.rand(1)
        return core_algos.compute_policy_loss_vanilla(**arguments)

    assert_close(one_pass_or_two("unknown"), one_pass_or_two("vanilla"))


@pytest.fixture
def vlm(request, tmp_path):
    model, _ = build(f"vlm:{request.param}")
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    return request.param, str(tmp_path)


@pytest.mark.parametrize(
    ("vlm", "settings"),
    [("qwen2_vl", {}), ("qwen3_vl", {}), ("llava", {}), ("llava", {"actor.strategy": "fsdp", "model.lora_rank": 4})],
    indirect=["vlm"],
)
@on_ranks(2)
def test_images(vlm, settings):
    (family, path), samples = vlm, workers.samples_of(groups=3)
    for at, sample in enumerate(samples):
        images, generator = at // 4, torch.Generator().manual_seed(at // 4)
        images = images if family == "qwen3_vl" else 1 + images % 2  # so one of its groups is text alone
        sample["prompts"] = sample["prompts"].clone()
        sample["prompts"][2 : 2 + 4 * images] = IMAGE_TOKEN
        inputs = {"pixel_values": torch.randn(images, 3, 16, 16, generator=generator)}
        if family != "llava":
            inputs = {"pixel_values": torch.randn(16 * images, 96, generator=generator)}
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * images)
            inputs["images_seqlens"] = torch.tensor([16] * images)
            positions = torch.arange(len(sample["prompts"]) + len(sample["responses"]))
            sample["position_ids"] = torch.stack([positions, positions, positions // 2, positions // 3])
        sample["multi_modal_inputs"] = inputs if images else {}
    # verl's packed attention for Qwen2-VL needs flash-attn.
    settings |= {"model.use_remove_padding": family != "qwen2_vl", "actor.ppo_micro_batch_size_per_gpu": 3}
    with our_warnings() as messages:
        run, held = assert_same_step(pair_of(path, settings), workers.dealt(samples))
    if family == "qwen2_vl":  # verl's patch of it fails without an image, and our probe has none
        assert any("verl's own code runs" in each for each in messages)
        assert run is None
    else:
        assert run < 0.8 * held


def assert_verl_s_own_code_runs(pair, samples, why, **settings):
    with our_warnings() as messages:
        for _ in range(2):
            assert assert_same_step(pair, samples, tolerance=0, **settings) == [None, None]
    assert len(messages) == 1
    assert why in messages[0]


@on_ranks(2)
def test_fused_kernels_run_verl_s_own_code(path):
    pair = pair_of(path, {"model.use_fused_kernels": True})
    assert_verl_s_own_code_runs(pair, workers.dealt(workers.samples_of()), "use_fused_kernels")


@pytest.mark.parametrize(
    ("setting", "value", "why"),
    [
        ("actor.fsdp_config.ulysses_sequence_parallel_size", 2, "ulysses_sequence_parallel_size"),
        ("model.enable_activation_offload", True, "enable_activation_offload"),
        ("actor.fsdp_config.qat.enable", True, "qat"),
    ],
)
@on_ranks(2)
def test_settings_for_a_gpu_hand_the_batch_to_verl(path, setting, value, why):
    with (
        mock.patch("verl.workers.engine.fsdp.transformer_impl.enable_activation_offloading"),
        mock.patch.object(FSDPEngine, "_apply_qat", side_effect=lambda module: module),
    ):
        engine = workers.worker_of(path, {setting: value}, flag=True).actor.engine
    data = workers.batch_of(workers.samples_of())
    with our_warnings() as messages, mock.patch.object(FSDPEngine, "forward_backward_batch") as own_code:
        assert engine.infer_batch(data) is own_code.return_value
    assert [why in each for each in messages] == [True]


@on_ranks(2)
def test_batches_and_models_that_run_verl_s_own_code(path):
    pair, samples = pair_of(path), workers.dealt(workers.samples_of())
    assert_verl_s_own_code_runs(pair, samples, "calculate_sum_pi_squared", calculate_sum_pi_squared=True)
    odd = {"multi_modal_inputs": {"mm_token_type_ids": torch.zeros(1, 3)} if dist.get_rank() else {}}
    assert_verl_s_own_code_runs(pair, [each | odd for each in samples], "mm_token_type_ids")
    spaced = [{"position_ids": 2 * torch.arange(len(each["prompts"]) + len(each["responses"]))} for each in samples]
    assert_verl_s_own_code_runs(pair, [*map(dict.__or__, samples, spaced)], "position_ids")

    for worker in pair:
        worker.actor.engine.module.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_verl_s_own_code_runs(pair, samples, "the model shares no prefixes")


@on_ranks(2)
def test_losses_that_run_verl_s_own_code(path):
    pair = pair_of(path)
    samples = with_known_logprobs(pair[0], workers.dealt(workers.samples_of(groups=4, size=1)))
    with our_warnings() as messages:
        set_loss(pair, "kl_cov")
        assert assert_same_update(pair, samples, tolerance=0) == [None, None]
        for worker in pair:
            worker.set_loss_fn(lambda model_output, **others: (model_output["log_probs"].values().mean(), {}))
        assert assert_same_update(pair, samples, tolerance=0) == [None, None]
    assert ["share too little" in messages[0], "not verl's ppo_loss" in messages[1], len(messages)] == [True, True, 2]


@on_ranks(2)
def test_an_empty_prompt_on_one_rank_raises_on_both(path):
    worker, samples = workers.worker_of(path, {}, flag=True), workers.samples_of(prompt=dist.get_rank())
    with pytest.raises(ValueError, match="prompts is empty in row 0"):
        workers.scores_of(worker, samples)


@on_ranks(2)
def test_checkpoints_and_synced_weights_are_verl_s(path, tmp_path):
    (stock, ours), samples = pair_of(path), workers.dealt(workers.samples_of())
    workers.update(ours, with_known_logprobs(ours, samples))
    ours.save_checkpoint(str(tmp_path))
    weights = dict(ours.actor.engine.get_per_tensor_param()[0])
    assert not torch.equal(
        weights["lm_head.weight"], dict(stock.actor.engine.get_per_tensor_param()[0])["lm_head.weight"]
    )
    stock.load_checkpoint(str(tmp_path))
    assert_close(dict(stock.actor.engine.get_per_tensor_param()[0]), weights, rtol=0, atol=0)


@on_ranks(1)
def test_the_critic_and_other_engines_stay_verl_s():
    critic, turbo = (
        EngineRegistry.get_engine_cls(*key) for key in [("value_model", "fsdp"), ("language_model", "fsdp_turbo")]
    )
    importlib.import_module("grpo_ops.integrations.verl")
    assert EngineRegistry.get_engine_cls("value_model", "fsdp") is critic
    kind = EngineRegistry.get_engine_cls("language_model", "fsdp_turbo")
    with our_warnings() as messages, mock.patch.object(turbo, "initialize") as initialize:
        object.__new__(kind).initialize()
    assert (initialize.call_count, kind.forward_backward_batch) == (1, turbo.forward_backward_batch)
    assert ["FSDPTurboEngineWithLMHead" in each for each in messages] == [True]


@on_ranks(1)
def test_another_release_keeps_its_engine():
    stock = EngineRegistry.get_engine_cls("language_model", "fsdp2")
    with our_warnings() as messages, mock.patch.object(verl, "__version__", "0.9.2"):
        importlib.import_module("grpo_ops.integrations.verl")
    assert EngineRegistry.get_engine_cls("language_model", "fsdp2") is stock
    assert ["verl 0.9.2 is installed" in each for each in messages] == [True]


@on_ranks(1)
def test_another_plug_in_keeps_its_engine():
    other = EngineRegistry.register("language_model", "fsdp", "cpu", "any")(type("Other", (FSDPEngine,), {}))
    with our_warnings() as messages:
        importlib.import_module("grpo_ops.integrations.verl")
    assert EngineRegistry.get_engine_cls("language_model", "fsdp") is other
    assert ["Other runs in place of our engine" in each for each in messages] == [True]
