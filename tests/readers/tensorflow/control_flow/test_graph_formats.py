import re

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

from tests.oracle import floats
from tests.readers.tensorflow.control_flow.support import (
    assert_calls,
    assert_outputs,
    capture_conversion_error,
    convert_source,
    enter_tf1_graph,
    get_names,
    record_expected_calls,
    save_module,
    save_tf1,
    trace_function,
    v1,
    write_graph,
)

X, W = floats(2, 6), floats(6, 4)
KEY = "serving_default"


def build_network(**variable):
    x = v1.placeholder(tf.float32, [None, 6], "x")
    weights = v1.get_variable("w", [6, 4], initializer=v1.random_uniform_initializer(seed=1), **variable)
    with tf.device("/cpu:1"):
        bias = v1.get_variable("b", initializer=floats(4))
    return x, tf.add(x @ tf.convert_to_tensor(weights), bias, "y")


@pytest.mark.parametrize("form", ["checkpoint", "saved_model"])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "variable", [{"use_resource": False}, {"use_resource": True}, {"partitioner": v1.fixed_size_partitioner(3)}]
)
def test_tf1_variables(tmp_path, form, sharded, variable):
    with enter_tf1_graph(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        x, y = build_network(**variable)
        session.run(v1.global_variables_initializer())
        saver, expected = v1.train.Saver(sharded=sharded), session.run(y, {x: X})
        if form == "checkpoint":
            saver.save(session, str(tmp_path / "model"))
        source = (
            tmp_path / "model.meta"
            if form == "checkpoint"
            else save_tf1(session, tmp_path, {"x": x}, {"y": y}, saver=saver)
        )
    assert len(list(tmp_path.rglob("*.data-*"))) == (2 if sharded else 1)
    assert_outputs(convert_source(source), {"x": X}, {"y": expected})


def test_a_training_graph_lists_its_candidates(tmp_path):
    with enter_tf1_graph(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        x, y = build_network()
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(v1.placeholder(tf.int32, [None]), y)
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(loss))
        session.run(v1.global_variables_initializer())
        expected = session.run(y, {x: X})
        v1.train.Saver().save(session, str(tmp_path / "model"))
    assert "Candidates: 'y'" in str(capture_conversion_error(tmp_path / "model.meta"))
    assert_outputs(convert_source(tmp_path / "model.meta", outputs=["y"]), {"x": X}, {"y": expected})


def test_a_graph_that_was_never_frozen(tmp_path):
    with enter_tf1_graph() as graph:
        build_network()
    error = capture_conversion_error(write_graph(graph, tmp_path))
    assert {problem.origin.name for problem in error.problems} == {"w", "b"}
    assert "never frozen" in str(error)


def test_signatures_share_their_weights(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(floats(128, 128))
    first, second = (trace_function(lambda x, f=f: {"y": f(x @ module.w)}, x=[1, 128]) for f in (tf.tanh, tf.sigmoid))
    source = save_module(module, tmp_path, first=first, second=second)
    result = convert_source(source)
    assert result.bytes < 1.2 * 128 * 128 * 4
    assert_calls(
        result, record_expected_calls(source, [(key, {"x": floats(1, 128) / 8}) for key in ("first", "second")])
    )
    assert "Did you mean 'second'" in str(capture_conversion_error(source, signatures=["secnd"]))


def test_variables_of_one_name(tmp_path):
    module = tf.Module()
    module.a, module.b = tf.Variable(2.0, name="same"), tf.Variable(5.0, name="same")
    source = save_module(
        module, tmp_path, serving_default=trace_function(lambda x: {"y": x * module.b - module.a}, x=[2, 6])
    )
    assert_outputs(convert_source(source), {"x": X}, {"y": X * 5 - 2})


def test_signature_defaults(tmp_path):
    source = save_module(
        tf.Module(), tmp_path, serving_default=trace_function(lambda x, gain: {"y": x * gain}, x=[2, 6], gain=[])
    )
    model = saved_model_pb2.SavedModel.FromString((source / "saved_model.pb").read_bytes())
    model.meta_graphs[0].signature_def[KEY].defaults["gain"].CopyFrom(tf.make_tensor_proto(3.0))
    (source / "saved_model.pb").write_bytes(model.SerializeToString())
    result = convert_source(source)
    assert "'gain' must be fed" in result.warnings[0]
    assert_outputs(result, {"x": X, "gain": np.float32(2)}, {"y": X * 2})
    assert_outputs(convert_source(source, inputs=["x"]), {"x": X}, {"y": X * 3})
    assert_outputs(convert_source(source, constants={"gain": 4}), {"x": X}, {"y": X * 4})


@pytest.fixture
def chain(tmp_path):
    with enter_tf1_graph() as graph:
        left, right = tf.split(tf.exp(v1.placeholder(tf.float32, [2, 6], "x"), "grown"), 2, 1, name="halves")
        tf.subtract(left, right, "y")
    return write_graph(graph, tmp_path)


def test_a_text_graph(chain):
    text = chain.with_suffix(".pbtxt")
    text.write_text(text_format.MessageToString(v1.GraphDef.FromString(chain.read_bytes())))
    assert_outputs(convert_source(text), {"x": X}, {"y": np.exp(X[:, :3]) - np.exp(X[:, 3:])})


def test_subgraph_extraction(chain):
    assert_outputs(convert_source(chain, inputs=["grown"]), {"grown": X}, {"y": X[:, :3] - X[:, 3:]})
    assert_outputs(convert_source(chain, outputs=["halves:1"]), {"x": X}, {"halves:1": np.exp(X[:, 3:])})
    feeds = {"x": X, "halves:1": X[:, :3]}
    assert_outputs(convert_source(chain, inputs=list(feeds)), feeds, {"y": np.exp(X[:, :3]) - X[:, :3]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["groan"]}, "Did you mean 'grown'"),
        ({"inputs": ["X"]}, "Did you mean 'x'"),
        ({"outputs": ["halves:2"]}, "does not exist"),
        ({"inputs": ["x:1"]}, "no output 1"),
        ({"inputs": ["x", "x:0"]}, "listed twice"),
        ({"inputs": ["halves"]}, "not among the inputs"),
        ({"rnn_states": {"grown": "nothing"}}, "no such tensor"),
    ],
)
def test_invalid_tensor_names_are_rejected(chain, options, message):
    assert message in str(capture_conversion_error(chain, **options))


def test_output_inference_ignores_control_flow_sinks(tmp_path):
    with enter_tf1_graph() as graph:
        x, _ = v1.placeholder(tf.float32, [2, 6], "x"), v1.placeholder(tf.float32, [1], "unused")
        mapped = tf.map_fn(lambda row: tf.cond(row[0] > 0, lambda: row, lambda: -row), x)
        tf.group(tf.add(mapped, v1.placeholder_with_default(1.0, [], "offset"), "y"))
        tf.math.top_k(x, 2, name="top")
    signature = convert_source(write_graph(graph, tmp_path)).signatures[KEY]
    assert (get_names(signature.inputs), get_names(signature.outputs)) == (["x", "unused"], ["y", "top", "top:1"])


def parse_and_classify(examples):
    features = tf.io.parse_example(examples, {"pixels": tf.io.FixedLenFeature([6], tf.float32)})
    scores = tf.nn.softmax(features["pixels"] @ W)
    return {"scores": scores, "text": tf.as_string(tf.argmax(scores, 1))}


@pytest.mark.parametrize("form", ["graphdef", "saved_model"])
def test_suggested_subgraph_converts(tmp_path, form):
    if form == "graphdef":
        with enter_tf1_graph() as graph:
            parse_and_classify(v1.placeholder(tf.string, [None], "examples"))
        source = write_graph(graph, tmp_path)
    else:
        source = save_module(
            tf.Module(), tmp_path, serving_default=trace_function(parse_and_classify, examples=([None], tf.string))
        )
    error = capture_conversion_error(source)
    assert [problem.origin.op for problem in error.problems] == ["ParseExampleV2", "AsString", "signature"]
    subgraph_options = {
        option: value.split(",") for option, value in re.findall(r"--(\w+) (\S+)", error.problems[-1].hint)
    }
    scores = tf.nn.softmax(X @ W).numpy()
    expected = {name: scores.argmax(1) if "ArgMax" in name else scores for name in subgraph_options["outputs"]}
    assert_outputs(convert_source(source, **subgraph_options), {subgraph_options["inputs"][0]: X}, expected)


def test_empty_subgraph_is_not_suggested(tmp_path):
    with enter_tf1_graph() as graph:
        tf.linalg.sqrtm(v1.placeholder(tf.float32, [2, 2], "x"), "y")
    assert [problem.origin.op for problem in capture_conversion_error(write_graph(graph, tmp_path)).problems] == [
        "MatrixSquareRoot"
    ]


def write_call_graph(tmp_path, callees):
    """Write a graph that calls f0, where function i calls the functions numbered `callees[i]` in sequence."""
    call = "op: 'PartitionedCall' attr { key: 'f' value { func { name: 'f%d' } } }"
    functions = []
    for number, called in enumerate(callees):
        values = ["x", *(f"n{i}:output:0" for i in range(len(called)))]
        nodes = [f"node_def {{ name: 'n{i}' input: '{values[i]}' {call % f} }}" for i, f in enumerate(called)]
        signature = f"signature {{ name: 'f{number}' input_arg {{ name: 'x' }} output_arg {{ name: 'y' }} }}"
        functions.append(f"function {{ {signature} {' '.join(nodes)} ret {{ key: 'y' value: '{values[-1]}' }} }}")
    text = f"""node {{ name: 'x' op: 'Placeholder' attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }} }}
        node {{ name: 'y' input: 'x' {call % 0} }} library {{ {" ".join(functions)} }}"""
    return write_graph(text_format.Parse(text, v1.GraphDef()), tmp_path)


@pytest.mark.parametrize(
    ("callees", "message"),
    [
        ([[1], [0]], "calls itself"),
        ([[7]], "is not in the function library"),
        ([*([i + 1] for i in range(150)), []], "nested"),
        ([*([i + 1] for i in range(2000)), []], "nested"),
        ([*([i + 1] * 2 for i in range(60)), []], "more than 1,000,000 nodes"),
    ],
)
def test_invalid_call_graphs_are_rejected(tmp_path, callees, message):
    assert message in str(capture_conversion_error(write_call_graph(tmp_path, callees), outputs=["y"]))


def test_a_graph_deeper_than_the_recursion_limit(tmp_path):
    definition = v1.GraphDef()
    definition.node.add(name="n0", op="Placeholder").attr["dtype"].type = 1
    for depth in reversed(range(3000)):
        definition.node.add(name=f"n{depth + 1}", op="Abs" if depth % 2 else "Neg", input=[f"n{depth}"])
    result = convert_source(write_graph(definition, tmp_path), input_shapes={"n0": [2, 6]})
    assert_outputs(result, {"n0": X}, {"n3000": np.abs(X)})


def test_cycle_is_rejected(chain):
    definition = v1.GraphDef.FromString(chain.read_bytes())
    next(node for node in definition.node if node.name == "grown").input[0] = "y"
    assert "depends on itself" in str(capture_conversion_error(write_graph(definition, chain.parent), outputs=["y"]))
