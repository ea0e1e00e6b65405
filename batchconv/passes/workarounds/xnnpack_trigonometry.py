"""Sine and cosine of large arguments, which XNNPACK reduces modulo 2 pi with too few digits."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops import elementwise as ops
from batchconv.ops.opaque import TENSOR
from batchconv.passes.analysis.angle_bounds import can_have_large_angle
from batchconv.passes.rewriter import rewrite_rule
from batchconv.passes.workarounds.xnnpack_bypass import emit_builtin_kernel
from batchconv.targets import xnnpack


@rewrite_rule(ops.SIN, ops.COS)
def use_builtin_trigonometry(b: Builder, node: Node) -> Node | None:
    """A .tflite source keeps its kernels, because it is its own reference. The GPU would reject the higher rank."""
    (x,) = node.inputs
    if node.dtype != F32 or x.rank > xnnpack.MAX_RANK or node.origin.op == TENSOR or b.target.accelerator == "GPU":
        return None
    return emit_builtin_kernel(b, node.op, x) if can_have_large_angle(node) else None
