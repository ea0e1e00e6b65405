"""Whether a float node can run in integers on a target, and the parameters that its op prescribes."""

from batchconv.ir import DType, GetResult, Node, Op, QuantizationParameters
from batchconv.ir.types import F32, I8, I16, U8
from batchconv.ops.elementwise import Binary
from batchconv.ops.linear import WeightedOp
from batchconv.ops.quantization import FakeQuant
from batchconv.targets import Target
from batchconv.targets.stubs import create_quantized_stub


def get_fixed_output_quantization(op: Op, dtype: DType) -> QuantizationParameters | None:
    if op.fixed_output is None:
        return None
    scale, zero_point = (1 / 32768, 0) if dtype == I16 else op.fixed_output
    return QuantizationParameters((scale,), (zero_point + 128 * (dtype == U8),))


def has_kernel(node: Node, dtype: DType, target: Target) -> bool:
    """Return whether `target` can compute the float `node` on activations quantized to `dtype`."""
    op = node.op
    if isinstance(op, FakeQuant):
        return not op.per_channel
    if isinstance(op, GetResult):
        return True
    if (matches_float := target.get_kernel(op).matches_float) and not matches_float(op, node, dtype):
        return False
    if isinstance(op, WeightedOp):
        x, weights, bias = op.get_input_weights_bias(node.inputs)
        if not (weights.is_constant and bias.is_constant) or x.is_constant or 0 in weights.shape:
            return False
    return target.is_legal(create_quantized_stub(node, dtype))


def is_integer_zero_test(node: Node, target: Target) -> bool:
    """Return whether `node` compares floats with zero, which every scale represents, and can do so on an NPU."""
    if not (target.requires_integers and isinstance(node.op, Binary) and node.op.compares):
        return False
    x, y = node.inputs
    return x.dtype == F32 and y.scalar == 0 and target.is_native(create_quantized_stub(node, I8))


def can_promote_to_int16(node: Node, target: Target) -> bool:
    """Return whether the float `node` has an int16 kernel, which is on the accelerator if the int8 one is."""
    if not has_kernel(node, I16, target):
        return False
    return target.is_native(create_quantized_stub(node, I16)) or not target.is_native(create_quantized_stub(node, I8))
