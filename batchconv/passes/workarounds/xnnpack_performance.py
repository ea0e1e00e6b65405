"""Equivalent forms of ops that run faster with XNNPACK."""

from batchconv.builder import Builder
from batchconv.diagnostics import Origin
from batchconv.ir import Graph, Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import F32
from batchconv.ops.convolution import Conv2D
from batchconv.ops.elementwise import SQUARE, SQUARED_DIFFERENCE, SUB
from batchconv.ops.transposed import TransposeConv
from batchconv.passes.patterns import cache_per_graph
from batchconv.passes.rewriter import rewrite_rule


@cache_per_graph
def _find_shared_differences(graph: Graph) -> set[Origin]:
    """Keyed by origin: a rewrite rebuilds all downstream nodes, so matching by node would need one sweep each."""
    pairs = {node.inputs for node in graph if node.op.name == SUB.name and node.op == SUB}
    return {node.origin for node in graph if node.op.name == SQUARED_DIFFERENCE.name and node.inputs in pairs}


@rewrite_rule(SQUARED_DIFFERENCE)
def square_known_difference(b: Builder, node: Node) -> Node | None:
    """A normalization already computes the difference, and XNNPACK's SQUARE is faster. Quantization would lose bits."""
    if node.dtype == F32 and not b.context.options.quantize and b.origin in _find_shared_differences(b.graph):
        return b.emit(SQUARE, b.sub(*node.inputs))
    return None


@rewrite_rule(TransposeConv)
def upsample_without_shape(b: Builder, node: Node) -> Node | None:
    """XNNPACK does not delegate a computed output shape. Windows that tile the result need no shape operand.

    DEPTH_TO_SPACE would save two ops, but XNNPACK's kernel fails on an empty batch.
    """
    (shape, weights, x, bias), op = node.inputs, node.op
    assert isinstance(op, TransposeConv)
    if shape.is_constant or node.dtype != F32 or not (weights.is_constant and bias.is_constant):
        return None
    if not is_static(image := x.shape[1:]) or not is_static(result := node.shape[1:]) or 0 in image + result:
        return None
    (height, width, depth), (rows, columns) = image, op.strides
    if weights.shape[1:3] != op.strides or result[:2] != (height * rows, width * columns):
        return None
    filters = b.reshape(b.transpose(weights, (1, 2, 0, 3)), [-1, 1, 1, depth])
    tiles = b.emit(Conv2D(activation=op.activation), x, filters, b.concat([bias] * (rows * columns)))
    lines = b.transpose(b.reshape(tiles, [-1, width, rows, columns * result[2]]), (0, 2, 1, 3))
    return b.reshape(lines, [-1, *result])
