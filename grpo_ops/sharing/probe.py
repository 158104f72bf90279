"""The probe: runs a trunk on a few made-up tokens in each form, to find the forms that give the model's own numbers.

A list of architectures would miss new ones, and models that were changed after loading. So we try the model itself, on
three rows with one prefix. Half precision makes that hard: runs of different shapes round differently, so comparing a
shared run with a plain one shows only gross faults. The sharp tests compare runs of equal shapes, which must agree to
fp32's rounding in any precision. The main one exchanges two siblings in the packed row:

    prefix, A, B, C    and    prefix, A, C, B

B's results are the same in both, unless something leaks from its neighbour or depends on its place in the row.

Which runs are made never depends on a computed number, so that the ranks of a sharded model stay in step.

A `Verdict` is cached under the trunk's fingerprint. A form that fails in a real call is recorded apart, by `rule_out`.
"""

import functools
import itertools
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops.distributed.wrappers import is_sharded
from grpo_ops.sharing import forms
from grpo_ops.sharing.attention import Packing
from grpo_ops.sharing.call import name_of_ids, special_ids, takes, text_config
from grpo_ops.sharing.carry import Carry, Piece
from grpo_ops.sharing.packed_rows import Arrangement, bounds_for
from grpo_ops.sharing.running import PACKED, TOKEN_WISE, CannotShare
from grpo_ops.sharing.survey import PackedWatch, Survey, Watch
from grpo_ops.sharing.tree import Tree
from grpo_ops.sharing.trial import ModuleStates, WithoutDropout, last_hidden_states, leaving_no_trace, token_errors
from grpo_ops.sharing.trunk import Trunk, trunks_of

# Three rows of 11 tokens, of which 23 are distinct: sizes that a model's other dimensions are unlikely to have.
_ROWS, _WIDTH, _PREFIX = 3, 11, 5
_ALONE = 9  # tokens of the row that runs alone
_PADDING = 3  # tokens that the test of left padding masks
_LEAD = 4  # tokens of the sequence that comes first in a row of two
_EXCHANGED = [0, 2, 1]
_SEGMENTS = (0, slice(None)), (slice(1, None), slice(_PREFIX, None))  # the first row, and the branches
# These bound the relative difference of a token's last hidden state.
_ROUNDING = 2e-5  # between runs of equal shapes
_GROSS, _GROSS_IN_LOW_PRECISION = 1e-2, 0.1  # between runs of different shapes
# An accelerator's sums, such as those of experts' results, come in no fixed order. A CPU's runs give the same bits.
_REPEATS_ON_CPU, _REPEATS_ON_DEVICE = 0, 3
DRAWS = "it draws random numbers, and a prefix's rows would share one draw: set its noise to 0"
DROPS_OUT = (
    "it draws random numbers for dropout, which a prefix's rows may share only if the loss is a sum over rows: use "
    "grpo_ops.Rollouts, or set lora_dropout, and any other dropout, to 0"
)
# Errors that say nothing about the model, and may be gone at the next call.
_MAY_PASS = torch.OutOfMemoryError, MemoryError, OSError, torch.AcceleratorError
_MAY_PASS_IF_IT_SAYS = re.compile(r"allocate memory|out of memory|not enough memory|bad_alloc|ALLOC_FAILED|NCCL|gloo")
_MOST_VERDICTS = 256  # for each model: each of its adapters takes about seven

# For each model: verdicts by (fingerprint, left_padding, restarts), and reasons against forms by (identity, form).
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[tuple[int, bool, bool], "Verdict"]] = weakref.WeakKeyDictionary()
_ruled_out: weakref.WeakKeyDictionary[nn.Module, dict[tuple[int, str], str]] = weakref.WeakKeyDictionary()


@dataclass
class Verdict:
    """What the probe has found out about a trunk, and how far the audit has checked it since."""

    why_not_packed: str | None = None
    why_not_token_wise: str | None = None
    why_boxes: str | None = None  # why some layer cannot use the attention op
    why_not_carried: str | None = None  # why a packed pass cannot use an earlier one's prefix
    has_dropout: bool = False  # the probe and the audit skip it
    has_run: bool = False  # whether the model could be run at all
    blocks: tuple[int, ...] = ()  # the token-wise ones, as indices into `Trunk.modules`, which keep no model alive
    packs_left_padding: bool = False  # even without position_ids
    why_not_apart: dict[Arrangement, str | None] = field(default_factory=dict)  # the sequences of packed rows
    has_router: bool = False  # as a mixture of experts does
    is_low_precision: bool = False  # half precision, or quantised layers
    audited_length: int = 0
    audited_count: int = 0
    calls_since_audit: int = 0

    @property
    def tolerance(self) -> float:
        """The relative difference that is a gross fault, and no rounding."""
        return _GROSS_IN_LOW_PRECISION if self.is_low_precision else _GROSS

    def why_plain(self, *, shares_dropout: bool = False) -> str | None:
        if self.why_not_packed is None or self.why_not_token_wise is None:
            return DROPS_OUT if self.has_dropout and not shares_dropout else None
        return ", and ".join(dict.fromkeys([self.why_not_packed, self.why_not_token_wise]))


def probe(trunk: Trunk, forward: Callable[..., Any], *, left_padding: bool, restarts: bool = False) -> Verdict:
    verdict = Verdict()
    with leaving_no_trace(trunk) as has_drawn, WithoutDropout() as dropout, Watch() as watch:
        runs = _Runs(trunk, forward, watch, verdict)
        why_plain = _why_it_fails(functools.partial(runs.check_plain, has_drawn), "alone")
        verdict.why_not_packed = why_plain or _why_it_fails(runs.check_packed, "packed")
        verdict.why_not_token_wise = why_plain or _why_it_fails(runs.check_token_wise, "token-wise")
        if runs.packed_has_run:
            verdict.why_not_carried = trunk.why_not_carried() or _why_it_fails(runs.check_carried, "carried")
        if left_padding and runs.packed_has_run:
            verdict.packs_left_padding = _why_it_fails(runs.check_left_padding, "packed") is None
        if restarts and runs.packed_has_run:
            for arrangement in itertools.starmap(Arrangement, itertools.product((True, False), repeat=2)):
                check = functools.partial(runs.check_restarts, arrangement)
                verdict.why_not_apart[arrangement] = _why_it_fails(check, "whose positions restart")
    verdict.has_dropout = dropout.has_skipped
    if why_plain is None and runs.why_rows_differ is not None:
        verdict.why_not_packed = verdict.why_not_token_wise = runs.why_rows_differ
    return verdict


def _why_it_fails(check: Callable[[], None], form: str) -> str | None:
    try:
        check()
    except CannotShare as reason:
        return str(reason)
    except Exception as error:  # the model's own code, given what it does not expect
        if isinstance(error, _MAY_PASS) or _MAY_PASS_IF_IT_SAYS.search(str(error)):
            raise
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"
        if "PackedMask" in str(error):
            return "it reads its attention mask outside transformers' attention functions"
        return f"it fails on a few ids {form} ({summary})"
    return None


class _Runs:
    """The probe's checks, which raise `CannotShare`. `check_plain` comes first, and sets what the others need."""

    _ids: Tensor
    _plain: Tensor  # the plain results for `_ids`
    _alone: Tensor  # and for the start of its first row, run alone
    _rounding: float  # what two runs of equal shapes may differ by
    _stateful: list[nn.Module]  # the modules whose state a call changes

    def __init__(self, trunk: Trunk, forward: Callable[..., Any], watch: Watch, verdict: Verdict) -> None:
        self._trunk, self._forward, self._watch, self._verdict = trunk, forward, watch, verdict
        # This rests on computed numbers, so it is not raised: the other checks must run on every rank.
        self.why_rows_differ: str | None = None
        self.packed_has_run = False

    def _run(
        self, ids: Tensor, mask: Tensor | None = None, form: forms.Handler = forms.pass_on, **given: Any
    ) -> Tensor:
        module = self._trunk.module
        inputs: dict[str, Any] = {"attention_mask": torch.ones_like(ids) if mask is None else mask, "use_cache": False}
        if getattr(text_config(module), "output_router_logits", False):
            inputs["output_router_logits"] = False
        inputs = {name: value for name, value in (inputs | given).items() if takes(module, name)}
        if name_of_ids(module) == "input_ids":
            output = form(self._forward, (), inputs | {"input_ids": ids})
        else:
            output = form(self._forward, (ids,), inputs)
        values = last_hidden_states(output, len(ids))
        if values.shape[1] != ids.shape[1]:
            raise CannotShare("its trunk does not return one row for each token")
        return values

    def _blocks(self) -> list[nn.Module]:
        return [self._trunk.modules[place] for place in self._verdict.blocks]

    def _tree(self, ids: Tensor) -> Tree:
        return Tree.given([0, _PREFIX, _PREFIX][: len(ids)], [ids.shape[1]] * len(ids), ids)

    def _differ(self, ours: Tensor, theirs: Tensor) -> bool:
        return bool(token_errors(ours, theirs).max() > self._rounding)

    def _differ_grossly(self, ours: Tensor, theirs: Tensor) -> bool:
        """Goes by the median, since rounding may send one token to another expert."""
        return bool(token_errors(ours, theirs).median() > self._verdict.tolerance)

    def check_plain(self, has_drawn: Callable[[], bool]) -> None:
        """Checks what both forms need: no random draws, independent rows, and tokens that never look ahead."""
        verdict, trunk = self._verdict, self._trunk
        ids = self._ids = _some_ids(trunk.model).to(trunk.device)
        apart = torch.stack([ids[0], ids[1].flip(0), ids[0]])  # one row twice, around a row that shares nothing
        survey = Survey(trunk, apart, self._watch)
        with survey.following():
            first = self._run(apart)
        verdict.has_run = True
        if has_drawn():
            raise CannotShare(DRAWS)
        states = ModuleStates(trunk.modules)
        plain = self._plain = self._run(ids)
        self._stateful = states.changed()
        self._alone = self._run(ids[:1, :_ALONE])

        places = {module: place for place, module in enumerate(trunk.modules)}
        verdict.blocks = tuple(places[block] for block in survey.blocks({*self._stateful, *trunk.outside}))
        verdict.has_router, verdict.is_low_precision = survey.has_router, survey.is_low_precision

        noise = token_errors(first[2], first[0])
        repeats = _REPEATS_ON_CPU if trunk.device.type == "cpu" else _REPEATS_ON_DEVICE
        between_runs = [token_errors(self._run(ids), plain) for _ in range(repeats)]
        # Capped, since one token may change experts.
        varying = [min(verdict.tolerance, 4 * float(each.max())) for each in between_runs]
        self._rounding = max(_ROUNDING, 4 * float(noise.max()), *varying)
        # Other neighbours give an expert another number of tokens, and a quantiser other scales.
        differ = self._differ_grossly if survey.is_low_precision else self._differ
        most_noise = verdict.tolerance / 4 if survey.is_low_precision else _ROUNDING
        if survey.why_rows_mix:
            self.why_rows_differ = survey.why_rows_mix
        elif not (plain.isfinite() | plain.isneginf()).all():
            self.why_rows_differ = "its results for a few ids are not finite"
        elif any(each.median() > verdict.tolerance / 4 for each in between_runs):
            self.why_rows_differ = "its results vary from run to run by more than rounding"
        elif noise.median() > most_noise or differ(plain[0], first[0]):
            self.why_rows_differ = "a row's results depend on the other rows"
        elif self._differ(plain[1:, :_PREFIX], plain[:1, :_PREFIX]):
            self.why_rows_differ = "a token's results depend on the tokens after it"

    def check_packed(self) -> None:
        if self._trunk.has_head:
            raise CannotShare("it has no trunk that takes input_ids")
        if self._stateful:
            raise CannotShare(f"its {type(self._stateful[0]).__name__} keeps what it is given")
        ids, tree = self._ids, self._tree(self._ids)
        watch = PackedWatch(self._watch, self._blocks(), tree.count)
        ours = self._run_packed(ids, tree, watch=watch)
        exchanged = self._run_packed(ids[_EXCHANGED], tree)[_EXCHANGED]
        # One row is packed but keeps the model's own attention, since another kernel would round otherwise.
        row = ids[:1, :_ALONE]
        alone = self._run(row, form=functools.partial(forms.run_packed, self._trunk.module, self._tree(row), None))
        self.packed_has_run = True
        if self._differ(exchanged, ours):
            raise CannotShare("its tokens meet outside attention, or it does not follow position_ids")
        if self._differ(alone, self._alone):
            raise CannotShare("its own positions are not those that count from 0")
        if watch.reasons:
            raise CannotShare(watch.reasons[0])
        if any(self._differ_grossly(ours[part], self._plain[part]) for part in _SEGMENTS):
            raise CannotShare("its attention gives other results when it is cut at a prefix")
        if self._differ_grossly(alone, self._plain[:1, :_ALONE]):
            raise CannotShare("a row's results depend on its padding")

    def _run_packed(
        self,
        ids: Tensor,
        tree: Tree,
        mask: Tensor | None = None,
        watch: PackedWatch | None = None,
        carry: Carry | None = None,
    ) -> Tensor:
        packing = Packing(tree, carry, exact=True)
        if watch is not None:
            packing.around_trunk, packing.around_attention = watch.around_trunk, watch.around_attention
            packing.around_our_code = watch.around_our_code
        values = self._run(ids, mask, functools.partial(forms.run_packed, self._trunk.module, tree, packing))
        self._verdict.why_boxes = packing.why_boxes
        return values

    def check_carried(self) -> None:
        ids, piece = self._ids, Piece(_PREFIX)
        self._run_packed(ids[:1, :_PREFIX], self._tree(ids[:1, :_PREFIX]), carry=Carry(keeps=piece))
        ours = self._run_packed(ids, self._tree(ids).after(_PREFIX), carry=Carry((piece,)))
        if self._differ_grossly(ours[:, _PREFIX:], self._plain[:, _PREFIX:]):
            raise CannotShare("its tokens need more of their prefix than its keys and values")

    def check_left_padding(self) -> None:
        """Some models count positions from a row's first token, and others from the batch's first column."""
        ids = self._ids
        starts = torch.full((_ROWS,), _PADDING, device=ids.device)
        mask = (torch.arange(_WIDTH, device=ids.device) >= starts[:, None]).long()
        tree = Tree.given([0, _PREFIX - _PADDING, _PREFIX - _PADDING], [_WIDTH - _PADDING] * _ROWS, ids, starts)
        if self._differ_grossly(self._run_packed(ids, tree, mask)[:, _PADDING:], self._run(ids, mask)[:, _PADDING:]):
            raise CannotShare("it counts positions from a row's first token")

    def check_restarts(self, arrangement: Arrangement) -> None:
        """Runs the model's own code on packed rows. A sequence must not notice when the one before it is exchanged."""
        device, length = self._ids.device, _WIDTH - _LEAD
        leads, sequences = self._ids[1:, -_LEAD:], self._ids[1:, :length]
        shape = (1, 2 * _WIDTH) if arrangement.has_one_row else (2, _WIDTH)
        positions = torch.tensor([*range(_LEAD), *range(length)] * 2, device=device).view(shape)
        edges = [0, _LEAD, _WIDTH, _WIDTH + _LEAD, 2 * _WIDTH]
        given = bounds_for(edges, device) if arrangement.has_flash_bounds else {}
        given |= {"attention_mask": None, "position_ids": positions}
        batches = (torch.cat([each, sequences], 1).view(shape) for each in (leads, leads.flip(0)))
        ours, exchanged = (self._run(ids, **given).reshape(2, _WIDTH, -1)[:, _LEAD:] for ids in batches)
        if self._differ(exchanged, ours) or self._differ_grossly(ours, self._plain[1:, :length]):
            raise CannotShare("it does not keep the sequences of these packed rows apart")

    def check_token_wise(self) -> None:
        if not self._verdict.blocks:
            raise CannotShare("none of its linear layers takes [batch, tokens, features]")
        form = functools.partial(forms.run_token_wise, self._blocks(), self._tree(self._ids), self._trunk.has_head)
        ours = self._run(self._ids, form=form)
        exchanged = self._run(self._ids[_EXCHANGED], form=form)[_EXCHANGED]
        if self._differ(exchanged, ours) or self._differ_grossly(ours, self._plain):
            raise CannotShare("its linear layers give other results on the distinct tokens alone")


def _some_ids(model: nn.Module) -> Tensor:
    """Three rows with one prefix. They avoid the ends of the vocabulary, where special and untrained tokens lie."""
    tables = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    size = getattr(text_config(model), "vocab_size", None) or next(iter(tables), 0)
    special = set(special_ids(model, re.compile(r".*_token_(id|index)")))
    known = [each for each in range(size // 8, max(size // 2, 2), 1 + size // 4096) if each not in special]
    picks = torch.randint(len(known), (_ROWS, _WIDTH), generator=torch.Generator().manual_seed(0), device="cpu")
    picks[:, :_PREFIX] = picks[0, :_PREFIX].clone()
    return torch.tensor(known, device="cpu")[picks]


def has_verdict(trunk: Trunk, *, left_padding: bool, restarts: bool) -> bool:
    return (trunk.fingerprint, left_padding, restarts) in _verdicts.get(trunk.model, ())


def verdict_on(
    trunk: Trunk,
    forward: Callable[..., Any],
    *,
    left_padding: bool,
    restarts: bool = False,
    afresh: bool = False,
    others_restart: bool = False,
) -> Verdict:
    """The cached verdict, or else a new one, less the forms that are ruled out.

    `left_padding` adds a test of that, and `restarts` one of packed rows, which thus have their own audits. A rank of a
    sharded trunk must also join in that test if `others_restart`.
    """
    verdicts = _verdicts.setdefault(trunk.model, {})
    key = trunk.fingerprint, left_padding, restarts
    verdict = verdicts.get(key)
    if afresh or verdict is None:
        verdict = verdicts[key] = probe(trunk, forward, left_padding=left_padding, restarts=restarts or others_restart)
        for oldest in list(verdicts)[:-_MOST_VERDICTS]:
            verdicts.pop(oldest, None)
    reasons = _ruled_out.get(trunk.model, {})
    verdict.why_not_packed = verdict.why_not_packed or reasons.get((trunk.identity, PACKED))
    verdict.why_not_token_wise = verdict.why_not_token_wise or reasons.get((trunk.identity, TOKEN_WISE))
    return verdict


def rule_out(trunk: Trunk, form: str, why: str) -> None:
    """Bans a form that failed in a real call, since no probe would. The ban holds until the modules change."""
    _ruled_out.setdefault(trunk.model, {})[trunk.identity, form] = why
    for verdict in list(_verdicts.get(trunk.model, {}).values()):
        verdict.audited_length = 0  # the next form is audited at once


def require_sharing(model: nn.Module) -> None:
    """Probes outside a call, unless the model lacks its weights, its device or the other ranks to run."""
    trunk = Trunk(model, trunks_of(model)[-1])
    if why := trunk.why_not_probed():
        raise refusal(model, why)
    if is_sharded(model) or any(parameter.is_meta for parameter in model.parameters()):
        return
    with forms.handled({trunk.module: forms.pass_on}):
        verdict = verdict_on(trunk, trunk.module.forward, left_padding=True)
    if not verdict.has_run:
        _verdicts.pop(model, None)
    elif why := verdict.why_plain():
        raise refusal(model, why)


def refusal(model: nn.Module, why: str) -> ValueError:
    return ValueError(f"share_prefixes and strict are set, but this {type(model).__name__} cannot share, because {why}")
