import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats, integers
from tests.passes.layers import (
    CHANNELS,
    IMAGE,
    ROWS,
    TOKENS,
    apply_to_output,
    conv,
    dense,
    ones,
    parametrize_graphs,
    to_channels_first,
    to_channels_last,
)

FC = "FULLY_CONNECTED"
PLANES = CHANNELS.reshape(4, 1, 1)
transpose_matrix = tf.linalg.matrix_transpose


def wrap_channels_first(function):
    return lambda x: conv(to_channels_last(function(to_channels_first(conv(x)))))


def apply_squeeze_excite(x):
    gate = tf.reshape(tf.sigmoid(dense(tf.reduce_mean(x, (2, 3)))), (-1, 4, 1, 1))
    return x * gate


def apply_residual_blocks(x):
    for _ in range(3):
        x = tf.nn.relu(x + to_channels_first(conv(to_channels_last(x))))
    return x


TWO_CONVS = "CONV_2D CONV_2D "


@parametrize_graphs(
    batch_norm=(wrap_channels_first(lambda x: tf.nn.relu(x * PLANES + PLANES)), IMAGE, TWO_CONVS),
    swish=(wrap_channels_first(lambda x: x * tf.sigmoid(x)), (None, None, None, 4), TWO_CONVS + "LOGISTIC MUL"),
    gelu=(wrap_channels_first(tf.nn.gelu), IMAGE, TWO_CONVS + "GELU"),
    residual=(wrap_channels_first(apply_residual_blocks), IMAGE, TWO_CONVS + "CONV_2D ADD " * 3),
    squeeze_and_excite=(
        wrap_channels_first(apply_squeeze_excite),
        (None, 7, 6, 4),
        TWO_CONVS + f"MEAN {FC} LOGISTIC RESHAPE MUL",
    ),
    pad=(wrap_channels_first(lambda x: tf.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)])), IMAGE, TWO_CONVS + "PAD"),
    concat=(wrap_channels_first(lambda x: tf.concat([x, tf.tanh(x)], 1)), IMAGE, TWO_CONVS + "TANH CONCATENATION"),
    split=(wrap_channels_first(lambda x: tf.multiply(*tf.split(x, 2, 1))), IMAGE, TWO_CONVS + "SPLIT MUL"),
    slice=(wrap_channels_first(lambda x: x[:, 1:, :5, ::2]), IMAGE, TWO_CONVS + "STRIDED_SLICE"),
    index=(lambda x: to_channels_first(x)[:, :, 2], IMAGE, "STRIDED_SLICE TRANSPOSE"),
    arg_max=(lambda x: tf.argmax(to_channels_first(x), 1), IMAGE, "ARG_MAX"),
    unlike_orders=(lambda x: to_channels_first(x) + to_channels_last(x), (1, 3, 3, 3), "TRANSPOSE TRANSPOSE ADD"),
    also_an_output=(lambda x: apply_to_output(transpose_matrix(x), tf.tanh), TOKENS, "TRANSPOSE TANH"),
    matmul_flags=(
        lambda x: tf.matmul(transpose_matrix(x), transpose_matrix(tf.tanh(x))),
        (2, 4, 4),
        "TANH BATCH_MATMUL",
    ),
    batch_transposed=(lambda x: tf.matmul(x, tf.transpose(x, (1, 0, 2))), (3, 3, 3), "TRANSPOSE BATCH_MATMUL"),
    unit_axis_after=(lambda x: tf.reshape(tf.transpose(x, (2, 1, 0)), (1, 4, 3)), (3, 1, 4), "TRANSPOSE"),
    unit_axis_between=(lambda x: tf.transpose(transpose_matrix(x)[:, None], (0, 1, 3, 2)), TOKENS, "RESHAPE"),
    true_reshape_after=(lambda x: tf.reshape(transpose_matrix(x), ROWS), ROWS, "TRANSPOSE RESHAPE"),
)
def test_transposes(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


def apply_two_activations(x):
    return [tf.tanh(x), tf.nn.elu(x)]


@parametrize_graphs(
    around_unary=(lambda x: tf.reshape(tf.tanh(tf.reshape(x, [-1])), ROWS), ROWS, "TANH"),
    around_constant=(lambda x: tf.reshape(tf.reshape(x, (3, 2, 2)) * floats(3, 1, 1), ROWS), ROWS, "MUL"),
    across_axes=(lambda x: tf.reshape(tf.reshape(x, (4, 3)) * floats(3), ROWS), ROWS, "RESHAPE MUL RESHAPE"),
    no_broadcast=(lambda x: tf.atan2(tf.reshape(x, (1, 6)), floats(1, 6)), (1, 2, 3), "RESHAPE ATAN2"),
    kept_dims=(lambda x: tf.reduce_mean(x, (1, 2))[:, None, None], (None, 3, 3, 4), "MEAN"),
    other_dims=(lambda x: tf.reduce_mean(x, 1)[..., None], TOKENS, "MEAN RESHAPE"),
    reduction_of_one=(lambda x: tf.reduce_sum(x, 1), (3, 1, 4), "RESHAPE"),
    same_size=(lambda x: tf.image.resize(tf.image.resize(tf.tanh(x), (7, 6)), (7, 6), "nearest"), IMAGE, "TANH"),
    pads=(lambda x: tf.pad(tf.pad(x, [(1, 0), (0, 2)]), [(1, 1), (1, 0)]), ROWS, "PAD"),
    concats=(lambda x: tf.concat([tf.concat(apply_two_activations(x), 1), x], 1), ROWS, "TANH ELU CONCATENATION"),
    crossed=(lambda x: tf.concat([tf.concat([x, x], 0)] * 2, 1), ROWS, "CONCATENATION CONCATENATION"),
    even_split=(lambda x: tf.split(x, [2, -1], 1), ROWS, "SPLIT"),
    rejoined=(lambda x: tf.stack(tf.unstack(tf.concat(tf.split(tf.tanh(x), [1, 3], 1), 1))), ROWS, "TANH"),
    reordered=(lambda x: tf.concat(tf.split(x, 2, 1)[::-1], 1), ROWS, "SPLIT CONCATENATION"),
    restacked=(lambda x: tf.stack(tf.unstack(x), 1), (3, 3), "UNPACK PACK"),
    unstacked=(lambda x: tf.unstack(tf.stack(apply_two_activations(x), 1), axis=1)[1], ROWS, "ELU"),
    indexed=(lambda x: tf.stack(apply_two_activations(x))[-1], (None, 4), "ELU"),
    gathered=(lambda x: tf.gather(tf.stack(apply_two_activations(x), 2), 0, axis=2), ROWS, "TANH"),
    sliced=(lambda x: tf.concat(apply_two_activations(x), 1)[:, 4:], ROWS, "ELU"),
    split_again=(lambda x: tf.split(tf.concat(apply_two_activations(x), 0), 2)[1], ROWS, "ELU"),
    straddling=(lambda x: tf.concat(apply_two_activations(x), 1)[:, 2:6], ROWS, "TANH ELU CONCATENATION STRIDED_SLICE"),
    other_axis=(lambda x: tf.stack(apply_two_activations(x))[:, 1], (2, 2), "TANH ELU PACK STRIDED_SLICE"),
)
def test_reshapes_and_parts(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


def repeat_by_broadcast(x, layout, copies, shape):
    return tf.reshape(tf.reshape(x, layout) * copies, shape)


RESIZE, EXPANDED_SHAPE = "RESIZE_NEAREST_NEIGHBOR", (-1, 7, 1, 6, 1, 4)


@parametrize_graphs(
    by_ones=(
        lambda x: repeat_by_broadcast(x, EXPANDED_SHAPE, ones(1, 1, 2, 1, 41, 1), (-1, 14, 246, 4)),
        (None, 7, 6, 4),
        RESIZE,
    ),
    by_repeat=(lambda x: tf.repeat(tf.repeat(x, 3, 1), 2, 2), IMAGE, RESIZE),
    tiled=(
        lambda x: repeat_by_broadcast(x, (2, 1, 7, 6, 4), ones(1, 2, 1, 1, 1), (2, 14, 6, 4)),
        IMAGE,
        "RESHAPE MUL RESHAPE",
    ),
    broadcast=(lambda x: x * tf.broadcast_to(tf.reduce_max(x, 0), tf.shape(x)), (None, 4), "REDUCE_MAX MUL"),
    needed_broadcast=(lambda x: x + tf.broadcast_to(x, (2, 3, 4)), ROWS, "BROADCAST_TO ADD"),
    full_mask=(lambda x: tf.tanh(x) + (1 - tf.cast(tf.fill(tf.shape(x), 1), tf.float32)) * -1e4, (None, 4), "TANH"),
    full_condition=(lambda x: tf.where(tf.fill(tf.shape(x), False), x, tf.tanh(x)), (None, 4), "TANH"),
    large_mask=(lambda x: tf.tanh(x) * tf.cast(tf.fill(tf.shape(x), True), tf.float32), (200, 200), "TANH"),
    one_row=(lambda x: x + tf.gather(floats(2, 4), tf.fill(tf.shape(x)[:2], 1)), (None, None, 4), "ADD"),
)
def test_repetition(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


def test_layers_share_their_shape_arithmetic(check):
    def compute_outputs(x):
        for seed in range(4):
            x = dense(x, seed)
            batch, length, _ = tf.unstack(tf.shape(x))
            heads = tf.nn.softmax(tf.reshape(x, (batch, length, 2, 2)))
            x = tf.reshape(heads, (tf.shape(heads)[0], tf.shape(heads)[1], 4))
        return x

    operators = check(compute_outputs, floats(*TOKENS), shapes=[(None, None, 4)], also=[(floats(3, 1, 4),)]).operators
    assert operators == {"SHAPE": 1, "STRIDED_SLICE": 1, "CONCATENATION": 1, FC: 4, "RESHAPE": 8, "SOFTMAX": 4}


@pytest.mark.parametrize(("strategy", "gathers"), [("mod", 1), ("div", 2)])
@pytest.mark.parametrize("declared", [(4, 5), (None, 5)])
def test_partitioned_embeddings(check, strategy, gathers, declared):
    def lookup(ids):
        shards = [tf.constant(floats(rows, 3, seed=seed)) for seed, rows in enumerate((4, 3, 3))]
        return tf.compat.v1.nn.embedding_lookup(shards, ids, partition_strategy=strategy)

    one_shard = np.zeros((4, 5), np.int64)
    operators = check(lookup, integers(4, 5, dtype=np.int64), shapes=[declared], also=[(one_shard,)]).operators
    assert operators["GATHER"] == gathers
    assert "WHERE" not in operators


def test_a_long_chain_of_moves_converts(check):
    def apply_layout_ops(x):
        for _ in range(400):
            x = tf.negative(tf.reshape(transpose_matrix(x), ROWS))
        return x

    assert check(apply_layout_ops, floats(*ROWS), verify=False).operators["TRANSPOSE"] == 400
