"""Decompositions of ops that LiteRT has and a smaller runtime, such as TFLite Micro, does not."""

import math
from dataclasses import replace

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.sliding_windows import emit_patches
from batchconv.decompositions.special_functions import evaluate_polynomial
from batchconv.ir import GetResult, Node
from batchconv.ir.dims import is_static, normalize_axis
from batchconv.ir.types import F32, I32
from batchconv.ops import elementwise as ops
from batchconv.ops.concatenation import Concat, OneHot, Tile
from batchconv.ops.convolution import Conv2D, Conv3D
from batchconv.ops.linear import BatchMatMul, LocalResponseNormalization
from batchconv.ops.reduce import REDUCE_ANY, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, SUM, Reduce
from batchconv.ops.segments import Bucketize
from batchconv.ops.shape import BroadcastTo
from batchconv.ops.slicing import SplitV, StridedSlice
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets import LITERT

_PAIRWISE_OPS = {
    REDUCE_PROD.name: ops.MUL,
    SUM.name: ops.ADD,
    REDUCE_MAX.name: ops.MAXIMUM,
    REDUCE_MIN.name: ops.MINIMUM,
}
_MAX_INTEGER_EXPONENT = 64
_ARCTANGENT_DEGREE = 8  # the error is below float32's rounding


def needs_lowering(b: Builder, node: Node) -> bool:
    """Return whether `node` has static shapes, and is legal in LiteRT but not on the target."""
    node = node.producer
    if b.target.is_legal(node) or not LITERT.is_legal(node):
        return False
    return all(type.ranked and is_static(type.shape) for type in (node.type, *(x.type for x in node.inputs)))


def get_static_shape(node: Node) -> tuple[int, ...]:
    shape = node.shape
    assert is_static(shape)
    return shape


@rewrite_rule(REDUCE_ANY)
def decompose_reduce_any(b: Builder, node: Node) -> Node | None:
    """Rewrite REDUCE_ANY(x) as GREATER(REDUCE_MAX(CAST(x)), 0)."""
    assert isinstance(node.op, Reduce)
    x, axes = node.inputs
    if axes.ints is None or not needs_lowering(b, node):
        return None
    return b.binary(ops.GREATER, b.reduce(REDUCE_MAX, b.cast(x, F32), axes.ints, node.op.keep_dims), 0)


@rewrite_rule(REDUCE_PROD, SUM, REDUCE_MAX, REDUCE_MIN)
def reduce_pairwise(b: Builder, node: Node) -> Node | None:
    """Halve each reduced axis repeatedly with the elementwise op, if the reduction has no kernel for the dtype."""
    x, axes = node.inputs
    if x.dtype not in (F32, I32) or x.dtype in b.target.get_dtypes(node.op) or 0 in x.shape:
        return None
    if axes.ints is None or not needs_lowering(b, node):
        return None
    op = _PAIRWISE_OPS[node.op.name]
    for axis in axes.ints:
        remainders = []
        while (length := get_static_shape(x)[axis]) > 1:
            half = length // 2
            if length % 2:
                remainders.append(b.narrow(x, axis, 2 * half))
            x = b.emit(op, b.narrow(x, axis, 0, half), b.narrow(x, axis, half, 2 * half))
        for remainder in remainders:
            x = b.emit(op, x, remainder)
    return b.reshape(x, get_static_shape(node))


@rewrite_rule(OneHot)
def decompose_one_hot(b: Builder, node: Node) -> Node | None:
    """Compare with each class, because a lookup in a table would fail on an index that is out of range."""
    assert isinstance(node.op, OneHot)
    if not needs_lowering(b, node):
        return None
    indices, _, on, off = node.inputs
    axis = normalize_axis(node.op.axis, node.rank)
    classes = np.arange(get_static_shape(node)[axis]).reshape(-1, *[1] * (node.rank - axis - 1))
    is_hot = b.emit(ops.EQUAL, b.expand_dims(indices, axis), b.const(classes, indices.dtype))
    return b.cast(is_hot, node.dtype) if (on.scalar, off.scalar) == (1, 0) else b.select(is_hot, on, off)


@rewrite_rule(Tile)
def decompose_tile(b: Builder, node: Node) -> Node | None:
    x, multiples = node.inputs
    if multiples.ints is None or 0 in node.shape or not needs_lowering(b, node):
        return None
    for axis, count in enumerate(multiples.ints):
        shape = get_static_shape(x)
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis:])
        x = b.reshape(x, [outer, 1, inner])
        can_broadcast = b.target.supports_dtype(BroadcastTo(), x.dtype)
        x = b.broadcast_to(x, [outer, count, inner]) if can_broadcast else b.concat([x] * count, 1)
        x = b.reshape(x, [*shape[:axis], shape[axis] * count, *shape[axis + 1 :]])
    return x


@rewrite_rule(BroadcastTo)
def broadcast_each_axis(b: Builder, node: Node) -> Node | None:
    """Rewrite a broadcast above the kernel's rank as TILE, which is lowered one axis at a time."""
    x = node.inputs[0]
    if node.rank <= b.target.get_max_rank(node) or 0 in node.shape or not needs_lowering(b, node):
        return None
    x = b.expand_dims(x, *range(node.rank - x.rank))
    return b.emit(Tile(), x, b.ints([m // n for m, n in zip(get_static_shape(node), get_static_shape(x))]))


@rewrite_rule(Concat)
def split_wide_concatenation(b: Builder, node: Node) -> Node | None:
    """Concatenate in groups of the most inputs that the kernel accepts."""
    assert isinstance(node.op, Concat)
    parts, axis = node.inputs, node.op.axis
    if not needs_lowering(b, node):
        return None
    for count in range(min(len(parts) - 1, 32), 1, -1):
        if b.target.is_legal(Node(node.op, parts[:count], node.type, node.origin)):
            return b.concat(
                [b.concat(parts[start : start + count], axis) for start in range(0, len(parts), count)], axis
            )
    return None


@rewrite_rule(GetResult)
def split_by_slicing(b: Builder, node: Node) -> Node | None:
    """Rewrite a result of an illegal SPLIT_V, such as one that also has an empty result, as a slice."""
    assert isinstance(node.op, GetResult)
    split = node.producer
    if not isinstance(split.op, SplitV) or split.inputs[2].ints is None or not needs_lowering(b, node):
        return None
    x, axis = split.inputs[0], split.inputs[2].require_int("axis")
    if not is_static(lengths := tuple(type.shape[axis] for type in split.type.results)):
        return None
    start = sum(lengths[: node.op.index])
    return b.narrow(x, axis, start, start + lengths[node.op.index])


@rewrite_rule(StridedSlice)
def slice_at_runtime_index(b: Builder, node: Node) -> Node | None:
    """Rewrite indexing by a run-time value as SLICE, whose `begin` need not be constant."""
    op, (x, begin, end, strides) = node.op, node.inputs
    assert isinstance(op, StridedSlice)
    if (begin.is_constant and end.is_constant) or set(strides.ints or [0]) != {1} or not needs_lowering(b, node):
        return None
    lengths, starts, sizes = iter(get_static_shape(node)), list[Node | int](), list[int]()
    for axis, (dim, start) in enumerate(zip(get_static_shape(x), b.unpack_sizes(begin, "begin"))):
        is_shrunk = op.shrink_mask >> axis & 1
        sizes.append(1 if is_shrunk else next(lengths))
        if op.begin_mask >> axis & 1 and not is_shrunk:
            starts.append(0)
        else:
            start = b.to_scalar(start)
            # The kernel does not check `begin`, so the clamp prevents a read out of bounds.
            starts.append(
                b.clamp(b.add(start, b.mul(b.cast(b.binary(ops.LESS, start, 0), I32), dim)), 0, dim - sizes[-1])
            )
    return b.reshape(b.slice(x, starts, sizes), get_static_shape(node))


@rewrite_rule(ops.RELU_N1_TO_1)
def decompose_relu_n1_to_1(b: Builder, node: Node) -> Node | None:
    """Use a fused activation, because canonicalization would merge two clamps into RELU_N1_TO_1 again."""
    if node.dtype != F32 or not needs_lowering(b, node):
        return None
    return b.emit(replace(ops.MUL, activation=ops.RELU_N1_TO_1), b.emit(ops.NEG, node.inputs[0]), b.const(-1, F32))


@rewrite_rule(ops.POW)
def decompose_constant_power(b: Builder, node: Node) -> Node | None:
    """Rewrite a power with a constant exponent, or a positive constant base, by products or EXP and LOG."""
    x, y = node.inputs
    if node.dtype != F32 or not needs_lowering(b, node):
        return None
    if (base := x.value) is not None and np.isfinite(base).all() and (base > 0).all():
        return b.emit(ops.EXP, b.mul(y, b.emit(ops.LOG, x)))
    if (exponent := y.scalar) is None or x.shape != node.shape or not math.isfinite(exponent):
        return None
    if exponent % 1:
        return b.emit(ops.EXP, b.mul(b.emit(ops.LOG, x), exponent))
    if abs(exponent) > _MAX_INTEGER_EXPONENT:
        return None
    result = b.full(get_static_shape(node), 1, F32) if exponent == 0 else x
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = b.mul(result, result)
        result = b.mul(result, x) if bit == "1" else result
    return b.div(1, result) if exponent < 0 else result


@rewrite_rule(ops.ATAN2)
def decompose_atan2(b: Builder, node: Node) -> Node | None:
    """Approximate the angle in the first octant, and reflect it into the octant of (x, y). -0.0 counts as 0."""
    if node.dtype != F32 or not needs_lowering(b, node):
        return None
    y, x = node.inputs
    height, width = b.emit(ops.ABS, y), b.emit(ops.ABS, x)
    ratio = b.div(b.minimum(height, width), b.maximum(b.maximum(height, width), float(np.finfo(F32).tiny)))
    angle = b.mul(ratio, evaluate_polynomial(b, b.emit(ops.SQUARE, ratio), _fit_arctangent()))
    angle = b.select(b.emit(ops.GREATER, height, width), b.sub(math.pi / 2, angle), angle)
    angle = b.select(b.binary(ops.LESS, x, 0), b.sub(math.pi, angle), angle)
    return b.select(b.binary(ops.LESS, y, 0), b.emit(ops.NEG, angle), angle)


def _fit_arctangent() -> list[float]:
    """Return the coefficients of p in atan(x) = x p(x * x) on [0, 1], highest degree first."""
    fit = np.polynomial.Chebyshev.interpolate(lambda t: np.arctan(np.sqrt(t)) / np.sqrt(t), _ARCTANGENT_DEGREE, (0, 1))
    return [float(coefficient) for coefficient in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]]


@rewrite_rule(LocalResponseNormalization)
def decompose_local_response_normalization(b: Builder, node: Node) -> Node | None:
    """Sum the squares of neighbouring channels by a product with a band matrix."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, LocalResponseNormalization)
    if not needs_lowering(b, node):
        return None
    channels = np.arange(get_static_shape(x)[-1])
    band = b.const((np.abs(channels[:, None] - channels) <= op.radius) * op.alpha, F32)
    norm = b.add(b.emit(BatchMatMul(), b.emit(ops.SQUARE, x), band), op.bias)
    return b.mul(x, b.binary(ops.POW, norm, -op.beta))


@rewrite_rule(Conv3D)
def decompose_conv_3d(b: Builder, node: Node) -> Node | None:
    """Move the window's depth into the channels and the output's depth into the batch of a CONV_2D."""
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, Conv3D)
    if 0 in node.shape or not needs_lowering(b, node):
        return None
    patches = emit_patches(b, x, op.get_windows(weights.shape)[:1])
    _, height, width, _, channel_count = get_static_shape(weights)
    filters = b.reshape(b.transpose(weights, (4, 1, 2, 0, 3)), [channel_count, height, width, -1])
    conv_2d = Conv2D(strides=op.strides[1:], dilations=op.dilations[1:], padding=op.padding, activation=op.activation)
    return b.reshape(b.emit(conv_2d, b.flatten(patches, 2), filters, bias), get_static_shape(node))


@rewrite_rule(Bucketize)
def decompose_bucketize(b: Builder, node: Node) -> Node | None:
    """Count the boundaries that each element is not below."""
    assert isinstance(node.op, Bucketize)
    (x,) = node.inputs
    if x.dtype != F32 or not node.op.boundaries or not needs_lowering(b, node):
        return None
    is_below = b.emit(ops.LESS, b.expand_dims(x, -1), b.const(node.op.boundaries, F32))
    return b.cast(b.sub(len(node.op.boundaries), b.reduce(SUM, b.cast(is_below, F32), [-1])), I32)
