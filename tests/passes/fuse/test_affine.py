import numpy as np
import tensorflow as tf

from tests.oracle import floats
from tests.passes.layers import (
    CHANNELS,
    IMAGE,
    ROWS,
    TOKENS,
    apply_to_output,
    conv,
    dense,
    depthwise,
    parametrize_graphs,
)

FC = "FULLY_CONNECTED"


def apply_transposed_conv(x):
    return tf.nn.conv2d_transpose(x, floats(3, 3, 4, 4), [2, 14, 12, 4], 2)


def compute_scores(x):
    queries, keys = (tf.transpose(tf.reshape(dense(x, seed), (2, 5, 2, 2)), (0, 2, 1, 3)) for seed in (1, 2))
    return tf.matmul(queries, keys, transpose_b=True)


@parametrize_graphs(
    scale_and_shift=(lambda x: tf.nn.relu(conv(x) * CHANNELS - CHANNELS), IMAGE, "CONV_2D"),
    depthwise=(lambda x: depthwise(x) / CHANNELS + 1, IMAGE, "DEPTHWISE_CONV_2D"),
    transposed=(lambda x: apply_transposed_conv(x) * CHANNELS + CHANNELS, IMAGE, "TRANSPOSE_CONV"),
    subtracted_from=(lambda x: CHANNELS - dense(x), ROWS, FC),
    negated=(lambda x: -dense(x), ROWS, FC),
    lazy_constant=(lambda x: tf.matmul(x, floats(4, 5000)) * floats(5000) + 1, ROWS, FC),
    through_reshape=(lambda x: tf.reshape(dense(x), (3, 2, 2)) + floats(2, 2), ROWS, f"{FC} RESHAPE"),
    attention_scale=(lambda x: compute_scores(x) / 8, TOKENS, f"{FC} RESHAPE TRANSPOSE " * 2 + "BATCH_MATMUL"),
    divided_into=(lambda x: 1 / (dense(x) + 100), ROWS, f"{FC} DIV"),
    by_row=(lambda x: dense(x) * floats(3, 1), ROWS, f"{FC} MUL"),
    by_row_of_a_square=(lambda x: dense(x) + floats(4, 1), (4, 4), f"{FC} ADD"),
    adds_an_axis=(lambda x: dense(x) + floats(1, 1, 4), ROWS, f"{FC} ADD"),
    after_activation=(lambda x: tf.nn.relu(dense(x)) * -CHANNELS, ROWS, f"{FC} MUL"),
    also_an_output=(lambda x: apply_to_output(dense(x), lambda y: y * CHANNELS), ROWS, f"{FC} MUL"),
    rounding_trick=(lambda x: dense(x) + 1.5 * 2**23 - 1.5 * 2**23, ROWS, f"{FC} ADD SUB"),
)
def test_folding_into_preceding_layer(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


@parametrize_graphs(
    scale=(lambda x: conv(x / 255), IMAGE, "CONV_2D"),
    scales=(lambda x: depthwise(x * CHANNELS), IMAGE, "DEPTHWISE_CONV_2D"),
    shift=(lambda x: conv(x * 2 - CHANNELS, "VALID"), IMAGE, "CONV_2D"),
    depthwise_shift=(lambda x: depthwise(x + CHANNELS, "VALID"), IMAGE, "DEPTHWISE_CONV_2D"),
    dense_shift=(lambda x: dense(x + CHANNELS), TOKENS, FC),
    shift_before_padding=(lambda x: conv(x + CHANNELS), IMAGE, "ADD CONV_2D"),
    large_shift=(lambda x: dense(x - 1000), ROWS, f"SUB {FC}"),
    unlike_scales=(lambda x: dense(x * np.float32([1, 1, 1, 100])), ROWS, f"MUL {FC}"),
    scale_that_broadcasts=(lambda x: dense(x * CHANNELS), (3, 1), f"MUL {FC}"),
)
def test_folding_into_following_layer(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


BATCH, TRANSPOSED_CONV = "SHAPE STRIDED_SLICE", "CONCATENATION TRANSPOSE_CONV"


def upsample(x, size, padding="SAME", extra=0):
    batch, height, width, _ = tf.unstack(tf.shape(x))
    shape = [batch, height * 2 + extra, width * 2 + extra, 4]
    return tf.nn.conv2d_transpose(x, floats(size, size, 4, x.shape[3] or 4), shape, 2, padding)


def pad_image(x, *sides):
    return tf.pad(x, [(0, 0), sides, sides, (0, 0)])


@parametrize_graphs(
    same_padding=(lambda x: conv(pad_image(x, 1, 1), "VALID"), (1, None, None, 4), "CONV_2D"),
    strided_padding=(lambda x: conv(pad_image(x, 0, 1), "VALID", 2), (1, 6, 6, 4), "CONV_2D"),
    other_padding=(lambda x: conv(pad_image(x, 1, 1), "VALID", 2), (1, 6, 6, 4), "PAD CONV_2D"),
    stride_and_unknown_size=(lambda x: conv(pad_image(x, 1, 1), "VALID", 2), (1, None, None, 4), "PAD CONV_2D"),
    one_channel=(lambda x: tf.nn.relu(conv(x) + CHANNELS), (2, 5, 5, 1), "DEPTHWISE_CONV_2D"),
    groups_of_one=(lambda x: tf.nn.conv2d(x, floats(3, 2, 1, 8), 1, "SAME"), IMAGE, "DEPTHWISE_CONV_2D"),
    tensordot=(lambda x: tf.tensordot(x, floats(4, 3), 1) + 1, (None, None, 4), FC),
    batch_of_one_matrix=(lambda x: tf.matmul(x, floats(1, 4, 3)), TOKENS, FC),
    flattened=(lambda x: dense(tf.reshape(x, (-1, 4))), TOKENS, FC),
    many_axes=(lambda x: dense(tf.reshape(x, (-1, 4))), (2, 1, 2, 1, 2, 2, 4), f"RESHAPE {FC}"),
    overlapping_windows=(
        lambda x: upsample(upsample(x, 3), 3),
        (None, 2, 3, 4),
        f"{BATCH} {TRANSPOSED_CONV} {TRANSPOSED_CONV}",
    ),
    larger_result=(lambda x: upsample(x, 2, "VALID", 1), (None, 2, 3, 4), f"{BATCH} {TRANSPOSED_CONV}"),
    merged_heads=(lambda x: tf.reshape(dense(tf.reshape(x, (-1, 8))), (-1, 5, 4)), (None, 5, 2, 4), f"RESHAPE {FC}"),
)
def test_layer_canonicalization(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


def apply_in_blocks(x, layer, block=(2, 2), other_block=None, crop=0):
    paddings, crops = tf.required_space_to_batch_paddings(tf.shape(x)[1:3], block, [(2, 2), (2, 2)])
    return tf.batch_to_space(layer(tf.space_to_batch(x, block, paddings)), other_block or block, crops + crop)


def apply_conv_batch_norm(x):
    return tf.nn.relu(conv(x, "VALID") * CHANNELS + CHANNELS)


def apply_dilated_conv1d(x):
    def apply_layer(y, _, padding):
        return tf.nn.conv1d(y, floats(3, 4, 4), 1, padding) * CHANNELS

    return tf.nn.with_space_to_batch(x, [3], "SAME", apply_layer, filter_shape=[3, 4, 4])


def test_windows_that_tile_need_no_shape(check):
    def apply_upsampling(x):
        y = tf.nn.conv2d_transpose(x, floats(2, 3, 4, 5), [tf.shape(x)[0], 6, 6, 4], [2, 3])
        return tf.nn.relu(y * CHANNELS + CHANNELS)

    result = check(apply_upsampling, floats(2, 3, 2, 5), shapes=[(None, 3, 2, 5)], also=[(floats(0, 3, 2, 5),)])
    assert result.operators == {"CONV_2D": 1, "RESHAPE": 2, "TRANSPOSE": 1}


BLOCKS = "SPACE_TO_BATCH_ND CONV_2D BATCH_TO_SPACE_ND"


@parametrize_graphs(
    batch_norm=(lambda x: apply_in_blocks(x, apply_conv_batch_norm), IMAGE, "CONV_2D"),
    unknown_batch=(lambda x: apply_in_blocks(x, apply_conv_batch_norm), (None, 7, 6, 4), "CONV_2D"),
    unknown_size=(lambda x: apply_in_blocks(x, apply_conv_batch_norm), (None, None, None, 4), "CONV_2D"),
    depthwise=(lambda x: depthwise(x, dilations=[2, 3]), (1, None, None, 4), "DEPTHWISE_CONV_2D"),
    own_padding=(lambda x: apply_in_blocks(x, conv), IMAGE, "PAD CONV_2D"),
    line=(apply_dilated_conv1d, (None, 8, 4), "RESHAPE CONV_2D RESHAPE"),
    unknown_line=(apply_dilated_conv1d, (None, None, 4), "EXPAND_DIMS CONV_2D SQUEEZE"),
    other_block=(lambda x: apply_in_blocks(x, apply_conv_batch_norm, (1, 2), (2, 1)), (1, 6, 6, 4), BLOCKS),
    crops_the_image=(lambda x: apply_in_blocks(x, apply_conv_batch_norm, crop=3), (1, 8, 8, 4), BLOCKS),
    strided=(lambda x: apply_in_blocks(x, lambda y: conv(y, "VALID", 2)), IMAGE, BLOCKS),
)
def test_dilated_convolutions(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)
