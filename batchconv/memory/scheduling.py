"""Orders the operators of a graph for a low peak of live activations."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from batchconv.ir import Graph, Node
from batchconv.memory.lifetimes import compute_peak_size
from batchconv.memory.tensors import is_operator, list_activation_sizes


def schedule_nodes(graph: Graph) -> list[Node]:
    """Return the nodes of `graph` in the best of three topological orders, since finding the optimum is NP-hard."""
    nodes = list(graph)
    if graph.setup or graph.effects or any(is_operator(node) and not node.op.pure for node in graph.walk()):
        return nodes  # the graph's own order is the only record of the order of state accesses
    sizes = {node: sum(list_activation_sizes(node)) for node in nodes}
    orders = [nodes, _order_depth_first(graph, sizes), _order_greedily(graph, sizes)]
    return min(orders, key=lambda order: compute_peak_size(graph, lambda x: order if x is graph else list(x)))


def _order_depth_first(graph: Graph, sizes: Mapping[Node, int]) -> list[Node]:
    """Sethi-Ullman order: compute first the operand whose peak exceeds its result by the most."""
    peaks: dict[Node, int] = {}

    def sort_operands(operands: Sequence[Node]) -> list[Node]:
        return sorted(dict.fromkeys(operands), key=lambda x: sizes[x.producer] - peaks[x])

    for node in graph:
        live_size = peak = 0
        for operand in sort_operands(node.inputs):
            peak, live_size = max(peak, live_size + peaks[operand]), live_size + sizes[operand.producer]
        peaks[node] = max(peak, live_size + sizes[node])
    order = dict.fromkeys(graph.inputs.values())
    stack = [(node, False) for node in reversed(sort_operands(list(graph.outputs.values())))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((operand, False) for operand in reversed(sort_operands(node.inputs)))]
    return list(order)


def _order_greedily(graph: Graph, sizes: Mapping[Node, int]) -> list[Node]:
    """Run an operator that does not increase the live bytes as soon as it is ready, and others in the graph's order."""
    nodes, outputs = list(graph), set(graph.outputs.values())
    indices = {node: index for index, node in enumerate(nodes)}
    pending_operands = {node: set(node.inputs) for node in nodes}
    pending_users = defaultdict[Node, set[Node]](set)
    for node in nodes:
        for operand in node.inputs:
            pending_users[operand].add(node)
    order: dict[Node, None] = {}
    ready = [(False, indices[node]) for node in nodes if not node.inputs]

    def enqueue_node(node: Node) -> None:
        if not pending_operands[node]:
            freed_size = sum(sizes[x] for x in set(node.inputs) if len(pending_users[x]) == 1 and x not in outputs)
            heapq.heappush(ready, (sizes[node] > freed_size, indices[node]))

    while ready:
        if (node := nodes[heapq.heappop(ready)[1]]) in order:
            continue
        order[node] = None
        for operand in set(node.inputs):
            pending_users[operand].remove(node)
            if len(pending_users[operand]) == 1:
                enqueue_node(*pending_users[operand])
        for user in pending_users[node]:
            pending_operands[user].remove(node)
            enqueue_node(user)
    return list(order)
