"""Rewriting a product with a constant matrix as FULLY_CONNECTED."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.linear import BatchMatMul, FullyConnected
from batchconv.passes.rewriter import rewrite_rule


@rewrite_rule(BatchMatMul)
def convert_matmul_to_fully_connected(b: Builder, node: Node) -> Node | None:
    match node:
        case Node(BatchMatMul(False, transposed), [x, y]) if y.is_constant and node.dtype == F32:
            if y.rank <= x.rank and 0 not in y.shape and all(dim == 1 for dim in y.shape[:-2]):
                matrix = b.squeeze(y, *range(y.rank - 2))
                weights = matrix if transposed else b.transpose(matrix, (1, 0))
                return b.emit(FullyConnected(keep_dims=x.rank > 2), x, weights, b.create_zero_bias(weights, 0))
    return None
