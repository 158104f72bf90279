"""Attention in the packed form, where a token must see its own prefix and not the branches packed before it.

A dense mask over the packed row would do that, at a cost that grows with the square of its length. Instead we wrap
transformers' look-ups of its mask and attention functions. While a packed pass runs, the model gets a `PackedMask` in
place of a mask and hands it to each attention layer, where it sends the call one of two ways.

The op `tree_attention` serves if the layer asks for nothing but causal or sliding-window attention, through functions
that are as transformers ships them. It would ignore whatever a patch adds.

Boxes serve any other layer, such as one with a softcap or eager attention. A box is a small padded batch of segments
with similar bounds, each with a copy of its prefix's keys, for one call of the model's own attention and mask
functions. For a prompt of 1,000 tokens and four completions of 200:

    Box(rows=1, start=0, end=1200)       the prompt and the first completion
    Box(rows=3, start=1000, end=1200)    three times 200 queries, each against 1,200 keys
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from grpo_ops._modes import gemm_dtype, refuse_forward_mode
from grpo_ops._patches import wrap_attention_lookups
from grpo_ops._torch_internals import transform_depth, without_dispatch_modes, without_dynamo
from grpo_ops.kernels.attention.blockwise import KEY_ALIGNMENT
from grpo_ops.kernels.attention.cuda import with_tiled_sdpa
from grpo_ops.ops.schema import teach_flop_counters
from grpo_ops.ops.tree_attention import tree_attention
from grpo_ops.sharing.carry import Carry
from grpo_ops.sharing.running import CannotShare, SharedPass, thread
from grpo_ops.sharing.tree import Tree, take

_Context = Callable[[], contextlib.AbstractContextManager[None]]
_Attend = Callable[..., Any]  # one of transformers' attention functions
Bound = TypeVar("Bound", int, Tensor)

# These options change the scores in ways that the op cannot. So may any tensor but the positions.
_BEYOND_THE_OP = "dropout", "softcap", "s_aux", "position_bias"
_POSITIONS = "position_ids", "cache_position"
_STOCK_NAMES = "sdpa_", "flash_", "flex_"

# The costs by which segments are grouped into boxes, in pairs of a query and a key.
_CALL_ON_CPU, _CALL_ON_DEVICE = 2**12, 2**20
_COPY_OF_A_KEY = 32
_NEAR = 16  # segments that start this close are ordered by their ends

_alive: weakref.WeakSet["Packing"] = weakref.WeakSet()


class Packing(SharedPass):
    """One packed pass: its tree, as the attention layers need it. `exact` is passed to `Boxes`."""

    def __init__(
        self, tree: Tree, carry: Carry | None = None, *, exact: bool = False, is_compiled: bool = False
    ) -> None:
        wrap_attention_lookups(_attention_while_packed, _mask_while_packed)
        teach_flop_counters()
        self._tree, self.carry, self._exact = tree, carry, exact
        self.count, self.segments = tree.count, tree.for_attention()
        self.was_used = is_compiled  # by an attention layer; compiled code cannot record that, and is taken on trust
        self.why_boxes: str | None = None  # the reason of the first layer that needed them
        # The probe sets these, to watch the model's code and not ours.
        self.around_trunk: _Context = contextlib.nullcontext
        self.around_our_code: _Context = contextlib.nullcontext
        self.around_attention: _Context = contextlib.nullcontext
        _alive.add(self)

    @functools.cached_property
    def boxes(self) -> "Boxes":
        with without_dispatch_modes():  # a selective checkpoint would expect these calls in its second run too
            return Boxes(self._tree, exact=self._exact)


class PackedMask:
    """Travels through the model in place of the mask that `build(**settings)` would make.

    It is no tensor, so a model that reads its mask raises an error instead of giving wrong results.
    """

    @without_dynamo
    def __init__(self, packing: Packing, build: Callable[..., Any], **settings: Any) -> None:
        self._packing, self._build, self._settings = packing, build, settings
        self._masks: dict[tuple[object, ...], Tensor | None] = {}
        self._window: int | None = settings.get("local_size")
        # What a layer's own arguments do not show is settled here, outside compiled code.
        self._stock = stock_attention()
        self._why_boxes = "it runs within torch.func" if transform_depth() else None
        if not is_causal_mask(build, settings.get("mask_function"), self._window):
            self._why_boxes = "its mask is neither causal nor a sliding window"
            if packing.carry is not None and _holds_a_matrix(settings.get("mask_function")):
                raise CannotShare("its mask depends on a tensor of the pass's own tokens")

    def _of(self, box: "Box", query: Tensor) -> Tensor | None:
        """The model's own mask for a box, as for one chunk of a chunked prefill. All layers share it."""
        dtype = gemm_dtype(query, query)
        key = box.start, box.end, query.device, dtype
        if key not in self._masks:
            sizes = {"q_offset": box.start, "q_length": box.end - box.start, "kv_length": box.end}
            with without_dispatch_modes():
                mask = self._build(**self._settings | sizes | {"attention_mask": None})
                if mask is not None and mask.dtype == torch.bool:  # or SDPA would keep such a copy for each layer
                    mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
                self._masks[key] = mask if mask is None else mask.to(query.device)
        return self._masks[key]


def _attend(attend: _Attend, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs in place of `attend`, and takes over the calls whose mask is a `PackedMask`."""
    if len(args) > 3 and isinstance(args[3], PackedMask):
        return _attend_packed(attend, module, *args, **kwargs)
    if isinstance(kwargs.get("attention_mask"), PackedMask):
        operands = [*args, *(kwargs.pop(name) for name in ("query", "key", "value", "attention_mask")[len(args) :])]
        return _attend_packed(attend, module, *operands, **kwargs)
    return attend(module, *args, **kwargs)


def _attention_while_packed(attend: _Attend) -> _Attend:
    """Wraps `attend` only while a packed pass, or its backward pass, may be under way."""
    return functools.partial(_attend, attend) if torch.compiler.is_dynamo_compiling() or _alive else attend


def _mask_while_packed(build: Callable[..., Any]) -> Callable[..., Any]:
    current = thread.current
    return functools.partial(PackedMask, current, build) if isinstance(current, Packing) else build


def _attend_packed(
    attend: _Attend,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attends `[1, heads, count, size]` to give `[1, count, heads, size]`. Dynamo traces to the op without a break."""
    packing, operands = mask._packing, (query, key, value)
    kwargs = {name: given for name, given in kwargs.items() if name not in _POSITIONS}  # flash would cut rows by them
    if why := _why_not_the_op(attend, module, operands, mask, args, kwargs):
        return _attend_in_boxes(why, attend, module, operands, mask, args, kwargs), None
    scale = query.shape[3] ** -0.5 if kwargs.get("scaling") is None else float(kwargs["scaling"])
    if not torch.compiler.is_dynamo_compiling():
        _require_one_row(packing, operands)
        refuse_forward_mode(*operands)
    with packing.around_our_code():
        operands = query, *_with_carried(packing, module, key, value)
        query, key, value = (each.squeeze(0).transpose(0, 1).to(gemm_dtype(each, each)) for each in operands)
        return tree_attention(query, key, value, packing.segments, scale, mask._window).attended[None], None


def _with_carried(packing: Packing, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if packing.carry is None:
        return key, value
    return packing.carry.joined(layer, "key", key), packing.carry.joined(layer, "value", value)


def _why_not_the_op(
    attend: _Attend,
    module: nn.Module,
    operands: tuple[Tensor, ...],
    mask: PackedMask,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> str | None:
    if not any(attend is each for each in mask._stock.values()):
        function = getattr(attend, "__name__", "its own")
        patched = ", which is patched" if function.startswith(_STOCK_NAMES) else ""
        return f"its attention function is {function}{patched}"
    if args:
        return "its attention takes an option by position"
    for name, given in kwargs.items():
        if isinstance(given, Tensor) or (name in _BEYOND_THE_OP and given):
            return f"its attention takes {name}"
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
    why: str,
    attend: _Attend,
    module: nn.Module,
    operands: tuple[Tensor, ...],
    mask: PackedMask,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    """Calls the model's own attention and mask functions, once for each box."""
    packing = mask._packing
    query, key, value = operands
    if not str(getattr(attend, "__module__", "")).startswith("transformers") or "flex" in attend.__name__:
        raise CannotShare(f"its attention function, {getattr(attend, '__name__', attend)}, is not one that can be cut")
    _require_one_row(packing, operands)
    for name, given in (*enumerate(args), *kwargs.items()):
        if isinstance(given, Tensor) and given.ndim > 1:
            raise CannotShare(f"its attention takes another tensor, {name}")

    packing.why_boxes = packing.why_boxes or why
    with packing.around_our_code():
        boxes = packing.boxes
        key, value = _with_carried(packing, module, key, value)
        queries = _cut(query, boxes.queries, [(box.rows, box.end - box.start) for box in boxes.each])
        keys, values = (_cut(each, boxes.keys, [(box.rows, box.end) for box in boxes.each]) for each in (key, value))
    results = []
    for box, *parts in zip(boxes.each, queries, keys, values, strict=True):
        box_mask = mask._of(box, query)
        with packing.around_attention(), with_tiled_sdpa(query.device):
            results.append(attend(module, *parts, box_mask, *args, **kwargs)[0].flatten(0, 1))
    return torch.cat(results).index_select(0, boxes.results.to(query.device))[None]


def _cut(heads: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Gathers `[1, heads, count, size]` into one `[rows, heads, tokens, size]` for each box."""
    parts = take(heads.squeeze(0).transpose(0, 1), index).split([rows * tokens for rows, tokens in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


class Box(NamedTuple):
    """Rows whose tokens from `start` to `end` attend to those up to `end`. Shorter rows are padded."""

    rows: int
    start: int
    end: int

    @property
    def cost(self) -> int:
        skipped = 0 if self.start else self.end**2 // 2  # by a causal kernel, which takes only whole rows
        return self.rows * ((self.end - self.start + _COPY_OF_A_KEY) * self.end - skipped)

    def cheapest(self) -> "Box":
        """This box, or the one of whole rows if a causal kernel makes that cheaper."""
        return min(self._replace(start=0), self, key=lambda box: box.cost)

    def joined(self, other: "Box") -> "Box":
        return Box(self.rows + other.rows, min(self.start, other.start), max(self.end, other.end))


class Boxes:
    """A tree's boxes, and the indices that gather their `queries` and `keys` and put their `results` in order.

    With `exact`, only segments with equal bounds share a box, so that the probe's few tokens are cut at their prefix as
    a large batch would be.
    """

    def __init__(self, tree: Tree, *, exact: bool = False) -> None:
        device = tree.order.device
        self.each = _grouped(tree, exact, _CALL_ON_CPU if device.type == "cpu" else _CALL_ON_DEVICE)
        # The order of `_grouped`, found again here: a copy from the host would wait for the device.
        last = (tree.width + 1) ** 2  # for rows that own no tokens
        order = (
            _rank(tree.shared, tree.lengths, tree.width).where(tree.shared < tree.lengths, last).argsort(stable=True)
        )
        sizes = [box.rows for box in self.each]
        queries, keys, firsts = [], [], []
        done = 0
        columns = torch.arange(tree.width + KEY_ALIGNMENT, device=device)
        for box, rows in zip(self.each, order[: sum(sizes)].split(sizes), strict=True):
            paths = tree.keys_at(rows[:, None], columns[: box.end])
            queries.append(paths[:, box.start :].flatten())
            keys.append(paths.flatten())
            firsts.append(done - box.start + (box.end - box.start) * torch.arange(box.rows, device=device))
            done += len(queries[-1])
        self.queries, self.keys = tree.tokens_of(torch.cat(queries)), torch.cat(keys)
        rows, depths = tree.owners
        self.results = torch.cat(firsts)[order.argsort()[rows]] + depths  # each token's place among the queries


def _rank(start: Bound, end: Bound, width: int) -> Bound:
    """A sort key that puts segments with similar bounds side by side."""
    return start // _NEAR * (width + 1) + end


def _grouped(tree: Tree, exact: bool, call_cost: int) -> list[Box]:
    """Adds each segment to the last box, if the padding that this takes costs no more than another call."""
    boxes: list[Box] = []
    segments = [(start, end) for start, end in tree.segments if start < end]
    for start, end in sorted(segments, key=lambda segment: _rank(segment[0], segment[1], tree.width)):
        if exact:
            box = Box(1, start, end)
            joins = bool(boxes) and (boxes[-1].start, boxes[-1].end) == (start, end)
        else:
            # A mask function may look each key up in a tensor that is only as long as the packed row.
            box = Box(1, start, min(end + -end % KEY_ALIGNMENT, tree.carried + tree.count)).cheapest()
            joins = bool(boxes) and boxes[-1].joined(box).cost <= boxes[-1].cost + box.cost + call_cost
        if joins:
            box = boxes.pop().joined(box)
        boxes.append(box)
    return boxes


def stock_attention() -> dict[str, _Attend]:
    """transformers' attention functions, less any that is patched or whose kernel is, as for sequence parallelism."""
    from transformers.integrations import flash_attention as flash
    from transformers.integrations import flex_attention as flex
    from transformers.integrations import sdpa_attention as sdpa

    calls = {
        "sdpa": (sdpa.sdpa_attention_forward, torch.nn.functional.scaled_dot_product_attention),
        "flash": (flash.flash_attention_forward, flash._flash_attention_forward),
        "flex": (flex.flex_attention_forward, flex.compile_friendly_flex_attention),
    }
    return {name: functions[0] for name, functions in calls.items() if all(map(_is_stock, functions))}


def is_causal_mask(build: Callable[..., Any], mask_function: object, window: int | None) -> bool:
    """Whether `build` and `mask_function` give the causal mask at every length, within `window` if there is one."""
    from transformers import masking_utils as masking

    causal = masking.causal_mask_function if window is None else masking.sliding_window_causal_mask_function(window)
    return _is_stock(build) and _is_same(mask_function, causal)


def _is_same(first: Any, second: Any) -> bool:
    """Compares mask functions by their code and their closures' contents, so that no mask need be built."""
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if not callable(first):
        return bool(first == second)
    contents = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (first, second))
    return _is_stock(first) and first.__code__ is second.__code__ and _is_same(*contents)


def _holds_a_matrix(value: Any) -> bool:
    """Looks through a mask function's closures."""
    if isinstance(value, Tensor):
        return value.ndim > 1
    cells = getattr(value, "__closure__", None) or ()
    return any(map(_holds_a_matrix, value if isinstance(value, tuple) else (cell.cell_contents for cell in cells)))


def _is_stock(function: object) -> bool:
    """Whether it ships with torch or transformers. Only its file tells, since `functools.wraps` copies names."""
    import transformers

    folders = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, transformers))
    code = getattr(function, "__code__", None)
    return isinstance(function, BuiltinFunctionType) if code is None else code.co_filename.startswith(folders)
