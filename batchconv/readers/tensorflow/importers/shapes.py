"""Shape queries, reshapes, fills, concatenation and padding."""

from batchconv.builder import Builder
from batchconv.builder.integer_bounds import is_in_int32_range
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.dims import is_static, normalize_axis
from batchconv.ir.types import FLOATS, I32, I64
from batchconv.ops.common import require_rank
from batchconv.ops.concatenation import MirrorPad, OneHot, Pad, PadWith, Tile
from batchconv.ops.elementwise import EQUAL, FLOOR_DIV, FLOOR_MOD, LOGICAL_AND, LOGICAL_OR, NOT_EQUAL
from batchconv.ops.indexing import Where
from batchconv.ops.reduce import REDUCE_ANY
from batchconv.ops.shape import ExpandDims, Fill, Range, ShapeOf, Squeeze, Transpose
from batchconv.readers.tensorflow.registry import importer


@importer("Shape", "VariableShape", any_rank=True)
def shape(b: Builder, x: Node, *, out_type: DType = I32) -> Node:
    return b.emit(ShapeOf(out_type), x)


@importer("ShapeN", any_rank=True)
def shapes(b: Builder, *tensors: Node, out_type: DType = I32) -> list[Node]:
    return [shape(b, x, out_type=out_type) for x in tensors]


@importer("Rank", any_rank=True)
def rank(b: Builder, x: Node) -> Node:
    return b.ints(x.rank) if x.type.ranked else b.to_scalar(b.get_dim(b.shape_of(x), 0))


@importer("Size", any_rank=True)
def size(b: Builder, x: Node, *, out_type: DType = I32) -> Node:
    return b.cast(b.to_scalar(b.multiply_sizes(b.get_dims(x if x.type.ranked else b.flatten(x)))), out_type)


@importer("Reshape", any_rank=True)
def reshape(b: Builder, x: Node, shape: Node) -> Node:
    return b.reshape(x, shape if shape.rank else b.reshape(shape, [1]))


@importer("ExpandDims", any_rank=True)
def expand_dims(b: Builder, x: Node, axis: Node) -> Node:
    return b.emit(ExpandDims(), x, b.cast_lengths(axis))


@importer("Squeeze", any_rank=True)
def squeeze(b: Builder, x: Node, *, squeeze_dims: tuple[int, ...] = ()) -> Node:
    if not x.type.ranked or not (squeeze_dims or is_static(x.shape)):
        return b.emit(Squeeze(squeeze_dims), x)
    return b.squeeze(x, *(squeeze_dims or (axis for axis, dim in enumerate(x.shape) if dim == 1)))


@importer("Transpose")
def transpose(b: Builder, x: Node, permutation: Node) -> Node:
    if (axes := permutation.ints) is not None:
        return b.transpose(x, [normalize_axis(axis, x.rank) for axis in axes])
    return b.emit(Transpose(), x, b.cast_lengths(permutation))


@importer("BroadcastTo")
def broadcast_to(b: Builder, x: Node, shape: Node) -> Node:
    return b.broadcast_to(x, shape)


@importer("Fill")
def fill(b: Builder, shape: Node, value: Node) -> Node:
    return b.emit(
        Fill(), b.cast_lengths(shape if shape.rank else b.flatten(shape)), b.reshape(value, []) if value.rank else value
    )


@importer("Empty")
def empty(b: Builder, shape: Node, *, dtype: DType) -> Node:
    return b.full(shape, 0, dtype)


@importer("ZerosLike", any_rank=True)
def zeros_like(b: Builder, x: Node) -> Node:
    return b.full(b.shape_of(x), 0, x.dtype)


@importer("OnesLike", any_rank=True)
def ones_like(b: Builder, x: Node) -> Node:
    return b.full(b.shape_of(x), 1, x.dtype)


@importer("Range")
def range_of(b: Builder, start: Node, limit: Node, delta: Node) -> Node:
    """Compute a float range as `start + index * delta`: LiteRT's RANGE accumulates `delta`, and its rounding error."""
    values = b.emit(Range(), start, limit, delta)
    if values.is_constant or start.dtype not in FLOATS or (delta.scalar or 0.1) % 0.125 == 0:
        return values
    return b.add(b.mul(b.cast(b.arange(b.get_dim(values, 0)), start.dtype), delta), start)


@importer("LinSpace")
def linspace(b: Builder, start: Node, stop: Node, count: Node) -> Node:
    steps, last = b.arange(b.to_int32(count)), b.maximum(b.sub(b.to_int32(count), 1), 1)
    values = b.add(b.mul(b.cast(steps, start.dtype), b.div(b.sub(stop, start), b.cast(last, start.dtype))), start)
    return b.select(b.emit(EQUAL, steps, last), stop, values)


@importer("ParallelConcat")
def parallel_concat(b: Builder, first: Node, *rest: Node) -> Node:
    return b.concat([first, *rest])


@importer("ConcatV2")
def concat_v2(b: Builder, first: Node, second: Node, *rest: Node) -> Node:
    operands = [first, second, *rest]
    return b.concat(operands[:-1], operands[-1].require_int("axis"))


@importer("Concat")
def concat(b: Builder, axis: Node, first: Node, *rest: Node) -> Node:
    return b.concat([first, *rest], axis.require_int("axis"))


@importer("Pack")
def pack(b: Builder, first: Node, *rest: Node, axis: int = 0) -> Node:
    return b.stack([first, *rest], axis)


@importer("Tile")
def tile(b: Builder, x: Node, multiples: Node) -> Node:
    return b.emit(Tile(), x, b.cast_lengths(multiples))


@importer("Pad")
def pad(b: Builder, x: Node, paddings: Node) -> Node:
    return b.emit(Pad(), x, b.cast_lengths(paddings))


@importer("PadV2")
def pad_v2(b: Builder, x: Node, paddings: Node, value: Node) -> Node:
    return b.emit(PadWith(), x, b.cast_lengths(paddings), value)


@importer("MirrorPad")
def mirror_pad(b: Builder, x: Node, paddings: Node, *, mode: str) -> Node:
    if mode not in ("REFLECT", "SYMMETRIC"):
        raise DiagnosticError(f"the mode {mode!r} is unknown")
    return b.emit(MirrorPad(mode == "SYMMETRIC"), x, b.cast_lengths(paddings)) if x.rank else x


@importer("OneHot")
def one_hot(b: Builder, indices: Node, depth: Node, on: Node, off: Node, *, axis: int = -1) -> Node:
    """LiteRT reads only the low 32 bits of an index."""
    safe = indices.dtype == I64 and is_in_int32_range(indices)
    return b.emit(OneHot(axis), indices if safe else b.to_int32(indices), depth, on, off)


def _align_shapes(b: Builder, x: Node, y: Node) -> list[Node]:
    """Left-pad the shorter of the shape vectors `x` and `y` with ones."""
    x, y = b.flatten(x), b.flatten(y)
    lengths = [b.to_scalar(b.get_dim(shape, 0)) for shape in (x, y)]
    max_rank = b.maximum(*lengths)
    return [
        b.concat([b.full([b.sub(max_rank, length)], 1, shape.dtype), shape]) for shape, length in zip((x, y), lengths)
    ]


@importer("BroadcastArgs", any_rank=True)
def broadcast_args(b: Builder, x: Node, y: Node) -> Node:
    x, y = _align_shapes(b, x, y)
    if is_static(x.shape) and is_static(y.shape):
        pairs = list(zip(x.get_elements("shapes"), y.get_elements("shapes")))
        # A gather preserves symbolic dimensions.
        if all(1 in pair or pair[0] == pair[1] is not None for pair in pairs):
            return b.gather(b.concat([x, y]), [axis + len(pairs) * (pair[0] == 1) for axis, pair in enumerate(pairs)])
    return b.select(b.binary(EQUAL, x, 1), y, x)


@importer("BroadcastGradientArgs", outputs=("r0", "r1"), any_rank=True)
def broadcast_gradient_args(b: Builder, x: Node, y: Node) -> list[Node]:
    """Return the axes of length 1 in each shape, or no axes if `x` equals `y`."""
    aligned = _align_shapes(b, x, y)
    ranks_differ = b.emit(NOT_EQUAL, b.to_scalar(b.get_dim(x, 0)), b.to_scalar(b.get_dim(y, 0)))
    differ = b.emit(LOGICAL_OR, ranks_differ, b.reduce(REDUCE_ANY, b.emit(NOT_EQUAL, *aligned), [0]))
    masks = [b.emit(LOGICAL_AND, b.binary(EQUAL, shape, 1), differ) for shape in aligned]
    return [b.cast(b.flatten(b.emit(Where(), mask)), x.dtype) for mask in masks]


@importer("UnravelIndex")
def unravel_index(b: Builder, positions: Node, shape: Node) -> Node:
    require_rank(shape, 1, "shape")
    coordinates: list[Node] = []
    for axis in reversed(range(len(shape.get_elements("shape")))):
        length = b.index(shape, 0, axis)
        coordinates.insert(0, b.emit(FLOOR_MOD, positions, length))
        positions = b.emit(FLOOR_DIV, positions, length)
    return b.stack(coordinates or [positions])
