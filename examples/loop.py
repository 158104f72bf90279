"""GRPO in a hand-written loop, with LoRA and a KL penalty. It rewards answers of about eight tokens.

Run it with `python examples/loop.py [--model NAME] [--steps N]`.
"""

import argparse
import random

import peft
import torch
import transformers

import grpo_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP_SIZE = 8
QUESTIONS = ["What is the capital of Peru?", "What is 2 + 3?", "Name a colour.", "Say hello."]


def grpo(model, rollouts, advantages, loss_mask, ref_logprobs):
    rollouts.grpo_backward(model, advantages, ref_logprobs=ref_logprobs, config=grpo_ops.LossConfig(beta=0.01))


def sample(model, tokenizer, prompts):
    """Each prompt's completion, the mask of the tokens that the model reads, and that of those it trains on."""
    ends = model.generation_config.eos_token_id or tokenizer.eos_token_id
    sampling = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0)
    with grpo_ops.generation_mode(model):
        sequences = model.generate(**prompts, **sampling, max_new_tokens=16, eos_token_id=ends)
    tokens = sequences[:, prompts["input_ids"].shape[1] :]
    is_end = torch.isin(tokens, torch.tensor(ends, device=DEVICE)).long()
    attention_mask = is_end.cumsum(1) - is_end == 0  # up to and including the end token
    loss_mask = attention_mask.clone()  # with tools, set their output to 0 in this one alone
    return tokens, attention_mask, loss_mask


def group_advantages(rewards):
    groups = rewards.view(-1, GROUP_SIZE)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()


def train(name, steps, add_gradient=grpo):
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = grpo_ops.compile(peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16)).to(DEVICE), strict=True)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)

    for step in range(steps):
        chats = [[{"role": "user", "content": text}] for text in random.sample(QUESTIONS, 2) for _ in range(GROUP_SIZE)]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens, attention_mask, loss_mask = sample(model, tokenizer, prompts.to(DEVICE))
        rewards = -(loss_mask.sum(1) - 8).abs().float()

        masks = dict(prompt_attention_mask=prompts["attention_mask"], completion_attention_mask=attention_mask)
        rollouts = grpo_ops.Rollouts(prompts["input_ids"], tokens, **masks, mask=loss_mask)
        with model.disable_adapter():
            ref_logprobs = rollouts.logprobs(model)
        add_gradient(model, rollouts, group_advantages(rewards), loss_mask, ref_logprobs)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: reward {rewards.mean():.2f}", flush=True)
    return model


def parse_arguments(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=model, help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    return arguments.model, arguments.steps


if __name__ == "__main__":
    model = train(*parse_arguments())
