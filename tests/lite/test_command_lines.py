"""The command lines of TensorFlow's converter documentation, with only the paths and sizes changed."""

import shlex

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from batchconv.cli import main
from tests.oracle import assert_matches, floats
from tests.saved_models import DETECTIONS, IMAGE, PREDICTIONS, run_graph, run_in_order

GRAPH = f"--graph_def_file=float.pb --input_arrays=input --output_arrays={PREDICTIONS}"


@pytest.fixture
def command(models, tmp_path, monkeypatch):
    monkeypatch.chdir(models.directory)

    def run(line, status=0):
        try:
            exit_status = main([*shlex.split(line), f"--output_file={tmp_path / 'foo'}"])
        except SystemExit as stop:
            exit_status = stop.code
        assert exit_status == status
        assert (tmp_path / "foo").exists() == (status == 0)
        return tmp_path / "foo"

    return run


@pytest.mark.parametrize(
    "line",
    [
        f"tflite_convert {GRAPH}",
        f"tflite_convert --enable_v1_converter --experimental_new_converter {GRAPH} --input_shapes=1,8,8,3",
        "toco --input_file=float.pb --input_format=TENSORFLOW_GRAPHDEF --output_format=TFLITE --inference_type=FLOAT "
        f"--input_type=FLOAT --input_data_type=FLOAT --input_array=input --output_array {PREDICTIONS} "
        "--input_shape=1,8,8,3",
    ],
)
def test_a_frozen_graph(command, models, line):
    assert_matches(run_in_order(command(line), IMAGE)[0][0], models.compute_predictions())


@pytest.mark.parametrize(
    "flags",
    [
        "--saved_model_dir=saved_model",
        "--savedmodel_directory=saved_model --savedmodel_tagset=serve --saved_model_signature_key=serving_default",
        "--keras_model_file=keras_model.h5",
        "--keras_model_file=keras_model.h5 --input_shapes=1,8,8,3",
    ],
)
def test_saved_models_and_keras_files(command, models, flags):
    assert_matches(run_in_order(command(f"tflite_convert {flags}"), IMAGE)[0][0], models.keras(IMAGE))


@pytest.mark.parametrize(
    ("name", "flags", "dtype", "quantization"),
    [
        (
            "trained",
            "--inference_type=QUANTIZED_UINT8 --mean_values=128 --std_dev_values=127",
            np.uint8,
            (1 / 127, 128),
        ),
        ("trained", "--inference_type=INT8 --mean_values=-0.5 --std_dev_values=127.5", np.int8, None),
        ("trained", "--inference_type=QUANTIZED_UINT8 --mean_value=127.5 --std_value=127.5", np.uint8, None),
        (
            "float",
            "--inference_type=QUANTIZED_UINT8 --default_ranges_min -6 --default_ranges_max=6 --mean_values=128 "
            "--std_dev_values=127",
            np.uint8,
            (1 / 127, 128),
        ),
    ],
)
def test_quantized_inference(command, models, name, flags, dtype, quantization):
    (y,), (input_details,), (output_details,) = run_in_order(
        command(f"tflite_convert {GRAPH.replace('float', name)} {flags}"), IMAGE
    )
    assert input_details["dtype"] == output_details["dtype"] == dtype
    assert quantization is None or input_details["quantization"] == pytest.approx(quantization)
    assert_matches(y, models.compute_predictions(name), 0.1)


def test_uint8_input_of_a_float_model(command, models):
    flags = "--inference_type=FLOAT --inference_input_type=QUANTIZED_UINT8 --mean_values=128 --std_dev_values=127"
    (y,), (input_details,), (output_details,) = run_in_order(command(f"toco {GRAPH} {flags}"), IMAGE)
    assert (input_details["dtype"], output_details["dtype"]) == (np.uint8, np.float32)
    assert_matches(y, models.compute_predictions(), 0.02)


def test_the_quantized_ssd(command, models):
    outputs = ",".join(f"'{DETECTIONS}{suffix}'" for suffix in ("", ":1", ":2", ":3"))
    path = command(
        "toco --input_file=ssd.pb --input_shapes=1,8,8,3 --input_arrays=normalized_input_image_tensor "
        f"--output_arrays={outputs} --inference_type=QUANTIZED_UINT8 --mean_values=128 --std_values=128 "
        "--change_concat_input_ranges=false --allow_custom_ops"
    )
    (boxes, _, scores, count), (input_details,), output_details = run_in_order(path, IMAGE)
    assert (input_details["dtype"], input_details["quantization"]) == (np.uint8, (1 / 128, 128))
    assert [details["dtype"] for details in output_details] == [np.float32] * 4
    assert (boxes.shape, count.tolist()) == ((1, 4, 4), [4])
    (expected_scores,) = run_graph(models.graphs["ssd"], ["scores"], normalized_input_image_tensor=IMAGE)
    assert scores[0, 0] == pytest.approx(expected_scores[..., 1:].max(), abs=0.02)


def test_subgraph_extraction_at_several_arrays(command, models):
    branches = ["Branch_1/Relu", "Branch_0/Relu"]
    head = command(
        f"tflite_convert --graph_def_file=float.pb --input_arrays=input --output_arrays={','.join(branches)}"
    )
    intermediates = run_in_order(head, IMAGE)[0]
    for actual, expected in zip(intermediates, run_graph(models.graphs["float"], branches, input=IMAGE), strict=True):
        assert_matches(actual, expected)
    tail = command(
        f"tflite_convert --graph_def_file=float.pb --input_shapes=1,4,4,2:1,4,4,4 --input_arrays={','.join(branches)} "
        f"--output_arrays={PREDICTIONS}"
    )
    assert_matches(run_in_order(tail, *intermediates)[0][0], models.compute_predictions())


@pytest.mark.parametrize(
    ("flags", "size_ratio"), [("--post_training_quantize", 0.4), ("--quantize_weights --quantize_to_float16", 0.6)]
)
def test_quantized_weights(command, models, flags, size_ratio):
    size = command(f"tflite_convert {GRAPH}").stat().st_size
    path = command(f"tflite_convert {GRAPH} {flags}")
    assert (size_ratio - 0.2) * size < path.stat().st_size < size_ratio * size
    assert_matches(run_in_order(path, IMAGE)[0][0], models.compute_predictions(), 0.05)


def test_accuracy_guard_flags(command):
    def get_size(flags):
        return command(f"tflite_convert {GRAPH} --post_training_quantize {flags}").stat().st_size

    assert get_size("--accuracy-floor 120") > 2 * get_size("--no-accuracy-guard")


def test_graphviz_outputs(command, tmp_path):
    assert command(f"tflite_convert {GRAPH} --output_format=GRAPHVIZ_DOT").read_text().startswith("digraph")
    command(f"tflite_convert {GRAPH} --dump_graphviz_dir={tmp_path / 'passes'} --dump_graphviz_video")
    assert len(list((tmp_path / "passes").glob("*.dot"))) > 1


def test_an_optimized_graphdef(command, models):
    path = command(f"toco {GRAPH} --input_format=TENSORFLOW_GRAPHDEF --output_format=TENSORFLOW_GRAPHDEF")
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
    assert_matches(run_graph(graph, [PREDICTIONS], input=IMAGE)[0], models.compute_predictions())


def test_batch_size(command):
    (details,) = Interpreter(model_path=str(command(f"toco {GRAPH} --batch_size=3"))).get_input_details()
    assert details["shape_signature"].tolist() == [3, 8, 8, 3]


def test_rnn_states(command):
    path = command(
        "toco --input_file=rnn.pb --input_arrays=x --output_arrays=twice --input_shapes=1,2 "
        "--rnn_states={state_array:state,back_edge_source_array:new_state,size:2}"
    )
    run, x = Interpreter(model_path=str(path)).get_signature_runner(), floats(1, 2)
    for calls in (1, 2, 3):
        assert_matches(run(x=x)["twice"], 2 * calls * x)


def test_settings_that_tensorflow_ignores_get_a_warning(command, capsys):
    command(f"toco {GRAPH} --inference_type=FLOAT --mean_values=128 --std_values=128")
    assert "mean has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nonsense=1", "unrecognized arguments"),
        ("--drop_fake_quant", "changes what the model computes"),
        ("--arrays_extra_info_file=ranges.txt", "--calibration"),
        ("--default_int16_ranges_min=0", "16-bit"),
        ("--allow_dynamic_tensors=false", "always allowed"),
        ("--target_ops=SELECT_TF_OPS", "never become Flex"),
        ("--target_ops=BUILTINS", "TFLITE_BUILTINS"),
        ("--mean_values=128", "must be passed together"),
        ("--mean_values=1,2 --std_values=1,2", "2 entries"),
        ("--input_shapes=1,x", "not of the form"),
        ("--input_data_types=INT32", "'input' is float32"),
        ("--inference_type=HALF", "not one of"),
        ("--saved_model_dir=saved_model", "exactly one"),
        ("--rnn_states=state", "not of the form"),
        ("--allow_custom_ops=perhaps", "neither true nor false"),
    ],
)
def test_rejected_flags(command, capsys, flags, message):
    command(f"toco {GRAPH} {flags}", status=2)
    assert message in capsys.readouterr().err
