"""Input that the reader or the pipeline cannot represent is rejected, never dropped."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.readers.tensorflow.control_flow.support import (
    capture_conversion_error,
    enter_tf1_graph,
    save_module,
    save_tf1,
    trace_function,
    v1,
    write_graph,
)

MODEL = Path(__file__).parents[2] / "examples" / "zoo" / "image_classifier.pb"


def test_a_slice_assignment_behind_a_control_edge(tmp_path):
    with enter_tf1_graph(), v1.Session() as session:
        x, v = v1.placeholder(tf.float32, [3]), v1.Variable([1.0, 2.0, 3.0], use_resource=False)
        with tf.control_dependencies([v[1:].assign(x[1:])]):
            y = v.read_value() + x
        session.run(v.initializer)
        source = save_tf1(session, tmp_path, {"x": x}, {"y": y})
        assert session.run(y, {x: [0, 5, 5]}).tolist() == [1, 10, 10]
    assert "StridedSliceAssign" in str(capture_conversion_error(source, verify=False))


def test_excessive_result_count_is_rejected(tmp_path):
    graph = v1.GraphDef()
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = tf.float32.as_datatype_enum
    graph.node.add(name="y", op="CTCBeamSearchDecoder", input=["x"]).attr["top_paths"].i = 10**8
    assert "the limit is" in str(capture_conversion_error(write_graph(graph, tmp_path), allow_custom_ops=True))


def test_conflicting_shapes_for_input_aliases_are_rejected(tmp_path):
    module = tf.Module()
    source = save_module(module, tmp_path, serving_default=trace_function(lambda x: {"y": -x}, x=[None]))
    assert "contradicts" in str(capture_conversion_error(source, input_shapes={"x": [2], "serving_default_x:0": [3]}))


@pytest.mark.parametrize(("source", "output"), [(MODEL, "s3://bucket/m.tflite"), ("gs://bucket/m.pb", "m.tflite")])
def test_uri_is_not_treated_as_a_directory(tmp_path, monkeypatch, source, output):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(batchconv.ConversionError, match="got a URI"):
        batchconv.convert(source, output)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["calibration", "recorded"])
def test_output_does_not_overwrite_data_files(tmp_path, option):
    np.savez(data := tmp_path / "data.npz", x=[1])
    before = shutil.copy(data, tmp_path / "before")
    with pytest.raises(batchconv.ConversionError, match="would overwrite"):
        batchconv.convert(MODEL, data, **{option: data})
    assert data.read_bytes() == Path(before).read_bytes()
