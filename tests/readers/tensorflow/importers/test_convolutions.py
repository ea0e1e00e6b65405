import numpy as np
import pytest
import tensorflow as tf

from batchconv import ConversionError
from tests.oracle import floats, integers
from tests.readers.tensorflow.control_flow.support import capture_conversion_error, enter_tf1_graph, v1, write_graph

raw = tf.raw_ops
PADDINGS = ["SAME", "VALID"]


def to_channels_first(x):
    return tf.transpose(x, [0, x.shape.rank - 1, *range(1, x.shape.rank - 1)])


def to_channels_last(x):
    return tf.transpose(x, [0, *range(2, x.shape.rank), 1])


@pytest.mark.parametrize("padding", [*PADDINGS, [[0, 0], [1, 2], [0, 3], [0, 0]]])
@pytest.mark.parametrize(("strides", "dilations"), [(1, 1), ((2, 3), 1), (1, (2, 3))])
def test_conv_2d(check, padding, strides, dilations):
    def run_model(x):
        # 1 group, 2 groups, one group per channel
        filters = [floats(3, 2, 4, 5), floats(3, 2, 2, 6), floats(3, 2, 1, 8)]
        return [tf.nn.conv2d(x, w, strides, padding, dilations=dilations) for w in filters]

    check(run_model, floats(2, 7, 8, 4), shapes=[(None, None, None, 4)], also=[[floats(1, 10, 9, 4)]])


@pytest.mark.parametrize("padding", PADDINGS)
def test_depthwise(check, padding):
    def run_model(x, w):
        return [
            raw.DepthwiseConv2dNative(input=x, filter=filters, strides=[1, s, s, 1], padding=padding)
            for filters in (w, floats(3, 2, 3, 1))
            for s in (1, 2)
        ]

    check(run_model, floats(2, 7, 8, 3), floats(2, 3, 3, 2))


def test_unknown_channels(check):
    check(lambda x: tf.nn.conv2d(x, floats(3, 3, 4, 5), 1, "SAME"), floats(1, 5, 5, 4), shapes=[(1, 5, 5, None)])


@pytest.mark.parametrize("padding", PADDINGS)
def test_conv_3d(check, padding):
    def run_model(x):
        return [
            tf.nn.relu(tf.nn.conv3d(x, floats(*size, 2, 3), [1, *strides, 1], padding) + floats(3))
            for size, strides in [((2, 3, 1), (1, 2, 3)), ((1, 1, 1), (1, 1, 1)), ((1, 1, 1), (2, 2, 2))]
        ]

    check(run_model, floats(2, 5, 6, 7, 2), shapes=[(None, None, None, None, 2)], also=[[floats(1, 4, 5, 4, 2)]])


@pytest.mark.parametrize(("shape", "batch_dims"), [((2, 7, 4, 3), 1), ((2, 2, 6, 5, 3), 2), ((1, 4, 5, 4, 3), 1)])
def test_conv_of_any_rank(check, shape, batch_dims):
    axes = len(shape) - batch_dims - 1
    options = {"strides": [1, *[2] * axes, 1], "padding": "SAME", "batch_dims": batch_dims}
    check(lambda x: raw.Conv(input=x, filter=floats(*[3] * axes, 3, 4), **options), floats(*shape))


def compute_output_lengths(length, size, stride, padding):
    """Return the minimum and maximum output length of a transposed convolution."""
    min_length = (length - 1) * stride + (size if padding == "VALID" else 1)
    return {min_length, min_length + stride - 1}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("axes", [2, 3])
def test_transposed_geometry(check, padding, axes):
    def run_model(x):
        return [
            tf.nn.conv_transpose(x, floats(*[size] * axes, 2, 3), [2, *[length] * axes, 2], stride, padding)
            for size in (1, 2, 3, 4)
            for stride in (1, 2, 3)
            for length in compute_output_lengths(3, size, stride, padding)
        ]

    check(run_model, floats(2, *[3] * axes, 3))


@pytest.mark.parametrize("axes", [2, 3])
def test_transposed_with_unknown_sizes_bias_and_activation(check, axes):
    def run_model(x):
        shape = tf.concat([tf.shape(x)[:1], tf.shape(x)[1:-1] * 2, [4]], 0)
        return tf.nn.relu6(tf.nn.conv_transpose(x, floats(*[3] * axes, 4, 3), shape, 2) * floats(4) + floats(4, seed=1))

    check(run_model, floats(2, *[3] * axes, 3), shapes=[(*[None] * (axes + 1), 3)], also=[[floats(1, *[4] * axes, 3)]])


def test_transposed_with_explicit_padding_and_spatial_sizes(check):
    def run_model(x, w):
        margins = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
        return [
            raw.Conv2DBackpropInput(input_sizes=sizes, filter=w, out_backprop=x, strides=[1, 2, 2, 1], **margins)
            for sizes in ([1, 6, 9, 2], [7, 8])
        ]

    check(run_model, floats(1, 4, 4, 3), floats(3, 3, 2, 3))


def test_depthwise_transposed(check):
    options = {"input_sizes": [1, 8, 7, 3], "filter": floats(3, 3, 3, 2), "strides": [1, 2, 2, 1], "padding": "SAME"}
    check(lambda x: raw.DepthwiseConv2dNativeBackpropInput(out_backprop=x, **options), floats(1, 4, 4, 6))


def dilate_filters(filters, rate):
    dilated_filters = np.zeros([(n - 1) * rate + 1 for n in filters.shape[:-2]] + list(filters.shape[-2:]), np.float32)
    dilated_filters[(slice(None, None, rate),) * (filters.ndim - 2)] = filters
    return dilated_filters


W2, W3, UNIT_STRIDES_2D, UNIT_STRIDES_3D = floats(3, 2, 4, 4), floats(2, 3, 2, 4, 4), [1] * 4, [1] * 5
CHANNELS_FIRST = {"data_format": "NCHW"}

# Models that TensorFlow's CPU kernels reject, each with an equivalent reference that they support.
GPU_ONLY = {
    "conv": (
        lambda x: tf.nn.conv2d(x, W2, [1, 1, 2, 1], [[0, 0], [0, 0], [1, 0], [2, 1]], **CHANNELS_FIRST),
        lambda x: to_channels_first(
            tf.nn.conv2d(to_channels_last(x), W2, [1, 2, 1, 1], [[0, 0], [1, 0], [2, 1], [0, 0]])
        ),
    ),
    "transposed": (
        lambda x: tf.nn.conv2d_transpose(x, W2, [2, 4, 10, 6], [1, 1, 2, 1], **CHANNELS_FIRST),
        lambda x: to_channels_first(tf.nn.conv2d_transpose(to_channels_last(x), W2, [2, 10, 6, 4], [1, 2, 1, 1])),
    ),
    "dilated transposed": (
        lambda x: tf.nn.conv2d_transpose(x, W2, [2, 4, 5, 6], 1, dilations=2, **CHANNELS_FIRST),
        lambda x: to_channels_first(
            tf.nn.conv2d_transpose(to_channels_last(x), dilate_filters(W2, 2), [2, 5, 6, 4], 1)
        ),
    ),
    "grouped transposed": (
        lambda x: tf.nn.conv2d_transpose(x, W2, [2, 8, 5, 6], 1, **CHANNELS_FIRST),
        lambda x: tf.concat(
            [
                to_channels_first(tf.nn.conv2d_transpose(part, w, [2, 5, 6, 4], 1))
                for part, w in zip(tf.split(to_channels_last(x), 2, 3), np.split(W2, 2, 3))
            ],
            1,
        ),
    ),
    "dilated 3-D": (
        lambda x: tf.nn.conv3d(to_channels_last(x)[None], W3, UNIT_STRIDES_3D, "SAME", dilations=[1, 2, 2, 2, 1]),
        lambda x: tf.nn.conv3d(to_channels_last(x)[None], dilate_filters(W3, 2), UNIT_STRIDES_3D, "SAME"),
    ),
    "dilated 3-D transposed": (
        lambda x: tf.nn.conv3d_transpose(to_channels_last(x)[None], W3, [1, 2, 5, 6, 4], 1, dilations=2),
        lambda x: tf.nn.conv3d_transpose(to_channels_last(x)[None], dilate_filters(W3, 2), [1, 2, 5, 6, 4], 1),
    ),
    "grouped 3-D": (
        lambda x: tf.nn.conv3d(to_channels_last(x)[None], W3[..., :2, :], UNIT_STRIDES_3D, "SAME"),
        lambda x: tf.concat(
            [
                tf.nn.conv3d(part, w, UNIT_STRIDES_3D, "SAME")
                for part, w in zip(tf.split(to_channels_last(x)[None], 2, 4), np.split(W3[..., :2, :], 2, 4))
            ],
            4,
        ),
    ),
    "pool": (
        lambda x: tf.nn.avg_pool2d(x, [1, 1, 2, 3], [1, 1, 2, 1], "SAME", **CHANNELS_FIRST),
        lambda x: to_channels_first(tf.nn.avg_pool2d(to_channels_last(x), [1, 2, 3, 1], [1, 2, 1, 1], "SAME")),
    ),
    "depth to space": (
        lambda x: tf.nn.depth_to_space(x, 2, **CHANNELS_FIRST),
        lambda x: to_channels_first(tf.nn.depth_to_space(to_channels_last(x), 2)),
    ),
}


@pytest.mark.parametrize("case", GPU_ONLY)
def test_gpu_only_configurations(check_against, case):
    check_against(*GPU_ONLY[case], floats(2, 4, 5, 6))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("is_static", [True, False])
def test_pools(check, padding, axes, is_static):
    def run_model(x):
        geometries = [((3, 2, 2), (2, 1, 3)), ((1, 1, 1), (2, 2, 2)), ((1, 3, 3), (1, 1, 1)), ((4, 1, 1), (3, 1, 1))]
        pools = (tf.nn.max_pool, tf.nn.avg_pool)
        return [pool(x, size[:axes], step[:axes], padding) for pool in pools for size, step in geometries]

    dynamic_options = {"shapes": [(*[None] * (axes + 1), 3)], "also": [[floats(1, *(4, 7, 5)[:axes], 3)]]}
    check(run_model, floats(2, *(7, 6, 4)[:axes], 3), **({} if is_static else dynamic_options))


def test_max_pool_variants(check):
    def run_model(x, n):
        explicit = tf.nn.max_pool2d(x - 5, 3, 2, [[0, 0], [1, 2], [2, 0], [0, 0]])
        across = tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID")
        v2 = raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1, 1, 2, 1], padding="SAME")
        return (
            explicit,
            across,
            v2,
            tf.nn.max_pool2d(n, 3, 2, "SAME"),
            tf.nn.max_pool2d(tf.cast(n, tf.uint8), 2, 1, "SAME"),
        )

    check(run_model, floats(2, 5, 6, 4), integers(1, 5, 6, 2, low=-(2**30), high=2**30))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("is_static", [True, False])
def test_sliding_windows(check, padding, is_static):
    def run_model(x):
        ties = tf.round(x)
        return [
            tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 3, 1], [1, 1, 2, 1], padding),
            tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], padding),
            tf.extract_volume_patches(x[None], [1, 1, 2, 3, 1], [1, 1, 2, 2, 1], padding),
            tf.nn.dilation2d(x, floats(2, 3, 3), [1, 2, 1, 1], padding, "NHWC", [1, 2, 1, 1]),
            tf.nn.dilation2d(tf.cast(ties, tf.int32), -integers(3, 2, 3), [1, 1, 2, 1], padding, "NHWC", [1] * 4),
            tf.nn.erosion2d(x, floats(2, 2, 3), [1] * 4, padding, "NHWC", [1] * 4),
            *tf.nn.max_pool_with_argmax(ties, (3, 2), (2, 1), padding),
            *tf.nn.max_pool_with_argmax(ties, 2, 2, padding, include_batch_in_index=True),
        ]

    dynamic_options = {"shapes": [(None, None, None, 3)], "also": [[floats(1, 7, 5, 3)]]}
    check(run_model, floats(2, 6, 8, 3), **({} if is_static else dynamic_options))


@pytest.mark.parametrize(
    ("shape", "block"),
    [((2, 5, 3), [2]), ((2, 5), [2]), ((2, 5, 3, 2), [2, 3]), ((1, 3, 2, 2), [2]), ((2, 5, 3, 1, 2, 2), [2, 3, 2])],
)
def test_batch_blocks(check, shape, block):
    def run_model(x):
        margins = [[1, length - 2 + (length == 3) * 1] for length in block]
        moved = tf.space_to_batch(x, block, margins)
        return moved, tf.batch_to_space(moved * 2, block, [[0, 1]] * len(block))

    check(run_model, floats(*shape), shapes=[(None, *shape[1:])])


def test_depth_blocks(check):
    check(
        lambda x, n: (tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(n, 2)), floats(2, 4, 6, 3), integers(1, 2, 3, 8)
    )


def test_rejects_invalid_transposed_output_shape(check):
    def run_model(x):
        sizes = tf.identity(tf.constant([1, 20, 20, 4]) + 0)
        return raw.Conv2DBackpropInput(
            input_sizes=sizes, filter=W2, out_backprop=x, strides=UNIT_STRIDES_2D, padding="SAME"
        )

    with pytest.raises(ConversionError, match=r"output shape \[1, 20, 20, 4\]"):
        check(run_model, floats(1, 4, 4, 4))


@pytest.mark.parametrize("attribute", ["strides", "dilations"])
def test_rejects_stride_or_dilation_beyond_32_bits(tmp_path, attribute):
    with enter_tf1_graph() as graph:
        tf.nn.conv2d(v1.placeholder(tf.float32, [1, 4, 4, 1]), floats(1, 1, 1, 1), 1, "SAME", name="y")
    definition = graph.as_graph_def()
    definition.node[-1].attr[attribute].list.i[2] = 2**40
    assert "must fit 32 bits" in str(capture_conversion_error(write_graph(definition, tmp_path)))
