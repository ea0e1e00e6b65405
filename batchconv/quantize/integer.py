"""Full integer quantization: the modes int8, int16x8 and uint8."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.ir import DType, GetResult, Graph, Node, QuantizationParameters, TensorType
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import BOOL, F32, I8, I16, U8
from batchconv.ops.control import While
from batchconv.ops.detection import DetectionPostProcess
from batchconv.ops.elementwise import ADD, MAXIMUM, MINIMUM, MUL
from batchconv.ops.indexing import DynamicUpdateSlice
from batchconv.ops.linear import BatchMatMul, WeightedOp
from batchconv.ops.lstm import SequenceLstm
from batchconv.ops.quantization import QUANTIZE, FakeQuant
from batchconv.ops.slicing import Gather
from batchconv.quantize.calibration import Statistics
from batchconv.quantize.constraints import can_promote_to_int16
from batchconv.quantize.fake_quant import decompose_fake_quant
from batchconv.quantize.graphs import UseMap, emit_dequantize, get_activation_operands, is_real
from batchconv.quantize.integer_constants import IntegerConstants
from batchconv.quantize.interface import create_quantized_input, get_input_quantization, get_interface_dtype
from batchconv.quantize.loops import IntegerLoops
from batchconv.quantize.lstm import emit_integer_lstm
from batchconv.quantize.parameters import (
    Range,
    create_per_tensor_quantization,
    get_integer_limits,
    get_qat_quantization,
    get_representable_range,
    has_same_levels,
    shift_zero_point,
)
from batchconv.quantize.placement import Candidates, Int16Selection, Placement, inherits_input_quantization
from batchconv.quantize.precision import Precision, Precisions, QuantizedGraph
from batchconv.quantize.preparation import QatParameters
from batchconv.quantize.ranges import Ranges
from batchconv.quantize.weight_only import get_weight_operands
from batchconv.targets.stubs import make_quantized_type

ACTIVATION_TYPES = {"int8": I8, "int16x8": I16, "uint8": U8}

_MISSING_RANGE_HINT = (
    "Convert to floats, give calibration data, train with fake quantization, or pass default_range for experiments."
)
_OVERFLOW_SAFETY_FACTOR = 128
_RESIDUAL_RANGE_RATIO = 4  # of a layer's result to the part that the rounding errors of its weights contribute
_MIN_COMPARED_SCALE = 1 / 256  # the CPU kernels round compared values to multiples of this, and need a scale below 1


class FullIntegerQuantizer:
    def __init__(
        self,
        graph: Graph,
        context: Context,
        statistics: Statistics,
        qat_parameters: QatParameters,
        float_origins: Container[Origin],
    ) -> None:
        self.graph, self.context, self.uses = graph, context, UseMap(graph)
        options = context.options
        self.dtype = dtype = ACTIVATION_TYPES[options.quantize or ""]
        self._input_parameters = get_input_quantization(graph, options, dtype)
        input_ranges = {node: get_representable_range(quant, dtype) for node, quant in self._input_parameters.items()}
        self.ranges = Ranges(self.uses, statistics, dtype, input_ranges)
        self._candidates = Candidates(self.uses, self.ranges, dtype, context, float_origins, statistics.tensors)
        self.measured = statistics.tensors.keys()
        self.constants = IntegerConstants(context, dtype, statistics, qat_parameters)
        self.layers = [node for node in self._candidates.nodes if not inherits_input_quantization(node)]
        self.weighted = [
            node for node in self.uses.nodes if get_weight_operands(node) and node.origin not in float_origins
        ]
        self._weighted = set(self.weighted)
        self._ranges_by_dtype, self._constants_by_dtype = {dtype: self.ranges}, {dtype: self.constants}
        self._integer_layers, self._int16 = self.layers, Int16Selection(frozenset(), ())
        if context.target.requires_integers:
            self.layers, self.weighted = [], []
            if dtype == I8:
                self._ranges_by_dtype[I16] = Ranges(self.uses, statistics, I16, input_ranges)
                self._constants_by_dtype[I16] = self.constants.create_int16_view()
                self._select_promotable_layers()

    def _select_promotable_layers(self) -> None:
        """Assign int16 to the layers with a wide range, and leave the others that support it to the search."""
        candidates, target = self._candidates, self.context.target
        fixed = set(self._input_parameters)
        if self.context.options.input_type not in (None, "float32"):
            fixed.update(self.graph.inputs.values())
        fixed.update(node for node in candidates.nodes if not can_promote_to_int16(node, target))
        layers = [node for node in self._integer_layers if node not in fixed]
        self._int16 = Int16Selection(set(filter(candidates.has_wide_range, layers)), set(self.uses.nodes) - fixed)
        self.layers = [node for node in layers if node not in self._int16.layers]
        self.weighted = [node for node in self.layers if isinstance(node.op, WeightedOp)]

    def get_constants(self, node: Node, placement: Placement) -> IntegerConstants:
        return self._constants_by_dtype[placement.get_dtype(node)]

    def get_input_dtype(self, node: Node, placement: Placement) -> DType:
        """Return the dtype that the file gives the float input `node`."""
        name = self.context.options.input_type
        if name or not self.context.target.requires_integers:
            return get_interface_dtype(name)
        is_quantized = not placement.integer.isdisjoint(self.uses.users[node])
        return placement.get_dtype(node) if is_quantized and not self._candidates.needs_exact_values(node) else F32

    def build(self, precisions: Precisions, simulated: bool = False) -> QuantizedGraph:
        reasons = dict(self._candidates.reasons)
        layers, int16 = set(self._integer_layers), self._int16
        promoted = {node for node in self.layers if precisions.get(node)}
        residual_layers = set[Node]()
        if self.context.target.requires_integers:
            residual_layers = {node for node in self.weighted if precisions.get(node) is Precision.FLOAT}
            int16, precisions = int16._replace(layers=int16.layers | promoted), {}
        else:
            layers -= promoted
        while True:
            loops = IntegerLoops(
                self.context, self.uses, self.ranges, self.dtype, self._candidates.nodes, layers - int16.layers
            )
            placement = Placement(
                self.uses,
                self._ranges_by_dtype,
                self.dtype,
                self.context,
                self._candidates.nodes,
                layers | loops.nodes,
                {**loops.parameters, **self._input_parameters},
                int16,
            )
            unsupported_layers = [
                node
                for node in self._integer_layers
                if node in layers and not self._has_supported_scales(node, placement)
            ]
            if not unsupported_layers or placement.missing:
                break
            layers.difference_update(unsupported_layers)
            reasons.update(
                dict.fromkeys(unsupported_layers, "the operand and result scales are too far apart for LiteRT's kernel")
            )
        reasons = {node: reason for node, reason in reasons.items() if node not in loops.nodes}
        weight_quantized_nodes = {node for node in self._weighted if precisions.get(node) is not Precision.FLOAT}
        emitter = _GraphEmitter(self, placement, weight_quantized_nodes, residual_layers)
        graph = emitter.emit_graph(self.graph, outermost=True)
        if placement.missing:
            raise ConversionError(self._report_missing_range(node) for node in placement.missing)
        return QuantizedGraph(graph, emitter.node_map, reasons, list(placement.defaulted))

    def _has_supported_scales(self, node: Node, placement: Placement) -> bool:
        if node.op.shares_scale:
            return True
        if node.dtype == BOOL:
            return _MIN_COMPARED_SCALE <= placement.get_operand_quantization(node, node.inputs[0]).scales[0] < 1
        if isinstance(node.op, WeightedOp):
            x = placement.get_quantization(node.op.get_input_weights_bias(node.inputs)[0], placement.get_dtype(node))
            if (weights := self.get_constants(node, placement).choose_weight_quantization(node, x)) is None:
                return False
            scales = [x.scales[0], max(weights.scales)]
        else:
            quants = [self.get_operand_quantization(node, x, placement) for x in node.inputs if is_real(x)]
            scales = [quant.scales[0] for quant in quants]
        return self.context.target.get_kernel(node.op).scale_limit.accepts_scales(
            scales, placement.get_quantization(node).scales[0]
        )

    def get_operand_quantization(self, node: Node, operand: Node, placement: Placement) -> QuantizationParameters:
        if not operand.is_constant:
            return placement.get_operand_quantization(node, operand)
        if node.op.shares_scale:
            return placement.get_quantization(node)
        value_range = self.ranges.get_range(operand)
        if node.op.name == MUL.name and operand.scalar is not None and (others := get_activation_operands(node)):
            # Clip a mask constant such as -1e9 to the magnitude at which one input step saturates the result.
            max_magnitude = (
                max(map(abs, get_representable_range(placement.get_quantization(node), placement.get_dtype(node))))
                / placement.get_quantization(others[0], placement.get_dtype(node)).scales[0]
            )
            value_range = value_range.clamp_to(Range(-max_magnitude, max_magnitude))
        return self.get_constants(node, placement).choose_constant_quantization(
            operand, value_range, symmetric=node.op.name == BatchMatMul.name
        )

    def _report_missing_range(self, node: Node) -> Problem:
        """Return the diagnostic for a tensor without a range, as TOCO's CheckIsReadyForQuantization does."""
        user = next(iter(self.uses.users[node]), None)
        role = f"an input of the {user.op.name} that gives {user.origin.name!r}" if user else "an output"
        hint = _MISSING_RANGE_HINT + (" An input takes its range from input_stats too." if not node.inputs else "")
        return Problem(
            Origin(node.origin.name, "tensor"), f"the tensor is {role}, and has no range to quantize to", hint
        )


class _GraphEmitter:
    """Emits the graph for one placement. Each tensor is converted to each representation at most once."""

    def __init__(
        self,
        scheme: FullIntegerQuantizer,
        placement: Placement,
        weight_quantized_nodes: Container[Node],
        residual_layers: Container[Node],
    ) -> None:
        self.node_map: dict[Node, Node] = {}
        self._residual_layers = residual_layers
        self._scheme, self._placement, self._weight_quantized_nodes = scheme, placement, weight_quantized_nodes
        self._b, self._dtype, self._constants = Builder(scheme.context), scheme.dtype, scheme.constants
        self._conversions: dict[tuple[Node, DType, tuple[object, ...]], Node] = {}

    def emit_graph(self, graph: Graph, outermost: bool = False, is_loop_body: bool = False) -> Graph:
        options, node_map, outer_conversions = self._scheme.context.options, self.node_map, self._conversions
        self._conversions, placement = {}, self._placement
        output_dtype = get_interface_dtype(options.output_type if outermost else None)
        keeps_output_dtypes = outermost and options.output_type is None and self._b.target.requires_integers
        inputs = set(graph.inputs.values() if outermost else ())
        for node in graph:
            if isinstance(node.op, While):
                node_map[node] = self._emit_loop(node)
            elif node.inputs:
                node_map[node] = (
                    self._emit_integer_node(node) if node in self._placement.integer else self._emit_float_node(node)
                )
            elif node in placement.integer:  # a loop value
                self._b.origin = node.origin
                node_map[node] = create_quantized_input(self._b, node, self._dtype, placement.get_quantization(node))
            elif node in inputs and node.dtype == F32 != (dtype := self._scheme.get_input_dtype(node, placement)):
                self._b.origin = node.origin
                quant = shift_zero_point(placement.get_quantization(node), placement.get_dtype(node), dtype)
                node_map[node] = create_quantized_input(self._b, node, dtype, quant)
            else:
                node_map[node] = node
        if is_loop_body:
            values = map(self._emit_loop_value, graph.outputs.values(), graph.inputs.values())
            outputs = dict(zip(graph.outputs, values))
        else:
            outputs = {
                name: node_map[node] if keeps_output_dtypes else self._emit_output(node, output_dtype)
                for name, node in graph.outputs.items()
            }
        self._conversions = outer_conversions
        return replace(graph.remap(node_map), outputs=outputs)

    def _emit_loop(self, node: Node) -> Node:
        condition, body = node.op.subgraphs
        op = While(self.emit_graph(condition), self.emit_graph(body, is_loop_body=True))
        operands = list(map(self._emit_loop_value, node.inputs, body.inputs.values()))
        self._b.origin = node.origin
        pairs = zip(node.type.results, op.body.inputs.values())
        return self._b.create_node(
            op, operands, TensorType.from_results(*(x.type if x.type.quant else t for t, x in pairs))
        )

    def _emit_loop_value(self, x: Node, like: Node) -> Node:
        """Return `x` in the representation of the loop value `like`."""
        if like not in self._placement.integer:
            return self._dequantize_value(self.node_map[x])
        quantize = self._constants.quantize_constant if x.is_constant else self._quantize_value
        return quantize(x, self._placement.get_quantization(like), self._dtype)

    def _emit_output(self, node: Node, dtype: DType) -> Node:
        # Apps read detections as floats, whatever the other outputs are.
        is_detection = isinstance(node.op, GetResult) and node.inputs[0].op.name == DetectionPostProcess.name
        if node.dtype != F32 or dtype == F32 or is_detection:
            return self._dequantize_value(self.node_map[node])
        if node.is_constant:
            quant = self._constants.choose_constant_quantization(node, self._scheme.ranges.get_range(node))
            return self._constants.quantize_constant(node, shift_zero_point(quant, self._dtype, dtype), dtype)
        quant = self._placement.get_quantization(node, self._dtype)
        return self._quantize_value(node, shift_zero_point(quant, self._dtype, dtype), dtype)

    def _dequantize_value(self, value: Node) -> Node:
        if value.type.quant is None:
            return value
        if (key := (value, F32, ())) not in self._conversions:
            self._b.origin = value.origin
            self._conversions[key] = emit_dequantize(self._b, value)
        return self._conversions[key]

    def _quantize_value(self, node: Node, quant: QuantizationParameters, dtype: DType) -> Node:
        b, value = self._b, self.node_map[node]
        if value.dtype == dtype and has_same_levels(value.type.quant, quant):
            return value
        if (key := (value, dtype, quant[:2])) not in self._conversions:
            b.origin = node.origin
            if value.type.quant and value.type.quant.scales[0] > quant.scales[0] * (1 << 15):
                value = self._dequantize_value(value)
            if not value.type.quant and self._can_overflow(node, quant):
                low, high = get_representable_range(quant, dtype)
                value = b.minimum(b.maximum(value, low), high)
            self._conversions[key] = b.create_node(QUANTIZE, [value], make_quantized_type(node.type, dtype, quant))
        return self._conversions[key]

    def _can_overflow(self, node: Node, quant: QuantizationParameters) -> bool:
        """Return whether `node` may wrap around in QUANTIZE, which converts to int32 before it clips."""
        observed_magnitude = max(map(abs, self._scheme.ranges.get_range(node))) if node in self._scheme.measured else 0
        return (
            max(observed_magnitude * _OVERFLOW_SAFETY_FACTOR, 0 if self._scheme.context.options.integers_only else 16)
            > quant.scales[0] * 2**31
        )

    def _emit_float_node(self, node: Node) -> Node:
        b, op = self._b, node.op
        if op.subgraphs:
            op = op.replace_subgraphs(*map(self.emit_graph, op.subgraphs))
        operands = [
            self.node_map[x] if op.reads_shape_only else self._dequantize_value(self.node_map[x]) for x in node.inputs
        ]
        for index, axis in get_weight_operands(node).items() if node in self._weight_quantized_nodes else ():
            if (quantized_weights := self._constants.quantize_float_layer_weights(node, index, axis)) is not None:
                if isinstance(op, Gather):
                    assert quantized_weights.type.quant is not None
                    b.origin, type = (
                        node.origin,
                        make_quantized_type(node.type, quantized_weights.dtype, quantized_weights.type.quant),
                    )
                    return self._dequantize_value(b.create_node(op, [quantized_weights, operands[1]], type))
                operands[index] = self._dequantize_value(quantized_weights)
        b.origin = node.origin
        if isinstance(op, WeightedOp) and node in self._weight_quantized_nodes and get_weight_operands(node):
            operands[op.operand_indices[2]] = (
                self._constants.compute_corrected_bias(node) or operands[op.operand_indices[2]]
            )
        return decompose_fake_quant(b, op, operands) or b.create_node(op, operands, node.type)

    def _emit_integer_node(self, node: Node) -> Node:
        b, op, placement = self._b, node.op, self._placement
        dtype, constants = placement.get_dtype(node), self._scheme.get_constants(node, placement)
        if isinstance(op, GetResult) or op.scale_constraint is ScaleConstraint.NO_REAL_OUTPUT:
            operands = [self.node_map[x] for x in node.inputs]
            if not op.reads_shape_only and operands[0].dtype != dtype and not isinstance(op, GetResult):
                operands[0] = self._quantize_value(
                    node.inputs[0], placement.get_quantization(node.inputs[0], dtype), dtype
                )
            b.origin = node.origin
            return b.create_node(op, operands, op.infer(*operands) if isinstance(op, GetResult) else node.type)
        if isinstance(op, SequenceLstm):
            return emit_integer_lstm(
                b, node, self._emit_operand(node, node.inputs[0]), placement.get_quantization(node)
            )
        if isinstance(op, DynamicUpdateSlice):  # of a sequence that a loop collects
            operands = [*(self._emit_loop_value(x, node) for x in node.inputs[:2]), self.node_map[node.inputs[2]]]
        elif isinstance(op, WeightedOp):
            x = op.get_input_weights_bias(node.inputs)[0]
            value = self._quantize_value(x, quant := placement.get_quantization(x, dtype), dtype)
            others = [self.node_map[operand] for operand in node.inputs]
            operands = list(
                op.replace_input_weights_bias(others, value, *constants.quantize_weights_and_bias(node, quant))
            )
        else:
            operands = [self._emit_operand(node, x) for x in node.inputs]
        b.origin = node.origin
        if node.dtype == BOOL:
            return b.create_node(op, operands, node.type)
        if node in self._residual_layers:
            return self._emit_layer_with_residual(node, operands, constants)
        if isinstance(op, FakeQuant):
            return self._clamp_to_qat_range(op, operands[0])
        return b.create_node(op, operands, make_quantized_type(node.type, dtype, placement.get_quantization(node)))

    def _emit_layer_with_residual(self, node: Node, operands: list[Node], constants: IntegerConstants) -> Node:
        """Emit the int16 layer `node` as a sum of two, which doubles the precision of its 8-bit weights."""
        b, op, quant = self._b, node.op, self._placement.get_quantization(node)
        assert isinstance(op, WeightedOp)
        x = op.get_input_weights_bias(operands)[0]
        assert x.type.quant is not None
        residual_operands = op.replace_input_weights_bias(
            operands, x, *constants.quantize_residuals(node, x.type.quant)
        )
        type, linear_op = make_quantized_type(node.type, I16, quant), replace(op, activation=None)
        residual_type = type._replace(quant=create_per_tensor_quantization(quant.scales[0] / _RESIDUAL_RANGE_RATIO, 0))
        terms = [b.create_node(linear_op, operands, type), b.create_node(linear_op, residual_operands, residual_type)]
        return b.create_node(replace(ADD, activation=op.activation), terms, type)

    def _emit_operand(self, node: Node, x: Node) -> Node:
        if x.dtype != F32:
            return self.node_map[x]
        quant = self._scheme.get_operand_quantization(node, x, self._placement)
        dtype = self._placement.get_dtype(node)
        return (
            self._constants.quantize_constant(x, quant, dtype)
            if x.is_constant
            else self._quantize_value(x, quant, dtype)
        )

    def _clamp_to_qat_range(self, op: FakeQuant, x: Node) -> Node:
        """Clamp `x` to the range of `op`, which may have fewer levels than the dtype.

        `x` already has the QAT parameters.
        """
        if (quant := get_qat_quantization(op, x.dtype)) is None:
            return x
        levels = (op.lowest[0] + quant.zero_points[0], op.highest[0] + quant.zero_points[0])
        for bound, level, end in zip((MAXIMUM, MINIMUM), levels, get_integer_limits(x.dtype)):
            if level != end:
                x = self._b.create_node(bound, [x, self._b.const(np.array(level, x.dtype), quant=x.type.quant)], x.type)
        return x
