"""The reported accuracy and the floor hold on inputs that calibration did not see."""

import re

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from batchconv.builder import Builder
from batchconv.cli import main
from batchconv.ir import Graph, TensorType
from batchconv.ir.types import F32
from batchconv.quantize.calibration import TensorStatistics
from batchconv.quantize.headroom import estimate_headroom
from batchconv.quantize.holdout import split_samples
from tests.oracle import Oracle, floats
from tests.quantize.quantized import Source, create_samples, create_weights

ROW_COUNT, FEATURE_COUNT = 512, 32
FEATURE_SCALES = np.float32([5e4, 2e5, 40, 3] + [1] * (FEATURE_COUNT - 4))
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 0.75, shape) - 1,
    "student_t": lambda rng, shape: rng.standard_t(5, shape),
    "row_gain": lambda rng, shape: rng.standard_normal(shape) * rng.lognormal(0, 0.5, (shape[0], 1)),
}


def create_rows(distribution="normal", seed=0):
    rows = DISTRIBUTIONS[distribution](np.random.default_rng(seed), (ROW_COUNT, FEATURE_COUNT))
    return ((rows + 2) * FEATURE_SCALES).astype(np.float32)


def compute_score(x):
    normalized = (x - 2 * FEATURE_SCALES) / FEATURE_SCALES
    return tf.nn.relu(normalized @ create_weights(FEATURE_COUNT, 64, seed=1)) @ create_weights(64, 1, seed=2)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    oracle = Oracle(tmp_path_factory.mktemp("tabular"))
    return Source(oracle, compute_score, create_rows()[:2], shapes=[(None, FEATURE_COUNT)])


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("sample_count", "seed"), [(16, 0), (16, 1), (64, 2), (400, 3)])
def test_reported_accuracy_holds_on_all_rows(source, distribution, sample_count, seed):
    rows = create_rows(distribution, seed)
    file = source.quantize("int8", calibration={"x0": rows[:sample_count]}, verify=False)
    (output,) = file.report["outputs"]
    assert output["measured_on"] == "held-out samples"
    assert output["snr_db"] >= 20
    assert file.measure_snr_db(rows)[0] == pytest.approx(output["snr_db"], abs=6)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (create_rows()[:1], "cannot be measured from one sample"),
        (create_rows()[:16] * 0, "cannot be measured from 16 constant samples"),
        (create_rows()[[3] * 16], "cannot be measured from 16 constant samples"),
        (create_rows()[:4], "4 samples are too few to measure accuracy.*at least 8 samples"),
    ],
)
def test_insufficient_samples_fail_unless_the_guard_is_off(source, rows, message):
    with pytest.raises(batchconv.ConversionError, match=f"{message}.*--no-accuracy-guard"):
        source.quantize("int8", calibration={"x0": rows})
    file = source.quantize("int8", calibration={"x0": rows}, accuracy_guard=False, verify=False)
    assert file.report["outputs"] == []


def test_int8_input_below_the_floor_writes_no_file(source, tmp_path, capsys):
    np.savez(tmp_path / "rows.npz", x0=create_rows()[:64])
    flags = f"--quantize int8 --input-type int8 --inputs x0 --outputs y0 --calibration {tmp_path / 'rows.npz'}"
    assert main(["convert", str(source.path), "-o", str(tmp_path / "model.tflite"), *flags.split()]) == 1
    assert "because --input-type int8" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "model.tflite").exists()


@pytest.mark.parametrize("options", [{"output_type": "int8"}, {"input_type": "int8"}, {"integers_only": True}])
def test_missed_floor_suggests_a_floor_that_passes(check, options):
    source = Source(check, lambda x: x @ create_weights(32, 32), floats(8, 32))
    with pytest.raises(batchconv.ConversionError, match="below the floor of 70 dB") as failure:
        source.quantize("int8", calibration=create_samples((8, 32)), accuracy_floor=70, **options)
    floor = int(re.search(r"--accuracy-floor (\d+)", str(failure.value))[1])
    file = source.quantize("int8", calibration=create_samples((8, 32)), accuracy_floor=floor, **options)
    assert floor <= file.report["outputs"][0]["snr_db"] < floor + 3


def test_duplicated_samples_do_not_leak_into_calibration():
    builder = Builder()
    x = builder.input(TensorType(F32, (1,)))
    split = split_samples(Graph({"x": x}, {"y": x}), [[np.float32([index % 8])] for index in range(24)])
    held_out, calibrated = ({sample[0].item() for sample in side} for side in (split.held_out, split.calibrated))
    assert (len(held_out), len(calibrated), len(split)) == (4, 4, 24)
    assert held_out.isdisjoint(calibrated)


@pytest.mark.parametrize("invalid_index", range(4))
def test_error_names_the_sample_on_either_side_of_the_split(check, invalid_index):
    source = Source(check, lambda ids: tf.gather(floats(10, 32), ids) @ create_weights(32, 32), np.int32([1]))
    calibration = [[np.int32([99 if index == invalid_index else index])] for index in range(4)]
    with pytest.raises(batchconv.ConversionError, match=f"calibration sample '{invalid_index}'"):
        source.quantize("int8", calibration=calibration)


def test_headroom_grows_with_fewer_samples_and_heavier_tails():
    def estimate(values):
        return estimate_headroom(TensorStatistics(np.stack([values, values], 1), values.size, len(values)))

    rng = np.random.default_rng(0)
    normal, lognormal = rng.standard_normal((32, 32)), rng.lognormal(size=(32, 32))
    assert estimate(lognormal) > estimate(normal[:8]) > estimate(normal) > 1
    assert estimate(np.clip(normal, -1, 1)) == 1
