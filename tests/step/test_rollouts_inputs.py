"""The arguments of `Rollouts`: images and other inputs stay with their rows, and bad ones are refused at once."""

import pytest
import torch

from grpo_ops import LossConfig, Rollouts
from tests.oracles import assert_near
from tests.sharing import groups
from tests.step.alone import assert_rollouts_as_if_alone
from tests.step.trees import groups_of, tiny_llama
from tests.tiny_models import IMAGE_TOKEN

pytestmark = pytest.mark.filterwarnings("ignore:grpo_ops. this")


@pytest.mark.parametrize("max_tokens", [1, 45])
@pytest.mark.parametrize("counts", [(1, 2, 1, 3), (0, 2, 0, 2)], ids=str)  # the last has as many images as rows
@pytest.mark.parametrize("name", ["vlm:llava", "vlm:qwen2_vl", "vlm:gemma3"])
def test_a_processor_s_images_are_cut_by_their_tokens(name, counts, max_tokens):
    model, inputs = groups.build(name)
    rows = groups.rows_with_images(inputs)
    for row, count in enumerate(counts):
        prompt = rows.prompts[row] = torch.tensor([20, *[IMAGE_TOKEN] * 4, 21] * count + [30, 31])
        rows.per_token[row] = dict.fromkeys(rows.per_token[row], (prompt == IMAGE_TOKEN).long())
        images = {key: torch.cat([each[:0], *[each] * count]) for key, each in rows.inputs[row].items()}
        rows.inputs[row] = images | {"pixel_values": torch.randn_like(images["pixel_values"])}
    batch = rows.batch()
    rows.inputs = [each if count else {} for each, count in zip(rows.inputs, counts, strict=True)]
    assert_rollouts_as_if_alone(model, rows, max_tokens, batch)


@pytest.mark.parametrize("max_tokens", [1, 8192])
@pytest.mark.parametrize("counts", [(1, 1, 0, 0), (2, 1, 1, 0), (1, 3, 2, 2)], ids=str)
def test_images_that_are_stacked_by_row_stay_there(counts, max_tokens):
    model, inputs = groups.build("vlm:idefics3")
    rows, pixels = groups.rows_with_images(inputs), torch.randn(4, max(counts), 3, 16, 16)
    for row, count in enumerate(counts):
        rows.prompts[row] = torch.tensor([20, *[IMAGE_TOKEN] * 4, 21] * count + [30, 31])
        pixels[row, count:] = 0
        rows.inputs[row] = {"pixel_values": pixels[row : row + 1]}
    batch = rows.batch()
    rows.inputs = [each if count else {} for each, count in zip(rows.inputs, counts, strict=True)]
    assert_rollouts_as_if_alone(model, rows, max_tokens, batch)


def test_numpy_arrays_are_tensors():
    model, tensors = tiny_llama(), [*map(torch.tensor, groups_of(1, 4, 9, 3)), torch.randn(4)]
    ours, expected = (
        Rollouts(prompts, tokens, mask=tokens > 9).grpo_backward(model, advantages).loss
        for prompts, tokens, advantages in ([each.numpy() for each in tensors], tensors)
    )
    assert ours == expected != 0


def test_positions_move_with_their_tokens():
    model, rows = groups.build("gpt2")[0], groups.grouped_rows()
    batch = rows.batch()
    positions = (batch["prompt_attention_mask"].cumsum(1) - 1).clamp(min=0)
    for row, (prompt, completion) in enumerate(zip(rows.prompts, rows.completions, strict=True)):
        rows.inputs.append({"position_ids": row % 3 + torch.arange(len(prompt) + len(completion))[None]})
    batch["position_ids"] = positions + torch.arange(len(positions))[:, None] % 3
    assert_rollouts_as_if_alone(model, rows, 40, batch)


def test_candidates_may_be_lists_of_unequal_length():
    model, rows = tiny_llama(), ([[5, 6]] * 2, [[7, 8], [9]])
    padded = torch.tensor([[[7, 3, 4], [8, -1, -1]], [[9, 2, -1], [-1, -1, -1]]])
    found = Rollouts(*rows, support=[[[7, 3, 4], [8]], [[9, 2]]]).logprobs(model)
    assert_near(found, Rollouts(*rows, support=padded).logprobs(model), 0)
    assert found[0, 1] == 0 > found[0, 0]


def test_tensors_from_inference_mode_train():
    model = tiny_llama()
    with torch.inference_mode():
        rollouts = Rollouts(*map(torch.tensor, groups_of(1, 4, 20, 3)), max_tokens=8)
        old, advantages = rollouts.logprobs(model), torch.randn(4)
    assert_near(rollouts.grpo_backward(model, advantages, old_logprobs=old).logprobs, old, 1e-12)
    assert model.lm_head.weight.grad.any()


PROMPTS, TOKENS = [[5, 6, 7], [5, 6]], [[8, 9], [10]]
IDS = dict(prompt_ids=torch.ones(2, 3, dtype=torch.long), completion_ids=torch.ones(2, 3, dtype=torch.long))
GAP = torch.tensor([[1, 1, 1], [1, 0, 1]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(prompt_ids=[5, 6]), TypeError, "prompt_ids is a list of int; expected a list for each row"),
        (dict(prompt_ids=["a", "b"]), TypeError, "prompt_ids is a list of str"),
        (dict(prompt_ids=[[5], []]), ValueError, "prompt_ids has no token in row 1"),
        (dict(prompt_ids=[[5.5], [1]]), TypeError, "prompt_ids has dtype torch.float32"),
        (dict(prompt_ids=torch.ones(2, dtype=torch.long)), ValueError, r"prompt_ids has shape \(2,\)"),
        (dict(prompt_ids=[[5], [-100]]), IndexError, "prompt_ids holds the token id -100"),
        (dict(completion_ids=[[5]]), ValueError, "completion_ids has 1 rows; expected 2"),
        (dict(completion_ids=[[5], [None]]), TypeError, "completion_ids holds something other than numbers"),
        (dict(completion_ids=[[5], [61]]), IndexError, r"token id 61; expected ids in \[0, 61\)"),
        (dict(IDS, completion_attention_mask=GAP), ValueError, "completion_attention_mask has a gap in row 1.*`mask`"),
        (dict(IDS, prompt_attention_mask=GAP), ValueError, "prompt_attention_mask has a gap in row 1.*`mask`"),
        (dict(IDS, prompt_attention_mask=GAP[:1]), ValueError, r"prompt_attention_mask has shape \(1, 3\)"),
        (dict(mask=[[1, 1], [1, 1]]), ValueError, "mask has 2 entries in row 1; expected 1"),
        (dict(mask=[[1, 2], [1]]), ValueError, "mask holds 2"),
        (dict(mask=torch.ones(2, 3)), ValueError, r"mask has shape \(2, 3\); expected \(2, 2\)"),
        (dict(temperature=0), ValueError, "temperature is 0"),
        (dict(temperature=[[1, -1], [1]]), ValueError, "temperature holds -1"),
        (dict(temperature=torch.ones((), requires_grad=True)), ValueError, "requires_grad=True"),
        (dict(support=torch.ones(2, 2, dtype=torch.long)), ValueError, "support has shape .* and then K"),
        (dict(support=[[[1], [2]], [[99]]]), IndexError, "support holds the token id 99"),
        (dict(max_tokens=0), ValueError, "max_tokens is 0"),
        (dict(max_tokens=1e3), TypeError, "max_tokens is a float"),
        (dict(group="world"), TypeError, "group is a str"),
        (dict(attention_mask=GAP), TypeError, "attention_mask is given"),
        (dict(loss_mask=GAP), TypeError, "loss_mask is no argument of Rollouts"),
        (dict(max_token=5), TypeError, "max_token is no argument of Rollouts"),
        (dict(pixel_values=torch.ones(3, 2)), ValueError, "pixel_values has shape .* a list with a tensor or None"),
        (dict(pixel_values=[None]), ValueError, "pixel_values is a list of 1; expected 2"),
    ],
)
def test_bad_rows_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Rollouts(**dict(prompt_ids=PROMPTS, completion_ids=TOKENS) | arguments).logprobs(tiny_llama())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(advantages=[1.0]), ValueError, r"advantages has shape \(1,\); expected 2 rows"),
        (dict(advantages=torch.ones(2, 5)), ValueError, r"advantages has shape \(2, 5\)"),
        (dict(advantages=1.0), TypeError, "advantages is a float"),
        (dict(old_logprobs=[[0.0], [0.0]]), ValueError, "old_logprobs has 1 entries in row 0; expected 2"),
        (dict(sampler_logprobs=[[0.0, None], [0.0]]), TypeError, "sampler_logprobs holds something other"),
        (dict(config=LossConfig(beta=0.1)), ValueError, "ref_logprobs is None"),
        (dict(config={}), TypeError, "config is a dict"),
    ],
)
def test_bad_arguments_change_no_gradient(arguments, error, message):
    model = tiny_llama()
    with pytest.raises(error, match=message):
        Rollouts(PROMPTS, TOKENS, max_tokens=1).grpo_backward(model, **dict(advantages=[1.0, 2.0]) | arguments)
    assert all(each.grad is None for each in model.parameters())


def test_a_backward_call_needs_gradients_and_one_number():
    model, rollouts = tiny_llama(), Rollouts(PROMPTS, TOKENS)
    with pytest.raises(RuntimeError, match="Gradients are off"), torch.no_grad():
        rollouts.grpo_backward(model, [1.0, 2.0])
    with pytest.raises(ValueError, match=r"fn returned shape \(2, 2\)"):
        rollouts.loss_backward(model, lambda logits, *_: logits[..., 0])
    with pytest.raises(ValueError, match="without a gradient; expected a function of the logits"):
        rollouts.loss_backward(model, lambda logits, *_: logits[..., 0].sum().detach())
    with pytest.raises(ValueError, match=r"others\[0\] is a Tensor with requires_grad=True"):
        rollouts.loss_backward(model, print, torch.ones(2, requires_grad=True))
    with pytest.raises(ValueError, match="no parameter that requires grad"):
        rollouts.grpo_backward(model.requires_grad_(False), [1.0, 2.0])
