"""`Rollouts`: one optimiser step's rows, which the library cuts into passes.

Whoever cuts a batch decides what can be shared, and must also keep the counts that each objective divides by. This
class does both, so that a step costs its distinct tokens and its gradient is that of the uncut batch:

    rollouts = Rollouts(prompt_ids, completion_ids, max_tokens=4096)
    rollouts.grpo_backward(model, advantages)
    optimizer.step()

Each method checks its arguments on all ranks together, and then hands `Row`s to a `Runner`.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from grpo_ops.api.grpo import check_config, prepare_batch
from grpo_ops.distributed import deepspeed
from grpo_ops.distributed.data_parallel import Ranks, ranks_of
from grpo_ops.distributed.wrappers import is_distributed, unwrapped
from grpo_ops.loss import LossOutput
from grpo_ops.losses import metrics
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import LossConfig
from grpo_ops.losses.evaluation import evaluate, high_entropy_tokens, may_have_gradient, token_weights
from grpo_ops.model.compile import policy_within
from grpo_ops.sharing.trunk import base_model_of
from grpo_ops.step.given import GivenRows, PerToken
from grpo_ops.step.rows import Row, cut_inputs, padded, rows_of
from grpo_ops.step.runner import Backward, Part, PassResult, Runner, scores_dtype
from grpo_ops.step.scoring import KNOWN_LOGPROBS, Scoring, assign, assign_mask, assign_objective, collected, rows_with

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Checked(NamedTuple):
    """One rank's rows, ready for a model."""

    rows: list[Row]
    inputs: dict[str, Any]  # of the model, that belong to no row
    mask: Tensor  # [B, T], on the device of the model's inputs
    temperature: float  # 1 if the rows have their own
    settings: dict[str, object]  # that must be the same on every rank with rows


class Rollouts:
    """This rank's rows of one optimiser step, in any order. All data-parallel ranks must make each call.

    Every per-token argument, here and in the methods, is a padded tensor or a list of lists. Every per-token result is
    `[B, T]`, in the order given, and 0 where masked.

    Args:
        prompt_ids: `[B, P]`, padded on either side. B may differ between ranks, or be 0.
        completion_ids: `[B, T]`, padded on the right.
        prompt_attention_mask: 0 on padding.
        completion_attention_mask: 0 on padding.
        mask: The tokens that are scored, and so 0 on tool output. By default, all that are not padding.
        temperature: As in `selective_log_softmax`.
        support: As in `selective_log_softmax`.
        max_tokens: The most distinct tokens in one pass, which bounds the memory. A longer row runs alone.
        group: The data-parallel ranks. By default, those of the model's wrapper.
        model_inputs: Such as images. They are cut with their rows.
    """

    def __init__(
        self,
        prompt_ids: PerToken,
        completion_ids: PerToken,
        *,
        prompt_attention_mask: PerToken | None = None,
        completion_attention_mask: PerToken | None = None,
        mask: PerToken | None = None,
        temperature: float | PerToken = 1.0,
        support: PerToken | None = None,
        max_tokens: int = 8192,
        group: "ProcessGroup | None" = None,
        **model_inputs: Any,
    ) -> None:
        self._max_tokens, self._group = max_tokens, group
        self._error: Exception | None = None
        try:
            check_max_tokens(max_tokens)
            masks = prompt_attention_mask, completion_attention_mask, mask
            self._given = GivenRows(prompt_ids, completion_ids, *masks, temperature, support, model_inputs)
        except (TypeError, ValueError) as error:
            if not is_distributed():
                raise
            self._error = error  # the other ranks go on to the first call, and would wait there

    @overload
    def logprobs(self, model: nn.Module, *, return_entropy: Literal[False] = ...) -> Tensor: ...

    @overload
    def logprobs(self, model: nn.Module, *, return_entropy: Literal[True]) -> tuple[Tensor, Tensor]: ...

    def logprobs(self, model: nn.Module, *, return_entropy: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Each scored token's log-prob, and if asked its entropy, without gradients."""
        ranks = ranks_of(model, self._group, trains=False)
        with ranks.failing_together():
            own = self._checked(model, ranks)
        own = _agreed(ranks, own, call="logprobs", return_entropy=bool(return_entropy))
        with self._runner(model, own, ranks) as runner:
            results = runner.run(rows_with(own.mask), Scoring(own.temperature, bool(return_entropy)).scores)
        scores = functools.partial(collected, results, rows=range(len(own.rows)), like=own.mask, dtype=runner.dtype)
        return (scores("logprobs"), scores("entropy")) if return_entropy else scores("logprobs")

    def grpo_backward(
        self,
        model: nn.Module,
        advantages: PerToken | Sequence[float],
        *,
        old_logprobs: PerToken | None = None,
        ref_logprobs: PerToken | None = None,
        sampler_logprobs: PerToken | None = None,
        config: LossConfig | None = None,
        score_all: bool = True,
        backward: Backward | None = None,
    ) -> LossOutput:
        """Adds to `.grad` what one `grpo_loss` over all ranks' rows would. Its arguments are those of `grpo_loss`.

        Args:
            score_all: Rows that can have no gradient get no backward pass. With False they are not run at all: they
                read 0, and are missing from the loss and the metrics, but not from the denominators.
            backward: Replaces `loss.backward()`, as for a `GradScaler` or accelerate. It is called once for each pass.

        Returns:
            The whole step's loss and metrics, and this rank's log-probs and entropies, all detached.
        """
        config = LossConfig() if config is None else config
        ranks = ranks_of(model, self._group, trains=True)
        with ranks.failing_together():
            own = self._checked(model, ranks)
            backward = _backward_for(model, backward, ranks)
            known = dict(zip(KNOWN_LOGPROBS, (old_logprobs, ref_logprobs, sampler_logprobs), strict=True))
            batch = self._batch(own.mask, scores_dtype(model), advantages, known, config, ranks)
            own.settings.update({f"whether {name} is given": each is not None for name, each in known.items()})
        own = _agreed(ranks, own, call="grpo_backward", config=config, score_all=bool(score_all))
        scoring, has_quantile = Scoring(own.temperature), config.top_entropy_quantile < 1
        trained = rows_with(may_have_gradient(batch))
        others = sorted(set(rows_with(own.mask)) - set(trained)) if score_all or has_quantile else []

        with self._runner(model, own, ranks) as runner:
            results = runner.run(others, scoring.scores)
            scores = functools.partial(collected, results, rows=range(len(own.rows)), like=own.mask, dtype=batch.dtype)
            if has_quantile:  # it needs every entropy before the first gradient
                with runner.same_draws_later():
                    results |= runner.run(trained, scoring.scores)
            batch.weights = _weights_in_step(batch, scores("entropy") if has_quantile else None, ranks)
            assign_objective(own.rows, batch)
            results |= runner.run(trained, functools.partial(scoring.loss, config), backward=backward)
        counted = list(range(len(own.rows))) if score_all or has_quantile else trained
        return _output(batch, counted, scores("logprobs"), scores("entropy"), ranks)

    def loss_backward(
        self, model: nn.Module, fn: Callable[..., Tensor], *others: PerToken, backward: Backward | None = None
    ) -> Tensor:
        """Adds to `.grad` the gradient of your own loss, summed over all ranks' rows, and returns that sum, detached.

        Args:
            fn: `fn(logits, tokens, mask, *others)` gets some whole rows, and returns the sum of their losses, already
                divided by any count of the whole step. The logits are deferred, and divided by the temperature.
                Ranks call it unequally often, so it must make no collective, as a sharded teacher would.
            others: Tensors of B rows without a gradient, which are cut and moved with the rows. Per-token ones are
                padded with 0 to the step's largest T, as the logits are.
            backward: As in `grpo_backward`.
        """
        ranks = ranks_of(model, self._group, trains=True)
        with ranks.failing_together():
            own = self._checked(model, ranks)
            backward = _backward_for(model, backward, ranks)
            if not callable(fn):
                raise TypeError(f"fn is a {type(fn).__name__}; expected a function")
            tensors = {f"others[{at}]": self._other(f"others[{at}]", each) for at, each in enumerate(others)}
        own = _agreed(ranks, own, call="loss_backward", **{"the number of others": len(others)})
        width, per_token = _widths_in_step(own.mask, tensors, ranks)
        for at, row in enumerate(own.rows):
            row.first_scored = 0  # `fn` may read any of the completion's logits
            row.values |= {name: each[at] for name, each in tensors.items()}
        scoring, losses = Scoring(own.temperature), []

        def score(part: Part) -> PassResult:
            temperature, mask = scoring.temperature_of(part), part.values("mask")
            if isinstance(temperature, Tensor):
                logits = part.logits / temperature[..., None]
            else:
                logits = part.logits if temperature == 1 else part.logits / temperature
            parts = (padded([row.values[name] for row in part.rows], per_token.get(name)) for name in tensors)
            loss = fn(logits, part.tokens, mask, *(each.to(logits.device) for each in parts))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
                raise ValueError(f"fn returned {found}; expected a tensor of one number, the sum over its rows")
            if not loss.requires_grad and loss != 0:
                raise ValueError(f"fn returned {loss.item():.3g} without a gradient; expected a function of the logits")
            losses.append(loss.detach().reshape(()))
            return PassResult(loss.reshape(()))

        with self._runner(model, own, ranks, width) as runner:
            runner.run(range(len(own.rows)), score, backward=backward)
        total = sum(ranks.gather(sum(map(float, losses))))
        return torch.tensor(total, dtype=runner.dtype, device=own.mask.device)

    def _checked(self, model: nn.Module, ranks: Ranks) -> _Checked:
        if self._error is not None:
            raise self._error
        given, policy = self._given, policy_within(model)
        base = base_model_of(policy)
        given.check_vocabulary(base)
        if unwrapped(model) is policy:
            given.check_input_names(base)
        devices = given.device, next(model.parameters()).device  # FSDP may offload its parameters
        device = next((each for each in devices if each.type not in ("cpu", "meta")), ranks.device)
        rows = rows_of(given.ids, given.attention_mask, given.prompt_width)
        inputs = cut_inputs(base, rows, given.attention_mask, given.prompt_width, given.model_inputs)
        assign_mask(rows, given.mask)
        assign(rows, support=given.support)
        settings: dict[str, object] = {"whether support is given": given.support is not None}
        if isinstance(given.temperature, Tensor):
            assign(rows, temperature=given.temperature.to(scores_dtype(model)))
            return _Checked(rows, inputs, given.mask.to(device), 1.0, settings | {"temperature": "a tensor"})
        return _Checked(
            rows, inputs, given.mask.to(device), given.temperature, settings | {"temperature": given.temperature}
        )

    def _runner(self, model: nn.Module, own: _Checked, ranks: Ranks, width: int = 0) -> Runner:
        device = own.mask.device
        return Runner(model, own.rows, ranks, self._max_tokens, inputs=own.inputs, device=device, least_width=width)

    def _batch(
        self,
        mask: Tensor,
        dtype: torch.dtype,
        advantages: PerToken | Sequence[float],
        known: dict[str, Any],
        config: LossConfig,
        ranks: Ranks,
    ) -> Batch:
        given = self._given
        known = {
            name: each if each is None else given.per_token(name, each, dtype=dtype) for name, each in known.items()
        }
        check_config(config, known["ref_logprobs"], known["sampler_logprobs"])
        advantages = given.per_row_or_token("advantages", advantages, dtype)
        counts = dict.fromkeys(("num_tokens", "num_sequences"))
        return prepare_batch(mask, advantages, known, None, counts, 1, ranks.group, config).over(mask, mask, dtype)

    def _other(self, name: str, value: PerToken) -> Tensor:
        tensor = self._given.per_row_or_token(name, value, None)
        if type(tensor) is not Tensor or tensor.requires_grad:
            raise ValueError(
                f"{name} is a {type(tensor).__name__} with requires_grad={tensor.requires_grad}; expected a plain "
                "tensor without a gradient"
            )
        return tensor


def check_max_tokens(max_tokens: object) -> None:
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, numbers.Integral):
        raise TypeError(f"max_tokens is a {type(max_tokens).__name__}; expected an int")
    if int(max_tokens) < 1:
        raise ValueError(f"max_tokens is {max_tokens}; expected 1 or more")


def _agreed(ranks: Ranks, own: _Checked, **call: object) -> _Checked:
    """Raises unless the ranks make the same call. One without rows takes the others' temperature."""
    calls, settings = zip(*ranks.gather((call, own.settings if own.rows else None)), strict=True)
    given = {rank: each for rank, each in enumerate(settings) if each is not None}
    for tables in (dict(enumerate(calls)), given):
        first = min(tables, default=0)
        for rank, table in tables.items():
            if name := next((name for name in tables[first] if table.get(name) != tables[first][name]), None):
                raise ValueError(
                    f"{name} is {table.get(name)!r} on rank {rank} and {tables[first][name]!r} on rank {first}; "
                    "expected the same on all ranks"
                )
    temperature = next((each["temperature"] for each in given.values()), None)
    return own._replace(temperature=temperature) if isinstance(temperature, float) else own


def _backward_for(model: nn.Module, backward: Backward | None, ranks: Ranks) -> Backward:
    if backward is not None and not callable(backward):
        raise TypeError(f"backward is a {type(backward).__name__}; expected a function of the loss")
    if not torch.is_grad_enabled():
        raise RuntimeError("Gradients are off; expected a backward call outside torch.no_grad and inference_mode")
    if not any(each.requires_grad for each in model.parameters()):
        raise ValueError(f"This {type(model).__name__} has no parameter that requires grad; expected one that trains")
    engine: Any = next((each for each in model.modules() if deepspeed.is_engine(each)), None)
    run = backward or (Tensor.backward if engine is None else engine.backward)
    return lambda loss: run(loss * ranks.size)  # the wrapper averages over the ranks


def _weights_in_step(batch: Batch, entropy: Tensor | None, ranks: Ranks) -> Tensor:
    """The weights of this rank's tokens in the loss of all ranks' rows."""
    kept = high_entropy_tokens(batch, entropy)
    counts = ranks.gather((int(batch.live.sum()), batch.sequences, int(kept.sum())))
    tokens, sequences, kept_count = (batch.zero + sum(each) for each in zip(*counts, strict=True))
    # bnpo divides by the tokens of its own batch, which here is the step's, as dapo does.
    config = replace(batch.config, loss_type="dapo") if batch.config.loss_type == "bnpo" else batch.config
    whole = replace(batch, num_tokens=tokens, num_sequences=sequences, config=config)
    return token_weights(whole.over(batch.mask, batch.mask, batch.dtype), kept, kept_count.clamp(min=1))


def _output(batch: Batch, counted: list[int], logprobs: Tensor, entropy: Tensor, ranks: Ranks) -> LossOutput:
    """The loss and metrics of all ranks' `counted` rows, from their scores."""
    tensors = {name: getattr(batch, name) for name in ("advantages", "weights", *KNOWN_LOGPROBS)}
    part = replace(batch, **{name: each[counted] for name, each in tensors.items() if each is not None})
    part = part.over(batch.mask[counted], batch.mask[counted], batch.dtype)
    objective = evaluate(part, logprobs[counted], entropy[counted])
    measured = metrics.measure(objective, entropy[counted]).T.tolist()
    own = dict(zip(metrics.metric_names(part, True), measured, strict=True))
    losses, tables = zip(*ranks.gather((float(objective.loss), own)), strict=True)
    names = dict.fromkeys(name for table in tables for name in table)
    combined = {name: metrics.combine(name, [table[name] for table in tables if name in table]) for name in names}
    values, counts = ({name: logprobs.new_tensor(combined[name][at]) for name in names} for at in (0, 1))
    return LossOutput(logprobs.new_tensor(sum(losses)), logprobs, entropy, values, counts)


def _widths_in_step(mask: Tensor, others: dict[str, Tensor], ranks: Ranks) -> tuple[int, dict[str, int]]:
    """The step's largest T, and that again for each of `others` whose second dimension is T on every rank."""
    gathered = ranks.gather((mask.shape, {name: (each.shape, each.dtype) for name, each in others.items()}))
    found = [(width, layouts) for (rows, width), layouts in gathered if rows]
    largest, per_token = max((width for width, _ in found), default=0), {}
    for name in others:
        if all(layouts[name][0][1:2] == (width,) for width, layouts in found):
            per_token[name] = largest
        leading = 2 if name in per_token else 1
        entries = {(tuple(layouts[name][0][leading:]), layouts[name][1]) for _, layouts in found}
        if len(entries) > 1:
            raise ValueError(f"{name} has entries of {entries} on the ranks; expected one shape and dtype, but for T")
    return largest, per_token
