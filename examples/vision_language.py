"""GRPO on a vision-language model, which is rewarded for naming an image's colour briefly.

Run it with `python examples/vision_language.py [--model NAME] [--steps N]`. It needs pillow and torchvision.
"""

import peft
import torch
import transformers
from loop import DEVICE, GROUP_SIZE, group_advantages, parse_arguments, sample
from PIL import Image

import grpo_ops

COLOURS = ["red", "green", "blue", "yellow"]


def train(name, steps):
    torch.manual_seed(0)
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False  # one tile is enough for a plain colour
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.generation_config.suppress_tokens = [model.config.image_token_id]  # a sampled one would have no image
    lora = peft.LoraConfig(lora_alpha=16, target_modules=r"(?!.*vision).*\.[qv]_proj")
    model = grpo_ops.compile(peft.get_peft_model(model, lora).to(DEVICE), strict=True)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)

    for step in range(steps):
        colour = COLOURS[step % len(COLOURS)]
        image = {"type": "image", "image": Image.new("RGB", (64, 64), colour)}
        chats = [[{"role": "user", "content": [image, {"type": "text", "text": "What colour is this?"}]}]] * GROUP_SIZE
        prompts = processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(DEVICE)
        tokens, attention_mask, loss_mask = sample(model, processor.tokenizer, prompts)
        is_right = [colour in answer.lower() for answer in processor.batch_decode(tokens, skip_special_tokens=True)]
        rewards = torch.tensor(is_right, device=DEVICE).float() - 0.02 * loss_mask.sum(1)

        rollouts = grpo_ops.Rollouts(
            prompts.pop("input_ids"),
            tokens,
            prompt_attention_mask=prompts.pop("attention_mask"),
            completion_attention_mask=attention_mask,
            mask=loss_mask,
            **prompts,  # pixel_values, and whatever else this processor made
        )
        rollouts.grpo_backward(model, group_advantages(rewards))
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: reward {rewards.mean():.2f}", flush=True)
    return model


if __name__ == "__main__":
    model = train(*parse_arguments("HuggingFaceTB/SmolVLM-256M-Instruct"))
