"""Every elementwise operation and reduction, each with its array formula and its CUDA expression."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpu_kernels.special import erf, erfc

type Array = Any  # a NumPy or a CuPy array
type ArrayModule = Any  # numpy or cupy
type HostArray = np.ndarray[Any, np.dtype[Any]]


class Operation(NamedTuple):
    """`cuda` is an expression over `a` and `b`, which hold floats as doubles and integers as 64 bits."""

    formula: Callable[..., Array]
    cuda: str
    integers: bool = False  # whether `cuda` is also valid for integer and bool operands
    exact: bool = True  # bit-identical on both backends; otherwise within `INEXACT_ULPS`
    in_place: Callable[..., HostArray] | None = None  # the formula for floats on NumPy, taking `out`


INEXACT_ULPS = 8


def _divide(xp: ArrayModule, a: Array, b: Array) -> Array:
    """Return `a` / `b`; integer division truncates toward zero, as in C."""
    return (a - xp.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _create_clip(low: int, high: int) -> Operation:
    def clip(xp: ArrayModule, a: Array) -> Array:
        return xp.clip(a, low, high).astype(a.dtype, copy=False)

    def clip_in_place(a: HostArray, out: HostArray) -> HostArray:
        return a.clip(low, high, out=out)

    return Operation(clip, f"a < {low} ? {low} : a > {high} ? {high} : a", True, True, clip_in_place)


def _wrap_ufunc(function: str, cuda: str, *, integers: bool = False, exact: bool = True) -> Operation:
    """Return the operation that NumPy and CuPy both implement under the name `function`."""
    return Operation(lambda xp, *arrays: getattr(xp, function)(*arrays), cuda, integers, exact, getattr(np, function))


OPERATIONS: dict[str, Operation] = {
    "cast": Operation(lambda xp, a: a, "a", integers=True),  # every step ends by converting to its dtype
    "abs": _wrap_ufunc("abs", "magnitude(a)", integers=True),
    "neg": _wrap_ufunc("negative", "-a", integers=True),
    "sign": _wrap_ufunc("sign", "a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a", integers=True),
    "square": _wrap_ufunc("square", "a * a", integers=True),
    "floor": _wrap_ufunc("floor", "floor(a)"),
    "ceil": _wrap_ufunc("ceil", "ceil(a)"),
    "round": _wrap_ufunc("rint", "rint(a)"),
    "sqrt": _wrap_ufunc("sqrt", "sqrt(a)"),
    "rsqrt": Operation(lambda xp, a: xp.reciprocal(xp.sqrt(a)), "1 / sqrt(a)", exact=False),
    "exp": _wrap_ufunc("exp", "exp(a)", exact=False),
    "log": _wrap_ufunc("log", "log(a)", exact=False),
    "sin": _wrap_ufunc("sin", "sin(a)", exact=False),
    "cos": _wrap_ufunc("cos", "cos(a)", exact=False),
    "tanh": _wrap_ufunc("tanh", "tanh(a)", exact=False),
    "erf": Operation(erf, "erf(a)", exact=False),
    "erfc": Operation(erfc, "erfc(a)", exact=False),
    "logistic": Operation(lambda xp, a: 1 / (1 + xp.exp(-a)), "1 / (1 + exp(-a))", exact=False),
    "elu": Operation(lambda xp, a: xp.where(a < 0, xp.expm1(a), a), "a < 0 ? expm1(a) : a", exact=False),
    "hard_swish": Operation(
        lambda xp, a: a * xp.clip(a + 3, 0, 6) / 6, "a * (a < -3 ? 0 : a > 3 ? 6 : a + 3) / 6", exact=False
    ),
    "relu": Operation(lambda xp, a: xp.maximum(a, a.dtype.type(0)), "a < 0 ? 0 : a", integers=True),
    "relu6": _create_clip(0, 6),
    "relu1": _create_clip(-1, 1),
    "relu01": _create_clip(0, 1),
    "logical_not": _wrap_ufunc("logical_not", "!a", integers=True),
    "add": _wrap_ufunc("add", "a + b", integers=True),
    "sub": _wrap_ufunc("subtract", "a - b", integers=True),
    "mul": _wrap_ufunc("multiply", "a * b", integers=True),
    "div": Operation(_divide, "a / b", in_place=np.divide),
    "floor_div": Operation(lambda xp, a, b: a // b if a.dtype.kind in "iu" else xp.floor(a / b), ""),
    "floor_mod": _wrap_ufunc("mod", ""),
    "pow": _wrap_ufunc("power", "pow(a, b)", exact=False),
    "atan2": _wrap_ufunc("arctan2", "atan2(a, b)", exact=False),
    "maximum": _wrap_ufunc("maximum", "a > b || a != a ? a : b", integers=True),
    "minimum": _wrap_ufunc("minimum", "a < b || a != a ? a : b", integers=True),
    "squared_difference": Operation(lambda xp, a, b: xp.square(a - b), "(a - b) * (a - b)", exact=False),
    "prelu": Operation(lambda xp, a, b: xp.where(a < 0, a * b, a), "a < 0 ? a * b : a"),
    "equal": _wrap_ufunc("equal", "a == b", integers=True),
    "not_equal": _wrap_ufunc("not_equal", "a != b", integers=True),
    "less": _wrap_ufunc("less", "a < b", integers=True),
    "less_equal": _wrap_ufunc("less_equal", "a <= b", integers=True),
    "greater": _wrap_ufunc("greater", "a > b", integers=True),
    "greater_equal": _wrap_ufunc("greater_equal", "a >= b", integers=True),
    "logical_and": _wrap_ufunc("logical_and", "a && b", integers=True),
    "logical_or": _wrap_ufunc("logical_or", "a || b", integers=True),
    "bitwise_xor": _wrap_ufunc("bitwise_xor", "a ^ b", integers=True),
    "right_shift": Operation(lambda xp, a, b: a >> xp.clip(b, 0, 8 * a.itemsize - 1).astype(a.dtype), ""),
}


class Reduction(NamedTuple):
    """Maps each float with `prepare`, then combines the results in float64."""

    combine: np.ufunc
    identity: float
    cuda_combine: str  # over `a` and `b`
    prepare: Callable[[HostArray], HostArray] = lambda values: values
    cuda_prepare: str = "a"


REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction(np.add, 0.0, "a + b"),
    "min": Reduction(np.minimum, np.inf, OPERATIONS["minimum"].cuda),
    "max": Reduction(np.maximum, -np.inf, OPERATIONS["maximum"].cuda),
    "count_non_finite": Reduction(np.add, 0.0, "a + b", lambda values: ~np.isfinite(values), "a - a != 0"),
    # Doubles are exact up to 2**53 and never wrap around. A negative dimension makes the product NaN.
    "buffer_size": Reduction(
        np.multiply, 1.0, "a * b", lambda values: np.where(values < 0, np.nan, values), "a < 0 ? not_a_number() : a"
    ),
}
