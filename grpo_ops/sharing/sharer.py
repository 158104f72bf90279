"""Steps in where a language model calls its trunk, and says so where that runs plain.

Chooses the best form that is safe for one call of a trunk: packed, else token-wise, else plain.
"""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._modes import RandomState
from grpo_ops._torch_internals import dynamo_is_active, untraced, version, without_dynamo
from grpo_ops.distributed.wrappers import is_distributed, on_any_rank
from grpo_ops.sharing import audit, forms
from grpo_ops.sharing.attention import Packing
from grpo_ops.sharing.call import ModelCall, by_name, name_of_ids
from grpo_ops.sharing.probe import DRAWS, Verdict, has_verdict, refusal, rule_out, verdict_on
from grpo_ops.sharing.running import PACKED, PLAIN, TOKEN_WISE, CannotShare, Outcome, note
from grpo_ops.sharing.tree import Tree
from grpo_ops.sharing.trunk import Trunk, trunks_of

_told: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


_LEAST_SAVING = {PACKED: 1 / 16, TOKEN_WISE: 1 / 8}  # of the tokens: below it, gathering costs what it saves


class Planned:
    """The caller's tree, which holds if the trunk gets these very tensors. None if its padding is read."""

    def __init__(self, tree: Tree | None, ids: Tensor, mask: Tensor | None) -> None:
        self.tree, self._given = tree, [(each, each is not None and version(each)) for each in (ids, mask)]

    def holds_for(self, call: ModelCall) -> bool:
        found = call.ids, call.per_token.get("attention_mask")
        return call.per_token.keys() <= {"attention_mask"} and all(
            each is given and (each is None or version(each) == earlier)
            for each, (given, earlier) in zip(found, self._given, strict=True)
        )


@dataclass
class SharingRequest:
    """What is known of a call before the language model makes it."""

    model: nn.Module
    is_trusted: bool = False  # by share_prefixes=True: the user answers for custom code
    is_strict: bool = False
    compiled_blocks: Sequence[nn.Module] = ()  # by trunk_backend, which allows breaks in their graphs
    planned: Planned | None = None
    has_labels: bool = False  # then the model's own loss may read logits at padding


class Attempt:
    """`choose_form`, the call, and `passes_audit`, until that is true. A sharded trunk's ranks go in step."""

    def __init__(
        self, request: SharingRequest, forward: Callable[..., Any], call: ModelCall, is_compiling: bool
    ) -> None:
        self._request, self._forward, self._call, self._is_compiling = request, forward, call, is_compiling
        planned = request.planned
        self._planned = planned.tree if planned and not call.media and planned.holds_for(call) else None
        self._why_ruled_out: str | None = None
        self._before: RandomState | None = None

    @functools.cached_property
    def _trunk(self) -> Trunk:
        return Trunk(self._call.model, self._call.module)

    @functools.cached_property
    def _device(self) -> torch.device:
        tensors = (each for each in (self._call.ids, *self._call.inputs.values()) if isinstance(each, Tensor))
        return next((each.device for each in tensors), None) or self._trunk.device

    @property
    def outcome(self) -> Outcome:
        return self._outcome._replace(why_boxes=None if self._packing is None else self._packing.why_boxes)

    @property
    def why_gain_is_lost(self) -> str | None:
        return self._cause or self._why_ruled_out

    def has_something_to_share(self) -> bool:
        """By its ids alone. It may wait for the device."""
        call, tree = self._call, self._planned
        if tree is None and isinstance(call.ids, Tensor) and call.ids.ndim == 2 and call.ids.numel():
            mask = call.per_token.get("attention_mask")
            inputs = {"attention_mask": mask} if getattr(mask, "shape", None) == call.ids.shape else {}
            bare = ModelCall(call.model, call.module, inputs | {name_of_ids(call.module): call.ids})
            tree, _ = bare.tree(packs=True, packs_left_padding=True)
        return tree is None or _why_too_little_is_saved(tree, PACKED) is None

    @without_dynamo
    def choose_form(self) -> forms.Handler:
        request, call = self._request, self._call
        self._cause: str | None = None
        self._verdict: Verdict | None = None
        self._tree: Tree | None = None  # if it is shared
        self._packing: Packing | None = None
        if call.has_no_data:
            return self._plain("a model without data cannot be probed", is_a_loss=False)
        why_needless = None if self._planned is None else _why_too_little_is_saved(self._planned, PACKED)
        # Other ranks may wait for this one to probe, whatever its batch holds.
        if why_needless and not is_distributed() and not request.is_strict:
            return self._plain(why_needless)
        why_plain = self._why_plain()
        if why := why_needless or why_plain:
            return self._plain(why)

        verdict = self._verdict
        assert verdict is not None
        why = verdict.why_not_packed or call.why_not_packed()
        is_compiled = self._is_compiling or self._trunk.has_compiled_parts(besides=request.compiled_blocks)
        if why is None and verdict.why_boxes and is_compiled:
            why = f"{verdict.why_boxes}, so torch.compile would have to break its graphs at each attention layer"
        if call.media:
            return self._with_media(verdict, why)
        tree = self._planned
        if tree is None:
            packs_left_padding = "position_ids" in call.per_token or verdict.packs_left_padding
            tree, may_pack = call.tree(packs=why is None, packs_left_padding=packs_left_padding)
            why = why or (None if may_pack else "its rows have gaps, restarts or padding that counts for the positions")
        return self._shared(verdict, tree, why, self._call.module, is_compiled or bool(request.compiled_blocks))

    def _why_plain(self) -> str | None:
        """Probes the trunk if nothing speaks against that, on any rank."""
        request, trunk, left_padding = self._request, self._trunk, self._request.planned is None
        why_model = (None if request.is_trusted else trunk.why_unknown) or trunk.why_not_probed()
        why = why_model or self._why_the_call_is_plain()
        lacks_verdict = bool(trunk.groups) and not has_verdict(trunk, self._device, left_padding=left_padding)
        is_plain, afresh = on_any_rank(trunk.groups, self._device, why is not None, lacks_verdict)
        if not is_plain:
            self._verdict = verdict_on(trunk, self._forward, self._device, left_padding=left_padding, afresh=afresh)
            why = why_model = self._verdict.why_plain
            if self._before is not None:  # a second attempt draws what the first did
                self._before.restore()
            self._before = RandomState(self._device)
        if why_model and request.is_strict:
            raise refusal(request.model, why_model)
        return why or ("another rank, which holds a part of its weights, cannot share" if is_plain else None)

    def _why_the_call_is_plain(self) -> str | None:
        if self._request.planned and self._request.planned.tree is None:
            return "a token is predicted from padding"
        if self._request.has_labels:
            return "the call has labels: take the loss from its logits"
        return self._call.why_plain()

    def _shared(
        self, verdict: Verdict, tree: Tree, why: str | None, module: nn.Module, is_compiled: bool = False
    ) -> forms.Handler:
        """Packed, unless there is a reason `why` not."""
        form, has_head = TOKEN_WISE if why else PACKED, module is self._call.model
        shared = Outcome(form, why, tree.count, tree.total, verdict.why_boxes if form == PACKED else None)
        if why_needless := _why_too_little_is_saved(tree, form):
            with_more = f"; with more to save, it is {shared.describe(counted=False)}"
            return self._plain(why_needless + with_more * (not why or not verdict.why_not_token_wise), is_a_loss=False)
        if why and verdict.why_not_token_wise:
            return self._plain(f"{why}, and {verdict.why_not_token_wise}")
        if has_head and self._call.asks_for_outputs:
            return self._plain("the call asks for more than logits, and the model has no trunk that returns them")
        self._outcome, self._tree, self._cause = shared, tree, None
        if form == PACKED:
            self._packing = Packing(tree, is_compiled=is_compiled)
            return functools.partial(forms.run_packed, module, tree, self._packing)
        blocks = [self._trunk.modules[at] for at in verdict.blocks]
        return functools.partial(forms.run_token_wise, blocks, tree, has_head)

    def _with_media(self, verdict: Verdict, why: str | None) -> forms.Handler:
        """Equal ids may stand for different images, so the tree is found at the decoder, from its embeddings."""
        decoder = self._call.model.get_decoder()  # type: ignore[operator]

        @without_dynamo
        def choose(inputs: dict[str, Any]) -> forms.Handler:
            assert self._before is not None
            if reason := DRAWS if self._before.have_devices_drawn() else self._call.why_not_by_embeddings(inputs):
                return self._plain(reason)
            return self._shared(verdict, self._call.tree(packs=False, at_decoder=inputs)[0], why, decoder)

        @untraced
        def at_decoder(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return choose(by_name(decoder, args, kwargs))(forward, args, kwargs)

        plain = self._plain("its decoder is not called within its trunk")
        if decoder not in self._trunk.modules:
            return plain
        return functools.partial(forms.run_with, {decoder: at_decoder})

    def _plain(self, why: str, *, is_a_loss: bool = True) -> forms.Handler:
        self._outcome, self._cause = Outcome(PLAIN, why), why if is_a_loss else None
        return forms.pass_on

    @without_dynamo
    def passes_audit(self, output: Any) -> bool:
        """If not, the form is ruled out, and the call must be made again."""
        if self._verdict is None or self._before is None:
            return True
        trunk, verdict, tree = self._trunk, self._verdict, self._tree
        # Custom experts may exchange tokens with ranks that are not known here, and would wait for them.
        may_hang = verdict.routes and is_distributed() and not trunk.groups and trunk.why_unknown
        is_due = tree is not None and not may_hang and audit.is_due(verdict, tree)
        if not on_any_rank(trunk.groups, self._device, is_due)[0]:
            return True
        why = audit.why_it_differs(trunk, self._forward, self._call, self._before, output, verdict, tree)
        each_form = PACKED, TOKEN_WISE
        failed = on_any_rank(trunk.groups, self._device, *(bool(why) and self._outcome.form == at for at in each_form))
        for form in itertools.compress(each_form, failed):
            self._rule_out(form, why or "a row on another rank differed from its plain forward pass")
        return not any(failed)

    @without_dynamo
    def give_up(self, why: str) -> None:
        """After an error within the call. The other ranks of a sharded trunk are then waiting in some layer."""
        if self._trunk.groups or self._outcome.form == PLAIN:
            raise RuntimeError(
                f"grpo_ops: {type(self._request.model).__name__} cannot run {self._outcome.form}, because {why}. "
                "Call grpo_ops.compile(model, share_prefixes=False)."
            ) from None
        self._rule_out(self._outcome.form, why)

    def _rule_out(self, form: str, why: str) -> None:
        self._why_ruled_out = why
        rule_out(self._trunk, form, why)


class Sharer:
    """Serves one call of `request.model`. At its trunk, wrappers have gathered the weights and turned autocast on."""

    def __init__(self, request: SharingRequest, *, warns: bool = True) -> None:
        self.request, self.trunks, self._warns = request, trunks_of(request.model), warns
        self._is_running = self._has_run = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with forms.handled({trunk: functools.partial(self.run, trunk) for trunk in self.trunks}):
            yield
        if not self._has_run:
            why = f"its trunk, {type(self.trunks[-1]).__name__}, is not called"
            self._report(Outcome(PLAIN, why), why)

    @untraced
    def run(self, trunk: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_running:  # within a wrapper of the trunk
            return forward(*args, **kwargs)
        self._is_running = self._has_run = True
        try:
            attempt = _start(self.request, trunk, forward, args, kwargs, dynamo_is_active())
            while True:
                try:
                    output = attempt.choose_form()(forward, args, kwargs)
                except CannotShare as reason:
                    attempt.give_up(str(reason))
                    continue
                if attempt.passes_audit(output):
                    self._finish(attempt)
                    return output
                output = None
        finally:
            self._is_running = False

    @without_dynamo
    def _finish(self, attempt: Attempt) -> None:
        why = attempt.why_gain_is_lost
        is_news = why is not None and why not in _told.get(self.request.model, ())
        self._report(attempt.outcome, why if is_news and attempt.has_something_to_share() else None)

    def _report(self, outcome: Outcome, why_gain_is_lost: str | None) -> None:
        note(outcome)
        model = self.request.model
        told = _told.setdefault(model, set())
        if self._warns and why_gain_is_lost is not None and why_gain_is_lost not in told:
            told.add(why_gain_is_lost)
            loss = "shares no prefixes" if outcome.form == PLAIN else "shares prefixes only in its linear layers"
            warnings.warn(
                f"grpo_ops: this {type(model).__name__} {loss}, which costs time and memory, because "
                f"{why_gain_is_lost}. With share_prefixes=False, grpo_ops.compile silences this.",
                stacklevel=1,
            )


@without_dynamo
def _start(
    request: SharingRequest, trunk: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, is_compiling: bool
) -> Attempt:
    return Attempt(request, forward, ModelCall(request.model, trunk, by_name(trunk, args, kwargs)), is_compiling)


def _why_too_little_is_saved(tree: Tree, form: str) -> str | None:
    if 1 < tree.count <= (1 - _LEAST_SAVING[form]) * tree.total:
        return None
    return f"{tree.count:,} of the batch's {tree.total:,} tokens are distinct"
