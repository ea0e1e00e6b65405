"""Top-1 agreement and labeled accuracy, in `Result.quantization` and on the terminal."""

import numpy as np
import pytest
import tensorflow as tf

from batchconv.cli import main
from batchconv.options import Options
from batchconv.quantize.classification import map_class_indices
from tests.oracle import floats
from tests.quantize.quantized import Source, create_weights

WEIGHTS = create_weights(64, 16)
ROWS = floats(60, 64, seed=5)
CLASSES = (ROWS @ WEIGHTS).argmax(1)


def test_figures_match_the_written_file(check):
    source = Source(check, lambda x: x @ WEIGHTS, ROWS[:1])
    labels = np.where(np.arange(60) % 4, CLASSES, (CLASSES + 1) % 16)
    file = source.quantize("int4", calibration={"x0": ROWS, "labels": labels}, accuracy_floor=5)
    actual = np.array([file.run(row[None])[0].argmax() for row in ROWS])
    (classifier,) = file.report["classifiers"]
    assert (classifier["prediction_count"], classifier["float_accuracy"]) == (60, 0.75)
    assert classifier["top1_agreement"] == pytest.approx((actual == CLASSES).mean(), abs=0.02)
    assert classifier["top1_agreement"] < 1
    assert classifier["quantized_accuracy"] == pytest.approx((actual == labels).mean(), abs=0.02)


@pytest.mark.parametrize("head", [tf.nn.softmax, lambda x: tf.argmax(x, 1), tf.identity])
def test_labels_follow_the_held_out_samples_and_do_not_change_the_file(check, head):
    source = Source(check, lambda x: head(x @ WEIGHTS), ROWS[:1])
    file = source.quantize("int8", calibration={"x0": ROWS, "labels": CLASSES}, verify=False)
    (classifier,) = file.report["classifiers"]
    assert classifier["float_accuracy"] == 1
    assert 15 <= classifier["prediction_count"] <= 30
    contents = file.path.read_bytes()
    unlabeled = source.quantize("int8", calibration={"x0": ROWS}, verify=False)
    assert unlabeled.path.read_bytes() == contents
    assert [x["float_accuracy"] for x in unlabeled.report["classifiers"]] == ([] if head is tf.identity else [None])


def test_single_sigmoid_is_a_binary_classifier(check):
    source = Source(check, lambda x: tf.sigmoid(x @ WEIGHTS[:, :1]), ROWS[:1])
    file = source.quantize("int8", calibration={"x0": ROWS, "labels": (ROWS @ WEIGHTS[:, 0] > 0).astype(int)})
    assert file.report["classifiers"][0]["float_accuracy"] == 1


def test_labels_map_to_class_indices(tmp_path):
    assert map_class_indices(["dog", "cat"], 2, Options()) == {"cat": 0, "dog": 1}
    assert map_class_indices(["dog", "cat"], 3, Options()) is None
    assert map_class_indices(["10", "2"], 11, Options()) == {"10": 10, "2": 2}
    assert map_class_indices([1, 2], 2, Options()) is None
    (tmp_path / "labels.txt").write_text("dog\nbird\ncat\n")
    assert map_class_indices(["dog", "cat"], 3, Options(labels=tmp_path / "labels.txt"))["cat"] == 2


def test_command_prints_accuracy(check, tmp_path, capsys):
    source = Source(check, lambda x: tf.nn.softmax(x @ WEIGHTS), ROWS[:1])
    np.savez(tmp_path / "rows.npz", x0=ROWS, labels=CLASSES)
    command = ["convert", str(source.path), "-o", str(tmp_path / "model.tflite"), "--inputs", "x0", "--outputs", "y0"]
    assert main([*command, "--quantize", "int8", "--calibration", str(tmp_path / "rows.npz")]) == 0
    output = capsys.readouterr().out
    assert "dB on held-out samples" in output
    assert "accuracy 100.0% before" in output
    assert main([*command, "--quantize", "float16"]) == 0
    assert "float16 accuracy: not measured" in capsys.readouterr().out
    assert main(command) == 0
    assert "accuracy:" not in capsys.readouterr().out
