"""Runs one call of a language model in the best form that is safe: packed, else token-wise, else plain."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from grpo_ops._torch_internals import dynamo_is_active, untraced, version, without_dynamo
from grpo_ops.distributed.wrappers import is_distributed
from grpo_ops.model.sharing import audit, forms
from grpo_ops.model.sharing.attention import Packing
from grpo_ops.model.sharing.body import Body
from grpo_ops.model.sharing.call import ModelCall, by_name
from grpo_ops.model.sharing.outcome import PACKED, PLAIN, TOKEN_WISE, Outcome, note
from grpo_ops.model.sharing.probe import Verdict
from grpo_ops.model.sharing.running import CannotShare
from grpo_ops.model.sharing.tree import Tree
from grpo_ops.model.sharing.verdicts import refusal, rule_out, verdict_on

_LEAST_SAVING = {PACKED: 1 / 16, TOKEN_WISE: 1 / 8}  # of the tokens: below it, gathering costs what it saves


class Planned:
    """The caller's tree, which holds if the model gets these very tensors. None if its padding is read."""

    def __init__(self, tree: Tree | None, ids: Tensor, mask: Tensor | None) -> None:
        self.tree, self._given = tree, [(each, each is not None and version(each)) for each in (ids, mask)]

    def holds_for(self, call: ModelCall) -> bool:
        found = call.ids, call.per_token.get("attention_mask")
        return call.per_token.keys() <= {"attention_mask"} and all(
            each is given and (each is None or version(each) == earlier)
            for each, (given, earlier) in zip(found, self._given, strict=True)
        )


@dataclass
class Sharer:
    """The handler of a language model's `forward`: wrappers have gathered its weights and turned autocast on."""

    model: nn.Module
    is_required: bool = False  # by share_prefixes=True
    compiled_blocks: Sequence[nn.Module] = ()  # by trunk_backend, which allows breaks in their graphs
    planned: Planned | None = None
    was_called: bool = False

    @untraced
    def __call__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_compiling, self.was_called = dynamo_is_active(), True
        attempt = None
        while True:
            attempt = _attempt(self, forward, args, kwargs, is_compiling, attempt)
            try:
                with attempt.entered:
                    output = forward(*args, **kwargs)
                attempt.finish(output)
                return output
            except CannotShare as reason:
                output = None
                attempt.rule_out(str(reason))


@without_dynamo
def _attempt(
    sharer: Sharer, forward: Callable[..., Any], args: Any, kwargs: Any, is_compiling: bool, failed: "_Attempt | None"
) -> "_Attempt":
    attempt = _Attempt(sharer, forward, ModelCall(sharer.model, by_name(sharer.model, args, kwargs)))
    if failed is not None:  # its form must stay ruled out, even if the model has changed its own modules
        attempt._body = failed._body
    with contextlib.ExitStack() as stack:
        attempt.outcome = attempt.enter(stack, is_compiling)
        attempt.entered = stack.pop_all()
    return attempt


class _Attempt:
    entered: contextlib.ExitStack
    outcome: Outcome

    def __init__(self, sharer: Sharer, forward: Callable[..., Any], call: ModelCall) -> None:
        self._sharer, self._forward, self._call = sharer, forward, call
        self._audit: audit.Audit | None = None
        self._packing: Packing | None = None
        self._is_compiled = False

    @functools.cached_property
    def _body(self) -> Body:
        return Body(self._sharer.model)

    @functools.cached_property
    def _verdict(self) -> Verdict:
        ids, sharer = self._call.ids, self._sharer
        device = ids.device if isinstance(ids, Tensor) else self._body.device
        return verdict_on(self._body, self._forward, device, left_padding=sharer.planned is None)

    def enter(self, stack: contextlib.ExitStack, is_compiling: bool) -> Outcome:
        sharer, call = self._sharer, self._call
        if call.has_no_data:
            return Outcome(PLAIN, "a model without data cannot be probed")
        # The ranks of a sharded model must probe together, whatever their batches hold.
        why = self._verdict.why_plain if is_distributed() or sharer.is_required else None
        if why and sharer.is_required:
            raise refusal(sharer.model, why)
        if sharer.planned and sharer.planned.tree is None:
            return Outcome(PLAIN, "a token is predicted from padding")
        if why := call.why_plain():
            return self._plain(why)
        planned = sharer.planned.tree if sharer.planned and not call.media and sharer.planned.holds_for(call) else None
        if planned is not None and (outcome := _if_too_little_is_saved(planned, PACKED)):
            return outcome
        if why := self._body.why_hooked() or self._verdict.why_plain:
            return self._plain(why)

        verdict = self._verdict
        why = verdict.why_not_packed or call.why_not_packed()
        is_compiled = is_compiling or self._body.has_compiled_parts(besides=sharer.compiled_blocks)
        if why is None and verdict.why_boxes and is_compiled:
            why = f"{verdict.why_boxes}, so torch.compile would have to break its graphs at each attention layer"
        self._is_compiled = is_compiled or bool(sharer.compiled_blocks)
        if call.media:
            return self._enter_with_media(stack, why)
        tree = planned
        if tree is None:
            has_positions = "position_ids" in call.per_token
            tree, may_pack = call.tree(
                packs=why is None, packs_left_padding=has_positions or verdict.packs_left_padding
            )
            why = why or (None if may_pack else "its rows have gaps, restarts or padding that counts for the positions")
        return self._enter_form(stack, tree, why, None if verdict.trunk is None else self._body.modules[verdict.trunk])

    def _enter_form(self, stack: contextlib.ExitStack, tree: Tree, why: str | None, trunk: nn.Module | None) -> Outcome:
        """Packed, unless there is a reason `why` not."""
        verdict, form = self._verdict, TOKEN_WISE if why else PACKED
        if why and verdict.why_not_token_wise:
            return self._plain(f"{why}, and {verdict.why_not_token_wise}")
        if trunk is None and self._call.asks_for_outputs:
            return self._plain("the call asks for more than logits, and the model has no trunk that returns them")
        shared = Outcome(form, why, tree.count, tree.total, verdict.why_boxes if form == PACKED else None)
        if outcome := _if_too_little_is_saved(tree, form):
            return Outcome(PLAIN, f"{outcome.why}; with more to save, it is {shared.describe(counted=False)}")
        if audit.is_due(verdict, self._call, tree):
            self._audit = audit.Audit(self._body, self._forward, verdict, self._call, tree)
        if form == PACKED:
            assert trunk is not None
            self._packing = Packing(tree, is_compiled=self._is_compiled)
            stack.enter_context(forms.packed(trunk, tree, self._packing))
        else:
            stack.enter_context(forms.token_wise(trunk, [self._body.modules[at] for at in verdict.blocks], tree))
        return shared

    def _enter_with_media(self, stack: contextlib.ExitStack, why: str | None) -> Outcome:
        """Equal ids may stand for different images, so the tree is found at the decoder, from its embeddings."""
        decoder = self._sharer.model.get_decoder()  # type: ignore[operator]

        @without_dynamo
        def enter(inner: contextlib.ExitStack, inputs: dict[str, Any]) -> None:
            if reason := self._call.why_not_by_embeddings(inputs):
                self.outcome = self._plain(reason)
            else:
                tree, _ = self._call.tree(packs=False, embeds=inputs["inputs_embeds"])
                self.outcome = self._enter_form(inner, tree, why, decoder)

        @untraced
        def run(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            with contextlib.ExitStack() as inner:
                inner.enter_context(forms.handled({decoder: forms.pass_on}))
                enter(inner, by_name(decoder, args, kwargs))
                return decoder.forward(*args, **kwargs)

        if decoder in self._body.modules:
            stack.enter_context(forms.handled({decoder: run}))
        return Outcome(PLAIN, "its decoder was not called")

    def _plain(self, why: str) -> Outcome:
        if self._sharer.is_required:
            warnings.warn(f"grpo_ops: this batch shares no prefixes, because {why}.", stacklevel=1)
        return Outcome(PLAIN, why)

    @without_dynamo
    def finish(self, output: Any) -> None:
        if self._audit is not None:
            self._audit.check(output)
        note(self.outcome._replace(why_boxes=None if self._packing is None else self._packing.why_boxes))

    @without_dynamo
    def rule_out(self, why: str) -> None:
        """The call is then made again."""
        message = f"grpo_ops: {type(self._sharer.model).__name__} cannot run {self.outcome.form}, because {why}."
        if self._verdict.is_sharded or self.outcome.form == PLAIN:
            raise RuntimeError(f"{message} Call grpo_ops.compile(model, share_prefixes=False).") from None
        warnings.warn(f"{message} From this call on, it runs in the next safer form.", stacklevel=1)
        rule_out(self._body, self.outcome.form, why)


def _if_too_little_is_saved(tree: Tree, form: str) -> Outcome | None:
    if 1 < tree.count <= (1 - _LEAST_SAVING[form]) * tree.total:
        return None
    return Outcome(PLAIN, f"{tree.count:,} of the batch's {tree.total:,} tokens are distinct")
