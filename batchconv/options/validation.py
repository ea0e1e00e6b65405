"""Check option values against the type annotations of their fields, for the API, the command line and manifests."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from batchconv.diagnostics import DiagnosticError

_TYPE_DESCRIPTIONS: dict[Any, str] = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    Literal: "a string",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a mapping",
    NoneType: "None",
}


def normalize_value(value: Any, annotation: Any, name: str) -> Any:
    """Return `value` as the builtin type that `annotation` names. NumPy scalars and any iterable are converted.

    Raises:
        Refusal: `value`, or an element of it, has another type. The message refers to `value` as `name`.
    """
    is_union = get_origin(annotation) in (Union, UnionType)
    alternatives = get_args(annotation) if is_union else (annotation,)
    for alternative in alternatives:
        with suppress(TypeError, ValueError, OverflowError):
            return _convert_value(value, alternative, name)
    kinds = [get_origin(alternative) or alternative for alternative in alternatives]
    expected = " or ".join(_TYPE_DESCRIPTIONS.get(kind) or kind.__name__ for kind in kinds)
    hint = ""
    if Sequence in kinds and isinstance(value, str):
        hint = "Pass a list, even for one item."
    elif str in kinds and isinstance(value, float):
        hint = 'Put a version in quotes, such as "2.10".'
    raise DiagnosticError(f"{name} must be {expected}; got {type(value).__name__} {value!r:.80}", hint)


def _convert_value(value: Any, annotation: Any, name: str) -> Any:
    """Raises `TypeError` if `value` does not have the outer type of `annotation`, and `DiagnosticError` for an
    element.
    """
    kind, parameters = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Any:
        return value
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if kind is bool:
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
    elif kind is int:
        if not isinstance(value, bool):
            return operator.index(value)
    elif kind is float:
        if isinstance(value, Real) and not isinstance(value, bool):
            return float(value)
    elif kind is Mapping:
        if isinstance(value, Mapping):
            key_type, item_type = parameters
            return {
                normalize_value(key, key_type, f"each key of {name}"): normalize_value(
                    item, item_type, f"{name}[{key!r}]"
                )
                for key, item in value.items()
            }
    elif kind is Sequence:
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            # A set's iteration order varies between processes, and the output must not. A dict's key view is ordered.
            elements = sorted(value) if isinstance(value, set | frozenset) else value
            items = [normalize_value(item, parameters[0], f"{name}[{index}]") for index, item in enumerate(elements)]
            return tuple(items) if isinstance(value, tuple) else items
    elif isinstance(value, str if kind is Literal else kind):  # `Options` compares a literal with its choices
        return value
    raise TypeError(name)
