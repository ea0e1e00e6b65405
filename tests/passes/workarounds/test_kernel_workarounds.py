"""Values and shapes for which LiteRT's kernels return different results than TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import floats, run_litert
from tests.readers.tensorflow.importers.case_tables import case, cases, check_static_and_dynamic, f32

raw = tf.raw_ops
X, MASK = floats(3, 4), floats(3, 4, seed=1) > 0
DOUBLES = X.astype(np.float64)
CORNERS = floats(12, 2, low=0, high=1)


def replace_infinities(x):
    return tf.where(tf.math.is_inf(x), 0.0, x)


def compute_segment_limits(x):
    largest = tf.math.unsorted_segment_max(x, [0, 0, 2], 4)
    return largest + 1, -largest, tf.reduce_min(largest, 1), tf.equal(largest, tf.float64.min)


@cases(
    floor_division=case(lambda x, y: [x // y, x // 0.1, x // 0.25], f32([[1], [0.5], [-3], [2]]), f32([0.1, -1e-4])),
    overflowing_powers=case(lambda x, y: [x**y, x**13, 31**y], np.int32([[-9], [2], [7]]), np.int32([0, 12, 31, 50])),
    narrow_powers=case(lambda x, y: [x**y, x**13], np.int16([[-9], [5], [0]]), np.int16([0, 12, 63, 32767])),
    root_of_zero=case(
        lambda x: [replace_infinities(y) for y in (tf.math.rsqrt(x), x**-0.5, 1 / tf.sqrt(x))], f32([0, 1, 4])
    ),
    masked_sigmoids=case(
        lambda x, keep: [
            tf.sigmoid(tf.where(keep, x, -np.inf)),
            tf.sigmoid(tf.transpose(x + tf.cast(keep, tf.float32) * tf.float32.min)),
        ],
        X,
        MASK,
    ),
    sigmoid_of_logit=case(lambda p: tf.sigmoid(tf.math.log(p) - tf.math.log(1 - p)), f32([0, 0.3, 1])),
    digamma_of_zero=case(lambda x: tf.math.digamma(x) < -1e30, f32([0, -0.0, 1])),
    one_logit_for_all_classes=case(
        lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y), X[:, :1], abs(X)
    ),
    empty_extremes=case(lambda x: [tf.reduce_max(x, 1), tf.reduce_min(x, 1)], np.zeros((2, 0), np.int8)),
    sparse_volume_patches=case(
        lambda x: tf.extract_volume_patches(x, [1, 1, 2, 1, 1], [1, 3, 4, 5, 1], "SAME"), floats(1, 6, 8, 9, 2)
    ),
    soft_suppression_of_negative_scores=case(
        lambda boxes, scores: tf.image.non_max_suppression_with_scores(boxes, scores, 12, soft_nms_sigma=0.2),
        np.concatenate([CORNERS, CORNERS + 1], 1),
        floats(12),
    ),
    soft_suppression_of_nothing=case(
        lambda boxes, scores: tf.image.non_max_suppression_with_scores(boxes, scores, 0, soft_nms_sigma=0.2),
        X,
        X[:, 0],
    ),
    one_element_of_unknown_rank=case(
        lambda x: tf.where(x > 0, x, 0.5), f32([[1]]), shapes=[None], also=[[f32(-1)], [X], [f32([2])]]
    ),
    long_range=case(lambda limit: tf.range(0.5, limit, 0.01), f32(700)),
    values_on_the_edges_of_bins=case(
        lambda x: tf.histogram_fixed_width(x, [0.0, 1.0], 100), f32(np.arange(-3, 120) / 100)
    ),
    gradient_of_root_of_zero=case(lambda y, dy: raw.SqrtGrad(y=y, dy=dy), f32([0, 2]), f32([0, 3])),
    wrapped_casts=case(lambda x: tf.cast(tf.cast(x, tf.uint32), tf.int64) // 3, np.int32([-1, 7])),
    area_of_one_column=case(lambda x: raw.ResizeArea(images=x, size=[3, 3], align_corners=True), floats(1, 4, 1, 2)),
    crops_to_the_edge=case(
        lambda x, boxes: tf.image.crop_and_resize(x, boxes, [0] * 200, [12, 7]),
        floats(1, 25, 16, 1),
        floats(200, 4, low=-0.5, high=1.5).clip(0, 1),
    ),
    float64_masks=case(
        lambda x, keep: [tf.nn.softmax(y := x + tf.cast(keep, tf.float64) * tf.float64.min), y, x < 1e300],
        DOUBLES,
        MASK,
        allow_float64_narrowing=True,
    ),
    float64_segments=case(compute_segment_limits, DOUBLES, allow_float64_narrowing=True),
)
def test_matches_tensorflow(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * 1e100, "beyond that range"),
        (lambda x: tf.math.log(abs(x) + 1e-300), "beyond that range"),
        (lambda x: tf.range(x[0, 0], x[0, 0] + 0.3, 0.1), "multiple of 1/8"),
    ],
)
def test_unrepresentable_float64_is_rejected(check, function, reason):
    with pytest.raises(batchconv.ConversionError, match=reason):
        check(function, DOUBLES, verify=False, allow_float64_narrowing=True)


def test_common_forms_stay_single_operators(check):
    result = check(lambda x: [tf.math.rsqrt(abs(x) + 1e-5), tf.sigmoid(x + 3), x // 2], X)
    assert result.operators == {"ABS": 1, "ADD": 2, "RSQRT": 1, "LOGISTIC": 1, "FLOOR_DIV": 1}


@pytest.mark.parametrize("small", [(1, 12), (12, 3), (7, 12)])
def test_an_image_smaller_than_its_windows_fails(check, small):
    def compute_outputs(x):
        y = tf.nn.conv2d(x, floats(3, 3, 2, 2), 1, "VALID")
        return y, tf.nn.max_pool2d(tf.nn.conv2d(y, floats(3, 3, 2, 2), 3, "SAME"), 3, 2, "VALID")

    result = check(compute_outputs, floats(1, 9, 9, 2), shapes=[[None, None, None, 2]], also=[[floats(2, 20, 11, 2)]])
    assert result.operators["GATHER"] == 2
    with pytest.raises(RuntimeError):
        run_litert(result.output, {"x0": floats(1, *small, 2)})


def apply_pooling(x):
    return tf.reduce_sum(tf.nn.avg_pool2d(x, 3, 1, "VALID"), [1, 2])


def apply_in_branch(x):
    return tf.cond(tf.reduce_max(x) > 0, lambda: apply_pooling(x), lambda: x[:, 0, 0])


def apply_in_loop(x, step=apply_pooling):
    return tf.while_loop(
        lambda i, _: i < tf.shape(x)[2], lambda i, y: (i + 4, step(x + tf.reduce_mean(y) / 99)), [0, x[:, 0, 0]]
    )[1]


@pytest.mark.parametrize("model", [apply_in_branch, apply_in_loop, lambda x: apply_in_loop(x, apply_in_branch)])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_small_image_fails_in_nested_graphs_too(check, model, quantize):
    image = floats(1, 9, 9, 2, low=0)
    lossy = {"quantize": quantize, "calibration": [{"x0": image}], "accuracy_guard": False, "tolerance": 0.1}
    result = check(model, image, shapes=[[1, None, None, 2]], **(lossy if quantize else {}))
    with pytest.raises(RuntimeError, match="out of bounds"):
        run_litert(result.output, {"x0": floats(1, 2, 12, 2)})


def test_a_small_image_may_take_the_other_branch(check):
    def compute_outputs(x):
        return tf.cond(tf.shape(x)[1] > 2, lambda: apply_pooling(x), lambda: x[:, 0, 0])

    check(compute_outputs, floats(1, 9, 9, 2), shapes=[[1, None, None, 2]], also=[[floats(1, 2, 12, 2)]])


def test_data_dependent_empty_batch(check):
    def compute_outputs(images, scores):
        x = tf.boolean_mask(images, scores > 0)
        y = tf.nn.avg_pool2d(tf.nn.relu(tf.nn.conv2d(x, floats(3, 3, 2, 4), 1, "SAME")), 2, 2, "VALID")
        return tf.nn.depth_to_space(tf.nn.depthwise_conv2d(tf.tanh(y), floats(2, 2, 4, 1), [1] * 4, "VALID"), 2)

    images = floats(3, 6, 6, 2)
    result = check(compute_outputs, images, f32([1, -1, 1]), also=[(images, f32([-1, -1, -1]))])
    assert result.operators["PAD"] == 2


def test_input_batch_is_not_padded(check):
    result = check(lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME"), floats(3, 6, 6, 2), shapes=[[None, 6, 6, 2]])
    assert result.operators == {"MAX_POOL_2D": 1}


def test_oversized_window_is_rejected(check):
    with pytest.raises(batchconv.ConversionError, match="the limit is 4096"):
        check(
            lambda x: tf.nn.dilation2d(x, tf.zeros([70, 70, 1]), [1] * 4, "SAME", "NHWC", [1] * 4), floats(1, 2, 2, 1)
        )
