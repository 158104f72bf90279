"""Loops over a few rows at a time, each turn of which would read the whole head."""

import operator
import warnings
from dataclasses import replace

from grpo_ops.deferred.staleness import Root
from grpo_ops.passes import steps
from grpo_ops.passes.graph import Expression, Kind, Role, Step

_MANY_SWEEPS = 64
_ROW_ROLES = {Role.ROW, Role.ROW_FACTOR, Role.TABLE}


def all_turns(consumer: Expression) -> Expression | None:
    """A guess at a sweep for the whole loop: the logsumexp of the consumer's logits, without their last selection."""
    chain = [consumer]
    while isinstance(chain[-1].args[0], Expression):
        chain.append(chain[-1].args[0])
    *chain, logits = chain[1:]
    ends = [number for number, each in enumerate(chain) if _ends_logits(each.step)]
    chain = [each for number, each in enumerate(chain) if not ends or number > ends[-1] or _selects(each)]
    last = next((number for number, each in enumerate(chain) if _selects(each)), None)
    if last is None or any(_ROW_ROLES.intersection(each.step.roles) for each in chain[:last]):
        return None
    for each in reversed(chain[:last] + chain[last + 1 :]):
        logits = replace(each, args=(logits, *each.args[1:]))
    step = Step(steps.logsumexp, Kind.CONSUMER, (Role.LOGITS,), logits.step.dtype)
    return Expression(step, (logits,), logits.tracked, logits.depth + 1)


def _selects(expression: Expression) -> bool:
    return expression.step.kind is Kind.SELECTION


def _ends_logits(step: Step) -> bool:
    is_weighting = step.function is operator.mul and step.roles == (Role.LOGITS, Role.LOGITS)
    return is_weighting or step.function in (steps.log_softmax, steps.softmax)


def note_single_row_sweep(root: Root) -> None:
    root.single_row_sweeps += 1
    if root.single_row_sweeps == _MANY_SWEEPS:
        warnings.warn(
            "grpo_ops: a loop uses the logits one token at a time, in a way that cannot share one sweep. That is "
            "many times slower than without grpo_ops. Use them in one call, or loop over logits[None].",
            stacklevel=1,
        )
