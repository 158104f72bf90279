"""Makes a `torch.library` op of an annotated function. This is the one place where arguments travel by position.

An op's schema is a flat list, and ours have up to 27 arguments. Written by hand, that list would be repeated in each
op's kernel, shape formula and gradient formula. Here a parameter whose type is a dataclass is a group, and stands for
its fields:

    @opaque_op
    def gather_products(head: HeadArgs, ids: Tensor) -> Tensor: ...
    # grpo_ops::gather_products(Tensor hidden, Tensor weight, Tensor? bias, ..., Tensor ids, ...) -> Tensor

If an earlier group has taken the fields' names, they get the parameter's name as a prefix. Keyword-only fields, and
parameters with defaults, go last, so that a group can grow without breaking a caller. `Settings` travel as text. A
result is a tensor, or a `NamedTuple` of tensors.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from grpo_ops._modes import restore, save, without_autocast
from grpo_ops._patches import add_flop_formulas
from grpo_ops._settings import Settings, decode, encode
from grpo_ops._torch_internals import is_fake
from grpo_ops.kernels.gemms import tally

P = ParamSpec("P")
R = TypeVar("R")
SymInt = Annotated[int, "SymInt"]
Trained = Mapping[str, torch.dtype]  # the arguments that need a gradient, and their dtypes
Derivatives = Mapping[str, Tensor | None]  # by the argument's name

_TYPES = {Tensor: "Tensor", torch.dtype: "ScalarType", list[bool]: "bool[]", SymInt: "SymInt"}
_library = torch.library.Library("grpo_ops", "FRAGMENT")
_flop_formulas: dict[Any, Callable[..., int]] = {}


class _Argument(NamedTuple):
    name: str  # in the schema
    parameter: str  # of the function
    field: str | None  # of that parameter, if it is a group
    type: Any  # without `| None`
    optional: bool
    is_text: bool  # whether it is `Settings`


class Signature:
    """Maps between a function's parameters and a flat list of arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.types = typing.get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        self.parameters = list(parameters)
        self.defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        arguments: list[_Argument] = []
        for parameter in self.parameters:
            fields = _fields_of(self.types[parameter])
            if not fields:
                arguments.append(_argument(parameter, parameter, None, self.types[parameter]))
            is_taken = any(argument.name == field.name for argument in arguments for field in fields)
            for field in fields:
                name = f"{parameter}_{field.name}" if is_taken else field.name
                arguments.append(_argument(name, parameter, field.name, field.type))
                if field.kw_only:
                    self.defaults[name] = field.default
        self.arguments = sorted(arguments, key=lambda argument: argument.name in self.defaults)
        self.names = [argument.name for argument in self.arguments]
        self._groups = {argument.parameter for argument in self.arguments if argument.field is not None}

    def flatten(self, given: Mapping[str, Any]) -> list[Any]:
        """The flat arguments, from the function's parameters."""
        flat = []
        for _, parameter, field, _, _, is_text in self.arguments:
            value = given[parameter] if field is None else getattr(given[parameter], field)
            flat.append(encode(value) if is_text else value)
        return flat

    def call(self, named: Mapping[str, Any]) -> Any:
        return self.function(**self.bind(named))

    def bind(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """The function's parameters, from flat arguments by name. Any that it does not ask for are ignored."""
        given: dict[str, Any] = {group: {} for group in self._groups}
        for name, parameter, field, kind, optional, is_text in self.arguments:
            value = named[name]
            if is_text:
                value = None if optional and not value else decode(kind, value)
            if field is None:
                given[parameter] = value
            else:
                given[parameter][field] = value
        return given | {group: self.types[group](**given[group]) for group in self._groups}

    def name(self, flat: Sequence[Any]) -> dict[str, Any]:
        """The flat arguments by name. The dispatcher leaves out trailing ones that have their defaults."""
        return self.defaults | dict(zip(self.names, flat, strict=False))

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *flat: Any) -> Any:
        return self.call(self.name(flat))


def _fields_of(annotation: Any) -> list[dataclasses.Field[Any]]:
    """Empty unless the annotation is a group."""
    if not dataclasses.is_dataclass(annotation) or issubclass(typing.cast(type, annotation), Settings):
        return []
    return [field for field in dataclasses.fields(annotation) if field.init]


def _argument(name: str, parameter: str, field: str | None, annotation: object) -> _Argument:
    optional = type(None) in typing.get_args(annotation)
    kind = typing.get_args(annotation)[0] if optional else annotation
    kind = getattr(kind, "__default__", kind)  # a generic group, such as `HeadArgs`, holds tensors here
    return _Argument(name, parameter, field, kind, optional, isinstance(kind, type) and issubclass(kind, Settings))


class Op(Generic[P, R]):
    """An op that is called as its function is, groups and all.

    `fake`, `flops` and `backward` register formulas. Each of those names only the arguments that it needs.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.signature = Signature(function)
        self.name = function.__name__
        self.__doc__ = function.__doc__
        self.result: Any = self.signature.types["return"]
        self.overload: Any = None  # torch.ops.grpo_ops.<name>.default
        self._definition: Any = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        parameters = self.signature.parameters
        defaults = {name: value for name, value in self.signature.defaults.items() if name in parameters}
        given = {**defaults, **dict(zip(parameters, args, strict=False)), **kwargs}
        if len(args) > len(parameters) or set(given) != set(parameters):
            raise TypeError(f"{self.name} got {len(args)} arguments and {list(kwargs)}; expected {parameters}")
        results = self.overload(*self.signature.flatten(given))
        return results if self.result is Tensor else self.result(*results)

    def schema(self) -> str:
        def declare(argument: _Argument) -> str:
            if argument.is_text:
                kind = "str"  # None is the empty text
            else:
                kind = _TYPES.get(argument.type) or argument.type.__name__
                kind += "?" if argument.optional else ""
            defaults = self.signature.defaults
            return f"{kind} {argument.name}" + (f"={defaults[argument.name]!r}" if argument.name in defaults else "")

        returns = "Tensor"
        if self.result is not Tensor:
            returns = f"({', '.join(f'Tensor {name}' for name in self.result._fields)})"
        return f"({', '.join(map(declare, self.signature.arguments))}) -> {returns}"

    def fake(self, formula: Callable[..., R]) -> None:
        """Registers the results' shapes."""
        shapes = Signature(formula)
        self._definition.register_fake(lambda *flat: _plain(shapes.call(self.signature.name(flat))))

    def fake_like_first_argument(self) -> None:
        self._definition.register_fake(lambda first, *_: torch.empty_like(first))

    def flops(self, formula: Callable[..., int]) -> None:
        """Registers the FLOPs of a call without data, for `FlopCounterMode`. With data, the sweep counts its own."""
        without_data = Signature(formula)

        def count(*flat: Any, out_val: Any) -> int:  # asked straight after the op, on its thread
            has_data = not (flat[0].is_meta or is_fake(flat[0]))
            return tally.flops if has_data else without_data.call(self.signature.name(flat))

        _flop_formulas[self.overload.overloadpacket] = count

    def backward(
        self, *of: str, check: Callable[..., None] | None = None
    ) -> Callable[[Callable[..., Derivatives]], None]:
        """Registers the derivative of the results that `of` names. `check` runs in the forward pass.

        Both may ask for arguments, results and `trained`, and the formula for each result's gradient as `by_<name>`,
        which may be None. Only what the formula asks for is saved.
        """
        results = ["result"] if self.result is Tensor else list(typing.get_type_hints(self.result))
        checker = None if check is None else Signature(check)

        def register(formula: Callable[..., Derivatives]) -> None:
            derivative = Signature(formula)
            saved = [name for name in derivative.names if not name.startswith("by_")]

            def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
                outputs = dict(zip(results, [output] if self.result is Tensor else output, strict=True))
                named = self.signature.name(inputs)
                needs = zip(self.signature.names, ctx.needs_input_grad, strict=False)
                named = {**outputs, **named, "trained": {name: named[name].dtype for name, need in needs if need}}
                if checker is not None:
                    checker.call(named)
                constants = [value for name, value in outputs.items() if name not in of]
                save(ctx, [named[name] for name in saved], constant_outputs=constants)

            def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
                named = dict(zip(saved, restore(ctx), strict=True))
                named.update({f"by_{name}": gradient for name, gradient in zip(results, gradients, strict=True)})
                teach_flop_counters()
                found = derivative.call(named)
                needs = zip(self.signature.names, ctx.needs_input_grad, strict=False)
                return tuple(found.get(name) if need else None for name, need in needs)

            self._definition.register_autograd(backward, setup_context=setup)

        return register


def opaque_op(function: Callable[P, R]) -> Op[P, R]:
    """Makes an op that compilers do not look into, for loops that depend on data. It must start with a tensor."""
    op = Op(function)

    @functools.wraps(function)
    def run(*flat: Any) -> Any:
        tally.flops = 0
        with without_autocast(flat[0].device):
            return _plain(op.signature(*flat))

    tags = [torch.Tag.cudagraph_unsafe]  # a CUDA graph cannot hold a wait for the device
    op._definition = torch.library.custom_op(
        f"grpo_ops::{op.name}", run, mutates_args=(), schema=op.schema(), tags=tags
    )
    op.overload = getattr(torch.ops.grpo_ops, op.name).default
    return op


def composite_op(function: Callable[P, R]) -> Op[P, R]:
    """Makes an op of a function that only calls other ops. Unlike an opaque op, it sees grad mode and autocast."""
    op = Op(function)

    def run(*flat: Any) -> Any:
        teach_flop_counters()
        return _plain(op.signature(*flat))

    _library.define(op.name + op.schema())
    _library.impl(op.name, run, "CompositeImplicitAutograd")
    op.overload = getattr(torch.ops.grpo_ops, op.name).default
    return op


def _plain(results: Any) -> Tensor | tuple[Tensor, ...]:
    """The dispatcher takes no `NamedTuple`."""
    return results if isinstance(results, Tensor) else tuple(results)


def teach_flop_counters() -> None:
    add_flop_formulas(_flop_formulas)
