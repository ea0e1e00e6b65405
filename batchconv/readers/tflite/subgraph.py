"""Imports one subgraph into the IR. An operator becomes a typed op if provably equivalent, and opaque otherwise."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from batchconv.builder import Builder, Context, Pass
from batchconv.builder.emitter import infer_type
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin
from batchconv.ir import Builtin, GetResult, Graph, Node, NoValue, Op, TensorType
from batchconv.ir.dims import are_compatible, unify
from batchconv.ir.types import F16, F32, I4, INDEX_TYPES, RESOURCE, RESULTS, VARIANT
from batchconv.ops.control import If, While
from batchconv.ops.lstm import InitialState
from batchconv.ops.opaque import TENSOR, After, Opaque, VariableTensor
from batchconv.ops.quantization import Conversion, Dequantize
from batchconv.ops.shape import BroadcastTo, Squeeze
from batchconv.readers.tflite.canonicalization import (
    canonicalize_operands,
    canonicalize_options,
    has_masked_shrink_index,
)
from batchconv.readers.tflite.decoding import decode, read_builtin
from batchconv.readers.tflite.file import File, Operator, Subgraph
from batchconv.readers.tflite.shuffling import undo_weights_shuffling
from batchconv.readers.tflite.tables import create_corruption_error
from batchconv.readers.tflite.tensors import read_tensor_type, read_tensor_value
from batchconv.targets import LITERT

_MAX_INDEX_ELEMENTS = 1 << 20
_CONTROL_FLOW_OPS = {"WhileOptions": While, "IfOptions": If}
_SUBGRAPH_LISTS = ("calledComputations", "branchSubgraphIndices")
# Exceptions that `infer` and `version` can raise for operands that no importer would produce.
_INFERENCE_ERRORS = (DiagnosticError, IndexError, ValueError, TypeError, ArithmeticError, NotImplementedError)


class SubgraphReader:
    def __init__(self, file: File, subgraph: Subgraph, context: Context, nested: Callable[[int], Graph]) -> None:
        self._file, self._subgraph, self._nested = file, subgraph, nested
        self._b = Builder(context)
        self._values: dict[int, Node] = {-1: self._b.emit(NoValue())}
        self._inputs: set[int] = set()
        self._last_with_state: Node | None = None
        # The runtime infers shapes itself, so an edited file can declare wrong ones. After one mismatch, ignore them
        # all.
        self._has_stale_shapes = False

    def get_type(self, index: int) -> TensorType:
        return read_tensor_type(self._file, self._subgraph.tensors, self._subgraph.tensors[index])

    def add_input(self, index: int, type: TensorType) -> Node:
        if index in self._inputs:
            raise create_corruption_error(f"tensor {self._subgraph.tensors[index].name!r} is an input twice")
        self._inputs.add(index)
        self._set_origin(index)
        self._values[index] = self._b.input(type)
        return self._values[index]

    def read_graph(self, inputs: Mapping[str, Node], outputs: Mapping[str, int]) -> Graph:
        for operator in self._subgraph.operators:
            name = self._subgraph.tensors[operator.outputs[0]].name if operator.outputs else ""
            origin = Origin(name, operator.code.name)
            operands = [self._get_value(index) for index in operator.inputs]
            self._b.origin = origin
            try:
                results = self._import_operator(operator, operands)
            except DiagnosticError as error:
                raise ConversionError([error.to_problem(origin)]) from error
            for index, node in zip(operator.outputs, results):
                tensor = self._subgraph.tensors[index]
                # otherwise the tensor is a selected input
                if index not in self._inputs or index in self._subgraph.inputs:
                    is_reset = tensor.is_variable and operator.code.name == BroadcastTo.name
                    if is_reset and len(operands) == 2 and all(x.is_constant for x in operands):
                        node = self._b.create_node(InitialState(), operands, self.get_type(index))
                    if index in self._values or (tensor.is_variable and not node.op.writes_variable_tensor):
                        raise DiagnosticError(f"tensor {tensor.name!r} is overwritten in place, which is not supported")
                    self._values[index] = node
        last = self._last_with_state
        effects = () if last is None else (self._b.create_node(After(), [last], TensorType.from_results()),)
        return Graph(inputs, {name: self._get_value(index) for name, index in outputs.items()}, effects)

    def _set_origin(self, index: int) -> None:
        self._b.origin = Origin(self._subgraph.tensors[index].name, TENSOR)

    def _get_value(self, index: int) -> Node:
        if (node := self._values.get(index)) is None:
            b, tensor, type = self._b, self._subgraph.tensors[index], self.get_type(index)
            self._set_origin(index)
            if (value := read_tensor_value(self._file, tensor)) is not None:
                if tensor.sparsity is not None:
                    b.remarks.warn("Sparse weights were converted to dense, which increases the file size.")
                node = b.const(value, quant=type.quant)
            elif tensor.is_variable:
                node = b.create_node(VariableTensor(type), (), type)
            elif 0 in tensor.shape and abs(math.prod(filter(None, tensor.shape))) < _MAX_INDEX_ELEMENTS**2:
                node = b.const(np.empty([abs(dim) for dim in tensor.shape], type.dtype), quant=type.quant)
            else:
                raise create_corruption_error(f"tensor {tensor.name!r} is read before it is defined")
            self._values[index] = node
        return node

    def _import_operator(self, operator: Operator, operands: list[Node]) -> list[Node]:
        b, builtin = self._b, read_builtin(self._file, operator)
        results = [self.get_type(index) for index in operator.outputs]
        if builtin.code == "DENSIFY" and not operator.code.custom and len(operands) == len(results) == 1:
            return operands
        if builtin.table == "FullyConnectedOptions" and builtin.fields["weightsFormat"] == 1 and len(operands) > 1:
            operands[1] = undo_weights_shuffling(b, operands[1])
            builtin = builtin._replace(fields={**builtin.fields, "weightsFormat": 0})
            results = results[:1]  # the second was the kernel's workspace
        has_state = not results or any(x.dtype in (RESOURCE, VARIANT) for x in (*results, *(x.type for x in operands)))
        has_state |= any(isinstance(x.op, VariableTensor | InitialState) for x in operands)
        node = None
        if operands and not has_state and not operator.intermediates:
            node = self._try_import_typed(builtin, operands, results)
        if node is None:
            if self._has_stale_shapes:
                results = [result._replace(shape=(), ranked=False) for result in results]
            node = self._import_opaque(operator, builtin, operands, results, has_state)
        if node.dtype is not RESULTS:
            return [node]
        result_nodes = []
        for position, index in enumerate(operator.outputs[: len(results)]):
            self._set_origin(index)
            result_nodes.append(b.emit(GetResult(position), node))
        return result_nodes

    def _try_import_typed(self, builtin: Builtin, operands: list[Node], results: list[TensorType]) -> Node | None:
        b = self._b
        if not all(x.type.ranked for x in operands) or any(map(_is_oversized_index, operands[1:])):
            return None
        if has_masked_shrink_index(builtin, operands):
            return None
        op = decode(canonicalize_options(builtin, operands, results[0]), results[0].dtype)
        if op is None or op == Squeeze(()) or getattr(op, "count", 0) > max(len(operands), len(results)):
            return None
        try:
            operands = canonicalize_operands(b, op, builtin, operands)
            if not _can_accept_operands(type(op).evaluate, len(operands)) or any(x.dtype is RESULTS for x in operands):
                return None
            widens = isinstance(op, Dequantize) and operands[0].is_constant and operands[0].dtype == F16
            if widens and b.context.options.quantize:  # the quantizer requires float32 weights
                return b.cast(operands[0], F32)
            if any(x.quant for x in (*results, *(x.type for x in operands))):
                return self._import_quantized(op, operands, results)
            return self._import_unquantized(op, operands, results)
        except _INFERENCE_ERRORS:
            return None

    def _import_quantized(self, op: Op, operands: list[Node], results: list[TensorType]) -> Node | None:
        hybrid = results[0].dtype == F32 and not isinstance(op, Conversion)
        if hybrid or not all(x.ranked for x in results) or any(x.dtype == I4 for x in operands):
            return None
        # Type inference does not handle quantized dtypes, so substitute float32.
        float_operands = tuple(self._b.input(TensorType(F32, x.shape)) if x.type.quant else x for x in operands)
        inferred = operands[0].type if isinstance(op, Conversion) else infer_type(op, float_operands)
        if not self._check_shapes(inferred, results):
            return None
        results = [
            declared._replace(shape=unify(inferred_type.shape, declared.shape))
            for inferred_type, declared in zip(inferred.results or (inferred,), results)
        ]
        node = self._b.create_node(op, operands, TensorType.from_results(*results) if inferred.results else results[0])
        LITERT.get_version(node)
        return node

    def _import_unquantized(self, op: Op, operands: list[Node], results: list[TensorType]) -> Node | None:
        inferred = infer_type(op, tuple(operands))
        dtypes = [result.dtype for result in inferred.results or (inferred,)]
        if dtypes != [result.dtype for result in results]:
            return None
        if not self._check_shapes(inferred, results):
            return None
        LITERT.get_version(self._b.create_node(op, operands, inferred))
        return self._b.emit(op, *operands)

    def _check_shapes(self, inferred: TensorType, declared: Sequence[TensorType]) -> bool:
        inferred_types = inferred.results or (inferred,)
        if len(inferred_types) != len(declared) or not all(type.ranked for type in inferred_types):
            return False
        is_compatible = all(not b.ranked or are_compatible(a.shape, b.shape) for a, b in zip(inferred_types, declared))
        self._has_stale_shapes |= not is_compatible
        return is_compatible

    def _import_opaque(
        self, operator: Operator, builtin: Builtin, operands: list[Node], results: list[TensorType], has_state: bool
    ) -> Node:
        if any(value is not None and len(value) for value in map(builtin.fields.get, _SUBGRAPH_LISTS)):
            raise DiagnosticError(f"{builtin.code} refers to a list of subgraphs, which is not supported")
        references = [key for key in builtin.fields if "subgraph" in key.lower() and key not in _SUBGRAPH_LISTS]
        graphs = tuple(self._nested(builtin.fields[key]) for key in references)
        control_flow_op = (
            None if has_state or any(graph.effects for graph in graphs) else _CONTROL_FLOW_OPS.get(builtin.table)
        )
        if (
            control_flow_op
            and (node := self._import_control_flow(control_flow_op(*graphs), builtin.code, operands, results))
            is not None
        ):
            return node
        self._b.remarks.record_applied(Pass.RESOLVE_MODEL_FLAGS, f"{builtin.code} passed through")
        type, intermediates = (
            TensorType.from_results(*results),
            tuple(map(self._get_intermediate_type, operator.intermediates)),
        )
        builtin = builtin._replace(subgraph_fields=references)
        op = Opaque(builtin, operator.code.version, len(operands), type, intermediates, graphs)
        ordered = has_state or bool(graphs)
        control_inputs = [self._last_with_state] if ordered and self._last_with_state else []
        node = self._b.create_node(op, [*operands, *control_inputs], type)
        if ordered:
            self._last_with_state = node
        return node

    def _import_control_flow(self, op: Op, code: str, operands: list[Node], results: list[TensorType]) -> Node | None:
        try:
            if op.name == code and operands and not any(x.dtype is RESULTS or x.type.quant for x in operands):
                inferred = op.infer(*operands)
                if [(x.dtype, x.quant) for x in inferred.results] == [(x.dtype, x.quant) for x in results]:
                    return self._b.create_node(op, operands, inferred)
        except DiagnosticError:
            pass
        return None

    def _get_intermediate_type(self, index: int) -> TensorType:
        """Return the type of intermediate tensor `index`, with its quantization parameters even if its dtype is
        float.
        """
        tensor = self._subgraph.tensors[index]
        as_integers = read_tensor_type(self._file, self._subgraph.tensors, tensor._replace(type=schema.TensorType.INT8))
        return self.get_type(index)._replace(quant=as_integers.quant)


def _is_oversized_index(x: Node) -> bool:
    """Return whether `x` is too large for type inference, which allocates an object per element of a shape operand.

    A small file can declare any size.
    """
    size = math.prod(dim for dim in x.shape if isinstance(dim, int))
    return x.dtype in INDEX_TYPES and not x.is_constant and size > _MAX_INDEX_ELEMENTS


@cache
def _can_accept_operands(evaluate: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(evaluate).bind(None, np, *[None] * count)
    except TypeError:
        return False
    return True
