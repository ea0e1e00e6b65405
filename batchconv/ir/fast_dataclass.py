"""Dataclasses with a low definition cost.

`dataclass(frozen=True)` compiles six methods for each class, which would take a sixth of a command-line conversion.
These classes share their methods, and still support `fields`, `replace`, `asdict` and `match`.
"""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def fast_dataclass[T](*, frozen: bool = True, eq: bool = True, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """Like `dataclass`, but frozen by default. A class cannot have both frozen and mutable bases."""

    def define(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # otherwise `dataclass` generates one, which is slow
        class_fields = fields(dataclass(cls, init=False, repr=False, eq=False, kw_only=kw_only))
        cls.__init__, cls.__repr__ = _create_initializer(cls, class_fields), vars(cls).get("__repr__", _describe)
        if frozen:
            cls.__setattr__ = cls.__delattr__ = _reject_mutation
        if eq:
            key = attrgetter("__class__", *[item.name for item in class_fields if item.compare])
            cls.__eq__ = lambda self, other: self.__class__ is other.__class__ and key(self) == key(other)
            cls.__hash__ = (lambda self: hash(key(self))) if frozen else None
        return cls

    return define


def _create_initializer(cls: type, class_fields: Sequence[Field[Any]]) -> Callable[..., None]:
    names = dict.fromkeys(item.name for item in class_fields).keys()
    positional = [item.name for item in class_fields if not item.kw_only]
    defaults = {item.name: item.default for item in class_fields if item.default is not MISSING}
    factories = [(item.name, item.default_factory) for item in class_fields if item.default_factory is not MISSING]
    post_init = getattr(cls, "__post_init__", None)

    def bind_arguments(values: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(positional, values), **keywords)
        field_values = defaults | arguments
        for name, factory in factories:
            if name not in arguments:
                field_values[name] = factory()
        if len(arguments) != len(values) + len(keywords) or field_values.keys() != names:
            raise TypeError(f"{cls.__name__} takes {list(names)}, but received {values} and {keywords}")
        return field_values

    def initialize(self: Any, /, *values: Any, **keywords: Any) -> None:
        is_complete = not keywords and len(values) == len(positional) == len(names)
        vars(self).update(zip(positional, values) if is_complete else bind_arguments(values, keywords))
        if post_init:
            post_init(self)

    return initialize


def _reject_mutation(self: Any, name: str, *_: Any) -> None:
    raise FrozenInstanceError(f"cannot change {name!r} of a {type(self).__name__}")


def _describe(self: Any) -> str:
    listed = ", ".join(f"{item.name}={getattr(self, item.name)!r}" for item in fields(self))
    return f"{type(self).__name__}({listed})"
