import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats
from tests.readers.tensorflow.importers.case_tables import case, cases, f32, i64

raw = tf.raw_ops
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]


def generate_values(dtype, seed):
    """Return nonzero values. Integers span the range of `dtype`, and include small values."""
    random = np.random.default_rng(seed)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        array = random.integers(limits.min, limits.max, (4, 6), dtype)
        array[1:3] = random.integers(max(limits.min, -9), 9, (2, 6))
        return array + (array == 0)
    array = random.uniform(-3, 3, (4, 6))
    return array > 0 if dtype == "bool" else (array + 1j / array if dtype == "complex64" else array).astype(dtype)


def make_unary(name):
    return lambda x, y: getattr(raw, name)(**{"features" if "Relu" in name else "x": x})


def make_binary(name):
    return lambda x, y: getattr(raw, name)(x=x, y=y[0])


def make_reduction(name):
    return lambda x, y: getattr(raw, name)(input=x, axis=-1)


def make_segment_reduction(name):
    return lambda x, y: getattr(raw, f"UnsortedSegment{name}")(data=x, segment_ids=[2, -1, 2, 0], num_segments=4)[::2]


ONE_OPERAND_MOVES = [
    lambda x, y: [tf.transpose(x), tf.reverse(x, [1]), tf.broadcast_to(x, [2, 4, 6]), tf.tile(x, [2, 1])],
    lambda x, y: [*tf.unstack(x), *tf.split(x, 2, 1), *tf.split(x, [1, -1], 1), tf.slice(x, [1, 1], [2, -1]), x[::-1]],
    lambda x, y: [tf.gather(x, [2, 0], axis=1), tf.gather_nd(x, [[2, 0]]), tf.fill([2], x[0, 0])],
]
MOVES = [
    *ONE_OPERAND_MOVES,
    lambda x, y: [tf.concat([x, y], 1), tf.stack([x, y]), tf.where(np.arange(6) % 2 == 0, x, y)],
    lambda x, y: [tf.pad(x, [[1, 0], [1, 2]]), tf.pad(x, [[1, 0], [1, 2]], constant_values=y[0, 0])],
    lambda x, y: tf.pad(x, [[1, 0], [1, 2]], "REFLECT"),
    lambda x, y: tf.reverse_sequence(x, [1, 3, 6, 0], 1, 0),
    lambda x, y: tf.tensor_scatter_nd_update(x, [[2], [0]], y[:2]),
    lambda x, y: tf.one_hot([1, 5, 0], 3, x[0, 0], y[0, 0]),
]
ARITHMETIC = [
    *map(make_unary, ["Abs", "Neg", "Sign", "Square", "Invert"]),
    *map(
        make_binary, ["AddV2", "Sub", "Mul", "Maximum", "Minimum", "SquaredDifference", "Equal", "Less", "GreaterEqual"]
    ),
    *map(make_binary, ["BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift"]),
    *map(make_reduction, ["Sum", "Prod", "Max", "Min"]),
    *map(make_segment_reduction, ["Sum", "Prod", "Max", "Min"]),
    lambda x, y: [tf.argmax(x, 1), tf.argmin(x, 0)],
    lambda x, y: list(tf.math.top_k(x, 3)),
    lambda x, y: tf.cumsum(x, 1),
    lambda x, y: tf.matmul(x, y, transpose_b=True),
    lambda x, y: list(tf.unique(tf.tile(x[0], [2]))),
]
DIVISION = [
    *map(make_unary, ["Relu", "Relu6"]),
    *map(make_binary, ["Div", "FloorDiv", "FloorMod", "TruncateMod", "RightShift"]),
    make_reduction("Mean"),
    lambda x, y: x[1:3] ** 3,
]


def check_all(check, functions, dtype, **options):
    """One model of all the functions that TensorFlow has kernels for."""
    x, y = generate_values(dtype, 0), generate_values(dtype, 1)

    def has_kernel(function):
        try:
            function(tf.constant(x), tf.constant(y))
        except (tf.errors.OpError, TypeError):
            return False
        return True

    functions = list(filter(has_kernel, functions))
    assert functions
    tolerance = 4e-3 if dtype == "float16" else 1e-5
    return check(lambda x, y: [f(x, y) for f in functions], x, y, tolerance=tolerance, **options)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS, "complex64"])
def test_data_moves_in_every_dtype(check, dtype):
    check_all(check, MOVES, dtype)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_arithmetic_in_every_dtype(check, dtype):
    check_all(check, ARITHMETIC + DIVISION * (dtype != "uint64"), dtype, allow_float64_narrowing=True)


def test_strings_move(check):
    x = np.array([b"%d" % n**3 for n in range(24)], object).reshape(4, 6)
    check(lambda x: [f(x, x) for f in ONE_OPERAND_MOVES], x)


def test_int64_division_is_exact(check):
    random = np.random.default_rng(0)
    edges = [2**63 - 1, -(2**63) + 1, 2**53 + 1, 2**31, -(2**31), 2**24 + 1, 1, -1, 2, -2, 3, 7]
    numbers = i64([*edges, *(random.integers(-(2**63), 2**63 - 1, 120) >> random.integers(0, 60, 120))])
    divisors = numbers[numbers != 0]
    check(lambda x, y: [x // y, tf.truncatediv(x, y)], np.append(numbers, 0)[:, None], divisors)
    check(lambda x, y: [x // y, tf.truncatediv(x, y)], i64([[-(2**63)]]), divisors[divisors != -1])


def test_int64_is_narrowed_where_it_is_known_to_fit(check):
    result = check(lambda x: tf.argmax(x, 1) // 3, floats(4, 9))
    assert set(result.operators) == {"ARG_MAX", "CAST", "FLOOR_DIV"}


def test_int64_powers(check):
    check(tf.pow, i64([[-1], [1], [0]]), i64([0, 1, 2**40 + 1]))
    check(tf.pow, i64([[2], [-3]]), i64([0, 5, 39]))


def apply_dense_layers(x):
    weights = tf.constant(floats(4, 4), x.dtype)
    hidden = tf.reshape(tf.nn.relu(x @ weights + 1), [2, 3, 4])
    return tf.nn.softmax(tf.cast(tf.tanh(tf.cast(hidden, tf.float32)), x.dtype) * 2)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_floats_are_cast_only_at_the_interface(check, dtype):
    result = check(apply_dense_layers, floats(6, 4, dtype=dtype), tolerance=5e-3, allow_float64_narrowing=True)
    assert result.operators["CAST"] == 2
    assert "FULLY_CONNECTED" in result.operators and "ADD" not in result.operators
    assert any("float64" in warning for warning in result.warnings) == (dtype == "float64")


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_mixed_precision_needs_no_cast(check, dtype):
    result = check(lambda x: tf.cast(apply_dense_layers(tf.cast(x, dtype)), tf.float32), floats(6, 4), tolerance=3e-2)
    assert "CAST" not in result.operators


@cases(
    round_trip=case(lambda x: x - tf.cast(tf.cast(x, tf.half), tf.float32), floats(5)),
    through_a_move=case(lambda x: x - tf.cast(tf.reverse(tf.cast(x, tf.half), [0]), tf.float32)[::-1], floats(5)),
    before_a_discontinuity=case(lambda x: tf.floor(tf.cast(x, tf.half)), f32([2.9999, 1.5])),
)
def test_explicit_rounding_is_preserved(check, function, arrays, options):
    check(function, *arrays)


RANK_9_INPUT = floats(2, 1, 2, 3, 1, 2, 2, 2, 2)


@cases(
    unary=case(lambda x: [tf.exp(x), x * x, x + 1, tf.cast(x, tf.int32)], RANK_9_INPUT, shapes=[RANK_9_INPUT.shape]),
    broadcast=case(
        lambda x, y: [x * y, x > y],
        RANK_9_INPUT,
        floats(3, 1, 1, 1, 2, 2),
        shapes=[[None, *RANK_9_INPUT.shape[1:]], [3, 1, 1, 1, 2, 2]],
    ),
    transpose_runs=case(lambda x: tf.transpose(x, [5, 6, 7, 8, 2, 3, 4, 0, 1]), RANK_9_INPUT),
    transpose_all=case(tf.transpose, floats(*[2] * 8, 3)),
    pad=case(
        lambda x: [tf.pad(x, [[0, 1], [0, 0], [2, 0], [0, 0], [0, 0], [1, 1]], constant_values=v) for v in (0, 3)],
        RANK_9_INPUT[0, 0, 0],
    ),
    matmul=case(lambda x, y: [x @ y, x @ y[0, 0]], floats(2, 1, 3, 1, 2, 4), floats(1, 2, 4, 3)),
    moves=case(
        lambda x: [
            tf.concat([x, x], 3),
            tf.stack([x, x], 2),
            *tf.split(x, 2, -1),
            *tf.unstack(x, 3, 3),
            tf.gather(x, [1], axis=2),
            tf.gather(x, 0, axis=-1),
        ],
        RANK_9_INPUT,
    ),
    rows=case(lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x), x @ floats(2, 3)], RANK_9_INPUT),
    reductions=case(
        lambda x: [
            tf.reduce_sum(x, [2, 3]),
            tf.reduce_max(x, -1),
            tf.reduce_mean(x, [0, 8]),
            tf.cumsum(x, 3),
            tf.math.top_k(x, 1)[0],
        ],
        RANK_9_INPUT,
    ),
)
def test_high_ranks(check, function, arrays, options):
    check(function, *arrays)
    check(function, *arrays, shapes=options.get("shapes") or [[None, *x.shape[1:]] for x in arrays])


def test_ranks_follow_the_target_runtime(check):
    result = check(lambda x, y: x * y, floats(2, 3, 2, 3, 2), floats(3, 1, 3, 1), target_runtime="2.13")
    assert "BROADCAST_TO" in result.operators
