"""float64 is exact, or narrowed where that is harmless or permitted, or rejected."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from batchconv import lite
from tests.oracle import floats, integers, run_litert

TIMESTAMPS = 1.7e9 + floats(3, 4, low=0, high=60, dtype=np.float64)
SPECIAL = np.float64([0, -0.0, 1e-300, -1e-300, 1e300, -1e300, 1.7e9, 1.7e9 + 1e-6, -2.5, np.inf, -np.inf, np.nan])
FINITE = SPECIAL[2:-3]
ROUNDING = 5e-7


def widen(x):
    return tf.cast(x, tf.float64)


def collect_rows(x):
    def append_row(index, rows):
        return index + 1, rows.write(index, x[2 - index])

    return tf.while_loop(lambda index, _: index < 3, append_row, (0, tf.TensorArray(x.dtype, 3)))[1].stack()


def scale_in_loop(x):
    return tf.while_loop(lambda index, _: index < x.shape[0], lambda index, y: (index + 1, y * 0.3), (0, widen(x)))[1]


def move_data(x):
    return [
        tf.gather(x, [2, 0]),
        tf.gather_nd(x, [[1, 2]]),
        tf.concat([x, x[:1], np.float64([[0.1, 1e300, 1e-300, 4]])], 0),
        tf.stack(tf.unstack(x)[::-1], 1),
        *tf.split(tf.transpose(x), 2),
        tf.reshape(tf.reverse(x, [1]), [-1])[::2],
        tf.pad(x, [[1, 0], [0, 1]]),
        tf.pad(x, [[1, 0], [0, 1]], constant_values=np.float64(0.1)),
        tf.pad(x, [[1, 0], [0, 1]], "REFLECT"),
        tf.tile(x, [2, 1]),
        tf.fill([2], x[0, 0]),
        tf.where([True, False, True, True], x, np.float64(0.1)),
        tf.tensor_scatter_nd_update(x, [[0]], x[2:]),
        tf.scatter_nd([[3], [0], [1]], x, [5, 4]),
        tf.linalg.band_part(x, 0, -1),
        tf.linalg.diag(x[0]),
        tf.roll(x, 1, 1),
        tf.cond(x[0, 0] > x[0, 1], lambda: x[0], lambda: x[1]),
        collect_rows(x),
    ]


@pytest.mark.parametrize("shape", [(3, 4), (None, 4)])
def test_data_movement_is_exact(check, shape):
    def compute(x):
        return move_data(tf.ensure_shape(x, (3, 4)))

    assert not check(compute, TIMESTAMPS, shapes=[shape], tolerance=0).warnings


def test_comparisons_are_exact(check):
    def compute(x, y):
        return [x < y, x <= y, x > y, x >= y, x == y, x != y, tf.math.is_nan(x), tf.math.is_finite(x), x > 1.7e9]

    check(compute, SPECIAL[:, None], SPECIAL, tolerance=0)


def test_sign_operations_and_rounding_are_exact(check):
    def compute(x):
        return [-x, tf.abs(x), tf.floor(x), tf.math.ceil(x), tf.maximum(x, 1.7e9), tf.minimum(x, x[::-1])]

    check(compute, SPECIAL, tolerance=0)


def test_ordering_is_exact(check):
    def compute(x):
        extremes = [tf.reduce_max(x), tf.reduce_min(x), tf.argmax(x), tf.argmin(x), tf.reduce_max(x[:0])]
        clipped = [tf.nn.relu(x), tf.nn.relu6(x), tf.clip_by_value(x, -0.1, 1.7e9)]
        return [*extremes, *clipped, *tf.math.top_k(x, 3), *tf.unique(x), tf.sort(x), tf.where(x)]

    check(compute, FINITE, also=[(TIMESTAMPS.ravel()[:7],), (-TIMESTAMPS.ravel()[:7],)], tolerance=0)


def test_quotients_of_integers_are_rounded_exactly(check):
    def compute(x):
        rounded = [tf.floor(x / 7), tf.math.ceil(x / 32), tf.math.ceil(x / -3), tf.cast(x / 1000, tf.int32)]
        return [*rounded, tf.cast(widen(x) * 1.5, tf.int64), widen(x) - widen(x[::-1])]

    check(compute, np.int32([2**31 - 1, -(2**31), 1783610287, -1783610287, 64, -7, 0]), tolerance=0)


HARMLESS = {
    "scale": (lambda x: widen(x) * 0.1, floats(8)),
    "affine": (lambda x: tf.cast(widen(x) * 2 + 1, tf.float32), floats(8)),
    "difference": (lambda x: widen(x) - widen(x[::-1]), floats(8) + 1e6),
    "exponential": (lambda x: tf.cast(tf.exp(widen(x)), tf.float32), floats(8)),
    "ratio": (lambda x: x / x[::-1], integers(8, low=1, high=2**31 - 1)),
    "root": (lambda x: tf.sqrt(widen(tf.cast(x, tf.uint32))), integers(8, high=2**31 - 1)),
    "fraction": (lambda x: tf.reduce_mean(widen(x > 0)), floats(100)),
    "branch": (lambda x: tf.cond(x[0] > 0, lambda: widen(x) / 3, lambda: widen(x)), floats(8)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_arithmetic_is_narrowed(check, name):
    check(*HARMLESS[name], tolerance=ROUNDING)


LOSSY = {
    "cancellation": (lambda x: x[1:] - x[:-1], TIMESTAMPS, "SUB"),
    "range_of_input": (lambda x: x * 1e-30, TIMESTAMPS * 1e30, "MUL"),
    "inexact_constant": (lambda x: widen(x) - 0.1, floats(8), "SUB"),
    "rounded_operand": (lambda x: widen(x) / 3 - 1, floats(8), "SUB"),
    "rounded_reciprocal": (lambda x: 1 / widen(x) - 0.5, floats(8), "SUB"),
    "overflow": (lambda x: tf.sqrt(tf.square(widen(x))), floats(8), "SQRT"),
    "underflow": (lambda x: tf.math.log(tf.sigmoid(widen(x))), floats(8), "LOG"),
    "output_range": (lambda x: tf.exp(widen(x)), floats(8), "EXP"),
    "sum": (lambda x: tf.reduce_sum(widen(x)), floats(8), "SUM"),
    "comparison": (lambda x: widen(x) / 3 > 0.1, floats(8), "GREATER"),
    "int64_quotient": (lambda x: tf.floor(x / 1000), np.int64([1783610286000]), "FLOOR"),
    "int32_quotient": (lambda x: tf.cast(x / x[::-1], tf.int32), integers(8, low=1), "CAST"),
    "loop": (scale_in_loop, floats(8), "MUL"),
    "branch": (lambda x: tf.cond(x[0, 0] > 0, lambda: x + 1, lambda: x), TIMESTAMPS, "ADD"),
    "duplicate_indices": (lambda x: tf.scatter_nd([[0], [0], [1]], x, [2, 4]), TIMESTAMPS, "SCATTER_ND"),
    "complex": (lambda x: tf.math.real(tf.square(tf.complex(x, x[::-1]))), floats(4, dtype=np.float64), "SQUARE"),
}


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_arithmetic_is_rejected_unless_allowed(check, name, tmp_path):
    model, x, op = LOSSY[name]
    source, names, _ = check.export(model, [x])
    with pytest.raises(batchconv.ConversionError, match=f"float64 {op}, .* input 'x0'.* --allow-float64-narrowing"):
        batchconv.convert(source, tmp_path / "model.tflite", **names, verify=False)
    batchconv.convert(source, tmp_path / "model.tflite", **names, verify=False, allow_float64_narrowing=True)


def test_verification_accepts_allowed_narrowing(check, tmp_path):
    def compute_variance(x):
        y = widen(x) + 1e6
        return tf.reduce_mean(y * y) - tf.reduce_mean(y) ** 2

    source, names, _ = check.export(compute_variance, [floats(16)])
    result = batchconv.convert(source, tmp_path / "model.tflite", **names, allow_float64_narrowing=True)
    assert result.verification.status == "verified"


def test_data_movement_stays_exact_where_narrowing_is_allowed(check, tmp_path):
    source, names, _ = check.export(lambda x: tf.concat([x, x * 3], 0), [TIMESTAMPS])
    batchconv.convert(source, tmp_path / "model.tflite", **names, allow_float64_narrowing=True)
    np.testing.assert_array_equal(run_litert(tmp_path / "model.tflite", {"x0": TIMESTAMPS})["y0"][:3], TIMESTAMPS)


def test_float64_needs_runtime_2_13(check):
    with pytest.raises(batchconv.ConversionError, match=r"--target-runtime 2\.13"):
        check(tf.transpose, TIMESTAMPS, target_runtime="2.12")
    check(tf.transpose, TIMESTAMPS, target_runtime="2.13", tolerance=0)


@pytest.mark.parametrize("quantize", [None, "float16"])
def test_recorded_outputs_permit_narrowing(check, tmp_path, quantize):
    source, names, _ = check.export(lambda x: [x[1:] - x[:-1], x[0]], [TIMESTAMPS])

    def convert_with_recording(x, *outputs):
        arrays = {"y0": x[1:] - x[:-1], "y1": x[0]}
        recorded = {"x0": x} | {name: arrays[name] for name in outputs}
        return batchconv.convert(source, tmp_path / "model.tflite", **names, recorded=recorded, quantize=quantize)

    assert convert_with_recording(TIMESTAMPS - 1.7e9, "y0").verification.status == "verified"
    with pytest.raises(batchconv.ConversionError, match="'y0' differs from the recorded one"):
        convert_with_recording(TIMESTAMPS, "y0", "y1")
    with pytest.raises(batchconv.ConversionError, match="'y0' is not recorded"):
        convert_with_recording(TIMESTAMPS - 1.7e9, "y1")


class Clock(tf.Module):
    def __init__(self):
        self.time = tf.Variable(TIMESTAMPS)

    @tf.function(input_signature=[tf.TensorSpec((3, 4), tf.float64, "x")])
    def exchange(self, x):
        previous = self.time.read_value()
        self.time.assign(x)
        return {"y": previous}

    @tf.function(input_signature=[tf.TensorSpec((3, 4), tf.float64, "x")])
    def advance(self, x):
        previous = self.time.read_value()
        self.time.assign_add(x)
        return {"y": previous}


def test_variables_are_exact_and_recordings_do_not_cover_them(tmp_path):
    clock, output = Clock(), tmp_path / "model.tflite"
    tf.saved_model.save(clock, tmp_path / "clock", {"exchange": clock.exchange, "advance": clock.advance})
    batchconv.convert(tmp_path / "clock", output, signatures=["exchange"])
    np.testing.assert_array_equal(run_litert(output, {"x": -TIMESTAMPS}, "exchange")["y"], TIMESTAMPS)
    with pytest.raises(batchconv.ConversionError, match="stored in a variable"):
        recorded = {"x": TIMESTAMPS, "y": TIMESTAMPS}
        batchconv.convert(tmp_path / "clock", output, signatures=["advance"], recorded=recorded)


@pytest.mark.filterwarnings("ignore:LiteRT has few float64 kernels")
def test_tflite_converter_can_allow_narrowing(check):
    source, names, _ = check.export(lambda x: x + 1, [TIMESTAMPS])
    converter = lite.TFLiteConverter.from_frozen_graph(source, names["inputs"], names["outputs"])
    with pytest.raises(batchconv.ConversionError, match="allow-float64-narrowing"):
        converter.convert()
    converter.allow_float64_narrowing = True
    assert converter.convert()[4:8] == b"TFL3"
