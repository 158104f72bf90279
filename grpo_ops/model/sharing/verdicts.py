"""Keeps what the probe has found, until the model changes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from grpo_ops.distributed.wrappers import is_sharded
from grpo_ops.model.sharing import forms
from grpo_ops.model.sharing.body import Body
from grpo_ops.model.sharing.outcome import PACKED, TOKEN_WISE
from grpo_ops.model.sharing.probe import Verdict, probe

_KEPT = 256  # for each model: each of its adapters takes about seven
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[tuple[int, bool], Verdict]] = weakref.WeakKeyDictionary()
_ruled_out: weakref.WeakKeyDictionary[nn.Module, dict[tuple[int, str], str]] = weakref.WeakKeyDictionary()


def verdict_on(body: Body, forward: Callable[..., Any], device: torch.device, *, left_padding: bool) -> Verdict:
    verdicts, key = _verdicts.setdefault(body.model, {}), (body.fingerprint(device), left_padding)
    if (verdict := verdicts.get(key)) is None:
        verdict = verdicts[key] = probe(body, forward, device, left_padding=left_padding)
        for oldest in list(verdicts)[:-_KEPT]:
            verdicts.pop(oldest, None)
    reasons = _ruled_out.get(body.model, {})
    verdict.why_not_packed = verdict.why_not_packed or reasons.get((body.identity, PACKED))
    verdict.why_not_token_wise = verdict.why_not_token_wise or reasons.get((body.identity, TOKEN_WISE))
    return verdict


def rule_out(body: Body, form: str, why: str) -> None:
    """In every mode, until the modules change, since no probe would find what a real call has shown."""
    _ruled_out.setdefault(body.model, {})[body.identity, form] = why
    for verdict in _verdicts.get(body.model, {}).values():
        verdict.audited_length = 0


def _verdict_between_calls(body: Body, *, left_padding: bool) -> Verdict | None:
    """None for a model that cannot be run yet, for want of its weights, its device or the other ranks."""
    model = body.model
    if is_sharded(model) or any(parameter.is_meta for parameter in model.parameters()):
        return None
    with forms.handled({model: forms.pass_on}):
        verdict = verdict_on(body, model.forward, body.device, left_padding=left_padding)
    if not verdict.has_run:
        _verdicts.pop(model, None)
    return verdict if verdict.has_run else None


def require_sharing(model: nn.Module) -> None:
    body = Body(model)
    why = body.why_not_probed() or body.why_hooked()
    if why := why or getattr(_verdict_between_calls(body, left_padding=True), "why_plain", None):
        raise refusal(model, why)


def refusal(model: nn.Module, why: str) -> ValueError:
    return ValueError(f"share_prefixes is True, but this {type(model).__name__} cannot share, because {why}")


def is_known_to_share(model: nn.Module) -> bool:
    """A sharded model is judged by its calls so far."""
    if (body := Body(model)).why_hooked():
        return False
    verdict = _verdict_between_calls(body, left_padding=False)
    verdicts = list(_verdicts.get(model, {}).values()) if verdict is None else [verdict]
    return bool(verdicts) and not any(each.why_plain for each in verdicts)
