"""Runs a trunk in the packed or the token-wise form. Outside the trunk, every tensor keeps its ordinary shape.

The packed form changes the trunk's inputs and outputs, and `attention.py` keeps the branches apart:

    hidden = trunk(ids)                                                        # plain
    hidden = spread(trunk(ids.flatten()[tree.source][None], ...), tree.index)  # packed

The token-wise form leaves the batch as it is, so that a convolution or a recurrence sees whole rows. It does the same
gather and spread around each block that the probe has found to treat every token by itself, such as an MLP:

    y = mlp(x)                                                                 # plain
    y = spread(mlp(x.flatten(0, 1)[tree.source][None]), tree.index)            # token-wise

Each form is a `Handler`, which runs in place of a module's `forward`. Handlers are `untraced`, and their bookkeeping is
in small `without_dynamo` functions, so that a user's `torch.compile` compiles the model's code and none of that.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from grpo_ops._detours import Detour, detoured
from grpo_ops._torch_internals import untraced, without_dynamo, without_saved_tensor_hooks
from grpo_ops.distributed.wrappers import holds_units
from grpo_ops.sharing.attention import Packing
from grpo_ops.sharing.call import by_name
from grpo_ops.sharing.packed_rows import BOUNDS
from grpo_ops.sharing.running import CannotShare, SharedPass, entered, thread
from grpo_ops.sharing.tree import Tree, take

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # gets `forward` and its arguments
_handlers: ContextVar[dict[nn.Module, Handler] | None] = ContextVar("grpo_ops_handlers", default=None)


class _Handled(Detour):
    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = (_handlers.get() or {}).get(self.module)
        return self.forward(*args, **kwargs) if handler is None else handler(self.forward, args, kwargs)


@contextlib.contextmanager
def handled(handlers: dict[nn.Module, Handler]) -> Iterator[None]:
    """Sends this thread's calls of each module to its handler, after the module's hooks."""
    token = _handlers.set((_handlers.get() or {}) | handlers)
    try:
        with detoured(handlers, _Handled):
            yield
    finally:
        _handlers.reset(token)


@untraced
def pass_on(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The handler of the plain form."""
    return forward(*args, **kwargs)


@untraced
def run_with(
    handlers: dict[nn.Module, Handler], forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Runs `forward` with handlers on some of the modules that it calls."""
    with contextlib.ExitStack() as stack:
        _enter(stack, handled(handlers))
        return forward(*args, **kwargs)


@without_dynamo
def _enter(stack: contextlib.ExitStack, context: contextlib.AbstractContextManager[None]) -> None:
    stack.enter_context(context)


def is_handled(module: nn.Module) -> bool:
    return module in (_handlers.get() or ())


@untraced
def run_packed(
    trunk: nn.Module,
    tree: Tree,
    packing: Packing | None,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Gives the trunk one row of the distinct tokens. Without `packing`, they attend as in an ordinary row."""
    with contextlib.ExitStack() as stack:
        output = forward(**_enter_packed(stack, tree, packing, by_name(trunk, args, kwargs)))
    if packing is not None and not packing.was_used:
        raise CannotShare("its attention does not go through transformers' interface")
    return _spread_output(output, tree, is_packed=True)


@without_dynamo
def _enter_packed(
    stack: contextlib.ExitStack, tree: Tree, packing: Packing | None, inputs: dict[str, Any]
) -> dict[str, Any]:
    """Enters `packing`, and returns the trunk's inputs for the packed row."""
    ids, positions = inputs.pop("input_ids"), inputs.pop("position_ids", None)
    mask = inputs.pop("attention_mask", None)
    inputs = {name: value for name, value in inputs.items() if name not in BOUNDS}  # the tree has them
    if others := [name for name, value in inputs.items() if isinstance(value, Tensor) and value.ndim]:
        raise CannotShare(f"its trunk takes {others[0]}")
    if positions is not None and positions.ndim != 2:
        raise CannotShare("its positions have several dimensions")
    source = tree.source.to(ids.device)[None]
    every = (torch.arange(tree.width, device=ids.device) if positions is None else positions).expand_as(ids)
    positions = every.flatten()[source]
    if mask is not None:  # a token of padding may have been kept to carry the last position: see `ModelCall.tree`
        positions = positions.where(mask.to(ids.device).flatten()[source] != 0, every.max())
    # Without a mask, transformers would read the positions as the ends of sequences.
    ours = {"input_ids": ids.flatten()[source], "position_ids": positions, "attention_mask": torch.ones_like(source)}
    if packing is not None:
        stack.enter_context(entered(packing))
        stack.enter_context(packing.around_trunk())
    return inputs | ours | {"use_cache": False}


@untraced
def run_token_wise(
    blocks: Sequence[nn.Module],
    tree: Tree,
    has_head: bool,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    with contextlib.ExitStack() as stack:
        _enter_token_wise(stack, blocks, tree)
        output = forward(*args, **kwargs)
    return output if has_head else _spread_output(output, tree)


@without_dynamo
def _enter_token_wise(stack: contextlib.ExitStack, blocks: Sequence[nn.Module], tree: Tree) -> None:
    stack.enter_context(entered(TokenWise(blocks, tree)))


@without_dynamo
def _spread_output(output: Any, tree: Tree, *, is_packed: bool = False) -> Any:
    """Spreads all per-token outputs. Router logits are among them, so a balancing loss counts a prompt for each row."""
    return _spread_within(output, tree, is_packed, {})


def _spread_within(value: Any, tree: Tree, is_packed: bool, done: dict[int, Tensor]) -> Any:
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for name in list(value):
            value[name] = _spread_within(value[name], tree, is_packed, done)
        return value
    if type(value) in (tuple, list):
        return type(value)(_spread_within(each, tree, is_packed, done) for each in value)
    if not isinstance(value, Tensor):
        return value
    if _is_per_token(value, tree.count, is_packed):
        if id(value) not in done:  # the last hidden states are there twice
            done[id(value)] = spread(value, tree.index)
        return done[id(value)]
    if is_packed and value.shape[1:3] == (1, tree.count):  # a stack of residual streams
        return torch.stack([spread(stream, tree.index) for stream in value])
    if is_packed and value.is_floating_point():
        raise CannotShare(f"its trunk returns a tensor of shape {list(value.shape)}, which has no row per token")
    return value


def _is_per_token(values: Tensor, count: int, is_packed: bool) -> bool:
    is_flat = values.ndim == 2 and len(values) == count
    return is_flat or (values.shape[:2] == (1, count) and (is_packed or values.ndim > 2))


class TokenWise(SharedPass):
    def __init__(self, blocks: Sequence[nn.Module], tree: Tree) -> None:
        self.source, self.index = tree.source, tree.index
        self._blocks: dict[bool, list[nn.Module]] = {False: [], True: []}  # by whether they hold units
        for block in blocks:
            self._blocks[holds_units(block)].append(block)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with detoured(self._blocks[False], _OnDistinctTokens), detoured(self._blocks[True], _UnseenByCheckpoints):
            yield


def is_one_input(args: Sequence[object], kwargs: dict[str, Any], shape: Sequence[int]) -> bool:
    """Whether a call gives a module vectors for a batch of this shape, and nothing else that could differ by token."""
    if not args or type(args[0]) is not Tensor or args[0].ndim < 3:
        return False
    is_alone = all(each is None or isinstance(each, (bool, int, float, str)) for each in (*args[1:], *kwargs.values()))
    return is_alone and args[0].shape[0] == shape[0] and args[0].shape[1] == shape[1]


class _OnDistinctTokens(Detour):
    """Runs a block on the distinct tokens. Dynamo traces this with the indices as two more inputs."""

    @property
    def as_forward(self) -> Callable[..., Any]:
        return self.run  # Dynamo tells objects apart by identity, and methods by their code

    def run(self, *args: Any, **kwargs: Any) -> Any:
        current = thread.current
        if not isinstance(current, TokenWise) or not is_one_input(args, kwargs, current.index.shape):
            return self.forward(*args, **kwargs)
        output = self.forward(self.move(_distinct, args[0], current.source), *args[1:], **kwargs)
        if isinstance(output, tuple):
            return tuple(each if each is None else self.move(spread, each, current.index) for each in output)
        return self.move(spread, output, current.index)

    def move(self, function: Callable[[Tensor, Tensor], Tensor], values: Tensor, index: Tensor) -> Tensor:
        return function(values, index)


class _UnseenByCheckpoints(_OnDistinctTokens):
    """Keeps the indices out of what a checkpoint saves, since the first read of that starts its second run.

    An earlier start would gather the weights of units in the block in another order than on a rank that runs plain.
    """

    @without_dynamo
    def move(self, function: Callable[[Tensor, Tensor], Tensor], values: Tensor, index: Tensor) -> Tensor:
        with without_saved_tensor_hooks():
            return function(values, index)


def _distinct(values: Tensor, source: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, source.to(values.device))[None]


def spread(values: Tensor, index: Tensor) -> Tensor:
    """Copies distinct tokens to the batch: `[1, count, ...]` to `[B, W, ...]`, or `[count, ...]` to `[B * W, ...]`."""
    return take(values.squeeze(0), index) if values.shape[0] == 1 else take(values, index.flatten())
