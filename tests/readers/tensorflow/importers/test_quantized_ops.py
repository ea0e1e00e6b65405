import inspect

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats

raw = tf.raw_ops
MODES = ["MIN_COMBINED", "MIN_FIRST", "SCALED"]


def quantize_tensor(x):
    return raw.QuantizeV2(
        input=x, min_range=tf.reduce_min(x), max_range=tf.reduce_max(x), T=tf.quint8, mode="MIN_FIRST"
    )


def dequantize_tensor(x, low, high):
    return raw.Dequantize(input=x, min_range=low, max_range=high, mode="MIN_FIRST")


@pytest.mark.parametrize("mode", MODES)
def test_quantize_dequantize_round_trip(check, mode):
    def run_model(x):
        results = []
        for dtype in (tf.quint8, tf.qint8):
            for low, high, narrow in [(-1.3, 1.7, False), (0.4, 1.1, True)]:
                options = {"mode": mode, "narrow_range": narrow}
                q, low, high = raw.QuantizeV2(input=x, min_range=low, max_range=high, T=dtype, **options)
                results += [raw.Dequantize(input=q, min_range=low, max_range=high, **options), low, high]
        return results

    check(run_model, floats(4, 25))


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "SCALED"])
def test_a_range_for_each_channel(check, mode):
    def run_model(x):
        options = {"mode": mode, "axis": 1}
        q, low, high = raw.QuantizeV2(input=x, min_range=[-1.0, -2, 0], max_range=[1.5, 0.3, 2], T=tf.qint8, **options)
        return raw.Dequantize(input=q, min_range=low, max_range=high, **options), low, high

    check(run_model, floats(2, 3, 5))


def wrap_binary_op(op, **options):
    def apply(x, y):
        (p, *p_range), (q, *q_range) = quantize_tensor(x), quantize_tensor(y)
        names = inspect.signature(op).parameters
        return op(**dict(zip(names, (p, q, *p_range, *q_range))), **options)

    return apply


def wrap_unary_op(op, *names, **options):
    return lambda x, _: op(**dict(zip(names, quantize_tensor(x))), **options)


FEATURES, RANGED = ("features", "min_features", "max_features"), ("input", "min_input", "max_input")
WINDOW = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
IMAGE = (2, 5, 6, 3)


def concat(x, y):
    values, lows, highs = zip(quantize_tensor(x), quantize_tensor(y * 2))
    return raw.QuantizedConcat(concat_dim=3, values=values, input_mins=lows, input_maxes=highs)


CASES = {
    "conv": (wrap_binary_op(raw.QuantizedConv2D, strides=[1, 2, 2, 1], padding="SAME"), IMAGE, (3, 3, 3, 4)),
    "matmul": (wrap_binary_op(raw.QuantizedMatMul, transpose_b=True), (4, 30), (5, 30)),
    "mul": (wrap_binary_op(raw.QuantizedMul), IMAGE, (3,)),
    "add": (wrap_binary_op(raw.QuantizedAdd), IMAGE, (3,)),
    "bias": (wrap_binary_op(raw.QuantizedBiasAdd, out_type=tf.qint32), IMAGE, (3,)),
    "relu": (wrap_unary_op(raw.QuantizedRelu, *FEATURES), IMAGE, ()),
    "relu6": (lambda x, y: wrap_unary_op(raw.QuantizedRelu6, *FEATURES)(x * 5, y), IMAGE, ()),
    "max pool": (wrap_unary_op(raw.QuantizedMaxPool, *RANGED, **WINDOW), IMAGE, ()),
    "average pool": (wrap_unary_op(raw.QuantizedAvgPool, *RANGED, **WINDOW), IMAGE, ()),
    "reshape": (wrap_unary_op(raw.QuantizedReshape, "tensor", "input_min", "input_max", shape=[-1, 9]), IMAGE, ()),
    "resize": (wrap_unary_op(raw.QuantizedResizeBilinear, "images", "min", "max", size=[10, 4]), IMAGE, ()),
    "instance norm": (wrap_unary_op(raw.QuantizedInstanceNorm, "x", "x_min", "x_max"), IMAGE, ()),
    "concat": (concat, IMAGE, IMAGE),
}


@pytest.mark.parametrize("case", CASES)
def test_eight_bit_ops(check, case):
    """Some TensorFlow kernels round in fixed point, so a result may differ by one quantization step."""
    apply, *shapes = CASES[case]

    def run_model(x, y):
        q, low, high = apply(x, y)
        if q.dtype == tf.qint32:
            ranged = {"input": q, "input_min": low, "input_max": high}
            minimum, maximum = raw.RequantizationRange(**ranged)
            q, low, high = raw.Requantize(
                **ranged, requested_output_min=minimum, requested_output_max=maximum, out_type=tf.quint8
            )
        return dequantize_tensor(q, low, high), low, high

    exact = case in ("relu", "relu6", "max pool", "average pool", "reshape")
    arrays = [np.asarray(floats(*shape, low=-1.5, seed=seed)) for seed, shape in enumerate(shapes)]
    check(run_model, *arrays, tolerance=1e-5 if exact else 2.1 / 255)
