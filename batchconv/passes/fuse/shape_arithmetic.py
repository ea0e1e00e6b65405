"""Computing dynamic shape operands once, from the shapes of the graph's inputs."""

from itertools import islice, takewhile

from batchconv.builder import Builder, Size
from batchconv.ir import Dim, Node, SymbolicDim
from batchconv.ir.dims import Symbol, is_static
from batchconv.ir.types import I32
from batchconv.ops.concatenation import Tile
from batchconv.ops.shape import BroadcastTo, Fill, Reshape, ShapeOf
from batchconv.ops.transposed import TransposeConv
from batchconv.passes.rewriter import rewrite_rule

_MAX_SEARCHED_INPUTS = 32


def _find_input_axes(b: Builder) -> dict[Symbol, tuple[Node, int]]:
    """Map each dimension symbol to a graph input and the axis that has it."""
    axes: dict[Symbol, tuple[Node, int]] = {}
    for x in islice(b.graph.inputs.values(), _MAX_SEARCHED_INPUTS):
        for axis, dim in enumerate(x.shape):
            if (
                isinstance(dim, SymbolicDim)
                and dim.coefficient == len(dim.symbols) == 1
                and x.dtype in b.target.get_dtypes(ShapeOf)
            ):
                axes.setdefault(dim.symbols[0], (x, axis))
    return axes


def _emit_shape_from_inputs(b: Builder, dims: list[Dim], axes: dict[Symbol, tuple[Node, int]]) -> Node:
    leading = len(list(takewhile(lambda dim: isinstance(dim, SymbolicDim), dims)))
    for x, _ in axes.values():
        if list(x.shape) == dims:
            return b.shape_of(x)
        if list(x.shape[:leading]) == dims[:leading] and is_static(rest := dims[leading:]):
            return b.concat([b.narrow(b.shape_of(x), 0, 0, leading), b.ints(rest)])

    def emit_size(dim: Dim) -> Size:
        if isinstance(dim, int):
            return dim
        return b.multiply_sizes([*(b.get_dim(*axes[symbol]) for symbol in dim.symbols), dim.coefficient])

    return b.to_vector([emit_size(dim) for dim in dims])


@rewrite_rule(Reshape, BroadcastTo, Tile, Fill, TransposeConv)
def read_shape_from_inputs(b: Builder, node: Node) -> Node | None:
    """All layers then share one computation, which reads no intermediate tensor and so splits no delegate partition."""
    position = 0 if isinstance(node.op, Fill | TransposeConv) else 1
    shape = node.inputs[position]
    if shape.symbolic_value is None or shape.dtype != I32 or shape.rank != 1 or isinstance(shape.op, ShapeOf):
        return None
    dims: list[Dim] = shape.symbolic_value.tolist()
    axes = _find_input_axes(b)
    if not all(isinstance(dim, int) or (dim is not None and axes.keys() >= set(dim.symbols)) for dim in dims):
        return None
    shared = _emit_shape_from_inputs(b, dims, axes)
    return None if shared is shape else b.emit(node.op, *node.inputs[:position], shared, *node.inputs[position + 1 :])
