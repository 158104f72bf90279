"""Runs the rows of TRL's micro-batches by one plan, and gives TRL's update.

Some of TRL's objectives divide by the counts of each micro-batch. Each token therefore gets its weight in its own
micro-batch (`token_weights`), and keeps that in whichever pass it runs.

Two terms need results first, and so a pass over all rows without gradients: the entropy quantile, and the routers'
balancing loss. The latter is `E * sum(share of the tokens * mean probability)` over a micro-batch's E experts. Only the
probabilities have a gradient, so once the shares are known, it too is a weighted sum over tokens.

Both entry points return None, on all ranks, where TRL's own micro-batches should run instead.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_ops.api.grpo import check_config, prepare_batch
from grpo_ops.distributed.data_parallel import Ranks, ranks_of
from grpo_ops.integrations import trl_calls
from grpo_ops.losses.batch import Batch
from grpo_ops.losses.config import LossConfig
from grpo_ops.losses.evaluation import may_have_gradient, token_weights
from grpo_ops.sharing.running import PLAIN
from grpo_ops.step.given import gaps_in
from grpo_ops.step.layout import PER_TOKEN
from grpo_ops.step.rows import Row, cut_inputs, rows_of
from grpo_ops.step.runner import Backward, Part, PassResult, Results, Runner
from grpo_ops.step.scoring import KNOWN_LOGPROBS, Scoring, assign, assign_mask, assign_objective, collected, rows_with

_NOT_FOR_THE_MODEL = "input_ids", "attention_mask", "labels", "fused_lm_head", "support_ids"


class KnownScores(NamedTuple):
    """A micro-batch's detached results. Given in the model's place, they make TRL's loss write its logs."""

    logprobs: Tensor
    entropy: Tensor | None
    aux_loss: Tensor | None = None

    @classmethod
    def for_logs(cls, arguments: dict[str, Any], logprobs: Tensor, *others: Tensor | None) -> "KnownScores":
        # TRL masks by multiplying, so an unscored tool token must not overflow its ratio.
        old = arguments["old_logprobs"]
        return cls(logprobs.where(arguments["mask"] != 0, 0 if old is None else old), *others)


class ScoringCall(NamedTuple):
    """The arguments of TRL's `_get_per_token_logps_and_entropies`."""

    ids: Tensor
    attention_mask: Tensor
    completion_width: int
    others: dict[str, Any]

    @classmethod
    def of(cls, inputs: dict[str, Any]) -> "ScoringCall":
        """The call that TRL's loss makes for a micro-batch."""
        ids, mask = (torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        others = {name: inputs[name] for name in inspect.signature(_trl_s_scoring()).parameters if name in inputs}
        return cls(ids, mask, inputs["completion_ids"].shape[1], others)

    @property
    def prompt_width(self) -> int:
        return self.ids.shape[1] - self.completion_width


def loss_arguments(trainer: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `grpo_loss` for one micro-batch. TRL counts the tokens of a generation, and not of a step."""
    steps = trainer.current_gradient_accumulation_steps
    tokens_per_rank = inputs["num_items_in_batch"].clamp(min=1) / trainer.accelerator.num_processes
    return {
        "advantages": inputs["advantages"],
        "mask": inputs["completion_mask"] * inputs.get("tool_mask", 1),
        "old_logprobs": inputs.get("old_per_token_logps"),
        "ref_logprobs": inputs.get("ref_per_token_logps"),
        "sampler_logprobs": inputs.get("sampling_per_token_logps"),
        "num_tokens": tokens_per_rank * steps / trainer.args.steps_per_generation,
        "accumulation_steps": steps,
    }


def score_by_plan(trainer: Any, model: nn.Module, call: ScoringCall, batch_size: int) -> Tensor | None:
    """The old or the reference log-probs of a generation's rows."""
    with _running(trainer, model, [call], batch_size * call.ids.shape[1], has_router_loss=False) as step:
        if step is None:
            return None
        mask = call.attention_mask[:, call.prompt_width :]
        assign_mask(step.rows, mask)
        results = step.runner.run(rows_with(mask), Scoring(trainer.temperature, with_entropy=False).scores)
    _count_tokens(trainer, step.runner, call.attention_mask.split(batch_size))
    return collected(results, "logprobs", range(len(mask)), mask, step.runner.dtype)


def train_by_plan(
    trainer: Any, model: nn.Module, micro_batches: list[dict[str, Any]], config: LossConfig, backward: Backward
) -> list[KnownScores] | None:
    """Takes an optimiser step's gradient, and returns each micro-batch's scores."""
    calls, has_router_loss = [ScoringCall.of(each) for each in micro_batches], trainer.aux_loss_enabled
    with _running(trainer, model, calls, max(each.ids.numel() for each in calls), has_router_loss) as step:
        if step is None:
            return None
        runner, scoring, everything = step.runner, Scoring(trainer.temperature), range(len(step.rows))
        bounds = itertools.accumulate((len(each.ids) for each in calls), initial=0)
        parts = [
            _MicroBatch(trainer, inputs, config, step.rows, range(*span), runner.dtype)
            for inputs, span in zip(micro_batches, itertools.pairwise(bounds), strict=True)
        ]
        needs_results = has_router_loss or config.top_entropy_quantile < 1
        if needs_results and not _two_passes_are_cheaper(runner, parts, step.ranks):
            return None

        trained = list(everything) if has_router_loss else [row for each in parts for row in each.with_gradient()]
        others = sorted({row for each in parts for row in each.with_scores()} - set(trained))
        router = _Router(step.router_logits, trainer.model.config.get_text_config())
        results = runner.run(others, scoring.scores)
        if needs_results:
            with runner.same_draws_later():
                results |= runner.run(trained, scoring.scores, on_tokens=router.usage if has_router_loss else None)
        aux_losses = [each.weigh(results) for each in parts]
        loss = functools.partial(scoring.loss, config)
        results |= runner.run(trained, loss, backward=backward, on_tokens=router.loss if has_router_loss else None)
    _count_tokens(trainer, runner, [each.attention_mask for each in calls])
    return [each.scores(results, aux_loss) for each, aux_loss in zip(parts, aux_losses, strict=True)]


class _RunningStep(NamedTuple):
    rows: list[Row]
    runner: Runner
    ranks: Ranks
    router_logits: Callable[[], list[Tensor]]


@contextlib.contextmanager
def _running(
    trainer: Any, model: nn.Module, calls: Sequence[ScoringCall], largest_micro_batch: int, has_router_loss: bool
) -> Iterator[_RunningStep | None]:
    ranks = ranks_of(trainer.model_wrapped, None, trains=True)
    found = [_rows_of_call(trainer, each, has_router_loss) for each in calls]
    are_whole, sizes = zip(*ranks.gather((None not in found, largest_micro_batch)), strict=True)
    if not all(are_whole):
        yield None
        return
    rows = [row for each in found for row in each or ()]
    inputs = trl_calls.without_own_router_loss(trainer.model.config.get_text_config())
    runner = Runner(model, rows, ranks, trainer.max_tokens or max(sizes), inputs=inputs, device=calls[0].ids.device)
    with trainer.accelerator.autocast(), trl_calls.as_trl_runs(trainer, model, has_router_loss) as router_logits:
        if runner.form.form == PLAIN:
            runner.warn_of_repeats()
            yield None
            return
        with runner:
            yield _RunningStep(rows, runner, ranks, router_logits)


def _rows_of_call(trainer: Any, call: ScoringCall, has_router_loss: bool) -> list[Row] | None:
    """It is None if a row is not its unmasked tokens alone, as when a subclass has masked some within it."""
    mask, start = call.attention_mask, call.prompt_width
    if call.others.get("pixel_values") is not None:
        mask = trl_calls.with_masked_images(mask, call.ids, trainer.model.config)
    prompts, completions = (each != 0 for each in mask.cpu().tensor_split([start], dim=1))
    is_whole = start > 0 and prompts[:, -1].all() and not any(each.any() for each in gaps_in(prompts, completions))
    if not is_whole or (has_router_loss and not torch.equal(mask, call.attention_mask)):
        return None
    rows = rows_of(call.ids, mask, start)
    cut_inputs(trainer.model, rows, mask, start, _inputs_by_row(trainer, call))
    assign(rows, support=call.others.get("sampling_mask"))
    return rows


def _inputs_by_row(trainer: Any, call: ScoringCall) -> dict[str, Any]:
    """The model's other inputs. TRL knows each family's layout of pixels, so its code cuts them, for a mock model."""
    given = {name: each for name, each in call.others.items() if each is not None and name != "sampling_mask"}
    if not given:
        return {}
    seen: list[dict[str, Any]] = []

    def model(**inputs: Any) -> SimpleNamespace:
        seen.append({name: each for name, each in inputs.items() if name not in _NOT_FOR_THE_MODEL})
        return SimpleNamespace(log_probs=inputs["input_ids"])

    _trl_s_scoring()(trainer, model, call.ids, call.attention_mask, call.completion_width, batch_size=1, **given)
    counts = given.get("num_images", [1] * len(seen))
    return {
        name: given[name]
        if PER_TOKEN.fullmatch(name)
        else [inputs[name] if count else None for inputs, count in zip(seen, counts, strict=True)]
        for name in seen[0]
    }


def _trl_s_scoring() -> Callable[..., Any]:
    import trl

    return trl.GRPOTrainer._get_per_token_logps_and_entropies


class _MicroBatch:
    """One of TRL's micro-batches, whose rows have these `numbers` among all `rows`."""

    def __init__(
        self,
        trainer: Any,
        inputs: dict[str, Any],
        config: LossConfig,
        rows: list[Row],
        numbers: range,
        dtype: torch.dtype,
    ) -> None:
        self._trainer, self.numbers, self._rows = trainer, numbers, rows[numbers.start : numbers.stop]
        given = self._arguments = loss_arguments(trainer, inputs)
        check_config(config, given["ref_logprobs"], given["sampler_logprobs"])
        mask, known = given["mask"], {name: given[name] for name in KNOWN_LOGPROBS}
        counts, steps = {"num_tokens": given["num_tokens"]}, given["accumulation_steps"]
        batch = prepare_batch(mask, given["advantages"], known, None, counts, steps, None, config)
        self._batch: Batch = batch.over(mask, mask, dtype)
        assign_mask(self._rows, mask != 0)

    def with_scores(self) -> list[int]:
        return [self.numbers[row] for row in rows_with(self._batch.live)]

    def with_gradient(self) -> list[int]:
        return [self.numbers[row] for row in rows_with(may_have_gradient(self._batch))]

    def weigh(self, results: Results) -> Tensor | None:
        """Gives the rows their weights in the loss. Returns the balancing loss, if TRL has one."""
        trainer, batch = self._trainer, self._batch
        kept = batch.live
        if (quantile := batch.config.top_entropy_quantile) < 1:
            kept = trainer.get_high_entropy_mask(self._collected(results, "entropy"), batch.mask, 1 - quantile)
        batch.weights = token_weights(batch, kept, kept.sum().clamp(min=1))
        assign_objective(self._rows, batch)
        if not trainer.aux_loss_enabled:
            return None
        if "usage" not in results[self.numbers[0]]:  # no layer is sparse
            return batch.zero
        choices, probabilities, tokens = torch.stack([results[row]["usage"] for row in self.numbers]).sum(0)
        slopes = len(choices) * choices / tokens**2
        for row in self._rows:
            row.values["router"] = slopes * trainer.router_aux_loss_coef / batch.accumulation_steps
        return (slopes * probabilities).sum()

    def scores(self, results: Results, aux_loss: Tensor | None) -> KnownScores:
        logprobs, entropy = (self._collected(results, name) for name in ("logprobs", "entropy"))
        return KnownScores.for_logs(self._arguments, logprobs, entropy, aux_loss)

    def _collected(self, results: Results, name: str) -> Tensor:
        return collected(results, name, self.numbers, self._batch.mask, self._batch.dtype)


class _Router:
    """Sums the routers' outputs over the tokens of a pass. A carried prefix counts for each of its rows."""

    def __init__(self, logits: Callable[[], list[Tensor]], config: Any) -> None:
        self._logits, self._config = logits, config

    def usage(self, part: Part) -> PassResult:
        """`[rows, 3, E]`: how often each expert is chosen, the sum of its probabilities, and the count of tokens."""

        def of_tokens(probabilities: Tensor) -> Tensor:
            chosen = probabilities.topk(self._config.num_experts_per_tok).indices
            choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1)
            return torch.stack([choices, probabilities, torch.ones_like(probabilities)], dim=1)

        sums = self._summed(part, of_tokens)
        return PassResult() if sums is None else PassResult(None, {"usage": sums})

    def loss(self, part: Part) -> PassResult:
        if (sums := self._summed(part, lambda probabilities: probabilities)) is None:
            return PassResult()
        return PassResult((sums * torch.stack([row.values["router"].to(sums) for row in part.rows])).sum())

    def _summed(self, part: Part, of_tokens: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Sums a function of each token's `[E]` probabilities over all layers, and over the tokens of each row."""
        if not (layers := self._logits()):
            return None
        places = torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in part.spans])
        picked = (each.flatten(0, -2)[places.to(each.device)].to(part.tokens.device) for each in layers)
        total = functools.reduce(torch.add, (of_tokens(each.softmax(-1)).float() for each in picked))
        by_row = torch.stack([each.sum(0) for each in total.split([len(span) for span in part.spans])])
        return by_row.expand(len(part.rows), *total.shape[1:])


def _two_passes_are_cheaper(runner: Runner, micro_batches: list[_MicroBatch], ranks: Ranks) -> bool:
    """Than one pass over TRL's micro-batches, each of which shares within itself."""
    planned = runner.cost_of_two_passes(row for each in micro_batches for row in each.numbers)
    unplanned = ranks.gather(sum(runner.distinct_tokens(each.numbers) for each in micro_batches))
    return planned < sum(unplanned)


def _count_tokens(trainer: Any, runner: Runner, masks: Sequence[Tensor]) -> None:
    padded = sum(len(mask) * int(mask.sum(1).max()) for mask in masks)
    trainer._unlogged_tokens.update({trl_calls.TRUNK_TOKENS: runner.tokens_run, trl_calls.BATCH_TOKENS: padded})
