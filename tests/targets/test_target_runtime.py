"""The oldest runtime of a file, and conversion for an old one. `benchmarks/old_runtime.py` tries real old runtimes."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from batchconv.readers.tflite import compute_min_runtime
from batchconv.targets.litert.releases import Release
from tests.oracle import floats, integers
from tests.readers.tflite.model_builder import TFLiteModelBuilder, read_metadata, write_conv_dense_model

WIDE, NARROW = floats(2, 3, 2, 3, 2, 3, 2), floats(2, 3, 2, 1, 2, 1, 2)
UNSIGNED = np.array([0, 7, 2**31, 2**32 - 2], np.uint32)
FILTER = floats(1, 1, 2, 4)
CASES = {
    "gelu": (tf.nn.gelu, [floats(9)], "2.9.0", "2.8"),
    "tanh gelu": (lambda x: tf.nn.gelu(x, True), [floats(9)], "2.9.0", "2.8"),
    "unit clamp": (lambda x: tf.clip_by_value(x, 0, 1), [floats(9)], "2.10.0", "2.9.1"),
    "sign": (tf.sign, [floats(9)], "2.11.0", "2.10"),
    "integer abs": (tf.abs, [integers(9, low=-5)], "2.12.0", "2.11"),
    "all": (lambda x: tf.reduce_all(x > -1, 1), [floats(9, 2)], "2.6.0", "2.5"),
    "int64 range": (lambda n: tf.range(n, 1, -1), [np.int64(5)], "2.14.0", "2.13"),
    "broadcast": (lambda x: tf.broadcast_to(x, [2, 4, 3]), [floats(4, 1)], "2.5.0", "2.4"),
    "groups": (lambda x: tf.nn.conv2d(x, FILTER, 1, "SAME"), [floats(1, 3, 3, 4)], "2.9.0", "2.8"),
    "product of rank 7": (tf.multiply, [WIDE, NARROW], "2.22.0", "2.13"),
    "comparison of rank 5": (lambda x: x > 0.5, [floats(2, 2, 2, 2, 2)], "2.22.0", "2.13"),
    "transpose of rank 7": (tf.transpose, [WIDE], "2.22.0", "2.13"),
    "slice of rank 7": (lambda x: x[:, 1:, :, :2, ::-1, 1, :1], [WIDE], "2.22.0", "2.13"),
    "box of rank 7": (lambda x: tf.slice(x, [0, 1, 0, 1, 1, 0, 0], [2, 1, 2, -1, 1, 2, 1]), [WIDE], "2.22.0", "2.13"),
    "uint32 select": (lambda c, x: tf.where(c > 0, x, x[::-1]), [floats(4), UNSIGNED], "2.14.0", "2.13"),
    "uint32 pack": (lambda x, y: tf.stack([x, y]), [UNSIGNED, UNSIGNED + 1], "2.14.0", "2.13"),
    "bool scatter": (lambda x: tf.scatter_nd([[2], [0]], x > 0, [3]), [floats(2)], "2.10.0", "2.9"),
    "sum of rank 5": (tf.add, [WIDE[0, 0], NARROW[0, 0]], "2.13.0", "2.12"),
}


@pytest.mark.parametrize(("function", "arrays", "default_release", "target"), CASES.values(), ids=CASES)
def test_lowers_for_the_target(check, function, arrays, default_release, target):
    result = check(function, *arrays, verify=False)
    assert result.min_runtime == compute_min_runtime(result.output) == default_release
    assert read_metadata(Path(result.output))["min_runtime_version"].rstrip(b"\0") == default_release.encode()
    lowered = check(function, *arrays, target_runtime=target)
    assert lowered.min_runtime == compute_min_runtime(lowered.output)
    assert Release.parse(lowered.min_runtime) <= Release.parse(target)


def test_per_channel_dense_raises_min_runtime(tmp_path):
    source, output = write_conv_dense_model(tmp_path / "m.tflite"), tmp_path / "out.tflite"
    options = {"quantize": "int8", "calibration": [{"image": floats(1, 6, 6, 3, seed=seed)} for seed in range(8)]}
    assert batchconv.convert(source, output, **options).min_runtime == compute_min_runtime(output) == "2.10.0"
    assert batchconv.convert(source, output, target_runtime="2.10", **options).min_runtime == "2.10.0"
    reconverted = batchconv.convert(output, tmp_path / "again.tflite", target_runtime="2.9")
    assert "a scale for each channel is not in runtime 2.9" in reconverted.warnings[0]
    assert reconverted.min_runtime == "1.14.0"
    assert batchconv.convert(source, output, target_runtime="2.9", **options).min_runtime == "1.14.0"


def test_rejects_op_without_lowering(tmp_path):
    s = TFLiteModelBuilder()
    source = s.save(
        tmp_path / "m.tflite", s.add_operator("MATRIX_DIAG", [s.add_input([2])], s.add_tensor([2, 2], name="square"))
    )
    with pytest.raises(batchconv.ConversionError, match=r"'square'.* is not in runtime 1\.13.*--target-runtime 1\.14"):
        batchconv.convert(source, tmp_path / "out.tflite", target_runtime="1.13")


@pytest.mark.parametrize("target", ["latest", "2", "2.x", "13.2", 2.10])
def test_rejects_invalid_release(tmp_path, target):
    s = TFLiteModelBuilder()
    source = s.save(tmp_path / "m.tflite", s.add_operator("SIN", [s.add_input([2])], s.add_tensor([2])))
    with pytest.raises(batchconv.ConversionError, match="option 'target_runtime'"):
        batchconv.convert(source, tmp_path / "out.tflite", target_runtime=target)


def test_blockwise_weights_need_a_recent_runtime(check, tmp_path):
    weights = floats(64, 64)
    source, names, _ = check.export(lambda x: x @ weights, [floats(2, 64)])
    options = {"quantize": "int4", "accuracy_guard": False, **names}
    result = batchconv.convert(source, tmp_path / "out.tflite", **options)
    assert result.min_runtime == compute_min_runtime(result.output) == "2.22.0"
    with pytest.raises(batchconv.ConversionError, match=r"blockwise int4 weights is not in runtime 2\.14"):
        batchconv.convert(source, tmp_path / "old.tflite", target_runtime="2.14", **options)
