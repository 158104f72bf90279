"""A stack of different logits, as a mixture takes: reducing over the stack is elementwise in its members."""

from typing import Any

import torch
from torch import Tensor

from grpo_ops.passes import steps
from grpo_ops.passes.graph import Kind, Role
from grpo_ops.passes.recorder import Logits, Recorder, Unsupported


def record_stack(recorder: Recorder, tensors: Any, dim: Any) -> Logits:
    like, roles = recorder.infer(torch.stack, list(tensors), dim), _roles(tensors)
    if not all(each.has_rows and each.dtype == like.dtype for each in tensors if isinstance(each, Logits)):
        raise Unsupported("it stacks logits of different dtypes, or that are no longer rows over the vocabulary")
    members = [_as_it_is_now(recorder, each) for each in tensors]
    stack = recorder.rowwise(steps.stack, dim, *members, roles=(Role.SHARED, *roles), kind=Kind.VIEW)
    stack.storage.members = dim % like.ndim, members
    return stack


def reduce_stack(recorder: Recorder, name: str, stack: Any, dim: Any) -> Logits | None:
    """None unless `dim` is that of the stack."""
    if not isinstance(stack, Logits) or stack.views or stack.storage.members is None:
        return None
    own, members = stack.storage.members
    if dim not in (own, own - stack.ndim, [own], [own - stack.ndim], (own,), (own - stack.ndim,)):
        return None
    if not stack.requires_grad and recorder.grad_enabled and any(each.requires_grad for each in members):
        return None  # it was made under no_grad
    return recorder.rowwise(steps.reduce_stack, name, *members, roles=(Role.SHARED, *_roles(members)))


def _roles(members: Any) -> list[Role]:
    return [Role.LOGITS if isinstance(each, Logits) else Role.ROW for each in members]


def _as_it_is_now(recorder: Recorder, member: Any) -> Any:
    if isinstance(member, Tensor):
        return recorder.run(torch.clone, member)
    return recorder.rearrange(Kind.ROWWISE, steps.copy, member, torch.preserve_format)
