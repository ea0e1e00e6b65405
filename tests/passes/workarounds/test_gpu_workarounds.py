"""Default files avoid the operators that LiteRT's GPU accelerator computes incorrectly."""

from pathlib import Path

import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from tests.oracle import floats
from tests.readers.tflite.model_builder import TFLiteModelBuilder, assert_round_trip


def list_operators(path, code):
    """Return each operator with that code, paired with its subgraph."""
    model = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes())
    return [
        (subgraph, operator)
        for subgraph in model.subgraphs
        for operator in subgraph.operators
        if model.operatorCodes[operator.opcodeIndex].builtinCode == getattr(schema.BuiltinOperator, code)
    ]


@pytest.mark.parametrize("shape", [(), (3, 4), (1, 2, 1, 2, 3)])
@pytest.mark.parametrize(("alpha", "expected_count"), [(-0.5, 0), (1.5, 0), (0.3, 1)])
def test_leaky_relu_has_a_slope_between_0_and_1(check, shape, alpha, expected_count):
    result = check(lambda x: tf.nn.leaky_relu(x, alpha), floats(*shape))
    assert result.operators.get("LEAKY_RELU", 0) == expected_count


def test_selu_has_no_leaky_relu(check):
    assert check(tf.nn.selu, floats(3, 4)).operators == {"ELU": 1, "PRELU": 1, "MUL": 1}


@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 2, 3), (5, 1, 2, 3)])
def test_loops_collect_sequences_in_rank_4_without_copying_them(check, shape):
    result = check(lambda x: tf.scan(lambda total, row: tf.tanh(total + row), x), floats(*shape))
    in_loop = [pair for pair in list_operators(result.output, "DYNAMIC_UPDATE_SLICE") if b"while" in pair[0].name]
    ((body, update),) = in_loop
    assert len(body.tensors[update.inputs[0]].shape) == 4
    assert update.inputs[0] in body.inputs
    assert update.outputs[0] in body.outputs


@pytest.mark.parametrize("keep_dims", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_runtime_weights_are_multiplied_by_batch_matmul(tmp_path, keep_dims, has_bias):
    builder = TFLiteModelBuilder()
    bias = builder.add_constant(floats(5)) if has_bias else -1
    operands = [builder.add_input([2, 3, 4]), builder.add_input([5, 4]), bias]
    options = {"keepNumDims": keep_dims, "fusedActivationFunction": 1}
    output = builder.add_tensor([2, 3, 5] if keep_dims else [6, 5])
    y = builder.add_operator("FULLY_CONNECTED", operands, output, "FullyConnectedOptions", **options)
    result, _ = assert_round_trip(builder.save(tmp_path / "m.tflite", y), floats(2, 3, 4), floats(5, 4))
    assert "FULLY_CONNECTED" not in result.operators
