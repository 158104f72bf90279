"""Passes frozen dataclasses through ops as text, because an op's schema has no type for them.

Only the fields that differ from their defaults are written, so a new field changes no schema:

    encode(LossConfig(beta=0.1, loss_type="grpo")) == "loss_type='grpo',beta=0.1"
    decode(LossConfig, "beta=0.1") == LossConfig(beta=0.1)
"""

import ast
import functools
import math
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")


class Settings:
    """The base of such dataclasses. A subclass checks its fields in `__post_init__`, and then calls `_encode`."""

    _text: str
    _kind: ClassVar[Any]  # the class that the text is read back as, whatever a user's subclass adds or changes

    def __init_subclass__(cls) -> None:
        if Settings in cls.__bases__:
            cls._kind = cls

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._encode()  # the stored text may be relative to a subclass's defaults

    def _encode(self) -> None:
        # Built once: torch.compile then guards on one string, and never makes a setting symbolic.
        fields = self._kind.__dataclass_fields__
        changed = [f"{name}={getattr(self, name)!r}" for name in fields if getattr(self, name) != fields[name].default]
        object.__setattr__(self, "_text", ",".join(changed))

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}.{name} is {getattr(self, name)!r}; expected {expected}")

    def _require_choice(self, name: str, choices: tuple[str, ...]) -> None:
        self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        object.__setattr__(self, name, choices[choices.index(getattr(self, name))])

    def _require_type(self, name: str, kind: type) -> None:
        """Checks a field and stores it as the plain built-in type, whose repr can be read back."""
        value = getattr(self, name)
        accepted = (int, float) if kind is float else (kind,)
        if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
            raise TypeError(f"{type(self).__name__}.{name} is {value!r}; expected {kind.__name__}")
        object.__setattr__(self, name, kind(value))


def encode(settings: Settings | None) -> str:
    return "" if settings is None else settings._text


def decode(kind: type[T], text: str) -> T:
    return _decode(kind, text)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=128)
def _decode(kind: type, text: str) -> Any:
    pairs = (item.split("=") for item in text.split(",") if item)
    special = {"inf": math.inf, "-inf": -math.inf}
    return kind(**{name: special[value] if value in special else ast.literal_eval(value) for name, value in pairs})
