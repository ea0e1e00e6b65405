"""The dependencies between a loop's values, and its trip count."""

from collections.abc import Collection, Iterable

from batchconv.builder.outlining import create_subgraph
from batchconv.interpreter import Interpreter, InvalidValues
from batchconv.ir import Graph, Node
from batchconv.ops.control import While


def list_inputs(graph: Graph) -> list[Node]:
    return list(graph.inputs.values())


def list_outputs(graph: Graph) -> list[Node]:
    return list(graph.outputs.values())


def find_live_indices(loop: While, used_indices: Iterable[int] = ()) -> list[int]:
    """Return the indices of the loop values on which the condition or the results at `used_indices` depend."""
    live_indices = _find_used_inputs(loop.condition).union(used_indices)
    outputs = list_outputs(loop.body)
    while True:
        body = create_subgraph(list_inputs(loop.body), [outputs[index] for index in live_indices])
        if (required_indices := _find_used_inputs(body)) <= live_indices:
            return sorted(live_indices)
        live_indices |= required_indices


def select_loop_values(loop: While, indices: Collection[int]) -> While:
    """Return `loop` with only the values at `indices`, which must depend on no other value."""

    def select(nodes: list[Node]) -> list[Node]:
        return [nodes[index] for index in indices]

    return While(
        create_subgraph(select(list_inputs(loop.condition)), list_outputs(loop.condition)),
        create_subgraph(select(list_inputs(loop.body)), select(list_outputs(loop.body))),
    )


def count_iterations(node: Node, max_count: int) -> int | None:
    """Return the trip count of the WHILE `node`, or None if it depends on run-time values or exceeds `max_count`."""
    assert isinstance(node.op, While)
    indices = find_live_indices(node.op)
    counter = select_loop_values(node.op, indices)
    if not all(node.inputs[index].is_constant for index in indices):
        return None
    if not counter.pure or any(x.op.subgraphs for graph in counter.subgraphs for x in graph):
        return None
    interpreter, values = Interpreter(), [node.inputs[index].value for index in indices]
    try:
        for count in range(max_count + 1):
            if not interpreter.run(counter.condition, values)[0].item():
                return count
            values = interpreter.run(counter.body, values)
    except InvalidValues:  # the loop fails at run time too
        pass
    return None


def _find_used_inputs(graph: Graph) -> set[int]:
    return {index for index, node in enumerate(graph.inputs.values()) if graph.use_counts[node]}
