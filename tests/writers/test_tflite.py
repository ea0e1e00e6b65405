"""The written file, read with the schema's own classes and run in LiteRT."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import batchconv
from batchconv.builder import Builder
from batchconv.diagnostics import Origin
from batchconv.ir import Graph, Model, SymbolicDim, TensorType
from batchconv.ir.types import F32, I32, STRING
from batchconv.ops.elementwise import LeakyRelu
from batchconv.ops.linear import LocalResponseNormalization
from batchconv.readers.tflite import compute_min_runtime
from batchconv.writers import tflite
from batchconv.writers.buffers import Buffers
from gpu_kernels import Device
from tests.oracle import run_litert
from tests.readers.tflite.model_builder import (
    assert_round_trip,
    generate_floats,
    parse_model,
    read_op_versions,
    run_model,
    write_conv_dense_model,
)

LARGE = generate_floats(160, 128)  # enough to be streamed


def write_sum_model(path, *constants):
    """Write and run a model that adds each of `constants` to a separate input."""
    b = Builder()
    inputs = {f"x{i}": b.input(TensorType(F32, value.shape)) for i, value in enumerate(constants)}
    outputs = {f"y{i}": b.add(x, b.const(value)) for i, (x, value) in enumerate(zip(inputs.values(), constants))}
    written = tflite.write_tflite(Model({"main": Graph(inputs, outputs)}), path, Device("cpu"))
    for actual, expected in zip(run_model(path, *map(np.zeros_like, constants)), constants):
        np.testing.assert_array_equal(actual, expected)
    return written


def get_inline_buffer_sizes(path):
    return sorted(buffer.data.size for buffer in parse_model(path).buffers if buffer.data is not None)


def test_buffers_are_aligned(tmp_path):
    write_sum_model(
        path := tmp_path / "m.tflite",
        generate_floats(3),
        generate_floats(7, 3),
        LARGE.T,
        generate_floats(1),
        LARGE[:, 1:],
    )
    model = schema.Model.GetRootAs(content := np.fromfile(path, np.uint8))
    starts = [model.Buffers(i).DataAsNumpy().ctypes.data - content.ctypes.data for i in range(1, model.BuffersLength())]
    assert [start % 16 for start in starts] == [0] * 6
    assert model.Buffers(0).DataLength() == 0


def test_equal_buffers_are_stored_once(tmp_path):
    perturbed = LARGE.copy()
    perturbed[-1, -1] += 1
    write_sum_model(
        path := tmp_path / "m.tflite",
        LARGE,
        LARGE.copy(),
        perturbed,
        generate_floats(9),
        generate_floats(9),
        generate_floats(9).reshape(3, 3),
    )
    assert get_inline_buffer_sizes(path) == [16, 36, LARGE.nbytes, LARGE.nbytes]  # the first holds the minimum runtime


def test_offset_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(tflite, "INLINE_LIMIT", LARGE.nbytes)
    written = write_sum_model(path := tmp_path / "m.tflite", LARGE, generate_floats(3))
    assert get_inline_buffer_sizes(path) == []
    assert all(buffer.offset % 16 == 0 and buffer.offset > 1 for buffer in parse_model(path).buffers[1:])
    assert str(written.min_runtime) == compute_min_runtime(path) == "2.14.0"
    assert_round_trip(path, LARGE, generate_floats(3))
    with pytest.raises(batchconv.ConversionError, match=r"needs runtime 2\.14"):
        batchconv.convert(path, tmp_path / "old.tflite", target_runtime="2.13")


def test_output_is_deterministic(tmp_path):
    source, outputs = (
        write_conv_dense_model(tmp_path / "m.tflite"),
        [tmp_path / "a.tflite", tmp_path / "b" / "c.tflite"],
    )
    for output, verify in zip(outputs, (True, False)):
        batchconv.convert(source, output, verify=verify)
    assert outputs[0].read_bytes() == outputs[1].read_bytes()


def test_a_code_gets_the_highest_version_that_its_operators_need(check):
    check(
        lambda x, y: [x + x, y + y, tf.broadcast_to(x, [2, 3]), tf.sin(x)],
        generate_floats(3),
        np.arange(3),
        verify=False,
    )
    output = check.directory / "model0.tflite"
    assert read_op_versions(output) == {"ADD": 4, "BROADCAST_TO": 2, "SIN": 1, "RESHAPE": 1}
    codes = parse_model(output).operatorCodes
    assert [code.deprecatedBuiltinCode for code in codes] == [min(code.builtinCode, 127) for code in codes]


def test_signatures_and_unknown_dimensions(tmp_path):
    b, graphs = Builder(), {}
    for key, factor in (("triple", 3.0), ("double", 2.0)):
        x = b.input(TensorType(F32, (SymbolicDim.create(), 2)))
        graphs[key] = Graph({"x": x}, {"z": b.mul(x, factor), "a": b.add(x, 1.0)}, input_tensor_names={"x": "feed:0"})
    tflite.write_tflite(Model(graphs), path := tmp_path / "m.tflite", Device("cpu"))
    interpreter, x = Interpreter(str(path)), generate_floats(5, 2)
    (details,) = interpreter.get_input_details()
    assert (details["name"], details["shape"].tolist(), details["shape_signature"].tolist()) == (
        "feed:0",
        [1, 2],
        [-1, 2],
    )
    assert [details["name"] for details in interpreter.get_output_details()] == ["z", "a"]
    np.testing.assert_array_equal(run_model(path, x)[0], x * 3)
    np.testing.assert_array_equal(run_litert(path, {"x": x}, "double")["z"], x * 2)


def test_strings(tmp_path):
    b, words = Builder(), [b"", b"caf\xc3\xa9", b"a\0b", b"x" * 300]
    indices = b.input(TensorType(I32, (4,)))
    graph = Graph({"i": indices}, {"word": b.gather(b.const(np.array(words, STRING)), indices)})
    tflite.write_tflite(Model({"main": graph}), path := tmp_path / "m.tflite", Device("cpu"))
    batchconv.convert(path, reconverted_path := tmp_path / "again.tflite")
    for file in (path, reconverted_path):
        assert run_model(file, np.array([3, 2, 1, 0], np.int32))[0].tolist() == words[::-1]


@pytest.mark.parametrize("op", [LeakyRelu(1e300), LocalResponseNormalization(2**31, 1.0, 1.0, 0.5)])
def test_out_of_range_attribute_is_rejected(tmp_path, op):
    b = Builder()
    x = b.input(TensorType(F32, (1, 2, 2, 3)))
    b.origin = Origin("culprit", "Op")
    with pytest.raises(batchconv.ConversionError, match="'culprit': an attribute is out of range"):
        tflite.write_tflite(Model({"main": Graph({"x": x}, {"y": b.emit(op, x)})}), tmp_path / "m", Device("cpu"))


def test_failure_preserves_existing_output(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    source, output = write_conv_dense_model(tmp_path / "m.tflite"), tmp_path / "out.tflite"
    output.write_bytes(b"earlier")
    monkeypatch.setattr(Buffers, "write", raise_disk_full)
    with pytest.raises(batchconv.ConversionError, match=r"out\.tflite': No space left"):
        batchconv.convert(source, output)
    assert output.read_bytes() == b"earlier"
    assert sorted(tmp_path.iterdir()) == [source, output]
