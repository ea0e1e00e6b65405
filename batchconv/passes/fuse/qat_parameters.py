"""Folding a scale into fake-quantized weights and their trained range."""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.elementwise import MUL, Binary
from batchconv.ops.linear import WeightedOp
from batchconv.ops.quantization import FakeQuant
from batchconv.passes.canonicalize.qat_parameters import match_fake_quantized_weights
from batchconv.passes.patterns import iterate_operand_orders
from batchconv.passes.rewriter import rewrite_rule


@rewrite_rule(MUL)
def scale_qat_weights(b: Builder, node: Node) -> Node | None:
    """Folding a batch norm that training left unfolded gives each channel separate QAT parameters."""
    assert isinstance(node.op, Binary)
    for layer, constant in iterate_operand_orders(node):
        if (
            not isinstance(op := layer.op, WeightedOp)
            or op.activation
            or b.use_counts[layer] > 1
            or not constant.is_constant
        ):
            continue
        x, weights, bias = op.get_input_weights_bias(layer.inputs)
        if layer.shape != node.shape or any(dim != 1 for dim in constant.shape[:-1]) or not bias.is_constant:
            continue
        if not (matched := match_fake_quantized_weights(weights)) or (
            matched[0].per_channel and matched[0].axis != op.channel_axis
        ):
            continue
        fake_quant, values = matched
        factors = np.broadcast_to(np.ravel(constant.value), values.shape[op.channel_axis])  # type: ignore[arg-type]
        scales = (np.abs(np.where(factors == 0, 1, factors)) * fake_quant.scales).astype(F32)
        if not (np.isfinite(scales).all() and scales.all()):
            continue
        lowest = np.where(factors < 0, np.negative(fake_quant.highest), fake_quant.lowest)
        highest = np.where(factors < 0, np.negative(fake_quant.lowest), fake_quant.highest)
        scaled = FakeQuant(
            tuple(scales.tolist()),
            tuple(lowest.tolist()),
            tuple(highest.tolist()),
            fake_quant.bits,
            fake_quant.narrow_range,
            op.channel_axis,
        )
        weights = b.emit(scaled, b.const(values * factors.reshape(-1, *[1] * (values.ndim - 1 - op.channel_axis))))
        operands = op.replace_input_weights_bias(layer.inputs, x, weights, b.mul(bias, b.const(factors)))
        return b.emit(replace(op, activation=node.op.activation), *operands)
    return None
