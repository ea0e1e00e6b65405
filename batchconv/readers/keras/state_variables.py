"""Stores the states of stateful recurrent layers in zero-initialized variables that persist across invocations."""

from collections.abc import Sequence
from dataclasses import replace

from batchconv.builder import Builder, Size
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Graph, Node
from batchconv.ir.types import F32
from batchconv.ops.state import AssignVariable, CallOnce, ReadVariable, VarHandle
from batchconv.readers.keras.structure import Layer


class StateVariables:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._zeros: dict[Node, Node] = {}  # by handle
        self._handles: dict[Layer, list[Node]] = {}
        self._current: dict[Layer, list[Node]] = {}

    def read(self, layer: Layer, shapes: Sequence[Sequence[Size]]) -> list[Node]:
        b = self._b
        if layer not in self._current:
            if not all(isinstance(length, int) for shape in shapes for length in shape):
                raise DiagnosticError("stateful=True requires a static batch size", "Specify it with --input-shape.")
            handles = [b.emit(VarHandle(f"{layer.name}/state_{len(self._zeros) + n}")) for n in range(len(shapes))]
            self._zeros |= {handle: b.full(shape, 0, F32) for handle, shape in zip(handles, shapes)}
            self._handles[layer] = handles
            self._current[layer] = [b.emit(ReadVariable(self._zeros[handle].type), handle) for handle in handles]
        return list(self._current[layer])

    def write(self, layer: Layer, states: Sequence[Node]) -> None:
        self._current[layer] = list(states)

    def attach_to_graph(self, graph: Graph) -> Graph:
        if not self._zeros:
            return graph
        b = self._b
        final_states = [pair for layer, handles in self._handles.items() for pair in zip(handles, self._current[layer])]
        effects, initializers = (
            tuple(b.emit(AssignVariable(), *pair) for pair in assignments)
            for assignments in (final_states, self._zeros.items())
        )
        return replace(graph, effects=effects, setup=(b.emit(CallOnce(Graph({}, {}, initializers))),))
