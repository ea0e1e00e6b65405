import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats, integers

raw = tf.raw_ops
GRIDS = [(False, False), (True, False), (False, True)]
SIZES = [(1, 1), (3, 20), (14, 12), (7, 6), (21, 1), (2, 4)]
METHODS = ["bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]


@pytest.mark.parametrize("op", [raw.ResizeBilinear, raw.ResizeNearestNeighbor, raw.ResizeBicubic])
@pytest.mark.parametrize(("corners", "centres"), GRIDS)
def test_resize_grids(check, op, corners, centres):
    def run_model(*images):
        return [
            op(images=x, size=size, align_corners=corners, half_pixel_centers=centres) for x in images for size in SIZES
        ]

    check(run_model, floats(2, 7, 6, 3), floats(1, 1, 2, 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize(("corners", "centres"), GRIDS)
def test_integer_nearest_resize_matches_tensorflow(check, dtype, corners, centres):
    def run_model(x):
        options = {"align_corners": corners, "half_pixel_centers": centres}
        return [raw.ResizeNearestNeighbor(images=x, size=size, **options) for size in [(2, 1000), (5, 82), (6, 1398)]]

    check(run_model, integers(1, 3, 699, 1, high=2**30, dtype=dtype))


@pytest.mark.parametrize("corners", [False, True])
def test_area(check, corners):
    check(lambda x: [raw.ResizeArea(images=x, size=size, align_corners=corners) for size in SIZES], floats(2, 7, 6, 3))


@pytest.mark.parametrize("antialias", [False, True])
def test_every_method(check, antialias):
    def run_model(x):
        return [tf.image.resize(x, size, method, antialias=antialias) for method in METHODS for size in SIZES[:2]]

    check(run_model, integers(2, 11, 6, 3, high=255, dtype=np.uint8), shapes=[(None, 11, 6, 3)])


@pytest.mark.parametrize("method", ["bilinear", "nearest", "bicubic", "area", "lanczos3"])
def test_sizes_known_only_at_run_time(check, method):
    def run_model(x, size):
        size = tf.clip_by_value(size, 1, 20)
        return [tf.image.resize(x, size, method, antialias=antialias) for antialias in (False, True)]

    other = [floats(1, 4, 13, 3), np.int32([9, 1])]
    check(run_model, floats(2, 7, 6, 3), np.int32([3, 10]), shapes=[(None, None, None, 3), (2,)], also=[other])


@pytest.mark.parametrize("kernel", ["box", "triangle", "lanczos1", "keyscubic"])
def test_scale_and_translate(check, kernel):
    options = {"size": [8, 9], "scale": [0.5, 1.7], "translation": [2.0, -1.3], "kernel_type": kernel}
    check(lambda x: raw.ScaleAndTranslate(images=x, **options), floats(1, 9, 7, 2))


BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.3, 1, 1], [0.9, 0.8, 0.2, 0.1], [-0.3, 0.5, 0.5, 1.4], [0.5, 0.5, 0.5, 0.5]])


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crop_and_resize(check, method):
    """Use many sizes, because 1 ULP of a coordinate determines whether a crop's edge is inside the image."""

    def run_model(x, boxes, batch_indices):
        sizes = [(1, 1), (4, 7), (12, 14), (24, 8), (11, 22)]
        return [tf.image.crop_and_resize(x, boxes, batch_indices % 2, size, method, -3.0) for size in sizes]

    batch_indices = np.int32([0, 1, 1, 0, 1])
    also = [[floats(2, n, n + 3, 2), BOXES, batch_indices] for n in (1, 8, 14, 30)] + [
        [floats(2, 3, 3, 2), BOXES[:0], batch_indices[:0]]
    ]
    check(
        run_model, floats(2, 6, 9, 2), BOXES, batch_indices, shapes=[(2, None, None, 2), (None, 4), (None,)], also=also
    )
    check(run_model, floats(2, 14, 30, 2), BOXES, batch_indices)


@pytest.mark.parametrize("interpolation", ["NEAREST", "BILINEAR"])
@pytest.mark.parametrize("mode", ["CONSTANT", "REFLECT", "WRAP", "NEAREST"])
def test_projective_transform(check, interpolation, mode):
    def run_model(x, transforms):
        options = {"output_shape": [7, 9], "fill_value": 0.5, "interpolation": interpolation, "fill_mode": mode}
        shift = np.float32([[1, 0, -2.5, 0, 1, 1.5, 0, 0]])
        return [raw.ImageProjectiveTransformV3(images=x, transforms=t, **options) for t in (transforms, shift)]

    transforms = np.float32([[1.9, -2.3, -3.1, 0.7, 2.2, -9.4, 0.01, 0.02], [0.8, 0.1, 0.3, -0.2, 1.1, 0.4, -0.25, 0]])
    check(run_model, floats(2, 5, 6, 2), transforms, shapes=[(None, None, None, 2), (None, 8)], tolerance=1e-4)


def test_colours(check):
    def run_model(x):
        adjusted = [tf.image.adjust_hue(x, delta) for delta in (0.3, -0.8)]
        adjusted += [tf.image.adjust_saturation(x, factor) for factor in (0.4, 3)]
        return [tf.image.rgb_to_hsv(x), tf.image.hsv_to_rgb(x), tf.image.adjust_contrast(x, 1.7), *adjusted]

    x = floats(2, 4, 5, 3, low=0, high=1)
    check(run_model, x, also=[[np.round(x * 2) / 2]])  # greys, blacks and ties


def test_conditional_skips_network_for_empty_crop_batch(check):
    def run_model(x, boxes):
        def classify():
            crops = tf.image.crop_and_resize(x, boxes, tf.zeros(tf.shape(boxes)[:1], tf.int32), (6, 6))
            features = tf.nn.max_pool2d(tf.nn.conv2d(crops, floats(3, 3, 2, 4), 1, "VALID"), 2, 2, "VALID")
            return tf.reshape(features, [-1, 16])

        return tf.cond(tf.shape(boxes)[0] > 0, classify, lambda: tf.ones([1, 16]))

    x = floats(1, 9, 8, 2)
    check(run_model, x, BOXES, shapes=[x.shape, (None, 4)], also=[[x, BOXES[:0]]])
