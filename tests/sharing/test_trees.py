"""The tree and its boxes, against a trie of Python lists."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import grpo_ops
from grpo_ops.sharing.attention import Boxes
from grpo_ops.sharing.running import listening
from grpo_ops.sharing.tree import Tree, overlaps
from tests.observe import cpu_work
from tests.sharing.groups import build, grouped_rows
from tests.step.alone import Rows

ROWS = st.lists(st.lists(st.integers(0, 2), max_size=40), min_size=1, max_size=9).filter(any)


def tree_of(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, 1)
    found = overlaps(ids[..., None], torch.tensor([len(row) for row in rows]))
    return Tree(found, found.flatten().tolist(), ids.shape[1])


def prefixes_by_token(rows, tree):
    return [tuple(rows[place // tree.width][: place % tree.width + 1]) for place in tree.source.tolist()]


@settings(max_examples=150)
@given(ROWS)
def test_each_distinct_prefix_is_one_token(rows):
    tree = tree_of(rows)
    prefixes = prefixes_by_token(rows, tree)
    assert sorted(prefixes) == sorted({tuple(row[: at + 1]) for row in rows for at in range(len(row))})
    for row, tokens in zip(rows, tree.index.tolist(), strict=True):
        assert [prefixes[token] for token in tokens[: len(row)]] == [tuple(row[: at + 1]) for at in range(len(row))]


@settings(max_examples=100)
@given(ROWS, st.booleans())
def test_each_token_is_a_query_whose_keys_are_its_prefix(rows, exact):
    tree = tree_of(rows)
    prefixes, boxes, queries = prefixes_by_token(rows, tree), Boxes(tree, exact=exact), []
    for box, keys in zip(boxes.each, boxes.keys.split([box.rows * box.end for box in boxes.each]), strict=True):
        queries += [path[: at + 1] for path in keys.view(box.rows, -1).tolist() for at in range(box.start, box.end)]
    for token, (prefix, place) in enumerate(zip(prefixes, boxes.results.tolist(), strict=True)):
        assert boxes.queries[place] == token
        assert [prefixes[key] for key in queries[place]] == [prefix[: at + 1] for at in range(len(prefix))]


@settings(max_examples=100)
@given(ROWS)
def test_each_token_is_in_a_segment_whose_path_is_its_prefix(rows):
    tree = tree_of(rows)
    prefixes, segments, paths = prefixes_by_token(rows, tree), tree.for_attention(), []
    assert torch.equal(segments.offsets, segments.host_offsets)
    for segment in segments:
        assert (segment.queries.start, segment.query_count > 0) == (len(paths), True)
        path = segments.paths[segment.path].tolist()
        paths += [path[: at + 1] for at in range(len(path) - segment.query_count, len(path))]
    for prefix, path in zip(prefixes, paths, strict=True):
        assert [prefixes[key] for key in path] == [prefix[: at + 1] for at in range(len(prefix))]


class _Waits(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "__bool__", "__int__", "nonzero", "unique", "cpu")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_sharing_adds_no_wait_for_the_device(model_type):
    (model, _), batch, counts = build(model_type), grouped_rows().batch(), {}
    for share in (False, True, True):  # by default, `_Waits` is custom code and turns sharing off
        with _Waits() as waits, listening() as outcomes:
            grpo_ops.completion_forward(grpo_ops.compile(model, share_prefixes=share), **batch)
        counts[share] = waits.count
    assert outcomes[-1].form != "plain"
    assert 0 < counts[True] <= counts[False]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_nothing_has_a_row_for_each_pair_of_distinct_tokens(attention):
    model, _ = build("mistral", attn_implementation=attention)
    prompts = [torch.randint(10, 150, (16,)) for _ in range(16)]
    batch = Rows(prompts * 4, [torch.randint(10, 150, (16,)) for _ in range(64)]).batch()
    with torch.no_grad():
        grpo_ops.completion_forward(model, **batch)
        with cpu_work() as work, listening() as outcomes:
            grpo_ops.completion_forward(model, **batch)
    assert [each.form for each in outcomes] == ["packed"]  # the plain batch has no such mask either
    assert max(work.allocations) < (16 * 16 + 60 * 16) ** 2  # bytes: a mask has at least one for each pair
