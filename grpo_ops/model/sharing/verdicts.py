"""Keeps what the probe has found, until the model changes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from grpo_ops.distributed.wrappers import is_sharded
from grpo_ops.model.sharing import forms
from grpo_ops.model.sharing.outcome import PACKED, TOKEN_WISE
from grpo_ops.model.sharing.probe import Verdict, probe
from grpo_ops.model.sharing.trunk import Trunk, trunks_of

_KEPT = 256  # for each model: each of its adapters takes about seven
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[tuple[int, bool], Verdict]] = weakref.WeakKeyDictionary()
_ruled_out: weakref.WeakKeyDictionary[nn.Module, dict[tuple[int, str], str]] = weakref.WeakKeyDictionary()


def has_verdict(trunk: Trunk, device: torch.device, *, left_padding: bool) -> bool:
    return (trunk.fingerprint(device), left_padding) in _verdicts.get(trunk.model, ())


def verdict_on(
    trunk: Trunk, forward: Callable[..., Any], device: torch.device, *, left_padding: bool, afresh: bool = False
) -> Verdict:
    verdicts, key = _verdicts.setdefault(trunk.model, {}), (trunk.fingerprint(device), left_padding)
    if afresh or (verdict := verdicts.get(key)) is None:
        verdict = verdicts[key] = probe(trunk, forward, device, left_padding=left_padding)
        for oldest in list(verdicts)[:-_KEPT]:
            verdicts.pop(oldest, None)
    reasons = _ruled_out.get(trunk.model, {})
    verdict.why_not_packed = verdict.why_not_packed or reasons.get((trunk.identity, PACKED))
    verdict.why_not_token_wise = verdict.why_not_token_wise or reasons.get((trunk.identity, TOKEN_WISE))
    return verdict


def rule_out(trunk: Trunk, form: str, why: str) -> None:
    """In every mode, until the modules change, since no probe would find what a real call has shown."""
    _ruled_out.setdefault(trunk.model, {})[trunk.identity, form] = why
    for verdict in list(_verdicts.get(trunk.model, {}).values()):
        verdict.audited_length = 0


def _verdict_between_calls(trunk: Trunk, *, left_padding: bool) -> Verdict | None:
    """None for a model that cannot be run yet, for want of its weights, its device or the other ranks."""
    if is_sharded(trunk.model) or any(parameter.is_meta for parameter in trunk.model.parameters()):
        return None
    with forms.handled({trunk.module: forms.pass_on}):
        verdict = verdict_on(trunk, trunk.module.forward, trunk.device, left_padding=left_padding)
    if not verdict.has_run:
        _verdicts.pop(trunk.model, None)
    return verdict if verdict.has_run else None


def require_sharing(model: nn.Module) -> None:
    trunk = Trunk(model, trunks_of(model)[-1])
    if why := trunk.why_not_probed() or getattr(_verdict_between_calls(trunk, left_padding=True), "why_plain", None):
        raise refusal(model, why)


def refusal(model: nn.Module, why: str) -> ValueError:
    return ValueError(f"share_prefixes and strict are set, but this {type(model).__name__} cannot share, because {why}")


def is_known_to_share(model: nn.Module, *, is_trusted: bool) -> bool:
    """A sharded model is judged by its calls so far."""
    trunk = Trunk(model, trunks_of(model)[-1])
    if trunk.why_not_probed() or (trunk.why_unknown and not is_trusted):
        return False
    verdict = _verdict_between_calls(trunk, left_padding=False)
    verdicts = list(_verdicts.get(model, {}).values()) if verdict is None else [verdict]
    return bool(verdicts) and not any(each.why_plain for each in verdicts)
