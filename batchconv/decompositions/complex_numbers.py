"""Complex numbers as pairs of real tensors. A complex tensor is materialized only if its users need it."""

from batchconv.builder.array_builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import C64, C128, F32, F64
from batchconv.ops.common import require_dtype
from batchconv.ops.complex import IMAG, PART_TYPES, REAL
from batchconv.ops.concatenation import Pack
from batchconv.ops.elementwise import NEG, Cast
from batchconv.ops.shape import Bitcast

type Parts = tuple[Node, Node]  # real and imaginary


def join(b: Builder, real: Node, imaginary: Node) -> Node:
    """Return the complex tensor of `real` and `imaginary`. LiteRT has no op for this, so bitcast the stacked parts."""
    require_dtype(real, [F32, F64], "real part")
    return b.emit(Bitcast(C64 if real.dtype == F32 else C128), b.stack(b.broadcast_together(real, imaginary), -1))


def match_parts(b: Builder, z: Node) -> Parts | None:
    """Return the real tensors from which `z` was constructed, or None."""
    match z:
        case Node(Bitcast(), [Node(Pack(2, axis), [real, imaginary])]) if axis == z.rank:
            return (real, imaginary) if real.dtype == PART_TYPES[z.dtype] else None
        case Node(Cast(), [x]) if x.dtype not in PART_TYPES and x.type.ranked:
            return b.cast(x, PART_TYPES[z.dtype]), b.full(b.shape_of(x), 0, PART_TYPES[z.dtype])
    return None


def get_real_and_imaginary(b: Builder, z: Node) -> Parts:
    require_dtype(z, list(PART_TYPES), "operand")
    return match_parts(b, z) or (b.emit(REAL, z), b.emit(IMAG, z))


def conjugate(b: Builder, z: Node) -> Node:
    if z.dtype not in PART_TYPES:
        return z
    real, imaginary = get_real_and_imaginary(b, z)
    return join(b, real, b.emit(NEG, imaginary))


def multiply(b: Builder, x: Parts, y: Parts) -> Parts:
    return b.sub(b.mul(x[0], y[0]), b.mul(x[1], y[1])), b.add(b.mul(x[0], y[1]), b.mul(x[1], y[0]))
