"""On-policy distillation: a damaged copy of a model samples, and learns to match the original on its own samples.

Run it with `python examples/distillation.py [--model NAME] [--steps N]`.
"""

import copy

import peft
import torch
import transformers
from loop import DEVICE, QUESTIONS, parse_arguments, sample

import grpo_ops


def damaged(model, noise=0.15):
    model = copy.deepcopy(model)
    for weight in model.get_decoder().layers.parameters():
        if weight.ndim == 2:
            weight.detach().add_(torch.randn_like(weight) * weight.std() * noise)
    return model


def reverse_kl_backward(student, teacher, prompts, tokens, attention_mask, loss_mask):
    def loss(logits, tokens, mask, prompt_ids, prompt_mask, attention_mask):
        """The teacher runs on each pass's rows, whose prompts and masks come with them."""
        masks = dict(prompt_attention_mask=prompt_mask, completion_attention_mask=attention_mask)
        targets = grpo_ops.completion_forward(teacher, prompt_ids, tokens, **masks).logits
        return grpo_ops.divergence(logits, targets, kind="reverse_kl", mask=mask, reduction="sum") / loss_mask.sum()

    masks = dict(prompt_attention_mask=prompts["attention_mask"], completion_attention_mask=attention_mask)
    rollouts = grpo_ops.Rollouts(prompts["input_ids"], tokens, **masks, mask=loss_mask)
    return rollouts.loss_backward(student, loss, prompts["input_ids"], prompts["attention_mask"], attention_mask)


def distil(name, steps):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    teacher = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    student = peft.get_peft_model(damaged(teacher), peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    student, teacher = (grpo_ops.compile(model.to(DEVICE), strict=True) for model in (student, teacher))
    optimizer = torch.optim.AdamW([each for each in student.parameters() if each.requires_grad], lr=1e-3)
    chats = [[{"role": "user", "content": text}] for text in QUESTIONS * 2]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    history = []
    for step in range(steps):
        tokens, attention_mask, loss_mask = sample(student, tokenizer, prompts.to(DEVICE))
        loss = reverse_kl_backward(student, teacher, prompts, tokens, attention_mask, loss_mask)
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
        print(f"step {step + 1}: reverse KL {history[-1]:.3f}", flush=True)
    return student, history


if __name__ == "__main__":
    model, history = distil(*parse_arguments())
