"""Pretrained models from the Hugging Face Hub, against their own uncompiled numbers."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

import grpo_ops
from grpo_ops.cli import demo
from grpo_ops.cli.demo import Task
from grpo_ops.sharing.running import listening
from tests.oracles import relative_error
from tests.routes import DEVICE, every_triton_route
from tests.support import dense_logprobs, score

pytestmark = pytest.mark.slow

TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"


def load(auto, name, **settings):
    try:
        return auto.from_pretrained(name, **settings)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def check(model, inputs):
    expected = score(model, inputs, deferred=False)
    actual = score(grpo_ops.compile(model, strict=True), inputs, deferred=True)
    assert (actual[0] - expected[0]).abs().max() < 1e-4
    assert relative_error(actual[1], expected[1]) < 1e-3


def test_smollm2():
    tokenizer, model = (
        load(transformers.AutoTokenizer, TEXT),
        load(transformers.AutoModelForCausalLM, TEXT, dtype="float32"),
    )
    texts = ["The capital of France is Paris, and that of Italy is Rome.", "One, two, three, four, five, six, seven."]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    expected = model.generate(**inputs, max_new_tokens=3, do_sample=False)
    check(model, inputs)
    assert torch.equal(model.generate(**inputs, max_new_tokens=3, do_sample=False), expected)


@every_triton_route
def test_a_shared_step_on_a_triton_route_gives_the_plain_model_s_gradient(route):
    load(transformers.AutoConfig, TEXT)
    model, tokenizer = demo.load(TEXT, DEVICE, torch.float32)
    task = Task("Ben is a baker and lives in Oslo.", "baker", "Oslo")
    rollout = demo.roll_out(model, tokenizer, [task], demo.GROUP_SIZE)
    rollout.rewards.copy_(torch.arange(demo.GROUP_SIZE) % 3)  # an untrained model may earn nothing at all
    tokens, mask, gradients = rollout.completion_ids, rollout.completion_mask, []

    def note():
        gradients.append({key: value.grad for key, value in model.named_parameters() if value.requires_grad})

    logits = model(input_ids=torch.cat([rollout.prompt_ids, tokens], 1), logits_to_keep=tokens.shape[1] + 1).logits
    advantages = (rollout.rewards - rollout.rewards.mean()) / (rollout.rewards.std() + 1e-4)
    (-(dense_logprobs(logits[:, :-1], tokens) * advantages[:, None])[mask].mean()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    note()
    model.zero_grad()

    grpo_ops.compile(model, strict=True, options=grpo_ops.KernelOptions(route=route))
    with listening() as outcomes:
        demo.train_step(model, SimpleNamespace(step=note, zero_grad=model.zero_grad), rollout)
    assert [(each.form, each.why_boxes) for each in outcomes] == [("packed", None)]
    print(f"{route}: {(error := relative_error(gradients[1], gradients[0])):.1e}")
    assert 0 < error < 1e-3


def test_smolvlm_on_an_image():
    processor = load(transformers.AutoProcessor, VISION, do_image_splitting=False)
    model = load(transformers.AutoModelForImageTextToText, VISION, dtype="float32")
    model.model.vision_model.requires_grad_(False)  # its backward pass would take most of the time
    image = Image.radial_gradient("L").convert("RGB")
    check(
        model,
        dict(processor(text="User:<image>What is this?\nAssistant: A blur.", images=[image], return_tensors="pt")),
    )
