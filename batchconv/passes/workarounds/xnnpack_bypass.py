"""Running an elementwise op in LiteRT's built-in kernel, which calls libm, instead of XNNPACK's approximation."""

from batchconv.builder import Builder
from batchconv.ir import Node, Op
from batchconv.passes.patterns import get_constant_shape
from batchconv.targets import xnnpack


def emit_builtin_kernel(b: Builder, op: Op, x: Node) -> Node:
    """Apply the unary `op` to `x` at a rank that XNNPACK does not accept."""
    operand = b.reshape(x, [1] * xnnpack.MAX_RANK + [-1])
    shape = get_constant_shape(x.shape) if x.type.ranked else None
    return b.reshape(b.create_node(op, [operand], operand.type), b.shape_of(x) if shape is None else shape)
