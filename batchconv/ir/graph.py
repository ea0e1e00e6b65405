"""Graphs and models."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.node import Node


@fast_dataclass(eq=False)
class Graph:
    """Ordered, named inputs and outputs. Nodes that are unreachable from them are not part of the graph.

    `setup` ops take no operands and run first. `effects` change state, and run last, in order, after all their operands
    have been computed.
    """

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    effects: tuple[Node, ...] = ()
    setup: tuple[Node, ...] = ()
    # Tensor names in the file that differ from the names in the signature.
    input_tensor_names: Mapping[str, str] = field(default_factory=dict)
    output_tensor_names: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def use_counts(self) -> Mapping[Node, int]:
        """The use count, as an operand or output, of every live node, in topological order."""
        uses = dict.fromkeys(self.inputs.values(), 0) | dict.fromkeys(self.setup, 1)
        for root in (*self.outputs.values(), *(x for effect in self.effects for x in effect.inputs)):
            stack = [] if root in uses else [(root, iter(root.inputs))]
            while stack:
                node, operands = stack[-1]
                for operand in operands:
                    if operand in uses:
                        uses[operand] += 1
                    elif operand.inputs:
                        stack.append((operand, iter(operand.inputs)))
                        break
                    else:
                        uses[operand] = 1
                else:
                    stack.pop()
                    uses[node] = 1 if stack else 0
            uses[root] += 1
        uses.update(dict.fromkeys(self.effects, 1))
        return uses

    def __iter__(self) -> Iterator[Node]:
        return iter(self.use_counts)

    def walk(self) -> Iterator[Node]:
        """Yield every node, including those of subgraphs."""
        for node in self.use_counts:
            yield node
            for subgraph in node.op.subgraphs:
                yield from subgraph.walk()

    def remap(self, node_map: Mapping[Node, Node]) -> "Graph":
        return replace(
            self,
            inputs={name: node_map[node] for name, node in self.inputs.items()},
            outputs={name: node_map[node] for name, node in self.outputs.items()},
            setup=tuple(node_map[node] for node in self.setup),
            effects=tuple(node_map[node] for node in self.effects),
        )


@fast_dataclass(eq=False)
class Model:
    signatures: Mapping[str, Graph]
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    associated_files: Mapping[str, bytes] = field(default_factory=dict)  # such as labels; appended as a ZIP archive

    def map_signatures(self, transform: Callable[[Graph], Graph]) -> "Model":
        return replace(self, signatures={key: transform(graph) for key, graph in self.signatures.items()})

    def walk(self) -> Iterator[Node]:
        for graph in self.signatures.values():
            yield from graph.walk()
