"""Sparse tensors, ragged tensors and gradients that are computed inside the model."""

import numpy as np
import tensorflow as tf

from tests.oracle import floats, integers
from tests.readers.tensorflow.importers.case_tables import case, cases, check_static_and_dynamic, i64

X = np.round(floats(3, 4, 5) / 2)
BINCOUNT_VALUES = integers(4, 6, high=4)


def make_sparse_model(function):
    def run_model(x):
        results = tf.nest.flatten(function(tf.sparse.from_dense(x), x), expand_composites=True)
        return [tf.convert_to_tensor(result) for result in results]

    return run_model


def make_gradient_model(function):
    def run_model(x):
        return tf.gradients(tf.reduce_sum(function(x) ** 2), x)

    return run_model


def make_ragged_tensor(values):
    return tf.RaggedTensor.from_row_splits(values, i64([0, 2, 2, 6]), validate=False)


@cases(
    reorder=case(make_sparse_model(lambda s, x: tf.sparse.transpose(s, [2, 0, 1])), X),
    concat=case(make_sparse_model(lambda s, x: tf.sparse.concat(-2, [s, s * 2.0, s])), X),
    slice=case(make_sparse_model(lambda s, x: [tf.sparse.slice(s, [1, 0, at], [9, 2, 3]) for at in (1, 7)]), X),
    sums=case(make_sparse_model(lambda s, x: [tf.sparse.reduce_sum(s, [0, -1], True), tf.sparse.reduce_sum(s)]), X),
    with_dense=case(make_sparse_model(lambda s, x: [tf.sparse.add(s, x), s * x[0], s / (abs(x[:, :1]) + 1)]), X),
    sparse_counts=case(make_sparse_model(lambda s, x: tf.math.bincount(s, maxlength=3, axis=-1)), BINCOUNT_VALUES),
    ragged_counts=case(
        lambda x: tf.math.bincount(make_ragged_tensor(x), axis=-1, binary_output=True), BINCOUNT_VALUES[0]
    ),
    ragged_to_sparse=case(
        lambda x: tf.nest.flatten(
            tf.RaggedTensor.from_row_lengths(make_ragged_tensor(x), i64([1, 0, 2])).to_sparse(), expand_composites=True
        ),
        BINCOUNT_VALUES[0],
    ),
    activation_gradients=case(
        make_gradient_model(lambda x: tf.nn.relu6(x * 5) + tf.nn.leaky_relu(x) + tf.nn.softsign(x)), X
    ),
    slice_gradients=case(
        make_gradient_model(lambda x: tf.concat([x, x * 2, x], 1)[1:, ::-2, None, 3]), floats(3, 4, 5)
    ),
)
def test_matches_tensorflow(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)
