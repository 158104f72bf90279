"""Groups a tree's segments into boxes, each of which is one call of the model's attention."""

from typing import Any, NamedTuple

import torch

from grpo_ops.kernels.attention.blockwise import KEY_ALIGNMENT
from grpo_ops.model.sharing.tree import Tree

# Costs are in pairs of a query and a key.
_CALL_ON_CPU, _CALL_ON_DEVICE = 2**12, 2**20
_COPY_OF_A_KEY = 32
_NEAR = 16  # segments that start this close are ordered by their ends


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
