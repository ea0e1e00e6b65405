"""Traversing and rebuilding a graph and its subgraphs, without rewrite rules or type inference."""

from collections import defaultdict
from collections.abc import Callable

from batchconv.builder import Builder
from batchconv.ir import Graph, Node, Op, TensorType
from batchconv.ir.types import F32
from batchconv.ops.lstm import SequenceLstm
from batchconv.ops.quantization import DEQUANTIZE

# Receives a node with its rebuilt op and operands. Returns its replacement, or None to keep the op.
NodeRewriter = Callable[[Node, Op, tuple[Node, ...]], Node | None]


def rebuild(graph: Graph, b: Builder, rewrite_node: NodeRewriter, rebuilt: dict[Node, Node] | None = None) -> Graph:
    """Apply `rewrite_node` to each node of `graph`, and record each node's replacement in `rebuilt`."""
    rebuilt = {} if rebuilt is None else rebuilt
    for node in graph:
        if node in rebuilt:
            continue
        op = node.op
        if op.subgraphs:
            op = op.replace_subgraphs(*(rebuild(nested, b, rewrite_node, rebuilt) for nested in op.subgraphs))
        b.origin, inputs = node.origin, tuple([rebuilt[operand] for operand in node.inputs])
        is_unchanged = op is node.op and inputs == node.inputs
        rebuilt[node] = rewrite_node(node, op, inputs) or (
            node if is_unchanged else b.create_node(op, inputs, node.type)
        )
    return graph.remap(rebuilt)


def emit_dequantize(b: Builder, quantized_node: Node) -> Node:
    return b.create_node(
        DEQUANTIZE, [quantized_node], TensorType(F32, quantized_node.shape, ranked=quantized_node.type.ranked)
    )


def is_real(node: Node) -> bool:
    """Return whether `node` is a float32 tensor, or has one among its results."""
    return node.dtype == F32 or any(result.dtype == F32 for result in node.type.results)


def get_activation_operands(node: Node) -> list[Node]:
    """Return the float operands of `node` that are computed at run time."""
    return [operand for operand in node.inputs if is_real(operand) and not operand.is_constant]


class UseMap:
    """All nodes in topological order, and the users that read each node's values."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(dict.fromkeys(graph.walk()))
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        self.outputs = set(graph.outputs.values())
        self.nested_outputs = set[Node]()
        for node in self.nodes:
            if not node.op.reads_shape_only:
                for operand in node.inputs:
                    self.users[operand].append(node)
            for nested in node.op.subgraphs:
                self.nested_outputs.update(nested.outputs.values())

    def is_graph_output(self, node: Node) -> bool:
        """Return whether `node` is an output of the graph or of a subgraph, such as the step of a fused LSTM."""
        return node in self.outputs or node in self.nested_outputs or isinstance(node.op, SequenceLstm)


def skip_views(node: Node) -> Node:
    while node.op.is_view:
        node = node.inputs[0]
    return node
