"""`tree_attention` on each kernel, against dense fp64. Without a GPU, a dense stand-in takes flash's place."""

import itertools
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from grpo_ops.cli import check, main
from grpo_ops.kernels.attention import blockwise, cuda, kernel_choice
from grpo_ops.kernels.attention.blockwise import CpuBlocks, SdpaBlocks
from grpo_ops.kernels.attention.cuda import VarlenFlash
from grpo_ops.kernels.attention.segments import Attention, Segments
from grpo_ops.ops import tree_attention as op
from grpo_ops.ops.schema import teach_flop_counters
from tests.flash import flash_on_cpu
from tests.routes import DEVICE

CUDA = torch.device("cuda", 0)
knows_cuda = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this build of torch knows no CUDA")


@pytest.fixture(autouse=True)
def _unchosen():
    kernel_choice.choose_kernel.cache_clear()
    yield
    kernel_choice.choose_kernel.cache_clear()


def segments_of(paths, counts, device=DEVICE):
    offsets = torch.tensor([[0, *itertools.accumulate(each)] for each in (counts, map(len, paths))], dtype=torch.int32)
    return Segments(torch.tensor([key for path in paths for key in path], device=device), offsets.to(device), offsets)


@st.composite
def trees(draw):
    """Each path leaves an earlier one anywhere. The first keys were kept from an earlier pass, and have no query."""
    keys = draw(st.integers(0, 20))
    paths, counts = [list(range(keys))], draw(st.lists(st.integers(1, 40), min_size=1, max_size=5))
    for count in counts:
        parent = draw(st.sampled_from(paths))
        paths.append(parent[: draw(st.integers(0, len(parent)))] + list(range(keys, keys := keys + count)))
    return paths[1:], counts, keys


def one_query_at_a_time(query, key, value, paths, counts, scale, window):
    seen = [
        path[: at + 1] for path, count in zip(paths, counts, strict=True) for at in range(len(path) - count, len(path))
    ]
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    results = []
    for one, keys in zip(query, seen, strict=True):
        keys = keys[-window:] if window else keys
        results.append(((scale * (key[keys] * one).sum(-1)).softmax(0)[..., None] * value[keys]).sum(0))
    return torch.stack(results)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (CpuBlocks(), torch.float64),
        (CpuBlocks(), torch.bfloat16),
        (SdpaBlocks(), torch.float32),
        (SdpaBlocks(), torch.float16),
        (VarlenFlash(), torch.bfloat16),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
@settings(max_examples=25)
@given(
    tree=trees(),
    window=st.none() | st.integers(1, 50),
    heads=st.sampled_from([(2, 2), (4, 2), (3, 1)]),
    sizes=st.sampled_from([(16, 16), (12, 12), (24, 16), (5, 32)]),
)
def test_results_and_gradients(kernel, dtype, tree, window, heads, sizes):
    (paths, counts, keys), device = tree, torch.device("cpu") if kernel.name == "cpu" else DEVICE
    if kernel.name == "flash" and DEVICE.type == "cuda" and not cuda.has_flash(DEVICE, dtype):
        pytest.skip("this card has no flash kernel")
    shapes = (sum(counts), heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])
    exact = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    expected = one_query_at_a_time(*exact, paths, counts, 0.3, window)
    upstream = torch.randn_like(expected).to(dtype)
    # As models hold them, with the heads first.
    leaves = [
        each.detach().to(device, dtype).transpose(0, 1).contiguous().transpose(0, 1).requires_grad_() for each in exact
    ]
    with pytest.MonkeyPatch.context() as patches, flash_on_cpu():
        patches.setattr(op, "choose_kernel", lambda *_: kernel)
        patches.setattr(blockwise, "_BLOCK", 32)
        found = op.tree_attention(*leaves, segments_of(paths, counts, device), 0.3, window).attended
        found = [found, *torch.autograd.grad(found, leaves, upstream.to(device))]
    roundings = 4 if dtype.itemsize == 2 else 16  # only half precision has wider sums
    for ours, theirs in zip(found, [expected, *torch.autograd.grad(expected, exact, upstream.double())], strict=True):
        assert ours.dtype == dtype
        assert (ours.cpu() - theirs).abs().max() <= roundings * torch.finfo(dtype).eps * max(1, theirs.abs().max())


def group(prompt, completion, rows, dtype=torch.float32, device=DEVICE):
    starts = range(prompt, prompt + rows * completion, completion)
    paths = [[*range(prompt), *range(start, start + completion)] for start in starts]
    segments = segments_of(paths, [prompt + completion, *[completion] * (rows - 1)], device)
    shapes = [(starts.stop, heads, 16) for heads in (4, 2, 2)]
    operands = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)
    return Attention(*operands, segments, 0.25, None)


@pytest.mark.parametrize("kernel", [SdpaBlocks(), VarlenFlash()], ids=lambda kernel: kernel.name)
def test_the_copies_gradients_are_summed_in_fp32(kernel, monkeypatch):
    """Each row gives the prompt's value 0.5, so a sum in bf16 would stall at 128."""
    monkeypatch.setattr(op, "choose_kernel", lambda *_: kernel)
    attention = group(1, 1, 400, torch.bfloat16)
    with flash_on_cpu():
        op.tree_attention(*attention._replace(scale=1e-9)).attended[1:, ::2].sum().backward()
    assert attention.value.grad[0].unique().tolist() == [200]


def test_only_the_distinct_tokens_are_kept():
    attention, kept = group(40, 5, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        result = op.tree_attention(*attention)
    expected = {each.data_ptr() for each in (*attention[:3], *result, *vars(attention.segments).values())}
    assert {each.data_ptr() for each in kept} == expected


@pytest.mark.slow
def test_opcheck():
    attention = group(6, 3, 3)._replace(value=torch.randn(15, 2, 8, device=DEVICE, requires_grad=True), window=4)
    flat = *attention[:3], *vars(attention.segments).values(), *attention[4:]
    torch.library.opcheck(op.tree_attention.overload, flat)
    with torch.no_grad():
        result = op.tree_attention(*attention)
    detached = [each.detach() if isinstance(each, torch.Tensor) else each for each in flat]
    torch.library.opcheck(op.tree_attention_backward.overload, (*detached, *result, torch.randn_like(result.attended)))


def test_flops_are_counted_as_for_sdpa():
    with FlopCounterMode(display=False) as counter:
        teach_flop_counters()
        op.tree_attention(*group(6, 3, 3)).attended.sum().backward()
    assert counter.get_total_flops() == 7 * 2 * (9 + 3 + 3) * 9 * 4 * 16


FAULTS = {
    "causal from the upper left": dict(upper_left=True),
    "no window": dict(window_size_left=-1),
    "another scale": dict(scale=None),
    "no kernel image": dict(max_q=0),
}


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_kernel_that_fails_its_first_use_check_gives_way_with_one_warning(fault, monkeypatch, recwarn):
    monkeypatch.setattr(kernel_choice, "candidates", lambda *_: [VarlenFlash(), SdpaBlocks()])
    attention = group(6, 3, 3, torch.bfloat16, "cpu")
    with flash_on_cpu(**FAULTS.get(fault, {})), torch.inference_mode():
        found = [op.tree_attention(*attention).attended for _ in range(2)]
    torch.testing.assert_close(found[0], CpuBlocks().forward(attention).attended, atol=2e-2, rtol=0)
    assert kernel_choice.choose_kernel(torch.device("cpu"), torch.bfloat16, 16).name == ("sdpa" if fault else "flash")
    assert ["'flash' failed its first-use check" in str(each.message) for each in recwarn] == [True] * bool(fault)


def test_a_wrong_gradient_fails_the_check_command(monkeypatch, capsys):
    backward = SdpaBlocks.backward
    monkeypatch.setattr(check, "_ROUTES", [])
    monkeypatch.setattr(check, "_errors", lambda *_: [0.0] * 4)
    monkeypatch.setattr(
        SdpaBlocks, "backward", lambda *given: (found := backward(*given))._replace(key=found.key * 1.1)
    )
    assert main(["check"]) == 1
    assert "sdpa in bfloat16 raised MismatchError: its d key is off" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "is_built", "first"),
    [
        ((9, 0), torch.bfloat16, 128, True, "flash"),
        ((8, 0), torch.float16, 256, True, "flash"),
        ((7, 5), torch.float16, 128, True, "sdpa"),
        ((9, 0), torch.float32, 128, True, "sdpa"),
        ((9, 0), torch.bfloat16, 512, True, "sdpa"),
        ((9, 0), torch.bfloat16, 128, False, "sdpa"),
    ],
)
def test_the_way_down_from_flash(capability, dtype, size, is_built, first, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: is_built)
    monkeypatch.setattr(torch.version, "hip", None)
    assert kernel_choice.candidates(CUDA, dtype, size)[0].name == first


def fake_group(dtype):
    """Its offsets on the host can be read, and nothing else can."""
    offsets = [[0, 9, 12, 15], [0, 9, 18, 27]]
    paths, on_device = torch.empty(27, dtype=torch.long, device=CUDA), torch.empty(2, 4, dtype=torch.int32, device=CUDA)
    operands = (torch.empty(15, heads, 16, dtype=dtype, device=CUDA) for heads in (4, 2, 2))
    return Attention(*operands, Segments(paths, on_device, types.SimpleNamespace(tolist=lambda: offsets)), 0.25, 5)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        names = (each.name for each in function._schema.arguments)
        if function.namespace == "aten" and not function.is_view:
            self.calls.append((function.overloadpacket.__name__, dict(zip(names, args, strict=False)) | (kwargs or {})))
        return function(*args, **(kwargs or {}))


@knows_cuda
def test_what_flash_asks_of_cuda():
    with FakeTensorMode():
        attention = fake_group(torch.bfloat16)
        with Calls() as forward:
            result = VarlenFlash().forward(attention)
        with Calls() as backward:
            gradients = VarlenFlash().backward(attention, result, result.attended)
    assert [name for name, _ in forward.calls] == ["index_select", "index_select", "_flash_attention_forward"]
    assert [(each.shape, each.dtype) for each in result] == [((15, 4, 16), torch.bfloat16), ((4, 15), torch.float32)]
    assert [each.shape for each in gradients] == [each.shape for each in attention[:3]]
    (second,) = (arguments for name, arguments in backward.calls if "attention" in name)
    for arguments in (forward.calls[-1][1], second):
        assert arguments["key"].shape == arguments["value"].shape == (27, 2, 16)
        assert all(each.device == CUDA for each in arguments.values() if isinstance(each, torch.Tensor))
        for name in ("cum_seq_q", "cum_seq_k"):
            assert (arguments[name].dtype, arguments[name].shape, arguments[name].stride()) == (torch.int32, (4,), (1,))
        names = "max_q max_k is_causal dropout_p scale window_size_left window_size_right".split()
        assert [arguments[name] for name in names] == [9, 9, True, 0, 0.25, 4, 0]


@knows_cuda
def test_without_flash_sdpa_gets_what_its_memory_efficient_kernel_takes(monkeypatch):
    def noting(query, key, value, mask, scale):
        calls.append((key.shape[1], mask.is_contiguous(), mask.shape[3] % 16, torch.backends.cuda.cudnn_sdp_enabled()))
        assert mask.device == CUDA
        return torch.empty_like(query)

    calls = []
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    with FakeTensorMode():
        SdpaBlocks().forward(fake_group(torch.float32))
    assert calls == [(4, True, 0, False)]  # one call for the three short segments
    assert torch.backends.cuda.cudnn_sdp_enabled()


@knows_cuda
def test_a_model_s_own_sdpa_gets_neither_cudnn_nor_grouped_heads(monkeypatch):
    class Beneath(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is not torch.nn.functional.scaled_dot_product_attention:
                return function(*args, **(kwargs or {}))
            return args[1].shape[1], kwargs, torch.backends.cuda.cudnn_sdp_enabled()

    with FakeTensorMode(), Beneath():
        query, key = (torch.empty(1, heads, 9, 16, device=CUDA) for heads in (4, 2))
        with cuda.with_tiled_sdpa(CUDA):
            found = torch.nn.functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    assert found == (4, {"is_causal": True}, False)
    assert torch.backends.cuda.cudnn_sdp_enabled()
