"""The conversion pipeline dispatches to the kernels."""

import json

import numpy as np
import pytest

import batchconv

tf = pytest.importorskip("tensorflow")


def compute_foldable_model(x):
    weights = tf.constant(np.linspace(0.5, 2, 200 * 100, dtype=np.float32).reshape(200, 100))
    return tf.matmul(x, tf.sqrt(weights) * 0.5) + tf.reduce_sum(weights, 0) * tf.negative(3.0)


def test_device_cuda_runs_folds_and_buffer_checks_on_the_kernels(check, host_gpu):
    x = np.ones((1, 200), np.float32)
    on_gpu, on_cpu = check(compute_foldable_model, x, device="cuda"), check(compute_foldable_model, x, device="cpu")
    assert on_gpu.backend == "cupy" and on_cpu.backend == "numpy"
    assert on_gpu.work.keys() == {"folds", "buffer_checks"}
    assert all(counts.keys() == {"cupy"} for counts in on_gpu.work.values()), json.dumps(on_gpu.work)
    with open(on_gpu.output, "rb") as first, open(on_cpu.output, "rb") as second:
        assert first.read() == second.read()


def test_device_cuda_without_a_gpu_is_a_clear_error(check, monkeypatch):
    monkeypatch.setattr("gpu_kernels.cuda.open_backend", lambda: None)
    with pytest.raises(batchconv.ConversionError, match="needs CuPy and a CUDA GPU"):
        check(tf.abs, np.ones(2, np.float32), device="cuda")
