"""Outlines emitted nodes into subgraphs, and inlines subgraphs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from batchconv.builder.array_builder import Builder
from batchconv.ir import GetResult, Graph, Node, NoValue


def create_subgraph(inputs: Iterable[Node], outputs: Iterable[Node]) -> Graph:
    """Return a subgraph whose inputs and outputs are identified by index."""
    return Graph({f"in{i}": x for i, x in enumerate(inputs)}, {f"out{i}": y for i, y in enumerate(outputs)})


class Scope:
    """The nodes of one subgraph. Non-constant nodes that it uses but did not create are captured."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._nodes: set[Node] = set()

    @contextmanager
    def enter(self) -> Iterator[None]:
        origin = self._b.origin
        try:
            with self._b.enter_scope(self._nodes):
                yield
        finally:
            self._b.origin = origin

    def find_captures(self, outputs: Sequence[Node]) -> list[Node]:
        return [node for node in self._find_dependencies(outputs) if not self._contains(node)]

    def outline(self, operands: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """The graph that computes `outputs`, with an input for each of `operands`, which include the captures."""
        node_map = {x: self._copy_metadata(self._b.input(x.type), x) for x in operands}
        inputs = list(node_map.values())
        for node in self._find_dependencies(outputs):
            if node not in node_map:
                copy = (
                    self._b.create_node(node.op, [node_map[x] for x in node.inputs], node.type) if node.inputs else node
                )
                node_map[node] = self._copy_metadata(copy, node)
        return create_subgraph(inputs, [node_map[node] for node in outputs])

    @staticmethod
    def _copy_metadata(copy: Node, node: Node) -> Node:
        copy.origin, copy.symbolic_value = node.origin, node.symbolic_value
        return copy

    def _contains(self, node: Node) -> bool:
        if isinstance(node.op, GetResult):  # several results cannot be passed as one operand
            return node.inputs[0] in self._nodes
        return node in self._nodes or node.is_constant or isinstance(node.op, NoValue)

    def _find_dependencies(self, outputs: Sequence[Node]) -> list[Node]:
        """Return the dependencies of `outputs`, up to and including the captures, in topological order."""
        ordered: list[Node] = []
        visited: set[Node] = set()
        stack = [(node, False) for node in reversed(outputs)]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                ordered.append(node)
            elif node not in visited:
                visited.add(node)
                stack.append((node, True))
                if self._contains(node):
                    stack += [(operand, False) for operand in reversed(node.inputs)]
        return ordered


def inline(b: Builder, graph: Graph, operands: Sequence[Node]) -> list[Node]:
    """Emit `graph` into the current graph of `b`, with `operands` as its inputs, and return its outputs."""
    node_map, origin = dict(zip(graph.inputs.values(), operands, strict=True)), b.origin
    for node in graph:
        if node not in node_map:
            b.origin, inputs = node.origin, [node_map[x] for x in node.inputs]
            if any(x.type.quant for x in (node, *inputs)) and inputs:
                node_map[node] = b.create_node(node.op, inputs, node.type)
            else:
                node_map[node] = b.emit(node.op, *inputs) if inputs else node
    b.origin = origin
    return [node_map[node] for node in graph.outputs.values()]
