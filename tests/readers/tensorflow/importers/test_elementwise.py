import numpy as np
import pytest
import tensorflow as tf

import batchconv
from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import TensorType
from batchconv.ir.types import BOOL, C64, F32, I32
from batchconv.ops import elementwise as ops
from tests.oracle import RESOLVERS, floats, integers, run_litert
from tests.readers.tensorflow.importers.case_tables import case, cases, check_static_and_dynamic, f32, i32, i64

raw = tf.raw_ops
X, Y, ROW = floats(3, 4), floats(3, 4, seed=1), floats(4, seed=2)
POSITIVE = floats(3, 4, low=0.1, high=3)
HALVES = f32([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 2.4, -7.6])
SPECIAL_VALUES = f32([0, 1, -1, np.inf, -np.inf, np.nan])
SIGNED, DIVISORS = i32([[7], [-7], [6], [0]]), i32([2, -2, 3, -7])


def apply_unary_ops(names):
    return lambda x: [
        getattr(tf.math, name, None)(x) if hasattr(tf.math, name) else getattr(tf.nn, name)(x) for name in names.split()
    ]


def apply_binary_ops(names):
    return lambda x, y: [getattr(raw, name)(x=x, y=y) for name in names.split()]


@cases(
    unary=case(apply_unary_ops("abs negative sign square sin cos exp tanh sigmoid erf erfc softsign softplus"), X),
    activations=case(apply_unary_ops("relu relu6 elu selu leaky_relu"), X * 4),
    positive=case(apply_unary_ops("log sqrt rsqrt reciprocal"), POSITIVE),
    rounding=case(apply_unary_ops("floor ceil round rint"), HALVES),
    classes=case(apply_unary_ops("is_nan is_inf is_finite"), SPECIAL_VALUES),
    arithmetic=case(apply_binary_ops("Add AddV2 Sub Mul Div RealDiv Maximum Minimum SquaredDifference"), X, ROW),
    power=case(lambda x, y: [x**y, x**2, x**0.5], POSITIVE, ROW),
    comparisons=case(apply_binary_ops("Equal NotEqual Less LessEqual Greater GreaterEqual"), HALVES[:, None], HALVES),
    float_division=case(apply_binary_ops("FloorDiv FloorMod TruncateDiv TruncateMod Mod"), X * 5, ROW),
    integer_division=case(apply_binary_ops("Div FloorDiv FloorMod TruncateDiv TruncateMod Mod"), SIGNED, DIVISORS),
    guarded=case(apply_binary_ops("DivNoNan MulNoNan Xdivy Xlogy Xlog1py"), f32([[0], [2], [-3]]), f32([0.5, 4])),
    guarded_zeros=case(apply_binary_ops("DivNoNan Xdivy Xlogy Xlog1py"), f32([0, 0, 0]), f32([0, -1, -4])),
    division_by_zero=case(
        lambda x, y: [tf.math.is_finite(x / y), tf.math.is_inf(x / y)], f32([[1], [0], [-1]]), f32([0, 2])
    ),
    guarded_infinity=case(apply_binary_ops("MulNoNan"), SPECIAL_VALUES, np.zeros(6, np.float32)),
    logical=case(lambda x, y: [x & y, x | y, ~x, x ^ y], X > 0, ROW > 0),
    atan2_broadcasts=case(lambda y, x: [tf.atan2(y, x), tf.atan2(x, y), tf.atan2(y, 2.0)], X[:, :1], Y),
    gradients=case(
        lambda y, dy: [
            *(
                op(y=y, dy=dy)
                for op in (raw.SigmoidGrad, raw.TanhGrad, raw.SqrtGrad, raw.RsqrtGrad, raw.ReciprocalGrad)
            ),
            *(op(gradients=y, features=dy) for op in (raw.ReluGrad, raw.SoftplusGrad)),
        ],
        POSITIVE,
        Y,
    ),
    add_n=case(lambda x, y: tf.add_n([x, y, x]), X, Y),
    clip=case(lambda x, y: raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=0.5) + y, X, Y),
    approximate=case(lambda x, y: raw.ApproximateEqual(x=x, y=y, tolerance=1.0), X, Y),
    select_rows=case(lambda c, x, y: raw.Select(condition=c, x=x, y=y), np.array([True, False, True]), X, Y),
    select_broadcasts=case(lambda c, x: tf.where(c, x, 3.0), ROW > 0, X[:, :1]),
    casts=case(lambda x: [tf.cast(x, dtype) for dtype in (tf.int32, tf.int64, tf.int8, tf.bool, tf.half)], HALVES),
    bitcasts=case(
        lambda x: [tf.bitcast(x, dtype) for dtype in (tf.uint32, tf.int8, tf.int64)],
        integers(3, 2, high=2**31),
        shapes=[[None, 2]],
    ),
    shifts_clamp=case(apply_binary_ops("LeftShift RightShift"), i32([[-77], [77]]), i32([-1, 0, 3, 31, 40])),
    shifts_clamp_64=case(
        apply_binary_ops("LeftShift RightShift"), i64([[-(2**63)], [2**62 + 5]]), i64([-1, 3, 62, 63, 70])
    ),
    never_equal=case(
        lambda x, y: [x == y, raw.NotEqual(x=x, y=y, incompatible_shape_error=False)][1],
        X,
        ROW[:3],
        shapes=[[3, 4], [3]],
    ),
)
def test_elementwise(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


MAGNITUDES = np.logspace(-20, 37, 115)
BOTH_SIGNS = np.concatenate([-MAGNITUDES, [0], MAGNITUDES, np.linspace(-12, 12, 481), [-88.9, -80, 80, 88.9]])
UNIT = np.concatenate([BOTH_SIGNS[np.abs(BOTH_SIGNS) <= 1], 1 - np.logspace(-7, -1, 13), np.logspace(-7, -1, 13) - 1])


@pytest.mark.parametrize(
    ("name", "x", "absolute"),
    [
        ("log1p", BOTH_SIGNS[BOTH_SIGNS >= -1], 0),
        ("expm1", [*BOTH_SIGNS, np.inf, -np.inf], 0),
        ("softplus", [*BOTH_SIGNS, np.inf, -np.inf], 0),
        ("erf", BOTH_SIGNS, 0),
        ("erfc", [*BOTH_SIGNS, np.inf, -np.inf], 0),
        ("sinh", BOTH_SIGNS, 0),
        ("cosh", BOTH_SIGNS, 0),
        ("asinh", BOTH_SIGNS, 0),
        ("acosh", 1 + MAGNITUDES, 0),
        ("atan", [*BOTH_SIGNS, np.inf, -np.inf], 0),
        ("asin", UNIT, 0),
        ("acos", UNIT, 0),
        ("atanh", UNIT, 0),
        ("tan", UNIT * 1.5, 0),
        ("lgamma", [*MAGNITUDES[:-8], *np.linspace(-6.01, 6, 200), 0, -3, np.inf], 3e-6),
        ("digamma", [*MAGNITUDES, *np.linspace(-6.01, 6, 200)], 3e-6),
    ],
)
def test_functions_keep_their_relative_accuracy(check, name, x, absolute):
    function, x = getattr(tf.math, name), f32(x)
    source, names, _ = check.export(function, [x])
    batchconv.convert(source, output := source.with_suffix(".tflite"), **names)
    with np.errstate(over="ignore"):
        expected = function(x.astype(np.float64)).numpy().astype(np.float32)
    for resolver in RESOLVERS:
        actual = run_litert(output, {"x0": x}, resolver=resolver)["y0"]
        # Outside XNNPACK, arithmetic saturates at the float32 maximum.
        actual, expected = (np.clip(y, -1e38, 1e38) for y in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=absolute or 1e-36)


@pytest.mark.parametrize(
    ("op", "dtype"), [(ops.ADD, BOOL), (ops.BITWISE_XOR, F32), (ops.LOGICAL_OR, I32), (ops.LESS, C64)]
)
def test_rejects_unsupported_operand_dtypes(op, dtype):
    b = Builder()
    x = b.input(TensorType(dtype, (2,)))
    with pytest.raises(DiagnosticError, match="not defined"):
        b.emit(op, x, x)
