"""Episodes with tools, images and masked tokens, which the drop-in lays out and cuts in its own way."""

import pytest
import torch
from datasets import Dataset
from torchvision.transforms.functional import to_pil_image

from grpo_ops.integrations.trl import GRPOTrainer
from tests.integrations.runs import PROMPTS, assert_trains_like_trl
from tests.integrations.test_one_batch import assert_same_step, in_training, prepared
from tests.step.alone import logprobs_alone, rows_for, text_rows
from tests.tiny_models import IMAGE_TOKEN, VLMS, build

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:grpo_ops. completion_attention_mask")]


def picture(seed):
    """Four tokens, in each of the tiny models."""
    return to_pil_image(torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(seed)))


def chats(**columns):
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS], **columns})


def with_a_camera(calls=lambda row: True, ends=lambda row: True):
    """A tiny model writes no tool calls, so the loop that would answer them is scripted."""

    def subclass(base):
        class Trainer(base):
            def _generate(self, prompts):
                self.tools = None
                prompt_ids, _, _, completions, *_, images, _ = super()._generate(prompts)
                self.tools, self._image_pad_token_id = [picture], IMAGE_TOKEN
                episodes, tool_masks, taken = [], [], []
                for row in range(len(prompts)):
                    action, answer = torch.randint(10, 150, (2, 2 + row % 3)).tolist()
                    result = [IMAGE_TOKEN] * 4 * calls(row)
                    answer += [2] * ends(row)
                    episodes.append(action + result + answer)
                    tool_masks.append([1] * len(action) + [0] * len(result) + [1] * len(answer))
                    taken.append([picture(row)] * calls(row))
                images = [(given or []) + new for given, new in zip(images or [None] * len(taken), taken, strict=True)]
                return prompt_ids, episodes, tool_masks, completions, None, None, {}, images, taken

        return Trainer

    return subclass


@pytest.mark.parametrize("model_type", ["vlm:llava", "vlm:qwen2_vl"])
@pytest.mark.parametrize("share", [None, False])
def test_a_truncated_episode_keeps_its_image(checkpoint, tmp_path, model_type, share):
    subclass = with_a_camera(ends=lambda row: row % 4 != 1)
    settings = dict(mask_truncated_completions=True, beta=0.1, num_iterations=2, max_steps=2, share_prefixes=share)
    assert_trains_like_trl(checkpoint(model_type), tmp_path, subclass=subclass, dataset=chats(), **settings)


@pytest.mark.parametrize("name", VLMS)
def test_masked_images_leave_the_other_rows_as_if_alone(checkpoint, tmp_path, name):
    trainer = in_training(GRPOTrainer, checkpoint(), tmp_path, temperature=1.0)
    trainer.model, inputs = build(f"vlm:{name}")
    rows = rows_for(inputs)
    batch = rows.batch()
    ids, mask = (
        torch.cat([batch.pop(f"prompt_{each}"), batch.pop(f"completion_{each}")], 1)
        for each in ("ids", "attention_mask")
    )
    batch |= {key: (ids == IMAGE_TOKEN).long() for key in batch if key.endswith("type_ids")}
    mask[0, int((ids[0] == IMAGE_TOKEN).nonzero()[0]) :] = 0
    logprobs, _, _ = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 6, num_images=[1, 1], **batch)
    expected = logprobs_alone(trainer.model, rows)[-2:]
    torch.testing.assert_close(logprobs[1, :2].double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("model_type", ["vlm:llava", "vlm:qwen2_vl"])
def test_a_group_without_images_gets_no_micro_batch_of_its_own(checkpoint, tmp_path, model_type):
    subclass = with_a_camera(calls=lambda row: row < 4)
    assert_trains_like_trl(checkpoint(model_type), tmp_path, subclass=subclass, dataset=chats(), max_steps=1)


def test_batch_statistics_in_the_vision_tower_keep_trl_s_cut(checkpoint, tmp_path):
    def normalising(base):
        class Trainer(base):
            def train(self):
                embeddings = self.model.model.vision_tower.embeddings
                norm = torch.nn.BatchNorm2d(3, affine=False, track_running_stats=False)
                embeddings.patch_embedding = torch.nn.Sequential(norm, patches := embeddings.patch_embedding)
                embeddings.patch_embedding.weight = patches.weight  # CLIP reads its dtype
                return super().train()

        return Trainer

    dataset = chats(image=[picture(row) for row in range(len(PROMPTS))])
    assert_trains_like_trl(checkpoint("vlm:llava"), tmp_path, subclass=normalising, dataset=dataset, max_steps=1)


@pytest.mark.parametrize("name", ["prompt_mask", "completion_mask"])
def test_a_gap_in_a_subclass_s_mask_is_read_as_trl_reads_it(checkpoint, tmp_path, name):
    inputs = prepared(text_rows(prompts=(5, 5, 5), completions=(7, 7, 4)))
    inputs[name][:, 1:3] = 0
    assert_same_step(checkpoint(), tmp_path, inputs)


def test_a_micro_batch_of_truncated_rows_alone(checkpoint, tmp_path):
    def truncating(base):
        class Trainer(base):
            def _generate_and_score_completions(self, batch):
                rows = super()._generate_and_score_completions(batch)
                rows["completion_mask"][:4] = 0
                return rows

        return Trainer

    assert_trains_like_trl(checkpoint(), tmp_path, subclass=truncating, beta=0.1, loss_type="grpo")
