"""Settings and inputs with which transformers' and PEFT's own code treats a shared token otherwise."""

import copy
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import grpo_ops
from grpo_ops._measure import peak_allocated
from grpo_ops.sharing import audit
from grpo_ops.sharing.running import listening
from tests import tiny_models
from tests.sharing import test_own_batches as own
from tests.sharing.groups import assert_same_step, build, form_taken, grouped_rows, rows_with_images, step, trusted
from tests.sharing.test_forms import with_lora
from tests.step.alone import Rows, logprobs_together

pytestmark = pytest.mark.filterwarnings("ignore:grpo_ops. this")


@pytest.fixture
def without_audit(monkeypatch):
    monkeypatch.setattr(audit, "is_due", lambda *_: False)


@pytest.mark.parametrize("how", ["config", "argument"])
def test_attention_that_stops_being_causal_after_the_first_call(how, without_audit):
    model = build("llama", initializer_range=0.1)[0]
    assert form_taken(model).form == "packed"
    if how == "config":
        model.config.is_causal = False
    assert form_taken(model, **{"is_causal": False} if how == "argument" else {}).form == "plain"


@pytest.mark.parametrize(("option", "value"), [("scale_grad_by_freq", True), ("max_norm", 0.05)])
def test_an_embedding_that_depends_on_its_tokens(option, value):
    model = build("llama")[0]
    assert form_taken(model).form == "packed"
    setattr(model.model.embed_tokens, option, value)
    plain, batch = grpo_ops.compile(copy.deepcopy(model), share_prefixes=False), grouped_rows().batch()
    assert_same_step(ours := step(model, batch), step(plain, batch))
    assert option in ours[2].why
    assert torch.equal(model.model.embed_tokens.weight, plain.model.embed_tokens.weight)


def test_dropout_in_the_vision_tower_alone():
    """With B at zero, equal images get equal embeddings, and still each row's own gradient."""
    model, inputs = build("vlm:llava")
    model = with_lora(model, target_modules=r".*vision_tower.*q_proj", lora_dropout=0.5, init_lora_weights=True)
    assert "draws random numbers" in form_taken(model.train(), rows_with_images(inputs)).why
    assert form_taken(model.eval(), rows_with_images(inputs)).form == "token-wise"


def test_equal_videos_at_other_frame_rates(without_audit):
    model, inputs = tiny_models.build("vlm:qwen2_5_vl")
    config, image = model.config, inputs["input_ids"][0] == model.config.image_token_id
    first, count = int(image.nonzero()[0]), int(image.sum())
    video = torch.full((2 * count,), config.video_token_id)
    prompt = torch.cat([inputs["input_ids"][0, :first], video, inputs["input_ids"][0, first + count :]])
    rows = Rows([prompt] * 4, list(torch.randint(10, 150, (4, 3))))
    for seconds in (1.0, 9.0, 1.0, 9.0):
        grid = inputs["image_grid_thw"][:1] * torch.tensor([2, 1, 1])
        pixels = {"pixel_values_videos": inputs["pixel_values"], "video_grid_thw": grid}
        rows.inputs.append(pixels | {"second_per_grid_ts": torch.tensor([seconds])})
        rows.per_token.append({"mm_token_type_ids": 2 * (prompt == config.video_token_id)})
    outcome = form_taken(model, rows)
    assert (outcome.form, outcome.distinct) == ("token-wise", 2 * len(prompt) + 4 * 3)


def with_long_rope(kind):
    settings = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 24}
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0} | (settings if kind == "longrope" else {})
    limit = 96 if kind == "longrope" else 24
    return build("llama", rope_parameters=rope, max_position_embeddings=limit, initializer_range=0.2)[0]


def padded_beyond_its_rows(with_positions=False):
    inputs = own.padded()
    inputs |= {name: torch.nn.functional.pad(inputs[name], (0, 20)) for name in ("input_ids", "attention_mask")}
    return inputs | ({"position_ids": torch.arange(39)[None]} if with_positions else {})


@pytest.mark.parametrize("with_positions", [False, True])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_batch_whose_width_alone_crosses_rope_s_threshold(kind, with_positions, without_audit):
    inputs = padded_beyond_its_rows(with_positions)
    ours, theirs = own.step(trusted(with_long_rope(kind)), inputs), own.step(with_long_rope(kind), inputs)
    assert_same_step(ours, theirs)
    assert ours[2][0].form == "packed"
    assert (own.step(with_long_rope(kind), own.padded())[0] - theirs[0]).abs().max() > 0.1


def test_layers_that_are_dropped_at_random():
    assert form_taken(build("opt", layerdrop=0.5, dropout=0.0, num_hidden_layers=6)[0].train()).form == "packed"


@pytest.mark.parametrize("at_call", [1, 5, 9])
def test_a_lack_of_memory_is_no_verdict(at_call):
    class Failing(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function is torch.nn.functional.embedding and args[1] is model.model.embed_tokens.weight
            if self.calls == at_call:
                self.calls += 1
                torch.empty(2**60, dtype=torch.uint8)
            return function(*args, **kwargs or {})

    model = trusted(build("llama")[0])
    with Failing(), pytest.raises(RuntimeError, match="memory"):
        step(model, grouped_rows().batch())
    assert form_taken(model).form == "packed"


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_threads_whose_first_calls_interleave(model_type):
    def work(seed):
        barrier.wait()
        with torch.no_grad():
            return [logprobs_together(model, grouped_rows(seed, scale).batch()) for scale in (1, 2, 3)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(3):
            model, barrier = build(model_type)[0], threading.Barrier(3)
            with ThreadPoolExecutor(3) as pool:
                results = list(pool.map(work, range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert form_taken(model).form != "plain"
    grpo_ops.compile(model, share_prefixes=False)
    barrier = threading.Barrier(1)
    torch.testing.assert_close(results, [work(seed) for seed in range(3)], rtol=0, atol=2e-5)


@pytest.mark.parametrize(("prompt", "completions", "size"), [(2200, [2000, 1500], 64), (170, [2000] * 8, 256)])
def test_without_gradients_long_rows_take_no_more_memory(prompt, completions, size):
    model = build("llama", hidden_size=size, intermediate_size=2 * size, max_position_embeddings=8192)[0]
    first = torch.randint(150, (prompt,))
    batch = Rows([first] * len(completions), [torch.randint(150, (each,)) for each in completions]).batch()
    peaks = []
    for share in (None, False):
        call = functools.partial(grpo_ops.completion_forward, grpo_ops.compile(model, share_prefixes=share), **batch)
        with torch.no_grad(), listening() as outcomes:
            peaks.append((peak_allocated(call, torch.device("cpu")), outcomes[0].form))
    assert [form for _, form in peaks] == ["packed", "plain"]
    assert peaks[0][0] <= peaks[1][0]


PEFT_SETTINGS = {
    "ADALORA": dict(total_step=10),
    "ADAPTION_PROMPT": dict(adapter_len=4, adapter_layers=2, target_modules=None, task_type="CAUSAL_LM"),
    "BOFT": dict(boft_block_size=4),
    "C3A": dict(block_size=16),
    "FOURIERFT": dict(n_frequency=50),
    "IA3": dict(feedforward_modules=["up_proj"]),
    "LN_TUNING": dict(target_modules=["input_layernorm"]),
    "OFT": dict(oft_block_size=8),
    "ROAD": dict(group_size=16),
    "SHIRA": dict(r=4),
    "TRAINABLE_TOKENS": dict(token_indices=[14, 69], target_modules=["embed_tokens"]),
    "VBLORA": dict(vector_length=16, num_vectors=8),
    "WAVEFT": dict(n_frequency=50),
}
NEEDS_MORE_THAN_A_CONFIG = {"ADAMSS", "POLY", "SHADOW", "XLORA"}
PEFT_METHODS = {
    kind.name: config
    for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if not issubclass(config, peft.PromptLearningConfig) and kind.name not in NEEDS_MORE_THAN_A_CONFIG
}


@pytest.mark.slow
@pytest.mark.parametrize("method", PEFT_METHODS)
def test_peft_s_methods_share(method):
    config = PEFT_METHODS[method](**{"target_modules": ["q_proj", "up_proj"]} | PEFT_SETTINGS.get(method, {}))
    model = peft.get_peft_model(build("llama")[0], config).eval()
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.02 * torch.randn_like(parameter)
    assert form_taken(model).form == ("plain" if method == "LILY" else "packed")  # it averages over the batch
