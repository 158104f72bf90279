"""Tiny models with a tokenizer or processor, saved as a checkpoint would be. Nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.tiny_models import IMAGE_TOKEN, VOCAB, build

_SPECIAL = {0: "<pad>", 1: "<s>", 2: "</s>", 3: "<unk>", IMAGE_TOKEN: "<image>", 201: "<video>"}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} {% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}"
    "{% endif %}{% if message.role == 'assistant' %}</s> {% endif %}{% endfor %}"
)


def tokenizer():
    """Its words are w4, w5 and so on."""
    vocabulary = {_SPECIAL.get(index, f"w{index}"): index for index in range(VOCAB)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>"),
        extra_special_tokens={"image_token": "<image>", "video_token": "<video>"},
        chat_template=_CHAT_TEMPLATE,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


def processor(model_type):
    if model_type == "vlm:llava":
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        return transformers.LlavaProcessor(
            images,
            tokenizer(),
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=_CHAT_TEMPLATE,
        )
    if model_type == "vlm:qwen2_vl":
        images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
        videos = transformers.Qwen2VLVideoProcessor(patch_size=4)
        return transformers.Qwen2VLProcessor(images, tokenizer(), videos, chat_template=_CHAT_TEMPLATE)
    return tokenizer()


def save_checkpoint(directory, model_type="llama", **config_overrides):
    """Saves a model whose samples end at different lengths, and returns its path."""
    model, _ = build(model_type, **config_overrides)
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(8)  # near-uniform logits would hide a wrong temperature
    model.generation_config.update(pad_token_id=0, bos_token_id=1, eos_token_id=[2, *range(150, 190)])
    model.save_pretrained(directory)
    processor(model_type).save_pretrained(directory)
    return str(directory)
