import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats, integers

raw = tf.raw_ops


def make_weights(x, *shape):
    return tf.cast(floats(*shape), x.dtype)


FLOAT_CASES = {
    "conv": lambda x: tf.nn.conv2d(x, make_weights(x, 3, 3, 3, 2), 2, "SAME"),
    "transposed": lambda x: tf.nn.conv2d_transpose(x, make_weights(x, 3, 3, 2, 3), [2, 8, 12, 2], 2),
    "3-D": lambda x: tf.nn.conv3d(x[None], make_weights(x, 2, 2, 2, 3, 2), [1] * 5, "SAME"),
    "pools": lambda x: (tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 1], [1, 1], [0, 0]]), tf.nn.avg_pool2d(x, 3, 1, "SAME")),
    "argmax": lambda x: tuple(tf.nn.max_pool_with_argmax(x, 2, 2, "SAME")),
    "dilation": lambda x: tf.nn.dilation2d(x, make_weights(x, 2, 2, 3), [1] * 4, "SAME", "NHWC", [1] * 4),
    "resizes": lambda x: [tf.image.resize(x, (5, 9), method) for method in ("nearest", "bilinear", "bicubic", "area")],
    "blocks": lambda x: (tf.nn.space_to_depth(x, 2), tf.space_to_batch(x, [2, 2], [[0, 0], [1, 1]])),
    "warp": lambda x: raw.ImageProjectiveTransformV2(
        images=x, transforms=[[1, 0.1, 0.3, 0, 1, 0.2, 0, 0]], output_shape=[4, 6], interpolation="BILINEAR"
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float64, 1e-5)])
@pytest.mark.parametrize("case", FLOAT_CASES)
def test_other_floats(check, case, dtype, tolerance):
    check(FLOAT_CASES[case], floats(2, 4, 6, 3, dtype=dtype), tolerance=tolerance, allow_float64_narrowing=True)


def test_transforms_in_double_precision(check):
    def run_model(x):
        spectrum = tf.signal.rfft(x)
        return spectrum, tf.signal.irfft(spectrum * spectrum)

    check(run_model, floats(2, 16, dtype=np.float64), allow_float64_narrowing=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64])
def test_integer_images(check, dtype):
    def run_model(x):
        return [
            tf.image.resize(x, (5, 9), "nearest"),
            tf.image.crop_and_resize(x, [[0.1, 0.2, 0.8, 0.9]], [1], (3, 3)),
            tf.image.extract_patches(x, [1, 3, 3, 1], [1, 2, 2, 1], [1] * 4, "SAME"),
            tf.nn.space_to_depth(x, 2),
            tf.space_to_batch(x, [2, 2], [[0, 0], [1, 1]]),
            *tf.nn.max_pool_with_argmax(x, 3, 2, "SAME"),
        ]

    check(run_model, integers(2, 4, 6, 3, high=255, dtype=dtype))


def test_integer_convolution(check):
    check(lambda x: tf.nn.conv2d(x, integers(3, 2, 3, 2), (2, 1), "SAME"), integers(2, 4, 6, 3, high=2**24))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_windows_as_large_as_the_image_or_larger(check, padding):
    def run_model(x):
        windows = [(4, 5), (4, 1), (1, 5)] + [(7, 9), (5, 2)] * (padding == "SAME")
        pairs = [(size, stride) for size in windows for stride in (1, 2, 6)]
        pools = [pool(x, *pair, padding) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d) for pair in pairs]
        return pools + [tf.nn.conv2d(x, floats(*size, 3, 2), stride, padding) for size, stride in pairs]

    check(run_model, floats(2, 4, 5, 3))


def test_one_file_resizes_images_of_many_sizes(check):
    def run_model(x):
        grids = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
        ops = (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
        return [op(images=x, size=size, **grid) for op in ops for grid in grids for size in [(82, 2), (1, 94)]]

    also = [[floats(1, n, 170 - n, 1)] for n in range(1, 170, 8)]
    check(run_model, floats(1, 41, 1, 1), shapes=[(1, None, None, 1)], also=also, tolerance=5e-5)


def test_complex_values_in_loops_and_branches(check):
    def run_model(x):
        start = tf.signal.rfft(x)
        _, z = tf.while_loop(lambda i, _: i < 3, lambda i, z: (i + 1, z * 0.5j + start), (0, start))
        return tf.cond(x[0, 0] > 0, lambda: z * z, lambda: -z), tf.map_fn(tf.signal.fft, z)

    check(run_model, floats(2, 8), also=[[-floats(2, 8)]])


@pytest.mark.parametrize("shape", [(), (2, 1, 2, 1, 2, 3)])
def test_complex_ranks(check, shape):
    check(lambda x, y: tf.exp(tf.complex(x, y)) * tf.complex(y, x), floats(*shape), floats(*shape, seed=1))
