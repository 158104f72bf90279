"""The installed TRL's own `_compute_loss`, run on a stand-in for its trainer, and random settings to run it with."""

import dataclasses
from collections import defaultdict
from types import SimpleNamespace

import torch

from grpo_ops import LossConfig

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")
MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def _unchanged(tensor, **_):
    return tensor


def trl_loss(
    logprobs,
    entropy,
    advantages,
    *,
    mask=None,
    old_logprobs=None,
    ref_logprobs=None,
    sampler_logprobs=None,
    num_tokens=None,
    accumulation_steps=1,
    config=None,
):
    """TRL's loss and metrics of fp64 log-probs and entropies. Takes the keywords of `loss_from_logprobs`."""
    from trl import GRPOTrainer

    settings = SimpleNamespace(**dataclasses.asdict(config or LossConfig()))
    if settings.epsilon_high is None:  # resolved by GRPOConfig and the trainer's constructor
        settings.epsilon_high = 5.0 if settings.loss_type == "cispo" else settings.epsilon
    # TRL takes its quantile in fp32, so an fp64 entropy would fall on either side of itself.
    entropy = entropy + (entropy.float() - entropy).detach()
    trainer = SimpleNamespace(
        **vars(settings),
        args=SimpleNamespace(**vars(settings), steps_per_generation=accumulation_steps),
        epsilon_low=settings.epsilon,
        use_vllm=sampler_logprobs is not None,
        model=SimpleNamespace(training=True),
        current_gradient_accumulation_steps=accumulation_steps,
        aux_loss_enabled=False,
        use_adaptive_entropy=False,
        _entropy_bonus_enabled=settings.entropy_coef != 0,
        _metrics={"train": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, entropy, None),
        get_off_policy_mask=GRPOTrainer.get_off_policy_mask,
        get_gamma_weights=GRPOTrainer.get_gamma_weights,
        get_high_entropy_mask=lambda *arguments: GRPOTrainer.get_high_entropy_mask(trainer, *arguments),
        accelerator=SimpleNamespace(
            gather=_unchanged,
            reduce=_unchanged,
            pad_across_processes=_unchanged,
            num_processes=1,
            sync_gradients=False,
            device=logprobs.device,
        ),
    )
    mask = torch.ones_like(logprobs) if mask is None else mask.double()
    known = {"old": old_logprobs, "ref": ref_logprobs, "sampling": sampler_logprobs}
    inputs = {
        **dict.fromkeys(("prompt_ids", "prompt_mask"), mask[:, :0]),
        **dict.fromkeys(("completion_ids", "completion_mask"), mask),
        **{f"{name}_per_token_logps": values.double() for name, values in known.items() if values is not None},
        "advantages": advantages.double(),
        "num_items_in_batch": torch.as_tensor(
            mask.sum() * accumulation_steps if num_tokens is None else num_tokens, dtype=torch.float64
        ),
    }
    loss = GRPOTrainer._compute_loss(trainer, None, inputs)
    return loss, {name: value for name, (value,) in trainer._metrics["train"].items()}


def random_config(random, loss_type=None):
    """A `LossConfig` drawn with `random`, a `random.Random`."""
    loss_type = loss_type or random.choice(LOSS_TYPES)

    def sometimes(default, *others):
        return random.choice(others) if random.random() < 0.35 else default

    return LossConfig(
        loss_type=loss_type,
        epsilon=sometimes(0.2, 0.05, 0.4),
        epsilon_high=sometimes(None, 0.28, 1.1),
        delta=sometimes(None, 1.1, 1.5),
        importance_sampling_level=sometimes("token", "sequence"),
        max_completion_length=16,
        beta=sometimes(0.0, 0.04, 1.0),
        use_bias_correction_kl=sometimes(True, False),
        vllm_importance_sampling_correction=random.random() < 0.85,
        vllm_importance_sampling_mode=random.choice(MODES[:2] if loss_type == "vespo" else MODES),
        vllm_importance_sampling_clip_min=sometimes(None, 0.8),
        vllm_importance_sampling_clip_max=random.choice([3.0, 1.3, 1.3]),
        off_policy_mask_threshold=sometimes(None, 0.01, 0.1),
        top_entropy_quantile=sometimes(1.0, 0.2, 0.5, 0.7),
        entropy_coef=sometimes(0.0, 0.01, 0.5),
        sapo_temperature_pos=sometimes(1.0, 0.7),
        sapo_temperature_neg=sometimes(1.05, 2.0),
        vespo_k_pos=sometimes(2.0, 1.0),
        vespo_k_neg=sometimes(3.0, 0.5),
        vespo_lambda_pos=sometimes(3.0, 0.0),
        vespo_lambda_neg=sometimes(2.0, 1.0),
    )


def random_keywords(random, logprobs, config):
    """The other keywords of the loss, around the policy's own `[B, T]` log-probs."""

    def nearby(spread):
        return logprobs.detach() + spread * torch.randn_like(logprobs)

    keywords = {"config": config, "accumulation_steps": random.choice([1, 1, 3])}
    if random.random() < 0.6:
        keywords["old_logprobs"] = nearby(0.3)
    if config.beta != 0:
        keywords["ref_logprobs"] = nearby(0.5)
    if random.random() < 0.5:
        keywords["sampler_logprobs"] = nearby(0.2).masked_fill(torch.rand_like(logprobs) < 0.1, torch.nan)
    if random.random() < 0.5:
        keywords["num_tokens"] = random.choice([40, 17.5, torch.tensor(23)])
    return keywords


def random_advantages(random, batch, length):
    """One per sequence or one per token, some of them zero."""
    advantages = torch.randn((batch, length) if random.random() < 0.3 else (batch,))
    return advantages.masked_fill(torch.rand_like(advantages) < 0.25, 0)
