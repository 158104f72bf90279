"""Random programs, each run on ordinary and on deferred logits. `python -m tests.logits.programs 20000` runs many."""

import contextlib
import random
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import grpo_ops
from tests.logits.operations import OPERATIONS, noise
from tests.observe import cpu_work

WRITES = ("div_", "mul_ by rows", "add_", "add_ another", "clamp_", "set columns", "set rows", "augmented", "lowered")
WRITES += ("fill_", "ban", "function")
CONSUMERS = ("gather", "logsumexp", "entropy", "cross_entropy", "library", "loss")


def in_thread(function, *args):
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def run():
        with torch.inference_mode(modes[1]), torch.set_grad_enabled(modes[0]):
            return function(*args)

    # Without a GPU, torch 2.11 crashes once the first thread to enter a fake mode has ended. Dynamo enters one.
    with FakeTensorMode():
        pass
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def within(context):
    def run(function, *args):
        with context():
            return function(*args)

    return run


CONTEXTS = {
    "plain": lambda function, *args: function(*args),
    "no_grad": within(torch.no_grad),
    "autocast": within(lambda: torch.autocast("cpu", torch.bfloat16)),
    "checkpoint": lambda function, *args: checkpoint(function, *args, use_reentrant=False),
    "reentrant": lambda function, x, y, n: checkpoint(function, x, y, n, use_reentrant=True),
    "nested": lambda function, *args: checkpoint(CONTEXTS["checkpoint"], function, *args, use_reentrant=False),
    "inference": within(torch.inference_mode),
    "offload": within(lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach().clone()], lambda x: x[0])),
    "thread": in_thread,
}
TRACEABLE = ("plain", "no_grad", "autocast", "checkpoint", "inference")
EVENTS = {  # each takes the hidden states and the head
    "write weight": lambda hidden, head: head.weight.detach().mul_(1.5),
    "write data": lambda hidden, head: head.weight.data.mul_(1.5),
    "write bias": lambda hidden, head: head.bias.data.add_(1),
    "write hidden": lambda hidden, head: hidden.detach().add_(1),
    "load": lambda hidden, head: head.load_state_dict({name: -each for name, each in head.state_dict().items()}),
}
HOOKS = {
    "none": lambda head: None,
    "scale": lambda head: head.register_forward_hook(lambda _, args, logits: logits / 0.7),
    "input": lambda head: head.register_forward_pre_hook(lambda _, args: args[0].flip(-1)),
    "dropout": lambda head: head.register_forward_pre_hook(lambda _, args: F.dropout(args[0], 0.5)),
    "write": lambda head: head.register_forward_hook(lambda _, args, logits: logits.masked_fill_(logits > 1.01, 1)),
}
MODES = {"train": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


@dataclass(frozen=True)
class Program:
    steps: tuple  # of (operation or event, context, how far back its two operands are, a small number)
    hook: str = "none"
    mode: str = "train"
    frozen: bool = False
    half: bool = False  # the head runs under autocast, on numbers whose products bf16 holds exactly
    backend: str | None = None  # of torch.compile
    traced: int = 0  # how many of the steps are inside it
    reverse: bool = False
    threads: bool = False  # for the consumers at the end
    retained: int | None = None  # the step before which the logits are asked to keep their gradient
    sizes: tuple = (3, 4, 5, 7)  # B, T, H, V


def draw(seed, *, traced=False):
    pick = random.Random(seed)
    contexts = ["plain"] * (10 if seed % 2 else 3) + list(TRACEABLE if traced else CONTEXTS)
    names = [*OPERATIONS, *CONSUMERS, *(EVENTS if seed % 5 == 0 and not traced else ())]
    steps = []
    for _ in range(pick.randint(2, 9)):
        name, context = pick.choice(names), pick.choice(contexts)
        if name in WRITES and context in ("checkpoint", "nested", "reentrant", "inference", "offload"):
            context = "plain"  # PyTorch itself then gives wrong gradients, without a word
        if context == "reentrant" and any(step[1] in ("no_grad", "inference") for step in steps):
            context = "plain"  # it would ask whether a view made there requires grad
        steps.append((name, context, pick.choice([1, 1, 1, 2, 3, 9]), pick.randint(1, 3), pick.randint(0, 23)))
    program = Program(tuple(steps), mode=pick.choice(["train"] * 6 + list(MODES)), frozen=pick.random() < 0.3)
    program = replace(program, half=pick.random() < 0.15, reverse=pick.random() < 0.5)
    if traced:
        backend, inside = pick.choice(["eager", "aot_eager"]), pick.randint(0, len(steps))
        if torch.__version__ < "2.14" and any(step[1] == "inference" for step in steps[:inside]):
            backend = "eager"  # in inference mode, 2.11's AOTAutograd cannot view any tensor that was made outside it
        return replace(program, backend=backend, traced=inside)
    retained = pick.randrange(len(steps)) if pick.random() < 0.1 else None
    return replace(program, hook=pick.choice(list(HOOKS)), threads=pick.random() < 0.2, retained=retained)


class Model(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        *_, size, width = program.sizes
        self.lm_head = torch.nn.Linear(size, width, dtype=torch.float32 if program.half else torch.float64)
        for parameter in self.parameters():
            parameter.data = numbers(parameter.shape, program)
        self.requires_grad_(not program.frozen)
        HOOKS["none" if program.half else program.hook](self.lm_head)

    def forward(self, hidden):
        return self.lm_head(hidden)


def numbers(shape, program):
    return torch.randint(-3, 4, shape) / 4 if program.half else torch.randn(shape, dtype=torch.float64) * 0.7


def apply(step, tensors):
    name, context, first, second, number = step
    operands = (tensors[-min(back, len(tensors))] for back in (first, second))
    return CONTEXTS[context](OPERATIONS[name], *operands, number)


def run(program, *, deferred, invalid=None, traces=False, **settings):
    """The program's tensors, and its leaves. Given `invalid`, steps that raise are listed there and skipped."""
    torch.manual_seed(0)
    model = Model(program)
    head, leaf = model.lm_head, numbers(program.sizes[:3], program).requires_grad_()
    model = grpo_ops.compile(model, **settings) if deferred else model

    def start(hidden):
        with torch.autocast("cpu", torch.bfloat16, enabled=program.half):
            make = grpo_ops.defer_logits if deferred else F.linear
            logits = make(hidden, head.weight, head.bias) if program.backend else model(hidden)
        tensors = [logits.float() if program.half else logits]
        for step in program.steps[: program.traced if invalid is None else 0]:
            tensors.append(apply(step, tensors))
        return tensors

    with MODES[program.mode]():
        hidden = leaf * 1
        is_traced = program.backend and (deferred or traces)
        tensors = (torch.compile(start, backend=program.backend) if is_traced else start)(hidden)
        for number, step in list(enumerate(program.steps))[len(tensors) - 1 :]:
            if number == program.retained and tensors[0].requires_grad:
                tensors[0].retain_grad()
            try:
                EVENTS[step[0]](hidden, head) if step[0] in EVENTS else tensors.append(apply(step, tensors))
            except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
                if invalid is None:
                    raise
                invalid.append(number)
    return tensors, [leaf, *head.parameters()]


def reduced(tensor):
    return tensor.logsumexp(-1) if tensor.ndim and tensor.numel() else tensor + 0


def outcome(program, *, deferred, with_values=True, **settings):
    tensors, leaves = run(program, deferred=deferred, **settings)
    order = tensors[::-1] if program.reverse else tensors
    with ThreadPoolExecutor(4) if program.threads else contextlib.nullcontext() as pool:
        results = list((pool.map if pool else map)(reduced, order))
    total = sum((result * noise(result.shape, 1, result)).sum() for result in results)
    if total.requires_grad and not any(step[0] in EVENTS for step in program.steps):
        total.backward()
    # PyTorch says that a view made under no_grad requires grad, though it passes none on.
    has_such_views = any(step[1] in ("no_grad", "inference", "reentrant") for step in program.steps)
    kinds = [(tensor.shape, tensor.dtype, has_such_views or tensor.requires_grad) for tensor in tensors]
    values = [each.detach().flip(()) for each in (*results, *(tensors if with_values else ()))]
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    # After a write, PyTorch's own answer depends on whether `linear` happened to return a view.
    if program.retained is not None and tensors[0].requires_grad and not any(s[0] in WRITES for s in program.steps):
        gradients.append(torch.zeros(()) if tensors[0].grad is None else tensors[0].grad)
    return kinds, values, gradients


def valid_part(program, traces=False):
    """Without the steps that ordinary logits refuse; None if autograd refuses what is left."""
    try:
        run(program, deferred=False, invalid=(invalid := []))
        steps = tuple(step for number, step in enumerate(program.steps) if number not in invalid)
        program = replace(program, steps=steps, traced=min(program.traced, len(steps)))
        torch.compiler.reset() if traces else None
        return program, outcome(program, deferred=False, traces=traces)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None, None


def assert_same(program, found, expected):
    assert found[0] == expected[0]
    if not program.half:
        torch.testing.assert_close(found[1:], expected[1:], equal_nan=True)
        return
    # Ordinary logits round their gradient to bf16, and a sum of deferred ones its scaled hidden states.
    # Terms of size 0.25 or more may cancel.
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        size = max(each.nan_to_num().abs().max().item() for each in (*theirs, torch.tensor(0.25)) if each.numel())
        torch.testing.assert_close(
            ours, theirs, equal_nan=True, rtol=0, atol=4 * torch.finfo(torch.bfloat16).eps * size + 1e-4
        )


def writes_after_a_region(program):
    first = next(
        (at for at, step in enumerate(program.steps) if step[1] in ("checkpoint", "nested", "offload")),
        len(program.steps),
    )
    return any(step[0] in WRITES for step in program.steps[first:])


def check(program):
    """Returns how it went."""
    program, expected = valid_part(program)
    if program is None:
        return "invalid"
    torch.compiler.reset() if program.backend else None
    try:
        found = outcome(program, deferred=True)
    except RuntimeError as error:
        if "are stale" in str(error) and any(step[0] in EVENTS for step in program.steps):
            return "stale"
        if "call retain_grad() on them before" in str(error) and program.retained:
            return "refused"
        if "give it their clone" in str(error) and any(
            step[0] == "function" or step[1] == "reentrant" for step in program.steps
        ):
            return "refused"
        if "modified by an inplace operation" in str(error) and writes_after_a_region(program):
            return "refused"  # as for ordinary logits, had the region saved them without a copy
        if program.backend and valid_part(program, traces=True)[0] is None:
            return "invalid"  # torch.compile refuses it on ordinary logits too
        raise
    try:
        assert_same(program, found, expected)
    except AssertionError:
        if not program.backend:
            raise
        torch.compiler.reset()  # AOTAutograd itself lets gradients through some views that were made under no_grad
        assert_same(program, found, outcome(program, deferred=False, traces=True))
    return "same"


MAKE_THEIR_OWN = ("dense operand", "boolean rows", "shared rows", "function")  # tensors as large as the logits


def check_memory(program):
    """Under `strict`, a program raises or makes no tensor larger than the workspace, a third of the logits."""
    steps = tuple(step for step in program.steps if step[0] in OPERATIONS and step[0] not in MAKE_THEIR_OWN)
    program, _ = valid_part(replace(program, steps=steps, sizes=(2, 48, 4, 211), retained=None, threads=False))
    if program is None:
        return "invalid"
    workspace = 2 * 48 * 211 * (4 if program.half else 8) // 3
    settings = {"strict": True, "options": grpo_ops.KernelOptions(workspace_bytes=workspace)}
    try:
        with cpu_work() as work:
            outcome(program, deferred=True, with_values=False, **settings)
    except RuntimeError as error:
        if "strict=True forbids" not in str(error) and not writes_after_a_region(program):
            raise
        return "refused"
    assert max(work.allocations) <= workspace
    return "bounded"


def main(count, start=0):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tally = {}
    for seed in range(start, start + count):
        program = draw(seed, traced=seed % 20 == 7)
        try:
            # In a thread of its own: a graph that raises may leave inference mode on, and all later programs invalid.
            verdict = in_thread(check_memory if seed % 20 in (3, 12) else check, program)
        except Exception:
            verdict = "FAILED"
            print(seed, program, traceback.format_exc(limit=-2), sep="\n", flush=True)
        key = f"{'traced ' * bool(program.backend)}{'strict ' * (seed % 20 in (3, 12))}{verdict}"
        tally[key] = tally.get(key, 0) + 1
    print(dict(sorted(tally.items())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
