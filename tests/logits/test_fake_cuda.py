"""The deferred layer and the front ops on CUDA tensors without data, which need no GPU.

These catch a CPU tensor among device ones, a read of a value outside the ops, and CUDA's own autocast rules.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from tests.support import PlainLM

pytestmark = [
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this build of torch knows no CUDA"),
    pytest.mark.filterwarnings("error:grpo_ops. `(?!sort)", "ignore:grpo_ops. `sort`"),
]
V = 101


@contextlib.contextmanager
def fake_cuda(autocast_dtype=None):
    """`torch.autocast` would switch itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", autocast_dtype is not None)
    torch.set_autocast_dtype("cuda", autocast_dtype or before)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), pytest.MonkeyPatch.context() as patches:
            patches.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()


def head(frozen=False):
    hidden = torch.randn(3, 6, 16, device="cuda", requires_grad=True)
    return hidden, torch.randn(V, 16, device="cuda", requires_grad=not frozen), torch.randint(V, (3, 6), device="cuda")


def gradients(value, leaves):
    """A backward pass. The engine's own would ask the driver for a stream."""
    order, seen = [], set()

    def visit(node):
        if node is not None and node not in seen:
            seen.add(node)
            for later, _ in node.next_functions:
                visit(later)
            order.append(node)

    visit(value.grad_fn)
    arriving, found = {value.grad_fn: {value.output_nr: torch.ones_like(value)}}, {}
    with torch.no_grad():
        for node in (node for node in reversed(order) if node in arriving):
            inputs = [arriving[node].get(number) for number in range(len(node._input_metadata))]
            if hasattr(node, "variable"):
                found[id(node.variable)] = inputs[0]
                continue
            results = node.apply(*inputs) if hasattr(node, "apply") else node(*inputs)
            results = [
                result for result in (results if isinstance(results, tuple) else [results]) if result is not None
            ]
            for (later, number), result in zip(
                [edge for edge in node.next_functions if edge[0]], results, strict=False
            ):
                arriving.setdefault(later, {})[number] = result
    return [found[id(leaf)] for leaf in leaves]


def banned(z, tokens):
    z[:, :, [5, 9]] = -1e9
    return z.log_softmax(-1).gather(-1, tokens[..., None])


USES = {
    "gather": lambda z, tokens: z.log_softmax(-1).gather(-1, tokens[..., None]),
    "cross_entropy": lambda z, tokens: F.cross_entropy(z.flatten(0, 1), tokens.flatten(), label_smoothing=0.1),
    "weighted": lambda z, tokens: F.cross_entropy(z[0], tokens[0], torch.linspace(1, 2, V, device=z.device)),
    "fp64": lambda z, tokens: F.cross_entropy(z[0].double(), tokens[0]),
    "entropy": lambda z, _: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "logsumexp": lambda z, _: (z / 0.7).logsumexp(-1),
    "explicit dtype": lambda z, _: z.softmax(-1, dtype=torch.bfloat16).amax(-1),
    "powers": lambda z, _: (z.exp() + z**2 + 1 / z).mean(-1),
    "cumsum": lambda z, _: z.cumsum(-1).amax(-1),
    "narrow": lambda z, _: z.tanh().topk(3).values,
    "some columns": lambda z, _: z[:, :, [3, 7]],
    "some rows": lambda z, _: z[[0, 2]].logsumexp(-1),
    "layer_norm": lambda z, _: F.layer_norm(z, [V], torch.ones(V, dtype=z.dtype, device=z.device)).amax(-1),
    "normalize": lambda z, _: F.normalize(z, dim=-1).amax(-1),
    "cosine": lambda z, _: F.cosine_similarity(z, z.tanh(), dim=-1),
    "margin": lambda z, tokens: (z - z.gather(-1, tokens[..., None])).relu().amax(-1),
    "banned": banned,
    "built": lambda z, _: z.sort(0).values,
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("use", USES)
def test_results_have_the_shape_dtype_and_device_of_ordinary_ones(use, dtype):
    with fake_cuda(dtype):
        hidden, weight, tokens = head()
        expected = USES[use](F.linear(hidden, weight), tokens)
        found = USES[use](grpo_ops.defer_logits(hidden, weight), tokens)
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)
    assert found.requires_grad


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("path", ["frozen", "trained", "recomputed", "ordinary", "support", "packed"])
def test_the_loss_and_its_gradients_stay_on_the_device(path, dtype):
    with fake_cuda(dtype):
        hidden, weight, tokens = head(frozen=path == "frozen")
        options = KernelOptions(recompute=path == "recomputed")
        logits = (
            F.linear(hidden, weight) if path == "ordinary" else grpo_ops.defer_logits(hidden, weight, options=options)
        )
        settings = {
            "mask": torch.ones(3, 6),
            "temperature": torch.ones(3, 1),
            "num_tokens": torch.ones(()),
        }  # on the host
        if path == "support":
            settings["support"] = torch.randint(V, (3, 6, 4))
        if path == "packed":
            logits, tokens, settings = logits.flatten(0, 1), tokens.flatten(), {"cu_seqlens": torch.arange(4) * 6}
        out = grpo_ops.grpo_loss(logits, tokens, torch.ones(3), **settings, config=LossConfig(loss_type="grpo"))
        results = out.loss, out.logprobs, out.entropy, *out.metrics.values()
        assert {(result.device.type, result.dtype) for result in results} == {("cuda", torch.float32)}
        if path != "support":
            leaves = [leaf for leaf in (hidden, weight) if leaf.requires_grad]
            for leaf, gradient in zip(leaves, gradients(out.loss, leaves), strict=True):
                assert (gradient.shape, gradient.device) == (leaf.shape, leaf.device)


def test_a_compiled_model():
    with fake_cuda(torch.bfloat16), torch.device("cuda"):
        model = grpo_ops.compile(PlainLM(tail=lambda z: 30 * torch.tanh(z.float() / 30)), strict=True)
        ids = torch.randint(V, (2, 5))
        logits = model(ids)
        assert (type(logits), logits.device.type, logits.dtype) == (grpo_ops.DeferredLogits, "cuda", torch.float32)
        assert grpo_ops.selective_log_softmax(logits[:, :-1], ids[:, 1:]).device.type == "cuda"
