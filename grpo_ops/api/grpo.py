"""`grpo_loss` and `loss_from_logprobs`.

Both accept several shapes and devices for their arguments. The helpers check them, and bring them to the one form that
the ops take: `[B, T]` on the device of the logits, with B = 1 for a packed batch.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from grpo_ops import _validation as validation
from grpo_ops._modes import refuse_forward_mode
from grpo_ops.api.logprobs import prepare_mask, prepare_targets
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.loss import LossOutput
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import LossConfig, corrects_sequences, needs_entropy
from grpo_ops.losses.metrics import metric_names
from grpo_ops.ops import checks, public
from grpo_ops.ops.arguments import Targets
from grpo_ops.ops.objective import objective

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_DEFAULT_CONFIG = LossConfig()


def grpo_loss(
    logits: Tensor,
    tokens: Tensor,
    advantages: Tensor,
    *,
    mask: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    support: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_tokens: float | Tensor | None = None,
    accumulation_steps: int = 1,
    group: "ProcessGroup | None" = None,
    return_entropy: bool = True,
    config: LossConfig = _DEFAULT_CONFIG,
    num_sequences: float | Tensor | None = None,
) -> LossOutput:
    """The GRPO loss of `tokens` under `logits`.

    Args:
        logits: `[B, T, V]`, deferred or ordinary, already aligned with `tokens`.
        tokens: `[B, T]` ids. A packed batch is one row, `[1, T]` or `[T]`.
        advantages: One per sequence, or one per token.
        mask: Which tokens count, as 0 and 1. The others are never computed, and may hold anything.
        old_logprobs: The log-probs of the policy that was rolled out. Without them the ratio is 1.
        ref_logprobs: The log-probs of the reference policy, for `config.beta`.
        sampler_logprobs: The log-probs that the inference engine reported; NaN where it had none.
        temperature: As in `selective_log_softmax`.
        support: As in `selective_log_softmax`.
        cu_seqlens: A packed batch's boundaries, from 0 to T.
        num_tokens: The optimiser step's unmasked tokens divided by the number of ranks.
        num_sequences: The optimiser step's sequences divided by the number of ranks.
        accumulation_steps: Divides each part of the loss that those two counts do not normalise.
        group: The ranks over which `config.top_entropy_quantile` is taken. None is this process alone.
        return_entropy: Compute each token's entropy and its metric.
        config: The objective.
    """
    check_config(config, ref_logprobs, sampler_logprobs)
    with_entropy = bool(return_entropy) or needs_entropy(config)
    logits, targets = prepare_targets(logits, tokens, mask, temperature, support, with_entropy)
    _check_layout("tokens", tokens, cu_seqlens)
    known = dict(old_logprobs=old_logprobs, ref_logprobs=ref_logprobs, sampler_logprobs=sampler_logprobs)
    counts = dict(num_tokens=num_tokens, num_sequences=num_sequences)
    batch = prepare_batch(targets.tokens, advantages, known, cu_seqlens, counts, accumulation_steps, group, config)
    if tokens.ndim == 1:
        rows = (targets.mask, targets.row_scale, targets.support)
        mask, row_scale, support = (None if tensor is None else tensor[None] for tensor in rows)
        logits, targets = logits[None], Targets(targets.tokens[None], mask, row_scale, support, with_entropy)
    out = public.grpo_loss(logits, targets, batch)
    entropy = _shaped_like(tokens, out.entropy) if return_entropy else None
    logprobs = _shaped_like(tokens, out.logprobs)
    return _output(out.loss, logprobs, entropy, metric_names(batch, with_entropy), out.metrics)


def loss_from_logprobs(
    logprobs: Tensor,
    advantages: Tensor,
    *,
    entropy: Tensor | None = None,
    mask: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_tokens: float | Tensor | None = None,
    accumulation_steps: int = 1,
    group: "ProcessGroup | None" = None,
    config: LossConfig = _DEFAULT_CONFIG,
    num_sequences: float | Tensor | None = None,
) -> LossOutput:
    """The objective of `grpo_loss` on `[B, T]` log-probs. The entropy mask and the entropy bonus need `entropy`."""
    validation.require_tensor("logprobs", logprobs, validation.FLOAT_DTYPES)
    _check_layout("logprobs", logprobs, cu_seqlens)
    check_config(config, ref_logprobs, sampler_logprobs)
    known = dict(old_logprobs=old_logprobs, ref_logprobs=ref_logprobs, sampler_logprobs=sampler_logprobs)
    counts = dict(num_tokens=num_tokens, num_sequences=num_sequences)
    batch = prepare_batch(logprobs, advantages, known, cu_seqlens, counts, accumulation_steps, group, config)
    mask = prepare_mask(mask, logprobs.shape, logprobs.device)
    live = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else checks.check_mask(mask) != 0
    logprobs = torch.where(live, logprobs.to(accumulator_dtype(logprobs.dtype)), 0)
    if entropy is not None:
        validation.require_tensor("entropy", entropy, validation.FLOAT_DTYPES)
        validation.require_shape("entropy", entropy, logprobs.shape, "one entry per token")
        entropy = torch.where(live, entropy.to(logprobs), 0)
        entropy = entropy if config.entropy_coef != 0 else entropy.detach()
    elif needs_entropy(config):
        raise ValueError("entropy is None; expected a tensor, since config sets entropy_coef or top_entropy_quantile")
    refuse_forward_mode(logprobs, entropy)
    entropy_rows = None if entropy is None else _as_rows(entropy)
    loss, measured, _ = objective(_as_rows(logprobs), entropy_rows, _as_rows(live), batch)
    names = metric_names(batch, entropy is not None)
    return _output(loss, logprobs.detach(), None if entropy is None else entropy.detach(), names, measured)


def _output(loss: Tensor, logprobs: Tensor, entropy: Tensor | None, names: list[str], measured: Tensor) -> LossOutput:
    metrics, counts = (dict(zip(names, row.unbind(), strict=True)) for row in measured.unbind())
    return LossOutput(loss, logprobs, entropy, metrics, counts)


def _shaped_like(tokens: Tensor, scores: Tensor) -> Tensor:
    return scores if tokens.ndim == 2 else scores[0].detach()


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.ndim == 1 else tensor


def prepare_batch(
    like: Tensor,  # has the tokens' shape and device
    advantages: Tensor,
    known: dict[str, Tensor | None],  # the old, reference and sampler log-probs, by their arguments' names
    cu_seqlens: Tensor | None,
    counts: dict[str, float | Tensor | None],  # of the whole step, by name
    steps: int,
    group: "ProcessGroup | None",
    config: LossConfig,
) -> Batch:
    if isinstance(steps, bool) or not isinstance(steps, int):
        raise TypeError(f"accumulation_steps is a {type(steps).__name__}; expected an int")
    if steps < 1:
        raise ValueError(f"accumulation_steps is {steps}; expected 1 or more")
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group is a {type(group).__name__}; expected a torch.distributed.ProcessGroup or None")
    cu_seqlens = _prepare_boundaries(cu_seqlens, like)
    return Batch(
        advantages=_prepare_advantages(advantages, like, cu_seqlens),
        **{name: _prepare_known(name, logprobs, like) for name, logprobs in known.items()},
        cu_seqlens=cu_seqlens,
        **{name: _prepare_count(name, count, like.device) for name, count in counts.items()},
        accumulation_steps=steps,
        group=None if group is None else group.group_name,
        config=config,
    )


def check_config(config: LossConfig, ref_logprobs: Tensor | None, sampler_logprobs: Tensor | None) -> None:
    if not isinstance(config, LossConfig):
        raise TypeError(f"config is a {type(config).__name__}; expected a grpo_ops.LossConfig")
    if config.beta != 0 and ref_logprobs is None:
        raise ValueError(f"ref_logprobs is None; expected a tensor, since config.beta is {config.beta}")
    corrected = sampler_logprobs is not None and config.vllm_importance_sampling_correction
    if config.loss_type == "vespo" and corrected and corrects_sequences(config):
        raise ValueError(
            f"config.vllm_importance_sampling_mode is {config.vllm_importance_sampling_mode!r}; expected "
            "'token_truncate' or 'token_mask', since vespo already weighs whole sequences"
        )


def _check_layout(name: str, like: Tensor, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is None and like.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(like.shape)}; expected [B, T], or one row with cu_seqlens")
    if cu_seqlens is not None and like.ndim != 1 and (like.ndim != 2 or like.shape[0] != 1):
        raise ValueError(f"{name} has shape {tuple(like.shape)}; expected one row, since cu_seqlens is given")


def _prepare_boundaries(cu_seqlens: Tensor | None, like: Tensor) -> Tensor | None:
    if cu_seqlens is None:
        return None
    validation.require_ids("cu_seqlens", cu_seqlens)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; expected [sequences + 1]")
    return checks.check_cu_seqlens(cu_seqlens, like.shape[-1]).to(like.device)


def _prepare_advantages(advantages: Tensor, like: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    validation.require_tensor("advantages", advantages)
    sequences = like.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    shape = tuple(advantages.shape)
    advantages = advantages.detach().to(like.device)
    if shape == (sequences,) or shape == (sequences, 1):
        return advantages.reshape(sequences)
    if shape == tuple(like.shape) or (cu_seqlens is not None and shape == (like.shape[-1],)):
        return _as_rows(advantages)
    raise ValueError(
        f"advantages has shape {shape}; expected ({sequences},), one per sequence, "
        f"or {tuple(like.shape)}, one per token"
    )


def _prepare_known(name: str, logprobs: Tensor | None, like: Tensor) -> Tensor | None:
    if logprobs is None:
        return None
    validation.require_tensor(name, logprobs, validation.FLOAT_DTYPES)
    validation.require_shape(name, logprobs, like.shape, "one entry per token")
    return _as_rows(logprobs.detach().to(like.device))


def _prepare_count(name: str, count: float | Tensor | None, device: torch.device) -> Tensor | None:
    if count is None:
        return None
    if isinstance(count, Tensor):
        if count.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(count.shape)}; expected one number")
        return checks.check_count(count.detach().reshape(()), name).to(device)
    validation.require_number(name, count, positive=False)
    if count < 0:
        raise ValueError(f"{name} is {count}; expected a count that is not negative")
    return torch.full((), count, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
