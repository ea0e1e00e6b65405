"""Removing redundant fills and broadcasts, and identifying nearest-neighbor upsampling."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.dims import broadcast, is_static, multiply_dims
from batchconv.ir.types import F32
from batchconv.ops.concatenation import Concat, Tile
from batchconv.ops.elementwise import ADD, DIV, MAXIMUM, MINIMUM, MUL, SUB
from batchconv.ops.resize import ResizeNearestNeighbor
from batchconv.ops.shape import BroadcastTo, Fill, Reshape, ReshapeLike
from batchconv.ops.slicing import Gather
from batchconv.passes.patterns import (
    BINARY_OPS,
    UNARY_OPS,
    get_splat_value,
    match_constant_operand,
)
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.litert.kernels import PORTABLE_BROADCAST_RANK

_REPEATS = {Fill.name, BroadcastTo.name, Tile.name, Reshape.name}
_MAX_RESIZED_LENGTH = 1 << 20  # the kernel computes source indices in float32


def _match_broadcast_source(node: Node) -> Node | None:
    """A smaller tensor that broadcasts to the node."""
    match node:
        case Node(Fill(), [_, x]) | Node(ReshapeLike(), [Node(Fill(), [_, x]), *_]) | Node(BroadcastTo(), [x, _]):
            return x if x.type.ranked else None
        case Node(Tile(), [x, _]) if all(dim in (1, tiled) for dim, tiled in zip(x.shape, node.shape)):
            return x
    return None


@rewrite_rule(ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM)
def fuse_broadcast_into_following_binary(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if x.op.name not in _REPEATS and y.op.name not in _REPEATS:
        return None
    if not node.type.ranked or node.rank > PORTABLE_BROADCAST_RANK:
        return None
    for first, second in ((x, _match_broadcast_source(y)), (_match_broadcast_source(x), y)):
        if first and second and broadcast(first.shape, second.shape) == node.shape:
            return b.emit(node.op, first, second)
    return None


@rewrite_rule(*UNARY_OPS, *BINARY_OPS)
def compute_before_filling(b: Builder, node: Node) -> Node | None:
    """This folds a mask of all ones under a dynamic batch size, as constant folding does under a static one."""
    fill = node.inputs[node.inputs[0].is_constant] if len(node.inputs) == 2 else node.inputs[0]
    if not isinstance(fill.op, Fill) or not fill.inputs[1].is_constant or node.dtype not in b.target.get_dtypes(Fill):
        return None
    if not all(x is fill or (x.is_constant and not x.rank) for x in node.inputs):
        return None
    return b.emit(fill.op, fill.inputs[0], b.emit(node.op, *[fill.inputs[1] if x is fill else x for x in node.inputs]))


@rewrite_rule(Gather)
def gather_before_filling(b: Builder, node: Node) -> Node | None:
    match node:
        case Node(Gather(0, 0), [table, Node(Fill(), [shape, Node(ints=(index,))])]) if table.is_constant:
            if is_static(table.shape) and 0 <= index < table.shape[0] and node.dtype == F32 and not shape.is_constant:
                return b.broadcast_to(b.index(table, 0, index), b.concat([b.to_int32(shape), b.ints(table.shape[1:])]))
    return None


def _match_repetition(node: Node) -> Node | None:
    """The tensor whose axes of length 1 the node repeats."""
    if node.op == MUL:
        matched = match_constant_operand(node)
        return matched[0] if matched and get_splat_value(matched[1]) == 1 else None
    if isinstance(node.op, Concat):
        x = node.inputs[0]
        return x if x.shape[node.op.axis] == 1 and all(part is x for part in node.inputs) else None
    return _match_broadcast_source(node) if isinstance(node.op, Tile | BroadcastTo) else None


def _emit_upsampling(b: Builder, x: Node, height: int, width: int) -> Node:
    """Half-pixel centers avoid rounding errors. Power-of-two factors omit them, which older runtimes support."""
    size = x.shape[1:3]
    assert is_static(size)
    exact = (height // size[0]).bit_count() == (width // size[1]).bit_count() == 1
    return b.emit(ResizeNearestNeighbor(half_pixel_centers=not exact), x, b.ints([height, width]))


@rewrite_rule(Reshape)
def identify_nearest_upsample(b: Builder, node: Node) -> Node | None:
    copies = node.inputs[0]
    if node.rank != 4 or node.dtype != F32 or not (x := _match_repetition(copies)) or x.rank != copies.rank:
        return None
    if (
        not is_static(image := node.shape[1:])
        or 0 in image
        or max(image) > _MAX_RESIZED_LENGTH
        or b.use_counts[copies] > 1
    ):
        return None
    height, width, channels = image
    rows = columns = 1
    for axis, count in enumerate(copies.shape):
        if count == x.shape[axis]:
            continue
        block = multiply_dims(copies.shape[axis + 1 :])
        if x.shape[axis] != 1 or not isinstance(count, int) or not count:
            return None
        if block == channels and width % count == 0:
            columns = count
        elif block == width * channels and height % count == 0:
            rows = count
        else:
            return None
    return _emit_upsampling(b, b.reshape(x, [-1, height // rows, width // columns, channels]), height, width)


def _is_integer_upsampling(node: Node) -> bool:
    """Return whether `node` repeats each pixel an integer number of times."""
    if not isinstance(op := node.op, ResizeNearestNeighbor) or op.align_corners:
        return False
    if not is_static(lengths := node.inputs[0].shape[1:3] + node.shape[1:3]) or max(lengths) > _MAX_RESIZED_LENGTH:
        return False
    pairs = zip(lengths[:2], lengths[2:])
    return all(
        old and new % old == 0 and (op.half_pixel_centers or (new // old).bit_count() == 1) for old, new in pairs
    )


@rewrite_rule(ResizeNearestNeighbor)
def merge_upsamplings(b: Builder, node: Node) -> Node | None:
    inner = node.inputs[0]
    if _is_integer_upsampling(inner) and _is_integer_upsampling(node) and is_static(size := node.shape[1:3]):
        return _emit_upsampling(b, inner.inputs[0], *size)
    return None
