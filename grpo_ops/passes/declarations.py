"""The one table of what the pass can rewrite: the steps that `fold` knows, and the consumers that `consumers` knows."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from grpo_ops.ops.schema import Op, Signature

Rewrite = Callable[..., Any]  # takes the new graph, the term, and then the term's operands


@dataclass(frozen=True)
class Declaration:
    rewrite: Rewrite
    names: tuple[str, ...]  # of the function's arguments, where it is one of ours
    rows: Collection[str] = ()  # a consumer's arguments that have an entry for each row of the logits
    fused: Op[..., Any] | None = None  # for an op on logits: the same on heads
    on_chunks: Signature | None = None  # what runs on each chunk if the tail does not fold; by default, the function
    finish: Signature | None = None  # what then runs on all chunks' results

    @property
    def defaults(self) -> dict[str, Any]:
        defaults = {} if self.fused is None else self.fused.signature.defaults
        return {name: value for name, value in defaults.items() if name in self.names}


DECLARED: dict[Any, Declaration] = {}


def rewrites(*functions: Any, rows: Collection[str] = ()) -> Callable[[Rewrite], Rewrite]:
    def declare(rewrite: Rewrite) -> Rewrite:
        for function in functions:
            parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
            names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
            DECLARED[function] = Declaration(rewrite, names, rows)
        return rewrite

    return declare


def names_of(function: Any) -> tuple[str, ...]:
    return DECLARED[function].names if function in DECLARED else ()


def is_fused_op(function: Any) -> bool:
    return function in DECLARED and DECLARED[function].fused is not None
