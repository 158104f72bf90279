"""Takes over a language model's call of its trunk, and runs it in the best form that is safe.

    with Sharer(SharingRequest(model)).installed():
        output = model(input_ids, attention_mask=mask, use_cache=False)

We step in at the trunk because every caller passes there, and because by then wrappers such as FSDP have gathered the
weights and turned autocast on. `Sharer.run` chooses a form, runs it and audits the result. If the form fails, it is
ruled out and the call is made again in the next one.

The ranks of a sharded trunk gather its weights together in every forward pass, so an extra pass on one rank would hang.
They therefore agree, through `on_any_rank`, on whether to probe, to audit and to rule a form out.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from grpo_ops._modes import RandomState
from grpo_ops._torch_internals import dynamo_is_active, untraced, version, without_dynamo
from grpo_ops.distributed.wrappers import is_distributed, on_any_rank
from grpo_ops.sharing import audit, forms
from grpo_ops.sharing.attention import Packing
from grpo_ops.sharing.call import ModelCall, by_name, name_of_ids
from grpo_ops.sharing.carry import Carry
from grpo_ops.sharing.packed_rows import PackedRows
from grpo_ops.sharing.probe import DRAWS, Verdict, has_verdict, refusal, rule_out, verdict_on
from grpo_ops.sharing.running import PACKED, PLAIN, TOKEN_WISE, CannotShare, Outcome, record_outcome
from grpo_ops.sharing.tree import Tree
from grpo_ops.sharing.trial import WithoutDropout, leaving_no_trace
from grpo_ops.sharing.trunk import Trunk, trunks_of

_LEAST_SAVING = {PACKED: 1 / 16, TOKEN_WISE: 1 / 8}  # of the tokens: below it, gathering costs what it saves
_COMPILED = "carried keys would break torch.compile's graphs: compile it with grpo_ops.compile(trunk_backend=...)"
_warned_of: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class PlannedTree:
    """A tree that the caller has found already, which saves a second wait for the device.

    `tree` is None if the caller reads logits at padding, so that the batch cannot be shared.
    """

    def __init__(self, tree: Tree | None, ids: Tensor, mask: Tensor | None) -> None:
        self.tree, self._ids, self._mask = tree, ids, mask
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [version(each) for each in (self._ids, self._mask) if each is not None]

    def holds_for(self, call: ModelCall) -> bool:
        """Whether the trunk gets the caller's very tensors, unchanged, and nothing else that tells tokens apart."""
        return (
            call.per_token.keys() <= {"attention_mask"}
            and call.ids is self._ids
            and call.per_token.get("attention_mask") is self._mask
            and self._current_versions() == self._versions
        )


@dataclass
class SharingRequest:
    """What is known about a call before the language model reaches its trunk."""

    model: nn.Module
    is_trusted: bool = False  # by share_prefixes=True: the user answers for custom code
    is_strict: bool = False
    warns: bool = True
    compiled_blocks: Sequence[nn.Module] = ()  # by trunk_backend, which allows breaks in their graphs
    planned: PlannedTree | None = None
    labels: object = None  # the model's own loss may read logits at padding
    shares_dropout: bool = False  # whether a prefix's rows may share its draw, as they may in a sum over rows
    carry: Carry | None = None  # for the packed form


class Sharer:
    """Serves one call of `request.model`."""

    def __init__(self, request: SharingRequest) -> None:
        self.request = request
        self.trunks = trunks_of(request.model)
        self._is_running = self._has_run = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Sends calls of the trunk to `run`."""
        with forms.handled({trunk: functools.partial(self.run, trunk) for trunk in self.trunks}):
            yield
        if not self._has_run:
            why = f"its trunk, {type(self.trunks[-1]).__name__}, is not called"
            record_outcome(Outcome(PLAIN, why))
            self._warn_once(PLAIN, why)

    @untraced
    def run(self, trunk: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_running:  # a wrapper of the trunk is calling the trunk itself
            return forward(*args, **kwargs)
        self._is_running = self._has_run = True
        try:
            chooser = self._start(trunk, forward, args, kwargs, dynamo_is_active())
            while True:
                choice = chooser.choose()
                try:
                    output = choice.run(forward, args, kwargs)
                except CannotShare as reason:
                    chooser.give_up(choice, str(reason))
                    continue
                if chooser.passes_audit(choice, output):
                    self._finish(chooser, choice)
                    return output
                del output  # frees its graph before the next attempt
        finally:
            self._is_running = False

    @without_dynamo
    def _start(
        self,
        trunk: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_compiling: bool,
    ) -> "FormChooser":
        call = ModelCall(self.request.model, trunk, by_name(trunk, args, kwargs))
        return FormChooser(self.request, forward, call, is_compiling)

    @without_dynamo
    def _finish(self, chooser: "FormChooser", choice: "FormChoice") -> None:
        choice = choice.final
        record_outcome(choice.outcome._replace(why_boxes=None if choice.packing is None else choice.packing.why_boxes))
        why = choice.warning or chooser.why_ruled_out
        # The last test may wait for the device, so it is made only for a new reason.
        if why and why not in _warned_of.get(self.request.model, ()) and chooser.has_something_to_share():
            self._warn_once(choice.outcome.form, why)

    def _warn_once(self, form: str, why: str) -> None:
        if self.request.warns:
            warn_once(self.request.model, form, why, "shares prefixes only in its linear layers")


def warn_once(model: nn.Module, form: str, why: str, shortfall: str) -> None:
    """`shortfall` says what a model that does share falls short of."""
    reasons = _warned_of.setdefault(model, set())
    if why not in reasons:
        reasons.add(why)
        loss = "shares no prefixes" if form == PLAIN else shortfall
        way_out = " With share_prefixes=False, grpo_ops.compile silences this." if form == PLAIN else ""
        name = type(model).__name__
        warnings.warn(
            f"grpo_ops: this {name} {loss}, which costs time and memory, because {why}.{way_out}", stacklevel=1
        )


@dataclass(frozen=True)
class FormChoice:
    """How one attempt at a call runs."""

    outcome: Outcome
    run: forms.Handler
    verdict: Verdict | None  # None if the call runs plain without asking the probe
    warning: str | None = None  # why it runs plain, if the user should hear of that
    tree: Tree | None = None  # None if it runs plain
    packing: Packing | None = None
    at_decoder: list["FormChoice"] = field(default_factory=list)  # with images, `run` chooses again and adds that here

    @property
    def final(self) -> "FormChoice":
        return self.at_decoder[-1] if self.at_decoder else self


class FormChooser:
    """Chooses the form for one call of a trunk, and chooses again if that form fails."""

    def __init__(
        self, request: SharingRequest, forward: Callable[..., Any], call: ModelCall, is_compiling: bool
    ) -> None:
        self._request, self._forward, self._call, self._is_compiling = request, forward, call, is_compiling
        planned = request.planned
        self._planned_tree = planned.tree if planned and not call.media and planned.holds_for(call) else None
        self._random_state: RandomState | None = None  # before the first attempt
        self.why_ruled_out: str | None = None  # why an earlier attempt failed

    @functools.cached_property
    def _trunk(self) -> Trunk:
        return Trunk(self._call.model, self._call.module, self._call.device)

    @functools.cached_property
    def _packed_rows(self) -> PackedRows | None:
        return None if self._request.planned else self._call.packed_rows()

    @without_dynamo
    def choose(self) -> FormChoice:
        request, call, tree = self._request, self._call, self._planned_tree
        if call.is_traced:
            return _plain("a call that is traced, or has no data, cannot be probed", warns=False)

        # A batch with too little to share ends here, unless other ranks may wait for this one to probe, or a model that
        # cannot share must raise.
        why_needless = None if tree is None or request.carry else _why_too_little_is_saved(tree, PACKED)
        if why_needless and not is_distributed() and not request.is_strict:
            return _plain(why_needless)

        # Can the model share at all? Its code and the call's inputs are asked first, and then the probe.
        trunk = self._trunk
        why_model_is_plain = (None if request.is_trusted else trunk.why_unknown) or trunk.why_not_probed()
        why_plain = why_model_is_plain or self._why_the_call_is_plain()
        verdict = self._verdict(is_plain=why_plain is not None)
        if verdict is not None:
            why_plain = why_model_is_plain = verdict.why_plain(shares_dropout=request.shares_dropout)
        if why_model_is_plain and request.is_strict:
            raise refusal(request.model, why_model_is_plain)
        if why := why_needless or why_plain:
            return _plain(why, verdict)
        if verdict is None:
            return _plain("another rank, which holds a part of its weights, cannot share")

        # It runs packed unless something speaks against that, and then token-wise.
        why_not_packed = verdict.why_not_packed or call.why_not_packed()
        is_compiled = self._is_compiling or trunk.has_compiled_parts(besides=request.compiled_blocks)
        if why_not_packed is None and verdict.why_boxes and is_compiled:
            why_not_packed = (
                f"{verdict.why_boxes}, so torch.compile would have to break its graphs at each attention layer"
            )
        if self._packed_rows is not None and not call.media:
            is_compiled = is_compiled or bool(request.compiled_blocks)
            return self._choose_for_packed_rows(self._packed_rows, verdict, why_not_packed, is_compiled)
        if call.media:
            return self._choose_at_decoder(verdict, why_not_packed)
        if tree is None:
            packs_left_padding = "position_ids" in call.per_token or verdict.packs_left_padding
            tree, may_pack = call.tree(packs=why_not_packed is None, packs_left_padding=packs_left_padding)
            if why_not_packed is None and not may_pack:
                why_not_packed = "its rows have gaps, restarts or padding that counts for the positions"
        choice = self._shared(verdict, tree, why_not_packed, call.module, is_compiled or bool(request.compiled_blocks))
        if choice.packing is None:
            return choice
        why_not_carried = verdict.why_not_carried or (_COMPILED if is_compiled else None)
        if self._planned_tree is None:
            why_not_carried = "its trunk gets other ids, masks or positions than the model does"
        return replace(choice, outcome=choice.outcome._replace(why_not_carried=why_not_carried))

    def _why_the_call_is_plain(self) -> str | None:
        if self._request.planned and self._request.planned.tree is None:
            return "a token is predicted from padding"
        call = self._call
        if call.bounds and (self._packed_rows is None or call.media):
            return f"the call has {next(iter(call.bounds))} with a mask or images, or without position_ids"
        if (why := call.why_plain()) is None and call.reads_padding(self._request.labels):
            return "the call has labels that are predicted from padding: set those to -100"
        return why

    def _verdict(self, *, is_plain: bool) -> Verdict | None:
        """The probe's verdict, or None if the call `is_plain` here or on another rank of a sharded trunk."""
        trunk, left_padding = self._trunk, self._request.planned is None
        restarts = not is_plain and self._packed_rows is not None
        lacks_verdict = bool(trunk.groups) and not has_verdict(trunk, left_padding=left_padding, restarts=restarts)
        any_is_plain, afresh, any_restarts = on_any_rank(trunk.groups, trunk.device, is_plain, lacks_verdict, restarts)
        if any_is_plain:
            return None
        verdict = verdict_on(
            trunk,
            self._forward,
            left_padding=left_padding,
            restarts=restarts,
            afresh=afresh,
            others_restart=any_restarts,
        )
        if self._random_state is None:
            self._random_state = RandomState(trunk.device)
        else:  # a second attempt draws what the first did
            self._random_state.restore()
        return verdict

    def _shared(
        self, verdict: Verdict, tree: Tree, why_not_packed: str | None, module: nn.Module, is_compiled: bool = False
    ) -> FormChoice:
        """Shares `tree` in `module`, packed or else token-wise, unless that form is unfit or would save too little."""
        form = TOKEN_WISE if why_not_packed else PACKED
        carry = self._request.carry if form == PACKED else None
        tree = tree if carry is None else tree.after(carry.length)
        outcome = Outcome(form, why_not_packed, tree.count, tree.total, verdict.why_boxes if form == PACKED else None)
        is_possible = form == PACKED or not verdict.why_not_token_wise
        has_head = module is self._call.model
        if carry is None and (why := _why_too_little_is_saved(tree, form)):
            if is_possible:
                why += f"; with more to save, it is {outcome.describe(counted=False)}"
            return _plain(why, verdict, warns=False)
        if not is_possible:
            return _plain(f"{why_not_packed}, and {verdict.why_not_token_wise}", verdict)
        if has_head and self._call.asks_for_outputs:
            return _plain("the call asks for more than logits, and the model has no trunk that returns them", verdict)
        if form == PACKED:
            packing = Packing(tree, carry, is_compiled=is_compiled)
            run = functools.partial(forms.run_packed, module, tree, packing)
            return FormChoice(outcome, run, verdict, tree=tree, packing=packing)
        blocks = [self._trunk.modules[at] for at in verdict.blocks]
        return FormChoice(outcome, functools.partial(forms.run_token_wise, blocks, tree, has_head), verdict, tree=tree)

    def _choose_for_packed_rows(
        self, rows: PackedRows, verdict: Verdict, why_not_packed: str | None, is_compiled: bool
    ) -> FormChoice:
        """Shares between sequences if the model keeps them apart. Otherwise only whole rows' prefixes are equal."""
        call = self._call
        why = why_not_packed or rows.why_unclear or verdict.why_not_apart[rows.arrangement]
        if why is None:
            return self._shared(verdict, rows.tree, None, call.module, is_compiled)
        if call.bounds:  # they may cut equal rows at different places
            return _plain(why, verdict)
        choice = self._shared(verdict, call.tree(packs=False)[0], why, call.module)
        return _plain(why, verdict) if choice.tree is None else choice

    def _choose_at_decoder(self, verdict: Verdict, why_not_packed: str | None) -> FormChoice:
        """Equal ids may stand for different images, so the tree is found mid-call, from the decoder's embeddings."""
        call, why_plain = self._call, "its decoder is not called within its trunk"
        decoder = call.model.get_decoder()  # type: ignore[operator]
        if decoder not in self._trunk.modules:
            return _plain(why_plain, verdict)
        choices: list[FormChoice] = []

        @without_dynamo
        def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> forms.Handler:
            assert self._random_state is not None
            inputs = by_name(decoder, args, kwargs)
            # The probe's ids never reach the image tower, which may have dropout.
            why = DRAWS if self._random_state.have_devices_drawn() else call.why_not_by_embeddings(inputs)
            if why:
                choices.append(_plain(why, verdict))
            else:
                tree, _ = call.tree(packs=False, at_decoder=inputs)
                choices.append(self._shared(verdict, tree, why_not_packed, decoder))
            return choices[-1].run

        @untraced
        def run_decoder(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return choose(args, kwargs)(forward, args, kwargs)

        run = functools.partial(forms.run_with, {decoder: run_decoder})
        return FormChoice(Outcome(PLAIN, why_plain), run, verdict, warning=why_plain, at_decoder=choices)

    @without_dynamo
    def passes_audit(self, choice: FormChoice, output: object) -> bool:
        """Audits `output` if that is due. If it fails, the form is ruled out and the call must be made again."""
        verdict, tree, form = choice.verdict, choice.final.tree, choice.final.outcome.form
        if verdict is None or self._random_state is None:
            return True
        trunk = self._trunk
        # Custom experts may exchange tokens with ranks that are not known here, and would wait for them.
        may_hang = verdict.has_router and is_distributed() and not trunk.groups and trunk.why_unknown
        is_due = tree is not None and not may_hang and audit.is_due(verdict, tree)
        if not on_any_rank(trunk.groups, trunk.device, is_due)[0]:
            return True
        if verdict.has_dropout:
            output, tree = self._run_without_dropout(choice)
        why = audit.why_it_differs(trunk, self._forward, self._call, self._random_state, output, verdict, tree)
        # Ranks may have taken different forms, so they compare notes on each.
        failed_here = [why is not None and form == each for each in (PACKED, TOKEN_WISE)]
        failed = on_any_rank(trunk.groups, trunk.device, *failed_here)
        for each, has_failed in zip((PACKED, TOKEN_WISE), failed, strict=True):
            if has_failed:
                self._rule_out(each, why or "a row on another rank differed from its plain forward pass")
        return not any(failed)

    def _run_without_dropout(self, choice: FormChoice) -> tuple[object, Tree | None]:
        """Runs the call again, for the audit. A carried prefix had its dropout, so that runs again too."""
        run, tree = choice.run, choice.final.tree
        if tree is not None and choice.packing is not None:
            tree = tree.after(0)
            run = functools.partial(forms.run_packed, self._call.module, tree, Packing(tree))
        with leaving_no_trace(self._trunk), WithoutDropout():
            return run(self._forward, (), dict(self._call.inputs)), tree

    @without_dynamo
    def give_up(self, choice: FormChoice, why: str) -> None:
        """Rules out a form that failed mid-call. A sharded trunk cannot retry: its other ranks wait in some layer."""
        form = choice.final.outcome.form
        if self._trunk.groups or form == PLAIN:
            raise RuntimeError(
                f"grpo_ops: {type(self._request.model).__name__} cannot run {form}, because {why}. "
                "Call grpo_ops.compile(model, share_prefixes=False)."
            ) from None
        self._rule_out(form, why)

    def _rule_out(self, form: str, why: str) -> None:
        self.why_ruled_out = why
        rule_out(self._trunk, form, why)

    def has_something_to_share(self) -> bool:
        """Judges the batch by its ids, mask and restarts, and may wait for the device. Without ids, it says yes."""
        call, tree = self._call, self._planned_tree if self._packed_rows is None else self._packed_rows.tree
        if self._request.carry is not None:
            return True
        if tree is None and isinstance(call.ids, Tensor) and call.ids.ndim == 2 and call.ids.numel():
            mask = call.per_token.get("attention_mask")
            inputs = {"attention_mask": mask} if getattr(mask, "shape", None) == call.ids.shape else {}
            bare = ModelCall(call.model, call.module, inputs | {name_of_ids(call.module): call.ids})
            tree, _ = bare.tree(packs=True, packs_left_padding=True)
        return tree is None or _why_too_little_is_saved(tree, PACKED) is None


def _plain(why: str, verdict: Verdict | None = None, *, warns: bool = True) -> FormChoice:
    return FormChoice(Outcome(PLAIN, why), forms.pass_on, verdict, warning=why if warns else None)


def _why_too_little_is_saved(tree: Tree, form: str) -> str | None:
    if 1 < tree.count <= (1 - _LEAST_SAVING[form]) * tree.total:
        return None
    return f"{tree.count:,} of the batch's {tree.total:,} tokens are distinct"
