"""Data and control dependencies between nodes, through loops, branches and variables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from batchconv.ir import GetResult, Graph, Node
from batchconv.ops.control import If, While
from batchconv.ops.opaque import Opaque
from batchconv.ops.state import AssignVariable, ReadVariable, VarHandle


class Dataflow:
    """The dependency graph of a graph and its subgraphs. Each result of a WHILE or IF has its own dependencies."""

    def __init__(self, graph: Graph) -> None:
        self._consumers = defaultdict[Node, list[Node]](list)
        nodes = list(graph.walk())
        reads = [node for node in nodes if isinstance(node.op, ReadVariable)]
        for node in nodes:
            self._add_node(node)
            if isinstance(node.op, AssignVariable):
                self._consumers[node] += [read for read in reads if _can_alias(node.inputs[0], read.inputs[0])]

    def find_dependents(self, sources: Iterable[Node], is_barrier: Callable[[Node], bool] | None = None) -> set[Node]:
        """Return `sources` and the nodes that depend on them by a path without a barrier."""
        pending = list(sources)
        dependents = set(pending)
        while pending:
            for consumer in self._consumers.get(pending.pop(), ()):
                if consumer not in dependents and not (is_barrier and is_barrier(consumer)):
                    dependents.add(consumer)
                    pending.append(consumer)
        return dependents

    def _add_node(self, node: Node) -> None:
        """A WHILE or IF node itself depends only on its predicate."""
        op, dependencies = node.op, list(node.inputs)
        nested_nodes = [nested for subgraph in op.subgraphs for nested in subgraph.walk()]
        if isinstance(op, While):
            self._bind_arguments(node.inputs, op.subgraphs)
            self._bind_arguments(list(op.body.outputs.values()), op.subgraphs)
            dependencies = list(op.condition.outputs.values())
        elif isinstance(op, If):
            self._bind_arguments(node.inputs[1:], op.subgraphs)
            dependencies = dependencies[:1]
        elif isinstance(op, GetResult) and isinstance(producer := node.producer.op, While):
            dependencies.append(list(producer.body.inputs.values())[op.index])
        elif isinstance(op, GetResult) and isinstance(producer, If):
            dependencies += [list(branch.outputs.values())[op.index] for branch in producer.subgraphs]
        elif node.inputs:
            dependencies += nested_nodes
        for dependency in dependencies:
            self._consumers[dependency].append(node)
        if nested_nodes:
            self._consumers[node] += [nested for nested in nested_nodes if isinstance(nested.op, AssignVariable)]

    def _bind_arguments(self, arguments: Sequence[Node], subgraphs: Sequence[Graph]) -> None:
        for subgraph in subgraphs:
            for argument, parameter in zip(arguments, subgraph.inputs.values()):
                self._consumers[argument].append(parameter)


def _can_alias(handle: Node, other_handle: Node) -> bool:
    return handle.op == other_handle.op or not all(isinstance(x.op, VarHandle) for x in (handle, other_handle))


def is_random_draw(node: Node) -> bool:
    """The random operators of a .tflite source may be opaque, and are then identified by their operator code."""
    op = node.producer.op
    if isinstance(op, Opaque):
        return "RANDOM" in op.builtin.code or op.builtin.code == "MULTINOMIAL"
    return op.random and not op.subgraphs


def find_random_nodes(graph: Graph) -> set[Node]:
    """Return the nodes whose values depend on a random draw."""
    draws = list(filter(is_random_draw, graph.walk()))
    return Dataflow(graph).find_dependents(draws) if draws else set()
