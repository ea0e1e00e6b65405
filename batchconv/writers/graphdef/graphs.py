"""Graph export. Loops and branches use TensorFlow 1 control flow, which needs no function library."""

from collections.abc import Sequence

from batchconv.diagnostics import DiagnosticError, Problem
from batchconv.ir import GetResult, Graph, Node, NoValue
from batchconv.ir.types import BOOL
from batchconv.ops.control import If, While
from batchconv.writers.graphdef.exporters import export_node
from batchconv.writers.graphdef.nodes import NodeWriter, Tensor


class GraphWriter:
    def __init__(self, writer: NodeWriter) -> None:
        self._writer = writer
        self.problems: list[Problem] = []

    def write(self, graph: Graph, inputs: Sequence[Tensor], pivot: Tensor | None = None) -> list[Tensor]:
        """Write `graph` and return its outputs. A control edge from `pivot` puts constants in its loop or branch."""
        writer = self._writer
        outer = writer.tensors, writer.pivot, writer.stem
        writer.tensors, writer.pivot = dict(zip(graph.inputs.values(), inputs)), pivot
        nested: dict[Node, list[Tensor]] = {}
        for node in graph:
            writer.stem = node.origin.name
            try:
                if node.type.quant:
                    raise DiagnosticError("a GraphDef cannot hold a quantized tensor")
                if isinstance(node.op, While):
                    nested[node] = self._write_loop(node.op, [writer.get_tensor(x) for x in node.inputs])
                elif isinstance(node.op, If):
                    nested[node] = self._write_branch(node.op, *(writer.get_tensor(x) for x in node.inputs))
                elif isinstance(node.op, GetResult):
                    producer, index = node.inputs[0], node.op.index
                    result = (
                        nested[producer][index] if producer in nested else _get_port(writer.tensors[producer], index)
                    )
                    writer.tensors[node] = result._replace(dtype=node.dtype)
                elif not (node.is_constant or node in writer.tensors or isinstance(node.op, NoValue)):
                    writer.tensors[node] = export_node(writer, node)
            except DiagnosticError as error:
                self.problems.append(error.to_problem(node.origin))
                writer.tensors[node] = Tensor("", node.dtype)
        results = [writer.get_tensor(node) for node in graph.outputs.values()]
        writer.tensors, writer.pivot, writer.stem = outer
        return results

    def _write_loop(self, op: While, initial: list[Tensor]) -> list[Tensor]:
        writer = self._writer
        frame = writer.reserve_name(f"{writer.stem}/frame")
        back_edges = [Tensor(writer.reserve_name(f"{writer.stem}/next"), x.dtype) for x in initial]
        entered = [writer.apply("Enter", x, frame_name=frame) for x in initial]
        merged = [writer.apply("Merge", x, back_edge, N=2) for x, back_edge in zip(entered, back_edges)]
        (condition,) = self.write(op.condition, merged, writer.apply("Identity", merged[0]))
        outer, writer.pivot = writer.pivot, merged[0]
        loop_condition = writer.add("LoopCond", BOOL, [writer.reshape(condition)])
        writer.pivot = outer
        switches = [writer.apply("Switch", x, loop_condition) for x in merged]
        values = [writer.apply("Identity", _get_port(switch, 1)) for switch in switches]
        for result, back_edge in zip(self.write(op.body, values, values[0]), back_edges):
            writer.apply("NextIteration", result, name=back_edge.name)
        return [writer.apply("Exit", switch) for switch in switches]

    def _write_branch(self, op: If, predicate: Tensor, *operands: Tensor) -> list[Tensor]:
        writer = self._writer
        scalar = writer.get_tensor(writer.reshape(predicate))
        switches = [writer.apply("Switch", x, scalar) for x in (scalar, *operands)]
        branch_outputs = []
        for port, graph in enumerate((op.otherwise, op.then)):
            pivot, *values = (writer.apply("Identity", _get_port(switch, port)) for switch in switches)
            branch_outputs.append(self.write(graph, values, pivot))
        return [writer.apply("Merge", *pair, N=2) for pair in zip(*branch_outputs)]


def _get_port(tensor: Tensor, index: int) -> Tensor:
    return tensor._replace(name=f"{tensor.name}:{index}")
