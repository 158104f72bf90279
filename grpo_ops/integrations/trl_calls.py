"""Answers the calls that TRL's trainer makes to its model.

TRL gets log-probs by calling `model(..., labels=..., fused_lm_head=True)`. The drop-in hands it a `StandIn` for the
model, which answers that call through grpo_ops. TRL's own code thus still cuts the images and writes every log.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._heads import find_head
from grpo_ops.model.compile import language_model
from grpo_ops.sharing.running import PLAIN, listening
from grpo_ops.sharing.trunk import base_model_of
from grpo_ops.step.forward import forward_in_layout, shares_prefixes
from grpo_ops.step.layout import Layout

TOKEN_METRICS = TRUNK_TOKENS, BATCH_TOKENS = "sharing/trunk_tokens", "sharing/batch_tokens"
Score = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]  # logits, ids, mask, support


@dataclasses.dataclass
class StandIn:
    """Takes the model's place in TRL's code, and answers the call that TRL makes to its own fused head."""

    trainer: Any
    model: nn.Module
    completion_width: int
    score: Score
    shares_dropout: bool  # a subclass's loss may need a draw for each row
    aux_loss: Tensor | None = None

    def __call__(self, *, input_ids: Tensor, attention_mask: Tensor, **inputs: Any) -> SimpleNamespace:
        if not inputs.pop("fused_lm_head", False) or inputs.pop("labels", None) is None:
            raise RuntimeError(
                "This TRL asks its model for log-probs in a way that the drop-in does not know. Use "
                "TRL 1.20, or write the step on grpo_ops.completion_forward and grpo_ops.grpo_loss."
            )
        start = input_ids.shape[1] - self.completion_width  # of the completions
        support = inputs.pop("support_ids", None)
        multiple = self.trainer.pad_to_multiple_of or 1
        config = self.trainer.model.config.get_text_config()
        ids = input_ids if all(map(shares_prefixes, {self.trainer.model, self.model})) else None  # policy and reference
        kept = attention_mask
        if inputs.get("pixel_values") is not None:
            kept = with_masked_images(attention_mask, input_ids, self.trainer.model.config)
        layout = Layout.of(kept[:, :start], kept[:, start:], multiple, always_moves=False, ids=ids)
        wants_aux_loss = inputs.pop("output_router_logits", False)
        inputs |= without_own_router_loss(config)
        if wants_aux_loss or not layout.moves:
            inputs["attention_mask"] = attention_mask
        counting = _counting_tokens(self.trainer._unlogged_tokens, layout.live.numel())
        with as_trl_runs(self.trainer, self.model, wants_aux_loss) as router_logits, counting:
            output = forward_in_layout(self.model, input_ids, layout, inputs, shares_dropout=self.shares_dropout)
        support = None if support is None else support[:, start:]
        logprobs, entropy = self.score(output.logits, input_ids[:, start:], attention_mask[:, start:], support)
        if wants_aux_loss:
            self.aux_loss = _balancing_loss(config, router_logits(), attention_mask.gather(1, layout.source))
        return SimpleNamespace(log_probs=logprobs, entropy=entropy, aux_loss=self.aux_loss)


def without_own_router_loss(config: Any) -> dict[str, Any]:
    """The model's own balancing loss is not TRL's, and fails if no layer is sparse."""
    return {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}


@contextlib.contextmanager
def as_trl_runs(trainer: Any, model: nn.Module, wants_router_logits: bool) -> Iterator[Callable[[], list[Tensor]]]:
    """Yields a function that takes the router logits of the latest forward pass."""
    with contextlib.ExitStack() as stack:
        if trainer.args.cast_lm_head_to_fp32:
            stack.enter_context(_head_outside_autocast(model))
        yield stack.enter_context(_router_logits_of(model)) if wants_router_logits else list


def with_masked_images(mask: Tensor, ids: Tensor, config: Any) -> Tensor:
    """Unmasks each row up to its last image token, where TRL has masked a truncated episode but passes its images.

    The model needs a token for each image feature. No scored token follows these, so no score changes.
    """
    if (image_token := getattr(config, "image_token_id", None)) is None:
        return mask

    def up_to_the_last(marks: Tensor) -> Tensor:
        return marks.flip(1).cumsum(1).flip(1) > 0

    return mask.masked_fill(up_to_the_last(ids == image_token) & ~up_to_the_last(mask != 0), 1)


def _balancing_loss(config: Any, router_logits: list[Tensor], mask: Tensor) -> Tensor:
    """TRL uses Mixtral's loss for every mixture of experts, also those whose own forward computes none."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not router_logits:
        return torch.zeros((), device=mask.device)
    return load_balancing_loss_func(tuple(router_logits), router_logits[0].shape[-1], config.num_experts_per_tok, mask)


@contextlib.contextmanager
def _counting_tokens(counts: collections.Counter[str], total: int) -> Iterator[None]:
    with listening() as outcomes:
        yield
    saved = max((each.total - each.distinct for each in outcomes if each.form != PLAIN), default=0)
    counts.update({TRUNK_TOKENS: total - saved, BATCH_TOKENS: total})


@contextlib.contextmanager
def _router_logits_of(model: nn.Module) -> Iterator[Callable[[], list[Tensor]]]:
    """Asks the backbone for them, as TRL does, and hides them from the model around it."""
    inner: Any = base_model_of(language_model(model))
    latest: list[list[Tensor]] = []

    def ask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"output_router_logits": True}

    def hide(_: nn.Module, args: Any, output: Any) -> Any:
        latest[:] = [list(output.router_logits or ())]
        return dataclasses.replace(output, router_logits=None)

    def take() -> list[Tensor]:
        if not latest:
            raise RuntimeError(f"{type(inner).__name__} never called its base_model, which gives the router logits")
        return latest.pop()

    with (
        inner.base_model.register_forward_pre_hook(ask, with_kwargs=True),
        inner.base_model.register_forward_hook(hide),
    ):
        yield take


@contextlib.contextmanager
def _head_outside_autocast(model: nn.Module) -> Iterator[None]:
    """Runs the head without autocast, which would undo the casts of TRL's fp32 head."""
    head: Any = find_head(language_model(model))
    forward = head.forward

    def in_fp32(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden)

    head.forward = in_fp32
    try:
        yield
    finally:
        head.forward = forward
