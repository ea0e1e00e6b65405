"""Symbolic dimensions. Dimensions that compare equal are equal at run time; others may or may not be."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from batchconv.diagnostics import DiagnosticError

_serials = itertools.count()


class Symbol:
    """A non-negative dimension that is known only at run time."""

    __slots__ = ("derived", "serial")

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.derived: dict[Hashable, SymbolicDim] = {}


@dataclass(frozen=True, slots=True)
class SymbolicDim:
    """A positive integer times a product of symbols, which suffices to track a batch dimension through reshapes."""

    coefficient: int
    symbols: tuple[Symbol, ...]

    @staticmethod
    def create() -> "SymbolicDim":
        return SymbolicDim(1, (Symbol(),))

    def __mul__(self, other: "Dim") -> "Dim":
        if isinstance(other, SymbolicDim):
            symbols = sorted(self.symbols + other.symbols, key=lambda symbol: symbol.serial)
            return SymbolicDim(self.coefficient * other.coefficient, tuple(symbols))
        return self if other == 1 else SymbolicDim(self.coefficient * other, self.symbols) if other else 0

    def __add__(self, other: "Dim") -> "Dim":
        if isinstance(other, SymbolicDim) and other.symbols == self.symbols:
            return SymbolicDim(self.coefficient + other.coefficient, self.symbols)
        return derive("add", self, other) if other else self

    __rmul__ = __mul__
    __radd__ = __add__

    def __repr__(self) -> str:
        return "?"


type Dim = int | SymbolicDim
type Shape = tuple[Dim, ...]


def derive(function: Hashable, *arguments: Dim) -> SymbolicDim:
    """Return the memoized symbol for an opaque `function` of `arguments`, at least one of which is symbolic."""
    cache = next(dim for dim in arguments if isinstance(dim, SymbolicDim)).symbols[0].derived
    return cache.setdefault((function, arguments), SymbolicDim.create())


def create_symbolic_shape(rank: int) -> Shape:
    return tuple(SymbolicDim.create() for _ in range(rank))


def has_size_overflow(shape: Sequence[Dim]) -> bool:
    """Return whether the product of the nonzero static dimensions overflows.

    NumPy computes it even for empty arrays.
    """
    return math.prod(dim for dim in shape if isinstance(dim, int) and dim) >= 2**53


def is_static(shape: Sequence[Dim]) -> TypeGuard[tuple[int, ...]]:
    return SymbolicDim not in map(type, shape)


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def divide(dividend: Dim, divisor: Dim) -> Dim:
    """Return `dividend / divisor`, which must be an exact division."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        if divisor == 0 or dividend % divisor:
            raise DiagnosticError(f"{dividend} elements do not divide into groups of {divisor}")
        return dividend // divisor
    if isinstance(dividend, SymbolicDim) and divisor != 0:
        factor, symbols = (divisor, ()) if isinstance(divisor, int) else (divisor.coefficient, divisor.symbols)
        remaining = list(dividend.symbols)
        for symbol in symbols:
            if symbol in remaining:
                remaining.remove(symbol)
        if dividend.coefficient % factor == 0 and len(remaining) + len(symbols) == len(dividend.symbols):
            return (
                SymbolicDim(dividend.coefficient // factor, tuple(remaining))
                if remaining
                else dividend.coefficient // factor
            )
    return derive("divide", dividend, divisor)


def can_equal(a: Dim, b: Dim) -> bool:
    return a == b or isinstance(a, SymbolicDim) or isinstance(b, SymbolicDim)


def are_compatible(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(can_equal, a, b))


def unify(a: Shape, b: Shape) -> Shape:
    """Return the most specific shape for `a` and `b`, which must be equal at run time."""
    if not are_compatible(a, b):
        raise DiagnosticError(f"shapes {list(a)} and {list(b)} must be equal")
    return tuple(y if isinstance(y, int) else x for x, y in zip(a, b))


def broadcast(a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    if len(b) == 1 and a and a[-1] == b[0]:
        return a
    dims = []
    for x, y in itertools.zip_longest(reversed(a), reversed(b), fillvalue=1):
        if x == y or y == 1:
            dims.append(x)
        elif x == 1:
            dims.append(y)
        elif not can_equal(x, y):
            raise DiagnosticError(f"shapes {list(a)} and {list(b)} do not broadcast")
        else:  # a symbolic dimension may be 1 at run time
            dims.append(x if isinstance(x, int) else y if isinstance(y, int) else derive("broadcast", x, y))
    return tuple(reversed(dims))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise DiagnosticError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def replace_axis(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """Return `shape` with `axis` replaced by zero or more `dims`."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])
