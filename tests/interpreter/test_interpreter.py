"""An interpreter owns its state, observer and limits, and passes them to nested graphs."""

import numpy as np
import pytest

from batchconv.builder import Builder
from batchconv.interpreter import Deadline, Interpreter, InvalidValues, ResourceLimitError, ResourceLimits
from batchconv.interpreter.batching import can_batch
from batchconv.ir import Builtin, GetResult, Graph, TensorType
from batchconv.ir.types import F32, I32
from batchconv.ops.control import While
from batchconv.ops.elementwise import ADD, LESS
from batchconv.ops.linear import FullyConnected
from batchconv.ops.opaque import Opaque
from batchconv.ops.random import RandomUniform
from batchconv.ops.state import AssignVariable, ReadVariable, VarHandle

SCALAR = TensorType(F32, ())


def build_unary_graph(emit_output, input_type=SCALAR):
    builder = Builder()
    x = builder.input(input_type)
    return Graph({"x": x}, {"y": emit_output(builder, x)})


def build_loop(step):
    """Return a graph that adds `step` to its input until it reaches 3, and the loop's body."""
    condition = build_unary_graph(lambda b, x: b.emit(LESS, x, b.const(3, F32)))
    body = build_unary_graph(lambda b, x: b.emit(ADD, x, b.const(step, F32)))
    return build_unary_graph(lambda b, x: b.emit_results(While(condition, body), x)[0]), body


def test_variables_persist_within_one_interpreter_only():
    write = build_unary_graph(lambda b, x: b.emit(AssignVariable(), b.emit(VarHandle("v")), x))
    read = build_unary_graph(lambda b, x: b.emit(ReadVariable(SCALAR), b.emit(VarHandle("v"))))
    first, second = Interpreter(), Interpreter()
    first.run(write, [np.float32(1)])
    second.run(write, [np.float32(2)])
    assert [interpreter.run(read, [np.float32(0)]) for interpreter in (first, second)] == [[1], [2]]
    assert not can_batch(write)
    with pytest.raises(InvalidValues):
        Interpreter().run(read, [np.float32(0)])


def test_random_ops_depend_on_the_seed_and_advance_between_calls():
    builder = Builder()
    graph = Graph({}, {"y": builder.emit(RandomUniform(), builder.const([4], I32))})
    interpreter = Interpreter(seed=1)
    first, second = (interpreter.run(graph, [])[0].tolist() for _ in range(2))
    assert first != second
    assert Interpreter(seed=1).run(graph, [])[0].tolist() == first
    assert Interpreter(seed=2).run(graph, [])[0].tolist() != first


def test_the_observer_sees_and_replaces_values_in_nested_graphs():
    graph, body = build_loop(step=1)
    observed = []

    def replace_body_output(node, value):
        if node is not body.outputs["y"]:
            return value
        observed.append(value.item())
        return value * 2

    assert Interpreter(observer=replace_body_output).run(graph, [np.float32(0)]) == [6]
    assert observed == [1, 3]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"deadline": Deadline(0)}, InvalidValues, "did not finish in time"),
        ({"deadline": Deadline(0, lambda: TimeoutError("custom"))}, TimeoutError, "custom"),
        ({"limits": ResourceLimits(1e7, 1 << 20)}, ResourceLimitError, "estimated work exceeds"),
    ],
)
def test_an_infinite_loop_is_stopped(arguments, error_type, message):
    graph, _ = build_loop(step=0)
    with pytest.raises(error_type, match=message):
        Interpreter(**arguments).run(graph, [np.float32(0)])


def test_an_opaque_op_requires_a_runner():
    op = Opaque(Builtin("MYSTERY"), 1, 1, TensorType.from_results(SCALAR))
    graph = build_unary_graph(lambda b, x: b.create_node(GetResult(0), [b.create_node(op, [x], op.type)], SCALAR))
    interpreter = Interpreter(opaque_op_runner=lambda op, xp, operands: [xp.negative(operands[0])])
    assert interpreter.run(graph, [np.float32(2)]) == [-2]
    with pytest.raises(NotImplementedError):
        Interpreter().run(graph, [np.float32(2)])


def test_run_batch_matches_separate_runs():
    generator = np.random.default_rng(0)
    weights, bias = generator.normal(size=(5, 4)), generator.normal(size=5)
    dense = build_unary_graph(
        lambda b, x: b.emit(FullyConnected(), x, b.const(weights, F32), b.const(bias, F32)), TensorType(F32, (2, 4))
    )
    for graph, shape in ((dense, (2, 4)), (build_loop(step=1)[0], ())):
        samples = [[np.asarray(generator.normal(size=shape), F32)] for _ in range(3)]
        (actual,) = Interpreter().run_batch(graph, samples)
        np.testing.assert_allclose(actual.values, [Interpreter().run(graph, sample)[0] for sample in samples], 1e-5)
