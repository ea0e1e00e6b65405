"""Creates all nodes, with type inference, common subexpression elimination and constant folding."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from batchconv.builder.constant_folding import ConstantFolder
from batchconv.builder.context import Context, Pass
from batchconv.builder.shape_propagation import infer_symbolic_value
from batchconv.diagnostics import DiagnosticError, Origin
from batchconv.ir import Const, DType, GetResult, Graph, Input, Node, Op, QuantizationParameters, TensorType
from batchconv.ir.types import I32, INDEX_TYPES
from batchconv.ops.common import UNKNOWN_RANK
from gpu_kernels import HostArray, LazyConstant

_MAX_INTERNED_ELEMENTS = 8

Simplifier = Callable[[Any, Node], Node | None]


class Emitter:
    def __init__(self, context: Context | None = None, simplify: Simplifier | None = None) -> None:
        self.context = context or Context()
        self.remarks, self.target = self.context.remarks, self.context.target
        self.origin = Origin("", "node")
        self.use_counts: defaultdict[Node, int] = defaultdict(int)  # filled while a graph is rewritten
        self.graph = Graph({}, {})  # the graph that is being rewritten
        self.outer: tuple[Emitter, Node] | None = None  # for a subgraph: the enclosing builder and its node
        self._simplify = simplify
        self._constant_folding = ConstantFolder(self.context)
        self._cse_table: dict[tuple[Op, tuple[Node, ...]], Node] = {}
        self._scope_nodes: set[Node] | None = None

    @contextmanager
    def enter_scope(self, scope_nodes: set[Node]) -> Iterator[None]:
        """Add the nodes created inside the block to `scope_nodes`, and deduplicate them only among themselves."""
        outer = self._cse_table, self._scope_nodes
        self._cse_table, self._scope_nodes = {}, scope_nodes
        try:
            yield
        finally:
            self._cse_table, self._scope_nodes = outer

    def emit(self, op: Op, *inputs: Node) -> Node:
        """Return `op` applied to `inputs`: an existing node, a constant, a simplified node or a new node."""
        key = (op, inputs)
        if (node := self._cse_table.get(key)) is None:
            node = self._fold_or_simplify(Node(op, inputs, infer_type(op, inputs), self.origin))
            if op.pure:
                self._cse_table[key] = node
        return node

    def rewrite_node(self, node: Node) -> Node:
        """Like `emit`, for an existing `node` whose operands, and therefore type, are unchanged."""
        if not node.op.pure:
            return (self._simplify and self._simplify(self, node)) or node
        key = (node.op, node.inputs)
        if (result := self._cse_table.get(key)) is None:
            result = self._cse_table[key] = (self._simplify and self._simplify(self, node)) or node
        return result

    def create_node(self, op: Op, inputs: Sequence[Node], type: TensorType) -> Node:
        """Create a node of `type` without deduplication, folding or simplification, as quantized nodes require."""
        node = Node(op, tuple(inputs), type, self.origin)
        if self._scope_nodes is not None:
            self._scope_nodes.add(node)
        return node

    def emit_results(self, op: Op, *inputs: Node) -> list[Node]:
        """Like `emit`, for a multi-result op."""
        node = self.emit(op, *inputs)
        return [self.emit(GetResult(index), node) for index in range(len(node.type.results))]

    def input(self, type: TensorType, default: HostArray | None = None) -> Node:
        return self.create_node(Input(type, default), (), type)

    def const(self, value: Any, dtype: DType | None = None, quant: QuantizationParameters | None = None) -> Node:
        """Return a constant for an array, a lazy constant, or Python numbers of `dtype`. Arrays are not copied."""
        if not isinstance(value, LazyConstant):
            value = np.asarray(value, dtype)
            if value.size <= _MAX_INTERNED_ELEMENTS and not value.dtype.hasobject:
                key = (value.dtype, value.shape, value.tobytes(), quant)
                if (node := self.context.small_constants.get(key)) is None:
                    node = self.context.small_constants[key] = self._create_constant(value, quant)
                return node
        return self._create_constant(value, quant)

    def ints(self, values: Sequence[int] | int) -> Node:
        """Return an int32 constant, such as an axis or a shape."""
        key = values if isinstance(values, int) else tuple(values)
        if (node := self.context.small_constants.get(key)) is None:
            try:
                node = self.context.small_constants[key] = self.const(key, I32)
            except OverflowError:
                raise DiagnosticError(
                    f"{values} does not fit the 32 bits that LiteRT has for shapes and axes"
                ) from None
        return node

    def _create_constant(self, value: HostArray | LazyConstant, quant: QuantizationParameters | None) -> Node:
        return Node(Const(value), (), TensorType(value.dtype, value.shape, quant), self.origin)

    def _fold_or_simplify(self, node: Node) -> Node:
        if self._scope_nodes is not None:
            self._scope_nodes.add(node)
        if (value := self._constant_folding.fold(node)) is not None:
            return self.const(value, quant=node.type.quant)
        if node.dtype in INDEX_TYPES and (elements := infer_symbolic_value(node)) is not None:
            if all(isinstance(element, int) for element in elements.flat):
                self.remarks.record_applied(Pass.RESOLVE_SYMBOLIC_SHAPES, node.op.name)
                return self.const(elements.astype(np.int64).astype(node.dtype))
            node.symbolic_value = elements
        return (self._simplify and self._simplify(self, node)) or node


def infer_type(op: Op, inputs: tuple[Node, ...]) -> TensorType:
    """PropagateArrayDataTypes: infer the dtype and shape of a node when it is created."""
    for operand in inputs:
        if not operand.type.ranked and not op.any_rank:
            if op.subgraphs:
                break
            if not op.elementwise:
                raise DiagnosticError(*UNKNOWN_RANK)
            return TensorType(op.infer(*inputs).dtype, (), ranked=False)
    return op.infer(*inputs)
