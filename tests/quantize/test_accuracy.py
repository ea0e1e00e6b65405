"""Equalization, rounding and range selection for int8, and the mixed-precision search."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.schema_py_generated import TensorType

import batchconv
from gpu_kernels.ranges import compute_channel_min_max, find_clipping_threshold
from gpu_kernels.rounding import round_compensating
from tests.oracle import floats
from tests.quantize.quantized import Source, compute_snr_db, create_samples, create_weights

X = floats(8, 32)
OUTLIER_GAINS = np.float32([3000] + [1] * 31)


def apply_outlier_network(x):
    """One channel is large and unused, and ELU prevents equalization."""
    x = tf.nn.relu(tf.matmul(x, create_weights(32, 32, seed=1), name="fine1"), "fine1_relu")
    x = tf.nn.elu(tf.matmul(x, create_weights(32, 32, seed=2) * OUTLIER_GAINS, name="outlier"), "outlier_elu")
    x = tf.matmul(x, create_weights(32, 32, seed=3) * (OUTLIER_GAINS == 1)[:, None], name="masked")
    return tf.matmul(tf.tanh(x), create_weights(32, 32, seed=4), name="fine2")


def test_guard_promotes_only_sensitive_layers(check):
    source = Source(check, apply_outlier_network, X)
    assert source.quantize("int8", calibration=create_samples(X.shape), accuracy_guard=False).measure_snr_db(X)[0] < 10
    file = source.quantize("int8", calibration=create_samples(X.shape))
    assert file.measure_snr_db(X)[0] > 25
    assert {layer["name"] for layer in file.report["guarded_layers"]} == {"outlier", "outlier_elu", "masked"}
    assert any("'masked'" in warning for warning in file.result.warnings)
    kinds = [tensors[0].type for tensors in file.get_operator_tensors("FULLY_CONNECTED")]
    assert kinds == [TensorType.INT8, TensorType.FLOAT32, TensorType.FLOAT32, TensorType.INT8]


def test_integers_only_reports_sensitive_layers(check):
    with pytest.raises(batchconv.ConversionError, match="below the floor of 20 dB") as failure:
        Source(check, apply_outlier_network, X).quantize(
            "int8", calibration=create_samples(X.shape), integers_only=True
        )
    assert {problem.origin.name for problem in failure.value.problems} == {"outlier", "outlier_elu", "masked"}


@pytest.mark.parametrize(
    ("mode", "reason"), [("int8", "batchconv does not quantize GREATER"), ("int16x8", "LiteRT has no int16 kernel")]
)
def test_integers_only_distinguishes_unquantized_ops_from_missing_kernels(check, mode, reason):
    source = Source(check, lambda x: tf.greater(x, 0.1), X)
    with pytest.raises(batchconv.ConversionError, match=reason):
        source.quantize(mode, calibration=create_samples(X.shape), integers_only=True)


def test_integers_only_names_ops_without_a_kernel(check):
    with pytest.raises(batchconv.ConversionError, match=r"Sin 'wave'.*no int8 kernel"):
        Source(check, lambda x: tf.sin(x, "wave"), X).quantize(
            "int8", calibration=create_samples(X.shape), integers_only=True
        )


def test_subset_result_is_validated_on_remaining_samples(check, monkeypatch):
    monkeypatch.setattr("batchconv.quantize.accuracy._MEASUREMENT_COST_BUDGET", 0)  # as for a large model: four samples
    # The search evaluates the held-out sample of every other group of four.
    inputs = [s["x0"] / (10 if index // 4 % 2 else 1) for index, s in enumerate(create_samples(X.shape, count=32))]
    source = Source(check, lambda x: x @ create_weights(32, 32), X)
    file = source.quantize("int8", calibration=[[x] for x in inputs], accuracy_floor=38)
    actual, expected = (np.array([run(x)[0] for x in inputs]) for run in (file.run, file.compute))
    assert compute_snr_db(actual, expected) > 38
    assert file.report["outputs"][0]["snr_db"] == pytest.approx(compute_snr_db(actual, expected), abs=1)


def test_guard_keeps_sensitive_weights_in_float(check):
    kernel = create_weights(32, 32) / OUTLIER_GAINS[::-1, None] * 3000
    source = Source(check, lambda x: x @ kernel, X)
    sizes = OUTLIER_GAINS[::-1] / 3000
    file = source.quantize("int8", calibration=[[s["x0"] * sizes] for s in create_samples(X.shape)], accuracy_floor=45)
    assert file.report["guarded_layers"][0]["kept"] == "float arithmetic and weights"
    assert file.measure_snr_db(X * sizes)[0] > 45


@pytest.mark.parametrize("joined", [True, False])
def test_scores_concatenated_with_boxes_stay_accurate(check, joined):
    def detect(x):
        if joined:
            return tf.concat([x @ (create_weights(32, 4) * 300), tf.sigmoid(x @ create_weights(32, 3))], 1)
        return x @ np.concatenate([create_weights(32, 4) * 300, create_weights(32, 3) / 2], 1)

    file = Source(check, detect, X).quantize("int8", calibration=create_samples(X.shape))
    assert compute_snr_db(file.run(X)[0][:, 4:], file.compute(X)[0][:, 4:]) > 30


def test_an_integer_output_that_cannot_hold_its_values_fails(check):
    source = Source(check, lambda x: x @ np.concatenate([create_weights(32, 4) * 300, create_weights(32, 3) / 2], 1), X)
    with pytest.raises(
        batchconv.ConversionError, match=r"3 smallest along axis 1.*below the floor.*--output-type int8"
    ):
        source.quantize("int8", calibration=create_samples(X.shape), output_type="int8")


def test_labels_are_guarded_through_their_scores(check):
    file = Source(check, lambda x: tf.argmax(apply_outlier_network(x), 1), X).quantize(
        "int8", calibration=create_samples(X.shape)
    )
    assert np.mean(file.run(X)[0] == file.compute(X)[0]) > 0.8
    assert file.report["guarded_layers"]


@pytest.mark.parametrize("mode", ["int8", "uint8"])
def test_equalization_follows_channels_through_sums_pools_and_joins(check, mode):
    sizes = np.geomspace(1, 0.02, 8).astype(np.float32)

    def apply_model(x):
        def apply_narrow_range_conv(seed):
            return tf.nn.conv2d(x, create_weights(3, 3, 4, 8, seed=seed) * sizes, 1, "SAME")

        y = tf.concat(
            [
                tf.nn.relu(apply_narrow_range_conv(1) + apply_narrow_range_conv(2)),
                tf.nn.relu6(apply_narrow_range_conv(3)),
            ],
            3,
        )
        y = tf.nn.depthwise_conv2d(tf.nn.max_pool2d(y, 2, 2, "VALID"), create_weights(1, 1, 16, 2), [1] * 4, "SAME")
        return tf.reshape(y, [2, -1]) @ (create_weights(512, 24) / np.tile(np.repeat(sizes, 2), 32)[:, None])

    x = floats(2, 8, 8, 4)
    file = Source(check, apply_model, x).quantize(mode, calibration=create_samples(x.shape), accuracy_guard=False)
    assert file.measure_snr_db(x)[0] > 22


def test_loops_are_calibrated_and_quantized(check):
    def run_recurrence(x):
        def run_iteration(iteration, state):
            return iteration + 1, tf.tanh(state @ create_weights(32, 32) + x)

        return tf.while_loop(lambda iteration, _: iteration < 50, run_iteration, (0, x / 2))[1]

    file = Source(check, run_recurrence, X).quantize("int8", calibration=create_samples(X.shape))
    assert file.measure_snr_db(X)[0] > 25
    assert {tensors[0].type for tensors in file.get_operator_tensors("FULLY_CONNECTED")} == {TensorType.INT8}


def test_a_branch_that_no_sample_takes_stays_in_floats(check):
    def apply_model(x):
        return tf.cond(
            tf.reduce_sum(x) > 400, lambda: x @ create_weights(32, 32, seed=1), lambda: x @ create_weights(32, 32)
        )

    file = Source(check, apply_model, X).quantize("int8", calibration=create_samples(X.shape))
    assert min(file.measure_snr_db(X) + file.measure_snr_db(X + 50)) > 30
    assert any("no calibration sample" in layer["reason"] for layer in file.report["float_layers"])


def test_dynamic_shapes_are_preserved_and_output_is_deterministic(check):
    def apply_model(x):
        return tf.nn.conv2d(x, create_weights(3, 3, 4, 8), 1, "SAME")

    source = Source(check, apply_model, floats(1, 6, 6, 4), shapes=[(None, None, None, 4)])
    calibration = [[floats(1, 20 + size, 30, 4)] for size in range(4)]
    first = source.quantize("int8", calibration=calibration).path.read_bytes()
    file = source.quantize("int8", calibration=iter(calibration))
    assert file.path.read_bytes() == first
    assert file.measure_snr_db(floats(3, 7, 5, 4))[0] > 35


@pytest.mark.parametrize("shape", [(), (5,), (1003, 3), (7, 9, 130), (2, 3000)])
def test_channel_extremes(shape):
    x = floats(*shape)
    rows = x.reshape(-1, shape[-1] if shape else 1)
    expected = [[rows.min(0), rows.max(0)], [-rows.max(0), -rows.min(0)]]
    np.testing.assert_array_equal(compute_channel_min_max(np, np.stack([rows, -rows])), expected)


def test_a_rare_peak_is_clipped_only_where_many_values_gain():
    peaks = np.float32([1] * 100 + [2])
    assert find_clipping_threshold(np, peaks, 0, 255, values_per_peak=100) == 2
    assert find_clipping_threshold(np, peaks, 0, 255, values_per_peak=1e7) == pytest.approx(1, abs=0.1)


def test_compensated_rounding_is_more_accurate_than_nearest():
    inputs = floats(600, 20) @ floats(20, 100) + floats(600, 100) / 4
    levels = floats(100, 30) * 50
    rounded = round_compensating(np, levels[None], inputs[:, None], -127, 127)[0]
    np.testing.assert_array_equal(rounded, np.rint(rounded))
    assert (
        compute_snr_db(inputs @ rounded, inputs @ levels)
        > compute_snr_db(inputs @ np.rint(levels), inputs @ levels) + 3
    )


def test_a_saturated_softmax_does_not_hide_its_noise(check):
    kernel = create_weights(32, 10) * 300
    first, second = np.argsort(X[0] @ kernel)[-2:]
    towards = kernel[:, first] - kernel[:, second]
    tie = X - np.outer(X @ towards, towards) / (towards @ towards)
    file = Source(check, lambda x: tf.nn.softmax(x @ kernel), X[:1]).quantize(
        "int8", calibration=create_samples((1, 32))
    )
    assert file.measure_snr_db(tie[:1])[0] > 10


def test_a_variance_is_not_rounded(check):
    def normalize(x):
        centred = x - tf.reduce_mean(x, 1, keepdims=True)
        return (
            centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, 1, keepdims=True) + 1e-6) @ create_weights(32, 8)
        )

    sizes = np.float32([1, 1, 1, 1, 0.3, 0.3, 0.1, 0.05])[:, None]
    calibration = [[sample["x0"] * sizes] for sample in create_samples(X.shape)]
    file = Source(check, normalize, X).quantize("int8", calibration=calibration, accuracy_guard=False)
    assert file.measure_snr_db(X * sizes)[0] > 25
