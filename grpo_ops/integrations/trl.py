"""A drop-in replacement for TRL's `GRPOTrainer`.

TRL gets log-probs by calling `model(..., labels=..., fused_lm_head=True)`. The subclass hands it a `_StandIn` for the
model, which answers that call through grpo_ops. TRL's own code thus still batches the images, runs the entropy
controller and writes every log.

If the loss is TRL's stock one, the stand-in also computes it with `grpo_loss`, in the same sweep, and TRL's loss runs
only for its logs. If a subclass or another release may have changed it, TRL's own loss trains, on our log-probs.

TRL shuffles a generation's rows. `regrouped` brings each prompt's completions back into one micro-batch, where they
can share the prompt.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from grpo_ops._heads import find_head
from grpo_ops.api.grpo import grpo_loss
from grpo_ops.api.logprobs import selective_log_softmax
from grpo_ops.losses.config import LossConfig
from grpo_ops.model.compile import language_model
from grpo_ops.model.overrides import state_within
from grpo_ops.sharing.probe import is_known_to_share
from grpo_ops.sharing.running import PLAIN, listening
from grpo_ops.sharing.trunk import base_model_of
from grpo_ops.step.forward import forward_in_layout, shares_prefixes
from grpo_ops.step.layout import Layout

__all__ = ["GRPOTrainer"]

_TESTED_VERSION, _OLDEST_VERSION = (1, 20), (1, 15)

try:
    import trl
except ModuleNotFoundError as error:
    raise ImportError("grpo_ops.integrations.trl needs TRL: install grpo-ops[trl]") from error
_VERSION = tuple(int(part) for part in re.findall(r"\d+", trl.__version__)[:2])
if _VERSION < _OLDEST_VERSION:
    raise ImportError(
        f"TRL {trl.__version__} is installed; grpo_ops.integrations.trl needs 1.15 or later. Before that, TRL's own "
        "trainer reads the model's logits: give it grpo_ops.compile(model)."
    )

# A subclass that overrides one of these has changed the objective, which grpo_loss would not know.
_PARTS_OF_THE_LOSS = ("_get_per_token_logps_and_entropies", "get_off_policy_mask", "get_gamma_weights")
# An override of one of these sees a micro-batch, and may do something that depends on its rows.
_AROUND_THE_LOSS = ("training_step", "_prepare_inputs", "compute_loss", "_compute_loss")

_TOKEN_METRICS = _TRUNK_TOKENS, _BATCH_TOKENS = "sharing/trunk_tokens", "sharing/batch_tokens"

# Arguments of TRL's forward that the model's own forward takes too.
_MODEL_ARGUMENTS = {"labels", "shift_labels", "num_items_in_batch"}
_PADDING = {"sampling_mask": -1}

_Score = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]  # logits, ids, mask, support


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's trainer, with the same arguments, logs and checkpoints, computing its loss through grpo_ops."""

    @functools.wraps(trl.GRPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unlogged_tokens = collections.Counter[str]()
        if _VERSION != _TESTED_VERSION:
            _warn_of_untested_version()
        for module in self.model.modules():
            _let_copies_run_themselves(module)

    def _get_per_token_logps_and_entropies(
        self,
        model: "nn.Module | _StandIn",
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        def score(logits: Tensor, tokens: Tensor, mask: Tensor, support: Tensor | None) -> tuple[Tensor, Tensor | None]:
            settings = {"mask": mask, "temperature": self.temperature, "support": support}
            if compute_entropy:
                return selective_log_softmax(logits, tokens, return_entropy=True, **settings)
            return selective_log_softmax(logits, tokens, **settings), None

        stand_in = model if isinstance(model, _StandIn) else _StandIn(self, model, logits_to_keep, score)
        return super()._get_per_token_logps_and_entropies(
            stand_in, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, *args, **kwargs
        )

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        earlier = self._buffered_inputs
        inputs: dict[str, Any] = super()._prepare_inputs(*args, **kwargs)
        if self._buffered_inputs is earlier or not self._may_regroup():
            return inputs
        batches: list[dict[str, Any]] = self._buffered_inputs
        self._buffered_inputs: Any = regrouped(batches, self._micro_batches_in_one_step())
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _micro_batches_in_one_step(self) -> int:
        """Each run of so many lies within one optimiser step, however often it is trained on."""
        return math.gcd(self.args.steps_per_generation, self.args.gradient_accumulation_steps)

    def _may_regroup(self) -> bool:
        """Whether that would save work, and leave the update as it is: these terms are means over a micro-batch."""
        depends_on_split = self.loss_type == "bnpo" or self._entropy_bonus_enabled or self.aux_loss_enabled
        if depends_on_split or self._micro_batches_in_one_step() == 1 or not self._has_stock_loss():
            return False
        is_overridden = any(
            _function_of(getattr(self, name)) is not getattr(GRPOTrainer, name) for name in _AROUND_THE_LOSS
        )
        has_batch_norm = any(isinstance(each, _BatchNorm) and each.training for each in self.model.modules())
        if is_overridden or has_batch_norm or not shares_prefixes(self.model):
            return False
        is_trusted = bool(getattr(state_within(self.model), "share_prefixes", None))
        with self.accelerator.autocast():
            return is_known_to_share(base_model_of(language_model(self.model)), is_trusted=is_trusted)

    def _has_stock_loss(self) -> bool:
        """Whether `grpo_loss` may stand in for TRL's loss in this step."""
        # Neither evaluation nor an entropy quantile, which needs every score first, gains from a single pass.
        # Another release may have changed a formula.
        is_one_pass = _VERSION == _TESTED_VERSION and self.model.training and self.top_entropy_quantile >= 1
        return (
            is_one_pass
            and super()._compute_loss.__func__ is trl.GRPOTrainer._compute_loss
            and all(_function_of(getattr(self, name)) is getattr(GRPOTrainer, name) for name in _PARTS_OF_THE_LOSS)
        )

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        loss = self._fused_loss(model, inputs) if self._has_stock_loss() else super()._compute_loss(model, inputs)
        # Every rank gets here, whatever form its passes took: TRL has just reduced its own metrics.
        counts = torch.tensor([self._unlogged_tokens.pop(name, 0) for name in _TOKEN_METRICS])
        totals = self.accelerator.reduce(counts.to(self.accelerator.device), reduction="sum").tolist()
        for name, total in zip(_TOKEN_METRICS, totals, strict=True):
            self._metrics["train" if self.model.training else "eval"][name].append(total)
        return loss

    def _fused_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        steps = self.current_gradient_accumulation_steps
        old_logprobs = inputs.get("old_per_token_logps")
        losses = []
        tokens_per_rank = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes

        def score(logits: Tensor, tokens: Tensor, mask: Tensor, support: Tensor | None) -> tuple[Tensor, Tensor | None]:
            mask = mask * inputs.get("tool_mask", 1)
            output = grpo_loss(
                logits,
                tokens,
                inputs["advantages"],
                mask=mask,
                old_logprobs=old_logprobs,
                ref_logprobs=inputs.get("ref_per_token_logps"),
                sampler_logprobs=inputs.get("sampling_per_token_logps"),
                temperature=self.temperature,
                support=support,
                num_tokens=tokens_per_rank * steps / self.args.steps_per_generation,
                accumulation_steps=steps,
                config=_loss_config(self),
            )
            losses.append(output.loss)
            # TRL masks by multiplying, so an unscored tool token must not overflow its ratio.
            return output.logprobs.where(mask != 0, 0 if old_logprobs is None else old_logprobs), output.entropy

        stand_in = _StandIn(self, model, inputs["completion_ids"].shape[1], score)
        super()._compute_loss(stand_in, inputs)  # on detached [B, T] values, for the logs alone
        (loss,) = losses
        return loss + self.router_aux_loss_coef * stand_in.aux_loss / steps if self.aux_loss_enabled else loss


@functools.cache
def _warn_of_untested_version() -> None:
    warnings.warn(
        f"grpo_ops: the drop-in's loss is that of TRL 1.20, and TRL {trl.__version__} is installed. TRL's own loss "
        "runs instead, on log-probs from grpo_ops. No logits are built, but a trainable head takes one more GEMM.",
        stacklevel=3,
    )


def _let_copies_run_themselves(module: nn.Module) -> None:
    """Rebinds TRL's patched forward, so that a `deepcopy` of the model runs the copy's own weights.

    Unless asked for its fused head, that forward calls the model that it was made for, even on a copy. A reference
    model made by `deepcopy` would then follow the policy, and the KL penalty would read 0.
    """
    patched = vars(module).get("forward")
    if not isinstance(patched, MethodType) or not inspect.isfunction(fused := patched.__func__):
        return
    if (original := inspect.getclosurevars(fused).nonlocals.get("original_forward")) is None:
        return
    # accelerate's hooks leave a partial of the module in place of a method.
    is_partial = isinstance(original, functools.partial) and original.args == (module,) and not original.keywords
    if not is_partial and getattr(original, "__self__", None) is not module:
        return  # no copy of this model could run itself, with or without TRL
    unbound = original.func if is_partial else original.__func__
    only_fused = set(inspect.signature(fused, follow_wrapped=False).parameters) - _MODEL_ARGUMENTS

    @functools.wraps(fused)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("fused_lm_head"):
            return fused(self, *args, **kwargs)
        return unbound(self, *args, **{name: value for name, value in kwargs.items() if name not in only_fused})

    module.forward = MethodType(forward, module)


def _function_of(method: object) -> object:
    return getattr(method, "__func__", method)


def _loss_config(trainer: GRPOTrainer) -> LossConfig:
    """Reads the settings for this step. As in TRL, the trainer's attributes win, since callbacks may schedule them."""
    names = [field.name for field in dataclasses.fields(LossConfig)]
    settings = {name: getattr(trainer if hasattr(trainer, name) else trainer.args, name) for name in names}
    settings["epsilon"] = trainer.epsilon_low
    settings["vllm_importance_sampling_correction"] &= trainer.use_vllm
    is_gated = trainer.use_adaptive_entropy and trainer._last_world_entropy > trainer.args.entropy_target
    if is_gated or not trainer._entropy_bonus_enabled:
        settings["entropy_coef"] = 0.0
    return LossConfig(**settings)


@dataclasses.dataclass
class _StandIn:
    """Takes the model's place in TRL's code, and answers the call that TRL makes to its own fused head."""

    trainer: GRPOTrainer
    model: nn.Module
    completion_width: int
    score: _Score
    aux_loss: Tensor | None = None

    def __call__(self, *, input_ids: Tensor, attention_mask: Tensor, **inputs: Any) -> SimpleNamespace:
        if not inputs.pop("fused_lm_head", False) or inputs.pop("labels", None) is None:
            raise RuntimeError(
                f"TRL {trl.__version__} asks its model for log-probs in a way that the drop-in does not know. Use "
                "TRL 1.20, or write the step on grpo_ops.completion_forward and grpo_ops.grpo_loss."
            )
        start = input_ids.shape[1] - self.completion_width  # of the completions
        support = inputs.pop("support_ids", None)
        multiple = self.trainer.pad_to_multiple_of or 1
        config = self.trainer.model.config.get_text_config()
        ids = input_ids if all(map(shares_prefixes, {self.trainer.model, self.model})) else None  # policy and reference
        kept = attention_mask
        if inputs.get("pixel_values") is not None:
            kept = _with_masked_images(attention_mask, input_ids, self.trainer.model.config)
        layout = Layout.of(kept[:, :start], kept[:, start:], multiple, always_moves=False, ids=ids)
        wants_aux_loss = inputs.pop("output_router_logits", False)
        if getattr(config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # the model's own balancing loss fails if no layer is sparse
        if wants_aux_loss or not layout.moves:
            inputs["attention_mask"] = attention_mask
        with contextlib.ExitStack() as stack:
            if self.trainer.args.cast_lm_head_to_fp32:
                stack.enter_context(_head_outside_autocast(self.model))
            router_logits = stack.enter_context(_router_logits_of(self.model)) if wants_aux_loss else []
            stack.enter_context(_counting_tokens(self.trainer._unlogged_tokens, layout.live.numel()))
            output = forward_in_layout(self.model, input_ids, layout, inputs)
        support = None if support is None else support[:, start:]
        logprobs, entropy = self.score(output.logits, input_ids[:, start:], attention_mask[:, start:], support)
        if wants_aux_loss:
            self.aux_loss = _balancing_loss(config, router_logits, attention_mask.gather(1, layout.source))
        return SimpleNamespace(log_probs=logprobs, entropy=entropy, aux_loss=self.aux_loss)


def _with_masked_images(mask: Tensor, ids: Tensor, config: Any) -> Tensor:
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
    counts.update({_TRUNK_TOKENS: total - saved, _BATCH_TOKENS: total})


@contextlib.contextmanager
def _router_logits_of(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that holds the backbone's router logits once the block ends.

    It asks the backbone for them, as TRL does, and hides them from the model around it.
    """
    inner: Any = base_model_of(language_model(model))
    backbone, calls = inner.base_model, []
    found: list[Tensor] = []

    def ask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"output_router_logits": True}

    def take(_: nn.Module, args: Any, output: Any) -> Any:
        calls.append(output.router_logits or ())
        return dataclasses.replace(output, router_logits=None)

    with (
        backbone.register_forward_pre_hook(ask, with_kwargs=True),
        backbone.register_forward_hook(take),
    ):
        yield found
    if not calls:
        raise RuntimeError(f"{type(inner).__name__} never called its base_model, which gives the router logits")
    found += calls[-1]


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


def regrouped(batches: list[dict[str, Any]], span: int) -> list[dict[str, Any]]:
    """Rows move only within each run of `span` micro-batches."""
    from trl.trainer import utils

    # TRL guesses the pixels' layout from their sizes, so it must see all rows, as it did before it split them.
    whole = {name: _joined(name, [batch[name] for batch in batches]) for name in batches[0]}
    whole = utils.split_pixel_values_by_grid(whole)
    whole = utils.permute_sequence_dict(whole, _by_prompt(whole, span * len(batches[0]["prompt_ids"])))
    cut = [utils.unsplit_pixel_values_by_grid(batch) for batch in utils.split_tensor_dict(whole, len(batches))]
    # TRL would give the vision tower an empty batch, and going around the tower would leave other ranks waiting.
    lacks_images = any(batch.get("pixel_values") is not None and not any(batch["num_images"]) for batch in cut)
    return batches if lacks_images else cut


def _by_prompt(batch: dict[str, Any], run: int) -> Tensor:
    """The order that sorts each `run` of rows."""
    prompts, images = batch["prompt_ids"].tolist(), batch.get("pixel_values")
    sums = (
        [0.0] * len(prompts)
        if images is None
        else torch.stack([each.sum(dtype=torch.float32) for each in images]).tolist()
    )
    return torch.tensor(sorted(range(len(prompts)), key=lambda row: (row // run, prompts[row], sums[row])))


def _joined(name: str, values: list[Any]) -> Any:
    """TRL has cut each micro-batch's columns at its longest completion."""
    if values[0] is None or getattr(values[0], "ndim", None) == 0:
        return values[0]
    if not all(isinstance(value, Tensor) for value in values):
        return [row for value in values for row in value]
    if len({value.shape[1:] for value in values}) == 1:
        return torch.cat(values)
    columns = [value.transpose(0, 1) for value in values]
    padded = torch.nn.utils.rnn.pad_sequence(columns, padding_value=_PADDING.get(name, 0))
    return padded.flatten(1, 2).transpose(0, 1)
