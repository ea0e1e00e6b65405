"""Finding the tensors whose NaNs and infinities a model tests for."""

from collections.abc import Collection

from batchconv.builder.emitter import Emitter
from batchconv.builder.nonfinite import is_nonfinite_test
from batchconv.ir import GetResult, Graph, Input, Node
from batchconv.ir.types import FLOATS, RESULTS
from batchconv.ops.control import ControlFlowOp, If, While
from batchconv.ops.elementwise import ABS, LESS, SUB, Cast, Select
from batchconv.ops.reduce import REDUCE_MAX
from batchconv.passes.patterns import cache_per_graph


def _is_logsumexp_shift(node: Node) -> bool:
    """Whether `node` is `where(is_finite(max), max, 0)`. Log-sum-exp does not depend on which shift this selects."""
    match node:
        case Node(Select(), [Node(comparison, [Node(absolute, [tested]), _]), maximum, _]):
            while isinstance(tested.op, Cast) and tested is not maximum:
                tested = tested.inputs[0]
            is_maximum = tested is maximum and maximum.op.name == REDUCE_MAX.name
            return is_maximum and comparison == LESS and absolute is ABS
    return False


@cache_per_graph
def _find_tests(graph: Graph) -> set[Node]:
    tests = set(filter(is_nonfinite_test, graph))
    if tests:
        subtracted = {node.inputs[1] for node in graph if node.op.name == SUB.name}
        shifts = filter(_is_logsumexp_shift, subtracted)
        tests -= {shift.inputs[0] for shift in shifts if graph.use_counts[shift.inputs[0]] == 1}
    return tests


@cache_per_graph
def has_nonfinite_test(graph: Graph) -> bool:
    return bool(_find_tests(graph)) or any(has_nonfinite_test(inner) for node in graph for inner in node.op.subgraphs)


def has_nonfinite_test_in_signature(b: Emitter) -> bool:
    """`has_nonfinite_test` for the outermost graph that `b` is rewriting."""
    return has_nonfinite_test(b.graph) if b.outer is None else has_nonfinite_test_in_signature(b.outer[0])


class BackwardSlice:
    """The float nodes of `graph` that reach a test, or one of the outputs whose indices are in `output_indices`."""

    def __init__(self, graph: Graph, output_indices: Collection[int] = ()) -> None:
        outputs = list(graph.outputs.values())
        self.nodes = {outputs[index] for index in output_indices}
        self.nodes.update(x for test in _find_tests(graph) for x in test.inputs)
        self.subgraphs: dict[Node, list[BackwardSlice]] = {}  # for each IF and WHILE
        self._propagate(graph)
        if any(not node.op.pure and not isinstance(node.op, Input) for node in self.nodes):
            # A variable holds what the previous call assigned to it.
            self.nodes.update(x for effect in graph.effects for x in effect.inputs)
            self._propagate(graph)
        self.input_indices = {index for index, x in enumerate(graph.inputs.values()) if x in self.nodes}

    def _propagate(self, graph: Graph) -> None:
        result_indices: dict[Node, set[int]] = {}
        for node in reversed(list(graph)):
            if isinstance(node.op, ControlFlowOp):
                self._propagate_nested(node, result_indices.get(node, set()))
            elif node in self.nodes and (node.dtype in FLOATS or node.dtype is RESULTS):
                self.nodes.update(node.inputs)
                if isinstance(node.op, GetResult):
                    result_indices.setdefault(node.inputs[0], set()).add(node.op.index)

    def _propagate_nested(self, node: Node, result_indices: set[int]) -> None:
        op, operands = node.op, node.inputs
        if isinstance(op, If):
            nested, operands = [BackwardSlice(branch, result_indices) for branch in op.subgraphs], operands[1:]
            indices = nested[0].input_indices | nested[1].input_indices
        else:
            assert isinstance(op, While)
            condition = BackwardSlice(op.condition)
            indices = result_indices | condition.input_indices
            while not (body := BackwardSlice(op.body, indices)).input_indices <= indices:
                indices |= body.input_indices
            nested = [condition, body]
        self.subgraphs[node] = nested
        self.nodes.update(operands[index] for index in indices)
