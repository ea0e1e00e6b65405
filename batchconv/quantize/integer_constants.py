"""Quantizing and caching the weights, biases and other constants of an integer graph."""

import copy

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.interpreter.placement import run_on_best_backend
from batchconv.ir import DType, Node, QuantizationParameters
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F32, F64, I8, I16, I32, I64, U8
from batchconv.ops.linear import FullyConnected, WeightedOp
from batchconv.quantize.calibration import Statistics
from batchconv.quantize.parameters import (
    Range,
    compute_range_quantization,
    create_per_tensor_quantization,
    get_qat_quantization,
)
from batchconv.quantize.preparation import QatParameters
from batchconv.quantize.weights import (
    MAX_COMPENSATED_ROUNDING_SIZE,
    compute_weight_quantization,
    get_lazy_constant,
    quantize_lazily,
    round_weights_data_free,
    round_weights_with_calibration,
)
from gpu_kernels import HostArray

_MAX_INT32_BIAS = 2.0**30  # half of the accumulator's range is reserved for the products
_ROUNDING_COST = 20  # for each weight, in the units of `estimate_evaluation_cost`
_MIN_QUANTIZED_SIZE = 256  # elements, for weights that are dequantized at run time


class IntegerConstants:
    def __init__(self, context: Context, dtype: DType, statistics: Statistics, qat_parameters: QatParameters) -> None:
        self._b, self._dtype, self._patches, self._qat_parameters = (
            Builder(context),
            dtype,
            statistics.patches,
            qat_parameters,
        )
        self._weight_dtype = U8 if dtype == U8 else I8
        self._per_channel = context.options.per_channel and dtype != U8
        self._quants: dict[tuple[Node, int | None], QuantizationParameters | None] = {}
        self._weights: dict[tuple[Node, QuantizationParameters], tuple[Node, HostArray | float]] = {}
        self._residuals: dict[tuple[Node, Node], Node] = {}
        self._constants: dict[tuple[Node, QuantizationParameters, DType], Node] = {}

    @property
    def _bias_dtype(self) -> DType:
        return I64 if self._dtype == I16 else I32

    @property
    def _max_bias(self) -> float:
        return self._b.target.max_int64_bias if self._dtype == I16 else _MAX_INT32_BIAS

    def create_int16_view(self) -> "IntegerConstants":
        """Return the constants for int16 activations, which share the cache of rounded weights with `self`."""
        view = copy.copy(self)
        view._dtype = I16
        return view

    def choose_constant_quantization(
        self, constant: Node, value_range: Range, symmetric: bool = False
    ) -> QuantizationParameters:
        fake_quant = self._qat_parameters.get(constant)
        quant = get_qat_quantization(fake_quant, self._dtype) if fake_quant and not fake_quant.per_channel else None
        if symmetric and self._dtype == I8 and (quant is None or quant.zero_points[0]):
            return create_per_tensor_quantization(
                max(-value_range.low, value_range.high, 1e-9) / 127, 0, narrow_range=True
            )
        return quant or compute_range_quantization(value_range, self._dtype)

    def quantize_constant(self, constant: Node, quant: QuantizationParameters, dtype: DType) -> Node:
        if (key := (constant, quant, dtype)) not in self._constants:
            self._b.origin = constant.origin
            lazy_constant = quantize_lazily(get_lazy_constant(constant), quant, dtype)
            self._constants[key] = self._b.const(self._b.context.device.evaluate(lazy_constant), quant=quant)
        return self._constants[key]

    def _compute_base_quantization(
        self, layer: Node, constant: Node, axis: int | None
    ) -> QuantizationParameters | None:
        if isinstance(layer.op, FullyConnected) and not self._b.target.supports_dense_channel_scales:
            axis = None
        if (key := (constant, axis if self._per_channel else None)) not in self._quants:
            fake_quant, device = self._qat_parameters.get(constant), self._b.context.device
            self._quants[key] = compute_weight_quantization(*key, self._weight_dtype, fake_quant, device)
        return self._quants[key]

    def choose_weight_quantization(self, layer: Node, x: QuantizationParameters) -> QuantizationParameters | None:
        """Return the weight parameters of `layer`, widened so that its bias fits.

        None if weights or bias are not finite.
        """
        assert isinstance(layer.op, WeightedOp)
        _, weights, bias = layer.op.get_input_weights_bias(layer.inputs)
        quant, bias_magnitudes = (
            self._compute_base_quantization(layer, weights, layer.op.channel_axis),
            np.abs(get_lazy_constant(bias).compute()),
        )
        if quant is None or not np.isfinite(bias_magnitudes).all():
            return None
        min_scales = (bias_magnitudes if len(quant.scales) > 1 else bias_magnitudes.max()) / (
            x.scales[0] * self._max_bias
        )
        if (min_scales <= quant.scales).all():
            return quant
        return quant._replace(scales=tuple(np.maximum(quant.scales, min_scales).astype(F32).tolist()), range=None)

    def _round_weights(
        self, layer: Node, constant: Node, quant: QuantizationParameters
    ) -> tuple[Node, HostArray | float]:
        """Return the quantized `constant`, and the mean error that rounding adds to each output channel of `layer`."""
        if (key := (constant, quant)) not in self._weights:
            b, dtype = self._b, self._weight_dtype
            b.origin, lazy_constant = constant.origin, get_lazy_constant(constant)
            if isinstance(layer.op, WeightedOp) and constant in self._patches:
                arguments = (layer.op, lazy_constant.compute(), quant, dtype, self._patches[constant])
                cost = lazy_constant.size * _ROUNDING_COST
                quantized_weights, mean_error = run_on_best_backend(
                    b.context.device, "rounding", cost, lambda xp: round_weights_with_calibration(xp, *arguments)
                )
                self._weights[key] = b.const(quantized_weights, quant=quant), mean_error
            elif isinstance(layer.op, WeightedOp) and lazy_constant.size <= MAX_COMPENSATED_ROUNDING_SIZE:
                quantized_weights = round_weights_data_free(lazy_constant, quant, dtype, layer.op.channel_axis)
                self._weights[key] = b.const(quantized_weights, quant=quant), 0.0
            else:
                self._weights[key] = b.const(quantize_lazily(lazy_constant, quant, dtype), quant=quant), 0.0
        return self._weights[key]

    def quantize_weights_and_bias(self, layer: Node, x: QuantizationParameters) -> tuple[Node, Node]:
        """Return the quantized weights and bias of `layer`, whose input has the parameters `x`."""
        assert isinstance(layer.op, WeightedOp)
        _, weights, bias = layer.op.get_input_weights_bias(layer.inputs)
        quant = self.choose_weight_quantization(layer, x)
        assert quant is not None
        quantized_weights, mean_error = self._round_weights(layer, weights, quant)
        scales = (np.asarray(quant.scales) * x.scales[0]).astype(F32)
        levels = np.rint((get_lazy_constant(bias).compute().astype(F64) - mean_error) / scales)
        bound = 1.5 * self._max_bias
        self._b.origin = layer.origin
        bias_quant = QuantizationParameters(tuple(scales.tolist()), (0,) * len(scales))
        return quantized_weights, self._b.const(
            np.clip(levels, -bound, bound).astype(self._bias_dtype), quant=bias_quant
        )

    def quantize_residuals(self, layer: Node, x: QuantizationParameters) -> tuple[Node, Node]:
        """Return the quantized rounding errors of the weights and the bias that `quantize_weights_and_bias` gives."""
        op, b = layer.op, self._b
        assert isinstance(op, WeightedOp)
        value, weights, bias = op.get_input_weights_bias(layer.inputs)
        quantized_weights, quantized_bias = self.quantize_weights_and_bias(layer, x)
        for exact, rounded in ((weights, quantized_weights), (bias, quantized_bias)):
            if (exact, rounded) not in self._residuals:
                error = get_lazy_constant(exact).compute() - dequantize_array(np, rounded.value, rounded.type)
                self._residuals[exact, rounded] = b.const(error, F32)
        residuals = self._residuals[weights, quantized_weights], self._residuals[bias, quantized_bias]
        operands = tuple(op.replace_input_weights_bias(layer.inputs, value, *residuals))
        return self.quantize_weights_and_bias(Node(op, operands, layer.type, layer.origin), x)

    def quantize_float_layer_weights(self, layer: Node, position: int, axis: int | None) -> Node | None:
        """Return the quantized operand `position` of the float `layer`, or None if it is too small or not finite."""
        constant = layer.inputs[position]
        if (
            get_lazy_constant(constant).size < _MIN_QUANTIZED_SIZE
            or (quant := self._compute_base_quantization(layer, constant, axis)) is None
        ):
            return None
        return self._round_weights(layer, constant, quant)[0]

    def compute_corrected_bias(self, layer: Node) -> Node | None:
        """Return the float bias of `layer` minus the mean error of its rounded weights, or None if that is unknown."""
        op = layer.op
        assert isinstance(op, WeightedOp)
        _, weights, bias = op.get_input_weights_bias(layer.inputs)
        quantized_weights = self.quantize_float_layer_weights(layer, op.operand_indices[1], op.channel_axis)
        if (
            quantized_weights is None
            or quantized_weights.type.quant is None
            or weights not in self._patches
            or bias.value is None
        ):
            return None
        return self._b.const(bias.value - self._round_weights(layer, weights, quantized_weights.type.quant)[1], F32)
