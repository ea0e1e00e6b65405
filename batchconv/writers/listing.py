"""A graph in TFLite's layout: a list of named tensors, and a list of operators that refer to them by index."""

from collections.abc import Sequence

from batchconv.ir import GetResult, Graph, Input, Node, NoValue, TensorType
from batchconv.ir.types import RESULTS
from batchconv.ops.opaque import TENSOR, Opaque, VariableTensor
from batchconv.writers.buffers import Buffers


class Listing:
    def __init__(self, graph: Graph, buffers: Buffers, order: Sequence[Node] | None = None) -> None:
        self.indices: dict[Node, int] = {}  # the index of each node's first tensor
        # The tensors. Blockwise weights are followed by their scales.
        self.types: list[TensorType] = []
        self.names: list[str] = []
        self.buffers: list[int] = []
        self.variables: set[int] = set()
        # The operators.
        self.operators: list[Node] = []
        self.inputs: list[Sequence[int]] = []
        self.outputs: list[Sequence[int]] = []
        self.intermediates: dict[Node, Sequence[int]] = {}

        self._add_buffer = buffers.add
        self._interface_names = {node: graph.output_tensor_names.get(key, key) for key, node in graph.outputs.items()}
        self._interface_names |= {node: graph.input_tensor_names.get(key, key) for key, node in graph.inputs.items()}
        self._name_counts = dict.fromkeys(self._interface_names.values(), 0)
        self._result_nodes = {(node.inputs[0], node.op.index): node for node in graph if type(node.op) is GetResult}
        self._result_nodes |= {
            (node.inputs[0], node.op.index): node for node in self._interface_names if type(node.op) is GetResult
        }
        for node in order or graph:
            self._add_node(node)

    def _add_node(self, node: Node) -> None:
        op, indices, stem = node.op, self.indices, node.origin.name
        indices[node] = first_index = len(self.types)
        if node.constant_data is not None:
            stem += "" if node.origin.op == TENSOR else "/const"
            self._add_tensor(node.type, self._interface_names.get(node), stem, self._add_buffer(node.constant_data))
        elif isinstance(op, GetResult):
            indices[node] = indices[node.inputs[0]] + op.index
        elif isinstance(op, NoValue):
            indices[node] = -1
        else:
            if node.dtype is not RESULTS:
                self._add_tensor(node.type, self._interface_names.get(node), stem)
            for index, type in enumerate(node.type.results):
                result_node = self._result_nodes.get((node, index))
                result_name = (
                    result_node.origin.name if result_node and result_node.origin.op == TENSOR else f"{stem}:{index}"
                )
                self._add_tensor(type, self._interface_names.get(result_node) if result_node else None, result_name)
            if not isinstance(op, Input):
                self._add_operator(node, range(first_index, len(self.types)))
            elif isinstance(op, VariableTensor):
                self.variables.add(first_index)

    def _add_operator(self, node: Node, outputs: range) -> None:
        operands = node.inputs
        if isinstance(op := node.op, Opaque):
            operands = operands[: op.arity]
        if op.intermediates:
            for type in op.intermediates:
                self._add_tensor(type, None, f"{node.origin.name}/intermediate")
            self.intermediates[node] = range(outputs.stop, len(self.types))
        if op.writes_variable_tensor:
            self.variables.update(outputs)
        self.operators.append(node)
        self.inputs.append([self.indices[operand] for operand in operands])
        self.outputs.append(outputs)

    def _add_tensor(self, type: TensorType, name: str | None, stem: str, buffer: int = 0) -> None:
        """Append a tensor. If `name` is None, derive a unique name from `stem`."""
        if name is None:
            name, name_counts = stem, self._name_counts
            while name in name_counts:
                name_counts[stem] += 1
                name = f"{stem};{name_counts[stem]}"
            name_counts[name] = 0
        self.types.append(type)
        self.names.append(name)
        self.buffers.append(buffer)
        if type.quant and (scales := type.quant.block_scales) is not None:
            self._add_tensor(TensorType(scales.dtype, scales.shape), None, f"{stem}/scales", self._add_buffer(scales))
