"""Functions that LiteRT lacks, in forms that avoid premature overflow and catastrophic cancellation."""

import functools
import math
from collections.abc import Callable, Sequence

from batchconv.builder.array_builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import BF16, F16, F32
from batchconv.ops import elementwise as ops
from batchconv.ops.common import require_floats

Function = Callable[[Builder, Node], Node]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ASYMPTOTE_THRESHOLD = 2.0**60  # its square still fits float32


def real_function(function: Function) -> Function:
    """Require a float operand, and compute half precision in float32, whose range covers the constants."""

    @functools.wraps(function)
    def apply(b: Builder, x: Node) -> Node:
        require_floats(x)
        return b.cast(function(b, b.cast(x, F32) if x.dtype in (F16, BF16) else x), x.dtype)

    return apply


def evaluate_polynomial(b: Builder, x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate a polynomial by Horner's method. `coefficients` has at least two elements, highest power first."""
    total = b.add(b.mul(x, coefficients[0]), coefficients[1])
    for coefficient in coefficients[2:]:
        total = b.add(b.mul(total, x), coefficient)
    return total


def round_half_up(b: Builder, x: Node) -> Node:
    """Round halves up. `floor(x + 0.5)` would be inexact, because the addition rounds."""
    integer_part = b.emit(ops.FLOOR, x)
    return b.add(integer_part, b.cast(b.binary(ops.GREATER_EQUAL, b.sub(x, integer_part), 0.5), x.dtype))


def round_away(b: Builder, x: Node) -> Node:
    """C's `round`, which takes halves away from zero."""
    return b.mul(round_half_up(b, b.emit(ops.ABS, x)), b.emit(ops.SIGN, x))


def _compute_twice_atanh(b: Builder, x: Node) -> Node:
    """log((1 + x) / (1 - x)), to 2e-7 relative as far as a third."""
    return b.mul(x, evaluate_polynomial(b, b.emit(ops.SQUARE, x), (0.342036194, 0.395931857, 0.666758487, 1.99999968)))


@real_function
def log1p(b: Builder, x: Node) -> Node:
    """Near zero, 1 + x loses the digits of x, and XNNPACK's logarithm loses more."""
    near_zero = b.binary(ops.LESS, b.emit(ops.ABS, x), 0.5)
    return b.select(near_zero, _compute_twice_atanh(b, b.div(x, b.add(x, 2))), b.emit(ops.LOG, b.add(x, 1)))


@real_function
def expm1(b: Builder, x: Node) -> Node:
    return b.mul(b.emit(ops.TANH, b.mul(x, 0.5)), b.add(b.emit(ops.EXP, x), 1))


@real_function
def softplus(b: Builder, x: Node) -> Node:
    """relu(x) + log(1 + e) for e = exp(-|x|). The logarithm is 2 atanh(e / (2 + e)), whose argument is a sigmoid."""
    magnitude = b.minimum(b.emit(ops.ABS, x), 128)  # XNNPACK's sigmoid gives NaN for huge arguments
    ratio = b.emit(ops.LOGISTIC, b.sub(-math.log(2), magnitude))
    return b.add(b.emit(ops.RELU, x), _compute_twice_atanh(b, ratio))


def log_sigmoid(b: Builder, x: Node) -> Node:
    return b.emit(ops.NEG, softplus(b, b.emit(ops.NEG, x)))


def softsign(b: Builder, x: Node) -> Node:
    return b.div(x, b.add(b.emit(ops.ABS, x), 1))


def elu(b: Builder, x: Node, alpha: float = 1.0) -> Node:
    unscaled = b.emit(ops.ELU, x)
    return unscaled if alpha == 1 else b.emit(ops.LeakyRelu(alpha), unscaled)


@real_function
def selu(b: Builder, x: Node) -> Node:
    return b.mul(elu(b, x, _SELU_ALPHA), _SELU_SCALE)


def swish(b: Builder, x: Node) -> Node:
    return b.mul(x, b.emit(ops.LOGISTIC, x))


@real_function
def mish(b: Builder, x: Node) -> Node:
    """x tanh(softplus(x)), where tanh(softplus(x)) = n / (n + 2) for n = e (e + 2) and e = exp(x)."""
    power = b.emit(ops.EXP, b.minimum(x, 20))
    n = b.mul(power, b.add(power, 2))
    return b.mul(x, b.div(n, b.add(n, 2)))


@real_function
def tan(b: Builder, x: Node) -> Node:
    return b.div(b.emit(ops.SIN, x), b.emit(ops.COS, x))


def _compute_sqrt_one_minus_square(b: Builder, x: Node) -> Node:
    """sqrt(1 - x * x)."""
    return b.emit(ops.SQRT, b.mul(b.sub(1, x), b.add(x, 1)))


def atan2(b: Builder, y: Node, x: Node) -> Node:
    """The runtime's ATAN2 does not broadcast."""
    if y.shape == x.shape and y.type.ranked and x.type.ranked:
        return b.emit(ops.ATAN2, y, x)
    ones = b.full(b.shape_of(b.add(y, x)), 1, y.dtype)
    return b.emit(ops.ATAN2, b.mul(y, ones), b.mul(x, ones))


@real_function
def asin(b: Builder, x: Node) -> Node:
    return b.emit(ops.ATAN2, x, _compute_sqrt_one_minus_square(b, x))


@real_function
def acos(b: Builder, x: Node) -> Node:
    return b.emit(ops.ATAN2, _compute_sqrt_one_minus_square(b, x), x)


@real_function
def atan(b: Builder, x: Node) -> Node:
    return b.emit(ops.ATAN2, x, b.full(b.shape_of(x), 1, x.dtype))


@real_function
def cosh(b: Builder, x: Node) -> Node:
    root = b.emit(ops.EXP, b.mul(b.emit(ops.ABS, x), 0.5))  # exp(|x|) itself overflows before the result does
    half = b.mul(b.mul(root, 0.5), root)
    return b.add(half, b.div(0.25, half))


@real_function
def sinh(b: Builder, x: Node) -> Node:
    return b.mul(b.emit(ops.TANH, x), cosh(b, x))


def _select_asymptote(b: Builder, x: Node, direct_result: Node) -> Node:
    """Return the asymptote log(2x) of asinh and acosh where x * x would overflow, and otherwise `direct_result`."""
    return b.select(
        b.binary(ops.GREATER, x, _ASYMPTOTE_THRESHOLD), b.add(b.emit(ops.LOG, x), math.log(2)), direct_result
    )


@real_function
def asinh(b: Builder, x: Node) -> Node:
    magnitude, square = b.emit(ops.ABS, x), b.emit(ops.SQUARE, x)
    excess = b.div(square, b.add(b.emit(ops.SQRT, b.add(square, 1)), 1))
    return b.mul(b.emit(ops.SIGN, x), _select_asymptote(b, magnitude, log1p(b, b.add(magnitude, excess))))


@real_function
def acosh(b: Builder, x: Node) -> Node:
    above = b.sub(x, 1)
    root = b.mul(b.emit(ops.SQRT, above), b.emit(ops.SQRT, b.add(x, 1)))
    return _select_asymptote(b, x, log1p(b, b.add(above, root)))


@real_function
def atanh(b: Builder, x: Node) -> Node:
    far = b.sub(b.emit(ops.LOG, b.add(x, 1)), b.emit(ops.LOG, b.sub(1, x)))
    return b.mul(b.select(b.binary(ops.LESS, b.emit(ops.ABS, x), 1 / 3), _compute_twice_atanh(b, x), far), 0.5)


def _apply_reflection(b: Builder, x: Node) -> tuple[Node, Node, Node]:
    """Return x < 0; 1 - x where x < 0, otherwise x; and pi * (x - round(x)), for the reflection formula."""
    negative = b.binary(ops.LESS, x, 0)
    return negative, b.select(negative, b.sub(1, x), x), b.mul(b.sub(x, b.emit(ops.ROUND, x)), math.pi)


@real_function
def lgamma(b: Builder, x: Node) -> Node:
    """Evaluate Stirling's series at x + 4, where it is accurate, and apply the recurrence."""
    negative, positive, angle = _apply_reflection(b, x)
    z = b.add(positive, 4)
    inverse = b.div(1, z)
    series = b.mul(inverse, evaluate_polynomial(b, b.mul(inverse, inverse), (-1 / 1680, 1 / 1260, -1 / 360, 1 / 12)))
    steps = functools.reduce(b.mul, (b.mul(b.add(positive, step), inverse) for step in range(4)))
    leading = b.mul(b.sub(positive, 0.5), b.sub(b.emit(ops.LOG, z), 1))
    value = b.add(b.sub(leading, b.emit(ops.LOG, steps)), b.add(series, math.log(2 * math.pi) / 2 - 4.5))
    reflected = b.sub(b.sub(math.log(math.pi), b.emit(ops.LOG, b.emit(ops.ABS, b.emit(ops.SIN, angle)))), value)
    return b.select(b.binary(ops.EQUAL, b.emit(ops.ABS, x), math.inf), math.inf, b.select(negative, reflected, value))


@real_function
def digamma(b: Builder, x: Node) -> Node:
    negative, positive, angle = _apply_reflection(b, x)
    z = b.add(positive, 4)
    inverse = b.div(1, z)
    series = evaluate_polynomial(b, b.mul(inverse, inverse), (1 / 240, -1 / 252, 1 / 120, -1 / 12, 0))
    steps = functools.reduce(b.add, (b.div(1, b.add(positive, step)) for step in range(4)))
    value = b.sub(b.add(b.emit(ops.LOG, z), series), b.add(steps, b.mul(inverse, 0.5)))
    value = b.select(b.binary(ops.EQUAL, x, 0), -math.inf, value)
    pole = b.binary(ops.LOGICAL_AND, negative, b.binary(ops.EQUAL, angle, 0))
    return b.select(pole, math.nan, b.select(negative, b.sub(value, b.div(math.pi, tan(b, angle))), value))
