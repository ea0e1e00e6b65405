"""Elementwise arithmetic, comparisons, casts and selection."""

import functools
import math

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.dims import broadcast
from batchconv.ir.types import FLOATS
from batchconv.ops import elementwise as ops
from batchconv.readers.tensorflow.registry import importer, register_one_to_one

register_one_to_one(
    1,
    {
        "Abs": ops.ABS,
        "Ceil": ops.CEIL,
        "Cos": ops.COS,
        "Elu": ops.ELU,
        "Erf": ops.ERF,
        "Erfc": ops.ERFC,
        "Exp": ops.EXP,
        "Floor": ops.FLOOR,
        "Log": ops.LOG,
        "LogicalNot": ops.LOGICAL_NOT,
        "Neg": ops.NEG,
        "Relu": ops.RELU,
        "Relu6": ops.RELU6,
        "Rint": ops.ROUND,
        "Rsqrt": ops.RSQRT,
        "Sigmoid": ops.LOGISTIC,
        "Sign": ops.SIGN,
        "Sin": ops.SIN,
        "Sqrt": ops.SQRT,
        "Square": ops.SQUARE,
        "Tanh": ops.TANH,
    },
)
register_one_to_one(
    2,
    {
        "Add": ops.ADD,
        "AddV2": ops.ADD,
        "Div": ops.DIV,
        "FloorMod": ops.FLOOR_MOD,
        "Greater": ops.GREATER,
        "GreaterEqual": ops.GREATER_EQUAL,
        "Less": ops.LESS,
        "LessEqual": ops.LESS_EQUAL,
        "LogicalAnd": ops.LOGICAL_AND,
        "LogicalOr": ops.LOGICAL_OR,
        "Maximum": ops.MAXIMUM,
        "Minimum": ops.MINIMUM,
        "Mul": ops.MUL,
        "Pow": ops.POW,
        "RealDiv": ops.DIV,
        "SquaredDifference": ops.SQUARED_DIFFERENCE,
        "Sub": ops.SUB,
    },
)


@importer("Round", any_rank=True)
def round_to_even(b: Builder, x: Node) -> Node:
    return b.emit(ops.ROUND, x) if x.dtype in FLOATS else x


@importer("Reciprocal", "Inv", any_rank=True)
def reciprocal(b: Builder, x: Node) -> Node:
    return b.div(1, x)


@importer("AddN", "AccumulateNV2", any_rank=True)
def add_n(b: Builder, first: Node, *rest: Node) -> Node:
    return functools.reduce(b.add, rest, first)


@importer("Equal", any_rank=True)
def equal(b: Builder, x: Node, y: Node, *, incompatible_shape_error: bool = True) -> Node:
    return b.emit(ops.EQUAL, x, y) if incompatible_shape_error or _can_broadcast(x, y) else b.const(False)


@importer("NotEqual", any_rank=True)
def not_equal(b: Builder, x: Node, y: Node, *, incompatible_shape_error: bool = True) -> Node:
    return b.emit(ops.NOT_EQUAL, x, y) if incompatible_shape_error or _can_broadcast(x, y) else b.const(True)


def _can_broadcast(x: Node, y: Node) -> bool:
    try:
        broadcast(x.shape, y.shape)
    except DiagnosticError:
        return False
    return True


@importer("ApproximateEqual", any_rank=True)
def approximate_equal(b: Builder, x: Node, y: Node, *, tolerance: float = 1e-5) -> Node:
    return b.binary(ops.LESS_EQUAL, b.emit(ops.ABS, b.sub(x, y)), tolerance)


@importer("IsNan", any_rank=True)
def is_nan(b: Builder, x: Node) -> Node:
    return b.emit(ops.NOT_EQUAL, x, x)


@importer("IsInf", any_rank=True)
def is_infinite(b: Builder, x: Node) -> Node:
    return b.binary(ops.EQUAL, b.emit(ops.ABS, x), math.inf)


@importer("IsFinite", any_rank=True)
def is_finite(b: Builder, x: Node) -> Node:
    return b.binary(ops.LESS, b.emit(ops.ABS, x), math.inf)


@importer("FloorDiv", any_rank=True)
def floor_div(b: Builder, x: Node, y: Node) -> Node:
    """LiteRT divides floats in double precision, where 1 // 0.1 is 9 and not 10.

    Division by a power of two is exact.
    """
    if x.dtype in FLOATS and math.frexp(y.scalar or 0)[0] != 0.5:
        return b.emit(ops.FLOOR, b.div(x, y))
    return b.emit(ops.FLOOR_DIV, x, y)


@importer("TruncateDiv", any_rank=True)
def truncate_div(b: Builder, x: Node, y: Node) -> Node:
    quotient = b.div(x, y)
    if x.dtype not in FLOATS:
        return quotient
    return b.select(b.binary(ops.LESS, quotient, 0), b.emit(ops.CEIL, quotient), b.emit(ops.FLOOR, quotient))


@importer("Mod", "TruncateMod", any_rank=True)
def truncate_mod(b: Builder, x: Node, y: Node) -> Node:
    """Return the remainder with the sign of `x`."""
    if x.dtype in FLOATS:
        return b.mul(b.emit(ops.SIGN, x), b.emit(ops.FLOOR_MOD, b.emit(ops.ABS, x), b.emit(ops.ABS, y)))
    return b.sub(x, b.mul(b.div(x, y), y))


@importer("LeakyRelu", any_rank=True)
def leaky_relu(b: Builder, x: Node, *, alpha: float = 0.2) -> Node:
    return b.emit(ops.LeakyRelu(alpha), x)


@importer("ClipByValue", any_rank=True)
def clip_by_value(b: Builder, x: Node, low: Node, high: Node) -> Node:
    return b.clamp(x, low, high)


@importer("Cast", any_rank=True)
def cast(b: Builder, x: Node, *, DstT: DType, Truncate: bool = False) -> Node:
    if Truncate and DstT in FLOATS and DstT.itemsize < x.dtype.itemsize:
        raise DiagnosticError(
            f"Truncate=True is not supported for a cast from {x.dtype} to {DstT}: LiteRT cannot cast by truncating bits"
        )
    return b.cast(x, DstT)


@importer("SelectV2", any_rank=True)
def select_v2(b: Builder, condition: Node, x: Node, y: Node) -> Node:
    return b.select(condition, x, y)


@importer("Select")
def select(b: Builder, condition: Node, x: Node, y: Node) -> Node:
    """A rank-1 `condition` selects along axis 0."""
    if condition.rank == 1:
        condition = b.expand_dims(condition, *range(1, x.rank))
    return b.select(condition, x, y)
