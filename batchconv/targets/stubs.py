"""Quantized stand-ins for float nodes, to ask a target about a node before it is quantized."""

from batchconv.ir import DType, Node, QuantizationParameters, TensorType
from batchconv.ir.types import F32, I8, I16
from batchconv.ops.linear import WeightedOp


def make_quantized_type(type: TensorType, dtype: DType, quant: QuantizationParameters) -> TensorType:
    if type.results:
        return TensorType.from_results(*(make_quantized_type(result, dtype, quant) for result in type.results))
    return type._replace(dtype=dtype, quant=quant) if type.dtype == F32 else type


def create_quantized_stub(node: Node, dtype: DType) -> Node:
    """Return the float `node` with `dtype` operands and arbitrary parameters, for queries on a target."""
    quant = QuantizationParameters((1.0,), (0,))
    operands = tuple(Node(x.op, (), make_quantized_type(x.type, dtype, quant), x.origin) for x in node.inputs)
    if isinstance(node.op, WeightedOp) and dtype == I16:  # only the activations have 16 bits
        x, weights, bias = node.op.get_input_weights_bias(operands)
        weights = Node(weights.op, (), weights.type._replace(dtype=I8), weights.origin)
        operands = tuple(node.op.replace_input_weights_bias(operands, x, weights, bias))
    return Node(node.op, operands, make_quantized_type(node.type, dtype, quant), node.origin)
