"""Attention over a packed row: the op `tree_attention` where that is what the model asks for, and else boxes.

Groups a tree's segments into boxes, each of which is one call of the model's attention.

Tells whether transformers' attention and mask functions are as it ships them. Only then can the op do their work.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_ops._modes import gemm_dtype, refuse_forward_mode
from grpo_ops._patches import wrap_attention_lookups
from grpo_ops._torch_internals import transform_depth, without_dispatch_modes, without_dynamo
from grpo_ops.kernels.attention.blockwise import KEY_ALIGNMENT
from grpo_ops.kernels.attention.cuda import with_tiled_sdpa
from grpo_ops.ops.schema import teach_flop_counters
from grpo_ops.ops.tree_attention import tree_attention
from grpo_ops.sharing.running import CannotShare, SharedPass, thread
from grpo_ops.sharing.tree import Tree, take

_Context = Callable[[], contextlib.AbstractContextManager[Any]]
# These change the scores. So may any tensor but the positions.
_BEYOND_THE_OP = "dropout", "softcap", "s_aux", "position_bias"
_STOCK_NAMES = "sdpa_", "flash_", "flex_"
_POSITIONS = "position_ids", "cache_position"


class Box(NamedTuple):
    """Rows whose tokens from `start` to `end` attend to those up to `end`. A shorter row has padding, unseen."""

    rows: int
    start: int
    end: int

    @property
    def cost(self) -> int:
        skipped = 0 if self.start else self.end**2 // 2  # by a causal kernel, which takes only whole rows
        return self.rows * ((self.end - self.start + _COPY_OF_A_KEY) * self.end - skipped)

    def cheapest(self) -> "Box":
        return min(self._replace(start=0), self, key=lambda box: box.cost)

    def beside(self, other: "Box") -> "Box":
        return Box(self.rows + other.rows, min(self.start, other.start), max(self.end, other.end))


class Boxes:
    """`exact` leaves each segment its own bounds, so that a small test runs what large batches do."""

    def __init__(self, tree: Tree, *, exact: bool = False) -> None:
        device, beyond = tree.order.device, (tree.width + 1) ** 2
        self.each = _grouped(tree, exact, _CALL_ON_CPU if device.type == "cpu" else _CALL_ON_DEVICE)
        # The order of `_grouped`, found again here: a copy from the host would wait for the device.
        ranks = _rank(tree.shared, tree.lengths, tree.width).where(tree.shared < tree.lengths, beyond)
        order, sizes = ranks.argsort(stable=True), [box.rows for box in self.each]
        queries, keys, firsts, done = [], [], [], 0
        columns = torch.arange(tree.width + KEY_ALIGNMENT, device=device).clamp(max=tree.width - 1)
        for box, rows in zip(self.each, order[: sum(sizes)].split(sizes), strict=True):
            paths = tree.paths[rows[:, None], columns[: box.end]]
            queries.append(paths[:, box.start :].flatten())
            keys.append(paths.flatten())
            firsts.append(done - box.start + (box.end - box.start) * torch.arange(box.rows, device=device))
            done += len(queries[-1])
        self.queries, self.keys = torch.cat(queries), torch.cat(keys)
        rows, depths = tree.owners
        self.results = torch.cat(firsts)[order.argsort()[rows]] + depths  # each token's place among the queries


def _rank(start: Any, end: Any, width: int) -> Any:
    return start // _NEAR * (width + 1) + end


def _grouped(tree: Tree, exact: bool, call: int) -> list[Box]:
    boxes: list[Box] = []
    segments = [(start, end) for start, end in tree.segments if start < end]
    for start, end in sorted(segments, key=lambda segment: _rank(segment[0], segment[1], tree.width)):
        box = Box(1, start, end) if exact else Box(1, start, end + -end % KEY_ALIGNMENT).cheapest()
        if boxes and (
            box[1:] == boxes[-1][1:] if exact else boxes[-1].beside(box).cost <= boxes[-1].cost + box.cost + call
        ):
            box = boxes.pop().beside(box)
        boxes.append(box)
    return boxes


class Packing(SharedPass):
    """`exact` is that of `Boxes`. Code that `is_compiled` cannot record here that it has attended."""

    def __init__(self, tree: Tree, *, exact: bool = False, is_compiled: bool = False) -> None:
        wrap_attention_lookups(_attention_while_packed, _mask_while_packed)
        teach_flop_counters()
        self._tree, self._exact = tree, exact
        self.count, self.segments, self.was_used = tree.count, tree.for_attention(), is_compiled
        self.why_boxes: str | None = None  # of the first layer that took them
        self.around_trunk: _Context = contextlib.nullcontext  # the probe watches the model's code, and not ours
        self.around_our_code: _Context = contextlib.nullcontext
        self.around_attention: _Context = contextlib.nullcontext
        _alive.add(self)

    @functools.cached_property
    def boxes(self) -> Boxes:
        with without_dispatch_modes():  # a selective checkpoint would expect these calls in its second run too
            return Boxes(self._tree, exact=self._exact)


_alive: weakref.WeakSet[Packing] = weakref.WeakSet()


class PackedMask:
    """Travels where the mask would. It is no tensor, so a model that reads its mask raises, and is never wrong."""

    @without_dynamo
    def __init__(self, packing: Packing, build: Callable[..., Any], **settings: Any) -> None:
        self._packing, self._build, self._settings = packing, build, settings
        self._masks: dict[tuple[Any, ...], Any] = {}
        self._window: int | None = settings.get("local_size")
        # What a layer's own arguments do not show is settled here, outside compiled code.
        self._stock, self._why_boxes = stock_attention(), "it runs within torch.func" if transform_depth() else None
        if not is_causal_mask(build, settings.get("mask_function"), self._window):
            self._why_boxes = "its mask is neither causal nor a sliding window"

    def _of(self, box: Box, query: Tensor) -> Any:
        """What a prefill in chunks would get. All layers share it."""
        key = box.start, box.end, query.device, gemm_dtype(query, query)
        if key not in self._masks:
            sizes = {"q_offset": box.start, "q_length": box.end - box.start, "kv_length": box.end}
            with without_dispatch_modes():
                mask = self._build(**self._settings | sizes | {"attention_mask": None})
                if mask is not None and mask.dtype == torch.bool:  # or SDPA would keep such a copy for each layer
                    mask = torch.zeros_like(mask, dtype=key[-1]).masked_fill_(~mask, -torch.inf)
                self._masks[key] = mask if mask is None else mask.to(query.device)
        return self._masks[key]


def _attend_packed(
    attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """From `[1, heads, count, size]` to `[1, count, heads, size]`. Dynamo traces the way to the op without a break."""
    packing, operands = mask._packing, (query, key, value)
    kwargs = {name: given for name, given in kwargs.items() if name not in _POSITIONS}  # flash would cut rows by them
    if why := _why_not_the_op(attend, module, operands, mask, args, kwargs):
        return _attend_in_boxes(why, attend, module, operands, mask, args, kwargs), None
    scale = query.shape[3] ** -0.5 if kwargs.get("scaling") is None else float(kwargs["scaling"])
    if not torch.compiler.is_dynamo_compiling():
        _require_one_row(packing, operands)
        refuse_forward_mode(*operands)
    with packing.around_our_code():
        query, key, value = (each.squeeze(0).transpose(0, 1).to(gemm_dtype(each, each)) for each in operands)
        return tree_attention(query, key, value, packing.segments, scale, mask._window).attended[None], None


def _why_not_the_op(
    attend: Any, module: Any, operands: tuple[Tensor, ...], mask: PackedMask, args: Any, kwargs: dict[str, Any]
) -> str | None:
    if not any(attend is each for each in mask._stock.values()):
        function = getattr(attend, "__name__", "its own")
        return f"its attention function is {function}" + ", which is patched" * function.startswith(_STOCK_NAMES)
    for name, given in (*enumerate(args), *kwargs.items()):
        if isinstance(given, Tensor) or isinstance(name, int) or (name in _BEYOND_THE_OP and given):
            return f"its attention takes {name if isinstance(name, str) else 'an option by position'}"
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    # Flash attention reads neither of these from the mask.
    if not is_causal or (attend is mask._stock.get("flash") and kwargs.get("sliding_window") != mask._window):
        return "its attention's options differ from its mask"
    if len({gemm_dtype(each, each) for each in operands}) > 1:
        return "its queries, keys and values differ in dtype"
    return mask._why_boxes


def _require_one_row(packing: Packing, operands: tuple[Tensor, ...]) -> None:
    if any((each.ndim, each.shape[0], each.shape[2]) != (4, 1, packing.count) for each in operands):
        raise CannotShare("its attention has not one query and one key for each token")
    packing.was_used = True


@without_dynamo
def _attend_in_boxes(
    why: str, attend: Any, module: Any, operands: tuple[Tensor, ...], mask: PackedMask, args: Any, kwargs: Any
) -> Tensor:
    """Calls the model's own attention and mask functions, once for each box."""
    packing, (query, key, value) = mask._packing, operands
    if not str(getattr(attend, "__module__", "")).startswith("transformers") or "flex" in attend.__name__:
        raise CannotShare(f"its attention function, {getattr(attend, '__name__', attend)}, is not one that can be cut")
    _require_one_row(packing, operands)
    for name, given in (*enumerate(args), *kwargs.items()):
        if isinstance(given, Tensor) and given.ndim > 1:
            raise CannotShare(f"its attention takes another tensor, {name}")

    packing.why_boxes, results = packing.why_boxes or why, []
    with packing.around_our_code():
        boxes = packing.boxes
        queries = _cut(query, boxes.queries, [(box.rows, box.end - box.start) for box in boxes.each])
        keys, values = (_cut(each, boxes.keys, [(box.rows, box.end) for box in boxes.each]) for each in (key, value))
    for box, *parts in zip(boxes.each, queries, keys, values, strict=True):
        parts.append(mask._of(box, query))
        with packing.around_attention(), with_tiled_sdpa(query.device):
            results.append(attend(module, *parts, *args, **kwargs)[0].flatten(0, 1))
    return torch.cat(results).index_select(0, boxes.results.to(query.device))[None]


def _cut(heads: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """`[1, heads, count, size]` to one `[rows, heads, tokens, size]` for each box."""
    parts = take(heads.squeeze(0).transpose(0, 1), index).split([rows * tokens for rows, tokens in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _attend(attend: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 3 and isinstance(args[3], PackedMask):
        return _attend_packed(attend, module, *args, **kwargs)
    if isinstance(kwargs.get("attention_mask"), PackedMask):
        operands = [*args, *(kwargs.pop(name) for name in ("query", "key", "value", "attention_mask")[len(args) :])]
        return _attend_packed(attend, module, *operands, **kwargs)
    return attend(module, *args, **kwargs)


def _attention_while_packed(attend: Callable[..., Any]) -> Callable[..., Any]:
    """`attend` itself, unless a packed pass or its backward pass may be under way."""
    return functools.partial(_attend, attend) if torch.compiler.is_dynamo_compiling() or _alive else attend


def _mask_while_packed(build: Callable[..., Any]) -> Callable[..., Any]:
    current = thread.current
    return functools.partial(PackedMask, current, build) if isinstance(current, Packing) else build


# Costs are in pairs of a query and a key.
_CALL_ON_CPU, _CALL_ON_DEVICE = 2**12, 2**20
_COPY_OF_A_KEY = 32
_NEAR = 16  # segments that start this close are ordered by their ends


def stock_attention() -> dict[str, Callable[..., Any]]:
    """Its attention functions, less any that has been patched, or whose kernel has, as for sequence parallelism."""
    from transformers.integrations import flash_attention as flash
    from transformers.integrations import flex_attention as flex
    from transformers.integrations import sdpa_attention as sdpa

    calls = {
        "sdpa": (sdpa.sdpa_attention_forward, torch.nn.functional.scaled_dot_product_attention),
        "flash": (flash.flash_attention_forward, flash._flash_attention_forward),
        "flex": (flex.flex_attention_forward, flex.compile_friendly_flex_attention),
    }
    return {name: functions[0] for name, functions in calls.items() if all(map(_is_stock, functions))}


def is_causal_mask(build: Callable[..., Any], mask_function: Any, window: int | None) -> bool:
    """Whether `build` makes the causal mask of `mask_function`, within `window` if there is one, at every length."""
    from transformers import masking_utils as masking

    causal = masking.causal_mask_function if window is None else masking.sliding_window_causal_mask_function(window)
    return _is_stock(build) and _is_same(mask_function, causal)


def _is_same(first: Any, second: Any) -> bool:
    """Closures with the same code and contents give the same mask, so none need be built and compared."""
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if not callable(first):
        return bool(first == second)
    contents = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (first, second))
    return _is_stock(first) and first.__code__ is second.__code__ and _is_same(*contents)


def _is_stock(function: Any) -> bool:
    """By the file of its code, since `functools.wraps` copies the names."""
    import transformers

    folders = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, transformers))
    code = getattr(function, "__code__", None)
    return isinstance(function, BuiltinFunctionType) if code is None else code.co_filename.startswith(folders)
