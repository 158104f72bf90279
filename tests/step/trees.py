"""Random trees of prefixes, and the oracle for `Rollouts`: TRL's loss on each row's dense logits, run alone."""

import math
from dataclasses import dataclass
from random import Random

import pytest
import torch
import transformers

import grpo_ops
from tests.losses.trl_oracle import LOSS_TYPES, random_advantages, random_config, random_keywords, trl_loss
from tests.oracles import assert_near, dense_scores

VOCABULARY = 61
TOLERANCE = 1e-5  # transformers takes norms and rotary embeddings in fp32, whatever the model's dtype


def tiny_llama(dtype=torch.float64, checkpointing=None, **settings):
    """`checkpointing` is `use_reentrant`."""
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=24, num_attention_heads=2, num_key_value_heads=1, head_dim=8)
    sizes |= dict(vocab_size=VOCABULARY, num_hidden_layers=2, initializer_range=0.3)
    config = transformers.LlamaConfig(use_cache=False, **sizes | settings)
    model = transformers.LlamaForCausalLM(config).to(dtype).train()
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    return model


def random_rows(random, most=10):
    """Prompts and completions that branch anywhere: siblings, twins, later turns, and rows that end within others."""

    def ids(least, most):
        return [random.randrange(3, VOCABULARY) for _ in range(random.randint(least, most))]

    prompts, completions = [ids(1, 14)], [ids(1, 6)]
    for _ in range(random.randrange(most)):
        at = random.randrange(len(prompts))
        prompt, completion = prompts[at], completions[at]
        prompt, completion = random.choice(
            [
                *[(prompt, ids(0, 6))] * 3,
                (prompt, completion[: random.randint(0, len(completion))] + ids(0, 3)),
                (prompt + completion + ids(0, 4), ids(1, 5)),
                (prompt[: random.randint(1, len(prompt))] + ids(0, 8), ids(1, 5)),
                (ids(1, 14), ids(1, 6)),
            ]
        )
        prompts.append(prompt)
        completions.append(completion)
    order = random.sample(range(len(prompts)), len(prompts))
    return [prompts[at] for at in order], [completions[at] for at in order]


def groups_of(groups, rows, prompt, completion, vocabulary=VOCABULARY):
    """Lists of ids, whose completions differ from their first token on."""
    prompts = torch.randint(3, vocabulary, (groups, prompt))
    prompts[:, 0] = torch.arange(3, 3 + groups)
    completions = torch.randint(3, vocabulary, (groups, rows, completion))
    completions[..., 0] = torch.arange(3, 3 + rows)
    return prompts.repeat_interleave(rows, 0).tolist(), completions.flatten(0, 1).tolist()


def pad(rows, side="right", value=0):
    width = max(map(len, rows), default=0)
    padding = [[value] * (width - len(row)) for row in rows]
    rows = [row + more if side == "right" else more + row for row, more in zip(rows, padding, strict=True)]
    return torch.tensor(rows, dtype=torch.long).view(len(rows), width)


def ones(rows):
    return [[1] * len(row) for row in rows]


def logits_alone(model, prompts, completions):
    """`[B, T, V]`, from one plain call for each row."""
    device = next(model.parameters()).device
    rows = [
        model(torch.tensor([prompt + completion], device=device)).logits[0, len(prompt) - 1 : -1].cpu()
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def gradients_of(model):
    """Takes them. Every trainable parameter must have one."""
    found = [each.grad for each in model.parameters() if each.requires_grad]
    found = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]
    model.zero_grad()
    return torch.cat([each.flatten() for each in found])


@dataclass
class Step:
    """A random step, with what TRL's loss makes of it uncut."""

    prompts: list
    completions: list
    scoring: dict  # mask, temperature and support
    advantages: torch.Tensor
    keywords: dict  # config and the known log-probs
    logprobs: torch.Tensor
    entropy: torch.Tensor
    loss: torch.Tensor
    metrics: dict
    gradient: torch.Tensor

    @classmethod
    def random(cls, seed, model):
        random = Random(seed)
        torch.manual_seed(seed)
        prompts, completions = random_rows(random)
        tokens = pad(completions)
        mask = (torch.rand(tokens.shape) < random.choice([0.5, 1.0])) & (pad(ones(completions)) != 0)
        temperature = random.choice([1.0, 0.7, 0.5 + torch.rand(len(tokens), 1, dtype=torch.float64)])
        scoring = {"mask": mask, "temperature": temperature}
        if random.random() < 0.15:
            scoring["support"] = torch.randint(-1, VOCABULARY, (*tokens.shape, 6))
        logprobs, entropy = dense_scores(logits_alone(model, prompts, completions).double(), tokens, **scoring)
        config = random_config(random, LOSS_TYPES[seed % 8])
        keywords = random_keywords(random, logprobs, config)
        keywords = {name: each for name, each in keywords.items() if name not in ("num_tokens", "accumulation_steps")}
        advantages = random_advantages(random, *tokens.shape)
        advantages[torch.rand(len(tokens)) < 0.3] = 0
        # Rows that share a prefix have one entropy there, which must not fall on both sides of a quantile.
        tied = entropy + (entropy.mul(1e4).round().div(1e4) - entropy).detach()
        loss, metrics = trl_loss(logprobs, entropy, advantages, mask=mask, **keywords)
        if config.top_entropy_quantile < 1 and len(tied[mask].unique()) < mask.sum():
            return cls.random(seed + 8000, model)
        loss.backward()
        results = logprobs.detach(), entropy.detach(), loss.detach(), metrics, gradients_of(model)
        return cls(prompts, completions, scoring, advantages, keywords, *results)

    def assert_matched(self, model, rows, max_tokens, *, as_lists=False, tolerance=TOLERANCE, **settings):
        """Gives `Rollouts` these of the step's rows, as one rank would."""
        prompts, completions = [self.prompts[row] for row in rows], [self.completions[row] for row in rows]
        width = max(map(len, completions), default=0)

        def own(value):
            if not isinstance(value, torch.Tensor):
                return value
            if value.ndim == 1:
                return value[rows].tolist() if as_lists else value[rows]
            value = value.expand(-1, self.logprobs.shape[1], *value.shape[2:])[rows, :width]
            lists = [row[: len(tokens)].tolist() for row, tokens in zip(value, completions, strict=True)]
            return lists if as_lists else value

        ids = dict(prompt_ids=prompts, completion_ids=completions)
        if not as_lists:
            side = "left" if len(rows) % 2 else "right"
            ids = dict(prompt_ids=pad(prompts, side, -100), prompt_attention_mask=pad(ones(prompts), side))
            ids |= dict(completion_ids=pad(completions, value=-100), completion_attention_mask=pad(ones(completions)))
        rollouts = grpo_ops.Rollouts(**ids, **{k: own(v) for k, v in self.scoring.items()}, max_tokens=max_tokens)
        expected = [self.logprobs[rows, :width], self.entropy[rows, :width]]
        assert_near(rollouts.logprobs(model, return_entropy=True), expected, tolerance)

        keywords = {name: own(each) for name, each in self.keywords.items()}
        out = rollouts.grpo_backward(model, own(self.advantages), **keywords, **settings)
        assert_near([out.logprobs, out.entropy], expected, tolerance)
        assert_near(out.loss, self.loss, tolerance, floor=1)
        assert not out.loss.requires_grad
        assert out.metrics.keys() == out.counts.keys() == self.metrics.keys()
        for name, value in self.metrics.items():
            if math.isnan(value):  # TRL's extreme of no values
                assert out.counts[name] == 0
            else:
                assert out.metrics[name].item() == pytest.approx(value, rel=10 * tolerance, abs=tolerance), name
