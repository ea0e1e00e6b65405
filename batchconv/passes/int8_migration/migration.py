"""MigrateToInt8: converting a legacy uint8 model to int8, without calibration.

Activations convert exactly, since their values and zero points both decrease by 128.
"""

from dataclasses import fields, replace

import numpy as np

from batchconv.builder import Builder, Context, Pass, ReplacementHistory
from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.ir import DType, GetResult, Graph, Model, Node, TensorType
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F32, FLOATS, I8, I16, I32, U8
from batchconv.ops.concatenation import Concat
from batchconv.ops.detection import DetectionPostProcess
from batchconv.ops.linear import WeightedOp
from batchconv.ops.opaque import Opaque
from batchconv.ops.quantization import DEQUANTIZE, QUANTIZE, Conversion, Quantize
from batchconv.options import Options
from batchconv.options.quantization import QuantizationOptions
from batchconv.passes.int8_migration.symmetric_weights import convert_to_symmetric_weights

_SHIFT = 128
_DETECTION = DetectionPostProcess.name  # takes floats or uint8


def has_quantized_ops(model: Model) -> bool:
    return any(node.type.quant and node.inputs and not isinstance(node.op, Conversion) for node in model.walk())


def migrate_to_int8(model: Model, context: Context, lineage: ReplacementHistory) -> Model:
    """Apply the quantization options to `model`, which is already quantized."""
    options = context.options
    if options.calibration is not None:
        context.remarks.warn("The calibration data was not used: the model is quantized already, and keeps its ranges.")
    _check_options(options, {node.dtype for node in model.walk() if node.type.quant and node.constant_data is None})
    if options.quantize == "int8":
        model = _migrate_signatures(model, context, lineage)
    if options.integers_only and (float_nodes := list(filter(_is_float_op, model.walk()))):
        raise ConversionError(
            Problem(node.origin, f"integers_only is set, but {node.op.name} computes in floats") for node in float_nodes
        )
    return model


def _is_float_op(node: Node) -> bool:
    is_operator = node.inputs and not isinstance(node.op, Conversion | GetResult)
    return bool(is_operator) and any(x.dtype in FLOATS for x in (node, *node.inputs))


def _migrate_signatures(model: Model, context: Context, lineage: ReplacementHistory) -> Model:
    migrations = {key: _Migration(graph, context) for key, graph in model.signatures.items()}
    signatures = {key: migration.run() for key, migration in migrations.items()}
    lineage.append({old: new for migration in migrations.values() for old, new in migration.rebuilt.items()})
    return replace(model, signatures=signatures)


def _check_options(options: Options, activations: set[DType]) -> None:
    applicable = ["calibration", "accuracy_guard", "integers_only"]
    if options.quantize == "int8" and I16 not in activations:
        applicable += ["quantize", "input_type", "output_type", "per_channel"]
    elif options.quantize == "uint8" and activations == {U8}:
        applicable.append("quantize")
    others = [field for field in fields(QuantizationOptions) if field.name not in applicable]
    if rejected_names := [field.name for field in others if getattr(options, field.name) != field.default]:
        hint = "A uint8 model can only become int8, by --quantize int8. Otherwise start from the float model."
        raise ConversionError(
            Problem(Origin(name, "option"), "the model is quantized already", hint) for name in rejected_names
        )


def _is_legacy(type: TensorType) -> bool:
    return type.dtype == U8 and type.quant is not None


def _shift_type(type: TensorType, dtype: DType) -> TensorType:
    """Return the type that represents the real values of `type` in `dtype`, which is int8 or uint8."""
    if type.results:
        return TensorType.from_results(*(_shift_type(result, dtype) for result in type.results))
    if type.quant is None or type.dtype not in (I8, U8) or type.dtype == dtype:
        return type
    shift = _SHIFT if dtype == U8 else -_SHIFT
    quant = type.quant._replace(zero_points=tuple(point + shift for point in type.quant.zero_points))
    return type._replace(dtype=dtype, quant=quant)


class _Migration:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._options, self._b = graph, context.options, Builder(context)
        self._converted: dict[tuple[Node, TensorType], Node] = {}
        self.rebuilt: dict[Node, Node] = {}

    def run(self) -> Graph:
        graph, b, options, inputs = self._graph, self._b, self._options, {}
        for name, node in graph.inputs.items():
            b.origin = node.origin
            type = _select_interface_type(node.type, options.input_type, Origin(name, "input"))
            inputs[name] = self.rebuilt[node] = node if type == node.type else b.input(type)
        for node in graph:
            if node not in self.rebuilt:
                b.origin = node.origin
                self.rebuilt[node] = self._rebuild_node(node) if node.inputs else node
        outputs = {}
        for name, node in graph.outputs.items():
            b.origin = Origin(name, "output")
            outputs[name] = self._convert_to_type(
                self.rebuilt[node], _select_interface_type(node.type, options.output_type, b.origin)
            )
        return replace(graph.remap(self.rebuilt), inputs=inputs, outputs=outputs)

    def _rebuild_node(self, node: Node) -> Node:
        b, op = self._b, node.op
        if isinstance(op, GetResult):
            producer = self.rebuilt[node.inputs[0]]
            return b.create_node(op, [producer], producer.type.results[op.index])
        if any(map(_is_legacy, (node.type, *node.type.results, *(x.type for x in node.inputs)))):
            if (migrated := self._migrate_node(node)) is not None:
                b.remarks.record_applied(Pass.MIGRATE_TO_INT8, op.encode().code)
                return migrated
            b.remarks.record_missed(Pass.MIGRATE_TO_INT8, node.origin, f"{op.encode().code} stays in uint8")
            b.remarks.warn(f"{op.encode().code} stays in uint8: no equivalent int8 kernel is known.")
        return b.create_node(op, [self._convert_to_type(self.rebuilt[x], x.type) for x in node.inputs], node.type)

    def _migrate_node(self, node: Node) -> Node | None:
        b, op, type = self._b, node.op, _shift_type(node.type, I8)
        if isinstance(op, Opaque) and op.builtin.code == _DETECTION:
            return b.create_node(
                op, [self._convert_to_type(self.rebuilt[x], TensorType(F32, x.shape)) for x in node.inputs], type
            )
        if op.has_declared_type or op.subgraphs or not (op.moves_data or I8 in self._b.target.get_kernel(op).quantized):
            return None
        data = node.inputs[op.data_operands]
        if not isinstance(op, Conversion) and not all(x.type.quant for x in data):
            return None  # an operand holds unquantized integers
        if isinstance(op, WeightedOp):
            x, weights, bias = op.get_input_weights_bias(node.inputs)
            is_per_tensor_uint8 = all(
                _is_legacy(part.type) and len(_get_parameters(part.type)[0]) == 1 for part in (x, weights, node)
            )
            if (
                not (is_per_tensor_uint8 and weights.is_constant and bias.is_constant and bias.dtype == I32)
                or 0 in weights.shape
            ):
                return None
            parts = convert_to_symmetric_weights(b, node, self._to_int8(x))
            operands = list(op.replace_input_weights_bias([self.rebuilt[operand] for operand in node.inputs], *parts))
        elif isinstance(op, Concat):  # only its uint8 kernel rescales
            operands = [self._convert_to_type(self._to_int8(x), type.replace_shape(x.shape)) for x in node.inputs]
        elif isinstance(op, Quantize):
            return self._convert_to_type(self.rebuilt[node.inputs[0]], type)
        else:
            operands = [self._to_int8(x) for x in node.inputs]
        migrated = b.create_node(op, operands, type)
        return migrated if self._b.target.is_legal(migrated) else None

    def _to_int8(self, old: Node) -> Node:
        return self._convert_to_type(self.rebuilt[old], _shift_type(old.type, I8))

    def _convert_to_type(self, x: Node, type: TensorType) -> Node:
        """Return `x` converted to `type`, with the same real values."""
        if x.dtype == type.dtype and _get_parameters(x.type) == _get_parameters(type):
            return x
        if (x, type) not in self._converted:
            b, value = self._b, x.value
            if value is not None and type.quant is None:
                converted = b.const(dequantize_array(np, value, x.type))
            elif value is not None and _shift_type(x.type, type.dtype) == type:
                converted = b.const((value.view(U8) ^ _SHIFT).view(type.dtype), quant=type.quant)
            else:
                converted = b.create_node(QUANTIZE if type.quant else DEQUANTIZE, [x], type)
            self._converted[x, type] = converted
        return self._converted[x, type]


def _get_parameters(type: TensorType) -> tuple[tuple[float, ...], tuple[int, ...]]:
    return (type.quant.scales, type.quant.zero_points) if type.quant else ((), ())


def _select_interface_type(type: TensorType, requested_dtype: str | None, origin: Origin) -> TensorType:
    if requested_dtype is None or type.quant is None or type.dtype == requested_dtype:
        return type
    if requested_dtype == "float32":
        return TensorType(F32, type.shape)
    if requested_dtype not in ("int8", "uint8") or type.dtype not in (I8, U8):
        raise ConversionError(
            [Problem(origin, f"the tensor is quantized to {type.dtype}, and cannot be converted to {requested_dtype}")]
        )
    return _shift_type(type, np.dtype(requested_dtype))
