"""A drop-in replacement for TRL's `GRPOTrainer`.

TRL calls `training_step` once for each micro-batch. The drop-in only collects those, and at the last of an optimiser
step it runs all their rows by one plan (`trl_plan.py`). TRL's own loss then runs on the detached scores of each
micro-batch, for its logs and its entropy controller.

Where no plan applies, TRL's micro-batches run as they are, through a stand-in for the model (`trl_calls.py`). If the
loss is TRL's stock one, the stand-in computes it with `grpo_loss`, in the same sweep. If a subclass or another release
may have changed it, TRL's own loss trains, on our log-probs.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from grpo_ops.api.grpo import grpo_loss
from grpo_ops.api.logprobs import selective_log_softmax
from grpo_ops.distributed.data_parallel import accumulating, ranks_of, without_accelerate_s_sync
from grpo_ops.integrations.trl_calls import TOKEN_METRICS, Score, StandIn
from grpo_ops.integrations.trl_plan import KnownScores, ScoringCall, loss_arguments, score_by_plan, train_by_plan
from grpo_ops.losses.config import LossConfig
from grpo_ops.step.forward import shares_prefixes
from grpo_ops.step.rollouts import check_max_tokens

__all__ = ["GRPOTrainer"]

_TESTED_VERSION, _OLDEST_VERSION = (1, 20), (1, 15)

try:
    import transformers
    import trl
    from accelerate.utils.memory import clear_device_cache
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

# Arguments of TRL's forward that the model's own forward takes too.
_MODEL_ARGUMENTS = {"labels", "shift_labels", "num_items_in_batch"}


class _CollectingTrainer(transformers.Trainer):
    """Lies below TRL's trainer, whose `training_step` thus still counts and times each micro-batch."""

    _micro_batches: list[dict[str, Any]]  # of this optimiser step, so far

    def training_step(self: Any, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if not self._micro_batches and not self._may_plan():
            return super().training_step(model, inputs, num_items_in_batch)
        getattr(self.optimizer, "train", lambda: None)()  # a schedule-free optimiser has modes too
        self._micro_batches.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        micro_batches, self._micro_batches = self._micro_batches, []
        if (interval := self.args.torch_empty_cache_steps) and self.state.global_step % interval == 0:
            clear_device_cache()
        return self._take_step(model, micro_batches)


class GRPOTrainer(trl.GRPOTrainer, _CollectingTrainer):
    """TRL's trainer, with the same arguments, logs and checkpoints, which runs each step through grpo_ops.

    Args:
        max_tokens: The most distinct tokens in one pass. By default, as many as TRL's largest micro-batch would hold.
    """

    def __init__(self, *args: Any, max_tokens: int | None = None, **kwargs: Any) -> None:
        if max_tokens is not None:
            check_max_tokens(max_tokens)
        super().__init__(*args, **kwargs)
        self.max_tokens, self._micro_batches, self._is_scoring = max_tokens, [], False
        self._unlogged_tokens = collections.Counter[str]()
        if _VERSION != _TESTED_VERSION:
            _warn_of_untested_version()
        for module in self.model.modules():
            _let_copies_run_themselves(module)

    @functools.wraps(trl.GRPOTrainer.train)
    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._micro_batches = []  # an earlier run may have stopped within a step
        return super().train(*args, **kwargs)

    def _may_plan(self) -> bool:
        """Whether rows may change their micro-batch and rank, and leave the update as it is."""
        layout = getattr(self.accelerator, "parallelism_config", None)
        return (
            self._is_stock([*_PARTS_OF_THE_LOSS, *_AROUND_THE_LOSS])
            and shares_prefixes(self.model)
            and not any(isinstance(each, _BatchNorm) and each.training for each in self.model.modules())
            and "lomo" not in self.args.optim  # it updates in every backward pass
            and getattr(layout, "non_data_parallel_size", 1) == 1
            and ranks_of(self.model_wrapped, None, trains=True).size == self.accelerator.num_processes
        )

    def _is_stock(self, methods: Iterable[str]) -> bool:
        """Whether these methods are those of the release that we know. Another may have changed a formula."""
        known = {*GRPOTrainer.__mro__}
        owners = [self, *(each for each in type(self).__mro__ if each not in known)]
        return _VERSION == _TESTED_VERSION and not any(name in vars(each) for each in owners for name in methods)

    def _take_step(self, model: nn.Module, micro_batches: list[dict[str, Any]]) -> Tensor:
        # As in transformers' own step, DeepSpeed must not divide by the accumulation steps again.
        options = {"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}
        backward = functools.partial(self.accelerator.backward, **options)
        scores = train_by_plan(self, model, micro_batches, _loss_config(self), backward)
        losses = []
        for at, inputs in enumerate(micro_batches):
            with contextlib.ExitStack() as stack:
                if at < len(micro_batches) - 1:  # TRL moves its entropy coefficient whenever gradients sync
                    stack.enter_context(without_accelerate_s_sync())
                    stack.enter_context(accumulating(model))
                loss = self.compute_loss(model if scores is None else scores[at], inputs)
                if scores is None:
                    backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum().to(self.args.device)

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        self._is_scoring = True  # all ranks are here together, which a plan needs
        try:
            return super()._generate_and_score_completions(*args, **kwargs)
        finally:
            self._is_scoring = False

    def _get_per_token_logps_and_entropies(
        self,
        model: "nn.Module | StandIn | KnownScores",
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if isinstance(model, KnownScores):
            return model
        wants_more = compute_entropy or args or kwargs.get("compute_aux_loss") or torch.is_grad_enabled()
        if isinstance(model, nn.Module) and self._is_scoring and not wants_more and self._may_plan():
            call = ScoringCall(input_ids, attention_mask, logits_to_keep, kwargs)
            if (logprobs := score_by_plan(self, model, call, batch_size or len(input_ids))) is not None:
                return logprobs, None, None

        def score(logits: Tensor, tokens: Tensor, mask: Tensor, support: Tensor | None) -> tuple[Tensor, Tensor | None]:
            settings = {"mask": mask, "temperature": self.temperature, "support": support}
            if compute_entropy:
                return selective_log_softmax(logits, tokens, return_entropy=True, **settings)
            return selective_log_softmax(logits, tokens, **settings), None

        stand_in = model if isinstance(model, StandIn) else self._stand_in(model, logits_to_keep, score)
        return super()._get_per_token_logps_and_entropies(
            stand_in, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, *args, **kwargs
        )

    def _stand_in(self, model: nn.Module, completion_width: int, score: Score) -> StandIn:
        return StandIn(self, model, completion_width, score, self._is_stock([*_PARTS_OF_THE_LOSS, *_AROUND_THE_LOSS]))

    def _compute_loss(self, model: "nn.Module | KnownScores", inputs: dict[str, Any]) -> Tensor:
        # Neither evaluation nor an entropy quantile, which needs every score first, gains from a single pass.
        is_one_pass = self.model.training and self.top_entropy_quantile >= 1
        is_own_loss = super()._compute_loss.__func__ is trl.GRPOTrainer._compute_loss
        if isinstance(model, nn.Module) and is_one_pass and is_own_loss and self._is_stock(_PARTS_OF_THE_LOSS):
            loss = self._fused_loss(model, inputs)
        else:
            loss = super()._compute_loss(model, inputs)
        # Every rank gets here, whatever form its passes took: TRL has just reduced its own metrics.
        counts = torch.tensor([self._unlogged_tokens.pop(name, 0) for name in TOKEN_METRICS])
        totals = self.accelerator.reduce(counts.to(self.accelerator.device), reduction="sum").tolist()
        for name, total in zip(TOKEN_METRICS, totals, strict=True):
            self._metrics["train" if self.model.training else "eval"][name].append(total)
        return loss

    def _fused_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        losses = []

        def score(logits: Tensor, tokens: Tensor, _: Tensor, support: Tensor | None) -> tuple[Tensor, Tensor | None]:
            arguments = loss_arguments(self, inputs)
            settings = {"temperature": self.temperature, "support": support, "config": _loss_config(self)}
            output = grpo_loss(logits, tokens, **arguments, **settings)
            losses.append(output.loss)
            return KnownScores.for_logs(arguments, output.logprobs, output.entropy)[:2]

        stand_in = self._stand_in(model, inputs["completion_ids"].shape[1], score)
        super()._compute_loss(stand_in, inputs)  # on detached [B, T] values, for the logs alone
        (loss,), steps = losses, self.current_gradient_accumulation_steps
        return loss + self.router_aux_loss_coef * stand_in.aux_loss / steps if self.aux_loss_enabled else loss


def _signature_with_max_tokens() -> inspect.Signature:
    signature = inspect.signature(trl.GRPOTrainer.__init__)
    own = inspect.signature(GRPOTrainer.__init__).parameters["max_tokens"]
    return signature.replace(parameters=sorted([*signature.parameters.values(), own], key=lambda each: each.kind))


vars(GRPOTrainer.__init__)["__signature__"] = _signature_with_max_tokens()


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
