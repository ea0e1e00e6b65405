"""Removing per-channel DEQUANTIZE, for which TFLite Micro applies the first scale to every channel, with no error."""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.ir import Graph, Node, Op
from batchconv.ir.types import F16, F32
from batchconv.ops.elementwise import ADD, MUL
from batchconv.ops.linear import WeightedOp, is_hybrid, is_per_channel
from batchconv.ops.quantization import Dequantize
from batchconv.quantize.graphs import emit_dequantize, rebuild
from batchconv.quantize.parameters import create_per_tensor_quantization
from gpu_kernels import HostArray

_MAX_BIAS = float(np.finfo(F16).max) / 2  # GPU delegates compute in float16


def split_per_channel_dequantize(signatures: dict[str, Graph], context: Context) -> dict[str, Graph]:
    """Rewrite each per-channel DEQUANTIZE of weights as a per-tensor DEQUANTIZE and a per-channel MUL.

    A model with a hybrid layer is returned unchanged, because TFLite Micro rejects it anyway.
    """
    nodes = [node for graph in signatures.values() for node in graph.walk()]
    if not any(map(_is_per_channel_dequantize, nodes)) or any(
        isinstance(x.op, WeightedOp) and is_hybrid(x) for x in nodes
    ):
        return signatures
    splitter = _Splitter(Builder(context))
    return {key: rebuild(graph, splitter.builder, splitter.rewrite_node) for key, graph in signatures.items()}


def _is_per_channel_dequantize(node: Node) -> bool:
    return isinstance(node.op, Dequantize) and node.inputs[0].is_constant and is_per_channel(node.inputs[0])


class _Splitter:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._per_tensor_constants: dict[Node, Node] = {}

    def rewrite_node(self, node: Node, op: Op, inputs: tuple[Node, ...]) -> Node | None:
        builder = self.builder
        if _is_per_channel_dequantize(node):
            constant = node.inputs[0]
            quant = constant.type.quant
            assert constant.constant_data is not None and quant is not None
            if constant not in self._per_tensor_constants:
                largest_scale = create_per_tensor_quantization(max(quant.scales), 0, quant.narrow_range)
                self._per_tensor_constants[constant] = builder.const(constant.constant_data, quant=largest_scale)
            factors = _get_channel_factors(constant).reshape(-1, *[1] * (constant.rank - 1 - quant.axis))
            weights = emit_dequantize(builder, self._per_tensor_constants[constant])
            return builder.create_node(MUL, [weights, builder.const(factors)], node.type)
        if isinstance(op, WeightedOp) and _is_per_channel_dequantize(
            weights := op.get_input_weights_bias(node.inputs)[1]
        ):
            return self._scale_result(node, op, inputs, _get_channel_factors(weights.inputs[0]))
        return None

    def _scale_result(self, node: Node, op: WeightedOp, inputs: tuple[Node, ...], factors: HostArray) -> Node:
        """Move the MUL from the weights to the result: XNNPACK delegates a layer only if its weights are static."""
        builder = self.builder
        x, scaled_weights, bias = op.get_input_weights_bias(inputs)
        folds_bias = bias.value is not None and np.abs(bias.value / factors).max() <= _MAX_BIAS
        inner_bias = bias.value / factors if folds_bias else np.zeros_like(factors)
        operands = op.replace_input_weights_bias(inputs, x, scaled_weights.inputs[0], builder.const(inner_bias, F32))
        unscaled = builder.create_node(replace(op, activation=None), operands, node.type)
        multiply = replace(MUL, activation=op.activation if folds_bias else None)
        scaled = builder.create_node(multiply, [unscaled, builder.const(factors)], node.type)
        return (
            scaled
            if folds_bias
            else builder.create_node(replace(ADD, activation=op.activation), [scaled, bias], node.type)
        )


def _get_channel_factors(constant: Node) -> HostArray:
    """Return each channel's scale divided by the largest scale."""
    assert constant.type.quant is not None
    scales = np.asarray(constant.type.quant.scales, F32)
    factors: HostArray = scales / scales.max()
    return factors
