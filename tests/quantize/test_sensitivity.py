"""The per-layer sensitivity table, in `Result.quantization` and in `--explain`."""

import json

import numpy as np
import tensorflow as tf

from batchconv.cli.convert import format_explanation
from tests.oracle import floats
from tests.quantize.quantized import Source, create_samples, create_weights


def compute_with_sensitive_layer(x):
    x = tf.tanh(x @ create_weights(64, 64, seed=1))
    # The outlier row sets each channel's scale, and multiplies only zeros.
    weights = np.concatenate([create_weights(64, 64, seed=2), np.full((1, 64), 100, np.float32)])
    x = tf.tanh(tf.matmul(tf.pad(x, [[0, 0], [0, 1]]), weights, name="sensitive"))
    return x @ create_weights(64, 64, seed=3)


def test_most_sensitive_layer_is_listed_first(check):
    source = Source(check, compute_with_sensitive_layer, floats(4, 64))
    file = source.quantize("dynamic", calibration=create_samples((4, 64)))
    first, *others = json.loads(json.dumps(file.report["sensitivity"], allow_nan=False))
    assert "sensitive" in first["name"]
    assert (first["quantized"], first["group_size"], first["promoted"]) == ("weights", 1, True)
    assert abs(first["snr_db"] - file.report["outputs"][0]["unguarded_snr_db"]) < 1
    assert len(others) == 2
    assert all(row["snr_db"] > 30 and not row["promoted"] for row in others)
    table = format_explanation(file.result).partition("Layer sensitivity")[2].splitlines()
    assert first["name"] in table[2] and str(first["snr_db"]) in table[2]


def test_table_is_empty_without_a_search(check):
    file = Source(check, lambda x: x @ create_weights(64, 64), floats(4, 64)).quantize("dynamic")
    assert file.report["sensitivity"] == []
    assert "Layer sensitivity: not measured" in format_explanation(file.result)
