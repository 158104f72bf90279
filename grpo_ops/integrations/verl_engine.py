"""verl's FSDP engine, with each batch of its old, reference and training passes run by one plan.

`PlannedEngine` replaces `forward_backward_batch` alone, so the model, the optimiser, checkpoints and weight sync stay
verl's. The loss is verl's own function, which meets our log-probs in one of two ways:

- Most objectives are sums over rows, divided by counts of the whole step. The function then runs on the rows of each
  pass, and afterwards on the detached scores of each of verl's micro-batches, for the metrics.
- The others depend on the cut, as KL-Cov does on the top tokens of a micro-batch. All rows are scored first, the
  function is differentiated on verl's micro-batches, and the passes then train on the scores times those slopes.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo import core_algos
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine import FSDPEngineWithLMHead
from verl.workers.engine.utils import postprocess_batch_func
from verl.workers.utils.losses import ppo_loss

from grpo_ops.distributed.data_parallel import Ranks
from grpo_ops.integrations.verl_batch import MicroBatch, VerlBatch, as_verl_s_batch, setting, why_not_rows
from grpo_ops.sharing.running import PLAIN, TOKEN_WISE
from grpo_ops.step.runner import Part, PassResult, Results, Runner
from grpo_ops.step.scoring import Scoring

LossFunction = Callable[..., tuple[Tensor, dict[str, Any]]]
Output = dict[str, Any]  # a `model_output`, a `loss` and `metrics`

_SUMS_OVER_ROWS = {"vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "cispo", "dro"}
# dro and kl_cov penalise the log-ratio itself, whatever the advantage.
_FLAT_AT_ZERO_ADVANTAGE = (_SUMS_OVER_ROWS - {"dro"}) | {"clip_cov", "geo_mean", "bypass_mode"}
# Settings of a batch that need the logits themselves, or a forward pass that goes around the head.
_NEEDS_OWN_CODE = "use_fused_kernels", "calculate_sum_pi_squared", "distillation_use_topk"


class _Objective(NamedTuple):
    """What is known of verl's `ppo_loss` under one config. Of a user's own policy loss, nothing is."""

    is_sum_over_rows: bool
    is_flat_at_zero_advantage: bool
    trains_entropy: bool

    @classmethod
    def of(cls, config: Any, data: TensorDict) -> "_Objective":
        name = config.policy_loss.get("loss_mode", "vanilla")
        name = name if core_algos.get_policy_loss_fn(name).__module__ == core_algos.__name__ else None
        divides_by_width = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
        trains_entropy = bool(setting(data, "calculate_entropy") and config.entropy_coeff)
        trains_kl = config.use_kl_loss and config.kl_loss_coef
        return cls(
            name in _SUMS_OVER_ROWS and not divides_by_width and setting(data, "global_batch_size") is not None,
            name in _FLAT_AT_ZERO_ADVANTAGE and not trains_entropy and not trains_kl,
            trains_entropy,
        )


class _CannotPlan(Exception):
    """All ranks raise it together, before any gradient changes. The message is a clause, to follow "because"."""


class PlannedEngine(FSDPEngineWithLMHead):
    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Output:
        try:
            return self._run_by_plan(data, loss_function, trains=not forward_only)
        except _CannotPlan as reason:
            _warn_of_own_code(str(reason))
        return super().forward_backward_batch(data, loss_function, forward_only)

    def _why_not_served(self, data: TensorDict, loss_function: Any) -> str | None:
        """What the settings and the batch tell. Whether the model shares, and enough, is found out later."""
        switches = {
            "ulysses_sequence_parallel_size is above 1": self.use_ulysses_sp,
            "enable_activation_offload is on": self.model_config.enable_activation_offload,
            "qat is on": self._qat_enabled,
            **{f"{name} is on": setting(data, name) for name in _NEEDS_OWN_CODE},
            # Another function may read the prompts' log-probs, which we do not compute.
            "the loss is not verl's ppo_loss": loss_function is not None and _config_of(loss_function) is None,
        }
        return next((why for why, holds in switches.items() if holds), None) or why_not_rows(data)

    def _run_by_plan(self, data: TensorDict, loss_function: Any, trains: bool) -> Output:
        ranks, device = Ranks(self.get_data_parallel_group()), torch.empty(0, device=get_device_id()).device
        if why := next(filter(None, ranks.gather(self._why_not_served(data, loss_function))), None):
            raise _CannotPlan(why)
        batch = VerlBatch(data, self.get_data_parallel_group(), ranks)
        runner = Runner(self.module, batch.rows, ranks, batch.max_tokens, inputs={}, device=device)
        scoring = Scoring(batch.temperature, with_entropy=batch.has_entropy)
        is_mixed = self._autocast_dtype != torch.float32
        with torch.autocast(get_device_name(), self._autocast_dtype, enabled=is_mixed), runner:
            # With images, the form is only presumed. If it were plain, our padded passes would be slower than verl's.
            form = runner.tried_form if runner.form.form == TOKEN_WISE else runner.form
            if form.form == PLAIN:
                raise _CannotPlan(f"the model shares no prefixes: {form.why}")
            if trains:
                outputs = self._train(runner, batch, scoring, loss_function)
            else:
                results = runner.run(batch.scored, scoring.scores)
                outputs = [self._output(each, results, loss_function) for each in batch.micro_batches]
        if trains and not setting(data, "return_model_output"):
            outputs = [{"loss": each["loss"], "metrics": each["metrics"]} for each in outputs]
        output = postprocess_batch_func(outputs, [each.numbers for each in batch.micro_batches], data)
        # verl averages each list over ranks and optimiser steps.
        output["metrics"]["sharing/trunk_tokens"] = [sum(ranks.gather(runner.tokens_run))]
        output["metrics"]["sharing/batch_tokens"] = [batch.tokens]
        return output

    def _train(self, runner: Runner, batch: VerlBatch, scoring: Scoring, loss_function: LossFunction) -> list[Output]:
        objective = _Objective.of(_config_of(loss_function), batch.data)
        trained = batch.with_advantage if objective.is_flat_at_zero_advantage else batch.scored
        others = sorted(set(batch.scored) - set(trained))
        names = ("logprobs", "entropy") if objective.trains_entropy else ("logprobs",)  # of the scores that train

        def own_loss(part: Part) -> PassResult:
            scores = scoring.scores(part).results
            model_output, data = as_verl_s_batch(part, {name: scores[name] for name in names}, batch.counts)
            return PassResult(self._loss(loss_function, model_output, data)[0], scores)

        def scores_times_slopes(part: Part) -> PassResult:
            scores = scoring.scores(part).results
            terms = [scores[name] * cast(Tensor, part.values(f"slope at {name}")) for name in names]
            return PassResult(torch.stack(terms).sum())

        if objective.is_sum_over_rows:
            results = runner.run(others, scoring.scores) | runner.run(trained, own_loss, backward=self._backward)
            return [self._output(each, results, loss_function) for each in batch.micro_batches]

        if runner.cost_of_two_passes(batch.scored) >= batch.tokens:
            raise _CannotPlan("the objective takes two passes, and the rows share too little to pay for that")
        results = runner.run(others, scoring.scores)
        same_draws = runner.same_draws_later()  # Clip-Cov draws its tokens between the two runs
        results |= runner.run(trained, scoring.scores)
        outputs = [self._output(each, results, loss_function, slopes_of=names) for each in batch.micro_batches]
        with same_draws:
            runner.run(trained, scores_times_slopes, backward=self._backward)
        return outputs

    def _output(
        self,
        micro_batch: MicroBatch,
        results: Results,
        loss_function: LossFunction | None,
        slopes_of: tuple[str, ...] = (),
    ) -> Output:
        """What verl's `forward_step` gives. The rows keep the loss's gradient for each score in `slopes_of`."""
        scores = micro_batch.scores(results, get_device_id())
        output = {"model_output": micro_batch.model_output(scores), "loss": 1.0, "metrics": {}}
        if loss_function is None:
            return output
        leaves = {name: scores[name].detach().requires_grad_() for name in slopes_of}
        model_output, data = micro_batch.model_output(scores | leaves), micro_batch.data.to(get_device_id())
        loss, metrics = self._loss(loss_function, model_output, data)
        if leaves:
            slopes = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
            micro_batch.assign(slopes, [f"slope at {name}" for name in slopes_of])
        return output | {"loss": loss.item(), "metrics": metrics}

    def _loss(self, function: LossFunction, model_output: dict[str, Tensor], data: TensorDict) -> tuple[Tensor, Any]:
        return function(model_output=model_output, data=data, dp_group=self.get_data_parallel_group())

    def _backward(self, loss: Tensor) -> None:
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()


def engine_in_place_of(stock: type) -> type:
    """Our engine for verl's FSDP one. Any other stays as it is, but says so if it is used."""
    if stock is FSDPEngineWithLMHead:
        return PlannedEngine

    def initialize(self: object) -> None:
        _warn_of_own_code(f"its engine is {stock.__name__}, and not that of the strategies fsdp and fsdp2")
        stock.initialize(self)  # type: ignore[attr-defined]

    return type(stock.__name__, (stock,), {"initialize": initialize})


def _config_of(loss_function: Any) -> Any:
    is_stock = isinstance(loss_function, functools.partial) and loss_function.func is ppo_loss
    return loss_function.keywords.get("config") if is_stock else None


@functools.cache
def _warn_of_own_code(why: str) -> None:
    warnings.warn(f"grpo_ops: verl's own code runs, and shares no prefixes, because {why}.", stacklevel=1)
