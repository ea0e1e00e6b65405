"""Verification detects a wrong file, names the first mismatching tensor, and has no false positives."""

import os

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

import batchconv
from batchconv.ir import Builtin
from batchconv.ops.linear import Softmax
from batchconv.targets.litert.kernels import KERNELS
from batchconv.verify import litert_process
from tests.graphs import constant, ints, node, placeholder, write
from tests.oracle import floats
from tests.verify.faults import inject_fault


@pytest.fixture
def paths(tmp_path):
    nodes = (
        placeholder("x", -1, 4),
        node("first", "Tanh", "x"),
        node("second", "Softmax", "first"),
        node("y", "Exp", "second"),
    )
    return write(tmp_path / "m.pb", *nodes), tmp_path / "m.tflite"


def test_verification_is_enabled_by_default(paths):
    verification = batchconv.convert(*paths).verification
    assert (verification.status, verification.reference) == ("verified", "source graph")
    assert batchconv.convert(*paths, verify=False).verification.status == "skipped"


def test_a_path_that_is_not_utf_8(paths):
    output = paths[1].with_name(os.fsdecode(b"caf\xe9.tflite"))
    assert batchconv.convert(paths[0], output).verification.status == "verified"


def test_a_mismatch_names_the_first_wrong_tensor_and_keeps_the_old_file(paths, monkeypatch):
    paths[1].write_bytes(b"earlier")
    monkeypatch.setattr(Softmax, "encode", lambda op: Builtin("SOFTMAX", "SoftmaxOptions", {"beta": 1.1}))
    with pytest.raises(batchconv.ConversionError, match="Softmax 'second': verification failed: this is the first"):
        batchconv.convert(*paths)
    assert paths[1].read_bytes() == b"earlier"
    assert sorted(path.name for path in paths[1].parent.iterdir()) == ["m.pb", "m.tflite"]


def write_classifier(directory, last, gain=1):
    """Write two convolutions and a dense layer, followed by `last`.

    With a large `gain`, class 0 is always the maximum.
    """
    same = {"strides": ints(1, 1, 1, 1), "padding": {"s": b"SAME"}}
    nodes = [placeholder("x", 1, 6, 6, 2), constant("w1", floats(3, 3, 2, 4)), constant("w2", floats(2, 2, 4, 4))]
    nodes += [node("c1", "Conv2D", "x", "w1", **same), node("t", "Tanh", "c1"), node("c2", "Conv2D", "t", "w2", **same)]
    nodes += [
        constant("row", [1, -1], "int32"),
        node("flat", "Reshape", "c2", "row"),
        constant("w3", floats(144, 3) / 99),
    ]
    nodes += [
        node("dense", "MatMul", "flat", "w3"),
        constant("bias", [gain, 0, 0]),
        node("logits", "AddV2", "dense", "bias"),
    ]
    ends = {
        "Softmax": [node("y", "Softmax", "logits")],
        "ArgMax": [constant("axis", 1, "int32"), node("y", "ArgMax", "logits", "axis")],
        "Pair": [node("y", "Sin", "logits"), node("z", "Cos", "logits")],
    }
    return write(directory / "m.pb", *nodes, *ends[last])


def mutate_weight(graph, model):
    model.buffers[graph.tensors[graph.operators[0].inputs[1]].buffer].data.view("f4")[5] += 0.05


def swap_outputs(graph, model):
    y, z = model.signatureDefs[0].outputs
    y.tensorIndex, z.tensorIndex = z.tensorIndex, y.tensorIndex


def mutate_padding(graph, model):
    """A dilation of 2 pads both sides where 1 pads the end."""
    graph.operators[2].builtinOptions.dilationHFactor = 2


def mutate_last_bias(graph, model):
    dense = next(x for x in graph.operators if isinstance(x.builtinOptions, schema.FullyConnectedOptionsT))
    model.buffers[graph.tensors[dense.inputs[2]].buffer].data.view("f4")[1] += 0.01


@pytest.mark.parametrize(
    ("fault", "last", "gain", "expected_node"),
    [
        (mutate_weight, "Pair", 1, "'c1'"),
        (mutate_weight, "Softmax", 40, "'c1'"),
        (mutate_weight, "ArgMax", 40, "'c1'"),
        (swap_outputs, "Pair", 1, "output '[yz]'"),
        (mutate_padding, "Softmax", 1, "'c2'"),
        (mutate_last_bias, "Softmax", 1, "'logits'"),
    ],
)
def test_injected_faults_are_detected(tmp_path, monkeypatch, fault, last, gain, expected_node):
    source = write_classifier(tmp_path, last, gain)
    assert batchconv.convert(source, tmp_path / "m.tflite").verification.status == "verified"
    inject_fault(monkeypatch, lambda model: fault(model.subgraphs[0], model))
    with pytest.raises(batchconv.ConversionError, match=f"{expected_node}: verification failed"):
        batchconv.convert(source, tmp_path / "m.tflite")


def test_a_file_that_litert_rejects_fails(paths, monkeypatch):
    monkeypatch.setitem(KERNELS, Softmax.name, KERNELS[Softmax.name]._replace(refine_version=lambda *_: 99))
    with pytest.raises(batchconv.ConversionError, match="LiteRT cannot run the model"):
        batchconv.convert(*paths)


def test_the_runtime_is_restarted_after_it_exits(paths):
    process = litert_process.start_process().popen
    process.kill()
    process.wait()
    assert batchconv.convert(*paths).verification.status == "verified"


def test_amplified_rounding_is_not_a_mismatch(check, tmp_path):
    def apply_model(x):
        return tf.floor(tf.math.floormod(tf.matmul(tf.tanh(x), floats(64, 64)) * 1e6, 7.0))

    source, names, _ = check.export(apply_model, [floats(8, 64)])
    verification = batchconv.convert(source, tmp_path / "m.tflite", **names).verification
    assert verification.status == "verified" and "step by step" in verification.note


def test_with_no_valid_input_the_model_is_only_loaded(tmp_path):
    nodes = placeholder("i", 3, dtype="int32"), constant("far", 1000, "int32"), node("at", "Sub", "i", "far")
    source = write(tmp_path / "m.pb", *nodes, constant("table", [1, 2]), node("y", "Gather", "table", "at"))
    verification = batchconv.convert(source, tmp_path / "m.tflite").verification
    assert verification.status == "loaded" and "no valid input" in verification.note


def test_recorded_outputs_are_the_reference_where_given(paths, tmp_path):
    x = floats(3, 4)
    y = tf.exp(tf.nn.softmax(tf.tanh(x))).numpy()
    np.savez(tmp_path / "io.npz", x=x, y=y)
    assert batchconv.convert(*paths, recorded=tmp_path / "io.npz").verification.reference == "recorded outputs"
    with pytest.raises(batchconv.ConversionError, match=r"output 'y': .*differs from the recorded"):
        batchconv.convert(*paths, recorded={"x": x, "y": y + 0.1})
    with pytest.raises(batchconv.ConversionError, match="Record every input"):
        batchconv.convert(*paths, recorded={"x": x, "z": y})
