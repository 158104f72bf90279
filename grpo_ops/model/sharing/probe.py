"""Runs a model on a few tokens in each form, to find which give its own numbers.

Runs of equal shapes must agree to rounding in fp32, in any precision. Runs of other shapes round differently, so
comparing them shows only gross faults. Which runs are made never depends on a number, so that ranks stay in step.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops.distributed.wrappers import is_sharded
from grpo_ops.model.sharing import forms
from grpo_ops.model.sharing.attention import Packing
from grpo_ops.model.sharing.body import Body
from grpo_ops.model.sharing.call import name_of_ids, special_ids, takes, text_config
from grpo_ops.model.sharing.intermediates import Survivors
from grpo_ops.model.sharing.module_states import ModuleStates
from grpo_ops.model.sharing.operations import Watch
from grpo_ops.model.sharing.packed_watch import PackedWatch
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.sharing.survey import Survey
from grpo_ops.model.sharing.tree import Tree
from grpo_ops.model.sharing.trial import readout, token_errors, traceless

# Three rows of 11 tokens, of which 23 are distinct: sizes that a model's other dimensions are unlikely to have.
_ROWS, _WIDTH, _PREFIX, _ALONE, _PADDING = 3, 11, 5, 9, 3
_ROUNDING, _GROSS, _GROSS_IF_COARSE = 2e-5, 1e-2, 0.1  # relative differences of a token's last hidden state
_EXCHANGED = [0, 2, 1]
_SEGMENTS = (0, slice(None)), (slice(1, None), slice(_PREFIX, None))  # the first row, and the branches
# An accelerator's sums, such as those of experts' results, come in no fixed order. A CPU's runs give the same bits.
_REPEATS_ON_CPU, _REPEATS_ON_DEVICE = 0, 3


@dataclass
class Verdict:
    """Modules are given by their places in `Body.modules`, so that a verdict keeps no model alive."""

    why_not_packed: str | None = None
    why_not_token_wise: str | None = None
    why_boxes: str | None = None  # some layer does not take the attention op
    has_run: bool = False  # whether the model could be run at all
    trunk: int | None = None
    blocks: tuple[int, ...] = ()
    packs_left_padding: bool = False  # even without position_ids
    is_sharded: bool = False
    routes: bool = False
    is_coarse: bool = False
    audited_length: int = 0
    audited_count: int = 0
    calls_since_audit: int = 0

    @property
    def gross(self) -> float:
        return _GROSS_IF_COARSE if self.is_coarse else _GROSS

    @property
    def why_plain(self) -> str | None:
        return self.why_not_packed and self.why_not_token_wise


def probe(body: Body, forward: Callable[..., Any], device: torch.device, *, left_padding: bool) -> Verdict:
    verdict = Verdict(is_sharded=is_sharded(body.model))
    with traceless(body, device, grad_mode=body.is_probed_in_grad_mode) as has_drawn, Watch() as watch:
        runs = _Runs(body, forward, device, watch, verdict)
        why_plain = body.why_not_probed() or _why_it_fails(functools.partial(runs.check_plain, has_drawn), "alone")
        verdict.why_not_packed = why_plain or _why_it_fails(runs.check_packed, "packed")
        verdict.why_not_token_wise = why_plain or _why_it_fails(runs.check_token_wise, "token-wise")
        if left_padding and runs.packed_has_run:
            verdict.packs_left_padding = _why_it_fails(runs.check_left_padding, "packed") is None
    if why_plain is None and runs.why_rows_differ is not None:
        verdict.why_not_packed = verdict.why_not_token_wise = runs.why_rows_differ
    return verdict


def _why_it_fails(check: Callable[[], None], form: str) -> str | None:
    try:
        check()
    except CannotShare as reason:
        return str(reason)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the model's own code, given what it does not expect
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"
        if "PackedMask" in str(error):
            return "it reads its attention mask outside transformers' attention functions"
        return f"it fails on a few ids {form} ({summary})"
    return None


class _Runs:
    def __init__(self, body: Body, forward: Callable[..., Any], device: torch.device, watch: Watch, verdict: Verdict):
        self._body, self._forward, self._watch, self._verdict = body, forward, watch, verdict
        self._device, self._stateful = device, list[nn.Module]()
        self._repeats = _REPEATS_ON_CPU if device.type == "cpu" else _REPEATS_ON_DEVICE
        self.why_rows_differ: str | None = None
        self.packed_has_run = False

    def _run(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        model = self._body.model
        inputs: dict[str, Any] = {"attention_mask": torch.ones_like(ids) if mask is None else mask, "use_cache": False}
        if getattr(text_config(model), "output_router_logits", False):
            inputs["output_router_logits"] = False
        inputs = {name: value for name, value in inputs.items() if takes(model, name)}
        name = name_of_ids(model)
        output = self._forward(**inputs, input_ids=ids) if name == "input_ids" else self._forward(ids, **inputs)
        values = readout(output, len(ids))
        if values.shape[1] != ids.shape[1]:
            raise CannotShare("its head does not get one row for each token")
        return values

    def _blocks(self) -> list[nn.Module]:
        return [self._body.modules[place] for place in self._verdict.blocks]

    def _tree(self, ids: Tensor) -> Tree:
        return Tree.given([0, _PREFIX, _PREFIX][: len(ids)], [ids.shape[1]] * len(ids), ids)

    def _differ(self, ours: Tensor, theirs: Tensor) -> bool:
        return bool(token_errors(ours, theirs).max() > self._rounding)

    def _differ_grossly(self, ours: Tensor, theirs: Tensor) -> bool:
        """The median, since rounding may send a token to another expert."""
        return bool(token_errors(ours, theirs).median() > self._verdict.gross)

    def check_plain(self, has_drawn: Callable[[], bool]) -> None:
        verdict, modules = self._verdict, self._body.modules
        ids = self._ids = _some_ids(self._body.model).to(self._device)
        apart = torch.stack([ids[0], ids[1].flip(0), ids[0]])
        survey = Survey(self._body, apart, self._watch)
        with survey.following():
            first = self._run(apart)
        verdict.has_run = True
        if has_drawn():
            raise CannotShare("it draws random numbers, as dropout does, and a prefix's rows would share one draw")
        states = ModuleStates([each for each in self._body.model.modules() if each not in self._body.outside])
        with self._watch.telling(survivors := Survivors(ids.shape)):
            plain = self._run(ids)
        plain = self._plain = plain.clone()  # or this would be one
        if survivors.are_any():
            raise CannotShare("its activations are kept, by code that may expect the ordinary batch")
        self._stateful = states.changed()
        self._alone = self._run(ids[:1, :_ALONE])

        places = {module: place for place, module in enumerate(modules)}
        verdict.trunk = None if survey.trunk is None else places[survey.trunk]
        verdict.blocks = tuple(places[block] for block in survey.blocks({*self._stateful, *self._body.outside}))
        verdict.routes, verdict.is_coarse = survey.routes, survey.is_coarse
        noise = token_errors(first[2], first[0])
        between_runs = [token_errors(self._run(ids), plain) for _ in range(self._repeats)]
        varying = [min(verdict.gross, 4 * float(each.max())) for each in between_runs]  # one token may change experts
        self._rounding = max(_ROUNDING, 4 * float(noise.max()), *varying)
        # Other neighbours give an expert another number of tokens, and a quantiser other scales.
        differ = self._differ_grossly if survey.is_coarse else self._differ
        if survey.why_rows_mix:
            self.why_rows_differ = survey.why_rows_mix
        elif not (plain.isfinite() | plain.isneginf()).all():
            self.why_rows_differ = "its results for a few ids are not finite"
        elif any(each.median() > verdict.gross / 4 for each in between_runs):
            self.why_rows_differ = "its results vary from run to run by more than rounding"
        elif noise.median() > (verdict.gross / 4 if survey.is_coarse else _ROUNDING) or differ(plain[0], first[0]):
            self.why_rows_differ = "a row's results depend on the other rows"
        elif self._differ(plain[1:, :_PREFIX], plain[:1, :_PREFIX]):
            self.why_rows_differ = "a token's results depend on the tokens after it"

    def check_packed(self) -> None:
        if self._verdict.trunk is None:
            raise CannotShare("it has no trunk that takes input_ids")
        if self._stateful:
            raise CannotShare(f"its {type(self._stateful[0]).__name__} keeps what it is given")
        ids, tree = self._ids, self._tree(self._ids)
        inner, other, *repeats = (
            PackedWatch(self._watch, self._blocks(), tree.count) for _ in range(2 + self._repeats)
        )
        ours, *_ = (self._run_packed(ids, tree, watch=each) for each in (inner, *repeats))
        exchanged = self._run_packed(ids[_EXCHANGED], tree, watch=other)[_EXCHANGED]
        # With the model's own attention, since another kernel would round otherwise.
        with forms.packed(self._body.modules[self._verdict.trunk], self._tree(ids[:1, :_ALONE]), None):
            alone = self._run(ids[:1, :_ALONE])
        self.packed_has_run = True
        if self._differ(exchanged, ours):
            raise CannotShare("its tokens meet outside attention, or it does not follow position_ids")
        if self._differ(alone, self._alone):
            raise CannotShare("its own positions are not those that count from 0")
        if inner.signs:
            raise CannotShare(inner.signs[0])
        first, *tails = torch.arange(tree.count, device=ids.device).split([_WIDTH, *[_WIDTH - _PREFIX] * 2])
        order, tolerance = torch.cat([first, *tails[::-1]]), max(1e-3, self._rounding)
        if other.values.differ_from(inner.values, order, tolerance, [each.values for each in repeats]):
            raise CannotShare("its tokens meet outside attention, though its weights now hide that")
        if any(self._differ_grossly(ours[part], self._plain[part]) for part in _SEGMENTS):
            raise CannotShare("its attention gives other results when it is cut at a prefix")
        if self._differ_grossly(alone, self._plain[:1, :_ALONE]):
            raise CannotShare("a row's results depend on its padding")

    def _run_packed(
        self, ids: Tensor, tree: Tree, mask: Tensor | None = None, watch: PackedWatch | None = None
    ) -> Tensor:
        assert self._verdict.trunk is not None
        packing = Packing(tree, exact=True)
        if watch is not None:
            packing.around_trunk, packing.around_attention = watch.around_trunk, watch.around_attention
            packing.around_our_code = watch.around_our_code
        with forms.packed(self._body.modules[self._verdict.trunk], tree, packing):
            values = self._run(ids, mask)
        self._verdict.why_boxes = packing.why_boxes
        return values

    def check_left_padding(self) -> None:
        """Some models count positions from a row's first token, and others from the batch's first column."""
        ids, starts = self._ids, torch.full((_ROWS,), _PADDING, device=self._device)
        mask = (torch.arange(_WIDTH, device=self._device) >= starts[:, None]).long()
        tree = Tree.given([0, _PREFIX - _PADDING, _PREFIX - _PADDING], [_WIDTH - _PADDING] * _ROWS, ids, starts)
        if self._differ_grossly(self._run_packed(ids, tree, mask)[:, _PADDING:], self._run(ids, mask)[:, _PADDING:]):
            raise CannotShare("it counts positions from a row's first token")

    def check_token_wise(self) -> None:
        verdict, modules = self._verdict, self._body.modules
        if not verdict.blocks:
            raise CannotShare("none of its linear layers takes [batch, tokens, features]")
        trunk = None if verdict.trunk is None else modules[verdict.trunk]
        with forms.token_wise(trunk, self._blocks(), self._tree(self._ids)):
            ours, exchanged = self._run(self._ids), self._run(self._ids[_EXCHANGED])[_EXCHANGED]
        if self._differ(exchanged, ours) or self._differ_grossly(ours, self._plain):
            raise CannotShare("its linear layers give other results on the distinct tokens alone")


def _some_ids(model: Any) -> Tensor:
    """Three rows with one prefix. Special and untrained tokens lie at the ends of a vocabulary."""
    tables = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    size = getattr(text_config(model), "vocab_size", None) or next(iter(tables), 0)
    special = set(special_ids(model, re.compile(r".*_token_(id|index)")))
    known = [each for each in range(size // 8, max(size // 2, 2), 1 + size // 4096) if each not in special]
    picks = torch.randint(len(known), (_ROWS, _WIDTH), generator=torch.Generator().manual_seed(0), device="cpu")
    picks[:, :_PREFIX] = picks[0, :_PREFIX].clone()
    return torch.tensor(known, device="cpu")[picks]
