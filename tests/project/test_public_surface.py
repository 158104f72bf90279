"""What programs are written against. A release may add to public_surface.txt, and may never take from it."""

import dataclasses
import inspect
import re
from pathlib import Path

import torch

import grpo_ops
from grpo_ops.cli import build_parser

PINNED = Path(__file__).with_name("public_surface.txt")
ON_LOGITS = ["selective_log_softmax", "grpo_loss", "divergence"]
OPS = [*ON_LOGITS, *(f"linear_{name}" for name in (*ON_LOGITS, "statistics", "gather"))]


def signature(value):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return str(inspect.Signature(parameters)).replace(repr(grpo_ops.LossConfig()), "LossConfig()")


def surface():
    for name in sorted(grpo_ops.__all__):
        value = getattr(grpo_ops, name)
        is_opaque = isinstance(value, type) and not dataclasses.is_dataclass(value)
        yield f"grpo_ops.{name}{'' if is_opaque else signature(value)}"
    for name in ("__init__", "logprobs", "grpo_backward", "loss_backward"):
        yield f"grpo_ops.Rollouts.{name}{signature(getattr(grpo_ops.Rollouts, name))}"
    for name in sorted(OPS):
        yield str(getattr(torch.ops.grpo_ops, name).default._schema)
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions[1:]:
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"grpo-ops {command} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def test_public_surface_is_pinned():
    """A line that has gained arguments stays, and the longer one follows it."""
    pinned = PINNED.read_text().splitlines()
    current = [line for line, later in zip(pinned, [*pinned[1:], ""], strict=True) if not extends(later, line)]
    assert list(surface()) == current


def extends(later, earlier):
    """Whether `later` only adds arguments with defaults, at the end."""
    later, earlier = (
        re.sub(r", \*\*\w+\)$", ")", line.replace("=()", "=[]").replace(", *, ", ", ")) for line in (later, earlier)
    )
    start, bracket, end = earlier.partition(") -> ") if "::" in earlier else earlier.rpartition(")")
    return re.fullmatch(f"{re.escape(start)}(, [^,=()]+=[^,()]+)+{re.escape(bracket + end)}", later) is not None


def test_the_trainer_and_the_backend_are_where_programs_look():
    from grpo_ops.integrations import trl

    assert trl.__all__ == ["GRPOTrainer"]
    assert list(inspect.signature(trl.GRPOTrainer).parameters)[:2] == ["model", "reward_funcs"]
    assert inspect.signature(trl.GRPOTrainer).parameters["max_tokens"].default is None
    assert "grpo_ops" in torch.compiler.list_backends()
