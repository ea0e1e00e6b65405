"""Giving each output of a model a distinct tensor."""

from dataclasses import replace

from batchconv.builder import Builder, Context
from batchconv.diagnostics import Origin
from batchconv.ir import Graph, Node
from batchconv.ops.opaque import VariableTensor
from batchconv.ops.shape import Reshape


def separate_outputs(graph: Graph, context: Context) -> Graph:
    """Give every output a distinct computed tensor, since a tensor has only one name."""
    b, outputs = Builder(context), dict[str, Node]()
    output_nodes = set[Node]()
    for name, node in graph.outputs.items():
        # A variable tensor is written by the op that reads it, and a copy could be made before that.
        written = node.inputs or isinstance(node.op, VariableTensor)
        if (not written and graph.inputs.get(name) is not node) or node in output_nodes:
            b.origin = Origin(name, "output")
            node = b.create_node(Reshape(), [node, b.shape_of(node)], node.type)
        output_nodes.add(node)
        outputs[name] = node
    return graph if outputs == graph.outputs else replace(graph, outputs=outputs)
