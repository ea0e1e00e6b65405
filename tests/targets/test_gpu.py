"""`target="gpu"`: the lowerings equal TensorFlow, and the accelerator runs all of their operators correctly."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import floats
from tests.target_runtimes import run_on_target


def compute_in_high_ranks(x):
    x = tf.reshape(x, (2, 3, 2, 2, 5))
    outputs = [
        x * x[:, :1, :, :1] + floats(3, 1, 2, 1),
        tf.transpose(x, (4, 2, 0, 3, 1)),
        tf.concat([x, -x[:, :, :, 1:]], 3),
        tf.stack([x, -x], 2),
        tf.unstack(x, axis=1)[2],
        *tf.split(x, [2, 3], 4),
        tf.reduce_mean(x, (0, 2, 3)),
        tf.nn.softmax(x),
        tf.pad(x, [(1, 0), (0, 0), (0, 2), (0, 0), (1, 1)]),
        tf.tile(x, (1, 2, 1, 1, 2)),
        x[1, ::-2, :, 1:, 1::2],
    ]
    return [tf.reshape(y, (1, -1)) for y in outputs]


def index_tensors(x):
    return [
        x[1, :, -1],
        x[:, ::-1, 4:0:-3],
        tf.gather(x, [[4, 0], [1, 1]], axis=2),
        tf.gather(floats(5, 3), tf.argmax(x, 2)),
        tf.pad(x, [(0, 1), (2, 1), (0, 0)], "SYMMETRIC"),
        tf.broadcast_to(x[:1], (3, 12, 5)),
    ]


def compute_with_scalars(x):
    return [x / tf.reduce_max(x), x + x[1, 2, 3], x[0, 1, 2]]


def use_missing_kernels(x):
    return [
        tf.argmin(x, 1, tf.int32),
        tf.nn.log_softmax(x),
        tf.matmul(floats(4, 12), x),
        tf.matmul(x, x[:1], transpose_b=True),
        tf.quantization.fake_quant_with_min_max_args(x, -1, 2),
        tf.sin(x * 3),
    ]


def use_incorrect_kernels(x):
    return [
        tf.argmax(x[..., :3], 2, tf.int32),
        *tf.math.top_k(x[0], 2),
        tf.nn.softmax(x[0, 0]),
        tf.cumsum(x, 1, exclusive=True),
        tf.cumsum(x, 2, exclusive=True, reverse=True),
        tf.pad(x, [(0, 0), (1, 2), (0, 1)], constant_values=2),
        tf.pad(x[0], [(1, 0), (1, 2)]),
        tf.matmul(x[0], x[1], transpose_b=True) + floats(12),
    ]


@pytest.mark.parametrize(
    "function", [compute_in_high_ranks, index_tensors, compute_with_scalars, use_missing_kernels, use_incorrect_kernels]
)
def test_lowered_operators_are_delegated(check, function):
    report = check(function, floats(2, 12, 5), target="gpu").target
    assert report.cpu_operators == []
    if report.runtime is None:
        pytest.skip(report.note)
    assert report.error < 1e-5


@pytest.mark.parametrize("verify", [False, True], ids=["predicted", "measured"])
def test_an_operator_without_a_kernel_falls_back(check, verify):
    indices = np.array([[0, 1], [2, 0]], np.int32)
    report = check(lambda x, i: tf.gather_nd(tf.tanh(x), i), floats(3, 4), indices, target="gpu", verify=verify).target
    assert [each.operator for each in report.cpu_operators] == ["GATHER_ND"]


def test_a_data_dependent_shape_is_rejected_without_the_runtime(check):
    with pytest.raises(batchconv.ConversionError, match="WHERE's result depends on values"):
        check(lambda x: tf.where(x > 0), floats(3, 4), target="gpu", verify=False)


def test_a_hash_table_is_rejected_without_the_runtime(check):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([2, 1])), 0)
    module = tf.Module()
    module.table = table
    module.serve = tf.function(lambda x: {"y": tf.gather(floats(3, 4), table.lookup(x))})
    source, output = check.directory / "table", check.directory / "table.tflite"
    tf.saved_model.save(module, str(source), module.serve.get_concrete_function(tf.TensorSpec([2], tf.string, "x")))
    with pytest.raises(batchconv.ConversionError, match="hash table"):
        batchconv.convert(source, output, target="gpu", verify=False)


def use_incorrect_kernel(x, index):
    return [*use_incorrect_kernels(x), tf.nn.selu(x), tf.nn.leaky_relu(x, -0.5)][index]


@pytest.mark.parametrize("index", range(11))
def test_default_files_are_correct_on_the_accelerator(check, index):
    x = floats(2, 12, 5)
    result = check(lambda x: use_incorrect_kernel(x, index), x)
    (outputs,) = run_on_target("gpu", result.output, {"x0": x}).outputs
    np.testing.assert_allclose(outputs["y0"], use_incorrect_kernel(tf.constant(x), index), atol=1e-4)
