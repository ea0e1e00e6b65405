"""Lowering FAKE_QUANT, DEQUANTIZE and uint8 casts for a target that has no kernel for them."""

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.fake_quant import emit_fake_quant
from batchconv.ir import Node, QuantizationParameters, TensorType
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F16, F32, I8, I32, U8
from batchconv.ops.control import Copy
from batchconv.ops.elementwise import FLOOR_MOD, Cast
from batchconv.ops.quantization import DEQUANTIZE, QUANTIZE, FakeQuant
from batchconv.passes.legalize.missing_ops import needs_lowering
from batchconv.passes.rewriter import rewrite_rule

_UNIT_SCALE = QuantizationParameters((1.0,), (0,))
_FLOAT_WEIGHTS = "{} cannot compute with the source's {} weights in float32 layers, so they are stored as float32."


@rewrite_rule(FakeQuant)
def decompose_fake_quant(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, FakeQuant)
    return emit_fake_quant(b, node.op, node.inputs[0]) if needs_lowering(b, node) else None


@rewrite_rule(Cast)
def cast_uint8_by_dequantizing(b: Builder, node: Node) -> Node | None:
    """A RESHAPE copies the bytes into a tensor with scale 1, which DEQUANTIZE converts exactly."""
    (x,) = node.inputs
    if x.dtype != U8 or not needs_lowering(b, node):
        return None
    quantized = b.create_node(Copy(), [x, b.shape_of(x)], TensorType(U8, x.shape, _UNIT_SCALE))
    return b.cast(b.create_node(DEQUANTIZE, [quantized], TensorType(F32, x.shape)), node.dtype)


@rewrite_rule(Cast)
def cast_to_uint8_by_quantizing(b: Builder, node: Node) -> Node | None:
    """Quantize with scale 1, through int8 because TFLite Micro's QUANTIZE has no kernel from float32 to uint8."""
    (x,) = node.inputs
    if node.dtype != U8 or not needs_lowering(b, node):
        return None
    low_byte = b.cast(b.binary(FLOOR_MOD, b.cast(x, I32), 256), F32)
    signed = b.create_node(QUANTIZE, [low_byte], TensorType(I8, x.shape, QuantizationParameters((1.0,), (-128,))))
    unsigned = b.create_node(QUANTIZE, [signed], TensorType(U8, x.shape, _UNIT_SCALE))
    return b.create_node(Copy(), [unsigned, b.shape_of(x)], node.type)


@rewrite_rule(DEQUANTIZE)
def fold_float16_weights(b: Builder, node: Node) -> Node | None:
    (weights,) = node.inputs
    # The weights are float32 if `compute_in_float32` has already promoted them.
    if weights.dtype not in (F16, F32) or not weights.is_constant or b.target.is_legal(node):
        return None
    b.remarks.warn(_FLOAT_WEIGHTS.format(b.target.name, "float16"))
    return b.const(weights.value, F32)


@rewrite_rule(DEQUANTIZE, quantized=True)
def dequantize_weights(b: Builder, node: Node) -> Node | None:
    """Store weights as float32 if the target cannot dequantize them, as with per-channel scales on TFLite Micro."""
    (weights,) = node.inputs
    if (value := weights.value) is None or not needs_lowering(b, node):
        return None
    if not b.context.options.quantize:
        b.remarks.warn(_FLOAT_WEIGHTS.format(b.target.name, "quantized"))
    return b.const(dequantize_array(np, value, weights.type))
