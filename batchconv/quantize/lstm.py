"""The int8 form of the fused LSTM: int8 inputs, weights and hidden state, with int16 gates and cell state."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import DType, Node, QuantizationParameters, TensorType
from batchconv.ir.quantized_arrays import quantize_array
from batchconv.ir.types import F32, F64, I8, I16, I32
from batchconv.ops import lstm
from batchconv.ops.opaque import VariableTensor
from batchconv.quantize.parameters import create_per_tensor_quantization
from batchconv.targets.stubs import make_quantized_type

_MIN_CELL_RANGE, _MAX_CELL_RANGE = 8, 64  # the kernel's tanh takes at most 6 integer bits
_MAX_BIAS = 2.0**30
_MIN_WEIGHT_MAGNITUDE = 1e-6


def emit_integer_lstm(b: Builder, node: Node, x: Node, output_quantization: QuantizationParameters) -> Node:
    """Return the int8 counterpart of the fused LSTM `node`, for the quantized input `x`."""
    op, operands = node.op, [x, *node.inputs[1:]]
    assert isinstance(op, lstm.SequenceLstm) and x.type.quant is not None
    b.origin, input_scale = node.origin, x.type.quant.scales[0]
    for weights_index, bias_index in zip(lstm.INPUT_WEIGHTS, lstm.BIASES):
        bias = np.asarray(operands[bias_index].value, F64)
        operands[weights_index], scale = _quantize_weights(
            b, operands[weights_index], np.abs(bias).max() / (input_scale * _MAX_BIAS)
        )
        bias_quantization = create_per_tensor_quantization(scale * input_scale, 0)
        operands[bias_index] = b.const(np.rint(bias / (scale * input_scale)).astype(I32), quant=bias_quantization)
    for index in lstm.RECURRENT_WEIGHTS:
        operands[index], _ = _quantize_weights(b, operands[index])
    cell_scale = _choose_cell_scale(op, x.shape)
    operands[lstm.HIDDEN_STATE] = _quantize_state(b, operands[lstm.HIDDEN_STATE], I8, output_quantization)
    operands[lstm.CELL_STATE] = _quantize_state(
        b, operands[lstm.CELL_STATE], I16, create_per_tensor_quantization(cell_scale, 0)
    )
    # LiteRT reads the first four, one for each gate, only with layer normalization.
    intermediates = (*[TensorType(F32, (0,))] * 4, TensorType(I8, (0,), output_quantization))
    op = replace(op, cell_scale=cell_scale, intermediates=intermediates)
    return b.create_node(op, operands, make_quantized_type(node.type, I8, output_quantization))


def _quantize_weights(b: Builder, weights: Node, min_scale: float = 0) -> tuple[Node, float]:
    """Return `weights` with one symmetric scale, as the kernel requires, and that scale."""
    value = np.asarray(weights.value)
    scale = max(max(float(np.abs(value).max()), _MIN_WEIGHT_MAGNITUDE) / 127, min_scale)
    quant = create_per_tensor_quantization(scale, 0, narrow_range=True)
    return b.const(quantize_array(np, value, TensorType(I8, value.shape, quant)), quant=quant), quant.scales[0]


def _choose_cell_scale(op: lstm.SequenceLstm, input_shape: Sequence[object]) -> float:
    """Return a power of two that covers the cell state, whose magnitude grows by at most 1 in each step."""
    step_count = input_shape[int(not op.time_major)]
    bound = step_count if op.pure and isinstance(step_count, int) else math.inf
    bound = min(bound, op.cell_clip) if op.cell_clip > 0 else bound
    return 2.0 ** (math.ceil(math.log2(min(max(bound, _MIN_CELL_RANGE), _MAX_CELL_RANGE))) - 15)


def _quantize_state(b: Builder, state: Node, dtype: DType, quant: QuantizationParameters) -> Node:
    type = make_quantized_type(state.type, dtype, quant)
    if isinstance(state.op, VariableTensor):
        return b.create_node(VariableTensor(type), (), type)
    zero = b.const([[quant.zero_points[0]]], dtype, quant)
    return b.create_node(state.op, [zero, state.inputs[1]], type)
