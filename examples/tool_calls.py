"""GRPO on episodes of several turns, in which the model calls a calculator. It reads each result, but trains only on
what it wrote itself. Ids and masks stay lists of lists, as an inference engine returns them.

Run it with `python examples/tool_calls.py [--model NAME] [--steps N]`.
"""

import operator
import random
import re
from dataclasses import dataclass, field

import peft
import torch
import transformers
from loop import DEVICE, GROUP_SIZE, group_advantages, parse_arguments

import grpo_ops

TURNS = 3
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PROMPT = """Call the calculator for each step, and then answer.

Question: What is 12 * 13 + 40?
Call: 12 * 13
Result: 156
Call: 156 + 40
Result: 196
Answer: 196

Question: What is {} * {} + {}?
"""


@dataclass
class Episode:
    prompt: list[int]
    completion: list[int] = field(default_factory=list)  # every turn, of the model and of the tool
    is_action: list[int] = field(default_factory=list)  # 1 on the model's tokens, and 0 on the tool's
    answer: str | None = None

    def add(self, ids, *, is_action):
        self.completion += ids
        self.is_action += [int(is_action)] * len(ids)


def calculator(line):
    call = re.fullmatch(r"Call: (\d+) ([-+*]) (\d+)\s*", line)
    return f"Result: {OPERATORS[call[2]](int(call[1]), int(call[3])) if call else 'error'}\n"


def next_lines(model, tokenizer, contexts):
    """The ids of the line that the model writes after each context."""
    ends = torch.tensor(model.generation_config.eos_token_id or tokenizer.eos_token_id).flatten().tolist()
    ends += tokenizer.encode("\n", add_special_tokens=False)
    sampling = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0)
    inputs = tokenizer.pad({"input_ids": contexts}, return_tensors="pt").to(DEVICE)
    with grpo_ops.generation_mode(model):
        sequences = model.generate(**inputs, **sampling, max_new_tokens=16, eos_token_id=ends)
    lines = sequences[:, inputs["input_ids"].shape[1] :].tolist()
    return [line[: next((at + 1 for at, token in enumerate(line) if token in ends), None)] for line in lines]


def play(model, tokenizer, prompts):
    """Appends the sampled ids themselves: decoding an episode and encoding it again could give other tokens."""
    episodes = [Episode(tokenizer.encode(prompt)) for prompt in prompts]
    for _ in range(TURNS):
        if not (playing := [each for each in episodes if each.answer is None]):
            break
        lines = next_lines(model, tokenizer, [each.prompt + each.completion for each in playing])
        for episode, ids in zip(playing, lines, strict=True):
            episode.add(ids, is_action=True)
            line = tokenizer.decode(ids, skip_special_tokens=True)
            if line.startswith("Answer:") or ids[-1] == tokenizer.eos_token_id:
                episode.answer = line.removeprefix("Answer:").strip()
            else:
                episode.add(tokenizer.encode(calculator(line), add_special_tokens=False), is_action=False)
    return episodes


def reward(episode, a, b, c):
    return float(episode.answer == str(a * b + c)) - 0.002 * sum(episode.is_action)


def train(name, steps):
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = grpo_ops.compile(peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16)).to(DEVICE), strict=True)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)

    for step in range(steps):
        questions = [each for _ in range(2) for each in [random.sample(range(11, 100), 3)] * GROUP_SIZE]
        episodes = play(model, tokenizer, [PROMPT.format(*numbers) for numbers in questions])
        rewards = torch.tensor([reward(each, *numbers) for each, numbers in zip(episodes, questions, strict=True)])

        rollouts = grpo_ops.Rollouts(
            [each.prompt for each in episodes],
            [each.completion for each in episodes],
            mask=[each.is_action for each in episodes],
            max_tokens=512,
        )
        rollouts.grpo_backward(model, group_advantages(rewards), score_all=False)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: reward {rewards.mean():.2f}", flush=True)
    return model


if __name__ == "__main__":
    model = train(*parse_arguments())
