"""An evaluator takes the float reference of a sample from an earlier evaluator of the same graph."""

import tensorflow as tf

from batchconv.interpreter import Interpreter
from batchconv.quantize import accuracy
from tests.oracle import floats
from tests.quantize.quantized import Source, create_samples, create_weights


def test_reuse_saves_evaluations_and_changes_no_result(check, monkeypatch):
    source = Source(check, lambda x: tf.nn.softmax(x @ create_weights(32, 32)), floats(1, 32))
    run, calls = Interpreter.run, []
    monkeypatch.setattr(Interpreter, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))

    def convert():
        calls.clear()
        file = source.quantize("int8", calibration=create_samples((1, 32), count=100), verify=False)
        return len(calls), file.report, file.path.read_bytes()

    call_count, *results = convert()
    monkeypatch.setattr(accuracy, "can_batch", lambda graph: False)  # as for a stateful graph
    baseline_count, *expected = convert()
    assert results == expected
    assert baseline_count - call_count == 64
