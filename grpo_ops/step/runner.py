"""`Runner`: runs a step's rows in the passes that the planner gives, on all data-parallel ranks together.

`Rollouts` and the trainers each bring their rows, and a function that says what to do with a pass's logits:

    runner = Runner(model, rows, ranks, max_tokens)
    results = runner.run(range(len(rows)), lambda part: PassResult(loss_of(part), {"logprobs": ...}), backward=...)

`run` sends each row to the rank that the plan names, makes the passes, and sends each row's results home.

Sharded models hang unless every rank calls the same modules equally often, and DDP needs every parameter in its last
pass. So an idle pass runs the whole model on a few tokens, with a loss of zero. Likewise, a pass without images gets a
*spare*: a row that has some, whose logits nobody reads.
"""

import contextlib
import functools
import itertools
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._modes import RandomState, without_autocast
from grpo_ops.api.logprobs import selective_log_softmax
from grpo_ops.distributed.data_parallel import Ranks, accumulating, reduces_once
from grpo_ops.kernels.head import accumulator_dtype
from grpo_ops.model.compile import policy_within
from grpo_ops.model.overrides import request_for, state_within
from grpo_ops.sharing.call import text_config
from grpo_ops.sharing.carry import Carry, Piece
from grpo_ops.sharing.running import PACKED, PLAIN, TOKEN_WISE, TURNED_OFF, Outcome, listening, plans
from grpo_ops.sharing.sharer import warn_once
from grpo_ops.sharing.trunk import Trunk, base_model_of, trunks_of
from grpo_ops.step.forward import forward_in_layout, logits_in, shares_prefixes
from grpo_ops.step.layout import Layout
from grpo_ops.step.plan_report import PlanReport
from grpo_ops.step.planner import Budget, Outline, Pass, PassKind, distinct_tokens, plan, tokens_of
from grpo_ops.step.rows import Row, batch_of, padded

Results = dict[int, dict[str, Tensor]]  # of each row, by name
Backward = Callable[[Tensor], object]
_WORTH_A_WARNING = 9 / 8  # times the tokens that a model which packs and carries would run
_FIRST_PASS_COST = 1 / 3  # of a forward and backward pass
_NOT_REPAID = (
    "grpo_ops: a carried prefix could not run packed again, so its part of the gradient is missing. "
    "Zero the gradients and repeat the call, which then carries nothing."
)


@dataclass
class Part:
    """One pass, after its forward. Only a pass that scores its rows has logits."""

    rows: list[Row]
    logits: Tensor  # [rows, T, V], which predict `tokens`
    tokens: Tensor
    spans: list[range]  # of the model's flattened input: each row's tokens that no other pass runs, or their prefix

    def values(self, name: str, fill: float = 0) -> Tensor | None:
        """The rows' per-token values of this name as `[rows, T, ...]`, if they have any."""
        if name not in self.rows[0].values:
            return None
        return padded([row.values[name] for row in self.rows], self.tokens.shape[1], fill).to(self.logits.device)


@dataclass
class PassResult:
    loss: Tensor | None = None
    results: dict[str, Tensor] = field(default_factory=dict)  # `[rows, ...]` each; a row's are summed over its passes


Visit = Callable[[Part], PassResult]


@dataclass
class _Visitor:
    """Calls the caller's functions on each pass, and sums their results for each row."""

    score: Visit
    on_tokens: Visit | None
    raises_at_once: bool  # otherwise the other ranks still need this one in their passes
    results: Results = field(default_factory=dict)
    failure: Exception | None = None

    def fail(self, error: Exception) -> None:
        if self.raises_at_once:
            raise error
        self.failure = self.failure or error

    def losses_of(self, each: Pass, part: Part) -> list[Tensor]:
        if self.failure is not None:
            return []
        functions = self.score if each.kind is PassKind.SCORE else None, self.on_tokens
        try:
            scored = [function(part) for function in functions if function is not None]
        except Exception as error:
            self.fail(error)
            return []
        for name, values in (item for one in scored for item in one.results.items()):
            for number, value in zip(each.rows, values.detach(), strict=True):
                found = self.results.setdefault(number, {})
                found[name] = found[name] + value if name in found else value.clone()
        return [one.loss for one in scored if one.loss is not None and one.loss.requires_grad]


@dataclass
class _Path:
    """The carried prefix, and the random state in which each of its pieces first ran."""

    pieces: list[Piece] = field(default_factory=list)
    random_states: list[RandomState] = field(default_factory=list)

    def cut_at(self, length: int) -> None:
        while self.pieces and self.pieces[-1].end > length:
            piece = self.pieces.pop()
            self.random_states.pop()
            piece.kept.clear()  # an error's traceback may still hold the piece
            piece.owed.clear()


class Runner:
    """Serves one call on this rank's `rows`. Every rank must make one, and call the same methods.

    Args:
        inputs: The model's inputs that belong to no row.
        least_width: Each pass's completions are padded to at least this.
    """

    def __init__(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        ranks: Ranks,
        max_tokens: int,
        *,
        inputs: dict[str, Any],
        device: torch.device,
        least_width: int = 0,
    ) -> None:
        self._model, self._rows, self._ranks, self._inputs, self.device = model, rows, ranks, inputs, device
        self._base = base_model_of(policy_within(model))
        self.dtype = scores_dtype(model)
        outlines, budgets, offers = zip(*ranks.gather(([*map(_outline, rows)], max_tokens, _offers(rows))), strict=True)
        # The step's rows are numbered rank by rank.
        self._outlines = [outline for each in outlines for outline in each]
        self._owners = [rank for rank, each in enumerate(outlines) for _ in each]
        self._first = sum(map(len, outlines[: ranks.rank]))
        self._spares = self._shared_out_spares(offers)
        parity = 6 * getattr(text_config(self._base), "hidden_size", 4096)  # 24 H² in GEMMs, and 4 H for each key
        in_lockstep = ranks.size > 1 and not reduces_once(model)
        self._budget = Budget(min(budgets), in_lockstep=in_lockstep, least_width=least_width, attention_parity=parity)
        self._report = PlanReport([len(each.ids) for each in self._outlines], self._budget.max_tokens)
        self.tokens_run = 0  # by this rank's trunk, or token-wise by its linear layers

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        plans.record(self._report)

    def _shared_out_spares(self, offers: Sequence[dict[str, tuple[int, int]]]) -> dict[str, Row]:
        """For each of the model's inputs, the step's shortest row that has it."""
        names = sorted({name for each in offers for name in each})
        if not names:
            return {}
        best = {name: min((each[name], rank) for rank, each in enumerate(offers) if name in each) for name in names}
        own = {name: self._rows[row] for name, ((_, row), rank) in best.items() if rank == self._ranks.rank}
        own = {name: replace(row, values={}).copied() for name, row in own.items()}
        received = self._ranks.exchange([own] * self._ranks.size, torch.device("cpu"))
        return {name: received[best[name][1]][name] for name in names}

    # The plan

    @functools.cached_property
    def form(self) -> Outcome:
        """The best form that all ranks can take. A call on a few tokens tells, unless the model has custom code."""
        request = request_for(self._base, state_within(self._model), {})
        why_unknown = None if request.is_trusted else Trunk(self._base, trunks_of(self._base)[-1]).why_unknown
        found = Outcome(PLAIN, why_unknown) if why_unknown else Outcome(PACKED, None)
        found = _worst(self._ranks.gather(found if shares_prefixes(self._model) else TURNED_OFF))
        if found.form == PLAIN:
            return found
        if self._spares:
            return Outcome(TOKEN_WISE, f"the call has {next(iter(self._spares))}")
        return self.tried_form

    @functools.cached_property
    def tried_form(self) -> Outcome:
        """The form that the ranks take for a row that comes twice: a made-up one, or else a whole spare."""
        with listening(alone=True) as outcomes, _with_gradients(False), self._random_state().replayed():
            self._forward((self._with_spares([]) or [_made_up_row()]) * 2, (), 2, warns=False)
        return _worst(self._ranks.gather(_worst(outcomes)))

    def planned(self, chosen: Iterable[int], *, trains: bool) -> list[list[Pass]]:
        """Each rank's passes for the rows that the ranks have `chosen` among their own."""
        numbers = [number for each in self._ranks.gather([self._first + row for row in chosen]) for number in each]
        outlines, budget = [self._outlines[number] for number in numbers], self._budget
        longest = max([budget.least_width, *(len(each.ids) for each in outlines)])
        if len(outlines) > 1 and (self._ranks.size > 1 or len(outlines) * longest > budget.max_tokens):
            shares, packs = self.form.form != PLAIN, self.form.form == PACKED
            budget = replace(budget, shares=shares, packs=packs, carries=packs and not self.form.why_not_carried)
            schedules = plan(outlines, self._ranks.size, budget, trains=trains)
            if budget != self._budget:
                self.warn_of_repeats(tokens_of(schedules), outlines)
        else:  # one padded batch, which needs to know nothing of the model
            schedules = plan(outlines, self._ranks.size, replace(budget, packs=False), trains=trains)
        return [[each._replace(rows=[numbers[row] for row in each.rows]) for each in passes] for passes in schedules]

    def warn_of_repeats(self, tokens: int | None = None, outlines: Sequence[Outline] | None = None) -> None:
        """Warns if a model that packs and carries would run far fewer `tokens`: by default, than all rows have.

        No pass would, since each alone may have nothing to share.
        """
        outlines = self._outlines if outlines is None else outlines
        tokens = sum(len(each.ids) for each in outlines) if tokens is None else tokens
        ideal = tokens_of(plan(outlines, self._ranks.size, self._budget, trains=False))
        if self.form != TURNED_OFF and tokens > _WORTH_A_WARNING * ideal:
            why = self.form.why or self.form.why_not_carried or ""
            warn_once(self._base, self.form.form, why, "runs a prefix in each pass of max_tokens")

    def cost_of_two_passes(self, chosen: Iterable[int]) -> float:
        """Of scoring all ranks' `chosen` rows and then training on them, in tokens of a forward and backward pass."""
        return (1 + _FIRST_PASS_COST) * tokens_of(self.planned(chosen, trains=False))

    def distinct_tokens(self, rows: Iterable[int]) -> int:
        """Of some of this rank's rows."""
        return distinct_tokens([self._outlines[self._first + row] for row in rows])

    # The passes

    def run(
        self,
        chosen: Iterable[int],
        score: Visit,
        *,
        backward: Backward | None = None,
        on_tokens: Visit | None = None,
    ) -> Results:
        """Runs the `chosen` among this rank's rows, and returns the results of each.

        Args:
            score: Gets each pass that has logits for its rows.
            backward: Gets each pass's loss. Without it, no pass has gradients.
            on_tokens: Gets every pass that is not idle, carried prefixes included. A prefix's batch is one row.
        """
        schedules = self.planned(chosen, trains=backward is not None)
        self._report.add(schedules, trains=backward is not None)
        passes, rows = schedules[self._ranks.rank], self._fetched(schedules)
        visitor, path = _Visitor(score, on_tokens, raises_at_once=self._ranks.size == 1), _Path()
        try:
            for each in passes:
                is_last = each is passes[-1]
                is_early = each.has_backward and not is_last
                with _alone_in_autocast(), accumulating(self._model) if is_early else contextlib.nullcontext():
                    self._run_pass(each, [rows[number] for number in each.rows], path, visitor, backward, is_last)
        finally:
            path.cut_at(0)
        with self._ranks.failing_together():
            if visitor.failure is not None:
                raise visitor.failure
        return self._sent_home(visitor.results)

    def _run_pass(
        self,
        each: Pass,
        rows: list[Row],
        path: _Path,
        visitor: _Visitor,
        backward: Backward | None,
        is_last: bool,
    ) -> None:
        batch = rows if each.kind is PassKind.SCORE else [Row(row.ids[: each.end], each.end - 1) for row in rows[:1]]
        if self._ranks.size > 1 or (is_last and each.has_backward) or not batch:
            batch = self._with_spares(batch) or [_made_up_row()]
        with _with_gradients(each.has_backward), self._carrying(each, path) as carry:
            with listening() as outcomes:
                logits, tokens, spans = self._forward(batch, each.riders, self._budget.least_width, carry=carry)
            losses = []
            if each.kind is not PassKind.IDLE:
                padded_batch = (len(batch) - len(each.riders)) * max(map(len, spans))
                self.tokens_run += next((one.distinct for one in outcomes if one.form != PLAIN), padded_batch)
                count = len(rows) if each.kind is PassKind.SCORE else 1
                logits = logits[:count] if count < len(batch) else logits
                own = [span[each.start :] for span in spans[:count]]
                losses = visitor.losses_of(each, Part(rows, logits, tokens[:count], own))
            if not each.has_backward:
                return
            if each.kind is not PassKind.SCORE or not losses:  # every parameter gets a gradient, if only of zero
                first = tokens[:1, :1]
                losses.append(selective_log_softmax(logits[:1, :1], first, mask=torch.zeros_like(first)).sum())
            loss = functools.reduce(torch.add, losses)
        del logits, losses  # deferred logits hold the padded batch's hidden states
        assert backward is not None
        # DeepSpeed may step the optimiser in the last backward pass, and must not if a rank has failed.
        has_failed = is_last and any(self._ranks.gather(visitor.failure is not None))
        with without_autocast(self.device), accumulating(self._model) if has_failed else contextlib.nullcontext():
            backward(loss)
        if carry is not None and carry.repays is not None and carry.repays.owed:
            visitor.fail(RuntimeError(_NOT_REPAID))

    @contextlib.contextmanager
    def _carrying(self, each: Pass, path: _Path) -> Iterator[Carry | None]:
        """Moves `path` on to this pass. Dropout draws for a prefix twice, and must draw the same."""
        if each.kind is PassKind.IDLE:
            with self._random_state().replayed():
                yield None
            return
        path.cut_at(each.end if each.kind is PassKind.REPAY else each.start)
        if each.kind is PassKind.SCORE:
            yield Carry(tuple(path.pieces)) if path.pieces else None
        elif each.kind is PassKind.KEEP:
            path.random_states.append(self._random_state())
            path.pieces.append(Piece(each.end))
            yield Carry(tuple(path.pieces[:-1]), keeps=path.pieces[-1])
        else:
            path.pieces[-1].kept.clear()
            with path.random_states[-1].replayed():
                yield Carry(tuple(path.pieces[:-1]), repays=path.pieces[-1])

    def _forward(
        self, rows: Sequence[Row], riders: Sequence[int], least_width: int, **sharing: Any
    ) -> tuple[Tensor, Tensor, list[range]]:
        """The completions' logits and ids, and where each row is in the model's flattened input."""
        width = max(least_width, 1, *(row.completion_length for row in rows))
        rides = set(riders)
        ids, mask, inputs = batch_of([row for at, row in enumerate(rows) if at not in rides], width, self.device)
        layout = Layout.of(mask[:, :-width], mask[:, -width:], ids=ids if shares_prefixes(self._model) else None)
        # A rider lies at the start of the next row that has a place in the batch.
        hosts = itertools.accumulate((at not in rides for at in range(len(rows) - 1)), initial=0)
        starts = [host * layout.live.shape[1] for host in hosts]
        spans = [range(start, start + len(row.ids)) for start, row in zip(starts, rows, strict=True)]
        bounds = [(span[row.prompt_length - 1], span[-1]) for span, row in zip(spans, rows, strict=True)]
        first, last = torch.tensor(bounds, device=self.device).split(1, dim=1)
        layout = replace(layout, predictors=(first + torch.arange(width, device=self.device)).minimum(last))
        output = forward_in_layout(self._model, ids, layout, self._inputs | inputs, shares_dropout=True, **sharing)
        logits = logits_in(output)
        return logits, padded([row.ids[row.prompt_length :] for row in rows], width).to(logits.device), spans

    def _with_spares(self, rows: list[Row]) -> list[Row]:
        for name, spare in self._spares.items():
            if not any(name in row.stacked or name in row.per_token for row in rows):
                rows = [*rows, spare]
        return rows

    def _random_state(self) -> RandomState:
        return RandomState(*self._devices)

    @functools.cached_property
    def _devices(self) -> set[torch.device]:
        return {self.device, *(each.device for each in self._model.parameters())}

    def same_draws_later(self) -> contextlib.AbstractContextManager[None]:
        """A block that starts from the random state of this call, and then puts back the state that it found.

        So two runs of the same rows draw the same dropout if it wraps the first. If others draw between the runs, make
        it before the first and wrap the second.
        """
        return self._random_state().replayed()

    # Between ranks

    def _fetched(self, schedules: list[list[Pass]]) -> dict[int, Row]:
        """The rows of this rank's passes, by their numbers."""
        parcels = []
        for rank, passes in enumerate(schedules):
            wanted = (number for each in passes if each.kind is PassKind.SCORE for number in each.rows)
            own = {each: self._rows[each - self._first] for each in wanted if self._owners[each] == self._ranks.rank}
            parcels.append(own if rank == self._ranks.rank else {number: own[number].copied() for number in own})
        received = self._ranks.exchange(parcels, torch.device("cpu"))
        return {number: row for parcel in received for number, row in parcel.items()}

    def _sent_home(self, results: Results) -> Results:
        parcels: list[Results] = [{} for _ in range(self._ranks.size)]
        for number, found in results.items():
            parcels[self._owners[number]][number] = found
        received = self._ranks.exchange(parcels, self.device)
        return {number - self._first: found for parcel in received for number, found in parcel.items()}


def scores_dtype(model: nn.Module) -> torch.dtype:
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
    return accumulator_dtype(next(dtypes, torch.float32))


def _outline(row: Row) -> Outline:
    ids = array("i", bytes(4 * len(row.ids)))
    torch.frombuffer(ids, dtype=torch.int32).copy_(row.ids)
    # It only orders the rows. Which tokens are the same is decided in each pass.
    digest = hash(tuple(float(each.sum(dtype=torch.float32)) for each in row.stacked.values() if torch.is_tensor(each)))
    return Outline(ids, row.prompt_length + row.first_scored - 1, digest)


def _offers(rows: Sequence[Row]) -> dict[str, tuple[int, int]]:
    """For each of the model's inputs, the length and the index of the shortest row that has it."""
    by_length = sorted(((len(row.ids), at) for at, row in enumerate(rows)), reverse=True)
    return {name: (length, at) for length, at in by_length for name in (*rows[at].per_token, *rows[at].stacked)}


def _made_up_row() -> Row:
    return Row(torch.ones(2, dtype=torch.long, device="cpu"), 1)


def _worst(outcomes: Sequence[Outcome]) -> Outcome:
    return max(outcomes, key=lambda each: ((PACKED, TOKEN_WISE, PLAIN).index(each.form), bool(each.why_not_carried)))


@contextlib.contextmanager
def _with_gradients(is_enabled: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(is_enabled))
        if not is_enabled:  # a reentrant checkpoint would warn of just that
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad=True")
        yield


@contextlib.contextmanager
def _alone_in_autocast() -> Iterator[None]:
    """Autocast caches the weights that it has cast. Those of a pass without gradients would give a later one none."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
