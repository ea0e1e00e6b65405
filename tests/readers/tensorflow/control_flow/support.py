import contextlib

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import batchconv
from tests.oracle import RESOLVERS, assert_matches

v1 = tf.compat.v1
FORMS = ["tf1", "graphdef", "saved_model"]
I32 = np.int32


@contextlib.contextmanager
def enter_tf1_graph(frames=True):
    """Enter a new default graph, which uses Switch and Merge if `frames` is true."""
    if frames:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def write_graph(graph, directory, name="graph.pb"):
    definition = graph.as_graph_def() if isinstance(graph, tf.Graph) else graph
    (directory / name).write_bytes(definition.SerializeToString())
    return directory / name


def convert_source(source, **options):
    return batchconv.convert(source, source.with_name(source.name + ".tflite"), **options)


def capture_conversion_error(source, **options):
    with pytest.raises(batchconv.ConversionError) as caught:
        convert_source(source, **options)
    return caught.value


def assert_calls(result, calls):
    """Run each `(signature, feeds, expected)` of `calls` in order on one interpreter, so that state persists."""
    for resolver in RESOLVERS:
        interpreter = Interpreter(model_path=result.output, experimental_op_resolver_type=resolver)
        runners = {key: interpreter.get_signature_runner(key) for key, _, _ in calls}
        for key, feeds, expected in calls:
            actual = runners[key](**{name: np.asarray(value) for name, value in feeds.items()})
            assert actual.keys() == expected.keys()
            for name, expected_value in expected.items():
                assert_matches(actual[name], expected_value)


def assert_outputs(result, feeds, expected):
    assert_calls(result, [("serving_default", feeds, expected)])


def save_module(module, directory, **signatures):
    tf.saved_model.save(module, str(directory / "model"), signatures=signatures)
    return directory / "model"


def record_expected_calls(path, calls):
    """Return `calls` for `assert_calls`, with the expected outputs from the SavedModel at `path`, freshly loaded."""
    model = tf.saved_model.load(str(path))
    call_outputs = [model.signatures[key](**{n: tf.constant(x) for n, x in feeds.items()}) for key, feeds in calls]
    return [(*call, {name: y.numpy() for name, y in outputs.items()}) for call, outputs in zip(calls, call_outputs)]


def trace_function(function, **specs):
    return tf.function(function, autograph=False).get_concrete_function(
        *(tf.TensorSpec(*(spec if isinstance(spec, tuple) else (spec,)), name=name) for name, spec in specs.items())
    )


def save_tf1(session, directory, inputs, outputs, **save_options):
    builder = v1.saved_model.Builder(str(directory / "model"))
    signatures = {"serving_default": v1.saved_model.predict_signature_def(inputs, outputs)}
    builder.add_meta_graph_and_variables(session, ["serve"], signatures, **save_options)
    builder.save()
    return directory / "model"


def get_names(endpoints):
    return [endpoint.name for endpoint in endpoints]
