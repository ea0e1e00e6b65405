"""The operator order, the offline plan and the arena estimate, against TFLite Micro."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import batchconv
from tests.micro_models import Network, run_in_arena
from tests.target_runtimes import convert_on_target


def list_metadata(path):
    return [entry.name for entry in schema.ModelT.InitFromPackedBuf(Path(path).read_bytes()).metadata]


def create_branches():
    """Return a network whose second branch has the higher peak, so that it should run first."""
    network = Network(1, 16, 16, 1)
    first = network.add_convolution("x", 3, 1, 8)
    second = network.add_convolution(network.add_node("Relu", network.add_convolution("x", 3, 1, 64)), 3, 64, 8)
    network.add_node("Mul", first, second)
    return network


def create_long_chain():
    """Return a network for which the runtime's temporary planning data exceeds the activations."""
    network, x = Network(1, 4), "x"
    for index in range(100):
        x = network.add_node(("Tanh", "Sigmoid")[index % 2], x)
    return network


def create_reduction():
    network = Network(1, 8, 8, 4)
    mean = network.add_node("Mean", network.add_convolution("x", 3, 4, 64), network.add_constant([1, 2], "int32"))
    network.add_node(
        "Softmax", network.add_node("MatMul", mean, network.add_constant(network.random.normal(size=(64, 9))))
    )
    return network


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("create_network", [create_branches, create_long_chain, create_reduction])
def test_estimate_is_sufficient_and_close(tmp_path, create_network, is_quantized):
    network = create_network()
    options = network.create_int8_options() if is_quantized else {}
    result = convert_on_target(network.write_graph(tmp_path), tmp_path / "out.tflite", "micro", **options)
    size = result.target.arena_bytes
    np.testing.assert_array_equal(run_in_arena(result.output, size), run_in_arena(result.output, 1 << 20))
    if create_network is not create_long_chain:
        assert size - 2048 < result.target.measured_arena_bytes <= size


REPEATED_LAYERS = {
    "dense": lambda n, x: n.add_node("Tanh", n.add_node("MatMul", x, n.add_constant(n.random.normal(size=(8, 8))))),
    "gather": lambda n, x: n.add_node("GatherV2", x, *(n.add_constant(v, "int32") for v in ([7, *range(7)], 1))),
    "strided_slice": lambda n, x: n.add_node(
        "ConcatV2",
        *[n.add_node("StridedSlice", x, *(n.add_constant(v, "int32") for v in ([0, 0], [64, 8], [1, 2])))] * 2,
        n.add_constant(1, "int32"),
    ),
}


@pytest.mark.parametrize("layer", REPEATED_LAYERS)
def test_operator_state_is_not_underestimated(tmp_path, layer):
    network, x = Network(64, 8), "x"
    for _ in range(100):  # so that an error for each operator exceeds the fixed margin
        x = REPEATED_LAYERS[layer](network, x)
    network.add_node("MatMul", x, network.add_constant(np.ones((8, 256))))
    result = batchconv.convert(network.write_graph(tmp_path), tmp_path / "out", target="micro", verify=False)
    assert run_in_arena(result.output, result.target.arena_bytes).shape == (64, 256)


def test_branch_with_the_higher_peak_runs_first(tmp_path):
    result = batchconv.convert(create_branches().write_graph(tmp_path), tmp_path / "out", target="micro", verify=False)
    assert result.target.activation_bytes == 16 * 16 * 4 * (1 + 64 + 8)


def test_reshape_shares_memory_with_its_operand(tmp_path):
    network = Network(1, 16, 16, 1)
    network.add_node("Reshape", network.add_convolution("x", 3, 1, 8), network.add_constant([1, -1], "int32"))
    result = convert_on_target(network.write_graph(tmp_path), tmp_path / "out.tflite", "micro")
    assert result.target.activation_bytes == 16 * 16 * 4 * (1 + 8)


@pytest.mark.parametrize("target", ["cpu", "gpu", "ethos-u", "micro"])
def test_plan_of_a_source_is_never_copied(tmp_path, target):
    network = create_branches()
    options = {"verify": False, **network.create_int8_options()}
    source = batchconv.convert(network.write_graph(tmp_path), tmp_path / "a.tflite", target="micro", **options).output
    result = batchconv.convert(source, tmp_path / "b.tflite", target=target, verify=False)
    assert list_metadata(source).count(b"OfflineMemoryAllocation") == 1
    assert list_metadata(result.output).count(b"OfflineMemoryAllocation") == (target == "micro")
