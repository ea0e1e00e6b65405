import json

import h5py
import pytest
import tensorflow as tf
import tf_keras

import batchconv
from batchconv.cli import main
from tests.saved_models import PREDICTIONS, trace_graph


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["inspect", *map(str, arguments)]) == 0
        text = capsys.readouterr().out
        assert main(["inspect", "--json", *map(str, arguments)]) == 0
        return text, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "kind", "input_name", "op"),
    [
        ("float.pb", "graphdef", "input", "Conv2D"),
        ("saved_model", "saved_model", "image", "Conv2D"),
        ("keras_model.h5", "keras", "image", "Flatten"),
    ],
)
def test_a_model_that_converts(report, models, name, kind, input_name, op):
    text, data = report(models.directory / name)
    assert (data["kind"], data["problems"], data["contents"]["guessed"]) == (kind, [], kind == "graphdef")
    inputs = data["contents"]["signatures"]["serving_default"]["inputs"]
    assert inputs == [{"name": input_name, "dtype": "float32", "shape": [-1, 8, 8, 3]}]
    assert data["contents"]["operators"][op] and data["converted"]["operators"]["CONV_2D"]
    assert f"{input_name}: float32[?, 8, 8, 3]" in text and "It converts" in text


def test_a_tflite_file(report, models, tmp_path):
    result = batchconv.convert(models.directory / "float.pb", tmp_path / "m.tflite", quantize="dynamic", verify=False)
    text, data = report(result.output)
    assert (data["bytes"], data["contents"]["operators"]) == (result.bytes, result.operators)
    assert f"minimum runtime: {result.min_runtime}" in text
    assert data["contents"]["signatures"]["serving_default"]["outputs"][0]["name"] == PREDICTIONS


def test_a_checkpoint(report, tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        tf.multiply(x, tf.compat.v1.get_variable("gain", [2]), "y")
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "model"))
    signature = report(tmp_path / "model")[1]["contents"]["signatures"]["serving_default"]
    assert [[x["name"] for x in signature[side]] for side in ("inputs", "outputs")] == [["x"], ["y"]]


def test_unsupported_op_is_reported_and_avoided_by_subgraph_extraction(report, tmp_path):
    graph = trace_graph(
        lambda: tf.exp(tf.strings.to_number(tf.compat.v1.placeholder(tf.string, [2], "text"), name="n"))
    )
    (path := tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    text, data = report(path)
    assert data["converted"] is None and data["problems"][0]["op"] == "StringToNumber"
    assert "It would not convert" in text
    assert report(path, "--inputs", "n", "--input-shape", "n=2")[1]["converted"]["operators"] == {"EXP": 1}


def test_control_characters_are_escaped(report, tmp_path):
    tf_keras.Sequential([tf_keras.Input((2,)), tf_keras.layers.Lambda(abs, name="odd")]).save(path := tmp_path / "m.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace("odd", "\\u001b[2J")
    text, data = report(path)
    assert "\x1b" not in text and data["problems"][0]["name"] == "\x1b[2J"


def test_non_model_file_is_rejected(tmp_path, capsys):
    (tmp_path / "notes").write_text("These are notes.")
    assert main(["inspect", str(tmp_path / "notes")]) == 1
    assert "notes" in capsys.readouterr().err
