import itertools

import pytest
import tensorflow as tf
from tensorflow.python.framework import test_util

from tests.oracle import floats

raw = tf.raw_ops
FLAGS = list(itertools.product([False, True], repeat=2))
SCALE, OFFSET, MEAN, VARIANCE = floats(3), floats(3, seed=1), floats(3, seed=2), floats(3, low=0.1)

CASES = {
    "matmul": (lambda x, y: [tf.matmul(x, y, *flags) for flags in FLAGS], (3, 3), (3, 3)),
    "matmul by weights": (lambda x: [tf.matmul(x, floats(4, 4), *flags) for flags in FLAGS], (4, 4)),
    "weights by matmul": (lambda x: [tf.matmul(floats(4, 4), x, *flags) for flags in FLAGS], (4, 4)),
    "sparse hints": (lambda x, y: tf.matmul(x, y, transpose_b=True, a_is_sparse=True), (2, 3), (4, 3)),
    "batches": (lambda x, y: [tf.matmul(x, y, adjoint_a=p, adjoint_b=q) for p, q in FLAGS], (2, 1, 3, 3), (4, 3, 3)),
    "batch by weights": (lambda x: tf.matmul(x, floats(3, 5)), (2, 4, 3)),
    "bias": (lambda x: tf.nn.bias_add(x, OFFSET), (2, 4, 3)),
    "bias, channels first": (lambda x: tf.nn.bias_add(x, OFFSET, "NCHW"), (2, 3, 4, 5)),
    "bias, channels first of three axes": (lambda x: tf.nn.bias_add(x, OFFSET, "NCW"), (2, 3, 3)),
    "softmax": (lambda x: [tf.nn.softmax(x * 50), tf.nn.softmax(x, 1)], (2, 3, 4)),
    "log softmax": (lambda x: [tf.nn.log_softmax(x * 50), tf.nn.log_softmax(x, 0)], (2, 3, 4)),
    "response normalization": (
        lambda x: [tf.nn.lrn(x), tf.nn.lrn(x, 1, 2.0, 0.3, 0.75), tf.nn.lrn(x, 0)],
        (2, 2, 3, 7),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_layers(check, case):
    run_model, *shapes = CASES[case]
    check(run_model, *(floats(*shape, seed=seed) for seed, shape in enumerate(shapes)))


@pytest.mark.parametrize(
    ("layout", "shape"), [("NHWC", (2, 4, 5, 3)), ("NCHW", (2, 3, 4, 5)), ("NDHWC", (2, 2, 3, 2, 3))]
)
@pytest.mark.parametrize(("training", "factor"), [(False, 1.0), (True, 1.0), (True, 0.25)])
def test_batch_norm(check, layout, shape, training, factor):
    def run_model(x):
        options = {"epsilon": 0.01, "data_format": layout, "is_training": training, "exponential_avg_factor": factor}
        return raw.FusedBatchNormV3(x=x, scale=SCALE, offset=OFFSET, mean=MEAN, variance=VARIANCE, **options)[:3]

    check(run_model, floats(*shape), shapes=[(None, *shape[1:])], also=[[floats(3, *shape[1:])]])


@pytest.mark.parametrize("scaled", [False, True])
def test_global_batch_norm(check_against, scaled):
    def run_model(x):
        test_util.set_producer_version(tf.compat.v1.get_default_graph(), 8)  # the op was removed in GraphDef version 9
        options = {"variance_epsilon": 0.01, "scale_after_normalization": scaled}
        return raw.BatchNormWithGlobalNormalization(t=x, m=MEAN, v=VARIANCE, beta=OFFSET, gamma=SCALE, **options)

    def run_reference(x):
        return tf.nn.batch_norm_with_global_normalization(x, MEAN, VARIANCE, OFFSET, SCALE, 0.01, scaled)

    check_against(run_model, run_reference, floats(2, 4, 5, 3))
