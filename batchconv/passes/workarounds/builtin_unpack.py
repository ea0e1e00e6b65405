"""Avoiding the built-in UNPACK kernel where its input can be empty."""

from batchconv.builder import Builder
from batchconv.ir import GetResult, Node
from batchconv.ir.dims import is_static
from batchconv.ops.slicing import Unpack
from batchconv.passes.rewriter import rewrite_rule

_MAX_COORDINATES = 8


@rewrite_rule(GetResult)
def slice_coordinates(b: Builder, node: Node) -> Node | None:
    """UNPACK fails on an empty tensor, which a list of boxes or points often is. Long axes keep their single op."""
    match node:
        case Node(GetResult(index), [Node(Unpack(count, axis), [x])]) if (
            axis == x.rank - 1 and count <= _MAX_COORDINATES
        ):
            return None if is_static(x.shape) else b.index(x, axis, index)
    return None
