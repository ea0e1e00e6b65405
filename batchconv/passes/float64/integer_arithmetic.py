"""float64 arithmetic on integers, rewritten as integer arithmetic that gives the same values."""

import math
from fractions import Fraction

from batchconv.builder import Builder, Pass
from batchconv.builder.integer_bounds import is_in_int32_range
from batchconv.ir import Node
from batchconv.ir.types import F64, I64
from batchconv.ops import elementwise as ops
from batchconv.passes.rewriter import RuleSet, rewrite_rule

# With an int32 factor, numerators stay below 2**52, where rounding a quotient to float64 never crosses an integer.
_MAX_TERM = 2**21


def _match_integers(x: Node) -> Node | None:
    """The integer tensor that `x` is a cast of, if its values fit int32."""
    if x.dtype == F64 and isinstance(x.op, ops.Cast) and is_in_int32_range(x.inputs[0]):
        return x.inputs[0]
    return None


def _match_scaled_integers(node: Node) -> tuple[Node, Fraction] | None:
    """`integers` and `ratio`, if the node is `cast(integers) * ratio` for a ratio of small integers."""
    if node.dtype != F64 or node.op not in (ops.MUL, ops.DIV):
        return None
    x, constant = node.inputs[::-1] if node.op == ops.MUL and node.inputs[0].is_constant else node.inputs
    integers, number = _match_integers(x), constant.scalar
    if integers is None or constant.rank > x.rank or not number or not math.isfinite(number):
        return None
    ratio = Fraction(number) if node.op == ops.MUL else 1 / Fraction(number)
    return (integers, ratio) if max(abs(ratio.numerator), ratio.denominator) < _MAX_TERM else None


@rewrite_rule(ops.FLOOR, ops.CEIL, ops.Cast)
def round_quotient_in_integers(b: Builder, node: Node) -> Node | None:
    """Rewrite `floor(n / 2)`, `ceil(n / 32)` and `int(n * 1.5)`, which models apply to dimensions."""
    is_cast = isinstance(node.op, ops.Cast)
    if (is_cast and node.dtype.kind not in "iu") or not (matched := _match_scaled_integers(node.inputs[0])):
        return None
    integers, ratio = matched
    numerator = b.mul(b.cast(integers, I64), ratio.numerator)
    quotient = b.binary(ops.DIV if is_cast else ops.FLOOR_DIV, numerator, ratio.denominator)
    if node.op is ops.CEIL:
        has_remainder = b.emit(ops.NOT_EQUAL, b.mul(quotient, ratio.denominator), numerator)
        quotient = b.add(quotient, b.cast(has_remainder, I64))
    return b.cast(quotient, node.dtype)


@rewrite_rule(ops.ADD, ops.SUB)
def add_in_integers(b: Builder, node: Node) -> Node | None:
    """Rewrite `cast(end) - cast(start)` for int32 timestamps, whose difference float32 would lose."""
    x, y = map(_match_integers, node.inputs)
    if x is None or y is None:
        return None
    return b.cast(b.emit(node.op, b.cast(x, I64), b.cast(y, I64)), F64)


INTEGER_ARITHMETIC = RuleSet(Pass.LOWER, (round_quotient_in_integers, add_in_integers))
