"""Merging consecutive casts."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import BOOL, FLOATS
from batchconv.ops.elementwise import Cast
from batchconv.passes.canonicalize.casts import can_represent_dtype
from batchconv.passes.rewriter import rewrite_rule


@rewrite_rule(Cast)
def merge_casts(b: Builder, node: Node) -> Node | None:
    (inner,) = node.inputs
    if not isinstance(inner.op, Cast) or not can_represent_dtype(inner.dtype, (x := inner.inputs[0]).dtype):
        return None
    # An integer that is out of range wraps around, and the float of the same value does not.
    is_same = node.dtype in FLOATS or x.dtype == BOOL or x.dtype.kind == inner.dtype.kind
    return b.cast(x, node.dtype) if is_same and x.dtype in b.target.get_dtypes(Cast) else None
