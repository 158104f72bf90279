"""Attention over a packed row: transformers' own mask and attention functions, called once for each box."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_ops._modes import gemm_dtype
from grpo_ops._torch_internals import without_dispatch_modes, without_dynamo
from grpo_ops.model.sharing.boxes import Box, Boxes
from grpo_ops.model.sharing.running import CannotShare, SharedPass, thread
from grpo_ops.model.sharing.tree import Tree, take

_Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Packing(SharedPass):
    def __init__(self, tree: Tree, *, exact: bool = False) -> None:
        _install()
        self.count, self.boxes, self.was_used = tree.count, Boxes(tree, exact=exact), False
        self.around_trunk: _Context = contextlib.nullcontext  # the probe watches the model's code, and not ours
        self.around_boxes: _Context = contextlib.nullcontext
        self.around_attention: _Context = contextlib.nullcontext
        _alive.add(self)


_alive: weakref.WeakSet[Packing] = weakref.WeakSet()


class PackedMask:
    """Travels where the mask would. It is no tensor, so a model that reads its mask raises, and is never wrong."""

    @without_dynamo
    def __init__(self, packing: Packing, build: Callable[..., Any], **settings: Any) -> None:
        self._packing, self._build, self._settings = packing, build, settings
        self._masks: dict[tuple[Any, ...], Any] = {}

    def _of(self, box: Box, query: Tensor) -> Any:
        """What a prefill in chunks would get. All layers share it."""
        key = box.start, box.end, query.device, gemm_dtype(query, query)
        if key not in self._masks:
            sizes = {"q_offset": box.start, "q_length": box.end - box.start, "kv_length": box.end}
            with without_dispatch_modes():  # a selective checkpoint would expect these calls in its second run too
                mask = self._build(**self._settings | sizes | {"attention_mask": None})
                if mask is not None and mask.dtype == torch.bool:  # or SDPA would keep such a copy for each layer
                    mask = torch.zeros_like(mask, dtype=key[-1]).masked_fill_(~mask, -torch.inf)
                self._masks[key] = mask if mask is None else mask.to(query.device)
        return self._masks[key]


@without_dynamo
def _attend_in_boxes(
    attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    packing, boxes = mask._packing, mask._packing.boxes
    kwargs.pop("position_ids", None)  # flash attention would read them as the ends of sequences
    if not str(getattr(attend, "__module__", "")).startswith("transformers") or "flex" in attend.__name__:
        raise CannotShare(f"its attention function, {getattr(attend, '__name__', attend)}, is not one that can be cut")
    if any((each.ndim, each.shape[0], each.shape[2]) != (4, 1, packing.count) for each in (query, key, value)):
        raise CannotShare("its attention has not one query and one key for each token")
    for name, given in (*enumerate(args), *kwargs.items()):
        if isinstance(given, Tensor) and given.ndim > 1:
            raise CannotShare(f"its attention takes another tensor, {name}")

    packing.was_used, results = True, []
    with packing.around_boxes():
        queries = _cut(query, boxes.queries, [(box.rows, box.end - box.start) for box in boxes.each])
        keys, values = (_cut(each, boxes.keys, [(box.rows, box.end) for box in boxes.each]) for each in (key, value))
    for box, *operands in zip(boxes.each, queries, keys, values, strict=True):
        operands.append(mask._of(box, query))
        with packing.around_attention():
            results.append(attend(module, *operands, *args, **kwargs)[0].flatten(0, 1))
    return torch.cat(results).index_select(0, boxes.results.to(query.device))[None], None


def _cut(heads: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """`[1, heads, count, size]` to one `[rows, heads, tokens, size]` for each box."""
    parts = take(heads.squeeze(0).transpose(0, 1), index).split([rows * tokens for rows, tokens in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _attend(attend: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 3 and isinstance(args[3], PackedMask):
        return _attend_in_boxes(attend, module, *args, **kwargs)
    if isinstance(kwargs.get("attention_mask"), PackedMask):
        operands = [*args, *(kwargs.pop(name) for name in ("query", "key", "value", "attention_mask")[len(args) :])]
        return _attend_in_boxes(attend, module, *operands, **kwargs)
    return attend(module, *args, **kwargs)


@functools.cache
def _install() -> None:
    """Both look-ups give what they gave before, unless a packed pass or its backward pass is under way."""
    from transformers import AttentionInterface, AttentionMaskInterface

    attention_for, mask_for = AttentionInterface.get_interface, AttentionMaskInterface.__getitem__

    @functools.wraps(attention_for)
    def get_interface(*args: Any, **kwargs: Any) -> Any:
        attend = attention_for(*args, **kwargs)
        return functools.partial(_attend, attend) if torch.compiler.is_dynamo_compiling() or _alive else attend

    def get_mask(self: Any, name: str) -> Any:
        build, current = mask_for(self, name), thread.current
        return functools.partial(PackedMask, current, build) if isinstance(current, Packing) else build

    AttentionInterface.get_interface = get_interface
    AttentionMaskInterface.__getitem__ = get_mask
