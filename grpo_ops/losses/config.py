"""`LossConfig`. It stays in this module, because `torch.load`'s allow-lists know a class by its path."""

import math
from dataclasses import dataclass

from grpo_ops._settings import Settings

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")
_CORRECTION_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")

_POSITIVE = ("sapo_temperature_pos", "sapo_temperature_neg")
_NOT_NEGATIVE = ("epsilon", "beta", "vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg")
_OPTIONAL_BOUNDS = ("epsilon_high", "delta", "vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max")


@dataclass(frozen=True, kw_only=True)
class LossConfig(Settings):
    """The objective, with the field names and defaults of TRL's `GRPOConfig`. docs/losses.md defines each."""

    loss_type: str = "dapo"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    max_completion_length: int | None = None
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_clip_max: float | None = 3.0
    off_policy_mask_threshold: float | None = None
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_k_neg: float = 3.0
    vespo_lambda_pos: float = 3.0
    vespo_lambda_neg: float = 2.0

    def __post_init__(self) -> None:
        self._require_choice("loss_type", LOSS_TYPES)
        self._require_choice("importance_sampling_level", ("token", "sequence"))
        self._require_choice("vllm_importance_sampling_mode", _CORRECTION_MODES)
        for name in ("use_bias_correction_kl", "vllm_importance_sampling_correction"):
            self._require_type(name, bool)
        self._check_numbers()
        if self.max_completion_length is not None:
            self._require_type("max_completion_length", int)
        if self.max_completion_length is not None or self.loss_type == "dr_grpo":
            positive = (self.max_completion_length or 0) > 0
            self._require("max_completion_length", positive, "a positive integer, which dr_grpo divides by")
        self._encode()

    def _check_numbers(self) -> None:
        for name in (*_POSITIVE, *_NOT_NEGATIVE, "top_entropy_quantile", "entropy_coef"):
            self._require_type(name, float)
            self._require(name, -math.inf < getattr(self, name) < math.inf, "a finite number")
        for name in _POSITIVE:
            self._require(name, getattr(self, name) > 0, "a positive number")
        for name in (*_OPTIONAL_BOUNDS, "off_policy_mask_threshold"):
            if getattr(self, name) is not None:
                self._require_type(name, float)
                self._require(name, getattr(self, name) >= -math.inf, "a number or None")
        for name in (*_NOT_NEGATIVE, *_OPTIONAL_BOUNDS):
            self._require(name, (getattr(self, name) or 0) >= 0, "a number that is not negative")
        self._require("top_entropy_quantile", 0 <= self.top_entropy_quantile <= 1, "a number from 0 to 1")
        low, high = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
        ordered = low is None or high is None or low <= high
        self._require("vllm_importance_sampling_clip_min", ordered, f"at most the upper bound, {high}")


def upper_epsilon(config: LossConfig) -> float:
    """Returns `epsilon_high` or its default. For CISPO it bounds the ratio itself, and not its excess over 1."""
    if config.epsilon_high is not None:
        return config.epsilon_high
    return 5.0 if config.loss_type == "cispo" else config.epsilon


def needs_entropy(config: LossConfig) -> bool:
    return config.entropy_coef != 0 or config.top_entropy_quantile < 1


def corrects_sequences(config: LossConfig) -> bool:
    """Whether the sampler correction is one weight for each sequence, and not one for each token."""
    return config.vllm_importance_sampling_mode.startswith("sequence")
