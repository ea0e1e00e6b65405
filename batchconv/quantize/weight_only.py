"""The modes that store weights in fewer bits and leave activations as floats: float16, dynamic and int4."""

from collections.abc import Container
from dataclasses import replace
from itertools import accumulate

from batchconv.builder import Builder, Context
from batchconv.diagnostics import Origin
from batchconv.ir import Graph, Model, Node, Op, frozen_op
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32, I4, I8
from batchconv.ops.linear import BatchMatMul, FullyConnected, WeightedOp
from batchconv.ops.slicing import Gather
from batchconv.quantize.fake_quant import decompose_fake_quant
from batchconv.quantize.graphs import UseMap, emit_dequantize, rebuild
from batchconv.quantize.interface import quantize_graph_inputs
from batchconv.quantize.precision import Precision, Precisions, QuantizedGraph
from batchconv.quantize.preparation import QatParameters
from batchconv.quantize.weights import (
    compute_weight_quantization,
    convert_weights_to_float16,
    get_lazy_constant,
    quantize_lazily,
    quantize_weights_to_int4,
    round_weights_data_free,
)
from batchconv.targets import xnnpack
from batchconv.targets.litert.kernels import MIN_BLOCKWISE_DENSE_OUTPUTS
from gpu_kernels import Array, ArrayModule

# For smaller constants, the scales and the extra operator cancel most of the size reduction.
_MIN_INT8_SIZE = 1024
_MIN_FLOAT16_SIZE = 256
_BALANCED_ROUNDING_BUDGET = 1 << 18


@frozen_op
class _DynamicInputQuantization(Op):
    """Simulates a hybrid kernel's input quantization: 8 bits across the range of each row or image."""

    axes: tuple[int, ...]
    name = "ROUNDED_AT_RUN_TIME"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        if not x.size:
            return x
        width = xp.maximum(x.max(self.axes, keepdims=True), 0) - xp.minimum(x.min(self.axes, keepdims=True), 0)
        scale = xp.where(width > 0, width / 255, 1)
        rounded = x / scale
        xp.rint(rounded, out=rounded)
        rounded *= scale
        return rounded


class StoredWeights:
    """Caches each constant once per storage format, for all layers and signatures."""

    def __init__(self, model: Model, context: Context, qat_parameters: QatParameters) -> None:
        self._max_balanced_size = _compute_max_balanced_size(model)
        self._b, self._options, self._qat_parameters = Builder(context), context.options, qat_parameters
        self._stored: dict[tuple[Node, str, int | None], Node | None] = {}

    def get(self, constant: Node, storage_format: str, axis: int | None = None) -> Node | None:
        """Return `constant` in the format `storage_format`, or None if that cannot represent its values."""
        if (key := (constant, storage_format, axis)) not in self._stored:
            self._b.origin = constant.origin
            self._stored[key] = self._convert_constant(constant, storage_format, axis)
        return self._stored[key]

    def _convert_constant(self, constant: Node, storage_format: str, axis: int | None) -> Node | None:
        if storage_format == "float16":
            return convert_weights_to_float16(self._b, constant)
        if storage_format == "int4":
            return quantize_weights_to_int4(self._b, constant, self._options.block_size)
        scale_axis = axis if storage_format == "int8 per channel" else None
        quant = compute_weight_quantization(
            constant, scale_axis, I8, self._qat_parameters.get(constant), self._b.context.device
        )
        if quant is None:
            return None
        if axis is not None and (lazy_constant := get_lazy_constant(constant)).size <= self._max_balanced_size:
            return self._b.const(round_weights_data_free(lazy_constant, quant, I8, axis), quant=quant)
        return self._b.const(quantize_lazily(get_lazy_constant(constant), quant, I8, clips=False), quant=quant)


def _compute_max_balanced_size(model: Model) -> int:
    """Return the size limit for error-balancing rounding. Small layers are the most sensitive, and cheap to round."""
    sizes = sorted(x.constant_data.size for x in set(model.walk()) if x.constant_data is not None and x.rank > 1)
    sizes = [size for size in sizes if size >= _MIN_INT8_SIZE]
    budget = _BALANCED_ROUNDING_BUDGET + sum(sizes) // 100
    return next((size - 1 for size, total in zip(sizes, accumulate(sizes)) if total > budget), budget)


def get_weight_operands(node: Node) -> dict[int, int | None]:
    """Map the operand index of each weight constant of `node` to the axis that may have per-channel scales."""
    op = node.op
    if isinstance(op, WeightedOp):
        weight_axes: dict[int, int | None] = {op.operand_indices[1]: op.channel_axis}
    elif isinstance(op, BatchMatMul):
        x, y = node.inputs
        weight_axes = {0: x.rank - 2 + op.transpose_x, 1: y.rank - 1 - op.transpose_y}
    else:
        weight_axes = {0: None} if isinstance(op, Gather) and node.inputs[0].rank > 1 else {}
    return {
        index: axis
        for index, axis in weight_axes.items()
        if node.inputs[index].is_constant and node.inputs[index].dtype == F32
    }


class WeightOnly:
    def __init__(
        self,
        graph: Graph,
        context: Context,
        stored: StoredWeights,
        float_origins: Container[Origin],
        rounds_inputs: bool,
    ) -> None:
        """With `rounds_inputs`, a simulated graph also has the integer inputs that `input_type` asks for."""
        self._rounds_inputs = rounds_inputs
        self.graph, self._context, self._stored, self._mode = graph, context, stored, context.options.quantize
        self._weights = {
            node: weight_axes for node in UseMap(graph).nodes if (weight_axes := self._select_large_weights(node))
        }
        self._excluded_layers = {
            node: "keep_float matches this layer" for node in self._weights if node.origin in float_origins
        }
        self.layers = self.weighted = [node for node in self._weights if node not in self._excluded_layers]

    def _select_large_weights(self, node: Node) -> dict[int, int | None]:
        weight_axes, min_size = get_weight_operands(node), _MIN_INT8_SIZE
        if self._mode == "float16":
            min_size = _MIN_FLOAT16_SIZE
            if node.op.has_float16_constants or "LSTM" in node.op.name or "RNN" in node.op.name:
                weight_axes = {index: None for index, x in enumerate(node.inputs) if x.is_constant and x.dtype == F32}
        return {
            index: axis for index, axis in weight_axes.items() if get_lazy_constant(node.inputs[index]).size >= min_size
        }

    def build(self, precisions: Precisions, simulated: bool = False) -> QuantizedGraph:
        b, float_reasons, floats = Builder(self._context), dict(self._excluded_layers), dict[Node, Node]()

        def rewrite_node(node: Node, op: Op, inputs: tuple[Node, ...]) -> Node | None:
            precision = precisions.get(node, Precision.QUANTIZED)
            if node not in self._weights or node in self._excluded_layers or precision is Precision.FLOAT:
                return decompose_fake_quant(b, op, inputs)
            operands = list(inputs)
            for index, axis in self._weights[node].items():
                if (stored := self._quantize_weights(node, inputs[index], axis, precision)) is None:
                    float_reasons[node] = "the weights are too large, too small or not finite"
                elif stored.type.quant and isinstance(op, Gather):
                    rows = b.create_node(op, [stored, inputs[1]], node.type._replace(dtype=I8, quant=stored.type.quant))
                    return emit_dequantize(b, rows)
                elif stored.type.quant and precision is Precision.QUANTIZED and xnnpack.has_hybrid_kernel(node):
                    operands[index] = stored
                    if simulated:
                        axes = (-1,) if isinstance(op, FullyConnected) else (1, 2, 3)
                        operands[0] = b.create_node(_DynamicInputQuantization(axes), inputs[:1], inputs[0].type)
                    if isinstance(op, FullyConnected) and stored.dtype != I4:
                        op = replace(op, asymmetric_inputs=True)
                else:
                    operands[index] = floats.get(stored) or floats.setdefault(stored, emit_dequantize(b, stored))
            return b.create_node(op, operands, node.type)

        counterparts: dict[Node, Node] = {}
        graph = rebuild(self.graph, b, rewrite_node, counterparts)
        if simulated and self._rounds_inputs:
            retyped: dict[Node, Node] = {}
            graph = quantize_graph_inputs(graph, self._context, retyped)
            counterparts = {node: retyped.get(new, new) for node, new in counterparts.items()}
        return QuantizedGraph(graph, counterparts, float_reasons)

    def _quantize_weights(self, node: Node, constant: Node, axis: int | None, precision: Precision) -> Node | None:
        if self._mode == "float16":
            return self._stored.get(constant, "float16")
        if self._mode == "int4" and precision is Precision.QUANTIZED and isinstance(node.op, FullyConnected):
            output_count, input_count = get_lazy_constant(constant).shape
            has_kernel = (
                output_count >= MIN_BLOCKWISE_DENSE_OUTPUTS and input_count % self._context.options.block_size == 0
            )
            if has_kernel and (stored := self._stored.get(constant, "int4")):
                return stored
        is_supported = self._context.target.supports_hybrid_dense_channel_scales or not isinstance(
            node.op, FullyConnected
        )
        per_channel = self._context.options.per_channel and is_supported and axis is not None
        return self._stored.get(constant, "int8 per channel" if per_channel else "int8", axis)
