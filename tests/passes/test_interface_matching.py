"""`match`: the converted model adopts the order and names of the deployed model."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import batchconv
from batchconv.conversion import outputs as output_files
from tests.oracle import run_litert
from tests.readers.tflite.model_builder import TFLiteModelBuilder, generate_floats, run_model


def write_model(path, inputs, outputs, keys=None):
    """The output of each length is the sum of the inputs' sums, times one more than its position."""
    s, total = TFLiteModelBuilder(), None
    for name, length in inputs.items():
        part = s.add_operator(
            "SUM",
            [s.add_input([length], name=name), s.add_constant([0], np.int32)],
            s.add_tensor([1]),
            "ReducerOptions",
            keepDims=True,
        )
        total = part if total is None else s.add_operator("SUB", [total, part], s.add_tensor([1]))
    results = [
        s.add_operator(
            "MUL", [total, s.add_constant([index + 2] * length, np.float32)], s.add_tensor([length], name=name)
        )
        for index, (name, length) in enumerate(outputs.items())
    ]
    if keys:
        tensor_maps = [
            list(map(schema.TensorMapT, names, side)) for names, side in zip(keys, (s.graph.inputs, results))
        ]
        s.model.signatureDefs = [schema.SignatureDefT(*tensor_maps, "predict", 0)]
    return s.save(path, *results)


def read_tensor_names(path):
    interpreter = Interpreter(str(path))
    return [details["name"] for details in (*interpreter.get_input_details(), *interpreter.get_output_details())]


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "new.tflite", {"a": 2, "b": 2}, {"boxes": 4, "scores": 3})


def test_by_name_and_then_by_shape(tmp_path, source):
    old = write_model(tmp_path / "old.tflite", {"serving_default_b:0": 2, "first": 2}, {"Identity": 3, "Identity_1": 4})
    batchconv.convert(source, output := tmp_path / "out.tflite", match=old)
    assert read_tensor_names(output) == read_tensor_names(old)
    a, b = generate_floats(2), generate_floats(2, seed=1)
    for actual, expected in zip(run_model(output, b, a), reversed(run_model(source, a, b))):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_signature_names_too_and_in_place(tmp_path, source):
    keys = ["b", "a"], ["labels", "corners"]
    old = write_model(tmp_path / "old.tflite", {"in0": 2, "in1": 2}, {"Call:1": 3, "Call:0": 4}, keys)
    batchconv.convert(source, old, match=old, overwrite=True)
    assert read_tensor_names(old) == ["in0", "in1", "Call:1", "Call:0"]
    a, b = generate_floats(2), generate_floats(2, seed=1)
    np.testing.assert_allclose(
        run_litert(old, {"a": a, "b": b}, "predict")["corners"], run_model(source, a, b)[0], rtol=1e-6
    )


def test_the_file_that_is_verified_is_the_one_that_is_published(tmp_path, source, monkeypatch):
    old = write_model(tmp_path / "old.tflite", {"b": 2, "first": 2}, {"x": 3, "y": 4}, (["b", "first"], ["x", "y"]))
    written, write = [], output_files.write_tflite
    monkeypatch.setattr(output_files, "write_tflite", lambda *args: written.append(args[1]) or write(*args))
    a, b = generate_floats(2), generate_floats(2, seed=1)
    recorded = {"a": a, "b": b, "boxes": run_model(source, a, b)[0]}
    for options in ({}, {"recorded": recorded}):
        assert (
            batchconv.convert(source, tmp_path / "out.tflite", match=old, **options).verification.status == "verified"
        )
    assert len(written) == 2


@pytest.mark.parametrize(
    ("inputs", "outputs", "reason"),
    [
        ({"p": 2, "q": 2}, {"boxes": 4, "scores": 3}, "is ambiguous: it matches 'a', 'b'"),
        ({"a": 2}, {"boxes": 4, "scores": 3}, "has 1 inputs, and the converted model has 2"),
        ({"a": 2, "b": 2}, {"boxes": 3, "scores": 4}, r"float32\[3\] in the deployed model, and float32\[4\]"),
        ({"a": 2, "b": 2}, {"boxes": 4, "other": 7}, "no output of that name"),
    ],
)
def test_ambiguous_or_incompatible_interface_is_rejected(tmp_path, source, inputs, outputs, reason):
    with pytest.raises(batchconv.ConversionError, match=reason):
        batchconv.convert(source, tmp_path / "out.tflite", match=write_model(tmp_path / "old.tflite", inputs, outputs))


def test_match_requires_a_tflite_file(tmp_path, source):
    (old := tmp_path / "old.tflite").write_text("not a model")
    with pytest.raises(batchconv.ConversionError, match=r"old\.tflite': .*not a TFLite file"):
        batchconv.convert(source, tmp_path / "out.tflite", match=old)
