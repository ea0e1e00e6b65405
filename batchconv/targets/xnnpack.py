"""Limits of XNNPACK, the delegate that LiteRT applies by default on CPUs."""

from batchconv.ir import Node
from batchconv.ops.convolution import Conv2D
from batchconv.ops.linear import FullyConnected
from batchconv.targets.target import ScaleLimit

MAX_RANK = 6  # above it, XNNPACK claims some ops and then fails, instead of leaving them to the built-in kernels
MAX_CONCATENATION_INPUTS = 5  # the built-in kernel runs longer concatenations
MAX_ACCURATE_ANGLE = 2.0**19  # SIN and COS are accurate to 1e-5 up to it, with or without fused multiply-add
# The approximations of these are wrong for non-finite arguments, and for some negative, zero or very large ones.
APPROXIMATED_OPS = frozenset({"EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "SQRT"})
PRODUCT_SCALE_LIMIT = ScaleLimit(255, uses_product=True)  # above it, XNNPACK fails to prepare, with no fallback


def has_hybrid_kernel(node: Node) -> bool:
    """Return whether XNNPACK runs `node` on quantized weights and float activations.

    The built-in hybrid kernels are slower than float arithmetic on weights that are dequantized once.
    """
    x, weights, *_ = node.inputs
    if isinstance(node.op, FullyConnected) or (isinstance(node.op, Conv2D) and x.shape[3] == weights.shape[3]):
        return node.inputs[2].is_constant
    return False
