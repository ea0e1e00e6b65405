"""Mapping a node of the source graph to the node that replaced it in the optimized graph."""

from collections import defaultdict
from functools import cached_property

from batchconv.builder import ReplacementHistory
from batchconv.ir import Node


class ReplacementIndex:
    """Indexes `lineage` by node, so that a lookup does not visit the sweeps of every other signature."""

    def __init__(self, replacement_history: ReplacementHistory) -> None:
        self._replacement_history = replacement_history

    def get_final_node(self, node: Node) -> Node:
        position = -1
        while (index := next((i for i in self._sweep_indices.get(node, ()) if i > position), None)) is not None:
            node, position = self._replacement_history[index][node], index
        return node

    @cached_property
    def _sweep_indices(self) -> dict[Node, list[int]]:
        indices = defaultdict[Node, list[int]](list)
        for index, sweep in enumerate(self._replacement_history):
            for node, replacement in sweep.items():
                if replacement is not node:
                    indices[node].append(index)
        return indices
