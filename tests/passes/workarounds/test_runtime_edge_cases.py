"""Large angles, invalid divisors, empty contractions, and branches that are not taken."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import RESOLVERS, floats, run_litert
from tests.readers.tensorflow.importers.case_tables import (
    case,
    cases,
    check_static_and_dynamic,
    f32,
    i32,
    make_dynamic_shapes,
)

ANGLES = f32([[5, -4e5, 3e6], [2e8, 1.6606043e9, -3e38]])


def assert_fails_at_run_time(result, *arrays):
    for resolver in RESOLVERS:
        with pytest.raises(RuntimeError, match=r"Division by 0|data\[i\]"):
            run_litert(result.output, {f"x{i}": x for i, x in enumerate(arrays)}, resolver=resolver)


@pytest.mark.parametrize("shape", [[2, 3], [None, 3], [None, None], None])
@pytest.mark.parametrize("target_runtime", [None, "2.13"])
def test_large_angles(check, shape, target_runtime):
    check(lambda x: [tf.sin(x), tf.cos(x / 2), tf.tan(x)], ANGLES, shapes=[shape], target_runtime=target_runtime)


def test_large_angles_keep_the_rounding_of_the_source(check):
    check(lambda x: [tf.sin(x / 86400 * (2 * np.pi)), tf.cos(x * 0.1 + 0.7)], floats(64, low=1.6e9, high=1.7e9))


def test_large_angles_from_integers(check):
    check(lambda x: tf.sin(tf.cast(x, tf.float32) * 0.25), i32([7, 1660604300]))


@cases(
    tanh=case(lambda x: tf.sin(tf.tanh(x) * 30 + 1), floats(2, 3)),
    clamp=case(lambda x: tf.sin(tf.clip_by_value(x, -9, 9)), floats(2, 3)),
    modulo=case(lambda x: tf.cos(x % 7), floats(2, 3)),
    pixels=case(lambda x: tf.sin(tf.cast(x, tf.float32) / 255), np.uint8([0, 255])),
    positions=case(lambda x: tf.sin(tf.cast(tf.range(tf.shape(x)[0]), tf.float32) / 3), floats(5), shapes=[[None]]),
)
def test_small_angles_keep_xnnpack(check, function, arrays, options):
    assert not any("use_builtin_trigonometry" in entry.did for entry in check(function, *arrays, **options).passes)


@pytest.mark.parametrize("singular", [[[1, 2], [2, 4]], [[0, 0], [0, 0]], [[0.7, 0.3], [0.7, 0.3]], [[np.nan] * 2] * 2])
@pytest.mark.parametrize("function", [tf.linalg.inv, lambda x: tf.linalg.solve(x, x[..., :1] + 1, adjoint=True)])
def test_singular_matrix_fails(check, function, singular):
    batch = f32([np.eye(2), singular])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        function(batch)
    assert_fails_at_run_time(check(function, floats(2, 2, 2), shapes=[[None, 2, 2]]), batch)


def test_constant_singular_matrix_is_rejected(check):
    with pytest.raises(batchconv.ConversionError, match="not invertible"):
        check(lambda x: x @ tf.linalg.inv(tf.ones([2, 2])), floats(2, 2))


def test_singular_matrix_has_determinant_zero(check):
    check(tf.linalg.det, f32([[[1, 2], [2, 4]], [[1, 2], [3, 4]]]))


def test_cholesky_of_indefinite_matrix_is_nan(check):
    # TensorFlow leaves the upper triangle of such a matrix uninitialized.
    check(lambda x: tf.linalg.cholesky(x)[:, :, 0], f32([[[1, 2], [2, 1]], [[1, 2], [2, 4]], [[2, 1], [1, 2]]]))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.uint8, np.uint32])
@pytest.mark.parametrize("function", [tf.math.floordiv, tf.math.floormod, tf.truncatediv])
def test_integer_division_by_zero_fails(check, function, dtype):
    x = np.array([7, 0, 100], dtype)
    result = check(function, x, np.array([2, 3, 7], dtype))
    assert result.verification.status == "verified"
    assert_fails_at_run_time(result, x, np.array([2, 0, 7], dtype))


def test_negative_integer_exponent_fails(check):
    assert_fails_at_run_time(check(tf.pow, i32([2, 3]), i32([5, 0])), i32([2, 3]), i32([5, -1]))


@cases(
    matmul=case(tf.matmul, floats(2, 0), floats(0, 4)),
    transposed=case(lambda x, y: tf.matmul(x, y, True, True), floats(3, 0, 2), floats(3, 4, 0)),
    einsum=case(lambda x, y: tf.einsum("aij,jib->ab", x, y), floats(2, 3, 0), floats(0, 3, 4)),
    tensordot=case(lambda x, y: tf.tensordot(x, y, 1), floats(2, 3, 0), floats(0, 4)),
    integers=case(tf.matmul, np.zeros((2, 0), np.int32), np.zeros((0, 4), np.int32)),
    dense=case(lambda x: tf.nn.relu(x @ floats(0, 4) + floats(4)), floats(2, 0)),
    selected_rows=case(
        lambda x: tf.matmul(rows := tf.boolean_mask(x, x[:, 0] > 5), rows, transpose_a=True),
        floats(4, 3),
        also=[[floats(4, 3) + 6]],
        shapes=[[4, 3]],
    ),
    transposed_convolution=case(
        lambda x: tf.nn.conv2d_transpose(x, floats(1, 1, 2, 0), [1, 2, 2, 2], 1, "SAME") + floats(2), floats(1, 2, 2, 0)
    ),
)
def test_empty_contraction(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


def test_padded_contraction_is_exact(check):
    arrays = floats(2, 3), floats(3, 4)
    check(tf.matmul, *arrays, shapes=make_dynamic_shapes(*arrays), also=[(floats(2, 0), floats(0, 4))])


def test_attention_is_not_padded(check):
    def compute_attention(queries, keys):
        return tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True)) @ keys

    assert (
        "PAD" not in check(compute_attention, floats(2, 3, 4), floats(2, 5, 4), shapes=[[None, None, 4]] * 2).operators
    )


BRANCHES = {
    "reshape": lambda x: tf.reshape(x, [2, 6]),
    "reshape_with_wildcard": lambda x: tf.reshape(x, [-1, 4]),
    "broadcast": lambda x: x + floats(4, 3),
    "concatenation": lambda x: tf.concat([x, floats(4, 2)], 1),
    "matmul": lambda x: tf.matmul(x, floats(4, 2), transpose_a=True),
    "split": lambda x: tf.split(x, 2)[1],
    "unstack": lambda x: tf.unstack(x, 4)[3],
    "convolution": lambda x: tf.nn.conv1d(x[None], floats(4, 3, 2), 1, "VALID"),
}


@pytest.mark.parametrize("branch", BRANCHES.values(), ids=BRANCHES)
def test_untaken_branch_is_not_prepared(check, branch):
    def compute_outputs(x, flag):
        return tf.cond(flag, lambda: tf.reduce_max(branch(x), -1)[..., None] * [1.0, 2.0], lambda: tf.reduce_sum(x))

    def flatten(x, flag):
        return tf.reshape(compute_outputs(x, flag), [-1])

    check(flatten, floats(4, 3), True, shapes=[[None, 3], []], also=[(floats(3, 3), False)])


def test_unconstrained_branches_are_not_deferred(check):
    def compute_outputs(x, flag):
        return tf.cond(flag, lambda: tf.tanh(x @ floats(3, 3)), lambda: x * 2)

    assert "RESHAPE" not in check(compute_outputs, floats(4, 3), True, shapes=[[None, 3], []]).operators
