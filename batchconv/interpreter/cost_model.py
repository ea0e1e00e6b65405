"""The expected cost of evaluating a graph. Decisions that affect the output use it, since timings would vary."""

import math
from collections.abc import Sequence

from batchconv.ir import Graph, Node
from batchconv.ir.dims import is_static
from gpu_kernels import HostArray

_NODE_COST = 20_000
_ELEMENT_COST = 4
_PRODUCTS_PER_COST_UNIT = 20
_ASSUMED_ITERATION_COUNT = 30


def estimate_evaluation_cost(graph: Graph, inputs: Sequence[HostArray]) -> float:
    """Return the cost of one call of `graph` on `inputs`, in the unit of `Cost.work`."""
    size_ratios = (array.size / max(get_known_size(node), 1) for node, array in zip(graph.inputs.values(), inputs))
    return max(_estimate_graph_cost(graph, max(size_ratios, default=1)), 1.0)


def get_known_size(node: Node) -> int:
    """Return the product of the static dimensions of `node`."""
    return math.prod(dim for dim in node.shape if isinstance(dim, int))


def _estimate_graph_cost(graph: Graph, dynamic_size_factor: float) -> float:
    """`dynamic_size_factor` stands for the product of a tensor's unknown dimensions."""
    total = 0.0
    for node in graph:
        size = get_known_size(node)
        factor = 1 if is_static(node.shape) and node.type.ranked else dynamic_size_factor
        if node.inputs:
            shapes = [tuple(dim if isinstance(dim, int) else 1 for dim in x.shape) for x in node.inputs]
            product_count = node.op.estimate_cost(shapes, size).product_count
            total += (size * _ELEMENT_COST + product_count / _PRODUCTS_PER_COST_UNIT) * factor + _NODE_COST
        else:
            total += size * factor
        total += _ASSUMED_ITERATION_COUNT * sum(_estimate_graph_cost(x, dynamic_size_factor) for x in node.op.subgraphs)
    return total
